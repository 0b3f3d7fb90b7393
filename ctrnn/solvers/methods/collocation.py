"""Radau IIA collocation with five stages (order 9, L-stable; Hairer and Wanner, 1996), without factorisation.

The stage increments Z, one row for each node, satisfy Z = z A R(x + Z), where R is the residual, A the
Runge-Kutta matrix and z = h / tau for each variable. In a network, the part of R that a small tau makes stiff
is the leak -x, which is diagonal. Treating only the leak implicitly gives the Jacobi iteration

    Z ← M(z) (R(x + Z) + Z),    M(z) = (I + z A)⁻¹ z A,    a 5 × 5 matrix for each variable.

An iteration is one product with W for all stages of all patterns, and the memory is N² + K·N. It contracts at
about the spectral radius of D W over the fast units, at any step size. Where that is near or above 1, the
step is reported as stability-limited, and a method with a factorisation takes over. For other systems, the
diagonal of the Jacobian replaces -1 / tau.

The error estimate is the defect of the collocation polynomial between nodes, so it bounds the dense output.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import legendre, polynomial

from ctrnn.core.arrays import Array
from ctrnn.solvers.methods.base import Method, StepAttempt, Tolerance, combine_vectors, compute_max_norm
from ctrnn.solvers.methods.equation import Equation, is_network
from ctrnn.solvers.methods.mixed_precision import build_mixed_equation, compute_reference_product
from ctrnn.systems.dynamical_system import DynamicalSystem

_STAGE_COUNT = 5
_MAX_ITERATIONS = 60
_DIVERGENCE_TEST_ITERATION = 6  # earlier iterations may grow transiently
_ITERATION_ERROR_FRACTION = 0.3  # of the error bound
_UNCONVERGED_ERROR = 100  # in error bounds; it about halves the step
_PREDICTOR_DEGREE = 3  # of the extrapolation of the previous step that starts the iteration
_MAX_PREDICTOR_RATIO = 3  # the range of that extrapolation, in previous steps
_DEFECT_FRACTION = 0.15  # of the step, over which a defect acts
_PROBE_INJECTION = 0.03  # of a fixed vector at each power iteration, so that no mode dies out
_MAX_DIAGONAL_PROBES = 64  # the diagonal is exact up to this size or bandwidth
_MIN_RELATIVE_STEP = 1e-3  # z of a variable without self-decay; any small value gives Picard iteration

_NODES = (1 + np.sort(legendre.legroots([0] * (_STAGE_COUNT - 1) + [-1, 1]).real)) / 2
_NODES[-1] = 1
_POWERS = np.arange(1, _STAGE_COUNT + 1)
# Each of these matrices maps the stage increments to a property of the collocation polynomial.
_TO_COEFFICIENTS = np.linalg.inv(_NODES[:, None] ** _POWERS)
_DEFECT_NODES = np.array([0, _NODES[2:4].mean()])
_TO_DEFECT_VALUES = (_DEFECT_NODES[:, None] ** _POWERS) @ _TO_COEFFICIENTS
_TO_DEFECT_SLOPES = (_POWERS * _DEFECT_NODES[:, None] ** (_POWERS - 1)) @ _TO_COEFFICIENTS
_TO_END_TAYLOR_SERIES = np.array([[math.comb(n, k) for n in _POWERS] for k in _POWERS]) @ _TO_COEFFICIENTS
_RUNGE_KUTTA_MATRIX = np.linalg.inv((_POWERS * _NODES[:, None] ** (_POWERS - 1)) @ _TO_COEFFICIENTS)


def _compute_rational_form() -> tuple[np.ndarray, np.ndarray]:
    """Return M(z) as a matrix polynomial over det(I + z A), by the Cayley-Hamilton theorem."""
    denominator = polynomial.polyfromroots(-np.linalg.eigvals(_RUNGE_KUTTA_MATRIX)).real[::-1]
    adjugate, numerator = np.eye(_STAGE_COUNT), [np.zeros((_STAGE_COUNT, _STAGE_COUNT))]
    for coefficient in denominator[1:]:
        numerator.append(_RUNGE_KUTTA_MATRIX @ adjugate)
        adjugate = coefficient * np.eye(_STAGE_COUNT) - numerator[-1]
    return np.array(numerator), denominator


_NUMERATOR, _DENOMINATOR = _compute_rational_form()


class _Carry(NamedTuple):
    probe: Array  # of the power iteration
    contraction: Array  # the estimated spectral radius of the iteration
    taylor_series: Array  # of the previous step, at its end
    previous_step: Array
    decay_rates: Array | None  # the diagonal of L; None for a network, whose leak is 1


@dataclasses.dataclass(frozen=True)
class Radau(Method):
    """The stiff method for large systems whose stiffness is on the diagonal of the Jacobian."""

    name = "radau9"
    error_order = _STAGE_COUNT + 1
    relative_cost = 10
    uses_mixed_precision: bool = False  # for the iterations, with the predictor as the reference

    def get_group_size(self, state_size: int) -> int:
        """Return few patterns, since the stages already fill a product."""
        return 8

    def initialize_carry(self, equation: Equation, time: Array, state: Array, step: Array) -> _Carry:
        """Start the power iteration, with a constant predictor."""
        flow, taylor_series = (
            equation.freeze_input(time),
            jnp.zeros((_PREDICTOR_DEGREE, len(state)), state.dtype),
        )
        decay_rates = None if is_network(flow) else _estimate_diagonal(*jax.lax.stop_gradient((flow, state)))
        return _Carry(_build_random_vector(state), jnp.zeros_like(step), taylor_series, step, decay_rates)

    def attempt_step(
        self, equation: Equation, time: Array, state: Array, step: Array, carry: _Carry, tolerance: Tolerance
    ) -> StepAttempt:
        """Take one step, and report it as stability-limited if the iteration does not converge."""
        nodes, z = _NODES.astype(state.dtype), step / equation.flow.tau
        residual_scale: Array = 1  # normalises the leak to 1
        if carry.decay_rates is not None:
            residual_scale = jax.lax.stop_gradient(1 / jnp.maximum(carry.decay_rates, _MIN_RELATIVE_STEP / z))
            z = z / residual_scale
        iteration_matrix = _build_iteration_matrix(z)
        probe, contraction = _update_contraction(equation.freeze_input(time), state, z, residual_scale, carry)
        offsets = nodes[:, None] * jnp.minimum(step / carry.previous_step, _MAX_PREDICTOR_RATIO)
        predictor = jax.lax.stop_gradient(
            sum(offsets ** (power + 1) * carry.taylor_series[power] for power in range(_PREDICTOR_DEGREE))
        )
        references = state + predictor
        products = compute_reference_product(equation.flow, references) if self.uses_mixed_precision else None

        def compute_stage_residual(
            time: Array, state: Array, reference: Array, product: Array | None
        ) -> Array:
            stage = (
                equation if product is None else build_mixed_equation(equation, reference, product, tolerance)
            )
            return residual_scale * stage.compute_residual(time, state)

        def update_stages(increments: Array) -> Array:
            arguments = time + nodes * step, state + increments, references, products
            explicit_terms = jax.vmap(compute_stage_residual)(*arguments) + increments
            return sum(iteration_matrix[index] * explicit_terms[index] for index in range(_STAGE_COUNT))

        def compute_bound(increments: Array) -> Array:
            return tolerance.compute_implicit_bound(state, state + increments[-1], jnp.min(z))

        def solve_linear(operator: Callable[[Array], Array], right_hand_side: Array) -> Array:
            return _iterate_to_fixed_point(
                lambda values: values - operator(values) + right_hand_side,
                right_hand_side,
                lambda values: tolerance.rtol * compute_max_norm(values) + jnp.finfo(state.dtype).tiny,
                contraction,
                jnp.max(z),
            )[0]

        # Implicit differentiation, since the iteration may stop before its derivatives have converged.
        increments, signed_count = jax.lax.custom_root(
            lambda increments: increments - update_stages(increments),
            predictor,
            lambda _, start: _iterate_to_fixed_point(
                update_stages, start, compute_bound, contraction, jnp.max(z)
            ),
            lambda operator, vector: jax.lax.custom_linear_solve(
                operator, vector, solve_linear, solve_linear
            ),
            has_aux=True,
        )
        converged = signed_count > 0

        def transform_stages(matrix: np.ndarray) -> Array:
            return sum(
                matrix[:, [index]].astype(state.dtype) * increments[index] for index in range(_STAGE_COUNT)
            )

        residuals = residual_scale * jax.vmap(equation.compute_residual)(
            time + _DEFECT_NODES.astype(state.dtype) * step, state + transform_stages(_TO_DEFECT_VALUES)
        )
        defect = z * residuals - transform_stages(_TO_DEFECT_SLOPES)
        error, error_bound = (
            defect * (_DEFECT_FRACTION / (1 + _DEFECT_FRACTION * z)),
            compute_bound(increments),
        )
        taylor_series = transform_stages(_TO_END_TAYLOR_SERIES[:_PREDICTOR_DEGREE])
        return StepAttempt(
            state + increments[-1],
            jnp.where(converged, error, _UNCONVERGED_ERROR * error_bound),
            error_bound,
            [state, *(combine_vectors(row, list(increments)) for row in _TO_COEFFICIENTS)],
            _Carry(probe, contraction, taylor_series, step, carry.decay_rates),
            (_STAGE_COUNT * jnp.abs(signed_count) + len(_DEFECT_NODES) + 1).astype(jnp.int32),
            ~converged,
        )


def _build_iteration_matrix(z: Array) -> Array:
    """Return M(z), indexed by column, row and variable. Dividing through by (1 + z)⁵ prevents overflow."""
    damping = 1 / (1 + z)
    basis = [(z * damping) ** power * damping ** (_STAGE_COUNT - power) for power in range(_STAGE_COUNT + 1)]
    columns = _NUMERATOR.transpose(0, 2, 1)[..., None].astype(z.dtype)
    inverse_denominator = 1 / combine_vectors(_DENOMINATOR, basis)
    return sum(columns[power] * (basis[power] * inverse_denominator) for power in _POWERS)


def _build_random_vector(state: Array) -> Array:
    return jnp.asarray(np.random.default_rng(0).uniform(-1, 1, len(state)), state.dtype)


def _estimate_diagonal(flow: DynamicalSystem, state: Array) -> Array:
    """Estimate the diagonal of L from products with interleaved vectors of random signs."""
    size, probe_count = len(state), min(len(state), _MAX_DIAGONAL_PROBES)
    signs, linearization = jnp.sign(_build_random_vector(state)), flow.linearize_residual(state)

    def add_probe(index: Array, diagonal: Array) -> Array:
        probe = jnp.where(jnp.arange(size) % probe_count == index, signs, 0)
        return diagonal + probe * linearization.multiply_vectors(probe)

    diagonal = jax.lax.fori_loop(0, probe_count, add_probe, jnp.zeros_like(state))
    return jnp.where(jnp.isfinite(diagonal), diagonal, 0)


def _update_contraction(
    flow: DynamicalSystem, state: Array, z: Array, residual_scale: Array, carry: _Carry
) -> tuple[Array, Array]:
    """Take one step of power iteration for the contraction factor, and return the new probe and estimate.

    The updates of the stages do not reveal a mode that hardly contracts, such as that of a line attractor.
    """
    product = residual_scale * flow.linearize_residual(state).multiply_vectors(carry.probe)
    image = z / (1 + z) * (carry.probe - product)
    norm = jnp.linalg.norm(image)
    contraction = (carry.contraction + norm / jnp.linalg.norm(carry.probe)) / 2
    injection = _PROBE_INJECTION / len(state) ** 0.5 * _build_random_vector(state)
    return jax.lax.stop_gradient((image / (norm + jnp.finfo(state.dtype).tiny) + injection, contraction))


def _iterate_to_fixed_point(
    update: Callable[[Array], Array],
    start: Array,
    compute_bound: Callable[[Array], Array],
    contraction: Array,
    max_z: Array,
) -> tuple[Array, Array]:
    """Return the fixed point and the iteration count, which is negated if the iteration did not converge."""

    def iterate(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        values, last_change, second_last_change, count, _, _ = carry
        updated = update(values)
        change = compute_max_norm((updated - values) * (1 / compute_bound(updated)))
        observed_contraction = jnp.sqrt(change / second_last_change)  # a complex mode makes one ratio uneven
        # The remaining error is a geometric series, and at most one change per time constant in the step.
        error = change / jnp.maximum(1 - jnp.maximum(observed_contraction, contraction), 1 / (1 + max_z))
        is_diverging = (count >= _DIVERGENCE_TEST_ITERATION) & (observed_contraction > 1)
        failed = ~jnp.isfinite(change) | is_diverging | (count >= _MAX_ITERATIONS)
        return (
            updated,
            change,
            last_change,
            count + 1,
            (error < _ITERATION_ERROR_FRACTION) & (count >= 1),
            failed,
        )

    infinity = jnp.full_like(max_z, jnp.inf)
    initial = (start, infinity, infinity, jnp.zeros_like(max_z), False, False)
    values, _, _, count, converged, _ = jax.lax.while_loop(
        lambda carry: ~(carry[4] | carry[5]), iterate, initial
    )
    return values, jnp.where(converged, count, -count)
