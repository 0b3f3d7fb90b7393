"""The completeness proof for relu networks, by enumeration of the sets of active units.

For a given active set, the drive at an equilibrium solves the linear system L a = c. Each set therefore has
at most one equilibrium, unless its system is singular and consistent.
"""

import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.execution.interrupts import guard_linear_algebra
from ctrnn.systems.network_flow import NetworkFlow

_MAX_UNITS = 16  # 65,536 linear systems
_MAX_CONDITION = 1e9  # leaves a solution accurate to `_SIGN_TOLERANCE`
_SIGN_TOLERANCE = 1e-6  # a drive this far on the wrong side of zero is still passed to Newton's method
_INTERIOR_MARGIN = 1e-12  # times a drive's sensitivity to relative changes of W: far above rounding error
_BLOCK_SIZE = 4096
_ZERO_SINGULAR_VALUE, _ZERO_EIGENVALUE = 1e-15, 1e-12  # rounding error; eigenvalues are more sensitive
_MIN_INCONSISTENCY = 1e-6  # the relative component of c outside the range of L: far above rounding error


def can_enumerate_active_sets(flow: NetworkFlow) -> bool:
    """Return whether this is a relu network with few enough active sets."""
    return flow.activation.name == "relu" and len(flow.tau) <= _MAX_UNITS


def solve_active_sets(flow: NetworkFlow) -> tuple[Array, int, bool]:
    """Solve the linear system of every active set.

    Returns:
        The drives of all isolated equilibria; how many lie strictly inside their linear regions, and so are
        distinct however close; and whether it is certain that no singular region has further equilibria.
    """
    size, drives, interior_count, is_conclusive = len(flow.tau), [], 0, True
    for first in range(0, 1 << size, _BLOCK_SIZE):
        slopes = (np.arange(first, min(first + _BLOCK_SIZE, 1 << size))[:, None] >> np.arange(size)) & 1
        matrices = flow.replace_fields(form="activation").build_linearization(slopes).build_matrix()
        is_regular = np.linalg.cond(matrices, 1) < _MAX_CONDITION
        solutions = np.linalg.solve(matrices[is_regular], flow.constant[:, None])[..., 0]
        tolerance = _SIGN_TOLERANCE * (flow.drive_scale + abs(solutions).max(axis=1, keepdims=True))
        margins = (2 * slopes[is_regular] - 1) * solutions
        is_consistent = (margins >= -tolerance).all(axis=1)
        drives.append(solutions[is_consistent])
        systems = matrices[is_regular][is_consistent]
        sensitivity = (abs(np.linalg.inv(systems)) @ abs(systems) @ abs(drives[-1])[..., None])[..., 0]
        interior_count += int((margins[is_consistent] > _INTERIOR_MARGIN * sensitivity).all(axis=1).sum())
        is_conclusive = is_conclusive and all(
            has_no_solution(matrix, flow.constant) for matrix in matrices[~is_regular]
        )
    return np.concatenate(drives), interior_count, is_conclusive


@guard_linear_algebra
def has_no_solution(matrix: Array, constant: Array) -> bool:
    """Return whether `matrix` is singular to rounding error, with `constant` clearly outside its range."""
    left, values, _ = np.linalg.svd(matrix)
    values = values / (1 + values[0])
    is_null = values < 1 / _MAX_CONDITION
    # A long feedforward chain has a tiny singular value too, but no eigenvalue near zero.
    return bool(
        (values[is_null] < _ZERO_SINGULAR_VALUE).all()
        and abs(np.linalg.eigvals(matrix)).min() < _ZERO_EIGENVALUE
        and np.linalg.norm(constant @ left[:, is_null]) > _MIN_INCONSISTENCY * np.linalg.norm(constant)
    )
