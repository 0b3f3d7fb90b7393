"""The classical learning rules, each in a continuous Hopfield (1984) network with two tuned gains.

    dx/dt = -x + tanh(gain · (W x + cue_gain · u)),    x(0) = u = the cue

W is the rule's matrix with a zero diagonal, scaled so that the median local field at the stored patterns
is 1. A high `gain` approaches binary units, and `cue_gain` keeps the cue as a constant input. A coordinate
search chooses both on corrupted cues. With targets, a rule gives one feedforward layer.
"""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from ctrnn.memory.corruption import Corruption, sample_corrupted_inputs
from ctrnn.memory.dataset import PatternDataset
from ctrnn.memory.networks.approximate_relaxation import approximate_outputs
from ctrnn.systems.network import Network

_GAINS, _CUE_GAINS = (4.0, 2.0, 10.0, 1.5, 3.0, 6.0, 16.0), (0.0, 0.05, 0.1, 0.2, 0.35)
# Several multiples of the expected amount, since one that all gains or none correct cannot rank them.
_TUNING_SEVERITIES = (0.6, 1, 1, 1.4)
_TUNING_DURATION = 20  # in time constants
# Relaxing a cue costs size², so a larger network is tuned on fewer cues.
_MAX_SMALL_SIZE, _SMALL_CUE_COUNT, _LARGE_CUE_COUNT = 256, 512, 64
_PERCEPTRON_MAX_STEPS, _PERCEPTRON_RTOL = 1000, 1e-6
_PERCEPTRON_SLACK = 1e-4  # for each input; bounds the dual variables where a unit's states are not separable
_MIN_ROW_NORM, _MIN_FIELD = 1e-12, 1e-9  # smaller values are rounding errors of zero

_Setting = tuple[int, float, float]  # the index of the weight matrix, gain and cue_gain


