"""The tables, figures and sections of the report's page."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ctrnn.analysis import Attractor
from ctrnn.analysis.state_space import estimate_state_scale
from ctrnn.core.arrays import Array
from ctrnn.core.status import Status
from ctrnn.presentation import figures
from ctrnn.presentation.page import Badge, Page, Severity, format_cell
from ctrnn.reports.dynamics import summary_text
from ctrnn.reports.dynamics.equilibrium_summary import EquilibriumSummary
from ctrnn.reports.dynamics.phase_space import PatternResult, PhaseSpaceSummary
from ctrnn.spectrum import Stability
from ctrnn.spectrum.plots import plot_eigenvalues

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from ctrnn.reports.dynamics.report import Analysis

Table = tuple[list[str], list[list[Any]]]

_MAX_ROWS = 500
_MAX_SHOWN_ENTRIES = 3  # of a state
_NEGLIGIBLE_STATE = 5e-8  # relative to the state scale: the error of `relax`
_MIN_NOTABLE_GAIN = 1.2
_METRIC_LABELS = {
    "margin": "margin",
    "settling_time": "settling time",
    "stiffness": "stiffness",
    "max_euler_step": "largest Euler step",
    "transient_gain": "transient gain",
}
_COLUMN_NOTES = {
    "margin": "The margin is the smallest real part of an eigenvalue of T⁻¹L, and is positive where stable.",
    "settling time": "In the settling time the slowest mode falls to 1%.",
    "stiffness": "Stiffness is the ratio of the fastest rate to the slowest.",
    "largest Euler step": "Euler steps must be shorter than the one given.",
}
_MAP_MARGIN_NOTE = "The margin is 1 minus the largest modulus of a multiplier, and is positive where stable."


def _format_state(x: Array, summary: PhaseSpaceSummary) -> str:
    """Return the first entries of x, with negligible ones shown as zero."""
    is_negligible = abs(x) < _NEGLIGIBLE_STATE * estimate_state_scale(summary.equilibria.flow)
    ellipsis = ", …" if len(x) > _MAX_SHOWN_ENTRIES else ""
    return format_cell(np.where(is_negligible, 0.0, x)[:_MAX_SHOWN_ENTRIES]) + ellipsis


def _get_metrics(point: EquilibriumSummary | None) -> list[Any]:
    return [getattr(point, name, None) for name in _METRIC_LABELS]


def build_equilibrium_table(summary: PhaseSpaceSummary) -> Table:
    """Return the columns and rows, the stable points first."""
    rows = []
    for row, point in sorted(enumerate(summary.points), key=lambda pair: not pair[1].stable):
        kind = "continuum" if row in summary.equilibria.continua else point.kind
        severity: Severity = "good" if point.stable else "warning" if point.kind == "marginal" else "bad"
        badge = Badge("stable " * point.stable + kind.replace("unclassified", "unstable"), severity)
        rows.append(
            [row, badge, _format_state(point.x, summary), *_get_metrics(point), point.unstable_directions]
        )
    return ["#", "kind", "x", *_METRIC_LABELS.values(), "unstable directions"], rows


def build_pattern_table(analysis: "Analysis") -> Table:
    """Return the columns and rows, the least stable pattern first."""
    is_memory, rows = analysis.patterns[0].recalled is not None, []
    for pattern in sorted(analysis.patterns, key=lambda pattern: pattern.severity, reverse=True):
        badge = Badge(pattern.status.name, "good" if pattern.status == Status.STABLE else "bad")
        state = pattern.point and _format_state(pattern.point.x, analysis.phase_space)
        rows.append(
            [pattern.name, badge, pattern.recalled if is_memory else state, *_get_metrics(pattern.point)]
        )
    return ["pattern", "status", "recalled" if is_memory else "x", *_METRIC_LABELS.values()], rows


def remove_empty_columns(columns: list[str], rows: list[list[Any]]) -> Table:
    """Return the table without the columns in which every cell is None."""
    indices = [index for index in range(len(columns)) if any(row[index] is not None for row in rows)]
    return [columns[index] for index in indices], [[row[index] for index in indices] for row in rows]


def plot_margins(patterns: list[PatternResult], ax: "Axes | None") -> "Axes":
    """Plot a dot for each pattern, coloured by status. One without an equilibrium is a cross at zero."""
    ax = figures.create_axes(ax)
    ax.axhline(0, color=figures.GREY, linewidth=1)
    for status in sorted({pattern.status for pattern in patterns}):
        points = [(row, pattern.point) for row, pattern in enumerate(patterns) if pattern.status == status]
        rows, margins = np.transpose([(row, point.margin if point else 0) for row, point in points])
        color, marker = figures.STATUS_COLOURS[status.name], "o" if points[0][1] else "x"
        ax.scatter(rows, margins, marker=marker, s=20, color=color, label=status.name, zorder=3)
    ax.locator_params(axis="x", integer=True)
    if any(pattern.status != Status.STABLE for pattern in patterns):
        figures.add_legend(ax, frameon=True)
    return figures.set_labels(ax, "pattern", "margin", "Margins")


class PageBuilder:
    """Lays out the page of one analysis."""

    def __init__(self, analysis: "Analysis") -> None:
        self._analysis, self._summary = analysis, analysis.phase_space
        self._is_map = self._summary.equilibria.flow.is_discrete
        self._noun = summary_text.get_equilibrium_noun(self._summary)
        self._spectrum_noun = "multipliers" if self._is_map else "eigenvalues"
        verdict, severity = summary_text.describe_verdict(analysis)
        subtitle = summary_text.describe_system(analysis.network)
        self._page = Page("Stability report", verdict, severity=severity, subtitle=subtitle)

    def build_page(self) -> Page:
        """Return the page with all its sections."""
        analysis = self._analysis
        if analysis.has_partial_spectrum:
            self._page.add_paragraph(summary_text.PARTIAL_SPECTRUM_NOTE, severity="warning")
        if analysis.least_stable_pattern:
            self._add_patterns(analysis.least_stable_pattern)
        self._add_equilibria()
        if analysis.critical_point:
            self._add_spectrum(analysis.critical_point)
        self._page.add_section("Global stability", summary_text.describe_global_stability(analysis))
        self._add_basins()
        self._add_bifurcations()
        return self._page

    def _add_table(self, columns: list[str], rows: list[list[Any]]) -> None:
        columns, rows = remove_empty_columns(columns, rows)
        column_notes = _COLUMN_NOTES | ({"margin": _MAP_MARGIN_NOTE} if self._is_map else {})
        notes = [column_notes[column] for column in columns if column in column_notes]
        if len(rows) > _MAX_ROWS:
            notes.append(f"These are the first {_MAX_ROWS} of {len(rows):,} rows; the JSON has them all.")
        if rows:
            self._page.add_table(columns, rows[:_MAX_ROWS], " ".join(notes))

    def _add_patterns(self, least_stable_pattern: PatternResult) -> None:
        page, analysis = self._page, self._analysis
        page.add_section("Patterns", "Each pattern was relaxed from its start. The least stable come first.")
        self._add_table(*build_pattern_table(analysis))
        if any(pattern.point for pattern in analysis.patterns):
            caption = f"The margin of each pattern, and all their {self._spectrum_noun}."
            with page.add_figure(caption, size=(9.6, 3.6), ncols=2) as axes:
                analysis.plot_margins(axes[0])
                analysis.plot_spectra(axes[1])
        text, severity = summary_text.describe_basins(self._summary)
        scope = (
            f"The remaining sections use the input of the least stable pattern, {least_stable_pattern.name}."
        )
        page.add_paragraph(f"{scope} {text}", severity=severity)

    def _add_equilibria(self) -> None:
        summary = self._summary
        text = f"{summary_text.describe_equilibria(summary)} {summary_text.describe_completeness(summary)}"
        self._page.add_section("Fixed points" if self._is_map else "Equilibria", text)
        self._add_table(*build_equilibrium_table(summary))
        if len(summary.points) > 1 and not self._analysis.patterns:
            with self._page.add_figure(
                f"The {self._spectrum_noun} of every {self._noun}.", size=(6.4, 3.4)
            ) as ax:
                self._analysis.plot_spectra(ax)

    def _add_spectrum(self, point: EquilibriumSummary) -> None:
        page, analysis = self._page, self._analysis
        if analysis.least_stable_pattern and analysis.least_stable_pattern.point:
            subject = f"the {self._noun} of the least stable pattern"
        elif len(self._summary.points) == 1:
            subject = f"the {self._noun}"
        else:
            subject = (
                "the stable point with the smallest margin" if point.stable else "the least unstable point"
            )
        page.add_section(
            "Spectrum", f"The linearisation at {subject}, x = ({_format_state(point.x, self._summary)})."
        )
        caption = (
            f"The adjoint system, which propagates errors backwards, has the same {self._spectrum_noun}."
        )
        if (stability := analysis.critical_stability) is None:
            with page.add_figure(caption, size=(6.4, 3.6)) as ax:
                plot_eigenvalues(point.eigenvalues, ax)
            return
        gain = point.transient_gain or (float(stability.transient_gain) if point.stable else None)
        if point.stable:
            metrics = zip(_METRIC_LABELS.values(), [*_get_metrics(point)[:-1], gain], strict=True)
            page.add_properties({label: value for label, value in metrics if value is not None})
        caption += f" It converges exactly when this {self._noun} is stable, and at the same rate."
        with page.add_figure(caption, size=(6.4, 3.6)) as ax:
            stability.plot_adjoint(ax)
        self._add_nonnormality(stability, gain)

    def _add_nonnormality(self, stability: Stability, gain: float | None) -> None:
        """Add figures if the transient gain or, without one, Henrici's departure from normality is large."""
        page = self._page
        is_nonnormal = (abs(stability.jacobian_eigenvalues) ** 2).sum() < (stability.jacobian**2).sum() / 2
        text = f"The Jacobian is far from normal, so its {self._spectrum_noun} do not bound transient growth."
        caption = (
            "A perturbation of the Jacobian with a contour's norm can move an eigenvalue anywhere inside it."
        )
        if gain and gain > _MIN_NOTABLE_GAIN:
            page.add_paragraph(f"{text} A perturbation can grow {format_cell(gain)}-fold before it decays.")
            with page.add_figure(caption, size=(9.6, 3.8), ncols=2) as axes:
                stability.plot_gain(axes[0])
                stability.plot_pseudospectra(axes[1])
        elif not gain and is_nonnormal:
            page.add_paragraph(text)
            with page.add_figure(caption, size=(6.4, 3.8)) as ax:
                stability.plot_pseudospectra(ax)

    def _add_basins(self) -> None:
        basins, rows = self._summary.basins, []
        box = f"between {basins.starts.min():.2g} and {basins.starts.max():.2g}"
        self._page.add_section(
            "Attractors and basins", f"From {len(basins.starts):,} starts, uniform in a box {box}."
        )
        for index, (attractor, row) in enumerate(zip(basins.attractors, self._summary.rows, strict=True)):
            name = (attractor.name if attractor else basins.kinds[index]) + ("" if row is None else f" {row}")
            interval = " to ".join(f"{bound:.1%}" for bound in basins.intervals[index])
            rows.append([name, f"{basins.shares[index]:.1%}", interval, *_format_motion(attractor)])
        columns = ["outcome", "fraction", "95% interval", "period", "Floquet multipliers"]
        self._add_table([*columns, "largest Lyapunov exponents"], rows)
        captions = {
            1: "The state increases where the curve is above zero, and decreases where it is below.",
            2: "If there are several attractors, each colour is the basin of one.",
        }
        caption = captions.get(
            self._analysis.network.size, "A projection: lines that cross here need not meet."
        )
        with self._page.add_figure(caption, size=(8.4, 5.4)) as ax:
            self._analysis.plot(ax)

    def _add_bifurcations(self) -> None:
        page, diagram, name = self._page, self._analysis.diagram, str(self._analysis.parameter)
        if diagram is None:
            return
        count = summary_text.format_count(len(diagram.points), "bifurcation")
        page.add_section("Bifurcations", f"As {name} varies: {count}.")
        if not diagram.finished:
            page.add_paragraph(
                "Some branches could not be followed to their end within the budget.", severity="warning"
            )
        with page.add_figure(
            f"Each point of a curve is one {self._noun}. Cycles are not drawn.", size=(8.4, 4.4)
        ) as ax:
            diagram.plot(ax, name=name)
        rows = [
            [point.kind, f"{point.parameter:.10g}", _format_state(point.x, self._summary), point.frequency]
            for point in diagram.points
        ]
        self._add_table(["kind", name, "x", "angular frequency"], rows)


def _format_motion(attractor: Attractor | None) -> list[str | None]:
    """Return the cells for the period, the multipliers and the exponents."""
    if attractor is None or attractor.kind == "equilibrium":
        return [None] * 3
    exponents, errors = attractor.lyapunov, attractor.uncertainty
    if attractor.multipliers is None:
        return [None, None, ", ".join(map(summary_text.format_estimate, exponents, errors))]
    multipliers = [complex(value.real, round(value.imag, 9)) for value in attractor.multipliers]
    significant = np.where(abs(exponents) > 2 * errors, exponents, 0)
    return [f"{attractor.period:.7g}", format_cell(multipliers), format_cell(significant)]
