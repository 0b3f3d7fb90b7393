"""Integration of the transient at low accuracy, until the residual is small.

The steps are those of the exponential Runge-Kutta method of order 4 of Cox and Matthews (2002). It integrates
the leak -x / tau exactly, so widely spread time constants cost little. A map is iterated exactly instead.

An integration error can change the basin only if the flow amplifies it. So two perturbations are tracked, a
random one and the velocity itself, and a pattern is rejected once either has grown more than the accuracy of
the steps allows.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ctrnn.core.arrays import Array
from ctrnn.core.records import pytree_dataclass
from ctrnn.equilibrium.richardson import TINY
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow
from ctrnn.systems.scales import compute_relative_norm

EVALUATIONS_PER_STEP = 5
_ERROR_FLOOR = 3e-7  # the noise in a float32 estimate of a step's error
_STEPS_PER_SCALE = 4  # between two updates of the scale, each of which costs one product
_MAX_ERROR_RATIO = 2  # of an accepted step's error to its target
_STEP_SAFETY, _MIN_STEP_FACTOR, _MAX_STEP_FACTOR = 0.9, 0.2, 3  # the usual limits of a step size controller
_MAX_STEP_SIZE = 2  # in units of max(tau)
_MAX_SLOPE_CHANGE = 1.5  # relative: limits the weight of the low-order error estimate
_MAX_SERIES_ARGUMENT = 0.03  # below it the closed forms of the stage weights cancel in float32


class FastPathTolerances(NamedTuple):
    """The settings of one attempt. A kernel takes them as one array, so a second attempt compiles nothing."""

    step_error: float  # as a fraction of the distance travelled
    max_growth: float  # of a perturbation along the transient
    newton_threshold: float  # the relative residual at which Newton's method is first tried
    max_steps: int  # for each factor e between the time constants
    max_iterations: int  # of each linear solve
    safety_factor: float  # shortens the iterations' step and tightens their target


@pytree_dataclass
class TransientState:
    """The state of the integration. `growth` is a perturbation's norm over its smallest norm so far."""

    state: Array
    residual: Array
    coefficients: Array
    scale: Array
    perturbation: Array
    growth: Array  # (K, 2): of the random perturbation and of the velocity
    speed: Array
    distance: Array
    step_size: Array
    step_count: Array
    is_reliable: Array


def initialize_transient(
    flow: DynamicalSystem, start: Array, floor: Array, probe: Array, step_error: Array, is_reliable: Array
) -> TransientState:
    """Return the state of the integration from `start` (K, N) before its first step."""
    residual, coefficients = flow.compute_residual(start), flow.compute_coefficients(start)
    scale, zeros = flow.compute_state_scale(start, floor, residual), jnp.zeros(len(start), start.dtype)
    return TransientState(
        start,
        residual,
        coefficients,
        scale,
        perturbation=scale * probe,
        growth=jnp.ones((len(start), 2), start.dtype),
        speed=zeros + jnp.inf,
        distance=zeros,
        step_size=zeros + 2 * step_error**0.25,
        step_count=zeros.astype("int32"),
        is_reliable=is_reliable,
    )


def integrate_transient(
    flow: DynamicalSystem,
    transient: TransientState,
    floor: Array,
    threshold: Array,
    tolerances: FastPathTolerances,
) -> TransientState:
    """Step each pattern until its relative residual is below its `threshold` (K,), or it is not reliable."""
    leak = (flow.tau.min() / flow.tau).clip(TINY)  # an underflow would make max_steps infinite
    max_steps = tolerances.max_steps * (1 - jnp.log(leak.min()))

    def get_active_mask(current: TransientState) -> Array:
        return current.is_reliable & ~(compute_relative_norm(current.residual, current.scale) < threshold)

    def take_step(carry: tuple[TransientState, Array, Array]) -> tuple[TransientState, Array, Array]:
        current, active_mask, iteration = carry
        scale = jax.lax.cond(
            iteration % _STEPS_PER_SCALE == 0,
            lambda: flow.compute_state_scale(current.state, floor, current.residual),
            lambda: current.scale,
        )
        current = dataclasses.replace(current, scale=jnp.where(active_mask[:, None], scale, current.scale))
        if flow.is_discrete:
            current = _iterate_map(flow, current, active_mask)
        else:
            current = _try_step(flow, current, leak, active_mask, tolerances.step_error)
        is_reliable = current.is_reliable & (current.growth.max(axis=1) <= tolerances.max_growth)
        current = dataclasses.replace(current, is_reliable=is_reliable & (current.step_count <= max_steps))
        return current, get_active_mask(current), iteration + 1

    initial = transient, get_active_mask(transient), 1
    return jax.lax.while_loop(lambda carry: carry[1].any(), take_step, initial)[0]


def _iterate_map(flow: DynamicalSystem, current: TransientState, active_mask: Array) -> TransientState:
    state = jnp.where(active_mask[:, None], flow.compute_next_state(current.state), current.state)
    return dataclasses.replace(
        current,
        state=state,
        residual=flow.compute_residual(state),
        coefficients=flow.compute_coefficients(state),
        step_count=current.step_count + active_mask,
    )


