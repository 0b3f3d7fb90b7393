"""How far a system is from its linearisation around an equilibrium, for NumPy and JAX arrays alike.

By the small-gain theorem, a relative change ε of the Jacobian cannot undo the decay of a linearisation whose
feedback has the gain G while ε G < 1. At the saddle of a fold, ε G = 1 exactly. Both factors are
dimensionless, so the test does not depend on the units of state or time.

A network's nonlinearity is elementwise, so ε is measured for every unit over the whole range of its drive.
For relu, ε = 0 means that no unit switches, and the linearisation is then exact. Any other system can only be
sampled, so its callers apply the test much closer to the equilibrium.
"""

import numpy as np

from ctrnn.core.arrays import Array, get_namespace
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow
from ctrnn.systems.scales import compute_relative_norm

_ROUNDING_ERROR_FACTOR = 8  # in units of eps: the errors of the terms of a Taylor remainder


def compute_negligible_slope(flow: NetworkFlow) -> Array:
    """Return 1 / ‖W‖∞. Changing every slope by a fraction ε of it changes ‖D W‖∞ by at most ε."""
    norm = flow.weights.compute_row_norms(1).max()
    return 1 / (norm + float(np.finfo(norm.dtype).tiny) ** 0.5)


def measure_activation_nonlinearity(
    flow: NetworkFlow, drive: Array, radius: Array, negligible_slope: Array
) -> Array:
    """Return each pattern's largest relative difference between a slope and its secants to ±radius."""
    xp, limits = get_namespace(drive, radius), np.finfo(drive.dtype)
    rates, slopes = flow.activation(drive), flow.activation.compute_slope(drive)
    remainder = xp.maximum(
        abs(flow.activation(drive + radius) - rates - slopes * radius),
        abs(flow.activation(drive - radius) - rates + slopes * radius),
    )
    rounding = _ROUNDING_ERROR_FACTOR * limits.eps * (abs(rates) + abs(slopes * drive))
    linear_change = (abs(slopes) + negligible_slope) * radius
    return ((remainder - rounding) / (linear_change + limits.tiny)).max(axis=-1).clip(0)


def sample_nonlinearity(
    flow: DynamicalSystem, root: Array, state: Array, radius: Array, scale: Array
) -> Array:
    """Return the largest relative Taylor remainder of the residual at four corners of root ± radius.

    They are the corner towards `state`, a pseudorandom one, and their opposites.
    """
    xp, limits = get_namespace(root, radius), np.finfo(root.dtype)
    random_signs = np.random.default_rng(0).choice(np.array([-1, 1], root.dtype), root.shape[-1])
    corners = xp.stack([xp.where(state < root, -radius, radius), random_signs * radius])
    offsets = xp.concatenate([corners, -corners, 0 * corners[:1]])
    residuals, responses = flow.compute_residual(root + offsets), flow.linearize_residual(root)
    remainders = residuals[:-1] - residuals[-1] + responses.multiply_vectors(offsets[:-1])
    remainder = compute_relative_norm(remainders, scale).max(axis=0) - _ROUNDING_ERROR_FACTOR * limits.eps
    return remainder.clip(0) / (compute_relative_norm(radius, scale) + limits.tiny)


def measure_nonlinearity(
    flow: DynamicalSystem, root: Array, state: Array, radius: Array, scale: Array
) -> Array:
    """Return ε for the states within `radius` (..., N) of `root`, of which `state` is one."""
    if not isinstance(flow, NetworkFlow):
        return sample_nonlinearity(flow, root, state, radius, scale) * (flow.time_scale / flow.tau.max())
    drive_radius = flow.weights.map_entries(abs).multiply_vectors(radius) if flow.form == "rate" else radius
    return measure_activation_nonlinearity(
        flow, flow.compute_drive(root), drive_radius, compute_negligible_slope(flow)
    )
