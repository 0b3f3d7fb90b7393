"""Newton's method for batches of roots, on NumPy arrays or traced JAX arrays.

The caller supplies the residual r and the step L⁻¹r, where L is minus the Jacobian of r, and so chooses the
linear solver. A damped iteration takes the first of a few shrinking fractions of the step that satisfies
Armijo's condition on ‖r‖₂ (Kelley, Iterative Methods for Linear and Nonlinear Equations, 1995).
"""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from ctrnn.core.arrays import Array, get_namespace
from ctrnn.core.control_flow import run_while_loop
from ctrnn.core.records import pytree_dataclass

_SUFFICIENT_DECREASE = 0.1  # Armijo's constant: the fraction of the predicted decrease that is required
_BACKTRACK_FACTOR = 3
_MAX_LINE_SEARCH_TRIALS = 5
_MAX_RETRY_NORM = 3  # after a rejected trial, the step is cut to this norm at once
_SINGULAR_STEP_NORM = 1e6  # a longer step comes from a singular L, and only its direction has a meaning
_SINGULAR_TRIAL_NORM = 10  # the norm to which such a step is cut


@pytree_dataclass
class NewtonResult:
    """The last iterates. Whether they are accurate enough is for the caller to decide.

    Attributes:
        x: The iterates, of shape (..., N).
        step_norm: The undamped norm of the last step that passed the contraction test, of shape (...). It is
            infinite if none did.
        step_count: The number of steps that were computed for each start.
        is_stalled: Whether the iteration ended on a step that was not finite, failed the contraction test or
            failed the line search.
    """

    x: Array
    step_norm: Array
    step_count: Array
    is_stalled: Array


def run_newton(
    compute_residual: Callable[[Array], Array],
    compute_step: Callable[[Array, Array], Array],
    start: Array,
    *,
    compute_norm: Callable[[Array, Array], Array],
    tolerance: Array,
    max_steps: int,
    max_contraction: float | None = None,
    damped: bool = False,
    shrink_batch: bool = False,
) -> NewtonResult:
    """Iterate x ← x + step from each start, until the norm of its step is at most `tolerance`.

    Args:
        compute_residual: Maps x (..., N) to r (..., M).
        compute_step: Maps x and r to the step (..., N). It is called right after `compute_residual(x)` unless
            `damped` is set. A step that is not finite ends the iteration of its row.
        start: Shape (..., N). The loop is traced if this is a JAX array.
        compute_norm: Maps a step and the x from which it starts to a relative norm (...).
        tolerance: A number, or one for each start.
        max_steps: The limit for each start.
        max_contraction: If given, stop before a step whose norm exceeds this multiple of the previous one.
        damped: Whether to backtrack until ‖r‖₂ decreases.
        shrink_batch: Whether to pass only the unfinished rows to the three functions, which must then treat
            all rows alike. It requires a NumPy `start` of shape (K, N), and one `tolerance`.

    Returns:
        The last iterates and the norms of their steps.
    """
    xp = get_namespace(start)

    def is_active(result: NewtonResult) -> Array:
        return (result.step_norm > tolerance) & ~result.is_stalled & (result.step_count < max_steps)

    def take_step(carry: tuple[NewtonResult, Array]) -> tuple[NewtonResult, Array]:
        previous, residual = carry
        x, active = previous.x, is_active(previous)
        step = compute_step(x, residual if damped else compute_residual(x))
        norm = compute_norm(step, x).astype(x.dtype)
        accepted = active & xp.isfinite(norm)
        if max_contraction is not None:
            accepted &= (norm <= tolerance) | (norm < max_contraction * previous.step_norm)
        step_norm = xp.where(accepted, norm, previous.step_norm)
        if damped:
            line = _SearchLine(compute_residual, step, norm, tolerance, shrink_batch)
            x, residual, accepted = line.backtrack(x, residual, accepted)
        else:
            x = xp.where(accepted[..., None], x + step, x)
        is_stalled = previous.is_stalled | (active & ~accepted & ~(norm <= tolerance))
        return NewtonResult(x, step_norm, previous.step_count + active, is_stalled), residual

    zero = xp.zeros_like(start[..., 0])
    result = NewtonResult(start, zero + np.inf, zero.astype("int32"), zero > 0)
    with np.errstate(all="ignore"):  # a start that overflows is reported as stalled
        carry = result, compute_residual(start) if damped else None
        if not shrink_batch:
            return run_while_loop(lambda carry: is_active(carry[0]).any(), take_step, carry)[0]
        result, rows = jax.tree.map(np.array, result), np.arange(len(start))
        while rows.size:
            carry = take_step(carry)
            if not (active := is_active(carry[0])).all():
                for output, values in zip(jax.tree.leaves(result), jax.tree.leaves(carry[0]), strict=True):
                    output[rows] = values
                rows, carry = rows[active], jax.tree.map(lambda leaf: leaf[active], carry)
    return result


@dataclasses.dataclass(frozen=True)
class _SearchLine:
    """The Newton steps along which to backtrack."""

    compute_residual: Callable[[Array], Array]
    step: Array
    norm: Array
    tolerance: Array
    shrink_batch: bool

    def backtrack(self, x: Array, residual: Array, mask: Array) -> tuple[Array, Array, Array]:
        """Return the new x, its residual, and which of the rows in `mask` have moved."""
        xp = get_namespace(x)
        initial_norm = xp.linalg.norm(residual, axis=-1)

        def try_fraction(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            x, residual, moved, pending, fraction, trial_count = carry
            trial = x + fraction[..., None] * self.step
            if self.shrink_batch:
                values = residual.copy()
                values[pending] = self.compute_residual(trial[pending])
            else:
                values = self.compute_residual(trial)
            bound = (1 - _SUFFICIENT_DECREASE * fraction) * initial_norm
            accepted = pending & (xp.linalg.norm(values, axis=-1) < bound)
            return (
                xp.where(accepted[..., None], trial, x),
                xp.where(accepted[..., None], values, residual),
                moved | accepted,
                pending & ~accepted & (self.norm > self.tolerance),
                xp.minimum(fraction / _BACKTRACK_FACTOR, _MAX_RETRY_NORM / self.norm),
                trial_count + 1,
            )

        fraction = xp.where(self.norm > _SINGULAR_STEP_NORM, _SINGULAR_TRIAL_NORM / self.norm, 1)
        x, residual, moved, *_ = run_while_loop(
            lambda carry: carry[3].any() & (carry[5] < _MAX_LINE_SEARCH_TRIALS),
            try_fraction,
            (x, residual, xp.zeros_like(mask), mask, fraction, 0),
        )
        return x, residual, moved
