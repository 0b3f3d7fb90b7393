"""The validated patterns and targets of a memory, and the signals of the distinct patterns."""

import dataclasses
import functools
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from ctrnn.core.validation import validate_array
from ctrnn.memory.coding import Coding, format_row_name, require_equal_shapes

MAX_PATTERNS = 16_384  # with a hidden unit for each, the weights take 2.1 GB
MAX_VALUES = 2**27  # the signals then take 1.1 GB
GREY_TOLERANCE = 0.05  # the RMS error, relative to the range, within which a grey output matches a pattern


@dataclasses.dataclass(frozen=True, eq=False)
class PatternDataset:
    """The K rows as given, and the signals of the P distinct patterns. A pattern index is in range(P)."""

    patterns: np.ndarray
    targets: np.ndarray | None
    names: tuple[str, ...] | None
    cue_coding: Coding
    target_coding: Coding
    cues: np.ndarray  # (P, cue width)
    target_signals: np.ndarray  # (P, target width); the cues if there are no targets
    first_rows: np.ndarray  # (P,): the first row that holds each pattern
    pattern_indices: np.ndarray  # (K,): the pattern index of each row
    target_classes: np.ndarray  # (P,): the index of the first pattern with the same target
    columns: tuple[str, ...] | None  # the names of a cue's values, if known

    @classmethod
    def from_patterns(
        cls,
        patterns: Any,
        targets: Any = None,
        names: Sequence[str] | None = None,
        columns: Sequence[str] | None = None,
    ) -> "PatternDataset":
        """Validate and encode the arguments of `store`."""
        columns = getattr(patterns, "columns", None) if columns is None else columns
        patterns, targets = _validate_rows(patterns, targets)
        names, columns = (None if texts is None else tuple(map(str, texts)) for texts in (names, columns))
        if columns is not None and len(columns) != patterns[0].size:
            raise ValueError(
                f"columns must name each of a pattern's {patterns[0].size} values; got {len(columns)} names"
            )
        if names is not None and len(names) != len(patterns):
            raise ValueError(
                f"names must have one entry for each of {len(patterns)} patterns; got {len(names)}"
            )
        cue_coding = Coding.from_values(patterns)
        target_coding = cue_coding if targets is None else Coding.from_values(targets)
        first_rows, indices = find_unique_rows(patterns)
        width = max(cue_coding.width, target_coding.width)
        if len(first_rows) > MAX_PATTERNS or len(first_rows) * width > MAX_VALUES:
            raise ValueError(
                f"a memory holds at most {MAX_PATTERNS:,} patterns and {MAX_VALUES:,} values in total; "
                f"got {len(first_rows):,} patterns of {width:,} values"
            )
        cues = cue_coding.encode(patterns[first_rows])
        if targets is None:
            target_signals, classes = cues, np.arange(len(first_rows))
        else:
            first_target_rows, target_indices = find_unique_rows(targets)
            if (has_conflict := target_indices != target_indices[first_rows[indices]]).any():
                row = int(has_conflict.argmax())
                first, second = format_row_name(names, first_rows[indices[row]]), format_row_name(names, row)
                raise ValueError(f"{first} and {second} are the same cue, but have different targets")
            target_signals = target_coding.encode(targets[first_rows])
            classes = indices[first_target_rows[target_indices[first_rows]]]
        encoded = cue_coding, target_coding, cues, target_signals
        return cls(patterns, targets, names, *encoded, first_rows, indices, classes, columns)

    def __len__(self) -> int:
        return len(self.first_rows)

    @property
    def has_grey_levels(self) -> bool:
        """Whether the cues or the targets have more than two values."""
        return "grey" in (self.cue_coding.kind, self.target_coding.kind)

    def get_pattern_name(self, index: int) -> str:
        """Return the user's name for a pattern, or its row number."""
        return format_row_name(self.names, self.first_rows[index])

    def build_clean_inputs(self) -> np.ndarray:
        """Return the input u of each uncorrupted cue."""
        return self.cue_coding.build_inputs(self.cues)

    def align_columns(self, table: Any) -> Any:
        """Reorder a DataFrame or a Series to the stored columns. Any other argument is returned unchanged."""
        if self.columns is None or not hasattr(table, "iloc"):
            return table
        order = find_cue_columns(self.columns, list(map(str, table.axes[-1])), "the table")
        return table.take(order, axis=table.ndim - 1)

    def classify_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Return the target class that each output matches, or -1. For scoring: recall does not use it."""
        coding = self.target_coding
        signals = coding.quantize_outputs(outputs)
        indices = find_nearest_rows(signals, self.target_signals)
        errors = np.sqrt(np.mean((signals - self.target_signals[indices]) ** 2, axis=1))
        tolerance = 2 * coding.amplitude * GREY_TOLERANCE if coding.kind == "grey" else 0
        return np.where(errors <= tolerance, self.target_classes[indices], -1)

    def append_patterns(self, patterns: Any, targets: Any, names: Sequence[str] | None) -> "PatternDataset":
        """Return a dataset with additional rows, which must have the same codings."""
        if (targets is None) != (self.targets is None):
            raise ValueError(f"this memory was stored {'with' if targets is None else 'without'} targets")
        patterns = _append_rows("patterns", self.patterns, self.align_columns(patterns), self.cue_coding)
        if self.targets is not None:
            targets = _append_rows("targets", self.targets, targets, self.target_coding)
        if names is not None or self.names is not None:
            defaults = [format_row_name(self.names, row) for row in range(len(patterns))]
            names = defaults if names is None else [*defaults[: len(self.patterns)], *names]
        return PatternDataset.from_patterns(patterns, targets, names, self.columns)


def find_cue_columns(stored: Sequence[str] | None, given: Sequence[str], source: str) -> list[int]:
    """Return the indices in `given` of the `stored` column names, or all indices if the names differ."""
    all_indices = list(range(len(given)))
    if stored is None or len(set(stored)) < len(stored):
        return all_indices
    expected, actual = ([name.casefold() for name in names] for names in (stored, given))
    if len(set(expected)) < len(expected) or set(stored) <= set(given):  # case may distinguish columns
        expected, actual = list(stored), list(given)
    indices = {name: index for index, name in enumerate(actual)}
    if missing := [name for name, key in zip(stored, expected, strict=True) if key not in indices]:
        if any(indices.get(name, index) != index for index, name in enumerate(expected)):
            raise ValueError(f"{source} has no column {missing[0]!r}, which the stored patterns have")
        return all_indices
    # Drop unrelated columns. Keep a further one of px0, px1, ..., so that the cue is rejected as too long.
    order, prefixes = [indices[name] for name in expected], {name.rstrip(string.digits) for name in expected}
    extra = sorted(set(all_indices).difference(order))
    return order + [index for index in extra if actual[index].rstrip(string.digits) in prefixes]


def find_unique_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index and the inverse of `np.unique`, but with the rows in order of first occurrence."""
    indices: dict[bytes, int] = {}
    rows = rows + 0.0 if rows.dtype.kind == "f" else rows  # converts -0.0 to 0.0
    inverse = np.array(
        [indices.setdefault(row.tobytes(), len(indices)) for row in rows.reshape(len(rows), -1)]
    )
    return np.unique(inverse, return_index=True)[1], inverse


