"""The stiff methods as Diffrax solvers, for `diffrax.diffeqsolve` with its controllers and events."""

from typing import Any, ClassVar

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

from ctrnn.core.arrays import Array
from ctrnn.solvers.inputs import Signal, build_function_forcing, build_sampled_forcing, trace_input
from ctrnn.solvers.methods.base import Tolerance, evaluate_polynomial
from ctrnn.solvers.methods.collocation import Radau
from ctrnn.solvers.methods.equation import Equation
from ctrnn.solvers.methods.rosenbrock import Rodas
from ctrnn.systems.network import Network, validate_network
from ctrnn.systems.network_flow import NetworkFlow

_PLACEHOLDER_STEP = 1e-12  # replaces the empty steps that Diffrax takes for finished members of a batch


class NetworkField(eqx.Module):
    """dx/dt of a network for one pattern. Pass `diffrax.ODETerm(NetworkField(net, u))` to `diffeqsolve`.

    Args:
        net: The network.
        u: The input: a constant (inputs,), a function of t, or a `Signal`, whose times the step size
            controller needs as `jump_ts`. Default zero.

    Raises:
        ValueError: If `u` is a batch or has the wrong shape.
    """

    flow: NetworkFlow
    forcing: Any
    breakpoints: Array | None

    def __init__(self, net: Network, u: Any = None) -> None:
        net = validate_network(net)
        self.forcing = self.breakpoints = input_rows = None
        if isinstance(u, Signal):
            self.forcing, self.breakpoints, input_rows = build_sampled_forcing(net, u.align_columns(net), 0.0)
        elif callable(u):
            self.forcing, input_rows = build_function_forcing(net, trace_input(net, u), 0.0)
        self.flow = net.bind_input(net.validate_input(u) if self.forcing is None else None)
        if input_rows is not None or self.flow.constant.ndim > 1:
            raise ValueError("u must be the input of one pattern; use jax.vmap for a batch")

    def _build_equation(self, time: Array) -> Equation:
        """Return the equation from `time` to the next breakpoint."""
        flow, forcing, breakpoints = jax.tree.map(jnp.asarray, (self.flow, self.forcing, self.breakpoints))
        if forcing is None:
            return Equation(flow)
        index = None if breakpoints is None else jnp.sum(breakpoints <= time)
        return Equation(flow, forcing.select_segment(breakpoints, index, None))

    def __call__(self, time: Array, state: Array, args: Any = None) -> Array:
        """Return dx/dt."""
        time = jnp.asarray(time, state.dtype)
        return self._build_equation(time).compute_velocity(time, state)


class _PolynomialInterpolation(diffrax.AbstractLocalInterpolation):
    t0: Any  # type: ignore[misc]
    t1: Any  # type: ignore[misc]
    coefficients: list[Array]

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> Array:
        if t1 is not None:
            return self.evaluate(t1) - self.evaluate(t0)
        fraction = (t0 - self.t0) / jnp.where(self.t1 > self.t0, self.t1 - self.t0, 1)
        return evaluate_polynomial(self.coefficients, fraction[None])[0]


class _NetworkSolver(diffrax.AbstractAdaptiveSolver):
    rtol: float = 1e-6
    atol: float = 1e-8

    term_structure: ClassVar = diffrax.ODETerm
    interpolation_cls: ClassVar = _PolynomialInterpolation
    method: eqx.AbstractClassVar[Any]
    method_order: eqx.AbstractClassVar[int]

    def order(self, terms: Any) -> int:
        return self.method_order

    def error_order(self, terms: Any) -> int:
        return self.method.error_order

    def init(self, terms: Any, t0: Any, t1: Any, y0: Array, args: Any) -> Any:
        equation, time, step = _prepare_step(terms, t0, t1, y0)
        return self.method.initialize_carry(equation, time, y0, step)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Array, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        equation, time, step = _prepare_step(terms, t0, t1, y0)
        tolerance = Tolerance.clip_to_precision(self.rtol, self.atol, equation.flow, y0)
        attempt = self.method.attempt_step(equation, time, y0, step, solver_state, tolerance)
        # The controller knows only the plain bound, so the error is scaled to enforce the implicit one.
        plain_bound = tolerance.compute_bound(y0, attempt.state)
        error = jnp.max(jnp.abs(attempt.error), axis=0) * plain_bound / attempt.error_bound
        failed = attempt.is_stability_limited | (getattr(terms, "direction", 1) < 0)
        state, error = jnp.where(failed, jnp.nan, attempt.state), jnp.where(failed, jnp.inf, error)
        return state, error, {"coefficients": attempt.dense_output}, attempt.carry, diffrax.RESULTS.successful

    def func(self, terms: Any, t0: Any, y0: Array, args: Any) -> Array:
        return terms.vf(t0, y0, args)


def _prepare_step(terms: Any, start: Any, end: Any, state: Array) -> tuple[Equation, Array, Array]:
    """Return the equation, the time and the step size."""
    field = getattr(getattr(terms, "term", terms), "vector_field", None)
    if not isinstance(field, NetworkField):
        raise ValueError(
            "terms must be diffrax.ODETerm(NetworkField(net, u)); "
            f"got a vector field of type {type(field).__name__}"
        )
    time, step = jnp.asarray(start, state.dtype), jnp.where(end > start, end - start, _PLACEHOLDER_STEP)
    return field._build_equation(time), time, step.astype(state.dtype)


class Rodas5P(_NetworkSolver):
    """A Rosenbrock method of order 5, forward in time only.

    Args:
        rtol: The step size controller's relative tolerance. Default 1e-6.
        atol: Its absolute tolerance. Default 1e-8.
    """

    method: ClassVar = Rodas()
    method_order: ClassVar = 5


class Radau9(_NetworkSolver):
    """Radau IIA collocation of order 9 without factorisation, forward in time only.

    Args:
        rtol: The step size controller's relative tolerance, to which the stages are iterated. Default 1e-6.
        atol: Its absolute tolerance. Default 1e-8.
    """

    method: ClassVar = Radau()
    method_order: ClassVar = 9
