"""The adapter for Diffrax: its `diffeqsolve` and step size controller, under `jit` and `vmap`."""

import functools
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix

from ctrnn.core.arrays import Array
from ctrnn.core.precision import use_float64
from ctrnn.reports.comparison.problem import BenchmarkProblem, BenchmarkSolver, SolverOutput, evaluate_input
from ctrnn.solvers import StepHistory

_LOG_LENGTH = 1024  # a longer run is logged with a stride
_Controller: Any = diffrax.AbstractAdaptiveStepSizeController  # mypy treats its abstract fields as real ones


class _LoggingController(_Controller):
    """A controller with a log of its steps, and a step limit that is data and so needs no recompilation."""

    inner: Any
    max_steps: Array
    stride: Array | None  # None disables the log

    rtol = property(lambda self: self.inner.rtol)
    atol = property(lambda self: self.inner.atol)
    norm = property(lambda self: self.inner.norm)

    def wrap(self, direction: Any) -> "_LoggingController":
        return _LoggingController(self.inner.wrap(direction), self.max_steps, self.stride)

    def init(self, *arguments: Any) -> Any:
        t1, state = self.inner.init(*arguments)
        return t1, (state, jnp.zeros((), int), jnp.zeros((0 if self.stride is None else _LOG_LENGTH, 2)))

    def adapt_step_size(self, t0: Array, t1: Array, *arguments: Any) -> Any:
        state, count, log = arguments[-1]
        accepted, *next_step, state, result = self.inner.adapt_step_size(t0, t1, *arguments[:-1], state)
        if self.stride is not None:  # a negative size marks a rejected step
            log = log.at[count // self.stride].set(jnp.array([t0, jnp.where(accepted, t1 - t0, t0 - t1)]))
        result = diffrax.RESULTS.where(count >= self.max_steps, diffrax.RESULTS.max_steps_reached, result)
        return accepted, *next_step, (state, count + 1, log), result


def _create_method(method: str) -> diffrax.AbstractSolver:
    solver_class = getattr(diffrax, method)
    if not issubclass(solver_class, diffrax.AbstractImplicitSolver):
        return solver_class()
    # The default root finder fails on half of the steps of a stiff network, and is ten times slower.
    return solver_class(root_finder=diffrax.with_stepsize_controller_tols(optimistix.Chord)())


@functools.partial(jax.jit, static_argnames="method")
def _solve_batch(
    data: Any, x0: Array, rtol: Array, max_steps: Array, stride: Array | None, method: str
) -> Any:
    system, flow, u, times, breakpoints, max_step, atol_ratio = data
    is_constant = isinstance(u, jax.Array)

    def compute_constant(time: Array, pattern: Array) -> Array:
        return flow.constant + system.project_input(evaluate_input(u, time, pattern))

    def compute_velocity(time: Array, state: Array, argument: Array) -> Array:
        constant = argument if is_constant else compute_constant(time, argument)
        return flow.replace_constant(constant).compute_velocity(state)

    def solve_pattern(start: Array, pattern: Array) -> Any:
        controller: Any = diffrax.PIDController(rtol, atol_ratio * rtol, dtmax=max_step)
        if len(breakpoints):
            controller = diffrax.ClipStepSizeController(controller, jump_ts=breakpoints)
        solution: Any = diffrax.diffeqsolve(
            diffrax.ODETerm(compute_velocity),
            _create_method(method),
            times[0],
            times[-1],
            None,
            start,
            compute_constant(times[0], pattern) if is_constant else pattern,
            saveat=diffrax.SaveAt(ts=times, controller_state=True),
            stepsize_controller=_LoggingController(controller, max_steps, stride),
            adjoint=diffrax.ForwardMode(),  # a plain while loop, which compiles fastest
            max_steps=None,
            throw=False,
        )
        counts = solution.stats["num_accepted_steps"], solution.stats["num_rejected_steps"]
        log = solution.controller_state[2]
        return solution.ys, solution.result == diffrax.RESULTS.successful, *counts, log

    if len(x0) == 1:
        return jax.tree.map(lambda leaf: leaf[None], solve_pattern(x0[0], 0))
    return jax.vmap(solve_pattern)(x0, jnp.arange(len(x0)))


def build_diffrax_solver(problem: BenchmarkProblem, method: str) -> BenchmarkSolver:
    """Bind the Diffrax solver class named `method` to `problem`."""
    with use_float64():
        equation = problem.system, problem.system.bind_input(), problem.traced_u
        options = problem.times, problem.breakpoints, problem.max_step, problem.atol_ratio
        data = jax.device_put((*equation, *options))

    def call_kernel(x0: Array, rtol: float, max_steps: int) -> Any:
        # Logging slows a batch. An odd stride samples both kinds if accepted and rejected steps alternate.
        stride = (1 + max_steps // _LOG_LENGTH) | 1 if len(x0) == 1 else None
        with use_float64():
            return [*map(np.asarray, _solve_batch(data, x0, float(rtol), max_steps, stride, method))]

    def solve(rtol: float, max_steps: int) -> SolverOutput:
        x, ok, steps, rejected, _ = call_kernel(problem.x0, rtol, max_steps)
        return SolverOutput(x, ok, steps, rejected, None)

    def record_steps(rtol: float, max_steps: int) -> StepHistory:
        [log] = call_kernel(problem.x0[:1], rtol, max_steps)[-1]
        times, sizes = log[log[:, 1] != 0].T
        return StepHistory(times, np.abs(sizes), sizes > 0)

    return BenchmarkSolver(f"diffrax:{method}", "Diffrax", solve, record_steps, method.startswith("Kvaerno"))
