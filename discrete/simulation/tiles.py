"""Division of sequences of any number and length into tiles of a few fixed shapes.

A kernel processes one tile: `steps` consecutive steps of `lanes` sequences. It is therefore compiled for only
a few shapes, its working set fits the cache, and its memory does not grow with the sequence length.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, compute_padded_size
from discrete.network import Graph
from discrete.network.equation import Activations, Signals, compute_tapes, resolve_activations
from discrete.network.loops import Kernel
from discrete.simulation.sequences import Rows, Sequences

_TILE_SIZE = 1 << 19  # values: 4 MB in float64, to fit the cache
_MAX_TILE_SIZE = 8 * _TILE_SIZE  # allowed in order to reach _MIN_ROWS
_MIN_ROWS, _MAX_ROWS = 256, 8192  # steps · lanes: enough for matrix products to reach full speed
_STEP_COUNTS, _LANE_COUNTS = (16, 128, 1024, 8192), (1, 8, 64, 512)  # few, since each pair compiles a kernel
_MAX_PADDED_PARAMETERS = 500  # up to this size, padding a short sequence costs less than the call itself
_MAX_WINDOW_LANES = 256  # the sequences in one update of truncated BPTT
_MAX_FUSED_PRODUCTS = 4096  # per step; above this, the arithmetic outweighs the dispatch that fusion saves
_MAX_FUSED_SINGLE_LANE = 1 << 17  # a single sequence has no matrix product for a library to accelerate
_MAX_DEPTH_RATIO = 8  # of the longest delay to the steps of a tile, since each tile copies the delay lines


class Tile(NamedTuple):
    """Consecutive steps of one group of sequences."""

    sequence_indices: np.ndarray  # one for each used lane
    start: int
    lengths: np.ndarray  # (lanes,): the steps of each lane that are not padding
    inputs: Signals
    is_last: bool


@dataclasses.dataclass
class Tiling:
    """Validated sequences as tiles. Build and use it inside `use_float64()`."""

    data: Sequences
    steps: int
    lanes: int

    def __post_init__(self) -> None:
        self.graph = graph = self.data.graph
        self.activations = resolve_activations(graph)
        self.is_fused = _should_fuse_loops(graph, self.lanes)
        order = (-self.data.lengths).argsort(kind="stable")
        self.groups = [order[first : first + self.lanes] for first in range(0, len(order), self.lanes)]
        self.tiles = [
            tile for sequence_indices in self.groups for tile in self._build_tiles(sequence_indices)
        ]

    def _build_tiles(self, sequence_indices: np.ndarray) -> Iterator[Tile]:
        lengths, depths = self.data.lengths[sequence_indices].tolist(), self.graph.depths
        lengths += [0] * (self.lanes - len(sequence_indices))
        tapes = {}
        for name, rows in self.data.inputs.items():
            tapes[name] = self._pack_lanes(rows, sequence_indices, depths[name], 0.0)
            if depths[name]:
                tapes[name][: depths[name]] = self._pack_lines(self.data.history[name], sequence_indices)
        for start in range(0, lengths[0], self.steps):
            stop = start + self.steps
            inputs = {name: tape[start : stop + depths[name]] for name, tape in tapes.items()}
            tile_lengths = np.array([max(min(length, stop) - start, 0) for length in lengths])
            yield Tile(sequence_indices, start, tile_lengths, inputs, stop >= lengths[0])

    def _pack_lanes(
        self, rows: Rows, sequence_indices: np.ndarray, offset: int, padding: float
    ) -> np.ndarray:
        max_length, width = rows[sequence_indices[0]].shape
        packed = np.empty((offset + -(-max_length // self.steps) * self.steps, self.lanes, width))
        if self.lanes == 1:
            packed[offset : offset + max_length, 0] = rows[sequence_indices[0]]
            packed[offset + max_length :] = padding
            return packed
        packed.fill(padding)
        if isinstance(rows, np.ndarray):  # equal lengths, so the indices are consecutive
            group = rows[sequence_indices[0] : sequence_indices[-1] + 1]
            packed[offset : offset + max_length, : len(group)] = group.swapaxes(0, 1)
        else:
            for lane, index in enumerate(sequence_indices):
                packed[offset : offset + len(rows[index]), lane] = rows[index]
        return packed

    def split_targets(self, targets: Rows) -> list[np.ndarray]:
        """Return the targets of each tile, with NaN in the padding."""
        packed = [self._pack_lanes(targets, sequence_indices, 0, np.nan) for sequence_indices in self.groups]
        return [
            rows[start : start + self.steps] for rows in packed for start in range(0, len(rows), self.steps)
        ]

    def _pack_lines(self, history: np.ndarray, sequence_indices: np.ndarray) -> np.ndarray:
        """Select a group's lines (depth, lanes, width) from those of all sequences (K, depth, width)."""
        if self.lanes == 1:
            return history[sequence_indices[0], :, None]
        lines = np.zeros((history.shape[1], self.lanes, history.shape[2]))
        lines[:, : len(sequence_indices)] = history[sequence_indices].swapaxes(0, 1)
        return lines

    def write_rows(self, rows: Rows, tile: Tile, values: np.ndarray) -> None:
        """Copy a tile's values (steps, lanes, ...) into the result for all sequences."""
        if isinstance(rows, np.ndarray) and self.lanes > 1:
            first, count, steps = tile.sequence_indices[0], len(tile.sequence_indices), tile.lengths[0]
            group = values[:steps, :count].swapaxes(0, 1)
            rows[first : first + count, tile.start : tile.start + steps] = group
        else:
            for lane, (index, steps) in enumerate(
                zip(tile.sequence_indices.tolist(), tile.lengths.tolist(), strict=False)
            ):
                rows[index][tile.start : tile.start + steps] = values[:steps, lane]

    def simulate_tile(self, parameters: Array, tile: Tile, lines: Signals) -> tuple[Signals, Signals]:
        """Return the layers' tapes for a tile and their final delay lines, given the initial ones."""
        arguments = (self.graph, parameters, self.activations, tile.inputs, lines, tile.lengths)
        return _simulation_kernel(*arguments, steps=self.steps, fused=self.is_fused)

    def get_initial_lines(self, tile: Tile, history: Signals | None = None) -> Signals:
        """Return the layers' delay lines before the first tile of a group."""
        history = self.data.history if history is None else history
        return {
            name: self._pack_lines(history[name], tile.sequence_indices) for name in self.graph.state_layers
        }

    def simulate_tiles(
        self, parameters: Array, history: Signals | None = None
    ) -> Iterator[tuple[Tile, Signals]]:
        """Yield each tile with its layers' tapes. The next tile is dispatched before each yield."""
        pending = None
        for tile in self.tiles:
            if tile.start == 0:
                lines = self.get_initial_lines(tile, history)
            tapes, lines = self.simulate_tile(parameters, tile, lines)
            if pending:
                yield pending
            pending = tile, tapes
        if pending:
            yield pending


