"""A fitted model as a `ctrnn.Map`, with inputs and outputs in physical units.

The map's state is standardised, and describes the model before a row. It is the concatenation of each
member's states, each input's delay line (newest value first), and the seasonal profile.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.precision import allow_promotion
from ctrnn.systems.equations import Map
from discrete.identification.rollout import WEIGHT_KEYS
from discrete.identification.runtime import ModelArrays, simulate_row, standardize_signal
from discrete.identification.traced import compute_traced_output

_PARAMETER_KEYS = (*WEIGHT_KEYS, "smoothing_scale", "season_gain", "u_mean", "u_scale", "y_mean", "y_scale")


def remove_disturbance(arrays: ModelArrays) -> ModelArrays:
    """Return the arrays for free runs of the networks alone. At least one state remains, as a map needs."""
    state_count, filter_size = max(int(arrays["states"].max()), 1), arrays["from_state"].shape[1]
    unit_count = arrays["from_hidden"].shape[1]
    is_network_state = np.arange(state_count) < arrays["states"][:, None]

    def remove_targets(weights: np.ndarray, offset: int) -> np.ndarray:
        return np.delete(weights, slice(offset + state_count, offset + filter_size), axis=-1)

    from_state = arrays["from_state"][:, :state_count] * is_network_state[:, :, None]
    return arrays | {
        "from_state": remove_targets(from_state, unit_count),
        "from_input": remove_targets(arrays["from_input"], unit_count),
        "bias": remove_targets(arrays["bias"], unit_count),
        "from_hidden": remove_targets(arrays["from_hidden"], 0),
        "guesses": arrays["guesses"][..., :state_count],
    }


def _list_delay_slots(arrays: ModelArrays) -> list[tuple[int, int]]:
    """Return the input channel and the delay of each value in the delay lines."""
    channels, delays = arrays["taps"].T
    lengths = [delays[channels == channel].max(initial=0) for channel in range(len(arrays["u_mean"]))]
    return [(channel, delay) for channel, length in enumerate(lengths) for delay in range(1, length + 1)]


def flatten_state(
    arrays: ModelArrays, x: np.ndarray, input_history: np.ndarray, profile: np.ndarray
) -> np.ndarray:
    """Return the map's state, given the members' states, `Run.input_history` and the profile."""
    delayed_inputs = [input_history[delay - 1, channel] for channel, delay in _list_delay_slots(arrays)]
    return np.concatenate([x[:, : arrays["from_state"].shape[1]].ravel(), delayed_inputs, profile.ravel()])


@dataclasses.dataclass(frozen=True)
class ModelEquations:
    """The map's step or its output. Instances compare by value, so that equal maps share kernels.

    Attributes:
        tap_indices: The index of each tap in [u; delay lines].
        shift_indices: The index there of each value of the next delay lines.
        returns_output: Whether a call returns the output, and not the next state.
    """

    tap_indices: tuple[int, ...]
    shift_indices: tuple[int, ...]
    returns_output: bool = False

    @allow_promotion()
    def __call__(self, state: Array, u: Array, parameters: ModelArrays) -> Array:
        """Evaluate one row."""
        member_count, state_count = parameters["from_state"].shape[:2]
        start = member_count * state_count
        x, delay_lines, profile = jnp.split(jnp.asarray(state), [start, start + len(self.shift_indices)])
        inputs = jnp.concatenate([standardize_signal(parameters, "u", u), delay_lines])
        x, profile, outputs = simulate_row(
            parameters,
            x.reshape(member_count, state_count),
            profile.reshape(-1, len(parameters["y_mean"])),
            inputs[np.array(self.tap_indices, int)],
            jnp,
        )
        if self.returns_output:
            return compute_traced_output(parameters, outputs)
        return jnp.concatenate([x.ravel(), inputs[np.array(self.shift_indices, int)], profile.ravel()])


def build_state_map(arrays: ModelArrays, dt: float) -> Map:
    """Build the map of one row. Searches start in the box of the states in training, enlarged by 1."""
    input_count, slots = len(arrays["u_mean"]), _list_delay_slots(arrays)
    sources = [(channel, 0) for channel in range(input_count)] + slots
    indices = {source: index for index, source in enumerate(sources)}
    step = ModelEquations(
        tuple(indices[channel, delay] for channel, delay in arrays["taps"].tolist()),
        tuple(indices[channel, delay - 1] for channel, delay in slots),
    )
    padding = (0, len(slots) + int(arrays["period"]) * len(arrays["y_mean"]))
    low, high = (np.pad(extreme(arrays["guesses"], axis=1).ravel(), padding) for extreme in (np.min, np.max))
    return Map(
        step,
        len(low),
        dt=dt,
        input_size=input_count,
        parameters={name: arrays[name] for name in _PARAMETER_KEYS},
        output=dataclasses.replace(step, returns_output=True),
        bounds=(low - 1, high + 1),
    )
