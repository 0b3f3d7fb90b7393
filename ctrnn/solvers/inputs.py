"""Time-varying inputs: sampled signals and functions of t, and the forcing terms that kernels take."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, get_namespace, is_traced
from ctrnn.core.closures import Closure, trace_closure
from ctrnn.core.labels import Labels, find_order, get_labels
from ctrnn.core.precision import get_product_precision
from ctrnn.core.records import pytree_dataclass, static_field
from ctrnn.core.validation import validate_array
from ctrnn.execution.rowwise import map_rows
from ctrnn.systems.network import Network
from ctrnn.systems.system import System

_INFINITY = np.array([np.inf])
_MIN_SPAN, _MAX_SPAN = 1e-300, 1e300  # outside this range, steps underflow or overflow


@jax.tree_util.register_pytree_node_class
class Signal:
    """An input given by samples. No solver step crosses the time of a sample.

    The first and last samples also apply before and after `times`.

    Args:
        times: The sample times (T,), strictly increasing.
        values: The samples (T, inputs), or (K, T, inputs) for a batch, or (T,) for one input.
        hold: True (default) holds each sample until the next. False interpolates linearly.

    Raises:
        ValueError: If `times` do not increase, or `values` are not finite or have the wrong shape.
    """

    __slots__ = ("hold", "labels", "times", "values")

    def __init__(self, times: Any, values: Any, hold: bool = True) -> None:
        self.times = validate_times("the signal's times", times)
        self.labels = get_labels(values) if hasattr(values, "columns") else None
        values = validate_array("the signal's values", values)
        self.values = values[:, None] if values.ndim == 1 else values
        if self.values.ndim not in (2, 3) or self.values.shape[-2] != len(self.times) or not values.size:
            raise ValueError(
                f"the signal's values must have shape (T, inputs) or (K, T, inputs), with a row for each of "
                f"its T = {len(self.times)} times; got {values.shape}"
            )
        if not isinstance(hold, bool | np.bool_):
            raise ValueError(f"hold must be True or False; got {hold!r}")
        self.hold = bool(hold)

    def align_columns(self, net: System) -> "Signal":
        """Return the signal with labelled columns in the order of the system's inputs."""
        order = find_order("the signal's values", self.labels, net.input_labels)
        return self if order is None else Signal(self.times, self.values[..., order], self.hold)

    def compute_mean_magnitude(self, start: Array, end: Array) -> Array:
        """Return the time average of |u| with held samples, of shape (inputs,) or (K, inputs)."""
        xp = get_namespace(self.times, self.values, start, end)
        durations = xp.diff(xp.clip(self.times[1:], start, end), prepend=start, append=end)
        return xp.einsum("t,...ti->...i", durations / xp.where(end > start, end - start, 1), abs(self.values))

    def interpolate_values(self, times: Array) -> Array:
        """Return the input at `times` (M,), of shape (M, inputs) or (K, M, inputs)."""
        xp = get_namespace(self.times, self.values, times)
        values, previous = (
            xp.asarray(self.values),
            xp.maximum(xp.searchsorted(self.times, times, "right") - 1, 0),
        )
        if self.hold:
            return values[..., previous, :]
        fractions = (xp.interp(times, self.times, xp.arange(len(self.times))) - previous)[:, None]
        following = xp.minimum(previous + 1, len(self.times) - 1)
        return (1 - fractions) * values[..., previous, :] + fractions * values[..., following, :]

    def tree_flatten(self) -> tuple[tuple[Array, Array], tuple[bool, Labels]]:
        """Return the leaves and the static data of the pytree."""
        return (self.times, self.values), (self.hold, self.labels)

    @classmethod
    def tree_unflatten(cls, structure: tuple[bool, Labels], arrays: tuple[Array, Array]) -> "Signal":
        """Rebuild the pytree, without validation."""
        signal = object.__new__(cls)
        (signal.hold, signal.labels), (signal.times, signal.values) = structure, arrays
        return signal

    def __repr__(self) -> str:
        return (
            f"Signal(times=<array {self.times.shape}>, values=<array {self.values.shape}>, hold={self.hold})"
        )


def validate_times(name: str, value: Any) -> Array:
    """Convert the argument `name` to a strictly increasing vector. Traced values are not checked."""
    times = validate_array(name, value)
    if times.ndim != 1 or not times.size:
        raise ValueError(
            f"{name} must be a list of at least one time, such as [0, 10]; got shape {times.shape}"
        )
    if isinstance(times, jax.core.Tracer) or len(times) == 1:
        return times
    if (unordered := (times[1:] <= times[:-1]).nonzero()[0]).size:
        index = unordered[0]
        raise ValueError(
            f"{name} must be strictly increasing, but entry {index + 1} is {times[index + 1]:g} "
            f"after {times[index]:g}"
        )
    span = float(times[-1]) - float(times[0])
    if not _MIN_SPAN <= span <= _MAX_SPAN:
        raise ValueError(f"{name} must span from {_MIN_SPAN:g} to {_MAX_SPAN:g}; they span {span:g}")
    return times


def append_infinity(times: Array) -> Array:
    """Append the sentinel that the loops expect: a time that is never reached."""
    return (jnp if isinstance(times, jax.core.Tracer) else np).concatenate([times, _INFINITY])


