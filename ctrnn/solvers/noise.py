"""The default step size of a run with noise.

The step must be short against the fastest mode, so that the variance of every mode is right. For a network,
the weights bound its rate. For a vector field, power iteration estimates the spectral radius of the Jacobian
at sampled states: first those that the drift and the noise can reach from x0, then those of the solution.
"""

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, get_namespace, is_traced
from ctrnn.execution.rowwise import map_rows
from ctrnn.solvers.methods.base import build_probe, compute_max_norm
from ctrnn.systems.activations import BuiltinActivation
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow

STEP_FRACTION = 0.1  # of the shortest time constant
_BOUND_STEP_FRACTION = 0.2  # of the inverse of a bound on the rates, which overestimates them
_POWER_ITERATION_COUNT = 8  # twice: to converge, and then to average the growth
# Fractions of the run over which the state is extrapolated. They span the 250 million steps of the longest.
_HORIZON_FRACTIONS = 2.0 ** -np.arange(3, 27)[::-1]
_MAX_SAMPLED_PATTERNS = 8
_MAX_SAMPLED_STATES = 512


def bound_network_step(flow: NetworkFlow) -> Array:
    """Return a step size that resolves every mode of a network."""
    slope = flow.activation.max_slope if isinstance(flow.activation, BuiltinActivation) else 1
    max_rate = ((1 + slope * flow.weights.compute_row_norms(1)) / flow.tau).max()
    return get_namespace(max_rate).minimum(STEP_FRACTION * flow.tau.min(), _BOUND_STEP_FRACTION / max_rate)


def estimate_initial_step(flow: DynamicalSystem, start: Array, noise: Array, duration: Array) -> Array:
    """Return a step size from the longest horizon within which no shorter time constant is reached."""
    rows = np.unique(np.linspace(0, len(start) - 1, _MAX_SAMPLED_PATTERNS).astype(int))
    flow = flow.replace_constant(flow.constant[rows] if flow.constant.ndim == 2 else flow.constant)
    start, horizons = start[rows], duration * _HORIZON_FRACTIONS[:, None, None]
    normals = np.random.default_rng(0).standard_normal((len(horizons), *start.shape))
    diffusion, drift = noise * horizons**0.5 * normals, horizons * flow.compute_velocity(start)
    xp = get_namespace(diffusion, drift)
    rates = _estimate_rates(flow, start + drift + xp.stack([diffusion, -diffusion])).max(axis=(0, 2))
    max_rates = xp.where(np.tri(len(horizons), dtype=bool), rates, 0).max(axis=1)
    horizons = horizons.ravel()
    return STEP_FRACTION * (horizons / xp.maximum(1, horizons * max_rates)).max()


def estimate_max_rate(flow: DynamicalSystem, states: np.ndarray) -> float:
    """Return the largest spectral radius over a sample of `states` (K, T, N). The input may vary too."""
    shape = states.shape[:2]
    indices = np.unravel_index(
        np.random.default_rng(0).integers(0, np.prod(shape), _MAX_SAMPLED_STATES), shape
    )
    inputs = np.broadcast_to(flow.constant, (*shape, flow.constant.shape[-1]))
    return float(_estimate_rates(flow.replace_constant(inputs[indices]), states[indices]).max())


def fit_step_to_times(step: Array, elapsed: Array) -> Array:
    """Shorten the step so that evenly spaced save times fall on the ends of steps."""
    if len(elapsed) > 1:
        spacing = elapsed[-1] / (len(elapsed) - 1)
        step = spacing / get_namespace(spacing, step).ceil(spacing / step)
    return jax.lax.stop_gradient(step) if is_traced(step) else step


def _estimate_rates(flow: DynamicalSystem, states: Array) -> Array:
    return map_rows(_estimate_spectral_radius, flow.replace_constant(None), flow.constant, states)


def _estimate_spectral_radius(flow: DynamicalSystem, constant: Array, state: Array) -> Array:
    """Return the spectral radius of the Jacobian, or 0 where it is not finite."""
    linearization = flow.replace_constant(constant).linearize_residual(state)

    def multiply_probe(probe: Array, _: None) -> tuple[Array, Array]:
        image = (linearization.multiply_vectors(probe) / flow.tau).astype(probe.dtype)
        norm = compute_max_norm(image)
        return image / norm, jnp.log(norm)

    log_growth = jax.lax.scan(multiply_probe, build_probe(state), length=2 * _POWER_ITERATION_COUNT)[1]
    radius = jnp.exp(log_growth[_POWER_ITERATION_COUNT:].mean())
    return jnp.where(jnp.isfinite(radius), radius, 0)
