"""The disturbance model of the prediction-error method, and the filter that whitens residuals under it.

The residual of a free run is modelled as an autoregression plus white measurement noise. That covers a random
walk, a load that passes through the plant's lags, and plain white noise. The autoregression turns the
residual into a moving average with a banded covariance, whose Cholesky factor gives the exact innovations
(Ansley, 1979), also where rows are missing.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.linalg import lapack

MAX_ORDER = 4
# A reflection coefficient of 1 is a random walk, which has no stationary variance to start from.
_MAX_REFLECTION = 0.9995
# Bounds of the measurement variance over the driving variance. A missing row gets _MISSING_RATIO, far above
# them, but low enough that the factorisation keeps five digits.
_RATIO_BOUNDS = (1e-4, 1e5)
_MISSING_RATIO = 1e10
# A disturbance whose power at frequency 0 is below this multiple of that at the cutoff counts as white.
_MIN_SLOW_EXCESS = 3.0
_MIN_CUTOFF = 2 * (1 - _MAX_REFLECTION)  # a slower drift cannot be represented
# After a longer gap the filter restarts: the variance across the gap would approach _MISSING_RATIO.
_MAX_BRIDGED_ROWS = 20
_DICKEY_FULLER_CRITICAL_VALUE = 20.7  # of rows * (1 - root) at 1%, with a constant
_MAX_ESTIMATION_ROWS = 4000
_ROWS_PER_PARAMETER = 8
_MIN_VARIANCE = 1e-20  # of standardised outputs: anything smaller is rounding error


@dataclasses.dataclass(frozen=True)
class Disturbance:
    """The disturbance on one output. The default is white noise.

    Attributes:
        reflections: The partial autocorrelations of the autoregression, which is stable for any in (-1, 1).
        noise_ratio: The variance of the measurement noise over the variance that drives the autoregression.
    """

    reflections: tuple[float, ...] = ()
    noise_ratio: float = 0.0

    @property
    def order(self) -> int:
        """The order of the autoregression."""
        return len(self.reflections)

    def flatten_above(self, cutoff: float) -> "Disturbance":
        """Keep the spectrum below `cutoff`, in radians per row, and make it flat above.

        The result is a first-order drift plus white noise, with the same ratio between its spectrum at 0 and
        at the cutoff.
        """
        error_filter = self.compute_predictors()[0][-1]
        static_power, cutoff_power = np.abs(np.polyval(error_filter, np.exp([0, 1j * cutoff]))) ** -2.0
        excess = static_power / max(cutoff_power, self.noise_ratio)
        if excess < _MIN_SLOW_EXCESS or cutoff < _MIN_CUTOFF:
            return Disturbance()
        if cutoff_power < self.noise_ratio:
            return self
        return Disturbance((min(1 - cutoff / excess**0.5, _MAX_REFLECTION),), cutoff**-2.0)

    def assume_random_walk(self, row_count: int) -> "Disturbance":
        """Move the slowest root to 1 unless a Dickey-Fuller test rejects that. Its estimate is biased low."""
        roots = np.roots(self.compute_predictors()[0][-1])
        if row_count * np.abs(1 - roots).min(initial=np.inf) > _DICKEY_FULLER_CRITICAL_VALUE:
            return self
        return Disturbance((_MAX_REFLECTION, *self.reflections[1:]), self.noise_ratio)

    def compute_predictors(self) -> tuple[np.ndarray, np.ndarray]:
        """Run Levinson's recursion.

        Returns:
            In row k, the error filter [1, -a1, ..., -ak] that predicts from k earlier values; and the
            variance of each row's error over the driving variance.
        """
        filters = np.zeros((self.order + 1, self.order + 1))
        filters[:, 0] = 1
        for k, reflection in enumerate(self.reflections, 1):
            filters[k, 1 : k + 1] = filters[k - 1, 1 : k + 1] - reflection * filters[k - 1, k - 1 :: -1]
        shrinkage = np.append(1 - np.square(self.reflections), 1.0)
        return filters, 1 / np.cumprod(shrinkage[::-1])[::-1]

    def compute_correlations(self) -> np.ndarray:
        """Compute the correlation matrix of `order` successive values of the autoregression."""
        filters, variances = self.compute_predictors()
        lower = np.array([np.roll(row[::-1], k + 1) for k, row in enumerate(filters)])[:-1, :-1]
        factor = np.linalg.solve(lower, np.diag(np.sqrt(variances[:-1] / variances[0])))
        return factor @ factor.T


RANDOM_WALK = Disturbance((_MAX_REFLECTION,), 1.0)


class Whitener:
    """The linear map from residuals to their innovations, for one pattern of measured rows.

    The innovations have one variance, and the map has determinant 1, so their mean square is a monotone
    function of the likelihood and can be compared between disturbance models.

    Args:
        disturbance: The model of the residuals.
        measured: (T,) which rows hold a residual.
        restarts: The rows that are independent of all earlier ones, such as the starts of experiments.
    """

    def __init__(self, disturbance: Disturbance, measured: np.ndarray, restarts: Sequence[int] = ()) -> None:
        self.measured, self._order = measured, disturbance.order if measured.any() else 0
        self.driving_fraction = 1.0  # the driving variance over the variance of the innovations
        if not self._order:
            return
        order, row_count = self._order, len(measured)
        filters, variances = disturbance.compute_predictors()
        ages = np.minimum(_count_rows_since_restart(measured, restarts), order)
        self._filters = (filters / np.sqrt(variances)[:, None]).T[:, ages]
        noise = np.where(measured, disturbance.noise_ratio, _MISSING_RATIO)
        band = np.zeros((order + 1, row_count), order="F")
        band[0] = 1
        for lag in range(min(order + 1, row_count)):
            weighted = self._filters[lag, lag:] * noise[: row_count - lag]
            for offset in range(lag + 1):
                columns = slice(lag - offset, row_count - offset)
                band[offset, columns] += weighted * self._filters[lag - offset, columns]
        factor = lapack.dpbtrf(band, lower=True, overwrite_ab=True)[0]
        diagonal = factor[0].copy()
        scale = np.exp(np.log(diagonal / self._filters[0])[measured].mean())
        self._factor, self._gains = np.asfortranarray(factor / diagonal), measured * scale / diagonal
        self.driving_fraction = float(scale**-2)

    @property
    def is_colored(self) -> bool:
        """Whether the map differs from the identity."""
        return self._order > 0

    def apply(self, columns: np.ndarray) -> np.ndarray:
        """Whiten (T,) or (T, columns). Rows that are not measured are ignored, and return zero."""
        masked = np.zeros(columns.T.shape)
        np.copyto(masked, columns.T, where=self.measured)
        if not self._order:
            return masked.T
        filtered = masked * self._filters[0]
        for lag in range(1, self._order + 1):
            filtered[..., lag:] += masked[..., :-lag] * self._filters[lag, lag:]
        solved = lapack.dtbtrs(self._factor, filtered.T, uplo="L", diag="U", overwrite_b=True)[0]
        return (solved.T * self._gains).T


def _count_rows_since_restart(measured: np.ndarray, restarts: Sequence[int]) -> np.ndarray:
    rows = np.arange(len(measured))
    previous = np.maximum.accumulate(np.where(measured, rows, -_MAX_BRIDGED_ROWS - 2))
    is_start = np.r_[True, (rows - previous)[:-1] > _MAX_BRIDGED_ROWS]
    is_start[list(restarts)] = True
    return rows - np.maximum.accumulate(np.where(is_start, rows, 0))


def build_tile_whitener(
    disturbances: Sequence[Disturbance], steps: np.ndarray, missing: np.ndarray
) -> Callable[[Any], np.ndarray]:
    """Build the trainer's weighting of one tile (steps, lanes, outputs), whose lanes are independent."""
    step_count, lane_count, _ = missing.shape
    # The trainer skips steps without a target. Every gap above _MAX_BRIDGED_ROWS acts alike.
    positions = np.cumsum(np.minimum(np.diff(steps, prepend=steps[0]), _MAX_BRIDGED_ROWS + 2))
    length = positions[-1] + 1
    rows = slice(None) if length == step_count else positions
    measured = np.zeros((len(disturbances), lane_count, length), bool)
    measured[..., rows] = ~missing.T
    whiteners = [
        Whitener(disturbance, mask.ravel(), range(0, mask.size, length))
        for disturbance, mask in zip(disturbances, measured, strict=True)
    ]

    def whiten(values: Any) -> np.ndarray:
        columns = np.asarray(values).reshape(*missing.shape, -1)
        result = np.empty_like(columns)
        for j, whitener in enumerate(whiteners):
            padded = np.zeros((lane_count, length, columns.shape[-1]))
            padded[:, rows] = columns[:, :, j].swapaxes(0, 1)
            whitened = whitener.apply(padded.reshape(lane_count * length, -1))
            result[:, :, j] = whitened.reshape(padded.shape)[:, rows].swapaxes(0, 1)
        return result.reshape(values.shape)

    return whiten


