"""The loop for small systems on a CPU: one pattern at a time, compiled as one function.

Operations then have no dispatch overhead, so vectorising over patterns gains nothing. A pattern's vectors
stay in the cache, no pattern waits for another, and one compilation serves every batch size.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ctrnn.core.arrays import Array
from ctrnn.execution.compilation import create_data_dependency, get_row, set_row
from ctrnn.solvers.loops.batched import prepare_arguments
from ctrnn.solvers.loops.stepping import (
    SolverStage,
    StepRecord,
    enter_stage,
    interpolate_states,
    is_active,
    take_step,
)
from ctrnn.solvers.loops.vectorized_tanh import substitute_tanh
from ctrnn.solvers.problem import CounterColumn, Patterns, Problem, Progress, StageResult, set_counter


def run_fused_stage(
    problem: Problem,
    patterns: Patterns,
    progress: Progress,
    output_buffer: Array = None,
    save_count: Array = None,
    *,
    stage: SolverStage,
) -> StageResult:
    """Do the work of `run_stage`, for a batch whose active patterns come first.

    Each pattern writes to the next `save_count` rows of `output_buffer`, so no shape depends on the times.
    """
    problem, patterns, progress = prepare_arguments(problem, patterns, progress)
    problem = dataclasses.replace(problem, flow=substitute_tanh(problem.flow))

    def solve_pattern(row: Array, carry: tuple[Progress, Any]) -> tuple[Progress, Any]:
        batch, states = carry
        pattern, progress = jax.tree.map(lambda leaf: get_row(leaf, row), (patterns, batch))

        def advance_pattern(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            progress, controller, saved_count, states = carry
            progress, controller, record = take_step(stage, problem, pattern, progress, controller)
            if states is not None:
                saved_count, states = _save_states(
                    stage, problem.times, record, row * save_count, saved_count, states
                )
            return progress, controller, saved_count, states

        # LLVM vectorises a loop only if its indices have the machine's width.
        saved_count = progress.counts[CounterColumn.SAVED].astype(int)
        initial = *enter_stage(stage, problem, pattern, progress), saved_count, states
        progress, _, saved_count, states = jax.lax.while_loop(
            lambda carry: is_active(stage, carry[0].counts), advance_pattern, initial
        )
        progress = dataclasses.replace(
            progress, counts=set_counter(progress.counts, CounterColumn.SAVED, saved_count)
        )
        return jax.tree.map(lambda rows, value: set_row(rows, row, value), batch, progress), states

    active_count = jnp.sum(is_active(stage, progress.counts))
    first_row = jnp.where(
        active_count > len(progress.counts), create_data_dependency((problem, save_count)), 0
    )
    progress, states = jax.lax.fori_loop(first_row, active_count, solve_pattern, (progress, output_buffer))
    return StageResult(progress, states, None)


def _save_states(
    stage: SolverStage, times: Array, record: StepRecord, first_row: Array, saved_count: Array, states: Array
) -> tuple[Array, Array]:
    """Interpolate every save time within the step."""

    def save_next(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        index, states = carry
        state = interpolate_states(stage, record, get_row(times, index)[None])[0]
        return index + 1, set_row(states, first_row + index, state)

    return jax.lax.while_loop(
        lambda carry: get_row(times, carry[0]) <= record.end_time, save_next, (saved_count, states)
    )
