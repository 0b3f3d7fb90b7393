"""The structure of a network: validated once, and hashable so that kernels are compiled for it."""

import dataclasses
import graphlib
import math
import numbers
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.validation import validate_count
from ctrnn.systems.activations import Elementwise, validate_activation

Connection = tuple[str, str]  # (from, to)
Delays = tuple[int, ...]

MAX_LAYERS = 1_000
MAX_DELAY = 1_000_000
MAX_ARRAY_SIZE = 250_000_000  # weights, or values in the delay lines: 2 GB in float64


@dataclasses.dataclass(frozen=True)
class Layer:
    """A group of units that share an activation.

    Args:
        size: The number of units.
        activation: "tanh" (default), "logistic", "relu", "softplus", "linear", or a scalar JAX function.
        bias: Whether the units have biases. Default True.

    Raises:
        ValueError: If an argument is invalid.
    """

    size: int
    activation: str | Elementwise = "tanh"
    bias: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", validate_count("a layer's size", self.size))
        validate_activation(self.activation)
        if not isinstance(self.bias, bool | np.bool_):
            raise ValueError(f"a layer's bias must be True or False; got {self.bias!r}")
        object.__setattr__(self, "bias", bool(self.bias))


@dataclasses.dataclass(frozen=True)
class Component:
    """A strongly connected component: the layers of one feedback loop, or one layer that is in none."""

    layers: tuple[str, ...]
    recurrent: bool


@jax.tree_util.register_static
class Graph:
    """Inputs, layers, and the delays of each connection. Treat it as immutable."""

    def __init__(
        self,
        inputs: dict[str, int],
        layers: dict[str, Layer],
        connections: dict[Connection, Delays],
        outputs: tuple[str, ...],
    ) -> None:
        self.inputs, self.layers, self.outputs = inputs, layers, outputs
        self.connections = dict(sorted(connections.items()))
        self.widths = inputs | {name: layer.size for name, layer in layers.items()}
        self.output_size = sum(self.widths[name] for name in outputs)
        self.incoming: dict[str, dict[str, Delays]] = {name: {} for name in layers}
        self.depths = dict.fromkeys(self.widths, 0)  # the longest delay at which each signal is read
        for (source, target), delays in self.connections.items():
            self.incoming[target][source] = delays
            self.depths[source] = max(self.depths[source], delays[-1])
        self.has_builtin_activations = all(isinstance(layer.activation, str) for layer in layers.values())
        self.order = self._sort_layers()
        self._identity = (*inputs.items(), *layers.items(), *self.connections.items(), outputs)
        self._hash = hash(self._identity)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Graph) and self._identity == other._identity)

    def __reduce__(self) -> tuple[Any, ...]:
        # The constructor recomputes the hash, which varies by process.
        return Graph, (self.inputs, self.layers, self.connections, self.outputs)

    def _sort_layers(self) -> tuple[str, ...]:
        zero_delay_sources = {
            name: [source for source, delays in sources.items() if delays[0] == 0 and source in self.layers]
            for name, sources in self.incoming.items()
        }
        try:
            return tuple(graphlib.TopologicalSorter(zero_delay_sources).static_order())
        except graphlib.CycleError as error:
            cycle = " -> ".join(map(repr, error.args[1]))
            raise ValueError(
                f"the layers {cycle} form a cycle of zero-delay connections, so none can be computed first; "
                "give one of these connections a delay of at least 1"
            ) from None

    @cached_property
    def components(self) -> tuple[Component, ...]:
        """The strongly connected components in topological order."""
        ancestors = {name: self._find_ancestors(name) for name in self.order}
        components: dict[frozenset[str], list[str]] = {}
        for name in self.order:
            components.setdefault(frozenset(ancestors[name] | {name}), []).append(name)
        ordered = [components[key] for key in sorted(components, key=len)]
        return tuple(Component(tuple(names), names[0] in ancestors[names[0]]) for names in ordered)

    def _find_ancestors(self, name: str) -> set[str]:
        ancestors: set[str] = set()
        pending = [name]
        while pending:
            unvisited = (self.incoming[pending.pop()].keys() & self.layers.keys()) - ancestors
            ancestors |= unvisited
            pending += unvisited
        return ancestors

    @cached_property
    def state_layers(self) -> tuple[str, ...]:
        """The layers that are read with a delay, in simulation order."""
        return tuple(name for name in self.order if self.depths[name])

    @cached_property
    def line_shapes(self) -> dict[str, tuple[int, int]]:
        """The shape (depth, width) of the delay line of each input and layer that has one."""
        return {name: (depth, self.widths[name]) for name, depth in self.depths.items() if depth}

    @cached_property
    def state_size(self) -> int:
        """The number of values in all delay lines."""
        return sum(map(math.prod, self.line_shapes.values()))

    @cached_property
    def layer_state_size(self) -> int:
        """The number of values in the delay lines of the layers, without those of the inputs."""
        return sum(self.depths[name] * self.widths[name] for name in self.layers)

    @cached_property
    def shapes(self) -> dict[Any, tuple[int, ...]]:
        """The shape of each weight by (from, to), then of each bias by layer, in JAX's sorted key order."""
        weights = {
            (source, target): (len(delays), self.widths[target], self.widths[source])
            for (source, target), delays in self.connections.items()
        }
        biases = {name: (self.widths[name],) for name in sorted(self.layers) if self.layers[name].bias}
        return {**weights, **biases}

    @cached_property
    def slices(self) -> dict[Any, slice]:
        """The slice of each weight and bias in the parameter vector."""
        slices, start = {}, 0
        for key, shape in self.shapes.items():
            slices[key] = slice(start, start := start + math.prod(shape))
        return slices

    @cached_property
    def parameter_count(self) -> int:
        """The number of weights and biases."""
        return sum(map(math.prod, self.shapes.values()))

    def split_parameters(self, vector: Array) -> tuple[dict[Connection, Array], dict[str, Array]]:
        """Split the last axis of `vector` into the weights and the biases."""
        weights: dict[Connection, Array] = {}
        biases: dict[str, Array] = {}
        for key, shape in self.shapes.items():
            part = vector[..., self.slices[key]].reshape(*vector.shape[:-1], *shape)
            (biases if isinstance(key, str) else weights)[key] = part
        return weights, biases


