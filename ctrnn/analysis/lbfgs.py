"""L-BFGS for a batch of independent starts (Liu and Nocedal, 1989).

Every iteration evaluates all unfinished starts in one call, so that a network's products are matrix products.
A start whose step is rejected backtracks in the next iteration, and does not delay the others.
"""

from collections.abc import Callable

import numpy as np

from ctrnn.core.arrays import Array

HISTORY_LENGTH = 6
_SUFFICIENT_DECREASE = 1e-4  # Armijo's constant
_ROUNDING_RTOL = 1e-13  # of the objective: a smaller change is judged by the directional derivative
_MIN_BACKTRACK, _MAX_BACKTRACK = 0.1, 0.5  # safeguards of the secant estimate of the line's minimum
_MAX_STEP = 0.5  # for each variable, so that a start reaches a nearby minimum


def minimize_batch(
    evaluate_objective: Callable[[Array], tuple[Array, Array]],
    starts: Array,
    *,
    target_value: float,
    step_tolerance: float,
    max_iterations: int,
) -> tuple[Array, Array]:
    """Minimise a function of variables whose scale is 1, from each start.

    Args:
        evaluate_objective: Maps any rows (M, N) to their values (M,) and gradients (M, N).
        starts: Shape (K, N).
        target_value: A start has converged when its value is at most this.
        step_tolerance: It has also converged when its quasi-Newton step has at most this norm.
        max_iterations: The limit on evaluations for each start.

    Returns:
        The last iterates, and whether each has converged.
    """
    result, is_converged = starts.copy(), np.zeros(len(starts), bool)
    rows, x = np.arange(len(starts)), starts.copy()
    value, gradient = evaluate_objective(x)
    steps, changes = np.zeros((2, HISTORY_LENGTH, *x.shape))
    inverse_curvatures = np.zeros((HISTORY_LENGTH, len(x), 1))  # zero disables a pair
    initial_scale, fraction = np.ones((2, len(x), 1))
    for iteration in range(max_iterations):
        order = (iteration - 1 - np.arange(HISTORY_LENGTH)) % HISTORY_LENGTH  # the newest pair first
        step, coefficients = -gradient, []
        for index in order:
            coefficients.append(inverse_curvatures[index] * _dot_rows(steps[index], step))
            step -= coefficients[-1] * changes[index]
        step *= initial_scale
        for index, coefficient in zip(order[::-1], coefficients[::-1], strict=True):
            step += (coefficient - inverse_curvatures[index] * _dot_rows(changes[index], step)) * steps[index]

        length = abs(step).max(axis=1, keepdims=True)
        is_converged[rows] = (value <= target_value) | (length[:, 0] <= step_tolerance)
        is_active = ~is_converged[rows] & ((fraction * length)[:, 0] > step_tolerance / 100)
        if not is_active.all():
            result[rows] = x
            rows, x, value, gradient, step, length, initial_scale, fraction = (
                array[is_active]
                for array in (rows, x, value, gradient, step, length, initial_scale, fraction)
            )
            steps, changes, inverse_curvatures = (
                array[:, is_active] for array in (steps, changes, inverse_curvatures)
            )
            if not rows.size:
                break

        fraction = np.minimum(fraction, _MAX_STEP * (1 + abs(x).max(axis=1, keepdims=True)) / length)
        step *= fraction
        new_value, new_gradient = evaluate_objective(x + step)
        slope, new_slope = _dot_rows(gradient, step), _dot_rows(new_gradient, step)
        increase = (new_value - value)[:, None]
        is_unresolved = (abs(increase) <= _ROUNDING_RTOL * value[:, None]) & (new_slope < -slope)
        accepted = (increase <= _SUFFICIENT_DECREASE * slope) | is_unresolved
        # A rejected step still measures the curvature.
        history_index, curvature = iteration % HISTORY_LENGTH, new_slope - slope
        is_convex = curvature > 0
        steps[history_index], changes[history_index] = step, np.where(is_convex, new_gradient - gradient, 0)
        inverse_curvatures[history_index] = np.where(is_convex, 1 / curvature, 0)
        secant_scale = curvature / _dot_rows(changes[history_index], changes[history_index])
        initial_scale = np.where(is_convex, secant_scale, initial_scale * (1 + accepted))
        backtrack = np.nan_to_num(-slope / curvature).clip(_MIN_BACKTRACK, _MAX_BACKTRACK)
        fraction = np.where(accepted, 1, fraction * backtrack)
        x, gradient = np.where(accepted, x + step, x), np.where(accepted, new_gradient, gradient)
        value = np.where(accepted[:, 0], new_value, value)
    result[rows] = x
    return result, is_converged


def _dot_rows(left: Array, right: Array) -> Array:
    return np.vecdot(left, right)[:, None]
