"""Linear analysis of a record before training: feedback, initial state, disturbances, delays and orders.

The prediction-error method (Ljung, 1999) is efficient, and unbiased under feedback, if the residual is a true
disturbance. The residual of a nonlinear plant is mostly model error, and whitening it would improve the
one-step prediction at the expense of the free run. For such a plant only disturbances slower than the plant
itself are whitened, unless feedback passes them to the input.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from discrete.identification import linear, orders
from discrete.identification.dataset import Dataset
from discrete.identification.disturbance import RANDOM_WALK, Disturbance, estimate_disturbance
from discrete.identification.excitation import StepTest, find_step_test
from discrete.identification.experiments import Taps
from discrete.identification.feedback import Feedback, detect_feedback, is_continuously_varying
from discrete.identification.orders import LinearSummary

ANALYSIS_ROWS = 6000
_MAX_STEP_TEST_ROWS = 50_000
_MAX_INTEGRATOR_ERROR = 0.2  # of the output's variance, for a first-order model with a slow pole
_CUTOFF_FRACTION = 0.5  # of the decay rate of the plant's slowest mode
# Feedback biases a fit by about the fraction of the output's variance that the disturbance has.
_MIN_BIASING_VARIANCE = 0.05**2
# In log innovation variance: the reduction at which a free initial state rejects a start at equilibrium, and
# at which a direct term is too strong to be a controller's.
_MIN_GAIN_OF_FREE_STATE, _MIN_GAIN_OF_DIRECT_TERM = 0.1, 1.4
_MIN_GAIN_OF_SLOW_MODE = 0.5  # over the next lower order


@dataclasses.dataclass(frozen=True)
class RecordAnalysis:
    """The result of `analyze_record`.

    Attributes:
        data: A sample of the record, with its disturbance models and whether it starts at equilibrium.
        feedback: The inputs that a controller sets.
        step_test: The levels and segments, if some inputs take few steps.
        min_delays: Each varying input with its shortest permitted delay.
        summaries: Linear models of rising order.
        cutoff: The frequency above which disturbances are not whitened, or None to whiten all.
    """

    data: Dataset
    feedback: Feedback
    step_test: StepTest | None
    min_delays: Taps
    summaries: list[LinearSummary] = dataclasses.field(default_factory=list)
    cutoff: float | None = None

    @property
    def has_few_steps(self) -> bool:
        """Whether all inputs take few steps."""
        return self.step_test is not None and self.step_test.is_complete

    @property
    def has_slow_mode(self) -> bool:
        """Whether the one output needs a mode that hardly decays. A step test's free poles reach 1 anyway."""
        if self.data.output_count > 1 or self.has_few_steps:
            return False
        # A further mode that hardly reduces the error fits a slow model error, and not the plant.
        pairs = itertools.pairwise(self.summaries[:3])
        summaries = self.summaries[:1] + [
            higher for lower, higher in pairs if lower.log_mse - higher.log_mse > _MIN_GAIN_OF_SLOW_MODE
        ]
        return self.cutoff == 0 or any(
            orders.find_slow_poles(summary.poles[0], self.data).any() for summary in summaries
        )

    def estimate_disturbances(self, residuals: Sequence[Sequence[np.ndarray]]) -> tuple[Disturbance, ...]:
        """Estimate the disturbance models to train under, from each output's residuals in each span."""
        models = []
        for segments in residuals:
            model = estimate_disturbance(segments)
            is_biasing = (
                self.feedback.channels and np.nanvar(np.concatenate(segments)) > _MIN_BIASING_VARIANCE
            )
            # An integrator's cutoff is 0: its free run depends on the slowest errors, also under feedback.
            if self.cutoff is not None and not (is_biasing and self.cutoff):
                model = model.flatten_above(self.cutoff)
            models.append(model)
        return tuple(models)

    def update_disturbances(self, summary: LinearSummary) -> "RecordAnalysis":
        """Return the analysis with the disturbance models of this linear model's residuals."""
        pairs = zip(summary.poles, linear.build_records(self.data, summary.taps), strict=True)
        models = self.estimate_disturbances([linear.compute_residuals(*pair) for pair in pairs])
        return dataclasses.replace(self, data=dataclasses.replace(self.data, disturbances=models))


def analyze_record(
    data: Dataset, channels: list[int], taps: Taps | None, order: int | None
) -> RecordAnalysis:
    """Examine a record with linear models.

    Args:
        data: The record.
        channels: The inputs that vary.
        taps: The delays that the user has fixed, or None to search for dead times.
        order: The number of states for each output that the user has fixed, or None.
    """
    sample = data.sample_spans(ANALYSIS_ROWS)
    step_test = find_step_test(data, channels)
    if step_test:  # a sample would miss the steps
        sample = data.sample_spans(_MAX_STEP_TEST_ROWS)
    feedback = detect_feedback(sample, channels)
    if taps and not any(delay for _, delay in taps):  # input_delays=0 declares a PID-like record an open loop
        feedback = Feedback([c for c in feedback.channels if c not in feedback.unexcited], [], [])
    min_delays = taps or tuple((channel, int(channel in feedback.channels)) for channel in channels)
    # Under feedback a first fit with white noise would explain a drift by the input that counteracts it.
    initial = (RANDOM_WALK,) * data.output_count if feedback.channels else ()
    sample = dataclasses.replace(sample, disturbances=initial, at_equilibrium=step_test is not None)
    analysis, summary = _fit_second_order(
        RecordAnalysis(sample, feedback, step_test, min_delays), taps, order
    )
    if sample.at_equilibrium and _has_initial_transient(analysis, summary):
        analysis = dataclasses.replace(analysis, data=dataclasses.replace(sample, at_equilibrium=False))
        analysis, summary = _fit_second_order(analysis, taps, order)

    if analysis.data.is_colored:
        records = linear.build_records(analysis.data, summary.taps)
        # A few steps leave too few slow errors to fit without the help of the fast ones.
        if not analysis.has_few_steps and any(map(linear.is_nonlinear, summary.poles, records)):
            analysis = dataclasses.replace(analysis, cutoff=_choose_cutoff(analysis.data, summary))
            analysis = analysis.update_disturbances(summary)
            summary = summary._replace(taps=taps or orders.find_dead_times(analysis.data, min_delays))
        elif taps is None and (causal := _exclude_inverse_terms(analysis, summary)) != min_delays:
            analysis, summary = _fit_second_order(
                dataclasses.replace(analysis, min_delays=causal), taps, order
            )
    max_order = step_test.max_order if step_test and analysis.has_few_steps else None
    summaries = orders.estimate_orders(
        analysis.data, summary.taps, order, None if taps else analysis.min_delays, max_order
    )
    analysis = dataclasses.replace(analysis, summaries=summaries)
    return _refine_disturbances(analysis) if analysis.data.is_colored and len(summaries) > 1 else analysis


