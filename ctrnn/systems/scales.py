"""The norms in which tolerances and residuals are measured, for NumPy and JAX arrays alike."""

import numpy as np

from ctrnn.core.arrays import Array, get_namespace
from ctrnn.systems.dynamical_system import DynamicalSystem

# Above 1, tolerances stay absolute until they reach this fraction of the scale, where rounding takes over.
_FLOAT64_HEADROOM = 1e-3


def compute_relative_norm(vector: Array, scale: Array) -> Array:
    """Return the largest magnitude in each row of `vector`, in units of `scale`."""
    return (abs(vector) / scale).max(axis=-1)


def compute_tolerance_scale(state: Array, scale: Array) -> Array:
    """Return what `tol` and a reported residual are relative to, from a state and its scale."""
    headroom = _FLOAT64_HEADROOM if scale.dtype == np.float64 else 1
    return get_namespace(state, scale).maximum(scale.clip(None, (headroom * scale).clip(1)), abs(state))


def compute_relative_residual(flow: DynamicalSystem, state: Array, floor: Array) -> Array:
    """Return the largest residual of each pattern, in the norm of `tol`."""
    scale = compute_tolerance_scale(state, flow.compute_state_scale(state, floor))
    return compute_relative_norm(flow.compute_residual(state), scale)
