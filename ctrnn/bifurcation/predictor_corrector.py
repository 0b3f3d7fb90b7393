"""Pseudo-arclength continuation of the solution curves of G(y) = 0 (Keller, 1977).

G has n equations in n + 1 unknowns, which the problem scales so that a unit of arclength is a large change.
The predictor follows the tangent, and the corrector is Newton's method in the plane normal to it. A
bifurcation is a zero of one of the problem's test functions.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from ctrnn.analysis.batches import solve_regularized
from ctrnn.core.arrays import Array
from ctrnn.execution.interrupts import guard_linear_algebra
from ctrnn.linalg.newton import run_newton

INITIAL_STEP = 1e-3
CORNER_DISTANCE = 1e-7  # points this close lie on the two sides of a kink
_MIN_STEP, _CORNER_STEP = 1e-10, 1e-8
_CORRECTOR_TOLERANCE, _MAX_CONTRACTION = 1e-10, 0.9
_MAX_UNFINISHED_STEP, _MAX_STALLED_STEP = 1e-7, 1e-6  # the latter admits a parameter rounded to float32
_MAX_CORRECTION = 0.1  # relative to the step: a larger one may have reached another branch
_MAX_TURN = 0.15  # radians in one step
_STEP_SAFETY, _MAX_STEP_GROWTH = 0.7, 2
_RETRY_SAFETY, _MIN_RETRY_FACTOR = 0.6, 0.3
_MIN_MONITORED_STEP = 1e-4  # test functions may jump at a kink, so they do not limit shorter steps
_MIN_JACOBIAN_JUMP = 1e-4
_NULL_SINGULAR_VALUE = 1e-5  # above the error with which a branch point is located
_MAX_LOG_DETERMINANT = 600  # prevents overflow
_INTERPOLATION_RADIUS = 3e-4  # at which the corrector is well conditioned beside a branch point
_INTERPOLATION_NODES = np.array([-1, -0.6, -0.3, 0.3, 0.6, 1])
_MAX_CUBIC_MISFIT = 1e-5  # relative: a test function that a cubic fits less well has a kink


class ContinuationProblem(Protocol):
    """n equations in the n + 1 unknowns y. The last unknown is the parameter, scaled to [0, 1]."""

    def compute_residual(self, y: Array) -> Array:
        """Return G(y), of shape (n,)."""

    def build_jacobian(self, y: Array) -> Array:
        """Return the Jacobian of G, of shape (n, n + 1)."""

    def evaluate_test_functions(self, y: Array) -> tuple[Array, Any]:
        """Return real values that are continuous along a curve, and any data to store with the point."""

    def compute_max_step(self, point: "ContinuationPoint") -> float:
        """Return the longest permitted step along the tangent."""

    def measure_test_change(self, before: "ContinuationPoint", after: "ContinuationPoint") -> float:
        """Return a number above 1 if a test function may have changed sign twice between the points."""


@dataclasses.dataclass(frozen=True, eq=False)
class ContinuationPoint:
    """A point y of a curve, with its unit tangent and the results of `evaluate_test_functions`."""

    y: Array
    tangent: Array
    determinant: float  # of the Jacobian bordered by the tangent: zero at a branch point
    test_values: Array
    data: Any


def correct_point(
    problem: ContinuationProblem, guess: Array, normal: Array, max_steps: int = 8
) -> Array | None:
    """Return the solution in the plane through `guess` with the given normal, or None on failure."""
    jacobians: list[Array] = []

    def compute_step(y: Array, residual: Array) -> Array:
        jacobians[:] = *jacobians[-1:], problem.build_jacobian(y)
        return -solve_regularized(
            np.vstack([jacobians[-1], normal]), np.append(residual, normal @ (y - guess))
        )

    result = run_newton(
        problem.compute_residual,
        compute_step,
        guess,
        compute_norm=lambda step, y: (abs(step) / (1 + abs(y))).max(),
        tolerance=_CORRECTOR_TOLERANCE,
        max_steps=max_steps,
        max_contraction=_MAX_CONTRACTION,
    )
    if not result.is_stalled:
        return result.x if result.step_norm < _MAX_UNFINISHED_STEP else None
    # The iteration stalls at a singular solution. It also alternates across a kink, where the Jacobian jumps.
    is_smooth = abs(jacobians[-1] - jacobians[0])[:, :-1].max() < _MIN_JACOBIAN_JUMP
    return result.x if result.step_norm < _MAX_STALLED_STEP and is_smooth else None


def correct_at_parameter(problem: ContinuationProblem, guess: Array, parameter: float) -> Array | None:
    """Return the solution near `guess` whose last unknown is exactly `parameter`, or None."""
    y = correct_point(problem, np.append(guess[:-1], parameter), _build_last_axis(guess), max_steps=40)
    return None if y is None else np.append(y[:-1], parameter)


def _build_last_axis(y: Array) -> Array:
    return np.eye(1, len(y), len(y) - 1)[0]


def build_point(problem: ContinuationProblem, y: Array, direction: Array) -> ContinuationPoint:
    """Describe the solution y, with the tangent that has a positive component along `direction`."""
    bordered = np.vstack([problem.build_jacobian(y), direction])
    tangent = solve_regularized(bordered, _build_last_axis(y))
    bordered[-1] = tangent = tangent / np.linalg.norm(tangent)
    sign, logarithm = guard_linear_algebra(np.linalg.slogdet)(bordered)
    determinant = sign * np.exp(np.clip(logarithm, -_MAX_LOG_DETERMINANT, _MAX_LOG_DETERMINANT))
    return ContinuationPoint(y, tangent, determinant, *problem.evaluate_test_functions(y))


def compute_null_space(problem: ContinuationProblem, y: Array) -> Array:
    """Return rows that span the null space of the Jacobian. A regular point has one."""
    _, values, rows = guard_linear_algebra(np.linalg.svd)(problem.build_jacobian(y))
    return rows[np.append(values < _NULL_SINGULAR_VALUE, True)]


def take_step(
    problem: ContinuationProblem, point: ContinuationPoint, length: float
) -> tuple[ContinuationPoint, float] | None:
    """Return the next point and the step to try after it, or None if the curve cannot be followed."""
    length = min(length, problem.compute_max_step(point))
    while length > _MIN_STEP:
        guess = point.y + length * point.tangent
        y = correct_point(problem, guess, point.tangent)
        if y is None or np.linalg.norm(y - guess) > _MAX_CORRECTION * length + _MAX_UNFINISHED_STEP:
            length /= 3
            continue
        after = build_point(problem, y, point.tangent)
        error = float(np.linalg.norm(after.tangent - point.tangent)) / _MAX_TURN
        if length > _MIN_MONITORED_STEP:
            error = max(error, problem.measure_test_change(point, after))
        if error <= 1:
            return after, length * _STEP_SAFETY / max(error, _STEP_SAFETY / _MAX_STEP_GROWTH)
        length *= max(_RETRY_SAFETY / error, _MIN_RETRY_FACTOR)
    return _cross_corner(problem, point)


def _cross_corner(
    problem: ContinuationProblem, point: ContinuationPoint
) -> tuple[ContinuationPoint, float] | None:
    """Continue past a kink of G, in the direction that leads away from its switching surface."""
    beyond = point.y + _CORNER_STEP * point.tangent
    # The jump of the Jacobian of a continuous function has rank 1, and its rows are normal to the surface.
    jump = problem.build_jacobian(beyond) - problem.build_jacobian(point.y)
    if not _MIN_JACOBIAN_JUMP < abs(jump).max() < np.inf:
        return None
    normal, tangent = jump[abs(jump).max(axis=1).argmax()], compute_null_space(problem, beyond)[-1]
    tangent = tangent * np.sign((normal @ tangent) * (normal @ point.tangent))
    y = correct_point(problem, beyond + _CORNER_STEP * tangent, tangent) if tangent.any() else None
    return None if y is None else (build_point(problem, y, tangent), INITIAL_STEP)


def locate_zero(
    problem: ContinuationProblem,
    before: ContinuationPoint,
    after: ContinuationPoint,
    test_function: Callable[[ContinuationPoint], float],
) -> ContinuationPoint:
    """Return the point between two consecutive ones at which `test_function` is zero.

    The corrector is singular at a branch point, so the last digits come from interpolation through points at
    a distance from the zero.
    """
    from scipy.interpolate import BarycentricInterpolator, CubicHermiteSpline
    from scipy.optimize import brentq

    if (
        np.linalg.norm(after.y - before.y) < CORNER_DISTANCE
        or test_function(before) * test_function(after) > 0
    ):
        return min(before, after, key=lambda point: abs(test_function(point)))
    length = float((after.y - before.y) @ before.tangent)
    slopes = length * np.array([before.tangent, after.tangent / (after.tangent @ before.tangent)])
    predict_point = CubicHermiteSpline([0, 1], [before.y, after.y], slopes)

    def compute_point(fraction: float) -> ContinuationPoint:
        if fraction in (0, 1):
            return after if fraction else before
        y = correct_point(problem, guess := predict_point(fraction), before.tangent)
        return build_point(problem, guess if y is None else y, before.tangent)

    def find_fraction(xtol: float) -> float:
        return brentq(lambda fraction: test_function(compute_point(fraction)), 0, 1, xtol=xtol)

    radius = min(_INTERPOLATION_RADIUS / length, 0.5)
    offsets = radius * _INTERPOLATION_NODES
    fractions = find_fraction(radius / 10) + offsets
    points = [compute_point(fraction) for fraction in fractions]
    values = np.array([test_function(point) for point in points])
    misfit = abs(np.polyval(np.polyfit(offsets, values, 3), offsets) - values).max()
    is_inside = all(0 <= point.y[-1] <= 1 for point in points)
    if not (misfit < _MAX_CUBIC_MISFIT * np.ptp(values) and values[0] * values[-1] < 0 and is_inside):
        return compute_point(find_fraction(1e-12))
    fraction = brentq(BarycentricInterpolator(fractions, values, rng=0), *fractions[[0, -1]], xtol=1e-15)
    y = BarycentricInterpolator(fractions, [point.y for point in points], rng=0)(fraction)
    return build_point(problem, y, before.tangent)
