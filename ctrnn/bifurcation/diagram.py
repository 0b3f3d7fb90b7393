"""`continuation`: the branches of equilibria of a one-parameter family, and their bifurcations."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ctrnn.analysis.equilibrium_search import find_equilibria
from ctrnn.analysis.state_space import validate_finite_residual
from ctrnn.bifurcation.branches import BranchTracer
from ctrnn.bifurcation.equilibrium_problem import EquilibriumProblem
from ctrnn.bifurcation.predictor_corrector import ContinuationPoint, correct_at_parameter
from ctrnn.core.arrays import Array
from ctrnn.core.records import pytree_dataclass, static_field
from ctrnn.core.validation import validate_array, validate_count, validate_number
from ctrnn.equilibrium import relax
from ctrnn.spectrum.certificates import find_contraction_certificate
from ctrnn.systems.network_flow import NetworkFlow
from ctrnn.systems.system import System, validate_concrete_states

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Fractions of the span. The inner ones find closed branches, and avoid bifurcations at round numbers.
_SEARCH_FRACTIONS = (0.0, 1.0, 0.5137, 0.2571, 0.7713)
_FINE_SEARCH_FRACTIONS = (np.arange(32) + 0.4637) / 32
_MAX_FINE_SEARCH_SIZE = 6  # up to which a search is cheap
_EQUATION_SEARCH_STRIDE = 4  # each evaluation of a user's function has the overhead of a call into JAX
_MAX_OPERATIONS = 3e10
_SEARCH_BUDGET_FRACTION, _FINE_SEARCH_BUDGET_RATIO = 1 / 30, 1 / 16
_MAX_PRINTED_POINTS = 6


@pytree_dataclass
class Branch:
    """A curve of equilibria.

    Attributes:
        parameter: The parameter at each point, of shape (M,).
        x: The states, of shape (M, N).
        stable: Whether each is stable, of shape (M,).
    """

    parameter: Array
    x: Array
    stable: Array


@pytree_dataclass
class Bifurcation:
    """A point at which the stability of an equilibrium changes.

    Attributes:
        kind: "fold", "branch" or "hopf"; for a map "fold", "branch", "period_doubling" or "torus".
        parameter: The parameter value.
        x: The state, of shape (N,).
        frequency: The angular frequency of the critical mode at a "hopf" or "torus" point, or None.
    """

    kind: str = static_field()
    parameter: float
    x: Array
    frequency: float | None = None


@pytree_dataclass
class Diagram:
    """A bifurcation diagram.

    Attributes:
        branches: The curves of equilibria, each with `parameter` (M,), `x` (M, N) and `stable` (M,).
        points: The bifurcations by increasing parameter, each with `kind`, `parameter`, `x` and `frequency`.
        finished: Whether every branch was followed to its end.
    """

    branches: list[Branch]
    points: list[Bifurcation]
    finished: bool

    def plot(self, ax: "Axes | None" = None, *, unit: int | None = None, name: str = "parameter") -> "Axes":
        """Plot one variable against the parameter, with solid lines where it is stable.

        Args:
            ax: The axes to draw on. Default: those of a new figure.
            unit: The index of the variable. Default: the one with the largest range.
            name: The label of the parameter's axis. Default "parameter".

        Returns:
            The axes.

        Raises:
            ValueError: If `unit` is out of range.
        """
        from ctrnn.bifurcation.plots import plot_diagram

        return plot_diagram(self, ax, unit, name)

    def __repr__(self) -> str:
        labels = [f"{point.kind} at {point.parameter:.7g}" for point in self.points[:_MAX_PRINTED_POINTS]]
        points = ", ".join(labels + ["..."] * (len(self.points) > _MAX_PRINTED_POINTS))
        return f"Diagram(branches={len(self.branches)}, points=[{points}], finished={self.finished})"


def continuation(
    family: Callable[[Any], System],
    span: Any,
    *,
    x0: Any = None,
    u: Any = None,
    seed: int = 0,
    effort: float = 1.0,
) -> Diagram:
    """Follow the equilibria of `family(p)` over a range of p, around folds and onto crossing branches.

    Args:
        family: A function from the number p to a `Network`, `VectorField` or `Map`. `vary` builds one.
        span: The range (first, last) of p.
        x0: States near the equilibria at `span[0]` to start from, of shape (N,) or (K, N). Default: every
            equilibrium that a search finds at five values of p, or for N ≤ 6 at 13 (37 for a network).
        u: The constant input, of shape (inputs,). Default: zero.
        seed: The seed of those searches. Default 0.
        effort: A factor on the operation budget. Default 1.

    Returns:
        The branches and their bifurcations.

    Raises:
        ValueError: If an argument is invalid, or the members of the family differ in size or class.
        ConvergenceError: If neither Newton's method nor `relax` reaches an equilibrium from x0.
    """
    span = validate_array("span", span)
    if span.shape != (2,) or span[0] == span[1]:
        raise ValueError(f"span must be two different numbers, (first, last); got {span.tolist()}")
    if not callable(family):
        raise ValueError(f"family must be a function from p to a system; got {type(family).__name__}")
    seed = validate_count("seed", seed, minimum=0)
    max_operations = _MAX_OPERATIONS * validate_number("effort", effort, greater_than=0)
    problem = EquilibriumProblem(family, span, u)
    tracer = BranchTracer(problem, max_steps=int(max_operations / problem.step_cost))
    if x0 is None:
        starts = _search_starts(problem, tracer, seed, _SEARCH_BUDGET_FRACTION * max_operations)
    else:
        starts = _correct_starts(problem, x0, u)
    branches = [_describe_branch(problem, points) for y in starts for points in tracer.trace_component(y)]
    points = [_describe_bifurcation(problem, kind, point) for kind, point in tracer.bifurcations]
    return Diagram(branches, sorted(points, key=lambda point: point.parameter), tracer.is_finished)


def _search_starts(
    problem: EquilibriumProblem, tracer: BranchTracer, seed: int, max_operations: float
) -> Iterator[Array]:
    for fraction in _SEARCH_FRACTIONS:
        equilibria = find_equilibria(problem.get_flow(fraction), seed, max_operations)
        yield from (problem.convert_from_state(x, fraction) for x in equilibria.x)
    if problem.size > _MAX_FINE_SEARCH_SIZE:
        return
    stride = 1 if isinstance(problem.get_flow(0.0), NetworkFlow) else _EQUATION_SEARCH_STRIDE
    for fraction in _FINE_SEARCH_FRACTIONS[stride // 2 :: stride]:
        if not find_contraction_certificate(flow := problem.get_flow(fraction)):
            equilibria = find_equilibria(flow, seed, _FINE_SEARCH_BUDGET_RATIO * max_operations)
            if len(equilibria) > tracer.count_solutions(fraction):
                yield from (problem.convert_from_state(x, fraction) for x in equilibria.x)


def _correct_starts(problem: EquilibriumProblem, x0: Any, u: Any) -> Iterator[Array]:
    """Yield the equilibrium next to each state or, failing that, the one that its trajectory reaches."""
    system = problem.build_system(0.0)
    for x in np.atleast_2d(validate_concrete_states(system, x0, "x0")):
        validate_finite_residual(problem.get_flow(0.0), x, "x0")
        y = correct_at_parameter(problem, problem.convert_from_state(x, 0.0), 0.0)
        yield problem.convert_from_state(relax(system, u=u, x0=x).x, 0.0) if y is None else y


def _describe_branch(problem: EquilibriumProblem, points: list[ContinuationPoint]) -> Branch:
    return Branch(
        problem.convert_to_parameter(np.array([point.y[-1] for point in points])),
        np.array([point.data.x for point in points]),
        np.array([point.data.stability.stable for point in points]),
    )


def _describe_bifurcation(problem: EquilibriumProblem, kind: str, point: ContinuationPoint) -> Bifurcation:
    critical_rate = point.data.stability.eigenvalues[abs(point.test_values).argmin()]
    frequency = float(abs(critical_rate.imag)) if kind in ("hopf", "torus") else None
    return Bifurcation(kind, float(problem.convert_to_parameter(point.y[-1])), point.data.x, frequency)
