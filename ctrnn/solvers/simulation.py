"""`simulate`: the states and outputs of a system over time."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, compute_padded_size, get_namespace, is_traced
from ctrnn.core.closures import Closure
from ctrnn.core.precision import allow_promotion, select_precision
from ctrnn.core.status import ConvergenceError, Work, format_pattern_indices
from ctrnn.execution.devices import Devices, validate_devices
from ctrnn.solvers.driver import solve_eagerly
from ctrnn.solvers.inputs import Signal, evaluate_input, trace_input, validate_times
from ctrnn.solvers.map_grid import align_signal_to_grid, is_on_grid, validate_grid_times
from ctrnn.solvers.noise import STEP_FRACTION, estimate_max_rate
from ctrnn.solvers.padding import pad_problem
from ctrnn.solvers.problem import CounterColumn, LoopArguments, Problem, Progress, SolverStatus, StageResult
from ctrnn.solvers.problem_setup import (
    DEFAULT_RTOL,
    SolverSettings,
    build_problem,
    validate_constant_input,
    validate_settings,
)
from ctrnn.solvers.selection import select_traced_stages
from ctrnn.solvers.trajectory import StepHistory, Trajectory
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.equations import Map
from ctrnn.systems.network import Network
from ctrnn.systems.system import System, validate_system

_INITIAL_LOG_CAPACITY = 4096
_MAX_NOISE_STEP_FRACTION = 3 * STEP_FRACTION  # of the solution's shortest time constant; above it, rerun
_MAX_NOISE_RERUNS, _MAX_NOISE_REFINEMENT = 3, 30  # a step that is too long can also inflate the rates


@allow_promotion()
def simulate(
    net: System,
    times: Any,
    *,
    x0: Any = None,
    u: Any = None,
    solver: Any = "auto",
    rtol: float = DEFAULT_RTOL,
    atol: Any = None,
    dt: float | None = None,
    noise: Any = 0,
    seed: int = 0,
    max_step: float | None = None,
    max_steps: int | None = None,
    record_steps: bool = False,
    devices: Any = None,
    throw: bool = True,
) -> Trajectory:
    """Integrate a network or a vector field, or iterate a map. It works inside jax.jit, vmap, grad and jvp.

    A `Map` takes none of `solver`, `rtol`, `atol`, `dt`, `noise` and `max_step`.

    Args:
        net: A `Network`, `VectorField` or `Map`.
        times: The strictly increasing times (T,) of the result. For a map, multiples of its `dt`.
        x0: The state at `times[0]`, (N,) or (K, N). Default zero.
        u: The input: a constant (inputs,) or (K, inputs), a JAX function of t, or a `Signal`. Default zero.
        solver: "auto" (default), "explicit", "stiff", "euler", "rodas5p", "radau9", a Diffrax solver object,
            or "scipy:Radau" (also BDF, LSODA, RK45 and DOP853).
        rtol: Each step keeps the error of each variable within atol + rtol·|x|. Default 1e-6.
        atol: A number or (N,). Default: 1e-8 times each unit's scale for a network, and 1e-12 times each
            variable's peak magnitude so far for a vector field.
        dt: A fixed step size, without error control. Default: adaptive steps.
        noise: The σ of dx = (dx/dt) dt + σ dW, a number or (N,). Default 0.
        seed: The seed of the noise. Default 0.
        max_step: The largest step size. Default: no limit, or 1/64 of the run for a function of t.
        max_steps: The limit on the step attempts of each pattern. Default: a million more than `dt` and the
            input require.
        record_steps: Whether to keep every step attempt in `.history`. Default False.
        devices: The devices over which to split the batch, or "all". Default: no split.
        throw: Whether a failed pattern raises (default), or only has `.ok` False. Inside a transformation,
            True makes the whole pattern and its gradient NaN.

    Returns:
        The states (K, T, N) and outputs (K, T, outputs), without the axis K unless an argument has it.

    Raises:
        ValueError: If an argument is invalid, or the system's function is not finite at `x0`.
        ConvergenceError: If `throw` is true and a pattern overflows or reaches `max_steps`.
    """
    net, times = validate_system(net), validate_times("times", times)
    x0, devices = net.validate_state(x0), validate_devices(devices)
    settings = validate_settings(net, solver, rtol, atol, dt, max_step, max_steps, noise, seed)
    u = _validate_input(net, u, x0, times)
    if isinstance(net, Map):
        validate_grid_times(times, settings.dt)
        u = align_signal_to_grid(u, settings.dt) if isinstance(u, Signal) else u

    traced = is_traced(net, times, x0, u, settings)
    with select_precision(traced):
        flow, bound_input = _trace_functions(net, u)
        if not traced and not is_traced(flow, bound_input):
            simulation = _Simulation(net, flow, times, x0, bound_input, settings, throw)
            return simulation.run_eagerly(record_steps, devices)
    if record_steps:
        raise ValueError("record_steps needs concrete arguments: it cannot run inside jit, vmap or grad")
    if not traced:  # a function captured a tracer, so it must be traced in the caller's precision
        flow, bound_input = _trace_functions(net, u)
    return _Simulation(net, flow, times, x0, bound_input, settings, throw).run_traced()


def _validate_input(net: System, u: Any, x0: Array, times: Array) -> Any:
    if not net.input_size and u is not None and np.shape(u)[-1:] != (0,):
        raise ValueError("u was given, but the system has no inputs: construct it with input_size")
    if isinstance(u, Signal):
        return u.align_columns(net)
    return u if callable(u) else validate_constant_input(net, u, x0, times)


def _trace_functions(net: System, u: Any) -> tuple[DynamicalSystem, Any]:
    """Trace the user's functions. Return the equation, with u if that is constant, and the input."""
    if callable(u):
        return net.bind_input(), trace_input(net, u)
    return net.bind_input(None if isinstance(u, Signal) else u), u


