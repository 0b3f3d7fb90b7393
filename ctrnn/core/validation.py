"""Validation and conversion of the arguments of public functions."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from ctrnn.core.arrays import Array


def validate_array(name: str, value: Any, *, allow_nan: bool = False) -> Array:
    """Convert to a finite float64 NumPy array, copying only if necessary. Tracers pass unchecked."""
    if isinstance(value, jax.core.Tracer):
        return value * 1.0 if value.dtype.kind in "biu" else value
    try:
        array = np.asarray(value)
        if array.dtype == object and hasattr(value, "isna"):  # may hold pandas.NA
            array = np.where(value.isna(), np.nan, array)
        if array.dtype.kind in "cmMSUV" and not isinstance(value, jax.Array):
            raise TypeError(f"its type is {array.dtype}")
        if array.dtype.kind == "c":
            raise TypeError(f"got {value!r}")
        if array.dtype == object and not array.ndim and not isinstance(array.item(), numbers.Number):
            raise TypeError(f"got {'None' if value is None else type(value).__name__}")
        array = array.astype(np.float64, copy=False)
        if type(value) is not np.ndarray and np.ma.is_masked(value):
            array = np.where(value.mask, np.nan, array)
    except jax.errors.TracerArrayConversionError:  # a list with tracers in it
        return jax.numpy.asarray(value) * 1.0
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None
    is_valid = ~np.isinf(array) if allow_nan else np.isfinite(array)
    if np.count_nonzero(is_valid) < array.size:
        index = tuple(np.argwhere(~is_valid)[0].tolist())
        raise ValueError(f"{name} must be finite, but {name}{list(index) or ''} is {array[index]}")
    return array


def validate_patterns(name: str, value: Any, width: int, column_name: str) -> Array:
    """Convert to one pattern (width,) or a batch (K, width). None is zero, and a scalar is broadcast."""
    if value is None:
        return np.zeros(width)
    array = validate_array(name, value)
    if array.ndim == 0:
        return array * np.ones(width)
    if array.ndim > 2 or array.shape[-1] != width:
        raise ValueError(
            f"{name} must have shape ({width},) or (K, {width}), one column for each {column_name}; "
            f"got {array.shape}"
        )
    if array.ndim == 2 and len(array) == 0:
        raise ValueError(f"{name} is an empty batch: it must hold at least one pattern")
    return array


def get_batch_size(**patterns: Array) -> int | None:
    """Return the common length K of the 2-D arguments, or None if all are single patterns."""
    sizes = {name: len(array) for name, array in patterns.items() if array.ndim == 2}
    if len(set(sizes.values())) > 1:
        description = ", ".join(f"{name} has {size}" for name, size in sizes.items())
        raise ValueError(f"the batches must have the same number of patterns, but {description}")
    return next(iter(sizes.values()), None)


def validate_number(
    name: str, value: Any, *, greater_than: float | None = None, minimum: float | None = None
) -> Any:
    """Return a finite float within the optional bounds. Tracers pass unchecked."""
    if type(value) is not float or not math.isfinite(value):
        value = validate_array(name, value)
        if value.ndim:
            raise ValueError(f"{name} must be a single number; got shape {value.shape}")
        if isinstance(value, jax.core.Tracer):
            return value
    if greater_than is not None and not value > greater_than:
        raise ValueError(f"{name} must be greater than {greater_than:g}; got {value}")
    if minimum is not None and not value >= minimum:
        raise ValueError(f"{name} must be at least {minimum:g}; got {value}")
    return float(value)


def validate_count(name: str, value: Any, *, minimum: int = 1, maximum: int | None = None) -> int:
    """Return an integer from `minimum` to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer, at least {minimum}; got {value!r}")
    if maximum is not None and int(value) > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}; got {int(value):,}")
    return int(value)


def validate_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return value
