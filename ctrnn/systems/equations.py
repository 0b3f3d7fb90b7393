"""Systems that users define by a function: `VectorField` in continuous time, and `Map` in discrete time."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, freeze_array, is_traced
from ctrnn.core.closures import Closure, make_picklable, trace_closure
from ctrnn.core.precision import select_precision
from ctrnn.core.validation import validate_array, validate_count, validate_number
from ctrnn.systems.equation_flow import EquationFlow
from ctrnn.systems.system import MAX_STATE_SIZE, System
from ctrnn.systems.torch_cells import convert_torch_module

SystemFunction = Callable[[Array, Array, Any], Any]


class EquationSystem(System[EquationFlow]):
    """What `VectorField` and `Map` share. The leaves of the pytree are those of `parameters`."""

    function: SystemFunction
    parameters: Any
    output: SystemFunction | None
    dt: float | None
    """The time step of a map. None for a vector field."""
    _state_size: int
    _input_size: int
    _output_size: int
    _bounds: tuple[tuple[float, ...], ...] | None  # hashable, since it is part of the pytree's structure

    def __init__(
        self,
        function: SystemFunction,
        state_size: int,
        input_size: int,
        parameters: Any,
        output: SystemFunction | None,
        bounds: Any,
        dt: float | None,
    ) -> None:
        for name, value in ("function", function), ("output", output):
            if not callable(value) and (value is not None or name == "function"):
                raise ValueError(f"{name} must be a function of (x, u, parameters); got {value!r}")
        state_size = validate_count("state_size", state_size, maximum=MAX_STATE_SIZE)
        vars(self).update(
            function=function,
            parameters=_validate_parameters(parameters),
            output=output,
            dt=dt,
            _state_size=state_size,
            _input_size=validate_count("input_size", input_size, minimum=0),
            _bounds=_validate_bounds(bounds, state_size),
            _is_validated=True,
        )
        with select_precision(is_traced(self.parameters)):
            output_closure = self._trace_functions()[1]
        vars(self)["_output_size"] = state_size if output_closure is None else output_closure.shapes[0][0]

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten_tree, cls._unflatten_tree)

    def _flatten_tree(self) -> tuple[list[Any], tuple[Any, ...]]:
        structure = sorted(vars(self).keys() - {"parameters", "_is_validated"})
        children = [(jax.tree_util.GetAttrKey("parameters"), self.parameters)]
        return children, tuple((name, vars(self)[name]) for name in structure)

    @classmethod
    def _unflatten_tree(cls, structure: Any, children: Any) -> Self:
        system = object.__new__(cls)
        vars(system).update(structure, parameters=children[0])
        return system

    @property
    def size(self) -> int:
        """N, the number of state variables."""
        return self._state_size

    state_size = size

    @property
    def input_size(self) -> int:
        """The number of columns of u."""
        return self._input_size

    @property
    def output_size(self) -> int:
        """The number of columns of the output and of y."""
        return self._output_size

    @property
    def bounds(self) -> tuple[Array, Array] | None:
        """The corners (low, high) of the box in which searches start, each of shape (N,)."""
        return None if self._bounds is None else (np.array(self._bounds[0]), np.array(self._bounds[1]))

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some of the constructor's arguments changed.

        Args:
            **changes: New values, by the names of the constructor's arguments.

        Returns:
            A system of the same class. New values in `parameters` compile nothing.

        Raises:
            ValueError: If a name is unknown or a value is invalid.
        """
        names = ["function", "state_size", "input_size", "parameters", "output", "bounds"]
        arguments = {name: getattr(self, name) for name in names + ["dt"] * (self.dt is not None)}
        if unknown := changes.keys() - arguments.keys():
            raise ValueError(
                f"a {type(self).__name__} has no {', '.join(sorted(unknown))}; it has {', '.join(arguments)}"
            )
        return type(self)(**(arguments | changes))

    def bind_input(self, u: Array | None = None) -> EquationFlow:
        """Return the equation under a validated constant input, traced in the current precision."""
        u = np.zeros(self.input_size) if u is None else u
        tau = np.full(self.size, self.dt or 1.0, jnp.result_type(float))
        return EquationFlow(
            *self._trace_functions(), self.parameters, u, tau, self.bounds, self.dt is not None
        )

    def has_hidden_tracers(self) -> bool:
        """Return whether the functions read values that belong to an enclosing jit, vmap or grad."""
        return is_traced(self._trace_functions())

    def _trace_functions(self) -> tuple[Closure, Closure | None]:
        dtype = jnp.result_type(float)
        examples = (
            jax.ShapeDtypeStruct((self.size,), dtype),
            jax.ShapeDtypeStruct((self.input_size,), dtype),
            jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(np.shape(leaf), dtype), self.parameters),
        )
        function = trace_closure("function", _ArrayValued(self.function), *examples)
        if function.shapes != [(self.size,)]:
            raise ValueError(
                f"function must return an array of shape ({self.size},), as state_size is {self.size}; "
                f"got shape {function.shapes[0]}"
            )
        if self.output is None:
            return function, None
        output = trace_closure("output", _ArrayValued(self.output), *examples)
        if len(output.shapes[0]) != 1 or not output.shapes[0][0]:
            raise ValueError(f"output must return a number or a vector; got shape {output.shapes[0]}")
        return function, output

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot assign to {name}: use replace({name}=...)")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"function": make_picklable(self.function), "output": make_picklable(self.output)}

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        time_step = "" if self.dt is None else f", dt={self.dt:g}"
        return (
            f"{type(self).__name__}({name}, state_size={self.size}, input_size={self.input_size}, "
            f"output_size={self.output_size}{time_step})"
        )