def build_tiling(
    data: Sequences, *, extra_step_size: int = 0, steps: int | None = None, exact_length: bool = False
) -> Tiling:
    """Choose the tile shape for the data.

    Args:
        data: The sequences.
        extra_step_size: The number of additional values that the caller stores for each step.
        steps: A fixed number of steps, for the windows of truncated BPTT.
        exact_length: Whether to minimise the padding of a single sequence, for a caller that simulates it
            thousands of times.

    Returns:
        The tiling.
    """
    graph, lengths = data.graph, data.lengths.tolist()
    if steps:
        return Tiling(data, steps, min(compute_padded_size(len(lengths)), _MAX_WINDOW_LANES))
    step_size = sum(graph.widths.values()) + count_taps(graph) + extra_step_size
    min_rows = max(1, min(_MIN_ROWS, _MAX_TILE_SIZE // step_size))
    rows = 1 << (min(max(_TILE_SIZE // step_size, min_rows), _MAX_ROWS).bit_length() - 1)
    total_steps = sum(lengths)
    steps = next((size for size in _STEP_COUNTS if total_steps <= 2 * size * len(lengths)), _STEP_COUNTS[-1])
    # Lanes give a wide network matrix-matrix products. For a narrow one they only save calls.
    is_wide = not extra_step_size and _count_products(graph) > _MAX_FUSED_PRODUCTS
    max_lanes = max(
        1, min(2 * (total_steps // max(lengths)), rows // (_STEP_COUNTS[0] if is_wide else steps))
    )
    lanes = max(size for size in _LANE_COUNTS if size <= max_lanes)
    if (
        lanes == 1
        and not exact_length
        and (graph.parameter_count <= _MAX_PADDED_PARAMETERS or steps >= _STEP_COUNTS[-2])
    ):
        # Two kernels then serve every length.
        steps = _STEP_COUNTS[-2 if total_steps <= _STEP_COUNTS[-1] else -1]
    min_steps = 1 << (max(graph.depths.values()) // _MAX_DEPTH_RATIO).bit_length()
    return Tiling(
        data,
        max(min(steps, rows // lanes), min_steps if total_steps >= min_steps * len(lengths) else 1),
        lanes,
    )


@functools.lru_cache(maxsize=256)
def count_taps(graph: Graph) -> int:
    """Count the values that all connections read in one step."""
    return sum(len(delays) * graph.widths[source] for (source, _), delays in graph.connections.items())


@functools.lru_cache(maxsize=256)
def _count_products(graph: Graph) -> int:
    """Count the multiplications in the feedback loops for one step of one sequence."""
    recurrent_layers = {
        name for component in graph.components if component.recurrent for name in component.layers
    }
    return sum(math.prod(graph.shapes[key]) for key in graph.connections if key[0] in recurrent_layers)


def _should_fuse_loops(graph: Graph, lanes: int) -> bool:
    """Return whether fusion is faster. A custom activation may contain operations that cannot be fused."""
    max_products = _MAX_FUSED_SINGLE_LANE if lanes == 1 else _MAX_FUSED_PRODUCTS
    return graph.has_builtin_activations and _count_products(graph) * lanes <= max_products


def build_step_mask(lengths: Array, steps: int) -> Array:
    """Return the mask (steps, lanes, 1) that is False in a tile's padding."""
    return (jnp.arange(steps)[:, None] < lengths[None])[..., None]


def _simulate_tile(
    graph: Graph,
    parameters: Array,
    activations: Activations,
    inputs: Signals,
    history: Signals,
    lengths: Array,
    steps: int,
) -> tuple[Signals, Signals]:
    """Return the layers' tapes for one tile, and their final delay lines."""
    tapes = compute_tapes(
        graph, parameters, activations, inputs, history, (steps, len(lengths)), (0, lengths[0])
    )
    layer_tapes: dict[str, Any] = {name: tapes[name] for name in graph.layers}
    if len(lengths) > 1:  # a shorter lane is simulated past its end, where it may overflow
        for name, tape in layer_tapes.items():
            layer_tapes[name] = jnp.where(build_step_mask(lengths + graph.depths[name], len(tape)), tape, 0)
    return layer_tapes, {name: layer_tapes[name][steps:] for name in graph.state_layers}


_simulation_kernel = Kernel(_simulate_tile, static_argnames=("steps",))
