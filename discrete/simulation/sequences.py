"""Validation of input sequences, and conversion of results back to the form of the input."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, is_traced
from ctrnn.core.validation import validate_array, validate_count
from discrete.network import Graph, State
from discrete.network.graph import validate_key
from discrete.network.state import validate_history

Form = Literal["single", "batch", "list"]
Rows = Any  # K sequences (T, width): one array, or a list if the lengths may differ


@dataclasses.dataclass(frozen=True)
class Sequences:
    """K validated input sequences, with the initial delay lines of each."""

    graph: Graph
    inputs: dict[str, Rows]
    history: dict[str, Array]  # (K, depth, width)
    lengths: np.ndarray
    form: Form
    is_flat: bool  # the input had shape (T,), without a channel axis

    def validate_targets(self, targets: Any, name: str = "targets") -> Rows:
        """Validate targets against these sequences. NaN marks a target that is excluded from the loss."""
        if isinstance(targets, Mapping):
            return self._concatenate_layer_targets(targets, name)
        return self._validate_target_rows(name, targets, self.graph.output_size)

    def _validate_target_rows(self, name: str, value: Any, width: int) -> Rows:
        rows, form, _ = _validate_rows(name, value, width, allow_nan=True)
        if is_traced(rows):
            raise ValueError(f"{name} must be concrete; inside jit, vmap or grad, differentiate simulate")
        if form == "single" and self.form != "single":
            rows = _broadcast_rows(rows, len(self.lengths))
        _check_lengths(name, _get_lengths(rows), "p", self.lengths)
        return rows

    def _concatenate_layer_targets(self, targets: Mapping[str, Any], name: str) -> Rows:
        for layer in targets:
            validate_key(f"in {name}, the output layer", layer, self.graph.outputs)
        parts = []
        for layer in self.graph.outputs:
            width = self.graph.widths[layer]
            if layer in targets:
                parts.append(self._validate_target_rows(f"{name}[{layer!r}]", targets[layer], width))
            else:
                parts.append([np.full((length, width), np.nan) for length in self.lengths])
        return [np.concatenate(columns, axis=-1) for columns in zip(*parts, strict=True)]

    def restore_form(self, rows: Rows, *, outputs: bool = False) -> Any:
        """Convert results (K, T, ...) to the input's form. With `outputs`, one channel may lose its axis."""
        if outputs and self.is_flat and self.graph.output_size == 1:
            rows = [row[:, 0] for row in rows] if isinstance(rows, list) else rows[..., 0]
        if self.form == "single":
            return rows[0]
        return list(rows) if self.form == "list" else rows

    def build_state(self, history: dict[str, Array]) -> State:
        """Convert delay lines (K, depth, width) to a `State` in the input's form."""
        return State({name: rows[0] for name, rows in history.items()} if self.form == "single" else history)

    def allocate_rows(self, *shape: int) -> Rows:
        """Allocate an uninitialised array of `shape` for every step of every sequence."""
        if self.form == "list":
            return [np.empty((length, *shape)) for length in self.lengths]
        return np.empty((len(self.lengths), int(self.lengths[0]), *shape))

    def format_location(self, sequence: int, step: int) -> str:
        """Describe a step for an error message."""
        return f"step {step}" + ("" if self.form == "single" else f" of sequence {sequence}")


def validate_sequences(graph: Graph, p: Any, state: Any = None) -> Sequences:
    """Validate the `p` and `state` arguments of a public call."""
    if graph.inputs:
        labelled = _label_inputs(graph, p)
        parsed = {
            name: _validate_rows(label, value, graph.inputs[name])
            for name, (label, value) in labelled.items()
        }
    else:
        steps = (
            np.zeros((validate_count("the number of steps", p), 0)) if isinstance(p, numbers.Integral) else p
        )
        labelled = {"": ("p, which for a network without inputs may be a number of steps,", steps)}
        parsed = {"": _validate_rows(*labelled[""], 0)}
    history = _validate_state(graph, state)
    batch_sizes = [len(rows) for rows, form, _ in parsed.values() if form != "single"]
    batch_sizes += [len(rows) for rows in history.values() if rows.ndim == 3]
    sequence_count = batch_sizes[0] if batch_sizes else 1
    inputs = {
        name: _broadcast_rows(rows, sequence_count) if form == "single" else rows
        for name, (rows, form, _) in parsed.items()
    }
    first_name, *other_names = inputs
    lengths = _get_lengths(inputs[first_name])
    for name in other_names:
        _check_lengths(labelled[name][0], _get_lengths(inputs[name]), labelled[first_name][0], lengths)
    for name, rows in history.items():
        if rows.ndim == 2:
            history[name] = _broadcast_rows(rows[None], sequence_count)
        elif len(rows) != sequence_count:
            raise ValueError(f"state is for {len(rows)} sequences, but p has {sequence_count}")
    has_list = any(form == "list" for _, form, _ in parsed.values())
    form: Form = "list" if has_list else "batch" if batch_sizes else "single"
    is_flat = all(is_flat for *_, is_flat in parsed.values())
    return Sequences(graph, {name: inputs[name] for name in graph.inputs}, history, lengths, form, is_flat)


