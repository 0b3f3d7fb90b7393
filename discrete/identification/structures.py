"""The family of networks that `fit` chooses from, with their weights as two matrices.

With z = [feedback; input taps; 1], every member of the family computes

    hidden = tanh(inner @ z),        [x; y] = outer @ [z; hidden].

The feedback is the hidden state x(t-1), or in a NARX network, which has no x, the delayed outputs.
"""

import dataclasses
import functools

import numpy as np

from discrete.identification.experiments import Taps
from discrete.network import Layer, Network


@dataclasses.dataclass(frozen=True)
class Structure:
    """The sizes and delays of a network.

    Attributes:
        outputs: The number of outputs.
        taps: The input channels and delays that it reads.
        states: The number of hidden states.
        feedback: The delays at which a NARX network reads its outputs.
        hidden: The number of tanh units.
        skip: Whether z also feeds [x; y] directly.
    """

    outputs: int
    taps: Taps
    states: int = 0
    feedback: tuple[int, ...] = ()
    hidden: int = 0
    skip: bool = True

    @property
    def feedback_width(self) -> int:
        """The number of feedback values in z."""
        return self.states + len(self.feedback) * self.outputs

    @property
    def max_input_delay(self) -> int:
        """The longest delay of an input, or 0 without inputs."""
        return max((delay for _, delay in self.taps), default=0)

    @property
    def feedback_taps(self) -> Taps:
        """The outputs and delays that a NARX network reads."""
        return tuple((j, delay) for delay in self.feedback for j in range(self.outputs))

    @property
    def columns(self) -> int:
        """The length of z."""
        return self.feedback_width + len(self.taps) + 1

    @property
    def weight_count(self) -> int:
        """The number of entries in `inner` and `outer`."""
        return self.hidden * self.columns + (self.states + self.outputs) * (self.columns + self.hidden)

    def open_feedback_loop(self) -> "Structure":
        """Return the feedforward structure with the same weights, which reads the feedback as inputs."""
        taps = ((0, 0),) * (self.columns - 1)
        return Structure(self.outputs, taps, hidden=self.hidden, skip=self.skip)

    def split(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return views of `inner` and `outer` in a vector of all weights."""
        count = self.hidden * self.columns
        return (
            weights[:count].reshape(self.hidden, self.columns),
            weights[count:].reshape(self.states + self.outputs, -1),
        )

    def build_network(self, weights: np.ndarray, input_count: int) -> Network:
        """Build the `Network` with the input "u" and the non-empty layers among "hidden", "x" and "y"."""
        inner, outer = self.split(weights)
        rows = {"hidden": inner, "x": outer[: self.states], "y": outer[self.states :]}
        rows = {name: block for name, block in rows.items() if len(block)}
        delays = sorted({delay for _, delay in self.taps})
        source, lags = ("x", (1,)) if self.states else ("y", self.feedback)
        matrices, connections = {}, {}
        for name, block in rows.items():
            if self.hidden and name != "hidden":
                matrices["hidden", name], connections["hidden", name] = block[None, :, self.columns :], [0]
                if not self.skip:
                    continue
            if lags:
                matrices[source, name] = (
                    block[:, : self.feedback_width].reshape(len(block), len(lags), -1).swapaxes(0, 1)
                )
                connections[source, name] = list(lags)
            if delays:
                matrices["u", name], connections["u", name] = (
                    np.zeros((len(delays), len(block), input_count)),
                    delays,
                )
                for column, (channel, delay) in enumerate(self.taps, self.feedback_width):
                    matrices["u", name][delays.index(delay), :, channel] = block[:, column]
        return Network(
            {"u": input_count} if delays else {},
            {
                name: Layer(len(block), "tanh" if name == "hidden" else "linear")
                for name, block in rows.items()
            },
            connections,
            ["y"],
            weights=matrices,
            biases={name: block[:, self.columns - 1] for name, block in rows.items()},
        )

    def __str__(self) -> str:
        delays = sorted({delay for _, delay in self.taps})
        parts = [f"{self.hidden} tanh units" if self.hidden else "linear"]
        parts += [f"{self.states} state{'s' * (self.states > 1)}"] * bool(self.states)
        parts += [f"output delays {_format_delays(self.feedback)}"] * bool(self.feedback)
        parts += [f"input delay{'s' * (len(delays) > 1)} {_format_delays(delays)}"] * bool(delays)
        return ", ".join(parts)


def _format_delays(delays: list[int] | tuple[int, ...]) -> str:
    if len(delays) > 2 and delays[-1] - delays[0] == len(delays) - 1:
        return f"{delays[0]} to {delays[-1]}"
    return " and ".join(map(str, delays))


@functools.lru_cache(maxsize=64)
def build_training_network(structure: Structure) -> tuple[Network, np.ndarray]:
    """Build the training network, and the index of each of its parameters in the structure's weights.

    It reads precomputed taps, so that all dead times share one compiled kernel.
    """
    count = len(structure.taps)
    undelayed = dataclasses.replace(structure, taps=tuple((column, 0) for column in range(count)))
    network = undelayed.build_network(np.arange(structure.weight_count, dtype=float), count)
    return network, network.parameters.astype(int)
