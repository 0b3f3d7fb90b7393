"""Detection of closed loops, and of plants that are unstable without their controller.

A controller's output in row t depends on y[t]. A model with a direct term can then fit the inverse of the
controller, and predicts the log better than the plant does. So under feedback an input acts after one row.
"""

from typing import NamedTuple

import numpy as np

from discrete.identification.dataset import Dataset
from discrete.identification.linear import solve_least_squares

_MAX_LAGS = 10
_ROWS_PER_REGRESSOR = 6
_MIN_ROWS = 60
_ROBUST_ITERATIONS = 10
_MIN_COMPLETE_FRACTION = 0.3  # of the rows; lags are dropped until missing outputs leave this many
# An input that its own lags predict to this variance, such as a sum of sinusoids, has no innovation.
_MIN_INNOVATION_VARIANCE = 1e-9
# The thresholds lie between the values of simulated open and closed loops; tests hold examples of both.
_MIN_REACTION = 0.05  # the fraction of an input's innovation that past disturbances explain
_MIN_CHI_SQUARE = 30.0  # of that fraction, with 3 degrees of freedom for each output
_MAX_LAW_ERROR = 0.6  # the median error of a control law, over that of the input's own autoregression
_MIN_SPARSITY = 4.0  # its RMS error over its median error, which is 1.5 for Gaussian noise
_MAX_LAW_DEPARTURE = 0.9  # the squared distance between both residuals, over the autoregression's
# A drifting input's changes: their lag-1 autocorrelation, and their variance over the input's.
_MAX_CHANGE_CORRELATION, _MAX_CHANGE_VARIANCE = 0.8, 0.2
_MAX_PID_ERROR = 0.1  # the variance of an input's changes that a PID law may leave
# A controller's law holds up to rounding. The floor is for logs with a fixed number of significant digits.
_MAX_ROUNDING_RATIO, _MIN_PID_ERROR = 3.0, 1e-7
# An integrator or a random walk gives an estimated root within about 10 / rows of 1.
_MIN_GROWTH_IN_RECORD = 15.0


class Feedback(NamedTuple):
    """The input channels that depend on the outputs.

    Attributes:
        channels: The inputs that a controller sets.
        unexcited: Those among them whose setpoint is constant.
        ambiguous: Inputs that fit a PID law except that the output's noise does not reach them. A high-pass
            plant under a drifting input gives such a record, and so does a controller with its own sensor.
    """

    channels: list[int]
    unexcited: list[int]
    ambiguous: list[int]


class _LaggedRows(NamedTuple):
    """The complete rows of a record, with the lags of each signal. `u_lags` ends with a column of ones."""

    u: np.ndarray
    y: np.ndarray
    u_lags: np.ndarray
    y_lags: np.ndarray


