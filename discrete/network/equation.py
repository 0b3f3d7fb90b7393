"""The LDDN equation, shared by the forward pass and by backpropagation (De Jesús and Hagan, 2007).

    n_m(t) = forcing_m(t) + Σ_l Σ_d W[l, m](d) a_l(t - d),    a_m(t) = f_m(n_m(t))

Only layers in a feedback loop are stepped through time. Every other layer takes one matrix product for all
steps. Arrays are time-major, (steps, K, width), and each of the K sequences is a lane. The tape of a signal
is its initial delay line followed by its values at all steps.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ctrnn.core.arrays import Array
from ctrnn.execution.compilation import is_fusing_loops
from ctrnn.systems.activations import Activation, BuiltinActivation, resolve_activation
from discrete.network.delay_lines import MAX_UNROLLED_TERMS, DelayLine, multiply_blocks, read_tape_taps
from discrete.network.graph import Connection, Graph
from discrete.network.loops import scan_steps

Signals = dict[str, Array]
Activations = dict[str, Activation]

# A single sequence is latency-bound, so the processor has spare throughput in each step. Up to these sizes,
# its loop unrolls a product into vector operations, and reads known taps instead of a precomputed drive.
_MAX_UNROLLED_SINGLE_LANE = 20
_MAX_INLINED_TAPS = 4
SIMD_WIDTH = 4  # float64 values in a 256-bit register


def resolve_activations(graph: Graph) -> Activations:
    """Return each layer's activation as a kernel argument, traced in the current precision."""
    return {name: resolve_activation(layer.activation) for name, layer in graph.layers.items()}


def stack_weights(weight: Array) -> Array:
    """Reshape (delays, to, from) to the matrix (delays · from, to) that multiplies a row of taps."""
    return weight.swapaxes(1, 2).reshape(-1, weight.shape[1])


def propagate_signals(
    graph: Graph,
    weights: dict[Connection, Array],
    forcing: Signals,
    inputs: Signals,
    history: Signals,
    shape: tuple[int, ...],
    span: tuple[Any, Any] | None,
    activations: Activations | None = None,
    gains: Signals | None = None,
) -> Signals:
    """Return the tapes of all inputs and layers, for shape = (steps, K).

    A layer's forcing is given for every step, as one row for all steps, or not at all. Without `activations`,
    each layer multiplies its drive by its entry in `gains`, if it has one.
    """
    matrices = {key: stack_weights(weight) for key, weight in weights.items()}
    propagation = _Propagation(graph, matrices, forcing, dict(inputs), shape, activations)
    for component in graph.components:
        if component.recurrent:
            propagation.tapes.update(
                _simulate_component(propagation, component.layers, history, span, gains or {})
            )
        else:
            (name,) = component.layers
            rows = propagation.apply_activation(name, propagation.compute_drive(name), gains or {})
            propagation.tapes[name] = jnp.concatenate([history[name], rows]) if graph.depths[name] else rows
    return propagation.tapes


class _Propagation(NamedTuple):
    """The data of `propagate_signals`. `tapes` holds the signals that are already known for all steps."""

    graph: Graph
    matrices: dict[Connection, Array]
    forcing: Signals
    tapes: Signals
    shape: tuple[int, ...]
    activations: Activations | None

    def read_known_taps(self, name: str) -> dict[str, list[Array]]:
        sources = self.graph.incoming[name].items()
        return {
            source: read_tape_taps(self.tapes[source], delays, self.shape[0])
            for source, delays in sources
            if source in self.tapes
        }

    def compute_drive(self, name: str) -> Array:
        """Return a layer's net input from its forcing and the known signals."""
        dtype = jnp.result_type(*self.matrices.values(), *self.forcing.values())
        drive = jnp.broadcast_to(
            self.forcing.get(name, np.zeros((), dtype)), (*self.shape, self.graph.widths[name])
        )
        for source, taps in self.read_known_taps(name).items():
            drive += multiply_blocks(taps, self.matrices[source, name])
        return drive

    def apply_activation(self, name: str, drive: Array, gains: Signals) -> Array:
        if self.activations is not None:
            return self.activations[name](drive)
        return drive * gains[name] if name in gains else drive


