"""The result of `Memory.audit`."""

import dataclasses
from typing import TYPE_CHECKING, Any

from ctrnn.memory.auditing.page import build_page, plot_recall_curve
from ctrnn.memory.auditing.results import NEAREST_METHOD, OUTCOME_LABELS, AuditResults, RecallCurve
from ctrnn.presentation.page import Page, Report, Severity, format_text_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MIN_GOOD_RECALL_RATE = 0.9  # a lower rate is shown as a warning


@dataclasses.dataclass(frozen=True, repr=False)
class Audit(AuditResults, Report):
    """The measured reliability of a memory. It prints as a summary, and `save` writes HTML or JSON.

    Attributes:
        memory: The audited memory.
        curves: The recall rates against the amount of each corruption, beside those of other rules.
        basins: The stability margin and the basin radius of each pattern.
        outcomes: The numbers of corrupted cues that were "right", "confused", "spurious" and "unsettled".
        random_outcomes: The numbers of random cues that were "stored", "spurious" and "unsettled".
        statuses: The number of corrupted cues with each status.
        confusions: The pairs of patterns that were confused, the most frequent first.
        spurious: The most frequent spurious attractors, at most 12.
        spurious_count: The number of distinct spurious attractors found.
        unsettled: The first cues that reached no stable equilibrium, at most 12.
        paths: The output over time for six example cues.
    """

    def format_verdict(self) -> tuple[str, Severity]:
        """Return the main result, for the corruption with the lowest recall rate, and its severity."""
        stored, curve = self.basins.stored, min(self.curves, key=RecallCurve.get_expected_rate)
        rate, nearest_rate = curve.get_expected_rate(), curve.get_expected_rate(NEAREST_METHOD)
        text = (
            f"{stored.sum()} of {len(stored)} patterns are stored. With corruption {curve.damage}, the "
            f"recall rate is {rate:.1%}; that of a nearest-pattern search is {nearest_rate:.1%}."
        )
        return text, "bad" if not stored.all() else "good" if rate >= _MIN_GOOD_RECALL_RATE else "warning"

    def get_results(self) -> dict[str, Any]:
        """Return the data of the JSON report."""
        memory = self.memory
        properties = {"rule": memory.settings.rule, "hidden": memory.hidden, "training": memory.training}
        results = {name: value for name, value in vars(self).items() if name not in ("memory", "paths")}
        return {"verdict": self.format_verdict()[0], **properties, "names": memory.dataset.names, **results}

    def summary(self) -> str:
        """Return the verdict, the recall rates and the outcome counts as text."""
        parts = [self.format_verdict()[0]]
        for curve in self.curves:
            rows = [[method, *map("{:.1%}".format, rates)] for method, rates in curve.recall.items()]
            parts.append(format_text_table([curve.measure, *map("{:g}".format, curve.amounts)], rows))
        counts = ", ".join(f"{count} {OUTCOME_LABELS[outcome]}" for outcome, count in self.outcomes.items())
        return "\n\n".join([*parts, f"Of {sum(self.outcomes.values())} cues: {counts}."])

    def build_page(self) -> Page:
        """Return the HTML report."""
        return build_page(self, *self.format_verdict())

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the recall rates against the amount of the first corruption.

        Args:
            ax: The Matplotlib axes. Default: those of a new figure.

        Returns:
            The axes.
        """
        return plot_recall_curve(ax, self.curves[0])
