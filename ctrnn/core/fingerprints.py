"""Fingerprints of Python functions, which let a trace be reused without going stale.

A fingerprint holds a function's code and, recursively, every value that it can read: defaults, closure cells
and globals. Only values whose whole state is visible qualify. Any other object, such as an instance of a
user's class, leaves the function without a fingerprint, and it is traced on each call.
"""

import dataclasses
import dis
import functools
import sys
import types
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from ctrnn.core.arrays import is_traced

_STATELESS_LIBRARIES = ("jax", "numpy", "math")
_OWN_PACKAGES = ("ctrnn", "discrete")  # whose frozen dataclasses depend on their fields alone
_STATEFUL_NAMES = frozenset({"__import__", "config", "environ", "eval", "exec", "globals", "open", "random"})
_STATEFUL_NAMES |= {"fromfile", "genfromtxt", "load", "loadtxt"}
_SCALAR_TYPES = (type(None), bool, int, float, complex, str)
_MAX_ARRAY_SIZE = 2**16  # hashing a larger array takes about as long as tracing
_MAX_VALUE_COUNT = 256  # likewise for the values visited; it also ends a recursive function


class _OpaqueValueError(Exception):
    """A value may have state that its fingerprint would miss."""


@dataclasses.dataclass(frozen=True)
class _Identity:
    """An immutable object, compared by identity. Holding it keeps its address from being reused."""

    address: int
    value: Any = dataclasses.field(compare=False)


def compute_fingerprint(function: Any) -> Hashable | None:
    """Return a value that is equal for two functions only if they compute the same, or None."""
    remaining_count = _MAX_VALUE_COUNT

    def describe_value(value: Any) -> Any:
        nonlocal remaining_count
        if (remaining_count := remaining_count - 1) < 0:
            raise _OpaqueValueError
        if type(value) in _SCALAR_TYPES:
            return type(value), repr(value)  # tells -0.0 from 0.0
        if type(value) is np.ndarray or isinstance(value, np.generic):
            if value.size > _MAX_ARRAY_SIZE or value.dtype.hasobject:
                raise _OpaqueValueError
            return type(value), value.dtype, value.shape, value.tobytes()
        if _is_library_object(value) or (isinstance(value, jax.Array) and not is_traced(value)):
            return _Identity(id(value), value)
        if isinstance(value, types.CodeType):
            return value
        return type(value), *map(describe_value, _list_components(value))

    try:
        return describe_value(function)
    except _OpaqueValueError:
        return None


def _is_library_object(value: Any) -> bool:
    """Return whether `value` is a module of a stateless library, or a function that such a module exports."""
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] in _STATELESS_LIBRARIES and "random" not in value.__name__
    module = sys.modules.get(getattr(value, "__module__", None) or "") if callable(value) else None
    is_exported = module is not None and getattr(module, getattr(value, "__name__", ""), None) is value
    return is_exported and _is_library_object(module)


def _list_components(value: Any) -> list[Any]:
    """Return the values that make up a container or a function."""
    if type(value) in (list, tuple) or (isinstance(value, tuple) and _is_own_type(value)):
        return list(value)
    if type(value) is dict:
        return [*value, *value.values()]
    if type(value) is functools.partial:
        return [value.func, value.args, value.keywords]
    if type(value) is types.MethodType and _is_own_type(value.__self__):
        return [value.__name__, value.__self__]
    if _is_own_type(value) and dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if type(value) is not types.FunctionType or (names := _list_global_names(value.__code__)) is None:
        raise _OpaqueValueError
    try:
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:  # a cell that is not assigned yet
        raise _OpaqueValueError from None
    globals_read = {name: value.__globals__[name] for name in names if name in value.__globals__}
    return [value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), cells, globals_read]


def _is_own_type(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] in _OWN_PACKAGES


@functools.lru_cache(maxsize=256)
def _list_global_names(code: types.CodeType) -> tuple[str, ...] | None:
    """Return the globals that `code` and its nested functions read, or None if they may read other state."""
    instructions = list(dis.get_instructions(code))
    nested = [_list_global_names(value) for value in code.co_consts if isinstance(value, types.CodeType)]
    has_import = any(instruction.opname == "IMPORT_NAME" for instruction in instructions)
    if has_import or None in nested or _STATEFUL_NAMES.intersection(code.co_names):
        return None
    names = [item.argval for item in instructions if item.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    return tuple(dict.fromkeys([*names, *(name for inner in nested for name in inner or ())]))
