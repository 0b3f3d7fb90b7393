"""Helpers for code that accepts NumPy arrays, JAX arrays and tracers."""

import functools
import math
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")

# NumPy for a concrete call, a JAX array or tracer inside a transformation.
Array = Any


def is_traced(*trees: Any) -> bool:
    """Return whether any leaf of the pytrees is a tracer of an enclosing jit, vmap or grad."""
    # Cached by type, because isinstance is slow for JAX's classes.
    return any(map(_is_tracer_type, map(type, jax.tree_util.tree_leaves(trees))))


@functools.cache
def _is_tracer_type(leaf_type: type) -> bool:
    return issubclass(leaf_type, jax.core.Tracer)


def get_namespace(*arrays: Array) -> Any:
    """Return `jax.numpy` if any array is a JAX array, and otherwise `numpy`."""
    return jax.numpy if any(isinstance(array, jax.Array) for array in arrays) else np


def convert_to_numpy(tree: T) -> T:
    """Convert the JAX arrays in a pytree to writable NumPy arrays."""
    return jax.tree.map(lambda leaf: np.array(leaf) if isinstance(leaf, jax.Array) else leaf, tree)


def allocate_aligned(shape: tuple[int, ...]) -> np.ndarray:
    """Allocate an uninitialised float64 array on a 64-byte boundary, which XLA reads without a copy."""
    size = math.prod(shape)
    storage = np.empty(size + 8)
    start = -storage.ctypes.data % 64 // 8
    return storage[start : start + size].reshape(shape)


def freeze_array(array: Array) -> Array:
    """Return a read-only float64 copy, which later changes to the user's array do not affect."""
    if is_traced(array):
        return array
    copy = allocate_aligned(array.shape)
    copy[...] = array
    copy.flags.writeable = False
    return copy


def compute_padded_size(size: int) -> int:
    """Round up to 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, ..., so that similar sizes share a compiled kernel."""
    power = 1 << max(size - 1, 0).bit_length()
    return 3 * power // 4 if 16 < size <= 3 * power // 4 else power


def pad_rows(array: np.ndarray, size: int) -> np.ndarray:
    """Extend the first axis to `size` by repeating the last row, so that the padding is valid data."""
    if len(array) == size:
        return array
    return array[np.minimum(np.arange(size), len(array) - 1)]
