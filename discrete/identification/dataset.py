"""Standardised experiments, divided into simulated spans and cross-validation folds."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from discrete.identification.disturbance import Disturbance, Whitener
from discrete.identification.experiments import Taps, gather_taps

# For each span, which rows are held out. None holds out no row.
Fold = list[np.ndarray] | None

# The first tenth of a span's measurements, within these bounds, fixes its initial state and is not held out.
_INITIAL_ROW_BOUNDS = (2, 30)


@dataclasses.dataclass(frozen=True)
class Dataset:
    """The data of one fit.

    Attributes:
        u: The standardised inputs of each experiment.
        y: Its standardised outputs, with NaN where nothing was measured.
        spans: The segments (experiment, start, stop) that are each simulated from one initial state.
        disturbances: The disturbance model of each output. Empty means white noise.
        at_equilibrium: Whether each experiment starts at the equilibrium of its first input.
    """

    u: list[np.ndarray]
    y: list[np.ndarray]
    spans: list[tuple[int, int, int]]
    disturbances: tuple[Disturbance, ...] = ()
    at_equilibrium: bool = False

    @property
    def row_count(self) -> int:
        """The number of rows in all spans."""
        return sum(stop - start for _, start, stop in self.spans)

    @property
    def max_span_length(self) -> int:
        """The number of rows in the longest span."""
        return max(stop - start for _, start, stop in self.spans)

    @property
    def output_count(self) -> int:
        """The number of outputs."""
        return self.y[0].shape[1]

    @property
    def is_colored(self) -> bool:
        """Whether any output's disturbance is correlated in time."""
        return any(disturbance.order for disturbance in self.disturbances)

    @property
    def span_edges(self) -> np.ndarray:
        """The first row of every span but the first, when all are concatenated."""
        return np.cumsum([stop - start for _, start, stop in self.spans])[:-1]

    @property
    def equilibrium_starts(self) -> list[bool]:
        """Which spans start at an equilibrium."""
        return [
            self.at_equilibrium and bool((self.u[k][:start] == self.u[k][0]).all())
            for k, start, _ in self.spans
        ]

    def get_disturbance(self, output: int) -> Disturbance:
        """Return one output's disturbance model."""
        return self.disturbances[output] if self.disturbances else Disturbance()

    def get_inputs(self, taps: Taps) -> list[np.ndarray]:
        """Return the delayed inputs (rows, taps) of each span."""
        return [gather_taps(self.u[k], taps, np.arange(start, stop)) for k, start, stop in self.spans]

    def get_input_columns(self, channels: Iterable[int]) -> np.ndarray:
        """Return the undelayed inputs of `channels` for the concatenated spans."""
        return np.concatenate(self.get_inputs(tuple((channel, 0) for channel in channels)))

    def get_past_outputs(self, taps: Taps) -> list[np.ndarray]:
        """Return the delayed outputs (rows, taps) of each span, with NaN before an experiment."""
        return [
            gather_taps(self.y[k], taps, np.arange(start, stop), hold=False) for k, start, stop in self.spans
        ]

    def get_output_lags(self, depth: int) -> np.ndarray:
        """Return [y(t-1), ..., y(t-depth)] for the concatenated spans, with NaN before an experiment."""
        taps = tuple((j, delay) for delay in range(1, depth + 1) for j in range(self.output_count))
        return np.concatenate(self.get_past_outputs(taps))

    def get_targets(self, fold: Fold = None) -> list[np.ndarray]:
        """Return the outputs of each span, with NaN in the rows that `fold` holds out."""
        return mask_rows([self.y[k][start:stop] for k, start, stop in self.spans], fold)

    def select_output(self, output: int) -> "Dataset":
        """Return the dataset of one output."""
        return dataclasses.replace(
            self, y=[y[:, [output]] for y in self.y], disturbances=(self.get_disturbance(output),)
        )

    def split_spans(self, length: int) -> "Dataset":
        """Divide long spans evenly into ones of at most `length` rows."""
        spans = []
        for k, start, stop in self.spans:
            edges = np.linspace(start, stop, -(-(stop - start) // length) + 1).astype(int)
            spans += [(k, int(first), int(last)) for first, last in itertools.pairwise(edges)]
        return dataclasses.replace(self, spans=spans)

    def sample_spans(self, row_count: int, span_count: int = 4) -> "Dataset":
        """Select about `row_count` rows, in evenly spaced spans that contain measurements."""
        if self.row_count <= row_count:
            return self
        data = self.split_spans(row_count // span_count)
        counts = np.array([np.isfinite(y).sum() for y in data.get_targets()])
        spans = [span for span, count in zip(data.spans, counts, strict=True) if count >= counts.mean() / 2]
        selected_count = min(
            len(spans), round(row_count / np.mean([stop - start for _, start, stop in spans]))
        )
        indices = ((np.arange(selected_count) + 0.5) * len(spans) / selected_count).astype(int)
        return dataclasses.replace(self, spans=[spans[index] for index in indices])

    def build_folds(self, fraction: float, block_count: int, max_count: int) -> list[list[np.ndarray]]:
        """Build up to `max_count` folds that each hold out `block_count` blocks, `fraction` of the rows."""
        eligible = self.find_eligible_rows()
        phase = (np.maximum(np.cumsum(eligible) - 1, 0) * block_count / max(eligible.sum(), 1)) % 1
        # The first fold holds out the end of each block, so that it trains on the start of the record.
        labels = (1 - phase - 1e-12) // fraction
        count = int(min(1 / fraction + 1e-9, max_count))
        return [np.split(eligible & (labels == label), self.span_edges) for label in range(count)]

    def find_eligible_rows(self) -> np.ndarray:
        """Mark the rows that may be held out: the measured ones, except the first of each span."""
        measured = [np.isfinite(y).any(axis=1) for y in self.get_targets()]
        return np.concatenate(
            [rows & (rows.cumsum() > np.clip(rows.sum() // 10, *_INITIAL_ROW_BOUNDS)) for rows in measured]
        )

    def compute_mse(self, fold: Fold, outputs: Sequence[np.ndarray], *, whiten: bool = False) -> np.ndarray:
        """Compute each output's mean squared error on the held-out rows, or on all if `fold` is None.

        Args:
            fold: The rows to score.
            outputs: The model's run over each span.
            whiten: Score the innovations under the disturbance model instead of the residuals.
        """
        scored = np.isfinite(self._targets) & (True if fold is None else np.concatenate(fold)[:, None])
        with np.errstate(all="ignore"):
            errors = self._targets - np.concatenate(outputs)
            if whiten:
                errors = np.column_stack(
                    [
                        whitener.apply(column)
                        for whitener, column in zip(self._whiteners, errors.T, strict=True)
                    ]
                )
            squares = np.where(scored, errors, 0) ** 2
            return np.fmin(squares.sum(axis=0) / np.maximum(scored.sum(axis=0), 1), np.inf)

    @functools.cached_property
    def _targets(self) -> np.ndarray:
        return np.concatenate(self.get_targets())

    @functools.cached_property
    def _whiteners(self) -> list[Whitener]:
        return [
            Whitener(self.get_disturbance(j), np.isfinite(column), self.span_edges.tolist())
            for j, column in enumerate(self._targets.T)
        ]


def mask_rows(targets: list[np.ndarray], masks: Fold) -> list[np.ndarray]:
    """Set the marked rows of each span to NaN."""
    if masks is None:
        return targets
    return [np.where(rows[:, None], np.nan, y) for y, rows in zip(targets, masks, strict=True)]
