"""Estimation of dead times and model orders by linear fits, which are far cheaper than networks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from discrete.identification.dataset import Dataset
from discrete.identification.disturbance import Disturbance, Whitener
from discrete.identification.experiments import Taps
from discrete.identification.linear import (
    OutputRecord,
    build_records,
    damp_redundant_poles,
    find_poles,
    find_settling_poles,
    fit_autoregression,
)

MAX_DEAD_TIME = 150
_ORDERS = (1, 2, 3, 4, 5, 6, 8, 10)
_MAX_STATES = 16
_DEAD_TIME_TOLERANCE = 2  # rows, which additional states can approximate
# Changes of the log innovation variance. A longer dead time discards inputs, so it must reduce the error, and
# a shorter one may raise it slightly.
_MIN_GUESS_GAIN, _MIN_LONGER_DELAY_GAIN, _MAX_SHORTER_DELAY_LOSS = 0.05, 0.03, 0.01
_MIN_ORDER_GAIN = 0.03  # for each state; short records get Schwarz's penalty instead
_ROWS_PER_COEFFICIENT = 9
_MIN_DECAY_IN_SPAN = 8  # time constants in a span; a slower mode may be an integrator


class LinearSummary(NamedTuple):
    """A linear model's order for each output, its taps and poles, and its mean log innovation variance."""

    order: int
    taps: Taps
    poles: list[np.ndarray]
    log_mse: float


def fit_summary(data: Dataset, order: int, taps: Taps) -> LinearSummary:
    """Fit the poles of every output."""
    fits = [find_poles([record], order) for record in build_records(data, taps)]
    log_mse = float(np.mean([np.log(error + 1e-14) for _, error in fits]))
    return LinearSummary(order, taps, [poles for poles, _ in fits], log_mse)


def _replace_delay(taps: Taps, index: int, delay: int) -> Taps:
    return (*taps[:index], (taps[index][0], delay), *taps[index + 1 :])


def _guess_dead_time(data: Dataset, taps: Taps, index: int, max_delay: int) -> int:
    """Find the delay at which one input helps most to predict the next output."""
    p = data.output_count
    lags = data.get_output_lags(4)
    other_inputs = np.concatenate(data.get_inputs(taps[:index] + taps[index + 1 :]))
    shifts = np.concatenate(data.get_inputs(tuple((taps[index][0], d) for d in range(max_delay + 2))))
    residuals = np.c_[np.concatenate(data.get_targets()), shifts]
    residuals -= (
        np.c_[lags, other_inputs, np.ones(len(lags))] @ fit_autoregression(lags, other_inputs, residuals).T
    )
    residuals = residuals[np.isfinite(residuals).all(axis=1)]
    residuals /= np.sqrt((residuals**2).sum(axis=0)) + 1e-12
    correlations = ((residuals[:, :p].T @ residuals[:, p:]) ** 2).sum(axis=0)
    min_delay = taps[index][1]
    return min_delay + max(int(np.argmax(correlations[min_delay:])) - 1, 0)


def _adjust_dead_time(
    data: Dataset, best: LinearSummary, index: int, steps: tuple[int, ...], bounds: tuple[int, int]
) -> LinearSummary:
    """Change one dead time by each of `steps` while the fit improves."""
    tried = {delay for channel, delay in best.taps if channel == best.taps[index][0]}
    for step in steps:
        while bounds[0] <= (delay := best.taps[index][1] + step) <= bounds[1] and delay not in tried:
            tried.add(delay)
            trial = fit_summary(data, best.order, _replace_delay(best.taps, index, delay))
            if trial.log_mse > best.log_mse - (
                _MIN_LONGER_DELAY_GAIN if step > 0 else -_MAX_SHORTER_DELAY_LOSS
            ):
                break
            best = trial
    return best


