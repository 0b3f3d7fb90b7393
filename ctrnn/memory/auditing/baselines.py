"""The other learning rules, as baselines for the audited memory."""

from collections.abc import Callable, Sequence

import numpy as np

from ctrnn.memory.base import BaseMemory
from ctrnn.memory.corruption import Corruption
from ctrnn.memory.dataset import PatternDataset, find_nearest_rows
from ctrnn.memory.networks.approximate_relaxation import approximate_outputs
from ctrnn.memory.networks.hopfield_rules import (
    HOPFIELD_RULES,
    build_hopfield_network,
    get_unsupported_reason,
)
from ctrnn.memory.networks.winner_take_all import WinnerTakeAllModel
from ctrnn.memory.settings import StoreSettings

Classifier = Callable[[np.ndarray], np.ndarray]  # from cue signals to target classes, or -1

MAX_HOPFIELD_WIDTH = 1024  # values in a pattern; above it the Hopfield rules take minutes


def build_baselines(
    memory: BaseMemory, corruptions: Sequence[Corruption], rng: np.random.Generator
) -> dict[str, Classifier]:
    """Return a classifier for each other applicable rule. It reads the output at a fixed time."""
    dataset = memory.dataset

    def build_classifier(rule: str) -> Classifier:
        if rule == "hamming":
            model = WinnerTakeAllModel.from_dataset(dataset)
            net = model.build_network(dataset, model.initial_parameters)
            return lambda signals: dataset.classify_outputs(
                model.predict_outputs(net, dataset.cue_coding.build_inputs(signals), dataset)
            )
        net, settings = build_hopfield_network(rule, dataset, corruptions, rng), StoreSettings(rule)
        return lambda signals: dataset.classify_outputs(
            approximate_outputs(net, *settings.build_inputs(dataset, signals))
        )

    rules = ["hamming"]
    if not exceeds_hopfield_width(dataset):
        rules += [rule for rule in HOPFIELD_RULES if not get_unsupported_reason(rule, dataset)]
    return {rule: build_classifier(rule) for rule in rules if rule != memory.settings.rule}


def exceeds_hopfield_width(dataset: PatternDataset) -> bool:
    """Return whether the patterns are too large for the Hopfield baselines."""
    return max(dataset.cue_coding.width, dataset.target_coding.width) > MAX_HOPFIELD_WIDTH


def classify_by_nearest_cue(dataset: PatternDataset, signals: np.ndarray) -> np.ndarray:
    """Return the target class of the stored cue that is nearest to each signal."""
    return dataset.target_classes[find_nearest_rows(signals, dataset.cues)]