def _simulate_component(
    propagation: _Propagation,
    layers: tuple[str, ...],
    history: Signals,
    span: tuple[Any, Any] | None,
    gains: Signals,
) -> Signals:
    """Return the tapes of the layers of one feedback loop."""
    graph, (steps, lanes) = propagation.graph, propagation.shape
    is_single_lane = is_fusing_loops() and lanes == 1 and steps > 1
    max_unrolled = _MAX_UNROLLED_SINGLE_LANE if is_single_lane else MAX_UNROLLED_TERMS
    pad_width = _pad_to_simd_width if is_single_lane else lambda array: array
    matrices = {key: pad_width(matrix) for key, matrix in propagation.matrices.items() if key[1] in layers}
    constants, drives, known_taps = {}, {}, {}
    for name in layers:
        taps, forcing = propagation.read_known_taps(name), propagation.forcing.get(name)
        if lanes == 1 and span and sum(len(matrices[source, name]) for source in taps) <= _MAX_INLINED_TAPS:
            known_taps[name] = taps
        else:
            forcing = propagation.compute_drive(name)
        if forcing is not None and forcing.ndim == 3:
            drives[name] = pad_width(forcing)
        elif forcing is not None:
            constants[name] = pad_width(forcing[None])

    def step(t: Array, lines: dict[str, DelayLine], row: Any) -> Any:
        drives, known_taps, gains = row
        lines = {name: line.commit_newest(t) for name, line in lines.items()}
        current: Signals = {}
        for name in layers:
            taps = dict(known_taps.get(name, {}))
            for source, delays in graph.incoming[name].items():
                if source in layers:
                    taps[source] = (
                        lines[source].read_taps(t, delays, current.get(source))
                        if source in lines
                        else [current[source]]
                    )
            terms = [part[name] for part in (constants, drives) if name in part]
            terms += [multiply_blocks(taps[source], matrices[source, name], max_unrolled) for source in taps]
            values = propagation.apply_activation(name, functools.reduce(lax.add, terms), gains)
            current[name] = values[:, : graph.widths[name]]
        return {name: DelayLine(line.ring, current[name]) for name, line in lines.items()}, current

    initial_lines = {name: history[name] for name in layers if graph.depths[name]}
    lines = {name: DelayLine.from_history(rows) for name, rows in initial_lines.items()}
    rows = (drives, known_taps, {name: pad_width(gains[name]) for name in layers if name in gains})
    return scan_steps(step, lines, rows, steps, span, initial_lines)[1]


def _pad_to_simd_width(array: Array) -> Array:
    """Zero-pad the units to whole SIMD vectors, since a remainder would be computed by scalar code."""
    width = array.shape[-1]
    padding = [(0, 0, 0)] * (array.ndim - 1) + [(0, -width % SIMD_WIDTH, 0)]
    return array if width <= SIMD_WIDTH // 2 else lax.pad(array, np.zeros((), array.dtype), padding)


def compute_tapes(
    graph: Graph,
    parameters: Array,
    activations: Activations,
    inputs: Signals,
    history: Signals,
    shape: tuple[int, ...],
    span: tuple[Any, Any] | None = None,
) -> Signals:
    """Return the tapes for shape = (steps, K), given the inputs' tapes and the layers' delay lines."""
    return propagate_signals(
        graph, *graph.split_parameters(parameters), inputs, history, shape, span, activations
    )


def compute_step(
    graph: Graph, parameters: Array, activations: Activations, inputs: Signals, history: Signals
) -> tuple[Signals, Signals]:
    """Return one step's tapes and the next delay lines, for inputs (1, width) and lines (depth, 1, width)."""
    input_tapes = {
        name: jnp.concatenate([history[name], row[None]]) if name in history else row[None]
        for name, row in inputs.items()
    }
    tapes = compute_tapes(graph, parameters, activations, input_tapes, history, (1, 1))
    return tapes, {name: tapes[name][1:] for name in history}


def get_outputs(graph: Graph, tapes: Signals, xp: Any = jnp) -> Array:
    """Return the concatenated output layers, (steps, K, outputs)."""
    return xp.concatenate([tapes[name][graph.depths[name] :] for name in graph.outputs], axis=-1)


def compute_slopes(graph: Graph, parameters: Array, activations: Activations, tapes: Signals) -> Signals:
    """Return f'(n) of each layer at every step. A built-in activation needs only the layer's outputs."""
    weights, biases = graph.split_parameters(parameters)
    slopes = {}
    for name, activation in activations.items():
        values = tapes[name][graph.depths[name] :]
        if isinstance(activation, BuiltinActivation):
            slopes[name] = activation.compute_slope_from_output(values)
        else:
            matrices = {key: stack_weights(weight) for key, weight in weights.items()}
            propagation = _Propagation(graph, matrices, biases, tapes, values.shape[:2], activations)
            slopes[name] = activation.compute_slope(propagation.compute_drive(name))
    return slopes
