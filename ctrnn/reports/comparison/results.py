"""The result types of a solver comparison. The JSON report uses most field names as keys."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from ctrnn.core.arrays import Array
from ctrnn.solvers import StepHistory

FINISHED, FAILED, TIMED_OUT, TOO_LARGE = "finished", "failed", "past time budget", "too large"
MET_TARGET, MISSED_TARGET = "met the target", "missed the target"


@dataclasses.dataclass
class Measurement:
    """One run of one method. Counts are summed over the patterns, and None where they are unknown.

    Attributes:
        setting: The tolerance, step size or number of steps.
        outcome: "finished", "failed", "past time budget" or "too large".
        error: The maximum error with respect to the reference.
        seconds: The run time, excluding compilation.
        steps: The number of accepted steps.
        rejected: The number of rejected steps.
        evaluations: The number of evaluations of the right-hand side.
        method: The method that a built-in solver selected.
        attractor: "same" as the reference's, "different", "undecided" or "unstable point".
        final_states: The states (K, N) at the last time.
    """

    setting: float
    outcome: str
    error: float | None = None
    seconds: float | None = None
    steps: int | None = None
    rejected: int | None = None
    evaluations: int | None = None
    method: str = ""
    attractor: str | None = None
    final_states: Array | None = dataclasses.field(default=None, repr=False)

    @property
    def attempts(self) -> int:
        """The known accepted and rejected steps."""
        return (self.steps or 0) + (self.rejected or 0)


@dataclasses.dataclass
class MethodResult:
    """The runs of one solver or gradient method.

    Attributes:
        name: The method's name.
        library: "Almeida", "Diffrax" or "SciPy".
        setting_name: The keyword that the runs vary: "rtol", "dt", "tol" or "steps".
        points: The runs, from the loosest setting to the tightest.
        best: The fastest run within the target error, or None.
        compile_seconds: The time that first calls took in excess of warm ones.
        record_steps: The function that computes `history`.
    """

    name: str
    library: str
    setting_name: str
    points: list[Measurement]
    best: Measurement | None
    compile_seconds: float
    record_steps: Callable[[], StepHistory] | None = dataclasses.field(default=None, repr=False)

    @functools.cached_property
    def history(self) -> StepHistory | None:
        """The first pattern's steps in the representative run. This repeats the run, and may compile."""
        return None if self.record_steps is None else self.record_steps()

    def __getstate__(self) -> dict[str, Any]:
        # `record_steps` is a closure that cannot be pickled, so its result replaces it.
        return vars(self) | {"history": self.history, "record_steps": None}

    @property
    def representative(self) -> Measurement:
        """The run shown in tables: `best`, or else the most accurate one."""
        finished = [point for point in self.points if point.error is not None]
        return self.best or min(finished, key=lambda point: point.error or 0, default=self.points[-1])

    @property
    def seconds(self) -> float:
        """The run time of the representative run, or 0 if it did not finish."""
        return self.representative.seconds or 0.0

    @property
    def outcome(self) -> str:
        """The text "met the target", or the reason why no run met it."""
        if self.best is not None:
            return MET_TARGET
        outcomes = [point.outcome for point in self.points]
        default = MISSED_TARGET if FINISHED in outcomes else FAILED
        return next((outcome for outcome in (TOO_LARGE, TIMED_OUT) if outcome in outcomes), default)


@dataclasses.dataclass
class SolverBenchmark:
    """The results of all solvers on one system. Index it by a solver's name.

    Attributes:
        entries: The result of each solver, the fastest first.
        reference_error: The change in the reference solution when its tolerance is multiplied by 10.
        attractors: The status of each pattern's relaxation from the reference's final state.
        fastest_rate: The largest modulus of the Jacobian's eigenvalues, at the stiffest sampled state.
        slowest_rate: The smallest modulus there, at least 1 / duration.
        motion: The reference's maximum distance from its initial state, in the norm of the errors.
        scale: The magnitude below which errors are absolute.
    """

    entries: list[MethodResult]
    reference_error: float
    attractors: list[str]
    fastest_rate: float
    slowest_rate: float
    motion: float
    scale: float

    @property
    def stiffness(self) -> float:
        """The stiffness ratio, `fastest_rate` / `slowest_rate`."""
        return self.fastest_rate / self.slowest_rate

    def __getitem__(self, name: str) -> MethodResult:
        return {entry.name: entry for entry in self.entries}[name]


def select_fastest(points: list[Measurement], target: float) -> Measurement | None:
    """Return the fastest run whose error is within `target`. `points` go from loose to tight.

    A tighter run is a candidate only if it takes fewer steps; otherwise timing noise would decide.
    """
    candidates: list[Measurement] = []
    for point in points:
        is_accurate = point.error is not None and point.error <= target
        if is_accurate and (not candidates or point.attempts < candidates[-1].attempts):
            candidates.append(point)
    return min(candidates, key=lambda point: point.seconds or 0, default=None)


def rank_methods(entries: list[MethodResult]) -> list[MethodResult]:
    """Sort the methods that met the target by run time, followed by the others by error."""

    def get_sort_key(entry: MethodResult) -> tuple[int, float]:
        if entry.best is not None:
            return 0, entry.seconds
        return (2, 0) if entry.representative.error is None else (1, entry.representative.error)

    return sorted(entries, key=get_sort_key)
