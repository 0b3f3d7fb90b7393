"""The runtime's arrays from trained networks: stacked weights, and the noise model of the Kalman filter.

A free run's error is rarely white, so the filter's state includes a disturbance model of each output after
the network's own state. `Noise` determines how an innovation is divided between the two.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from discrete.identification.disturbance import MAX_ORDER, Disturbance, Whitener, join_segments
from discrete.identification.runtime import ModelArrays
from discrete.identification.trials import Trial

_HYPOTHESIS_COUNT = 12  # initial states, taken from the training run, that the filter starts from
_SETTLING_ROWS = 50  # after the longest input delay; then only the most likely initial state is kept
_MIN_VARIANCE = 1e-16  # of standardised outputs: it keeps the filter's covariance positive
_MIN_INITIAL_VARIANCE = 1e-3  # for a state that was constant in training
_MIN_STEP_VARIANCE = 1e-12  # prevents division by zero for a constant run
_EXACT_PROCESS_VARIANCE = 1e-9  # lets noise-free measurements replace the state, even if the residual is zero
# The smoothing scale, in typical distances of a member from the median. On 11 fits, the held-out error
# relative to the median's had the geometric means 0.995, 0.994, 0.997 and 1.006 for 1, 2, 4 and 8.
_SMOOTHING_FACTOR = 2.0
_MIN_SMOOTHING_SCALE = 1e-6  # for members that agree to rounding in training


class OutputNoise(NamedTuple):
    """One output's disturbance model, with the variances of its residual, driving noise and innovation."""

    disturbance: Disturbance
    variance: float
    driving_variance: float
    innovation_variance: float

    @classmethod
    def fit(cls, segments: Sequence[np.ndarray], disturbance: Disturbance | None = None) -> "OutputNoise":
        """Scale a disturbance model, by default white noise, to segments of residuals."""
        disturbance = disturbance or Disturbance()
        residuals, restarts = join_segments(segments)
        measured = np.isfinite(residuals)
        whitener, count = Whitener(disturbance, measured, restarts), max(int(measured.sum()), 1)
        innovation = float(np.sum(whitener.apply(residuals) ** 2)) / count
        return cls(
            disturbance,
            float(np.nansum(residuals**2)) / count,
            innovation * whitener.driving_fraction,
            innovation,
        )


class Noise(NamedTuple):
    """The noise model of the filter.

    Attributes:
        process: The variance that drives the network's state, in units of the innovation's.
        outputs: The disturbance on each output.
        is_exact: Measurements have no noise. That is the classical NARX predictor.
    """

    process: float
    outputs: tuple[OutputNoise, ...]
    is_exact: bool = False


class _StateSpaceForm(NamedTuple):
    """One trial in the runtime's form, with the states of its training runs."""

    inner: np.ndarray
    outer: np.ndarray
    states: np.ndarray
    process_covariance: np.ndarray  # of the process noise on [x; y]


def _build_state_space(trial: Trial) -> _StateSpaceForm:
    structure, output_count = trial.structure, trial.structure.outputs
    inner, outer = structure.split(trial.weights)
    if structure.states:
        runs = trial.compute_states()
        pairs = zip(runs, trial.outputs, strict=True)
        increments = np.concatenate([np.diff(np.c_[x, y], axis=0) for x, y in pairs])
        covariance = increments.T @ increments / len(increments)
        covariance /= covariance.diagonal()[-output_count:].mean() + _MIN_STEP_VARIANCE
        return _StateSpaceForm(inner, outer, np.concatenate([trial.initial[:1], *runs]), covariance)

    # The state of a NARX network is its last outputs, newest first.
    depth = max(structure.feedback, default=0)
    state_count = depth * output_count
    identity = np.eye(state_count + len(structure.taps) + 1 + structure.hidden)
    feedback_indices = [(delay - 1) * output_count + j for j, delay in structure.feedback_taps]
    selector = identity[np.r_[feedback_indices, state_count : len(identity)].astype(int)]
    inner = inner @ selector[: structure.columns, : len(identity) - structure.hidden]
    outer = outer @ selector
    shift = np.vstack([outer, identity[:state_count]])[:state_count]
    noise_input = np.vstack([np.eye(state_count, output_count), np.eye(output_count)])
    state_taps = tuple((j, delay) for delay in range(1, depth + 1) for j in range(output_count))
    states = np.nan_to_num(np.concatenate(trial.data.get_past_outputs(state_taps)))
    return _StateSpaceForm(inner, np.vstack([shift, outer]), states, noise_input @ noise_input.T)


