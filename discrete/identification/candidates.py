"""The candidates of the search, from the user's options and the linear analysis of the record."""

import dataclasses

import numpy as np

from discrete.identification import orders
from discrete.identification.dataset import Dataset
from discrete.identification.experiments import Taps
from discrete.identification.friction import FRICTION_UNITS
from discrete.identification.record_analysis import ANALYSIS_ROWS, RecordAnalysis, analyze_record
from discrete.identification.series import MAX_LAG, select_autoregressive_order
from discrete.identification.structures import Structure
from discrete.identification.trials import Candidate

DECAYS = (0.1, 1.0, 10.0)  # weak, default and strong
_UNIT_ROOT_DEPTHS = (2, 4, 8, 12)
_SHORT_RECORD_ROWS, _LONG_RECORD_ROWS = 250, 4000  # these get fewer and more states than the default
# Rows for each state. On a short record a high linear order mostly fits the nonlinearity spuriously.
_ROWS_PER_FIRST_STAGE_STATE, _ROWS_PER_STATE = 150, 80
_MAX_LAG_CHAIN_DELAY = MAX_LAG + 5  # a longer dead time cannot be a chain of lags


@dataclasses.dataclass(frozen=True)
class FitOptions:
    """The validated options of `fit`. None lets the search choose."""

    input_delays: tuple[int, ...] | None
    output_delays: tuple[int, ...] | None
    states: int | None
    hidden: int | None
    decay: float | None
    members: int | None
    epochs: int | None
    skip: bool


@dataclasses.dataclass(frozen=True)
class CandidatePool:
    """The candidates of one search.

    Attributes:
        linear: The baselines.
        networks: The networks of the first stage.
        larger_networks: Networks of higher order, tried in turn while the highest order is best.
        unit_root: Linear models of a seasonal series with a non-stationary level.
    """

    linear: list[Candidate]
    networks: list[Candidate]
    larger_networks: list[Candidate] = dataclasses.field(default_factory=list)
    unit_root: list[Candidate] = dataclasses.field(default_factory=list)


def propose_candidates(
    data: Dataset, channels: list[int], options: FitOptions, *, is_seasonal: bool
) -> tuple[CandidatePool, RecordAnalysis | None]:
    """Analyse the record, unless it is a time series, and list the candidates.

    Args:
        data: The record.
        channels: The inputs that vary.
        options: The user's options.
        is_seasonal: Whether the outputs are deviations from a seasonal profile.
    """
    measured_count = int(np.isfinite(np.concatenate(data.get_targets())).any(axis=1).sum())
    hidden = options.hidden
    if hidden is None:
        hidden = max(5 if measured_count < _SHORT_RECORD_ROWS else 10, 2 * data.output_count + len(channels))
    taps = analysis = None
    if options.input_delays is not None:
        taps = tuple((channel, delay) for delay in options.input_delays for channel in channels)
    if not channels:
        pool = _propose_for_series(data.sample_spans(ANALYSIS_ROWS), options.output_delays)
    elif options.output_delays is None:
        analysis = analyze_record(data, channels, taps, options.states)
        pool = _propose_state_space(analysis, options.states, measured_count)
    else:
        analysis = analyze_record(data, channels, taps, 2)
        max_delay = max(options.output_delays, default=MAX_LAG - 1)
        taps = taps or tuple(
            (c, first + d) for c, first in analysis.summaries[0].taps for d in range(max_delay + 1)
        )
        narx = [Candidate(Structure(data.output_count, taps, feedback=options.output_delays))]
        pool = CandidatePool(narx, narx)
    decay = DECAYS[1] if options.decay is None else options.decay

    def add_units(candidates: list[Candidate], count: int, friction: bool = False) -> list[Candidate]:
        resized = (candidate.resize(count, skip=options.skip or not count) for candidate in candidates)
        return [dataclasses.replace(candidate, decay=decay, friction=friction) for candidate in resized]

    networks = add_units(pool.networks, hidden)
    if hidden >= len(FRICTION_UNITS):
        # Position and speed. A further state would become a second integrator and fit the load's drift.
        order = max(options.states or 2, 2)
        second_order = [
            candidate
            for candidate in pool.networks
            if candidate.integrating and candidate.structure.states == order
        ]
        networks += add_units(second_order, options.hidden or len(FRICTION_UNITS), friction=True)
    depths = [
        depth
        for depth in _UNIT_ROOT_DEPTHS
        if 6 * depth < measured_count and is_seasonal and not options.hidden
    ]
    unit_root = [
        Candidate(Structure(data.output_count, (), feedback=tuple(range(1, depth + 1))), integrating=True)
        for depth in depths
    ]
    return CandidatePool(pool.linear, networks, add_units(pool.larger_networks, hidden), unit_root), analysis


def _propose_state_space(analysis: RecordAnalysis, states: int | None, measured_count: int) -> CandidatePool:
    data, summaries, p = analysis.data, analysis.summaries, analysis.data.output_count

    def build_candidates(shapes: list[tuple[int, Taps]], integrating: bool = False) -> list[Candidate]:
        structures = [Structure(p, taps, order * p) for order, taps in shapes]
        return [Candidate(structure, 0.0, integrating) for structure in dict.fromkeys(structures)]

    selected_order = orders.select_order(summaries, data.row_count)
    default_orders = (
        (1, 2, 3)
        if measured_count < _SHORT_RECORD_ROWS or p > 1
        else (2, 3, 4)
        if measured_count < _LONG_RECORD_ROWS
        else (2, 3, 4, 6)
    )
    first_stage = [
        summary
        for summary in summaries
        if summary.order in default_orders
        or (summary is selected_order and _ROWS_PER_FIRST_STAGE_STATE * summary.order * p < measured_count)
    ] or summaries
    larger_networks = [
        (summary.order, summary.taps)
        for summary in summaries
        if summary.order > default_orders[-1]
        and all(summary is not selected for selected in first_stage)
        and _ROWS_PER_STATE * summary.order * p < measured_count
    ]
    # A lag of many states looks like a dead time to a small linear model, so none is tried as well.
    undelayed = [
        (summary.order, analysis.min_delays)
        for summary in first_stage
        if max(d for _, d in summary.taps) <= _MAX_LAG_CHAIN_DELAY
    ]
    shapes = [(summary.order, summary.taps) for summary in first_stage] + undelayed
    networks, linear = (
        build_candidates(shapes),
        build_candidates(
            [*shapes, *((summary.order, summary.taps) for summary in (summaries[0], selected_order))]
        ),
    )
    if analysis.has_slow_mode:
        # An integrator is usually measured under feedback, which can be mistaken for any dead time.
        low_order = [
            (n, variant) for n, taps in shapes if states or n <= 3 for variant in (analysis.min_delays, taps)
        ]
        networks, linear = (
            networks + build_candidates(low_order, True),
            linear + build_candidates(low_order, True),
        )
    return CandidatePool(linear, networks, build_candidates(larger_networks))


def _propose_for_series(data: Dataset, delays: tuple[int, ...] | None) -> CandidatePool:
    if delays is None:
        best = select_autoregressive_order(data)
        depths = sorted(
            {best, *(depth for depth in (2, 4, 8) if depth < best or 25 * depth < data.row_count)}
        )
    feedbacks = [tuple(range(1, depth + 1)) for depth in depths] if delays is None else [delays]
    candidates = [Candidate(Structure(data.output_count, (), feedback=feedback)) for feedback in feedbacks]
    return CandidatePool(candidates, candidates)
