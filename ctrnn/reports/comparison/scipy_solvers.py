"""The adapter for SciPy's solvers, which integrate one pattern at a time with the exact Jacobian.

A network's right-hand side is evaluated in NumPy. A vector field's is one compiled JAX call, or a direct call
of the user's function if that runs in NumPy and is faster: for the van der Pol oscillator, JAX's dispatch
takes 13 times as long as the function.
"""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.integrate
from scipy.special import expit

from ctrnn.core.arrays import Array
from ctrnn.core.closures import Closure, call_compiled
from ctrnn.core.precision import use_float64
from ctrnn.reports.comparison.problem import BenchmarkProblem, BenchmarkSolver, SolverOutput, evaluate_input
from ctrnn.reports.comparison.timer import BenchmarkTimer, measure_min_seconds
from ctrnn.solvers import Signal, StepHistory
from ctrnn.systems.activations import BuiltinActivation
from ctrnn.systems.network import Network

OdeFunction = Callable[[float, Array], Array]
NumpyFunction = Callable[[Array, float, Array], Array]  # of the input, the time and the state
# Returns the right-hand side and the Jacobian of a pattern on the segment that starts at the given time.
EquationFactory = Callable[[int, float], tuple[OdeFunction, OdeFunction]]

_IMPLICIT_METHODS = ("LSODA", "BDF", "Radau")
# With the shared NumPy versions of these two, an evaluation at 8 units takes 2.0 and 1.5 times as long.
_FASTER_ACTIVATIONS = {"logistic": expit, "softplus": lambda drive: np.logaddexp(drive, 0)}


def build_scipy_solver(problem: BenchmarkProblem, method: str) -> BenchmarkSolver:
    """Bind the class `method` of `scipy.integrate` to `problem`."""
    is_network, times = isinstance(problem.system, Network), problem.times
    with use_float64():
        get_equations = (_build_network_equations if is_network else _build_field_equations)(problem)
    segments = list(itertools.pairwise([times[0], *problem.breakpoints, times[-1]]))

    def integrate_pattern(pattern: int, rtol: float, max_steps: int) -> tuple[Array, list[float], int]:
        """Return the states, which are NaN after a failure, the step times and the number of evaluations."""
        states = np.full((len(times), problem.system.size), np.nan)
        states[0] = state = problem.x0[pattern].copy()
        step_times, saved_count, evaluation_count = [times[0]], 1, 0
        options = {"rtol": rtol, "atol": problem.atol_ratio * rtol, "max_step": problem.max_step}
        for start, end in segments:
            velocity, jacobian = get_equations(pattern, start)
            jacobian_option = {"jac": jacobian} if method in _IMPLICIT_METHODS else {}
            stepper = getattr(scipy.integrate, method)(
                velocity, start, state, end, **options, **jacobian_option
            )
            while stepper.status == "running" and len(step_times) <= max_steps:
                try:
                    stepper.step()
                except ValueError:  # the implicit methods raise it on overflow
                    break
                step_times.append(stepper.t)
                if stepper.status != "failed" and stepper.t >= times[min(saved_count, len(times) - 1)]:
                    rows = slice(saved_count, int(np.searchsorted(times, stepper.t, side="right")))
                    states[rows], saved_count = stepper.dense_output()(times[rows]).T, rows.stop
            state, evaluation_count = stepper.y, evaluation_count + stepper.nfev
            if stepper.status != "finished" or not np.isfinite(state).all():
                break
        return states, step_times, evaluation_count

    def integrate_patterns(count: int, rtol: float, max_steps: int) -> Any:
        with use_float64(), warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return zip(
                *(integrate_pattern(pattern, rtol, max_steps) for pattern in range(count)), strict=True
            )

    def solve(rtol: float, max_steps: int) -> SolverOutput:
        states, step_times, evaluations = integrate_patterns(len(problem.x0), rtol, max_steps)
        x, steps = np.array(states), np.array([*map(len, step_times)]) - 1
        return SolverOutput(x, np.isfinite(x).all(axis=(1, 2)), steps, None, np.array(evaluations))

    def record_steps(rtol: float, max_steps: int) -> StepHistory:
        _, [step_times], _ = integrate_patterns(1, rtol, max_steps)
        return StepHistory(np.array(step_times[:-1]), np.diff(step_times), np.ones(len(step_times) - 1, bool))

    return BenchmarkSolver(f"scipy:{method}", "SciPy", solve, record_steps, method in _IMPLICIT_METHODS)


