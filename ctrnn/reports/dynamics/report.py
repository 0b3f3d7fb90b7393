"""`analyze`: the stability report, as an HTML page, a text summary and JSON."""

import dataclasses
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ctrnn.analysis.plots import plot_phase_portrait
from ctrnn.analysis.projection import View
from ctrnn.bifurcation.diagram import Diagram, continuation
from ctrnn.bifurcation.families import vary
from ctrnn.core.arrays import Array
from ctrnn.core.validation import validate_count, validate_number
from ctrnn.memory import Memory
from ctrnn.presentation.page import Page, Report, format_text_table
from ctrnn.reports.dynamics import layout, summary_text
from ctrnn.reports.dynamics.equilibrium_summary import EquilibriumSummary, needs_partial_spectrum
from ctrnn.reports.dynamics.phase_space import (
    PatternResult,
    PhaseSpaceSummary,
    analyze_patterns,
    analyze_phase_space,
)
from ctrnn.spectrum import Stability
from ctrnn.spectrum.certificates import find_contraction_certificate, find_symmetrizer
from ctrnn.spectrum.plots import plot_eigenvalues, plot_multipliers
from ctrnn.systems.network import Network
from ctrnn.systems.system import System, bind_concrete_input, validate_concrete_states

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_SUMMARY_ROWS, _MAX_SUMMARY_COLUMNS = 10, 5
_ATTRACTOR_FIELDS = ("period", "multipliers", "lyapunov", "uncertainty")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Analysis(Report):
    """A stability report.

    Attributes:
        network: The system.
        patterns: The status and equilibrium of each input pattern. Empty without patterns.
        least_stable_pattern: The least stable pattern, to whose input `phase_space` and `diagram` refer, or
            None.
        phase_space: The equilibria and the basins.
        contraction: The test that proves a network globally stable, or None.
        has_energy: Whether the system is a network with an energy function.
        parameter: The name of the bifurcation parameter, or None.
        diagram: The bifurcation diagram, or None.
    """

    network: System
    patterns: list[PatternResult]
    least_stable_pattern: PatternResult | None
    phase_space: PhaseSpaceSummary
    contraction: str | None
    has_energy: bool
    parameter: str | None
    diagram: Diagram | None

    @property
    def verdict(self) -> str:
        """The main result in a sentence or two."""
        return summary_text.describe_verdict(self)[0]

    @cached_property
    def critical_point(self) -> EquilibriumSummary | None:
        """The equilibrium shown in detail: the least stable pattern's, or that with the smallest margin."""
        if self.least_stable_pattern and self.least_stable_pattern.point:
            return self.least_stable_pattern.point
        return min(
            self.phase_space.points, key=lambda point: (not point.stable, abs(point.margin)), default=None
        )

    @cached_property
    def critical_stability(self) -> Stability | None:
        """The linearisation at `critical_point`, unless the system is too large for its whole spectrum."""
        flow = self.phase_space.equilibria.flow
        if self.critical_point is None or needs_partial_spectrum(flow):
            return None
        return Stability.from_states(flow, self.critical_point.x)

    @property
    def has_partial_spectrum(self) -> bool:
        """Whether only the rightmost eigenvalues of some Jacobian were computed."""
        points = [*self.phase_space.points, *(pattern.point for pattern in self.patterns if pattern.point)]
        return any(len(point.eigenvalues) < self.network.size for point in points)

    def plot(
        self, ax: "Axes | None" = None, *, basis: Any = None, trajectories: Any = None, dimensions: Any = None
    ) -> "Axes":
        """Plot the phase portrait: for N = 2 with nullclines and basins, and for larger N in a projection.

        Args:
            ax: The axes to draw on. Default: those of a new figure.
            basis: As in `Equilibria.plot`.
            trajectories: As in `Equilibria.plot`.
            dimensions: As in `Equilibria.plot`.

        Returns:
            The axes.
        """
        summary, view = self.phase_space, View(self.network.size, ax, basis, trajectories, dimensions)
        return plot_phase_portrait(
            summary.equilibria, view, summary.basins, [point.kind for point in summary.points]
        )

    def plot_spectra(self, ax: "Axes | None" = None) -> "Axes":
        """Plot the eigenvalues or multipliers of every pattern's equilibrium, or else of every equilibrium.

        Args:
            ax: The axes to draw on. Default: those of a new figure.

        Returns:
            The axes.

        Raises:
            ValueError: If no equilibrium was found.
        """
        points: list[Any] = [
            pattern.point for pattern in self.patterns if pattern.point
        ] or self.phase_space.points
        if not points:
            raise ValueError("no equilibrium was found, so there is no spectrum to draw")
        if self.phase_space.equilibria.flow.is_discrete:
            return plot_multipliers(np.concatenate([point.multipliers for point in points]), ax)
        return plot_eigenvalues(np.concatenate([point.eigenvalues for point in points]), ax)

    def plot_margins(self, ax: "Axes | None" = None) -> "Axes":
        """Plot the margin of each pattern.

        Args:
            ax: The axes to draw on. Default: those of a new figure.

        Returns:
            The axes.
        """
        return layout.plot_margins(self.patterns, ax)

    def get_results(self) -> dict[str, Any]:
        """Return the results by their JSON keys."""
        net, summary = self.network, self.phase_space
        equilibria, basins = summary.equilibria, summary.basins
        description: dict[str, Any] = {"units": net.size}
        if isinstance(net, Network):
            description |= {"activation": summary_text.get_function_name(net.activation), "form": net.form}
        else:
            description |= {"class": type(net).__name__, "dt": getattr(net, "dt", None)}
        outcomes = zip(
            basins.kinds, basins.attractors, basins.shares, basins.intervals, summary.rows, strict=True
        )
        return {
            "verdict": self.verdict,
            "network": description,
            "global_stability": {"contraction": self.contraction, "energy": self.has_energy},
            "spectrum": "rightmost part" if self.has_partial_spectrum else "full",
            "patterns": [
                {"name": pattern.name, "status": pattern.status, "recalled": pattern.recalled}
                | {"equilibrium": pattern.point and pattern.point.to_dict()}
                for pattern in self.patterns
            ],
            "weakest_pattern": self.least_stable_pattern and self.least_stable_pattern.name,
            "equilibria": [
                point.to_dict() | {"continuum": row in equilibria.continua}
                for row, point in enumerate(summary.points)
            ],
            "complete": equilibria.complete,
            "proof": equilibria.proof,
            "index_sum": equilibria.index_sum,
            "starts": len(basins.starts),
            "basins": [
                {"kind": kind, "share": fraction, "interval": interval, "equilibrium": row}
                | {name: getattr(attractor, name, None) for name in _ATTRACTOR_FIELDS}
                for kind, attractor, fraction, interval, row in outcomes
            ],
            "parameter": self.parameter,
            "continuation": self.diagram,
        }

    def summary(self) -> str:
        """Return a few lines for a terminal, the verdict first."""
        table = (
            layout.build_pattern_table(self)
            if self.patterns
            else layout.build_equilibrium_table(self.phase_space)
        )
        columns, rows = table
        lines = [self.verdict, f"({summary_text.describe_system(self.network)})"]
        if rows:
            cells = [row[:_MAX_SUMMARY_COLUMNS] for row in rows[:_MAX_SUMMARY_ROWS]]
            lines += ["", format_text_table(columns[:_MAX_SUMMARY_COLUMNS], cells)]
        if len(rows) > _MAX_SUMMARY_ROWS:
            lines.append(f"... and {len(rows) - _MAX_SUMMARY_ROWS:,} more")
        lines += ["", summary_text.describe_global_stability(self)]
        if self.has_partial_spectrum:
            lines.append(summary_text.PARTIAL_SPECTRUM_NOTE)
        if self.diagram:
            labels = [
                f"{point.kind} at {point.parameter:.9g}" for point in self.diagram.points[:_MAX_SUMMARY_ROWS]
            ]
            lines.append(f"Bifurcations in {self.parameter}: {', '.join(labels) or 'none'}.")
        return "\n".join(lines)

    def build_page(self) -> Page:
        """Return the page, with its figures drawn."""
        return layout.PageBuilder(self).build_page()


