"""SciPy's solvers, for one pattern at a time. Stepping them here keeps a NaN from hanging or passing them."""

import warnings
from typing import Any

import jax
import numpy as np
import scipy.integrate

from ctrnn.core.arrays import Array
from ctrnn.solvers.problem import (
    OVERFLOW_EXPONENT,
    CounterColumn,
    Patterns,
    Problem,
    Progress,
    SolverStatus,
    StageResult,
    build_equation,
)

_MAX_MAGNITUDE = np.finfo(float).max ** OVERFLOW_EXPONENT
_MIN_RTOL = 3e-14  # SciPy requires 100 eps


class _StateOverflowError(ArithmeticError):
    pass


@jax.jit
def _compute_velocity(problem: Problem, pattern: Patterns, index: Array, time: Array, state: Array) -> Array:
    return build_equation(problem, pattern, index).compute_velocity(time, state)


@jax.jit
def _compute_jacobian(problem: Problem, pattern: Patterns, index: Array, time: Array, state: Array) -> Array:
    return build_equation(problem, pattern, index).freeze_input(time).build_jacobian(state)


def solve_with_scipy(
    solver: str, problem: Problem, pattern: Patterns, progress: Progress, log_capacity: int
) -> StageResult:
    """Do the work of `run_stage` for one pattern, with a solver such as "scipy:BDF"."""
    run = _ScipyIntegration(solver.removeprefix("scipy:"), problem, pattern, progress.state, log_capacity)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):  # the status reports failures
        run.counts[CounterColumn.STATUS] = run.integrate()
    extremes = progress.extremes and (run.low, run.high)
    return StageResult(Progress(run.counts, run.state, run.time, 0.0, 0.0, extremes), run.states, run.log)


def _require_bounded(values: np.ndarray) -> np.ndarray:
    if not np.abs(values).max() < _MAX_MAGNITUDE:
        raise _StateOverflowError
    return values


class _ScipyIntegration:
    """The integration of one pattern, restarted at each breakpoint."""

    def __init__(
        self, name: str, problem: Problem, pattern: Patterns, state: Array, log_capacity: int
    ) -> None:
        self.name, self.problem, self.pattern = name, problem, pattern
        self.device_arguments = jax.device_put((problem, pattern))
        self.times = np.array([np.inf]) if problem.times is None else problem.times
        self.time, self.state, self.low, self.high = 0.0, state, state, state
        self.states = np.zeros((np.searchsorted(self.times, np.inf), len(state)))
        self.log = np.zeros((log_capacity, 2))
        self.counts = np.zeros(CounterColumn.COLUMN_COUNT, np.int32)

    def integrate(self) -> int:
        """Step to the end of the run, and return the `SolverStatus`."""
        breakpoints = np.array([np.inf]) if self.problem.breakpoints is None else self.problem.breakpoints
        try:
            while self.time < self.pattern.duration:
                index = int(np.searchsorted(breakpoints, self.time, side="right"))
                stepper = self._create_stepper(index, min(breakpoints[index], self.pattern.duration))
                while stepper.status == "running":
                    if self.counts[CounterColumn.STEPS] >= self.problem.max_steps:
                        return SolverStatus.OUT_OF_STEPS
                    stepper.step()
                    if stepper.status == "failed":
                        return SolverStatus.STEP_UNDERFLOW
                    self._record_step(stepper)
        except _StateOverflowError:
            return SolverStatus.OVERFLOWED
        return SolverStatus.FINISHED

    def _create_stepper(self, breakpoint_index: int, end_time: float) -> Any:
        def evaluate(kernel: Any, time: float, state: np.ndarray) -> np.ndarray:
            return _require_bounded(
                np.array(kernel(*self.device_arguments, breakpoint_index, float(time), state))
            )

        def compute_velocity(time: float, state: np.ndarray) -> np.ndarray:
            self.counts[CounterColumn.EVALUATIONS] += 1
            return evaluate(_compute_velocity, time, state)

        options: dict[str, Any] = {
            "rtol": max(float(self.problem.rtol), _MIN_RTOL),
            "atol": self.pattern.atol,
        }
        if self.problem.max_step is not None:
            options["max_step"] = self.problem.max_step
        if self.name in ("Radau", "BDF", "LSODA"):
            options["jac"] = lambda time, state: evaluate(_compute_jacobian, time, state)
        stepper_class = getattr(scipy.integrate, self.name)
        return stepper_class(compute_velocity, self.time, np.array(self.state), end_time, **options)

    def _record_step(self, stepper: Any) -> None:
        state = _require_bounded(np.array(stepper.y))
        step_count, saved_count = self.counts[CounterColumn.STEPS], self.counts[CounterColumn.SAVED]
        if step_count < len(self.log):
            self.log[step_count] = self.time, stepper.t - self.time
        due_count = np.searchsorted(self.times, stepper.t, side="right")
        if due_count > saved_count:
            self.states[saved_count:due_count] = stepper.dense_output()(self.times[saved_count:due_count]).T
        self.counts[CounterColumn.STEPS], self.counts[CounterColumn.SAVED] = step_count + 1, due_count
        self.time, self.state = float(stepper.t), state
        self.low, self.high = np.minimum(self.low, state), np.maximum(self.high, state)
