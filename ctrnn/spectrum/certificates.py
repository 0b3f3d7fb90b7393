"""Certificates about every trajectory of a network: symmetry, and contraction.

The contraction tests are the classical conditions for global asymptotic stability (Forti and Tesi, 1995).
"""

import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.execution.interrupts import guard_linear_algebra
from ctrnn.systems.activations import BuiltinActivation
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow

_RTOL = 1e-9  # well above the rounding errors of weights that were computed or read from text


def find_symmetrizer(weights: Array) -> Array | None:
    """Return positive p with a mean of 1 for which diag(p) W is symmetric, or None if there is none."""
    atol, scales = _RTOL * abs(weights).max(), np.ones(len(weights))
    if abs(weights - weights.T).max() <= atol:
        return scales
    is_connected = (weights * weights.T > 0) & (abs(weights) > atol)
    is_pending = np.ones(len(weights), bool)
    stack: list[int] = []
    while is_pending.any():
        unit = stack.pop() if stack else int(is_pending.argmax())
        is_pending[unit] = False
        neighbors = np.flatnonzero(is_connected[unit] & is_pending)
        scales[neighbors] = scales[unit] * weights[unit, neighbors] / weights[neighbors, unit]
        is_pending[neighbors] = False
        stack.extend(neighbors)
    scaled = scales[:, None] * weights
    is_symmetric = abs(scaled - scaled.T) <= atol * np.minimum.outer(scales, scales) + _RTOL * abs(scaled)
    return scales / scales.mean() if is_symmetric.all() else None


@guard_linear_algebra
def find_contraction_certificate(flow: DynamicalSystem) -> str | None:
    """Return the test, in words, which proves that one equilibrium attracts every start under every input.

    The result is None if no test applies, as for any system but a network with a built-in activation.
    """
    if not isinstance(flow, NetworkFlow) or not isinstance(flow.activation, BuiltinActivation):
        return None
    gains = flow.activation.max_slope * flow.weights.build_matrix()
    # Self-inhibition only helps, so it is excluded from the comparison matrix.
    comparison = abs(gains)
    np.fill_diagonal(comparison, np.diag(gains).clip(0))
    if _is_m_matrix(np.eye(len(gains)) * (1 - _RTOL) - comparison):
        omitted = ", without self-inhibition," if (np.diag(gains) < 0).any() else ""
        return f"the absolute weights{omitted} times the steepest slope have a spectral radius below 1"
    # Lyapunov diagonal stability carries over to the rate form only where the two forms share trajectories.
    is_applicable = flow.form == "activation" or np.ptp(flow.tau) == 0 or find_symmetrizer(gains) is not None
    if is_applicable and _is_below_identity((gains + gains.T) / 2):
        return "the symmetric part of the weights times the steepest slope has every eigenvalue below 1"
    if _is_below_identity(gains.T @ gains):
        return "the 2-norm of the weights times the steepest slope is below 1"
    return None


def _is_m_matrix(matrix: Array) -> bool:
    try:
        return bool((np.linalg.solve(matrix, np.ones(len(matrix))) > 0).all())
    except np.linalg.LinAlgError:
        return False


def _is_below_identity(symmetric: Array) -> bool:
    try:
        np.linalg.cholesky(np.eye(len(symmetric)) * (1 - _RTOL) - symmetric)
    except np.linalg.LinAlgError:
        return False
    return True
