"""The vectorised loop: one method steps a batch, with a step size for each pattern, and saves its states."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, is_traced
from ctrnn.execution.devices import is_cpu
from ctrnn.solvers.loops.stepping import (
    SolverStage,
    StepRecord,
    enter_stage,
    interpolate_states,
    is_active,
    take_step,
)
from ctrnn.solvers.methods.mixed_precision import cast_weights
from ctrnn.solvers.problem import (
    CounterColumn,
    LoopArguments,
    Patterns,
    Problem,
    Progress,
    StageResult,
    merge_saved_states,
    set_counter,
)

_SAVES_PER_ITERATION = 4
_MAX_REVERSIBLE_SAVES = 64  # in one iteration of a reversible loop
_CHECKPOINT_COUNT = 64


@functools.partial(jax.jit, static_argnames=("stage", "log_capacity", "reversible"))
def run_stage(
    problem: Problem,
    patterns: Patterns,
    progress: Progress,
    *,
    stage: SolverStage,
    log_capacity: int = 0,
    reversible: bool = False,
) -> StageResult:
    """Step the patterns of this stage, in groups, until they finish or pass to the next stage.

    A `reversible` loop supports only reverse-mode differentiation, and any other only forward mode.
    """
    problem, patterns, progress = prepare_arguments(problem, patterns, progress)
    if stage.method.uses_mixed_precision:
        problem = dataclasses.replace(problem, float32_weights=cast_weights(problem.flow, problem.rtol))
    run_group = functools.partial(_run_group, stage, log_capacity, reversible, problem)
    pattern_count, state_size = progress.state.shape
    group_count = -(-pattern_count // stage.method.get_group_size(state_size)) if is_cpu() else 1
    if group_count == 1:
        return run_group(patterns, progress)
    padded_count = group_count * -(-pattern_count // group_count)
    rows = np.minimum(np.arange(padded_count), pattern_count - 1).reshape(group_count, -1)
    groups = jax.tree.map(lambda leaf: leaf[rows], (patterns, progress))
    results = jax.lax.map(lambda group: run_group(*group), groups)
    return jax.tree.map(lambda leaf: leaf.reshape(padded_count, *leaf.shape[2:])[:pattern_count], results)


def run_stages(
    stages: tuple[SolverStage, ...], problem: Problem, patterns: Patterns, progress: Progress, **options: Any
) -> StageResult:
    """Run all stages inside a JAX transformation, except those that are known to have no pattern."""
    result = StageResult(progress, None, None)
    for stage in stages:
        counts, earlier_states = result.progress.counts, result.states
        if not is_traced(counts) and not is_active(stage, np.asarray(counts)).any():
            continue
        result = run_stage(problem, patterns, result.progress, stage=stage, **options)
        if earlier_states is not None:
            states = merge_saved_states(jnp, counts[:, CounterColumn.SAVED], earlier_states, result.states)
            result = dataclasses.replace(result, states=states)
    return result


def prepare_arguments(problem: Problem, patterns: Patterns, progress: Progress) -> LoopArguments:
    """Cast a loop's arguments to one precision, and optimise the system's memory layout."""
    dtype = jnp.result_type(float)
    problem, patterns, progress = jax.tree.map(
        lambda leaf: leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf,
        (problem, patterns, progress),
    )
    return dataclasses.replace(problem, flow=problem.flow.optimize_layout()), patterns, progress


def _run_group(
    stage: SolverStage,
    log_capacity: int,
    reversible: bool,
    problem: Problem,
    patterns: Patterns,
    progress: Progress,
) -> StageResult:
    pattern_count, state_size = progress.state.shape
    dtype, times = progress.state.dtype, problem.times

    def advance_group(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        previous, log, states = carry
        counts = previous[0].counts
        progress, controller, record = _take_steps(stage, problem, patterns, *previous)
        if log is not None:
            attempt_counts = counts[:, CounterColumn.STEPS] + counts[:, CounterColumn.REJECTED]
            entries = jnp.stack(
                [record.start_time, jnp.where(record.is_accepted, record.step, -record.step)], axis=1
            )
            columns = jnp.where(record.is_attempted, attempt_counts, log_capacity)
            log = log.at[np.arange(pattern_count), columns].set(entries, mode="drop")
        if times is None:
            return (progress, controller), log, states

        buffer = counts[:, CounterColumn.SAVED], states
        if reversible:
            # A nested loop would compile slowly, so the step is repeated until all of its states are saved.
            save_count = min(int(len(times) ** 0.5), _MAX_REVERSIBLE_SAVES)
            saved_counts, states = _save_states(stage, times, record, save_count, buffer)
            is_repeated = times[saved_counts] <= record.end_time
            progress, controller = _select_patterns(is_repeated, previous, (progress, controller))
        else:
            saved_counts, states = jax.lax.while_loop(
                lambda buffer: jnp.any(times[buffer[0]] <= record.end_time),
                functools.partial(_save_states, stage, times, record, _SAVES_PER_ITERATION),
                buffer,
            )
        counts = set_counter(progress.counts, CounterColumn.SAVED, saved_counts)
        return (dataclasses.replace(progress, counts=counts), controller), log, states

    initial = (
        jax.vmap(functools.partial(enter_stage, stage, problem))(patterns, progress),
        jnp.zeros((pattern_count, log_capacity, 2), dtype) if log_capacity else None,
        None if times is None else jnp.zeros((pattern_count, len(times), state_size), dtype),
    )
    run_loop = _run_checkpointed_loop if reversible else jax.lax.while_loop
    (progress, _), log, states = run_loop(
        lambda carry: is_active(stage, carry[0][0].counts).any(), advance_group, initial
    )
    return StageResult(progress, states, log)


def _run_checkpointed_loop(condition: Any, body: Any, initial: Any) -> Any:
    import equinox.internal as eqxi

    return eqxi.while_loop(
        condition,
        body,
        initial,
        kind="checkpointed",
        checkpoints=_CHECKPOINT_COUNT,
        buffers=lambda carry: carry[-1],
    )


def _save_states(
    stage: SolverStage, times: Array, record: StepRecord, max_count: int, buffer: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Interpolate up to `max_count` further save times within the step."""
    saved_counts, states = buffer
    padding_row = len(times) - 1  # its time is infinite; it receives the values that are not due
    rows = jnp.minimum(saved_counts[:, None] + np.arange(max_count, dtype=np.int32), padding_row)
    is_due = times[rows] <= record.end_time[:, None]
    values = jax.vmap(functools.partial(interpolate_states, stage))(
        record, jnp.where(is_due, times[rows], record.start_time[:, None])
    )
    states = states.at[np.arange(len(rows))[:, None], jnp.where(is_due, rows, padding_row)].set(values)
    return saved_counts + jnp.sum(is_due, axis=1, dtype=saved_counts.dtype), states


@jax.vmap
def _select_patterns(condition: Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


_take_steps = jax.jit(jax.vmap(take_step, (None, None, 0, 0, 0)), static_argnums=0)
