"""The initial value problem that all solvers receive, and the interface of a compared solver."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ctrnn.core.arrays import Array, get_namespace, is_traced
from ctrnn.core.closures import Closure
from ctrnn.core.precision import use_float64
from ctrnn.core.validation import get_batch_size
from ctrnn.solvers import Signal, StepHistory, simulate
from ctrnn.solvers.inputs import trace_input, validate_times
from ctrnn.solvers.problem_setup import validate_constant_input
from ctrnn.solvers.scanning import MIN_STEPS
from ctrnn.systems.equations import Map
from ctrnn.systems.system import System, bind_concrete_input, validate_system

ATOL_RATIO = 1e-2  # atol / rtol at a state scale of 1, as in the defaults of `simulate`
_INPUT_SAMPLE_COUNT = 8
_MIN_UNSCALED_MAGNITUDE = 0.01  # for smaller states, an absolute error would hide the solvers' differences


@dataclasses.dataclass(frozen=True)
class BenchmarkProblem:
    """A validated simulation. x0 has shape (K, N), and a constant or sampled input has the axis K too."""

    system: System
    times: Array
    x0: Array
    u: Any
    traced_u: Array | Signal | Closure

    @property
    def duration(self) -> float:
        """The length of the time interval."""
        return float(self.times[-1] - self.times[0])

    @functools.cached_property
    def state_scale(self) -> float:
        """The magnitude below which errors are absolute: 1, or a power of ten for much smaller states."""
        times = np.linspace(self.times[0], self.times[-1], _INPUT_SAMPLE_COUNT)
        inputs = np.concatenate([self.evaluate_inputs(time) for time in times])
        origin = np.zeros((len(inputs), self.system.size))
        forcing = bind_concrete_input(self.system, inputs).compute_residual(origin)
        magnitude = max(abs(forcing[np.isfinite(forcing)]).max(initial=0), abs(self.x0).max()) or 1
        if magnitude < _MIN_UNSCALED_MAGNITUDE:  # the state may still grow
            states = simulate(self.system, self.times, x0=self.x0, u=self.u, throw=False).x
            magnitude = np.nanmax(abs(states)) or 1
        return 1.0 if magnitude >= _MIN_UNSCALED_MAGNITUDE else 10.0 ** np.ceil(np.log10(magnitude))

    @property
    def atol_ratio(self) -> float:
        """The ratio of atol to rtol for every solver."""
        return ATOL_RATIO * self.state_scale

    @property
    def breakpoints(self) -> Array:
        """The interior times at which the input or its derivative is discontinuous."""
        times = self.u.times if isinstance(self.u, Signal) else np.empty(0)
        return times[(times > self.times[0]) & (times < self.times[-1])]

    @property
    def max_step(self) -> float:
        """The step limit that `simulate` applies to an input function, so that no solver skips a pulse."""
        return self.duration / MIN_STEPS if callable(self.u) else np.inf

    def evaluate_inputs(self, time: float) -> Array:
        """Return the inputs (K, inputs) of all patterns at `time`."""
        with use_float64():
            values = evaluate_input(self.traced_u, np.float64(time), np.arange(len(self.x0)))
        return np.broadcast_to(values, (len(self.x0), self.system.input_size))

    def compute_errors(self, x: Array, reference: Array) -> Array:
        """Return the maximum over the last axis of |x - reference| / max(state_scale, |reference|)."""
        return (np.abs(x - reference) / np.maximum(self.state_scale, np.abs(reference))).max(axis=-1)


def build_problem(system: System, times: Any, x0: Any, u: Any) -> BenchmarkProblem:
    """Validate the arguments of a simulation, and broadcast them to a batch."""
    if isinstance(system, Map):
        raise ValueError(
            "compare_solvers needs a Network or a VectorField; got a Map, which is iterated and needs no ODE "
            "solver. Use ctrnn.simulate, or pass the system that the map discretises"
        )
    system, times = validate_system(system), validate_times("times", times)
    x0 = system.validate_state(x0)
    if is_traced(system, times, x0, u):
        raise ValueError("compare_solvers needs concrete arrays: call it outside jit, vmap and grad")
    if len(times) < 2:
        raise ValueError("times must contain at least a start and an end, such as [0, 10]")
    if callable(u):
        with use_float64():
            traced_u: Any = trace_input(system, u)
            first_input = system.validate_input(np.asarray(traced_u(times[0])))
        count = get_batch_size(x0=x0, u=first_input) or 1
    elif isinstance(u, Signal):
        u = u.align_columns(system)
        count = get_batch_size(x0=x0, u=system.validate_input(u.values[..., 0, :])) or 1
        u = traced_u = Signal(u.times, np.broadcast_to(u.values, (count, *u.values.shape[-2:])), u.hold)
    else:
        u = validate_constant_input(system, u, x0, times)
        count = get_batch_size(x0=x0, u=u) or 1
        u = traced_u = np.broadcast_to(u, (count, system.input_size))
    return BenchmarkProblem(system, times, np.broadcast_to(x0, (count, system.size)), u, traced_u)


def evaluate_input(u: Array | Signal | Closure, time: Array, pattern: Array) -> Array:
    """Return the input of the pattern with index `pattern` at `time`, in NumPy or in a kernel."""
    xp = get_namespace(time)
    if isinstance(u, Closure):
        values = xp.asarray(u(time))
        return values[pattern] if values.ndim == 2 else values
    if not isinstance(u, Signal):
        return u[pattern]
    index = xp.searchsorted(u.times, time, side="right")
    left, right = xp.maximum(index - 1, 0), xp.minimum(index, len(u.times) - 1)
    if u.hold:
        return u.values[pattern, left]
    fraction = (time - u.times[left]) / xp.where(right > left, u.times[right] - u.times[left], np.inf)
    return (1 - fraction) * u.values[pattern, left] + fraction * u.values[pattern, right]


class SolverOutput(NamedTuple):
    """The states (K, T, N), and for each pattern its success and work. An unknown count is None."""

    x: Array
    ok: Array
    steps: Array
    rejected: Array | None
    evaluations: Array | None
    method: str = ""

    @property
    def attempts(self) -> Array:
        """The accepted and the rejected steps of each pattern."""
        return self.steps if self.rejected is None else self.steps + self.rejected


@dataclasses.dataclass(frozen=True)
class BenchmarkSolver:
    """A solver bound to a problem. Its setting is rtol, or dt if the step is fixed."""

    name: str
    library: str
    solve: Callable[[float, int], SolverOutput]  # of the setting and the maximum attempts for each pattern
    record_steps: Callable[[float, int], StepHistory]  # for the first pattern, with the same arguments
    uses_dense_jacobian: bool = False
    is_fixed_step: bool = False
