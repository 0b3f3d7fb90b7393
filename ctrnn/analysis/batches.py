"""Operations on NumPy batches of points and matrices."""

import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.execution.interrupts import guard_linear_algebra

_MAX_BLOCK_ENTRIES = 2**22  # 32 MB
_FIRST_SHIFT = 1e-14  # relative: just above the rounding error of the diagonal
_SHIFT_GROWTH = 100  # a defective matrix stays singular under a small shift


def split_into_blocks(row_count: int, entries_per_row: int) -> list[slice]:
    """Return at least one slice of a batch, such that the arrays of each fit in memory."""
    length = max(_MAX_BLOCK_ENTRIES // entries_per_row, 1)
    return [slice(start, start + length) for start in range(0, max(row_count, 1), length)]


@guard_linear_algebra
def solve_regularized(matrices: Array, columns: Array, shift: float = _FIRST_SHIFT) -> Array:
    """Run `np.linalg.solve`, shifting the diagonal of the matrices that are exactly singular."""
    try:
        return np.linalg.solve(matrices, columns)
    except np.linalg.LinAlgError:
        scales = np.where(np.linalg.slogdet(matrices)[0] == 0, 1 + abs(matrices).max(axis=(-2, -1)), 0)
        shifted = matrices + shift * scales[..., None, None] * np.eye(matrices.shape[-1])
        return solve_regularized(shifted, columns, _SHIFT_GROWTH * shift)


def group_points(points: Array, tolerance: float, scale: Array) -> tuple[Array, Array]:
    """Return the index of the first point of each group of equal points (K, N), and each point's group.

    Points are equal within `tolerance` relative to max(scale, |x|), in every coordinate.
    """
    scaled = np.arcsinh(points / scale)
    direction = np.random.default_rng(0).uniform(0.5, 1, points.shape[1])
    projections = scaled @ direction
    order = np.argsort(projections, kind="stable")
    # Equal points have close projections, so only runs of close projections need comparing.
    edges = np.flatnonzero(np.r_[True, np.diff(projections[order]) > tolerance * direction.sum(), True])
    representatives = np.arange(len(points))
    for run in np.flatnonzero(np.diff(edges) > 1):
        members = np.sort(order[edges[run] : edges[run + 1]])
        while members.size:
            is_equal = abs(scaled[members] - scaled[members[0]]).max(axis=1) <= tolerance
            representatives[members[is_equal]] = members[0]
            members = members[~is_equal]
    return np.unique(representatives, return_inverse=True)
