"""The measurements of an audit: recall curves, confusions, spurious attractors and example trajectories."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ctrnn.core.status import Status, count_statuses
from ctrnn.memory.auditing.baselines import Classifier, build_baselines, classify_by_nearest_cue
from ctrnn.memory.auditing.report import Audit
from ctrnn.memory.auditing.results import (
    AUDITED_METHOD,
    NEAREST_METHOD,
    Confusion,
    ExampleTrajectories,
    RecallCurve,
    SpuriousAttractor,
    UnconvergedCue,
    compute_wilson_interval,
)
from ctrnn.memory.auditing.trials import RecallTrials, concatenate_trials, measure_basins, run_trials
from ctrnn.memory.base import BaseMemory
from ctrnn.memory.corruption import AMOUNT_LABELS, CUSTOM_CORRUPTION, Corruption, get_default_corruptions
from ctrnn.memory.dataset import PatternDataset, find_unique_rows
from ctrnn.presentation.progress import open_progress_bar
from ctrnn.solvers import simulate

_AMOUNTS = {"flip": [0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4], CUSTOM_CORRUPTION: [0, 0.25, 0.5, 0.75, 1]}
_DEFAULT_AMOUNTS = [0, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9]
_MAX_LISTED = 12
_EXAMPLE_COUNT, _MAX_FAILED_EXAMPLES = 6, 2
_EXAMPLE_TIMES = np.array([0, 0.25, 0.5, 1, 2, 4, 8])
_EXAMPLE_RTOL, _EXAMPLE_ATOL = 1e-4, 1e-6  # below the resolution of an image
_MIN_TOTAL_ACTIVITY = 1e-9  # avoids division by zero


def audit_memory(
    memory: BaseMemory, corruptions: Sequence[Corruption], cue_count: int, seed: int, progress: bool | None
) -> Audit:
    """Run all measurements. By default, skip a corruption whose function was lost in saving."""
    dataset, rng = memory.dataset, np.random.default_rng([seed, 2])
    usable = [item for item in memory.settings.damages if item.kind != CUSTOM_CORRUPTION or item.function]
    corruptions = corruptions or usable or get_default_corruptions(dataset)
    with open_progress_bar("Auditing", len(corruptions) + 3, progress) as update:
        baselines = build_baselines(memory, corruptions, rng)
        update()
        curves, batches = [], []
        for corruption in corruptions:
            curve, batch = _measure_curve(memory, baselines, corruption, cue_count, rng)
            curves.append(curve)
            batches.append(batch)
            update()
        basins = measure_basins(memory, seed)
        update()
        trials, random_trials = concatenate_trials(batches), _run_random_trials(memory, cue_count, rng)
        examples = _simulate_examples(memory, batches[0], curves[0].expected * cue_count)
        update()

    random_counts = random_trials.count_outcomes()
    stored_count = random_counts.pop("right") + random_counts.pop("confused")
    spurious, spurious_count = _find_spurious_attractors(dataset, trials, random_trials)
    return Audit(
        memory,
        curves,
        basins,
        outcomes=trials.count_outcomes(),
        random_outcomes={"stored": stored_count, **random_counts},
        statuses=count_statuses(trials.status),
        confusions=_count_confusions(dataset, trials),
        spurious=spurious,
        spurious_count=spurious_count,
        unsettled=_list_unconverged_cues(dataset, trials),
        paths=examples,
    )


def _measure_curve(
    memory: BaseMemory,
    baselines: dict[str, Classifier],
    corruption: Corruption,
    cue_count: int,
    rng: np.random.Generator,
) -> tuple[RecallCurve, RecallTrials]:
    dataset = memory.dataset
    amounts = np.union1d(_AMOUNTS.get(corruption.kind, _DEFAULT_AMOUNTS), [corruption.amount])
    # Cycle through the patterns, so that none is omitted by chance.
    sources = np.resize(rng.permutation(len(dataset)), len(amounts) * cue_count)
    sweep = corruption.replace_amount(np.repeat(amounts, cue_count)[:, None])
    signals = sweep.corrupt_cues(dataset, sources, rng)
    trials = run_trials(memory, sources, signals)
    predictions = {AUDITED_METHOD: trials.classes, NEAREST_METHOD: classify_by_nearest_cue(dataset, signals)}
    predictions |= {rule: classify(signals) for rule, classify in baselines.items()}
    rates = {
        method: (classes == dataset.target_classes[sources]).reshape(-1, cue_count).mean(axis=1)
        for method, classes in predictions.items()
    }
    intervals = {method: compute_wilson_interval(values, cue_count) for method, values in rates.items()}
    index, label = int(np.searchsorted(amounts, corruption.amount)), AMOUNT_LABELS[corruption.kind]
    return RecallCurve(str(corruption), label, cue_count, index, amounts, rates, intervals), trials


def _run_random_trials(memory: BaseMemory, cue_count: int, rng: np.random.Generator) -> RecallTrials:
    coding, sources = memory.dataset.cue_coding, rng.integers(len(memory.dataset), size=cue_count)
    noise = rng.uniform(-coding.amplitude, coding.amplitude, (cue_count, coding.width))
    signals = {"grey": noise, "binary": np.sign(noise), "labels": memory.dataset.cues[sources]}[coding.kind]
    return run_trials(memory, sources, signals)


def _count_confusions(dataset: PatternDataset, trials: RecallTrials) -> list[Confusion]:
    mask = trials.outcomes == "confused"
    row_pairs = dataset.first_rows[np.column_stack([trials.sources, trials.classes])[mask]]
    is_nearest = classify_by_nearest_cue(dataset, trials.signals[mask]) == trials.classes[mask]
    counts, nearest_counts = (
        Counter(map(tuple, rows.tolist())) for rows in (row_pairs, row_pairs[is_nearest])
    )
    return [
        Confusion(source, recalled, count, nearest_counts[source, recalled])
        for (source, recalled), count in counts.most_common()
    ]


def _find_spurious_attractors(
    dataset: PatternDataset, corrupted_trials: RecallTrials, random_trials: RecallTrials
) -> tuple[list[SpuriousAttractor], int]:
    """Return the most frequent spurious attractors, and the number of distinct ones."""
    coding, batches = dataset.target_coding, (corrupted_trials, random_trials)
    outputs = [trials.outputs[trials.outcomes == "spurious"] for trials in batches]
    patterns = coding.decode(np.concatenate(outputs))
    if not len(patterns):
        return [], 0
    # Grey equilibria vary slightly with the cue, so they are compared after quantisation to four levels.
    first_rows, labels = find_unique_rows(np.floor(2 * coding.encode(patterns)))
    corrupted_rates, random_rates = (
        np.bincount(batch_labels, minlength=len(first_rows)) / len(trials.status)
        for batch_labels, trials in zip(np.split(labels, [len(outputs[0])]), batches, strict=True)
    )
    attractors = [
        SpuriousAttractor(
            patterns[first_rows[index]], float(corrupted_rates[index]), float(random_rates[index])
        )
        for index in np.lexsort((-random_rates, -corrupted_rates))[:_MAX_LISTED]
    ]
    return attractors, len(first_rows)


def _list_unconverged_cues(dataset: PatternDataset, trials: RecallTrials) -> list[UnconvergedCue]:
    coding = dataset.cue_coding
    convert_signals = coding.unscale_signals if coding.labels is None else coding.decode
    return [
        UnconvergedCue(
            int(dataset.first_rows[trials.sources[index]]),
            convert_signals(trials.signals[index, None])[0],
            Status(trials.status[index]).name,
        )
        for index in np.flatnonzero(trials.status != Status.STABLE)[:_MAX_LISTED]
    ]


def _simulate_examples(memory: BaseMemory, trials: RecallTrials, first_index: int) -> ExampleTrajectories:
    """Simulate the first correct and the first failed trials from `first_index` on."""
    net, coding = memory.network, memory.dataset.target_coding
    order = np.roll(np.arange(len(trials.sources)), -first_index)
    failed = order[~trials.is_correct[order]][:_MAX_FAILED_EXAMPLES]
    indices = np.concatenate([order[trials.is_correct[order]][: _EXAMPLE_COUNT - len(failed)], failed])
    u, x0 = memory.settings.build_inputs(memory.dataset, trials.signals[indices])
    x0 = np.zeros((len(u), net.size)) if x0 is None else x0
    result = simulate(net, _EXAMPLE_TIMES, x0=x0, u=u, rtol=_EXAMPLE_RTOL, atol=_EXAMPLE_ATOL, throw=False)
    frames = np.nan_to_num(result.output).swapaxes(0, 1)[..., : coding.width]
    if net.readout is not None:  # winner-take-all: show the weighted mean of the targets
        frames /= np.maximum(result.x.sum(axis=2).T[..., None], _MIN_TOTAL_ACTIVITY)
    return ExampleTrajectories(
        trials.sources[indices],
        trials.signals[indices],
        _EXAMPLE_TIMES[1:],
        frames[1:],
        coding.quantize_outputs(trials.outputs[indices]),
        trials.outcomes[indices].tolist(),
    )
