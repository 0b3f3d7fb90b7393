"""The loop body for one pattern: plan a step, attempt it, accept or reject it, and choose the next size.

The step size follows a proportional-integral controller (Gustafsson, 1991). A network's `tau` provides the
time scale for the first step and for the overflow test. No rule here assumes a time scale for other systems.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.records import pytree_dataclass
from ctrnn.solvers.methods.base import Method, Tolerance, build_probe, compute_max_norm
from ctrnn.solvers.methods.equation import Equation, is_network
from ctrnn.solvers.problem import (
    OVERFLOW_EXPONENT,
    CounterColumn,
    Patterns,
    Problem,
    Progress,
    SolverStatus,
    build_equation,
    sample_noise,
    set_counter,
)

# The step size controller, with the customary safety factor and limits.
_SAFETY_FACTOR = 0.9
_MIN_STEP_FACTOR, _MAX_STEP_FACTOR = 0.1, 10
_PROPORTIONAL_GAIN = 0.2  # divided by the order of the error estimate
_MIN_STORED_ERROR = 1e-4  # limits the effect of a step whose error estimate happens to vanish
_INITIAL_RTOL_RANGE = 1e-12, 1e-3  # keeps the first step moderate at extreme tolerances

_MAX_STEP_STRETCH = 1.05  # to reach a breakpoint, in place of a very short extra step
_MIN_STEP_EPS_FRACTION = 1e-6  # of the requested step; keeps a step to a coincident breakpoint positive
_GRID_ULPS, _GRID_RTOL = 8, 1e-9  # a breakpoint this close to a multiple of dt coincides with it
_MAX_INTERPOLATION_FRACTION = 1.001  # rounding of the time can request more than the whole step
_IDLE_STEP_FRACTION = 1e-3  # of the proposed step size, which may be unstable
_VANISHING_STEP_ULPS = 100  # of the time scale: if such a step is not finite, no shorter one helps

_STIFFNESS_DECAY = 0.25  # of the score at each accuracy-limited step; a stability-limited step adds 1
# Steps near the largest tau indicate a network at equilibrium, not a stiff one. It stays with its method for
# this many times more steps, which take about as long as compiling another.
_EQUILIBRIUM_STEP_FRACTION, _EQUILIBRIUM_STEP_FACTOR = 0.03, 40

_ROUNDING_PROBE_ULPS = 100  # large enough that the difference of two velocities is resolved
_MAX_ROUNDING_FRACTION = 1e-8  # of the largest variable; the probe may cross a discontinuity


@dataclasses.dataclass(frozen=True)
class SolverStage:
    """A method, with the rule by which it passes a pattern to the next stage."""

    method: Method
    index: int = 0
    stiffness_threshold: int | None = None  # the score at which a pattern is passed on; None keeps it
    min_remaining_steps: float = 0  # a pattern that needs fewer is not passed on
    is_fused: bool = False  # one pattern at a time, in a loop that is compiled as one function


@pytree_dataclass
class ControllerState:
    """What a stage keeps between the steps of one pattern."""

    carry: Any  # of the method
    breakpoint_index: Array  # of the next breakpoint
    previous_error: Array  # of the last accepted step, or 0 after a rejection
    stiffness_score: Array


@pytree_dataclass
class StepRecord:
    """The last attempted step, for saving states and logging."""

    start_time: Array
    step: Array
    end_time: Array  # -inf unless the step was accepted
    dense_output: Any
    is_attempted: Array
    is_accepted: Array


def is_active(stage: SolverStage, counts: Array) -> Array:
    """Return whether each pattern is running and belongs to this stage."""
    is_running = counts[..., CounterColumn.STATUS] == SolverStatus.RUNNING
    return is_running & (counts[..., CounterColumn.STAGE] == stage.index)


def enter_stage(
    stage: SolverStage, problem: Problem, pattern: Patterns, progress: Progress
) -> tuple[Progress, ControllerState]:
    """Choose a pattern's first step size if it has none, and initialise the method."""
    time, state, counts = progress.time, progress.state, progress.counts
    index = (
        jnp.int32(0) if problem.breakpoints is None else jnp.sum(problem.breakpoints <= time, dtype=jnp.int32)
    )
    if is_network(problem.flow):
        time_scale = jnp.min(problem.flow.tau)
    elif problem.dt is not None:
        time_scale = problem.dt
    else:
        velocity = build_equation(problem, pattern, index).compute_velocity(time, state)
        time_scale = compute_max_norm(state) / compute_max_norm(velocity)
        time_scale = jnp.where(
            (time_scale > 0) & (time_scale < pattern.duration), time_scale, pattern.duration
        )
        time_scale = jnp.where(time_scale > 0, time_scale, 1)
    fraction = jnp.clip(problem.rtol, *_INITIAL_RTOL_RANGE) ** (1 / stage.method.error_order)
    step = jnp.where(progress.step > 0, progress.step, jax.lax.stop_gradient(fraction * time_scale))

    noise = sample_noise(problem, pattern, counts[CounterColumn.STEPS], step)
    carry = stage.method.initialize_carry(build_equation(problem, pattern, index, noise), time, state, step)
    status = jnp.where(pattern.duration > 0, counts[CounterColumn.STATUS], SolverStatus.FINISHED)
    progress = dataclasses.replace(
        progress, step=step, counts=set_counter(counts, CounterColumn.STATUS, status)
    )
    return progress, ControllerState(carry, index, jnp.ones_like(step), jnp.zeros_like(step))


