"""Model selection by blocked cross-validation, and the refit of the best candidates on all rows.

A held-out block is excluded from the loss. The network runs freely through it, so one run gives both the
training error and the held-out error. The number of steps in a stage follows from an estimate of their cost
and not from the clock, so a seed takes the same steps on every machine.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from discrete.identification.candidates import DECAYS, CandidatePool, FitOptions
from discrete.identification.dataset import Dataset, Fold
from discrete.identification.excitation import build_forward_folds, build_step_folds
from discrete.identification.executor import TrialExecutor
from discrete.identification.ranking import (
    MAX_MEMBER_ERROR,
    CrossValidation,
    cross_validate,
    rank_candidates,
    select_members,
)
from discrete.identification.record_analysis import RecordAnalysis
from discrete.identification.trials import Candidate, Trial, fit_linear_trial, start_network_trial

_SAMPLE_ROWS = 8000  # a longer record is searched on a sample
_ROWS_IN_ALL_FOLDS, _MAX_FOLDS, _BLOCKS_PER_FOLD = 8000, 5, 3
_MAX_MEMBERS = 16
_MAX_FINALIST_ERROR = 10.0  # over the best candidate's; further training does not close a larger gap
_ROWS_PER_WEIGHT = 10  # with fewer, the number of hidden units is not doubled
# A network must reduce the linear model's held-out mean squared error to this fraction. A step test has few
# independent errors, by which the network was also stopped and selected, so the fraction is lower there.
_MAX_ERROR_RATIO, _MAX_STEP_TEST_RATIO = 0.97, 0.5
# A network fits the slow part of a coloured disturbance spuriously, and more so under feedback.
_MAX_DISTURBED_RATIO, _MAX_FEEDBACK_RATIO = 0.9, 0.8
_SELECTION_BIAS_ROWS = 50  # early stopping and selection lower the log error by about this over the row count
# Held-out blocks share the record's mean, which favours a stationary model.
# A unit root may be worse by this factor, and by more on few rows, which cannot reject it.
_MAX_UNIT_ROOT_RATIO, _UNIT_ROOT_TEST_ROWS = 1.15, 20
# Common poles may raise the mean squared innovation by this factor. If an output settles this many times
# faster than their slowest mode, it carries no information on that mode.
_MAX_COMMON_POLES_RATIO, _MAX_DECAY_RATE_RATIO = 1.1, 3.0
_MIN_STEP_TEST_FOLDS = 3  # with fewer, no network is tried


class _Stage(NamedTuple):
    """A training stage: its label, the progress at its end, its work in seconds, and its bounds on steps."""

    label: str
    end_fraction: float
    work: float
    step_bounds: tuple[int, int]


_ORDER_STAGE = _Stage("choosing the order", 0.2, 5, (12, 25))
_HIGHER_ORDER_STAGE = _Stage("trying more states", 0.25, 2, (12, 25))
_REGULARIZATION_STAGE = _Stage("choosing the regularisation", 0.4, 6, (12, 25))
_SIZE_STAGE = _Stage("choosing the size", 0.6, 16, (20, 120))
_FORWARD_STAGE = _Stage("validating on later steps", 0.7, 4, (12, 40))
_ALL_ROWS_STAGE = _Stage("training on all rows", 0.9, 30, (8, 100))
_REFIT_STAGE = _Stage("refitting", 0.97, 4, (3, 30))


@dataclasses.dataclass
class SearchResult:
    """The selected networks and the linear model, fitted to all rows, with their cross-validation.

    Attributes:
        members: The networks in the ensemble.
        fold_models: For each fold, networks like the members that have not seen its held-out rows.
        validation: The best candidate.
        linear: The linear baseline.
        linear_validation: Its folds.
        candidates: The name and the held-out mean squared error of everything tried, the best first.
    """

    members: list[Trial]
    fold_models: list[Trial]
    validation: CrossValidation
    linear: Trial
    linear_validation: CrossValidation
    candidates: list[tuple[str, float]]


def _estimate_cost(trial: Trial) -> float:
    """Estimate the cost of one training step, in microseconds on one core."""
    structure = trial.structure
    products = structure.weight_count * (structure.weight_count * structure.outputs + 6 * structure.states**2)
    whitening = 0.012 * structure.weight_count * structure.outputs * trial.data.is_colored
    return 2000 + trial.data.row_count * (1.5 + 6e-5 * products + whitening)


class ModelSearch:
    """One run of the search. `fraction` of the rows is held out in each fold."""

    def __init__(
        self,
        data: Dataset,
        analysis: RecordAnalysis | None,
        options: FitOptions,
        fraction: float,
        seed: int,
        executor: TrialExecutor,
    ) -> None:
        if analysis:
            data = dataclasses.replace(
                data, disturbances=analysis.data.disturbances, at_equilibrium=analysis.data.at_equilibrium
            )
        self.data, self.analysis, self.options = data, analysis, options
        self.fraction, self.executor = fraction, executor
        self.rng = np.random.default_rng(seed)
        self.step_test = analysis.step_test if analysis else None
        self.sample = data if self.step_test else data.sample_spans(_SAMPLE_ROWS)
        self.step_folds = build_step_folds(data, self.step_test) if self.step_test and fraction else []
        self.folds = [*self.step_folds] or self._build_folds(self.sample)
        self.errors: dict[str, float] = {}
        self._linear_results: dict[Candidate, CrossValidation] = {}

    def _build_folds(self, data: Dataset) -> list[Fold]:
        if not self.fraction:
            return [None]
        count = int(np.clip(_ROWS_IN_ALL_FOLDS // data.row_count, 1, _MAX_FOLDS))
        folds = data.build_folds(self.fraction, _BLOCKS_PER_FOLD, count)
        return [fold for fold in folds if any(rows.any() for rows in fold)] or [None]

    def _rank(self, results: list[CrossValidation]) -> list[CrossValidation]:
        return rank_candidates(results, self._get_linear_error())

    def _get_linear_error(self) -> float:
        return min(result.typical_error for result in self._linear_results.values())

    def _record_errors(self, results: list[CrossValidation]) -> None:
        for result in results:
            name = str(result.candidate)
            self.errors[name] = min(float(result.run_mse.mean()), self.errors.get(name, np.inf))

    def _train(self, stage: _Stage, groups: list[list[Trial]]) -> list[CrossValidation]:
        """Train every trial for the same number of steps, and rank the groups."""
        trials = sorted((trial for group in groups for trial in group), key=_estimate_cost, reverse=True)
        count = int(np.clip(stage.work * 1e6 / max(sum(map(_estimate_cost, trials)), 1), *stage.step_bounds))
        if self.options.epochs is not None:
            count = min(count, self.options.epochs)
        self.executor.begin_stage(stage.label, stage.end_fraction, count * len(trials))
        self.executor.map(lambda trial: trial.train(count, self.executor.count_step), trials)
        results = [cross_validate(group) for group in groups]
        if trials and any(trials[0].fold is fold for fold in self.folds):
            self._record_errors(results)
        return self._rank(results)

    def _validate_linear_part(self, candidate: Candidate) -> CrossValidation:
        """Cross-validate the candidate's linear part, once. Each fold estimates its own poles."""
        key = dataclasses.replace(candidate.resize(0, skip=True), decay=0.0)
        if key not in self._linear_results:
            self._linear_results[key] = cross_validate([self._fit_linear(key, fold) for fold in self.folds])
        return self._linear_results[key]

    def _fit_linear(self, candidate: Candidate, fold: Fold, data: Dataset | None = None) -> Trial:
        trial = fit_linear_trial(candidate, data or self.sample, fold)
        # A step test holds out a single response, which early stopping would overfit.
        trial.uses_early_stopping = not self.step_folds
        if candidate.structure.states:
            return trial
        is_closed = bool(candidate.structure.taps)
        return trial.restart(open_loop=not is_closed).train(20 * is_closed, self.executor.has_time_left)

    def _validate_forward(self, result: CrossValidation) -> CrossValidation:
        """Refit a step test's selected candidate to the first segments, and score it on the next ones."""
        folds = build_forward_folds(self.data, self.step_test) if self.step_test and self.step_folds else []
        trials = [self._fit_linear(result.candidate, excluded) for excluded, _ in folds]
        if result.candidate.structure.hidden:
            trials = [
                start_network_trial(result.candidate, trial, self.rng, self.executor.has_time_left)
                for trial in trials
            ]
            self._train(_FORWARD_STAGE, [[trial] for trial in trials])
        for trial, (_, scored) in zip(trials, folds, strict=True):
            trial.fold = scored
        return cross_validate(trials) if trials else result

    def _start_trials(self, candidates: list[Candidate]) -> list[list[Trial]]:
        def start(job: tuple[Candidate, np.random.Generator]) -> list[Trial]:
            candidate, rng = job
            linear = self._validate_linear_part(candidate).trials
            return [
                start_network_trial(candidate, trial, rng, self.executor.has_time_left) for trial in linear
            ]

        return self.executor.map(start, list(zip(candidates, self.rng.spawn(len(candidates)), strict=True)))

    def _update_disturbances(self, results: list[CrossValidation]) -> list[CrossValidation]:
        """Re-estimate the disturbances from the best network, whose residual has less model error."""
        best_trial = results[0].trials[0]
        if not (self.analysis and self.data.is_colored and best_trial.structure.hidden):
            return results
        # A network that is no better than a linear model has only fitted some of the disturbance.
        # In a step test the linear model's disturbance hides a nonlinearity, and only the free run decides.
        if (
            not self.step_folds
            and results[0].typical_error > self._max_error_ratio * self._get_linear_error()
        ):
            return results
        residuals = [
            y - run
            for y, run in zip(best_trial.data.get_targets(best_trial.fold), best_trial.outputs, strict=True)
        ]
        models = self.analysis.estimate_disturbances(
            [[residual[:, j] for residual in residuals] for j in range(self.data.output_count)]
        )
        self.data, self.sample = (
            dataclasses.replace(data, disturbances=models) for data in (self.data, self.sample)
        )

        def rescore(result: CrossValidation) -> CrossValidation:
            return cross_validate([trial.rescore(self.sample) for trial in result.trials])

        self._linear_results = {key: rescore(result) for key, result in self._linear_results.items()}
        return self._rank([rescore(result) for result in results])

    def _list_variants(self, finalists: list[Candidate]) -> list[Candidate]:
        """List the finalists with a weaker and a stronger penalty, and as input-affine networks."""
        weak, default, strong = DECAYS if self.options.decay is None else (self.options.decay,) * 3
        variants = [
            dataclasses.replace(candidate, decay=decay) for candidate in finalists for decay in (weak, strong)
        ]
        if not finalists[0].structure.states or finalists[0].friction:
            return variants + finalists * (self.options.decay is None)
        affine = [(finalists[0], weak), *((candidate, default) for candidate in finalists)]
        return variants + [
            dataclasses.replace(candidate, decay=decay, affine=True) for candidate, decay in affine
        ]

    def _compare_networks(self, pool: CandidatePool) -> list[CrossValidation]:
        networks = pool.networks if self.executor.has_time_left() else pool.networks[:1]
        results = self._train(_ORDER_STAGE, self._start_trials(networks))
        for larger in pool.larger_networks:
            orders = [result.candidate.structure.states for result in results]
            if orders[0] < max(orders) or not self.executor.has_time_left():
                break
            larger_results = self._train(_HIGHER_ORDER_STAGE, self._start_trials([larger]))
            results = self._rank(results + larger_results)

        results = self._update_disturbances(results)
        finalists = [
            result
            for result in results[:3]
            if result.typical_error <= _MAX_FINALIST_ERROR * results[0].typical_error
        ]
        variants = self._list_variants([result.candidate for result in finalists[:2]])
        variant_groups = self._start_trials(variants if results[0].candidate.structure.hidden else [])
        results = self._rank(finalists + self._train(_REGULARIZATION_STAGE, variant_groups))

        results = self._update_disturbances(results)
        groups = [result.trials for result in results[: max(5, self.options.members or 0)]]
        best = results[0]
        wide = best.candidate.resize(2 * best.candidate.structure.hidden)
        can_widen = self.options.hidden is None and not wide.friction and self.executor.has_time_left()
        if can_widen and _ROWS_PER_WEIGHT * wide.structure.weight_count < self.data.row_count:
            groups.append([trial.widen(wide, self.rng) for trial in best.trials])
        return self._train(_SIZE_STAGE, groups)

    def _train_on_all_rows(
        self, results: list[CrossValidation], linear: CrossValidation
    ) -> tuple[list[CrossValidation], CrossValidation]:
        """Continue the finalists of a search on a sample on the whole record, with one fold."""
        data = self.data
        fold = data.build_folds(self.fraction / 2, 2 * _BLOCKS_PER_FOLD, 1)[0] if self.fraction else None
        work = _ALL_ROWS_STAGE.work * float(np.interp(data.row_count, (65_000, 100_000), (1, 3)))
        finalists = [result for result in results if result.error <= MAX_MEMBER_ERROR * results[0].error]
        finalists = finalists[: self.options.members or 4]
        groups = self.executor.map(lambda result: [result.trials[0].transfer(data, fold)], finalists)
        results = self._train(_ALL_ROWS_STAGE._replace(work=work), groups)
        return results, cross_validate([self._refit_linear(linear.trials[0], fold)])

    @property
    def _is_sampled(self) -> bool:
        return self.sample.spans != self.data.spans

    def _refit_linear(self, trial: Trial, fold: Fold) -> Trial:
        if trial.structure.states:
            return fit_linear_trial(
                trial.candidate, self.data, fold, trial.poles if self._is_sampled else None
            )
        if trial.candidate.integrating:
            return self._fit_linear(trial.candidate, fold, self.data)
        return trial.transfer(self.data, fold).train(10, self.executor.has_time_left)

    def _should_train_networks(self) -> bool:
        if self.options.hidden is None:
            is_step_test = self.analysis is not None and self.analysis.has_few_steps and self.fraction > 0
            return not is_step_test or len(self.step_folds) >= _MIN_STEP_TEST_FOLDS
        # Training can improve a linear state-space model only by coupling the states of several outputs.
        is_state_space = self.analysis is not None and self.options.output_delays is None
        return bool(self.options.hidden or self.data.output_count > 1 or not is_state_space)

    @property
    def _max_error_ratio(self) -> float:
        if not (self.analysis and self.data.is_colored):
            return _MAX_ERROR_RATIO
        ratio = _MAX_FEEDBACK_RATIO if self.analysis.feedback.channels else _MAX_DISTURBED_RATIO
        return min(ratio, float(np.exp(-_SELECTION_BIAS_ROWS / self.data.row_count)))

    def _is_better_than_linear(self, network: CrossValidation, linear: CrossValidation) -> bool:
        if self.options.hidden:
            return network.error < linear.error
        if self.step_folds:
            return bool(network.run_mse.mean() < _MAX_STEP_TEST_RATIO * linear.run_mse.mean())
        return network.error < self._max_error_ratio * linear.error

    def _refit_members(self, results: list[CrossValidation]) -> list[Trial]:
        options = self.options
        is_fixed = options.hidden == 0 or None not in (options.output_delays, options.hidden)
        count = options.members or (1 if is_fixed else _MAX_MEMBERS)
        selected = select_members(results, count, drop_poor=not options.members)
        refits = [trial.restart(fold=None) for trial in selected]
        self._train(_REFIT_STAGE, [[trial] for trial in refits])
        # A refit that diverges is replaced by the validated fit.
        diverged = self.executor.map(Trial.is_divergent, refits)
        members = [
            old if is_divergent else new
            for old, new, is_divergent in zip(selected, refits, diverged, strict=True)
        ]
        if options.members:
            return members
        # A member that fits worse than the best candidate predicts is in a poor local minimum.
        limit = max(
            min(result.error for result in results),
            MAX_MEMBER_ERROR * min(member.error for member in members),
        )
        return [member for member in members if member.error <= limit]

    def _select_unit_root(self, pool: CandidatePool, stationary_error: float) -> CrossValidation | None:
        """Return the best unit-root model, unless it is clearly worse than `stationary_error`."""
        results = [self._validate_linear_part(candidate) for candidate in pool.unit_root]
        self._record_errors(results)
        ratio = _MAX_UNIT_ROOT_RATIO * (1 + _UNIT_ROOT_TEST_ROWS / self.sample.row_count)
        accepted = (result for result in results if result.error < ratio * stationary_error)
        return min(accepted, key=lambda result: result.error, default=None)

    def _select_common_poles(self, baseline: Trial) -> Trial | None:
        """Refit a step test's linear model with common poles, and return it if the outputs appear coupled.

        A few steps may not determine an output's slowest mode, but a coupled plant has that mode in its other
        outputs too. The comparison is on all rows, since each fold lacks one of the few steps.
        """
        structure = baseline.structure
        if not (self.analysis and self.analysis.has_few_steps and structure.outputs > 1 and baseline.poles):
            return None
        if self.options.states is None:  # the coupling adds a mode to each output
            structure = dataclasses.replace(structure, states=structure.states + structure.outputs)
        trial = fit_linear_trial(Candidate(structure, common_poles=True), self.data, None)
        common_rate, separate_rate = (
            max(1 - np.abs(poles).max() for poles in fitted.poles or ()) for fitted in (trial, baseline)
        )
        is_coupled = separate_rate < _MAX_DECAY_RATE_RATIO * common_rate
        return trial if is_coupled and trial.error < _MAX_COMMON_POLES_RATIO * baseline.error else None

    def run(self, pool: CandidatePool) -> SearchResult:
        """Select among the candidates, and refit the best on all rows."""
        self.executor.begin_stage("linear models", 0.05, 0)
        linears = self.executor.map(self._validate_linear_part, pool.linear)
        self._record_errors(linears)
        linear = rank_candidates(linears)[0]
        results, initial_data = [linear], (self.data, self.sample)
        if self._should_train_networks():
            results = self._compare_networks(pool)
            linear = self._validate_linear_part(linear.candidate)
        sample_error = min(result.error for result in [linear, *results])
        if self._is_sampled:
            results, linear = self._train_on_all_rows(results, linear)
        best = min(results, key=lambda result: result.error)
        is_better = self._is_better_than_linear(best, linear)
        if unit_root := self._select_unit_root(pool, sample_error):
            linear, is_better = unit_root, False
        if not is_better:  # the linear model keeps the disturbance of its own residual
            self.data, self.sample = initial_data
        baseline = self._refit_linear(linear.trials[0], None)
        if coupled := self._select_common_poles(baseline):
            baseline, linear = coupled, self._validate_linear_part(coupled.candidate)
            self._record_errors([linear])
        candidates = sorted(self.errors.items(), key=lambda pair: pair[1])
        folds = zip(*(result.trials for result in results), strict=True)
        fold_models = [min(fold, key=lambda trial: trial.error) for fold in folds]
        if self.step_folds:
            linear = self._validate_forward(linear)
        if self.step_folds and is_better:
            best = self._validate_forward(best)
            fold_models = best.trials
            # These forecasts did not select the network, so they can expose a spurious gain.
            is_better = bool(self.options.hidden or best.run_mse.mean() < linear.run_mse.mean())
        if not is_better:
            # A size that the user has requested is kept, with its output weights at zero.
            hidden = self.options.hidden if self.options.skip else None
            member = baseline.widen(baseline.candidate.resize(hidden), self.rng) if hidden else baseline
            return SearchResult([member], linear.trials, linear, baseline, linear, candidates)
        return SearchResult(self._refit_members(results), fold_models, best, baseline, linear, candidates)
