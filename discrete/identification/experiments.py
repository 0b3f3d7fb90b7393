"""Validation of users' signals, and their gaps, statistics and delayed values."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ctrnn.core.arrays import get_namespace, is_traced
from ctrnn.core.validation import validate_array
from discrete.identification.fault_codes import keep_fault_codes, mask_fault_codes
from discrete.identification.gaps import find_runs, hold_inputs, is_logged_on_change
from discrete.identification.runtime import find_columns

# Pairs of an input channel and a delay: the columns that a network reads at each row.
Taps = tuple[tuple[int, int], ...]
Names = tuple[str, ...]

# The documented limits, which also bound what a saved file can make `load` allocate.
MAX_ROWS = 20_000_000
MAX_CHANNELS = 64
MAX_MODEL_DELAY = 10_000
MIN_EXPERIMENT_ROWS = 3
_MAX_CONSTANT_RANGE = 1e-14  # relative to the magnitude: a smaller range is rounding error


class Signals(NamedTuple):
    """An argument as one array (T, width) for each experiment, with a record of its original form."""

    arrays: list[np.ndarray]
    container: str  # "single", "list" or "stack"
    is_flat: bool  # whether the experiments had shape (T,)

    def restore_shape(self, results: list[np.ndarray]) -> Any:
        """Convert one result for each experiment to the form that the argument had."""
        results = [result[:, 0] if self.is_flat and result.shape[1] == 1 else result for result in results]
        if self.container == "single":
            return results[0]
        return results if self.container == "list" else get_namespace(*results).stack(results)


def validate_signals(
    name: str, value: Any, columns: Names | None = None, other_columns: Names | None = None
) -> Signals:
    """Read (T,), (T, width), (K, T, width), a list of arrays, or a dict of those. NaN is allowed.

    `columns` are the model's names for this one of u and y, and `other_columns` those for the other.
    """
    if isinstance(value, Mapping):
        return _mask_unpaired_fault_codes(name, _stack_columns(name, value, columns), columns, other_columns)
    if columns is None and hasattr(first := _get_first_experiment(value), "columns"):
        columns = tuple(map(str, first.columns))
    value = _select_table_columns(value, columns or ())
    first = _get_first_experiment(value)
    keys = getattr(first, "columns", [getattr(first, "name", None)])
    swapped_names = (set(map(str, keys)) - set(columns or ())) & set(other_columns or ())
    if swapped_names and list(keys) != list(range(len(keys))):  # pandas' default labels are not names
        raise ValueError(
            f"{name} must hold {list(columns or ())}, but holds {swapped_names.pop()!r}: are u and y swapped?"
        )
    if isinstance(value, list | tuple) and value and all(getattr(item, "ndim", 0) for item in value):
        container, arrays = (
            "list",
            [validate_array(f"{name}[{k}]", item, allow_nan=True) for k, item in enumerate(value)],
        )
    else:
        array = validate_array(name, value, allow_nan=True)
        container, arrays = ("stack", list(array)) if array.ndim == 3 and len(array) else ("single", [array])
    for array in arrays:
        if array.ndim not in (1, 2):
            raise ValueError(f"{name} must have shape (T,) or (T, channels), or be a list; got {array.shape}")
    is_flat = all(array.ndim == 1 for array in arrays)
    arrays = [array[:, None] if array.ndim == 1 else array for array in arrays]
    width = arrays[0].shape[1] if columns is None else len(columns)
    for array in arrays:
        if array.shape[1] != width:
            raise ValueError(
                f"{name} must have {width} column(s), with time along axis 0; got shape {array.shape}"
            )
    return _mask_unpaired_fault_codes(name, Signals(arrays, container, is_flat), columns, other_columns)


def _mask_unpaired_fault_codes(
    name: str, data: Signals, columns: Names | None, other_columns: Names | None
) -> Signals:
    """Mask the fault codes in u or y alone. Only a model's calls, which pass `other_columns`, do so."""
    if columns is None or other_columns is None or is_traced(data.arrays):
        return data
    signals = (data.arrays, []) if name == "u" else ([], data.arrays)
    inputs, outputs = mask_fault_codes(*signals, columns)
    return data._replace(arrays=inputs or outputs)


