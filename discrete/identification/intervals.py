"""Prediction intervals: the table of error quantiles, and its widening over time and in extrapolation."""

import dataclasses
from statistics import NormalDist

import numpy as np

# The grid of a model's quantile table, which is part of the saved format. The last row of the table is
# the free run, which a forecast reaches at FREE_RUN_HORIZON.
HORIZONS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
FREE_RUN_HORIZON = 2 * HORIZONS[-1]
LEVELS = np.linspace(0, 1, 201)

# The exponential average of recent squared errors, with the usual RiskMetrics factor for each row.
_FORGETTING_FACTOR, _AVERAGED_ROWS = 0.94, 128
_MAX_FACTOR = 1e6  # keeps the interval of an extreme input finite


@dataclasses.dataclass(frozen=True, eq=False)
class Widening:
    """The constants of the widening, which `calibration.estimate_widening` sets.

    Attributes:
        output_range: (2, outputs): the smallest and largest value in training, in physical units.
        powers: The error grows with these powers of the distance from the centre of the training range,
            once an input and once an output is outside it.
        memory: The model's dominant time constant, in rows.
        validated_rows: The length of a held-out block. An error accumulates for up to `memory` rows, and
            held-out blocks show only this many of them.
        drift: (outputs,): the standardised variance per row of a random walk in the output.
        drift_rows: The rows after which that variance stops growing.
    """

    output_range: np.ndarray
    powers: np.ndarray
    memory: float
    validated_rows: float
    drift: np.ndarray
    drift_rows: float

    @classmethod
    def build_neutral(cls, output_count: int) -> "Widening":
        """Build the widening that changes no interval."""
        bounds = np.repeat([[-1.0], [1.0]], output_count, axis=1)
        return cls(bounds, np.zeros(2), 1.0, 1.0, np.zeros(output_count), 0.0)

    def compute_accumulation(self, elapsed: np.ndarray) -> np.ndarray:
        """Compute the factor on the held-out error after `elapsed` rows of a free run."""
        return np.maximum(np.minimum(elapsed, self.memory) / self.validated_rows, 1)

    def widen_over_time(self, half_widths: np.ndarray, elapsed: np.ndarray, level: float) -> np.ndarray:
        """Widen standardised `half_widths` (T, outputs) for rows that are `elapsed` (T,) into a free run."""
        variance = np.outer(np.minimum(elapsed, self.drift_rows), self.drift)
        drift = NormalDist().inv_cdf((1 + level) / 2) * np.sqrt(variance)
        return np.hypot(half_widths * self.compute_accumulation(elapsed)[:, None], drift)

    def compute_extrapolation(
        self, prediction: np.ndarray, u: np.ndarray, input_range: np.ndarray
    ) -> np.ndarray:
        """Compute the factor (T, outputs) for rows whose prediction or recent input is outside its range."""
        factors = (1 + _compute_excess(prediction, self.output_range)) ** self.powers[1]
        if u.shape[1]:
            # An excursion of the input decays with the model's memory: a running maximum in the log domain.
            decay = np.arange(len(u)) / self.memory
            with np.errstate(divide="ignore"):
                logs = np.log(_compute_excess(u, input_range).max(axis=1)) + decay
            excess = np.exp(np.maximum.accumulate(logs) - decay)
            factors = np.maximum(factors, (1 + excess[:, None]) ** self.powers[0])
        return np.minimum(factors, _MAX_FACTOR)


def _compute_excess(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Compute the distance beyond `bounds` in half ranges. It is 0 for NaN and for a constant column."""
    half_range = (bounds[1] - bounds[0]) / 2
    distance = np.fmax(np.fmax(bounds[0] - values, values - bounds[1]), 0)
    return np.minimum(distance / np.where(half_range > 0, half_range, np.inf), _MAX_FACTOR)


def compute_adaptation(
    relative_errors: np.ndarray, quantiles: np.ndarray, level: float, horizon: int
) -> np.ndarray:
    """Compute the factor (T, outputs), at least 1, by which recent errors exceed the calibrated ones.

    Args:
        relative_errors: (T, outputs): each row's prediction error over its half-width, or NaN.
        quantiles: The model's table of half-widths.
        level: The probability of the half-widths.
        horizon: Row t uses the errors up to row t - horizon, as its prediction does.
    """
    rms = np.sqrt(np.mean(quantiles**2, axis=1, keepdims=True)).repeat(len(LEVELS), axis=1)
    half_width, expected = (interpolate_quantiles(q, level, np.array([horizon])) for q in (quantiles, rms))
    with np.errstate(all="ignore"):
        excess = np.nan_to_num(
            np.minimum(np.abs(relative_errors * half_width / expected), _MAX_FACTOR) ** 2 - 1
        )
    weights = (1 - _FORGETTING_FACTOR) * _FORGETTING_FACTOR ** np.arange(_AVERAGED_ROWS)
    averages = np.zeros(excess.shape)
    if (count := len(excess) - horizon) > 0:
        averages[horizon:] = np.column_stack([np.convolve(column, weights)[:count] for column in excess.T])
    return np.sqrt(1 + np.maximum(averages, 0))


def interpolate_quantiles(quantiles: np.ndarray, level: float, horizons: np.ndarray) -> np.ndarray:
    """Look up the standardised half-widths (T, outputs) at `horizons` (T,) in a model's table."""
    by_horizon = np.apply_along_axis(lambda sizes: np.interp(level, LEVELS, sizes), 1, quantiles)
    return np.stack(
        [np.interp(horizons, [*HORIZONS, FREE_RUN_HORIZON], column) for column in by_horizon.T], axis=-1
    )
