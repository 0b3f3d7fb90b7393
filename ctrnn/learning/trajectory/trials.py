"""A batch of trials: input and target sequences at given times, and their validation."""

from typing import Any, NamedTuple

import numpy as np

from ctrnn.core.arrays import Array, is_traced
from ctrnn.core.labels import Labels, align_labels
from ctrnn.core.validation import validate_array
from ctrnn.solvers.inputs import validate_times
from ctrnn.systems.system import System


class Trials(NamedTuple):
    """Arrays with one row for each trial."""

    u: Array  # (K, T, inputs)
    y: Array  # (K, T, outputs), NaN where excluded from the loss
    durations: Array  # (K, T - 1), of the intervals between the times
    last_index: Array  # (K,): the index of the last time with a target, at which integration ends
    index: Array  # (K,): the trial's row in an x0 or a `times` that differs between trials


def require_concrete(*values: Any) -> None:
    """Raise ValueError if a value is traced."""
    if is_traced(values):
        raise ValueError("this call needs concrete arrays: inside jit, vmap or grad, differentiate simulate")


def validate_trial_times(times: Any) -> Array:
    """Convert to strictly increasing times of shape (1, T), or (K, T) if each trial has its own."""
    require_concrete(times := validate_array("times", times))
    if times.ndim not in (1, 2) or times.shape[-1] < 2 or not times.size:
        raise ValueError(f"times must have shape (T,) or (K, T) with T ≥ 2; got shape {times.shape}")
    return np.array([validate_times("times", row) for row in np.atleast_2d(times)])


def validate_trials(net: System, u: Any, y: Any, times: Array, x0: Array, source: str = "") -> Trials:
    """Validate u and y against validated `times` and x0. `source` prefixes their names in error messages."""
    if y is None:
        raise ValueError(f"{source}y must hold the target outputs; got None")
    time_count = times.shape[1]
    u = np.zeros((time_count, net.input_size)) if u is None else u
    u = _validate_sequences(f"{source}u", u, time_count, net.input_size, net.input_labels)
    y = _validate_sequences(f"{source}y", y, time_count, net.output_size, net.output_labels)
    counts = {"u": len(u), "y": len(y), "times": len(times), "x0": len(np.atleast_2d(x0))}
    counts = {name: count for name, count in counts.items() if count > 1}
    if len(set(counts.values())) > 1:
        description = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise ValueError(f"{source}the number of trials must agree, but {description}")
    count = max(counts.values(), default=1)
    u, y, durations = (np.broadcast_to(array, (count, *array.shape[1:])) for array in (u, y, np.diff(times)))
    has_target = ~np.isnan(y).all(axis=2)
    if not has_target.any():
        raise ValueError(f"{source}y must hold at least one target; all of its {y.size} entries are NaN")
    last_index = (has_target * np.arange(time_count)).max(axis=1)
    return Trials(_fill_padding(f"{source}u", u, last_index), y, durations, last_index, np.arange(count))


def _validate_sequences(name: str, value: Any, time_count: int, width: int, labels: Labels) -> Array:
    """Convert to shape (K, T, width). The axis K is optional, and so is the last one if `width` is 1."""
    require_concrete(array := validate_array(name, align_labels(name, value, labels), allow_nan=True))
    shape = array.shape
    if width == 1 and array.ndim in (1, 2) and shape[-1] == time_count:
        array = array[..., None]
    if array.ndim not in (2, 3) or array.shape[-2:] != (time_count, width) or not len(array):
        raise ValueError(
            f"{name} must have shape (K, {time_count}, {width}) or ({time_count}, {width}), with a row for "
            f"each of the {time_count} times; got shape {shape}"
        )
    return array if array.ndim == 3 else array[None]


def _fill_padding(name: str, u: Array, last_index: Array) -> Array:
    """Replace NaN inputs after a trial's last target by the input at that target."""
    if not np.isnan(u).any():
        return u
    rows = np.minimum(np.arange(u.shape[1]), last_index[:, None])
    u = np.take_along_axis(u, rows[..., None], axis=1)
    u[np.isnan(u).all(axis=(1, 2)) & (last_index == 0)] = 0  # a trial that is padding throughout
    if np.isnan(u).any():
        trial, row, _ = np.argwhere(np.isnan(u))[0]
        raise ValueError(
            f"{name} may be NaN only after a trial's last target, but trial {trial} has NaN in row {row} and "
            f"its last target in row {last_index[trial]}"
        )
    return u
