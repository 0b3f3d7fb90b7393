"""The gradient of a trajectory's loss by the continuous adjoint method (Pontryagin et al., 1962).

For dx/dt = F(x, u, θ), the adjoint state v(t) is the derivative of the loss with respect to x(t). It obeys

    dv/dt = -(∂F/∂x)ᵀ v,

and jumps by ∂loss/∂x at each time with a target. Then ∂loss/∂x0 = v(0) and ∂loss/∂θ = ∫ vᵀ ∂F/∂θ dt.

v is integrated backwards with its own error control, within one forward step at a time. x(t) is read from
that step's dense output and never integrated backwards, which would be unstable. The integral is a Gauss
quadrature on each backward step. Only one segment of forward steps is on the tape. Earlier segments are
recomputed from checkpoints, recursively, so memory grows as the logarithm of the step count (Griewank, 1992).
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, compute_padded_size
from ctrnn.core.records import pytree_dataclass, static_field
from ctrnn.learning.trajectory.adaptive_steps import (
    SEGMENT_LENGTH,
    AdaptiveSolver,
    ForwardCursor,
    StepControl,
    Tape,
    advance_trials,
    compute_error_norm,
    initialize_forward,
    is_finished,
)
from ctrnn.learning.trajectory.model import EquationModel, Model
from ctrnn.learning.trajectory.problem import TrajectoryProblem, apply_learned
from ctrnn.learning.trajectory.trials import Trials
from ctrnn.solvers.methods.base import Method, Tolerance, build_probe
from ctrnn.solvers.methods.equation import Equation
from ctrnn.systems.dynamical_system import DynamicalSystem

T = TypeVar("T")

MAX_CHECKPOINTS = 32  # on each level of the recursion
_MAX_TAPE_VALUES, _VECTORS_PER_STEP = 2**24, 5  # 128 MB
_MIN_TAPE_CAPACITY, _EXPECTED_STEPS_PER_INTERVAL = 64, 2
# atol over rtol: a fraction of the largest component of v, and once v has decayed, of its largest so far.
_NORM_FRACTION, _PEAK_FRACTION = 1e-2, 1e-8


def _build_gauss_rule(node_count: int) -> tuple[Array, Array]:
    nodes, weights = np.polynomial.legendre.leggauss(node_count)
    return (nodes + 1) / 2, weights / 2


_NODES, _WEIGHTS = _build_gauss_rule(3)
_ESTIMATE_NODES, _ESTIMATE_WEIGHTS = _build_gauss_rule(2)


@pytree_dataclass
class _BackwardFlow(DynamicalSystem):
    """dv/ds = (∂F/∂x)ᵀ v, in the reversed time s. `constant` is the forward state x."""

    forward: DynamicalSystem
    constant: Array
    tau: Array

    def compute_residual(self, state: Array) -> Array:
        transposed = self.forward.linearize_residual(self.constant).transpose()
        return -transposed.multiply_vectors(state / self.forward.tau)


@pytree_dataclass
class _ForwardPath:
    """x as a function of the time before the end of one forward step."""

    dense_output: Any
    step: Array
    method: Method = static_field()

    def __call__(self, time: Array) -> Array:
        return self.interpolate_states(time[None])[0]

    def interpolate_states(self, times: Array) -> Array:
        return self.method.interpolate_states(self.dense_output, 1 - times / self.step)


class _BackwardCursor(NamedTuple):
    """The position of one trial in the backward integration."""

    v: Array
    remaining_steps: Array  # on the tape
    elapsed: Array  # since the end of the current forward step
    peak_norm: Array
    integral_magnitude: Array  # the sum of the magnitudes of the quadrature's probe
    control: StepControl


def _take_backward_step(
    method: Method, model: Model, rtol: Array, record: Any, cursor: _BackwardCursor
) -> tuple[_BackwardCursor, Array, tuple[Array, ...]]:
    """Attempt one step of one trial. Return its cursor, its acceptance, and x, u and v·ds at its nodes."""
    (entries, inputs, jumps, weights), control = record, cursor.control
    is_active = (cursor.remaining_steps > 0) & ~control.has_failed
    entry = jax.tree.map(lambda leaf: leaf[jnp.maximum(cursor.remaining_steps - 1, 0)], entries)
    u, path = inputs[entry.row], _ForwardPath(entry.dense_output, entry.step, method)
    v = cursor.v + jnp.where(entry.ends_interval & (cursor.elapsed == 0), jumps[entry.row + 1], 0)
    step, ends_entry = control.plan_step(entry.step - cursor.elapsed)
    norm = abs(v * weights).max()
    peak_norm = jnp.maximum(cursor.peak_norm, norm)
    floor = rtol * (_NORM_FRACTION * norm + _PEAK_FRACTION * peak_norm)
    flow = _BackwardFlow(model.bind_input(u), jnp.zeros_like(v), jnp.ones_like(v))
    tolerance = Tolerance.clip_to_precision(rtol, floor / weights, flow, v)
    attempt = method.attempt_step(Equation(flow, path), cursor.elapsed, v, step, None, tolerance)
    error, magnitude = compute_error_norm(attempt), cursor.integral_magnitude

    def sample_integrand(nodes: Array, weights: Array) -> tuple[Array, Array, Array]:
        adjoints = method.interpolate_states(attempt.dense_output, jnp.asarray(nodes))
        return path.interpolate_states(cursor.elapsed + step * nodes), u, step * weights[:, None] * adjoints

    if isinstance(model, EquationModel):
        # A term whose parameter is zero affects neither x nor v, so the quadrature needs its own estimate.
        nodes = np.concatenate([_NODES, _ESTIMATE_NODES])
        terms = _probe_integrand(model, *sample_integrand(nodes, np.append(_WEIGHTS, -_ESTIMATE_WEIGHTS)))
        magnitude += abs(terms[: len(_NODES)]).sum()
        quadrature_error = abs(terms.sum()) / (tolerance.rtol * magnitude + floor + np.finfo(float).tiny)
        error = jnp.maximum(error, jnp.where(jnp.isfinite(quadrature_error), quadrature_error, 0))
    is_accepted = is_active & (error <= 1)
    next_cursor = _BackwardCursor(
        jnp.where(is_accepted, attempt.state, cursor.v),
        cursor.remaining_steps - (is_accepted & ends_entry),
        jnp.where(is_accepted, jnp.where(ends_entry, 0, cursor.elapsed + step), cursor.elapsed),
        jnp.where(is_accepted, peak_norm, cursor.peak_norm),
        jnp.where(is_accepted, magnitude, cursor.integral_magnitude),
        control.record_attempt(method, attempt, error, step, cursor.elapsed, is_active),
    )
    return next_cursor, is_accepted, sample_integrand(_NODES, _WEIGHTS)


def _compute_integrand(model: Model, states: Array, u: Array, adjoints: Array, parameters: Any) -> Array:
    """Return vᵀ F at each node."""
    flow = dataclasses.replace(model, parameters=parameters).bind_input(u)
    return jnp.sum(adjoints * flow.compute_velocity(states), axis=-1)


def _probe_integrand(model: Model, *samples: Array) -> Array:
    """Return the derivative of vᵀ F at each node, along a fixed relative change of the parameters."""
    direction = jax.tree.map(lambda leaf: build_probe(leaf) * jnp.where(leaf == 0, 1, leaf), model.parameters)
    return jax.jvp(functools.partial(_compute_integrand, model, *samples), (model.parameters,), (direction,))[
        1
    ]


@functools.partial(jax.jit, static_argnames="method")
def _reverse_trials(
    model: Model, record: Any, cursor: _BackwardCursor, gradient: Any, rtol: Array, *, method: Method
) -> tuple[_BackwardCursor, Any]:
    """Attempt a segment of backward steps, and add their quadratures to `gradient`."""
    entries, inputs, jumps, peaks = record
    record = entries, inputs, jumps.swapaxes(0, 1), jax.vmap(model.compute_adjoint_weights)(peaks)
    take_steps = jax.vmap(functools.partial(_take_backward_step, method, model, rtol))

    def is_running(carry: Any) -> Array:
        index, cursor, _ = carry
        return (index < SEGMENT_LENGTH) & cursor.remaining_steps.any() & ~cursor.control.has_failed.any()

    def run_iteration(carry: Any) -> Any:
        index, cursor, gradient = carry
        cursor, is_accepted, (states, u, adjoints) = take_steps(record, cursor)
        # A rejected or idle trial may hold NaN, so it takes the x and u of an accepted one, with v = 0.
        mask, source = is_accepted[:, None, None], is_accepted.argmax()
        states, u = (jnp.where(mask, array, array[source]) for array in (states, u[:, None]))
        integrand = functools.partial(_compute_integrand, model, states, u, jnp.where(mask, adjoints, 0))
        change = jax.grad(lambda parameters: integrand(parameters).sum())(model.parameters)
        gradient = jax.tree.map(
            lambda old, new: jnp.where(is_accepted.any(), old + new, old), gradient, change
        )
        return index + 1, cursor, gradient

    return jax.lax.while_loop(is_running, run_iteration, (0, cursor, gradient))[1:]


def iterate_in_reverse(
    advance: Callable[[Any], tuple[Any, T, bool]], start: Any, count: int | None = None
) -> Iterator[T]:
    """Yield the records of a sequence of segments, last first, with logarithmically many checkpoints.

    Args:
        advance: Maps a checkpoint to the next one, the segment's record, and whether it was the last.
        start: The first checkpoint.
        count: The number of segments, if it is known.
    """
    checkpoints, stride, total, is_last = [], 1, 0, False
    while not is_last and total != count:
        if total % stride == 0:
            checkpoints.append(start)
        if len(checkpoints) > MAX_CHECKPOINTS:
            checkpoints, stride = checkpoints[::2], 2 * stride
        record = None  # release the previous tape first
        start, record, is_last = advance(start)
        total += 1
    assert record is not None
    yield record
    del record
    for index in reversed(range(len(checkpoints))):
        if length := min(stride, total - 1 - index * stride):
            yield from iterate_in_reverse(advance, checkpoints[index], length)


@jax.jit
def _differentiate_loss(problem: TrajectoryProblem, states: Array, trials: Trials) -> tuple[Array, Any]:
    """Return the loss, and its partial derivatives with respect to the parameters and the states."""

    def compute_loss(parameters: Any, states: Array) -> Array:
        model = dataclasses.replace(problem.model, parameters=parameters)
        return dataclasses.replace(problem, model=model).compute_loss(states, trials)

    return jax.value_and_grad(compute_loss, (0, 1))(problem.model.parameters, states)


@jax.jit
def _pull_back_to_learned(learned: Any, problem: TrajectoryProblem, trials: Trials, cotangents: Any) -> Any:
    def compute_arguments(learned: Any) -> tuple[Any, Array]:
        applied = problem.apply_learned(learned)
        return applied.model.parameters, applied.get_start(trials)

    return jax.vjp(compute_arguments, learned)[1](cotangents)[0]


def differentiate_by_adjoint(
    solver: AdaptiveSolver, learned: Any, problem: TrajectoryProblem, trials: Trials
) -> tuple[Array, Any]:
    """Return the loss and its gradient with respect to the learned variables."""
    applied, start = apply_learned(learned, problem, trials)
    model, start, method = applied.model, np.asarray(start), solver.method
    final, states = initialize_forward(start, trials)
    capacity = min(_MAX_TAPE_VALUES // (_VECTORS_PER_STEP * start.size), SEGMENT_LENGTH)
    capacity = min(capacity, compute_padded_size(_EXPECTED_STEPS_PER_INTERVAL * len(states)))
    capacity = max(capacity, _MIN_TAPE_CAPACITY)

    def advance_segment(cursor: ForwardCursor) -> tuple[ForwardCursor, Tape, bool]:
        nonlocal final, states
        cursor, states, tape = advance_trials(
            model, trials, cursor, states, solver.rtol, capacity, method=method, capacity=capacity
        )
        solver.check_progress(cursor.control, trials, start.shape[1], "forward")
        final = cursor if (is_last := is_finished(cursor, trials)) else final
        return cursor, tape, is_last

    zeros = np.zeros(len(start))
    control, jumps = StepControl.from_steps(np.asarray(trials.durations).max(axis=1)), None
    cursor = _BackwardCursor(np.zeros_like(start), None, zeros, zeros, zeros, control)
    for tape in iterate_in_reverse(advance_segment, final):
        if jumps is None:  # the first tape comes after the whole forward pass
            loss, (gradient, jumps) = _differentiate_loss(applied, states, trials)
            if not np.isfinite(jumps).all():
                return np.nan, learned
        cursor = cursor._replace(remaining_steps=tape.lengths)
        while np.asarray(cursor.remaining_steps).any():
            record = tape.entries, trials.u, jumps, final.peak
            cursor, gradient = _reverse_trials(model, record, cursor, gradient, solver.rtol, method=method)
            solver.check_progress(cursor.control, trials, start.shape[1], "adjoint")
    start_cotangent = np.asarray(cursor.v) + np.asarray(jumps)[0]
    return loss, _pull_back_to_learned(learned, problem, trials, (gradient, start_cotangent))
