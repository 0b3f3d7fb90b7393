"""The one-sided linearisations at a kink, where the residual is continuous but not differentiable.

A network's kinks lie in its activation, so its sides are the combinations of each unit's one-sided slopes,
and can be enumerated. For any other system they are sampled in random directions. Where not every side is
tested, stability needs a certificate that covers them all: a comparison matrix that is an M-matrix, or
diagonal Lyapunov stability (Kaszkurewicz and Bhaya, Matrix Diagonal Stability in Systems and Computation,
2000).
"""

import dataclasses
import functools
import math
from typing import Protocol

import numpy as np

from ctrnn.core.arrays import Array, get_namespace
from ctrnn.core.control_flow import run_conditional, run_while_loop
from ctrnn.spectrum.classification import MARGINAL_RATE, ROUNDING_ERROR_FACTOR
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow

_KINK_TOLERANCE = 1e-7  # relative: an equilibrium is seldom known more accurately
_MIN_SLOPE_RTOL, _MIN_SLOPE_ATOL = 1e-2, 1e-9  # a smooth slope changes far less within that tolerance
_MIN_ROW_RTOL = 2e-4  # lower, since one kinked term among many changes a row of L by a small fraction
_MIN_JUMP_RATIO = 1e3  # of a secant to the slopes at its ends, above which the function is discontinuous
_MAX_OPERATIONS = 4096 * 12**3  # sides times N³: about 0.3 s
_MIN_SIDES, _MAX_SIDES = 16, 4096
_SAMPLED_SIDES = 64  # in opposite pairs, so that a single kink is always seen from both sides
_DETECTION_SIDES = 8  # one opposite pair would miss an odd function, such as a median


class Sides(Protocol):
    """The linearisations to test at one state."""

    @property
    def count(self) -> Array:
        """Their number."""

    @property
    def is_conclusive(self) -> Array:
        """Whether the state is stable if they all are."""

    def compute_coefficients(self, index: Array) -> Array:
        """Return the argument of `build_linearization` for side `index`."""


def find_kinks(flow: DynamicalSystem, states: Array, floor: Array) -> Array:
    """Return whether each state (..., N) lies on a kink or a jump. `floor` is from `compute_scale_floor`."""
    if isinstance(flow, NetworkFlow):
        low, high = compute_one_sided_slopes(flow, flow.compute_drive(states), floor)
        return (low != high).any(axis=-1)
    if flow.is_smooth:
        return get_namespace(states).zeros(states.shape[:-1], bool)
    has_kink, has_jump = _find_discontinuities(flow, states, floor)
    return has_kink | has_jump


def list_sides(flow: DynamicalSystem, state: Array, floor: Array) -> Sides:
    """Return the sides of one state (N,). There is one if the state is not on a kink."""
    if isinstance(flow, NetworkFlow):
        return _list_network_sides(flow, state, floor)
    if flow.is_smooth:
        return _SampledSides(state[None], 1, True)
    return _sample_sides(flow, state, floor)


def compute_kink_radius(flow: NetworkFlow, drive: Array, floor: Array) -> Array:
    """Return the distance from a kink within which each drive counts as on it.

    On a kink at zero the recurrent terms cancel the constant, which therefore gives their magnitude.
    """
    xp = get_namespace(drive)
    scale = xp.maximum(abs(drive), xp.where(flow.constant == 0, floor, abs(flow.constant)))
    # The second term covers a constant that is the rounding error of zero.
    rounding = ROUNDING_ERROR_FACTOR * float(np.finfo(drive.dtype).eps) * floor
    return xp.maximum(_get_relative_radius(drive) * scale, rounding)


def compute_one_sided_slopes(flow: NetworkFlow, drive: Array, floor: Array) -> tuple[Array, Array]:
    """Return the minimum and the maximum slope at each drive, which are equal except on a kink."""
    activation, radius = flow.activation, compute_kink_radius(flow, drive, floor)
    slope, left, right = (activation.compute_slope(drive + side * radius) for side in (0, -1, 1))
    # A jump is treated as a kink with one very steep side.
    secant = (activation(drive + radius) - activation(drive - radius)) / (2 * radius)
    is_jump = abs(secant) > _MIN_JUMP_RATIO * (1 + abs(left) + abs(right))
    right = is_jump * secant + ~is_jump * right
    is_kink = abs(right - left) > _MIN_SLOPE_RTOL * (abs(right) + abs(left)) + _MIN_SLOPE_ATOL
    middle = is_kink * (left + right) / 2 + ~is_kink * slope
    return middle - is_kink * abs(right - left) / 2, middle + is_kink * abs(right - left) / 2


def _get_relative_radius(array: Array) -> float:
    return max(_KINK_TOLERANCE, 4 * ROUNDING_ERROR_FACTOR * float(np.finfo(array.dtype).eps))


@dataclasses.dataclass(frozen=True)
class _NetworkSides:
    low: Array
    high: Array
    is_exhaustive: Array
    count: Array
    is_conclusive: Array

    def compute_coefficients(self, index: Array) -> Array:
        xp, is_kink = get_namespace(self.low, index), self.low != self.high
        kink_count, ranks = is_kink.sum(), (xp.cumsum(is_kink) - 1).clip(0)
        bits = (index >> (kink_count - 1 - ranks).clip(0, _MAX_SIDES.bit_length())) & 1
        # A sample moves from all units on their low side to all on their high side.
        draws = xp.take(_draw_uniform_table(len(ranks)), index * kink_count + ranks, mode="clip")
        is_high = xp.where(self.is_exhaustive, bits == 1, draws * (self.count - 1) < index)
        return xp.where(is_high, self.high, self.low)


