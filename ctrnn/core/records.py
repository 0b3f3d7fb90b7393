"""Frozen dataclasses that are pytrees and have a short repr."""

import dataclasses
import enum
from typing import Any, TypeVar, dataclass_transform

import jax
import numpy as np

T = TypeVar("T")

_MAX_SHOWN_ENTRIES, _MAX_REPR_LENGTH = 6, 60


def static_field(default: Any = dataclasses.MISSING) -> Any:
    """Declare a dataclass field as static pytree metadata, such as a name, a flag or a function."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static_field, dataclasses.field))
def pytree_dataclass(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree, with a short repr unless it has its own.

    JAX flattens these in C++, which on small problems is measurably faster than an Equinox module.
    """
    if "__repr__" not in vars(cls):
        cls.__repr__ = _format_record  # type: ignore[method-assign]
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls))


def _format_record(self: Any) -> str:
    names = [field.name for field in dataclasses.fields(self) if field.repr and field.name[0] != "_"]
    return (
        f"{type(self).__name__}({', '.join(f'{name}={format_value(getattr(self, name))}' for name in names)})"
    )


def format_value(value: Any) -> str:
    """Format a small value, or the shape of a large one."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, float | complex | np.inexact):
        return f"{value:.4g}"
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 0):
        return format_value(value.item())
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.size <= _MAX_SHOWN_ENTRIES:
        return f"[{', '.join(format_value(entry) for entry in value)}]"
    if isinstance(value, np.ndarray | jax.Array):
        return f"<array {value.shape}>"
    if isinstance(value, dict) and len(value) <= _MAX_SHOWN_ENTRIES:
        return "{" + ", ".join(f"{key!r}: {format_value(entry)}" for key, entry in value.items()) + "}"
    if isinstance(value, dict | list | tuple) and len(text := repr(value)) > _MAX_REPR_LENGTH:
        return f"<{len(value)} items>" if value else text
    return repr(value)
