"""Richardson iteration, which is Euler's method on the linearised flow: one product a step, and no matrix.

If a residual r decays under r ← r - L H r, for a diagonal matrix H of step sizes, then Σ H r = L⁻¹ r. So one
loop gives Newton's correction and the adjoint, and with a random r it tests stability.

With H = h T⁻¹ the partial sums are Euler's states eₙ, and exp(-T⁻¹L t) e₀ = Σ Poisson(n; t / h) eₙ for any h.
The linearised flow therefore stays inside their convex hull, however long the steps are. For a map, H = I
gives the linearised iterates themselves.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.linalg.operators import LinearOperator
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow, NetworkLinearization
from ctrnn.systems.scales import compute_relative_norm

TINY = 1e-30  # keeps a denominator positive, and is a normal number in float32
POWER_ITERATION_COUNT = 10
_STEPS_PER_NORM = 2  # a norm costs as much as a small product
_MISS_PROBABILITY = 1e-9  # that the probe decays although a mode does not
_MAX_GROWTH = 1e3  # of the residual, beyond which the iteration counts as divergent
_PROBE_COUNT = 4093  # a prime, so that round numbers in the weights spread over all probes
_MIN_COSINE = 0.1  # of an eigenvalue's angle: keeps the step positive where the estimate is unstable


class RichardsonResult(NamedTuple):
    """The result for each row."""

    solution: Array  # L⁻¹ times the residual, where that decayed
    drive_variation: Array  # the total variation of the nonlinearity's argument: a drive, or the state
    feedback_variation: Array  # that of the signal which a relative change of the Jacobian multiplies
    residual_norm: Array  # relative to the scale
    iteration_count: Array

    def rescale(self, factor: Array) -> "RichardsonResult":
        """Return the result for a residual that is `factor` times as large."""
        vectors = factor * self.solution, factor * self.drive_variation, factor * self.feedback_variation
        return RichardsonResult(*vectors, self.residual_norm, self.iteration_count)


def run_richardson(
    operator: LinearOperator,
    residual: Array,
    step_size: Array,
    scale: Array,
    target: Array,
    max_iterations: Array,
    compute_norm: Callable[[Array, Array], Array] = compute_relative_norm,
) -> RichardsonResult:
    """Iterate until each row's relative norm is below its `target`, diverges or reaches `max_iterations`."""
    initial_norm, multiply = compute_norm(residual, scale), _prepare_product(operator, residual)

    def get_active_mask(result: RichardsonResult) -> Array:
        is_bounded = result.residual_norm < _MAX_GROWTH * initial_norm
        return (result.residual_norm > target) & is_bounded & (result.iteration_count < max_iterations)

    def take_steps(carry: tuple[Array, RichardsonResult]) -> tuple[Array, RichardsonResult]:
        remainder, result = carry
        solution, drive_variation, feedback_variation = result[:3]
        for _ in range(_STEPS_PER_NORM):
            change = step_size * remainder
            response, drive, feedback = multiply(change), change, change
            if isinstance(operator, NetworkLinearization):
                # XLA shares this product with the one in `response`.
                drive = operator.weights.multiply_vectors(change) if operator.form == "rate" else change
                feedback = change - response
            drive_variation += abs(drive)
            feedback_variation += abs(feedback)
            solution, remainder = solution + change, remainder - response
        # Finished rows continue, which is cheaper than masking them. Only their norm and count are frozen.
        active_mask = get_active_mask(result)
        norm = jnp.where(active_mask, compute_norm(remainder, scale), result.residual_norm)
        count = result.iteration_count + _STEPS_PER_NORM * active_mask.astype("int32")
        return remainder, RichardsonResult(solution, drive_variation, feedback_variation, norm, count)

    zeros = jnp.zeros_like(residual)
    initial = RichardsonResult(zeros, zeros, zeros, initial_norm, jnp.zeros(len(residual), "int32"))
    remainder, result = jax.lax.while_loop(
        lambda carry: get_active_mask(carry[1]).any(), take_steps, (residual, initial)
    )
    return result._replace(solution=result.solution + step_size * remainder)


