"""An adapter from any Diffrax solver to `Method`."""

import dataclasses
import operator
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix

from ctrnn.core.arrays import Array
from ctrnn.solvers.inputs import FunctionForcing
from ctrnn.solvers.methods.base import Method, StepAttempt, Tolerance
from ctrnn.solvers.methods.equation import Equation, is_network

_INITIAL_TOLERANCE = Tolerance(1e-6, 1e-8, 0)  # `solver.init` needs one, but finds no root


def validate_diffrax_solver(solver: diffrax.AbstractSolver, dt: Any) -> None:
    """Reject a solver that needs another kind of equation, or that needs a `dt` which is missing."""
    name = type(solver).__name__
    if _build_terms(solver) is None:
        raise ValueError(
            f"diffrax.{name} needs an equation in several parts; use a solver for ordinary differential "
            "equations, such as diffrax.Heun(), which also supports noise"
        )
    if dt is None and not isinstance(solver, diffrax.AbstractAdaptiveSolver):
        raise ValueError(f"diffrax.{name} has no error estimate: pass a fixed step size as dt")


def convert_to_method(solver: diffrax.AbstractSolver) -> Method:
    """Return the method behind a solver of `for_diffrax`, or an adapter for any other."""
    return getattr(solver, "method", None) or _DiffraxAdapter(solver)


@dataclasses.dataclass(frozen=True)
class _DiffraxAdapter(Method):
    solver: diffrax.AbstractSolver

    @property
    def name(self) -> str:
        return f"diffrax:{type(self.solver).__name__}"

    @property
    def error_order(self) -> Any:
        return self.solver.error_order(_build_terms(self.solver)) or 2

    @property
    def relative_cost(self) -> int:
        return 10 if self._is_implicit else 1

    @property
    def _is_implicit(self) -> bool:
        return isinstance(self.solver, diffrax.AbstractImplicitSolver)

    def get_group_size(self, state_size: int) -> int:
        return 4 if self._is_implicit and state_size > 16 else 64

    def count_work_vectors(self, state_size: int) -> int:
        return super().count_work_vectors(state_size) + 4 * state_size * self._is_implicit

    def _set_root_tolerances(self, tolerance: Tolerance) -> Any:
        """Return the solver with the tolerances that its root finder would take from a controller."""
        solver: Any = self.solver
        if self._is_implicit:
            placeholder = diffrax.with_stepsize_controller_tols(diffrax.VeryChord)().rtol
            values = {"rtol": tolerance.rtol, "atol": jnp.min(tolerance.atol), "norm": optimistix.rms_norm}
            for name, value in values.items():
                if getattr(solver.root_finder, name, None) is placeholder:
                    solver = eqx.tree_at(operator.attrgetter(f"root_finder.{name}"), solver, value)
        return solver

    def initialize_carry(self, equation: Equation, time: Array, state: Array, step: Array) -> Any:
        solver = self._set_root_tolerances(_INITIAL_TOLERANCE)
        return solver.init(_build_terms(solver), jnp.zeros_like(step), step, state, (equation, time))

    def attempt_step(
        self, equation: Equation, time: Array, state: Array, step: Array, carry: Any, tolerance: Tolerance
    ) -> StepAttempt:
        solver = self._set_root_tolerances(jax.lax.stop_gradient(tolerance))
        # Samples and noise may jump between steps. A function of t has one value there.
        may_jump = (
            not isinstance(equation.forcing, FunctionForcing | None) or equation.extra_velocity is not None
        )
        next_state, error, dense_info, carry, result = solver.step(
            _build_terms(solver), jnp.zeros_like(step), step, state, (equation, time), carry, may_jump
        )
        if isinstance(solver, diffrax.LeapfrogMidpoint):  # its carry holds a time, whose origin has moved
            carry = (carry[0] - step, *carry[1:])
        error = jnp.where(
            result == diffrax.RESULTS.successful, 0 * state if error is None else error, jnp.inf
        )
        error_bound = tolerance.compute_bound(state, next_state)
        if self._is_implicit:
            relative_step = step / jnp.max(equation.flow.tau) if is_network(equation.flow) else 0
            error_bound = tolerance.compute_implicit_bound(state, next_state, relative_step)
        return StepAttempt(next_state, error, error_bound, (step, dense_info), carry, _count_stages(solver))

    def interpolate_states(self, dense_output: Any, fractions: Array) -> Array:
        step, dense_info = dense_output
        interpolation = self.solver.interpolation_cls(t0=jnp.zeros_like(step), t1=step, **dense_info)
        return jax.vmap(interpolation.evaluate)(fractions * step)


def _compute_velocity(offset: Array, state: Array, arguments: tuple[Equation, Array]) -> Array:
    """Return dx/dt. Diffrax counts time from the start of the step, so that short steps keep their digits."""
    equation, start_time = arguments
    return equation.compute_velocity(start_time + offset, state)


def _compute_zero_velocity(offset: Array, state: Array, arguments: Any) -> Array:
    return jnp.zeros_like(state)


def _build_terms(solver: diffrax.AbstractSolver) -> Any:
    """Return the equation in the solver's `term_structure`, or None if it has no such form."""
    structure, term = solver.term_structure, diffrax.ODETerm(_compute_velocity)
    if structure in (diffrax.AbstractTerm, diffrax.ODETerm):
        return term
    if structure == diffrax.KenCarp3.term_structure:  # an IMEX solver treats the whole equation implicitly
        return diffrax.MultiTerm(diffrax.ODETerm(_compute_zero_velocity), term)
    return None


def _count_stages(solver: Any) -> np.int32:
    """Return the evaluations in a step, without Newton iterations, which Diffrax does not report."""
    tableau = getattr(solver, "tableau", None)
    tableau = getattr(tableau, "tableaus", [tableau])[-1]
    return np.int32(1 if tableau is None else tableau.num_stages - tableau.fsal)