def take_step(
    stage: SolverStage, problem: Problem, pattern: Patterns, progress: Progress, controller: ControllerState
) -> tuple[Progress, ControllerState, StepRecord]:
    """Attempt one step. The progress of an inactive pattern is unchanged."""
    time, state, flow = progress.time, progress.state, problem.flow
    old_status, stage_index, step_count, rejected_count, evaluation_count, saved_count, grid_index = (
        progress.counts
    )
    active, is_last_stage = is_active(stage, progress.counts), stage.stiffness_threshold is None

    index, stop_time = controller.breakpoint_index, pattern.duration
    if problem.breakpoints is not None and flow.is_discrete:  # a map cannot end a step at a breakpoint
        index = jnp.searchsorted(problem.breakpoints, time, side="right").astype(jnp.int32)
    elif problem.breakpoints is not None:
        stop_time = jnp.minimum(stop_time, problem.breakpoints[index])
    step, end_time, reaches_stop, reaches_grid = _plan_step(problem, progress, stop_time)
    # The discarded step of an inactive pattern must be positive and finite, or derivatives would be NaN.
    idle_step = jnp.min(flow.tau) if is_network(flow) else _IDLE_STEP_FRACTION * progress.step
    step = jnp.where(active, step, idle_step)

    equation = build_equation(problem, pattern, index, sample_noise(problem, pattern, step_count, step))
    if problem.peak_rtol is None:
        tolerance = Tolerance.clip_to_precision(problem.rtol, pattern.atol, equation.flow, state)
    else:
        tolerance = _adapt_tolerance(problem, pattern, progress, equation, step)
    attempt = stage.method.attempt_step(equation, time, state, step, controller.carry, tolerance)
    # One reduction finds both the error and an overflow.
    max_state = float(jnp.finfo(state.dtype).max) ** OVERFLOW_EXPONENT
    error = compute_max_norm(
        jnp.where(abs(attempt.state) < max_state, attempt.error / attempt.error_bound, jnp.inf)
    )
    is_finite = error < jnp.inf

    if problem.dt is None:
        accepted = active & (error <= 1)
        next_step, stored_error = adapt_step_size(
            stage.method.error_order, progress.step, step, error, controller.previous_error
        )
        if is_network(flow):
            is_unavoidable = step < _VANISHING_STEP_ULPS * jnp.finfo(state.dtype).eps * jnp.min(flow.tau)
        else:  # in float32, valid steps are often below the resolution of the time
            is_unavoidable = step < _VANISHING_STEP_ULPS * np.finfo(np.float64).eps * time
            is_unavoidable |= compute_max_norm(state) > max_state / 2
        overflowed = ~is_finite & is_unavoidable
        score = controller.stiffness_score + jnp.where(attempt.is_stability_limited, 1, -_STIFFNESS_DECAY)
        score = jnp.maximum(score, 0)
    else:
        accepted = active & is_finite & (is_last_stage | jnp.logical_not(attempt.is_stability_limited))
        next_step, stored_error = progress.step, controller.previous_error
        overflowed = ~is_finite & is_last_stage
        score = jnp.where(accepted, 0, jnp.inf)

    step_count, rejected_count = step_count + accepted, rejected_count + (active & ~accepted)
    attempt_count = step_count + rejected_count
    status = jnp.where(attempt_count >= problem.max_steps, SolverStatus.OUT_OF_STEPS, SolverStatus.RUNNING)
    status = jnp.where(next_step > jnp.finfo(state.dtype).tiny, status, SolverStatus.STEP_UNDERFLOW)
    status = jnp.where(overflowed, SolverStatus.OVERFLOWED, status)
    status = jnp.where(
        accepted & reaches_stop & (stop_time >= pattern.duration), SolverStatus.FINISHED, status
    )
    if stage.stiffness_threshold is not None:
        is_stiff = active & (status == SolverStatus.RUNNING) & (score >= stage.stiffness_threshold)
        stage_index += is_stiff & _is_switch_worthwhile(stage, problem, pattern.duration - time, step)
    if problem.steps_per_call is not None:
        is_due = (status == SolverStatus.RUNNING) & (attempt_count % problem.steps_per_call == 0)
        status = jnp.where(is_due, SolverStatus.PAUSED, status)
    counts = [
        jnp.where(active, status, old_status),
        stage_index,
        step_count,
        rejected_count,
        evaluation_count + active * attempt.evaluation_count,
        saved_count,
        grid_index + (accepted & reaches_grid),
    ]

    def select_accepted(new: Any, old: Any) -> Any:
        return jax.tree.map(lambda new, old: jnp.where(accepted, new, old), new, old)

    state, extremes = select_accepted(attempt.state, state), progress.extremes
    if extremes is not None:
        extremes = jnp.minimum(extremes[0], state), jnp.maximum(extremes[1], state)
    time_correction = (step + progress.time_correction) - (end_time - time)
    progress = Progress(
        jnp.stack(counts).astype(jnp.int32),
        state,
        select_accepted(end_time, time),
        select_accepted(
            jnp.where(reaches_stop | (problem.dt is not None), 0, time_correction), progress.time_correction
        ),
        jnp.where(active, next_step, progress.step),
        jax.lax.stop_gradient(extremes),
    )
    carry = select_accepted(attempt.carry, controller.carry)
    controller = ControllerState(carry, index + (accepted & reaches_stop), stored_error, score)
    record = StepRecord(
        time, step, jnp.where(accepted, end_time, -jnp.inf), attempt.dense_output, active, accepted
    )
    return progress, controller, record


