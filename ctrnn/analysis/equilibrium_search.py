"""`equilibria`: a completeness proof where one applies, and otherwise a multistart search."""

import dataclasses
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ctrnn.analysis.active_sets import can_enumerate_active_sets, has_no_solution, solve_active_sets
from ctrnn.analysis.batches import group_points
from ctrnn.analysis.continua import find_connected_sets
from ctrnn.analysis.low_rank import find_low_rank_factors
from ctrnn.analysis.multistart import MERGE_TOLERANCE, MultistartSearch
from ctrnn.analysis.root_problems import NetworkRootProblem, build_root_problem
from ctrnn.analysis.state_space import (
    estimate_state_bounds,
    estimate_state_scale,
    is_bounded,
)
from ctrnn.analysis.subdivision import Subdivision, can_subdivide
from ctrnn.core.arrays import Array, is_traced
from ctrnn.core.validation import validate_count, validate_number
from ctrnn.linalg.operators import DenseOperator
from ctrnn.spectrum import Stability
from ctrnn.spectrum.certificates import find_contraction_certificate
from ctrnn.spectrum.kinks import find_kinks
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow
from ctrnn.systems.system import System, bind_concrete_input, validate_concrete_states, validate_system

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_OPERATIONS = 4e9  # budgets count operations and not time, so that results are reproducible
# Fractions of that budget: for the first attempt at a proof, for the search that detects a continuum, and for
# the search that follows one on approximate low-rank weights.
_FIRST_PROOF_FRACTION, _SHORT_SEARCH_FRACTION, _SECOND_SEARCH_FRACTION = 1 / 16, 1 / 32, 1 / 4
_ROUNDED_WEIGHTS_RTOL = 1e-2  # admits low-rank weights that were rounded to two or three digits
_MAX_ACTIVE_SET_ERROR = 1e-12  # separates exact solutions from those just outside their linear region
_MAX_UNRESOLVED_STARTS = 1000
_SORT_DECIMALS = 9  # rounding errors must not affect the order
_DOMAIN_SAMPLE_COUNT = 512


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Equilibria:
    """The equilibria, or the fixed points of a map, under one input.

    Attributes:
        x: The states, of shape (E, N), in lexicographic order. A continuum has one row.
        complete: Whether `proof` shows that there are no others. Always false unless the system is a network.
        proof: The method of that proof, or None.
        index_sum: The sum of the signs of det L. None if a point is degenerate.
        index_ok: For a network with a bounded activation, whether `index_sum` is 1. If it is false, an
            equilibrium is missing. None where the test does not apply.
        continua: Maps the row of each continuum to a sample (M, N) of its points.
        rank: The number of unknowns of the search: N, or the rank of low-rank weights.
        batch: The `Stability` of all rows as one batch.
        flow: The equation under the input.
    """

    x: Array
    complete: bool
    proof: str | None
    index_sum: int | None
    index_ok: bool | None
    continua: dict[int, Array]
    rank: int
    batch: Stability
    flow: DynamicalSystem

    @cached_property
    def stability(self) -> list[Stability]:
        """The `Stability` of each row of x."""
        return [self.batch[row] for row in range(len(self.x))]

    def __len__(self) -> int:
        return len(self.x)

    def plot(
        self, ax: "Axes | None" = None, *, basis: Any = None, trajectories: Any = None, dimensions: Any = None
    ) -> "Axes":
        """Plot the equilibria with their unstable directions: in the phase line or plane, or in a projection.

        Args:
            ax: The axes to draw on. Default: those of a new figure.
            basis: The directions to project on, as the columns of an array (N, 2) or (N, 3). Default: the
                principal components of `trajectories`, or else of the equilibria.
            trajectories: Trials to overlay: an array (T, N) or (K, T, N), a `Trajectory`, or a list of them.
            dimensions: 2 or 3. Default: that of `basis` or `ax`, or else 2.

        Returns:
            The axes.

        Raises:
            ValueError: If a shape does not match the system or `ax`.
        """
        from ctrnn.analysis.plots import plot_phase_portrait
        from ctrnn.analysis.projection import View

        return plot_phase_portrait(self, View(self.x.shape[1], ax, basis, trajectories, dimensions))

    def __repr__(self) -> str:
        continua = f", continua={len(self.continua)}" if self.continua else ""
        return (
            f"Equilibria(found={len(self)}, complete={self.complete}, index_sum={self.index_sum}{continua})"
        )


def equilibria(net: System, *, u: Any = None, starts: Any = None, seed: int = 0, effort: float = 1.0) -> Any:
    """Find the stable points, saddles and sources under a constant input, each once, to full precision.

    Args:
        net: A `Network`, `VectorField` or `Map`. The search starts in the `bounds` of the last two, and also
            reports what it reaches outside them.
        u: The constant input, of shape (inputs,) or (K, inputs). Default: zero.
        starts: Additional starts for Newton's method, of shape (N,) or (M, N), used under every input.
        seed: The seed of the random starts. Default 0.
        effort: A factor on the operation budget of the proof and the search, for each input. Default 1.

    Returns:
        An `Equilibria`, or for a batch of inputs a list with one for each.

    Raises:
        ValueError: If an argument is invalid or traced, or the function is nowhere finite in `bounds`.
    """
    net = validate_system(net)
    u, seed = net.validate_input(u), validate_count("seed", seed, minimum=0)
    if u.ndim == 2 and not is_traced(u):
        return [equilibria(net, u=row, starts=starts, seed=seed, effort=effort) for row in u]
    flow = bind_concrete_input(net, u)
    max_operations = _MAX_OPERATIONS * validate_number("effort", effort, greater_than=0)
    if starts is not None:
        starts = np.atleast_2d(validate_concrete_states(net, starts, "starts"))
    if not isinstance(flow, NetworkFlow):
        low, high = estimate_state_bounds(flow)
        samples = np.random.default_rng(0).uniform(low, high, (_DOMAIN_SAMPLE_COUNT, net.size))
        samples = samples if starts is None else np.vstack([starts, samples])
        if not np.isfinite(flow.compute_residual(samples)).all(axis=1).any():
            raise ValueError("function returns NaN or infinity at every start; check parameters and bounds")
    return find_equilibria(flow, seed, max_operations, starts)


