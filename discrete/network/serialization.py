"""Conversion of a network to and from JSON values and arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ctrnn.core.validation import validate_array
from discrete.network.graph import Layer, validate_graph
from discrete.network.lddn import Network, build_from_parameters


def serialize_network(net: Network) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the structure as JSON values, and the arrays by name."""
    for name, layer in net.layers.items():
        if not isinstance(layer.activation, str):
            raise ValueError(
                f"layer {name!r} has a function as its activation, and a saved file holds no code; "
                "save net.parameters and restore them with net.with_parameters"
            )
    description = {
        "inputs": [[name, width] for name, width in net.inputs.items()],
        "layers": [[name, layer.size, layer.activation, layer.bias] for name, layer in net.layers.items()],
        "connections": [[*key, delays] for key, delays in net.connections.items()],
        "outputs": net.outputs,
    }
    return description, {"parameters": net.parameters}


def deserialize_network(description: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Network:
    """Invert `serialize_network`, with the validation of the constructor."""
    graph = validate_graph(
        dict(description["inputs"]),
        {name: Layer(*fields) for name, *fields in description["layers"]},
        {(source, target): delays for source, target, delays in description["connections"]},
        description["outputs"],
    )
    parameters = validate_array("parameters", arrays["parameters"])
    if parameters.shape != (graph.parameter_count,):
        raise ValueError(
            f"the network has {graph.parameter_count} parameters, but {parameters.size} were saved"
        )
    return build_from_parameters(graph, parameters)
