"""The status and the cost of a computation, and the error that reports a failure."""

import enum
from typing import Any

import numpy as np

from ctrnn.core.records import pytree_dataclass, static_field


class Status(enum.IntEnum):
    """The outcome of a relaxation. Only STABLE is a success.

    Attributes:
        STABLE: Converged to a stable equilibrium.
        UNSTABLE: Converged to an unstable equilibrium.
        MARGINAL: Converged to an equilibrium too close to a bifurcation to classify.
        OSCILLATING: Approached a limit cycle or a chaotic attractor.
        DIVERGED: Grew without bound.
        UNFINISHED: Did not converge within `max_time` or `max_steps`.
    """

    STABLE = 0
    UNSTABLE = 1
    MARGINAL = 2
    OSCILLATING = 3
    DIVERGED = 4
    UNFINISHED = 5


@pytree_dataclass
class Work:
    """The cost of a computation.

    Attributes:
        solver: The name of the solver.
        steps: The number of steps.
        evaluations: The number of evaluations of the equation.
        rejected: The number of rejected steps.
        check: The name of the test that decided stability, or None.
    """

    solver: str = static_field()
    steps: Any
    evaluations: Any
    rejected: Any = 0
    check: str | None = static_field(default=None)


class ConvergenceError(RuntimeError):
    """A computation failed. The message names the patterns, the cause and a remedy."""


_EXPLANATIONS = {
    Status.UNSTABLE: "converged to an unstable equilibrium; start from a slightly different x0",
    Status.MARGINAL: "converged to an equilibrium too close to a bifurcation to classify; "
    "inspect it with ctrnn.stability",
    Status.OSCILLATING: "kept moving on a limit cycle or a chaotic attractor; "
    "scale down the weights, or analyse it with ctrnn.attractor",
    Status.DIVERGED: "grew without bound; scale down the weights or use a bounded activation",
    Status.UNFINISHED: "did not converge within the limits; increase max_time, max_steps or tol",
}


def count_statuses(status: Any) -> dict[str, int]:
    """Return the number of patterns with each status that occurs, by name."""
    counts = np.bincount(np.ravel(status), minlength=len(Status))
    return {member.name: int(counts[member]) for member in Status if counts[member]}


def format_pattern_indices(indices: Any, max_count: int = 8) -> str:
    """Return 'pattern 3' or 'patterns 0, 4, 7', truncated after `max_count` indices."""
    listed = ", ".join(str(index) for index in indices[:max_count])
    remainder = f" and {len(indices) - max_count} more" if len(indices) > max_count else ""
    return f"pattern{'s' if len(indices) > 1 else ''} {listed}{remainder}"


def require_stable(status: Any, advice: str = "Pass throw=False to get a status for each pattern.") -> None:
    """Raise ConvergenceError unless every pattern is STABLE."""
    status = np.ravel(status)
    if not status.any():
        return
    lines = [f"{np.count_nonzero(status)} of {status.size} patterns did not reach a stable equilibrium."]
    for member, explanation in _EXPLANATIONS.items():
        if (indices := np.flatnonzero(status == member)).size:
            lines.append(f"  {member.name}: {format_pattern_indices(indices)} {explanation}.")
    raise ConvergenceError("\n".join([*lines, advice]))
