"""`store` and the `Memory` that it returns.

The modules that build and audit a memory are imported on use, so that a process that only recalls starts
sooner.
"""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ctrnn.core.validation import validate_count
from ctrnn.equilibrium import relax
from ctrnn.memory.base import BaseMemory
from ctrnn.memory.coding import format_row_name
from ctrnn.memory.corruption import CUSTOM_CORRUPTION, CorruptionLike, validate_corruptions
from ctrnn.memory.dataset import PatternDataset
from ctrnn.memory.recall import Recall
from ctrnn.memory.settings import StoreSettings

if TYPE_CHECKING:
    from ctrnn.memory.auditing.report import Audit

_MAX_AUDIT_CUES = 100_000
_MAX_NAMES_IN_WARNING = 12


class StorageWarning(UserWarning):
    """Some patterns could not be stored. `Memory.stored` is false for their rows."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Memory(BaseMemory):
    """A network that relaxes from a cue to a stored pattern. `store` creates one.

    Attributes:
        network: The `Network`.
        patterns: The patterns (K, ...) as they were given.
        targets: Their targets, or None.
        hidden: The number of hidden units.
        stored: For each row (K,), whether its uncorrupted cue relaxes to it with a stability margin of at
            least `min_margin`.
        training: The recall rates before and after training, or None if there was no training.
    """

    def recall(
        self, cues: Any, *, graded: bool = False, names: Sequence[str] | None = None, **options: Any
    ) -> Recall:
        """Relax the network from each cue, and decode its output.

        Args:
            cues: One cue or a batch (K, ...), in the coding of the stored patterns. NaN means unknown.
            graded: Whether a binary memory accepts values that appear to be in another coding, such as 0
                and 1 for -1 and 1. Default False.
            names: The names of the cues in error messages. Default: their row numbers.
            **options: Keywords of `relax`. `throw` defaults to False.

        Returns:
            The recalled patterns, with a status for each cue.

        Raises:
            ValueError: If a cue has the wrong shape or coding.
        """
        signals, is_batch = self._encode_cues(cues, None if names is None else list(names), graded)
        u, x0 = self.settings.build_inputs(self.dataset, signals if is_batch else signals[0])
        relaxation = relax(self.network, u=u, x0=x0, **{"throw": False, **options})
        codings = self.dataset.cue_coding, self.dataset.target_coding
        recalled = self.dataset.target_coding.decode(np.atleast_2d(relaxation.output))
        return Recall(recalled if is_batch else recalled[0], relaxation.status, relaxation, signals, codings)

    def inputs(self, cues: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the arguments with which `recall` calls `relax`.

        Args:
            cues: One cue or a batch (K, ...). Default: the stored patterns.

        Returns:
            u, of shape (K, inputs), and x0, of shape (K, N).

        Raises:
            ValueError: If a cue has the wrong shape or coding.
        """
        signals, _ = self._encode_cues(self.patterns if cues is None else cues)
        u, x0 = self.settings.build_inputs(self.dataset, signals)
        return u, np.zeros((len(u), self.network.size)) if x0 is None else x0

    def add(
        self,
        patterns: Any,
        targets: Any = None,
        *,
        names: Sequence[str] | None = None,
        damage: CorruptionLike = None,
        progress: bool | None = None,
    ) -> "Memory":
        """Store the existing patterns and additional ones together, with the same settings.

        Args:
            patterns: One pattern or a batch (K, ...), in the coding of the stored patterns.
            targets: Their targets, required if and only if the memory has targets.
            names: The names of the new patterns. Default: their row numbers.
            damage: As in `store`. Default: the memory's setting.
            progress: Whether to show a progress bar. Default: only on a terminal.

        Returns:
            A new memory. This one is unchanged.

        Raises:
            ValueError: If the new rows differ in shape or coding from the stored ones.
        """
        corruptions = validate_corruptions(damage) or self.settings.damages
        settings = dataclasses.replace(self.settings, damages=corruptions)
        return _build_memory(self.dataset.append_patterns(patterns, targets, names), settings, progress)

    def audit(
        self, *, damage: CorruptionLike = None, cues: int = 200, seed: int = 0, progress: bool | None = None
    ) -> "Audit":
        """Measure recall rates, basins of attraction and spurious attractors on random corrupted cues.

        Args:
            damage: The corruptions to test, as in `store`. Default: those that the memory was stored for.
            cues: The number of cues at each amount of corruption, at most 100,000. Default 200.
            seed: The seed of the cues. Default 0.
            progress: Whether to show a progress bar. Default: only on a terminal.

        Returns:
            The report, which prints as a summary and saves as HTML or JSON.

        Raises:
            ValueError: If an argument is invalid.
        """
        from ctrnn.memory.auditing.measurements import audit_memory

        cue_count = validate_count("cues", cues, maximum=_MAX_AUDIT_CUES)
        seed = validate_count("seed", seed, minimum=0)
        return audit_memory(self, validate_corruptions(damage), cue_count, seed, progress)

    def _encode_cues(
        self, cues: Any, names: Sequence[str] | None = None, graded: bool = False
    ) -> tuple[np.ndarray, bool]:
        graded |= any(corruption.kind in ("noise", CUSTOM_CORRUPTION) for corruption in self.settings.damages)
        format_row = functools.partial(format_row_name, names)
        return self.dataset.cue_coding.validate_cues(self.dataset.align_columns(cues), graded, format_row)

    def __repr__(self) -> str:
        return (
            f"Memory(rule={self.settings.rule!r}, stored={self.stored.sum()} of {len(self.stored)}, "
            f"shape={self.dataset.cue_coding.shape}, hidden={self.hidden})"
        )


