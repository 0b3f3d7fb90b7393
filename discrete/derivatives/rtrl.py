"""Real-time recurrent learning (Williams and Zipser, 1989): sensitivities propagated forward in time.

S_u(t) = d a_u(t) / d parameters obeys a linear recurrence. Only the layers that are read with a delay, the
state layers, need to store it. The others are eliminated by backpropagation for a whole tile at once:

    S_u(t) = static_u(t) + Σ_l Σ_d A_u[l](t, d) S_l(t - d)

where l runs over the state layers. For a NARX network that is one row per output, whatever the size of the
hidden layer. Columns beyond the parameters have no static term: they are the derivatives with respect to the
initial contents of the delay lines.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ctrnn.core.arrays import Array
from ctrnn.core.precision import get_product_precision
from discrete.network import Graph
from discrete.network.delay_lines import DelayLine, multiply_blocks, read_tape_taps, sum_terms
from discrete.network.equation import SIMD_WIDTH, Activations, Signals, compute_slopes, stack_weights
from discrete.network.graph import Delays
from discrete.network.loops import Kernel, scan_steps
from discrete.simulation.sequences import Sequences
from discrete.simulation.tiles import Tile, Tiling, build_step_mask, build_tiling, count_taps

MAX_SENSITIVITIES = 250_000_000  # 2 GB in float64
_MAX_FUSED_PRODUCTS = 200_000  # in one term of a step; above this, the arithmetic outweighs the dispatch
_MAX_UNROLLED_TAPS = 12  # a longer product is a matmul, which XLA does not fuse


class _RecurrenceTerms(NamedTuple):
    """The coefficients of one layer's recurrence at every step."""

    slopes: Array  # (steps, K, width)
    partials: Array | None  # by unit of the eliminated layers upstream: (steps, K, width, units)
    factors: Signals  # A by state layer: (steps, K, width, taps)


def compute_sensitivities(
    graph: Graph,
    parameters: Array,
    activations: Activations,
    tapes: Signals,
    lines: Signals,
    lengths: Array | None,
    *,
    static: bool = False,
) -> tuple[Array, Signals]:
    """Return the outputs' derivatives for a tile, (steps, K, outputs, columns), and the final `lines`.

    `lines[name]` holds the past sensitivities of a state layer, (depth, K, width, columns). `static` treats
    delayed values as constants. With `lengths=None` the tile has no padding.
    """
    weights, _ = graph.split_parameters(parameters)
    slopes = compute_slopes(graph, parameters, activations, tapes)
    steps = len(slopes[graph.order[0]])
    state_layers = () if static else graph.state_layers
    columns = next(iter(lines.values())).shape[-1] if state_layers else graph.parameter_count
    tracked_layers = [name for name in graph.order if name in state_layers or name in graph.outputs]
    taps = {name: _find_state_taps(graph, name, state_layers) for name in tracked_layers}
    all_operands, operand_indices = _gather_operands(graph, tapes, slopes[graph.order[0]], columns)
    terms, units = {}, {}
    for name in tracked_layers:
        partials = _compute_partials(graph, weights, slopes, name, state_layers)
        factors = {
            source: _compute_factor(graph, weights, partials, source, delays)
            for source, delays in taps[name].items()
        }
        layer_slopes = partials.pop(name)
        unit_selector = jax.nn.one_hot(
            _find_target_units(graph, [name], columns), graph.widths[name], dtype=layer_slopes.dtype, axis=0
        )
        units[name] = unit_selector, _find_target_units(graph, list(partials), columns)
        upstream_partials = (
            jnp.concatenate([*partials.values(), jnp.zeros_like(layer_slopes)[..., None]], -1)
            if partials
            else None
        )
        terms[name] = _RecurrenceTerms(layer_slopes, upstream_partials, factors)

    def step(t: Array, lines: dict[str, DelayLine], row: tuple[Array, dict[str, _RecurrenceTerms]]) -> Any:
        lines = {name: line.commit_newest(t) for name, line in lines.items()}
        operands = _gather_columns(row[0], operand_indices)
        current: Signals = {}
        for name in tracked_layers:
            current[name] = _compute_static_term(row[1][name], operands, *units[name])
            for source, delays in taps[name].items():
                tap_values = lines[source].read_taps(t, delays, current.get(source))
                current[name] += _multiply_taps(row[1][name].factors[source], tap_values)
        lines = {name: DelayLine(line.ring, current[name]) for name, line in lines.items()}
        return lines, {"rows": jnp.concatenate([current[name] for name in graph.outputs], axis=-2)}

    if state_layers:
        ring_buffers = {name: DelayLine.from_history(line) for name, line in lines.items()}
        ring_buffers, results = scan_steps(
            step, ring_buffers, (all_operands, terms), steps, None if lengths is None else (0, lengths[0])
        )
        lines = {name: line.get_history(steps) for name, line in ring_buffers.items()}
    else:
        _, results = step(0, {}, (all_operands, terms))
    rows = results["rows"]
    if lengths is not None and (len(lengths) > 1 or not state_layers):
        rows = jnp.where(build_step_mask(lengths, steps)[..., None], rows, 0)
    return rows, lines


