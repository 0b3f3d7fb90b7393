"""The energy of a symmetric network (Hopfield, 1984).

Let P W be symmetric for a positive diagonal P, let F be the antiderivative of a non-decreasing f, and G its
convex conjugate, so that G(f(a)) = a f(a) - F(a). For the rates r, the energy is

    E = -½ rᵀ P W r - cᵀ P r + Σ p G(r).

Its derivative is a sum over units of -(p / tau) times two differences of the same sign, in either form.
"""

from typing import Any

import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.validation import get_batch_size
from ctrnn.spectrum.certificates import find_symmetrizer
from ctrnn.systems.activations import Activation, BuiltinActivation, apply_elementwise
from ctrnn.systems.network import Network, validate_network
from ctrnn.systems.system import bind_concrete_input, validate_concrete_states

_SATURATING_DRIVE = 40.0  # a sigmoid is within rounding of its limit there
_MAX_OVERSHOOT = 1e-4  # how far a solver's error may carry a rate out of the activation's range
_BISECTION_COUNT = 60  # reaches float64's resolution
_PANEL_COUNT, _NODE_COUNT = 64, 16  # of the composite Gauss-Legendre rule; many panels confine a kink's error
_MAX_DECREASE = 1e-12  # that rounding may give a non-decreasing activation


def energy(net: Network, x: Any, *, u: Any = None) -> Array:
    """Evaluate the Lyapunov function of a symmetric network, which never increases along a trajectory.

    A rate network with equal time constants gets the energy of its drive W x + b + u, which is defined for
    every x. With unequal ones x must lie in the activation's range.

    Args:
        net: A network whose W is symmetric, or a positive diagonal times a symmetric matrix.
        x: The state, of shape (N,) or (K, N).
        u: The constant input, of shape (inputs,) or (K, inputs). Default: zero.

    Returns:
        The energy: a number, or shape (K,).

    Raises:
        ValueError: If the network is not symmetric, its activation decreases, or x is out of range.
    """
    flow, x = bind_concrete_input(validate_network(net), u), validate_concrete_states(net, x, "x")
    get_batch_size(x=x, u=flow.constant)
    weights = flow.weights.build_matrix()
    if (scales := find_symmetrizer(weights)) is None:
        row, column = np.unravel_index(abs(weights - weights.T).argmax(), weights.shape)
        raise ValueError(
            f"only a symmetric network has an energy, but weights[{row}, {column}] is "
            f"{weights[row, column]:g} and weights[{column}, {row}] is {weights[column, row]:g}"
        )
    needs_inverse = flow.form == "rate" and np.ptp(flow.tau) > 0
    drive = _invert_activation(flow.activation, x) if needs_inverse else flow.compute_drive(x)
    rates = flow.activation(drive)
    conjugate = drive * rates - _integrate_activation(flow.activation, drive)
    return (conjugate - rates * (flow.weights.multiply_vectors(rates) / 2 + flow.constant)) @ scales


def _invert_activation(activation: Activation, rates: Array) -> Array:
    """Return a drive that gives each rate, by bisection. At the end of the range it is a saturating one."""
    high = _SATURATING_DRIVE * (1 + abs(rates))
    low = -high
    is_outside = (rates < activation(low) - _MAX_OVERSHOOT) | (rates > activation(high) + _MAX_OVERSHOOT)
    if is_outside.any():
        raise ValueError(
            "with unequal time constants a rate network has an energy only inside the activation's range, "
            f"but x holds {rates[is_outside][0]:g}"
        )
    for _ in range(_BISECTION_COUNT):
        middle = (low + high) / 2
        is_below = activation(middle) < rates
        low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
    return high


def _evaluate_antiderivative(activation: BuiltinActivation, drive: Array) -> Array:
    return activation.antiderivative(drive)


def _integrate_activation(activation: Activation, drive: Array) -> Array:
    if isinstance(activation, BuiltinActivation):
        return apply_elementwise(_evaluate_antiderivative, activation, drive)
    nodes, weights = np.polynomial.legendre.leggauss(_NODE_COUNT)
    total = np.zeros(drive.shape)
    for panel in range(_PANEL_COUNT):
        values = activation(drive[..., None] * (panel + (nodes + 1) / 2) / _PANEL_COUNT)
        if (np.diff(values) * np.sign(drive)[..., None] < -_MAX_DECREASE).any():
            raise ValueError("only a network whose activation never decreases has an energy")
        total += values @ weights
    return total * drive / (2 * _PANEL_COUNT)
