"""A memory with fewer hidden units than patterns, or none: one visible tanh unit for each target value.

The cue is the input u, and the state starts at 0. W is a positive diagonal matrix times a symmetric one, so
the network has an energy function and cannot oscillate. Each hidden unit is initialised as the template of a
cluster of patterns, is off by default, and inhibits the other hidden units. All parameters are then trained
by recurrent backpropagation (Almeida, 1987) of a logistic loss on the drives of the visible units.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, get_namespace
from ctrnn.core.precision import get_product_precision
from ctrnn.core.records import pytree_dataclass
from ctrnn.linalg.operators import DenseOperator
from ctrnn.memory.dataset import GREY_TOLERANCE, PatternDataset
from ctrnn.memory.networks.approximate_relaxation import (
    approximate_outputs,
    compute_bias_gradient,
    take_euler_steps,
)
from ctrnn.memory.networks.margins import scale_drives
from ctrnn.memory.networks.winner_take_all import Parameters
from ctrnn.systems.activations import BUILTIN_ACTIVATIONS
from ctrnn.systems.network import Network
from ctrnn.systems.network_flow import NetworkFlow

_FORWARD_STEPS, _ADJOINT_STEPS, _STEP_SIZE = 40, 10, 0.5
# Grey targets get a pseudorandom number of additional forward steps: with a fixed count, training fits the
# slow transient and not the equilibrium.
_MAX_EXTRA_STEPS = 140
_HASH_MULTIPLIER = 37  # coprime to _MAX_EXTRA_STEPS, so that every count occurs
_MAX_GRADIENT_NORM = 10.0  # for each cue; one that ends near a bifurcation would dominate the batch
_DRIVE_MARGIN = 1.25  # the loss pushes binary drives this far past zero, if there are hidden units
_BATCH_SIZE = 64
_MULTIPLICATION_BUDGET, _STEP_COUNT_RANGE = 6e11, (400, 2500)  # together they set the default step count
# Adam moves all of a unit's weights at once, so the learning rate falls with the fan-in above this size.
_LEARNING_RATE, _FULL_RATE_FAN_IN = 0.01, 150
_CANDIDATE_GAINS = (0.8, 1.25, 1.6)
_TEMPLATE_GAIN, _HIDDEN_INHIBITION = 8.0, 0.6
_MAX_LOW_LOAD = 0.25  # patterns per visible unit that the visible units can store without hidden ones
_RIDGE_FRACTION = 0.1  # of the mean squared norm of the centred cues
_MIN_LOOP_GAIN = 0.25  # bounds the factor by which weak initial couplings are amplified
_EPSILON = 1e-9  # avoids division by zero when all patterns are equal


@pytree_dataclass
class TanhModel:
    """The constants of the network. Its parameters are centred on the mean input and the mean state."""

    targets: Array
    input_mask: Array  # (N, inputs): which inputs may drive which units
    mean_input: Array
    mean_state: Array
    drive_margin: Array
    grey_tolerance: Array  # the mean squared error within which a grey output is correct; 0 if binary
    initial_parameters: Parameters

    @classmethod
    def from_dataset(cls, dataset: PatternDataset, hidden_count: int) -> "TanhModel":
        """Return the model with `hidden_count` hidden units."""
        targets, inputs = dataset.target_signals, dataset.build_clean_inputs()
        visible_count, is_grey = targets.shape[1], dataset.target_coding.kind == "grey"
        input_mask = np.ones((visible_count + hidden_count, inputs.shape[1]))
        if dataset.targets is None:  # each visible unit receives one value: more does not improve recall
            input_mask[:visible_count] = np.tile(np.eye(visible_count), inputs.shape[1] // visible_count)
        return cls(
            targets,
            input_mask,
            mean_input=inputs.mean(axis=0),
            mean_state=np.append(targets.mean(axis=0), -np.ones(hidden_count)),
            drive_margin=_DRIVE_MARGIN if hidden_count and not is_grey else 0.0,
            grey_tolerance=(2 * GREY_TOLERANCE) ** 2 if is_grey else 0.0,
            initial_parameters=_initialize_parameters(dataset, hidden_count),
        )

    @property
    def hidden_count(self) -> int:
        """The number of hidden units."""
        return len(self.input_mask) - self.targets.shape[1]

    @property
    def learning_rates(self) -> Parameters:
        """Adam's initial learning rate for each parameter."""
        visible_count, (size, input_size) = self.targets.shape[1], self.input_mask.shape
        is_visible = jnp.arange(size) < visible_count
        visible_rate, input_rate = (
            _LEARNING_RATE * min(1, _FULL_RATE_FAN_IN / fan_in) for fan_in in (visible_count, input_size)
        )
        return {
            "couplings": jnp.where(is_visible[:, None] & is_visible, visible_rate, _LEARNING_RATE),
            "input_weights": input_rate,
            "log_gains": _LEARNING_RATE,
            "bias": _LEARNING_RATE,
        }

    @property
    def training_size(self) -> tuple[int, int]:
        """The default number of steps, and the batch size."""
        euler_steps = _FORWARD_STEPS + _ADJOINT_STEPS + (_MAX_EXTRA_STEPS // 2 if self.grey_tolerance else 0)
        multiplications = _BATCH_SIZE * len(self.input_mask) ** 2 * euler_steps
        return int(np.clip(_MULTIPLICATION_BUDGET / multiplications, *_STEP_COUNT_RANGE)), _BATCH_SIZE

    @property
    def curriculum_recall_rate(self) -> float:
        """The curriculum's target recall rate. Severe corruption lowers the gain that hidden units need."""
        if self.grey_tolerance:  # no curriculum: an average is the best grey output for an ambiguous cue
            return 0.0
        return 0.9 if self.hidden_count else 0.8

    def compute_gradient(self, parameters: Parameters, u: Array, indices: Array) -> tuple[Parameters, Array]:
        """Return the mean gradient by the adjoint method, and for each cue whether it is recalled."""
        (weights, bias, input_weights), pull_back = jax.vjp(self._assemble_arrays, parameters)
        constant = jnp.matmul(u, input_weights.T, precision=get_product_precision()) + bias
        flow = NetworkFlow(DenseOperator(weights), constant, 1.0, BUILTIN_ACTIVATIONS["tanh"], "rate")
        is_grey, extra_steps = self.grey_tolerance > 0, _HASH_MULTIPLIER * indices.sum() % _MAX_EXTRA_STEPS
        step_count = _FORWARD_STEPS + jnp.where(is_grey, extra_steps, 0)
        state = take_euler_steps(flow, jnp.zeros_like(constant), step_count, _STEP_SIZE)
        drive, targets = flow.compute_drive(state), self.targets[indices]
        visible = slice(targets.shape[1])
        drive_gradient = (jnp.tanh(drive[:, visible] - self.drive_margin * targets) - targets) / 2
        drive_gradient = jnp.pad(drive_gradient, [(0, 0), (0, self.hidden_count)])
        delta = compute_bias_gradient(flow, drive, drive_gradient, _ADJOINT_STEPS, _STEP_SIZE)
        delta /= len(u) * jnp.maximum(jnp.linalg.norm(delta, axis=1, keepdims=True) / _MAX_GRADIENT_NORM, 1)
        is_close = ((state[:, visible] - targets) ** 2).mean(axis=1) < self.grey_tolerance
        is_recalled = jnp.where(is_grey, is_close, (state[:, visible] * targets > 0).all(axis=1))
        return pull_back((delta.T @ state, delta.sum(axis=0), delta.T @ u))[0], is_recalled

    def generate_candidates(self, dataset: PatternDataset, parameters: Parameters) -> Iterator[Network]:
        """Yield the trained network, the same at other gains unless it is grey, and the initial network."""
        net = self.build_network(dataset, parameters)
        yield net
        if not self.grey_tolerance:
            yield from (scale_drives(net, gain) for gain in _CANDIDATE_GAINS)
        yield self.build_network(dataset, self.initial_parameters)

    def predict_outputs(self, net: Network, u: np.ndarray, dataset: PatternDataset) -> np.ndarray:
        """Return approximate equilibrium outputs. Unsaturated grey units converge more slowly."""
        return approximate_outputs(net, u, duration=100 if self.grey_tolerance else 40)

    def build_network(self, dataset: PatternDataset, parameters: Parameters) -> Network:
        """Return the network for `parameters`."""
        weights, bias, input_weights = self._assemble_arrays(parameters)
        return Network(weights, bias=bias, input_weights=input_weights, outputs=range(self.targets.shape[1]))

    def _assemble_arrays(self, parameters: Parameters) -> tuple[Array, Array, Array]:
        couplings = parameters["couplings"]
        xp, size = get_namespace(couplings), len(couplings)
        is_visible = np.arange(size) < self.targets.shape[1]
        self_weights = (-_get_self_inhibition(self.hidden_count) * is_visible).astype(couplings.dtype)
        weights = xp.exp(parameters["log_gains"])[:, None] * (couplings + couplings.T) / 2
        weights = xp.where(np.eye(size, dtype=bool), self_weights, weights)
        input_weights = parameters["input_weights"] * self.input_mask
        mean_drive = (weights * self.mean_state).sum(axis=1) + (input_weights * self.mean_input).sum(axis=1)
        return weights, parameters["bias"] - mean_drive, input_weights


def _get_self_inhibition(hidden_count: int) -> float:
    """Return the weight that cancels a visible unit's feedback through the others, to enlarge the basins."""
    return 0.3 if hidden_count else 1.2


def _initialize_parameters(dataset: PatternDataset, hidden_count: int) -> Parameters:
    """Fit the visible weights by ridge regression, and give each hidden unit a cluster of patterns."""
    inputs, mean_target = dataset.build_clean_inputs(), dataset.target_signals.mean(axis=0)
    cues, targets = inputs - inputs.mean(axis=0), dataset.target_signals - mean_target
    visible_count = targets.shape[1]
    size, visible, hidden = visible_count + hidden_count, slice(visible_count), slice(visible_count, None)
    couplings, input_weights = np.zeros((size, size)), np.zeros((size, cues.shape[1]))
    log_gains, bias = np.zeros(size), np.append(np.arctanh(0.9 * mean_target), np.zeros(hidden_count))
    if dataset.targets is None:
        input_weights[visible, visible] = 0.5 * np.eye(visible_count)
    is_low_load = len(cues) <= _MAX_LOW_LOAD * visible_count
    if is_low_load or not hidden_count:
        ridge = _RIDGE_FRACTION * (cues**2).sum(axis=1).mean() + _EPSILON
        regression = targets.T @ np.linalg.solve(cues @ cues.T + ridge * np.eye(len(cues)), cues)
        if dataset.targets is None:
            lateral = regression[:, visible] * (1 - np.eye(visible_count))
            loop_gain = np.vdot(targets @ lateral.T, targets) / (np.vdot(targets, targets) + _EPSILON)
            net_gain = 0.8 if dataset.target_coding.kind == "grey" else 2  # only binary units must saturate
            feedback = _get_self_inhibition(hidden_count) + net_gain
            couplings[visible, visible] = feedback / max(loop_gain, _MIN_LOOP_GAIN) * lateral
        else:
            input_weights[visible] = 2 * regression
    if hidden_count:
        averaging = _build_cluster_averaging(np.hstack([cues, targets]), hidden_count)
        cue_templates, target_templates = averaging @ cues, averaging @ targets
        input_weights[hidden] = _compute_template_gains(cue_templates)[:, None] * cue_templates / 2
        output_gain = 0.05 if is_low_load else 0.5
        couplings[hidden, visible] = output_gain * target_templates
        couplings[visible, hidden] = output_gain * target_templates.T
        log_gains[hidden] = np.log(_compute_template_gains(target_templates) / (4 * output_gain))
        couplings[hidden, hidden] = -_HIDDEN_INHIBITION / np.exp(log_gains[hidden]).mean()
        bias[hidden] = -_TEMPLATE_GAIN / 4
    return {"couplings": couplings, "log_gains": log_gains, "input_weights": input_weights, "bias": bias}


def _compute_template_gains(templates: np.ndarray) -> np.ndarray:
    """Return gains that equalise each template's response to itself, bounded for templates near zero."""
    squared_norms = (templates**2).sum(axis=1)
    return _TEMPLATE_GAIN / np.maximum(squared_norms, max(0.25 * squared_norms.mean(), 1.0))


def _build_cluster_averaging(points: np.ndarray, cluster_count: int) -> np.ndarray:
    """Return the matrix (cluster_count, P) that averages each cluster of Ward's (1963) method."""
    from scipy.cluster import hierarchy

    labels = hierarchy.cut_tree(hierarchy.linkage(points, "ward"), cluster_count)[:, 0]
    is_member = labels == np.arange(cluster_count)[:, None]
    return is_member / is_member.sum(axis=1, keepdims=True)
