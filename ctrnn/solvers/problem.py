"""A batch of initial value problems as the loops receive it, and its progress. Time starts at 0."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.records import pytree_dataclass
from ctrnn.solvers.methods.equation import Equation
from ctrnn.systems.dynamical_system import DynamicalSystem

OVERFLOW_EXPONENT = 0.9  # a state overflows at this power of the largest float, so derivatives stay finite


class SolverStatus:
    """Why a pattern stopped. Plain integers, which NumPy handles much faster than enums."""

    FINISHED = 0
    OVERFLOWED = 1
    OUT_OF_STEPS = 2
    STEP_UNDERFLOW = 3
    RUNNING = 4
    PAUSED = 5  # so that the host can handle signals


class CounterColumn:
    """The columns of `Progress.counts`."""

    STATUS = 0  # a `SolverStatus`
    STAGE = 1  # the index of the `SolverStage`
    STEPS = 2
    REJECTED = 3
    EVALUATIONS = 4
    SAVED = 5
    GRID_INDEX = 6  # completed multiples of dt
    COLUMN_COUNT = 7


@pytree_dataclass
class Problem:
    """The data that all patterns share. A field that is None adds no code to the kernel."""

    flow: DynamicalSystem  # without its pattern data
    rtol: Array
    max_steps: Array
    dt: Array | None = None
    max_step: Array | None = None
    times: Array | None = None  # the save times, followed by infinity
    breakpoints: Array | None = None  # times that no step may cross, followed by infinity
    forcing: Any = None  # the time-varying input
    noise: Array | None = None
    seed: Array | None = None
    peak_rtol: Array | None = None  # atol rises to this fraction of each variable's peak; needs `extremes`
    float32_weights: Any = None  # set by the loop, for a method with mixed precision
    steps_per_call: Array | None = None  # after which a pattern pauses


@pytree_dataclass
class Patterns:
    """The data of each pattern. Every array has the batch axis first."""

    pattern_data: Any  # the result of `DynamicalSystem.get_pattern_data`
    atol: Array
    duration: Array
    input_row: Array | None = None  # the pattern's first row in `Problem.forcing`
    batch_index: Array | None = None  # selects the pattern's noise


@pytree_dataclass
class Progress:
    """The state of each pattern's integration, from which any method can continue."""

    counts: Array  # (K, 7). It is the first field, so that it is the first columns of a packed table
    state: Array
    time: Array
    time_correction: Array  # for compensated summation, so that steps below the resolution of `time` add up
    step: Array  # the next step size; 0 requests an initial estimate
    extremes: tuple[Array, Array] | None = None  # the minimum and maximum of each variable


@pytree_dataclass
class StageResult:
    """The result of one or more solver stages."""

    progress: Progress
    states: Array | None  # (K, times, N); only the rows that the stages reached are defined
    log: Array | None  # (K, capacity, 2): each attempt's time and size, negated if rejected; then zeros


LoopArguments = tuple[Problem, Patterns, Progress]


def build_equation(
    problem: Problem, pattern: Patterns, breakpoint_index: Array, extra_velocity: Array | None = None
) -> Equation:
    """Return one pattern's equation on the segment that ends at `breakpoints[breakpoint_index]`."""
    flow, forcing = problem.flow.replace_pattern_data(pattern.pattern_data), problem.forcing
    if forcing is not None:
        forcing = forcing.select_segment(problem.breakpoints, breakpoint_index, pattern.input_row)
    return Equation(flow, forcing, extra_velocity, problem.float32_weights)


def sample_noise(problem: Problem, pattern: Patterns, step_index: Array, step: Array) -> Array | None:
    """Return the average of the white noise over one step."""
    if problem.noise is None or problem.seed is None or pattern.batch_index is None:
        return None
    key = jax.random.fold_in(
        jax.random.fold_in(jax.random.key(problem.seed), pattern.batch_index), step_index
    )
    return problem.noise / jnp.sqrt(step) * jax.random.normal(key, problem.flow.tau.shape, step.dtype)


def split_flow(flow: DynamicalSystem, shape: tuple[int, int]) -> tuple[DynamicalSystem, Any]:
    """Return the system without its pattern data, and that data broadcast over states of this shape."""
    leaves, structure = jax.tree.flatten(flow.get_pattern_data())
    rows = [broadcast_array(leaf, (shape[0], (np.shape(leaf) or shape)[-1])) for leaf in leaves]
    shared_flow = flow.replace_pattern_data(jax.tree.unflatten(structure, [None] * len(leaves)))
    return shared_flow, jax.tree.unflatten(structure, rows)


def align_to_map_steps(problem: Problem, patterns: Patterns) -> tuple[Problem, Patterns]:
    """For a map, set `dt` to its time step and round the durations and save times to multiples of it."""
    if not problem.flow.is_discrete:
        return problem, patterns
    dt = problem.flow.tau[0]

    def round_times(times: Array) -> Array:
        return None if times is None else (times / dt).round() * dt

    problem = dataclasses.replace(problem, dt=dt, times=round_times(problem.times))
    return problem, dataclasses.replace(patterns, duration=round_times(patterns.duration))


def broadcast_array(value: Array, shape: tuple[int, ...]) -> Array:
    """Broadcast a value, in NumPy unless it is traced."""
    if getattr(value, "shape", ()) == shape:
        return value
    return jnp.broadcast_to(value, shape) if isinstance(value, jax.core.Tracer) else value + np.zeros(shape)


def initialize_progress(
    state: Array, *, method: Array = 0, step: Array = 0.0, extremes: bool = False
) -> Progress:
    """Return the progress at time 0.

    Args:
        state: The initial states (K, N).
        method: The index of the first solver stage, a number or (K,).
        step: The first step size, a number or (K,). 0 requests an estimate.
        extremes: Whether to track the minimum and maximum of each variable.
    """
    pattern_count = len(state)
    counts: Array = np.zeros((pattern_count, CounterColumn.COLUMN_COUNT), np.int32)
    counts[:, CounterColumn.STATUS] = SolverStatus.RUNNING
    if isinstance(method, jax.core.Tracer):
        counts = jnp.asarray(counts).at[:, CounterColumn.STAGE].set(method)
    else:
        counts[:, CounterColumn.STAGE] = method
    zeros, step = np.zeros(pattern_count), broadcast_array(step, (pattern_count,))
    return Progress(counts, state, zeros, zeros, step, (state, state) if extremes else None)


def set_counter(counts: Array, column: int, values: Array) -> Array:
    """Return `counts` with one column replaced, by a select, since XLA does not fuse a scatter."""
    return jnp.where(
        np.arange(CounterColumn.COLUMN_COUNT) == column, values[..., None].astype(jnp.int32), counts
    )


def merge_saved_states(xp: Any, saved_counts: Array, earlier: Array, later: Array) -> Array:
    """Return the first `saved_counts` rows of each pattern from `earlier`, and the others from `later`."""
    return xp.where((np.arange(later.shape[1]) < saved_counts[:, None])[..., None], earlier, later)
