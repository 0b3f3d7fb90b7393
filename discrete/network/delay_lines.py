"""Tapped delay lines as ring buffers, so that compile time and step time do not grow with the delay."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ctrnn.core.arrays import Array
from ctrnn.core.precision import get_product_precision
from ctrnn.execution.compilation import get_row, set_row
from discrete.network.graph import Delays
from discrete.network.loops import convert_index

_MAX_SLICED_TAPS = 8  # more taps than this are read by one gather
MAX_UNROLLED_TERMS = 4  # a longer product is a matmul


def read_tape_taps(tape: Array, delays: Delays, steps: int) -> list[Array]:
    """Return the taps of the last steps of a tape (depth + steps, K, width), in blocks (steps, K, n)."""
    depth = len(tape) - steps
    if len(delays) <= _MAX_SLICED_TAPS:
        return [lax.slice_in_dim(tape, depth - delay, depth - delay + steps) for delay in delays]
    rows = jnp.arange(depth, depth + steps)[:, None] - np.array(delays)[None]
    return [_gather_rows(tape, rows).swapaxes(1, 2).reshape(steps, tape.shape[1], -1)]


class DelayLine(NamedTuple):
    """A delay line inside a loop.

    A value is written to the ring buffer at the start of the next step, before any read. If it were written
    at the end of its own step, XLA would copy the whole buffer to preserve that step's reads.
    """

    ring: Array  # (depth, K, width, ...), or None for a line of depth 1
    newest: Array

    @classmethod
    def from_history(cls, history: Array) -> "DelayLine":
        """Build the line before step 0 from its values, oldest first."""
        return cls(history if len(history) > 1 else None, history[-1])

    def commit_newest(self, t: Array) -> "DelayLine":
        """Write the newest value to the ring buffer, so that the line can be read at step t."""
        return (
            self
            if self.ring is None
            else DelayLine(set_row(self.ring, self._get_ring_index(t, 1), self.newest), self.newest)
        )

    def read_taps(self, t: Array, delays: Delays, current: Array | None) -> list[Array]:
        """Return the taps at step t, in blocks (K, n, ...). Delay 0 reads `current`."""
        blocks = [(current, self.newest)[delay] for delay in delays[:2] if delay < 2]
        older = delays[len(blocks) :]
        if len(older) <= _MAX_SLICED_TAPS:
            return blocks + [get_row(self.ring, self._get_ring_index(t, delay)) for delay in older]
        rows = _gather_rows(self.ring, self._get_ring_index(t, convert_index(older))).swapaxes(0, 1)
        return [*blocks, rows.reshape(len(rows), -1, *rows.shape[3:])]

    def get_history(self, steps: int) -> Array:
        """Return the values after `steps` steps, oldest first."""
        if self.ring is None:
            return self.newest[None]
        return jnp.roll(self.commit_newest(convert_index(steps)).ring, -steps, axis=0)

    def _get_ring_index(self, t: Array, delay: Any) -> Array:
        depth = np.shape(self.ring)[0]
        return lax.rem(t + (depth - delay), convert_index(depth))


def multiply_blocks(blocks: list[Array], matrix: Array, max_unrolled: int = MAX_UNROLLED_TERMS) -> Array:
    """Return concatenate(blocks) @ matrix. A short product is unrolled, so that XLA fuses it."""
    if len(matrix) > max_unrolled:
        return jnp.matmul(jnp.concatenate(blocks, axis=-1), matrix, precision=get_product_precision())
    columns = [lax.slice_in_dim(block, j, j + 1, axis=-1) for block in blocks for j in range(block.shape[-1])]
    matrix = lax.expand_dims(matrix, range(columns[0].ndim - 2))
    return sum_terms(
        [lax.mul(column, lax.slice_in_dim(matrix, j, j + 1, axis=-2)) for j, column in enumerate(columns)]
    )


def sum_terms(terms: list[Array]) -> Array:
    """Sum with two independent accumulators, for instruction-level parallelism."""
    return functools.reduce(
        lax.add, (functools.reduce(lax.add, half) for half in (terms[::2], terms[1::2]) if half)
    )


def _gather_rows(array: Array, rows: Array) -> Array:
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
