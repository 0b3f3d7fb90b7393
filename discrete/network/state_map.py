"""A network as a `ctrnn.Map`, whose state is the contents of the delay lines."""

import dataclasses

import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.systems.equations import Map
from discrete.network.equation import Signals, compute_step, get_outputs, resolve_activations
from discrete.network.graph import Graph
from discrete.network.state import flatten_history, unflatten_history


def build_state_map(graph: Graph, parameters: Array, dt: float) -> Map:
    """Build the map of one step. A map needs a state, so a graph without delays gets one zero."""
    return Map(
        NetworkStep(graph),
        max(graph.state_size, 1),
        dt=dt,
        input_size=sum(graph.inputs.values()),
        parameters=parameters,
        output=NetworkOutput(graph),
    )


# Dataclasses compare by value, so the maps of equal graphs have the same pytree structure and share kernels.
@dataclasses.dataclass(frozen=True)
class NetworkStep:
    """The function (x, u, parameters) that returns the next state."""

    graph: Graph

    def __call__(self, x: Array, u: Array, parameters: Array) -> Array:
        """Return x(t + 1)."""
        history = _evaluate_step(self.graph, x, u, parameters)[1]
        return flatten_history({name: line[:, 0] for name, line in history.items()})


@dataclasses.dataclass(frozen=True)
class NetworkOutput:
    """The function (x, u, parameters) that returns the output."""

    graph: Graph

    def __call__(self, x: Array, u: Array, parameters: Array) -> Array:
        """Return the output at step t."""
        return get_outputs(self.graph, _evaluate_step(self.graph, x, u, parameters)[0])[0, 0]


def _evaluate_step(graph: Graph, x: Array, u: Array, parameters: Array) -> tuple[Signals, Signals]:
    offsets = np.cumsum([0, *graph.inputs.values()])
    inputs = {name: u[None, offsets[i] : offsets[i + 1]] for i, name in enumerate(graph.inputs)}
    history = {name: line[:, None] for name, line in unflatten_history(graph, x).items()}
    return compute_step(graph, parameters, resolve_activations(graph), inputs, history)
