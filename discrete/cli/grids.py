"""Placement of a log's rows on a uniform time grid, directly or by resampling."""

import itertools
from typing import NamedTuple

import numpy as np

from discrete.cli.sampling import MAX_GAP_STEPS
from discrete.identification.experiments import MAX_ROWS
from discrete.identification.gaps import MAX_HELD_ROWS, is_logged_on_change

# In steps. A time stamp this close to the grid lies on it: seconds since 1970 have large rounding errors.
_ROUNDING_TOLERANCE = 1e-3


class Grid(NamedTuple):
    """Concatenated experiments, with NaN for missing values.

    `positions` holds the index in `u` and `y` of each row of the log. It is fractional after resampling.
    """

    u: np.ndarray
    y: np.ndarray
    positions: np.ndarray
    segments: list[slice]


def assign_rows_to_grid(u: np.ndarray, y: np.ndarray, sample_counts: np.ndarray) -> Grid:
    """Assign each row to its sample. If rows share a sample, the last value of each column is used.

    Args:
        u: The inputs, in order of time.
        y: The outputs.
        sample_counts: The number of samples from each row to the next.

    Returns:
        The grid, split at gaps above `MAX_GAP_STEPS`.

    Raises:
        ValueError: If the grid would have too many rows.
    """
    is_split = sample_counts > MAX_GAP_STEPS
    positions = np.r_[0, np.cumsum(np.where(is_split, 1, sample_counts))]
    size = _validate_grid_size(positions[-1] + 1)
    grids = [np.full((size, values.shape[1]), np.nan) for values in (u, y)]
    for target, column in zip([*grids[0].T, *grids[1].T], [*u.T, *y.T], strict=True):
        rows = np.flatnonzero(~np.isnan(column))
        rows = rows[np.diff(positions[rows], append=size) > 0]
        target[positions[rows]] = column[rows]
    edges = [0, *positions[1:][is_split].tolist(), size]
    return Grid(grids[0], grids[1], positions, [slice(*pair) for pair in itertools.pairwise(edges)])


def resample_rows(u: np.ndarray, y: np.ndarray, times: np.ndarray, step: float, origin: int | None) -> Grid:
    """Resample: inputs are held and averaged over each step, and outputs are interpolated linearly.

    Args:
        u: The inputs, in order of time.
        y: The outputs.
        times: The sorted stamps.
        step: The step of the grid.
        origin: A row that must lie on the grid. Experiments without it start on the grid.

    Returns:
        The grid, split at gaps above `MAX_GAP_STEPS` steps and as many typical gaps.

    Raises:
        ValueError: If the grid would have too many rows.
    """
    gaps = np.diff(times)
    typical_gap = max(float(np.median(gaps[gaps > 0])) / step, 1) if gaps.any() else 1
    edges = [0, *(np.flatnonzero(gaps > MAX_GAP_STEPS * typical_gap * step) + 1).tolist(), len(times)]
    positions, segments, size = np.empty(len(times)), [], 0
    for start, stop in itertools.pairwise(edges):
        reference = times[origin if origin is not None and start <= origin < stop else start]
        elapsed = (times[start:stop] - reference) / step
        _validate_grid_size(size + elapsed[-1] - elapsed[0])
        elapsed = np.where(
            np.abs(elapsed - np.rint(elapsed)) < _ROUNDING_TOLERANCE, np.rint(elapsed), elapsed
        )
        positions[start:stop] = size + (elapsed - np.floor(elapsed[0]))
        segments.append(slice(size, size := int(np.ceil(positions[stop - 1])) + 1))

    grid = Grid(np.empty((size, u.shape[1])), np.empty((size, y.shape[1])), positions, segments)
    for (start, stop), segment in zip(itertools.pairwise(edges), segments, strict=True):
        local, samples = positions[start:stop] - segment.start, np.arange(segment.stop - segment.start)
        for target, column in zip(grid.u.T, u[start:stop].T, strict=True):
            target[segment] = _average_input(column, local, samples, MAX_HELD_ROWS * typical_gap)
        for target, column in zip(grid.y.T, y[start:stop].T, strict=True):
            target[segment] = _interpolate_output(column, local, samples)
    return grid


def _validate_grid_size(size: float) -> int:
    if size > MAX_ROWS:
        raise ValueError(
            f"an even grid would have {size:.3g} rows, and the limit is {MAX_ROWS:,}; "
            "choose a longer step with --resample"
        )
    return int(size)


def _average_input(
    column: np.ndarray, positions: np.ndarray, samples: np.ndarray, max_hold: float
) -> np.ndarray:
    """Return the mean of the held input over each step, or NaN if no value was logged shortly before."""
    is_known = ~np.isnan(column)
    if not is_known.any():
        return np.full(len(samples), np.nan)
    if not is_known.all() and is_logged_on_change(column):
        max_hold = np.inf
    positions, values = positions[is_known], column[is_known]
    latest = np.maximum(np.searchsorted(positions, samples, side="right") - 1, 0)
    # Only changes are summed, so that a constant input keeps its exact value.
    changes = np.diff(values) * (np.ceil(positions[1:]) - positions[1:])
    means = values[latest] + np.bincount(positions[1:].astype(int), changes, len(samples))
    last_in_step = np.searchsorted(positions, samples + 1) - 1
    return np.where((last_in_step >= 0) & (samples - positions[last_in_step] <= max_hold), means, np.nan)


def _interpolate_output(column: np.ndarray, positions: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Return the output at each sample that is the nearest to some measurement, and NaN at the others."""
    result, is_known = np.full(len(samples), np.nan), ~np.isnan(column)
    if is_known.any():
        measured, groups, counts = np.unique(positions[is_known], return_inverse=True, return_counts=True)
        nearest = np.unique(np.rint(measured).astype(int))
        means = np.bincount(groups, column[is_known]) / counts
        result[nearest] = np.interp(nearest, measured, means, left=np.nan, right=np.nan)
    return result
