"""The network: its graph of layers and delays, its weights, its equation and its state."""

from discrete.network.graph import Connection, Graph, Layer
from discrete.network.lddn import Network, validate_network
from discrete.network.serialization import deserialize_network, serialize_network
from discrete.network.state import State

__all__ = [
    "Connection",
    "Graph",
    "Layer",
    "Network",
    "State",
    "deserialize_network",
    "serialize_network",
    "validate_network",
]
