"""The period of a seasonal time series, and the deviations from its seasonal profile.

The profile holds one value for each phase, smoothed exponentially over the periods. The networks model the
deviation from it, so a period of any length needs no further weights. With a linear network this is a
seasonal ARIMA model (p, 0, 0)(0, 1, 1), and a gain of 1 makes the profile the last period.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from discrete.identification.dataset import Dataset
from discrete.identification.linear import fit_autoregression
from discrete.identification.runtime import update_profile
from discrete.identification.series import MAX_LAG, SERIES_HORIZON, select_autoregressive_order

MAX_PERIOD = 1500  # a day in minutes
_GAINS = (0.0, 0.15, 0.3, 0.6, 1.0)  # 0 is the plain mean of all periods so far
_MAX_SEARCH_ROWS = 12_000
_MIN_DEVIATION_ROWS = 16
_MAX_ORIGINS = 200
# The required reduction of the log mean squared error: a constant, plus a term in period / rows.
_MIN_IMPROVEMENT, _SELECTION_BIAS = 0.05, 0.6
_MIN_IMPROVEMENT_OVER_SEASON = 0.1  # a multiple of a period fits whatever the period does
# An autoregression approximates a smooth season over few periods only. So a strong season that is longer
# than the lags is accepted with a slightly worse score.
_MAX_REPEAT_ERROR, _TOLERATED_LOSS = 0.1, 0.4
_MIN_MSE = 1e-12  # in variances of y: below this, forecasts are equally exact


class Season(NamedTuple):
    """The period in rows, or 0 for none, and the weight of the latest period in the profile."""

    period: int = 0
    gain: float = 0.0


def compute_baseline(y: np.ndarray, season: Season) -> np.ndarray:
    """Compute the profile's value for each row of y (T, outputs), or NaN before its phase was measured."""
    if not season.period:
        return np.zeros_like(y)
    padded = np.pad(y, ((0, -len(y) % season.period), (0, 0)), constant_values=np.nan)
    profile, counts = np.zeros((2, season.period, y.shape[1]))
    baselines = []
    for values in padded.reshape(-1, *profile.shape):
        baselines.append(np.where(counts, profile, np.nan))
        profile, counts = update_profile(season.gain, profile, counts, values, 0.0)
    return np.concatenate(baselines)[: len(y)]


def subtract_season(data: Dataset, season: Season) -> Dataset:
    """Replace the outputs by their deviations from the profile, and drop the first period of each span."""
    spans = [(k, max(start, season.period), stop) for k, start, stop in data.spans if stop > season.period]
    return dataclasses.replace(data, y=[y - compute_baseline(y, season) for y in data.y], spans=spans)


def find_season(data: Dataset) -> Season:
    """Find the season, if one improves the forecasts of the longest experiment."""
    y = max(data.y, key=len)[-_MAX_SEARCH_ROWS:]
    best = Season()
    for period in _list_periods(y):
        scores = {Season(period, gain): _score_season(y, Season(period, gain), period) for gain in _GAINS}
        season = min(scores, key=scores.__getitem__)
        # The fewer periods the record has, the larger the selection bias of the search.
        margin = _MIN_IMPROVEMENT + _SELECTION_BIAS * period / len(y)
        if best.period:
            margin += _MIN_IMPROVEMENT_OVER_SEASON
        elif _is_strongly_periodic(y, period):
            margin = -_TOLERATED_LOSS
        if scores[season] < _score_season(y, best, period) - margin:
            best = season
    return best


