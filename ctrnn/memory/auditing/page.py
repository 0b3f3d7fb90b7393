"""The HTML page of an audit."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ctrnn.memory.auditing.baselines import MAX_HOPFIELD_WIDTH, exceeds_hopfield_width
from ctrnn.memory.auditing.results import (
    AUDITED_METHOD,
    NEAREST_METHOD,
    OUTCOME_LABELS,
    AuditResults,
    RecallCurve,
)
from ctrnn.memory.dataset import GREY_TOLERANCE
from ctrnn.memory.plots import TileRows, compute_figure_size, plot_tiles
from ctrnn.presentation import figures
from ctrnn.presentation.page import Badge, Page, Severity

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LINE_STYLES: dict[str, dict[str, Any]] = {
    AUDITED_METHOD: {"color": figures.BLUE, "marker": "o", "linewidth": 2.5, "zorder": 3},
    NEAREST_METHOD: {"color": figures.TEXT_COLOUR, "linestyle": "--", "zorder": 4},
    "hamming": {"color": figures.LIGHT_BLUE},
    "hebb": {"color": figures.RED},
    "storkey": {"color": figures.ORANGE},
    "pseudoinverse": {"color": figures.PURPLE},
    "perceptron": {"color": figures.GREEN},
}
_MAX_TILE_COLUMNS, _MAX_CONFUSION_ROWS = 12, 100


def build_page(audit: AuditResults, verdict: str, severity: Severity) -> Page:
    """Return the page with all its sections."""
    memory, dataset, curve = audit.memory, audit.memory.dataset, audit.curves[0]
    subtitle = f"Rule {memory.settings.rule}; {dataset.cue_coding.describe()}"
    subtitle += "" if dataset.targets is None else f" → {dataset.target_coding.describe()}"
    page = Page("Memory audit", verdict, severity=severity, subtitle=subtitle)
    page.add_properties(
        {
            "patterns stored": f"{audit.basins.stored.sum()} of {len(dataset)}",
            "hidden units": memory.hidden,
            f"recall rate at {curve.damage}": f"{curve.get_expected_rate():.1%}",
            "spurious attractors": audit.spurious_count,
            "unconverged cues": f"{audit.outcomes['unsettled']:,} of {sum(audit.outcomes.values()):,}",
        }
    )
    if (training := memory.training) is not None:
        page.add_paragraph(
            f"{training.steps:,} training steps changed the recall rate with corruption {training.damage} "
            f"from {training.before:.1%} to {training.after:.1%}."
        )
    _add_recall_section(page, audit)
    _add_basin_section(page, audit)
    _add_confusion_section(page, audit)
    _add_spurious_section(page, audit)
    _add_unconverged_section(page, audit)
    _add_trajectory_section(page, audit)
    return page


def plot_recall_curve(ax: "Axes | None", curve: RecallCurve) -> "Axes":
    """Draw each method's recall rate against the amount of corruption, with 95% confidence bands."""
    ax = figures.create_axes(ax)
    for method, rates in curve.recall.items():
        style, (low, high) = _LINE_STYLES[method], 100 * curve.intervals[method].T
        ax.plot(curve.amounts, 100 * rates, label=method, **style)
        ax.fill_between(curve.amounts, low, high, color=style["color"], alpha=0.12, linewidth=0)
    ax.axvline(curve.amounts[curve.expected], color=figures.LIGHT_GREY, zorder=0)
    ax.set_ylim(-2, 102)
    figures.add_legend(ax, outside=True)
    return figures.set_labels(ax, curve.measure, "recall rate (%)")


def _add_recall_section(page: Page, audit: AuditResults) -> None:
    dataset, criterion = audit.memory.dataset, "exactly"
    if dataset.target_coding.kind == "grey":
        criterion = f"to an RMS error of {GREY_TOLERANCE:.0%} of the range"
    page.add_section(
        "Recall rate against corruption",
        "A cue counts as recalled if it converges to a stable equilibrium whose output matches its source "
        f"pattern {criterion}. The other rules receive the same cues. Their gains are tuned for this "
        "corruption, and their outputs are scored without a convergence or stability check.",
    )
    if dataset.has_grey_levels:
        page.add_paragraph("Of the other rules, only the Hamming network supports grey levels.")
    elif exceeds_hopfield_width(dataset):
        page.add_paragraph(
            f"Above {MAX_HOPFIELD_WIDTH:,} values per pattern, the Hopfield rules are omitted."
        )
    for curve in audit.curves:
        with page.add_figure(
            f"{curve.cues:,} cues at each amount. Bands are 95% confidence intervals."
        ) as ax:
            plot_recall_curve(ax, curve)
        rows = [
            [method, *map(_format_rate, rates, curve.intervals[method])]
            for method, rates in curve.recall.items()
        ]
        caption = f"Recall rate in percent, with its 95% confidence interval. Columns: {curve.measure}."
        page.add_table(["method", *map("{:g}".format, curve.amounts)], rows, caption)


def _format_rate(rate: float, interval: np.ndarray) -> str:
    return f"{100 * rate:.1f}\n({100 * interval[0]:.0f}–{100 * interval[1]:.0f})"


