"""`simulate`: a network's response to sequences of inputs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, is_traced
from ctrnn.core.precision import allow_promotion, use_float64
from ctrnn.core.records import pytree_dataclass
from ctrnn.core.status import ConvergenceError
from ctrnn.presentation import figures
from discrete.network import Network, State, validate_network
from discrete.network.equation import Signals, compute_tapes, resolve_activations
from discrete.simulation.sequences import Rows, Sequences, validate_sequences
from discrete.simulation.tiles import build_tiling


@pytree_dataclass
class Simulation:
    """The result of `simulate`. Row t belongs to row t of the input, and arrays have the input's form.

    Attributes:
        outputs: The output, (T, outputs) for each sequence.
        layers: The values of each layer by name, (T, size) for each sequence.
        state: The final delay lines, from which another call can continue.
        ok: For each sequence, whether all values are finite.
    """

    outputs: Any
    layers: dict[str, Any]
    state: State = dataclasses.field(repr=False)
    ok: Any

    def plot(self, ax: Any = None) -> Any:
        """Plot the outputs against the step.

        Args:
            ax: The Matplotlib axes. Default: those of a new figure.

        Returns:
            The axes.
        """
        ax = figures.create_axes(ax)
        is_batch = isinstance(self.outputs, list) or self.outputs.ndim == 3
        for outputs in self.outputs if is_batch else [self.outputs]:
            ax.plot(outputs)
        ax.set(xlabel="step", ylabel="output")
        return ax


@allow_promotion()
def simulate(net: Network, p: Any, *, state: Any = None, throw: bool = True) -> Simulation:
    """Simulate a network. This also works inside `jax.jit`, `vmap` and `grad`.

    Args:
        net: The network.
        p: The input: (T,), (T, width), (K, T, width), a list of sequences, or a dict of these by input name.
            For a network without inputs, the number of steps.
        state: The initial delay lines: a `State`, a dict as for `net.state`, or a list with one for each
            sequence. Default: zeros.
        throw: Whether overflow is an error (default), or is only reported in `.ok`. Inside a JAX
            transformation, the error is a result of NaN for that sequence.

    Returns:
        The outputs, the values of all layers and the final state.

    Raises:
        ValueError: If `p` or `state` has the wrong shape or is not finite.
        ConvergenceError: If the simulation overflows. The message names the step and the layer.
    """
    data = validate_sequences(validate_network(net).graph, p, state)
    parameters = net.parameters
    if is_traced(parameters, data.inputs, data.history) or _has_hidden_tracers(net):
        return _build_result(data, *simulate_layers_traced(parameters, data, throw), jnp)
    layers, ok = simulate_layers(parameters, data)
    if throw and not ok.all():
        raise build_overflow_error(data, layers, ok)
    return _build_result(data, layers, ok, np)


def simulate_layers(parameters: np.ndarray, data: Sequences) -> tuple[dict[str, Rows], np.ndarray]:
    """Return the values of every layer, and for each sequence whether they are finite."""
    graph = data.graph
    layers = {name: data.allocate_rows(graph.widths[name]) for name in graph.order}
    is_finite = True
    with use_float64():
        tiling = build_tiling(data)
        for tile, tapes in tiling.simulate_tiles(parameters):
            for name, rows in layers.items():
                values = np.asarray(tapes[name])[graph.depths[name] :][: tile.lengths[0]]
                tiling.write_rows(rows, tile, values)
                is_finite = is_finite and bool(np.isfinite(values).all())
    ok = np.ones(len(data.lengths), bool)
    if not is_finite:
        ok[:] = [all(np.isfinite(rows[k]).all() for rows in layers.values()) for k in range(len(ok))]
    return layers, ok


def build_overflow_error(data: Sequences, layers: dict[str, Rows], ok: np.ndarray) -> ConvergenceError:
    """Return an error that names the first step and layer with a non-finite value."""
    sequence = int(np.argmin(ok))
    nonfinite_steps = {
        name: np.flatnonzero(~np.isfinite(rows[sequence]).all(axis=1)) for name, rows in layers.items()
    }
    name = min(
        (name for name, steps in nonfinite_steps.items() if steps.size),
        key=lambda name: nonfinite_steps[name][0],
    )
    batch_note = f" ({np.count_nonzero(~ok)} of {len(ok)} sequences overflowed)" if len(ok) > 1 else ""
    return ConvergenceError(
        f"the simulation overflowed at {data.format_location(sequence, nonfinite_steps[name][0])}, "
        f"in layer {name!r}{batch_note}. "
        "Reduce the feedback weights or use a bounded activation; throw=False returns the values."
    )


def check_finite_simulation(parameters: np.ndarray, data: Sequences) -> None:
    """Raise ConvergenceError if the simulation overflows."""
    layers, ok = simulate_layers(parameters, data)
    if not ok.all():
        raise build_overflow_error(data, layers, ok)


def _has_hidden_tracers(net: Network) -> bool:
    return not net.graph.has_builtin_activations and is_traced(resolve_activations(net.graph))


def _build_result(data: Sequences, layers: dict[str, Rows], ok: Array, xp: Any) -> Simulation:
    def concatenate_rows(*parts: Rows, axis: int) -> Rows:
        if any(isinstance(rows, list) for rows in parts):
            return [xp.concatenate(pieces, axis=axis) for pieces in zip(*parts, strict=True)]
        return xp.concatenate(parts, axis=axis)

    history = {}
    for name, initial_line in data.history.items():
        rows, depth = (layers | data.inputs)[name], initial_line.shape[1]
        if isinstance(rows, list):
            history[name] = xp.stack(
                [
                    line[-depth:]
                    for line in concatenate_rows(initial_line, [row[-depth:] for row in rows], axis=-2)
                ]
            )
        else:
            history[name] = concatenate_rows(initial_line, rows[:, -depth:], axis=-2)[:, -depth:]
    return Simulation(
        data.restore_form(
            concatenate_rows(*(layers[name] for name in data.graph.outputs), axis=-1), outputs=True
        ),
        {name: data.restore_form(rows) for name, rows in layers.items()},
        data.build_state(history),
        ok[0] if data.form == "single" else ok,
    )


def simulate_layers_traced(parameters: Array, data: Sequences, throw: bool) -> tuple[dict[str, Rows], Array]:
    """Return the result of `simulate_layers`, in code that JAX can transform."""
    if data.form != "list":
        return _simulate_batch(parameters, data, throw)
    runs = [_simulate_batch(parameters, _select_sequence(data, k), throw) for k in range(len(data.lengths))]
    layers = {name: [run[name][0] for run, _ in runs] for name in data.graph.order}
    return layers, jnp.concatenate([ok for _, ok in runs])


def _select_sequence(data: Sequences, index: int) -> Sequences:
    inputs, history = (
        {name: rows[index][None] for name, rows in part.items()} for part in (data.inputs, data.history)
    )
    return dataclasses.replace(data, inputs=inputs, history=history, lengths=data.lengths[index : index + 1])


def _simulate_batch(parameters: Array, data: Sequences, throw: bool) -> tuple[Signals, Array]:
    graph = data.graph
    tracers = [leaf for leaf in jax.tree.leaves((parameters, data.inputs, data.history)) if is_traced(leaf)]
    dtype = jnp.result_type(float, *tracers)
    inputs, history = jax.tree.map(
        lambda rows: jnp.asarray(rows, dtype).swapaxes(0, 1), (data.inputs, data.history)
    )
    for name in inputs.keys() & history.keys():
        inputs[name] = jnp.concatenate([history[name], inputs[name]])
    shape = (int(data.lengths[0]), len(data.lengths))
    tapes = compute_tapes(
        graph, jnp.asarray(parameters, dtype), resolve_activations(graph), inputs, history, shape
    )
    layers = {name: tapes[name][graph.depths[name] :].swapaxes(0, 1) for name in graph.order}
    ok = jnp.stack([jnp.isfinite(rows).all(axis=(1, 2)) for rows in layers.values()]).all(axis=0)
    if throw:  # multiply, so that the gradient is NaN too
        layers = {
            name: rows * jnp.where(ok, 1, jnp.nan).astype(dtype)[:, None, None]
            for name, rows in layers.items()
        }
    return layers, ok
