"""The public functions of an exported Python model. `export` copies this source and defines the constants."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from discrete.identification.gaps import hold_inputs
from discrete.identification.runtime import (
    ModelArrays,
    Run,
    compute_output,
    prune_hypotheses,
    select_columns,
    simulate_row,
    standardize_signal,
)

INPUTS: list[str] = []
OUTPUTS: list[str] = []
LAG = 0
ARRAYS: ModelArrays = {}


def _validate_table(values: Any, names: Sequence[str], default_row_count: int = 0) -> np.ndarray:
    values = select_columns(values, names) if hasattr(values, "columns") else values
    rows = np.zeros((default_row_count, 0)) if values is None else np.asarray(values, dtype=float)
    rows = rows[:, None] if rows.ndim == 1 else rows
    if rows.ndim != 2 or rows.shape[1] != len(names):
        raise ValueError(f"expected an array with {len(names)} column(s); got shape {rows.shape}")
    return rows


def _continue_run(run: Run, u: np.ndarray) -> np.ndarray:
    """Simulate the rows of u after the first `run.rows`, without modifying the run."""
    state, (channels, delays) = prune_hypotheses(run.filter_state), ARRAYS["taps"].T
    x, profile = state.x[:, 0], state.profile
    outputs = np.empty((len(x), len(u) - run.rows, len(OUTPUTS)))
    for row in range(run.rows, len(u)):
        delayed_rows = standardize_signal(ARRAYS, "u", u[np.maximum(row - delays, 0)])
        taps = delayed_rows[np.arange(len(delays)), channels]
        x, profile, outputs[:, row - run.rows] = simulate_row(ARRAYS, x, profile, taps)
    return compute_output(ARRAYS, outputs)


def start(u_past: Any, y_past: Any) -> Run:
    """Return a run whose first `step(u, y=None)` predicts the row after these."""
    y, run = _validate_table(y_past, OUTPUTS), Run(ARRAYS, INPUTS, OUTPUTS)
    if len(y) < LAG:
        raise ValueError(f"a run needs at least {LAG} measured row(s); got {len(y)}")
    for row in zip(hold_inputs(_validate_table(u_past, INPUTS, len(y)), y), y, strict=True):
        run.step(*row)
    return run


def forecast(y: Any, steps: int, u: Any = None) -> np.ndarray:
    """Return the `steps` values after the end of y. u has len(y) + steps rows."""
    u = hold_inputs(_validate_table(u, INPUTS, len(y) + steps), _validate_table(y, OUTPUTS))
    if len(u) != len(y) + steps or steps < 0 or not np.isfinite(u).all():
        raise ValueError(f"u must be finite, and cover the {len(y)} measured rows and {max(steps, 0)} more")
    result = _continue_run(start(u[: len(y)], y), u)
    return result[:, 0] if np.ndim(y) == 1 else result


def simulate(u: Any, y0: Any) -> np.ndarray:
    """Return the free run for every row of u, starting with the measured rows y0."""
    measured, run = _validate_table(y0, OUTPUTS), Run(ARRAYS)
    u = hold_inputs(_validate_table(u, INPUTS), measured)
    remainder = forecast(measured, len(u) - len(measured), u)
    predicted = np.reshape([run.step(*row) for row in zip(u, measured, strict=False)], measured.shape)
    result = np.concatenate([np.where(np.isnan(measured), predicted, measured), remainder])
    return result[:, 0] if np.ndim(y0) == 1 else result


def predict(u: Any, y: Any, horizon: int = 1) -> np.ndarray:
    """Predict row t from the measurements up to row t - horizon, or NaN if those are fewer than LAG."""
    if horizon < 1:
        raise ValueError(f"horizon must be at least 1; got {horizon}")
    u, measured, run = _validate_table(u, INPUTS, len(y)), _validate_table(y, OUTPUTS), Run(ARRAYS)
    if len(u) != len(y):
        raise ValueError(f"u and y must have the same rows; got {len(u)} and {len(y)}")
    u, result = hold_inputs(u, measured), np.full(measured.shape, np.nan)
    for row in range(len(y) - horizon):
        if np.isnan(u[row]).any():  # a long gap splits the experiment
            run = Run(ARRAYS)
            continue
        run.step(u[row], measured[row])
        if run.rows >= LAG and not np.isnan(u[row : row + horizon + 1]).any():
            result[row + horizon] = _continue_run(run, u[row + 1 - run.rows : row + 1 + horizon])[-1]
    return result[:, 0] if np.ndim(y) == 1 else result
