"""The result of `Memory.recall`."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from ctrnn.core.status import Status, count_statuses
from ctrnn.equilibrium import Relaxation
from ctrnn.memory.coding import Coding

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Recall:
    """The pattern recalled from each cue, and the status of its relaxation.

    Attributes:
        patterns: The recalled patterns or targets (K, ...), in the stored coding, dtype and shape. For a
            single cue there is no axis K.
        status: The `Status` of each cue, of shape (K,) or a scalar.
        relaxation: The result of `relax`, with the states and the raw outputs.
    """

    patterns: np.ndarray
    status: Any
    relaxation: Relaxation
    _cues: np.ndarray
    _codings: tuple[Coding, Coding]

    def plot(self, ax: "Axes | None" = None, *, max_count: int = 12) -> "Axes":
        """Draw the first cues above the patterns recalled from them.

        Args:
            ax: The Matplotlib axes. Default: those of a new figure.
            max_count: The maximum number of cues to draw. Default 12.

        Returns:
            The axes.
        """
        from ctrnn.memory.plots import plot_tiles

        cue_coding, target_coding = self._codings
        recalled = target_coding.encode(np.reshape(self.patterns, (-1, *target_coding.shape))[:max_count])
        rows = {"cue": (self._cues[:max_count], cue_coding), "recalled": (recalled, target_coding)}
        return plot_tiles(ax, rows, [Status(code).name.lower() for code in np.ravel(self.status)[:max_count]])

    def __repr__(self) -> str:
        return f"Recall(patterns=<array {np.shape(self.patterns)}>, status={count_statuses(self.status)})"
