"""The stability of states, on every side of a kink. Eager and traced callers run the same code."""

from typing import NamedTuple

import numpy as np

from ctrnn.core.arrays import Array, get_namespace
from ctrnn.core.control_flow import run_while_loop
from ctrnn.core.status import Status
from ctrnn.execution.interrupts import guard_linear_algebra
from ctrnn.spectrum.classification import classify_matrix, compute_max_euler_step
from ctrnn.spectrum.kinks import find_kinks, list_sides
from ctrnn.systems.dynamical_system import DynamicalSystem


class Classification(NamedTuple):
    """The status and the largest stable Euler step over all sides of a state, and its least stable side."""

    status: Array
    max_euler_step: Array
    coefficients: Array
    min_decay_rate: Array


@guard_linear_algebra
def classify_state(flow: DynamicalSystem, state: Array, floor: Array) -> Classification:
    """Classify one state (N,), concrete or traced. `floor` is from `compute_scale_floor`.

    It is UNSTABLE if any tested side is, and STABLE only if all are and the test is conclusive.
    """
    xp, sides = get_namespace(state), list_sides(flow, state, floor)

    def include_side(carry: tuple[Array, Classification]) -> tuple[Array, Classification]:
        index, current = carry
        coefficients = sides.compute_coefficients(index)
        status, decay_rates = classify_matrix(flow, flow.build_linearization(coefficients).build_matrix())
        is_less_stable = decay_rates.real.min() < current.min_decay_rate
        keeps_status = (status == Status.STABLE) | (current.status == Status.UNSTABLE)
        return index + 1, Classification(
            xp.where(keeps_status, current.status, status),
            xp.minimum(current.max_euler_step, compute_max_euler_step(decay_rates)),
            xp.where(is_less_stable, coefficients, current.coefficients),
            xp.minimum(current.min_decay_rate, decay_rates.real.min()),
        )

    status = xp.where(sides.is_conclusive, int(Status.STABLE), int(Status.MARGINAL)).astype("int32")
    infinity = xp.asarray(np.inf, state.dtype)
    first = 0, Classification(status, infinity, state, infinity)
    result = run_while_loop(lambda carry: carry[0] < sides.count, include_side, first)[1]
    return result._replace(max_euler_step=xp.where(result.status == Status.STABLE, result.max_euler_step, 0))


def classify_states(flow: DynamicalSystem, states: Array, floor: Array) -> tuple[Array, Array]:
    """Classify a concrete batch (K, N) whose flow has one constant for each state.

    Returns:
        The status of each state, and its smallest decay rate in units of 1 / max(tau).
    """
    status, decay_rates = classify_matrix(flow, flow.linearize_residual(states).build_matrix())
    margins = decay_rates.real.min(axis=-1)
    for row in np.flatnonzero(find_kinks(flow, states, floor)):
        result = classify_state(flow.select_patterns(row), states[row], floor[row])
        status[row], margins[row] = result.status, result.min_decay_rate
    return status, margins * flow.tau.max()
