"""Winner-take-all networks, in which a step costs O(N) and inaccurate steps provably reach the right basin.

Let relu units share one time constant, one self-weight a < 1 and one weight b < min(0, a - 1) between any
two. If unit w has a larger constant than unit j and starts no lower, its drive stays the larger, and so does
its state. The weights are symmetric, so the flow ends at an equilibrium. Both units cannot be active there,
since (1 - a + b)(x_w - x_j) = c_w - c_j would need x_w < x_j. So a state in which w alone is active is the
one that the flow reaches, however small its lead. L is triangular there, with the eigenvalues 1 - a and 1.
"""

from typing import TypeGuard

import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.equilibrium.fast_path import Attempt
from ctrnn.systems.activations import BUILTIN_ACTIVATIONS
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow

_MAX_STEPS = 60  # each widens a lead by the factor a - b
_MAX_SELF_WEIGHT = 0.999  # keeps the eigenvalue 1 - a far from the band that counts as marginal


def is_winner_take_all(flow: DynamicalSystem) -> TypeGuard[NetworkFlow]:
    """Return whether `flow` is such a network."""
    if not isinstance(flow, NetworkFlow) or flow.activation is not BUILTIN_ACTIVATIONS["relu"]:
        return False
    if flow.form != "rate" or len(flow.tau) < 2 or np.ptp(flow.tau):
        return False
    weights = flow.weights.build_matrix()
    self_weight, mutual_weight = weights[0, :2]
    return bool(
        self_weight < _MAX_SELF_WEIGHT
        and mutual_weight < min(0, self_weight - 1)
        and (weights.diagonal() == self_weight).all()
        and np.count_nonzero(weights != mutual_weight) == len(weights)
    )


def solve_winner_take_all(flow: NetworkFlow, start: Array) -> Attempt:
    """Step each pattern until one unit remains active, and solve for that unit's equilibrium."""
    self_weight, mutual_weight = flow.weights.build_matrix()[0, :2]
    winners, step_counts = _find_winners(self_weight, mutual_weight, flow.constant, start)
    rows, state, slopes = np.arange(len(start)), np.zeros(start.shape), np.zeros(start.shape)
    constant, eigenvalue = flow.constant[rows, winners], 1 - self_weight
    state[rows, winners], slopes[rows, winners] = (rate := constant / eigenvalue), 1
    has_max_constant = np.count_nonzero(flow.constant >= constant[:, None], axis=1) == 1
    proved = (step_counts > 0) & (rate > 0) & has_max_constant & (start[rows, winners] == start.max(axis=1))
    residual = abs(self_weight * rate + constant - rate) / np.where(proved, rate, 1)
    columns = residual, proved, proved, step_counts, step_counts, 1 / max(1, eigenvalue), min(1, eigenvalue)
    return Attempt(state, slopes, np.stack(np.broadcast_arrays(*columns), axis=1))


def _find_winners(
    self_weight: float, mutual_weight: float, constant: Array, state: Array
) -> tuple[Array, Array]:
    """Return each pattern's last active unit and its step count, which is 0 if several remain active.

    W x = (a - b) x + b Σx. An Euler step is one tau long, and implicit in Σx, the only stiff mode.
    """
    winners, step_counts = np.zeros((2, len(state)), int)
    rows, gain = np.arange(len(state)), self_weight - mutual_weight
    is_active = constant + gain * state + mutual_weight * state.sum(axis=1, keepdims=True) > 0
    active_count = is_active.sum(axis=1, dtype=np.int32)
    for step_count in range(1, _MAX_STEPS + 1):
        state = gain * state
        state += constant
        total = np.einsum("kn,kn->k", state, is_active)
        state += (mutual_weight * total / (1 - mutual_weight * active_count))[:, None]
        is_active = state > 0
        state *= is_active
        previous_count, active_count = active_count, is_active.sum(axis=1, dtype=np.int32)
        if (pending := (previous_count > 1) | (active_count > 1)).all():
            continue
        winners[rows[~pending]], step_counts[rows[~pending]] = state[~pending].argmax(axis=1), step_count
        rows, constant, state, is_active, active_count = (
            array[pending] for array in (rows, constant, state, is_active, active_count)
        )
        if not len(rows):
            break
    return winners, step_counts
