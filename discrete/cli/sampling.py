"""Detection of uniform sampling, and assignment of a log's rows to the samples."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from discrete.cli.ordering import compare_rows

# A longer gap is not filled with missing values, and splits the experiment. This also bounds the memory.
MAX_GAP_STEPS = 100

# The next four are in sample times.
_STEP_TOLERANCE = 0.095  # covers the variation in the lengths of months
_GRID_TOLERANCE = 0.2  # covers time stamps rounded to two or three digits
_ANCHOR_TOLERANCE = 0.25  # a stamp this close to a whole number of steps after the previous one is on time
_MAX_DELAY = 0.6  # a stamp that is later than this belongs to the next sample

# An even log has at most this fraction of uneven gaps (or this count, if short), and this many in a row.
_MAX_FAULT_FRACTION, _MIN_FAULT_ALLOWANCE, _MAX_FAULT_RUN = 0.1, 4, 6
_MAX_OFF_GRID_FRACTION = 0.02  # the same for a log whose other stamps have jitter
# With more than half of the rows dropped, the median gap is a multiple of the sample time.
_STEP_QUANTILES = (0.5, 0.1)
_STEP_SEARCH_TOLERANCE = 1.1 * _STEP_TOLERANCE  # wider, since the reference gap is itself off the mean
_STEP_RTOL = 1e-3  # the error of the estimated step, which accumulates over a long gap
_MAX_REPEAT_CHANGE = 0.25  # relative to the adjacent changes: a smaller one is a sample that was read twice


class EvenSampling(NamedTuple):
    """The sample time, the samples from each row to the next (0 merges them), and the repair messages."""

    step: float
    sample_counts: np.ndarray
    repairs: list[str]


def find_even_sampling(
    times: np.ndarray, u: np.ndarray, y: np.ndarray, locate_row: Callable[[int], str]
) -> EvenSampling | None:
    """Assign the rows to the samples of an even grid.

    Args:
        times: Sorted stamps, not all equal.
        u: The inputs of each row.
        y: The outputs of each row.
        locate_row: Formats a row's location for a message.

    Returns:
        The assignment, or None if the sampling is irregular.

    Raises:
        ValueError: If many rows share their stamp with another measurement.
    """
    gaps, values = np.diff(times), np.hstack([u, y])
    is_duplicate = (gaps == 0) & compare_rows(values[:-1], values[1:])
    repeated = np.flatnonzero((gaps == 0) & ~compare_rows(y[:-1], y[1:]))
    if len(repeated) > _compute_max_faults(len(gaps)):
        raise ValueError(
            f"{locate_row(repeated[0] + 1)}: the time stamp repeats with other outputs, here and in "
            f"{len(repeated) - 1} more rows. If the stamps are only too coarse, fit without --time; if "
            "several devices share the file, separate them; to average the rows, use --resample"
        )
    positive = gaps[gaps > 0]
    steps = (_fit_step(positive, q) for q in np.quantile(positive, _STEP_QUANTILES, method="lower"))
    if (fitted := next(filter(None, steps), None)) is None:
        return None
    step, tolerance = fitted

    counts = np.zeros(len(gaps), np.int64)
    counts[~is_duplicate] = _count_samples(gaps[~is_duplicate] / step)
    collisions = np.flatnonzero((counts == 0) & ~is_duplicate)
    # A row between two samples leaves an uneven gap next to its own.
    is_off_grid = np.pad((np.abs(gaps / step - counts) > _ANCHOR_TOLERANCE) | ((counts == 0) & (gaps > 0)), 1)
    if (is_off_grid[collisions] | is_off_grid[collisions + 2]).any():
        return None
    counts[collisions] = ~_is_repeated_measurement(y, collisions)

    repairs = []
    if (merged := np.flatnonzero(counts == 0)).size:
        repairs.append(
            f"{merged.size} row(s) with a repeated time stamp, first at {locate_row(merged[0] + 1)}, "
            "are merged with the row before"
        )
    is_moved = (np.abs(gaps / step - counts) > tolerance) & (counts > 0) & (counts <= MAX_GAP_STEPS)
    if is_moved.any():
        repairs.append(
            f"late or repeated time stamps, first at {locate_row(int(is_moved.argmax()) + 1)}, "
            f"are moved to the even grid of step {step:.6g}"
        )
    if (dropped := np.flatnonzero((counts > 1) & (counts <= MAX_GAP_STEPS))).size:
        repairs.append(
            f"{(counts[dropped] - 1).sum()} dropped row(s), first before {locate_row(dropped[0] + 1)}, "
            "are treated as missing values"
        )
    return EvenSampling(step, counts, repairs)


def _compute_max_faults(gap_count: int) -> float:
    return max(_MAX_FAULT_FRACTION * gap_count, min(_MIN_FAULT_ALLOWANCE, gap_count // 3))


def _fit_step(gaps: np.ndarray, typical_gap: float) -> tuple[float, float] | None:
    """Return the sample time near `typical_gap` and the jitter of gaps in steps, or None if there is none."""
    step = float(gaps[np.abs(gaps / typical_gap - 1) < _STEP_SEARCH_TOLERANCE].mean())
    ratios = np.minimum(gaps / step, MAX_GAP_STEPS + 1)
    is_uneven = np.abs(ratios - np.rint(ratios)) > _STEP_TOLERANCE + _STEP_RTOL * ratios
    if not is_uneven.any():
        return step, _ANCHOR_TOLERANCE

    # Jitter or rounding may affect every gap, while each stamp stays close to one even grid.
    counts = _count_samples(gaps / gaps[_round_steps(ratios) == 1].mean())
    if (fitted := _fit_grid(gaps, np.maximum(counts, 1))) is not None:
        return fitted, 2 * _GRID_TOLERANCE
    run_edges = np.flatnonzero(np.diff(is_uneven, prepend=False, append=False))
    longest_run = np.diff(run_edges)[::2].max()
    is_rare = is_uneven.sum() <= _compute_max_faults(len(gaps)) and longest_run <= _MAX_FAULT_RUN
    return (step, _STEP_TOLERANCE * 2) if is_rare else None


def _fit_grid(gaps: np.ndarray, counts: np.ndarray) -> float | None:
    """Return the step of the least-squares grid if nearly all stamps lie on it. A long gap may shift it."""
    segments = np.r_[0, np.cumsum(counts > MAX_GAP_STEPS)]
    samples, times = (np.r_[0, np.cumsum(np.where(counts > MAX_GAP_STEPS, 0, x))] for x in (counts, gaps))
    samples, times = (
        x - (np.bincount(segments, x) / np.bincount(segments))[segments] for x in (samples, times)
    )
    step = float(samples @ times / (samples @ samples))
    off_grid_count = np.count_nonzero(np.abs(times / step - samples) > _GRID_TOLERANCE)
    return step if off_grid_count <= _MAX_OFF_GRID_FRACTION * len(gaps) else None


def _round_steps(ratios: np.ndarray) -> np.ndarray:
    return np.ceil(ratios - _MAX_DELAY).astype(np.int64)


def _count_samples(ratios: np.ndarray) -> np.ndarray:
    """Round gaps to whole samples, each from the last stamp that was on time, so that delays cancel."""
    ratios = np.minimum(ratios, 2 * MAX_GAP_STEPS)
    follows_anchor = np.r_[True, np.abs(ratios - np.rint(ratios))[:-1] <= _ANCHOR_TOLERANCE]
    elapsed = np.cumsum(ratios)
    anchors = np.maximum.accumulate(np.where(follows_anchor, elapsed - ratios, 0))
    samples = _round_steps(elapsed - anchors)
    return _resolve_collisions(samples - np.where(follows_anchor, 0, np.r_[0, samples[:-1]]))


def _resolve_collisions(counts: np.ndarray) -> np.ndarray:
    """Move rows that share a sample to adjacent unused samples, as needed after a logger has stalled."""
    counts = counts.copy()
    for start, stop in np.flatnonzero(np.diff(counts == 0, prepend=False, append=False)).reshape(-1, 2):
        for neighbour in (start - 1, stop, start - 2, stop + 1):  # stamps are late more often than early
            if 0 <= neighbour < len(counts) and 1 < counts[neighbour] <= MAX_GAP_STEPS:
                moved_count = min(counts[neighbour] - 1, np.count_nonzero(counts[start:stop] == 0))
                counts[neighbour] -= moved_count
                counts[start + np.flatnonzero(counts[start:stop] == 0)[:moved_count]] = 1
    return counts


def _is_repeated_measurement(y: np.ndarray, gap_indices: np.ndarray) -> np.ndarray:
    """Return whether the outputs change far less over each gap than over both adjacent gaps.

    If so, the logger has read one sample twice. Otherwise its clock has stalled for one sample.
    """
    changes = np.pad(np.nan_to_num(np.abs(np.diff(y, axis=0))), ((1, 1), (0, 0)), "edge")
    neighbours = np.minimum(changes[gap_indices], changes[gap_indices + 2])
    return (changes[gap_indices + 1] <= _MAX_REPEAT_CHANGE * neighbours).all(axis=1)
