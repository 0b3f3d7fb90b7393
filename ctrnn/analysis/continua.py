"""Degenerate roots, grouped into isolated points and connected sets such as lines and rings.

Two neighbours in the minimum spanning tree of the roots are connected if recursive bisection finds a root
near every midpoint between them.
"""

import numpy as np

from ctrnn.analysis.batches import solve_regularized
from ctrnn.analysis.root_problems import NetworkRootProblem, RootProblem
from ctrnn.analysis.state_space import is_bounded
from ctrnn.core.arrays import Array
from ctrnn.execution.interrupts import guard_linear_algebra

_MAX_ERROR = 1e-11  # of `compute_error`, for a point to count as a member
_MIN_EXTENT = 2e-3  # a smaller connected set is one multiple root, spread by rounding errors
_MAX_OPERATIONS = 2e7  # for one Newton step on all sampled roots
_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 12, 400
_BISECTION_DEPTH = 4
_MAX_MIDPOINT_DEVIATION = 0.35  # relative to the chord; a semicircle has 0.5
_COINCIDENT_DISTANCE = 1e-9
_NULL_STEP = 0.02  # for each unit, relative to the scale
_TRACE_STEP_COUNT = 40
_MAX_TRACE_DEVIATION = 0.2  # of a corrected point from its prediction, relative to the step
_MIN_TRACE_STEP = 1e-3  # relative to the longest step: the set ends where the step falls below it
_UNBOUNDED_DISTANCE = 1e6
_MAX_PROJECTION_STEPS = 12
_DAMPING_PER_RESIDUAL = 0.1  # damping proportional to the residual converges quadratically to a set
_MIN_DAMPING = 1e-10  # keeps rounding errors from moving a point along the set


def find_connected_sets(problem: RootProblem, roots: Array) -> list[Array]:
    """Group `roots` into the sets that paths of roots connect. A set of one row is an isolated point."""
    from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
    from scipy.spatial.distance import cdist

    max_count = int(np.clip(_MAX_OPERATIONS / problem.step_cost, _MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT))
    # The most accurate root comes first, and represents its set if that is a point.
    roots = roots[np.lexsort([abs(roots).max(axis=1), problem.compute_error(roots)])]
    roots = _select_farthest_points(roots, max_count)
    roots = np.concatenate([roots, _find_neighbors(problem, roots)])
    # SciPy treats a distance of 0 as no edge.
    tree = minimum_spanning_tree(cdist(roots, roots) / problem.scale + 1).tocoo()
    tree.data = _are_connected(problem, roots[tree.row], roots[tree.col]).astype(float)
    tree.eliminate_zeros()
    count, labels = connected_components(tree, directed=False)
    sets = [_remove_spurious_roots(problem, roots[labels == label]) for label in range(count)]
    return [members for members in sets if len(members)]


def _select_farthest_points(roots: Array, max_count: int) -> Array:
    """Return at most `max_count` roots by farthest-point sampling."""
    if len(roots) <= max_count:
        return roots
    indices, distances = [0], np.full(len(roots), np.inf)
    while len(indices) < max_count:
        distances = np.minimum(distances, np.linalg.norm(roots - roots[indices[-1]], axis=1))
        indices.append(int(distances.argmax()))
    return roots[indices]


def _remove_spurious_roots(problem: RootProblem, members: Array) -> Array:
    """Return a continuum with its most central root first, or what remains of an artefact of rounding.

    A curve of roots of an analytic activation is closed or unbounded in both directions. One that ends is a
    multiple root if the activation is bounded, and no root if it is the tail of an asymptote. A segment
    on which softplus is linear is kept, since it is a line attractor to working precision.
    """
    points = problem.convert_to_drives(members) if isinstance(problem, NetworkRootProblem) else members
    if np.ptp(points, axis=0).max() <= _MIN_EXTENT * problem.scale:
        return members[:1]
    by_centrality = members[np.argsort(np.linalg.norm(members - np.median(members, axis=0), axis=1))]
    if isinstance(problem, NetworkRootProblem) and problem.flow.is_smooth:
        has_ended, endpoints = _trace_set(problem, by_centrality[0])
        if has_ended.any() and is_bounded(problem.flow):
            return members[:1]
        if has_ended.any() and abs(endpoints[~has_ended]).max(initial=0) > _UNBOUNDED_DISTANCE:
            return members[:0]
    return by_centrality


