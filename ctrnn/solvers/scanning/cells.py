"""Subdivision of time cells by interval evaluation, to find features between the samples.

A cell is subdivided while the function may jump in it, or while its range fails to shrink with the cell, as
across a narrow peak. Breakpoints then bracket each jump to a few ulps of t, and each peak to about its width.
"""

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, get_namespace
from ctrnn.core.closures import Closure
from ctrnn.solvers.scanning.enclosures import enclose_function
from ctrnn.solvers.scanning.sampling import MIN_SAMPLES, compute_block_size, map_blocks

SUBDIVISIONS = 16
FIRST_CELL_COUNT = MIN_SAMPLES // SUBDIVISIONS
JUMP, STEEP, HIDDEN = range(3)  # flags of a cell; HIDDEN: the values at its ends miss a feature
HIDDEN_DUTY_CYCLE = 1e-9  # assumed for pulses that the samples miss; an underestimate only tightens atol
_RANGE_FRACTION = 1 / 3  # a sixteenth of a cell holds at most a quarter of a resolved function's range
_RANGE_NOISE = 1e-6  # relative; covers a function that computes in float32
_IRRATIONAL_FRACTION = 0.381966  # of a cell: avoids round times, where jumps are likely
_INSTANT_FRACTION = 2.0**-24  # of a cell: a jump falls in it by chance once in 16 million times
_MIN_WIDTH_ULPS = 16  # of t, in the narrowest cell
_LAYOUT_PRIMITIVES = ("broadcast_in_dim", "concatenate", "stack", "slice", "squeeze")
_TRIGONOMETRIC_PRIMITIVES = ("add", "sub", "mul", "neg", "sin", "cos", *_LAYOUT_PRIMITIVES)


@jax.jit
def subdivide_cells(function: Closure, starts: Array, width: Array, min_width: Array) -> tuple[Array, Array]:
    """Return the flags (cells, parts, 3) of each part of each cell, and each result's peak."""

    def classify_cell(start: Array) -> tuple[Array, Array]:
        edges = start + width / SUBDIVISIONS * np.arange(SUBDIVISIONS + 1)
        # After the parts come the whole cell and an instant inside it, so that all share one compilation.
        instant = start + _IRRATIONAL_FRACTION * width
        starts = jnp.append(edges[:-1], jnp.stack([edges[0], instant]))
        ends = jnp.append(
            edges[1:], jnp.stack([edges[-1], instant + jnp.maximum(_INSTANT_FRACTION * width, min_width)])
        )
        (low, high), may_jump = jax.vmap(lambda *cell: enclose_function(function, *cell))(starts, ends)
        ranges = (high - low).reshape(len(starts), -1)
        noise = _RANGE_NOISE * jnp.maximum(abs(low[-2]), abs(high[-2])).ravel()
        is_steep = (ranges[:-2] > _RANGE_FRACTION * ranges[-2] + noise).any(axis=1)
        values = jax.vmap(function)(edges.astype(function.argument_dtype)).reshape(len(edges), -1)
        is_hidden = (ranges[:-2] > 2 * abs(jnp.diff(values, axis=0)) + noise).any(axis=1)
        flags = jnp.stack([may_jump[:-2], is_steep, is_hidden & (may_jump[:-2] | is_steep)], axis=1)
        # Where a comparison is tied throughout, as abs(sin t) > sin t, no subdivision would decide it.
        return flags & ~may_jump.all(), abs(values).max(axis=0).reshape(low.shape[1:])

    return map_blocks(classify_cell, starts, compute_block_size(function) // SUBDIVISIONS, jnp.max)


def is_trigonometric(function: Closure) -> bool:
    """Return whether the function is a sum or product of sinusoids, which has no narrow feature."""
    return all(
        equation.primitive.name in _TRIGONOMETRIC_PRIMITIVES
        or (equation.primitive.name == "convert_element_type" and equation.params["new_dtype"].kind == "f")
        for equation in function.program.jaxpr.eqns
    )


def compute_min_width(function: Closure, origin: Array, span: Array) -> Array:
    """Return the width at which subdivision ends."""
    return _MIN_WIDTH_ULPS * float(np.finfo(function.argument_dtype).eps) * (abs(origin) + span)


def compute_brackets(starts: Array, width: Array, min_width: Array) -> Array:
    """Return the ends of cells, widened by more than the solver's rounding error in t."""
    return get_namespace(starts).concatenate([starts - min_width / 8, starts + width + min_width / 8])
