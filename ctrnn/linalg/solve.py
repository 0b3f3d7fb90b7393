"""Direct solution of linear systems, for NumPy and JAX arrays alike."""

from ctrnn.core.arrays import Array, get_namespace
from ctrnn.execution.interrupts import guard_linear_algebra
from ctrnn.linalg.operators import LinearOperator


@guard_linear_algebra
def solve_linear_system(operator: LinearOperator, right_hand_side: Array, *, shift: float = 0.0) -> Array:
    """Solve (A + shift·I) z = right_hand_side by LU factorisation.

    Args:
        operator: A, one matrix or one for each right-hand side.
        right_hand_side: Shape (..., N).
        shift: A small positive value regularises a singular A.

    Returns:
        z, of shape (..., N).
    """
    matrix = operator.build_matrix()
    xp = get_namespace(matrix, right_hand_side)
    if shift:
        matrix = matrix + shift * xp.eye(matrix.shape[-1], dtype=matrix.dtype)
    return xp.linalg.solve(matrix, right_hand_side[..., None])[..., 0]
