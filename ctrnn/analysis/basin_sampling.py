"""`basins`: Monte Carlo estimates of basin volumes, with Clopper-Pearson confidence intervals."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from ctrnn.analysis.attractor_result import Attractor, describe_equilibrium
from ctrnn.analysis.basin_assignment import assign_to_attractors, match_attractors
from ctrnn.analysis.batches import group_points
from ctrnn.analysis.motion import classify_motion
from ctrnn.analysis.root_problems import find_nearby_equilibrium
from ctrnn.analysis.state_space import (
    estimate_motion_scale,
    estimate_state_bounds,
    normalize_system,
    validate_finite_residual,
)
from ctrnn.analysis.transients import compute_step_limit, integrate_states, integrate_transient
from ctrnn.core.arrays import Array
from ctrnn.core.records import format_value
from ctrnn.core.status import Status
from ctrnn.core.validation import validate_array, validate_count, validate_number
from ctrnn.equilibrium import relax
from ctrnn.presentation import figures
from ctrnn.spectrum.certificates import find_contraction_certificate
from ctrnn.systems.system import System, bind_concrete_input

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_OPERATIONS = 1e10  # for the first trajectory that is classified
_BUDGET_DECAY = 0.6  # for each further one
_MAX_CLASSIFIED_TRAJECTORIES = 8
_MAX_START_ENTRIES = 2**27  # 1 GB
_EXPONENT_COUNT = 3  # enough to distinguish a torus from chaos
_TRANSIENT_RTOL = 1e-6
_MERGE_TOLERANCE = 1e-6  # a hundred times the tolerance of `relax`
_RETURN_RTOL, _MAX_RETURN_DISTANCE = 1e-8, 1e-4  # the distance is relative to speed times period
_MAX_PLOTTED_BASINS = 20
_UNDECIDED = 0  # the label of states that are still moving
_STATUS_OUTCOMES = {Status.UNSTABLE: "unstable", Status.MARGINAL: "marginal", Status.DIVERGED: "diverged"}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Basins:
    """The F distinct outcomes of random starts, the most frequent first.

    Attributes:
        kinds: The `kind` of each outcome's attractor. Starts that reached none are "marginal" (at an
            equilibrium of undetermined stability, as on a continuum), "unstable", "diverged" or "undecided".
        attractors: The `Attractor` of each outcome, or None.
        shares: The fraction of the starts with each outcome, of shape (F,).
        intervals: Exact binomial confidence intervals of those fractions, of shape (F, 2).
        starts: The starts, of shape (K, N).
        labels: The index of each start's outcome, of shape (K,).
    """

    kinds: list[str]
    attractors: list[Attractor | None]
    shares: Array
    intervals: Array
    starts: Array
    labels: Array

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plot the fractions of the twenty largest basins, with their confidence intervals.

        Args:
            ax: The axes to draw on. Default: those of a new figure.

        Returns:
            The axes.
        """
        ax, rows = figures.create_axes(ax), slice(_MAX_PLOTTED_BASINS)
        errors = 100 * abs(self.intervals[rows].T - self.shares[rows])
        colors = [
            figures.LIGHT_BLUE if kind == "equilibrium" else figures.PURPLE for kind in self.kinds[rows]
        ]
        names = [f"{kind} {index}" for index, kind in enumerate(self.kinds[rows])]
        ax.barh(
            names, 100 * self.shares[rows], xerr=errors, color=colors, ecolor=figures.TEXT_COLOUR, capsize=3
        )
        ax.invert_yaxis()
        return figures.set_labels(ax, "fraction of starts, %", title="Basins")

    def __repr__(self) -> str:
        return f"Basins(kinds={format_value(self.kinds)}, shares={format_value(self.shares)})"


