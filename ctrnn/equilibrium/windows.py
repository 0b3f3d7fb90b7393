"""Classification of a trajectory from windows of accurate integration that double in length.

A window records the range of each variable. The ranges of two successive windows show recurrent motion.
Newton's method finds the nearest equilibrium, and its eigenvalues and the nonlinearity over the range decide
whether the state converges to it. Time is measured in units of `flow.time_scale`.

Every function takes NumPy and JAX arrays alike.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ctrnn.core.arrays import Array, get_namespace
from ctrnn.core.records import pytree_dataclass
from ctrnn.core.status import Status
from ctrnn.equilibrium.nonlinearity import measure_nonlinearity
from ctrnn.equilibrium.refinement import MAX_ROOT_TOLERANCE
from ctrnn.equilibrium.richardson import TINY
from ctrnn.linalg.newton import run_newton
from ctrnn.linalg.solve import solve_linear_system
from ctrnn.solvers import TrajectorySegment, advance_states
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow
from ctrnn.systems.scales import compute_relative_norm, compute_tolerance_scale

UNDECIDED = -1
MAX_WINDOWS = 64  # a limit in addition to max_time and max_steps
_FIRST_WINDOW_LENGTH = 4.0
_FIRST_WINDOW_STEPS, _MAX_STEP_DOUBLINGS = 2000, 20  # the step limit doubles too, within int32

# The solver's tolerances. An adaptive solver's error at an equilibrium stays at about its rtol, and at a
# weakly damped focus far above it, so a long run without Newton's method tightens rtol.
_MAX_RTOL, _TOL_PER_RTOL, _NOISE_PER_RTOL, _RTOL_PER_ATOL = 1e-9, 100, 10, 1000
_MIN_RTOL = 20  # in units of eps
_TIGHTENING_TIME, _MIN_TIGHTENING = 1000, 1e-3

_MAX_NEWTON_STEPS = 8
_MAX_NEWTON_DISTANCE = 1e-3  # relative: Newton's method never replaces a longer part of the trajectory
_MAX_NONLINEARITY = 0.02  # over a whole window, before Newton's method may finish
_MAX_NEWTON_REMAINDER = 1 / 4  # of the distance: one Newton step's error in a nearly linear system
_MAX_DISTANCE_FRACTION = 1 / 2  # of the largest distance in the window, for a state that is approaching
_CANDIDATE_RESIDUAL_FACTOR = 10  # times the Newton radius: the residual exceeds the distance where ‖L‖ > 1
_MIN_ESCAPE_EXPONENT = 10  # e-folds in one window: a state that only passes a saddle would have left it
_MAX_AMPLIFICATION_EXPONENT, _MAX_SADDLE_DISTANCE = 30, 1e-8  # limit the rounding that a saddle amplifies
_MIN_MARGINAL_LENGTH = 256  # of a window without motion, before a nonzero residual counts as MARGINAL

_ROUNDING_ERROR_FACTOR = 4  # in units of eps: the rounding error of a state
# The relative distance below which two states count as equal, and thresholds in units of it.
_FLOAT64_RESOLUTION = 1e-12
_SINGULAR_SHIFT = 1 / 64  # regularises a singular L, whose status is MARGINAL in any case
_MAX_EXACT_ERROR = 0.1  # the distance or residual of a state that is exactly on an equilibrium
_MAX_ZERO_RATE = 10  # a decay rate that counts as zero, as at a linear centre
_MAX_ROUNDING_NORM = 100  # a residual or Newton step that rounding can explain if L is ill-conditioned
_MAX_LINEAR_REMAINDER = 1e3  # times the distance: one Newton step's error in an exactly linear system

# Recurrence: the shift of the ranges between two windows, as a fraction of their width.
_MAX_CYCLE_SHIFT, _MAX_CHAOS_SHIFT = 2e-3, 0.3
_MIN_CHAOS_TIME = 1000  # how long motion must last to count as recurrent without repeating itself
_MIN_MAP_RECURRENCE_TIME = 256  # a few steps repeat near a repelling orbit too, before the state leaves it
_MIN_RANGE_OVERLAP = 0.2  # a variable whose ranges overlap by a smaller fraction is drifting
_MIN_RANGE_RATIO = 1 - 1e-4  # of successive ranges: a smaller one shows a decaying oscillation
_MIN_AMPLITUDE_PER_NOISE, _MAX_AMPLITUDE_NOISE = 100, 1e-5  # a smaller oscillation may be solver error

# Divergence, relative to `compute_divergence_scale`.
_DIVERGED_MAGNITUDE = 1e30  # beyond any transient growth
_GROWING_MAGNITUDE, _MIN_DIVERGENT_RATIO = 1e6, 5  # a drift at constant speed only doubles its range

Classifier = Callable[[DynamicalSystem, Array, Array], tuple[Array, Array]]


@pytree_dataclass
class Window:
    """One pattern or a batch after a window: the state, and the ranges in this window and the previous."""

    state: Array
    low: Array
    high: Array
    previous_low: Array
    previous_high: Array
    length: Array
    time: Array
    floor: Array  # of the scale
    scale: Array

    @property
    def relative_range(self) -> Array:
        """The largest range of a variable, relative to its scale."""
        return compute_relative_norm(self.high - self.low, self.scale)

    @property
    def range_ratio(self) -> Array:
        """The sum of the ranges, as a multiple of that in the previous window."""
        previous_ranges = ((self.previous_high - self.previous_low) / self.range_scale).sum(-1)
        return ((self.high - self.low) / self.range_scale).sum(-1) / (previous_ranges + TINY)

    @property
    def range_scale(self) -> Array:
        """The scale, at least as large as each variable has been in this window."""
        xp = get_namespace(self.scale)
        return xp.maximum(self.scale, xp.maximum(self.high, -self.low))


@pytree_dataclass
class WindowTolerances:
    """The relative distances by which windows are classified."""

    tol: Array
    noise: Array  # the smallest distance that exceeds the solver's error
    newton_radius: Array  # within which Newton's method may finish; `tol` if it may not
    rtol: Array

    def compute_solver_tolerances(self, window: Window) -> dict[str, Array]:
        """Return `rtol` and `atol` for the window that follows `window`."""
        xp, uses_newton = get_namespace(window.time), self.newton_radius > self.tol
        tightening = (_TIGHTENING_TIME / (window.time.max() + 1)).clip(_MIN_TIGHTENING, 1)
        rtol = (self.rtol * xp.where(uses_newton, 1, tightening)).clip(_MIN_RTOL * _get_epsilon(self.tol))
        return {"rtol": rtol, "atol": xp.where(uses_newton, rtol / _RTOL_PER_ATOL, rtol) * window.floor}


def build_window_tolerances(tol: Array, *, uses_newton: bool) -> WindowTolerances:
    """Return the tolerances for `tol`, with or without Newton's method to finish."""
    rtol = (tol / _TOL_PER_RTOL).clip(_MAX_RTOL if uses_newton else 0, _MAX_RTOL)
    rtol = rtol.clip(_MIN_RTOL * _get_epsilon(tol))
    newton_radius = tol.clip(_MAX_NEWTON_DISTANCE) if uses_newton else tol
    return WindowTolerances(tol, tol.clip(_NOISE_PER_RTOL * rtol), newton_radius, rtol)


