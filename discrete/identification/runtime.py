"""The equations of a fitted model for one row, and `Run`, which applies them to a stream.

This module imports only NumPy, so that `export` can copy it. Pass `xp=jax.numpy` to trace a function.

`arrays` holds the stacked weights of all member networks. In standardised units each member computes

    [preactivation; linear part] = x @ from_state + taps @ from_input + bias
    [next x; y] = linear part + tanh(preactivation) @ from_hidden

An extended Kalman filter corrects x with measurements. It starts from several initial states, and after
`arrays["settling"]` rows keeps only the most likely one.

The model's output m is an M-estimate (Huber, 1964) of the location of the members' outputs: it minimises
sum(sqrt(1 + ((y - m) / smoothing_scale)^2)). That loss is smooth and strictly convex, so dm/du is a weighted
mean of the members' derivatives. Its slope is bounded, so a minority of diverged members has a bounded
effect. A scale of 0 gives the median.

A seasonal time series has a profile of `arrays["period"]` values, and the networks model the deviation from
it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from discrete.identification.gaps import MAX_HELD_ROWS

ModelArrays = dict[str, Any]

MIN_INNOVATION_VARIANCE = 1e-14  # prevents division by zero for a noise-free model
MAX_COVARIANCE_NORM = 1e6  # keeps the covariance of an unstable model finite without measurements
MAX_CURVATURE_VARIANCE = 0.25  # of the linearisation error of one tanh unit, whose output is bounded
LIKELIHOOD_DEGREES_OF_FREEDOM = 4  # Student's t, so that one outlier does not reject an initial state
# The relative increase of each variance that keeps a float32 covariance positive after a precise measurement.
# On 14 models, free runs then stayed within 2e-4 standard deviations of float64, against 800 without it.
_FLOAT32_INFLATION = 1e-6
LOCATION_NEWTON_STEPS = 6  # from the median; 5 reached 2e-12 of the scale on each of 11 fitted ensembles
LOCATION_DAMPING = 1e-6  # bounds the Newton step where no member is near, and the loss is flat to rounding
MAX_MEMBER_DEVIATION = 1e9  # in units of the scale: the loss is linear there, and float32 can square it


class FilterState(NamedTuple):
    """The state of the Kalman filters, with one hypothesis for each remaining initial state.

    Attributes:
        x: Shape (members, hypotheses, states).
        covariance: Shape (members, hypotheses, states, states).
        cost: Twice the negative log-likelihood of each hypothesis, of shape (members, hypotheses).
        profile: The seasonal profile from the next row on, of shape (period, outputs).
        counts: The number of measurements in each value of `profile`.
    """

    x: Any
    covariance: Any
    cost: Any
    profile: Any
    counts: Any


def advance_state(arrays: ModelArrays, x: Any, taps: Any, xp: Any = np) -> tuple[Any, Any]:
    """Return [next x; y] and the hidden activations, for x (members, K, states) and taps (K or 1, taps)."""
    total = x @ arrays["from_state"] + taps[None] @ arrays["from_input"] + arrays["bias"]
    unit_count = arrays["from_hidden"].shape[1]
    hidden = xp.tanh(total[..., :unit_count])
    return total[..., unit_count:] + hidden @ arrays["from_hidden"], hidden


def compute_jacobian(arrays: ModelArrays, source: str, hidden: Any) -> Any:
    """Return d[next x; y]/d(source) as (members, K, sources, states + outputs), for a key "from_..."."""
    weights, unit_count = arrays[source][:, None], hidden.shape[-1]
    scaled = weights[..., :unit_count] * (1 - hidden**2)[:, :, None]
    return weights[..., unit_count:] + scaled @ arrays["from_hidden"][:, None]


def combine_members(arrays: ModelArrays, outputs: Any, xp: Any = np) -> Any:
    """Reduce standardised outputs (members, ..., outputs) to their robust location. NaN counts as +inf."""
    ordered, count, scale = xp.sort(outputs, axis=0), len(outputs), arrays["smoothing_scale"]
    median = (ordered[(count - 1) // 2] + ordered[count // 2]) / 2
    if count <= 2:  # by symmetry the location is the median
        return median
    with np.errstate(all="ignore"):
        deviations = (outputs - median) / xp.where(scale > 0, scale, 1)
    deviations = xp.maximum(xp.fmin(deviations, MAX_MEMBER_DEVIATION), -MAX_MEMBER_DEVIATION)
    offset = 0.0
    for _ in range(LOCATION_NEWTON_STEPS):
        residuals = deviations - offset
        squares = 1 + residuals * residuals
        weights = 1 / xp.sqrt(squares)
        offset += (residuals * weights).sum(axis=0) / ((weights / squares).sum(axis=0) + LOCATION_DAMPING)
    return median + scale * offset


def compute_output(arrays: ModelArrays, outputs: Any, xp: Any = np) -> Any:
    """Combine standardised outputs (members, ..., outputs), and convert the result to physical units."""
    return combine_members(arrays, outputs, xp) * arrays["y_scale"] + arrays["y_mean"]


def standardize_signal(arrays: ModelArrays, name: str, values: Any) -> Any:
    """Convert the signal `name`, "u" or "y", from physical units to those of the networks."""
    return (values - arrays[f"{name}_mean"]) / arrays[f"{name}_scale"]


def update_profile(
    gain: Any, baseline: Any, count: Any, y: Any, predicted: Any, xp: Any = np
) -> tuple[Any, Any]:
    """Return a profile value one period later, and the number of measurements in it.

    The value is their mean until `gain` exceeds 1 / count. Where y is NaN, the predicted deviation is used.
    """
    is_measured = xp.isfinite(y)
    count = xp.where(is_measured, count + 1, count)
    change = xp.maximum(gain, 1 / xp.maximum(count, 1)) * (y - baseline)
    return baseline + xp.where(is_measured, change, gain * predicted), count


def add_season(arrays: ModelArrays, deviations: Any, baseline: Any, xp: Any = np) -> tuple[Any, Any]:
    """Return the members' outputs in a free run, and the profile's `baseline` one period later."""
    return deviations + baseline, baseline + arrays["season_gain"] * combine_members(arrays, deviations, xp)


def simulate_row(arrays: ModelArrays, x: Any, profile: Any, taps: Any, xp: Any = np) -> tuple[Any, Any, Any]:
    """Return the next x (members, states) and profile of a free run, and the outputs (members, outputs)."""
    result = advance_state(arrays, x[:, None], taps[None], xp)[0][:, 0]
    x, outputs = result[:, : x.shape[1]], result[:, x.shape[1] :]
    if len(profile):
        outputs, baseline = add_season(arrays, outputs, profile[0], xp)
        profile = xp.vstack([profile[1:], baseline])
    return x, profile, outputs


def initialize_filter(arrays: ModelArrays) -> FilterState:
    """Return the filter's state before the first row."""
    x = arrays["guesses"]
    covariance = np.repeat(arrays["spread"][:, None], x.shape[1], axis=1)
    profile = np.zeros((arrays["period"], arrays["from_hidden"].shape[-1] - x.shape[-1]))
    return FilterState(x, covariance, np.zeros(x.shape[:2]), profile, profile)


