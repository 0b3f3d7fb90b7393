"""Detection of low-rank weights by a randomised SVD (Halko, Martinsson and Tropp, 2011)."""

import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow

_EXACT_RTOL = 1e-13  # a remainder of this relative norm is rounding error
_SKETCH_WIDTHS = (8, 96)  # the narrow sketch is cheap, and suffices for most low-rank models


def compute_leading_factors(weights: Array, width: int) -> tuple[Array, Array, Array]:
    """Return U, V and the singular values of a near-optimal approximation U Vᵀ of rank `width`."""
    if width >= len(weights):
        left, values, rows = np.linalg.svd(weights)
        return left, rows.T * values, values
    sketch = weights @ np.random.default_rng(0).standard_normal((len(weights), width))
    basis = np.linalg.qr(weights @ (weights.T @ np.linalg.qr(sketch)[0]))[0]
    right, values, rotation = np.linalg.svd(weights.T @ basis, full_matrices=False)
    return basis @ rotation.T, right * values, values


def find_low_rank_factors(flow: DynamicalSystem, rtol: float = _EXACT_RTOL) -> tuple[Array, Array] | None:
    """Return (U, V) with W = U Vᵀ to `rtol`, for a network whose rank is below N / 2 and the sketch width."""
    if not isinstance(flow, NetworkFlow):
        return None
    weights = flow.weights.build_matrix()
    size, atol = len(weights), rtol * np.linalg.norm(weights)
    for width in _SKETCH_WIDTHS:
        left, right, values = compute_leading_factors(weights, width)
        rank = max(int((values > atol / 2).sum()), 1)
        if rank < width and 2 * rank < size:
            left, right = left[:, :rank].copy(), right[:, :rank].copy()
            return (left, right) if np.linalg.norm(weights - left @ right.T) <= atol else None
        if 2 * width >= size:
            break
    return None


def has_low_rank_spectrum(flow: DynamicalSystem) -> bool:
    """Return whether the eigenvalues of T⁻¹L follow from those of a small matrix."""
    return np.ptp(flow.tau) == 0 and find_low_rank_factors(flow) is not None
