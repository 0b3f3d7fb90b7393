"""The classification of a trajectory that is still moving after its transient.

Segments are integrated with their tangent frame. Each time that the run has grown by half, it is tested for a
periodic orbit and then classified by its Lyapunov exponents. Times are in units of max(tau).
"""

import dataclasses

import numpy as np

from ctrnn.analysis.attractor_result import Attractor, describe_equilibrium, describe_failure
from ctrnn.analysis.basin_assignment import MARGINAL_DISTANCE, STABLE_DISTANCE
from ctrnn.analysis.cycles import PeriodicOrbit, find_periodic_orbit
from ctrnn.analysis.root_problems import find_nearby_equilibrium
from ctrnn.analysis.rotation import compute_bump_window, estimate_rotation_frequency
from ctrnn.analysis.state_space import is_bounded
from ctrnn.analysis.transients import (
    DIVERGED_MAGNITUDE,
    EQUILIBRIUM_STATUSES,
    compute_step_limit,
    integrate_states,
)
from ctrnn.analysis.variational import SAMPLE_COUNT, OrbitSegment, VariationalIntegrator
from ctrnn.core.arrays import Array
from ctrnn.core.status import Status
from ctrnn.equilibrium import relax
from ctrnn.spectrum import Stability
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow
from ctrnn.systems.system import System, bind_concrete_input

MAX_SMALL_SIZE = 16  # up to this many variables, all exponents are measured, and at the tighter tolerance
_SMALL_TOLERANCE, _LARGE_TOLERANCE = 1e-8, 1e-6
_FIRST_DURATION = 10.0
_MAX_DURATION = 1e7  # ten lifetimes of the slowest mode that is not marginal
_OSCILLATIONS_PER_SEGMENT = 24  # within a factor of 2: about forty samples for each
_MAX_DURATION_CHANGES, _DURATION_FACTOR_RANGE = 12, (0.05, 8)
_TEST_GROWTH = 1.5  # of the run between tests, which keeps their total cost proportional to its length
_RELAX_BUDGET_FRACTION = 1 / 40

_STATIONARY_DISTANCE = 1e-5  # relative to the state's magnitude: above the integration error
_MIN_APPROACH_DURATION = 50  # a shorter segment is small on any orbit
_MAX_APPROACH_RATIO = 0.8  # of the final to the initial distance: a neutral cycle keeps its distance

_MIN_DRIFT_DURATION, _MIN_DRIFT_DISTANCE = 1e5, 100
_MIN_DRIFT_SPEED_RATIO = 0.9999  # of the halves of a segment: any leak that is not marginal falls below it

_BATCH_COUNT = 16  # for the standard error, by batch means
_MIN_LOG_STRETCH = 20  # in each half of a run: far more than a regular orbit or a transient produces
_MIN_STANDARD_ERRORS = 4
_MAX_CHAOTIC_GROWTH = 10  # between the halves of a run; an unstable spiral stretches too, but grows
_NETWORK_EXPONENT_RTOL, _EQUATION_EXPONENT_RTOL = 0.02, 0.004  # the target standard error in chaos
_REFINEMENT_BUDGET_FRACTION = 0.2  # how much of the budget that target may use
_ZERO_EXPONENT = 2e-6  # relative to the angular frequency
_MIN_QUASIPERIODIC_SEGMENTS, _MAX_EXTENT_CHANGE = 8, 0.02
_NEUTRAL_MULTIPLIER = 1 - 1e-6
_ESCAPE_PERTURBATION = 1e-12  # relative: well above rounding error
_ORBIT_SEGMENT_COUNT = 4  # how many segments the result keeps


def describe_status(flow: DynamicalSystem, x: Array, status: int) -> Attractor | None:
    """Return the result that a status of `relax` implies, if it implies one."""
    if status == Status.DIVERGED:
        return describe_failure("diverged", x)
    return describe_equilibrium(flow, x, status) if status in EQUILIBRIUM_STATUSES else None


def classify_motion(
    net: System, x: Array, exponent_count: int, seed: int, max_operations: float, scale: float
) -> Attractor:
    """Return the attractor that the moving state x reaches, in a system from `normalize_system`."""
    flow = bind_concrete_input(net)
    result = _integrate_until_classified(
        VariationalIntegrator(flow, exponent_count, max_operations, scale), x, seed
    )
    if result.kind == "undecided":  # `relax` has the stiff methods for a slow approach or escape
        max_steps = compute_step_limit(x[None], _RELAX_BUDGET_FRACTION * max_operations)
        relaxation = relax(net, x0=result.x, throw=False, max_steps=max_steps)
        # Far along a drift the motion is small relative to the state, and resembles a marginal equilibrium.
        is_valid = relaxation.status != Status.MARGINAL or _is_near_equilibrium(flow, relaxation.x, scale)
        if is_valid and (final := describe_status(flow, relaxation.x, relaxation.status)):
            return final
    if result.kind == "equilibrium":
        return result
    time_unit = float(flow.tau.max())
    return dataclasses.replace(
        result,
        lyapunov=result.lyapunov / time_unit,
        uncertainty=result.uncertainty / time_unit,
        times=result.times * time_unit,
        period=result.period and result.period * time_unit,
        is_discrete=flow.is_discrete,
    )


