"""Error-controlled integration of trials with the solvers' methods, recording a tape for the adjoint.

Each trial has its own step size, and no step crosses one of the times, where the input may jump. A kernel
attempts a fixed number of steps, called a segment, so that the tape has a fixed size and Ctrl-C is handled.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.status import ConvergenceError, format_pattern_indices
from ctrnn.learning.trajectory.model import Model
from ctrnn.learning.trajectory.trials import Trials
from ctrnn.solvers.loops.stepping import adapt_step_size
from ctrnn.solvers.methods.base import Method, StepAttempt, Tolerance, compute_max_norm
from ctrnn.solvers.methods.equation import Equation
from ctrnn.solvers.methods.explicit import Tsit5
from ctrnn.solvers.methods.rosenbrock import Rodas

SOLVERS = ("auto", "explicit", "stiff")
SEGMENT_LENGTH = 2048  # attempted steps in one call of a kernel
_MAX_STEP_STRETCH = 1.05  # a step may grow by this factor to avoid a tiny remainder
_MIN_STEP_ULPS = 10  # of the time since the last boundary; a shorter step does not advance it
_MIN_STEP = 1e-290  # just above underflow
_DEFAULT_MAX_STEPS, _EXTRA_STEPS_PER_INTERVAL = 1_000_000, 100
# atol over rtol: a fraction of the variable's scale, and for one that has been zero, of the largest scale.
_SCALE_FRACTION, _SHARED_SCALE_FRACTION = 1e-2, 1e-6
# A trial is stiff once stability has limited this many steps, and this fraction of all its steps.
_MIN_LIMITED_STEPS, _MIN_LIMITED_FRACTION = 1000, 0.3
# At a tight tolerance, accuracy limits the steps of a stiff problem before stability does. So a trial also
# counts as stiff after this many steps, once they exceed the implicit method's estimated cost by this ratio.
_MIN_SUSPICIOUS_STEPS, _SUSPICIOUS_COST_RATIO = 20_000, 10
# Estimates for the switch: the implicit steps after a jump, and their cost per variable in explicit steps.
_IMPLICIT_STEPS_PER_INTERVAL, _IMPLICIT_COST_PER_VARIABLE = 30, 0.25


class StiffnessError(Exception):
    """The explicit method is limited by stability, and the implicit one would be faster."""


@dataclasses.dataclass
class AdaptiveSolver:
    """Methods and their limits. Stiffness removes the explicit method for all later runs."""

    methods: list[Method]  # the current one first. Copies of the solver share the list
    rtol: float
    max_steps: int | None = None

    @classmethod
    def from_name(cls, name: str, rtol: float) -> "AdaptiveSolver":
        """Return the solver for one of `SOLVERS`."""
        methods: list[Method] = [Tsit5(), Rodas()]
        return cls({"auto": methods, "explicit": methods[:1], "stiff": methods[1:]}[name], rtol)

    @property
    def method(self) -> Method:
        """The current method."""
        return self.methods[0]

    def run(self, function: Any, *arguments: Any) -> Any:
        """Return `function(self, *arguments)`, repeated with the implicit method if it finds stiffness."""
        try:
            return function(self, *arguments)
        except StiffnessError:
            del self.methods[0]
            return function(self, *arguments)

    def check_progress(self, control: "StepControl", trials: Trials, size: int, direction: str) -> None:
        """Raise ConvergenceError if a trial has failed, and StiffnessError if the method should switch."""
        step, _, attempt_count, limited_count, has_failed = map(np.asarray, control)
        if has_failed.any():
            raise ConvergenceError(
                f"the {direction} integration of {format_pattern_indices(np.flatnonzero(has_failed))} grew "
                "without bound or became NaN; scale down the weights, or check the equation near that state"
            )
        if len(self.methods) > 1:
            is_stiff = limited_count >= np.maximum(_MIN_LIMITED_STEPS, _MIN_LIMITED_FRACTION * attempt_count)
            implicit_cost = _IMPLICIT_STEPS_PER_INTERVAL * (1 + _IMPLICIT_COST_PER_VARIABLE * size)
            if (is_stiff & (np.asarray(trials.durations).mean(axis=1) > implicit_cost * step)).any():
                raise StiffnessError
            suspicious_count = _SUSPICIOUS_COST_RATIO * implicit_cost * trials.durations.shape[1]
            if attempt_count.max() > max(suspicious_count, _MIN_SUSPICIOUS_STEPS):
                raise StiffnessError
        max_steps = self.max_steps or _DEFAULT_MAX_STEPS + _EXTRA_STEPS_PER_INTERVAL * trials.u.shape[1]
        if (indices := np.flatnonzero(attempt_count > max_steps)).size:
            raise ConvergenceError(
                f"the {direction} integration of {format_pattern_indices(indices)} needs more than "
                f"{max_steps:,} steps of {self.method.name}; use solver='auto', a larger tol, or dt"
            )


class StepControl(NamedTuple):
    """The step size controller of one trial."""

    step: Array
    previous_error: Array
    attempt_count: Array
    limited_count: Array  # of the attempts whose size stability limited
    has_failed: Array

    @classmethod
    def from_steps(cls, steps: Array) -> "StepControl":
        """Return the controllers of a batch, with the sizes (K,) of the first attempts."""
        counts = np.zeros(len(steps), int)
        return cls(steps, np.ones(len(steps)), counts, counts, np.zeros(len(steps), bool))

    def plan_step(self, remaining: Array) -> tuple[Array, Array]:
        """Return the size of the next step, and whether it covers the `remaining` time."""
        is_last = remaining <= _MAX_STEP_STRETCH * self.step
        return jnp.where(is_last, remaining, self.step), is_last

    def record_attempt(
        self,
        method: Method,
        attempt: StepAttempt,
        error: Array,
        step: Array,
        elapsed: Array,
        is_active: Array,
    ) -> "StepControl":
        """Return the controller after a step whose error, relative to its bound, was `error`."""
        next_step, error = adapt_step_size(method.error_order, self.step, step, error, self.previous_error)
        min_step = jnp.maximum(_MIN_STEP_ULPS * np.finfo(float).eps * elapsed, _MIN_STEP)
        return StepControl(
            jnp.where(is_active, next_step, self.step),
            jnp.where(is_active, error, self.previous_error),
            self.attempt_count + is_active,
            self.limited_count + (is_active & attempt.is_stability_limited),
            self.has_failed | (is_active & ~(next_step > min_step)),
        )


class ForwardCursor(NamedTuple):
    """The position of one trial in the forward integration. A batch of them is a checkpoint."""

    state: Array
    row: Array  # the current interval
    elapsed: Array  # since the start of that interval
    peak: Array  # each variable's largest magnitude so far
    control: StepControl


class TapeEntry(NamedTuple):
    """One accepted step."""

    dense_output: Any
    step: Array
    row: Array
    ends_interval: Array


class Tape(NamedTuple):
    """The accepted steps of one segment."""

    entries: TapeEntry  # with leading axes (K, capacity)
    lengths: Array  # (K,)


def compute_error_norm(attempt: StepAttempt) -> Array:
    """Return the largest error over its bound. It is infinite if the state is not finite."""
    return compute_max_norm(
        jnp.where(jnp.isfinite(attempt.state), attempt.error / attempt.error_bound, np.inf)
    )


def initialize_forward(start: Array, trials: Trials) -> tuple[ForwardCursor, Array]:
    """Return the cursors at the states `start` (K, N), and the buffer (T, K, N) for the states."""
    count, control = len(start), StepControl.from_steps(trials.durations[:, 0])
    cursor = ForwardCursor(start, np.zeros(count, int), np.zeros(count), abs(start), control)
    return cursor, start + np.zeros((trials.u.shape[1], 1, 1))


def _take_forward_step(
    method: Method, model: Model, rtol: Array, trial: Trials, cursor: ForwardCursor
) -> tuple[ForwardCursor, TapeEntry, Array]:
    """Attempt one step of one trial. Return its cursor, the step, and whether that was accepted."""
    state, control = cursor.state, cursor.control
    is_active = (cursor.row < trial.last_index) & ~control.has_failed
    row = jnp.minimum(cursor.row, len(trial.durations) - 1)
    step, ends_interval = control.plan_step(trial.durations[row] - cursor.elapsed)
    flow = model.bind_input(trial.u[row])
    peak = jnp.where(cursor.peak.any(), cursor.peak, step * abs(flow.compute_velocity(state)))
    scale = model.compute_state_scale(jax.lax.stop_gradient(peak))
    atol = rtol * (_SCALE_FRACTION * scale + _SHARED_SCALE_FRACTION * jnp.minimum(scale.max(), 1))
    tolerance = Tolerance.clip_to_precision(rtol, atol, flow, state)
    attempt = method.attempt_step(Equation(flow), jnp.zeros(()), state, step, None, tolerance)
    error = compute_error_norm(attempt)
    is_accepted = is_active & (error <= 1)
    state = jnp.where(is_accepted, attempt.state, state)
    cursor = ForwardCursor(
        state,
        cursor.row + (is_accepted & ends_interval),
        jnp.where(is_accepted, jnp.where(ends_interval, 0, cursor.elapsed + step), cursor.elapsed),
        jnp.maximum(cursor.peak, abs(jax.lax.stop_gradient(state))),
        control.record_attempt(method, attempt, error, step, cursor.elapsed, is_active),
    )
    return cursor, TapeEntry(attempt.dense_output, step, row, ends_interval), is_accepted


@functools.partial(jax.jit, static_argnames=("method", "capacity"))
def advance_trials(
    model: Model,
    trials: Trials,
    cursor: ForwardCursor,
    states: Array,
    rtol: Array,
    attempt_count: Array,
    *,
    method: Method,
    capacity: int = 0,
) -> tuple[ForwardCursor, Array, Tape | None]:
    """Attempt up to `attempt_count` steps. Return the cursors, the states at the times, and the tape."""
    take_steps = jax.jit(jax.vmap(functools.partial(_take_forward_step, method), (None, None, 0, 0)))
    indices, tape = np.arange(len(cursor.row)), None
    if capacity:
        entries = jax.tree.map(
            lambda leaf: jnp.zeros((len(indices), capacity, *leaf.shape[1:]), leaf.dtype),
            jax.eval_shape(take_steps, model, rtol, trials, cursor)[1],
        )
        tape = Tape(entries, jnp.zeros(len(indices), int))

    def is_running(carry: Any) -> Array:
        index, cursor, _, _ = carry
        return (
            (index < attempt_count)
            & (cursor.row < trials.last_index).any()
            & ~cursor.control.has_failed.any()
        )

    def run_iteration(carry: Any) -> Any:
        index, previous, states, tape = carry
        cursor, entry, is_accepted = take_steps(model, rtol, trials, previous)
        rows = jnp.where(cursor.row > previous.row, cursor.row, len(states))
        states = states.at[rows, indices].set(cursor.state, mode="drop")
        if tape is not None:  # the next step overwrites a rejected one
            entries = jax.tree.map(
                lambda old, new: old.at[indices, tape.lengths].set(new), tape.entries, entry
            )
            tape = Tape(entries, tape.lengths + is_accepted)
        return index + 1, cursor, states, tape

    return jax.lax.while_loop(is_running, run_iteration, (0, cursor, states, tape))[1:]


def is_finished(cursor: ForwardCursor, trials: Trials) -> bool:
    """Return whether every trial has reached its last target."""
    return bool((np.asarray(cursor.row) >= np.asarray(trials.last_index)).all())


def integrate_trials(
    solver: AdaptiveSolver, model: Model, start: Array, trials: Trials
) -> tuple[Array, ForwardCursor]:
    """Return the states (T, K, N), which after a trial's last target are its start, and the final cursors."""
    cursor, states = initialize_forward(start, trials)
    while not is_finished(cursor, trials):
        cursor, states, _ = advance_trials(
            model, trials, cursor, states, solver.rtol, SEGMENT_LENGTH, method=solver.method
        )
        solver.check_progress(cursor.control, trials, start.shape[1], "forward")
    return states, cursor
