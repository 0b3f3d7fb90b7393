"""Validation of the arguments of `simulate`, and their conversion to the arguments of the loops."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, get_namespace, is_traced
from ctrnn.core.closures import Closure
from ctrnn.core.labels import align_labels
from ctrnn.core.records import pytree_dataclass, static_field
from ctrnn.core.validation import get_batch_size, validate_array, validate_count, validate_number
from ctrnn.execution.threads import limit_blas_threads
from ctrnn.solvers.inputs import Signal, append_infinity, build_function_forcing, build_sampled_forcing
from ctrnn.solvers.noise import bound_network_step, estimate_initial_step, fit_step_to_times
from ctrnn.solvers.problem import (
    LoopArguments,
    Patterns,
    Problem,
    align_to_map_steps,
    broadcast_array,
    initialize_progress,
    split_flow,
)
from ctrnn.solvers.scanning import MIN_STEPS, scan_input
from ctrnn.solvers.selection import is_scipy_solver, select_first_stage, validate_solver
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.equations import Map
from ctrnn.systems.network import Network
from ctrnn.systems.network_flow import NetworkFlow
from ctrnn.systems.system import System

DEFAULT_RTOL = 1e-6
MAX_STEPS = 250_000_000  # evaluations are counted in int32
_DEFAULT_MAX_STEPS = 1_000_000
_STEPS_PER_BREAKPOINT = 20  # added to the default limit
_BREAKPOINTS_PER_SEGMENT = 50  # in `select_first_stage`: each restarts the transient of a stiff method

_MIN_ATOL = 1e-30  # a variable that stays at zero must pass with atol = 0
_NETWORK_ATOL_FRACTION = 1e-8  # of each unit's scale
# A vector field has no known scale, so its default error control is relative down to this fraction of each
# variable's peak. Robertson's problem decays by 8 decades and more.
_PEAK_ATOL_FRACTION = 1e-12
_MAX_FAST_PATH_NUMBER = 1e300  # converts to float64 without overflow


@pytree_dataclass
class SolverSettings:
    """The validated options of `simulate`."""

    rtol: Array
    atol: Array | None
    dt: Array | None
    max_step: Array | None
    max_steps: int | None
    noise: Array | None
    seed: Array
    solver: Any = static_field()


def validate_settings(
    net: System,
    solver: Any,
    rtol: Any,
    atol: Any,
    dt: Any,
    max_step: Any,
    max_steps: Any,
    noise: Any,
    seed: Any,
) -> SolverSettings:
    """Validate the options of `simulate`, separately and in combination."""
    noise = _validate_per_variable("noise", noise, net)
    noise = noise if is_traced(noise) or noise.any() else None
    rtol = validate_number("rtol", rtol, minimum=0)
    if isinstance(net, Map):
        options = {"atol": atol, "dt": dt, "max_step": max_step, "noise": noise}
        options["rtol"] = rtol if is_traced(rtol) or rtol != DEFAULT_RTOL else None
        options["solver"] = None if isinstance(solver, str) and solver == "auto" else solver
        if names := [name for name, value in options.items() if value is not None]:
            raise ValueError(
                f"{' and '.join(names)} cannot be set for a Map, which is iterated exactly with its own "
                f"dt = {net.dt:g}"
                + "; pass random samples as u=ctrnn.Signal(times, values)"
                * (noise is not None)
            )
    dt = validate_solver(solver, dt)
    max_step = None if max_step is None else validate_number("max_step", max_step, greater_than=0)
    if dt is not None and max_step is not None and not is_traced(dt, max_step) and dt > max_step:
        raise ValueError(f"dt = {dt:g} fixes the step, so it must not exceed max_step = {max_step:g}")
    if noise is not None and (is_scipy_solver(solver) or solver == "radau9"):
        raise ValueError(f"noise needs fixed steps, which solver={solver!r} does not take; use solver='auto'")
    return SolverSettings(
        rtol,
        None if atol is None else _validate_per_variable("atol", atol, net) + _MIN_ATOL,
        net.dt if isinstance(net, Map) else dt,
        max_step,
        None if max_steps is None else validate_count("max_steps", max_steps, maximum=MAX_STEPS),
        noise,
        seed if is_traced(seed) else np.uint32(validate_count("seed", seed, minimum=0, maximum=2**32 - 1)),
        solver,
    )


def _validate_per_variable(name: str, value: Any, net: System) -> Array:
    """Convert the argument `name` to a non-negative number or vector (N,)."""
    if type(value) in (int, float) and 0 <= value < _MAX_FAST_PATH_NUMBER:  # ten times faster
        return np.float64(value)
    array = validate_array(name, align_labels(name, value, net.unit_labels))
    if array.shape not in [(), (net.size,)]:
        raise ValueError(f"{name} must be a number or have shape ({net.size},); got shape {array.shape}")
    if not is_traced(array) and (array < 0).any():
        raise ValueError(f"{name} must not be negative; got {array.min():g}")
    return array


def validate_constant_input(net: System, u: Any, x0: Array, times: Array) -> Array:
    """Convert a constant input to (inputs,) or (K, inputs), and reject one that could be a time series."""
    if getattr(u, "ndim", None) == 3 or (isinstance(u, list | tuple) and validate_array("u", u).ndim == 3):
        raise ValueError("a 3-D u is not a constant input: pass samples as u=ctrnn.Signal(times, values)")
    if getattr(u, "shape", None) == times.shape != (net.input_size,):
        raise ValueError(
            f"u has {len(times)} values, one for each time, but a constant input has {net.input_size}: "
            "pass samples as u=ctrnn.Signal(times, values)"
        )
    u = net.validate_input(u)
    if u.ndim == 2 and len(u) == len(times) and not (x0.ndim == 2 and len(x0) == len(times)):
        raise ValueError(
            f"u is ambiguous: its {len(u)} rows could be samples at the {len(u)} times, or a batch of "
            "constant inputs. For samples pass u=ctrnn.Signal(times, u); "
            f"for a batch give x0 {len(u)} rows too"
        )
    return u


def build_problem(
    net: System,
    flow: DynamicalSystem,
    times: Array,
    x0: Array,
    u: Array | Signal | Closure,
    settings: SolverSettings,
) -> tuple[LoopArguments, int | None]:
    """Return the arguments of the loops, and K if an argument has that axis. `flow` holds a constant u."""
    origin, dt, max_step = times[0], settings.dt, settings.max_step
    elapsed = times - origin
    save_times, duration = append_infinity(elapsed), elapsed[-1]
    forcing: Any = None
    breakpoints = input_rows = input_magnitude = None
    is_input_resolved = True
    # A state that is interpolated within a step would have too little noise.
    ends_steps_at_saves = settings.noise is not None and dt is None
    if isinstance(u, Signal):
        extra_breakpoints = elapsed if ends_steps_at_saves else None
        forcing, breakpoints, input_rows = build_sampled_forcing(net, u, origin, extra_breakpoints)
        input_magnitude = u.compute_mean_magnitude(origin, times[-1])
    elif isinstance(u, Closure):
        forcing, input_rows = build_function_forcing(net, u, origin)
        breakpoints = None if flow.is_discrete else save_times
        if dt is None:
            tau = net.tau if isinstance(net, Network) else None
            breakpoints, input_magnitude, is_input_resolved = scan_input(u, origin, save_times, tau)
        max_step = duration / MIN_STEPS if max_step is None else max_step
    elif ends_steps_at_saves:
        breakpoints = save_times
    batch_size = get_batch_size(
        x0=x0, u=flow.constant if input_rows is None else np.empty((len(input_rows), 0))
    )
    shape = batch_size or 1, net.size
    start = broadcast_array(x0, shape)

    if ends_steps_at_saves:
        dt = _choose_noise_step(flow, start, settings.noise, elapsed, max_step)
    max_steps = _compute_max_steps(settings.max_steps, duration, max_step if dt is None else dt, breakpoints)
    if is_traced(is_input_resolved):  # no error can be raised, so the run fails
        max_steps = jnp.where(is_input_resolved, max_steps, 0)
    shared_flow, pattern_data = split_flow(flow, shape)
    problem = Problem(shared_flow, settings.rtol, max_steps, dt, max_step, save_times, breakpoints, forcing)
    batch_indices = None
    if settings.noise is not None:
        problem = dataclasses.replace(
            problem, noise=broadcast_array(settings.noise, shape[1:]), seed=settings.seed
        )
        batch_indices = np.arange(shape[0])

    if settings.atol is not None:
        atol = settings.atol
    elif isinstance(net, Network):
        atol = _NETWORK_ATOL_FRACTION * (
            _compute_network_scale(net, flow, start, input_magnitude) if dt is None else 1
        )
    else:
        adapts_atol = not is_scipy_solver(settings.solver)
        atol = _compute_initial_atol(
            start, flow.constant if input_magnitude is None else input_magnitude, adapts_atol
        )
        if adapts_atol and dt is None:
            problem = dataclasses.replace(problem, peak_rtol=np.float64(_PEAK_ATOL_FRACTION))
    durations = broadcast_array(duration, shape[:1])
    patterns = Patterns(pattern_data, broadcast_array(atol, shape), durations, input_rows, batch_indices)

    breakpoint_count = 0 if breakpoints is None else len(breakpoints if isinstance(u, Signal) else save_times)
    segment_duration = duration / (1 + breakpoint_count / _BREAKPOINTS_PER_SEGMENT)
    first_stage = select_first_stage(settings.solver, flow, dt, segment_duration)
    progress = initialize_progress(start, method=first_stage, extremes=problem.peak_rtol is not None)
    return (*align_to_map_steps(problem, patterns), progress), batch_size


def _compute_network_scale(
    net: Network, flow: DynamicalSystem, start: Array, input_magnitude: Array | None
) -> Array:
    """Return each unit's scale (K, N), given the mean magnitude of each time-varying input."""
    amplitude, weights = input_magnitude, net.input_weights
    if input_magnitude is not None:
        amplitude = (
            net.project_input(input_magnitude) if weights is None else input_magnitude @ abs(weights).T
        )
    if is_traced(flow, start, amplitude):
        return _compute_traced_floor(*jax.lax.stop_gradient((flow, start, amplitude)))
    with np.errstate(all="ignore"), limit_blas_threads(start.size * net.size):
        return _compute_floor(flow, start, amplitude)


