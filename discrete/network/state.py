"""The contents of a network's delay lines."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, is_traced
from ctrnn.core.records import pytree_dataclass
from ctrnn.core.validation import validate_array
from discrete.network.graph import Graph, validate_key, validate_mapping


@pytree_dataclass
class State:
    """The contents of a network's delay lines, from `net.state` or from a result.

    Attributes:
        past: Values by name, each (longest delay, width) or (K, longest delay, width), oldest first.
        sensitivities: After `adapt`, the derivatives of the layers' past values with respect to the
            parameters. Otherwise None.
    """

    past: dict[str, Array]
    sensitivities: dict[str, Array] | None = None

    def __getitem__(self, name: str) -> Array:
        return self.past[name]

    def to_vector(self) -> Array:
        """Return the corresponding state of `net.to_map()`.

        Returns:
            Shape (N,), or (K, N) for a batch: the delay lines concatenated with their names sorted, each
            flattened with its oldest row first.
        """
        return flatten_history(self.past)


def flatten_history(history: dict[str, Array]) -> Array:
    """Concatenate delay lines (..., depth, width) by sorted name. No lines give one zero."""
    if not history:
        return np.zeros(1)
    xp = jnp if is_traced(history) else np
    lines = [line.reshape(*line.shape[:-2], -1) for _, line in sorted(history.items())]
    batch_shape = np.broadcast_shapes(*(line.shape[:-1] for line in lines))
    return xp.concatenate([xp.broadcast_to(line, (*batch_shape, line.shape[-1])) for line in lines], axis=-1)


def unflatten_history(graph: Graph, vector: Array) -> dict[str, Array]:
    """Invert `flatten_history`."""
    history, stop = {}, 0
    for name, (depth, width) in sorted(graph.line_shapes.items()):
        start, stop = stop, stop + depth * width
        history[name] = vector[..., start:stop].reshape(*vector.shape[:-1], depth, width)
    return history


def validate_history(graph: Graph, history: Any) -> dict[str, Array]:
    """Return every delay line, from past values that are truncated or zero-padded to its depth."""
    lines = {}
    for name, value in validate_mapping("past", history, "{'p': past_p}").items():
        validate_key("in the state, the name", name, graph.widths)
        lines[name] = _resize_line(name, value, graph.depths[name], graph.widths[name])
    batch_sizes = {name: len(rows) for name, rows in lines.items() if rows.ndim == 3}
    if len(set(batch_sizes.values())) > 1:
        raise ValueError(
            f"the state must hold the same number of sequences for every name; got {batch_sizes}"
        )
    return {
        name: lines[name] if name in lines else np.zeros(shape) for name, shape in graph.line_shapes.items()
    }


def _resize_line(name: str, value: Any, depth: int, width: int) -> Array:
    array = validate_array(f"state[{name!r}]", value)
    rows = array.reshape((-1, 1) if width == 1 else (1, -1)) if array.ndim < 2 else array
    if rows.ndim > 3 or rows.shape[-1] != width:
        raise ValueError(
            f"the state of {name!r} must have shape (steps, {width}) or (K, steps, {width}), oldest first; "
            f"got {array.shape}"
        )
    xp = jnp if is_traced(rows) else np
    kept_count = min(depth, rows.shape[-2])
    padding = xp.zeros((*rows.shape[:-2], depth - kept_count, width), rows.dtype)
    return xp.concatenate([padding, rows[..., rows.shape[-2] - kept_count :, :]], axis=-2)
