"""Standard architectures. Each is an ordinary `Network` with the input "p" and the output layer "out"."""

import itertools
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ctrnn.core.validation import validate_array, validate_count
from ctrnn.systems.activations import Elementwise
from discrete.network import Connection, Layer, Network, validate_network
from discrete.network.graph import MAX_DELAY

DelaySpec = int | Iterable[int]
LayerSizes = int | Sequence[int]

MEASURED_PREFIX = "measured_"  # followed by a layer's name, it names the input that replaces that layer


def fir(
    delays: DelaySpec = 2, *, inputs: int = 1, outputs: int = 1, bias: bool = False, **options: Any
) -> Network:
    """Build a finite impulse response filter (ADALINE): one linear layer on a tapped delay line.

    Args:
        delays: A list of delays, or n for 0 to n. Default 2.
        inputs: The width of the input "p". Default 1.
        outputs: The size of the linear output layer "out". Default 1.
        bias: Whether the layer has biases. Default False.
        **options: `seed`, `weights` and `biases`, as for `Network`.

    Returns:
        The network.

    Raises:
        ValueError: If a size, a delay or an option is invalid.
    """
    layers = {"out": Layer(outputs, "linear", bias)}
    return Network({"p": inputs}, layers, {("p", "out"): _expand_delays(delays, 0)}, ["out"], **options)


def iir(
    input_delays: DelaySpec = 0,
    output_delays: DelaySpec = 1,
    *,
    inputs: int = 1,
    outputs: int = 1,
    bias: bool = False,
    **options: Any,
) -> Network:
    """Build an infinite impulse response filter: one linear layer with delayed feedback.

    Args:
        input_delays: A list of delays, or n for 0 to n. Default 0.
        output_delays: A list of feedback delays, or n for 1 to n. Default 1.
        inputs: The width of the input "p". Default 1.
        outputs: The size of the linear output layer "out". Default 1.
        bias: Whether the layer has biases. Default False.
        **options: `seed`, `weights` and `biases`, as for `Network`.

    Returns:
        The network.

    Raises:
        ValueError: If a size, a delay or an option is invalid.
    """
    connections = {
        ("p", "out"): _expand_delays(input_delays, 0),
        ("out", "out"): _expand_delays(output_delays, 1),
    }
    return Network({"p": inputs}, {"out": Layer(outputs, "linear", bias)}, connections, ["out"], **options)


def time_delay(
    delays: DelaySpec = 2,
    hidden: LayerSizes = 10,
    *,
    inputs: int = 1,
    outputs: int = 1,
    activation: str | Elementwise = "tanh",
    **options: Any,
) -> Network:
    """Build a feedforward network with a tapped delay line on its input.

    Args:
        delays: A list of delays, or n for 0 to n. Default 2.
        hidden: A size, or a list of sizes for the layers "hidden", "hidden2" and so on. Default 10.
        inputs: The width of the input "p". Default 1.
        outputs: The size of the linear output layer "out". Default 1.
        activation: The activation of the hidden layers, as for `Layer`. Default "tanh".
        **options: `seed`, `weights` and `biases`, as for `Network`.

    Returns:
        The network.

    Raises:
        ValueError: If a size, a delay or an option is invalid.
    """
    layers, connections = _build_feedforward_layers(hidden, outputs, activation, delays)
    return Network({"p": inputs}, layers, connections, ["out"], **options)


def distributed_delay(
    delays: Sequence[DelaySpec] = (2, 2),
    hidden: LayerSizes = 10,
    *,
    inputs: int = 1,
    outputs: int = 1,
    activation: str | Elementwise = "tanh",
    **options: Any,
) -> Network:
    """Build a feedforward network with a tapped delay line before every layer.

    Args:
        delays: For each layer, "out" included, a list of delays or n for 0 to n. Default (2, 2).
        hidden: A size, or a list of sizes for the layers "hidden", "hidden2" and so on. Default 10.
        inputs: The width of the input "p". Default 1.
        outputs: The size of the linear output layer "out". Default 1.
        activation: The activation of the hidden layers, as for `Layer`. Default "tanh".
        **options: `seed`, `weights` and `biases`, as for `Network`.

    Returns:
        The network.

    Raises:
        ValueError: If a size, a delay or an option is invalid.
    """
    layers, chain = _build_feedforward_layers(hidden, outputs, activation, 0)
    if not isinstance(delays, Sequence) or len(delays) != len(chain):
        raise ValueError(f"delays must have one entry for each of the layers {list(layers)}; got {delays!r}")
    connections = {key: _expand_delays(taps, 0) for key, taps in zip(chain, delays, strict=True)}
    return Network({"p": inputs}, layers, connections, ["out"], **options)