def _stack_columns(name: str, signals: Mapping[Any, Any], columns: Names | None) -> Signals:
    """Stack named signals as the columns of one argument."""
    parts = [validate_signals(f"{name}[{key!r}]", signal) for key, signal in signals.items()]
    lengths = [[len(array) for array in part.arrays] for part in parts]
    if not parts or any(rows != lengths[0] for rows in lengths):
        raise ValueError(f"{name} must hold signals that have the same rows; got the lengths {lengths}")
    keys = get_column_names(signals, 0, name)
    indices = find_columns(keys, keys if columns is None else columns, allow_positional=False)
    groups = zip(*(part.arrays for part in parts), strict=True)
    arrays = [get_namespace(*group).hstack(group)[:, indices] for group in groups]
    return Signals(arrays, parts[0].container, all(part.is_flat for part in parts))


def validate_experiments(
    u: Any, y: Any, columns: tuple[Names | None, Names | None] = (None, None)
) -> tuple[list[np.ndarray], Signals]:
    """Return inputs and outputs with equal rows, and NaN for fault codes. A time series has u (T, 0)."""
    with keep_fault_codes():  # they are recognised more reliably in u and y together
        inputs, outputs = _pair_signals(u, y, columns)
    input_names = columns[0] or (() if u is None else get_column_names(u, inputs[0].shape[1], "u"))
    output_names = columns[1] or get_column_names(y, outputs.arrays[0].shape[1], "y")
    inputs, arrays = mask_fault_codes(inputs, outputs.arrays, input_names + output_names)
    return inputs, outputs._replace(arrays=arrays)


def require_inputs(u: Any, input_names: Names | None) -> None:
    """Reject u = None for a model that has inputs."""
    if u is None and input_names:
        raise ValueError(f"this model has {len(input_names)} input(s), so u is needed; got None")


def _pair_signals(
    u: Any, y: Any, columns: tuple[Names | None, Names | None]
) -> tuple[list[np.ndarray], Signals]:
    outputs = validate_signals("y", y, *columns[::-1])
    if u is None:
        require_inputs(u, columns[0])
        return [np.zeros((len(array), 0)) for array in outputs.arrays], outputs
    inputs = validate_signals("u", u, *columns).arrays
    if len(inputs) != len(outputs.arrays):
        raise ValueError(f"u holds {len(inputs)} experiment(s) but y holds {len(outputs.arrays)}")
    for k, (applied, measured) in enumerate(zip(inputs, outputs.arrays, strict=True)):
        if len(applied) != len(measured):
            where = f" in experiment {k}" if len(inputs) > 1 else ""
            raise ValueError(
                f"u and y must have the same rows, but{where} u has {len(applied)} and y {len(measured)}"
            )
    for pair in zip(u, y, strict=False) if outputs.container == "list" else [(u, y)]:
        _require_same_labels(*pair)
    return inputs, outputs


def _require_same_labels(u: Any, y: Any) -> None:
    """Reject pandas indexes that contradict the pairing of rows by position. Range indexes may be offset."""
    if not (hasattr(u, "iloc") and hasattr(y, "iloc")) or u.index.equals(y.index):
        return
    are_ranges = all(getattr(signal.index, "step", None) == 1 for signal in (u, y))
    if not are_ranges and not set(u.index).isdisjoint(y.index):
        raise ValueError(
            "the indexes of u and y put the same label on different rows; take both from one table, with NaN "
            "for what is missing, or pass .to_numpy() to pair the rows by position"
        )


