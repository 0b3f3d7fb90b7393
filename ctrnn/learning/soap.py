"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of the running averages of G Gᵀ and Gᵀ G.

G is the gradient with respect to one matrix. Arrays of other shapes get plain Adam. When a basis is refreshed
the first moment is rotated into it, and so is the second, as if the old coordinates were uncorrelated.

Each array's gradient is divided by its first nonzero magnitude, so that the state can be float32 at any scale
of the loss. A gradient far above the recent norms is clipped, since it would inflate the second moment.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array

_MOMENTUM_DECAY, _VARIANCE_DECAY, _COVARIANCE_DECAY = 0.9, 0.99, 0.95
_EPSILON = 1e-12  # relative to the first gradient
_RELATIVE_EPSILON = 1e-5  # of the largest moment: float32 rotations leave noise in the null space of G
_MAX_ROTATED_SIZE = 1024  # a longer axis keeps its basis, as its eigendecomposition would dominate
_MIN_REFRESH_PERIOD, _SIZE_PER_REFRESH_STEP = 5, 16
_MAX_NORM_RATIO, _NORM_DECAY = 4.0, 0.9  # a gradient is clipped at this multiple of the running mean norm
# The learning rate rises, then decays as 1/sqrt(t), and falls to zero over the last fraction of the updates.
_LEARNING_RATE = 0.1
_WARMUP_UPDATES, _DECAY_UPDATES, _COOLDOWN_FRACTION = 10, 100, 0.4


class _ArrayState(NamedTuple):
    gradient_scale: Array
    momentum: Array
    variance: Array
    covariances: dict[int, Array]  # by axis
    bases: dict[int, Array]


class SoapState(NamedTuple):
    """The state of `Soap`."""

    update_count: Array
    clipped_count: Array
    mean_norm: Array
    arrays: list[_ArrayState]


class Soap(NamedTuple):
    """An optimizer with Optax's interface and its own schedule.

    Attributes:
        step_scales: For each array, the magnitude to which its steps are proportional.
        update_count: The planned number of updates.
    """

    step_scales: Any
    update_count: int

    def init(self, parameters: Any) -> SoapState:
        """Return the first state."""
        arrays = [_initialize_array(leaf.shape) for leaf in jax.tree.leaves(parameters)]
        return SoapState(jnp.zeros((), int), jnp.zeros((), int), jnp.zeros(()), arrays)

    def update(self, gradient: Any, state: SoapState, parameters: Any = None) -> tuple[Any, SoapState]:
        """Return the change of the parameters, and the next state."""
        leaves, structure = jax.tree.flatten(gradient)
        scales, count = jax.tree.leaves(self.step_scales), state.update_count + 1
        norm = jnp.sqrt(sum(jnp.sum((scale * leaf) ** 2) for scale, leaf in zip(scales, leaves, strict=True)))
        is_clipped = (norm > _MAX_NORM_RATIO * state.mean_norm) & (state.mean_norm > 0)
        factor = jnp.where(is_clipped, _MAX_NORM_RATIO * state.mean_norm / norm, 1)
        decay = jnp.where(state.mean_norm > 0, _NORM_DECAY, 0)
        mean_norm = decay * state.mean_norm + (1 - decay) * factor * norm
        results = [
            _update_array(factor * leaf, old, count) for leaf, old in zip(leaves, state.arrays, strict=True)
        ]
        rate = self._compute_learning_rate(count)
        changes = [-rate * scale * direction for scale, (direction, _) in zip(scales, results, strict=True)]
        state = SoapState(count, state.clipped_count + is_clipped, mean_norm, [new for _, new in results])
        return jax.tree.unflatten(structure, changes), state

    def _compute_learning_rate(self, count: Array) -> Array:
        cooldown = (1 - (count - 1) / float(max(self.update_count, 1))) / _COOLDOWN_FRACTION
        warmup = jnp.minimum(count / _WARMUP_UPDATES, 1)
        return _LEARNING_RATE * warmup * jnp.clip(cooldown, 0, 1) / jnp.sqrt(1 + count / _DECAY_UPDATES)


def _initialize_array(shape: tuple[int, ...]) -> _ArrayState:
    sizes = {
        axis: size for axis, size in enumerate(shape) if len(shape) == 2 and 1 < size <= _MAX_ROTATED_SIZE
    }
    zeros = jnp.zeros(shape, np.float32)
    covariances = {axis: jnp.zeros((size, size), np.float32) for axis, size in sizes.items()}
    bases = {axis: jnp.eye(size, dtype=np.float32) for axis, size in sizes.items()}
    return _ArrayState(jnp.zeros(()), zeros, zeros, covariances, bases)


def _rotate_array(array: Array, bases: dict[int, Array], *, inverse: bool = False) -> Array:
    """Return the coordinates of a matrix in the bases of its axes, or with `inverse` the matrix."""
    for axis, basis in bases.items():
        basis = basis.T if inverse else basis
        array = array @ basis if axis else basis.T @ array
    return array


def _refresh_bases(state: _ArrayState) -> _ArrayState:
    bases = {axis: jnp.linalg.eigh(covariance)[1] for axis, covariance in state.covariances.items()}
    rotations = {axis: state.bases[axis].T @ basis for axis, basis in bases.items()}
    return state._replace(
        momentum=_rotate_array(state.momentum, rotations),
        variance=_rotate_array(state.variance, jax.tree.map(jnp.square, rotations)),
        bases=bases,
    )


@jax.jit  # so that repeated traces of the optimizer are cached
def _update_array(gradient: Array, state: _ArrayState, count: Array) -> tuple[Array, _ArrayState]:
    """Return the direction of one array's step, with entries of order one, and its next state."""
    scale = jnp.where(state.gradient_scale > 0, state.gradient_scale, abs(gradient).max(initial=0))
    gradient = (gradient / jnp.where(scale > 0, scale, 1)).astype(np.float32)
    covariances = {
        axis: _COVARIANCE_DECAY * covariance + (gradient.T @ gradient if axis else gradient @ gradient.T)
        for axis, covariance in state.covariances.items()
    }
    state = state._replace(gradient_scale=scale, covariances=covariances)
    if covariances:
        period = max(_MIN_REFRESH_PERIOD, max(map(len, covariances.values())) // _SIZE_PER_REFRESH_STEP)
        is_due = (count % period == 0) | ((count < period) & (count & (count - 1) == 0))  # or a power of two
        state = jax.lax.cond(is_due, _refresh_bases, lambda state: state, state)
    rotated = _rotate_array(gradient, state.bases)
    momentum = _MOMENTUM_DECAY * state.momentum + (1 - _MOMENTUM_DECAY) * rotated
    variance = _VARIANCE_DECAY * state.variance + (1 - _VARIANCE_DECAY) * rotated**2
    deviation = jnp.sqrt(variance) + _EPSILON
    if covariances:
        deviation += _RELATIVE_EPSILON * deviation.max()
    bias_correction = jnp.sqrt(1 - _VARIANCE_DECAY**count) / (1 - _MOMENTUM_DECAY**count)
    direction = bias_correction * _rotate_array(momentum / deviation, state.bases, inverse=True).astype(float)
    return direction, state._replace(momentum=momentum, variance=variance)
