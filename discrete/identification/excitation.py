"""Detection of step tests, and cross-validation folds that hold out whole input levels.

A segment is a run of consecutive rows with a constant input.
"""

from typing import NamedTuple

import numpy as np

from discrete.identification.dataset import Dataset

# With more segments than this, every block of an ordinary fold contains input levels of its own.
_MAX_SEGMENTS = 16
# Fractions of an input's range: the smallest step that starts a segment, and the RMS deviation within one.
# A ramp that is cut into such segments deviates by 0.08 / sqrt(12) = 0.023.
_MIN_STEP, _MAX_RIPPLE = 0.08, 0.015
_MIN_SEGMENT_ROWS = 8  # a shorter one is a transition or a baseline
_MIN_CONSTANT_FRACTION = 0.85  # of the rows; the remainder may be transitions
# With fewer levels, the training rows of a fold would contain two, which determine only a straight line.
_MIN_LEVELS_TO_HOLD_OUT = 4
_MIN_STEPS_FOR_THIRD_ORDER = 4  # of each input
_MAX_STEP_FOLDS, _MAX_FORWARD_FOLDS = 5, 3


class StepTest(NamedTuple):
    """Labels for the concatenated rows of a record in which some inputs take few steps."""

    channels: list[int]
    segments: np.ndarray  # consecutive rows with the same level
    levels: np.ndarray  # rows with the same values of `channels`
    is_complete: bool  # no other input varies

    @property
    def level_count(self) -> int:
        """The number of distinct input levels."""
        return int(self.levels.max()) + 1

    @property
    def max_order(self) -> int:
        """The most states for each output that the steps support. More would fit each step separately."""
        return 3 if self.segments.max() >= _MIN_STEPS_FOR_THIRD_ORDER * len(self.channels) else 2


def find_step_test(data: Dataset, channels: list[int]) -> StepTest | None:
    """Label the segments and levels of the inputs that take few steps, or return None if none does."""
    u = data.get_input_columns(channels)
    ranges = np.ptp(u, axis=0)
    labels = {
        c: _label_levels(column / extent)
        for c, column, extent in zip(channels, u.T, ranges, strict=True)
        if extent
    }
    step_labels = {channel: row_labels for channel, row_labels in labels.items() if row_labels is not None}
    if not step_labels:
        return None
    levels = np.unique(np.column_stack(list(step_labels.values())), axis=0, return_inverse=True)[1]
    changes = np.r_[False, np.diff(levels) != 0]
    changes[data.span_edges] = True
    return StepTest(list(step_labels), np.cumsum(changes), levels, len(step_labels) == len(labels))


def _label_levels(signal: np.ndarray) -> np.ndarray | None:
    """Label each row of a signal of range 1 with its level, or return None unless it has few segments."""
    segments: list[np.ndarray] = []
    start = 0
    while start < len(signal):
        if len(segments) > 8 * _MAX_SEGMENTS:
            return None
        reference = np.median(signal[start : start + _MIN_SEGMENT_ROWS])
        length = int(np.r_[np.abs(signal[start:] - reference) > _MIN_STEP, True].argmax())
        if length < _MIN_SEGMENT_ROWS:
            length = int(np.r_[np.abs(signal[start:] - signal[start]) > _MIN_STEP, True].argmax())
        segments.append(signal[start : start + length])
        start += length
    long_segments = [segment for segment in segments if len(segment) >= _MIN_SEGMENT_ROWS]
    if len(long_segments) > _MAX_SEGMENTS or sum(map(len, long_segments)) < _MIN_CONSTANT_FRACTION * len(
        signal
    ):
        return None
    if np.concatenate([segment - segment.mean() for segment in long_segments]).std() > _MAX_RIPPLE:
        return None
    values: list[float] = []
    for value in map(np.median, [segments[0], *long_segments]):
        if all(abs(value - other) > _MIN_STEP / 2 for other in values):
            values.append(float(value))
    labels = [np.abs(np.median(segment) - np.array(values)).argmin() for segment in segments]
    return np.repeat(labels, list(map(len, segments)))


def build_step_folds(data: Dataset, step_test: StepTest) -> list[list[np.ndarray]]:
    """Build folds that hold out whole levels, or whole segments where levels are few.

    A block inside a segment is interpolated from its neighbours, and does not test a new level.
    The result is empty if no fold would leave a step of every input to train on.
    """
    groups = step_test.levels if step_test.level_count >= _MIN_LEVELS_TO_HOLD_OUT else step_test.segments
    eligible = data.find_eligible_rows()
    u = data.get_input_columns(step_test.channels)

    def is_usable(held_out: np.ndarray) -> bool:
        return _has_steps(u, ~held_out) and (held_out & eligible).sum() >= _MIN_SEGMENT_ROWS

    # The first segment of a record that starts at equilibrium contains no response.
    testable = (step_test.segments > 0) | (not data.at_equilibrium)
    usable = [group for group in np.unique(groups) if is_usable((groups == group) & testable)]
    count = min(len(usable), _MAX_STEP_FOLDS)
    masks = [np.isin(groups, usable[fold::count]) & testable for fold in range(count)]
    return [np.split(mask & eligible, data.span_edges) for mask in masks if is_usable(mask)]


def build_forward_folds(
    data: Dataset, step_test: StepTest
) -> list[tuple[list[np.ndarray], list[np.ndarray]]]:
    """Build folds that train on the start of the record alone, and predict the segments that follow.

    Later rows carry information on a held-out segment through the state, so only these folds are forecasts.

    Returns:
        For each fold, the rows to exclude from training and the rows to score.
    """
    u = data.get_input_columns(step_test.channels)
    eligible = data.find_eligible_rows()
    segments = np.flatnonzero(np.bincount(step_test.segments, eligible) >= _MIN_SEGMENT_ROWS)
    usable = [
        segment
        for segment in segments[len(segments) // 2 :]
        if _has_steps(u, step_test.segments < segment)
        and eligible[step_test.segments < segment].sum() >= eligible.sum() / 4
    ]
    groups = np.array_split(usable, min(len(usable), _MAX_FORWARD_FOLDS)) if usable else []
    masks = [(step_test.segments >= group[0], np.isin(step_test.segments, group)) for group in groups]
    return [
        (np.split(excluded & eligible, data.span_edges), np.split(scored & eligible, data.span_edges))
        for excluded, scored in masks
    ]


def _has_steps(u: np.ndarray, rows: np.ndarray) -> bool:
    """Whether every input changes within these rows."""
    return bool(rows.any() and (np.ptp(u[rows], axis=0) > _MIN_STEP * np.ptp(u, axis=0)).all())
