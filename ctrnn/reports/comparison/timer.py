"""Timing that excludes compilation, and a time budget for loops that cannot be interrupted."""

import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

import jax

from ctrnn.reports.comparison.problem import BenchmarkSolver, SolverOutput

T = TypeVar("T")

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"  # also emitted for hits in the disk cache
_MIN_TOTAL_SECONDS, MAX_REPEATS = 0.03, 7  # a call is repeated until one of them is reached
_INITIAL_STEP_LIMIT, _STEP_LIMIT_GROWTH = 32, 32


class BenchmarkTimer:
    """The compile time of one method, and the remainder of its run-time budget."""

    def __init__(self, budget: float) -> None:
        self.remaining_seconds, self.compile_seconds = budget, 0.0
        self._step_limit = _INITIAL_STEP_LIMIT
        self._seconds_per_step = 0.0

    def time_warm_call(self, call: Callable[[], T]) -> tuple[float, T]:
        """Return the seconds and the result of `call`, which is repeated if it compiled anything."""
        events = []

        def record_event(event: str, *_: Any, **__: Any) -> None:
            events.append(event)

        jax.monitoring.register_event_duration_secs_listener(record_event)
        try:
            seconds, result = time_call(call)
        finally:
            jax.monitoring.unregister_event_duration_listener(record_event)
        if _COMPILE_EVENT in events:
            cold_seconds, (seconds, result) = seconds, time_call(call)
            self.compile_seconds += max(cold_seconds - seconds, 0)
        self.remaining_seconds -= seconds
        return seconds, result

    def time_solver(self, solver: BenchmarkSolver, setting: float) -> tuple[float | None, SolverOutput]:
        """Return the seconds and the output of a run. The seconds are None if it exceeds the budget.

        A compiled loop cannot be interrupted, so runs with growing step limits estimate how many steps fit
        in the budget. Those runs may take as long as the budget again.
        """
        budget = self.remaining_seconds
        while True:
            max_steps = self._step_limit
            if self._seconds_per_step:
                max_steps = max(1, min(max_steps, int(budget / self._seconds_per_step)))
            seconds, output = self.time_warm_call(functools.partial(solver.solve, setting, max_steps))
            attempts = max(int(output.attempts.max()), 1)
            self._seconds_per_step = seconds / attempts
            self._step_limit = max(self._step_limit, _STEP_LIMIT_GROWTH * attempts)
            if output.ok.all() or output.attempts[~output.ok].min() < max_steps:
                self.remaining_seconds = budget - seconds
                return seconds, output
            if seconds > budget / 2 or self.remaining_seconds < -budget:
                return None, output


def measure_min_seconds(call: Callable[[], Any], first_seconds: float) -> float:
    """Return the minimum of `first_seconds` and the times of further calls. System load can only add time."""
    samples = [first_seconds]
    while sum(samples) < _MIN_TOTAL_SECONDS and len(samples) < MAX_REPEATS:
        samples.append(time_call(call)[0])
    return min(samples)


def time_call(call: Callable[[], T]) -> tuple[float, T]:
    """Return the wall-clock seconds and the result of one call."""
    start = perf_counter()
    result = call()
    return perf_counter() - start, result