def _get_zero_delay_sources(graph: Graph, name: str, state_layers: tuple[str, ...]) -> list[str]:
    """Return the eliminated layers that feed layer `name` with delay 0."""
    sources = graph.incoming[name].items()
    return [
        source
        for source, delays in sources
        if source in graph.layers and source not in state_layers and not delays[0]
    ]


def _find_state_taps(graph: Graph, name: str, state_layers: tuple[str, ...]) -> dict[str, Delays]:
    """Return the taps on state layers that reach layer `name`, directly or through eliminated layers."""
    reached, taps = {name}, dict[str, set[int]]()
    for layer in reversed(graph.order):
        if layer in reached:
            reached.update(_get_zero_delay_sources(graph, layer, state_layers))
            for source, delays in graph.incoming[layer].items():
                if source in state_layers:
                    taps.setdefault(source, set()).update(delays)
    return {source: tuple(sorted(delays)) for source, delays in taps.items()}


def _compute_partials(
    graph: Graph, weights: dict[Any, Array], slopes: Signals, name: str, state_layers: tuple[str, ...]
) -> Signals:
    """Return d a_name / d n_m within one step for each eliminated layer m, and the diagonal for m = name."""
    output_partials: Signals = {}
    partials = {}
    for layer in reversed(graph.order):
        if layer == name or layer in output_partials:
            partials[layer] = (
                slopes[layer] if layer == name else output_partials[layer] * slopes[layer][:, :, None]
            )
            for source in _get_zero_delay_sources(graph, layer, state_layers):
                output_partials[source] = output_partials.get(source, 0) + _multiply_partial(
                    partials[layer], weights[source, layer][0]
                )
    return partials


def _multiply_partial(partial: Array, matrix: Array) -> Array:
    return (
        partial[..., None] * matrix[None, None] if partial.ndim == 3 else multiply_blocks([partial], matrix)
    )


def _compute_factor(
    graph: Graph, weights: dict[Any, Array], partials: Signals, source: str, delays: Delays
) -> Array:
    factor = 0
    for layer, partial in partials.items():
        if layer_delays := graph.incoming[layer].get(source):
            weight = weights[source, layer]
            if layer_delays != delays:
                weight = (
                    jnp.zeros((len(delays), *weight.shape[1:]), weight.dtype)
                    .at[np.isin(delays, layer_delays)]
                    .set(weight)
                )
            factor += _multiply_partial(partial, stack_weights(weight).T)
    return factor


def _gather_operands(graph: Graph, tapes: Signals, template: Array, columns: int) -> tuple[Array, np.ndarray]:
    """Return the values that parameters multiply, (steps, K, n) with 1 first, and each one's index."""
    blocks, operand_indices = [jnp.ones_like(template[..., :1])], np.zeros(columns, int)
    for key, delays in graph.connections.items():
        delay, _, source = np.indices(graph.shapes[key])
        offset = sum(block.shape[-1] for block in blocks)
        operand_indices[graph.slices[key]] = (offset + delay * graph.widths[key[0]] + source).ravel()
        blocks += read_tape_taps(tapes[key[0]], delays, len(template))
    return jnp.concatenate(blocks, axis=-1), operand_indices


