"""Recall trials on a batch of cues, and the measurement of basins by bisection over such trials."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ctrnn.core.status import Status
from ctrnn.memory.auditing.results import OUTCOME_LABELS, PatternBasins
from ctrnn.memory.base import BaseMemory, relax_and_classify
from ctrnn.memory.corruption import AMOUNT_LABELS, Corruption
from ctrnn.memory.networks.margins import compute_margins

_BISECTION_BATCH_SIZE, _MAX_DIRECTIONS = 512, 9  # as many directions as fit in the batch
_NOISE_RESOLUTION, _MAX_NOISE_LEVEL = 1 / 32, 127  # seven bisections cover four times the range


@dataclasses.dataclass(frozen=True)
class RecallTrials:
    """K cue signals, the pattern index from which each was generated, and the results of recall."""

    sources: np.ndarray
    signals: np.ndarray
    outputs: np.ndarray
    status: np.ndarray
    classes: np.ndarray  # the target class of a stable equilibrium, or -1
    is_correct: np.ndarray

    @property
    def outcomes(self) -> np.ndarray:
        """The key of `OUTCOME_LABELS` for each cue."""
        *converged, unconverged = OUTCOME_LABELS
        conditions = [self.is_correct, self.classes >= 0, self.status == Status.STABLE]
        return np.select(conditions, converged, unconverged)

    def count_outcomes(self) -> dict[str, int]:
        """Return the number of cues with each outcome."""
        outcomes = self.outcomes
        return {outcome: int((outcomes == outcome).sum()) for outcome in OUTCOME_LABELS}


def run_trials(memory: BaseMemory, sources: np.ndarray, signals: np.ndarray) -> RecallTrials:
    """Recall from `signals`, which were generated from the pattern indices `sources`."""
    dataset = memory.dataset
    u, x0 = memory.settings.build_inputs(dataset, signals)
    relaxation, classes = relax_and_classify(memory.network, dataset, u, x0)
    is_correct = classes == dataset.target_classes[sources]
    return RecallTrials(sources, signals, relaxation.output, relaxation.status, classes, is_correct)


def concatenate_trials(batches: Sequence[RecallTrials]) -> RecallTrials:
    """Join batches of trials into one."""
    return RecallTrials(*map(np.concatenate, zip(*(vars(batch).values() for batch in batches), strict=True)))


def measure_basins(memory: BaseMemory, seed: int) -> PatternBasins:
    """Return each pattern's margin, and its basin radius by bisection along random directions."""
    dataset, coding = memory.dataset, memory.dataset.cue_coding
    u, x0 = memory.settings.build_inputs(dataset, dataset.cues)
    relaxation, classes = relax_and_classify(memory.network, dataset, u, x0)
    is_recalled = classes == dataset.target_classes
    margins = np.full(len(dataset), np.nan)
    margins[is_recalled] = compute_margins(memory.network, relaxation.x[is_recalled], u[is_recalled])

    if coding.kind == "grey":
        kind, resolution, max_level = "noise", _NOISE_RESOLUTION, _MAX_NOISE_LEVEL
        unit, level_size = AMOUNT_LABELS[kind], resolution
    else:
        kind, resolution = "flip", 1 / coding.width
        max_level = coding.width // 2 if coding.kind == "binary" else 0
        unit, level_size = "number of flipped values", 1
    # An odd count, so that the median is a measured value.
    direction_count = int(np.clip(_BISECTION_BATCH_SIZE // len(dataset), 1, _MAX_DIRECTIONS) - 1) | 1
    sources = np.tile(np.arange(len(dataset)), direction_count)
    low, high = np.zeros(len(sources), int), np.where(is_recalled[sources], max_level + 1, 1)
    while (high - low > 1).any():
        middle = (low + high) // 2
        corruption = Corruption(kind, resolution * middle[:, None])
        signals = corruption.corrupt_cues(dataset, sources, np.random.default_rng(seed))
        is_correct = run_trials(memory, sources, signals).is_correct
        low, high = np.where(is_correct, middle, low), np.where(is_correct | (middle == low), high, middle)
    radii = np.where(is_recalled, level_size * np.median(low.reshape(direction_count, -1), axis=0), np.nan)
    return PatternBasins(unit, dataset.first_rows, memory.stored[dataset.first_rows], margins, radii)