def _get_max_side_count(unit_count: int) -> int:
    return min(max(_MAX_OPERATIONS // unit_count**3, _MIN_SIDES), _MAX_SIDES)


@functools.lru_cache(maxsize=8)
def _draw_uniform_table(unit_count: int) -> np.ndarray:
    return np.random.default_rng(0).random(_get_max_side_count(unit_count) * unit_count).astype(np.float32)


def _list_network_sides(flow: NetworkFlow, state: Array, floor: Array) -> _NetworkSides:
    low, high = compute_one_sided_slopes(flow, flow.compute_drive(state), floor)
    xp, kink_count, max_count = get_namespace(low), (low != high).sum(), _get_max_side_count(len(low))
    is_exhaustive = kink_count <= math.log2(max_count)
    is_conclusive = run_conditional(
        is_exhaustive,
        lambda: xp.asarray(True),
        lambda: _certify_slopes(flow.weights.build_matrix(), low, high),
    )
    # Under a certificate, the two extreme sides serve only to report a margin.
    count = xp.where(is_exhaustive, 1 << (is_exhaustive * kink_count), xp.where(is_conclusive, 2, max_count))
    return _NetworkSides(low, high, is_exhaustive, count, is_conclusive)


def _certify_slopes(weights: Array, low: Array, high: Array) -> Array:
    """Apply two sufficient tests, each valid for every tau and every slope between `low` and `high`."""
    xp = get_namespace(weights, low)
    steepest = xp.maximum(abs(low), abs(high))
    spectral_radius = abs(xp.linalg.eigvals(steepest[:, None] * abs(weights))).max()
    scaled = xp.sqrt(steepest)[:, None] * weights * xp.sqrt(steepest)
    is_diagonally_stable = (low.min() >= 0) & (xp.linalg.eigvalsh(scaled + scaled.T)[-1] < 2 - MARGINAL_RATE)
    return (spectral_radius < 1 - MARGINAL_RATE) | is_diagonally_stable


@dataclasses.dataclass(frozen=True)
class _SampledSides:
    states: Array
    count: Array
    is_conclusive: Array

    def compute_coefficients(self, index: Array) -> Array:
        return get_namespace(self.states, index).asarray(self.states)[index]


def _draw_offsets(flow: DynamicalSystem, states: Array, floor: Array, count: int) -> tuple[Array, Array]:
    """Return `count` offsets (count, ..., N) in pairs of opposite sign, and their scale (..., N)."""
    radius = _get_relative_radius(states) * flow.compute_state_scale(states, floor)
    shape = count // 2, *[1] * (states.ndim - 1), states.shape[-1]
    directions = np.random.default_rng(0).standard_normal(shape).astype(states.dtype)
    return radius * np.concatenate([directions, -directions]), radius


def _find_discontinuities(flow: DynamicalSystem, states: Array, floor: Array) -> tuple[Array, Array]:
    """Return whether the Jacobian, and whether the residual, is discontinuous at each state."""
    xp = get_namespace(states, floor)
    offsets, radius = _draw_offsets(flow, states, floor, _DETECTION_SIDES)
    generator = np.random.default_rng(1)
    direction = generator.uniform(0.5, 1.5, states.shape[-1]) * generator.choice([-1, 1], states.shape[-1])
    vector = radius * direction.astype(states.dtype)
    slopes = flow.linearize_residual(states + offsets).multiply_vectors(vector) / radius
    magnitudes = abs(slopes).max(axis=0)
    # All of L is small for a map with a short time step, and then so are its kinks.
    slope_scale = magnitudes + magnitudes.max(axis=-1, keepdims=True).clip(None, 1)
    atol = max(MARGINAL_RATE, ROUNDING_ERROR_FACTOR * float(np.finfo(states.dtype).eps))
    has_kink = xp.ptp(slopes, axis=0) > _MIN_ROW_RTOL * slope_scale + atol
    secants = xp.ptp(flow.compute_residual(states + offsets), axis=0) / radius
    return has_kink.any(axis=-1), ~(secants <= _MIN_JUMP_RATIO * (1 + magnitudes)).all(axis=-1)


def _sample_sides(flow: DynamicalSystem, state: Array, floor: Array) -> _SampledSides:
    xp = get_namespace(state)
    has_kink, has_jump = _find_discontinuities(flow, state, floor)
    states = state + has_kink * _draw_offsets(flow, state, floor, _SAMPLED_SIDES)[0]
    is_covered = run_conditional(has_kink, lambda: _certify_states(flow, states), lambda: xp.asarray(True))
    return _SampledSides(states, xp.where(has_kink, _SAMPLED_SIDES, 1), is_covered & ~has_jump)


def _certify_states(flow: DynamicalSystem, states: Array) -> Array:
    """Return whether the entrywise bound on the Jacobians at `states` is that of a contraction."""
    xp = get_namespace(states)
    identity = xp.eye(states.shape[-1], dtype=states.dtype)

    def include_state(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        index, bound = carry
        gains = identity - flow.linearize_residual(states[index]).build_matrix()
        # In continuous time a negative diagonal entry only helps.
        gains = abs(gains) if flow.is_discrete else xp.where(identity > 0, gains, abs(gains))
        return index + 1, xp.maximum(bound, gains)

    first = 0, xp.full_like(identity, -np.inf)
    bound = xp.nan_to_num(
        run_while_loop(lambda carry: carry[0] < len(states), include_state, first)[1], nan=1
    )
    return xp.linalg.eigvals(bound).real.max() < 1 - MARGINAL_RATE
