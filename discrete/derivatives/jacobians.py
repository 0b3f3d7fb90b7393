"""The Jacobian of the outputs at every step with respect to the parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.precision import use_float64
from ctrnn.core.records import pytree_dataclass
from ctrnn.core.validation import validate_choice, validate_count
from discrete.derivatives.bptt import backpropagate_tile, build_zero_errors
from discrete.derivatives.gradients import METHODS, diagnose_overflow, validate_concrete_inputs
from discrete.derivatives.rtrl import build_rtrl_tiling, propagate_sensitivities
from discrete.network import Connection, Graph, Network
from discrete.network.equation import Activations, Signals
from discrete.simulation.sequences import Rows, Sequences
from discrete.simulation.tiles import Tiling

MAX_ENTRIES = 2_000_000_000  # 16 GB in float64
_BPTT_TILE_STEPS = 32  # the outputs of this many steps are backpropagated in one call


@pytree_dataclass
class Jacobian:
    """The result of `jacobian`. A batch adds a leading axis K, and a list of sequences gives lists.

    Attributes:
        weights: For each (from, to), shape (T, outputs, *shape of the weight).
        biases: For each layer, shape (T, outputs, size).
        matrix: Shape (T · outputs, parameters). Rows are time-major, and columns follow `net.parameters`.
    """

    weights: dict[Connection, Any]
    biases: dict[str, Any]
    matrix: Any


def jacobian(net: Network, p: Any, *, state: Any = None, method: str = "rtrl") -> Jacobian:
    """Compute the derivative of every output at every step with respect to the weights and biases.

    Args:
        net: The network.
        p: The input, as for `simulate`.
        state: The initial delay lines, as for `simulate`. Default: zeros.
        method: "rtrl" (default) or "bptt" for the total derivative, or "static", which treats delayed layer
            outputs as constants. "bptt" takes one backward pass per output and step, so its time is O(T²).

    Returns:
        The Jacobian, by weight and as one matrix.

    Raises:
        ValueError: If an argument is invalid or traced, or the result would exceed 2e9 entries.
        ConvergenceError: If the simulation or the Jacobian overflows.
    """
    validate_choice("method", method, METHODS)
    parameters, data = validate_concrete_inputs("jacobian", net, p, state)
    graph = data.graph
    shape = (graph.output_size, graph.parameter_count)
    validate_count(
        "the Jacobian's number of entries", int(data.lengths.sum()) * shape[0] * shape[1], maximum=MAX_ENTRIES
    )
    rows = data.allocate_rows(*shape)
    with use_float64():
        is_finite = (
            _fill_by_bptt(rows, parameters, data)
            if method == "bptt"
            else _fill_by_rtrl(rows, parameters, data, method)
        )
    if not is_finite:
        raise diagnose_overflow("the Jacobian", parameters, data)
    if data.form != "list":
        return Jacobian(
            *graph.split_parameters(data.restore_form(rows)),
            data.restore_form(rows.reshape(len(rows), -1, shape[1])),
        )
    weights, biases = jax.tree.map(lambda *parts: list(parts), *map(graph.split_parameters, rows))
    return Jacobian(weights, biases, [sequence_rows.reshape(-1, shape[1]) for sequence_rows in rows])


def _fill_by_rtrl(rows: Rows, parameters: Array, data: Sequences, method: str) -> bool:
    """Write the Jacobian into `rows`, and return whether it and the simulation are finite."""
    tiling = build_rtrl_tiling(data)
    for tile, tapes, tile_rows in propagate_sensitivities(
        tiling, parameters, tiling.simulate_tiles(parameters), static=method == "static"
    ):
        values = np.asarray(tile_rows)[: tile.lengths[0]]
        if not all(np.isfinite(array).all() for array in (values, *map(np.asarray, tapes.values()))):
            return False
        tiling.write_rows(rows, tile, values[..., : len(parameters)])
    return True


def _fill_by_bptt(rows: Rows, parameters: Array, data: Sequences) -> bool:
    """Write the Jacobian into `rows`, and return whether it and the simulation are finite."""
    tiling, graph = Tiling(data, _BPTT_TILE_STEPS, 1), data.graph
    row_count = _BPTT_TILE_STEPS * graph.output_size
    seeds = np.eye(row_count).reshape(row_count, _BPTT_TILE_STEPS, 1, -1)
    preceding_tiles: list[Any] = []
    for tile, tapes in tiling.simulate_tiles(parameters):
        if not all(np.isfinite(tape).all() for tape in map(np.asarray, tapes.values())):
            return False
        preceding_tiles = [(tapes | tile.inputs, tile.lengths), *(preceding_tiles if tile.start else [])]
        later_errors = {
            name: np.zeros((row_count, *line.shape)) for name, line in build_zero_errors(graph, 1).items()
        }
        total, cotangents = np.zeros((row_count, graph.parameter_count)), seeds.copy()
        cotangents[:, tile.lengths[0] :] = 0
        for tile_tapes, lengths in preceding_tiles:
            total, later_errors = _backpropagate_rows(
                graph, parameters, tiling.activations, tile_tapes, cotangents, later_errors, lengths, total
            )
            cotangents = np.zeros_like(seeds)
        tiling.write_rows(rows, tile, np.asarray(total).reshape(_BPTT_TILE_STEPS, 1, graph.output_size, -1))
    return all(np.isfinite(sequence_rows).all() for sequence_rows in rows)


@jax.jit
def _backpropagate_rows(
    graph: Graph,
    parameters: Array,
    activations: Activations,
    tapes: Signals,
    cotangents: Array,
    later_errors: Signals,
    lengths: Array,
    total: Array,
) -> tuple[Array, Signals]:
    backpropagate = jax.vmap(
        lambda seed, errors: backpropagate_tile(graph, parameters, activations, tapes, seed, errors, lengths)
    )
    tile_rows, later_errors = backpropagate(cotangents, later_errors)
    return jnp.add(total, tile_rows), later_errors
