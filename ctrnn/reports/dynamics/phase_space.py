"""The computations of the report: the equilibrium of each pattern, and the phase space under one input."""

import dataclasses
from typing import Any

import numpy as np

from ctrnn.analysis import Basins, Equilibria, basins, equilibria
from ctrnn.analysis.low_rank import has_low_rank_spectrum
from ctrnn.analysis.state_space import (
    estimate_state_bounds,
    estimate_state_scale,
    get_user_bounds,
    is_bounded,
)
from ctrnn.analysis.transients import EQUILIBRIUM_STATUSES
from ctrnn.core.arrays import Array
from ctrnn.core.status import Status
from ctrnn.core.validation import get_batch_size
from ctrnn.equilibrium import relax
from ctrnn.reports.dynamics.equilibrium_summary import (
    EquilibriumSummary,
    needs_partial_spectrum,
    summarize_equilibrium,
    summarize_large_equilibrium,
)
from ctrnn.spectrum import Stability
from ctrnn.systems.system import System, bind_concrete_input

_MAX_GAIN_OPERATIONS = 4e8  # transient gains times N³, with a floor for small N
_SAMPLE_COUNTS = {16: 1024, 128: 256, 1024: 64, np.inf: 16}  # the starts for the basins, by the largest N
_MATCH_TOLERANCE = 1e-5  # between an attractor and an equilibrium: far above the error of either


@dataclasses.dataclass(frozen=True)
class PatternResult:
    """The outcome of one input pattern. `point` is None unless the state reached an equilibrium."""

    name: str
    u: Array
    status: Status
    point: EquilibriumSummary | None
    recalled: bool | None

    @property
    def severity(self) -> tuple[bool, bool, float]:
        """A sort key that is largest for failures, then for wrong recalls, then for small margins."""
        return self.status != Status.STABLE, self.recalled is False, -self.point.margin if self.point else 0


@dataclasses.dataclass(frozen=True)
class PhaseSpaceSummary:
    """The equilibria and basins under one input. `rows` has the index in `points` of each basin, or None."""

    equilibria: Equilibria
    points: list[EquilibriumSummary]
    basins: Basins
    rows: list[int | None]


def _compute_max_gain_count(size: int) -> int:
    return int(_MAX_GAIN_OPERATIONS / (size**3 + 1e6))


def analyze_patterns(net: System, u: Array, x0: Array, names: Any, recalled: Any) -> list[PatternResult]:
    """Relax each pattern and summarise its equilibrium."""
    count = get_batch_size(u=u, x0=x0) or 1
    u, x0 = (np.broadcast_to(array, (count, array.shape[-1])) for array in (u, x0))
    relaxation, batch_flow, results = relax(net, u=u, x0=x0, throw=False), bind_concrete_input(net, u), []
    include_gain = count <= _compute_max_gain_count(net.size)
    for row, (x, status) in enumerate(zip(relaxation.x, relaxation.status, strict=True)):
        flow = batch_flow.select_patterns(row)
        if status not in EQUILIBRIUM_STATUSES:
            point = None
        elif needs_partial_spectrum(flow):
            point = summarize_large_equilibrium(flow, x, status == Status.STABLE)
        else:
            point = summarize_equilibrium(flow, x, Stability.from_states(flow, x), include_gain=include_gain)
        name, is_recalled = str(row if names is None else names[row]), None
        if recalled is not None:
            is_recalled = bool(recalled[row])
        results.append(PatternResult(name, u[row], Status(status), point, is_recalled))
    return results


def analyze_phase_space(
    net: System, u: Array, known_equilibria: list[Array], seed: int, effort: float
) -> PhaseSpaceSummary:
    """Sample the basins, and then search for equilibria with their attractors among the starts."""
    samples = next(count for max_size, count in _SAMPLE_COUNTS.items() if net.size <= max_size)
    outcomes = basins(net, u=u, samples=samples, seed=seed, effort=effort)
    starts = [
        each.x for each in outcomes.attractors if each and each.kind == "equilibrium"
    ] + known_equilibria
    result = equilibria(net, u=u, starts=starts or None, seed=seed, effort=effort)
    # An equilibrium outside the default box may bound another basin.
    low, high = estimate_state_bounds(result.flow)
    has_fixed_box = is_bounded(result.flow) or get_user_bounds(result.flow)
    if not has_fixed_box and ((result.x < low) | (result.x > high)).any():
        corners = np.vstack([low, high, 2 * result.x])
        region = corners.min(axis=0), corners.max(axis=0)
        outcomes = basins(net, u=u, samples=samples, region=region, seed=seed, effort=effort)
    rows = [
        _find_row(result, each.x) if each and each.kind == "equilibrium" else None
        for each in outcomes.attractors
    ]
    return PhaseSpaceSummary(result, _summarize_equilibria(result, rows), outcomes, rows)


def _find_row(result: Equilibria, x: Array) -> int | None:
    distances = (abs(result.x - x) / abs(x).clip(estimate_state_scale(result.flow))).max(axis=1)
    return int(distances.argmin()) if len(distances) and distances.min() < _MATCH_TOLERANCE else None


def _summarize_equilibria(result: Equilibria, attracting_rows: list[int | None]) -> list[EquilibriumSummary]:
    flow, batch = result.flow, result.batch
    if needs_partial_spectrum(flow) and not has_low_rank_spectrum(flow):
        return [
            summarize_large_equilibrium(flow, x, row in attracting_rows) for row, x in enumerate(result.x)
        ]
    if not len(result):
        return []
    # Transient growth matters most where the margin is smallest.
    by_margin = np.argsort(np.where(batch.stable, batch.margin, np.inf), kind="stable")
    gain_rows = set(by_margin[: _compute_max_gain_count(len(flow.tau))])
    return [
        summarize_equilibrium(flow, x, batch[row], include_gain=row in gain_rows)
        for row, x in enumerate(result.x)
    ]
