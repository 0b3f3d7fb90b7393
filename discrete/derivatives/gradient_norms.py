"""Vanishing and exploding gradients: the norm of the state Jacobian over an increasing number of steps."""

from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from ctrnn.core.arrays import Array
from ctrnn.core.precision import use_float64
from ctrnn.core.records import pytree_dataclass
from ctrnn.core.validation import validate_count
from ctrnn.presentation import figures
from discrete.derivatives.gradients import validate_concrete_inputs
from discrete.network import Graph, Network
from discrete.network.equation import Activations, Signals, compute_tapes, resolve_activations
from discrete.simulation.driver import build_overflow_error, simulate_layers

MAX_STATE_SIZE = 2_000  # each step takes a dense SVD
_MAX_CHUNK_STEPS, _MAX_CHUNK_SIZE = 256, 4_000_000  # bound the memory of the Jacobians computed in one call
_MAX_PLOTTED_NORM = 1e250  # leaves room for the margins of a logarithmic axis within the float64 range


@pytree_dataclass
class GradientFlow:
    """The result of `gradient_flow`. For several sequences, each field has one entry per sequence.

    Attributes:
        norms: `norms[k]` is the 2-norm of d state(T) / d state(T - k), from k = 0.
        rate: The growth factor per step. Gradients vanish if it is below 1, and explode if it is above.
        log_norms: The natural logarithms of the norms, which neither underflow nor overflow.
    """

    norms: Any
    rate: Any
    log_norms: Any

    def plot(self, ax: Any = None) -> Any:
        """Plot the norms on a logarithmic scale.

        Args:
            ax: The Matplotlib axes. Default: those of a new figure.

        Returns:
            The axes.
        """
        ax = figures.create_axes(ax)
        for norms, rate in (
            zip(self.norms, self.rate, strict=True) if np.ndim(self.rate) else [(self.norms, self.rate)]
        ):
            is_plottable = (norms > 1 / _MAX_PLOTTED_NORM) & (norms < _MAX_PLOTTED_NORM)
            ax.semilogy(np.where(is_plottable, norms, np.nan), label=f"rate {rate:.3g}")
        figures.add_legend(ax)
        return figures.set_labels(ax, "steps back, k", "norm of d state(T) / d state(T − k)")


def gradient_flow(net: Network, p: Any, *, state: Any = None, steps: int | None = None) -> GradientFlow:
    """Measure how the final state's sensitivity to an earlier state decays or grows with the distance.

    The state is the contents of the layers' delay lines. The rate is the spectral radius of one step for a
    linear network, and otherwise the growth factor fitted to the second half of the norms.

    Args:
        net: A network in which some layer is read with a delay.
        p: The input, as for `simulate`.
        state: The initial delay lines, as for `simulate`. Default: zeros.
        steps: The largest distance from the end. Default: the length of the sequence.

    Returns:
        The norms and their growth rate.

    Raises:
        ValueError: If an argument is invalid or traced, or the state is empty or has over 2,000 values.
        ConvergenceError: If the simulation of a nonlinear network overflows.
    """
    parameters, data = validate_concrete_inputs("gradient_flow", net, p, state)
    graph = data.graph
    state_size = graph.layer_state_size
    if not state_size:
        raise ValueError("this network has no recurrent state: no layer is read with a delay")
    validate_count("the number of values in the layers' delay lines", state_size, maximum=MAX_STATE_SIZE)
    step_counts = data.lengths if steps is None else np.minimum(data.lengths, validate_count("steps", steps))
    is_linear = all(layer.activation == "linear" for layer in graph.layers.values())
    layers, ok = simulate_layers(parameters, data)
    if not (is_linear or ok.all()):  # a linear network's Jacobians do not depend on its state
        raise build_overflow_error(data, layers, ok)
    sequence_log_norms, rates = [], []
    with use_float64():
        for k, length in enumerate(data.lengths):
            signals = {name: rows[k] for name, rows in (layers | data.inputs).items()}
            tapes = signals | {
                name: np.concatenate([line[k], signals[name]]) for name, line in data.history.items()
            }
            if is_linear:
                tapes = jax.tree.map(np.zeros_like, tapes)
            log_norms, step_jacobian = _compute_log_norms(
                graph, parameters, tapes, np.arange(length - step_counts[k], length)[::-1], state_size
            )
            sequence_log_norms.append(log_norms)
            rates.append(
                np.abs(np.linalg.eigvals(step_jacobian)).max() if is_linear else _fit_rate(log_norms)
            )
    with np.errstate(over="ignore"):
        norms = [np.exp(row) for row in sequence_log_norms]
    container: Any = list if data.form == "list" else np.array
    return GradientFlow(
        data.restore_form(container(norms)),
        rates[0] if data.form == "single" else np.array(rates),
        data.restore_form(container(sequence_log_norms)),
    )


def _compute_log_norms(
    graph: Graph, parameters: Array, tapes: Signals, step_indices: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the log norms of the normalised running product of the Jacobians, and the last Jacobian."""
    activations, product = resolve_activations(graph), np.eye(size)
    log_scales = np.zeros(1)  # the cumulative logarithms of the normalisation factors
    log_norms = [log_scales]
    chunk_length = max(1, min(_MAX_CHUNK_STEPS, _MAX_CHUNK_SIZE // size**2))
    for start in range(0, len(step_indices), chunk_length):
        chunk = step_indices[start : start + chunk_length]
        rows = np.resize(chunk, chunk_length)[:, None]
        inputs = {name: tapes[name][rows + np.arange(graph.depths[name] + 1)] for name in graph.inputs}
        lines = {name: tapes[name][rows + np.arange(graph.depths[name])] for name in graph.state_layers}
        padded_jacobians = _compute_step_jacobians(graph, parameters, activations, inputs, lines)
        jacobians = np.asarray(padded_jacobians)[: len(chunk)]
        products, scales = np.empty_like(jacobians), np.empty(len(jacobians))
        for k, jacobian in enumerate(jacobians):
            product = product @ jacobian
            scales[k] = np.abs(product).max()
            product /= scales[k] or 1
            products[k] = product
        with np.errstate(divide="ignore"):
            log_scales = log_scales[-1] + np.cumsum(np.log(scales))
            log_norms.append(log_scales + np.log(np.linalg.norm(products, 2, axis=(1, 2))))
    return np.concatenate(log_norms), jacobian


@jax.jit
def _compute_step_jacobians(
    graph: Graph, parameters: Array, activations: Activations, inputs: Signals, lines: Signals
) -> Array:
    def compute_jacobian(inputs: Signals, lines: Signals) -> Array:
        inputs, lines = jax.tree.map(lambda rows: rows[:, None], (inputs, lines))
        state, unravel = ravel_pytree(lines)

        def compute_next_state(state: Array) -> Array:
            tapes = compute_tapes(graph, parameters, activations, inputs, unravel(state), (1, 1))
            return ravel_pytree({name: tapes[name][1:] for name in lines})[0]

        return jax.jacfwd(compute_next_state)(state)

    return jax.vmap(compute_jacobian)(inputs, lines)


def _fit_rate(log_norms: np.ndarray) -> float:
    second_half = log_norms[(len(log_norms) - 1) // 2 :]
    if np.isinf(second_half[-1]):
        return 0.0
    return float(np.exp(np.polyfit(np.arange(len(second_half)), second_half, 1)[0]))
