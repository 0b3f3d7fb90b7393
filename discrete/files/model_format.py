"""The saved layout of a fitted model: a JSON header and nested arrays, with migrations of old versions."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ctrnn.core.validation import validate_array, validate_count, validate_number
from discrete.identification.experiments import MAX_MODEL_DELAY
from discrete.identification.intervals import HORIZONS, LEVELS, Widening
from discrete.identification.model import Model, Validation
from discrete.identification.runtime import ModelArrays
from discrete.network import deserialize_network, serialize_network

_HEADER_FIELDS = (
    "lag",
    "description",
    "input_names",
    "output_names",
    "candidates",
    "sample_time",
    "time_name",
    "caveats",
    "notes",
)
_MAX_HYPOTHESES = 64  # the filter allocates a covariance matrix for each, which the file does not hold


def serialize_model(model: Model) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the JSON values and the nested arrays of a model."""
    graphs, weights = zip(*map(serialize_network, model.networks), strict=True)
    header = {name: getattr(model, name) for name in _HEADER_FIELDS} | {"networks": list(graphs)}
    arrays = {
        "networks": list(weights),
        "core": dict(model.arrays),
        "quantiles": model.quantiles,
        "widening": dataclasses.asdict(model.widening),
        "input_range": model.input_range,
        "validation": np.array([model.validation.rmse, model.validation.linear_rmse]),
    }
    if model.linear is not None:
        header["linear"], arrays["linear"] = serialize_model(model.linear)
    return header, arrays


def deserialize_model(header: Mapping[str, Any], arrays: Mapping[str, Any]) -> Model:
    """Invert `serialize_model`. All shapes must agree, so that no size can exceed what the file holds."""
    inputs, outputs = (tuple(map(str, header[name])) for name in ("input_names", "output_names"))
    model_arrays = _validate_model_arrays(arrays["core"], len(inputs), len(outputs))
    member_count = len(model_arrays["bias"])
    if arrays["validation"].shape != (2, len(outputs)) or len(header["networks"]) != member_count:
        raise ValueError("its validation errors or its networks do not match its arrays")
    sample_time, time_name = header["sample_time"], header["time_name"]
    if sample_time is not None:
        sample_time = validate_number("sample_time", sample_time, greater_than=0)
    quantile_shape = (len(HORIZONS) + 1, len(LEVELS), len(outputs))
    return Model(
        networks=[
            deserialize_network(*pair) for pair in zip(header["networks"], arrays["networks"], strict=True)
        ],
        lag=validate_count("lag", header["lag"]),
        description=str(header["description"]),
        input_names=inputs,
        output_names=outputs,
        input_range=_validate_shape("input_range", arrays["input_range"], (2, len(inputs))),
        validation=Validation(*arrays["validation"].astype(float)),
        candidates=[(str(name), float(error)) for name, error in header["candidates"]],
        arrays=model_arrays,
        quantiles=_validate_shape("quantiles", arrays["quantiles"], quantile_shape),
        widening=_deserialize_widening(arrays["widening"], len(outputs)),
        caveats=tuple(map(str, header["caveats"])),
        notes=tuple(map(str, header["notes"])),
        linear=deserialize_model(header["linear"], arrays["linear"]) if "linear" in header else None,
        sample_time=sample_time,
        time_name=None if time_name is None else str(time_name),
    )


def _validate_model_arrays(saved: Mapping[str, Any], input_count: int, output_count: int) -> ModelArrays:
    members, hypotheses, states = saved["guesses"].shape
    units, taps, results = saved["from_hidden"].shape[1], len(saved["taps"]), states + output_count
    validate_count("the number of members", members)
    validate_count("the number of initial states", hypotheses, maximum=_MAX_HYPOTHESES)
    shapes = {
        "from_state": (members, states, units + results),
        "from_input": (members, taps, units + results),
        "from_hidden": (members, units, results),
        "bias": (members, 1, units + results),
        "noise": (members, results, results),
        "guesses": (members, hypotheses, states),
        "spread": (members, states, states),
        "states": (members,),
        "taps": (taps, 2),
        "settling": (),
        "period": (),
        "season_gain": (),
        "smoothing_scale": (output_count,),
        "u_mean": (input_count,),
        "u_scale": (input_count,),
        "y_mean": (output_count,),
        "y_scale": (output_count,),
    }
    arrays = {name: _validate_shape(name, saved[name], shape) for name, shape in shapes.items()}
    validate_number("smoothing_scale", arrays["smoothing_scale"].min(), minimum=0)
    integer_limits = {
        "taps": [input_count - 1, MAX_MODEL_DELAY],
        "states": states,
        "settling": 2 * MAX_MODEL_DELAY,
        "period": MAX_MODEL_DELAY,
    }
    for name, limit in integer_limits.items():
        if (arrays[name] < 0).any() or (arrays[name] > limit).any():
            raise ValueError(f"{name} must lie between 0 and {limit}")
        arrays[name] = arrays[name].astype(int)
    return arrays


def _deserialize_widening(saved: Mapping[str, Any], output_count: int) -> Widening:
    shapes = {"output_range": (2, output_count), "powers": (2,), "drift": (output_count,)}
    arrays: dict[str, Any] = {
        name: _validate_shape(name, saved[name], shape) for name, shape in shapes.items()
    }
    validate_number(
        "the drift and the powers of the widening", min(*arrays["drift"], *arrays["powers"]), minimum=0
    )
    return Widening(
        **arrays,
        **{name: validate_number(name, saved[name], greater_than=0) for name in ("memory", "validated_rows")},
        drift_rows=validate_number("drift_rows", saved["drift_rows"], minimum=0),
    )


def _validate_shape(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = validate_array(name, value)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}; got {array.shape}")
    return array


def _iterate_models(contents: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield the header and the arrays of a model, and then those of its linear baseline."""
    header, arrays = contents["header"], contents["arrays"]
    yield header, arrays
    while "linear" in header:
        header, arrays = header["linear"], arrays["linear"]
        yield header, arrays


def migrate_version_1(contents: dict[str, Any]) -> dict[str, Any]:
    """Add the fields of format version 2 in place, with values that change no result."""
    for header, arrays in _iterate_models(contents):
        header.update(caveats=[], notes=[])
        arrays["core"].update(period=np.array(0), season_gain=np.array(0.0))
        arrays["widening"] = dataclasses.asdict(Widening.build_neutral(len(header["output_names"])))
    return contents


def migrate_version_2(contents: dict[str, Any]) -> dict[str, Any]:
    """Add the smoothing scale of format version 3 in place. Zero keeps the median of the members."""
    for header, arrays in _iterate_models(contents):
        arrays["core"]["smoothing_scale"] = np.zeros(len(header["output_names"]))
    return contents
