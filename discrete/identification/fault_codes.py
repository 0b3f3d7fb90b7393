"""Detection of a sensor's fault codes, such as -127 or 9999, without a list of known values.

A code is a constant that is separated from all other values of its column by a wide gap, so the signal
reaches and leaves it in one step. Pulses of an input and shutdowns of a plant have the same shape, but they
appear in both the inputs and the outputs, and are kept.
"""

import contextlib
import contextvars
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from discrete.identification.gaps import find_runs

# The gap to the other values must exceed this many times their range, or this many of their largest steps.
_GAP_IN_RANGES, _GAP_IN_STEPS = 1.5, 10
_EXTREME_GAP_IN_RANGES = 10  # wider than the spacing of a signal's levels, or than its peaks
_IMPLAUSIBLE_MAGNITUDE = 30  # times the largest other magnitude: beyond the span of any one sensor
_MAX_CODES_PER_SIDE = 2  # below the signal, and above it
_MIN_VALID_ROWS = 12  # fewer rows do not show the range of a signal
_MIN_LEVELS = 8  # in a signal with fewer levels every value repeats, so repetition is no evidence
_MAX_FRACTION = 0.2  # a more frequent value may be an operating state
_MAX_LAG = 150  # the longest dead time that `fit` searches for
_MIN_Z_SCORE = 4  # of a peak correlation: chance gives about 3 over that many lags
_STRONG_CORRELATION = 0.5  # enough in a record too short to reach that score
_MIN_RUNS, _SHORT_LAG = 3, 10  # with fewer runs of a value, only these lags count as a coincidence
_MIN_PRECISION = 0.75  # of an input threshold as a predictor of the rows in which an output has the value
_EPSILON = 1e-7  # of float32
_MIN_PERIODIC_FRACTION = 0.5  # of equal intervals, so that a holiday does not hide a weekly closing day
_HEAD_ROWS = 200  # enough to rule out most columns without a pass over all rows

_is_enabled = contextvars.ContextVar("detect_fault_codes", default=True)


class FaultCode(NamedTuple):
    """A value of one column. `column` counts the inputs and then the outputs."""

    column: int
    value: float
    rows: np.ndarray
    is_certain: bool  # otherwise the value may be a measurement, and is kept

    def describe(self, name: str, location: str, remedy: str) -> str:
        """Return a one-line warning about the value, which first occurs at `location`."""
        prefix = f"{name!r} is {self.value:g} in {len(self.rows)} row(s), first at {location}"
        if self.is_certain:
            return f"{prefix}: a fault code, treated as missing"
        return f"{prefix}, far outside its other values. It is kept; if it is a fault code, {remedy}"


class _Candidate(NamedTuple):
    value: float
    mask: np.ndarray
    valid: np.ndarray  # the column's values other than candidates and NaN
    is_enclosed: bool  # some run of the value has valid values on both sides

    @property
    def is_extreme(self) -> bool:
        gap = max(self.valid.min() - self.value, self.value - self.valid.max())
        return bool(gap > _EXTREME_GAP_IN_RANGES * np.ptp(self.valid))

    @property
    def exceeds_sensor_span(self) -> bool:
        return bool(abs(self.value) > _IMPLAUSIBLE_MAGNITUDE * np.abs(self.valid).max())

    @property
    def has_opposite_sign(self) -> bool:
        return bool(self.value and (np.sign(self.value) * self.valid <= 0).all())

    @property
    def is_implausible(self) -> bool:
        return self.exceeds_sensor_span or self.has_opposite_sign


@contextlib.contextmanager
def keep_fault_codes() -> Iterator[None]:
    """Within this context, `fit`, `assess` and the calls of a model take every value as measured."""
    token = _is_enabled.set(False)
    try:
        yield
    finally:
        _is_enabled.reset(token)


