"""Padding of a problem's times and samples, so that runs of different lengths share a compiled kernel."""

import dataclasses

import numpy as np

from ctrnn.core.arrays import Array, allocate_aligned, compute_padded_size, pad_rows
from ctrnn.solvers.inputs import SampledForcing
from ctrnn.solvers.problem import Problem

# The smallest of the large buckets, which grow by factors of 4.
TIME_BUCKET_SIZE = 2**14
_SAMPLE_BUCKET_SIZE = 2**18  # values of a signal
# The vectorised loop clears its output buffer, so its save times use smaller buckets, and only up to a limit.
_CLEARED_BUCKET_SIZE, _MAX_CLEARED_BUCKET_SIZE = 128, 2048
_MIN_PADDED_LENGTH = 16


def pad_problem(problem: Problem, *, use_large_buckets: bool = False, is_fused: bool = False) -> Problem:
    """Pad the concrete arrays of a problem.

    Args:
        problem: The problem.
        use_large_buckets: For a CPU, which reads arrays in place and never touches the padding.
        is_fused: Whether the loop is fused, and so does not touch the padding of its output either.
    """
    times, breakpoints, forcing = problem.times, problem.breakpoints, problem.forcing
    if times is None:
        return problem
    if isinstance(times, np.ndarray):
        is_short = use_large_buckets and len(times) <= _MAX_CLEARED_BUCKET_SIZE
        times = _pad_times(
            times, TIME_BUCKET_SIZE if is_fused else _CLEARED_BUCKET_SIZE if is_short else None
        )
    if isinstance(breakpoints, np.ndarray):
        breakpoints = _pad_times(breakpoints, TIME_BUCKET_SIZE if use_large_buckets else None)
    if isinstance(forcing, SampledForcing) and isinstance(forcing.values, np.ndarray):
        row_count, input_size = forcing.values.shape
        if use_large_buckets:
            values = allocate_aligned(
                (_compute_length(row_count, -(-_SAMPLE_BUCKET_SIZE // input_size)), input_size)
            )
            values[:row_count] = forcing.values
        else:
            values = pad_rows(forcing.values, _compute_length(row_count, None))
        forcing = dataclasses.replace(forcing, values=values)
    return dataclasses.replace(problem, times=times, breakpoints=breakpoints, forcing=forcing)


def _compute_length(count: int, bucket_size: int | None) -> int:
    """Return `bucket_size` times a power of 4, or without it a length slightly above `count`."""
    if bucket_size is None:
        return compute_padded_size(max(count, _MIN_PADDED_LENGTH))
    while bucket_size < count:
        bucket_size *= 4
    return bucket_size


def _pad_times(times: Array, bucket_size: int | None) -> Array:
    padded = allocate_aligned((_compute_length(len(times), bucket_size),))
    padded[: len(times)], padded[len(times) :] = times, np.inf
    return padded
