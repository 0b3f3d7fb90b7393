"""The result of a simulation."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.records import pytree_dataclass
from ctrnn.core.status import Work
from ctrnn.core.validation import validate_count
from ctrnn.presentation import figures

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_PLOTTED_PATTERNS = 16
_MAX_PLOTTED_UNITS = 64


@pytree_dataclass
class StepHistory:
    """The attempted steps of one pattern, in order.

    Attributes:
        times: The start time of each step.
        sizes: The size of each step.
        accepted: Whether each step was accepted.
    """

    times: Array
    sizes: Array
    accepted: Array

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plot the step size against time, with crosses for rejected steps.

        Args:
            ax: The axes to draw on. Default: those of a new figure.

        Returns:
            The axes.
        """
        ax = figures.create_axes(ax)
        ax.semilogy(self.times[self.accepted], self.sizes[self.accepted], ".-", label="accepted")
        ax.semilogy(self.times[~self.accepted], self.sizes[~self.accepted], "x", label="rejected")
        figures.add_legend(ax)
        return figures.set_labels(ax, "time", "step size")


@pytree_dataclass
class Trajectory:
    """The result of `simulate`. The axis K is absent unless an argument had it.

    Attributes:
        times: The times (T,).
        x: The states (K, T, N). A failed pattern is NaN from the time at which it stopped.
        output: The outputs (K, T, outputs).
        ok: Whether each pattern reached the last time (K,).
        work: The solver's name, and the steps and evaluations of each pattern.
        history: With `record_steps`, a `StepHistory`, or for a batch a list of them. Otherwise None.
    """

    times: Array
    x: Array
    output: Array
    ok: Array
    work: Work
    history: Any = None

    def plot(self, ax: "Axes | None" = None, *, pattern: int | None = None) -> "Axes":
        """Plot the first 64 state variables against time, with one colour for each.

        Args:
            ax: The axes to draw on. Default: those of a new figure.
            pattern: The index of one pattern. Default: the first 16 patterns.

        Returns:
            The axes.

        Raises:
            ValueError: If `pattern` is out of range.
        """
        states = np.reshape(self.x, (-1, *self.x.shape[-2:]))
        if pattern is not None:
            states = states[[validate_count("pattern", pattern, minimum=0, maximum=len(states) - 1)]]
        plotted = states[:_MAX_PLOTTED_PATTERNS, :, :_MAX_PLOTTED_UNITS]
        ax = figures.create_axes(ax)
        unit_count, line_width = plotted.shape[-1], 1.4 if len(plotted) == 1 else 0.8
        for unit in range(unit_count):
            color = figures.PALETTE[unit % len(figures.PALETTE)]
            lines = ax.plot(self.times, plotted[..., unit].T, color=color, linewidth=line_width)
            if unit_count <= len(figures.PALETTE):
                lines[0].set_label(f"unit {unit}")
        figures.add_legend(ax, outside=True)
        title = f"{len(plotted)} of {len(states)} patterns, {unit_count} of {states.shape[-1]} units"
        return figures.set_labels(ax, "time", "state", "" if plotted.shape == states.shape else title)