@dataclasses.dataclass
class _Simulation:
    """The validated and traced arguments of one call."""

    net: System
    flow: DynamicalSystem
    times: Array
    x0: Array
    u: Array | Signal | Closure
    settings: SolverSettings
    throw: bool

    def run_eagerly(self, record_steps: bool, devices: Devices) -> Trajectory:
        """Solve on concrete arguments, in float64."""
        settings, log_capacity = self.settings, _INITIAL_LOG_CAPACITY if record_steps else 0
        for _ in range(1 + _MAX_NOISE_RERUNS):
            arguments, batch_size = build_problem(self.net, self.flow, self.times, self.x0, self.u, settings)
            result, name = self._solve_problem(arguments, log_capacity, devices)
            if (max_step := self._refine_noise_step(arguments[0], result)) is None:
                break
            settings = dataclasses.replace(settings, max_step=max_step)
        counts = np.array(result.progress.counts.T)
        attempt_counts = counts[CounterColumn.STEPS] + counts[CounterColumn.REJECTED]
        if record_steps and attempt_counts.max() > log_capacity:
            result, _ = self._solve_problem(
                arguments, compute_padded_size(int(attempt_counts.max())), devices
            )
        ok = counts[CounterColumn.STATUS] == SolverStatus.FINISHED
        if not ok.all():
            self._validate_initial_value(arguments[2].state)
            if self.throw:
                raise ConvergenceError(self._describe_failures(arguments[0], result.progress, name))

        history = None
        if result.log is not None:
            logs = (log[:length].T for log, length in zip(result.log, attempt_counts, strict=True))
            history = [
                StepHistory(self.times[0] + starts, np.abs(sizes), sizes > 0) for starts, sizes in logs
            ]
        output = self._compute_output(result.states)
        trajectory = Trajectory(
            np.array(self.times), result.states, output, ok, _build_work(name, counts), history
        )
        return _remove_batch_axis(trajectory) if batch_size is None else trajectory

    def run_traced(self) -> Trajectory:
        """Solve inside a JAX transformation, in the caller's precision."""
        from ctrnn.solvers.derivatives import solve_differentiably

        times, settings = self.times, self.settings
        (problem, patterns, progress), batch_size = build_problem(
            self.net, self.flow, times, self.x0, self.u, settings
        )
        stages, name = select_traced_stages(settings.solver, self.flow, problem.dt)
        if not is_traced(progress.counts):
            stages = stages[progress.counts[0, CounterColumn.STAGE] :]
        # Traced times were not validated. Invalid ones must fail without a step, since they may be infinite.
        max_duration = float(np.finfo(jnp.result_type(float)).max)
        are_times_valid = (times[1:] > times[:-1]).all() & (times[-1] - times[0] <= max_duration)
        if self.flow.is_discrete:
            are_times_valid &= is_on_grid(times, settings.dt).all()
        duration = get_namespace(are_times_valid).where(are_times_valid, patterns.duration, 0)
        arguments = pad_problem(problem), dataclasses.replace(patterns, duration=duration), progress
        states, counts = solve_differentiably(jax.tree.map(jnp.asarray, arguments), stages=stages)
        states, ok, is_saved, counts = _unpack_solution(
            progress.state, states, counts, are_times_valid, len(times)
        )
        states, output = _mask_failed_patterns(
            [states, self._compute_output(states)], ok, is_saved, self.throw
        )
        trajectory = Trajectory(times, states, output, ok, _build_work(name, counts))
        return _remove_batch_axis(trajectory) if batch_size is None else trajectory

    def _solve_problem(
        self, arguments: LoopArguments, log_capacity: int, devices: Devices
    ) -> tuple[StageResult, str]:
        """Call the driver, and fill in x0 and the NaN rows of failed patterns."""
        result, name = solve_eagerly(
            self.settings.solver,
            *arguments,
            save_count=len(self.times),
            log_capacity=log_capacity,
            devices=devices,
        )
        assert result.states is not None
        counts = result.progress.counts
        for row in counts[:, CounterColumn.STATUS].nonzero()[0]:
            result.states[row, counts[row, CounterColumn.SAVED] :] = np.nan
        result.states[:, 0] = arguments[2].state
        return result, name

    def _refine_noise_step(self, problem: Problem, result: StageResult) -> Array | None:
        """Return a shorter step if a vector field's default step with noise was too long for its solution."""
        if problem.noise is None or self.settings.dt is not None or isinstance(self.net, Network):
            return None
        assert problem.dt is not None
        assert result.states is not None
        rate = estimate_max_rate(self._bind_input_at(self.times), result.states)
        if rate * problem.dt <= _MAX_NOISE_STEP_FRACTION or len(self.times) == 1:
            return None
        return max(STEP_FRACTION / rate, problem.dt / _MAX_NOISE_REFINEMENT)

    def _bind_input_at(self, times: Array) -> DynamicalSystem:
        """Return a user's equation with the inputs at `times`, for states (K, T, N)."""
        return self.flow.replace_constant(evaluate_input(self.u, times))

    def _compute_output(self, states: Array) -> Array:
        needs_input = getattr(self.net, "output", None) is not None  # only a user's output function reads u
        flow = self._bind_input_at(self.times) if needs_input else self.flow
        return self.net.apply_readout(flow.compute_output(states))

    def _validate_initial_value(self, start: Array) -> None:
        """Reject a user's function that is not finite at x0. Only failed runs pay for this evaluation."""
        if isinstance(self.net, Network):
            return
        values = self._bind_input_at(self.times[:1]).compute_residual(start[:, None])[:, 0]
        if (invalid := np.argwhere(~np.isfinite(values))).size:
            row, index = invalid[0]
            raise ValueError(
                f"function must be finite at the start, but entry {index} of its result is "
                f"{values[row, index]} at t = {self.times[0]:g} for pattern {row}, with x0 = "
                f"{np.array2string(start[row], precision=6, threshold=8)}; check x0, u and parameters"
            )

    def _describe_failures(self, problem: Problem, progress: Progress, name: str) -> str:
        """Return a message with the failed patterns, their times and the remedies."""
        remedy = "check the function for a singularity or an instability"
        if isinstance(self.net, Network):
            remedy = "reduce the weights or use a bounded activation"
        if problem.dt is not None and not self.flow.is_discrete:
            remedy = f"reduce dt (ctrnn.stability gives Euler's limit), or {remedy}"
        step_remedy = (
            "" if problem.dt is not None else ", increase rtol and atol, or use solver='auto' if it is stiff"
        )
        causes = {
            SolverStatus.OVERFLOWED: f"grew without bound or became NaN; {remedy}",
            SolverStatus.OUT_OF_STEPS: f"reached max_steps = {problem.max_steps:,}; increase it{step_remedy}",
            SolverStatus.STEP_UNDERFLOW: "had a step size underflow; check for a singularity",
        }
        statuses = progress.counts[:, CounterColumn.STATUS]
        lines = [
            f"{np.count_nonzero(statuses)} of {len(statuses)} patterns did not reach the end with {name}."
        ]
        for status, cause in causes.items():
            if (rows := np.flatnonzero(statuses == status)).size:
                time = self.times[0] + progress.time[rows].min()
                lines.append(f"  From t = {time:g}, {format_pattern_indices(rows)} {cause}.")
        return "\n".join([*lines, "Pass throw=False to get the other results, with .ok for each pattern."])


