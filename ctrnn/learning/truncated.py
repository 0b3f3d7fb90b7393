"""The two truncated gradients with which recurrent backpropagation is compared (Liao et al., 2018)."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, compute_padded_size, convert_to_numpy
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow


def sum_neumann_series(shared: tuple[DynamicalSystem, int], batch: tuple[Any, Array, Array]) -> Array:
    """Return the first terms of v = Σ (I - Lᵀ)ᵏ error, for a batch of inputs, coefficients and errors."""
    (flow, term_count), (constant, coefficients, error) = shared, batch
    adjoint = flow.replace_constant(constant).build_adjoint(coefficients, error)
    return jax.lax.fori_loop(
        0, term_count, lambda _, v: v + adjoint.compute_residual(v), jnp.zeros_like(error)
    )


def unroll_steps(
    flow: DynamicalSystem, start: Array, step_count: int
) -> tuple[Array, Callable[[Array], tuple[Any, Array, Array]]]:
    """Take Euler steps of size min(tau), which for a map are its own steps.

    Returns:
        The final states, and a function for backpropagation through time. From the cotangent of those states
        it computes the cotangents of the weights or parameters, of the constant and of the residual.
    """
    block_size = compute_padded_size(math.isqrt(step_count - 1) + 1)
    arguments = flow, start, step_count, block_size

    def pull_back(cotangent: Array) -> tuple[Any, Array, Array]:
        return convert_to_numpy(_pull_back_steps(*arguments, cotangent))

    return np.asarray(_take_steps(*arguments, 0.0)), pull_back


@functools.partial(jax.jit, static_argnums=3)
def _take_steps(
    flow: DynamicalSystem, start: Array, step_count: Array, block_size: int, residual_offset: Array
) -> Array:
    """Step in `block_size` checkpointed blocks, so that backpropagation stores only 2·√steps states."""

    def take_step(state: Array, index: Array) -> tuple[Array, None]:
        change = flow.tau.min() / flow.tau * (flow.compute_residual(state) + residual_offset)
        return jnp.where(index < step_count, state + change, state), None

    run_block = jax.checkpoint(lambda state, indices: jax.lax.scan(take_step, state, indices))
    return jax.lax.scan(run_block, start, jnp.arange(block_size**2).reshape(block_size, block_size))[0]


@functools.partial(jax.jit, static_argnums=3)
def _pull_back_steps(
    flow: DynamicalSystem, start: Array, step_count: Array, block_size: int, cotangent: Array
) -> tuple[Any, Array, Array]:
    name = "weights" if isinstance(flow, NetworkFlow) else "parameters"

    def compute_final_state(parameters: Any, constant: Array, residual_offset: Array) -> Array:
        changed = flow.replace_fields(**{name: parameters}, constant=constant)
        return _take_steps(changed, start, step_count, block_size, residual_offset)

    return jax.vjp(compute_final_state, getattr(flow, name), flow.constant, jnp.zeros_like(start))[1](
        cotangent
    )