@pytree_dataclass
class _LinearSegment:
    value: Array
    rate: Array | None  # None for a constant
    start_time: Array | None

    def __call__(self, time: Array) -> Array:
        return self.value if self.rate is None else self.value + self.rate * (time - self.start_time)


@pytree_dataclass
class SampledForcing:
    """A signal as kernels take it. Its times are the problem's breakpoints."""

    input_matrix: Array | None  # (inputs, N), or None for the identity
    values: Array  # (breakpoints, inputs); the patterns of a batch are concatenated
    hold: bool = static_field()

    def select_segment(self, breakpoints: Array, index: Array, input_row: Array | None) -> _LinearSegment:
        """Return one pattern's forcing on the segment that ends at `breakpoints[index]`."""
        first_row, previous = 0 if input_row is None else input_row, jnp.maximum(index - 1, 0)
        value = _project_input(self.input_matrix, self.values[first_row + previous])
        if self.hold:
            return _LinearSegment(value, None, None)
        is_interior = (index > 0) & jnp.isfinite(breakpoints[index])
        duration = jnp.where(is_interior, breakpoints[index] - breakpoints[previous], 1)
        end_value = _project_input(self.input_matrix, self.values[first_row + previous + is_interior])
        return _LinearSegment(value, (end_value - value) / duration, breakpoints[previous])


@pytree_dataclass
class FunctionForcing:
    """A function of t as kernels take it. The loops count time from `origin`."""

    input_matrix: Array | None
    function: Closure
    origin: Array
    input_row: Array | None = None  # selects a pattern, if the function returns a batch

    def select_segment(self, breakpoints: Array, index: Array, input_row: Array | None) -> "FunctionForcing":
        """Return one pattern's forcing, which is the same on every segment."""
        return FunctionForcing(self.input_matrix, self.function, self.origin, input_row)

    def __call__(self, time: Array) -> Array:
        """Return the addition to `flow.constant`."""
        value = evaluate_function(self.function, self.origin + time)
        return _project_input(self.input_matrix, value if self.input_row is None else value[self.input_row])


def evaluate_function(function: Closure, time: Array) -> Array:
    """Evaluate a traced function of t, in the precision of `time`."""
    return function(time.astype(function.argument_dtype)).astype(time.dtype)


def evaluate_input(u: Array | Signal | Closure, times: Array) -> Array:
    """Return the input at `times` (T,), in a shape that broadcasts to (K, T, inputs)."""
    if isinstance(u, Signal):
        return u.interpolate_values(times)
    if isinstance(u, Closure):
        return map_rows(_evaluate_row, u, times[:, None]).swapaxes(0, -2)
    return u[..., None, :]


def _evaluate_row(function: Closure, row: Array) -> Array:
    return evaluate_function(function, row[0])


def _project_input(input_matrix: Array | None, value: Array) -> Array:
    return (
        value if input_matrix is None else jnp.matmul(value, input_matrix, precision=get_product_precision())
    )


def build_input_matrix(net: System) -> Array | None:
    """Return the matrix (inputs, N) of `net.project_input`, or None for the identity."""
    if not isinstance(net, Network):
        return None
    if net.input_weights is not None:
        return net.input_weights.T
    return None if net.inputs is None else net.project_input(np.eye(net.input_size))


def build_sampled_forcing(
    net: System, signal: Signal, origin: Array, extra_breakpoints: Array | None = None
) -> tuple[SampledForcing, Array, Array | None]:
    """Return the forcing, its breakpoints, and for a batch the first row of each pattern."""
    times, values = signal.times - origin, signal.values
    if values.shape[-1] != net.input_size:
        raise ValueError(
            f"the signal must have one column for each of the system's {net.input_size} inputs; "
            f"its values have shape {values.shape}"
        )
    if extra_breakpoints is not None and not is_traced(times, extra_breakpoints):
        shifted = Signal.tree_unflatten((signal.hold, None), (times, values))
        times = np.union1d(times, extra_breakpoints)
        values = shifted.interpolate_values(times)
    input_rows = np.arange(len(values)) * len(times) if values.ndim == 3 else None
    forcing = SampledForcing(build_input_matrix(net), values.reshape(-1, net.input_size), signal.hold)
    return forcing, append_infinity(times), input_rows


def trace_input(net: System, function: Callable[[Array], Any]) -> Closure:
    """Trace a function of t as one that returns (inputs,) or (K, inputs). A number applies to every input."""

    def compute_input(time: Array) -> Array:
        value = jnp.asarray(function(time))
        if jnp.iscomplexobj(value):
            raise ValueError("u(t) must return real numbers; got complex ones")
        if value.ndim > 2 or value.shape[-1:] not in [(), (net.input_size,)] or 0 in value.shape[:-1]:
            raise ValueError(
                f"u(t) must return shape ({net.input_size},) or (K, {net.input_size}), one column for each "
                f"input; got {value.shape}"
            )
        return value * jnp.ones(net.input_size, time.dtype)

    return trace_closure("u", compute_input, jax.ShapeDtypeStruct((), jnp.result_type(float)))


def build_function_forcing(
    net: System, function: Closure, origin: Array
) -> tuple[FunctionForcing, Array | None]:
    """Return the forcing, and for a batch the row of each pattern."""
    (shape,) = function.shapes
    input_rows = np.arange(shape[0]) if len(shape) == 2 else None
    return FunctionForcing(build_input_matrix(net), function, origin), input_rows
