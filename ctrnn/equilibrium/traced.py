"""The driver for jit, vmap and grad: all stages in one program, differentiated implicitly.

The slow stages are while loops, which cost nothing when no pattern needs them, even under vmap. By the
implicit function theorem the equilibrium moves by L⁻¹ times the change of the residual at a fixed state.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from ctrnn.core.arrays import Array
from ctrnn.core.precision import allow_promotion
from ctrnn.core.status import Status
from ctrnn.equilibrium.adjoint import solve_linearization, transpose_flow
from ctrnn.equilibrium.fast_path import ATTEMPTS, Attempt, prepare_attempt, run_attempt, select_rows
from ctrnn.equilibrium.refinement import LinearProblem, prepare_refinement, refine_solution
from ctrnn.equilibrium.settings import RelaxationSettings, validate_settings
from ctrnn.equilibrium.stages import Driver, RelaxationState, initialize_relaxation, run_stages
from ctrnn.spectrum.states import classify_state
from ctrnn.systems.dynamical_system import DynamicalSystem

T = TypeVar("T")

_MIN_TOL = 64  # in units of eps


@dataclasses.dataclass
class _TracedDriver(Driver):
    settings: RelaxationSettings
    tol: Array

    def update_batch(
        self, mask: Array, function: Callable[..., T], flow: DynamicalSystem, arguments: tuple, results: T
    ) -> T:
        return select_rows(mask, function(flow, *arguments), results)

    def update_blocks(
        self, mask: Array, function: Callable[..., T], flow: DynamicalSystem, arguments: tuple, results: T
    ) -> T:
        def update_row(carry: tuple[Array, T]) -> tuple[Array, T]:
            pending, results = carry
            row = pending.argmax()
            update = function(flow.select_patterns(row), *jax.tree.map(lambda leaf: leaf[row], arguments))
            results = jax.tree.map(lambda leaf, value: leaf.at[row].set(value), results, update)
            return pending.at[row].set(False), results

        return jax.lax.while_loop(lambda carry: carry[0].any(), update_row, (mask, results))[1]

    def run_attempt(self, flow: DynamicalSystem, state: Array, start: Array, tolerances: Array) -> Attempt:
        return run_attempt(prepare_attempt((flow, self.tol, tolerances)), (state, start, flow.constant))

    def classify_states(self, flow: DynamicalSystem, state: Array, floor: Array) -> tuple[Array, Array]:
        return _classify_state(flow, state, floor)


@jax.jit  # two stages call it, and share its trace
def _classify_state(flow: DynamicalSystem, state: Array, floor: Array) -> tuple[Array, Array]:
    result = classify_state(flow, state, floor)
    return result.status, result.min_decay_rate * flow.tau.max()


def relax_traced(
    flow: DynamicalSystem, start: Array, settings: RelaxationSettings, *, throw: bool
) -> tuple[RelaxationState, Array]:
    """Relax starts (K, N), and return the result and `flow.compute_output` there.

    Derivatives are those of the equilibrium. For a failed pattern they are NaN if `throw`, and else zero.
    """
    dtype = jnp.result_type(float)
    flow, start = jax.tree.map(lambda leaf: _cast_floats(leaf, dtype), (flow, start))
    tol = jax.lax.stop_gradient(jnp.asarray(settings.tol, dtype).clip(_MIN_TOL * jnp.finfo(dtype).eps))
    arrays = jax.lax.stop_gradient((flow, start, tol, settings.dt, settings.max_time))
    result = _run_search(*arrays, settings._replace(tol=None, dt=None, max_time=None))
    is_stable = (result.status == Status.STABLE)[:, None]

    def replace_failed_rows(rows: Array, fallback: Array) -> Array:
        # A NaN in a failed pattern would contaminate the gradient of all, even with a zero cotangent.
        substitute = jnp.where(is_stable.any(), rows[is_stable.argmax()], jnp.nan_to_num(fallback))
        finite = jnp.where(jnp.isfinite(rows), rows, 0)
        tangent = finite - jax.lax.stop_gradient(finite)  # zero, but it passes the NaN gradient of `throw`
        return jnp.where(is_stable, rows, jax.lax.stop_gradient(substitute) + tangent)

    finite_flow = flow.replace_constant(replace_failed_rows(flow.constant, flow.constant))
    finite_state = replace_failed_rows(result.state, start)
    state = _attach_derivative(throw, finite_flow, finite_state, is_stable, result.step_size, tol)
    output = finite_flow.compute_output(jnp.where(is_stable, state, finite_state))
    if not throw:
        output = jnp.where(is_stable, output, arrays[0].compute_output(result.state))
        state = jnp.where(is_stable, state, result.state)
    return result._replace(state=state), output


def _cast_floats(leaf: Array, dtype: Any) -> Array:
    return jnp.asarray(leaf, dtype if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) else None)


@functools.partial(jax.jit, static_argnums=5)
def _run_search(
    flow: DynamicalSystem,
    start: Array,
    tol: Array,
    dt: Array | None,
    max_time: Array | None,
    settings: RelaxationSettings,
) -> RelaxationState:
    driver = _TracedDriver(settings._replace(dt=dt, max_time=max_time), tol)
    is_finite = jnp.isfinite(flow.compute_residual(start)).all(axis=1) & (flow.tau > 0).all()
    return run_stages(driver, flow, start, initialize_relaxation(start, is_finite))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach_derivative(
    throw: bool, flow: DynamicalSystem, state: Array, is_stable: Array, step_size: Array, tol: Array
) -> Array:
    return jnp.where(is_stable, state, jnp.nan) if throw else state


@_attach_derivative.defjvp
@allow_promotion()
def _differentiate_equilibrium(throw: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    flow, finite_state, is_stable, step_size, tol = primals
    state = _attach_derivative(throw, *primals)  # differentiable again, for higher derivatives
    finite_state = jnp.where(is_stable, state, finite_state)
    residual_change = jax.jvp(lambda flow: flow.compute_residual(finite_state), (flow,), (tangents[0],))[1]
    coefficients = flow.compute_coefficients(finite_state)

    def build_solver(oriented_flow: DynamicalSystem) -> Callable[[Any, Array], Array]:
        return lambda _, right_hand_side: _solve_linearization(
            *jax.lax.stop_gradient((oriented_flow, coefficients)),
            right_hand_side,
            is_stable,
            step_size,
            tol,
            throw,
        )

    return state, jax.lax.custom_linear_solve(
        flow.build_linearization(coefficients).multiply_vectors,
        residual_change,
        build_solver(flow),
        build_solver(transpose_flow(flow, coefficients)),
    )


@functools.partial(jax.jit, static_argnums=6)
def _solve_linearization(
    flow: DynamicalSystem,
    coefficients: Array,
    right_hand_side: Array,
    is_stable: Array,
    step_size: Array,
    tol: Array,
    throw: bool,
) -> Array:
    def solve_iteratively(flow: DynamicalSystem, problem: LinearProblem) -> tuple[Array, Array]:
        return refine_solution(prepare_refinement((flow, tol, ATTEMPTS[-1].max_iterations)), problem)

    driver, masked = _TracedDriver(validate_settings(), tol), jnp.where(is_stable, right_hand_side, 0)
    solution = solve_linearization(driver, flow, coefficients, masked, step_size, solve_iteratively)
    # A failed pattern that the loss excludes must not contaminate the gradient of the others.
    is_used = (right_hand_side != 0).any(axis=1, keepdims=True)
    return jnp.where(is_stable, solution, jnp.where(throw & is_used, jnp.nan, 0))
