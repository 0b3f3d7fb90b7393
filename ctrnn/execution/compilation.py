"""Compilation of loops for the CPU, with XLA-internal options and a fallback to plain `jax.jit`.

XLA dispatches each operation of a loop separately, which for small arrays costs more than the arithmetic, so
the loop of a small system is fused into one function (an XLA "small call"). For a large system, only matrix
products should go to XLA's matrix library, because it is slow at the operations that it fuses with them.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import jaxlib
from jax.experimental.xla_metadata import set_xla_metadata

from ctrnn.core.arrays import Array
from ctrnn.execution.interrupts import guard_kernel

Fusion = Literal["none", "function", "loops"]

JAXLIB_RELEASE = jaxlib.version.__version_info__[:2]
# The jaxlib releases on which these options were measured to help. Another may accept them and be slow.
_MEASURED_RELEASES = ((0, 10), (0, 11), (0, 12))
# A small call cannot contain a product that XLA has delegated to its matrix library.
_NO_MATRIX_LIBRARY = {"xla_cpu_experimental_ynn_fusion_type": ""}
_NO_TREE_REDUCTION = {"xla_disable_hlo_passes": "tree_reduction_rewriter"}  # it takes 3 passes per maximum
_TILE_SMALL_PRODUCTS = {"xla_cpu_multi_thread_eigen": False}
_COMPILER_OPTIONS: dict[Fusion, dict[str, Any]] = {
    "none": {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    | _NO_TREE_REDUCTION,
    "function": _NO_MATRIX_LIBRARY | _NO_TREE_REDUCTION | _TILE_SMALL_PRODUCTS,
    "loops": _NO_MATRIX_LIBRARY,
}

_fusing_loops = contextvars.ContextVar("fusing_loops", default=False)


def can_tune_xla() -> bool:
    """Return whether this jaxlib release may be given XLA-internal options, which fusion requires."""
    return JAXLIB_RELEASE in _MEASURED_RELEASES


def is_fusing_loops() -> bool:
    """Return whether the code being traced should pass its loops to `call_fused`."""
    return _fusing_loops.get()


def jit_with_fallback(function: Callable[..., Any], fusion: Fusion, **jit_options: Any) -> Callable[..., Any]:
    """Compile a function for the CPU with XLA-internal options, or without them if XLA rejects them.

    Args:
        function: A traceable function. The result must be called with concrete arguments.
        fusion: "function" fuses the whole function, which must then use every argument. "loops" traces it
            with `is_fusing_loops()` true, so that it can pass its own loops to `call_fused`. "none" is for
            large arrays.
        **jit_options: Passed to `jax.jit`.

    Returns:
        The compiled function.
    """

    @functools.wraps(function)
    def trace_with_fused_loops(*arguments: Any, **keywords: Any) -> Any:
        token = _fusing_loops.set(True)
        try:
            return function(*arguments, **keywords)
        finally:
            _fusing_loops.reset(token)

    variants: dict[Fusion, Callable[..., Any]] = {
        "none": function,
        "function": functools.partial(call_fused, function),
        "loops": trace_with_fused_loops,
    }
    tuned = jax.jit(variants[fusion], compiler_options=_COMPILER_OPTIONS[fusion], **jit_options)
    plain = jax.jit(function, **jit_options)
    # Keyed by pytree structure, which includes a user's function: that may be the cause of the rejection.
    rejected_structures: set[Any] = set()

    def call_compiled(*arguments: Any, **keywords: Any) -> Any:
        if not can_tune_xla() or (
            rejected_structures and jax.tree.structure(arguments) in rejected_structures
        ):
            return plain(*arguments, **keywords)
        try:
            return tuned(*arguments, **keywords)
        except jax.errors.JaxRuntimeError:
            if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in jax.tree.leaves(arguments)):
                raise  # it compiled and ran, and consumed a donated buffer
            result = plain(*arguments, **keywords)  # raises again unless the options were the cause
            rejected_structures.add(jax.tree.structure(arguments))
            return result

    return call_compiled


def jit_for_cpu(loop: Callable[..., Any], *, fused: bool, **jit_options: Any) -> Callable[..., Any]:
    """Compile a loop with `jit_with_fallback`, and keep it responsive to Ctrl-C."""
    return guard_kernel(jit_with_fallback(loop, "function" if fused else "none", **jit_options))


def build_sequential_loop(
    prepare: Callable[[Any], Any], kernel: Callable[[Any, Any], Any]
) -> Callable[[Any, Any, Array], Any]:
    """Turn a batched kernel into a fusable loop over the first `row_count` patterns; other rows are zero.

    Each pattern's vectors stay in the cache, no pattern waits for a slower one, and padding costs nothing.
    `prepare` runs once before the loop, and its result is the kernel's first argument.
    """
    kernel = jax.jit(kernel)  # reuses the trace made by eval_shape

    def loop(shared: Any, batch: Any, row_count: Array) -> Any:
        capacity, prepared = len(jax.tree.leaves(batch)[0]), prepare(shared)

        def compute_row(index: Array) -> Any:
            return kernel(prepared, jax.tree.map(lambda leaf: get_row(leaf, index)[None], batch))

        def store_row(index: Array, results: Any) -> Any:
            return jax.tree.map(
                lambda buffer, row: set_row(buffer, index, row[0]), results, compute_row(index)
            )

        start = jnp.where(row_count > capacity, create_data_dependency((shared, batch)), 0)
        buffers = jax.tree.map(
            lambda row: jnp.zeros((capacity, *row.shape[1:]), row.dtype), jax.eval_shape(compute_row, start)
        )
        return jax.lax.fori_loop(start, row_count, store_row, buffers)

    return loop


def get_row(array: Array, index: Array) -> Array:
    """Return `array[index]` without the check for a negative index."""
    return jax.lax.dynamic_index_in_dim(array, index, 0, keepdims=False, allow_negative_indices=False)


def set_row(array: Array, index: Array, row: Array) -> Array:
    """Return `array.at[index].set(row)` without the check for a negative index."""
    return jax.lax.dynamic_update_index_in_dim(array, row, index, 0, allow_negative_indices=False)


def call_fused(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function as an XLA small call. It must use every argument: see `create_data_dependency`."""
    # Without the barrier, XLA moves a constant argument into the call and leaves that argument unused.
    arguments = jax.lax.optimization_barrier(arguments)
    return set_xla_metadata(jax.jit(function)(*arguments), xla_cpu_small_call="true", inlineable="false")


def create_data_dependency(arrays: Any) -> Array:
    """Return an integer that depends on every array of a pytree.

    XLA aborts on a small call with an unused argument. To prevent that, select this integer under a condition
    that is always false but that XLA cannot evaluate at compile time.
    """
    leaves = [
        jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
        for leaf in jax.tree.leaves(arrays)
    ]
    return sum(leaf[(0,) * leaf.ndim].astype(int) for leaf in leaves if leaf.size)