def _refine_disturbances(analysis: RecordAnalysis) -> RecordAnalysis:
    """Take the disturbance models from the order that is best under its own.

    A missing mode is fitted as a disturbance, and a redundant mode absorbs a true disturbance.
    """
    row_count = analysis.data.row_count
    selected_order = orders.select_order(analysis.summaries, row_count)
    if analysis.cutoff is not None:
        return analysis.update_disturbances(selected_order)
    analyses, refits = {}, []
    for summary in [summary for summary in analysis.summaries if summary.order <= selected_order.order][-2:]:
        analyses[summary.order] = analysis.update_disturbances(summary)
        refits.append(orders.fit_summary(analyses[summary.order].data, summary.order, summary.taps))
    best = orders.select_order(refits, row_count)
    return (
        analyses[best.order].update_disturbances(best)
        if best.order < selected_order.order
        else analyses[best.order]
    )


def _fit_second_order(
    analysis: RecordAnalysis, taps: Taps | None, order: int | None
) -> tuple[RecordAnalysis, LinearSummary]:
    """Alternate between the disturbance models and a small linear model with its dead times."""
    summary = orders.fit_summary(analysis.data, order or 2, analysis.min_delays)
    analysis = analysis.update_disturbances(summary)
    taps = taps or orders.find_dead_times(analysis.data, analysis.min_delays)
    if analysis.data.is_colored or taps != summary.taps:
        summary = orders.fit_summary(analysis.data, order or 2, taps)
        analysis = analysis.update_disturbances(summary)
    return analysis, summary


def _has_initial_transient(analysis: RecordAnalysis, summary: LinearSummary) -> bool:
    """Whether a free initial state fits clearly better. Each alternative gets its own disturbance model."""
    data, fits = analysis.data, []
    for at_equilibrium in (True, False):
        variant = dataclasses.replace(analysis, data=dataclasses.replace(data, at_equilibrium=at_equilibrium))
        variant = variant.update_disturbances(
            orders.fit_summary(variant.data, summary.order + 1, summary.taps)
        )
        fits.append(orders.fit_summary(variant.data, summary.order + 1, summary.taps))
    fixed, free = fits
    threshold = 2 * free.order * len(data.spans) * np.log(data.row_count) / data.row_count
    return fixed.log_mse - free.log_mse > max(_MIN_GAIN_OF_FREE_STATE, threshold)


def _choose_cutoff(data: Dataset, summary: LinearSummary) -> float:
    """Derive the cutoff from the slowest mode. It is 0 for a plant that may integrate."""
    pairs = zip(summary.poles, linear.build_records(data, summary.taps), strict=True)
    poles = np.concatenate([linear.damp_redundant_poles(poles, [record]) for poles, record in pairs])
    # A very smooth disturbance hides the slowest mode, so a first-order fit without one is used too.
    first_order = orders.fit_summary(dataclasses.replace(data, disturbances=()), 1, summary.taps)
    if first_order.log_mse < np.log(_MAX_INTEGRATOR_ERROR):
        poles = np.concatenate(
            [
                poles,
                *(
                    output_poles[orders.find_slow_poles(output_poles, data)]
                    for output_poles in first_order.poles
                ),
            ]
        )
    is_slow = orders.find_slow_poles(poles, data).any()
    return 0.0 if is_slow else _CUTOFF_FRACTION * float(1 - np.abs(poles).max())


def _exclude_inverse_terms(analysis: RecordAnalysis, summary: LinearSummary) -> Taps:
    """Delay each input whose weak direct term opposes its static gain.

    That is how a controller appears when its setpoint drifts like the disturbance, which no test of
    `detect_feedback` can distinguish from an open loop.
    """
    data, taps = analysis.data, summary.taps
    gains = list(map(linear.compute_gains, summary.poles, linear.build_records(data, taps)))
    inputs = np.concatenate(data.get_inputs(taps)).T
    suspects = {
        channel
        for index, (channel, delay) in enumerate(taps)
        if not delay
        and is_continuously_varying(inputs[index])
        and any(direct[index] * static[index] < 0 for direct, static in gains)
    }
    if not suspects:
        return analysis.min_delays
    delayed = tuple((channel, max(delay, channel in suspects)) for channel, delay in taps)
    direct, causal = (orders.fit_summary(data, summary.order, variant) for variant in (taps, delayed))
    if causal.log_mse - direct.log_mse > _MIN_GAIN_OF_DIRECT_TERM:
        return analysis.min_delays
    return tuple((channel, max(delay, int(channel in suspects))) for channel, delay in analysis.min_delays)