def _get_first_experiment(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and value else value


def get_column_names(value: Any, width: int, letter: str) -> tuple[str, ...]:
    """Return the column names of a pandas object or a dict, or else `letter` with a number."""
    if isinstance(value, Mapping):
        widths = {
            str(key): validate_signals(letter, signal).arrays[0].shape[1] for key, signal in value.items()
        }
        return tuple(key if n == 1 else f"{key}{j + 1}" for key, n in widths.items() for j in range(n))
    first = _get_first_experiment(value)
    if hasattr(first, "columns"):
        return tuple(str(name) for name in first.columns)
    if width == 1:
        return (str(getattr(first, "name", None) or letter),)
    return tuple(f"{letter}{j + 1}" for j in range(width))


def _select_table_columns(value: Any, names: tuple[str, ...]) -> Any:
    """Select the columns `names` of a table or a list of tables. Unmatched columns are read by position."""
    if isinstance(value, list | tuple) and value and hasattr(value[0], "columns"):
        return [_select_table_columns(item, names) for item in value]
    indices = find_columns(value.columns, names) if names and hasattr(value, "columns") else None
    return value if indices is None else value.iloc[:, indices]


def list_complete_segments(u: np.ndarray) -> list[slice]:
    """Return the runs of rows in which no input is NaN. After `fill_gaps`, long gaps separate them."""
    return [slice(start, stop) for start, stop in find_runs(~np.isnan(u).any(axis=1)).tolist()]


def split_at_long_gaps(u: np.ndarray) -> list[slice]:
    """Return the runs of rows between long gaps, for inputs that `fill_gaps` has not processed."""
    return list_complete_segments(hold_inputs(u, u[:0]))


def fill_gaps(
    inputs: list[np.ndarray], outputs: list[np.ndarray], names: Names
) -> tuple[list[np.ndarray], list[str]]:
    """Hold the inputs over short gaps and between changes, and warn of it.

    Args:
        inputs: The inputs of each experiment.
        outputs: The outputs of its first rows, or of all.
        names: The name of each input.

    Returns:
        The inputs, with NaN left in the long gaps; and the warnings, one line for each input that was held.
    """
    filled, notes = [hold_inputs(*pair) for pair in zip(inputs, outputs, strict=True)], []
    for j, name in enumerate(names):
        columns = [
            (before[:, j], after[:, j])
            for before, after in zip(inputs, filled, strict=True)
            if after is not before
        ]
        if count := sum(int(np.isnan(before).sum() - np.isnan(after).sum()) for before, after in columns):
            cause = "logged only on change" if any(is_logged_on_change(a) for a, _ in columns) else "missing"
            notes.append(f"the input {name!r} is {cause}: its last value is held in {count} row(s)")
            warnings.warn(notes[-1], stacklevel=3)
    return filled, notes


def compute_mean_and_std(arrays: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and standard deviation, which is exactly 0 for a constant or empty column."""
    rows = np.concatenate(arrays)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # a column with no measurement at all
        magnitude = np.nanmax(np.abs(rows), axis=0)
        magnitude = np.where(magnitude > 0, magnitude, 1.0)  # so that squares neither overflow nor underflow
        scaled = rows / magnitude
        mean, deviation = np.nanmean(scaled, axis=0), np.nanstd(scaled, axis=0)
        varies = np.nanmax(scaled, axis=0) - np.nanmin(scaled, axis=0) > _MAX_CONSTANT_RANGE
    return mean * magnitude, np.where(varies, deviation * magnitude, 0.0)


def gather_taps(
    signal: np.ndarray, taps: Taps | np.ndarray, rows: np.ndarray, *, hold: bool = True
) -> np.ndarray:
    """Return the taps (rows, taps) of a signal. Before row 0 it holds its first value, or else is NaN."""
    channels, delays = np.asarray(taps, dtype=int).reshape(-1, 2).T
    source_rows = rows[:, None] - delays
    values = signal[np.maximum(source_rows, 0), channels]
    return values if hold else np.where(source_rows < 0, np.nan, values)
