"""The scale of each unit of a network, against which its tolerances are measured.

A unit's scale is the magnitude of the terms of its equation. Its state alone is unsuitable, since that passes
through zero, and the largest state would mask a subcircuit of smaller magnitude. Rescaling the bias, the
input and the start of a relu or linear network rescales every scale by the same factor.
"""

from typing import TYPE_CHECKING

import numpy as np

from ctrnn.core.arrays import Array, get_namespace
from ctrnn.systems.activations import BuiltinActivation, CustomActivation

if TYPE_CHECKING:
    from ctrnn.systems.network_flow import NetworkFlow

_SATURATING_DRIVE = 1e6  # at which a sigmoid has reached the ends of its range
_TAIL_FRACTION = 1e-3  # of that range: the tightest atol is then just above its rounding error
_DRIVES_NEAR_ZERO = np.outer([-1, 1], 2.0 ** -np.arange(10, 122, 4)).ravel()
_MIN_FLOOR_EXPONENT = 0.9  # applied to the smallest normal number, so that a fraction of the floor is normal
_SAMPLED_DRIVES = np.outer([-1, 1], 2.0 ** np.arange(-200, 1))
_NONLINEAR_GAIN_CHANGE = 0.01  # a change of slope times ‖W‖∞ at which an activation counts as nonlinear
_SCALE_PER_LINEAR_RANGE = 16  # tanh changes its slope by 1% at about 1 / 16 of its scale


def compute_drive_scale(flow: "NetworkFlow", rates: Array) -> Array:
    """Return |c| plus the root of the sum of squares of the terms of W @ rates."""
    peak = abs(rates).max(axis=-1, keepdims=True).clip(np.finfo(rates.dtype).tiny)
    squares = flow.squared_weights or flow.weights.map_entries(lambda entries: entries**2)
    return abs(flow.constant) + peak * squares.multiply_vectors((rates / peak) ** 2) ** 0.5


def compute_state_scale(flow: "NetworkFlow", state: Array, floor: Array, residual: Array) -> Array:
    """Return each unit's scale at `state` and at `state + residual`, at least `floor`."""
    xp = get_namespace(state, floor, flow.constant, flow.weights.entries)
    rates = xp.maximum(abs(flow.compute_output(state)), abs(flow.compute_output(state + residual)))
    scale = compute_drive_scale(flow, rates)
    if flow.form == "rate":
        response = xp.fmax(abs(flow.activation(scale)), abs(flow.activation(-scale)))
        scale = xp.fmin(response, rates.max(axis=-1, keepdims=True))
    if not flow.activation.is_homogeneous:
        scale = scale.clip(None, 1)  # the activation may be nonlinear within 1, however large the terms are
    return xp.fmax(xp.fmax(scale, abs(state)), floor)


def compute_scale_floor(flow: "NetworkFlow", start: Array, input_amplitude: Array) -> Array:
    """Return the scale, at most 1, below which a unit's state counts as zero in a run from `start`.

    It is the magnitude that the bias and the input sustain, directly or through one synapse: a transient may
    decay to it before the outcome is decided. A unit that they do not reach takes its start, or if that is
    zero the constant that silences it.
    """
    xp = get_namespace(start, flow.constant, flow.weights.entries, input_amplitude)
    constant = xp.zeros_like(start) + flow.constant
    forcing = abs(constant) + input_amplitude
    if flow.form == "rate":
        forcing = xp.fmax(*(abs(flow.activation(constant + sign * input_amplitude)) for sign in (-1, 1)))
    forcing = xp.where(xp.isfinite(forcing), forcing, 0)
    peak = forcing.max(axis=-1, keepdims=True)
    floor = xp.minimum(compute_state_scale(flow, forcing, 0.0, 0.0), peak)
    for fallback in abs(start), abs(constant):
        floor = xp.where(floor > 0, floor, fallback)
    smallest = xp.where(floor > 0, floor, np.inf).min(axis=-1, keepdims=True)
    floor = xp.where(floor > 0, floor, xp.where(smallest < np.inf, smallest, 1))
    if isinstance(flow.activation, CustomActivation):
        floor = xp.maximum(floor, _estimate_rounding_scale(flow.activation, floor))
    return floor.clip(float(np.finfo(floor.dtype).tiny) ** _MIN_FLOOR_EXPONENT, 1)


def _estimate_rounding_scale(activation: CustomActivation, floor: Array) -> Array:
    """Return a scale that the rounding errors inside a user's activation leave resolved.

    Terms cancel near zero in sigmoid(a) - 0.5, which is constant there although its slope is not zero. They
    may cancel in the tail of any function that does not pass through the origin, as in 1 + tanh(a).
    """
    xp = get_namespace(floor)
    drives = xp.asarray(np.r_[0, _DRIVES_NEAR_ZERO, -_SATURATING_DRIVE, _SATURATING_DRIVE], floor.dtype)
    rates = xp.nan_to_num(activation(drives))
    lost_change = xp.where(rates == rates[0], abs(activation.compute_slope(drives) * drives), 0)[:-2]
    scale_near_zero = xp.nan_to_num(lost_change).max() / float(np.finfo(floor.dtype).eps)
    passes_origin = (rates[0] == 0) & (rates[:-2] != 0).any()
    tail_scale = xp.where(passes_origin, 0, _TAIL_FRACTION * abs(rates[-2:]).max().clip(None, 1))
    return xp.maximum(scale_near_zero, tail_scale)


def estimate_characteristic_drive(flow: "NetworkFlow") -> float:
    """Return the magnitude of the drives over which one pattern's equilibria and attractors differ.

    A sigmoid has a scale of its own. Relu has none, so the constant sets it.
    """
    magnitudes = abs(flow.constant[flow.constant != 0])
    constant_scale = float(np.clip(1, magnitudes.min(), magnitudes.max())) if magnitudes.size else 1.0
    if isinstance(flow.activation, BuiltinActivation):
        return constant_scale if flow.activation.is_homogeneous else 1.0
    gains = flow.weights.compute_row_norms(1).max() * flow.activation.compute_slope(_SAMPLED_DRIVES)
    is_nonlinear = (abs(gains - gains[:, :1]) > _NONLINEAR_GAIN_CHANGE).any(axis=0)
    if not is_nonlinear.any():
        return min(1.0, constant_scale)
    activation_scale = min(_SCALE_PER_LINEAR_RANGE * _SAMPLED_DRIVES[1, is_nonlinear.argmax()], 1)
    has_kink_at_zero = abs(gains[1, 0] - gains[0, 0]) > _NONLINEAR_GAIN_CHANGE
    return min(activation_scale, constant_scale) if has_kink_at_zero else activation_scale


def estimate_characteristic_state(flow: "NetworkFlow") -> float:
    """Return the magnitude of the states that correspond to `flow.drive_scale`."""
    if flow.form == "activation" or isinstance(flow.activation, BuiltinActivation):
        return flow.drive_scale
    rates = flow.activation(flow.drive_scale * np.array([-1.0, 1.0]))
    return min(float(np.nan_to_num(abs(rates)).max()) or 1.0, 1.0)