def interpolate_states(stage: SolverStage, record: StepRecord, times: Array) -> Array:
    """Return the states (M, N) at `times` (M,) within a step."""
    fractions = jnp.minimum((times - record.start_time) / record.step, _MAX_INTERPOLATION_FRACTION)
    return stage.method.interpolate_states(record.dense_output, fractions)


def _plan_step(problem: Problem, progress: Progress, stop_time: Array) -> tuple[Array, Array, Array, Array]:
    """Return the step size, its end time, and whether that is `stop_time` and a multiple of dt."""
    time, correction, eps = progress.time, progress.time_correction, jnp.finfo(progress.time.dtype).eps
    if problem.dt is not None:
        grid_time = (progress.counts[CounterColumn.GRID_INDEX] + 1).astype(time.dtype) * problem.dt
        margin = jnp.minimum(_GRID_ULPS * eps * grid_time + _GRID_RTOL * problem.dt, problem.dt / 2)
        reaches_stop = stop_time <= grid_time + margin
        end_time = jnp.where(reaches_stop, stop_time, grid_time)
        return end_time - time, end_time, reaches_stop, stop_time >= grid_time - margin
    requested = progress.step if problem.max_step is None else jnp.minimum(progress.step, problem.max_step)
    remaining = (stop_time - time) - correction
    overshoots = (remaining > 0) & (time + (requested + correction) > stop_time)
    reaches_stop = (remaining <= _MAX_STEP_STRETCH * requested) | overshoots
    step = jnp.where(
        reaches_stop, jnp.maximum(remaining, _MIN_STEP_EPS_FRACTION * eps * requested), requested
    )
    return (
        step,
        jnp.where(reaches_stop, stop_time, time + (step + correction)),
        reaches_stop,
        jnp.bool_(False),
    )


