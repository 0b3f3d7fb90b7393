"""Breakpoints that keep every step from skipping a jump or a pulse of a function of t."""

import math

import jax
import numpy as np

from ctrnn.core.arrays import Array, is_traced, pad_rows
from ctrnn.core.closures import Closure
from ctrnn.solvers.scanning.cells import (
    FIRST_CELL_COUNT,
    HIDDEN_DUTY_CYCLE,
    STEEP,
    SUBDIVISIONS,
    compute_brackets,
    compute_min_width,
    is_trigonometric,
    subdivide_cells,
)
from ctrnn.solvers.scanning.sampling import (
    MIN_SAMPLES,
    mark_abrupt_samples,
    sample_function,
)
from ctrnn.solvers.scanning.traced import scan_traced

MAX_CELLS = 2**20  # that contain a jump or a peak
_MAX_SAMPLES, _SAMPLES_PER_TAU = 2**20, 100
_MAX_VALUES = 2**26  # in all samples together
_CELLS_PER_CALL = 32


def scan_input(
    function: Closure, origin: Array, save_times: Array, tau: Array | None
) -> tuple[Array, Array, Array]:
    """Scan a function of t over a run. Times count from `origin`, and a network's `tau` sets the sampling.

    Returns:
        `save_times` merged with the times of abrupt changes; the mean magnitude of
        each of its results; and whether every jump was located, which can be false only for traced arguments.

    Raises:
        ValueError: If more than MAX_CELLS jumps and peaks lie in the run.
    """
    if is_traced(function, origin, save_times):
        return scan_traced(function, origin, save_times)
    span, sample_count = save_times[-2], MIN_SAMPLES
    if tau is not None and not is_traced(tau):
        requested_count = _SAMPLES_PER_TAU * span / (tau.min() ** 0.5 * tau.max() ** 0.5)
        max_count = min(_MAX_SAMPLES, _MAX_VALUES // (math.prod(function.shapes[0]) or 1))
        while sample_count < requested_count and 2 * sample_count <= max_count:
            sample_count *= 2
    grid = (np.arange(sample_count) + 0.5) * (span / sample_count)
    with jax.core.eval_context():
        blocks = [sample_function(function, block) for block in (origin + grid).reshape(-1, MIN_SAMPLES)]
        sums, means = (np.array(arrays) for arrays in zip(*blocks, strict=True))
        brackets, peaks = _locate_features(function, origin, span)
    marked = grid[mark_abrupt_samples(sums.ravel(), 1 + abs(origin) / (span or 1))]
    breakpoints = np.unique(np.concatenate([save_times, marked, brackets.clip(0, span)]))
    return (
        breakpoints,
        np.max([means.mean(axis=0), *(HIDDEN_DUTY_CYCLE * peak for peak in peaks)], axis=0),
        True,
    )


def _locate_features(function: Closure, origin: Array, span: Array) -> tuple[Array, list[Array]]:
    """Return the breakpoints around each jump and peak, and the function's magnitudes there."""
    if is_trigonometric(function):
        return np.zeros(0), []
    width, min_width = span / FIRST_CELL_COUNT, compute_min_width(function, origin, span)
    starts, is_steep = np.arange(FIRST_CELL_COUNT) * width, np.zeros(FIRST_CELL_COUNT, bool)
    breakpoints, peaks = [np.zeros(0)], []
    while len(starts) and width > min_width:
        block_size = FIRST_CELL_COUNT if len(starts) > 8 * _CELLS_PER_CALL else _CELLS_PER_CALL
        blocks = pad_rows(starts, -(-len(starts) // block_size) * block_size).reshape(-1, block_size)
        results = jax.device_get(
            [subdivide_cells(function, origin + block, np.float64(width), min_width) for block in blocks]
        )
        flags = np.concatenate([flags for flags, _ in results])[: len(starts)]
        peaks += [peak for _, peak in results]
        breakpoints.append(
            compute_brackets(starts[is_steep & ~flags[..., STEEP].any(axis=1)], width, min_width)
        )
        cell, child = np.nonzero(flags.any(axis=-1))
        width /= SUBDIVISIONS
        starts, is_steep = starts[cell] + child * width, flags[cell, child, STEEP]
        if len(starts) > MAX_CELLS:
            raise ValueError(
                f"u(t) has more than {MAX_CELLS:,} jumps or narrow peaks between t = {origin:g} and "
                f"{origin + span:g}; simulate a shorter time, pass a ctrnn.Signal, or fix the step with dt"
            )
    return np.concatenate([*breakpoints, compute_brackets(starts, width, min_width)]), peaks
