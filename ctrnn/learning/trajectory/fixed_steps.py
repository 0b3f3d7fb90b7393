"""Integration on a fixed grid of steps, and its gradient by backpropagation through time (Werbos, 1990).

A step has one stage (Euler's method) or two (the midpoint rule). For a network, with g(x) = x + residual(x),
each stage is y ← x + a·(g(y) - x). The gain a is h / tau for Euler's method, and 1 - exp(-h / tau) for the
exponential methods (Cox and Matthews, 2002), whose leak term is stable at any step size h.

The reverse scan of a network carries only the adjoint state. The gradient with respect to W is then one
matrix product over all steps.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.records import pytree_dataclass, static_field
from ctrnn.learning.trajectory.model import EquationModel, NetworkModel
from ctrnn.learning.trajectory.problem import TrajectoryProblem
from ctrnn.learning.trajectory.trials import Trials
from ctrnn.systems.activations import BuiltinActivation
from ctrnn.systems.network_flow import NetworkFlow

_GRID_TOLERANCE = 1e-3  # in steps: above the rounding error of float32 times on a grid of 10,000 steps
_MAX_STEP_COUNT = 10_000_000  # BPTT stores every state


@pytree_dataclass
class StepGrid:
    """The steps that lead through the times."""

    rows: Array  # (S,): the interval in which each step lies
    sizes: Array  # (S, 1), or (S, K) if each trial has its own times, padded with steps of size zero
    saves: Array  # (T - 1,): the step that ends each interval
    stage_count: int = static_field(default=1)
    is_exponential: bool = static_field(default=False)


@pytree_dataclass
class StateNoise:
    """The σ of dx = (dx/dt) dt + σ dW, and the seed of one realisation."""

    amplitude: Array
    seed: Array
    draw_index: Array


def build_euler_grid(times: Array, dt: float, *, is_map: bool) -> StepGrid:
    """Return steps that end at the multiples of dt from the first time, and at `times` (K, T)."""
    positions = (times - times[:, :1]) / dt
    if (step_count := positions.max()) > _MAX_STEP_COUNT:
        raise ValueError(f"dt = {dt:g} needs {step_count:.3g} steps; the limit is {_MAX_STEP_COUNT:,}")
    is_on_grid = abs(positions - positions.round()) <= _GRID_TOLERANCE
    is_on_grid[:, 1:] &= np.diff(positions) > 2 * _GRID_TOLERANCE
    if is_map and not is_on_grid.all():
        raise ValueError(
            f"times must be multiples of the Map's dt = {dt:g} from the first time; "
            f"got {times[~is_on_grid][0]:g}"
        )
    positions = np.where(is_on_grid, positions.round(), positions).T
    starts, ends = positions[:-1], positions[1:]
    rows, offsets, saves = _enumerate_steps((np.ceil(ends) - np.floor(starts)).max(axis=1))
    ticks = np.floor(starts[rows]) + offsets[:, None]
    sizes = np.minimum(ticks + 1, ends[rows]) - np.maximum(ticks, starts[rows])
    return StepGrid(rows, dt * sizes.clip(0), saves)


def count_substeps(times: Array, max_step: float) -> Array:
    """Return for each interval the number of equal steps of at most `max_step` that cover it."""
    return np.ceil(np.diff(times).max(axis=0) / max_step - _GRID_TOLERANCE).clip(1)


def build_subdivided_grid(times: Array, counts: Array, stage_count: int) -> StepGrid:
    """Return `counts` equal steps in each interval, of an exponential method if the system is a network."""
    rows, _, saves = _enumerate_steps(counts)
    return StepGrid(rows, (np.diff(times) / counts).T[rows], saves, stage_count, True)


def _enumerate_steps(counts: Array) -> tuple[Array, Array, Array]:
    """Return each step's interval, its index within that interval, and each interval's last step."""
    counts = counts.astype(int)
    rows, ends = np.repeat(np.arange(len(counts)), counts), np.cumsum(counts)
    return rows, np.arange(len(rows)) - (ends - counts)[rows], ends - 1


def integrate_on_grid(
    problem: TrajectoryProblem,
    trials: Trials,
    grid: StepGrid,
    noise: StateNoise | None = None,
    *,
    is_forward_mode: bool = False,
) -> Array:
    """Return the traced states (T, K, N). Set `is_forward_mode` under a JVP."""
    start, has_substeps = problem.get_start(trials), len(grid.rows) > len(grid.saves)
    u = trials.u.swapaxes(0, 1)
    u = u[grid.rows] if has_substeps else u[:-1]
    sizes = (grid.sizes if grid.sizes.shape[1] == 1 else grid.sizes[:, trials.index])[..., None]
    is_active = (grid.rows[:, None] < trials.last_index)[..., None] & (sizes > 0)
    increments = None
    if noise is not None:
        variances = sizes
        if grid.is_exponential and isinstance(problem.model, NetworkModel):
            half_tau = problem.model.parameters["tau"] / 2
            variances = -half_tau * jnp.expm1(-sizes / half_tau)
        key = jax.random.fold_in(jax.random.key(noise.seed), noise.draw_index)
        draws = jax.random.normal(key, (len(sizes), *start.shape), start.dtype)
        increments = jnp.where(is_active, noise.amplitude * jnp.sqrt(variances) * draws, 0)
    stage_sizes = [sizes / 2, sizes][-grid.stage_count :]
    if isinstance(problem.model, NetworkModel):
        flow = problem.model.bind_input(u)
        gains = [-jnp.expm1(-h / flow.tau) if grid.is_exponential else h / flow.tau for h in stage_sizes]
        steps = [flow.constant] * grid.stage_count, gains, increments
        arguments = flow.replace_constant(None), is_active, steps, start
        states = _scan_network(*arguments)[0] if is_forward_mode else _integrate_network(*arguments)
    else:
        states = _scan_equation(problem.model, (is_active, u, stage_sizes, increments), start)
    return jnp.concatenate([start[None], states[grid.saves] if has_substeps else states])


def _scan_equation(model: EquationModel, steps: Any, start: Array) -> Array:
    def take_step(state: Array, step: Any) -> tuple[Array, Array]:
        is_active, u, stage_sizes, increment = step
        flow, point = model.bind_input(u), state
        for size in stage_sizes:
            point = (
                flow.compute_next_state(point) if flow.is_map else state + size * flow.compute_velocity(point)
            )
        state = jnp.where(is_active, point if increment is None else point + increment, state)
        return state, state

    return jax.lax.scan(take_step, start, steps)[1]


def _scan_network(flow: NetworkFlow, is_active: Array, steps: Any, start: Array) -> tuple[Array, list[Array]]:
    """Return the state after each step, and for each stage the rates that the weights multiply."""
    weights, activation = flow.weights.optimize_layout(), flow.activation
    if start.dtype == np.float32 and isinstance(activation, BuiltinActivation):
        activation = _reuse_output_for_slope(activation)

    def take_step(state: Array, step: Any) -> tuple[Array, Any]:
        is_active, (constants, gains, increment) = step
        point, stage_rates = state, []
        for constant, gain in zip(constants, gains, strict=True):
            stage_rates.append(point if flow.form == "rate" else activation(point))
            drive = weights.multiply_vectors(stage_rates[-1]) + constant
            point = state + gain * ((activation(drive) if flow.form == "rate" else drive) - state)
        state = jnp.where(is_active, point if increment is None else point + increment, state)
        return state, (state, stage_rates)

    return jax.lax.scan(take_step, start, (is_active, steps))[1]


@functools.cache
def _reuse_output_for_slope(activation: BuiltinActivation) -> BuiltinActivation:
    """Return the activation with a slope that needs no second exponential. It underflows in saturation."""
    function = jax.custom_jvp(lambda drive: activation.function(drive))
    function.defjvps(lambda tangent, rate, _: activation.compute_slope_from_output(rate) * tangent)
    return dataclasses.replace(activation, function=function)


@jax.custom_vjp
def _integrate_network(flow: NetworkFlow, is_active: Array, steps: Any, start: Array) -> Array:
    return _scan_network(flow, is_active, steps, start)[0]


def _record_network(flow: NetworkFlow, is_active: Array, steps: Any, start: Array) -> tuple[Array, Any]:
    scan = functools.partial(_scan_network, flow, is_active)
    states, pull_back, stage_rates = jax.vjp(scan, steps, start, has_aux=True)
    return states, (flow, pull_back, stage_rates)


def _pull_back_network(record: Any, cotangent: Array) -> tuple[Any, ...]:
    flow, pull_back, stage_rates = record
    step_cotangents, start_cotangent = pull_back(cotangent)

    def correlate_drives(flow: NetworkFlow) -> Array:
        pairs = zip(stage_rates, step_cotangents[0], strict=True)
        return sum(jnp.sum(flow.weights.multiply_vectors(rates) * delta) for rates, delta in pairs)

    return jax.grad(correlate_drives, allow_int=True)(flow), None, step_cotangents, start_cotangent


_integrate_network.defvjp(_record_network, _pull_back_network)


def _compute_loss(
    learned: Any, problem: TrajectoryProblem, trials: Trials, grid: StepGrid, noise: Any, dtype: Any
) -> Array:
    problem = problem.apply_learned(learned)

    def cast_array(array: Array) -> Array:
        return array.astype(dtype) if array.dtype == np.float64 else array

    loss = problem.loss
    problem, trials, grid, noise = jax.tree.map(cast_array, (problem, trials, grid, noise))
    problem = dataclasses.replace(problem, loss=loss)
    return problem.compute_loss(integrate_on_grid(problem, trials, grid, noise), trials).astype(np.float64)


# Both take the learned variables, the problem, the trials, the grid, the noise or None, and the dtype.
compute_grid_loss = jax.jit(_compute_loss, static_argnums=5)
differentiate_grid_loss = jax.jit(jax.value_and_grad(_compute_loss), static_argnums=5)
