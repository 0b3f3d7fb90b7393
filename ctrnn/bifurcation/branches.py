"""Tracing every connected solution curve once, with branch switching at the points where curves cross."""

import dataclasses
from typing import Protocol

import numpy as np

from ctrnn.bifurcation.predictor_corrector import (
    CORNER_DISTANCE,
    INITIAL_STEP,
    ContinuationPoint,
    ContinuationProblem,
    build_point,
    compute_null_space,
    correct_at_parameter,
    correct_point,
    take_step,
)
from ctrnn.core.arrays import Array

_MERGE_DISTANCE = 1e-6
_SWITCH_NEWTON_STEPS = 30  # convergence is slow beside a branch point
_MIN_DIRECTION_NORM = 1e-3  # a shorter sum of two axes is a cancellation
_MAX_CHORD_DISTANCE = 0.05  # relative to the chord: the limit on turning keeps a curve closer than this
_SWITCH_STEP, _MAX_SWITCH_CORRECTION = 1e-3, 0.05
_MAX_SWITCH_AXES = 8  # at a multiple branch point: limits the number of directions that are tried
_MIN_SEPARATION = 2e-5  # branches that come closer count as crossing
_UNBOUNDED_NORM, _MAX_ASYMPTOTIC_SLOPE = 1e4, 1e-3  # of a branch that tends to infinity at a finite parameter


class BifurcationProblem(ContinuationProblem, Protocol):
    """A continuation problem that classifies the zeros of its test functions."""

    def find_bifurcations(
        self, before: ContinuationPoint, after: ContinuationPoint
    ) -> list[tuple[str, ContinuationPoint]]:
        """Return the kind and the point of each bifurcation between two points. "branch" marks a crossing."""

    def is_accurate_bifurcation(self, point: ContinuationPoint) -> bool:
        """Return whether a located point satisfies the equations and a bifurcation condition."""


