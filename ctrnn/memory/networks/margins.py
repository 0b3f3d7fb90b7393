"""The stability margins of stored patterns, and how to increase them."""

import numpy as np

from ctrnn.systems.network import Network

_MIN_ROW_SUM = 1e-7  # a unit whose row of |D W| sums to less is saturated or off
_GAIN_FACTOR = 1.25  # for each round, with binary targets
_FEEDBACK_REDUCTION = 0.2  # the fraction of W that each round removes, with grey targets


def compute_margins(net: Network, x: np.ndarray, u: np.ndarray) -> np.ndarray:
    """Return the smallest real part of the eigenvalues of L at each state (K, N) of a memory's network.

    A unit with zero slope contributes the eigenvalue 1 and does not affect the others. That applies to most
    units at a stored pattern, so only the block of the remaining ones is decomposed.
    """
    row_sums, margins = np.abs(net.weights).sum(axis=1), np.empty(len(x))
    for row, slopes in enumerate(net.bind_input(u).compute_coefficients(x)):
        active = np.flatnonzero(slopes * row_sums > _MIN_ROW_SUM)
        loop_gains = np.linalg.eigvals(slopes[active, None] * net.weights[np.ix_(active, active)]).real
        margins[row] = 1 - loop_gains.max(initial=0 if len(active) < net.size else -np.inf)
    return margins


def increase_margins(net: Network, x: np.ndarray, u: np.ndarray, is_grey: bool) -> Network:
    """Return a tanh network with larger margins at its equilibria x for the uncorrupted inputs u.

    A higher gain saturates binary units. Grey equilibria must not move, so part of the feedback is replaced
    by its least-squares fit from the input.
    """
    if not is_grey:
        return scale_drives(net, _GAIN_FACTOR)
    removed = _FEEDBACK_REDUCTION * net.weights
    coefficients = np.linalg.lstsq(np.column_stack([u, np.ones(len(u))]), x @ removed.T)[0]
    return net.replace(
        weights=net.weights - removed,
        input_weights=net.input_weights + coefficients[:-1].T,
        bias=net.bias + coefficients[-1],
    )


def scale_drives(net: Network, gain: float) -> Network:
    """Return the network with its weights, bias and input weights multiplied by `gain`."""
    assert net.input_weights is not None
    return net.replace(
        weights=gain * net.weights, bias=gain * net.bias, input_weights=gain * net.input_weights
    )
