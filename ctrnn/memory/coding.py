"""Conversion between the user's values and the network's signals.

A signal is a flattened pattern scaled to the range of tanh, with NaN for unknown values.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ctrnn.core.validation import validate_array

RowFormatter = Callable[[int], str]

_GREY_AMPLITUDE = 0.9  # below 1, which a tanh unit reaches only under an infinite drive
# Noise does not move a value this many ranges outside the stored range, so such a cue has another coding.
_MAX_RANGES_OUTSIDE = 6
_BINARY_RTOL = 1e-6  # relative to the range; above float32 rounding
# For integer levels over at least this range, fractional cues in [-1, 1] were rescaled and not corrupted.
_MIN_RESCALABLE_RANGE = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Coding:
    """The representation of a memory's cues or of its targets."""

    kind: str  # "binary", "grey" or "labels"
    shape: tuple[int, ...]
    dtype: np.dtype
    low: float = -1.0
    high: float = 1.0
    is_integer_valued: bool = False  # whether every stored value is an integer
    labels: np.ndarray | None = None

    @classmethod
    def from_values(cls, values: np.ndarray) -> "Coding":
        """Infer the coding of validated patterns (K, ...) or labels (K,)."""
        if values.ndim == 1:
            return cls("labels", (), values.dtype, labels=np.unique(values))
        low, high = float(values.min()), float(values.max())
        kind = "binary" if ((values == low) | (values == high)).all() else "grey"
        if low == high:  # only one value occurs, so assume the conventional second one
            low, high = (low, -low) if low < 0 else (0.0, high or 1.0)
        if not math.isfinite(high - low):
            raise ValueError(f"the range of the patterns, {low:g} to {high:g}, overflows float64")
        return cls(kind, values.shape[1:], values.dtype, low, high, bool((values % 1 == 0).all()))

    @property
    def width(self) -> int:
        """The length of a signal."""
        return math.prod(self.shape) if self.labels is None else len(self.labels)

    @property
    def amplitude(self) -> float:
        """The signal that represents `high`."""
        return _GREY_AMPLITUDE if self.kind == "grey" else 1.0

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Convert a batch of the user's values to signals (K, width)."""
        if self.labels is not None:
            return np.where(values[:, None] == self.labels, 1.0, -1.0)
        if (self.low, self.high, self.amplitude) == (-1, 1, 1):
            return values.reshape(len(values), -1).astype(float, copy=False)
        signals = np.subtract(values.reshape(len(values), -1), self.low, dtype=float)
        signals /= (self.high - self.low) / 2
        signals -= 1
        signals *= self.amplitude
        return signals

    def unscale_signals(self, signals: np.ndarray) -> np.ndarray:
        """Invert `encode` for numeric values, without rounding or clipping."""
        values = self.low + (signals / self.amplitude + 1) / 2 * (self.high - self.low)
        return values.reshape(len(signals), *self.shape)

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        """Convert a batch of network outputs to the stored coding, dtype and shape."""
        if self.labels is not None:
            return self.labels[outputs.argmax(axis=1)]
        if self.kind == "binary":
            low, high = np.array([self.low, self.high]).astype(self.dtype)
            return np.asarray(np.where(outputs > 0, high, low)).reshape(len(outputs), *self.shape)
        if outputs.shape[1] > self.width:  # a winner-take-all network appends its total activity
            with np.errstate(all="ignore"):
                outputs = outputs[:, :-1] / outputs[:, -1:]
        values = self.unscale_signals(np.nan_to_num(outputs, posinf=0, neginf=0)).clip(self.low, self.high)
        return (np.rint(values) if self.is_integer_valued else values).astype(self.dtype, copy=False)

    def quantize_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Return the signals of the decoded outputs."""
        return self.encode(self.decode(outputs))

    def build_inputs(self, signals: np.ndarray) -> np.ndarray:
        """Return the network's u. Zero is a valid grey level, so a grey cue appends a mask of its NaNs."""
        is_unknown = np.isnan(signals)
        filled = np.where(is_unknown, 0, signals) if is_unknown.any() else signals
        return np.hstack([filled, is_unknown]) if self.kind == "grey" else filled

    def validate_cues(self, cues: Any, graded: bool, format_row: RowFormatter) -> tuple[np.ndarray, bool]:
        """Return the signals (K, width) of one cue or a batch, and whether `cues` is a batch."""
        if self.labels is not None:
            return self._validate_labels(np.asarray(cues), format_row)
        require_equal_shapes("cues", cues, format_row)
        values = validate_array("cues", cues, allow_nan=True)
        cue_shapes = (self.shape, (self.width,))
        is_batch = values.shape not in cue_shapes
        if is_batch and (values.ndim < 2 or values.shape[1:] not in cue_shapes):
            raise ValueError(
                f"a cue must have shape {self.shape}, like the stored patterns, but {format_row(0)} has "
                f"shape {values.shape[1:] if values.ndim > len(self.shape) else values.shape}"
            )
        if not values.size:
            raise ValueError("cues is an empty batch: it must contain at least one cue")
        values = values.reshape(-1, self.width)
        self.reject_values(values, self._find_miscoded_values(values, graded), format_row)
        if self._is_rescaled(values):
            self.reject_values(values, values % 1 > 0, format_row)
        return self.encode(values), is_batch

    def find_nonbinary_values(self, values: np.ndarray) -> np.ndarray:
        """Return the mask of values other than NaN, `low` and `high`. All false unless `kind` is binary."""
        if self.kind != "binary":
            return np.zeros(values.shape, bool)
        mask = (values != self.low) & (values != self.high)
        distances = np.minimum(np.abs(values[mask] - self.low), np.abs(values[mask] - self.high))
        mask[mask] = distances > _BINARY_RTOL * (self.high - self.low)
        return mask

    def reject_values(self, values: np.ndarray, is_invalid: np.ndarray, format_row: RowFormatter) -> None:
        """Raise ValueError for the first entry of `values` (K, width) that `is_invalid` marks."""
        if is_invalid.any():
            row, column = np.argwhere(is_invalid)[0]
            raise ValueError(
                f"{format_row(row)} is in another coding: it contains {values[row, column]:g}, but the "
                f"memory expects {self.describe()}. Convert it to the coding of the stored patterns"
            )

    def describe(self) -> str:
        """Return the shape and the values of the coding as text."""
        if self.labels is not None:
            return f"{len(self.labels)} labels"
        template = "{:g} and {:g}" if self.kind == "binary" else "grey levels from {:g} to {:g}"
        return f"{'×'.join(map(str, self.shape))} values, {template.format(self.low, self.high)}"

    def _validate_labels(self, cues: np.ndarray, format_row: RowFormatter) -> tuple[np.ndarray, bool]:
        if cues.ndim > 1 or not cues.size:
            raise ValueError(f"cues must be a label or a list of labels; got shape {cues.shape}")
        labels = cues.reshape(-1)
        signals = self.encode(labels)
        if (is_unmatched := signals.max(axis=1) < 0).any():
            row = int(is_unmatched.argmax())
            raise ValueError(f"{format_row(row)} is {labels.tolist()[row]!r}, which is not a stored label")
        return signals, cues.ndim == 1

    def _find_miscoded_values(self, values: np.ndarray, graded: bool) -> np.ndarray:
        """Return the mask of the values (K, width) that corruption of this coding cannot explain."""
        midpoint, span = (self.low + self.high) / 2, self.high - self.low
        is_nonbinary = self.find_nonbinary_values(values)
        if self.kind == "binary" and not is_nonbinary.any():
            return is_nonbinary
        distances = np.abs(values - midpoint)
        is_outlier = distances > (_MAX_RANGES_OUTSIDE + 0.5) * span
        if self.kind == "grey" or graded:
            return is_outlier
        # Noise and blur give values on both sides of the midpoint, and not only integers out of range.
        is_two_sided = _any_in_row(values < midpoint) & _any_in_row(values > midpoint)
        is_noisy = is_two_sided & (_any_in_row(values % 1 > 0) | ~_any_in_row(distances > span / 2))
        # The midpoint means unknown, like NaN, except in a row that consists of zeros and ones.
        has_other_values = _any_in_row(np.abs(values * (values - 1)) > 0)
        is_zero_one_row = _any_in_row(values == 0) & _any_in_row(values == 1) & ~has_other_values
        return is_outlier | (is_nonbinary & ~is_noisy & ((values != midpoint) | is_zero_one_row))

    def _is_rescaled(self, values: np.ndarray) -> bool:
        """Return whether cues for integer levels, such as 0 to 255, were normalised to at most 1."""
        if self.kind != "grey" or not self.is_integer_valued or self.high - self.low < _MIN_RESCALABLE_RANGE:
            return False
        return not (np.abs(values) > 1).any() and bool((values % 1 > 0).any())


def _any_in_row(mask: np.ndarray) -> np.ndarray:
    return np.asarray(mask.any(axis=1, keepdims=True))


def format_row_name(names: Any, row: int) -> str:
    """Return `names[row]`, or "row 3" and the like where `names` is None or too short."""
    return names[row] if names is not None and row < len(names) else f"row {row}"


def require_equal_shapes(name: str, rows: Any, format_row: RowFormatter) -> None:
    """If `rows` is a list or a tuple, raise ValueError for the first row whose shape differs from row 0's."""
    if not isinstance(rows, list | tuple):
        return
    try:
        shapes = [np.shape(row) for row in rows]
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from None
    for row, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise ValueError(
                f"{name} must all have the same shape, but {format_row(row)} has shape {shape} "
                f"and {format_row(0)} has {shapes[0]}"
            )
