"""A layered digital dynamic network: a graph with its weights."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, freeze_array
from ctrnn.core.validation import validate_array, validate_count
from ctrnn.systems.equations import Map
from ctrnn.systems.system import format_type
from discrete.network.graph import Connection, Graph, Layer, validate_graph, validate_key, validate_mapping
from discrete.network.plotting import plot_graph
from discrete.network.state import State, unflatten_history, validate_history
from discrete.network.state_map import build_state_map

# Upper bounds on the summed gain of a layer's connections from within its feedback loop. Their product around
# any loop is below 1, so a new network is stable.
_MAX_ZERO_DELAY_GAIN, _MAX_DELAYED_GAIN = 1.0, 0.7
_MAX_EXACT_NORM_SIZE = 64  # larger random matrices use the asymptotic 2-norm, which needs no SVD


@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class Network:
    """Layers joined by tapped delay lines, in any graph without a cycle of zero delays. Immutable.

    Args:
        inputs: The width of each input, by name.
        layers: Each `Layer`, by name.
        connections: The delays of each connection, by (from, to).
        outputs: The names of the layers that are concatenated to form the output.
        seed: The seed of the random initial weights, whose feedback is weak enough for stability. Default 0.
        weights: Weights by (from, to), each of shape (delays, size of to, size of from) with delays
            ascending, or a scalar. Default: random.
        biases: Biases by layer, each of shape (size,) or a scalar. Default: zero.

    Raises:
        ValueError: If a name is unknown, a shape or a delay is invalid, or zero delays form a cycle.
    """

    weights: dict[Connection, Array]
    biases: dict[str, Array]
    graph: Graph

    def __init__(
        self,
        inputs: Mapping[str, int],
        layers: Mapping[str, Layer],
        connections: Mapping[Connection, Iterable[int]],
        outputs: Sequence[str],
        *,
        seed: int = 0,
        weights: Mapping[Connection, Any] | None = None,
        biases: Mapping[str, Any] | None = None,
    ) -> None:
        graph = validate_graph(inputs, layers, connections, outputs)
        random_weights = _sample_weights(
            graph, np.random.default_rng(validate_count("seed", seed, minimum=0))
        )
        zeros = {
            key: freeze_array(np.zeros(shape)) for key, shape in graph.shapes.items() if key in graph.layers
        }
        vars(self).update(
            weights=_update_entries("weights", random_weights, weights),
            biases=_update_entries("biases", zeros, biases),
            graph=graph,
        )

    def replace(
        self, *, weights: Mapping[Connection, Any] | None = None, biases: Mapping[str, Any] | None = None
    ) -> "Network":
        """Return a copy with the given entries changed.

        Args:
            weights: New weights by (from, to). A scalar fills its entry.
            biases: New biases by layer. A scalar fills its entry.

        Returns:
            A network with the same graph.

        Raises:
            ValueError: If a key is unknown, or a value has the wrong shape or is not finite.
        """
        return _build_network(
            self.graph,
            _update_entries("weights", self.weights, weights),
            _update_entries("biases", self.biases, biases),
        )

    @property
    def parameters(self) -> Array:
        """All weights and then all biases as one vector, keys sorted. It orders a Jacobian's columns."""
        entries = self.weights | self.biases
        parts = [entries[key].ravel() for key in self.graph.shapes]
        try:
            return np.concatenate(parts, dtype=np.float64)
        except jax.errors.TracerArrayConversionError:
            return jnp.concatenate(parts)

    def with_parameters(self, parameters: Any) -> "Network":
        """Return a copy with all weights and biases replaced.

        Args:
            parameters: A vector with the layout of `.parameters`.

        Returns:
            A network with the same graph.

        Raises:
            ValueError: If `parameters` has the wrong shape or is not finite.
        """
        vector = validate_array("parameters", parameters)
        if vector.shape != (self.graph.parameter_count,):
            raise ValueError(
                f"parameters must have shape ({self.graph.parameter_count},); got {vector.shape}"
            )
        return build_from_parameters(self.graph, vector)

    def state(self, past: Mapping[str, Any] | None = None) -> State:
        """Build the initial contents of the delay lines.

        Args:
            past: Past values by input or layer name, each (steps, width) or (K, steps, width), oldest first.
                Missing values are zero, and values older than the longest delay are dropped.

        Returns:
            The state, for the `state` argument of any call.

        Raises:
            ValueError: If a name is unknown or a value has the wrong shape.
        """
        return State(validate_history(self.graph, {} if past is None else past))

    def state_from_vector(self, x: Any) -> State:
        """Convert a state of `to_map()` to delay lines: the inverse of `State.to_vector`.

        Args:
            x: The state of the map, of shape (N,) or (K, N).

        Returns:
            The state, for the `state` argument of any call.

        Raises:
            ValueError: If `x` has the wrong shape or is not finite.
        """
        x, size = validate_array("x", x), max(self.graph.state_size, 1)
        if x.ndim not in (1, 2) or x.shape[-1] != size:
            raise ValueError(f"x must have shape ({size},) or (K, {size}); got {x.shape}")
        return self.state(unflatten_history(self.graph, x))

    def to_map(self, *, dt: float = 1.0) -> Map:
        """Return the network as a `ctrnn.Map`, for equilibria, stability, attractors and bifurcations.

        The state x(t) is the contents of the delay lines before step t, delayed inputs included, in the
        layout of `State.to_vector`. A network without delays gets one state variable, which maps to zero.

        Args:
            dt: The duration of one step. Default 1.

        Returns:
            The map. Its input is the concatenation of the inputs in the order of `.inputs`, its output for
            x(t) and u(t) is the network's output at step t, and its `parameters` are `.parameters`.

        Raises:
            ValueError: If `dt` is not positive, or the delay lines exceed the state size limit of a map.
        """
        return build_state_map(self.graph, self.parameters, dt)

    @property
    def inputs(self) -> dict[str, int]:
        """The width of each input."""
        return dict(self.graph.inputs)

    @property
    def layers(self) -> dict[str, Layer]:
        """The layers by name."""
        return dict(self.graph.layers)

    @property
    def connections(self) -> dict[Connection, list[int]]:
        """The delays of each (from, to), ascending."""
        return {key: list(delays) for key, delays in self.graph.connections.items()}

    @property
    def outputs(self) -> list[str]:
        """The names of the output layers."""
        return list(self.graph.outputs)

    @property
    def order(self) -> list[str]:
        """The simulation order: each layer follows those that it reads with delay 0."""
        return list(self.graph.order)

    @property
    def backpropagation_order(self) -> list[str]:
        """The simulation order reversed."""
        return self.order[::-1]

    def plot(self, ax: Any = None) -> Any:
        """Plot the graph, with the delays of each connection.

        Args:
            ax: The Matplotlib axes. Default: those of a new figure.

        Returns:
            The axes.
        """
        return plot_graph(self.graph, ax)

    def __repr__(self) -> str:
        layers = ", ".join(f"{name!r}: {self.graph.widths[name]}" for name in self.order)
        return (
            f"Network(inputs={self.inputs}, layers={{{layers}}}, outputs={self.outputs}, "
            f"connections={len(self.weights)}, parameters={self.graph.parameter_count})"
        )