def find_equilibria(
    flow: DynamicalSystem, seed: int, max_operations: float, starts: Array | None = None
) -> Equilibria:
    """Run `equilibria` on validated arguments."""
    problem = build_root_problem(flow, find_low_rank_factors(flow))
    search, proof = MultistartSearch(problem, seed), None
    if starts is not None:
        search.add_starts(problem.convert_from_states(starts))
    if not isinstance(problem, NetworkRootProblem):
        low, high = estimate_state_bounds(flow)
        search.add_starts(problem.convert_from_states(np.array([(low + high) / 2, np.clip(0, low, high)])))
        search.run_rounds(max_operations)
    elif can_subdivide(problem):
        proof = _search_by_subdivision(problem, search, max_operations)
    else:
        proof = _search_network(problem, search, seed, max_operations)
    sets = _group_roots(search)
    x = problem.convert_to_states(np.array([members[0] for members in sets]).reshape(-1, problem.size))
    order = np.lexsort((x / estimate_state_scale(flow)).round(_SORT_DECIMALS).T[::-1])
    index_sum = int(search.signs.sum()) if search.signs.all() else None
    return Equilibria(
        x=x[order],
        complete=proof is not None,
        proof=proof,
        index_sum=index_sum,
        index_ok=index_sum == 1 if index_sum is not None and is_bounded(flow) else None,
        continua={
            row: problem.convert_to_states(sets[index])
            for row, index in enumerate(order)
            if len(sets[index]) > 1
        },
        rank=problem.size,
        batch=Stability.from_states(flow, x[order], problem.factors),
        flow=flow,
    )


def _search_by_subdivision(
    problem: NetworkRootProblem, search: MultistartSearch, max_operations: float
) -> str | None:
    """Add the roots to `search`, and return the name of the proof if it succeeds."""
    subdivision = Subdivision(problem)
    subdivision.process_boxes(_FIRST_PROOF_FRACTION * max_operations)
    if not subdivision.is_finished:
        # A continuum would exhaust any budget, and a short search detects it.
        search.run_rounds(_SHORT_SEARCH_FRACTION * max_operations)
        if search.signs.all():
            subdivision.process_boxes(max_operations)
    roots = problem.find_roots(subdivision.root_estimates)[0]
    search.add_roots(roots)
    if subdivision.is_proof_of(roots) and search.signs.all() and search.signs.sum() == 1:
        return "interval subdivision"
    centers = subdivision.unresolved_centers
    stride = len(centers) // _MAX_UNRESOLVED_STARTS + 1
    search.add_starts(np.vstack([np.zeros(problem.size), centers[::stride]]))
    search.run_rounds(max_operations)
    return None


def _search_network(
    problem: NetworkRootProblem, search: MultistartSearch, seed: int, max_operations: float
) -> str | None:
    """Add the roots to `search`, and return the name of any proof that applies without subdivision."""
    flow = problem.flow
    if can_enumerate_active_sets(flow):
        drives, interior_count, is_conclusive = solve_active_sets(flow)
        search.add_starts(candidates := problem.convert_from_drives(drives))
        exact_drives = drives[problem.compute_error(candidates) < _MAX_ACTIVE_SET_ERROR]
        distinct_count = len(group_points(exact_drives, MERGE_TOLERANCE, problem.scale)[0])
        if is_conclusive and len(search.roots) >= max(distinct_count, interior_count):
            return "trying every set of active units"
    is_linear, origin = flow.activation.name == "linear", np.zeros((1, problem.size))
    search.add_starts(origin)
    if is_linear and not len(search.roots):
        matrix = flow.build_linearization(np.ones(1)).build_matrix()
        if has_no_solution(matrix, flow.constant):
            return "linearity"
    if is_linear or find_contraction_certificate(flow):
        if not len(search.roots):
            search.run_rounds(max_operations)
        if len(search.roots) == 1 and search.signs.all():
            return "linearity" if is_linear else "contraction"
    # Rounding the weights destroys their low rank, but hardly moves the equilibria.
    if problem.factors is None and (factors := find_low_rank_factors(flow, _ROUNDED_WEIGHTS_RTOL)):
        approximation = flow.replace_fields(weights=DenseOperator(factors[0] @ factors[1].T))
        drives = approximation.compute_drive(find_equilibria(approximation, seed, max_operations).x)
        search.add_starts(problem.convert_from_drives(drives))
        max_operations *= _SECOND_SEARCH_FRACTION
    search.run_rounds(max_operations)
    return None


def _group_roots(search: MultistartSearch) -> list[Array]:
    """Return the roots in connected sets. One on a kink may end a continuum, even if it is regular."""
    if search.signs.all():
        return list(search.roots[:, None])
    problem, states = search.problem, search.problem.convert_to_states(search.roots)
    floor = np.broadcast_to(estimate_state_scale(problem.flow), states.shape)
    is_candidate = (search.signs == 0) | find_kinks(problem.flow, states, floor)
    return [*search.roots[~is_candidate, None], *find_connected_sets(problem, search.roots[is_candidate])]