def elman(
    hidden: LayerSizes = 10,
    *,
    delays: DelaySpec = 1,
    inputs: int = 1,
    outputs: int = 1,
    activation: str | Elementwise = "tanh",
    **options: Any,
) -> Network:
    """Build an Elman network, in which each hidden layer has delayed feedback to itself.

    Args:
        hidden: A size, or a list of sizes for the layers "hidden", "hidden2" and so on. Default 10.
        delays: A list of feedback delays, or n for 1 to n. Default 1.
        inputs: The width of the input "p". Default 1.
        outputs: The size of the linear output layer "out". Default 1.
        activation: The activation of the hidden layers, as for `Layer`. Default "tanh".
        **options: `seed`, `weights` and `biases`, as for `Network`.

    Returns:
        The network.

    Raises:
        ValueError: If a size, a delay or an option is invalid.
    """
    layers, connections = _build_feedforward_layers(hidden, outputs, activation, 0)
    feedback = _expand_delays(delays, 1)
    connections |= {(name, name): feedback for name in layers if name != "out"}
    return Network({"p": inputs}, layers, connections, ["out"], **options)


def narx(
    input_delays: DelaySpec = 2,
    output_delays: DelaySpec = 2,
    hidden: LayerSizes = 10,
    *,
    inputs: int = 1,
    outputs: int = 1,
    activation: str | Elementwise = "tanh",
    **options: Any,
) -> Network:
    """Build a closed-loop NARX network, whose first layer reads delayed inputs and outputs.

    Args:
        input_delays: A list of delays, or n for 0 to n. Default 2.
        output_delays: A list of feedback delays, or n for 1 to n. Default 2.
        hidden: A size, or a list of sizes for the layers "hidden", "hidden2" and so on. Default 10.
        inputs: The width of the input "p". Default 1.
        outputs: The size of the linear output layer "out". Default 1.
        activation: The activation of the hidden layers, as for `Layer`. Default "tanh".
        **options: `seed`, `weights` and `biases`, as for `Network`.

    Returns:
        The network.

    Raises:
        ValueError: If a size, a delay or an option is invalid.
    """
    layers, connections = _build_feedforward_layers(hidden, outputs, activation, input_delays)
    connections["out", next(iter(layers))] = _expand_delays(output_delays, 1)
    return Network({"p": inputs}, layers, connections, ["out"], **options)


def open_loop(net: Network) -> Network:
    """Replace the delayed outputs by measurements, from the new input "measured_out" for the layer "out".

    Row t of that input is the measurement at step t. The network reads it only with a delay.

    Args:
        net: A network that reads an output layer with a delay.

    Returns:
        The open-loop (series-parallel) network, with the same weights.

    Raises:
        ValueError: If no output is read with a delay, or the name of a new input is in use.
    """
    net, taps = validate_network(net), _get_weights_by_tap(net)
    feedback_layers = [name for name in net.outputs if net.graph.depths[name]]
    if not feedback_layers:
        raise ValueError("there is no loop to open: no layer reads the past of an output")
    if conflicts := {MEASURED_PREFIX + name for name in feedback_layers} & net.graph.widths.keys():
        raise ValueError(f"the name {conflicts.pop()!r} is needed for the measurements, but is in use")
    new_taps = {
        (MEASURED_PREFIX + source if source in feedback_layers and delay else source, target, delay): matrix
        for (source, target, delay), matrix in taps.items()
    }
    return _rebuild_network(
        net,
        net.inputs | {MEASURED_PREFIX + name: net.graph.widths[name] for name in feedback_layers},
        new_taps,
    )