def estimate_disturbance(segments: Sequence[np.ndarray]) -> Disturbance:
    """Fit a disturbance model by maximum likelihood, with the order chosen by Schwarz's criterion.

    Args:
        segments: Independent segments of one output's residuals, with NaN where rows are missing.
    """
    from scipy.optimize import least_squares  # slow to import, and not needed to run a saved model

    residuals, restarts = join_segments(segments)
    measured = np.isfinite(residuals)
    count = int(measured.sum())
    variance = float(np.mean(residuals[measured] ** 2)) if count else 0.0
    if not _MIN_VARIANCE < variance < np.inf:
        return Disturbance()
    residuals = residuals / np.sqrt(variance)

    def build_disturbance(parameters: np.ndarray) -> Disturbance:
        low, high = np.log(_RATIO_BOUNDS)
        ratio = np.exp((high + low) / 2 + (high - low) / 2 * np.sin(parameters[0]))
        return Disturbance(tuple((_MAX_REFLECTION * np.tanh(parameters[1:])).tolist()), float(ratio))

    def whiten(parameters: np.ndarray) -> np.ndarray:
        return Whitener(build_disturbance(parameters), measured, restarts).apply(residuals)

    best, best_score, starts = Disturbance(), 0.0, [np.array([-0.3, 0.5]), np.array([0.2, 2.5])]
    for order in range(1, min(MAX_ORDER, count // _ROWS_PER_PARAMETER - 1) + 1):
        results = [
            least_squares(whiten, start, method="lm", ftol=0.1 / count, x_scale=1.0, max_nfev=12 * order + 24)
            for start in starts
        ]
        result = min(results, key=lambda result: result.cost)
        score = count * np.log(2 * result.cost / count + _MIN_VARIANCE) + (order + 1) * np.log(count)
        if score < best_score:
            best, best_score = build_disturbance(result.x), score
        elif order > max(best.order, 1):
            break
        # The next order starts with a zero reflection, and from a smoother model with more measurement noise.
        starts = [np.r_[max(result.x[0], -0.5), result.x[1:], 0.0], np.r_[0.2, result.x[1:], (-1) ** order]]
    return best


def join_segments(segments: Sequence[np.ndarray]) -> tuple[np.ndarray, list[int]]:
    """Concatenate about _MAX_ESTIMATION_ROWS rows from all over the segments, and list their start rows."""
    length = _MAX_ESTIMATION_ROWS // 2
    pieces = [
        segment[start : start + length] for segment in segments for start in range(0, len(segment), length)
    ]
    pieces = [piece for piece in pieces if np.isfinite(piece).any()] or [np.full(1, np.nan)]
    pieces = pieces[:: 1 + sum(map(len, pieces)) // (_MAX_ESTIMATION_ROWS + 1)]
    return np.concatenate(pieces), np.cumsum([0, *map(len, pieces[:-1])]).tolist()
