"""Running a kernel over a batch: in chunks that fit in memory, and sharded over devices and hosts.

Patterns are independent, so each device runs the whole kernel on its shard without communication. Every host
receives the whole result, so that all hosts take the same branches afterwards.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ctrnn.core.arrays import compute_padded_size, pad_rows
from ctrnn.core.precision import use_float64
from ctrnn.execution.compilation import build_sequential_loop, jit_for_cpu
from ctrnn.execution.interrupts import guard_kernel
from ctrnn.execution.threads import map_parallel

CHUNK_BYTES = 2**29  # of working memory on each device
_FUSED_CAPACITY = 4096  # patterns times units in one call of a fused loop, whose unused rows also take time
_MAX_FUSED_ROWS = 64

Devices = tuple[Any, ...] | None


def validate_devices(devices: Any) -> Devices:
    """Convert the `devices` keyword (None, "all" or a list of JAX devices) to None or a tuple."""
    if devices is None:
        return None
    if isinstance(devices, str) and devices == "all":
        return tuple(jax.devices())
    device_tuple = tuple(devices) if isinstance(devices, list | tuple) else ()
    if not device_tuple or not all(isinstance(device, jax.Device) for device in device_tuple):
        raise ValueError(f"devices must be None, 'all' or a list such as jax.devices()[:2]; got {devices!r}")
    if len(set(device_tuple)) < len(device_tuple):
        raise ValueError(f"devices lists a device twice: {devices!r}")
    return device_tuple


def is_cpu(devices: Devices = None) -> bool:
    """Return whether kernels run on the CPU, where NumPy reads their results without a copy."""
    return (devices[0].platform if devices else jax.default_backend()) == "cpu"


def run_batched(
    kernel: Callable[..., Any],
    shared: Any,
    batched: Any,
    *,
    devices: Devices = None,
    bytes_per_pattern: int = 1,
    rows: int | None = None,
    threaded: bool = False,
    **options: Any,
) -> Any:
    """Compile and run `kernel(shared, batched, **options)` in float64, and return NumPy arrays.

    Every array in `batched` and in the result has the patterns on its first axis. The batch is padded, so
    that similar sizes share a compilation. Pass the same `kernel` object each time, and hashable `options`.
    `rows` fixes the chunk size per device, and `threaded` runs the chunks on several threads.
    """
    batch_size = len(jax.tree.leaves(batched)[0])
    device_count = len(devices) if devices else 1
    max_rows = 1 << (max(CHUNK_BYTES // bytes_per_pattern, 1).bit_length() - 1)
    chunk_size = device_count * min(rows or compute_padded_size(-(-batch_size // device_count)), max_rows)
    compiled = _compile_batched(kernel, devices, tuple(options.items()))
    if devices:
        shared = _shard_arrays(shared, devices, PartitionSpec())
    arrays, structure = jax.tree.flatten(batched)

    def run_chunk(start: int) -> Any:
        padded = [pad_rows(np.asarray(leaf)[start : start + chunk_size], chunk_size) for leaf in arrays]
        chunk_arrays = jax.tree.unflatten(structure, padded)
        with use_float64():
            result = compiled(
                shared,
                _shard_arrays(chunk_arrays, devices, PartitionSpec("batch")) if devices else chunk_arrays,
            )
            if devices and any(device.process_index != jax.process_index() for device in devices):
                result = multihost_utils.process_allgather(result, tiled=True)
        return jax.tree.map(lambda leaf: np.array(leaf)[: batch_size - start], result)

    return _run_chunks(run_chunk, batch_size, chunk_size, threaded=threaded and not devices)


def run_sequential(
    prepare: Callable[[Any], Any], kernel: Callable[[Any, Any], Any], shared: Any, batched: Any, *, rows: int
) -> Any:
    """Run a kernel for a small system on the CPU, in chunks of `rows` patterns per thread.

    The kernel receives one pattern at a time, so that one compilation serves all batch sizes.
    """
    arrays, structure = jax.tree.flatten(batched)
    capacity = min(_FUSED_CAPACITY // arrays[0].shape[1], _MAX_FUSED_ROWS)
    batch_size, rows, compiled = len(arrays[0]), min(rows, capacity), _compile_sequential(prepare, kernel)

    def run_chunk(start: int) -> Any:
        row_count = min(rows, batch_size - start)
        padded = [np.zeros((capacity, *leaf.shape[1:])) for leaf in arrays]
        for buffer, leaf in zip(padded, arrays, strict=True):
            buffer[:row_count] = leaf[start : start + row_count]
        with use_float64():
            result = compiled(shared, jax.tree.unflatten(structure, padded), np.int64(row_count))
        return jax.tree.map(lambda leaf: np.asarray(leaf)[:row_count].copy(), result)

    return _run_chunks(run_chunk, batch_size, rows, threaded=True)


def _run_chunks(run_chunk: Callable[[int], Any], batch_size: int, chunk_size: int, *, threaded: bool) -> Any:
    if batch_size <= chunk_size:
        return run_chunk(0)
    starts = range(0, batch_size, chunk_size)
    results = map_parallel(run_chunk, starts) if threaded else map(run_chunk, starts)
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *results)


@functools.cache
def _compile_sequential(
    prepare: Callable[[Any], Any], kernel: Callable[[Any, Any], Any]
) -> Callable[..., Any]:
    return jit_for_cpu(build_sequential_loop(prepare, kernel), fused=True)


@functools.lru_cache(maxsize=256)
def _compile_batched(
    kernel: Callable[..., Any], devices: Devices, options: tuple[Any, ...]
) -> Callable[..., Any]:
    function = functools.partial(kernel, **dict(options))
    if not devices:
        return guard_kernel(jax.jit(function))
    mesh, replicated, sharded = Mesh(devices, "batch"), PartitionSpec(), PartitionSpec("batch")
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=(replicated, sharded), out_specs=sharded, check_vma=False)
    )


def _shard_arrays(tree: Any, devices: tuple[Any, ...], spec: PartitionSpec) -> Any:
    sharding = NamedSharding(Mesh(devices, "batch"), spec)
    arrays = jax.tree.map(np.asarray, tree)
    return jax.tree.map(
        lambda leaf: jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__), arrays
    )
