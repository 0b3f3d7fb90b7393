"""The diagnostics of the report. `experiments` is a list of (u, y) without gaps in u."""

from typing import NamedTuple

import numpy as np

from discrete.identification import rollout
from discrete.identification.model import Model
from discrete.identification.runtime import compute_output

Experiments = list[tuple[np.ndarray, np.ndarray]]

_MAX_ORIGINS = 3000  # of multistep predictions: it bounds their cost on a long record
_POLE_SAMPLE_COUNT = 300  # rows at which the local poles are computed
# A step response spans this many time constants of the slowest pole, within these limits.
_STEP_TIME_CONSTANTS, _MIN_STEP_ROWS, _MAX_STEP_ROWS = 5, 30, 1000
_POLE_MAGNITUDE_RANGE = (0.5, 0.9999)  # keeps that time constant finite and positive
STEP_SIZES = (-1.0, -0.3, 0.3, 1.0)  # in standard deviations of the input


class MultistepPredictions(NamedTuple):
    """Arrays of shape (horizons, origins, channels). `measured` is NaN where there is no measurement."""

    measured: np.ndarray
    predicted: np.ndarray
    naive: np.ndarray
    inputs: np.ndarray  # in the predicted rows


def predict_horizons(
    model: Model, experiments: Experiments, horizons: list[int], warm_up: int
) -> MultistepPredictions:
    """Predict from evenly spaced origins, each with at least `warm_up` measured rows before it."""
    stride = 1 + sum(len(y) for _, y in experiments) // _MAX_ORIGINS
    parts = []
    for u, y in experiments:
        origins = np.arange(warm_up - 1, len(y) - 1, stride)
        record = model.standardize_record(u, y)
        runs = rollout.predict_ahead(
            model.arrays, rollout.filter_record(model.arrays, *record), record[0], origins, horizons[-1]
        )
        predicted = [
            compute_output(model.arrays, run) for step, run in enumerate(runs, 1) if step in horizons
        ]
        measured = np.r_[y, np.full((horizons[-1], y.shape[1]), np.nan)][np.add.outer(horizons, origins)]
        latest = np.maximum.accumulate(np.where(np.isnan(y), 0, np.arange(len(y))[:, None]), axis=0)
        naive = np.take_along_axis(y, latest[origins], axis=0)
        rows = np.minimum(np.add.outer(horizons, origins), len(y) - 1)
        if model.period:  # the latest row of the same phase up to the origin
            naive = y[origins + (np.array(horizons)[:, None] - 1) % model.period + 1 - model.period]
        parts.append((measured, np.array(predicted), np.broadcast_to(naive, measured.shape), u[rows]))
    return MultistepPredictions(*(np.concatenate(part, axis=1) for part in zip(*parts, strict=True)))


def compute_correlation(later: list[np.ndarray], earlier: list[np.ndarray], lags: np.ndarray) -> np.ndarray:
    """Return the correlation of later[t] with earlier[t - lag], within experiments and skipping NaN."""
    separator = np.full(int(np.abs(lags).max()), np.nan)
    signals = []
    for segments in (later, earlier):
        joined = np.concatenate([part for segment in segments for part in (segment, separator)])
        is_finite = np.isfinite(joined)
        centered = np.where(is_finite, joined - (joined[is_finite].mean() if is_finite.any() else 0), 0)
        signals.append(centered / (np.hypot.reduce(centered) or 1))
    return np.array([signals[0] @ np.roll(signals[1], lag) for lag in lags])


def compute_local_poles(model: Model, experiments: Experiments) -> tuple[np.ndarray, np.ndarray]:
    """Return rows of the concatenated record, and the best network's local poles (rows, states) in them."""
    row_count = sum(len(y) for _, y in experiments)
    pole_rows, poles, offset = [], [], 0
    for u, y in experiments:
        u, y = model.standardize_record(u, y)
        rows = np.arange(model.lag, len(y), 1 + row_count // _POLE_SAMPLE_COUNT)
        states = rollout.filter_record(model.arrays, u, y).states[rows - 1, 0]
        poles.append(np.linalg.eigvals(rollout.linearize_step(model.arrays, states, u, rows)[0]))
        pole_rows.append(rows + offset)
        offset += len(y)
    return np.concatenate(pole_rows), np.concatenate(poles).astype(complex)


def simulate_step_responses(model: Model, poles: np.ndarray, max_length: int) -> np.ndarray:
    """Return the responses (inputs, sizes, rows, outputs) to steps from the mean input, less the baseline."""
    arrays, input_count = model.arrays, len(model.input_names)
    slowest_pole = np.clip(np.median(np.abs(poles).max(axis=1, initial=0)), *_POLE_MAGNITUDE_RANGE)
    settling_rows = max(_MIN_STEP_ROWS, -_STEP_TIME_CONSTANTS / np.log(slowest_pole))
    max_rows = min(max(max_length, _MIN_STEP_ROWS), _MAX_STEP_ROWS)
    row_count = int(min(settling_rows + arrays["taps"][:, 1].max(initial=0), max_rows))
    responses = np.empty((input_count, len(STEP_SIZES), row_count, len(model.output_names)))

    def simulate_second_half(u: np.ndarray) -> np.ndarray:
        outputs = rollout.simulate_members(arrays, arrays["guesses"].mean(axis=1), u, 0)
        return compute_output(arrays, outputs[:, row_count:])

    baseline = simulate_second_half(np.zeros((2 * row_count, input_count))) if input_count else 0
    for channel, size_index in np.ndindex(responses.shape[:2]):
        u = np.zeros((2 * row_count, input_count))
        u[row_count:, channel] = STEP_SIZES[size_index]
        responses[channel, size_index] = simulate_second_half(u) - baseline
    return responses