def validate_key(label: str, name: Any, choices: Collection[Any]) -> None:
    """Raise ValueError unless `name` is in `choices`."""
    if name not in list(choices):
        raise ValueError(
            f"{label} {name!r} is unknown; the choices are {', '.join(map(repr, choices)) or 'none'}"
        )


def validate_mapping(name: str, value: Any, example: str) -> Mapping[Any, Any]:
    """Return `value` if it is a mapping."""
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a dict such as {example}; got {type(value).__name__}")
    return value


def _validate_delays(label: str, delays: Any) -> Delays:
    """Return distinct non-negative delays in ascending order."""
    if isinstance(delays, str) or not isinstance(delays, Iterable):
        raise ValueError(f"{label} needs a list of delays, such as [0, 1]; got {delays!r}")
    validated = []
    for delay in delays:
        if isinstance(delay, numbers.Real) and delay < 0:
            raise ValueError(f"{label} has the negative delay {delay}: delays must be at least 0")
        validated.append(validate_count(f"each delay of {label}", delay, minimum=0, maximum=MAX_DELAY))
    if not validated:
        raise ValueError(f"{label} has no delays; [0] connects without delay")
    distinct, counts = np.unique(validated, return_counts=True)
    if counts.max() > 1:
        raise ValueError(f"{label} has the repeated delay {distinct[counts.argmax()]}")
    return tuple(distinct.tolist())


def validate_graph(inputs: Any, layers: Any, connections: Any, outputs: Any) -> Graph:
    """Build a graph from the arguments of `Network`, or raise a ValueError that names the invalid entry."""
    inputs = validate_mapping("inputs", inputs, "{'p': 1}")
    layers = validate_mapping("layers", layers, "{'out': Layer(1, 'linear')}")
    connections = validate_mapping("connections", connections, "{('p', 'out'): [0, 1]}")
    validate_count("the number of layers", len(layers), maximum=MAX_LAYERS)
    for name in [*inputs, *layers]:
        if not isinstance(name, str):
            raise ValueError(f"inputs and layers are named by strings; got {name!r}")
        if name in inputs and name in layers:
            raise ValueError(f"{name!r} names both an input and a layer")
        if name in layers and not isinstance(layers[name], Layer):
            raise ValueError(f"layer {name!r} must be a discrete.Layer; got {layers[name]!r}")
    for key in connections:
        if not isinstance(key, tuple) or len(key) != 2:
            raise ValueError(f"a connection is named by a pair (from, to); got {key!r}")
        if key[1] in inputs:
            raise ValueError(
                f"connection {key!r} leads into the input {key[1]!r}; its target must be a layer"
            )
        validate_key(f"in connection {key!r}, the source", key[0], [*inputs, *layers])
        validate_key(f"in connection {key!r}, the layer", key[1], layers)
    graph = Graph(
        {name: validate_count(f"the width of input {name!r}", width) for name, width in inputs.items()},
        dict(layers),
        {key: _validate_delays(f"connection {key!r}", delays) for key, delays in connections.items()},
        _validate_outputs(outputs, layers),
    )
    for name, sources in graph.incoming.items():
        if not sources:
            raise ValueError(f"layer {name!r} has no incoming connection: add one, or remove the layer")
    validate_count("the number of weights", graph.parameter_count, maximum=MAX_ARRAY_SIZE)
    validate_count(
        "the number of values in the delay lines", graph.state_size, minimum=0, maximum=MAX_ARRAY_SIZE
    )
    return graph


def _validate_outputs(outputs: Any, layers: Collection[str]) -> tuple[str, ...]:
    names = tuple(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else (outputs,)
    if not names:
        raise ValueError("outputs must name at least one layer")
    for index, name in enumerate(names):
        validate_key("the output layer", name, layers)
        if name in names[:index]:
            raise ValueError(f"outputs has the repeated layer {name!r}")
    return names