def _find_target_units(graph: Graph, layers: list[str], columns: int) -> np.ndarray:
    """Return the index within `layers` of the unit that each parameter feeds, or the unit count if none."""
    starts = np.cumsum([0, *(graph.widths[name] for name in layers)])
    units = np.full(columns, starts[-1])
    for key, shape in graph.shapes.items():
        if (layer := key if isinstance(key, str) else key[1]) in layers:
            units[graph.slices[key]] = (
                starts[layers.index(layer)] + np.indices(shape)[len(shape) // 2].ravel()
            )
    return units


def _compute_static_term(
    term: _RecurrenceTerms, operands: Array, unit_selector: Array, upstream_units: np.ndarray
) -> Array:
    """Return each parameter's static derivative: the partial for its target unit times its operand."""
    partials = jnp.expand_dims(unit_selector, range(operands.ndim - 1)) * term.slopes[..., None]
    if term.partials is not None:
        partials += _gather_columns(term.partials, upstream_units)
    return partials * operands[..., None, :]


def _gather_columns(array: Array, indices: np.ndarray) -> Array:
    return array.at[..., indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _multiply_taps(factor: Array, taps: list[Array]) -> Array:
    """Multiply (K, width, taps) by the blocks of (K, taps, columns). A short product is unrolled."""
    if factor.shape[-1] <= _MAX_UNROLLED_TAPS:
        taps = [lax.slice_in_dim(block, j, j + 1, axis=1) for block in taps for j in range(block.shape[1])]
    products, start = [], 0
    for block in taps:
        part = lax.slice_in_dim(factor, start, start := start + block.shape[1], axis=2)
        products.append(
            lax.mul(part, block)
            if block.shape[1] == 1
            else jnp.matmul(part, block, precision=get_product_precision())
        )
    return sum_terms(products)


_sensitivity_kernel = Kernel(compute_sensitivities, static_argnames=("static",))


def count_sensitivities(graph: Graph, columns: int) -> int:
    """Count the sensitivities that RTRL stores for one sequence, and enforce `MAX_SENSITIVITIES`."""
    count = columns * graph.layer_state_size
    if count > MAX_SENSITIVITIES:
        raise ValueError(
            f"RTRL would store {count:,} sensitivities for this network, above the limit of "
            f"{MAX_SENSITIVITIES:,}; use method='bptt', or train with an Optax optimizer"
        )
    return count


def build_rtrl_tiling(data: Sequences, extra_columns: int = 0, *, exact_length: bool = False) -> Tiling:
    """Choose tiles that also fit the outputs' derivatives and the factors of the recurrence."""
    graph = data.graph
    columns = graph.parameter_count + extra_columns
    state_width = sum(graph.widths[name] for name in graph.state_layers)
    factor_size = (graph.output_size + state_width) * (count_taps(graph) + sum(graph.widths.values()))
    amortized_line_size = count_sensitivities(graph, columns) * len(data.lengths) // int(data.lengths.sum())
    return build_tiling(
        data,
        extra_step_size=graph.output_size * columns + factor_size // 2 + amortized_line_size,
        exact_length=exact_length,
    )


@functools.lru_cache(maxsize=256)
def should_fuse_rtrl(graph: Graph, columns: int) -> bool:
    """Return whether the recurrence is small enough for a fused loop to be faster."""
    state_layers = graph.state_layers
    products = (
        graph.widths[name] * len(delays) * graph.widths[source] * columns
        for name in {*state_layers, *graph.outputs}
        for source, delays in _find_state_taps(graph, name, state_layers).items()
    )
    return max(products, default=0) <= _MAX_FUSED_PRODUCTS


def propagate_sensitivities(
    tiling: Tiling,
    parameters: Array,
    simulated_tiles: Iterable[tuple[Tile, Signals]],
    *,
    learned: tuple[str, ...] = (),
    static: bool = False,
) -> Iterator[tuple[Tile, Signals, Array]]:
    """Yield each simulated tile with its tapes and the outputs' derivatives.

    The columns are the parameters, then the initial delay lines of the `learned` layers, then zero padding.
    """
    graph = tiling.graph
    sizes = {name: graph.depths[name] * graph.widths[name] for name in graph.state_layers}
    columns = graph.parameter_count + sum(sizes[name] for name in learned)
    padded_columns = columns + -columns % SIMD_WIDTH
    initial_lines, offset = {}, graph.parameter_count
    for name in () if static else graph.state_layers:
        line = np.eye(sizes[name], padded_columns, offset if name in learned else padded_columns)
        offset += sizes[name] * (name in learned)
        initial_lines[name] = np.repeat(
            line.reshape(graph.depths[name], 1, -1, padded_columns), tiling.lanes, axis=1
        )
    is_fused, pending = should_fuse_rtrl(graph, columns), None
    for tile, tapes in simulated_tiles:
        if tile.start == 0:
            lines = initial_lines
        arguments = (graph, parameters, tiling.activations, tapes | tile.inputs, lines, tile.lengths)
        rows, lines = _sensitivity_kernel(*arguments, static=static, fused=is_fused)
        if pending:
            yield pending
        pending = tile, tapes, rows
    if pending:
        yield pending
