"""The result of `compare_solvers`, as text, JSON and HTML."""

import dataclasses
from typing import TYPE_CHECKING, Any

from ctrnn.core.status import Status
from ctrnn.presentation.page import Page, Report, Severity, format_text_table
from ctrnn.reports.comparison import plots, text
from ctrnn.reports.comparison.results import Measurement, MethodResult, SolverBenchmark
from ctrnn.systems.equations import VectorField
from ctrnn.systems.network import Network

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(Report):
    """The run times and errors of solvers and gradient methods on one system.

    Attributes:
        network: The `Network` or `VectorField`.
        patterns: K, the number of patterns.
        duration: The length of the simulated time interval.
        target: The error at which the methods are ranked.
        budget: The run-time budget of each method, in seconds.
        forward: The solvers on the system's equation. `forward["auto"]` is one solver's result.
        adjoint: The solvers on the adjoint system. None for a vector field, and where `gradients` is None.
        gradients: The gradient methods, the fastest first. None if `learning` is false, no pattern converges
            to a stable equilibrium, or the system has no parameters.
    """

    network: Network | VectorField
    patterns: int
    duration: float
    target: float
    budget: float
    forward: SolverBenchmark
    adjoint: SolverBenchmark | None = None
    gradients: list[MethodResult] | None = None

    @property
    def recommendation(self) -> str:
        """The solver and the tolerance to use for this simulation, in one sentence."""
        return text.format_recommendation(self.forward, self.target)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the work-precision diagram: run time against error for each solver.

        Args:
            ax: The Matplotlib axes. Default: those of a new figure.

        Returns:
            The axes.
        """
        return plots.plot_work_precision(self.forward.entries, self.target, ax)

    def plot_steps(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each solver's step size against time, for the first pattern.

        Args:
            ax: The Matplotlib axes. Default: those of a new figure.

        Returns:
            The axes.
        """
        return plots.plot_step_sizes(self.forward, ax)

    def get_results(self) -> dict[str, Any]:
        """Return the data of the JSON report."""
        return {
            "recommendation": self.recommendation,
            "units": self.network.size,
            "patterns": self.patterns,
            "duration": self.duration,
            "target": self.target,
            "budget": self.budget,
            "forward": _serialize_benchmark(self.forward),
            "adjoint": self.adjoint and _serialize_benchmark(self.adjoint),
            "gradients": self.gradients and [_serialize_method(entry) for entry in self.gradients],
        }

    def summary(self) -> str:
        """Return the recommendation and the table of solvers as text."""
        columns = ["solver", "setting", "error", "run", "compile", "steps", "result"]
        rows = [[row[column] for column in columns] for row in text.build_solver_rows(self.forward)]
        lines = [self.recommendation, "", format_text_table(columns, rows), ""]
        attractor_text, _ = text.describe_attractors(self.forward)
        lines.append(f"Stiffness ratio {self.forward.stiffness:,.1f}. {attractor_text}")
        if self.adjoint is not None:
            lines.append(f"Adjoint system: {text.format_recommendation(self.adjoint, self.target)}")
        if self.gradients is not None:
            lines.append(f"Gradient: {text.describe_gradients(self.gradients, self.target)}")
        return "\n".join(lines)

    def build_page(self) -> Page:
        """Return the HTML report."""
        is_network = isinstance(self.network, Network)
        severity: Severity = "good" if text.select_recommended(self.forward, self.target) else "warning"
        subtitle = text.describe_problem(self.network, self.patterns, self.duration)
        page = Page("Solver comparison", self.recommendation, severity=severity, subtitle=subtitle)
        page.add_section("Forward simulation")
        self._add_benchmark(page, self.forward)
        if self.adjoint is not None:
            page.add_section("Adjoint system", text.ADJOINT_INTRODUCTION)
            page.add_paragraph(text.format_recommendation(self.adjoint, self.target), severity="neutral")
            self._add_benchmark(page, self.adjoint)
        if self.gradients is not None:
            page.add_section("Gradient methods", text.describe_gradient_methods(is_network))
            page.add_paragraph(text.describe_gradients(self.gradients, self.target), severity="neutral")
            with page.add_figure(
                "Run time against the relative error of the gradient.", size=(9.0, 4.0)
            ) as ax:
                plots.plot_work_precision(self.gradients, self.target, ax)
            _add_table(page, [text.build_method_row("method", entry) for entry in self.gradients])
        elif Status.STABLE.name not in self.forward.attractors:
            page.add_section("Gradient methods", text.NO_EQUILIBRIUM)
        page.add_section("Methodology")
        for paragraph in text.describe_methodology(self.target, self.budget, is_network):
            page.add_paragraph(paragraph)
        return page

    def _add_benchmark(self, page: Page, benchmark: SolverBenchmark) -> None:
        page.add_properties(
            {
                "Stiffness ratio": float(benchmark.stiffness),
                "Fastest rate": benchmark.fastest_rate,
                "Slowest rate": benchmark.slowest_rate,
                "Target error": f"{self.target:g}",
                "Reference error": f"{benchmark.reference_error:.0e}",
            }
        )
        caption = "Work-precision diagram, excluding compilation. Lower and further right is better."
        with page.add_figure(caption, size=(9.6, 4.8)) as ax:
            plots.plot_work_precision(benchmark.entries, self.target, ax)
        _add_table(page, text.build_solver_rows(benchmark), text.TABLE_CAPTION)
        attractor_text, severity = text.describe_attractors(benchmark)
        page.add_paragraph(attractor_text, severity=severity)
        caption = "Step sizes of the first pattern in the runs of the table. Crosses are rejected steps."
        with page.add_figure(caption, size=(9.6, 4.0)) as ax:
            plots.plot_step_sizes(benchmark, ax)


def _add_table(page: Page, rows: list[dict[str, Any]], caption: str = "") -> None:
    page.add_table(list(rows[0]), [list(row.values()) for row in rows], caption)


def _serialize_benchmark(benchmark: SolverBenchmark) -> dict[str, Any]:
    fields = {name: value for name, value in vars(benchmark).items() if name != "entries"}
    return {
        "stiffness": benchmark.stiffness,
        **fields,
        "solvers": [*map(_serialize_method, benchmark.entries)],
    }


def _serialize_method(entry: MethodResult) -> dict[str, Any]:
    def serialize_run(point: Measurement) -> dict[str, Any]:
        fields = {name: value for name, value in vars(point).items() if name != "final_states"}
        return fields | {"setting": {entry.setting_name: point.setting}}

    return {
        "name": entry.name,
        "library": entry.library,
        "outcome": entry.outcome,
        "compile_seconds": entry.compile_seconds,
        "best": entry.best and serialize_run(entry.best),
        "runs": [serialize_run(point) for point in entry.points],
        "step_history": entry.history and plots.subsample_history(entry.history),
    }