def _is_strongly_periodic(y: np.ndarray, period: int) -> bool:
    """Whether rows a period apart differ far less than rows half a period apart."""
    full, half = (y[lag:] - y[:-lag] for lag in (period, period // 2))
    is_known = np.isfinite(full) & np.isfinite(half[: len(full)])
    squares = [np.sum(changes[: len(full)][is_known] ** 2) for changes in (full, half)]
    return bool(period > MAX_LAG and squares[0] < _MAX_REPEAT_ERROR * squares[1])


def _list_periods(y: np.ndarray) -> list[int]:
    """List the periods whose phase means best predict the series, and its differences."""
    periods = np.arange(2, min(len(y) // 2, len(y) - _MIN_DEVIATION_ROWS, MAX_PERIOD) + 1)
    if not len(periods):
        return []
    scores = np.zeros((2, len(periods)))
    for signal_scores, signal in zip(scores, (y, np.diff(y, axis=0)), strict=True):
        for column in signal.T:
            rows = np.flatnonzero(np.isfinite(column))
            if len(rows) > _MIN_DEVIATION_ROWS:
                values = column[rows] - np.polyval(np.polyfit(rows, column[rows], 1), rows)
                errors = np.array(
                    [_compute_phase_mean_error(values, rows, int(period)) for period in periods]
                )
                signal_scores += np.log((errors + _MIN_MSE) / (values.var() + _MIN_MSE))
    # A smooth season fits adjacent periods almost as well, and forecasts are too noisy to select among them.
    total = np.pad(scores.sum(axis=0), 1, constant_values=np.inf)
    is_minimum = (total[1:-1] <= total[:-2]) & (total[1:-1] <= total[2:])
    periods, selected = periods[is_minimum], set()
    for signal_scores in scores[:, is_minimum]:
        # Every multiple of an exact period fits as well, and the shortest is the period.
        order = np.argsort(signal_scores + 1e-6 * periods)[:2]
        selected |= set(periods[order[signal_scores[order] < 0]].tolist())
    return sorted(selected)


def _compute_phase_mean_error(values: np.ndarray, rows: np.ndarray, period: int) -> float:
    """Compute the generalised cross-validation error of a linear trend plus the mean of each phase."""
    phases = rows % period
    counts = np.bincount(phases)
    # The trend is fitted within the phases, since a season by itself has a slope.
    errors, times = (x - (np.bincount(phases, x) / np.maximum(counts, 1))[phases] for x in (values, rows))
    residual = max(errors @ errors - (errors @ times) ** 2 / (times @ times or 1), 0.0)
    degrees_of_freedom = len(values) - np.count_nonzero(counts) - 1
    return residual * len(values) / degrees_of_freedom**2 if degrees_of_freedom > 0 else np.inf


def _score_season(y: np.ndarray, season: Season, period: int) -> float:
    """Compute the log MSE of an autoregression on the deviations, one row and up to `period` rows ahead."""
    baseline = compute_baseline(y, season)
    deviations, p = y - baseline, y.shape[1]
    data = Dataset([y[:, :0]], [deviations], [(0, season.period, len(y))])
    try:
        order = select_autoregressive_order(data)
    except ValueError:  # too few deviations in successive rows
        return np.inf
    if season.period:  # longer lags would make half a period fit as well as the whole
        order = min(order, max(season.period // 2, 2))
    history = data.get_output_lags(order)
    weights = fit_autoregression(history, history[:, :0], data.get_targets()[0])
    # Only later rows are scored, where the profile averages about as many periods as in a forecast.
    rows = np.arange((period + len(y)) // 2, len(y))
    window, errors = np.nan_to_num(history[rows - season.period]), []
    padded = np.pad(y, ((0, period + SERIES_HORIZON), (0, 0)), constant_values=np.nan)
    phase_count = max(season.period, 1)
    origins = np.arange(0, len(rows), 1 + len(rows) // _MAX_ORIGINS)
    profiles = baseline[np.minimum(rows[origins] + np.arange(phase_count)[:, None], len(y) - 1)]
    errors.append(deviations[rows] - window @ weights[:, :-1].T - weights[:, -1])
    rows, window = rows[origins], window[origins]
    for step in range(max(period, SERIES_HORIZON)):
        forecast = np.clip(window @ weights[:, :-1].T + weights[:, -1], -1e6, 1e6)
        errors.append(padded[rows + step] - profiles[step % phase_count] - forecast)
        profiles[step % phase_count] += season.gain * forecast
        window = np.c_[forecast, window[:, :-p]]
    scores = []
    for part in (errors[0], np.concatenate(errors[1:])):
        counts = np.isfinite(part).sum(axis=0)
        scores.append(
            np.log(np.nansum(part**2, axis=0) / counts + _MIN_MSE) if counts.all() else np.full(p, np.inf)
        )
    # The autoregression is scored on its own training rows.
    return float(np.mean(scores) + 2 * order * p / len(history))