def find_dead_times(data: Dataset, min_delays: Taps) -> Taps:
    """Find a tap for each input, and another for each output that responds to it much later.

    Args:
        data: The record.
        min_delays: Each input channel with its shortest permitted delay.
    """
    outputs = map(data.select_output, range(data.output_count))
    taps: list[tuple[int, int]] = []
    for channel, delay in sorted(
        {tap for output_data in outputs for tap in _find_output_dead_times(output_data, min_delays)}
    ):
        if not taps or taps[-1][0] != channel or delay > taps[-1][1] + _DEAD_TIME_TOLERANCE:
            taps.append((channel, delay))
    return tuple(taps)


def _find_output_dead_times(data: Dataset, min_delays: Taps) -> Taps:
    """Find the delay of each input that fits a second-order model of one output best."""
    typical_length = float(np.median([stop - start for _, start, stop in data.spans]))
    max_delay = int(min(MAX_DEAD_TIME, typical_length // 6))
    best = fit_summary(data, 2, min_delays)
    for index, (_, min_delay) in enumerate(min_delays):
        if (guess := min(_guess_dead_time(data, best.taps, index, max_delay), max_delay)) > min_delay:
            trial = fit_summary(data, 2, _replace_delay(best.taps, index, guess))
            best = trial if trial.log_mse < best.log_mse - _MIN_GUESS_GAIN else best
        best = _adjust_dead_time(data, best, index, (8, -8, 3, -3, 1, -1), (min_delay, max_delay))
    return best.taps


def estimate_orders(
    data: Dataset, taps: Taps, order: int | None, min_delays: Taps | None, max_order: int | None
) -> list[LinearSummary]:
    """Fit linear models of rising order, or of the one `order`.

    With `min_delays`, a dead time shrinks towards them as more states explain the lag.
    """
    measured_count = int(np.isfinite(np.concatenate(data.get_targets())).sum()) / data.output_count
    limit = min(
        max_order or _ORDERS[-1],
        max(2, _MAX_STATES // data.output_count),
        max(1, measured_count / (_ROWS_PER_COEFFICIENT * (len(taps) + 2))),
    )
    summaries: list[LinearSummary] = []
    for n in [order] if order else [n for n in _ORDERS if n <= limit]:
        best = fit_summary(data, n, taps)
        if min_delays and n > 2:
            for index, (channel, _) in enumerate(taps):
                best = _adjust_dead_time(data, best, index, (-1,), (dict(min_delays)[channel], MAX_DEAD_TIME))
            taps = best.taps
        summaries.append(best)
    return summaries


def select_order(summaries: list[LinearSummary], row_count: int) -> LinearSummary:
    """Select the order with the lowest penalised error."""
    penalty = max(_MIN_ORDER_GAIN, 3 * np.log(row_count) / row_count)
    return min(summaries, key=lambda summary: summary.log_mse + penalty * summary.order)


def find_slow_poles(poles: np.ndarray, data: Dataset) -> np.ndarray:
    """Mark the modes that last for much of a span, so that each may be an integrator."""
    return np.abs(1 - poles) < _MIN_DECAY_IN_SPAN / data.max_span_length


def find_stable_poles(records: Sequence[OutputRecord], order: int) -> np.ndarray:
    """Find the common poles of some outputs, without slow or resonant modes that the data do not require."""
    at_equilibrium = any(records[0].at_equilibrium)
    poles = find_settling_poles(records, order) if at_equilibrium else find_poles(records, order)[0]
    return damp_redundant_poles(poles, records)


def find_integrator_poles(record: OutputRecord, order: int) -> np.ndarray:
    """Find the poles of an integrating output: 1, and the poles of the differenced output."""
    changes = [np.r_[np.nan, np.diff(span)] for span in record.y]
    other_poles = np.linspace(0.2, 0.8, order - 1)
    if order > 1 and any(np.isfinite(span).any() for span in changes):
        whiteners = [Whitener(Disturbance(), np.isfinite(span)) for span in changes]
        other_poles = find_stable_poles([record._replace(y=changes, whiteners=whiteners)], order - 1)
    return np.r_[1 + 0j, 0.9999 * other_poles]
