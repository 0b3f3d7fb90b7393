"""Validation of the arguments of `train` and `adapt`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ctrnn.core.validation import validate_number
from discrete.network import Graph
from discrete.network.graph import validate_key, validate_mapping
from discrete.network.lddn import validate_shape
from discrete.simulation.sequences import Rows, Sequences, validate_sequences


def _build_parameter_vector(name: str, graph: Graph, entries: Any, default: float) -> np.ndarray:
    """Build a vector like `net.parameters` from a dict by (from, to) for weights and by layer for biases."""
    vector = np.full(graph.parameter_count, default)
    for key, value in validate_mapping(name, entries, "{('p', 'out'): ..., 'out': ...}").items():
        validate_key(f"in {name}, the key", key, graph.shapes)
        vector[graph.slices[key]] = validate_shape(f"{name}[{key!r}]", value, graph.shapes[key]).ravel()
    return vector


def validate_weight_decay(graph: Graph, weight_decay: Any) -> np.ndarray:
    """Return each parameter's penalty coefficient. A number applies to all, biases included."""
    if not isinstance(weight_decay, Mapping):
        return np.full(graph.parameter_count, validate_number("weight_decay", weight_decay, minimum=0))
    decay = _build_parameter_vector("weight_decay", graph, weight_decay, 0.0)
    validate_number("every weight_decay", decay.min(), minimum=0)
    return decay


def validate_mask(graph: Graph, mask: Any) -> np.ndarray:
    """Return for each parameter whether it is trained."""
    return _build_parameter_vector("mask", graph, {} if mask is None else mask, 1.0) != 0


def validate_learn_state(graph: Graph, learn_state: Any) -> tuple[str, ...]:
    """Return the layers whose initial delay lines are fitted."""
    if isinstance(learn_state, bool | np.bool_):
        return graph.state_layers if learn_state else ()
    names = tuple(learn_state) if isinstance(learn_state, list | tuple | set) else (learn_state,)
    for name in names:
        validate_key("in learn_state, the layer with a delay line", name, graph.state_layers)
    return names


def validate_nonempty_targets(data: Sequences, targets: Any, name: str = "targets") -> Rows:
    """Validate targets, of which at least one must not be NaN."""
    rows = data.validate_targets(targets, name)
    if all(np.isnan(sequence).all() for sequence in rows):
        raise ValueError(f"{name} are all NaN, so the loss has no terms")
    return rows


def validate_validation_data(graph: Graph, validation: Any) -> tuple[Sequences, Rows]:
    """Validate (p, targets) or (p, targets, state)."""
    if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
        raise ValueError("validation must be (p, targets) or (p, targets, state)")
    try:
        data = validate_sequences(graph, validation[0], *validation[2:])
        return data, validate_nonempty_targets(data, validation[1])
    except ValueError as error:
        raise ValueError(f"in validation: {error}") from None