def basins(
    net: System,
    *,
    u: Any = None,
    samples: int = 1000,
    region: Any = None,
    confidence: float = 0.95,
    seed: int = 0,
    effort: float = 1.0,
) -> Basins:
    """Follow starts that are uniform in a box, and count how many reach each attractor.

    Args:
        net: A `Network`, `VectorField` or `Map`.
        u: The constant input, of shape (inputs,). Default: zero.
        samples: The number of starts. Default 1000.
        region: The box (low, high), each a number or of shape (N,). Default: for a network, the box that the
            activation's range implies; otherwise `bounds`, or (-1, 1) if there are none.
        confidence: The level of the confidence intervals. Default 0.95.
        seed: The seed of the starts. Default 0.
        effort: A factor on the operation budget. Default 1.

    Returns:
        The attractors and the fractions of the starts that reach them.

    Raises:
        ValueError: If an argument is invalid or traced, or the function is not finite at a start.
    """
    from scipy.special import betaincinv

    flow, seed = bind_concrete_input(net, u, allow_batch=False), validate_count("seed", seed, minimum=0)
    samples = validate_count("samples", samples, maximum=_MAX_START_ENTRIES // net.size)
    if not validate_number("confidence", confidence, greater_than=0) < 1:
        raise ValueError(f"confidence must lie between 0 and 1; got {confidence}")
    max_operations = _MAX_OPERATIONS * validate_number("effort", effort, greater_than=0)
    low, high = estimate_state_bounds(flow) if region is None else _validate_region(region, net.size)
    starts = np.random.default_rng(seed).uniform(low, high, (samples, net.size))
    validate_finite_residual(flow, starts, "region, whose default is bounds or else (-1, 1)")
    net, units = normalize_system(net, flow)
    labeler = _OutcomeLabeler(net, starts / units, estimate_motion_scale(flow, starts))
    labeler.label_moving_states(seed, max_operations)
    labels = np.resize(labeler.labels, samples)

    counts = np.bincount(labels, minlength=len(labeler.outcomes))
    order = np.argsort(-counts, kind="stable")
    outcomes = [labeler.outcomes[label] for label in order[: np.count_nonzero(counts)]]
    counts, tail = counts[order][: len(outcomes)], (1 - confidence) / 2
    lower = betaincinv(counts, samples - counts + 1, tail)
    upper = np.where(
        counts == samples, 1.0, betaincinv(counts + 1, np.maximum(samples - counts, 1), 1 - tail)
    )
    return Basins(
        [outcome if isinstance(outcome, str) else outcome.kind for outcome in outcomes],
        [None if isinstance(outcome, str) else outcome.scale_states(units) for outcome in outcomes],
        counts / samples,
        np.column_stack([lower, upper]),
        starts,
        np.argsort(order)[labels],
    )


def _validate_region(region: Any, size: int) -> tuple[Array, Array]:
    corners = validate_array("region", region)
    if corners.shape not in [(2,), (2, size)] or (corners[0] > corners[1]).any():
        raise ValueError(f"region must be (low, high), of shape (2,) or (2, {size}), with low ≤ high")
    return corners[0], corners[1]


class _OutcomeLabeler:
    """The known `outcomes`, and in `labels` the index of each start's. A contraction has only one label."""

    def __init__(self, net: System, starts: Array, scale: float) -> None:
        self._net, self._flow, self._scale, self._has_relaxed = net, bind_concrete_input(net), scale, False
        self.outcomes: list[Attractor | str] = ["undecided", *_STATUS_OUTCOMES.values()]
        root = None
        if find_contraction_certificate(self._flow):
            starts, root = starts[:1], find_nearby_equilibrium(self._flow, starts[0])
        if root is None:
            self._x, status = integrate_transient(net, starts, _TRANSIENT_RTOL)
        else:
            self._x, status = root[None], np.array([Status.STABLE])
        self.labels = np.full(len(starts), _UNDECIDED)
        self._label_by_status(np.arange(len(starts)), status)

    def label_moving_states(self, seed: int, max_operations: float) -> None:
        """Classify one moving state, label the others that share its attractor, and repeat."""
        exponent_count = min(self._net.size, _EXPONENT_COUNT)
        for _ in range(_MAX_CLASSIFIED_TRAJECTORIES):
            if not (rows := np.flatnonzero(self.labels == _UNDECIDED)).size:
                return
            result = classify_motion(
                self._net, self._x[rows[0]], exponent_count, seed, max_operations, self._scale
            )
            # A divergence that `relax` did not detect is too slow to follow for each start.
            if result.kind == "undecided" or (result.kind == "diverged" and self._has_relaxed):
                return self._label_by_proximity(rows, self._get_attractors())
            if result.is_neutral and not result.is_invariant_circle:
                self._label_neutral_states(rows, result)
            elif result.kind in ("equilibrium", "diverged"):
                self._label_slow_states(rows, result)
            else:
                self._label_recurrent_states(rows, result)
            max_operations *= _BUDGET_DECAY

    def _get_attractors(self, kind: str | None = None) -> dict[int, Attractor]:
        return {
            label: outcome
            for label, outcome in enumerate(self.outcomes)
            if isinstance(outcome, Attractor) and kind in (None, outcome.kind)
        }

    def _label_by_status(self, rows: Array, status: Array) -> None:
        for member, name in _STATUS_OUTCOMES.items():
            self.labels[rows[status == member]] = self.outcomes.index(name)
        stable_rows, known = rows[status == Status.STABLE], self._get_attractors("equilibrium")
        points = np.vstack([*(equilibrium.x for equilibrium in known.values()), self._x[stable_rows]])
        representatives, groups = group_points(points, _MERGE_TOLERANCE, self._scale)
        new_points = points[representatives[len(known) :]]
        labels = np.array([*known, *range(len(self.outcomes), len(self.outcomes) + len(new_points))], int)
        self.labels[stable_rows] = labels[groups[len(known) :]]
        self.outcomes += [describe_equilibrium(self._flow, x, Status.STABLE) for x in new_points]

    def _label_by_proximity(self, rows: Array, attractors: dict[int, Attractor]) -> None:
        if attractors and len(rows):
            indices = assign_to_attractors(self._flow, self._x[rows], list(attractors.values()), self._scale)
            self.labels[rows] = np.array([*attractors, _UNDECIDED])[indices]

    def _label_slow_states(self, rows: Array, result: Attractor) -> None:
        """Label the first of `rows`, which had a long transient, and relax the others."""
        self._x[rows[0]] = result.x
        self._label_by_status(
            rows[:1], np.array([Status.DIVERGED if result.status is None else result.status])
        )
        if result.kind == "equilibrium":
            self._label_by_proximity(rows[1:], self._get_attractors())
        if len(rows := np.flatnonzero(self.labels == _UNDECIDED)) and not self._has_relaxed:
            x = self._x[rows]
            relaxation = relax(self._net, x0=x, throw=False, max_steps=compute_step_limit(x))
            self._x[rows], self._has_relaxed = relaxation.x, True
            self._label_by_status(rows, relaxation.status)

    def _label_recurrent_states(self, rows: Array, result: Attractor) -> None:
        candidates = self._get_attractors(result.kind)
        index = match_attractors(list(candidates.values()), result.x[None], self._scale)[0]
        self.labels[rows[0]] = [*candidates, len(self.outcomes)][index]
        if index < 0:
            self.outcomes.append(result)
        self._label_by_proximity(rows[1:], self._get_attractors())

    def _label_neutral_states(self, rows: Array, result: Attractor) -> None:
        """Label the states that approach a marginal point, or that have the period of a family of cycles."""
        if result.period is None:
            label = self.outcomes.index("marginal")
            self._label_by_proximity(rows, self._get_attractors() | {label: result})
        else:
            label, x = len(self.outcomes), self._x[rows]
            returned = integrate_states(self._flow, x, np.full(len(rows), result.period), _RETURN_RTOL)[0]
            path_length = result.period * abs(self._flow.compute_velocity(returned)).max(axis=1)
            self.labels[rows[abs(returned - x).max(axis=1) < _MAX_RETURN_DISTANCE * path_length]] = label
            self.outcomes.append(result)
        self.labels[rows[0]] = label