def initialize_window(flow: DynamicalSystem, start: Array) -> Window:
    """Return a window of length zero, in which only a start exactly on an equilibrium gets a status."""
    zero, floor = get_namespace(start).zeros_like(start[..., 0]), flow.compute_scale_floor(start)
    scale = flow.compute_state_scale(start, floor)
    return Window(start, start, start, start, start, zero, zero, floor, scale)


def integrate_window(
    flow: DynamicalSystem,
    window: Window,
    index: Array,
    active_mask: Array,
    tolerances: WindowTolerances,
    *,
    max_time: Array,
    max_steps: Array,
    **options: Any,
) -> tuple[Window, TrajectorySegment]:
    """Integrate the active patterns over window number `index`. `options` are those of `advance_states`."""
    xp, unit = get_namespace(window.time), flow.time_scale
    length = xp.minimum(_FIRST_WINDOW_LENGTH + window.time, max_time - window.time)
    duration = length * unit
    if flow.is_discrete:
        duration = xp.round(duration / flow.tau[0]).clip(1) * flow.tau[0]
    segment = advance_states(
        flow,
        window.state,
        xp.where(active_mask, duration, 0),
        max_steps=xp.minimum(_FIRST_WINDOW_STEPS << xp.minimum(index, _MAX_STEP_DOUBLINGS), max_steps),
        **tolerances.compute_solver_tolerances(window),
        **options,
    )
    length, scale = segment.elapsed / unit, flow.compute_state_scale(segment.x, window.floor)
    ranges = segment.low, segment.high, window.low, window.high
    return Window(segment.x, *ranges, length, window.time + length, window.floor, scale), segment


