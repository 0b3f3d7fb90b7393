"""The eager driver. It runs the stages from the host, so only those that are needed are compiled."""

import dataclasses
import threading
from typing import Any

import jax
import numpy as np

from ctrnn.core.arrays import Array, compute_padded_size
from ctrnn.core.closures import Closure
from ctrnn.core.precision import use_float64
from ctrnn.execution.compilation import can_tune_xla
from ctrnn.execution.devices import CHUNK_BYTES, Devices, is_cpu, run_batched
from ctrnn.execution.threads import THREAD_COUNT, map_parallel
from ctrnn.solvers.loops.kernels import compile_stage, pack_table, run_packed_stage, unpack_table
from ctrnn.solvers.loops.stepping import SolverStage, is_active
from ctrnn.solvers.padding import TIME_BUCKET_SIZE, pad_problem
from ctrnn.solvers.problem import (
    CounterColumn,
    Patterns,
    Problem,
    Progress,
    SolverStatus,
    StageResult,
    align_to_map_steps,
    merge_saved_states,
)
from ctrnn.solvers.selection import is_scipy_solver, select_stages

_MIN_WORK_PER_THREAD = 256  # patterns × state size × relative cost
# In units of one multiplication by a weight, for each of the at most 32 patterns of a call.
_COST_PER_CALL, _DISPATCH_COST = 50_000_000, 10_000
_MIN_STEPS_PER_CALL = 48  # a pause resets the stiffness score
_buffer_cache = threading.local()  # .output_buffer: the last one that this thread used


def solve_eagerly(
    solver: Any,
    problem: Problem,
    patterns: Patterns,
    progress: Progress,
    *,
    save_count: int = 0,
    log_capacity: int = 0,
    devices: Devices = None,
) -> tuple[StageResult, str]:
    """Solve a concrete problem. Call it under `use_float64()`.

    Args:
        solver: A solver that `check_solver` accepts. A map ignores it.
        problem: The shared data.
        patterns: The data of each pattern.
        progress: The state from which to continue.
        save_count: The number of leading `problem.times` whose states are returned.
        log_capacity: The number of step attempts to log.
        devices: The devices over which to split the batch.

    Returns:
        The result in new NumPy arrays, and the names of the methods that ran.
    """
    problem, patterns = align_to_map_steps(problem, patterns)
    batch = _HostBatch(patterns, progress, save_count, log_capacity)
    if is_scipy_solver(solver) and not problem.flow.is_discrete:
        _run_with_scipy(solver, problem, batch)
        return batch.build_result(), solver

    nodes = jax.tree.leaves((problem.forcing, problem.flow), lambda node: type(node) is Closure)
    closures = [node for node in nodes if type(node) is Closure]
    allow_fusion = is_cpu() and not log_capacity and not devices and can_tune_xla()
    allow_fusion = allow_fusion and not any(closure.has_callback for closure in closures)
    method_names: dict[str, None] = {}
    for stage in select_stages(
        solver, problem.flow, problem.dt, allow_fusion=allow_fusion, allow_float32=is_cpu()
    ):
        problem = dataclasses.replace(
            problem, steps_per_call=_count_steps_per_call(stage, batch.state_size, closures)
        )
        while (rows := is_active(stage, batch.counts).nonzero()[0]).size:
            if devices:
                _run_on_devices(stage, problem, batch, rows, devices)
            else:
                _run_in_chunks(stage, problem, batch, rows)
            statuses = batch.counts[:, CounterColumn.STATUS]
            statuses[statuses == SolverStatus.PAUSED] = SolverStatus.RUNNING
            method_names[stage.method.name] = None
    return batch.build_result(), "+".join(method_names)


