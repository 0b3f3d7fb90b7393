"""Calibration of the Kalman filter's noise and of the prediction intervals on the held-out errors."""

import itertools
from typing import NamedTuple

import numpy as np

from discrete.identification import observer, rollout
from discrete.identification.dataset import mask_rows
from discrete.identification.disturbance import Disturbance, estimate_disturbance
from discrete.identification.gaps import find_runs
from discrete.identification.intervals import HORIZONS, LEVELS, Widening
from discrete.identification.observer import Noise, OutputNoise
from discrete.identification.runtime import ModelArrays
from discrete.identification.trials import Trial

# Limits on the work for a long record.
_WINDOW_ROWS, _MAX_ORIGINS, _MAX_CORRELATION_LAG = 1500, 800, 200
_MAX_ERROR = 1e3  # in standard deviations of y, so that a diverged run keeps finite statistics
_MIN_QUANTILE_ROWS = 5
# The factor in `compute_allowance`, set on simulated plants. A network's early stopping adds selection bias.
_LINEAR_ALLOWANCE, _NONLINEAR_ALLOWANCE = 1.5, 2.5
# The process noises that are tried, in units of the innovation variance.
_PROCESS_NOISES = (0.01, 1.0, 100.0)
_NARX_PROCESS_NOISES = (1e-4, 0.03, 1.0)
# The first term that a network cannot have learned grows like a cube. A linear model's relative error stays.
_NONLINEAR_POWER, _LINEAR_POWER = 3.0, 1.0
# A random walk's variance is estimated from this many cosines. The factor is (Student's t / z)² at 95%.
_DRIFT_COSINES, _DRIFT_ALLOWANCE = 4, 2.0
# A fraction of the held-out variance; the slow part of a whiter error is model error, not drift.
_MAX_WHITE_FRACTION = 0.7
_MAX_MEMORY_IN_RECORDS = 20  # bounds the memory of an integrator


class Calibration(NamedTuple):
    """The filter's noise, its errors' quantiles (horizons + 1, levels, outputs), and which are coloured."""

    noise: Noise
    quantiles: np.ndarray
    is_colored: list[bool]


def _get_held_out_rows(trial: Trial) -> np.ndarray:
    return np.ones(trial.data.row_count, bool) if trial.fold is None else np.concatenate(trial.fold)


def _compute_residuals(trial: Trial) -> list[np.ndarray]:
    pairs = zip(trial.data.get_targets(), trial.outputs, strict=True)
    return [np.clip(y - run, -_MAX_ERROR, _MAX_ERROR) for y, run in pairs]


def _collect_held_out_residuals(trials: list[Trial]) -> list[np.ndarray]:
    """Collect the residuals of each fold in each span, with NaN in its training rows."""
    residuals = []
    for trial in trials:
        residuals += mask_rows(
            _compute_residuals(trial), None if trial.fold is None else [~rows for rows in trial.fold]
        )
    return residuals


def calibrate(trials: list[Trial], lag: int) -> Calibration:
    """Choose the noise that predicts the held-out rows best, and tabulate its errors.

    Training errors are smaller and whiter, and a filter tuned to them would have too low a gain.

    Args:
        trials: One network for each fold.
        lag: The measured rows that start a run.
    """
    first, spans = trials[0], _collect_held_out_residuals(trials)
    by_output = [[span[:, j] for span in spans] for j in range(first.structure.outputs)]
    white = tuple(OutputNoise.fit(segments) for segments in by_output)
    colored = white
    if first.structure.taps:
        models = [_estimate_filter_disturbance(first, j, segments) for j, segments in enumerate(by_output)]
        colored = tuple(map(OutputNoise.fit, by_output, models))
    if first.structure.feedback:
        noises = [
            Noise(1.0, white, is_exact=True),
            *(Noise(process, white) for process in _NARX_PROCESS_NOISES),
        ]
        noises += [Noise(_NARX_PROCESS_NOISES[0], colored)] * (colored != white)
    else:
        noises = [
            Noise(process, outputs)
            for outputs in dict.fromkeys((colored, white))
            for process in _PROCESS_NOISES
        ]
    errors = _compute_held_out_errors(trials, noises, lag)
    with np.errstate(all="ignore"):
        squares = [_average_measured(np.fmin(np.abs(part), _MAX_ERROR) ** 2, part[:1]) for part in errors]
    # Short horizons are the most used, and get the most weight.
    scores = np.log(np.array(squares) + 1e-16).mean(axis=-1).T @ (1 / np.array(HORIZONS))
    best, residuals = int(np.argmin(scores)), np.concatenate(spans)
    # At long horizons the forecast of a time series tends to its mean.
    free_run = np.concatenate(first.data.get_targets()) if first.open_loop else residuals
    table = [_compute_quantiles(np.abs(free_run), np.ones((len(LEVELS), first.structure.outputs)))]
    for part in reversed(errors):
        table.insert(0, _compute_quantiles(np.abs(part[best]), table[0]))
    allowances = [compute_allowance(column, bool(first.structure.hidden)) for column in residuals.T]
    is_colored = [output.innovation_variance < _MAX_WHITE_FRACTION * output.variance for output in colored]
    return Calibration(noises[best], np.maximum.accumulate(table) * allowances, is_colored)