def analyze(
    net: System | Memory,
    *,
    u: Any = None,
    x0: Any = None,
    parameter: str | None = None,
    span: Any = None,
    seed: int = 0,
    effort: float = 1.0,
) -> Analysis:
    """Report a system's equilibria and their stability, its other attractors, and their basins.

    With a memory, a batch u or a start x0, the report covers each pattern, and then analyses the phase space
    under the input of the least stable one.

    Args:
        net: A `Network`, `VectorField`, `Map` or `Memory`.
        u: The constant input, of shape (inputs,) or (K, inputs). Default: zero, or a memory's patterns.
        x0: The start of each pattern, of shape (N,) or (K, N). Default: zero.
        parameter: A name that `vary` accepts, to add a bifurcation diagram. Default: none.
        span: The range (first, last) of that parameter. Default: a range around its current value.
        seed: The seed of every search. Default 0.
        effort: A factor on the operation budget of every search. Default 1.

    Returns:
        The report, which prints as a summary and saves as HTML or JSON.

    Raises:
        ValueError: If an argument is invalid or traced.
    """
    names = recalled = None
    if isinstance(net, Memory):
        if u is None and x0 is None:
            (u, x0), names, recalled = net.inputs(), net.dataset.names, net.stored
        net = net.network
    flow, u = bind_concrete_input(net, u), net.validate_input(u)
    seed, effort = validate_count("seed", seed, minimum=0), validate_number("effort", effort, greater_than=0)
    if parameter is not None:
        vary(net, parameter)  # rejects an unknown name before any computation
    elif span is not None:
        raise ValueError("span needs a parameter to vary, such as parameter='gain'")

    patterns, least_stable_pattern, diagram = [], None, None
    if u.ndim == 2 or x0 is not None:
        patterns = analyze_patterns(net, u, validate_concrete_states(net, x0, "x0"), names, recalled)
        least_stable_pattern = max(patterns, key=lambda pattern: pattern.severity)
        u = least_stable_pattern.u
    if parameter is not None:
        family, value = vary(net, parameter, u=u)
        span = _choose_span(net, parameter.strip(), value) if span is None else span
        diagram = continuation(family, span, seed=seed, effort=effort / 2)
    summary = analyze_phase_space(
        net,
        u,
        [least_stable_pattern.point.x] if least_stable_pattern and least_stable_pattern.point else [],
        seed,
        effort,
    )
    has_energy = (
        isinstance(net, Network)
        and isinstance(net.activation, str)
        and find_symmetrizer(net.weights) is not None
    )
    contraction = find_contraction_certificate(flow)
    return Analysis(net, patterns, least_stable_pattern, summary, contraction, has_energy, parameter, diagram)


def _choose_span(net: System, parameter: str, value: float | None) -> Array:
    """Return a range around `value`. It keeps the sign of a user's parameter, which may be a rate."""
    if not isinstance(net, Network):
        return value * np.array([0.5, 1.5]) if value else np.array([-1, 1])
    if parameter.startswith("tau"):
        return np.array([0.1, 10]) * (value or net.tau.mean())
    if parameter == "gain":
        return np.array([0, 2])
    return (value or 0) + np.array([-1, 1]) * max(2, abs(value or 0))