def find_nearest_rows(signals: np.ndarray, stored: np.ndarray) -> np.ndarray:
    """Return the index of the row of `stored` nearest to each signal, in Euclidean distance without NaNs."""
    is_known = ~np.isnan(signals)
    squared_norms = (stored**2).sum(axis=1) if is_known.all() else is_known @ (stored**2).T
    return (np.where(is_known, signals, 0) @ stored.T - squared_norms / 2).argmax(axis=1)


def _validate_rows(patterns: Any, targets: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Return patterns and targets with a leading axis of equal length. Labels are 1-D."""
    patterns = _validate_values("patterns", patterns)
    targets = None if targets is None else _validate_values("targets", targets)
    is_text = patterns.dtype.kind == "U"
    is_label_vector = targets is not None and targets.ndim > 1 and patterns.shape == targets.shape[:1]
    if patterns.ndim == 0 and (targets is None or not is_text):
        raise ValueError("patterns must be an array with one pattern per row; got a single value")
    if patterns.ndim == (0 if is_text else 1) and not is_label_vector:  # a single pattern
        patterns, targets = patterns[None], None if targets is None else targets[None]
    if targets is None and patterns.ndim == 1:
        raise ValueError("patterns must be numbers; text can only be a label, paired with targets")
    if targets is not None and targets.shape[:1] != patterns.shape[:1]:
        raise ValueError(f"targets must have a row for each of {len(patterns)} patterns; got {targets.shape}")
    return patterns, targets


def _validate_values(name: str, value: Any) -> np.ndarray:
    """Return a read-only copy in the user's dtype, of finite numbers or of a list of strings."""
    require_equal_shapes(name, value, functools.partial(format_row_name, None))
    array = np.array(value)
    if not array.size:
        raise ValueError(f"{name} is empty: there must be at least one pattern of at least one value")
    if array.ndim <= 1 and array.dtype.kind in "UOT" and all(isinstance(item, str) for item in array.flat):
        array = np.array(array.tolist(), dtype=str)
    elif array.ndim == 1 and array.dtype.kind == "O" and any(isinstance(item, str) for item in array):
        row = next(row for row, label in enumerate(array) if not isinstance(label, str))
        raise ValueError(f"{name} must be all text or all numbers, but row {row} is {array[row]!r}")
    else:
        numbers = validate_array(name, array)
        array = array if array.dtype.kind in "biuf" else numbers
    array.flags.writeable = False
    return array


def _append_rows(name: str, old: np.ndarray, new: Any, coding: Coding) -> np.ndarray:
    new = _validate_values(name, new)
    new = new[None] if new.shape == coding.shape else new
    if new.shape[1:] != coding.shape or (new.dtype.kind == "U") != (old.dtype.kind == "U"):
        raise ValueError(
            f"the new {name} must match the stored ones ({coding.describe()}); got shape {new.shape}"
        )
    if coding.labels is None and old.min() < old.max():
        format_row, values = f"row {{}} of the new {name}".format, new.reshape(len(new), -1).astype(float)
        coding.reject_values(values, coding.find_nonbinary_values(values), format_row)
        coding.validate_cues(new, False, format_row)
    return np.concatenate([old, new])