def _estimate_filter_disturbance(trial: Trial, output: int, held_out: list[np.ndarray]) -> Disturbance:
    """Estimate the disturbance. A linear model hardly overfits, so its training rows are used too."""
    if trial.structure.hidden or not trial.data.get_disturbance(output).order:
        return estimate_disturbance(held_out)
    residuals = [span[:, output] for span in _compute_residuals(trial)]
    return estimate_disturbance(residuals).assume_random_walk(trial.data.row_count)


def _compute_correlation_time(errors: np.ndarray) -> float:
    """Compute the integrated autocorrelation time: the rows for each effectively independent row."""
    power = errors @ errors or 1.0
    correlations = (errors[lag:] @ errors[:-lag] / power for lag in range(1, _MAX_CORRELATION_LAG))
    return float(1 + 2 * sum(itertools.takewhile(lambda correlation: correlation > 0, correlations)))


def compute_allowance(residuals: np.ndarray, nonlinear: bool = False) -> float:
    """Compute the factor by which new errors exceed the held-out `residuals`.

    It covers sampling error and selection bias, which both decrease with the square root of the effective
    number of rows.
    """
    errors = residuals[np.isfinite(residuals)]
    if not errors.any():
        return 1.0
    return float(
        1
        + (_NONLINEAR_ALLOWANCE if nonlinear else _LINEAR_ALLOWANCE)
        * np.sqrt(_compute_correlation_time(errors) / len(errors))
    )


def _average_measured(squares: np.ndarray, pattern: np.ndarray) -> np.ndarray:
    measured = ~np.isnan(pattern)
    return (squares * measured).sum(axis=1) / np.maximum(measured.sum(axis=1), 1)


def _compute_quantiles(magnitudes: np.ndarray, fallback: np.ndarray) -> np.ndarray:
    columns = [column[np.isfinite(column)] for column in magnitudes.T]
    return np.column_stack(
        [
            np.quantile(column, LEVELS, method="weibull")
            if len(column) >= _MIN_QUANTILE_ROWS
            else fallback[:, j]
            for j, column in enumerate(columns)
        ]
    )


