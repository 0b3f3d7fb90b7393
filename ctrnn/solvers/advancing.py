"""Integration of a batch under constant inputs, for algorithms that need only the final states."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, is_traced
from ctrnn.core.records import pytree_dataclass, static_field
from ctrnn.execution.devices import Devices
from ctrnn.solvers.driver import solve_eagerly
from ctrnn.solvers.loops.batched import run_stages
from ctrnn.solvers.problem import (
    CounterColumn,
    Patterns,
    Problem,
    SolverStatus,
    align_to_map_steps,
    broadcast_array,
    initialize_progress,
    split_flow,
)
from ctrnn.solvers.selection import select_first_stage, select_traced_stages
from ctrnn.systems.dynamical_system import DynamicalSystem


@pytree_dataclass
class TrajectorySegment:
    """The result of `advance_states`.

    Attributes:
        x: The last finite states (K, N).
        elapsed: Exactly the duration (K,), unless the pattern overflowed or reached `max_steps`.
        low: The minimum (K, N) over the initial state and the accepted steps.
        high: The maximum likewise.
        steps: The number of accepted steps (K,).
        evaluations: The number of evaluations of the equation (K,).
        rejected: The number of rejected steps (K,).
        overflowed: Whether the state overflowed or became NaN, or the step size underflowed (K,).
        next_step: The `first_step` (K,) with which to continue.
        solver: The names of the methods.
    """

    x: Array
    elapsed: Array
    low: Array
    high: Array
    steps: Array
    evaluations: Array
    rejected: Array
    overflowed: Array
    next_step: Array
    solver: str = static_field()


def advance_states(
    flow: DynamicalSystem,
    x: Array,
    duration: Array,
    *,
    solver: Any = "auto",
    rtol: Array,
    atol: Array,
    max_steps: Array,
    dt: Array | None = None,
    first_step: Array = 0.0,
    devices: Devices = None,
) -> TrajectorySegment:
    """Integrate or iterate each state for its own duration, without validation and without derivatives.

    No numerical failure raises. With concrete arguments, call it under `use_float64()`.

    Args:
        flow: Any system. A map ignores `solver`, `rtol`, `atol` and `dt`.
        x: The initial states (K, N).
        duration: A number or (K,). For a map it is rounded to whole steps. 0 leaves a pattern unchanged.
        solver: A solver that `check_solver` accepts. Default "auto".
        rtol: The relative tolerance.
        atol: The absolute tolerance, which broadcasts to (K, N).
        max_steps: The limit on accepted and rejected steps of each pattern.
        dt: A fixed step size. Default: adaptive steps.
        first_step: The first step size, a number or (K,). Default: an estimate.
        devices: The devices over which to split a concrete batch.

    Returns:
        The final states and the work done, as NumPy arrays for concrete arguments.
    """
    traced = is_traced(flow, x, duration, rtol, atol, max_steps, dt, first_step)
    shared_flow, pattern_data = split_flow(flow, x.shape)
    duration = broadcast_array(duration, x.shape[:1]) * 1.0
    max_steps = (jnp if traced else np).minimum(max_steps, np.iinfo(np.int32).max).astype(np.int32)
    problem = Problem(shared_flow, rtol * 1.0, max_steps, dt)
    patterns = Patterns(pattern_data, broadcast_array(atol * 1.0, x.shape), duration)
    first_stage = select_first_stage(solver, flow, dt, duration)
    progress = initialize_progress(x, method=first_stage, step=first_step * 1.0, extremes=True)
    if traced:
        stages, name = select_traced_stages(solver, flow, dt)
        result = run_stages(
            stages, *jax.lax.stop_gradient((*align_to_map_steps(problem, patterns), progress))
        )
    else:
        result, name = solve_eagerly(solver, problem, patterns, progress, devices=devices)
    progress, counts = result.progress, result.progress.counts.T
    assert progress.extremes is not None
    status = counts[CounterColumn.STATUS]
    return TrajectorySegment(
        progress.state,
        progress.time,
        *progress.extremes,
        counts[CounterColumn.STEPS],
        counts[CounterColumn.EVALUATIONS],
        counts[CounterColumn.REJECTED],
        (status == SolverStatus.OVERFLOWED) | (status == SolverStatus.STEP_UNDERFLOW),
        progress.step,
        name,
    )
