"""Loops over time steps, fused into one function for a small network (see `ctrnn.execution.compilation`)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ctrnn.core.arrays import Array
from ctrnn.execution.compilation import (
    call_fused,
    create_data_dependency,
    get_row,
    is_fusing_loops,
    jit_with_fallback,
    set_row,
)
from ctrnn.execution.devices import is_cpu

Tapes = dict[str, Array]


class Kernel:
    """A jitted function of concrete arrays, whose loops are fused on a CPU when called with `fused=True`."""

    def __init__(self, function: Callable[..., Any], static_argnames: tuple[str, ...] = ()) -> None:
        self._plain = jax.jit(function, static_argnames=static_argnames)
        self._fused = jit_with_fallback(function, "loops", static_argnames=static_argnames)

    def __call__(self, *arguments: Any, fused: bool, **keywords: Any) -> Any:
        """Call the fused or the plain variant."""
        return (self._fused if fused and is_cpu() else self._plain)(*arguments, **keywords)


def scan_steps(
    step: Callable[[Array, Any, Any], tuple[Any, Tapes]],
    carry: Any,
    rows: Any,
    length: int,
    span: tuple[Any, Any] | None,
    prefixes: Tapes | None = None,
) -> tuple[Any, Tapes]:
    """Scan step(t, carry, row) over rows[span[0]:span[1]]. The results for the other rows are zero.

    t counts from the start of the span. With `span=None` the scan covers all rows and is reverse-mode
    differentiable. Each step returns a dict of results; those named in `prefixes` are appended to the given
    rows.
    """
    prefixes = prefixes or {}
    if span is not None:
        return _scan_span(step, carry, rows, length, span, prefixes)
    if length == 1:
        carry, result = step(convert_index(0), carry, jax.tree.map(lambda leaf: leaf[0], rows))
        tapes = {name: value[None] for name, value in result.items()}
    else:
        carry, tapes = lax.scan(
            lambda carry, item: step(item[0], carry, item[1]), carry, (jnp.arange(length), rows)
        )
    return carry, tapes | {name: jnp.concatenate([prefix, tapes[name]]) for name, prefix in prefixes.items()}


def _scan_span(
    step: Callable[..., Any], carry: Any, rows: Any, length: int, span: tuple[Any, Any], prefixes: Tapes
) -> tuple[Any, Tapes]:
    # Tracing dominates the first call, so the trace that determines the shapes is reused.
    row_shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), rows)
    step_jaxpr, (_, shapes) = jax.make_jaxpr(step, return_shape=True)(convert_index(0), carry, row_shapes)
    structure = jax.tree.structure((carry, shapes))

    def run_loop(constants: Any, carry: Any, rows: Any, prefixes: Tapes, start: Array, stop: Array) -> Any:
        def loop_body(t: Array, loop_state: Any) -> Any:
            row = jax.tree.map(lambda leaf: get_row(leaf, t), rows)
            arguments = jax.tree.leaves((t - start, loop_state[0], row))
            carry, result = jax.tree.unflatten(
                structure, jax.core.eval_jaxpr(step_jaxpr.jaxpr, constants, *arguments)
            )
            return carry, {
                name: set_row(tape, t + (len(tape) - length), result[name])
                for name, tape in loop_state[1].items()
            }

        tapes = {}
        for name, row in shapes.items():
            tapes[name] = jnp.zeros((len(prefixes.get(name, ())) + length, *row.shape), row.dtype)
            if name in prefixes:
                tapes[name] = lax.dynamic_update_slice_in_dim(tapes[name], prefixes[name], 0, 0)
        # start > stop is always false, but XLA cannot prove it, so every argument counts as used.
        begin = lax.select(start > stop, create_data_dependency((constants, carry, rows)), start)
        return lax.fori_loop(begin, stop, loop_body, (carry, tapes))

    arguments = (step_jaxpr.consts, carry, rows, prefixes, *map(convert_index, span))
    return call_fused(run_loop, *arguments) if is_fusing_loops() else run_loop(*arguments)


def convert_index(step: Any) -> Array:
    """Convert to the widest available integer type: LLVM does not vectorise a loop with a 32-bit index."""
    return jnp.asarray(step, int)