def _label_inputs(graph: Graph, p: Any) -> dict[str, tuple[str, Any]]:
    if not isinstance(p, Mapping):
        if len(graph.inputs) > 1:
            raise ValueError(f"the network has the inputs {list(graph.inputs)}, so p must be a dict by name")
        return dict.fromkeys(graph.inputs, ("p", p))
    for name in p:
        validate_key("in p, the input", name, graph.inputs)
    if missing := [name for name in graph.inputs if name not in p]:
        raise ValueError(f"p lacks the input {missing[0]!r}; the network has {list(graph.inputs)}")
    return {name: (f"p[{name!r}]", p[name]) for name in graph.inputs}


def _validate_state(graph: Graph, state: Any) -> dict[str, Array]:
    if state is None:
        return validate_history(graph, {})
    if isinstance(state, list | tuple) and state:
        histories = [_validate_state(graph, item) for item in state]
        if any(rows.ndim == 3 for history in histories for rows in history.values()):
            raise ValueError("in a list of states, each must be for one sequence")
        xp = jnp if is_traced(histories) else np
        return {name: xp.stack([history[name] for history in histories]) for name in histories[0]}
    if not isinstance(state, State | Mapping):
        raise ValueError(
            f"state must come from net.state(...) or a result's .state; got {type(state).__name__}"
        )
    if not isinstance(state, State):
        return validate_history(graph, state)
    actual = {name: np.shape(rows)[-2:] for name, rows in state.past.items()}
    expected = graph.line_shapes
    if actual != expected:
        raise ValueError(
            f"state comes from another network: its delay lines are {actual} (steps, width), but this one's "
            f"are {expected}; to truncate or pad them, use net.state(state.past)"
        )
    return validate_history(graph, state.past)


def _validate_rows(name: str, value: Any, width: int, *, allow_nan: bool = False) -> tuple[Rows, Form, bool]:
    """Return the sequences as (K, T, width) or a list, their form, and whether they lacked a channel axis."""
    if isinstance(value, list | tuple) and any(getattr(item, "ndim", 0) for item in value[:1]):
        parts = [
            _validate_rows(
                f"{name}[{k}]",
                np.asarray(item) if isinstance(item, list) else item,
                width,
                allow_nan=allow_nan,
            )
            for k, item in enumerate(value)
        ]
        if any(form != "single" for _, form, _ in parts):
            raise ValueError(f"in the list {name}, each sequence must have shape (T, {width})")
        return [rows[0] for rows, *_ in parts], "list", all(is_flat for *_, is_flat in parts)
    array = validate_array(name, value, allow_nan=allow_nan)
    if not 1 <= array.ndim <= 3 or (array.shape[-1] if array.ndim > 1 else 1) != width:
        shapes = f"{'(T,), ' * (width == 1)}(T, {width}) or (K, T, {width})"
        raise ValueError(f"{name} must have width {width}, so shape {shapes}; got {array.shape}")
    if 0 in array.shape[: max(1, array.ndim - 1)]:
        raise ValueError(f"{name} is empty: it must hold at least one step; got shape {array.shape}")
    if array.ndim == 3:
        return array, "batch", False
    return array.reshape(1, len(array), width), "single", array.ndim == 1


def _broadcast_rows(rows: Array, count: int) -> Array:
    if count == 1:
        return rows
    return (jnp if is_traced(rows) else np).broadcast_to(rows, (count, *rows.shape[1:]))


def _get_lengths(rows: Rows) -> np.ndarray:
    return np.array([len(row) for row in rows] if isinstance(rows, list) else [rows.shape[1]] * len(rows))


def _check_lengths(name: str, lengths: np.ndarray, other_name: str, expected: np.ndarray) -> None:
    if len(lengths) != len(expected):
        raise ValueError(f"{name} has {len(lengths)} sequences, but {other_name} has {len(expected)}")
    if (lengths != expected).any():
        index = int(np.argmax(lengths != expected))
        location = f" in sequence {index}" if len(lengths) > 1 else ""
        raise ValueError(
            f"the lengths differ{location}: {name} has {lengths[index]} steps, "
            f"but {other_name} has {expected[index]}"
        )
