"""Training of a memory by Adam with cosine decay on newly corrupted cues, and selection of the result.

Training on mostly unrecallable cues makes a network output an average of patterns. A curriculum therefore
scales the amounts of corruption by a `severity`, which it adjusts to hold the model's
`curriculum_recall_rate`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax

from ctrnn.core.arrays import Array
from ctrnn.memory.corruption import (
    Corruption,
    get_default_corruptions,
    sample_corrupted_inputs,
    validate_corruptions,
)
from ctrnn.memory.dataset import PatternDataset
from ctrnn.memory.networks.tanh_model import TanhModel
from ctrnn.memory.networks.winner_take_all import Parameters, WinnerTakeAllModel
from ctrnn.memory.settings import MemoryTraining
from ctrnn.presentation.progress import open_progress_bar
from ctrnn.systems.network import Network

MemoryModel = TanhModel | WinnerTakeAllModel

_OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.99))
_STEPS_PER_CALL = 20  # in one compiled scan, between updates of the severity
_VALIDATION_CUE_COUNT = 1024
_MIN_Z_SCORE = 1.5  # of a sign test on the validation cues, for a candidate to replace an earlier one
_INITIAL_SEVERITY, _MIN_SEVERITY, _SEVERITY_GAIN = 0.5, 0.3, 0.25
_DEFAULT_BINARY_CORRUPTIONS = validate_corruptions(
    ["flip:0.15", "flip:0.22", "flip:0.29", "flip:0.35", "flip:0.35", "erase:0.7", "occlude:0.6"]
)
_NO_CORRUPTION = Corruption("fade", 0.0)
_CORRUPTED_PER_CLEAN_CUE = 7


def train_memory(
    model: MemoryModel,
    dataset: PatternDataset,
    corruptions: Sequence[Corruption],
    steps: int | None,
    rng: np.random.Generator,
    progress: bool | None,
) -> tuple[Network, MemoryTraining]:
    """Train the model, and return the candidate with the most stored patterns and then the best recall."""
    schedule = _build_corruption_schedule(model, dataset, corruptions)
    parameters, steps, severity = _optimize_parameters(model, dataset, schedule, steps, rng, progress)

    def is_recalled(net: Network, indices: np.ndarray, u: np.ndarray) -> np.ndarray:
        classes = dataset.classify_outputs(model.predict_outputs(net, u, dataset))
        return classes == dataset.target_classes[indices]

    clean_cues = np.arange(len(dataset)), dataset.build_clean_inputs()
    validation_cues = sample_corrupted_inputs(
        dataset, corruptions or schedule, _VALIDATION_CUE_COUNT, rng, 1.0 if corruptions else severity
    )
    max_stored, best_mask = -1, np.zeros(_VALIDATION_CUE_COUNT, bool)
    for net in model.generate_candidates(dataset, parameters):
        if (stored_count := int(is_recalled(net, *clean_cues).sum())) < max_stored:
            continue
        mask = is_recalled(net, *validation_cues)
        wins, losses = np.count_nonzero(mask & ~best_mask), np.count_nonzero(best_mask & ~mask)
        if stored_count > max_stored or wins - losses > _MIN_Z_SCORE * np.sqrt(wins + losses):
            best_network, max_stored, best_mask = net, stored_count, mask

    corruptions = corruptions or get_default_corruptions(dataset)
    test_cues = sample_corrupted_inputs(dataset, corruptions, _VALIDATION_CUE_COUNT, rng)
    initial_network = model.build_network(dataset, model.initial_parameters)
    before, after = (float(is_recalled(net, *test_cues).mean()) for net in (initial_network, best_network))
    return best_network, MemoryTraining(", ".join(map(str, corruptions)), steps, before, after)


def _build_corruption_schedule(
    model: MemoryModel, dataset: PatternDataset, corruptions: Sequence[Corruption]
) -> list[Corruption]:
    """Return the corruptions that the rows of a training batch cycle through."""
    defaults = get_default_corruptions(dataset)
    if not corruptions:
        corruptions = defaults if dataset.cue_coding.kind == "grey" else _DEFAULT_BINARY_CORRUPTIONS
    if isinstance(model, TanhModel) and model.grey_tolerance:  # grey detail is learned from clean cues
        return [*corruptions, *[_NO_CORRUPTION] * len(corruptions)]
    schedule = [*corruptions] * max(_CORRUPTED_PER_CLEAN_CUE // len(corruptions), 1) + [_NO_CORRUPTION]
    # Templates have the capacity to learn the requested corruption and keep their robustness to the default.
    return [*schedule, *defaults] if isinstance(model, WinnerTakeAllModel) else schedule


def _optimize_parameters(
    model: MemoryModel,
    dataset: PatternDataset,
    schedule: Sequence[Corruption],
    steps: int | None,
    rng: np.random.Generator,
    progress: bool | None,
) -> tuple[Parameters, int, float]:
    """Return the trained parameters, the number of steps taken and the final severity."""
    default_steps, batch_size = model.training_size
    call_count = math.ceil((default_steps if steps is None else steps) / _STEPS_PER_CALL)
    steps, batch_shape = call_count * _STEPS_PER_CALL, (_STEPS_PER_CALL, batch_size)
    model_float32, parameters = jax.device_put(
        jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), (model, model.initial_parameters))
    )
    state = _initialize_optimizer(parameters)
    decays = (1 + np.cos(np.linspace(0, np.pi, steps, dtype=np.float32))) / 2
    target_rate = model.curriculum_recall_rate
    severity = _INITIAL_SEVERITY if target_rate else 1.0
    with open_progress_bar("Storing", call_count, progress) as update:
        for decay in decays.reshape(call_count, _STEPS_PER_CALL):
            indices, u = sample_corrupted_inputs(dataset, schedule, math.prod(batch_shape), rng, severity)
            batches = u.reshape(*batch_shape, -1), indices.reshape(batch_shape).astype(np.int32), decay
            parameters, state, rate = _take_optimizer_steps(model_float32, parameters, state, batches)
            severity += _SEVERITY_GAIN * (float(rate) - target_rate)
            severity = float(np.clip(severity, _MIN_SEVERITY, 1))
            update(note=f"{float(rate):.0%} of the training cues recalled")
    return jax.tree.map(lambda leaf: np.asarray(leaf, float), parameters), steps, severity


_initialize_optimizer = jax.jit(_OPTIMIZER.init)


@functools.partial(jax.jit, donate_argnums=2)
def _take_optimizer_steps(
    model: MemoryModel, parameters: Parameters, state: Any, batches: Any
) -> tuple[Parameters, Any, Array]:
    def take_step(carry: Any, batch: Any) -> Any:
        (parameters, state), (u, indices, decay) = carry, batch
        gradient, is_recalled = model.compute_gradient(parameters, u, indices)
        updates, state = _OPTIMIZER.update(gradient, state)
        rates = model.learning_rates
        updated = {name: value - decay * rates[name] * updates[name] for name, value in parameters.items()}
        return (updated, state), is_recalled.mean()

    (parameters, state), recall_rates = jax.lax.scan(take_step, (parameters, state), batches)
    return parameters, state, recall_rates.mean()
