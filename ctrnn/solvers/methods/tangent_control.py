"""Error control for the derivatives of a trajectory.

Steps that are accurate for the state need not be accurate for its derivatives: at an equilibrium, any step
size passes. So while a run is differentiated, each step also integrates one tangent vector and controls its
error. The tangent represents a change of x0 and of the parameters, and of the input if it is differentiated.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ctrnn.core.arrays import Array
from ctrnn.core.records import pytree_dataclass, static_field
from ctrnn.solvers.methods.base import Method, StepAttempt, Tolerance, build_probe, compute_max_norm
from ctrnn.solvers.methods.equation import Equation, is_network
from ctrnn.systems.activations import GainActivation
from ctrnn.systems.dynamical_system import DynamicalSystem

_TANGENT_RTOL_FACTOR = 10  # the tangent's atol is this many times rtol times its norm
_MIN_TANGENT_NORM = 0.1  # it starts at zero and approaches a norm of order 1
_MAX_TANGENT_NORM = 1e3  # it is rescaled above this, since chaos would make it overflow


@pytree_dataclass
class _PerturbedForcing:
    """A forcing that can also return its directional derivative with respect to some of its arrays."""

    forcing: Any
    is_perturbed: tuple[bool, ...] = static_field()  # for each leaf of `forcing`
    segment: Any = None  # the arguments of `select_segment`

    def select_segment(self, *segment: Array) -> "_PerturbedForcing":
        return dataclasses.replace(self, segment=segment)

    def __call__(self, time: Array) -> Array:
        return self.forcing.select_segment(*self.segment)(time)

    def compute_tangent(self, time: Array) -> Array:
        leaves, structure = jax.tree.flatten(self.forcing)

        def evaluate_perturbed(size: Array) -> Array:
            pairs = zip(leaves, self.is_perturbed, strict=True)
            arrays = [
                leaf + size * build_probe(leaf) if is_perturbed else leaf for leaf, is_perturbed in pairs
            ]
            return jax.tree.unflatten(structure, arrays).select_segment(*self.segment)(time)

        return jax.jvp(evaluate_perturbed, (jnp.zeros_like(time),), (jnp.ones_like(time),))[1]


def mark_perturbed_forcing(forcing: Any, is_perturbed: Any) -> Any:
    """Return the forcing for `TangentErrorControl`, given which of its leaves are differentiated."""
    is_perturbed = tuple(jax.tree.leaves(is_perturbed))
    return _PerturbedForcing(forcing, is_perturbed) if any(is_perturbed) else forcing


@pytree_dataclass
class _TangentFlow(DynamicalSystem):
    """The linearisation of `flow` at `state`. Its state and `constant` are tangents of those of `flow`."""

    flow: DynamicalSystem
    state: Array
    constant: Array
    tau: Array
    has_input: bool = static_field()  # a zero tangent times an infinite derivative would be NaN

    def compute_residual(self, state: Array) -> Array:
        residual = -self.flow.linearize_residual(self.state).multiply_vectors(state)
        if self.has_input:
            residual += jax.jvp(self._compute_primal_residual, (self.flow.constant,), (self.constant,))[1]
        return residual

    def _compute_primal_residual(self, constant: Array) -> Array:
        return self.flow.replace_constant(constant).compute_residual(self.state)


@dataclasses.dataclass(frozen=True)
class TangentErrorControl:
    """A `Method` whose error estimate includes that of the tangent."""

    method: Method

    def __getattr__(self, name: str) -> Any:
        return getattr(self.method, name)

    def initialize_carry(self, equation: Equation, time: Array, state: Array, step: Array) -> Any:
        """Return the method's carry, and the tangent with its residual and its input."""
        flow, residual = jax.lax.stop_gradient(equation.freeze_input(time)), build_probe(state)
        if not is_network(flow):  # as in a network, the tangent then has order 1 in any unit of time
            residual = flow.linearize_residual(jax.lax.stop_gradient(state)).multiply_vectors(residual)
        tangent_carry = jnp.zeros_like(state), residual, jnp.zeros_like(flow.constant)
        return self.method.initialize_carry(equation, time, state, step), tangent_carry

    def attempt_step(
        self, equation: Equation, time: Array, state: Array, step: Array, carry: Any, tolerance: Tolerance
    ) -> StepAttempt:
        """Take one step of the state and one of the tangent."""
        attempt = self.method.attempt_step(equation, time, state, step, carry[0], tolerance)
        arguments = jax.lax.stop_gradient((equation, time, state, step, carry[1], tolerance))
        tangent_attempt, tangent_carry = self._step_tangent(*arguments)
        error, error_bound = jax.lax.stop_gradient((attempt.error, attempt.error_bound))
        tangent_error = compute_max_norm(tangent_attempt.error / tangent_attempt.error_bound)
        return dataclasses.replace(
            attempt,
            error=jnp.maximum(jnp.abs(error), tangent_error * error_bound),
            carry=(attempt.carry, tangent_carry),
            is_stability_limited=attempt.is_stability_limited | tangent_attempt.is_stability_limited,
        )

    def _step_tangent(
        self, equation: Equation, time: Array, state: Array, step: Array, carry: Any, tolerance: Tolerance
    ) -> tuple[StepAttempt, Any]:
        """Integrate the tangent's increment, with the equation linearised at the start of the step.

        The tangent continues from its previous residual. Continuing from its value, each new linearisation
        would excite the fast modes, and limit the step size to the shortest time constant.
        """
        (tangent, residual, previous_input), flow = carry, equation.freeze_input(time)
        forcing = None
        if isinstance(equation.forcing, _PerturbedForcing):
            forcing = jax.tree_util.Partial(_PerturbedForcing.compute_tangent, equation.forcing)
        if is_network(flow):
            gains = GainActivation(flow.compute_coefficients(state))
            flow = flow.replace_fields(activation=gains, constant=-previous_input)
        else:
            flow = _TangentFlow(flow, state, -previous_input, flow.tau, forcing is not None)
        linear, zero = Equation(flow, forcing, residual / flow.tau), jnp.zeros_like(state)

        norm = jnp.maximum(compute_max_norm(tangent), _MIN_TANGENT_NORM)
        atol = _TANGENT_RTOL_FACTOR * tolerance.rtol * norm + tolerance.atol
        tolerance = Tolerance.clip_to_precision(tolerance.rtol, atol, flow, norm)
        initial_carry = self.method.initialize_carry(linear, time, zero, step)
        attempt = self.method.attempt_step(linear, time, zero, step, initial_carry, tolerance)
        scale = 1 / jnp.maximum(1, norm / _MAX_TANGENT_NORM)
        return attempt, (
            scale * (tangent + attempt.state),
            scale * linear.compute_residual(time + step, attempt.state),
            previous_input if forcing is None else forcing(time + step),
        )
