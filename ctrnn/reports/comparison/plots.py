"""The figures of a solver comparison."""

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

from ctrnn.presentation import figures
from ctrnn.reports.comparison.results import MethodResult, SolverBenchmark
from ctrnn.reports.comparison.solvers import BUILTIN_LIBRARY
from ctrnn.solvers import StepHistory

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LIBRARY_STYLES: dict[str, dict[str, Any]] = {
    BUILTIN_LIBRARY: {"linestyle": "-", "marker": "o", "linewidth": 2.0},
    "Diffrax": {"linestyle": "--", "marker": "s", "linewidth": 1.4},
    "SciPy": {"linestyle": ":", "marker": "^", "linewidth": 1.4},
}
_MAX_PLOTTED_STEPS = 400
_MIN_PLOTTED_ERROR, _MAX_PLOTTED_ERROR = 1e-16, 1e2
_LOG_TIME_STIFFNESS = 100  # above this ratio, a linear time axis would hide the initial transient


def plot_work_precision(entries: list[MethodResult], target: float, ax: "Axes | None" = None) -> "Axes":
    """Draw run time against error, with the error decreasing to the right."""
    ax = figures.create_axes(ax, size=(8.0, 4.5))
    for entry, style in _assign_styles(entries):
        points = [
            point for point in entry.points if point.error is not None and point.error < _MAX_PLOTTED_ERROR
        ]
        if points:
            errors = [max(point.error or 0, _MIN_PLOTTED_ERROR) for point in points]
            ax.plot(errors, [1e3 * (point.seconds or 0) for point in points], markersize=4, **style)
    ax.axvline(target, color=figures.GREY, linewidth=1, label="target")
    ax.set(xscale="log", yscale="log" if len(ax.lines) > 1 else "linear")
    ax.xaxis.set_inverted(True)
    ax.grid(color=figures.LIGHT_GREY)
    figures.add_legend(ax, outside=True, handlelength=3)
    return figures.set_labels(ax, "error", "run time (ms)")


def plot_step_sizes(benchmark: SolverBenchmark, ax: "Axes | None" = None) -> "Axes":
    """Draw each solver's step size against time, with crosses for rejected steps."""
    ax = figures.create_axes(ax, size=(8.0, 4.5))
    for entry, style in _assign_styles(benchmark.entries):
        if entry.history is not None:
            history = subsample_history(entry.history)
            times, sizes, accepted = history.times - history.times[0], history.sizes, history.accepted
            ax.semilogy(times[accepted], sizes[accepted], **style | {"marker": ""})
            ax.semilogy(times[~accepted], sizes[~accepted], "x", color=style["color"], markersize=4)
    if benchmark.stiffness > _LOG_TIME_STIFFNESS:
        ax.set_xscale("symlog", linthresh=10 ** np.floor(-np.log10(benchmark.fastest_rate)))
    ax.set_xlim(left=0)
    ax.grid(color=figures.LIGHT_GREY)
    figures.add_legend(ax, outside=True, handlelength=3)
    return figures.set_labels(ax, "elapsed time", "step size")


def subsample_history(history: StepHistory) -> StepHistory:
    """Reduce a long history to its first steps and an increasingly sparse sample of the later ones."""
    count = len(history.times)
    if count <= _MAX_PLOTTED_STEPS:
        return history
    indices = np.unique((np.linspace(0, 1, _MAX_PLOTTED_STEPS) ** 3 * (count - 1)).astype(int))
    return StepHistory(history.times[indices], history.sizes[indices], history.accepted[indices])


def _assign_styles(entries: list[MethodResult]) -> list[tuple[MethodResult, dict[str, Any]]]:
    """Give each library a line style and each method a colour, independently of the ranking."""
    ordered = sorted(entries, key=lambda entry: (list(_LIBRARY_STYLES).index(entry.library), entry.name))
    return [
        (entry, _LIBRARY_STYLES[entry.library] | {"color": color, "label": entry.name})
        for entry, color in zip(ordered, itertools.cycle(figures.PALETTE))
    ]