def _adapt_tolerance(
    problem: Problem, pattern: Patterns, progress: Progress, equation: Equation, step: Array
) -> Tolerance:
    """Return the tolerance of variables of unknown scale, from their peaks and the velocity's rounding error.

    The second part keeps a variable that is zero but for rounding from limiting the step size.
    """
    assert progress.extremes is not None
    assert problem.peak_rtol is not None
    equation, time, state, step = jax.lax.stop_gradient((equation, progress.time, progress.state, step))
    perturbed = state * (1 + _ROUNDING_PROBE_ULPS * jnp.finfo(state.dtype).eps * build_probe(state))
    velocity_error = abs(equation.compute_velocity(time, perturbed) - equation.compute_velocity(time, state))
    rounding_error = jnp.minimum(step * velocity_error, _MAX_ROUNDING_FRACTION * compute_max_norm(state))
    peak = jax.lax.stop_gradient(jnp.maximum(-progress.extremes[0], progress.extremes[1]))
    atol = jnp.fmax(jnp.maximum(pattern.atol, problem.peak_rtol * peak), rounding_error)
    return Tolerance.clip_to_precision(problem.rtol, atol, equation.flow, state, jnp.minimum(peak, 1))


def adapt_step_size(
    order: float, requested_step: Array, step: Array, error: Array, previous_error: Array
) -> tuple[Array, Array]:
    """Return the next step size, and the next `previous_error`."""
    step, accepted, gain = jax.lax.stop_gradient(step), error <= 1, _PROPORTIONAL_GAIN / order
    log_previous = jnp.log(jnp.where(accepted & (previous_error > 0), previous_error, 1))
    factor = _SAFETY_FACTOR * jnp.exp(gain * log_previous - (1 / order - 0.75 * gain) * jnp.log(error))
    max_factor = jnp.where(previous_error > 0, _MAX_STEP_FACTOR, 1)
    factor = jnp.clip(jnp.where(error < jnp.inf, factor, 0), _MIN_STEP_FACTOR, max_factor)
    # A step that a breakpoint truncated is no evidence against the requested size.
    is_truncated = accepted & (step < requested_step) & (factor >= 1)
    next_step = jnp.where(is_truncated, jnp.maximum(requested_step, step * factor), step * factor)
    return next_step, jnp.where(accepted, jnp.maximum(error, _MIN_STORED_ERROR), 0)


def _is_switch_worthwhile(stage: SolverStage, problem: Problem, remaining_time: Array, step: Array) -> Array:
    """Return whether enough steps remain to pass a stiff pattern to the next stage."""
    if problem.dt is not None:  # a fixed step that is unstable cannot be taken at all
        return True
    min_steps: Array = stage.min_remaining_steps
    if is_network(problem.flow):
        is_at_equilibrium = step > _EQUILIBRIUM_STEP_FRACTION * jnp.max(problem.flow.tau)
        min_steps *= jnp.where(is_at_equilibrium, _EQUILIBRIUM_STEP_FACTOR, 1)
    return remaining_time > min_steps * step