def _select_most_likely(values: Any, cost: Any) -> Any:
    if cost.shape[1] == 1:
        return values
    return values[np.arange(len(cost))[:, None], cost.argmin(axis=1)[:, None]]


def prune_hypotheses(state: FilterState) -> FilterState:
    """Keep only the most likely hypothesis of each member."""
    x, covariance, cost = (_select_most_likely(values, state.cost) for values in state[:3])
    return FilterState(x, covariance, cost, state.profile, state.counts)


def _predict_moments(arrays: ModelArrays, state: FilterState, taps: Any, is_unknown: Any, xp: Any) -> Any:
    """Return the mean and the covariance of [next x; y]."""
    mean, hidden = advance_state(arrays, state.x, taps[None], xp)
    jacobian = compute_jacobian(arrays, "from_state", hidden)
    covariance = jacobian.mT @ state.covariance @ jacobian + arrays["noise"][:, None]
    # While x is uncertain, the curvature of tanh adds an error that the Jacobian omits.
    incoming, outgoing = arrays["from_state"][:, None, :, : hidden.shape[-1]], arrays["from_hidden"][:, None]
    squared_variance = (incoming * (state.covariance @ incoming)).sum(axis=-2) ** 2
    curvature_variance = MAX_CURVATURE_VARIANCE * squared_variance / (1 + squared_variance)
    covariance += (outgoing.mT * curvature_variance[:, :, None]) @ outgoing
    if is_unknown is not None:
        jacobian = xp.where(is_unknown[:, None], compute_jacobian(arrays, "from_input", hidden), 0)
        covariance += jacobian.mT @ jacobian
    if covariance.dtype == np.float32:
        covariance += _FLOAT32_INFLATION * covariance * xp.eye(mean.shape[-1], dtype=np.float32)
    return mean, covariance