class VectorField(EquationSystem):
    """The differential equation dx/dt = function(x, u, parameters).

    Args:
        function: A JAX function of one state (N,), one input (inputs,) and `parameters` that returns (N,).
        state_size: N.
        input_size: The number of inputs. Default 0.
        parameters: Any pytree of numbers, which become float64. Gradients and training refer to it.
        output: A function with the same arguments that returns the output (outputs,). Default: x.
        bounds: (low, high), each a number or of shape (N,): the box in which searches start.

    Raises:
        ValueError: If a function cannot be traced or returns the wrong shape, or an argument is invalid.
    """

    def __init__(
        self,
        function: SystemFunction,
        state_size: int,
        *,
        input_size: int = 0,
        parameters: Any = None,
        output: SystemFunction | None = None,
        bounds: Any = None,
    ) -> None:
        super().__init__(function, state_size, input_size, parameters, output, bounds, None)

    def discretize(self, dt: float) -> "Map":
        """Return the map of explicit Euler steps.

        Args:
            dt: The step size, positive.

        Returns:
            The map x ← x + dt·function(x, u, parameters), with the same parameters, output and bounds.

        Raises:
            ValueError: If `dt` is not a positive number.
        """
        dt = _validate_time_step(dt)
        options = {"input_size": self.input_size, "parameters": self.parameters, "bounds": self.bounds}
        return Map(_EulerStep(self.function, dt), self.size, dt=dt, output=self.output, **options)


class Map(EquationSystem):
    """The difference equation x(t + dt) = function(x(t), u, parameters).

    Args:
        function: A JAX function of one state (N,), one input (inputs,) and `parameters` that returns (N,).
        state_size: N.
        dt: The time that one step takes. Default 1.
        input_size: The number of inputs. Default 0.
        parameters: Any pytree of numbers, which become float64. Gradients and training refer to it.
        output: A function with the same arguments that returns the output (outputs,). Default: x.
        bounds: (low, high), each a number or of shape (N,): the box in which searches start.

    Raises:
        ValueError: If a function cannot be traced or returns the wrong shape, or an argument is invalid.
    """

    def __init__(
        self,
        function: SystemFunction,
        state_size: int,
        *,
        dt: float = 1.0,
        input_size: int = 0,
        parameters: Any = None,
        output: SystemFunction | None = None,
        bounds: Any = None,
    ) -> None:
        super().__init__(
            function, state_size, input_size, parameters, output, bounds, _validate_time_step(dt)
        )

    @classmethod
    def from_torch(cls, source: Any, *, prefix: str = "", nonlinearity: str = "tanh") -> "Map":
        """Convert a PyTorch RNN, GRU or LSTM of any depth. PyTorch itself is not needed.

        Args:
            source: The module or its cell, or a state dict of tensors or arrays.
            prefix: The start of the recurrent module's keys in a larger state dict, such as "rnn.".
            nonlinearity: "tanh" (default) or "relu", for the state dict of a plain RNN. A module states its
                own.

        Returns:
            The map of one time step. Its state is h of every layer, followed for an LSTM by c of every layer.
            Its output is h of the last layer, and its `parameters` are the state dict.

        Raises:
            ValueError: If the module is bidirectional, or a weight is missing or has the wrong shape.
        """
        return cls(**convert_torch_module(source, prefix, nonlinearity))


@dataclasses.dataclass(frozen=True)
class _ArrayValued:
    """A user's function whose result, a number, a list or an array, is converted to one array."""

    function: SystemFunction

    def __call__(self, state: Array, u: Array, parameters: Any) -> Array:
        try:
            value = self.function(state, u, parameters)
        except KeyError as error:
            raise ValueError(f"it looked up the missing key {error}") from error
        if value is None:
            raise ValueError("it returned None")
        value = jnp.atleast_1d(jnp.asarray(value))
        if jnp.iscomplexobj(value):
            raise ValueError("it returned complex numbers: use two real variables for each complex one")
        return value.astype(state.dtype)


@dataclasses.dataclass(frozen=True)
class _EulerStep:
    function: SystemFunction
    dt: float

    def __call__(self, state: Array, u: Array, parameters: Any) -> Array:
        return state + self.dt * _ArrayValued(self.function)(state, u, parameters)


def _validate_time_step(dt: Any) -> float:
    if is_traced(dt):
        raise ValueError("dt must be a concrete number: make it a static argument of jit")
    return validate_number("dt", dt, greater_than=0)


def _validate_parameters(parameters: Any) -> Any:
    def validate_leaf(path: Any, leaf: Any) -> Array:
        return freeze_array(validate_array(f"parameters{jax.tree_util.keystr(path)}", leaf))

    return jax.tree_util.tree_map_with_path(validate_leaf, parameters)


def _validate_bounds(bounds: Any, state_size: int) -> tuple[tuple[float, ...], ...] | None:
    if bounds is None:
        return None
    if not hasattr(bounds, "__len__") or len(bounds) != 2 or is_traced(bounds):
        raise ValueError(f"bounds must be a concrete pair (low, high); got {bounds!r}")
    corners = [validate_array("bounds", corner) for corner in bounds]
    if any(corner.shape not in [(), (state_size,)] for corner in corners):
        shapes = " and ".join(str(corner.shape) for corner in corners)
        raise ValueError(
            f"bounds must be (low, high), each a number or of shape ({state_size},); got {shapes}"
        )
    low, high = (corner * np.ones(state_size) for corner in corners)
    if (low >= high).any():
        index = int(np.argmax(low >= high))
        raise ValueError(
            f"bounds must have low < high; variable {index} has {low[index]:g} and {high[index]:g}"
        )
    return tuple(low.tolist()), tuple(high.tolist())