def _compute_floor(flow: DynamicalSystem, start: Array, amplitude: Array | None) -> Array:
    floor = flow.compute_scale_floor(start)
    if amplitude is None:
        return floor
    # An input may be large only late in the run, so it can only lower the scale.
    return floor.clip(None, flow.compute_scale_floor(start, amplitude))


_compute_traced_floor = jax.jit(_compute_floor)


def _compute_initial_atol(start: Array, input_magnitude: Array, adapts_atol: bool) -> Array:
    """Return the default atol (K, N) of a vector field at time 0.

    A variable that starts at zero takes the smallest nonzero magnitude among x0, the inputs and 1. If the
    loop `adapts_atol` to the variable's peak, it starts from a small fraction of that.
    """
    if is_traced(start, input_magnitude):
        start, input_magnitude = jax.lax.stop_gradient((start, input_magnitude))
    xp = get_namespace(start, input_magnitude)
    smallest_start, smallest_input = (
        xp.where(values != 0, abs(values), 1).min(axis=-1, keepdims=True, initial=1)
        for values in (start, input_magnitude)
    )
    fallback = xp.minimum(smallest_start, smallest_input) * (_PEAK_ATOL_FRACTION if adapts_atol else 1)
    return _PEAK_ATOL_FRACTION * xp.where(start != 0, abs(start), fallback)


