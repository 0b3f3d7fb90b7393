"""Run time against error for the methods that compute the gradient at an equilibrium."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, compute_padded_size
from ctrnn.core.precision import use_float64
from ctrnn.core.status import ConvergenceError
from ctrnn.learning.gradients import gradient
from ctrnn.presentation.progress import ProgressCallback
from ctrnn.reports.comparison import results
from ctrnn.reports.comparison.results import Measurement, MethodResult
from ctrnn.reports.comparison.solvers import BUILTIN_LIBRARY
from ctrnn.reports.comparison.timer import BenchmarkTimer, measure_min_seconds
from ctrnn.systems.equations import VectorField
from ctrnn.systems.network import Network

_REFERENCE_TOL = 1e-12
_TOLERANCES = (1e-2, 1e-4, 1e-6, 1e-8, 1e-10)
_TRUNCATED_STEP_COUNTS = (1, 4, 16, 64, 256, 1024)
_BPTT_DURATIONS = (2, 6, 18, 36)  # in decay times of the slowest mode
# BPTT is limited to 268 MB of states and to a number of multiplications, counting an overhead for each step.
_MAX_BPTT_VALUES, _MAX_BPTT_MULTIPLICATIONS, _STEP_OVERHEAD = 2**25, 2**33, 1000
_EARLY_STOP_FRACTION = 0.01  # of the target error; further step counts may each need a compilation


def get_gradient_methods(system: Network | VectorField) -> tuple[str, ...]:
    """Return the methods to compare. The truncated ones need a network's time constants."""
    truncated = ("neumann", "unrolled") if isinstance(system, Network) else ()
    return "adjoint", "direct", *truncated, "bptt"


def benchmark_gradients(
    system: Network | VectorField,
    u: Array,
    y: Array,
    x0: Array,
    dt: float,
    decay_steps: float,
    target: float,
    budget: float,
    update: ProgressCallback,
) -> list[MethodResult]:
    """Time each method on one pattern. The slowest decay time is `decay_steps` Euler steps of `dt`."""
    with use_float64():
        flow = system.bind_input(u)

    def compute_gradient(method: str, setting_name: str, setting: Any) -> Array:
        if method == "bptt":
            fields = ("weights", "constant") if isinstance(system, Network) else ("parameters",)
            with use_float64():
                arrays = _backpropagate_euler_steps(system, flow, y, x0, dt, setting, fields)
        else:
            result: Any = gradient(system, u, y, x0=x0, method=method, **{setting_name: setting})
            arrays = (result.weights, result.bias) if isinstance(system, Network) else result.parameters
        return np.concatenate([np.ravel(np.asarray(leaf)) for leaf in jax.tree.leaves(arrays)])

    reference = compute_gradient("direct", "tol", _REFERENCE_TOL)
    size = system.size
    max_steps = min(_MAX_BPTT_VALUES // size, _MAX_BPTT_MULTIPLICATIONS // (size**2 + _STEP_OVERHEAD))
    step_counts = sorted({compute_padded_size(math.ceil(factor * decay_steps)) for factor in _BPTT_DURATIONS})
    sweeps: dict[str, tuple[str, Sequence[Any]]] = {
        "adjoint": ("tol", _TOLERANCES),
        "direct": ("tol", _TOLERANCES),
        "neumann": ("steps", _TRUNCATED_STEP_COUNTS),
        "unrolled": ("steps", _TRUNCATED_STEP_COUNTS),
        "bptt": ("steps", [count for count in step_counts if count <= max_steps]),
    }
    entries = []
    for method in get_gradient_methods(system):
        setting_name, settings = sweeps[method]
        update(0, f"gradient: {method}")
        compute = functools.partial(compute_gradient, method, setting_name)
        entry = _sweep_settings(method, setting_name, settings, compute, reference, target, budget)
        if method == "bptt" and entry.best is None and step_counts[-1] > max_steps:
            entry.points.append(Measurement(step_counts[-1], results.TIMED_OUT))
        entries.append(entry)
        update()
    return results.rank_methods(entries)


def _sweep_settings(
    name: str,
    setting_name: str,
    settings: Sequence[Any],
    compute: Callable[[Any], Array],
    reference: Array,
    target: float,
    budget: float,
) -> MethodResult:
    timer, points = BenchmarkTimer(budget), []
    for setting in settings:
        if timer.remaining_seconds <= 0:
            points.append(Measurement(setting, results.TIMED_OUT))
            break
        call = functools.partial(compute, setting)
        try:
            seconds, values = timer.time_warm_call(call)
            error = float(np.abs(values - reference).max() / (np.abs(reference).max() or 1))
        except ConvergenceError:
            error = math.nan
        if not math.isfinite(error):
            points.append(Measurement(setting, results.FAILED))
            continue
        points.append(Measurement(setting, results.FINISHED, error, measure_min_seconds(call, seconds)))
        if setting_name == "steps" and error < _EARLY_STOP_FRACTION * target:
            break
    best = results.select_fastest(points, target)
    return MethodResult(name, BUILTIN_LIBRARY, setting_name, points, best, timer.compile_seconds)


@functools.partial(jax.jit, static_argnames=("step_count", "fields"))
def _backpropagate_euler_steps(
    system: Any, flow: Any, y: Array, x0: Array, dt: Array, step_count: int, fields: tuple[str, ...]
) -> Any:
    """Return the gradient of the squared error after the last step with respect to `fields` of `flow`."""

    def compute_loss(values: list[Any]) -> Array:
        varied = flow.replace_fields(**dict(zip(fields, values, strict=True)))
        state, _ = jax.lax.scan(
            lambda x, _: (x + dt * varied.compute_velocity(x), None), x0, length=step_count
        )
        return jnp.sum((y - system.apply_readout(varied.compute_output(state))) ** 2) / 2

    return jax.grad(compute_loss)([getattr(flow, name) for name in fields])
