"""PyTorch's RNN, GRU and LSTM as the arguments of a `Map`, read from a state dict without importing PyTorch.

The equations and the order of the gates are those in the documentation of `torch.nn`.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.precision import get_product_precision
from ctrnn.core.validation import validate_array, validate_choice
from ctrnn.systems.activations import BUILTIN_ACTIVATIONS

_KEY_PATTERN = re.compile(r"(?:weight_(?:ih|hh|hr)|bias_(?:ih|hh))(?:_l(\d+))?(_reverse)?")
_KINDS_BY_GATE_COUNT = {1: "RNN", 3: "GRU", 4: "LSTM"}
_CELL_STATE_BOUND = 3.0  # where searches start for an LSTM's c: tanh is saturated beyond it


@dataclasses.dataclass(frozen=True)
class RecurrentStep:
    """One time step of stacked layers."""

    kind: str
    nonlinearity: str
    layer_suffixes: tuple[str, ...]
    hidden_size: int

    @property
    def __name__(self) -> str:
        return self.kind

    def __call__(self, state: Array, u: Array, parameters: dict[str, Array]) -> Array:
        """Return the next state."""
        layer_count = len(self.layer_suffixes)
        hidden, cell = (
            part.reshape(layer_count, -1) for part in jnp.split(state, [layer_count * self.hidden_size])
        )
        layer_input, next_hidden, next_cell = u, [], []
        for index, suffix in enumerate(self.layer_suffixes):
            input_drive = _apply_affine(parameters, f"ih{suffix}", layer_input)
            hidden_drive = _apply_affine(parameters, f"hh{suffix}", hidden[index])
            if self.kind == "RNN":
                layer_input = BUILTIN_ACTIVATIONS[self.nonlinearity](input_drive + hidden_drive)
            elif self.kind == "GRU":
                layer_input = _step_gru(input_drive, hidden_drive, hidden[index])
            else:
                layer_input, layer_cell = _step_lstm(input_drive + hidden_drive, cell[index])
                next_cell.append(layer_cell)
                if f"weight_hr{suffix}" in parameters:
                    layer_input = _apply_affine(parameters, f"hr{suffix}", layer_input)
            next_hidden.append(layer_input)
        return jnp.concatenate(next_hidden + next_cell)

    def select_output(self, state: Array, u: Array, parameters: dict[str, Array]) -> Array:
        """Return h of the last layer."""
        end = len(self.layer_suffixes) * self.hidden_size
        return state[end - self.hidden_size : end]


def _apply_affine(parameters: dict[str, Array], name: str, vector: Array) -> Array:
    product = jnp.matmul(parameters[f"weight_{name}"], vector, precision=get_product_precision())
    return product + parameters.get(f"bias_{name}", 0)


def _step_gru(input_drive: Array, hidden_drive: Array, hidden: Array) -> Array:
    input_drive, hidden_drive = input_drive.reshape(3, -1), hidden_drive.reshape(3, -1)
    reset_gate, update_gate = jax.nn.sigmoid(input_drive[:2] + hidden_drive[:2])
    candidate = jnp.tanh(input_drive[2] + reset_gate * hidden_drive[2])
    return candidate + update_gate * (hidden - candidate)


def _step_lstm(drive: Array, cell: Array) -> tuple[Array, Array]:
    input_drive, forget_drive, candidate_drive, output_drive = drive.reshape(4, -1)
    cell = jax.nn.sigmoid(forget_drive) * cell + jax.nn.sigmoid(input_drive) * jnp.tanh(candidate_drive)
    return jax.nn.sigmoid(output_drive) * jnp.tanh(cell), cell


def convert_torch_module(source: Any, prefix: str, nonlinearity: str) -> dict[str, Any]:
    """Return the keyword arguments of the `Map` that `Map.from_torch` documents."""
    if hasattr(source, "named_modules"):
        module = dict(source.named_modules()).get(prefix.rstrip("."))
        source, nonlinearity = source.state_dict(), getattr(module, "nonlinearity", nonlinearity)
    if not isinstance(source, Mapping):
        raise ValueError(f"source must be a PyTorch module or a state dict; got {type(source).__name__}")
    nonlinearity = validate_choice("nonlinearity", nonlinearity, ("tanh", "relu"))
    parameters, suffixes = _select_parameters(source, prefix)
    kind, input_size, hidden_size, cell_size = _validate_shapes(parameters, suffixes, prefix)
    step = RecurrentStep(kind, nonlinearity, suffixes, hidden_size)
    high = np.repeat([1, _CELL_STATE_BOUND], [len(suffixes) * hidden_size, len(suffixes) * cell_size])
    return {
        "function": step,
        "state_size": len(high),
        "input_size": input_size,
        "parameters": parameters,
        "output": step.select_output,
        "bounds": (0 if (kind, nonlinearity) == ("RNN", "relu") else -high, high),
    }


def _select_parameters(
    state_dict: Mapping[str, Any], prefix: str
) -> tuple[dict[str, Array], tuple[str, ...]]:
    """Return the recurrent module's arrays without `prefix`, and the suffix of each layer's keys."""
    parameters, layer_indices = {}, []
    for key, value in state_dict.items():
        name = str(key).removeprefix(prefix).removeprefix(".")
        if not str(key).startswith(prefix) or not (match := _KEY_PATTERN.fullmatch(name)):
            continue
        if match[2]:
            raise ValueError(f"source is bidirectional ({key}): its reverse pass depends on future inputs")
        parameters[name] = validate_array(
            key, value.detach().cpu().double() if hasattr(value, "detach") else value
        )
        layer_indices += [int(match[1])] if match[1] else []
    if not parameters:
        prefixes = sorted(
            {str(key).partition("weight_hh")[0] for key in state_dict if "weight_hh" in str(key)}
        )
        advice = (
            f"pass prefix={' or '.join(map(repr, prefixes))}" if prefixes else f"got {list(state_dict)[:8]}"
        )
        raise ValueError(f"source has no key {prefix}weight_hh_l0 or {prefix}weight_hh; {advice}")
    layer_count = min(max(layer_indices, default=-1) + 1, len(parameters) + 1)
    return parameters, tuple(f"_l{index}" for index in range(layer_count)) or ("",)


def _validate_shapes(
    parameters: dict[str, Array], suffixes: tuple[str, ...], prefix: str
) -> tuple[str, int, int, int]:
    """Return the kind of the cell and the sizes of its input, of h and of c."""
    stems = {re.sub(r"_l\d+$", "", name) for name in parameters} | {"weight_ih", "weight_hh"}
    stems |= {"bias_ih", "bias_hh"} if stems & {"bias_ih", "bias_hh"} else set()
    if missing := sorted({stem + suffix for stem in stems for suffix in suffixes} - parameters.keys()):
        raise ValueError(f"source is incomplete: missing {', '.join(prefix + name for name in missing)}")
    if invalid := [
        name for name, array in parameters.items() if name.startswith("weight") and array.ndim != 2
    ]:
        raise ValueError(f"{prefix}{invalid[0]} must be a matrix; got shape {parameters[invalid[0]].shape}")
    row_count, hidden_size = parameters[f"weight_hh{suffixes[0]}"].shape
    input_size = parameters[f"weight_ih{suffixes[0]}"].shape[1]
    kind = (
        "LSTM" if "weight_hr" in stems else _KINDS_BY_GATE_COUNT.get(hidden_size and row_count / hidden_size)
    )
    if kind is None:
        raise ValueError(
            f"{prefix}weight_hh{suffixes[0]} must have 1 (RNN), 3 (GRU) or 4 (LSTM) times as many rows as "
            f"columns; got shape {(row_count, hidden_size)}"
        )
    cell_size = row_count // 4 if kind == "LSTM" else 0
    for index, suffix in enumerate(suffixes):
        expected_shapes = {
            "weight_ih": (row_count, hidden_size if index else input_size),
            "weight_hh": (row_count, hidden_size),
            "weight_hr": (hidden_size, cell_size),
        }
        for stem in sorted(stems):
            expected, actual = expected_shapes.get(stem, (row_count,)), parameters[stem + suffix].shape
            if actual != expected:
                raise ValueError(f"{prefix}{stem}{suffix} must have shape {expected}; got {actual}")
    return kind, input_size, hidden_size, cell_size