@functools.partial(jax.jit, static_argnames="save_count")
def _unpack_solution(
    start: Array, states: Array, counts: Array, are_times_valid: Array, save_count: int
) -> tuple[Array, ...]:
    """Return the states, which patterns succeeded, which rows were saved, and the columns of `counts`."""
    is_finished = counts[:, CounterColumn.STATUS] == SolverStatus.FINISHED
    ok = is_finished & are_times_valid & jnp.isfinite(start).all(axis=1)
    is_saved = (
        np.arange(save_count) < jnp.maximum(counts[:, CounterColumn.SAVED, None], 1)
    ) & are_times_valid
    return states[:, :save_count].at[:, 0].set(start), ok, is_saved, list(counts.T)


@functools.partial(jax.jit, static_argnames="throw")
def _mask_failed_patterns(results: list[Array], ok: Array, is_saved: Array, throw: bool) -> list[Array]:
    if throw:  # a product, so that the gradient is NaN too
        return [values * jnp.where(ok, 1, jnp.nan)[:, None, None] for values in results]
    return [jnp.where(is_saved[..., None], values, jnp.nan) for values in results]


def _build_work(name: str, counts: Array) -> Work:
    return Work(
        name, counts[CounterColumn.STEPS], counts[CounterColumn.EVALUATIONS], counts[CounterColumn.REJECTED]
    )


def _remove_batch_axis(result: Trajectory) -> Trajectory:
    work = jax.tree.map(lambda leaf: leaf[0], result.work)
    history = None if result.history is None else result.history[0]
    return Trajectory(result.times, result.x[0], result.output[0], result.ok[0], work, history)
