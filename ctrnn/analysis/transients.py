"""Integration through the initial transient, to separate the starts that converge from those that move on.

`relax` alone would spend most of its time on confirming that the latter oscillate.
"""

import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.precision import use_float64
from ctrnn.core.status import Status
from ctrnn.equilibrium import relax
from ctrnn.solvers import advance_states
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow
from ctrnn.systems.scales import compute_relative_residual
from ctrnn.systems.system import System, bind_concrete_input

EQUILIBRIUM_STATUSES = (Status.STABLE, Status.UNSTABLE, Status.MARGINAL)
DIVERGED_MAGNITUDE = 1e30  # beyond any transient, and its square is finite
_WINDOW_LENGTHS = (8, 8, 16, 32, 64)  # in units of max(tau)
_RELAX_RESIDUAL = 1e-4  # below it a state is passed to `relax`
_MAX_NONSTIFF_RATE = 100  # the fastest rate that the weights allow, times max(tau)
_MAX_OPERATIONS = 2e9
_MIN_STEPS, _MAX_STEPS = 200, 100_000


def compute_step_limit(x: Array, max_operations: float = _MAX_OPERATIONS) -> int:
    """Return how many solver steps each of the states (K, N) may take."""
    return int(np.clip(max_operations / (x.size * (100 + x.shape[1] / 2)), _MIN_STEPS, _MAX_STEPS))


def integrate_states(flow: DynamicalSystem, x: Array, durations: Array, rtol: float) -> tuple[Array, bool]:
    """Return the states after `durations`, clipped to DIVERGED_MAGNITUDE, and whether the steps sufficed."""
    solver = "auto"
    if isinstance(flow, NetworkFlow):
        # Near an equilibrium "auto" switches to an implicit method, which costs more over such short runs.
        gains = getattr(flow.activation, "max_slope", 1) * flow.weights.compute_row_norms(1)
        if ((1 + gains) / flow.tau).max() * flow.tau.max() < _MAX_NONSTIFF_RATE:
            solver = "explicit"
    max_steps, atol = compute_step_limit(x), rtol / 100 * flow.compute_scale_floor(x)
    with use_float64():
        run = advance_states(flow, x, durations, solver=solver, rtol=rtol, atol=atol, max_steps=max_steps)
    rounding = flow.is_discrete * flow.tau[0]  # a map takes whole steps
    is_finished = bool(((run.elapsed + rounding >= durations) | run.overflowed).all())
    states = np.nan_to_num(run.x, nan=DIVERGED_MAGNITUDE)
    return states.clip(-DIVERGED_MAGNITUDE, DIVERGED_MAGNITUDE), is_finished


def integrate_transient(net: System, starts: Array, rtol: float) -> tuple[Array, Array]:
    """Return the states and statuses after the transient. Those that are still moving are UNFINISHED."""
    flow, x = bind_concrete_input(net), starts
    floor = flow.compute_scale_floor(starts)
    for length in (*_WINDOW_LENGTHS, 0):
        has_diverged = abs(x).max(axis=1) >= DIVERGED_MAGNITUDE
        is_slow = (compute_relative_residual(flow, x, floor) <= _RELAX_RESIDUAL) & ~has_diverged
        is_active = ~(is_slow | has_diverged)
        if not length or not is_active.any():
            break
        x = integrate_states(flow, x, is_active * (length * flow.tau.max()), rtol)[0]
    x, status = x.copy(), np.where(has_diverged, Status.DIVERGED, Status.UNFINISHED)
    if is_slow.any():
        relaxation = relax(net, x0=x[is_slow], throw=False)
        x[is_slow], status[is_slow] = relaxation.x, relaxation.status
    return x, status