def filter_row(
    arrays: ModelArrays, state: FilterState, taps: Any, y: Any, is_unknown: Any = None, xp: Any = np
) -> tuple[FilterState, Any]:
    """Return the filter's next state, and the predictions (members, outputs) that were made without y.

    NaN in y makes no correction. `is_unknown` marks the taps that lie before the first row.
    """
    state_count, profile, counts = state.x.shape[-1], state.profile, state.counts
    mean, covariance = _predict_moments(arrays, state, taps, is_unknown, xp)
    outputs = _select_most_likely(mean, state.cost)[:, 0, state_count:]
    if len(profile):
        predicted = combine_members(arrays, outputs, xp)
        baseline, count = update_profile(arrays["season_gain"], profile[0], counts[0], y, predicted, xp)
        outputs, y = outputs + profile[0], xp.where(counts[0] > 0, y - profile[0], xp.nan)
        profile, counts = xp.vstack([profile[1:], baseline]), xp.vstack([counts[1:], count])
    cost, degrees = state.cost, LIKELIHOOD_DEGREES_OF_FREEDOM
    for index in range(state_count, mean.shape[-1]):
        is_measured = xp.isfinite(y[index - state_count])
        weight = xp.where(is_measured, 1.0, 0.0)
        innovation = xp.where(is_measured, y[index - state_count] - mean[..., index], 0)
        variance = xp.abs(covariance[..., index, index]) + MIN_INNOVATION_VARIANCE
        gain = weight * covariance[..., index] / variance[..., None]
        mean = mean + gain * innovation[..., None]
        covariance = covariance - gain[..., None] * covariance[..., None, index, :]
        log_density = xp.log(variance) + (degrees + 1) * xp.log1p(innovation**2 / (degrees * variance))
        cost = cost + weight * log_density
    covariance = (covariance + covariance.mT)[..., :state_count, :state_count] / 2
    norm = xp.abs(covariance).sum(axis=(-2, -1), keepdims=True)
    covariance = covariance * (MAX_COVARIANCE_NORM / xp.maximum(norm, MAX_COVARIANCE_NORM))
    return FilterState(mean[..., :state_count], covariance, xp.fmin(cost, xp.inf), profile, counts), outputs