def _build_lags(data: Dataset, channels: list[int], max_lags: int) -> _LaggedRows:
    """Build the regressors. Inputs get twice the lags, so that output lags add nothing on earlier inputs."""
    p = data.output_count
    lags = int(np.clip(data.row_count // (_ROWS_PER_REGRESSOR * (2 * len(channels) + 2 * p)), 1, max_lags))
    y = np.concatenate(data.get_targets())
    y_lags = data.get_output_lags(lags)
    while lags > 2 and np.isfinite(np.c_[y, y_lags]).all(axis=1).mean() < _MIN_COMPLETE_FRACTION:
        lags, y_lags = lags - 1, y_lags[:, :-p]
    u = np.concatenate(data.get_inputs(tuple((c, d) for d in range(2 * lags + 1) for c in channels)))
    ages = np.concatenate([np.arange(start, stop) for _, start, stop in data.spans])
    rows = np.isfinite(np.c_[y, y_lags]).all(axis=1) & (ages >= 2 * lags)
    u_lags = np.c_[u[rows, len(channels) :], np.ones(rows.sum())]
    return _LaggedRows(u[rows, : len(channels)], y[rows], u_lags, y_lags[rows])


def _regress_out(regressors: np.ndarray, target: np.ndarray) -> np.ndarray:
    return target - regressors @ solve_least_squares(regressors, target)


def _regress_out_robustly(regressors: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the residual of a regression under a Cauchy loss, by iterative reweighting."""
    weights = np.ones(len(target))
    for _ in range(_ROBUST_ITERATIONS):
        residual = target - regressors @ solve_least_squares(regressors * weights[:, None], target * weights)
        weights = (residual**2 + np.median(residual**2) + 1e-24) ** -0.5
    return residual


def detect_feedback(data: Dataset, channels: list[int]) -> Feedback:
    """Find the inputs among `channels` that react to an output."""
    lagged = _build_lags(data, channels, _MAX_LAGS)
    if len(lagged.y) < max(_MIN_ROWS, 2 * (lagged.u_lags.shape[1] + lagged.y_lags.shape[1])):
        return Feedback([], [], [])
    innovations = _regress_out(np.c_[lagged.u, lagged.u_lags, lagged.y_lags], lagged.y)
    result = Feedback([], [], [])
    for index, channel in enumerate(channels):
        pid_error = _compute_pid_error(lagged, index)
        if pid_error is not None and pid_error > _MAX_ROUNDING_RATIO:
            result.ambiguous.append(channel)
        elif pid_error is not None:
            result.channels.append(channel)
            result.unexcited.append(channel)
        elif _depends_on_innovations(lagged, index, innovations) or _has_sparse_control_error(lagged, index):
            result.channels.append(channel)
    return result


def is_continuously_varying(u: np.ndarray) -> bool:
    """Whether an input changes in most rows, as a continuous controller's output does."""
    return bool(np.mean(np.diff(u) != 0) > 0.5)


def _depends_on_innovations(lagged: _LaggedRows, index: int, innovations: np.ndarray) -> bool:
    """Test after Sims (1972): in an open loop, the innovations of y cannot predict a later input."""
    u = lagged.u[:, index]
    shifted = [np.pad(innovations, ((lag, 0), (0, 0)))[:-lag] for lag in (1, 2, 3)]
    before, after = (_regress_out(np.hstack([lagged.u_lags, *extra]), u).var() for extra in ([], shifted))
    reaction = 1 - after / before if before > _MIN_INNOVATION_VARIANCE else 0.0
    return bool(reaction > max(_MIN_REACTION, _MIN_CHI_SQUARE * innovations.shape[1] / len(u)))


def _has_sparse_control_error(lagged: _LaggedRows, index: int) -> bool:
    """Whether y explains the input's small changes and not its large ones, which are steps of the setpoint.

    A direct term of the plant would explain both alike.
    """
    u = lagged.u[:, index]
    if not is_continuously_varying(u):
        return False
    ar_residual = _regress_out_robustly(lagged.u_lags, u)
    law_residual = _regress_out_robustly(np.c_[lagged.u_lags, lagged.y_lags, lagged.y], u)
    median_error = np.median(np.abs(law_residual))
    return bool(
        median_error < _MAX_LAW_ERROR * np.median(np.abs(ar_residual))
        and law_residual.std() > _MIN_SPARSITY * median_error
        and np.sum((law_residual - ar_residual) ** 2) < _MAX_LAW_DEPARTURE * np.sum(ar_residual**2)
    )


def _compute_pid_error(lagged: _LaggedRows, index: int) -> float | None:
    """Regress a drifting input's increments on the last three outputs.

    Returns:
        The residual variance over that of the log's rounding errors, or None if no PID law fits.
    """
    u, changes = lagged.u[:, index], lagged.u[:, index] - lagged.u_lags[:, index]
    is_uncorrelated = changes[1:] @ changes[:-1] < _MAX_CHANGE_CORRELATION * changes @ changes
    is_sparse = changes.std() > _MIN_SPARSITY * np.median(np.abs(changes))
    if is_sparse or not (is_uncorrelated and changes.var() < _MAX_CHANGE_VARIANCE * u.var()):
        return None
    outputs = np.c_[lagged.y, lagged.y_lags[:, : 2 * lagged.y.shape[1]], np.ones(len(u))]
    gains = solve_least_squares(outputs, changes)
    error = (changes - outputs @ gains).var()
    if error >= _MAX_PID_ERROR * changes.var():
        return None
    resolutions = np.array([_get_resolution(column) for column in outputs.T[:-1]])
    rounding = (2 * _get_resolution(u) ** 2 + np.sum((gains[:-1] * resolutions) ** 2)) / 12
    return float(error / (rounding + _MIN_PID_ERROR * changes.var()))


def _get_resolution(signal: np.ndarray) -> float:
    """Return the smallest difference between two distinct values, or 0 for a constant."""
    values = np.unique(signal)
    return float(np.diff(values).min(initial=np.ptp(values)))


def find_unstable_pole(data: Dataset, channels: list[int], feedback: Feedback) -> float | None:
    """Return the modulus of an unstable pole that one-step models of three orders agree on, or None.

    The record stays bounded only under feedback, which does not affect a one-step regression.
    """
    if not feedback.channels:
        return None
    moduli, direct = [], ~np.isin(channels, feedback.channels)
    for max_lags in (3, 5, _MAX_LAGS):
        lagged = _build_lags(data, channels, max_lags)
        regressors, width = np.c_[lagged.y_lags, lagged.u_lags, lagged.u[:, direct]], lagged.y_lags.shape[1]
        if len(regressors) < max(_MIN_ROWS, 2 * regressors.shape[1]):
            return None
        # The ridge selects a small solution where noise-free lags are linearly dependent.
        coefficients = solve_least_squares(regressors, lagged.y, ridge=1e-10)[:width].T
        companion = np.vstack([coefficients, np.eye(width - data.output_count, width)])
        moduli.append(np.abs(np.linalg.eigvals(companion)).max())
    growth = np.array(moduli) - 1
    is_unstable = growth.min() > max(_MIN_GROWTH_IN_RECORD / len(regressors), growth.max() / 2)
    return float(moduli[-1]) if is_unstable else None
