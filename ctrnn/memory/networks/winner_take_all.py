"""A Hamming network (Lippmann, 1987): one hidden unit for each pattern, with mutual inhibition.

    dh_j/dt = -h_j + relu(s_j - 4 Σ_{k≠j} h_k),    output = Σ_j h_j · target_j

The score s_j is affine in u and measures the match between the cue and template j. From h = 0 the flow
preserves the order of the scores, so the highest score wins at any scale of the cue. At the equilibrium only
the winner has a nonzero slope, and every eigenvalue of L is 1. Small bias offsets break ties.

The winner's activity equals its score and scales the output. That does not affect signs or labels. For grey
targets an additional output holds Σ h, by which the others are divided.

Training changes only the templates. The argmax has no useful gradient, so the loss is the cross-entropy of
softmax(s), which has the same winner.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.precision import get_product_precision
from ctrnn.core.records import pytree_dataclass
from ctrnn.memory.dataset import PatternDataset
from ctrnn.systems.network import Network

Parameters = dict[str, Array]

_INHIBITION = 4.0  # less separates close scores slowly, and more makes the initial transient stiff
_MEAN_SCORE = 0.25  # positive, so that a completely unknown cue has a winner
_CLEAN_SCORE = 4.0  # the average score of an uncorrupted cue's unit, above the mean score
_SOFTMAX_GAIN = 4  # the logits are the scores times this over √inputs
# The tie-breaking offsets must not reorder different scores. A bit changes a score by 2, so binary offsets
# are a fraction of the smallest gap. Grey scores can be arbitrarily close, so theirs just exceed rounding.
_TIE_BREAK_FRACTION, _TIE_BREAK_GAP_RANGE, _GREY_TIE_BREAK_RTOL = 0.05, (1e-4, 2), 1e-13
_UPDATE_FRACTIONS = (0.0, 1.0, 0.6, 0.3)  # of the trained update in each candidate; the first wins ties


@pytree_dataclass
class WinnerTakeAllModel:
    """Templates whose scores, templates · u + offsets, rank the patterns by their distance from the cue."""

    templates: Array
    offsets: Array

    @classmethod
    def from_dataset(cls, dataset: PatternDataset) -> "WinnerTakeAllModel":
        """Return the model that selects the nearest stored cue."""
        cues = dataset.cues
        if dataset.cue_coding.kind != "grey":
            return cls(cues - cues.mean(axis=0), np.zeros(len(cues)))
        # The mask of unknown values cancels their terms of the squared norm in the offsets.
        templates = np.hstack([cues, cues**2 / 2])
        return cls(templates - templates.mean(axis=0), -(cues**2).sum(axis=1) / 2)

    @property
    def initial_parameters(self) -> Parameters:
        """Zero updates. The first three are shared by all templates, and so are learned in fewer steps."""
        count, input_size = self.templates.shape
        shared = {"gain": np.zeros(input_size), "shift": np.zeros(input_size), "common_shift": np.zeros(())}
        return shared | {"templates": np.zeros((count, input_size)), "offsets": np.zeros(count)}

    @property
    def learning_rates(self) -> Parameters:
        """Adam's initial learning rate for each parameter."""
        return {"gain": 0.003, "shift": 0.003, "common_shift": 0.02, "templates": 0.005, "offsets": 0.02}

    @property
    def training_size(self) -> tuple[int, int]:
        """The default number of steps, and the batch size."""
        return 1000, 128

    @property
    def curriculum_recall_rate(self) -> float:
        """Zero, for no curriculum: this network cannot learn to output an average of patterns."""
        return 0.0

    def compute_gradient(self, parameters: Parameters, u: Array, indices: Array) -> tuple[Parameters, Array]:
        """Return the gradient of the cross-entropy, and for each cue whether unit `indices` wins."""

        def compute_loss(parameters: Parameters) -> tuple[Array, Array]:
            templates, offsets = self._apply_updates(parameters)
            scores = jnp.matmul(u, templates.T, precision=get_product_precision()) + offsets
            logits = _SOFTMAX_GAIN / u.shape[1] ** 0.5 * scores
            log_likelihoods = jnp.take_along_axis(jax.nn.log_softmax(logits), indices[:, None], axis=1)
            return -log_likelihoods.mean(), logits.argmax(axis=1) == indices

        return jax.grad(compute_loss, has_aux=True)(parameters)

    def generate_candidates(self, dataset: PatternDataset, parameters: Parameters) -> Iterator[Network]:
        """Yield the initial network, the trained one and interpolations between them."""
        for fraction in _UPDATE_FRACTIONS:
            yield self.build_network(dataset, {name: fraction * value for name, value in parameters.items()})

    def predict_outputs(self, net: Network, u: np.ndarray, dataset: PatternDataset) -> np.ndarray:
        """Return the equilibrium outputs, up to a positive factor."""
        return dataset.target_signals[predict_winners(net, u)]

    def build_network(self, dataset: PatternDataset, parameters: Parameters) -> Network:
        """Return the network for the updated templates."""
        templates, offsets = self._apply_updates(parameters)
        templates, offsets = templates - templates.mean(axis=0), offsets - offsets.mean()
        count = len(templates)
        scores = dataset.build_clean_inputs() @ templates.T + offsets
        self_scores = scores.diagonal().copy()
        if dataset.cue_coding.kind == "grey":
            tie_break = _GREY_TIE_BREAK_RTOL * count * (1 + np.abs(scores).max())
        else:
            np.fill_diagonal(scores, -np.inf)
            min_gap = (self_scores - scores.max(axis=1)).min()
            tie_break = _TIE_BREAK_FRACTION * np.clip(min_gap, *_TIE_BREAK_GAP_RANGE)
        scale = _CLEAN_SCORE / self_scores.mean() if self_scores.mean() > 0 else 1.0
        readout = dataset.target_signals.T
        return Network(
            _INHIBITION * (np.eye(count) - 1),
            bias=scale * (offsets + np.linspace(tie_break, 0, count)) + _MEAN_SCORE,
            activation="relu",
            input_weights=scale * templates,
            readout=np.vstack([readout, np.ones(count)]) if dataset.target_coding.kind == "grey" else readout,
        )

    def _apply_updates(self, parameters: Parameters) -> tuple[Array, Array]:
        shift = (self.templates * (parameters["shift"] + parameters["common_shift"])).sum(axis=1)
        templates = self.templates * (1 + parameters["gain"]) + parameters["templates"]
        return templates, self.offsets + shift + parameters["offsets"]


def predict_winners(net: Network, u: np.ndarray) -> np.ndarray:
    """Return the index of the unit with the highest score for each input. Recall does not use this."""
    return net.bind_input(u).constant.argmax(axis=1)
