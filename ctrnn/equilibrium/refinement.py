"""Iterative refinement: linear solves in a working precision, with residuals in the full precision.

The working precision is float32 for a network. A user's function keeps the precision in which it was traced,
since nothing is known about the cancellation inside it (Higham, Accuracy and Stability of Numerical
Algorithms, 2002, chapter 12).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ctrnn.core.arrays import Array
from ctrnn.equilibrium.richardson import TINY, RichardsonResult, run_richardson
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow
from ctrnn.systems.scales import compute_relative_norm

MAX_ROUNDS = 7
# Newton's method appears to converge on the ghost of a fold until its distance equals the bottleneck's width.
# A bottleneck narrower than this takes longer to pass than the default max_time.
MAX_ROOT_TOLERANCE = 1e-5
_MIN_RESIDUAL = 16  # in units of eps: the rounding error of a residual
_MIN_RTOL, _MAX_RTOL = 2e-5, 0.1  # of one round: float32's limit, and the least useful reduction
_INVERSE_NORM_SAFETY = 1.5  # the estimate of ‖L⁻¹‖ may still grow in this round


def cast_to_working_precision(flow: DynamicalSystem) -> DynamicalSystem:
    """Return the flow that iterations evaluate. A network has float32 weights and max(tau) = 1."""
    if not isinstance(flow, NetworkFlow):
        return flow
    network = flow.replace_fields(
        weights=flow.weights.map_entries(lambda entries: entries.astype("float32")),
        constant=flow.constant.astype("float32"),
        tau=(flow.tau / flow.tau.max()).astype("float32"),
    ).optimize_layout()
    return network.replace_fields(squared_weights=network.weights.map_entries(lambda entries: entries**2))


def compute_residual_target(tol: Array, inverse_norm: Array) -> Array:
    """Return the relative residual that puts a state within `tol` given ‖L⁻¹‖, as far as rounding allows."""
    return jnp.maximum(tol / inverse_norm.clip(1), _MIN_RESIDUAL * jnp.finfo(tol.dtype).eps)


def solve_correction(
    working_flow: DynamicalSystem,
    coefficients: Array,
    residual: Array,
    step_size: Array,
    scale: Array,
    active_mask: Array,
    rtol: Array,
    max_iterations: Array,
) -> RichardsonResult:
    """Solve L @ correction = residual in the working precision, to `rtol` relative to `scale`.

    Rows outside `active_mask` return zero. `residual_norm` is the fraction of the residual that remains.
    """
    scale = scale / scale.max(axis=-1, keepdims=True)
    norm = compute_relative_norm(residual, scale)[:, None].clip(jnp.finfo(residual.dtype).tiny)
    arrays = coefficients, jnp.where(active_mask[:, None], residual / norm, 0), step_size, scale, rtol
    coefficients, residual, step_size, scale, rtol = (part.astype(working_flow.tau.dtype) for part in arrays)
    operator = working_flow.build_linearization(coefficients)
    return run_richardson(operator, residual, step_size, scale, rtol, max_iterations).rescale(norm)


def estimate_inverse_norm(result: RichardsonResult, step_size: Array, scale: Array, norm: Array) -> Array:
    """Estimate ‖L⁻¹‖ from the solve of a residual of this `norm`: its gain, or its e-folding time."""
    decay_time = step_size[:, 0] * result.iteration_count / -jnp.log(result.residual_norm.clip(TINY, 0.5))
    return jnp.fmax(decay_time, compute_relative_norm(result.solution, scale) / norm)


class RefinementSetup(NamedTuple):
    """The arguments of `refine_solution` that all patterns share."""

    flow: DynamicalSystem
    working_flow: DynamicalSystem
    tol: Array
    max_iterations: Array


class LinearProblem(NamedTuple):
    """L z = right_hand_side for each row. A network needs neither `pattern_data` nor `scale`."""

    coefficients: Array
    right_hand_side: Array
    step_size: Array
    pattern_data: Any = None
    scale: Array | None = None  # of the entries of z, relative to each other


class _RefinementState(NamedTuple):
    solution: Array
    residual: Array
    inverse_norm: Array
    active_mask: Array
    is_valid: Array
    round_index: Array


def prepare_refinement(shared: tuple[DynamicalSystem, Array, Array]) -> RefinementSetup:
    """Return the setup for a flow, `tol` and `max_iterations`."""
    flow, tol, max_iterations = shared
    return RefinementSetup(flow, cast_to_working_precision(flow), tol, max_iterations)


def refine_solution(setup: RefinementSetup, problem: LinearProblem) -> tuple[Array, Array]:
    """Return z to the relative error `tol`, and whether each row converged."""
    flow, working_flow, tol, max_iterations = setup
    coefficients, right_hand_side, step_size, pattern_data, scale = problem
    if pattern_data is not None:
        flow = working_flow = flow.replace_pattern_data(pattern_data)
    scale = jnp.ones((1, 1), right_hand_side.dtype) if scale is None else scale

    def compute_target(solution: Array, inverse_norm: Array) -> Array:
        magnitude = compute_relative_norm(jnp.maximum(abs(solution), abs(right_hand_side)), scale)
        return compute_residual_target(tol, inverse_norm) * magnitude

    def run_round(current: _RefinementState) -> _RefinementState:
        norm, active_mask = compute_relative_norm(current.residual, scale), current.active_mask
        target = compute_target(current.solution, _INVERSE_NORM_SAFETY * current.inverse_norm)
        rtol = (target / norm).clip(_MIN_RTOL, _MAX_RTOL)
        correction = solve_correction(
            working_flow, coefficients, current.residual, step_size, scale, active_mask, rtol, max_iterations
        )
        solution = current.solution + jnp.where(active_mask[:, None], correction.solution, 0)
        residual = right_hand_side - flow.build_linearization(coefficients).multiply_vectors(solution)
        estimate = estimate_inverse_norm(correction, step_size, scale, norm)
        inverse_norm = jnp.maximum(current.inverse_norm, estimate)
        is_valid = current.is_valid & (~active_mask | (correction.residual_norm <= rtol))
        converged = compute_relative_norm(residual, scale) <= compute_target(solution, inverse_norm)
        active_mask &= is_valid & ~converged
        return _RefinementState(
            solution, residual, inverse_norm, active_mask, is_valid, current.round_index + 1
        )

    ones, is_nonzero = jnp.ones(len(coefficients), right_hand_side.dtype), (right_hand_side != 0).any(axis=-1)
    initial = _RefinementState(
        jnp.zeros_like(right_hand_side), right_hand_side, ones, is_nonzero, ones > 0, 0
    )
    final = jax.lax.while_loop(
        lambda current: current.active_mask.any() & (current.round_index < MAX_ROUNDS), run_round, initial
    )
    return final.solution, final.is_valid & ~final.active_mask
