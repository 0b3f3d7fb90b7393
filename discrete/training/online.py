"""`adapt`: online learning, with one update per sample."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.precision import use_float64
from ctrnn.core.records import pytree_dataclass
from ctrnn.core.status import ConvergenceError
from ctrnn.core.validation import validate_number
from ctrnn.presentation import figures
from discrete.derivatives.gradients import validate_concrete_inputs
from discrete.derivatives.rtrl import compute_sensitivities, count_sensitivities, should_fuse_rtrl
from discrete.network import Graph, Network, State
from discrete.network.equation import Activations, Signals, compute_step, get_outputs
from discrete.network.loops import Kernel, scan_steps
from discrete.simulation.tiles import Tiling
from discrete.training.arguments import validate_mask

# One shape for any length, so that the same compiled step runs however the samples are split between calls.
_TILE_STEPS = 256


@pytree_dataclass
class Adaptation:
    """The result of `adapt`.

    Attributes:
        network: The network after the last sample.
        outputs: The output at each step, computed before that step's update.
        errors: Targets minus outputs.
        state: The final delay lines and sensitivities, from which another call can continue.
    """

    network: Network
    outputs: np.ndarray
    errors: np.ndarray = dataclasses.field(repr=False)
    state: State = dataclasses.field(repr=False)

    def plot(self, ax: Any = None) -> Any:
        """Plot the errors against the step.

        Args:
            ax: The Matplotlib axes. Default: those of a new figure.

        Returns:
            The axes.
        """
        ax = figures.create_axes(ax)
        ax.plot(self.errors)
        return figures.set_labels(ax, "step", "target − output")


def adapt(
    net: Network, p: Any, targets: Any, *, rate: float, state: Any = None, mask: Any = None
) -> Adaptation:
    """Train online by RTRL: after each sample, w += 2 · rate · e(t) · da(t)/dw.

    Pass the result's `.network` and `.state` to the next call. The state includes the sensitivities, so the
    result does not depend on how the samples are split between calls.

    Args:
        net: The initial network.
        p: One input sequence, as for `simulate`.
        targets: The targets, as for `gradient`. A NaN target causes no update.
        rate: The learning rate, at least 0.
        state: The initial delay lines, or the `.state` of the previous call. Default: zeros.
        mask: The parameters to train, as for `train`. Default: all.

    Returns:
        The final network and state, and the outputs and errors at every step.

    Raises:
        ValueError: If an argument is invalid or traced, or `p` holds several sequences.
        ConvergenceError: If the outputs or the weights overflow.
    """
    parameters, data = validate_concrete_inputs("adapt", net, p, state)
    if len(data.lengths) > 1:
        raise ValueError(f"adapt takes one sequence, but p has {len(data.lengths)}; use train")
    graph, rows = data.graph, data.validate_targets(targets)
    rates = 2 * validate_number("rate", rate, minimum=0) * validate_mask(graph, mask)
    past_sensitivities = _get_initial_sensitivities(graph, state)
    outputs = data.allocate_rows(graph.output_size)
    with use_float64():
        tiling = Tiling(data, _TILE_STEPS, 1)
        is_fused = tiling.is_fused and should_fuse_rtrl(graph, len(parameters))
        carry = (
            parameters,
            {name: line.swapaxes(0, 1) for name, line in data.history.items()},
            past_sensitivities,
        )
        for tile, tile_targets in zip(tiling.tiles, tiling.split_targets(rows), strict=True):
            inputs = {name: tape[graph.depths[name] :] for name, tape in tile.inputs.items()}
            carry, results = _adaptation_kernel(
                graph, tiling.activations, rates, carry, (inputs, tile_targets), tile.lengths, fused=is_fused
            )
            if (nonfinite_steps := np.flatnonzero(~np.asarray(results["finite"])[: tile.lengths[0]])).size:
                raise ConvergenceError(
                    f"adaptation overflowed at step {tile.start + nonfinite_steps[0]}; "
                    "lower the rate, or scale the data"
                )
            tiling.write_rows(outputs, tile, np.asarray(results["outputs"]))
    parameters, lines, past_sensitivities = jax.tree.map(np.array, carry)
    final_state = State(
        *({name: line[:, 0] for name, line in part.items()} for part in (lines, past_sensitivities))
    )
    errors = data.restore_form(np.subtract(rows, outputs), outputs=True)
    return Adaptation(
        net.with_parameters(parameters), data.restore_form(outputs, outputs=True), errors, final_state
    )


def _get_initial_sensitivities(graph: Graph, state: Any) -> Signals:
    """Return the sensitivities (depth, 1, width, parameters) in `state`, or zeros if it has none."""
    count_sensitivities(graph, graph.parameter_count)
    shapes = {
        name: (graph.depths[name], graph.widths[name], graph.parameter_count) for name in graph.state_layers
    }
    lines = getattr(state, "sensitivities", None)
    if lines is None:
        lines = {name: np.zeros(shape) for name, shape in shapes.items()}
    if {name: line.shape for name, line in lines.items()} != shapes:
        raise ValueError(
            "state holds the sensitivities of another network; start again from net.state(state.past)"
        )
    return {name: np.asarray(line, np.float64)[:, None] for name, line in lines.items()}


def _adapt_tile_steps(
    graph: Graph, activations: Activations, rates: Array, carry: Any, samples: Any, lengths: Array
) -> Any:
    def step(_: Array, carry: Any, sample: Any) -> Any:
        (parameters, lines, past_sensitivities), (inputs, target) = carry, sample
        tapes, lines = compute_step(graph, parameters, activations, inputs, lines)
        rows, past_sensitivities = compute_sensitivities(
            graph, parameters, activations, tapes, past_sensitivities, None
        )
        output = get_outputs(graph, tapes)[0]
        error = jnp.where(jnp.isnan(target), 0, target - output)
        parameters += rates * (error[0, :, None] * rows[0, 0]).sum(axis=0)
        is_finite = jnp.isfinite(
            jnp.concatenate([parameters, *(tapes[name][-1, 0] for name in graph.layers)])
        ).all()
        return (parameters, lines, past_sensitivities), {"outputs": output, "finite": is_finite}

    return scan_steps(step, carry, samples, _TILE_STEPS, (0, lengths[0]))


_adaptation_kernel = Kernel(_adapt_tile_steps)
