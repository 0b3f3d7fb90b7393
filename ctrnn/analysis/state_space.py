"""The region and the scale of a system's states: from a network's activation, or from a user's `bounds`."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.records import format_value
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.equations import EquationSystem, SystemFunction
from ctrnn.systems.network import Network
from ctrnn.systems.network_flow import NetworkFlow
from ctrnn.systems.system import System

_SATURATING_DRIVE = 1e6  # at which a sigmoid has reached the ends of its range
_SATURATION_RTOL = 1e-3  # admits sigmoids with algebraic tails


def is_bounded(flow: DynamicalSystem) -> bool:
    """Return whether this is a network whose activation saturates on both sides."""
    if not isinstance(flow, NetworkFlow):
        return False
    limits = flow.activation(np.outer([_SATURATING_DRIVE, _SATURATING_DRIVE**2], [-1, 1]))
    atol = _SATURATION_RTOL * abs(limits[0]).max()
    return bool(np.isfinite(limits).all() and np.allclose(limits[0], limits[1], _SATURATION_RTOL, atol))


def estimate_rate_range(flow: NetworkFlow) -> tuple[float, float]:
    """Return the range of the activation or, if it is unbounded, the part that the constant makes likely."""
    radius = _SATURATING_DRIVE if is_bounded(flow) else 2 * (flow.drive_scale + abs(flow.constant).max())
    rates = flow.activation(np.linspace(-radius, radius, 33))
    return float(rates.min()), float(rates.max())


def get_user_bounds(flow: DynamicalSystem) -> tuple[Array, Array] | None:
    """Return the `bounds` of a vector field or a map, if it has any."""
    return getattr(flow, "bounds", None)


def estimate_state_bounds(flow: DynamicalSystem) -> tuple[Array, Array]:
    """Return the corners of the box in which searches start. A bounded network never leaves it."""
    ones = np.ones(len(flow.tau))
    if not isinstance(flow, NetworkFlow):
        return get_user_bounds(flow) or (-ones, ones)
    low, high = estimate_rate_range(flow)
    if flow.form == "rate":
        return low * ones, high * ones
    center = flow.constant + flow.weights.multiply_vectors(ones) * (low + high) / 2
    radius = np.maximum(flow.weights.compute_row_norms(1) * (high - low) / 2, flow.drive_scale)
    return center - radius, center + radius


def estimate_state_scale(flow: DynamicalSystem) -> Array:
    """Return the characteristic magnitude of the states: one number for a network, and otherwise (N,).

    It is then half the width of `bounds`, rounded to a power of two so that rescaling is exact.
    """
    if isinstance(flow, NetworkFlow):
        return flow.state_scale
    low, high = estimate_state_bounds(flow)
    return 2.0 ** np.round(np.log2((high - low) / 2))


def estimate_motion_scale(flow: DynamicalSystem, starts: Array) -> float:
    """Return the magnitude of the trajectories from `starts`, for the result of `normalize_system`."""
    return flow.compute_motion_scale(starts) if isinstance(flow, NetworkFlow) else 1.0


def normalize_system(net: System, flow: DynamicalSystem) -> tuple[System, Array]:
    """Return the system of `flow` with its input built in, in coordinates x / units, and those units.

    One scalar tolerance then suits all variables. The units of a network already share a scale.
    """
    if isinstance(net, Network):
        return net.replace(bias=flow.constant), 1.0
    assert isinstance(net, EquationSystem)
    units = estimate_state_scale(flow)
    bounds = net.bounds and (net.bounds[0] / units, net.bounds[1] / units)
    function = TransformedFunction(net.function, flow.constant, units)
    return net.replace(function=function, output=None, bounds=bounds), units


@dataclasses.dataclass(frozen=True, eq=False)
class TransformedFunction:
    """A user's function with a constant added to its input, in the coordinates x / units."""

    function: SystemFunction
    input_offset: Array
    units: Array = 1.0

    def __call__(self, state: Array, u: Array, parameters: Any) -> Array:
        """Return the function's value in the new coordinates."""
        return jnp.asarray(self.function(state * self.units, u + self.input_offset, parameters)) / self.units


def validate_finite_residual(flow: DynamicalSystem, states: Array, name: str) -> None:
    """Reject a vector field or a map that is not finite at one of the `states`, which `name` describes."""
    if isinstance(flow, NetworkFlow):
        return
    states = np.atleast_2d(states)
    if len(invalid := states[~np.isfinite(flow.compute_residual(states)).all(axis=1)]):
        raise ValueError(
            f"function returns NaN or infinity at the state {format_value(invalid[0])} from {name}; "
            "check its parameters and its domain"
        )