def _compute_held_out_errors(trials: list[Trial], noises: list[Noise], lag: int) -> list[np.ndarray]:
    """Compute, for each horizon, the errors (noises, rows, outputs) of each fold on its held-out rows."""
    model_arrays, data = observer.build_model_arrays(trials, noises), trials[0].data
    errors: list[list[np.ndarray]] = [[np.empty((len(noises), 0, data.output_count))] for _ in HORIZONS]
    held_out = np.array([_get_held_out_rows(trial) for trial in trials])
    windows = []
    for (k, start, stop), masks in zip(data.spans, np.split(held_out, data.span_edges, axis=1), strict=True):
        for first in range(0, stop - start, _WINDOW_ROWS):
            if (part := masks[:, first : first + _WINDOW_ROWS])[:, lag:].any():
                windows.append((k, start + first, part))
    total = sum(part.shape[1] for *_, part in windows)
    windows = windows[:: max(1, total // (3 * _WINDOW_ROWS), len(windows) // 12)]
    stride = max(1, sum(int(part.sum()) for *_, part in windows) // _MAX_ORIGINS)
    for k, start, masks in windows:
        u, y = (signal[k][start : start + masks.shape[1]] for signal in (data.u, data.y))
        estimates = rollout.filter_record(model_arrays, u, y)
        # The first rows only initialise the filter.
        first = min(max(lag - 1, int(model_arrays["settling"]) // 2), len(y) // 3)
        for fold, mask in enumerate(masks):
            members = slice(fold, None, len(trials))
            fold_estimates = estimates._replace(states=estimates.states[:, members])
            # A forecast starts in or before a held-out block, and only its held-out rows are scored.
            counts = np.cumsum(np.pad(mask, (0, HORIZONS[-1])))
            origins = np.flatnonzero(counts[HORIZONS[-1] :] > counts[: len(mask)])
            origins = origins[origins >= first][::stride]
            runs = rollout.predict_ahead(
                rollout.select_members(model_arrays, members), fold_estimates, u, origins, HORIZONS[-1]
            )
            for step, outputs in enumerate(runs, 1):
                if step in HORIZONS:
                    rows = origins[origins + step < len(y)] + step
                    errors[HORIZONS.index(step)].append((y[rows] - outputs[:, : len(rows)])[:, mask[rows]])
    return [np.concatenate(parts, axis=1) for parts in errors]


def estimate_widening(
    member: Trial,
    trials: list[Trial],
    model_arrays: ModelArrays,
    output_range: np.ndarray,
    is_colored: list[bool],
) -> Widening:
    """Estimate how errors grow beyond what the held-out rows show.

    Args:
        member: The model's first network.
        trials: One network for each fold.
        model_arrays: The model's arrays.
        output_range: (2, outputs): the range of the measurements, in physical units.
        is_colored: For each output, whether its held-out errors are correlated in time.
    """
    data, structure = member.data, member.structure
    power = _NONLINEAR_POWER if structure.hidden else _LINEAR_POWER
    # No unit reads an integrator's value, so its range does not matter.
    powers = np.array([_NONLINEAR_POWER, 0.0 if member.candidate.integrating else power])
    neutral = Widening.build_neutral(data.output_count)
    if not structure.taps:
        return Widening(output_range, powers, 1.0, 1.0, neutral.drift, 0.0)
    span_rows = float(data.max_span_length)
    inputs, max_rows = np.concatenate(data.u), _MAX_MEMORY_IN_RECORDS * span_rows
    memory = float(
        np.median(
            [_estimate_memory(model_arrays, k, inputs, max_rows) for k in range(len(model_arrays["bias"]))]
        )
    )
    measured = np.flatnonzero(np.isfinite(np.concatenate(trials[0].data.get_targets())).any(axis=1))
    blocks = np.concatenate([find_runs(_get_held_out_rows(trial)[measured]) for trial in trials])
    block_rows = np.mean(measured[blocks[:, 1] - 1] - measured[blocks[:, 0]] + 1)
    drifts = np.array([_estimate_drift(trial) for trial in trials]).mean(axis=0) * is_colored
    # A disturbance with a short correlation time is taken as stationary beyond the record's length.
    errors = np.concatenate(_collect_held_out_residuals(trials))
    correlation_time = max(_compute_correlation_time(column[np.isfinite(column)]) for column in errors.T)
    drift_rows = max_rows if correlation_time > block_rows / 2 else span_rows
    return Widening(
        output_range, powers, memory, max(float(block_rows), 1.0), _DRIFT_ALLOWANCE * drifts, drift_rows
    )


def _estimate_memory(model_arrays: ModelArrays, member: int, u: np.ndarray, max_rows: float) -> float:
    """Estimate the mean time constant of a member's modes at typical states, weighted by static gain."""
    states = model_arrays["guesses"][member]
    a, b, c = rollout.linearize_step(
        model_arrays, states, u, np.linspace(0, len(u) - 1, len(states)).astype(int), member
    )
    poles, vectors = np.linalg.eig(a)
    time_constants = 1 / np.maximum(1 - np.abs(poles), 1 / max_rows)
    residues = np.abs(c @ vectors).sum(axis=1) * np.abs(np.linalg.pinv(vectors) @ b).sum(axis=2)
    gains = residues / np.maximum(np.abs(1 - poles), 1 / max_rows)
    return max(float(np.median((gains * time_constants).sum(axis=1) / (gains.sum(axis=1) + 1e-300))), 1.0)


def _estimate_drift(trial: Trial) -> np.ndarray:
    """Estimate the variance per row of the random walk that explains the slowest part of the residuals.

    The slowest errors cannot be distinguished from a random walk, whose k-th cosine coefficient over T rows
    has the variance q (T / πk)².
    """
    estimates, weights = [], []
    for y, residuals in zip(trial.data.get_targets(), _compute_residuals(trial), strict=True):
        frequencies = np.pi * np.arange(1, _DRIFT_COSINES + 1) / len(y)
        cosines = np.sqrt(2 / len(y)) * np.cos(np.outer(frequencies, np.arange(len(y)) + 0.5))
        measured = np.isfinite(y)
        errors = np.nan_to_num(residuals)
        fractions = np.maximum(measured.mean(axis=0), 1 / len(y))
        centered = (errors - measured * errors.mean(axis=0) / fractions) / fractions
        estimates.append(np.mean((frequencies[:, None] * (cosines @ centered)) ** 2, axis=0))
        weights.append(len(y) ** 3)  # in a short span, fast errors alias as drift
    return np.average(estimates, axis=0, weights=np.array(weights, float))