def close_loop(net: Network) -> Network:
    """Replace the measurements by the network's own delayed outputs: the inverse of `open_loop`.

    Args:
        net: A network with an input such as "measured_out" for its output layer "out".

    Returns:
        The closed-loop (parallel) network, with the same weights.

    Raises:
        ValueError: If there is no such input.
    """
    layer_by_input = {
        MEASURED_PREFIX + name: name
        for name in validate_network(net).outputs
        if MEASURED_PREFIX + name in net.inputs
    }
    if not layer_by_input:
        raise ValueError(f"there is no loop to close: no input is named {MEASURED_PREFIX + net.outputs[0]!r}")
    new_taps: dict[tuple[str, str, int], Any] = {}
    for (source, target, delay), matrix in _get_weights_by_tap(net).items():
        key = (layer_by_input.get(source, source), target, delay)
        new_taps[key] = new_taps.get(key, 0) + matrix
    return _rebuild_network(
        net, {name: width for name, width in net.inputs.items() if name not in layer_by_input}, new_taps
    )


def hamming(prototypes: Any) -> Network:
    """Build a Hamming network, which selects the prototype nearest to its input.

    Apply a constant input from a zero state. The layer "match" scores the prototypes, and lateral inhibition
    in the layer "out" leaves only the nearest above zero. That one is the largest from the first step, and
    suppressing S prototypes takes a few times S steps. Tied prototypes decay together.

    Args:
        prototypes: Shape (S, width), in any coding.

    Returns:
        The network, with S outputs.

    Raises:
        ValueError: If `prototypes` is not a finite, non-empty matrix.
    """
    rows = validate_array("prototypes", prototypes)
    if rows.ndim != 2 or not rows.size:
        raise ValueError(f"prototypes must have shape (S, width), one in each row; got {rows.shape}")
    prototype_count, centre = len(rows), rows.mean(axis=0)
    # Up to a common term, a score is minus half the squared distance. `mean_score` is a positive constant, so
    # the best score is above zero for any input.
    centred = rows - centre
    half_norms = (centred**2).sum(axis=1) / 2
    mean_score = half_norms.mean() or 1.0
    identity = np.eye(prototype_count)
    return Network(
        {"p": rows.shape[1]},
        {"match": Layer(prototype_count, "linear"), "out": Layer(prototype_count, "relu", bias=False)},
        {("p", "match"): [0], ("match", "out"): [0, 1], ("out", "out"): [1]},
        ["out"],
        weights={
            ("p", "match"): centred[None],
            ("match", "out"): [identity, -identity],  # the scores enter once, as the initial values
            ("out", "out"): (identity - (1 - identity) / prototype_count)[None],
        },
        biases={"match": mean_score + half_norms.mean() - half_norms - centred @ centre},
    )


def _expand_delays(delays: DelaySpec, min_delay: int) -> Iterable[int]:
    if isinstance(delays, numbers.Integral):
        return range(
            min_delay, validate_count("the longest delay", delays, minimum=min_delay, maximum=MAX_DELAY) + 1
        )
    return list(delays) if isinstance(delays, Iterable) else delays  # type: ignore[return-value]


def _build_feedforward_layers(
    hidden: LayerSizes, outputs: int, activation: str | Elementwise, delays: DelaySpec
) -> tuple[dict[str, Layer], dict[Connection, Iterable[int]]]:
    sizes = hidden if isinstance(hidden, Iterable) else [hidden] if hidden else []
    layers = {
        f"hidden{index + 1 if index else ''}": Layer(size, activation) for index, size in enumerate(sizes)
    }
    layers["out"] = Layer(outputs, "linear")
    connections: dict[Connection, Iterable[int]] = {("p", next(iter(layers))): _expand_delays(delays, 0)}
    return layers, connections | {pair: [0] for pair in itertools.pairwise(layers)}


def _get_weights_by_tap(net: Network) -> dict[tuple[str, str, int], Any]:
    return {
        (*key, delay): matrix
        for key, delays in net.connections.items()
        for delay, matrix in zip(delays, net.weights[key], strict=True)
    }


def _rebuild_network(net: Network, inputs: dict[str, int], taps: dict[tuple[str, str, int], Any]) -> Network:
    connections: dict[Connection, list[int]] = {}
    for source, target, delay in sorted(taps):
        connections.setdefault((source, target), []).append(delay)
    weights = {key: [taps[*key, delay] for delay in delays] for key, delays in connections.items()}
    return Network(inputs, net.layers, connections, net.outputs, weights=weights, biases=net.biases)