def _build_member(
    form: _StateSpaceForm, tap_selector: np.ndarray, noise: Noise, max_states: int, max_units: int
) -> ModelArrays:
    """Build a member's arrays, padded to `max_states` and `max_units`. `tap_selector` selects its taps."""
    state_count, output_count = form.states.shape[1], len(noise.outputs)
    unit_count, columns = form.inner.shape
    filter_size = max_states + output_count * MAX_ORDER
    result_size = filter_size + output_count
    rows = np.r_[:state_count, filter_size:result_size]
    weights = np.zeros((columns, max_units + result_size))
    weights[:, :unit_count], weights[:, max_units + rows] = form.inner.T, form.outer[:, :columns].T
    from_state, from_hidden = np.zeros((filter_size, weights.shape[1])), np.zeros((max_units, result_size))
    from_state[:state_count] = weights[:state_count]
    from_hidden[:unit_count, rows] = form.outer[:, columns:].T

    initial_states = np.zeros((_HYPOTHESIS_COUNT, filter_size))
    samples = np.linspace(0, len(form.states) - 1, _HYPOTHESIS_COUNT).astype(int)
    initial_states[:, :state_count] = form.states[samples]
    centered = form.states - form.states.mean(axis=0)
    initial_covariance = np.zeros((filter_size, filter_size))
    initial_covariance[:state_count, :state_count] = centered.T @ centered / len(centered)
    initial_covariance[:state_count, :state_count] += _MIN_INITIAL_VARIANCE * np.eye(state_count)

    variance = _MIN_VARIANCE * np.eye(result_size)
    for j, output in enumerate(noise.outputs):
        if not (order := output.disturbance.order):
            variance[filter_size + j, filter_size + j] += output.variance * (not noise.is_exact)
            continue
        lags = max_states + j * MAX_ORDER + np.arange(order)
        driven = np.array([lags[0], filter_size + j])  # the newest lag is added to the output
        coefficients = -output.disturbance.compute_predictors()[0][-1, 1:]
        from_state[np.ix_(lags, max_units + driven)] = coefficients[:, None]
        from_state[lags[:-1], max_units + lags[1:]] = 1
        initial_covariance[np.ix_(lags, lags)] = output.variance * output.disturbance.compute_correlations()
        variance[np.ix_(driven, driven)] += output.driving_variance
        variance[filter_size + j, filter_size + j] += output.driving_variance * output.disturbance.noise_ratio
    mean_variance = np.mean([output.innovation_variance for output in noise.outputs])
    mean_variance += _EXACT_PROCESS_VARIANCE * noise.is_exact
    variance[np.ix_(rows, rows)] += noise.process * mean_variance * form.process_covariance
    return {
        "from_state": from_state,
        "from_input": tap_selector @ weights[state_count:-1],
        "from_hidden": from_hidden,
        "bias": weights[-1:],
        "noise": variance,
        "guesses": initial_states,
        "spread": initial_covariance,
        "states": np.array(state_count),
    }


def _estimate_smoothing_scale(trials: list[Trial]) -> np.ndarray:
    """Return the scale (outputs,) within which the members are averaged, from their spread in training."""
    if len(trials) <= 2:  # their combination does not depend on the scale
        return np.zeros(trials[0].structure.outputs)
    runs = np.array([np.concatenate(trial.outputs) for trial in trials])
    with np.errstate(all="ignore"):
        distances = np.median(np.abs(runs - np.median(runs, axis=0)), axis=0)
        spread = np.sqrt(np.mean(np.where(np.isfinite(distances), distances, 0) ** 2, axis=0))
    return np.maximum(_SMOOTHING_FACTOR * spread, _MIN_SMOOTHING_SCALE)


def build_model_arrays(trials: list[Trial], noises: list[Noise]) -> ModelArrays:
    """Stack the arrays of every trial under each noise model in turn, without scaling or season."""
    forms = [_build_state_space(trial) for trial in trials]
    taps = sorted({tap for trial in trials for tap in trial.structure.taps})
    selectors = [np.eye(len(taps))[:, [taps.index(tap) for tap in trial.structure.taps]] for trial in trials]
    max_states = max(form.states.shape[1] for form in forms)
    max_units = max(len(form.inner) for form in forms)
    members = [
        _build_member(*pair, noise, max_states, max_units)
        for noise in noises
        for pair in zip(forms, selectors, strict=True)
    ]
    arrays = {name: np.stack([member[name] for member in members]) for name in members[0]}
    arrays["taps"] = np.array(taps, dtype=int).reshape(-1, 2)
    arrays["settling"] = np.array(_SETTLING_ROWS + arrays["taps"][:, 1].max(initial=0))
    arrays["smoothing_scale"] = _estimate_smoothing_scale(trials)
    arrays["u_mean"] = np.zeros(trials[0].data.u[0].shape[1])
    return arrays | {"period": np.array(0), "season_gain": np.array(0.0)}
