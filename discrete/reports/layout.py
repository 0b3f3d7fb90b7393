"""The HTML page of an assessment."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ctrnn.presentation.figures import (
    BLUE,
    GREY,
    LIGHT_BLUE,
    LIGHT_GREY,
    ORANGE,
    RED,
    TEXT_COLOUR,
    add_legend,
    set_labels,
)
from ctrnn.presentation.page import Page
from discrete.reports.control import add_control_sections
from discrete.reports.diagnostics import STEP_SIZES

if TYPE_CHECKING:
    from discrete.reports.assessment import Assessment

_MAX_PLOT_POINTS = 4000  # a few for each pixel
_MAX_PANELS = 6
_DETAIL_ROWS = 400
_MAX_ROWS_WITHOUT_DETAIL = 4 * _DETAIL_ROWS
_NORMAL_QUANTILE_99 = 2.58  # two-sided


def build_page(report: "Assessment") -> Page:
    """Build the page: the verdict, and then one section for each diagnostic."""
    model = report.model
    verdict, severity = report.format_verdict()
    subtitle = f"{', '.join(model.input_names) or 'past outputs'} → {', '.join(model.output_names)}"
    page = Page("Identified model", verdict, severity=severity, subtitle=subtitle)
    sampling = {"Sample time": model.sample_time} if model.sample_time else {}
    page.add_properties(
        {"Networks": len(model.networks), "Lag": model.lag, "Rows": len(report.y), **sampling}
    )
    page.add_table(*report.build_score_table(), caption=f"The best network: {model.description}.")
    for note in model.notes:
        page.add_paragraph(f"In training, {note}.")
    _add_run_section(page, report)
    _add_horizon_section(page, report)
    _add_residual_section(page, report)
    if model.input_names:
        _add_step_section(page, report)
    if len(model.arrays["taps"]):
        add_control_sections(page, model, _MAX_PANELS, len(report.y))
    if report.poles.size:
        _add_pole_section(page, report)
    if model.input_names:
        _add_range_section(page, report)
    page.add_section(
        "Candidates of the search", "Held-out error in standard deviations of the output, in ascending order."
    )
    page.add_table(["candidate", "held-out error"], model.candidates)
    return page


def _plot_signal(ax: Any, values: np.ndarray, rows: slice = slice(None), **style: Any) -> None:
    """Plot a signal. A long one is drawn as the minimum and maximum of each bin."""
    indices, values = np.arange(len(values))[rows], np.where(np.isfinite(values), values, np.nan)[rows]
    if len(values) > _MAX_PLOT_POINTS:
        edges = np.linspace(0, len(values), _MAX_PLOT_POINTS // 2, endpoint=False).astype(int)
        indices = np.repeat(indices[edges], 2)
        values = np.c_[np.fmin.reduceat(values, edges), np.fmax.reduceat(values, edges)].ravel()
    ax.plot(indices, values, **{"linewidth": 1.0, **style})


def _add_run_section(page: Page, report: "Assessment") -> None:
    page.add_section(
        f"The {report.run_name}",
        "The shaded band is the 95% interval, calibrated on held-out rows and widened for extrapolation.",
    )
    finite = np.where(np.isfinite(report.run), report.run, np.nan)
    low, high = report.interval
    for j, name in enumerate(report.model.output_names):
        errors, is_long = report.y[:, j] - finite[:, j], len(finite) > _MAX_ROWS_WITHOUT_DETAIL
        caption = (
            f"{name} against the measurement{', a detail around the largest error' * is_long}, and the error."
        )
        with page.add_figure(caption, size=(10, 4.6 + 2.2 * is_long), nrows=2 + is_long) as axes:
            detail_start = max(int(np.nan_to_num(np.abs(errors)).argmax()) - _DETAIL_ROWS // 2, 0)
            for ax, rows in zip(
                axes[:-1], (slice(None), slice(detail_start, detail_start + _DETAIL_ROWS)), strict=False
            ):
                indices = np.arange(len(finite))[rows]
                if len(indices) <= _MAX_PLOT_POINTS:
                    ax.fill_between(
                        indices, low[rows, j], high[rows, j], color=LIGHT_BLUE, alpha=0.3, linewidth=0
                    )
                _plot_signal(ax, report.y[:, j], rows, color=TEXT_COLOUR, label="measured")
                _plot_signal(ax, finite[:, j], rows, color=BLUE, label="model")
                set_labels(ax, y=name)
            _plot_signal(
                axes[-1], report.y[:, j] - report.linear_run[:, j], color=ORANGE, label="linear model"
            )
            _plot_signal(axes[-1], errors, color=BLUE, label="model")
            axes[-1].set_xlim(axes[0].get_xlim())
            set_labels(axes[-1], "row", "error")
            add_legend(axes[0], outside=True)
            add_legend(axes[-1], outside=True)


def _add_horizon_section(page: Page, report: "Assessment") -> None:
    from matplotlib.ticker import LogLocator

    repeated = "period" if report.model.period else "measurement"
    page.add_section("Error against horizon", f"The naive forecast repeats the last {repeated}.")
    curves = (("rmse", "model", BLUE), ("linear_rmse", "linear model", ORANGE), ("naive_rmse", "naive", GREY))
    for j, name in enumerate(report.model.output_names):
        caption = f"{name}: the error, and the coverage of the 95% interval."
        with page.add_figure(caption, size=(10, 3.2), ncols=2) as (left, right):
            for key, title, color in curves:
                errors = report.by_horizon[key][:, j]
                left.loglog(
                    report.horizons,
                    np.where(errors > 0, errors, np.nan),
                    "o-",
                    color=color,
                    label=title,
                    ms=4,
                )
            add_legend(set_labels(left, "rows ahead", "RMSE"), outside=True)
            right.semilogx(report.horizons, 100 * report.by_horizon["coverage"][:, j], "o-", color=BLUE, ms=4)
            right.axhline(95, color=GREY, linestyle="--", linewidth=1)
            set_labels(right, "rows ahead", "coverage (%)").set_ylim(min(right.get_ylim()[0], 80), 101)
            # Plain tick labels avoid Matplotlib's slow mathtext parser.
            for ax in (left, right):
                ax.minorticks_off()
                ax.set_xticks(ticks := [h for h in report.horizons if h.bit_count() == 1], map(str, ticks))
            low, high = left.get_ylim()
            left.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1e3 * low else (1,)))
            left.yaxis.set_major_formatter("{x:g}")


def _add_residual_section(page: Page, report: "Assessment") -> None:
    page.add_section(
        "Residuals",
        "One-step prediction errors. Bars outside the 99% band of white noise indicate unmodelled dynamics. "
        "Correlation with the input at negative lags indicates that the data was recorded under feedback.",
    )
    inputs, lags = report.model.input_names[: _MAX_PANELS - 1], report.lags
    for j, name in enumerate(report.model.output_names):
        panels = [("autocorrelation", lags[lags > 0], report.autocorrelation[lags > 0, j])]
        panels += [
            (f"correlation with {input_name}", lags, report.cross_correlation[i, :, j])
            for i, input_name in enumerate(inputs)
        ]
        band = _NORMAL_QUANTILE_99 / np.sqrt(np.isfinite(report.y[:, j]).sum())
        shape = {"ncols": min(len(panels), 3), "nrows": -(-len(panels) // 3)}
        with page.add_figure(
            f"Residuals of {name}.", size=(10, 2.8 * shape["nrows"]), squeeze=False, **shape
        ) as axes:
            for ax, (title, indices, values) in zip(axes.flat, panels, strict=False):
                ax.axhspan(-band, band, color=LIGHT_GREY)
                ax.vlines(indices, 0, values, color=BLUE)
                set_labels(ax, "lag (rows)", title=title)
            for ax in axes.flat[len(panels) :]:
                ax.set_visible(False)


def _add_step_section(page: Page, report: "Assessment") -> None:
    page.add_section(
        "Step responses",
        "From the steady state at the mean training input, divided by the size of the step. "
        "For a linear plant the curves coincide.",
    )
    model = report.model
    outputs = model.output_names[:_MAX_PANELS]
    for i, name in enumerate(model.input_names):
        with page.add_figure(f"Steps in {name}.", size=(10, 3), ncols=len(outputs), squeeze=False) as axes:
            for j, (ax, output) in enumerate(zip(axes.flat, outputs, strict=True)):
                for size, response in zip(
                    np.multiply(STEP_SIZES, model.scaling["u_scale"][i]),
                    report.step_responses[i],
                    strict=True,
                ):
                    _plot_signal(ax, response[:, j] / size, label=f"{size:+.3g}", linewidth=1.5)
                set_labels(ax, "rows after the step", f"{output} per unit")
            add_legend(axes.flat[-1], outside=True, title="step")


def _add_pole_section(page: Page, report: "Assessment") -> None:
    page.add_section(
        "Local poles",
        "The eigenvalues of the best network's Jacobian along the record. Outside the unit circle, "
        "perturbations grow while the plant stays at that operating point.",
    )
    with page.add_figure(
        "All poles, and the largest along the record.", size=(10, 3.6), ncols=2, width_ratios=[1, 1.7]
    ) as axes:
        circle = np.exp(1j * np.linspace(0, 2 * np.pi, 200))
        axes[0].plot(circle.real, circle.imag, color=GREY, linewidth=1)
        axes[0].plot(report.poles.real.ravel(), report.poles.imag.ravel(), ".", color=BLUE, ms=3, alpha=0.5)
        set_labels(axes[0], "real part", "imaginary part").set_aspect("equal")
        axes[1].plot(report.pole_rows, np.abs(report.poles).max(axis=1), color=BLUE, linewidth=1)
        axes[1].axhline(1, color=GREY, linestyle="--", linewidth=1)
        set_labels(axes[1], "row", "largest magnitude")


def _add_range_section(page: Page, report: "Assessment") -> None:
    page.add_section("Inputs against the training range", "Beyond the shaded range, the model extrapolates.")
    for i, name in enumerate(report.model.input_names):
        rows = np.flatnonzero(report.outside[:, i])
        description = (
            f"leaves the range in {len(rows):,} rows, first in row {rows[0]}"
            if len(rows)
            else "stays within the range"
        )
        with page.add_figure(f"{name} {description}.", size=(10, 2.4)) as ax:
            ax.axhspan(*report.model.input_range[:, i], color=LIGHT_GREY)
            _plot_signal(ax, report.u[:, i], color=TEXT_COLOUR)
            marked = rows[:: 1 + len(rows) // _MAX_PLOT_POINTS]
            ax.plot(marked, report.u[marked, i], ".", color=RED, ms=4)
            set_labels(ax, "row", name)