class BranchTracer:
    """Traces the curves of one problem.

    Attributes:
        bifurcations: The kind and the point of each bifurcation.
        is_finished: Whether every branch was followed to its end.
    """

    def __init__(self, problem: BifurcationProblem, max_steps: int) -> None:
        self._problem, self._remaining_steps, self.is_finished = problem, max_steps, True
        self.bifurcations: list[tuple[str, ContinuationPoint]] = []
        self._paths: list[Array] = []
        self._branch_points: list[ContinuationPoint] = []

    def trace_component(self, y: Array) -> list[list[ContinuationPoint]]:
        """Return the branch through the solution y and all that connect to it, except known ones."""
        if self._is_traced(y):
            return []
        problem, tangent = self._problem, compute_null_space(self._problem, y)[-1]
        start = build_point(problem, y, tangent * np.copysign(1, tangent[-1]))
        forward = self._trace_curve(start)
        is_closed = len(forward) > 1 and forward[-1] is start
        backward = [] if is_closed else self._trace_curve(build_point(problem, y, -start.tangent))[:0:-1]
        branches = self._record_branch(backward + forward)
        while self._branch_points:
            origin = self._branch_points.pop(0)
            for direction in self._list_switch_directions(origin):
                y = correct_point(
                    problem, origin.y + _SWITCH_STEP * direction, direction, _SWITCH_NEWTON_STEPS
                )
                is_close = y is not None and np.linalg.norm(y - origin.y) < _MAX_SWITCH_CORRECTION
                if is_close and 0 <= y[-1] <= 1 and not self._is_traced(y):
                    points = self._trace_curve(build_point(problem, y, y - origin.y))
                    branches += self._record_branch([origin, *points])
        return branches

    def count_solutions(self, parameter: float) -> int:
        """Return how many solutions the traced branches have at a scaled parameter value."""
        return sum(int(np.diff(path[:, -1] > parameter).sum()) for path in self._paths)

    def _record_branch(self, points: list[ContinuationPoint]) -> list[list[ContinuationPoint]]:
        if len(points) < 2:
            return []
        self._paths.append(np.array([point.y for point in points]))
        return [points]

    def _list_switch_directions(self, origin: ContinuationPoint) -> Array:
        """Return null directions normal to the known branch. Several are projections of the axes."""
        null_space = compute_null_space(self._problem, origin.y)
        transverse = null_space - np.outer(null_space @ origin.tangent, origin.tangent)
        _, values, rows = np.linalg.svd(transverse, full_matrices=False)
        directions = rows[values > 0.5]
        if len(directions) > 1:
            projector = directions.T @ directions
            axes = projector[np.argsort(-np.diag(projector), kind="stable")[:_MAX_SWITCH_AXES]]
            first, second = axes[np.array(np.triu_indices(len(axes), 1))]
            directions = np.vstack([axes, first + second, first - second])
            directions = directions[np.linalg.norm(directions, axis=1) > _MIN_DIRECTION_NORM]
        directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        return np.vstack([directions, -directions])

    def _trace_curve(self, start: ContinuationPoint) -> list[ContinuationPoint]:
        """Step from `start` until the span ends, the curve closes, or it reaches a known branch point."""
        problem, known_count = self._problem, len(self.bifurcations)
        points, point, length = [start], start, INITIAL_STEP
        while not _is_leaving_domain(point):
            self._remaining_steps -= 1
            if self._remaining_steps < 0 or (step := take_step(problem, point, length)) is None:
                self.is_finished = False
                break
            after, length = step
            distance = float(np.linalg.norm(after.y - point.y))
            # Where several kinks meet, the curve may continue on a known branch.
            is_past_corner = len(points) > 1 and np.linalg.norm(point.y - points[-2].y) < CORNER_DISTANCE
            if is_past_corner and distance > _MIN_SEPARATION and self._is_traced(after.y):
                break
            if not 0 <= after.y[-1] <= 1:
                after = self._find_boundary_point(point, after)
            elif len(points) > 3 and self._is_on_arcs(start.y, point.y[None], after.y[None]):
                after = start
            bifurcations = problem.find_bifurcations(point, after)
            # A long step can jump between branches that nearly touch, which resembles a branch point.
            is_accurate = all(problem.is_accurate_bifurcation(located) for _, located in bifurcations)
            if distance > _MIN_SEPARATION and not is_accurate:
                length = distance / 4
                continue
            for kind, located in bifurcations:
                points.append(located)
                gaps = np.array([np.linalg.norm(located.y - other.y) for _, other in self.bifurcations])
                # Two branches agree less well on a point than one branch does with itself.
                tolerances = _MERGE_DISTANCE * np.where(np.arange(len(gaps)) < known_count, 10, 0.1)
                if (gaps > tolerances).all():
                    self.bifurcations.append((kind, located))
                    if kind == "branch":
                        self._branch_points.append(dataclasses.replace(located, tangent=point.tangent))
                elif kind == "branch":
                    return points
            points.append(point := after)
            if point is start:
                break
        return points

    def _find_boundary_point(
        self, inside: ContinuationPoint, outside: ContinuationPoint
    ) -> ContinuationPoint:
        boundary, chord = float(np.clip(outside.y[-1], 0, 1)), outside.y - inside.y
        guess = inside.y + chord * (boundary - inside.y[-1]) / chord[-1]
        y = correct_at_parameter(self._problem, guess, boundary)
        return build_point(self._problem, np.append(guess[:-1], boundary) if y is None else y, inside.tangent)

    def _is_traced(self, y: Array) -> bool:
        return any(self._is_on_arcs(y, path[:-1], path[1:]) for path in self._paths)

    def _is_on_arcs(self, y: Array, starts: Array, ends: Array) -> bool:
        """Return whether the curve between one of these pairs of points passes through y."""
        chords = ends - starts
        lengths = np.linalg.norm(chords, axis=1).clip(np.finfo(float).tiny)
        fractions = (((y - starts) * chords).sum(axis=1) / lengths / lengths).clip(0, 1)
        projections = starts + fractions[:, None] * chords
        distances = np.linalg.norm(projections - y, axis=1)
        if distances.min() < _MERGE_DISTANCE:
            return True
        for index in np.flatnonzero(distances < _MAX_CHORD_DISTANCE * lengths):
            direction = chords[index] / lengths[index]
            guess = projections[index] + direction * (direction @ (y - projections[index]))
            solution = correct_point(self._problem, guess, direction)
            if solution is not None and np.linalg.norm(solution - y) < _MERGE_DISTANCE:
                return True
        return False


def _is_leaving_domain(point: ContinuationPoint) -> bool:
    parameter, slope, norm = point.y[-1], point.tangent[-1], abs(point.y).max()
    is_unbounded = norm > _UNBOUNDED_NORM and abs(slope) * norm < _MAX_ASYMPTOTIC_SLOPE
    return is_unbounded or (parameter <= 0 and slope < 0) or (parameter >= 1 and slope > 0)
