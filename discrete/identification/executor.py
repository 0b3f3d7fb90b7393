"""Runs trials in threads, divides the timeout among the stages, and shows progress."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ctrnn.execution.threads import limit_blas_threads, map_parallel
from ctrnn.presentation.progress import ProgressCallback, open_progress_bar

Item = TypeVar("Item")
Result = TypeVar("Result")


class TrialExecutor:
    """Runs independent jobs in order, so that the result does not depend on the number of threads."""

    def __init__(self, update_progress: ProgressCallback, timeout: float | None) -> None:
        self._update_progress, self._timeout = update_progress, timeout
        self._start_time, self._progress, self._target, self._increment = time.monotonic(), 0.0, 0.0, 0.0
        self.stopped = self.timed_out = False

    def begin_stage(self, label: str, end_fraction: float, step_count: int) -> None:
        """Begin a stage of about `step_count` training steps that ends at `end_fraction` of the fit."""
        self._update_progress(self._target - self._progress, label)
        self._increment = (end_fraction - self._target) / max(step_count, 1)
        self._progress, self._target = self._target, end_fraction

    def has_time_left(self) -> bool:
        """Whether the current stage is within its fraction of the timeout."""
        elapsed = time.monotonic() - self._start_time
        is_expired = self._timeout is not None and elapsed > self._target * self._timeout
        self.timed_out |= is_expired
        return not (is_expired or self.stopped)

    def count_step(self) -> bool:
        """Count a training step, and return whether it may be taken."""
        if self._progress + self._increment <= self._target:
            self._progress += self._increment
            self._update_progress(self._increment)
        return self.has_time_left()

    def map(self, job: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Apply `job` to `items` in parallel."""
        return map_parallel(job, items)


@contextlib.contextmanager
def create_executor(timeout: float | None, show_progress: bool | None) -> Iterator[TrialExecutor]:
    """Create an executor with a thread for each core. BLAS gets one thread, as its products are small."""
    with limit_blas_threads(), open_progress_bar("Fitting", 1.0, show_progress) as update_progress:
        executor = TrialExecutor(update_progress, timeout)
        try:
            yield executor
            executor.begin_stage("done", 1.0, 0)
        finally:
            executor.stopped = True  # after an interrupt, running jobs end at their next step