def _prepare_product(operator: LinearOperator, example: Array) -> Callable[[Array], Array]:
    """Return v ↦ L v. The primal evaluation inside a JVP is done here, once."""
    if isinstance(operator, NetworkLinearization):
        return operator.multiply_vectors
    return jax.linearize(operator.multiply_vectors, example)[1]


def draw_probe(flow: DynamicalSystem, size: int) -> Array:
    """Return a standard normal vector that the parameters select, so that no mode is always orthogonal to it.

    It is the same for every pattern, so that no status depends on the batch.
    """
    if isinstance(flow, NetworkFlow):
        arrays = [flow.weights.entries]
    else:
        arrays = jax.tree.leaves([vars(flow).get(name) for name in ("function", "parameters")])
    checksum = sum(
        jax.lax.bitcast_convert_type(array.astype("float32"), "uint32").sum(dtype="uint32")
        for array in arrays
        if jnp.issubdtype(array.dtype, jnp.floating)
    )
    return jax.lax.dynamic_slice_in_dim(_draw_normal_table(size), checksum % _PROBE_COUNT, size)


@functools.cache
def _draw_normal_table(size: int) -> np.ndarray:
    return np.random.default_rng(20).standard_normal(size + _PROBE_COUNT).astype(np.float32)


def estimate_stable_step(operator: LinearOperator, probe: Array, scale: Array) -> Array:
    """Return a step size (K, 1), at most 1, under which the modes of L will probably decay.

    Power iteration on I - L isolates the modes that a step of 1 damps least. Two steps of Arnoldi's method
    then give their eigenvalues, which may be a complex pair: that needs a shorter step than a real one.
    """
    product = _prepare_product(operator, scale)

    def compute_dot(left: Array, right: Array) -> Array:
        return (left * right).sum(axis=-1, keepdims=True)

    def normalize_vector(vector: Array) -> Array:
        return vector * jax.lax.rsqrt(compute_dot(vector, vector) + TINY)

    def multiply_scaled(vector: Array) -> Array:
        return product(scale * vector) / scale

    first = jax.lax.fori_loop(
        0,
        POWER_ITERATION_COUNT - 2,
        lambda _, vector: normalize_vector(vector - multiply_scaled(vector)),
        jnp.broadcast_to(probe, scale.shape),
    )
    first_image = multiply_scaled(first)
    orthogonal = first_image - (first_diagonal := compute_dot(first, first_image)) * first
    second = normalize_vector(orthogonal)
    second_image = multiply_scaled(second)
    second_diagonal = compute_dot(second, second_image)
    off_diagonal_product = compute_dot(first, second_image) * compute_dot(second, orthogonal)
    discriminant = (first_diagonal - second_diagonal) ** 2 / 4 + off_diagonal_product
    real_part = (first_diagonal + second_diagonal) / 2 + jnp.sqrt(discriminant.clip(0))
    modulus = jnp.sqrt(real_part**2 - discriminant.clip(None, 0) + TINY)
    # Euler's stability limit is 2 cos / |λ|. Half of it damps a complex pair best, and a real mode takes 3/4.
    cosine = (real_part / modulus).clip(_MIN_COSINE)
    return jnp.minimum(1, cosine * (1 + cosine**2 / 2) / modulus)


def run_probe(
    operator: LinearOperator,
    probe: Array,
    step_size: Array,
    scale: Array,
    active_mask: Array,
    max_iterations: Array,
) -> tuple[Array, RichardsonResult]:
    """Return whether the probe decays in each row of `active_mask`, and the result for a probe of norm 1.

    Its component along a left eigenvector whose mode does not decay never shrinks, and starts below
    _MISS_PROBABILITY with a probability below _MISS_PROBABILITY. That holds only if `step_size` is h / tau.
    """
    scale = scale / scale.max(axis=-1, keepdims=True)  # so that the target does not underflow
    residual = jnp.where(active_mask[:, None], scale * probe, 0)
    result = run_richardson(
        operator, residual, step_size, scale, _MISS_PROBABILITY, max_iterations, _compute_euclidean_norm
    )
    decays = active_mask & (result.residual_norm <= _MISS_PROBABILITY)
    return decays, result.rescale(1 / (scale * abs(probe).max()))


def _compute_euclidean_norm(vector: Array, scale: Array) -> Array:
    return jnp.sqrt(((vector / scale) ** 2).sum(axis=-1))
