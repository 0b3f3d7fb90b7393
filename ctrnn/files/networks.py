"""Conversion between a `Network` and the contents of a saved file."""

import dataclasses
from typing import Any

from ctrnn.systems.network import Network


def pack_network(net: Network) -> dict[str, Any]:
    """Return the constructor's arguments, and "labels" if the network was built from labelled tables."""
    if not isinstance(net.activation, str):
        raise ValueError(
            "a network with a custom activation function cannot be saved, since a saved file holds no code; "
            "save net.replace(activation='linear') and restore the function after loading"
        )
    contents = {field.name: getattr(net, field.name) for field in dataclasses.fields(net)}
    labels = {"units": net.unit_labels, "inputs": net.input_labels, "outputs": net.output_labels}
    return contents | {"labels": labels} if any(labels.values()) else contents


def unpack_network(contents: dict[str, Any]) -> Network:
    """Invert `pack_network`, with the constructor's validation."""
    arguments = {**contents}
    if labels := arguments.pop("labels", None):
        import pandas as pd

        axes = {
            "weights": ("units", "units"),
            "input_weights": ("units", "inputs"),
            "readout": ("outputs", "units"),
        }
        for name, (rows, columns) in axes.items():
            if arguments[name] is not None:
                arguments[name] = pd.DataFrame(arguments[name], labels[rows], labels[columns])
    return Network(**arguments)
