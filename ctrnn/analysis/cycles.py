"""Periodic orbits of flows and maps: a near return of a trajectory, refined by single shooting.

Newton's method acts in the span of the tangent frame, and the contraction of the dynamics corrects the other
directions (the Newton-Picard method: Lust, Roose, Spence and Champneys, 1998).
"""

import dataclasses

import numpy as np

from ctrnn.analysis.variational import SAMPLE_COUNT, OrbitSegment, VariationalIntegrator
from ctrnn.core.arrays import Array
from ctrnn.linalg.newton import run_newton

# These distances are relative to the extent of the orbit.
_MAX_CANDIDATE_DISTANCE = 2e-3  # of a return from which shooting starts
_MAX_SUBPERIOD_DISTANCE = 1e-5  # of a return that shows the period to be a multiple of the true one
_MAX_CLOSED_DISTANCE = 1e-6  # rejects an orbit that has shrunk to an equilibrium
_MAX_CORRECTION = 0.05  # further from the trajectory lies another orbit
_INTEGRATION_TOLERANCE = 1e-12
_CLOSURE_TOLERANCE = 2e-10  # relative to the state: above the integration error of one period
_MAX_SHOOTING_STEPS, _UNCHECKED_STEPS = 25, 3  # the frame needs a few periods to converge
_MAX_CONTRACTION = 0.9  # of the residual in one step
_MAX_PERIOD_CHANGE = 0.1  # relative, in one step
_MAX_SUBPERIOD_RATIO = 0.75  # a true subperiod has at most 1/2, and the period itself about 1
_SINGULAR_RCOND = 1e-8  # a family of cycles makes the shooting matrix singular
_MAX_FRAME_PERIODS, _FRAME_TOLERANCE = 12, 1e-12
_MAX_MULTIPLIER = 1 + 1e-5  # allows for the error of the trivial multiplier
_MIN_RESOLVED_MULTIPLIER = 1e-6  # smaller ones are lost to rounding in the monodromy matrix


@dataclasses.dataclass(frozen=True)
class PeriodicOrbit:
    """One period of a closed orbit, with its Floquet multipliers and exponents by decreasing modulus."""

    segment: OrbitSegment
    multipliers: Array
    exponents: Array