def _choose_noise_step(
    flow: DynamicalSystem, start: Array, noise: Array, elapsed: Array, max_step: Array | None
) -> Array:
    if isinstance(flow, NetworkFlow):
        step = bound_network_step(flow)
    elif len(elapsed) == 1:
        return np.float64(1)
    else:
        arguments = flow, start, noise, elapsed[-1]
        step = estimate_initial_step(
            *(jax.lax.stop_gradient(arguments) if is_traced(arguments) else arguments)
        )
    return fit_step_to_times(
        step if max_step is None else get_namespace(step, max_step).minimum(step, max_step), elapsed
    )


def _compute_max_steps(
    max_steps: int | None, duration: Array, step: Array | None, breakpoints: Array | None
) -> Array:
    """Return the user's limit, or the default plus the steps that `step` and the breakpoints require."""
    if max_steps is not None:
        return np.int32(max_steps)
    extra_steps = _DEFAULT_MAX_STEPS + (
        0 if breakpoints is None else _STEPS_PER_BREAKPOINT * len(breakpoints)
    )
    if step is None:
        return np.int32(min(extra_steps, MAX_STEPS))
    if is_traced(duration, step):
        return jnp.minimum(extra_steps + jnp.nan_to_num(duration / step), MAX_STEPS).astype(np.int32)
    required_steps = duration / step if duration else 0
    if required_steps > MAX_STEPS:
        raise ValueError(
            f"a duration of {duration:g} needs {required_steps:.3g} steps of size {step:g}, beyond the limit "
            f"of {MAX_STEPS:,}: increase dt or max_step, or shorten the run"
        )
    return np.int32(extra_steps + required_steps)
