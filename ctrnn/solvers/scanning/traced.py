"""The scan of a function of t inside jit, vmap or grad, with breakpoints that move with the jumps."""

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.closures import Closure
from ctrnn.solvers.scanning.cells import (
    FIRST_CELL_COUNT,
    HIDDEN,
    HIDDEN_DUTY_CYCLE,
    STEEP,
    SUBDIVISIONS,
    compute_brackets,
    compute_min_width,
    is_trigonometric,
    subdivide_cells,
)
from ctrnn.solvers.scanning.sampling import (
    MIN_SAMPLES,
    compute_block_size,
    mark_abrupt_samples,
    sample_function,
)
from ctrnn.solvers.scanning.switching import compute_jump_shift, sum_switches

MAX_TRACED_CELLS = 2**12  # that contain a jump or a peak; every call evaluates all of them


@jax.jit
def scan_traced(function: Closure, origin: Array, save_times: Array) -> tuple[Array, Array, Array]:
    """Do the work of `scan_input` with arrays of fixed lengths, whose unused entries are infinite."""
    perturbed_function, perturbed_origin = function, origin
    function, origin, span = jax.lax.stop_gradient((function, origin, save_times[-2]))
    grid = (jnp.arange(MIN_SAMPLES) + 0.5) * (span / MIN_SAMPLES)
    sums, mean = sample_function(function, origin + grid)
    marked = jnp.where(mark_abrupt_samples(sums, 1 + abs(origin) / span), grid, jnp.inf)
    if is_trigonometric(function):
        return (
            jnp.union1d(save_times, marked, size=len(save_times) + len(grid), fill_value=jnp.inf),
            mean,
            True,
        )
    min_width = compute_min_width(function, origin, span)

    def refine_cells(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        starts, is_steep, width, breakpoints, peak, is_resolved, is_complete = carry
        is_used = jnp.isfinite(starts)
        flags, level_peak = subdivide_cells(
            function, origin + jnp.where(is_used, starts, 0), width, min_width
        )
        flags &= is_used[:, None, None]
        finished = jnp.where(is_steep & ~flags[..., STEEP].any(axis=1), starts, jnp.inf)
        breakpoints = jnp.sort(jnp.concatenate([breakpoints, compute_brackets(finished, width, min_width)]))
        # Beyond the capacity, jumps that the samples detect are left to the samples and the error control.
        is_flagged, is_hidden = flags.any(axis=-1), flags[..., HIDDEN]
        is_complete &= is_flagged.sum() <= MAX_TRACED_CELLS
        is_resolved &= (is_hidden.sum() <= MAX_TRACED_CELLS) & (breakpoints[2 * MAX_TRACED_CELLS] == jnp.inf)
        is_kept = jnp.where(is_flagged.sum() <= MAX_TRACED_CELLS, is_flagged, is_hidden)
        cell, child = jnp.nonzero(is_kept, size=MAX_TRACED_CELLS, fill_value=-1)
        width /= SUBDIVISIONS
        starts = jnp.where(cell < 0, jnp.inf, starts[cell] + child * width)
        is_steep = flags[cell, child, STEEP] & (cell >= 0)
        breakpoints, peak = (
            breakpoints[: 2 * MAX_TRACED_CELLS],
            jnp.maximum(peak, level_peak.astype(peak.dtype)),
        )
        return starts, is_steep, width, breakpoints, peak, is_resolved, is_complete

    width, indices = span / FIRST_CELL_COUNT, np.arange(MAX_TRACED_CELLS)
    starts = jnp.where(indices < FIRST_CELL_COUNT, indices * width, jnp.inf)
    initial = (
        starts,
        indices < 0,
        width,
        jnp.full(2 * MAX_TRACED_CELLS, jnp.inf, span.dtype),
        0 * mean,
        True,
        True,
    )
    starts, _, width, breakpoints, peak, is_resolved, is_complete = jax.lax.while_loop(
        lambda carry: jnp.isfinite(carry[0][0]) & (carry[2] > min_width), refine_cells, initial
    )
    before, after = compute_brackets(starts, width, min_width).reshape(2, -1)
    times = [perturbed_origin + jnp.where(jnp.isfinite(starts), ends, span / 2) for ends in (before, after)]
    shift, is_jump = jax.lax.map(
        lambda pair: compute_jump_shift(perturbed_function, *pair),
        times,
        batch_size=compute_block_size(function),
    )
    is_jump &= before > 0
    # If jumps were omitted, a derivative with respect to their time would be incomplete, so it is NaN.
    missing_shift = _scale_derivative(
        sum_switches(perturbed_function, perturbed_origin + span / 2), jnp.where(is_complete, 0, jnp.nan)
    )
    # A fixed breakpoint between the two that move with a jump would cancel their derivative.
    fixed = jnp.concatenate(
        [save_times, marked, breakpoints, *(jnp.where(is_jump, jnp.inf, ends) for ends in (before, after))]
    )
    jump_counts = [
        jnp.searchsorted(jnp.sort(jnp.where(is_jump, ends, jnp.inf)), fixed) for ends in (before, after)
    ]
    fixed = jnp.where(jump_counts[0] > jump_counts[1], jnp.inf, fixed)
    shifted = [jnp.where(is_jump, ends + shift, jnp.inf) for ends in (before, after)]
    breakpoints = jnp.concatenate([jnp.where(fixed < 0, 0, fixed), *shifted])
    breakpoints = jnp.unique(breakpoints, size=len(breakpoints), fill_value=jnp.inf)
    return breakpoints.at[1].add(missing_shift), jnp.maximum(mean, HIDDEN_DUTY_CYCLE * peak), is_resolved


@jax.custom_jvp
def _scale_derivative(value: Array, factor: Array) -> Array:
    """Return zero, with `factor` times the derivative of `value`."""
    return jnp.zeros_like(value)


_scale_derivative.defjvps(lambda tangent, _, value, factor: factor * tangent, None)
