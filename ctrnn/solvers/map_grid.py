"""The time grid of a map: the multiples of its `dt`."""

import numpy as np

from ctrnn.core.arrays import Array, get_namespace, is_traced
from ctrnn.solvers.inputs import Signal

_GRID_RTOL = 1e-6  # of the step index; it accepts times that were computed in float32
_MAX_GRID_OFFSET = 0.1  # in steps, however large the index is


def is_on_grid(times: Array, dt: Array) -> Array:
    """Return whether each time is a multiple of `dt`, up to rounding."""
    indices = times / dt
    return abs(indices - indices.round()) <= _compute_grid_tolerance(indices)


def validate_grid_times(times: Array, dt: Array) -> None:
    """Reject concrete times that are not multiples of `dt`."""
    if not is_traced(times) and not (is_valid := is_on_grid(times, dt)).all():
        index = int(np.argmin(is_valid))
        raise ValueError(
            f"times must be multiples of the map's dt = {dt:g}, but times[{index}] is {times[index]:.12g}"
        )


def align_signal_to_grid(signal: Signal, dt: Array) -> Signal:
    """Move each held sample to half a step before its first grid time, so rounding cannot delay it."""
    if not signal.hold:
        return signal
    indices = signal.times / dt
    first_indices = get_namespace(indices).ceil(indices - _compute_grid_tolerance(indices))
    return Signal.tree_unflatten((True, signal.labels), ((first_indices - 0.5) * dt, signal.values))


def _compute_grid_tolerance(indices: Array) -> Array:
    return (_GRID_RTOL * (1 + abs(indices))).clip(None, _MAX_GRID_OFFSET)