def validate_network(net: Any) -> Network:
    """Return `net` if it is a `discrete.Network`."""
    if not isinstance(net, Network):
        raise ValueError(f"net must be a discrete.Network; got {format_type(net)}")
    return net


def build_from_parameters(graph: Graph, vector: Array) -> Network:
    """Build a network from a graph and a validated parameter vector."""
    return _build_network(graph, *graph.split_parameters(freeze_array(vector)))


def _build_network(graph: Graph, weights: dict[Connection, Array], biases: dict[str, Array]) -> Network:
    net = object.__new__(Network)
    vars(net).update(weights=weights, biases=biases, graph=graph)
    return net


jax.tree_util.register_pytree_with_keys(
    Network,
    lambda net: (
        [(jax.tree_util.GetAttrKey(name), vars(net)[name]) for name in ("weights", "biases")],
        net.graph,
    ),
    lambda graph, entries: _build_network(graph, *entries),
)


def validate_shape(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    """Return an array of `shape`. A scalar is broadcast, and axes of length 1 may be omitted."""
    array = validate_array(name, value)
    if array.ndim == 0:
        return array * np.ones(shape, array.dtype)
    long_axes = tuple(length for length in shape if length > 1)
    if array.shape not in (shape, shape[1:] if shape[0] == 1 else shape, long_axes, long_axes or (1,)):
        axis_names = " (delays, to, from)" if len(shape) == 3 else ""
        raise ValueError(f"{name} must have shape {shape}{axis_names}; got {array.shape}")
    return array.reshape(shape)


def _update_entries(name: str, entries: dict[Any, Array], changes: Any) -> dict[Any, Array]:
    updated = dict(entries)
    for key, value in validate_mapping(name, {} if changes is None else changes, f"net.{name}").items():
        validate_key(f"in {name}, the key", key, entries)
        updated[key] = freeze_array(validate_shape(f"{name}[{key!r}]", value, entries[key].shape))
    return updated


def _sample_weights(graph: Graph, random: np.random.Generator) -> dict[Connection, Array]:
    """Sample weights with variance 1 / fan-in, scaled down within feedback loops."""
    component_by_layer = {name: component for component in graph.components for name in component.layers}
    weights = {}
    for (source, target), delays in graph.connections.items():
        fan_in = sum(len(taps) * graph.widths[name] for name, taps in graph.incoming[target].items())
        weight = random.standard_normal(graph.shapes[source, target]) / np.sqrt(fan_in)
        if component_by_layer.get(source) == component_by_layer[target]:
            feedback_count = sum(
                component_by_layer.get(name) == component_by_layer[target] for name in graph.incoming[target]
            )
            max_gain = (_MAX_ZERO_DELAY_GAIN if delays == (0,) else _MAX_DELAYED_GAIN) / feedback_count
            weight *= min(1.0, max_gain / _estimate_gain(weight))
        weights[source, target] = freeze_array(weight)
    return weights


def _estimate_gain(weight: np.ndarray) -> float:
    """Return the sum over the delays of the 2-norm of each random matrix."""
    if min(weight.shape[1:]) > _MAX_EXACT_NORM_SIZE:
        return float(len(weight) * weight.std() * np.sqrt(weight.shape[1:]).sum())
    return float(np.linalg.norm(weight, 2, axis=(1, 2)).sum())