def compute_hebb_weights(cues: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the sum of the outer products, divided by the number of inputs."""
    return targets.T @ cues / cues.shape[1]


def compute_storkey_weights(cues: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return Hebbian weights corrected by the local fields of the earlier patterns (Storkey, 1997)."""
    size = cues.shape[1]
    weights = np.zeros((size, size))
    for pattern in cues:
        # The local field h_ij excludes units i and j, which adds the term 2 W / size.
        field = weights @ pattern
        weights *= 1 + 2 / size
        weights += np.stack([pattern - field, -pattern], axis=1) @ np.stack([pattern, field]) / size
        np.fill_diagonal(weights, 0)
    return weights


def compute_pseudoinverse_weights(cues: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the least-squares map. If the targets are the cues, it is the projection onto their span."""
    return np.linalg.lstsq(cues, targets)[0].T


def compute_perceptron_weights(cues: np.ndarray, targets: np.ndarray, symmetric: bool = False) -> np.ndarray:
    """Return for each unit the weights of norm 1 that separate its two states with the maximum margin.

    The dual problems of all units are solved together, by accelerated projected gradient steps with adaptive
    restart. With `symmetric`, the matrix is symmetric and all units share one margin.
    """
    is_autoassociative = targets is cues
    count, size = cues.shape
    gram = cues @ cues.T if count < 2 * size else None
    slack = _PERCEPTRON_SLACK * size
    step_size = 1 / (np.linalg.norm(cues, 2) ** 2 + slack)
    duals, lookahead = np.zeros(targets.shape), np.zeros(targets.shape)
    momentum_steps = np.zeros(targets.shape[1])
    for _ in range(_PERCEPTRON_MAX_STEPS):
        signed = lookahead * targets
        margins = targets * (cues @ (cues.T @ signed) if gram is None else gram @ signed)
        if symmetric:
            margins = (margins + targets * np.linalg.multi_dot([cues, signed.T, cues])) / 2
        if is_autoassociative:
            margins -= lookahead.sum(axis=0)  # the contribution of the self-weight
        updated = np.maximum(lookahead + step_size * (1 - margins - slack * lookahead), 0)
        change = updated - duals
        if np.abs(change).max() <= _PERCEPTRON_RTOL * updated.max():
            break
        needs_restart = np.einsum("pi,pi->i", lookahead - updated, change) > 0
        momentum_steps = np.where(needs_restart, 0, momentum_steps + 1)
        duals, lookahead = updated, updated + momentum_steps / (momentum_steps + 3) * change
    weights = (duals * targets).T @ cues
    if is_autoassociative:
        np.fill_diagonal(weights, 0)
    if symmetric:
        return weights + weights.T
    return weights / np.maximum(np.linalg.norm(weights, axis=1, keepdims=True), _MIN_ROW_NORM)


HOPFIELD_RULES = {
    "hebb": compute_hebb_weights,
    "storkey": compute_storkey_weights,
    "pseudoinverse": compute_pseudoinverse_weights,
    "perceptron": compute_perceptron_weights,
}


def get_unsupported_reason(rule: str, dataset: PatternDataset) -> str | None:
    """Return why `rule` cannot store the dataset, or None if it can."""
    if dataset.has_grey_levels:
        return f"rule {rule!r} needs patterns of two values; for grey levels use 'rbp' or 'hamming'"
    if rule == "storkey" and dataset.targets is not None:
        return "rule 'storkey' does not support targets"
    return None


def build_hopfield_network(
    rule: str, dataset: PatternDataset, corruptions: Sequence[Corruption], rng: np.random.Generator
) -> Network:
    """Return the rule's network with the gains that recall the most cues under `corruptions`."""
    matrices = [HOPFIELD_RULES[rule](dataset.cues, dataset.target_signals)]
    size = len(matrices[0])
    if dataset.targets is not None:
        return Network(np.zeros((size, size)), input_weights=_normalize_fields(matrices[0], dataset.cues))
    if rule == "perceptron":
        matrices.append(compute_perceptron_weights(dataset.cues, dataset.cues, symmetric=True))
    matrices = [_normalize_fields(weights * (1 - np.eye(size)), dataset.cues) for weights in matrices]
    scaled = [
        corruption.replace_amount(min(severity * corruption.amount, 1))
        for corruption, severity in itertools.product(corruptions, _TUNING_SEVERITIES)
    ]
    is_small = size <= _MAX_SMALL_SIZE
    cue_count = _SMALL_CUE_COUNT if is_small else _LARGE_CUE_COUNT
    indices, u = sample_corrupted_inputs(dataset, scaled, cue_count, rng)
    # The most severe cues come first: a setting is abandoned once it has as many errors as the best one.
    stride = len(_TUNING_SEVERITIES)
    batches = [slice(offset, None, stride) for offset in (3, 1, 2, 0)] if is_small else [slice(None)]
    error_counts: dict[_Setting, int] = {}

    def build_candidate(index: int, gain: float, cue_gain: float) -> Network:
        return Network(gain * matrices[index], input_weights=gain * cue_gain * np.eye(size))

    def find_best_setting(settings: Iterable[_Setting]) -> _Setting:
        for setting in itertools.filterfalse(error_counts.__contains__, settings):
            net, error_count = build_candidate(*setting), 0
            for rows in batches:
                if error_count < min(error_counts.values(), default=np.inf):
                    outputs = approximate_outputs(net, u[rows], u[rows], _TUNING_DURATION)
                    error_count += int((dataset.classify_outputs(outputs) != indices[rows]).sum())
            error_counts[setting] = error_count
        return min(error_counts, key=error_counts.__getitem__)  # the first, with cue_gain = 0, wins ties

    coarse_grid = itertools.product(range(len(matrices)), _GAINS[:3], _CUE_GAINS[::2])
    index, gain, cue_gain = find_best_setting(coarse_grid)
    index, gain, cue_gain = find_best_setting((index, other, cue_gain) for other in _GAINS)
    return build_candidate(*find_best_setting((index, gain, other) for other in _CUE_GAINS))


def _normalize_fields(weights: np.ndarray, cues: np.ndarray) -> np.ndarray:
    fields = np.abs(cues @ weights.T)
    return weights / np.median(fields[fields > _MIN_FIELD]) if fields.max() > _MIN_FIELD else weights
