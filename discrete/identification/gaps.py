"""Missing inputs: which are held, and which split an experiment. `export` copies this source."""

import numpy as np

MAX_HELD_ROWS = 10  # a longer gap may hide a change of the input
_MIN_LONG_GAPS = 3  # with fewer, distinct values on both sides of each gap may be chance
# In median intervals between measurements, since an output may be sampled more slowly than the rows.
_OUTAGE_IN_OUTPUT_STEPS = 5


def find_runs(mask: np.ndarray) -> np.ndarray:
    """Return the start and the stop of each run of True, with shape (runs, 2)."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def _mark_long_runs(mask: np.ndarray, max_length: float) -> np.ndarray:
    lengths, result = np.diff(find_runs(mask))[:, 0], np.zeros(len(mask), bool)
    result[mask] = np.repeat(lengths > max_length, lengths)
    return result


def is_logged_on_change(column: np.ndarray) -> bool:
    """Return whether NaN means "unchanged": most values precede a gap, or none repeats across many gaps."""
    missing = np.isnan(column)
    values, followed_by_gap = column[~missing], ~missing[:-1] & missing[1:]
    if 2 * followed_by_gap.sum() >= len(values):
        return True
    long_gaps = np.diff(find_runs(missing))[:, 0] > MAX_HELD_ROWS
    return bool(missing.mean() > 0.5 and long_gaps.sum() >= _MIN_LONG_GAPS and np.diff(values).all())


def _find_outages(u: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Mark the long runs of rows, before the last measurement, in which every column is NaN."""
    measured, outages = np.flatnonzero(~np.isnan(y).all(axis=1)), np.zeros(len(u), bool)
    if len(measured) > 2:
        stop = min(measured[-1], len(u))
        is_empty = np.isnan(u[:stop]).all(axis=1) & np.isnan(y[:stop]).all(axis=1)
        limit = max(MAX_HELD_ROWS, _OUTAGE_IN_OUTPUT_STEPS * np.median(np.diff(measured)))
        outages[:stop] = _mark_long_runs(is_empty, limit)
    return outages


def hold_inputs(u: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Fill the gaps of each input with its last value, where the gap is short or means no change.

    Args:
        u: The inputs (T, inputs) of one experiment.
        y: The outputs of its first rows, or of all.

    Returns:
        The inputs, with NaN left before an input's first value and in gaps longer than MAX_HELD_ROWS. An
        input that is logged only on change is held for any length, but not across an outage of the logger.
    """
    if not np.isnan(u).any():
        return u
    result, rows = u.copy(), np.arange(len(u))
    last_outage = np.maximum.accumulate(np.where(_find_outages(u, y), rows, -1))
    for column in result.T:
        missing = np.isnan(column)
        last_value = np.maximum.accumulate(np.where(missing, -1, rows))
        is_held = last_value > last_outage
        if not is_logged_on_change(column):
            is_held &= ~_mark_long_runs(missing, MAX_HELD_ROWS)
        column[is_held] = column[last_value[is_held]]
    return result
