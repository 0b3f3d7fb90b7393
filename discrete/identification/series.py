"""Time series without inputs: the order of an autoregression, and the forecasts that score a model."""

import numpy as np

from discrete.identification.dataset import Dataset
from discrete.identification.linear import fit_autoregression
from discrete.identification.structures import Structure

MAX_LAG = 20
SERIES_HORIZON = 8  # a time series has no free run, so forecasts of this many rows are scored


def select_autoregressive_order(data: Dataset) -> int:
    """Select the number of lags by the criterion of Hannan and Quinn (1979).

    Raises:
        ValueError: If hardly any two successive rows are measured.
    """
    p, scores = data.output_count, []
    max_order = int(np.clip(min(data.row_count / (5 * p), data.max_span_length / 3), 1, MAX_LAG))
    history, y = data.get_output_lags(max_order), np.concatenate(data.get_targets())
    min_rows = np.isfinite(y).all(axis=1).sum() / 5
    while max_order > 1 and np.isfinite(np.c_[y, history]).all(axis=1).sum() < max(
        4 * max_order * p, min_rows
    ):
        max_order, history = max_order - 1, history[:, :-p]
    complete = np.isfinite(np.c_[y, history]).all(axis=1)
    history, y = history[complete], y[complete]
    if len(y) < 4:
        raise ValueError("a time series needs measurements in successive rows, and y has too few such pairs")
    for order in range(1, max_order + 1):
        lags = history[:, : order * p]
        errors = y - np.c_[lags, np.ones(len(y))] @ fit_autoregression(lags, lags[:, :0], y).T
        penalty = 2 * np.log(np.log(len(y))) * order * p / len(y)
        scores.append(np.log(np.mean(errors**2, axis=0) + 1e-14).mean() + penalty)
    return int(np.argmin(scores)) + 1


def fit_unit_root(history: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Fit the weights for [history; 1] of an autoregression whose lags sum to 1, with no constant."""
    p = y.shape[1]
    latest, repeated = history[:, :p], np.tile(np.eye(p), history.shape[1] // p - 1)
    # The constant is fitted so that a spurious trend does not bias the lags, and is then dropped.
    difference_weights = fit_autoregression(history[:, p:] - latest @ repeated, history[:, :0], y - latest)[
        :, :-1
    ]
    return np.c_[np.eye(p) - difference_weights @ repeated.T, difference_weights, np.zeros(p)]


def chain_forecasts(data: Dataset, structure: Structure, weights: np.ndarray) -> list[np.ndarray]:
    """Cover each span with forecasts of SERIES_HORIZON rows.

    A missing value before a forecast is replaced by its own prediction. The result is NaN in the rows that no
    complete window of measurements precedes, where a forecast would start from imputed values.
    """
    inner, outer = structure.split(weights)
    delays, depth = np.array(structure.feedback), structure.feedback[-1]
    runs = []
    for k, start, stop in data.spans:
        # One more window before each origin, from which missing values are predicted.
        y = np.pad(data.y[k], ((2 * depth, 0), (0, 0)), constant_values=np.nan)
        first = max(start, int(np.isfinite(data.y[k]).all(axis=1).argmax()) + depth)
        origins = np.arange(first, stop, SERIES_HORIZON)
        windows = y[origins[:, None] + np.arange(2 * depth)]
        windows = np.pad(windows, ((0, 0), (0, SERIES_HORIZON), (0, 0)), constant_values=np.nan)
        windows[:, :depth] = np.nan_to_num(windows[:, :depth])
        for row in range(depth, windows.shape[1]):
            if (missing := np.isnan(windows[:, row])).any():
                z = np.c_[windows[:, row - delays].reshape(len(origins), -1), np.ones(len(origins))]
                windows[:, row] = np.where(missing, np.c_[z, np.tanh(z @ inner.T)] @ outer.T, windows[:, row])
        forecasts = windows[:, 2 * depth :].reshape(-1, structure.outputs)
        runs.append(np.pad(forecasts, ((first - start, 0), (0, 0)), constant_values=np.nan)[: stop - start])
    return runs
