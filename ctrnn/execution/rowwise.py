"""Applying a JAX function of single vectors to batches, traced or concrete."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, is_traced, pad_rows
from ctrnn.core.precision import use_float64

# Searches shrink their batch at every iteration. Few chunk sizes keep that from compiling many kernels.
_CHUNK_SIZES = (512, 16, 1)
_MAX_PADDING_RATIO = 8  # of a chunk's size to the number of rows in the batch
_MAX_CHUNK_VALUES = 2**22  # 32 MB of results


def map_rows(function: Callable[..., Array], shared: Any, *batches: Any, values_per_row: int = 1) -> Array:
    """Call `function(shared, *rows)` for each row of `batches`, whose leading axes broadcast.

    Args:
        function: A JAX function that returns one array. Pass the same object each time.
        shared: A pytree that all rows share.
        *batches: Pytrees of arrays of shape (..., width).
        values_per_row: The size of one result, if it is large.

    Returns:
        The results with the leading axes first: in NumPy and float64 if every batch is NumPy and nothing is
        traced, and otherwise in JAX.
    """
    arrays, structure = jax.tree.flatten(batches)
    leading_shape = np.broadcast_shapes(*(array.shape[:-1] for array in arrays))
    row_count = math.prod(leading_shape)
    is_eager = all(isinstance(array, np.ndarray) for array in arrays) and not is_traced(shared)
    xp: Any = np if is_eager else jnp
    if not is_eager and not leading_shape:
        return function(shared, *jax.tree.map(jnp.asarray, batches))
    arrays = [
        xp.broadcast_to(array, (*leading_shape, array.shape[-1])).reshape(row_count, array.shape[-1])
        for array in arrays
    ]
    if is_eager:
        results = _run_in_chunks(function, shared, structure, arrays, values_per_row)
    else:
        results = _vectorize_function(function, shared, jax.tree.unflatten(structure, arrays))
    return results.reshape(leading_shape + results.shape[1:])


def _run_in_chunks(
    function: Callable[..., Array], shared: Any, structure: Any, arrays: list[Array], values_per_row: int
) -> np.ndarray:
    row_count = len(arrays[0])
    if not row_count:
        placeholders = [np.zeros((1, array.shape[1])) for array in arrays]
        return _run_in_chunks(function, shared, structure, placeholders, values_per_row)[:0]
    max_size = max(min(_MAX_PADDING_RATIO * row_count, _MAX_CHUNK_VALUES // values_per_row), 1)
    chunk_size = next(size for size in _CHUNK_SIZES if size <= max_size)
    chunks = (
        jax.tree.unflatten(
            structure, [pad_rows(array[start : start + chunk_size], chunk_size) for array in arrays]
        )
        for start in range(0, row_count, chunk_size)
    )
    with use_float64():
        return np.concatenate([_run_compiled(function, shared, chunk) for chunk in chunks])[:row_count]


def _vectorize_function(function: Callable[..., Array], shared: Any, batches: Any) -> Array:
    return jax.vmap(functools.partial(function, shared))(*batches)


_run_compiled = jax.jit(_vectorize_function, static_argnums=0)
