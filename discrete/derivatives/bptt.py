"""Backpropagation through time (Werbos, 1990).

The errors δ_l(t) = f'(n_l(t)) · (dLoss/da_l(t) + Σ_m Σ_d W[l, m](d)ᵀ δ_m(t + d)) are the outputs of an
adjoint LDDN, in which connections and time are reversed and each activation is a gain. The simulation code
therefore computes them too. The gradient of a weight is then one product of δ with that weight's taps.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.precision import get_product_precision
from discrete.network import Graph
from discrete.network.delay_lines import read_tape_taps
from discrete.network.equation import Activations, Signals, compute_slopes, propagate_signals
from discrete.simulation.tiles import build_step_mask


@functools.lru_cache(maxsize=64)
def _build_adjoint_graph(graph: Graph, static: bool) -> Graph:
    """Reverse every connection between layers. With `static`, keep only those of delay 0."""
    connections = {
        (target, source): (0,) if static else delays
        for (source, target), delays in graph.connections.items()
        if source in graph.layers and not (static and delays[0])
    }
    return Graph({}, graph.layers, connections, ())


def build_zero_errors(graph: Graph, lanes: int, static: bool = False) -> Signals:
    """Return the adjoint network's delay lines after the last step of a sequence."""
    adjoint_graph = _build_adjoint_graph(graph, static)
    return {
        name: np.zeros((adjoint_graph.depths[name], lanes, adjoint_graph.widths[name]))
        for name in adjoint_graph.state_layers
    }


def backpropagate_tile(
    graph: Graph,
    parameters: Array,
    activations: Activations,
    tapes: Signals,
    cotangent: Array,
    later_errors: Signals,
    lengths: Array,
    *,
    static: bool = False,
) -> tuple[Array, Signals]:
    """Return one tile's contribution to the gradient, and the errors to pass to the preceding tile.

    `cotangent` (steps, K, outputs) is the derivative of the loss with respect to the outputs, and is zero in
    the padding.
    """
    adjoint_graph, steps = _build_adjoint_graph(graph, static), len(cotangent)
    weights, _ = graph.split_parameters(parameters)
    transposed = {
        key: weights[key[::-1]][: len(delays)].swapaxes(1, 2)
        for key, delays in adjoint_graph.connections.items()
    }
    slopes = compute_slopes(graph, parameters, activations, tapes)
    gains = {}
    for name, layer in graph.layers.items():
        if callable(layer.activation):  # its slope in the padding need not be finite
            gains[name] = jnp.where(build_step_mask(lengths, steps), slopes[name], 0)[::-1]
        elif layer.activation != "linear":
            gains[name] = slopes[name][::-1]
    output_offsets = np.cumsum([graph.widths[name] for name in graph.outputs])
    forcing = dict(zip(graph.outputs, jnp.split(cotangent[::-1], output_offsets[:-1], axis=-1), strict=True))
    errors = propagate_signals(
        adjoint_graph,
        transposed,
        forcing,
        {},
        later_errors,
        cotangent.shape[:2],
        (steps - lengths[0], steps),
        gains=gains,
    )
    deltas = {name: tape[adjoint_graph.depths[name] :][::-1] for name, tape in errors.items()}
    parts = [_compute_entry_gradient(graph, key, tapes, deltas) for key in graph.shapes]
    return jnp.concatenate(parts), {name: errors[name][steps:] for name in adjoint_graph.state_layers}


def _compute_entry_gradient(graph: Graph, key: Any, tapes: Signals, deltas: Signals) -> Array:
    delta = deltas[key if isinstance(key, str) else key[1]]
    rows = delta.reshape(-1, delta.shape[-1])
    if isinstance(key, str):
        return jnp.matmul(jnp.ones(len(rows), rows.dtype), rows, precision=get_product_precision())
    delays = graph.connections[key]
    taps = jnp.concatenate(read_tape_taps(tapes[key[0]], delays, len(delta)), axis=-1).reshape(len(rows), -1)
    product = jnp.einsum("ti,tj->ij", rows, taps, precision=get_product_precision())
    return product.reshape(len(product), len(delays), -1).swapaxes(0, 1).ravel()