def store(
    patterns: Any,
    targets: Any = None,
    *,
    rule: str = "rbp",
    hidden: int | str = "auto",
    damage: CorruptionLike = None,
    min_margin: float = 0.0,
    steps: int | None = None,
    names: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Memory:
    """Build an associative memory. A `StorageWarning` lists any patterns that could not be stored.

    Args:
        patterns: An array (K, ...) of two values or of grey levels. With `targets`, it may be K labels.
        targets: What each pattern recalls: an array (K, ...) or K labels. Default: the pattern itself.
        rule: "rbp" (default), "hamming", "hebb", "storkey", "pseudoinverse" or "perceptron".
        hidden: The maximum number of hidden units. The default, "auto", allows one for each pattern.
        damage: The expected corruption of cues: "flip", "erase", "occlude", "fade" or "noise", optionally
            with an amount as in "flip:0.2"; a function `damage(patterns, rng)` that returns a corrupted
            batch; or a list of those. Default: flips, or noise and occlusion for grey levels.
        min_margin: The minimum stability margin of a stored pattern, in [0, 1). Default 0.
        steps: The number of training steps; 0 returns the initial network. Default: chosen by size.
        names: The names of the K patterns in messages and reports. Default: their row numbers.
        columns: The names of a pattern's values, by which the columns of a table of cues are matched.
            Default: the columns of `patterns`, if it is a DataFrame.
        seed: The seed of the corrupted cues for training and tuning. Default 0.
        progress: Whether to show a progress bar. Default: only on a terminal.

    Returns:
        The memory.

    Raises:
        ValueError: If an argument is invalid, equal patterns have different targets, or `rule` does not
            support the patterns.
    """
    max_hidden: Any = None if isinstance(hidden, str) and hidden == "auto" else hidden
    settings = StoreSettings(rule, max_hidden, validate_corruptions(damage), min_margin, steps, seed)
    return _build_memory(PatternDataset.from_patterns(patterns, targets, names, columns), settings, progress)


def _build_memory(dataset: PatternDataset, settings: StoreSettings, progress: bool | None) -> Memory:
    from ctrnn.memory.networks.construction import build_network, enforce_margin

    net, training = build_network(dataset, settings, progress)
    net, is_stored = enforce_margin(net, dataset, settings)
    if (failed := np.flatnonzero(~is_stored)).size:
        names = ", ".join(map(dataset.get_pattern_name, failed[:_MAX_NAMES_IN_WARNING]))
        if len(failed) > _MAX_NAMES_IN_WARNING:
            names += f" and {len(failed) - _MAX_NAMES_IN_WARNING} more"
        margin = f" with min_margin={settings.min_margin:g}" if settings.min_margin else ""
        advice = " rule='rbp' with hidden='auto' has the highest capacity." if net.readout is None else ""
        message = f"{len(failed)} of {len(is_stored)} patterns could not be stored{margin}: {names}.{advice}"
        warnings.warn(message, StorageWarning, stacklevel=3)
    return Memory(net, dataset, settings, is_stored[dataset.pattern_indices], training)