class Run:
    """A model that advances one sample at a time. `Model.start` creates it.

    Attributes:
        arrays: The model's arrays.
        rows: The number of rows processed so far.
        filter_state: The Kalman filters' state, in standardised units.
        input_history: The latest standardised inputs, newest first, of shape (largest delay + 1, inputs).
    """

    def __init__(
        self, arrays: ModelArrays, input_names: Sequence[str] = (), output_names: Sequence[str] = ()
    ) -> None:
        self.arrays, self._input_names, self._output_names = arrays, input_names, output_names
        self._channels, self._delays = arrays["taps"].T
        self._held_row_counts = np.zeros(len(arrays["u_mean"]), int)
        self.rows = 0
        self.filter_state = initialize_filter(arrays)
        self.input_history = np.zeros((self._delays.max(initial=0) + 1, len(arrays["u_mean"])))

    def step(self, u: Any = None, y: Any = None) -> Any:
        """Advance by one row.

        Args:
            u: The row's inputs (inputs,), or None for a time series. NaN holds the last value, for up to 10
                rows.
            y: The row's measurements (outputs,), if any. They correct only the later rows.

        Returns:
            The prediction for this row: a number for one output, otherwise an array (outputs,).

        Raises:
            ValueError: If `u` or `y` has the wrong size or is infinite, or an input cannot be held.
        """
        arrays, output_count = self.arrays, len(self.arrays["y_mean"])
        u, y = select_columns(u, self._input_names), select_columns(y, self._output_names)
        u = _validate_row("u", [] if u is None else u, len(arrays["u_mean"]))
        y = np.full(output_count, np.nan) if y is None else _validate_row("y", y, output_count)
        held_counts = np.where(np.isnan(u), self._held_row_counts + 1, 0)
        if np.isinf(u).any() or np.isinf(y).any() or (held_counts > MAX_HELD_ROWS * (self.rows > 0)).any():
            raise ValueError(
                f"u and y must be finite or NaN, and u may be NaN in at most {MAX_HELD_ROWS} rows after a "
                f"value; got u = {u}, y = {y}"
            )
        self._held_row_counts = held_counts
        u = np.where(held_counts, self.input_history[0], standardize_signal(arrays, "u", u))
        output = compute_output(arrays, self.process_row(u, standardize_signal(arrays, "y", y)))
        return float(output[0]) if output_count == 1 else output

    def process_row(self, u: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Advance by one standardised row without validation, and return the outputs (members, outputs)."""
        self.input_history[1:] = self.input_history[:-1] if self.rows else u
        self.input_history[0] = u
        taps = self.input_history[self._delays, self._channels]
        is_unknown = self._delays > self.rows if self.rows < len(self.input_history) - 1 else None
        with np.errstate(all="ignore"):
            self.filter_state, outputs = filter_row(self.arrays, self.filter_state, taps, y, is_unknown)
        self.rows += 1
        if self.rows == self.arrays["settling"]:
            self.filter_state = prune_hypotheses(self.filter_state)
        return outputs

    def copy(self) -> "Run":
        """Copy the run, as `copy.copy(run)` does too.

        Returns:
            A run in the same state. Steps of either run do not affect the other.
        """
        duplicate = object.__new__(type(self))
        # A step replaces every other attribute, and modifies only this one in place.
        vars(duplicate).update(vars(self), input_history=self.input_history.copy())
        return duplicate

    __copy__ = copy

    def __repr__(self) -> str:
        return f"Run(rows={self.rows})"


def select_columns(value: Any, names: Sequence[str]) -> Any:
    """Return the columns `names` of a table, row or dict. Unmatched columns are read by position."""
    if not hasattr(value, "keys") or not names:
        return value
    keys = list(value.keys())
    indices = find_columns(keys, names, allow_positional=not isinstance(value, dict))
    return value if indices is None else np.stack([value[keys[index]] for index in indices], axis=-1)


def find_columns(
    keys: Sequence[Any], names: Sequence[str], allow_positional: bool = True
) -> list[int] | None:
    """Return the index of each name in `keys`, ignoring case if necessary, or None to read by position."""
    for normalize in (str, lambda name: str(name).casefold()):
        actual, expected = list(map(normalize, keys)), list(map(normalize, names))
        if all(actual.count(name) == 1 for name in expected) and len(set(expected)) == len(expected):
            return [actual.index(name) for name in expected]
    is_misplaced = any(key != name and key in expected for key, name in zip(actual, expected, strict=False))
    if is_misplaced or not allow_positional:
        raise ValueError(f"expected the columns {list(names)}; got {list(map(str, keys))}")
    return None


def _validate_row(name: str, value: Any, width: int) -> np.ndarray:
    row = np.asarray(value, dtype=float).ravel()
    if len(row) != width:
        raise ValueError(f"{name} must be one sample of {width} number(s); got {len(row)}")
    return row
