"""Scores of candidates on held-out rows, and the choice among them."""

from typing import NamedTuple

import numpy as np

from discrete.identification.series import chain_forecasts
from discrete.identification.trials import Candidate, Trial

MAX_MEMBER_ERROR = 3.0  # a member's mean squared error over the best one's
# Trained units fit an integrator's drift and interpolate it across a held-out block, so the free-run error
# favours them over true dry friction. The error's changes over this many rows contain no drift.
_INCREMENT_ROWS = 32
_MAX_FRICTION_ERROR = 0.1  # over the best linear model's; a smaller gain is no evidence of friction
# Penalties on the log error, over the row count: for each parameter, and for each row of dead time up to a
# limit. Innovations are independent, so they score far more precisely than the errors of a free run do.
_FREE_RUN_PENALTIES, _INNOVATION_PENALTIES = (6, 60), (1, 6)
_MAX_PENALIZED_DEAD_TIME, _MIN_PENALTY_ROWS = 6, 300
_LOG_SIZE_PENALTY = 0.05  # prefers the smaller of two equal networks on any number of rows
_MIN_MSE = 1e-13  # of standardised outputs: smaller errors are equally exact
# In log mean squared error. A false integrator also interpolates well, and then drifts without bound.
_MIN_INTEGRATOR_GAIN = 0.7


class CrossValidation(NamedTuple):
    """One candidate on every fold.

    Attributes:
        trials: One for each fold.
        scores: (folds, outputs): the mean squared innovation on the held-out rows, which ranks candidates.
        run_mse: (outputs,): the mean squared error of the free runs there, which is reported.
    """

    trials: list[Trial]
    scores: np.ndarray
    run_mse: np.ndarray

    @property
    def error(self) -> float:
        """The mean score over folds and outputs."""
        return float(self.scores.mean())

    @property
    def typical_error(self) -> float:
        """The geometric mean over the folds, which one poor initialisation does not dominate."""
        return float(np.exp(np.log(self.scores.mean(axis=1) + _MIN_MSE).mean()))

    @property
    def candidate(self) -> Candidate:
        """The candidate of all trials."""
        return self.trials[0].candidate


def cross_validate(trials: list[Trial]) -> CrossValidation:
    """Score one candidate's trials on their held-out rows."""
    if trials[0].structure.taps:
        scores = np.array(
            [trial.data.compute_mse(trial.fold, trial.outputs, whiten=True) for trial in trials]
        )
        run_mse = np.mean([trial.data.compute_mse(trial.fold, trial.outputs) for trial in trials], axis=0)
        return CrossValidation(trials, scores, run_mse)
    scores = np.array([_score_forecasts(trial) for trial in trials])
    return CrossValidation(trials, scores, scores.mean(axis=0))


def _score_forecasts(trial: Trial) -> np.ndarray:
    runs = chain_forecasts(trial.data, trial.structure, trial.weights)
    rows = [~np.isnan(run).any(axis=1) for run in runs]
    held_out = (
        rows
        if trial.fold is None
        else [predicted & mask for predicted, mask in zip(rows, trial.fold, strict=True)]
    )
    return trial.data.compute_mse(held_out if any(map(np.any, held_out)) else rows, runs)


def _compute_increment_error(result: CrossValidation) -> float:
    """Compute the mean squared change of the held-out residual over _INCREMENT_ROWS, for one output."""
    increments = []
    for trial in result.trials:
        training = None if trial.fold is None else [~rows for rows in trial.fold]
        for y, run in zip(trial.data.get_targets(training), trial.outputs, strict=True):
            errors, rows = (y - run)[:, 0], np.flatnonzero(np.isfinite(y[:, 0]))
            # Each held-out row is paired with the next one at that distance, if it is in the same block.
            later = rows[np.minimum(np.searchsorted(rows, rows + _INCREMENT_ROWS), len(rows) - 1)]
            increments.append((errors[later] - errors[rows])[later - rows < 2 * _INCREMENT_ROWS])
    with np.errstate(all="ignore"):
        return float(np.fmin(np.mean(np.concatenate(increments) ** 2), np.inf))


def rank_candidates(results: list[CrossValidation], linear_error: float = 0.0) -> list[CrossValidation]:
    """Sort by the held-out error, with penalties for parameters and for dead time.

    A dead time discards the latest inputs, and a chain of lags fits much the same. Integrators are dropped
    unless one is clearly best, and all but dry friction are dropped if it predicts the speed best.

    Args:
        results: The candidates.
        linear_error: The `typical_error` of the best linear model.
    """
    if not results:
        return []
    row_count = max(results[0].trials[0].data.row_count, _MIN_PENALTY_ROWS)

    is_colored = results[0].trials[0].data.is_colored
    size_penalty, dead_time_penalty = _INNOVATION_PENALTIES if is_colored else _FREE_RUN_PENALTIES

    def compute_penalized_score(result: CrossValidation) -> float:
        parameter_count = result.candidate.parameter_count
        dead_time = min(result.candidate.structure.max_input_delay, _MAX_PENALIZED_DEAD_TIME)
        return (
            np.log(result.typical_error)
            + _LOG_SIZE_PENALTY * np.log(parameter_count)
            + (size_penalty * parameter_count + dead_time_penalty * dead_time) / row_count
        )

    ranked = sorted(results, key=compute_penalized_score)
    if friction := [result for result in ranked if result.candidate.friction]:
        best = min(ranked, key=_compute_increment_error)
        if best.candidate.friction and best.typical_error < _MAX_FRICTION_ERROR * linear_error:
            return friction
    stable = [result for result in ranked if not result.candidate.integrating]
    if (
        stable
        and compute_penalized_score(stable[0]) < compute_penalized_score(ranked[0]) + _MIN_INTEGRATOR_GAIN
    ):
        return stable
    return [result for result in ranked if result.candidate.friction or not ranked[0].candidate.friction]


def select_members(results: list[CrossValidation], count: int, *, drop_poor: bool) -> list[Trial]:
    """Select up to `count` trials: the best of each fold first, without any that diverge."""
    trials = [trial for result in results for trial in result.trials]
    # Folds differ in difficulty, so each trial is compared with the others on its own fold.
    best = {
        id(trial.fold): min(other.error for other in trials if other.fold is trial.fold) for trial in trials
    }

    def compute_relative_error(trial: Trial) -> float:
        return (trial.error + _MIN_MSE) / (best[id(trial.fold)] + _MIN_MSE)

    # Among the best trials of the folds, the one that fits all rows best comes first.
    trials.sort(
        key=lambda trial: (
            compute_relative_error(trial),
            trial.data.compute_mse(None, trial.outputs, whiten=True).mean(),
        )
    )
    trials = [trial for trial in trials if not drop_poor or compute_relative_error(trial) <= MAX_MEMBER_ERROR]
    return ([trial for trial in trials if not trial.is_divergent()] or trials)[:count]
