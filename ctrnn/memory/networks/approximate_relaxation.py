"""Relaxation by a fixed number of Euler steps in float32, with no convergence or stability check.

Training and gain tuning relax hundreds of thousands of cues and need only approximate equilibria.
`Memory.recall` and `Memory.stored` do not use this module.
"""

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, compute_padded_size, pad_rows
from ctrnn.systems.network import Network
from ctrnn.systems.network_flow import NetworkFlow

_STEP_SIZE = 0.25  # in units of tau


def take_euler_steps(flow: NetworkFlow, state: Array, step_count: Array, dt: Array) -> Array:
    """Return the state after `step_count` Euler steps of size dt·tau."""
    return jax.lax.fori_loop(0, step_count, lambda _, x: x + dt * flow.compute_residual(x), state)


_take_euler_steps_jit = jax.jit(take_euler_steps)


def approximate_outputs(
    net: Network, u: np.ndarray, x0: np.ndarray | None = None, duration: int = 40
) -> np.ndarray:
    """Return the outputs of a network in the rate form after `duration` time constants."""
    size = compute_padded_size(len(u))
    flow = jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), net.bind_input(pad_rows(u, size)))
    start = (np.zeros((size, net.size)) if x0 is None else pad_rows(x0, size)).astype(np.float32)
    state = _take_euler_steps_jit(flow, start, round(duration / _STEP_SIZE), np.float32(_STEP_SIZE))
    return net.apply_readout(np.asarray(state, float)[: len(u)])


def compute_bias_gradient(
    flow: NetworkFlow, drive: Array, drive_gradient: Array, step_count: Array, dt: Array
) -> Array:
    """Return the gradient with respect to the bias of a loss that is a function of the equilibrium drives.

    It is `drive_gradient` plus the effect through the rates, which the adjoint system gives (Almeida, 1987).
    """
    slopes = flow.activation.compute_slope(drive)
    adjoint = flow.build_adjoint(slopes, flow.weights.transpose().multiply_vectors(drive_gradient))
    return drive_gradient + slopes * take_euler_steps(adjoint, jnp.zeros_like(drive), step_count, dt)