def _count_steps_per_call(stage: SolverStage, state_size: int, closures: list[Closure]) -> np.int32:
    """Return a step count that keeps a kernel call under about a second. It does not depend on the batch."""
    function_cost = sum(closure.program.operation_count for closure in closures)
    step_cost = (state_size**2 + 100 * state_size + 10 * function_cost + 1000) * stage.method.relative_cost
    if not stage.is_fused:
        step_cost += _DISPATCH_COST
    return np.int32(max(_COST_PER_CALL // step_cost, _MIN_STEPS_PER_CALL))


class _HostBatch:
    """The packed table of all patterns, with their saved states and step logs."""

    def __init__(self, patterns: Patterns, progress: Progress, save_count: int, log_capacity: int) -> None:
        pattern_count, self.state_size = progress.state.shape
        self.log_capacity = log_capacity
        self.table, self.layout = pack_table(np, (progress, patterns))
        self.counts = self.table[:, : CounterColumn.COLUMN_COUNT]
        self.states = np.empty((pattern_count, save_count, self.state_size)) if save_count else None
        self.log = np.zeros((pattern_count, log_capacity, 2)) if log_capacity else None

    def update_rows(self, rows: np.ndarray, table: Array, states: Array | None, log: Array | None) -> None:
        """Store a kernel's results for some rows."""
        row_count, first = len(rows), int(rows[0])
        index = (
            slice(first, first + row_count) if rows[-1] - first < row_count else rows
        )  # a slice is no copy
        if self.states is not None:
            states = np.asarray(states)[:row_count, : self.states.shape[1]]
            if np.count_nonzero(saved_counts := self.counts[index, CounterColumn.SAVED]):
                states = merge_saved_states(np, saved_counts, self.states[index], states)
            self.states[index] = states
        if self.log is not None:
            self.log[index] += np.asarray(log)[:row_count]
        self.table[index] = np.asarray(table)[:row_count]

    def build_result(self) -> StageResult:
        """Unpack the table."""
        return StageResult(unpack_table(self.table, self.layout)[0], self.states, self.log)


def _run_with_scipy(solver: str, problem: Problem, batch: _HostBatch) -> None:
    from ctrnn.solvers.scipy_adapter import solve_with_scipy

    problem = pad_problem(problem)
    for rows in np.arange(len(batch.table))[:, None]:
        progress, pattern = jax.tree.map(lambda leaf: leaf[0], unpack_table(batch.table[rows], batch.layout))
        result = solve_with_scipy(solver, problem, pattern, progress, batch.log_capacity)
        unpacked, states, log = jax.tree.map(
            lambda leaf: np.asarray(leaf)[None], ((result.progress, pattern), result.states, result.log)
        )
        batch.update_rows(rows, pack_table(np, unpacked)[0], states, log)


def _run_on_devices(
    stage: SolverStage, problem: Problem, batch: _HostBatch, rows: np.ndarray, devices: Devices
) -> None:
    """Run a stage with the batch split over devices."""
    problem = pad_problem(problem)
    options: dict[str, Any] = {"stage": stage, "log_capacity": batch.log_capacity, "layout": batch.layout}
    options |= {"devices": devices, "bytes_per_pattern": _count_bytes_per_pattern(stage, problem, batch)}
    results = run_batched(run_packed_stage, problem, batch.table, **options)
    batch.update_rows(rows, *jax.tree.map(lambda leaf: leaf[rows], results))


def _run_in_chunks(stage: SolverStage, problem: Problem, batch: _HostBatch, rows: np.ndarray) -> None:
    """Run a stage on some rows, in chunks that fit in memory, on several threads."""
    save_count = 0 if problem.times is None else len(problem.times)
    problem = pad_problem(problem, use_large_buckets=is_cpu(), is_fused=stage.is_fused)
    table_size, chunk_size, thread_count = _plan_chunks(stage, problem, batch, len(rows), save_count)
    kernel = compile_stage(stage, batch.log_capacity, batch.layout)

    def run_chunk(chunk: np.ndarray) -> None:
        table = np.zeros((table_size, batch.table.shape[1]))  # a row of zeros is a finished pattern
        table[: len(chunk)] = batch.table[chunk]
        if not (stage.is_fused and save_count):
            return batch.update_rows(chunk, *kernel(problem, table))
        table, buffer, _ = kernel(
            problem, table, _take_output_buffer(problem.times, batch.state_size), save_count
        )
        states = np.asarray(buffer)[: len(chunk) * save_count].reshape(-1, save_count, batch.state_size)
        batch.update_rows(chunk, table, states, None)
        if len(buffer) == TIME_BUCKET_SIZE:
            _buffer_cache.output_buffer = buffer

    chunks = [rows[start : start + chunk_size] for start in range(0, len(rows), chunk_size)]
    if thread_count == 1 or len(chunks) == 1:
        for chunk in chunks:
            run_chunk(chunk)
    else:
        map_parallel(use_float64()(run_chunk), chunks)


def _plan_chunks(
    stage: SolverStage, problem: Problem, batch: _HostBatch, row_count: int, save_count: int
) -> tuple[int, int, int]:
    """Return the rows of a kernel's table, the patterns in each chunk, and the number of threads.

    The table has one of a few sizes, since each needs a compilation.
    """
    state_size = batch.state_size
    max_patterns = (
        1 << max(CHUNK_BYTES // _count_bytes_per_pattern(stage, problem, batch), 1).bit_length() - 1
    )
    if stage.is_fused:  # empty rows cost nothing, so a small batch can be split over threads too
        table_size = 32 if state_size <= 16 else 16 if state_size <= 32 else 8
        thread_count = min(THREAD_COUNT, max_patterns)
        min_chunk_size = _MIN_WORK_PER_THREAD // (state_size * stage.method.relative_cost)
        chunk_size = min(table_size, max(-(-row_count // thread_count), min_chunk_size))
        if problem.times is not None:
            chunk_size = min(chunk_size, len(problem.times) // save_count)
        return table_size, chunk_size, thread_count
    if not is_cpu():
        table_size = min(compute_padded_size(row_count), max_patterns)
        return table_size, table_size, 1
    group_size = stage.method.get_group_size(state_size)
    table_size = min(1 if row_count == 1 else 4 if row_count <= 16 else group_size, group_size, max_patterns)
    return table_size, table_size, THREAD_COUNT if THREAD_COUNT * table_size <= max_patterns else 1


def _take_output_buffer(times: Array, state_size: int) -> Array:
    """Return a buffer for a fused kernel to overwrite. Clearing a new one takes longer than a small run."""
    buffer, shape = vars(_buffer_cache).pop("output_buffer", None), (len(times), state_size)
    return buffer if buffer is not None and buffer.shape == shape else np.zeros(shape)


def _count_bytes_per_pattern(stage: SolverStage, problem: Problem, batch: _HostBatch) -> int:
    save_count = 0 if problem.times is None else len(problem.times)
    vector_count = 2 * save_count + stage.method.count_work_vectors(batch.state_size)
    return 8 * (batch.state_size * vector_count + 2 * batch.log_capacity)