def _trace_set(problem: RootProblem, root: Array) -> tuple[Array, Array]:
    """Follow a set of roots in both directions. Return for each whether the set ended, and the last root."""
    points = np.array([root, root])
    steps = _compute_null_steps(problem, root[None]) * [[1], [-1]]
    max_lengths = np.linalg.norm(steps, axis=1)
    for _ in range(_TRACE_STEP_COUNT):
        trials, is_member = _project_onto_set(problem, points + steps)
        lengths = np.linalg.norm(steps, axis=1)
        deviations = np.linalg.norm(trials - points - steps, axis=1)
        accepted = is_member & (deviations < _MAX_TRACE_DEVIATION * lengths)
        max_lengths = np.where(accepted, np.maximum(max_lengths, lengths), max_lengths)
        has_ended = lengths < _MIN_TRACE_STEP * max_lengths
        steps = np.where(accepted[:, None], 2 * (trials - points), steps / 4) * ~has_ended[:, None]
        points[accepted] = trials[accepted]
    return has_ended, points


def _compute_null_steps(problem: RootProblem, roots: Array) -> Array:
    """Return a short step along the null direction at each root."""
    directions = guard_linear_algebra(np.linalg.svd)(problem.build_matrix(roots))[2][:, -1]
    return _NULL_STEP * problem.scale * len(problem.flow.tau) ** 0.5 * directions


def _find_neighbors(problem: RootProblem, roots: Array) -> Array:
    """Return roots along the null direction, so that a set is detected even if only one start reached it."""
    roots = roots[: max(int(_MAX_OPERATIONS / 2 / problem.step_cost), 2)]
    steps = _compute_null_steps(problem, roots)
    neighbors, is_member = _project_onto_set(problem, np.concatenate([roots + steps, roots - steps]))
    return neighbors[is_member]


def _are_connected(problem: RootProblem, starts: Array, ends: Array) -> Array:
    """Return whether each pair has a root near its midpoint, and recursively for both halves."""
    is_connected, pair_indices = np.ones(len(starts), bool), np.arange(len(starts))
    for _ in range(_BISECTION_DEPTH):
        midpoints = (starts + ends) / 2
        roots, is_member = _project_onto_set(problem, midpoints)
        max_deviation = _MAX_MIDPOINT_DEVIATION * np.linalg.norm(ends - starts, axis=1)
        deviations = np.linalg.norm(roots - midpoints, axis=1) - _COINCIDENT_DISTANCE * problem.scale
        is_connected[pair_indices[~(is_member & (deviations <= max_deviation))]] = False
        mask = np.tile(is_connected[pair_indices], 2)
        starts, ends = np.concatenate([starts, roots])[mask], np.concatenate([roots, ends])[mask]
        pair_indices = np.tile(pair_indices, 2)[mask]
    return is_connected


@np.errstate(all="ignore")  # a point may leave the domain of a user's function
def _project_onto_set(problem: RootProblem, points: Array) -> tuple[Array, Array]:
    """Move to the nearest root by damped least squares, which has no component along a null direction."""
    points = points.copy()
    for _ in range(_MAX_PROJECTION_STEPS):
        pending = np.flatnonzero(problem.compute_error(points) > _MAX_ERROR / 100)
        if not pending.size:
            break
        for block in problem.split_batch(len(pending)):
            rows = pending[block]
            matrices, residuals = problem.build_matrix(points[rows]), problem.compute_residual(points[rows])
            norms = np.linalg.norm(residuals / problem.scale, axis=1)[:, None, None]
            damping = _MIN_DAMPING + _DAMPING_PER_RESIDUAL * norms
            normal_matrices = matrices.mT @ matrices + damping * np.eye(problem.size)
            points[rows] += solve_regularized(normal_matrices, matrices.mT @ residuals[..., None])[..., 0]
    return points, problem.compute_error(points) <= _MAX_ERROR