def find_periodic_orbit(integrator: VariationalIntegrator, segment: OrbitSegment) -> PeriodicOrbit | None:
    """Return the attracting or neutral periodic orbit that `segment` has nearly reached, if any."""
    if integrator.flow.is_discrete:
        unit_step_segment = integrator.integrate_segment(
            segment.x[-1], segment.frame, SAMPLE_COUNT, 1, track_factor=False
        )
        if unit_step_segment is None:
            return None
        segment, start = unit_step_segment, 0
    else:
        # Where the motion is slow the samples are dense, even on a relaxation oscillation.
        window = slice(len(segment.x) // 8, len(segment.x) // 2)
        speeds = np.linalg.norm(integrator.compute_velocity(segment.x[window]), axis=1)
        start = window.start + int(np.argsort(speeds)[len(speeds) // 4])
    for period in _find_return_times(integrator, segment, start, _MAX_CANDIDATE_DISTANCE)[:2]:
        if (orbit := _shoot_orbit(integrator, segment.x[start], segment.frame, period)) is None:
            continue
        # With a negative multiplier, the first near return comes after two periods.
        subperiods = _find_return_times(integrator, orbit.segment, 0, _MAX_SUBPERIOD_DISTANCE)
        if subperiods.size and subperiods[0] < _MAX_SUBPERIOD_RATIO * period:
            return _shoot_orbit(integrator, orbit.segment.x[0], orbit.segment.frame, subperiods[0])
        return orbit
    return None


def _find_return_times(
    integrator: VariationalIntegrator, segment: OrbitSegment, start: int, max_distance: float
) -> Array:
    """Return the delays after which the trajectory passes its sample `start` again."""
    from scipy.interpolate import CubicHermiteSpline

    offsets, times = segment.x[start:] - segment.x[start], segment.times[start:] - segment.times[start]
    if integrator.flow.is_discrete:
        times, offsets = times[2:], offsets[2:]
    else:
        # The Poincaré section passes through the sample, normal to the velocity there.
        velocities = integrator.compute_velocity(segment.x[start:])
        section = CubicHermiteSpline(times, offsets @ velocities[0], velocities @ velocities[0])
        crossings = section.roots(extrapolate=False)
        crossings = crossings[(crossings > times[1]) & (section(crossings, 1) > 0)]
        times, offsets = crossings, CubicHermiteSpline(times, offsets, velocities)(crossings)
    return times[abs(offsets).max(axis=1) < max_distance * segment.extent]


def _shoot_orbit(
    integrator: VariationalIntegrator, start: Array, frame: Array, period: float
) -> PeriodicOrbit | None:
    """Close the orbit through `start`. Return None if that fails, or if the orbit repels."""
    problem = _ShootingProblem(integrator, start, frame)
    run_newton(
        problem.compute_residual,
        problem.compute_step,
        np.append(start, period),
        compute_norm=lambda step, _: abs(step).max(),
        tolerance=0.0,
        max_steps=_MAX_SHOOTING_STEPS,
    )
    return _compute_floquet_spectrum(integrator, problem.segments[-1]) if problem.is_closed else None


class _ShootingProblem:
    """x(period) - x(0) = 0 in the unknowns y = (x(0), period). Each segment passes its frame to the next."""

    def __init__(self, integrator: VariationalIntegrator, start: Array, frame: Array) -> None:
        self._integrator, self._start, self._frames = integrator, start, [frame]
        self._residual_norms: list[float] = []
        self.segments: list[OrbitSegment] = []
        self.is_closed = False

    def compute_residual(self, y: Array) -> Array:
        segment = self._integrator.integrate_segment(
            y[:-1], self._frames[-1], y[-1], _INTEGRATION_TOLERANCE, track_factor=True
        )
        if segment is None:
            return y[:-1] * np.nan
        self.segments.append(segment)
        self._frames.append(segment.frame)
        return segment.x[-1] - y[:-1]

    def compute_step(self, y: Array, residual: Array) -> Array:
        """Return the Newton-Picard step. It is zero if the orbit is closed, and NaN to abort."""
        x, period, norm, norms = y[:-1], y[-1], abs(residual).max(), self._residual_norms
        if not np.isfinite(norm):
            return y * np.nan
        segment, frame = self.segments[-1], self._frames[-2]
        if norms and norm < _CLOSURE_TOLERANCE * (self._integrator.scale + abs(x).max()):
            self.is_closed = norm < _MAX_CLOSED_DISTANCE * segment.extent
            return 0 * y
        has_stalled = len(norms) >= _UNCHECKED_STEPS and norm > _MAX_CONTRACTION * norms[-1]
        if has_stalled or abs(x - self._start).max() > _MAX_CORRECTION * segment.extent:
            return y * np.nan
        norms.append(norm)

        # A flow's period is an unknown, with the phase condition that the step is normal to the velocity.
        width, velocity = len(frame), self._integrator.compute_velocity(segment.x[-1])
        speed = np.inf if self._integrator.flow.is_discrete else np.linalg.norm(velocity)
        direction, monodromy = frame @ velocity / speed, frame @ segment.frame.T @ segment.factor
        bordered = np.block([[np.eye(width) - monodromy, -direction[:, None]], [direction, 0]])
        if not np.isfinite(bordered).all():
            return y * np.nan
        solution = np.linalg.lstsq(bordered, np.append(frame @ residual, 0), rcond=_SINGULAR_RCOND)[0]
        delay = solution[-1] / speed
        step = np.append(residual + delay * velocity + segment.factor @ solution[:-1] @ segment.frame, delay)
        self.is_closed = not step.any() and segment.extent > 0  # an orbit of a map can close exactly
        return step if abs(delay) < _MAX_PERIOD_CHANGE * (period + delay) else y * np.nan


def _compute_floquet_spectrum(
    integrator: VariationalIntegrator, segment: OrbitSegment
) -> PeriodicOrbit | None:
    """Repeat the period until the frame spans an invariant subspace. Return None if the orbit repels."""
    period = segment.times[-1]
    for _ in range(_MAX_FRAME_PERIODS):
        frame = segment.frame
        repeat = integrator.integrate_segment(
            segment.x[0], frame, period, _INTEGRATION_TOLERANCE, track_factor=True
        )
        segment = repeat or segment
        overlap = frame @ segment.frame.T
        if abs(overlap @ overlap.T - np.eye(len(frame))).max() < _FRAME_TOLERANCE:
            break
    multipliers = np.linalg.eigvals(overlap @ segment.factor) + 0j
    multipliers = multipliers[np.argsort(-abs(multipliers), kind="stable")]
    if abs(multipliers[0]) > _MAX_MULTIPLIER:
        return None
    is_resolved = abs(multipliers) > _MIN_RESOLVED_MULTIPLIER
    log_growth = np.sort(segment.log_growth[-1])[::-1]
    logs = np.where(is_resolved, np.log(abs(multipliers).clip(_MIN_RESOLVED_MULTIPLIER)), log_growth)
    multipliers = np.where(is_resolved, multipliers, np.sign(np.diag(overlap)) * np.exp(logs))
    return PeriodicOrbit(segment, multipliers, logs / period)
