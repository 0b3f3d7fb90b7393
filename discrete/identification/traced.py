"""A fitted model under jit, vmap and grad."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.precision import allow_promotion
from discrete.identification.experiments import gather_taps
from discrete.identification.rollout import FILTER_KEYS
from discrete.identification.runtime import (
    MAX_MEMBER_DEVIATION,
    FilterState,
    ModelArrays,
    combine_members,
    filter_row,
    initialize_filter,
    prune_hypotheses,
    simulate_row,
    standardize_signal,
)

_OVERFLOW_FRACTION = 1e-8  # of the largest float: a smaller state cannot overflow in one row


@jax.custom_jvp
def _combine_members(outputs: Array, scale: Array) -> Array:
    return combine_members({"smoothing_scale": scale}, outputs, jnp)


@_combine_members.defjvp
@allow_promotion()
def _differentiate_combination(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Differentiate the optimality condition, which is much cheaper than the Newton iteration."""
    (outputs, scale), (output_tangents, scale_tangent) = primals, tangents
    location, ordered, count = _combine_members(outputs, scale), jnp.sort(outputs, axis=0), len(outputs)
    residuals = (outputs - location) / jnp.where(scale > 0, scale, 1)
    is_near = jnp.abs(residuals) < MAX_MEMBER_DEVIATION
    residuals = jnp.where(is_near & (scale > 0), residuals, 0)
    is_median = (outputs == ordered[(count - 1) // 2]) | (outputs == ordered[count // 2])
    is_used = jnp.where(scale > 0, is_near, is_median)
    weights = jnp.where(is_used, jax.lax.rsqrt(1 + residuals**2) ** 3, 0)
    changes = jnp.where(is_used, output_tangents - residuals * scale_tangent, 0)
    return location, (weights / weights.sum(axis=0) * changes).sum(axis=0)


def compute_traced_output(arrays: ModelArrays, outputs: Array) -> Array:
    """Return `runtime.compute_output`, with an implicit derivative."""
    return _combine_members(outputs, arrays["smoothing_scale"]) * arrays["y_scale"] + arrays["y_mean"]


@allow_promotion()
def simulate_traced(arrays: ModelArrays, u: Array, y0: Array) -> Array:
    """Return the free run (T, outputs) of traced signals, in physical units and the caller's precision."""
    dtype, rows = jnp.result_type(float), np.arange(len(u))
    taps = gather_taps(standardize_signal(arrays, "u", u), arrays["taps"], rows)
    weights = {name: arrays[name] for name in (*FILTER_KEYS, "y_mean", "y_scale")}
    operands = weights, initialize_filter(arrays), taps, standardize_signal(arrays, "y", y0)
    is_unknown = arrays["taps"][:, 1] > rows[: min(len(y0), arrays["settling"]), None]
    outputs = _scan_experiment(*jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), operands), is_unknown)
    return outputs.at[: len(y0)].set(jnp.where(jnp.isnan(y0), outputs[: len(y0)], y0))


@jax.jit
def _scan_experiment(
    weights: ModelArrays, state: FilterState, taps: Array, y0: Array, is_unknown: Array
) -> Array:
    """Filter all hypotheses over the rows of `is_unknown`, the best over the rest of y0, then run freely."""

    def step_filter(state: FilterState, row: Any) -> Any:
        return filter_row(weights, state, *row, xp=jnp)  # type: ignore[misc]

    def step_free_run(carry: Any, row: Array) -> Any:
        # An overflowed member is evaluated at a finite state, since 0 * NaN would make every gradient NaN.
        (x, profile), limit = carry, _OVERFLOW_FRACTION * jnp.finfo(row.dtype).max
        is_bounded = (jnp.abs(x) < limit).all(axis=1, keepdims=True)
        x, profile, outputs = simulate_row(weights, jnp.where(is_bounded, x, limit), profile, row, jnp)
        return (jnp.where(is_bounded, x, jnp.nan), profile), jnp.where(is_bounded, outputs, jnp.nan)

    settled, measured = len(is_unknown), len(y0)
    state, outputs = jax.lax.scan(step_filter, state, (taps[:settled], y0[:settled], is_unknown))
    state, parts = prune_hypotheses(state), [outputs]
    if measured > settled:
        state, outputs = jax.lax.scan(step_filter, state, (taps[settled:measured], y0[settled:]))
        parts.append(outputs)
    parts.append(jax.lax.scan(step_free_run, (state.x[:, 0], state.profile), taps[measured:])[1])
    return compute_traced_output(weights, jnp.concatenate(parts).swapaxes(0, 1))
