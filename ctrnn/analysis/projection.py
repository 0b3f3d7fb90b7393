"""The linear projection of states onto the two or three axes of a plot."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.validation import validate_array, validate_count
from ctrnn.presentation import figures

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_FITTED_POINTS = 2000  # bounds the cost of the SVD


@dataclasses.dataclass(frozen=True)
class Projection:
    """The map x → (x - origin) @ basis, with a name for each coordinate."""

    origin: Array
    basis: Array
    names: list[str]

    def project_states(self, states: Array) -> Array:
        """Return the coordinates of states (..., N), with the coordinate as the first axis."""
        return np.moveaxis((states - self.origin) @ self.basis, -1, 0)


class View:
    """The validated arguments of a state-space plot: `ax`, `basis`, `trajectories` and `dimensions`."""

    def __init__(
        self,
        size: int,
        ax: "Axes | None" = None,
        basis: Any = None,
        trajectories: Any = None,
        dimensions: Any = None,
    ) -> None:
        self.size, self.trajectories = size, _validate_trajectories(trajectories, size)
        self.basis = None if basis is None else validate_array("basis", basis)
        sources = {}
        if dimensions is not None:
            sources["dimensions"] = validate_count("dimensions", dimensions, minimum=2, maximum=3)
        if self.basis is not None:
            if self.basis.shape not in [(size, 2), (size, 3)]:
                raise ValueError(f"basis must have shape ({size}, 2) or ({size}, 3); got {self.basis.shape}")
            sources["basis"] = self.basis.shape[1]
        if ax is not None:
            sources["ax"] = 3 if ax.name == "3d" else 2
        if len(set(sources.values())) > 1:
            counts = ", ".join(f"{name} gives {count}" for name, count in sources.items())
            raise ValueError(f"the numbers of dimensions differ: {counts}; 3 needs ax with projection='3d'")
        self.dimensions = max(sources.values(), default=2)
        self.ax: Any = _create_axes(self.dimensions) if ax is None else ax

    def fit_projection(self, default_points: Array) -> Projection:
        """Return the projection on `basis`, on the variables, or on principal components.

        Those are fitted to the trajectories or, without any, to `default_points` (K, N).
        """
        origin, indices = np.zeros(self.size), range(self.dimensions)
        if self.basis is not None:
            return Projection(origin, self.basis, [f"basis vector {index}" for index in indices])
        if self.size <= self.dimensions:
            names = [f"x[{index}]" if index < self.size else "" for index in indices]
            return Projection(origin, np.eye(self.size, self.dimensions), names)
        points = np.concatenate(self.trajectories or [default_points])
        points = points[np.isfinite(points).all(axis=1)]
        points = points[:: len(points) // _MAX_FITTED_POINTS + 1]
        origin = points.mean(axis=0) if len(points) else origin
        centered = np.vstack([points - origin, np.zeros((self.dimensions, self.size))])  # enough rows
        _, values, rows = np.linalg.svd(centered, full_matrices=False)
        fractions = values**2 / ((values**2).sum() or 1)
        names = [f"PC {index + 1} ({fractions[index]:.0%} of variance)" for index in indices]
        return Projection(origin, rows[: self.dimensions].T, names)

    def label_axes(self, projection: Projection, title: str) -> "Axes":
        """Add the names of the coordinates, the title and the legend."""
        if self.dimensions == 3:
            self.ax.set_zlabel(projection.names[2])
            figures.add_legend(self.ax, loc="upper right")
        else:
            figures.add_legend(self.ax, outside=True)
        return figures.set_labels(self.ax, projection.names[0], projection.names[1], title)


def _create_axes(dimensions: int) -> "Axes":
    if dimensions == 2:
        return figures.create_axes(size=(7.0, 5.0))
    from matplotlib import pyplot

    ax: Any = pyplot.figure(figsize=(7.0, 6.5), layout="constrained").add_subplot(projection="3d")
    ax.computed_zorder = False  # markers stay in front of the trajectories
    ax.set_box_aspect((1, 1, 1), zoom=0.9)
    ax.locator_params(nbins=5)
    ax.grid(False)
    return ax


def _get_states(trajectory: Any) -> Any:
    return getattr(trajectory, "x", trajectory)


def _validate_trajectories(trajectories: Any, size: int) -> list[Array]:
    """Return a list of arrays (T, N). Failed trials may contain NaN."""
    if trajectories is None:
        return []
    trajectories = _get_states(trajectories)
    if isinstance(trajectories, list | tuple) and all(
        np.ndim(_get_states(each)) > 1 for each in trajectories
    ):
        return [trial for each in trajectories for trial in _validate_trajectories(each, size)]
    states = np.asarray(trajectories, float)
    if states.ndim not in (2, 3) or states.shape[-1] != size:
        raise ValueError(f"trajectories must have shape (T, {size}) or (K, T, {size}); got {states.shape}")
    return [states] if states.ndim == 2 else list(states)
