"""The check that each run ends in the same basin of attraction as the reference solution."""

import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.status import Status
from ctrnn.equilibrium import relax
from ctrnn.reports.comparison.problem import BenchmarkProblem
from ctrnn.reports.comparison.results import Measurement
from ctrnn.solvers import simulate
from ctrnn.spectrum import stability
from ctrnn.systems.system import bind_concrete_input

SAME, UNDECIDED, DIFFERENT, UNSTABLE_POINT = "same", "undecided", "different", "unstable point"
_SEVERITY_ORDER = [SAME, UNDECIDED, DIFFERENT, UNSTABLE_POINT]
_MAX_CHECKED_PATTERNS = 8  # for each run: those with the largest final error
# Relative to the state scale: a final error that needs no check, the distance within which two equilibria
# are equal, and the residual below which a final state counts as an equilibrium.
_NEGLIGIBLE_ERROR, _EQUILIBRIUM_RTOL, _RESIDUAL_RTOL = 1e-9, 1e-4, 1e-5
# Two oscillations are equal if the ranges of their variables agree to this fraction of the widest range.
_RANGE_RTOL = 0.25
# Either range may agree: samples hit the narrow spikes of a relaxation oscillator only by chance.
_RANGE_QUANTILES = ((0, 1), (0.05, 0.95))
_RANGE_DURATION = 400  # in units of the largest time constant
_RANGE_SAMPLE_COUNT, _RANGE_SOLVER_RTOL = 256, 1e-5


def classify_final_states(
    problem: BenchmarkProblem, reference: Array, measurements: list[Measurement]
) -> list[str]:
    """Set each measurement's `attractor` by relaxing its final states under the final input.

    Returns the status of the relaxation from each of the final states `reference` (K, N).
    """
    count = len(reference)
    checked_runs, patterns, states = [], [*range(count)], [*reference]
    for measurement in measurements:
        if measurement.final_states is None:
            continue
        measurement.attractor = SAME
        errors = problem.compute_errors(measurement.final_states, reference)
        for pattern in np.argsort(-errors)[:_MAX_CHECKED_PATTERNS]:
            if errors[pattern] > _NEGLIGIBLE_ERROR:
                checked_runs.append(measurement)
                patterns.append(pattern)
                states.append(measurement.final_states[pattern])
    labels, status = _compare_attractors(problem, np.array(states), np.array(patterns))
    for measurement, label in zip(checked_runs, labels[count:], strict=True):
        measurement.attractor = max(measurement.attractor or SAME, str(label), key=_SEVERITY_ORDER.index)
    return [Status(code).name for code in status[:count]]


def _compare_attractors(problem: BenchmarkProblem, states: Array, patterns: Array) -> tuple[Array, Array]:
    """Return a label and a status for each state. The reference of row i is row `patterns[i]`."""
    system, u = problem.system, problem.evaluate_inputs(problem.times[-1])[patterns]
    flow, relaxed = bind_concrete_input(system, u), relax(system, u=u, x0=states, throw=False)
    status = np.asarray(relaxed.status)
    is_close = problem.compute_errors(relaxed.x, relaxed.x[patterns]) < _EQUILIBRIUM_RTOL
    is_same = (status == status[patterns]) & (is_close | (status == Status.DIVERGED))
    is_oscillating = (status == Status.OSCILLATING) & (status[patterns] == Status.OSCILLATING)
    if is_oscillating.any():
        # The period of a relaxation oscillator can be far longer than its time constants.
        duration = max(_RANGE_DURATION * flow.tau.max(), problem.duration)
        ranges = np.zeros((len(states), len(_RANGE_QUANTILES), 2, system.size))
        ranges[is_oscillating] = _measure_ranges(
            problem, u[is_oscillating], relaxed.x[is_oscillating], duration
        )
        tolerances = _RANGE_RTOL * np.ptp(ranges, axis=2).max(axis=2)[patterns]
        has_same_range = (np.abs(ranges - ranges[patterns]).max(axis=(2, 3)) <= tolerances).any(axis=1)
        is_same[is_oscillating] = has_same_range[is_oscillating]
    is_inconclusive = np.isin(status, [Status.UNFINISHED, Status.MARGINAL])
    conditions = [is_same, is_inconclusive | is_inconclusive[patterns]]
    labels = np.select(conditions, [SAME, UNDECIDED], DIFFERENT).astype(object)

    # Relaxation leaves an unstable equilibrium to which a solver has converged, so test the final states.
    is_equilibrium = np.abs(flow.compute_residual(states)).max(axis=1) < _RESIDUAL_RTOL * problem.state_scale
    has_error = problem.compute_errors(states, states[patterns]) > _EQUILIBRIUM_RTOL
    is_stable = (problem.compute_errors(states, relaxed.x) <= _EQUILIBRIUM_RTOL) & (status == Status.STABLE)
    if (rows := np.flatnonzero(is_equilibrium & has_error & ~is_stable)).size:
        labels[rows[stability(system, states[rows], u=u[rows]).status == Status.UNSTABLE]] = UNSTABLE_POINT
    return labels, status


def _measure_ranges(problem: BenchmarkProblem, u: Array, x0: Array, duration: float) -> Array:
    """Return the `_RANGE_QUANTILES` (K, 2, 2, N) of each variable on a limit cycle or chaotic attractor."""
    times = duration * np.linspace(0, 1, _RANGE_SAMPLE_COUNT) ** 0.5  # nonuniform, to avoid aliasing
    states = simulate(problem.system, times, x0=x0, u=u, rtol=_RANGE_SOLVER_RTOL, throw=False).x[:, 1:]
    return np.moveaxis(np.quantile(states, _RANGE_QUANTILES, axis=1), 2, 0)
