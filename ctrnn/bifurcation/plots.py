"""The figure of a bifurcation diagram."""

from typing import TYPE_CHECKING

import numpy as np

from ctrnn.core.validation import validate_count
from ctrnn.presentation import figures

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from ctrnn.bifurcation.diagram import Diagram

_MARKER_STYLES = {
    "fold": ("o", figures.ORANGE),
    "hopf": ("D", figures.PURPLE),
    "torus": ("D", figures.PURPLE),
    "period_doubling": ("^", figures.TEXT_COLOUR),
    "branch": ("s", figures.GREEN),
}
_MAX_LINEAR_RANGE = 1e3  # a branch beyond it may tend to infinity


def plot_diagram(diagram: "Diagram", ax: "Axes | None", unit: int | None, name: str) -> "Axes":
    """Plot one variable of the equilibria against the parameter."""
    ax = figures.create_axes(ax)
    if not diagram.branches:
        return figures.set_labels(ax, name, title="No equilibria were found")
    states = np.concatenate([branch.x for branch in diagram.branches])
    if unit is None:
        unit = int((np.ptp(states, axis=0) / (abs(states).max() or 1)).round(6).argmax())
    unit = validate_count("unit", unit, minimum=0, maximum=states.shape[1] - 1)
    for label, color, line_style in ("stable", figures.BLUE, "-"), ("unstable", figures.RED, "--"):
        lines = []
        for branch in diagram.branches:
            # A bifurcation is not stable itself, but ends a stable segment.
            is_drawn = (branch.stable[:-1] | branch.stable[1:]) == (label == "stable")
            vertices = np.column_stack([branch.parameter, branch.x[:, unit]])
            for run in np.split(np.arange(len(is_drawn)), np.flatnonzero(np.diff(is_drawn)) + 1):
                if is_drawn[run[0]]:
                    lines += [vertices[run[0] : run[-1] + 2], np.full((1, 2), np.nan)]
        if lines:
            ax.plot(*np.concatenate(lines).T, line_style, color=color, linewidth=1.5, label=label)
    for kind, (marker, color) in _MARKER_STYLES.items():
        if points := [(point.parameter, point.x[unit]) for point in diagram.points if point.kind == kind]:
            ax.scatter(
                *np.transpose(points), marker=marker, color=color, label=kind.replace("_", " "), zorder=4
            )
    if abs(states[:, unit]).max() > _MAX_LINEAR_RANGE:
        ax.set_yscale("symlog")
    figures.add_legend(ax, outside=True)
    return figures.set_labels(ax, name, f"x[{unit}]", "Bifurcation diagram")