def is_recurrent(window: Window, tolerances: WindowTolerances) -> Array:
    """Return whether the ranges repeat: exactly, as on a cycle, or roughly and for long, as in chaos."""
    xp, widths = get_namespace(window.time), window.high - window.low
    shifts = abs(window.low - window.previous_low) + abs(window.high - window.previous_high)
    shift, width = ((change / window.range_scale).sum(-1) for change in (shifts, widths))
    repeats = shift < xp.where(window.time > _MIN_CHAOS_TIME, _MAX_CHAOS_SHIFT, _MAX_CYCLE_SHIFT) * width
    # A variable that has left its previous range is drifting, however small it is beside the others.
    gaps = xp.maximum(window.low - window.previous_high, window.previous_low - window.high)
    min_overlap = _MIN_RANGE_OVERLAP * widths - tolerances.noise * window.scale
    drifts = ((gaps + min_overlap > 0) & (min_overlap > 0)).any(-1)
    min_amplitude = _MIN_AMPLITUDE_PER_NOISE * tolerances.noise.clip(None, _MAX_AMPLITUDE_NOISE)
    return (
        repeats & ~drifts & (window.range_ratio > _MIN_RANGE_RATIO) & (window.relative_range > min_amplitude)
    )


def compute_divergence_scale(flow: DynamicalSystem, start: Array) -> Array:
    """Return the magnitude against which each pattern's growth is measured."""
    xp = get_namespace(start)
    if not isinstance(flow, NetworkFlow):
        return xp.fmax(abs(start), abs(flow.compute_residual(start))).max(-1).clip(1)
    magnitude = xp.maximum(abs(start), abs(flow.constant)).max(-1)
    gain = abs(flow.weights.entries).max().clip(1)
    if flow.activation.is_homogeneous:
        return magnitude * gain + np.finfo(start.dtype).tiny
    return magnitude.clip(gain)


def has_diverged(window: Window, divergence_scale: Array) -> Array:
    """Return whether the state exceeds any magnitude that transient growth could reach."""
    return ~(abs(window.state).max(-1) / divergence_scale < _DIVERGED_MAGNITUDE)


def classify_timeout(window: Window, divergence_scale: Array) -> Array:
    """Return DIVERGED if the state grows faster than a drift to a distant equilibrium, else UNFINISHED."""
    is_large = abs(window.state).max(-1) > _GROWING_MAGNITUDE * divergence_scale
    diverges = is_large & (window.range_ratio > _MIN_DIVERGENT_RATIO)
    status = get_namespace(diverges).where(diverges, int(Status.DIVERGED), int(Status.UNFINISHED))
    return status.astype("int32")


def select_classification_candidates(
    flow: DynamicalSystem, window: Window, tolerances: WindowTolerances
) -> Array:
    """Return whether `classify_window`, which costs O(N³) for each pattern, could assign a status."""
    residual = compute_relative_norm(flow.compute_residual(window.state), window.scale)
    is_near = residual < _CANDIDATE_RESIDUAL_FACTOR * tolerances.newton_radius.clip(tolerances.noise)
    is_candidate = is_near | (window.relative_range < tolerances.noise) | is_recurrent(window, tolerances)
    is_equilibrium = residual < _MAX_ROUNDING_NORM * _get_resolution(window.state)
    return ((window.time > 0) & is_candidate) | is_equilibrium


