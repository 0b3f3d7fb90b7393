"""Figures of the state space: equilibria, slow points and attractors."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ctrnn.analysis.basin_assignment import assign_to_attractors
from ctrnn.analysis.projection import Projection, View
from ctrnn.analysis.state_space import estimate_state_bounds, estimate_state_scale
from ctrnn.analysis.transients import integrate_states
from ctrnn.core.arrays import Array
from ctrnn.presentation import figures
from ctrnn.systems.dynamical_system import DynamicalSystem

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from ctrnn.analysis.attractor_result import Attractor
    from ctrnn.analysis.basin_sampling import Basins
    from ctrnn.analysis.equilibrium_search import Equilibria
    from ctrnn.analysis.speed_minima import SlowPoints
    from ctrnn.spectrum import Stability

_MARKER_STYLES: dict[str, dict[str, Any]] = {
    "stable": {"marker": "o", "color": figures.TEXT_COLOUR},
    "saddle": {"marker": "X", "color": figures.RED},
    "source": {"marker": "o", "color": "white", "edgecolors": figures.RED},
    "marginal": {"marker": "D", "color": figures.ORANGE},
    "unclassified": {"marker": ".", "color": figures.GREY},
}
_BASIN_COLORS = (figures.LIGHT_BLUE, figures.ORANGE, figures.GREEN, figures.PURPLE, figures.GREY, figures.RED)
_GRID_SIZE = 128
_MAX_MODE_OPERATIONS = 2e8  # points times N³, with a floor for small N: limits the eigenvectors of one plot
_MAX_DIRECTIONS_PER_POINT = 3
_SAMPLE_TRAJECTORY_COUNT = 16


def plot_phase_portrait(
    equilibria: "Equilibria", view: View, basins: "Basins | None" = None, kinds: Any = None
) -> "Axes":
    """Plot equilibria and other attractors: on the phase line, in the phase plane, or in a projection."""
    ax, flow = view.ax, equilibria.flow
    attractors = [attractor for attractor in basins.attractors if attractor] if basins else []
    orbits = [attractor for attractor in attractors if len(attractor.orbit) > 1]
    points = np.concatenate([equilibria.x, *equilibria.continua.values(), *(each.orbit for each in orbits)])
    corners = np.vstack([*estimate_state_bounds(flow), points])
    padding = 0.05 * np.ptp(corners, axis=0)
    low, high = corners.min(axis=0) - padding, corners.max(axis=0) + padding
    is_phase_plane = view.size <= 2 and view.dimensions == 2 and view.basis is None
    if is_phase_plane or view.trajectories:
        projection = view.fit_projection(points)
    else:
        paths = _sample_trajectories(flow, low, high)
        # A few points do not determine the plane.
        projection = view.fit_projection(points if len(points) > 3 else np.concatenate([points, *paths]))
        _draw_trajectories(ax, projection, paths, "from random starts")
    if is_phase_plane and view.size == 1:
        _draw_phase_line(ax, flow, low, high)
    elif is_phase_plane:
        _draw_phase_plane(ax, flow, low, high, attractors)
    _draw_trajectories(ax, projection, view.trajectories, "trials")
    for index, orbit in enumerate(orbits):
        is_first = all(other.name != orbit.name for other in orbits[:index])
        _draw_orbit(ax, projection, orbit, orbit.name if is_first else None)
    for index, members in enumerate(equilibria.continua.values()):
        label = None if index else "continuum"
        ax.scatter(*projection.project_states(members), s=8, color=figures.ORANGE, label=label, zorder=3)
    kinds = np.array(equilibria.batch.kind if kinds is None else kinds, dtype=str)
    kinds = np.where(np.isin(kinds, ["node", "spiral"]), "stable", kinds)
    for index, (kind, style) in enumerate(_MARKER_STYLES.items()):
        if (mask := kinds == kind).any():
            emphasis = 1 if view.size <= 2 else 1.6 if kind == "stable" else 0.5
            area = emphasis * (60 if len(kinds) <= 50 else 16)
            coordinates = projection.project_states(equilibria.x[mask])
            ax.scatter(*coordinates, s=area, label=kind, zorder=9 - index, alpha=1, **style)
    rows = np.flatnonzero(np.isin(kinds, ["saddle", "source"]))
    _draw_unstable_directions(ax, projection, equilibria.x[rows], [equilibria.batch[row] for row in rows])
    return view.label_axes(projection, "Phase portrait")


def plot_slow_points(points: "SlowPoints", view: View) -> "Axes":
    """Plot slow points, coloured by speed."""
    ax, projection = view.ax, view.fit_projection(points.x)
    _draw_trajectories(ax, projection, view.trajectories, "trials")
    log_speed = np.log10(points.speed.clip(1e-16))
    markers = ax.scatter(*projection.project_states(points.x), c=log_speed, zorder=5, alpha=1)
    ax.figure.colorbar(markers, ax=ax, label="log₁₀ speed", location="bottom", shrink=0.5)
    _draw_unstable_directions(ax, projection, points.x, points.stability)
    return view.label_axes(projection, "Slow points")


def plot_attractor(attractor: "Attractor", view: View) -> "Axes":
    """Plot the orbit of one attractor."""
    projection = view.fit_projection(attractor.orbit)
    _draw_trajectories(view.ax, projection, view.trajectories, "trials")
    _draw_orbit(view.ax, projection, attractor, None)
    return view.label_axes(projection, attractor.name.capitalize())


def _draw_orbit(ax: "Axes", projection: Projection, attractor: "Attractor", label: str | None) -> None:
    from scipy.interpolate import CubicSpline

    coordinates = projection.project_states(attractor.orbit)
    style: dict[str, Any] = {"linewidth": 2.0 if attractor.period else 0.35}
    if attractor.is_discrete or len(attractor.orbit) == 1:
        style = {"linestyle": "none", "marker": "o", "markersize": 6 if len(attractor.orbit) <= 100 else 1}
    elif attractor.kind in ("chaos", "torus"):
        times = np.linspace(0, attractor.times[-1], 3 * len(attractor.times))
        coordinates = CubicSpline(attractor.times, coordinates, axis=1)(times)
    ax.plot(*coordinates, color=figures.PURPLE, label=label, zorder=3, **style)


def _draw_trajectories(ax: "Axes", projection: Projection, trajectories: Any, label: str) -> None:
    color, alpha = (figures.BLUE, 0.7) if label == "trials" else (figures.GREY, 0.4)
    for index, states in enumerate(trajectories):
        style: dict[str, Any] = {"color": color, "alpha": alpha, "linewidth": 0.9, "zorder": 2}
        ax.plot(*projection.project_states(states), label=None if index else label, **style)


def _draw_unstable_directions(
    ax: Any, projection: Projection, states: Array, stabilities: "list[Stability]"
) -> None:
    """Draw a segment through each state along its fastest growing modes. A complex pair gives two."""
    size, dimensions = projection.basis.shape
    limits = [ax.get_xlim(), ax.get_ylim(), *([ax.get_zlim()] if dimensions == 3 else [])]
    half_length = 0.05  # as a fraction of the axes
    # In the units of the axes, where a direction that the projection hides stays short.
    widths, segments = np.ptp(limits, axis=1), []
    max_count = int(_MAX_MODE_OPERATIONS / (size**3 + 1e6)) if size > 1 else 0
    for x, stability in zip(states[:max_count], stabilities, strict=False):
        for index in range(min(stability.unstable_directions, _MAX_DIRECTIONS_PER_POINT)):
            mode = stability.right_modes[:, index]
            direction = mode.imag if stability.jacobian_eigenvalues[index].imag < 0 else mode.real
            offset = direction @ projection.basis
            visibility = (
                np.linalg.norm(offset) / np.linalg.norm(direction) / np.linalg.norm(projection.basis, 2)
            )
            offset *= half_length * visibility / (np.linalg.norm(offset / widths) or 1)
            center = projection.project_states(x)
            segments += [center - offset, center + offset, center * np.nan]
    if segments:
        ax.plot(*np.transpose(segments), color=figures.RED, linewidth=1, label="unstable direction", zorder=4)


def _draw_phase_line(ax: "Axes", flow: DynamicalSystem, low: Array, high: Array) -> None:
    states = np.linspace(low, high, 400)
    ax.axhline(0, color=figures.GREY, linewidth=1)
    values = flow.compute_residual(states) if flow.is_discrete else flow.compute_velocity(states)
    ax.plot(states, values, color=figures.BLUE)
    figures.set_labels(ax, y="F(x) - x" if flow.is_discrete else "dx/dt")


def _draw_phase_plane(
    ax: "Axes", flow: DynamicalSystem, low: Array, high: Array, attractors: "list[Attractor]"
) -> None:
    from matplotlib.colors import to_rgba_array

    first, second = np.linspace(low, high, _GRID_SIZE).T
    grid = np.stack(np.meshgrid(first, second), axis=-1)
    if len(attractors) > 1:
        labels = assign_to_attractors(flow, grid.reshape(-1, 2), attractors, estimate_state_scale(flow))
        colors = to_rgba_array(_BASIN_COLORS, 0.22)[labels % len(_BASIN_COLORS)] * (labels >= 0)[:, None]
        extent, image = (low[0], high[0], low[1], high[1]), colors.reshape(_GRID_SIZE, _GRID_SIZE, 4)
        ax.imshow(image, origin="lower", extent=extent, aspect="auto", interpolation="bilinear")
    velocity = np.ma.masked_invalid(np.moveaxis(flow.compute_velocity(grid), -1, 0))
    if not flow.is_discrete:  # the orbits of a map do not follow streamlines
        ax.streamplot(first, second, velocity[0], velocity[1], color="#9aa5b1", linewidth=0.6, arrowsize=0.8)
    for index, color in enumerate([figures.BLUE, figures.GREEN]):
        if velocity[index].min() < 0 < velocity[index].max():
            ax.contour(first, second, velocity[index], [0], colors=color, linewidths=1.6)
            ax.plot([], [], color=color, label=f"nullcline of x[{index}]")
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))


def _sample_trajectories(flow: DynamicalSystem, low: Array, high: Array) -> Array:
    """Return trajectories (K, T, N) from random starts in a box, with NaN where they are far outside it."""
    states = [np.random.default_rng(0).uniform(low, high, (_SAMPLE_TRAJECTORY_COUNT, len(low)))]
    durations = np.diff(np.geomspace(1, 25, 65 if len(low) <= 128 else 21))
    for duration in flow.tau.max() * (np.ceil(durations) if flow.is_discrete else durations):
        states.append(integrate_states(flow, states[-1], np.full(len(states[0]), duration), rtol=1e-3)[0])
    paths = np.stack(states, axis=1)
    paths[~(abs(paths) < 10 * np.maximum(abs(low), abs(high)).max()).all(axis=-1)] = np.nan
    return paths