def _try_step(
    flow: DynamicalSystem, current: TransientState, leak: Array, active_mask: Array, step_error: Array
) -> TransientState:
    half, whole, middle, last = _compute_stage_weights(current.step_size[:, None] * leak)

    def evaluate_stage(offset: Array) -> tuple[Array, Array]:
        """Return the change of the residual without the leak, and the coefficients."""
        state = current.state + offset
        return flow.compute_residual(state) + offset - current.residual, flow.compute_coefficients(state)

    first, _ = evaluate_stage(half * current.residual)
    second, midpoint_coefficients = evaluate_stage(half * (current.residual + first))
    third, _ = evaluate_stage(whole * current.residual + 2 * half * second)
    change = whole * current.residual + middle * (first + second) + last * third
    state = current.state + change
    residual, coefficients = flow.compute_residual(state), flow.compute_coefficients(state)
    scale = jnp.maximum(current.scale, abs(state))

    # The embedded estimate is unreliable across a kink and in saturation, where one of lower order applies.
    curvature = abs(first + second - third)
    if isinstance(flow, NetworkFlow):
        slope_change = _measure_slope_change(flow, current.coefficients, midpoint_coefficients, coefficients)
    elif flow.is_smooth:
        stage_norm = compute_relative_norm(abs(first) + abs(third), scale)
        slope_change = 2 * compute_relative_norm(curvature, scale) / (stage_norm + TINY)
    else:
        slope_change = jnp.ones(len(state), state.dtype)
    low_order_error = compute_relative_norm(middle * (abs(first - second) + curvature), scale)
    error = compute_relative_norm(last * (residual + change - current.residual - third), scale)
    error += (slope_change.clip(None, _MAX_SLOPE_CHANGE) / 2) ** 2 * low_order_error
    distance = jnp.minimum(current.distance + compute_relative_norm(change, scale), 1)
    error_ratio = error / (step_error * distance + _ERROR_FLOOR)
    accepted = active_mask & (error_ratio < _MAX_ERROR_RATIO)

    response = flow.build_linearization(midpoint_coefficients).multiply_vectors(current.perturbation)
    perturbation = current.perturbation - whole * response
    length = _compute_length(perturbation / scale)
    stretch = length / _compute_length(current.perturbation / scale)
    max_scale = scale.max(axis=1, keepdims=True)
    speed = _compute_length(change / current.step_size[:, None] / max_scale) * max_scale[:, 0]
    growth = current.growth.clip(1) * jnp.stack([stretch, speed / current.speed], axis=1)

    def select_accepted(new: Array, old: Array) -> Array:
        return jnp.where(accepted[:, None] if new.ndim == 2 else accepted, new, old)

    factor = jnp.nan_to_num(_STEP_SAFETY * jax.lax.rsqrt(jnp.sqrt(error_ratio)), nan=_MIN_STEP_FACTOR)
    step_size = current.step_size * factor.clip(_MIN_STEP_FACTOR, _MAX_STEP_FACTOR)
    return TransientState(
        select_accepted(state, current.state),
        select_accepted(residual, current.residual),
        select_accepted(coefficients, current.coefficients),
        select_accepted(scale, current.scale),
        select_accepted(perturbation / length[:, None], current.perturbation),
        select_accepted(growth, current.growth),
        select_accepted(speed, current.speed),
        select_accepted(distance, current.distance),
        jnp.where(active_mask, jnp.minimum(step_size, _MAX_STEP_SIZE / leak.min()), current.step_size),
        current.step_count + active_mask,
        current.is_reliable,
    )


def _measure_slope_change(flow: NetworkFlow, start: Array, midpoint: Array, end: Array) -> Array:
    """Return the largest variation of a unit's slope over a step, relative to the steepest slope."""
    max_slope = getattr(flow.activation, "max_slope", None)
    if max_slope is None:
        max_slope = jnp.maximum(abs(end), abs(start)).max(axis=1, keepdims=True) + TINY
    return ((abs(midpoint - start) + abs(end - midpoint)) / max_slope).max(axis=1)


def _compute_stage_weights(elapsed: Array) -> tuple[Array, Array, Array, Array]:
    """Return the weights of the residual over half and all of the step, the middle stages and the last."""
    half = -jnp.expm1(-elapsed / 2)
    whole, is_short = half * (2 - half), elapsed < _MAX_SERIES_ARGUMENT
    linear = jnp.where(is_short, elapsed * (1 / 2 - elapsed / 6), 1 - whole / elapsed)
    quadratic = jnp.where(is_short, elapsed * (1 / 6 - elapsed / 24), 1 / 2 - linear / elapsed)
    return half, whole, 2 * linear - 4 * quadratic, 4 * quadratic - linear


def _compute_length(vector: Array) -> Array:
    return ((vector**2).sum(axis=-1) + TINY) ** 0.5
