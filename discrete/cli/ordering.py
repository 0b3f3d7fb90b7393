"""Chronological sorting of the rows of a log."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# In sample times: how close two stamps must be to mean the same sample.
_SAME_SAMPLE_TOLERANCE = 0.25
# More overlapping rows than this after one backward step indicate that the clock was set back.
_MAX_OVERLAP_ROWS = 3
_MAX_BACKWARD_FRACTION = 0.25  # of the steps in a sequential log; a shuffled log has about half


class SortedRows(NamedTuple):
    """The file's row indices, oldest first, with their times and a message for each repair."""

    rows: np.ndarray
    times: np.ndarray
    repairs: list[str]


def sort_rows(times: np.ndarray, values: np.ndarray, locate_row: Callable[[int], str]) -> SortedRows:
    """Sort the rows of a log by time.

    Args:
        times: The stamp of each row, in the file's order.
        values: Shape (rows, columns), to distinguish duplicate rows from different measurements.
        locate_row: Formats a row's location for a message.

    Returns:
        The sorted rows.

    Raises:
        ValueError: If the clock goes back and covers the same time again.
    """
    rows, repairs, gaps = np.arange(len(times)), [], np.diff(times)
    if np.count_nonzero(gaps < 0) > np.count_nonzero(gaps > 0):
        rows, times = rows[::-1], times[::-1]
        repairs.append("the newest row comes first, so the rows are read in reverse")
    if (np.diff(times) >= 0).all():
        return SortedRows(rows, times, repairs)

    # Sorting interleaves overlapping records and distorts the step, so only a shuffled log uses sorted gaps.
    gaps = np.diff(times)
    is_shuffled = np.count_nonzero(gaps < 0) > max(1, _MAX_BACKWARD_FRACTION * len(gaps))
    step = float(np.median(np.diff(np.unique(times)) if is_shuffled else gaps[gaps > 0]))
    times, corrected = (times, rows[:0]) if is_shuffled else _correct_outliers(times, step)
    if corrected.size:
        repairs.append(
            f"{corrected.size} wrong time stamp(s), first at {locate_row(rows[corrected[0]])}, "
            "are replaced by the time between their neighbours"
        )
    is_late = times < np.maximum.accumulate(times)
    if not is_late.any():
        return SortedRows(rows, times, repairs)
    order = np.argsort(times, kind="stable")
    overlap = _find_overlap(times[order], values[rows[order]], is_late[order], step)
    # Each isolated late stamp has a backward step of its own, but a clock that was set back has one for all.
    backward_count = 0 if is_shuffled else np.count_nonzero(np.diff(times) < 0)
    if len(overlap) > _MAX_OVERLAP_ROWS * max(1, backward_count):
        row = order[overlap].min()
        raise ValueError(
            f"{locate_row(rows[row])}: the time stamp goes backwards by "
            f"{times[:row].max() - times[row]:.6g}, "
            f"and {len(overlap)} rows cover the same time again. Put separate experiments in separate "
            "files; for the end of daylight saving time, name the zone, such as --timezone Europe/Berlin"
        )
    location = locate_row(rows[is_late.argmax()])
    repairs.append(f"{is_late.sum()} row(s) out of order, first at {location}, are sorted by time")
    return SortedRows(rows[order], times[order], repairs)


def _correct_outliers(times: np.ndarray, step: float) -> tuple[np.ndarray, np.ndarray]:
    """Move a stamp such as 1970-01-01 between its neighbours, if just one unused sample lies there."""
    previous, current, following = times[:-2], times[1:-1], times[2:]
    sorted_times = np.sort(times)
    is_unused = np.searchsorted(sorted_times, previous, side="right") == np.searchsorted(
        sorted_times, following
    )
    is_one_sample = np.abs((following - previous) / step - 2) < _SAME_SAMPLE_TOLERANCE
    rows = np.flatnonzero(is_unused & is_one_sample & ((current < previous) | (current > following)))
    corrected = times.copy()
    corrected[rows + 1] = (previous[rows] + following[rows]) / 2
    return corrected, rows + 1


def _find_overlap(times: np.ndarray, values: np.ndarray, is_late: np.ndarray, step: float) -> np.ndarray:
    """Return the sorted positions of late rows that neither fill a gap nor duplicate a row."""
    is_duplicate = np.r_[False, (np.diff(times) == 0) & compare_rows(values[:-1], values[1:])]
    kept = np.flatnonzero(~is_duplicate)
    times, is_late = times[kept], is_late[kept]
    is_close = np.diff(times) < (1 - _SAME_SAMPLE_TOLERANCE) * step
    return kept[is_late & (np.r_[False, is_close] | np.r_[is_close, False])]


def compare_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return for each pair of rows whether all columns are equal. NaN matches any value."""
    return np.asarray(~((first < second) | (first > second)).any(axis=1))
