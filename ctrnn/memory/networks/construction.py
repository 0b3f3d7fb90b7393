"""Selection of a memory's architecture, and verification that it stores each pattern."""

import numpy as np

from ctrnn.memory.base import relax_and_classify
from ctrnn.memory.corruption import get_default_corruptions
from ctrnn.memory.dataset import PatternDataset
from ctrnn.memory.networks.hopfield_rules import (
    HOPFIELD_RULES,
    build_hopfield_network,
    get_unsupported_reason,
)
from ctrnn.memory.networks.margins import compute_margins, increase_margins
from ctrnn.memory.networks.tanh_model import TanhModel
from ctrnn.memory.networks.winner_take_all import WinnerTakeAllModel, predict_winners
from ctrnn.memory.settings import MemoryTraining, StoreSettings
from ctrnn.systems.network import Network

_MAX_VISIBLE_UNITS = 4096  # W among them then takes 134 MB
_MAX_MARGIN_ROUNDS = 20


def build_network(
    dataset: PatternDataset, settings: StoreSettings, progress: bool | None = None
) -> tuple[Network, MemoryTraining | None]:
    """Return the network for `settings`, and the summary of its training if there was any."""
    rng = np.random.default_rng([settings.seed, 1])  # independent of a user's default_rng(seed)
    rule, hidden = settings.rule, settings.hidden
    is_winner_take_all = rule not in HOPFIELD_RULES and (hidden is None or hidden >= len(dataset))
    if rule == "hamming" and not is_winner_take_all:
        raise ValueError(f"rule 'hamming' needs {len(dataset)} hidden units for these patterns; got {hidden}")
    if not is_winner_take_all and dataset.target_coding.width > _MAX_VISIBLE_UNITS:
        raise ValueError(
            f"patterns of more than {_MAX_VISIBLE_UNITS:,} values need rule 'rbp' or 'hamming' with a hidden "
            f"unit for each pattern; got {dataset.target_coding.width:,} values"
        )
    if rule in HOPFIELD_RULES:
        if reason := get_unsupported_reason(rule, dataset):
            raise ValueError(reason)
        corruptions = settings.damages or get_default_corruptions(dataset)
        return build_hopfield_network(rule, dataset, corruptions, rng), None

    model = (
        WinnerTakeAllModel.from_dataset(dataset)
        if is_winner_take_all
        else TanhModel.from_dataset(dataset, hidden or 0)
    )
    is_optimal = is_winner_take_all and _is_nearest_pattern_optimal(dataset, settings)
    if rule == "hamming" or settings.steps == 0 or is_optimal:
        return model.build_network(dataset, model.initial_parameters), None

    from ctrnn.memory.networks.training import train_memory  # imports Optax, which is slow

    return train_memory(model, dataset, settings.damages, settings.steps, rng, progress)


def enforce_margin(
    net: Network, dataset: PatternDataset, settings: StoreSettings
) -> tuple[Network, np.ndarray]:
    """Increase the margins towards `min_margin`. Return the network and the mask of its stored patterns."""
    u, x0 = settings.build_inputs(dataset, dataset.cues)
    if net.readout is not None:  # winner-take-all: the margin is 1, and the winner is known without relaxing
        return net, dataset.target_classes[predict_winners(net, u)] == dataset.target_classes
    best_network, best_mask = net, np.zeros(len(dataset), bool)
    for _ in range(_MAX_MARGIN_ROUNDS):
        relaxation, classes = relax_and_classify(net, dataset, u, x0)
        is_recalled = classes == dataset.target_classes
        is_stored = is_recalled.copy()
        if settings.min_margin:
            margins = compute_margins(net, relaxation.x[is_recalled], u[is_recalled])
            is_stored[is_recalled] = margins >= settings.min_margin
        if is_stored.sum() > best_mask.sum():
            best_network, best_mask = net, is_stored
        if (is_stored == is_recalled).all():
            break
        net = increase_margins(net, relaxation.x, u, dataset.target_coding.kind == "grey")
    return best_network, best_mask


def _is_nearest_pattern_optimal(dataset: PatternDataset, settings: StoreSettings) -> bool:
    """Return whether the nearest pattern is the likeliest source of a cue, so that training cannot help."""
    is_symmetric = all(
        corruption.kind in ("erase", "occlude", "noise")
        or (corruption.kind == "flip" and corruption.amount <= 0.5 and dataset.cue_coding.kind == "binary")
        for corruption in settings.damages
    )
    return len(dataset) == 1 or dataset.cue_coding.kind == "labels" or is_symmetric