def _add_basin_section(page: Page, audit: AuditResults) -> None:
    basins, dataset = audit.basins, audit.memory.dataset
    page.add_section(
        "Stability margins and basins",
        "The stability margin is the slowest decay rate of a small perturbation of a pattern; it is 1 for a "
        f"unit without feedback. The basin radius is the largest corruption ({basins.unit}) from which the "
        "pattern is recalled, as the median over random directions.",
    )
    order = np.lexsort((np.nan_to_num(basins.radii, nan=-1), basins.stored))
    captions = [f"radius\n{basins.radii[i]:.3g}" if basins.stored[i] else "not stored" for i in order]
    tiles = {"pattern": (dataset.target_signals[order], dataset.target_coding)}
    _add_tiles(page, "The patterns with the smallest basins.", tiles, captions)
    badges = {True: Badge("stored", "good"), False: Badge("not stored", "bad")}
    rows = [
        [dataset.get_pattern_name(i), badges[basins.stored[i]], basins.margins[i], basins.radii[i]]
        for i in order
    ]
    columns = ["pattern", "status", "stability margin", "basin radius"]
    page.add_table(columns, rows, "All patterns, in order of increasing basin radius.")


def _add_confusion_section(page: Page, audit: AuditResults) -> None:
    page.add_section("Confusions")
    if not audit.confusions:
        page.add_paragraph("No cue converged to a different stored pattern.", severity="good")
        return
    dataset, confusions = audit.memory.dataset, audit.confusions[:_MAX_CONFUSION_ROWS]
    page.add_paragraph(
        f"{audit.outcomes['confused']:,} cues converged to a different stored pattern. For "
        f"{sum(item.nearer for item in audit.confusions):,} of them, that pattern was the nearest one to the "
        "corrupted cue."
    )
    sources, results = dataset.pattern_indices[[[item.source, item.recalled] for item in confusions]].T
    tiles = {
        "source": (dataset.cues[sources], dataset.cue_coding),
        "recalled": (dataset.target_signals[results], dataset.target_coding),
    }
    _add_tiles(page, "The most frequent confusions.", tiles, [f"{item.count}×" for item in confusions])
    rows = [
        [dataset.get_pattern_name(source), dataset.get_pattern_name(result), item.count, item.nearer]
        for source, result, item in zip(sources, results, confusions, strict=True)
    ]
    page.add_table(["source", "recalled", "cues", "cues nearest to the recalled pattern"], rows)


def _add_spurious_section(page: Page, audit: AuditResults) -> None:
    page.add_section("Spurious attractors")
    corrupted_count, random_count = sum(audit.outcomes.values()), sum(audit.random_outcomes.values())
    if not audit.spurious:
        text = f"None was found from {corrupted_count:,} corrupted cues and {random_count:,} random cues."
        page.add_paragraph(text, severity="good")
        return
    page.add_paragraph(
        f"{audit.outcomes['spurious'] / corrupted_count:.1%} of the corrupted cues and "
        f"{audit.random_outcomes['spurious'] / random_count:.1%} of the random cues converged to stable "
        f"equilibria that match no stored pattern. Distinct equilibria found: {audit.spurious_count:,}."
    )
    coding = audit.memory.dataset.target_coding
    _add_tiles(
        page,
        "The most frequent ones, with their percentages of the corrupted (upper) and random (lower) cues.",
        {"attractor": (coding.encode(np.array([item.pattern for item in audit.spurious])), coding)},
        [f"{item.damaged:.2%}\n{item.random:.1%}" for item in audit.spurious],
    )


def _add_unconverged_section(page: Page, audit: AuditResults) -> None:
    page.add_section("Unconverged cues")
    if not audit.unsettled:
        page.add_paragraph("Every corrupted cue converged to a stable equilibrium.", severity="good")
        return
    page.add_table(["status", "cues"], [*audit.statuses.items()])
    coding = audit.memory.dataset.cue_coding
    tiles = {"cue": (coding.encode(np.array([item.cue for item in audit.unsettled])), coding)}
    _add_tiles(page, "The first unconverged cues.", tiles, [item.status.lower() for item in audit.unsettled])


def _add_trajectory_section(page: Page, audit: AuditResults) -> None:
    paths, dataset, coding = audit.paths, audit.memory.dataset, audit.memory.dataset.target_coding
    page.add_section("Example trajectories", "Each column shows one cue, and the network's output over time.")
    rows = {
        "cue": (paths.cues, dataset.cue_coding),
        **{f"t = {time:g}": (frame, coding) for time, frame in zip(paths.times, paths.frames, strict=True)},
        "recalled": (paths.results, coding),
        "expected": (dataset.target_signals[paths.sources], coding),
    }
    _add_tiles(page, "Unknown values are yellow.", rows, [OUTCOME_LABELS[key] for key in paths.outcomes])


def _add_tiles(page: Page, caption: str, rows: TileRows, column_captions: Sequence[str]) -> None:
    rows = {name: (signals[:_MAX_TILE_COLUMNS], coding) for name, (signals, coding) in rows.items()}
    column_captions = column_captions[:_MAX_TILE_COLUMNS]
    with page.add_figure(caption, size=compute_figure_size(len(rows), len(column_captions))) as ax:
        plot_tiles(ax, rows, column_captions)