def _is_piecewise_constant(u: Array | Signal | Closure) -> bool:
    return u.hold if isinstance(u, Signal) else not isinstance(u, Closure)


def _build_network_equations(problem: BenchmarkProblem) -> EquationFactory:
    net, u = problem.system, problem.traced_u
    flow = fast_flow = net.bind_input()
    if isinstance(activation := flow.activation, BuiltinActivation):
        fast_flow = flow.replace_fields(
            activation=_FASTER_ACTIVATIONS.get(activation.name, activation.numpy_function)
        )

    def get_equations(pattern: int, start: float) -> tuple[OdeFunction, OdeFunction]:
        def compute_constant(time: float) -> Array:
            if isinstance(u, Closure):
                values = np.asarray(call_compiled(u, np.float64(time)))
                return flow.constant + net.project_input(values[pattern] if values.ndim == 2 else values)
            return flow.constant + net.project_input(evaluate_input(u, time, pattern))

        if not _is_piecewise_constant(u):
            return (
                lambda time, x: fast_flow.replace_constant(compute_constant(time)).compute_velocity(x),
                lambda time, x: flow.replace_constant(compute_constant(time)).build_jacobian(x),
            )
        velocity = fast_flow.replace_constant(compute_constant(start)).compute_velocity
        jacobian = flow.replace_constant(compute_constant(start)).build_jacobian
        return lambda _, state: velocity(state), lambda _, state: jacobian(state)

    return get_equations


def _build_field_equations(problem: BenchmarkProblem) -> EquationFactory:
    """Compile the parameters and the input into the kernels, since each argument adds dispatch time."""
    flow, u = jax.device_put((problem.system.bind_input(), problem.traced_u))
    is_constant = _is_piecewise_constant(u)
    numpy_function = _get_numpy_function(problem) if is_constant else None

    def compute_velocity(time: Any, state: Array, argument: Array) -> Array:
        values = argument if is_constant else evaluate_input(u, time, argument)
        return flow.replace_constant(values).compute_velocity(state)

    velocity, jacobian = jax.jit(compute_velocity), jax.jit(jax.jacfwd(compute_velocity, argnums=1))

    def bind_kernel(kernel: Any, argument: Any) -> OdeFunction:
        argument = jax.device_put(argument)
        if is_constant:
            return lambda _, state: np.asarray(kernel(None, state, argument))
        return lambda time, state: np.asarray(kernel(float(time), state, argument))

    @functools.cache  # called in the first run, so that its cost counts as compile time
    def is_numpy_faster(function: NumpyFunction) -> bool:
        state, values = problem.x0[0], problem.evaluate_inputs(problem.times[0])[0]
        calls = (
            functools.partial(function, values, 0.0, state),
            functools.partial(bind_kernel(velocity, values), 0.0, state),
        )
        numpy_seconds, compiled_seconds = (
            measure_min_seconds(call, BenchmarkTimer(0).time_warm_call(call)[0]) for call in calls
        )
        return numpy_seconds <= compiled_seconds

    def get_equations(pattern: int, start: float) -> tuple[OdeFunction, OdeFunction]:
        argument = evaluate_input(problem.traced_u, start, pattern) if is_constant else pattern
        if numpy_function is not None and is_numpy_faster(numpy_function):
            return functools.partial(numpy_function, argument), bind_kernel(jacobian, argument)
        return bind_kernel(velocity, argument), bind_kernel(jacobian, argument)

    return get_equations


def _get_numpy_function(problem: BenchmarkProblem) -> NumpyFunction | None:
    """Return a vector field's function if it runs on read-only NumPy arrays without calling JAX."""
    field: Any = problem.system
    function, parameters = field.function, jax.tree.map(lambda leaf: leaf[()], field.parameters)
    try:
        with np.errstate(all="ignore"):
            value = function(problem.x0[0], problem.evaluate_inputs(problem.times[0])[0], parameters)
    except Exception:  # whatever it raises, the function needs JAX arrays, as for x.at[...]
        return None
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        return None
    return lambda u, _, state: np.array(function(state, u, parameters), float, ndmin=1)