def classify_window(
    flow: DynamicalSystem, window: Window, tolerances: WindowTolerances, classify: Classifier
) -> tuple[Array, Array, Array]:
    """Return the status or UNDECIDED, the state to report, and the margin in units of 1 / max(tau).

    `classify(flow, equilibrium, floor)` returns an equilibrium's status and margin.
    """
    xp, state, scale = get_namespace(window.state), window.state, window.scale
    resolution, recurs = _get_resolution(state), is_recurrent(window, tolerances)
    if flow.is_discrete:
        recurs &= window.time > _MIN_MAP_RECURRENCE_TIME

    def solve_step(x: Array, residual: Array) -> Array:
        shift, limit = _SINGULAR_SHIFT * resolution, _DIVERGED_MAGNITUDE * scale
        step = solve_linear_system(flow.linearize_residual(x), residual, shift=shift)
        return xp.where(xp.isnan(step), limit, step).clip(-limit, limit)

    newton = run_newton(
        flow.compute_residual,
        solve_step,
        xp.where(recurs[..., None], (window.low + window.high) / 2, state),
        compute_norm=lambda step, x: compute_relative_norm(step, xp.maximum(scale, abs(x))),
        tolerance=resolution,
        max_steps=_MAX_NEWTON_STEPS,
    )
    distance = compute_relative_norm(newton.x - state, scale)
    radius = xp.maximum(abs(newton.x - window.low), abs(newton.x - window.high))
    max_distance = compute_relative_norm(radius, scale)
    root_tolerance = tolerances.tol.clip(None, MAX_ROOT_TOLERANCE).clip(_MAX_ROUNDING_NORM * resolution)
    converged = newton.step_norm <= root_tolerance
    converged &= recurs | (distance <= tolerances.newton_radius.clip(_MAX_NEWTON_DISTANCE))
    root = xp.where(converged[..., None], newton.x, state)
    root_status, margin = classify(flow, root, window.floor)
    decay_rate = margin * (flow.time_scale / flow.tau.max())
    residual = flow.compute_residual(state)
    remainder = compute_relative_norm(solve_step(root, residual) - (root - state), scale)
    is_linear = converged & (remainder <= _MAX_NEWTON_REMAINDER * distance + resolution)
    is_linear_over_window = measure_nonlinearity(flow, root, state, radius, scale) <= _MAX_NONLINEARITY

    is_stationary = converged & (max_distance <= xp.where(window.time > 0, tolerances.noise, resolution))
    # A state in the transient growth of a non-normal L is at its largest distance, so it fails this test.
    is_approaching = is_linear & (distance <= _MAX_DISTANCE_FRACTION * max_distance) & is_linear_over_window
    error = compute_relative_norm(root - state, compute_tolerance_scale(state, scale))
    is_stable = (root_status == Status.STABLE) & (is_stationary | is_approaching)
    is_stable &= error <= tolerances.newton_radius

    is_exact = distance <= _MAX_EXACT_ERROR * resolution + resolution * (window.time == 0)
    stays_at_root = is_stationary & (is_exact | (-decay_rate * window.length > _MIN_ESCAPE_EXPONENT))
    amplification = xp.exp((-decay_rate * window.time).clip(0, _MAX_AMPLIFICATION_EXPONENT))
    rounding = _ROUNDING_ERROR_FACTOR * _get_epsilon(state) * amplification
    rounding = xp.minimum(rounding, tolerances.tol.clip(None, _MAX_SADDLE_DISTANCE))
    is_unstable = (root_status == Status.UNSTABLE) & (stays_at_root | (converged & (distance <= rounding)))

    is_motionless = compute_relative_norm(residual, scale) <= _MAX_EXACT_ERROR * resolution
    is_marginal = (root_status == Status.MARGINAL) & (window.relative_range <= tolerances.noise)
    is_marginal &= is_motionless | (window.length >= _MIN_MARGINAL_LENGTH)

    # Near a focus the linearisation shows what the ranges cannot: whether the spiral slowly decays or grows.
    # A relu cycle may leave the linear region only briefly, which only the whole range shows.
    zero_rate = _MAX_ZERO_RATE * resolution
    is_exactly_linear = remainder <= _MAX_LINEAR_REMAINDER * resolution * distance
    is_exactly_linear &= is_linear_over_window | (decay_rate >= -zero_rate)
    is_cycle = xp.where(is_exactly_linear, abs(decay_rate) < zero_rate, decay_rate < -zero_rate)
    if flow.is_discrete:
        # An orbit of period 2 looks linear at its two points, whether or not the fixed point inside attracts.
        is_cycle |= decay_rate * window.length > _MIN_ESCAPE_EXPONENT

    status = xp.full(distance.shape, UNDECIDED, "int32")
    for condition, member in [
        (recurs & (~is_linear | is_cycle), Status.OSCILLATING),
        (is_marginal, Status.MARGINAL),
        (is_unstable, Status.UNSTABLE),
        (is_stable, Status.STABLE),
    ]:
        status = xp.where(condition, int(member), status)
    reports_root = is_stable & (tolerances.newton_radius > tolerances.tol)
    return status, xp.where(reports_root[..., None], root, state), margin


def _get_epsilon(array: Array) -> float:
    return float(np.finfo(array.dtype).eps)


def _get_resolution(state: Array) -> float:
    return max(_FLOAT64_RESOLUTION, _ROUNDING_ERROR_FACTOR * _get_epsilon(state))
