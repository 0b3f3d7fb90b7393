"""The assignment of states to known attractors, by integrating until they are close to one."""

from typing import TYPE_CHECKING

import numpy as np

from ctrnn.analysis.transients import integrate_states
from ctrnn.core.arrays import Array
from ctrnn.core.status import Status
from ctrnn.systems.dynamical_system import DynamicalSystem

if TYPE_CHECKING:
    from ctrnn.analysis.attractor_result import Attractor

# Distances from an equilibrium, relative to the state's magnitude, at which a state counts as converging.
MARGINAL_DISTANCE = 0.02  # the approach to a marginal point is algebraic, so it is not followed further
STABLE_DISTANCE = 1e-3
_ORBIT_DISTANCE = 0.02  # relative to the orbit's extent, in addition to the spacing of its samples
_SPACING_FACTOR = 1.5  # a margin, since that spacing is only estimated
_PROBE_COUNT = 128  # samples of an aperiodic orbit from which that spacing is estimated
_FIRST_DURATION, _MAX_DURATION = 4, 2048  # in units of the time scale
_MAX_MAP_TIME_SCALE = 1e3  # in steps
_MAX_DECAY_TIMES = 10
_MAX_STALLED_DOUBLINGS = 4
_RTOL = 1e-5


def assign_to_attractors(
    flow: DynamicalSystem, x: Array, attractors: "list[Attractor]", scale: Array
) -> Array:
    """Return the index of the attractor that each state (K, N) approaches, or -1."""
    time_scale = flow.tau.max()
    if flow.is_discrete:  # dt may be far shorter than the dynamics, as in an Euler map
        max_rate = max(abs(attractor.lyapunov).max() for attractor in attractors) * time_scale
        time_scale *= round(1 / np.clip(max_rate, 1 / _MAX_MAP_TIME_SCALE, 1))
    decay_rates = [-attractor.lyapunov[0] for attractor in attractors if attractor.status == Status.STABLE]
    max_duration = max(_MAX_DURATION * time_scale, _MAX_DECAY_TIMES / min(decay_rates, default=np.inf))
    labels, duration, stalled_count = match_attractors(attractors, x, scale), _FIRST_DURATION * time_scale, 0
    while duration <= max_duration and (is_pending := labels < 0).any():
        x, is_finished = integrate_states(flow, x, np.where(is_pending, duration, 0.0), _RTOL)
        labels[is_pending] = match_attractors(attractors, x[is_pending], scale)
        # If no further state is assigned, the remainder belong to other attractors.
        has_stalled = (labels[is_pending] < 0).all() and not is_pending.all()
        stalled_count = stalled_count + 1 if has_stalled else 0
        if not is_finished or stalled_count == _MAX_STALLED_DOUBLINGS:
            break
        duration *= 2
    return labels


def match_attractors(attractors: "list[Attractor]", x: Array, scale: Array) -> Array:
    """Return the index of the attractor on which each state lies, within its sampling error, or -1."""
    from scipy.spatial import KDTree

    labels, min_distances, x = np.full(len(x), -1), np.ones(len(x)), x / scale
    for index, attractor in enumerate(attractors):
        orbit = attractor.orbit / scale
        is_periodic = attractor.kind == "cycle" and not attractor.is_invariant_circle
        if len(orbit) == 1 or (is_periodic and attractor.is_discrete):
            rtol = MARGINAL_DISTANCE if attractor.is_neutral else STABLE_DISTANCE
            tolerance = rtol * (1 + abs(orbit).max())
            distances = np.min([abs(x - point).max(axis=1) for point in orbit], axis=0) / tolerance
        else:
            # Any trajectory on the attractor passes the samples as closely as the orbit itself does.
            if is_periodic:
                spacings = np.linalg.norm(np.diff(orbit, axis=0), axis=1)
            else:
                spacings = KDTree(orbit[: -2 * _PROBE_COUNT]).query(orbit[-_PROBE_COUNT:])[0]
            tolerance = _SPACING_FACTOR * spacings.max() + _ORBIT_DISTANCE * np.ptp(orbit, axis=0).max()
            distances = KDTree(orbit).query(x, distance_upper_bound=tolerance)[0] / tolerance
        labels[distances < min_distances], min_distances = index, np.minimum(min_distances, distances)
    return labels