def _is_near_equilibrium(flow: DynamicalSystem, x: Array, scale: float) -> bool:
    root = find_nearby_equilibrium(flow, x)
    return root is not None and abs(root - x).max() < MARGINAL_DISTANCE * (scale + abs(x).max())


def _integrate_until_classified(integrator: VariationalIntegrator, start: Array, seed: int) -> Attractor:
    flow, segments = integrator.flow, list[OrbitSegment]()
    min_operations = (1 - _REFINEMENT_BUDGET_FRACTION) * integrator.remaining_operations
    exponent_rtol = _NETWORK_EXPONENT_RTOL if isinstance(flow, NetworkFlow) else _EQUATION_EXPONENT_RTOL
    tolerance = _SMALL_TOLERANCE if len(start) <= MAX_SMALL_SIZE else _LARGE_TOLERANCE
    frame = np.linalg.qr(np.random.default_rng(seed).standard_normal((len(start), integrator.width)))[0].T
    x, result, tested_count, change_count = start, describe_failure("undecided", start), 0, 0
    duration, is_perturbed = SAMPLE_COUNT if flow.is_discrete else _FIRST_DURATION, False
    while segment := integrator.integrate_segment(x, frame, duration, tolerance, track_factor=False):
        x, frame = segment.x[-1], segment.frame
        if abs(x).max() >= DIVERGED_MAGNITUDE or _is_drifting(flow, segment, start, integrator.scale):
            return describe_failure("diverged", x)
        if equilibrium := _find_limit_equilibrium(flow, segment, start, integrator.scale):
            return equilibrium
        if not segments and (new_duration := _adapt_duration(flow, segment)):
            change_count += 1
            if change_count < _MAX_DURATION_CHANGES:
                duration = new_duration
                continue
        if duration >= _MAX_DURATION and len(segments) == _BATCH_COUNT and segment.count_oscillations() < 1:
            break
        segments.append(segment)
        if len(segments) < _TEST_GROWTH * tested_count:
            continue
        tested_count = len(segments)
        if orbit := find_periodic_orbit(integrator, segment):
            return _describe_periodic_orbit(orbit, flow.is_discrete)
        result = _classify_by_exponents(segments[len(segments) // 4 :], flow.is_discrete)
        if result.kind == "chaos" and (segment.x[:-1] == x).all(axis=1).any():
            # An exact repeat shows an unstable periodic orbit, which rounding errors do not leave.
            x = x + _ESCAPE_PERTURBATION * (integrator.scale + abs(x).max()) * frame[0]
            result = describe_failure("undecided", x)
            if is_perturbed:
                break
            segments, tested_count, is_perturbed = [], 0, True
            continue
        is_precise = result.uncertainty[0] < exponent_rtol * result.lyapunov[0]
        is_final = result.kind != "chaos" or is_precise or integrator.remaining_operations < min_operations
        if result.kind != "undecided" and is_final:
            break
    if segment is None and flow.is_discrete and integrator.remaining_operations > 0:
        # Either the state or only its tangent frame has overflowed within the segment.
        (x,) = integrate_states(flow, x[None], duration * flow.tau[:1], tolerance)[0]
        if abs(x).max() >= DIVERGED_MAGNITUDE:
            return describe_failure("diverged", x)
    return result


def _adapt_duration(flow: DynamicalSystem, segment: OrbitSegment) -> float | None:
    """Return a duration that suits the frequency of the motion, or None if that of `segment` does."""
    oscillation_count, duration = segment.count_oscillations(), segment.times[-1]
    if _OSCILLATIONS_PER_SEGMENT / 2 <= oscillation_count <= 2 * _OSCILLATIONS_PER_SEGMENT:
        return None
    factor = np.clip(_OSCILLATIONS_PER_SEGMENT / max(oscillation_count, 1), *_DURATION_FACTOR_RANGE)
    new_duration = min(duration * factor, _MAX_DURATION)
    if not flow.is_discrete:
        return new_duration
    new_duration = SAMPLE_COUNT * np.ceil(new_duration / SAMPLE_COUNT)
    return None if new_duration == duration else new_duration


def _is_drifting(flow: DynamicalSystem, segment: OrbitSegment, start: Array, scale: float) -> bool:
    """Return whether the state has moved far without slowing or turning, as an integrator's does."""
    early, late = np.linalg.norm(np.diff(segment.x[:: SAMPLE_COUNT // 2], axis=0), axis=1)
    forcing = abs(flow.constant).max(initial=0)
    return (
        segment.times[-1] > _MIN_DRIFT_DURATION
        and late > _MIN_DRIFT_DISTANCE * (scale + abs(start).max() + forcing)
        and late > _MIN_DRIFT_SPEED_RATIO * early
        and segment.count_oscillations() < 1
        and not is_bounded(flow)
    )


def _find_limit_equilibrium(
    flow: DynamicalSystem, segment: OrbitSegment, start: Array, scale: float
) -> Attractor | None:
    """Return the stable equilibrium that `segment` has reached, or the marginal one that it approaches."""
    tail, magnitude = segment.x[SAMPLE_COUNT // 2 :], scale + abs(segment.x[-1]).max()
    is_long = segment.times[-1] > _MIN_APPROACH_DURATION
    if np.ptp(tail, axis=0).max() > (2 * MARGINAL_DISTANCE if is_long else _STATIONARY_DISTANCE) * magnitude:
        return None
    if (x := find_nearby_equilibrium(flow, tail.mean(axis=0))) is None:
        return None
    earlier_distance, distance = (abs(half - x).max() for half in np.array_split(tail, 2))
    is_approaching = distance < min(
        MARGINAL_DISTANCE * magnitude, earlier_distance, _MAX_APPROACH_RATIO * abs(start - x).max()
    )
    if not (is_approaching or distance < _STATIONARY_DISTANCE * magnitude):
        return None
    status = Stability.from_states(flow, x).status
    has_converged = status == Status.STABLE and distance < STABLE_DISTANCE * magnitude
    if has_converged or (status == Status.MARGINAL and is_approaching):
        return describe_equilibrium(flow, x, status)
    return None


def _describe_periodic_orbit(orbit: PeriodicOrbit, is_discrete: bool) -> Attractor:
    # A flow has one trivial multiplier, and the deviation of its exponent from zero measures the error.
    errors = np.full(len(orbit.exponents), 0.0 if is_discrete else abs(orbit.exponents).min())
    nontrivial = orbit.multipliers[0 if is_discrete else 1 :]
    times = orbit.segment.times
    return Attractor(
        "cycle",
        orbit.exponents,
        errors,
        times,
        orbit.segment.x,
        float(times[-1]),
        orbit.multipliers,
        is_neutral=bool((abs(nontrivial) > _NEUTRAL_MULTIPLIER).any()),
    )


def _classify_by_exponents(segments: list[OrbitSegment], is_discrete: bool) -> Attractor:
    """Classify a motion that does not close as chaos, a torus, a map's invariant circle or undecided."""
    interval = segments[0].times[1]
    rates = np.concatenate([np.diff(segment.log_growth, axis=0) for segment in segments]) / interval
    rates = rates[:, np.argsort(-rates.mean(axis=0))]
    path = np.concatenate([segment.x[1:] for segment in segments])
    orbit = path[-_ORBIT_SEGMENT_COUNT * SAMPLE_COUNT :].copy()
    times, means = interval * np.arange(len(orbit)), rates.mean(axis=0)
    batch_means = rates.reshape(_BATCH_COUNT, -1, len(means)).mean(axis=1)
    errors = batch_means.std(axis=0, ddof=1) / _BATCH_COUNT**0.5
    log_stretch = min(half[:, 0].sum() for half in np.split(rates, 2)) * interval
    early_magnitude, late_magnitude = (abs(half).max() for half in np.split(path, 2))
    if (
        log_stretch > _MIN_LOG_STRETCH
        and means[0] > _MIN_STANDARD_ERRORS * errors[0]
        and late_magnitude < _MAX_CHAOTIC_GROWTH * early_magnitude
    ):
        return Attractor("chaos", means, errors, times, orbit)

    early, late = (np.average(half, 0, compute_bump_window(len(half))) for half in np.split(rates, 2))
    angular_frequency = 2 * np.pi * segments[-1].count_oscillations() / segments[-1].times[-1]
    is_zero = np.maximum(abs(early), abs(late)) < _ZERO_EXPONENT * angular_frequency
    early_extent, late_extent = (np.ptp(part, axis=0).max() for part in (path[: len(orbit)], orbit))
    is_stationary = abs(late_extent - early_extent) < _MAX_EXTENT_CHANGE * early_extent
    zero_count = 1 if is_discrete else 2  # a flow also has the zero exponent along its trajectory
    is_quasiperiodic = is_zero[:zero_count].all() and (is_discrete or orbit.shape[1] > 2)
    if len(segments) < _MIN_QUASIPERIODIC_SEGMENTS or not (is_quasiperiodic and is_stationary):
        return Attractor("undecided", means, errors, times, orbit)
    order = np.argsort(-late)
    errors = abs(late - early)[order] + abs(late[:zero_count]).max()
    torus = Attractor("torus", late[order], errors, times, orbit)
    if not is_discrete or not (frequency := estimate_rotation_frequency(orbit)):
        return torus
    return dataclasses.replace(
        torus,
        kind="cycle",
        period=float(interval / frequency),
        multipliers=np.exp(torus.lyapunov * interval / frequency) + 0j,
        is_neutral=bool(is_zero[1:].any()),
        is_invariant_circle=True,
    )
