"""The base class of the objects that users build: `Network`, `VectorField` and `Map`."""

import abc
from typing import Any, Generic, Self, TypeVar

from ctrnn.core.arrays import Array, is_traced
from ctrnn.core.labels import Labels, align_labels
from ctrnn.core.precision import use_float64
from ctrnn.core.validation import validate_patterns
from ctrnn.systems.dynamical_system import DynamicalSystem

MAX_STATE_SIZE = 32_768  # a dense Jacobian then takes 8.6 GB

FlowT = TypeVar("FlowT", bound=DynamicalSystem, covariant=True)


class System(abc.ABC, Generic[FlowT]):
    """An equation with its parameters, inputs and outputs, as an immutable pytree."""

    _is_validated = False  # JAX rebuilds a pytree without calling its constructor

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """N, the number of state variables."""

    @property
    @abc.abstractmethod
    def input_size(self) -> int:
        """The number of columns of u."""

    @property
    @abc.abstractmethod
    def output_size(self) -> int:
        """The number of columns of the output and of y."""

    @property
    def unit_labels(self) -> Labels:
        """The labels of the state variables, where they are known."""
        return None

    @property
    def input_labels(self) -> Labels:
        """The labels of the columns of u, where they are known."""
        return None

    @property
    def output_labels(self) -> Labels:
        """The labels of the columns of the output and of y, where they are known."""
        return None

    @abc.abstractmethod
    def replace(self, **changes: Any) -> Self:
        """Return a copy with some of the constructor's arguments changed."""

    @abc.abstractmethod
    def bind_input(self, u: Array | None = None) -> FlowT:
        """Return the equation under a validated constant input. Call it in the kernel's precision."""

    @abc.abstractmethod
    def has_hidden_tracers(self) -> bool:
        """Return whether a user's function reads values that belong to an enclosing jit, vmap or grad."""

    def project_input(self, u: Array) -> Array:
        """Return what the input u (..., inputs) adds to `DynamicalSystem.constant`."""
        return u

    def apply_readout(self, signal: Array) -> Array:
        """Return the output (..., outputs) from the result of `DynamicalSystem.compute_output`."""
        return signal

    def apply_readout_transpose(self, error: Array) -> Array:
        """Return the transpose of the linear map `apply_readout`, applied to `error` (..., outputs)."""
        return error

    def validate_input(self, u: Any) -> Array:
        """Convert a constant input to an array of shape (inputs,) or (K, inputs). None is zero."""
        return validate_patterns("u", align_labels("u", u, self.input_labels), self.input_size, "input")

    def validate_state(self, x: Any, name: str = "x0") -> Array:
        """Convert the argument `name` to an array of shape (N,) or (K, N). None is zero."""
        return validate_patterns(name, align_labels(name, x, self.unit_labels), self.size, "unit")

    def __copy__(self) -> Self:
        return self


SystemT = TypeVar("SystemT", bound=System)


def validate_system(net: SystemT) -> SystemT:
    """Reject anything but a system, and validate one whose arrays an optimiser has replaced."""
    if not isinstance(net, System):
        raise ValueError(
            f"net must be a ctrnn.Network, VectorField or Map, such as Network(weights); "
            f"got {format_type(net)}"
        )
    return net if net._is_validated or is_traced(net) else net.replace()


def format_type(value: Any) -> str:
    """Return the name of the type of `value` with its top-level package, such as "discrete.Network"."""
    return f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}".removeprefix("builtins.")


def bind_concrete_input(net: System[FlowT], u: Any = None, *, allow_batch: bool = True) -> FlowT:
    """Validate a system and its constant input, and return their equation on float64 NumPy arrays.

    Raises:
        ValueError: If an argument is traced, or u is a batch and `allow_batch` is false.
    """
    net = validate_system(net)
    u = net.validate_input(u)
    if is_traced(net, u):
        raise ValueError("this analysis needs concrete arrays: call it outside jit, vmap and grad")
    if u.ndim == 2 and not allow_batch:
        raise ValueError(f"u must be one pattern of shape ({net.input_size},); got {u.shape}")
    with use_float64():
        return net.bind_input(u).estimate_time_constants()


def validate_concrete_states(net: System, x: Any, name: str) -> Array:
    """Convert the argument `name` to a NumPy array of shape (N,) or (K, N), and reject tracers."""
    states = net.validate_state(x, name)
    if is_traced(states):
        raise ValueError(f"{name} must be a concrete array: call this outside jit, vmap and grad")
    return states
