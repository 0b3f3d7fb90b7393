"""The result types of an audit. The JSON report uses the field names as keys."""

import dataclasses

import numpy as np

from ctrnn.core.records import pytree_dataclass, static_field
from ctrnn.memory.base import BaseMemory

AUDITED_METHOD, NEAREST_METHOD = "this memory", "nearest pattern"
_Z_95 = 1.959964  # the 97.5% quantile of the standard normal distribution


@pytree_dataclass
class RecallCurve:
    """The recall rate against the amount of one corruption. All methods receive the same cues.

    Attributes:
        damage: The corruption and its expected amount, such as "flip:0.15".
        measure: The meaning of an amount.
        cues: The number of cues at each amount.
        expected: The index of the expected amount in `amounts`.
        amounts: The amounts, of shape (A,).
        recall: For each method, the recall rates (A,).
        intervals: For each method, the 95% confidence intervals (A, 2).
    """

    damage: str = static_field()
    measure: str = static_field()
    cues: int
    expected: int
    amounts: np.ndarray
    recall: dict[str, np.ndarray]
    intervals: dict[str, np.ndarray]

    def get_expected_rate(self, method: str = AUDITED_METHOD) -> float:
        """Return the recall rate of `method` at the expected amount."""
        return self.recall[method][self.expected]


@pytree_dataclass
class PatternBasins:
    """The stability and the basin size of the P distinct patterns. NaN marks one that is not recalled.

    Attributes:
        unit: The unit of `radii`.
        rows: The first row that holds each pattern, of shape (P,).
        stored: Whether each pattern is stored.
        margins: The stability margins.
        radii: The largest corruption from which each pattern is recalled, as a median over random directions.
    """

    unit: str = static_field()
    rows: np.ndarray
    stored: np.ndarray
    margins: np.ndarray
    radii: np.ndarray


@pytree_dataclass
class Confusion:
    """The cues of one pattern that converged to another.

    Attributes:
        source: The row from which the cues were generated.
        recalled: The row to which they converged.
        count: The number of such cues.
        nearer: How many of them had `recalled` as their nearest pattern.
    """

    source: int
    recalled: int
    count: int
    nearer: int


@pytree_dataclass
class SpuriousAttractor:
    """A stable equilibrium that matches no stored pattern.

    Attributes:
        pattern: Its decoded output.
        damaged: The fraction of the corrupted cues that converged to it.
        random: The fraction of the random cues that converged to it.
    """

    pattern: np.ndarray
    damaged: float
    random: float


@pytree_dataclass
class UnconvergedCue:
    """A cue that reached no stable equilibrium.

    Attributes:
        source: The row from which it was generated.
        cue: Its values.
        status: The name of its `Status`.
    """

    source: int
    cue: np.ndarray
    status: str = static_field()


@dataclasses.dataclass(frozen=True)
class ExampleTrajectories:
    """The output over time for K example cues, as signals.

    Attributes:
        sources: The pattern index of each cue, of shape (K,).
        cues: The cues (K, cue width).
        times: The times (T,).
        frames: The outputs (T, K, target width).
        results: The recalled patterns (K, target width).
        outcomes: The key of `Audit.outcomes` under which each cue counts.
    """

    sources: np.ndarray
    cues: np.ndarray
    times: np.ndarray
    frames: np.ndarray
    results: np.ndarray
    outcomes: list[str]


@dataclasses.dataclass(frozen=True, repr=False)
class AuditResults:
    """The fields of `Audit`, which documents them."""

    memory: BaseMemory
    curves: list[RecallCurve]
    basins: PatternBasins
    outcomes: dict[str, int]
    random_outcomes: dict[str, int]
    statuses: dict[str, int]
    confusions: list[Confusion]
    spurious: list[SpuriousAttractor]
    spurious_count: int
    unsettled: list[UnconvergedCue]
    paths: ExampleTrajectories


OUTCOME_LABELS = {
    "right": "correct",
    "confused": "confused",
    "spurious": "spurious",
    "unsettled": "unconverged",
}


def compute_wilson_interval(rates: np.ndarray, count: int) -> np.ndarray:
    """Return the 95% score intervals (..., 2) of success rates in `count` trials (Wilson, 1927)."""
    weight = _Z_95**2 / count
    center, half_width = rates + weight / 2, np.sqrt(weight * rates * (1 - rates) + weight**2 / 4)
    return np.clip(np.stack([center - half_width, center + half_width], axis=-1) / (1 + weight), 0, 1)