def mask_fault_codes(
    inputs: list[np.ndarray], outputs: list[np.ndarray], names: Sequence[str]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Replace fault codes by NaN, with one warning for each.

    Args:
        inputs: An array (T, inputs) for each experiment, or an empty list if the inputs are not known.
        outputs: Likewise, with the same rows.
        names: The names of the input columns and then of the output columns.

    Returns:
        The inputs and the outputs. The arrays that were passed are not modified.
    """
    if not _is_enabled.get():
        return inputs, outputs
    stops = np.cumsum([len(array) for array in inputs or outputs])
    u, y = (np.concatenate(signal) if signal else np.empty((stops[-1], 0)) for signal in (inputs, outputs))
    codes = find_fault_codes(u, y)
    if not codes:
        return inputs, outputs
    for code in codes:
        experiment = int(np.searchsorted(stops, code.rows[0], side="right"))
        location = f"row {code.rows[0] - np.r_[0, stops][experiment]}"
        location += f" of experiment {experiment}" if len(stops) > 1 else ""
        warnings.warn(code.describe(names[code.column], location, "replace it by NaN"), stacklevel=4)
        if code.is_certain:
            signal, column = (u, code.column) if code.column < u.shape[1] else (y, code.column - u.shape[1])
            signal[code.rows, column] = np.nan
    return np.split(u, stops[:-1]) if inputs else [], np.split(y, stops[:-1]) if outputs else []


def find_fault_codes(u: np.ndarray, y: np.ndarray, input_range: np.ndarray | None = None) -> list[FaultCode]:
    """Find the fault codes of a record, and the values that may be such codes.

    Args:
        u: Shape (T, inputs), in order of time. It may have no columns.
        y: Shape (T, outputs). It may have no columns.
        input_range: Shape (2, inputs): the range of each input in training, if a model exists.

    Returns:
        One entry for each value and column.
    """
    input_candidates = [_find_candidates(column) for column in u.T]
    codes, y = [], y.copy()
    for index, column in enumerate(y.T):
        for candidate in _find_candidates(column):
            if not _is_caused_by_input(candidate, u, input_candidates):
                codes += _classify_candidate(candidate, u.shape[1] + index, is_series=not u.shape[1])
    for code in codes:
        y[code.rows, code.column - u.shape[1]] = np.nan

    for index, candidates in enumerate(input_candidates):
        if input_range is not None:
            low, high = input_range[:, index]
            margin = _GAP_IN_RANGES * (high - low)
            candidates = [c for c in candidates if not low - margin <= c.value <= high + margin]
        if input_range is None and np.isnan(y).all():
            codes += _classify_unpaired_input(candidates, index)
        elif candidates:
            codes += _classify_input(candidates, index, u[:, index], y)
    return sorted(codes, key=lambda code: code.column)


def _find_candidates(column: np.ndarray) -> list[_Candidate]:
    """Return the most extreme values, if a wide gap separates them from all others."""
    values = column[~np.isnan(column)]
    if len(values) <= _MIN_VALID_ROWS:
        return []
    lows, highs = _list_smallest_values(values), [-value for value in _list_smallest_values(-values)]
    counts = sorted(itertools.product(range(len(lows)), range(len(highs))), key=sum)
    for low_count, high_count in reversed(counts[1:]):
        low, high = lows[low_count], highs[high_count]
        extremes = lows[:low_count] + highs[:high_count]
        gap = min(max(low - value, value - high) for value in extremes)
        if high - low <= _EPSILON * abs(low):  # beside one constant level, another is a step or a pulse
            continue
        if not all(_is_wide_gap(gap, part, low, high) for part in (values[:_HEAD_ROWS], values)):
            continue
        is_valid = (values >= low) & (values <= high)
        if is_valid.sum() >= max(_MIN_VALID_ROWS, len(values) / 2):
            return [
                _Candidate(
                    value, column == value, values[is_valid], _has_enclosed_run(values == value, is_valid)
                )
                for value in extremes
            ]
    return []


def _has_enclosed_run(mask: np.ndarray, is_valid: np.ndarray) -> bool:
    starts, stops = find_runs(mask).T
    padded = np.pad(is_valid, 1)
    return bool((padded[starts] & padded[stops + 1]).any())


def _list_smallest_values(values: np.ndarray) -> list[float]:
    smallest = [float(values.min())]
    for _ in range(_MAX_CODES_PER_SIDE):
        smallest.append(float(np.where(values > smallest[-1], values, np.inf).min()))
    return smallest


def _is_wide_gap(gap: float, values: np.ndarray, low: float, high: float) -> bool:
    if gap > _GAP_IN_RANGES * (high - low):
        return True
    steps = np.diff(values[(values >= low) & (values <= high)])
    return bool(gap > _GAP_IN_STEPS * float(np.abs(steps).max(initial=0)))


def _has_many_levels(values: np.ndarray) -> bool:
    return len(np.unique(values)) >= _MIN_LEVELS


def _classify_candidate(
    candidate: _Candidate, index: int, *, is_series: bool = False, is_ineffective: bool = False
) -> list[FaultCode]:
    """Return a certain code, an uncertain one, or none.

    `is_series` marks a record without inputs, and `is_ineffective` a value of an input that the outputs do
    not respond to, although they respond to the input's other values.
    """
    value, mask, valid, is_enclosed = candidate
    rows = np.flatnonzero(mask)
    is_repeated = len(rows) > 1
    if candidate.is_implausible:
        return [FaultCode(index, value, rows, is_repeated or is_enclosed)]
    intervals = np.diff(find_runs(mask)[:, 0])
    is_periodic = len(intervals) > 1 and np.mean(intervals == np.median(intervals)) > _MIN_PERIODIC_FRACTION
    if not is_enclosed or (is_series and is_periodic):
        return []
    is_distinct = candidate.is_extreme or is_ineffective or _has_many_levels(valid)
    if is_repeated and is_distinct and mask.mean() <= _MAX_FRACTION:
        return [FaultCode(index, value, rows, True)]
    return [FaultCode(index, value, rows, False)] if candidate.is_extreme or not is_series else []


def _is_caused_by_input(output: _Candidate, u: np.ndarray, input_candidates: list[list[_Candidate]]) -> bool:
    """Return whether the output has its value exactly when a delayed input is beyond a threshold."""
    rows, has_few_runs = np.flatnonzero(output.mask), len(find_runs(output.mask)) < _MIN_RUNS
    for column, candidates in zip(map(_hold_last_value, u.T), input_candidates, strict=True):
        if any(_is_same_fault(output, candidate) for candidate in candidates):
            continue
        # A few runs coincide with the extremes of a varying input at some lag, by chance.
        may_be_chance = has_few_runs and not candidates and _has_many_levels(column)
        if may_be_chance and output.is_implausible:
            continue
        ranked = np.sort(column)
        for lag in range(min(_SHORT_LAG if may_be_chance else _MAX_LAG, rows[-1]) + 1):
            causes = column[rows[rows >= lag] - lag]
            count_below = np.searchsorted(ranked, causes.max(), side="right")
            count_above = len(ranked) - np.searchsorted(ranked, causes.min())
            if len(causes) >= _MIN_PRECISION * max(min(count_below, count_above), len(rows)):
                return True
    return False


def _is_same_fault(first: _Candidate, second: _Candidate) -> bool:
    """Return whether two columns hold codes in the same rows. Zero in both means that the plant is off."""
    are_codes = first.value == second.value != 0 or (first.is_implausible and second.is_implausible)
    return are_codes and np.array_equal(first.mask, second.mask)


def _classify_input(
    candidates: list[_Candidate], index: int, column: np.ndarray, y: np.ndarray
) -> list[FaultCode]:
    """Classify an input's candidates. A value is valid if the input explains the outputs better with it."""
    cleaned = np.where(np.any([candidate.mask for candidate in candidates], axis=0), np.nan, column)
    baseline = _measure_effect(cleaned, y)
    min_significant_effect = min(_MIN_Z_SCORE / np.sqrt(len(column)), _STRONG_CORRELATION)

    def has_effect(mask: np.ndarray, level: float | np.ndarray) -> bool:
        return _measure_effect(np.where(mask, level, cleaned), y) > max(baseline, min_significant_effect)

    codes = []
    for candidate in [] if has_effect(np.isnan(cleaned), column) else candidates:
        value, mask, valid, _ = candidate
        if has_effect(mask, value):
            continue
        effect = _measure_effect(np.where(mask, np.clip(value, valid.min(), valid.max()), cleaned), y)
        # A value that looks like a code must improve the fit by more than chance does.
        is_suspect = candidate.is_implausible or candidate.is_extreme
        # A code may hide a step of the input, so the next value is as likely as the previous one.
        best = (
            max(baseline, _measure_effect(_hold_last_value(cleaned[::-1])[::-1], y))
            if is_suspect
            else baseline
        )
        log_ratio = len(column) * np.log(max(1 - best**2, _EPSILON) / max(1 - effect**2, _EPSILON))
        may_saturate = effect > min_significant_effect and log_ratio > is_suspect * _MIN_Z_SCORE**2
        may_saturate &= not candidate.has_opposite_sign
        classified = _classify_candidate(candidate, index, is_ineffective=baseline > min_significant_effect)
        is_inconclusive = may_saturate or (mask.mean() > _MAX_FRACTION and baseline <= min_significant_effect)
        codes += [code._replace(is_certain=False) for code in classified] if is_inconclusive else classified
    return codes


def _classify_unpaired_input(candidates: list[_Candidate], index: int) -> list[FaultCode]:
    """Classify an input's candidates without outputs. The input may be designed, so few codes are certain."""
    codes = []
    for candidate in candidates:
        # Noise on a baseline is not autocorrelated.
        is_autocorrelated = np.diff(candidate.valid).var() < candidate.valid.var()
        is_rare = candidate.mask.mean() <= _MAX_FRACTION
        # A pulse from a baseline near zero is equally large, but seldom negative.
        is_certain = candidate.exceeds_sensor_span and candidate.value < 0 and is_autocorrelated and is_rare
        if is_certain or (candidate.is_implausible and _has_many_levels(candidate.valid)):
            classified = _classify_candidate(candidate, index)
            codes += [code._replace(is_certain=bool(code.is_certain and is_certain)) for code in classified]
    return codes


def _measure_effect(column: np.ndarray, y: np.ndarray) -> float:
    """Return the largest partial correlation of a delayed input with an output, given its last two values."""
    length, max_lag = len(column), min(_MAX_LAG, len(column) // 2)
    padded = np.pad(_normalize_signal(_hold_last_value(column)), (max_lag, 0), "edge")
    peak = 0.0
    for output in y.T:
        output = _normalize_signal(_hold_last_value(output))
        if not output.any():
            continue
        basis = np.linalg.qr(np.column_stack([np.ones(length - 2), output[1:-1], output[:-2]]))[0]
        residual = _normalize_signal(output[2:] - basis @ (output[2:] @ basis))
        for delayed in np.lib.stride_tricks.sliding_window_view(padded[2:], length - 2):
            variance = delayed @ delayed - np.sum((delayed @ basis) ** 2)
            peak = max(peak, abs(delayed @ residual) / np.sqrt(max(variance, _EPSILON)))
    return float(peak)


def _normalize_signal(signal: np.ndarray) -> np.ndarray:
    if not np.ptp(signal) > 0:
        return np.zeros(len(signal))
    scaled = signal / np.abs(signal).max()  # a code such as 1e308 must not overflow
    scaled -= scaled.mean()
    return scaled / np.linalg.norm(scaled)


def _hold_last_value(column: np.ndarray) -> np.ndarray:
    """Replace each NaN of a vector by the last value before it, or at the start by the first value."""
    is_known = ~np.isnan(column)
    return column[np.maximum.accumulate(np.where(is_known, np.arange(len(column)), is_known.argmax()))]
