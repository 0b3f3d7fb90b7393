"""`assess`: a model's errors and diagnostics on a record."""

import dataclasses
from typing import Any

import numpy as np

from ctrnn.core.status import ConvergenceError
from ctrnn.core.validation import validate_count
from ctrnn.presentation.page import Page, Report, Severity, format_cell, format_text_table
from discrete.identification import scores
from discrete.identification.experiments import fill_gaps, list_complete_segments, validate_experiments
from discrete.identification.intervals import HORIZONS
from discrete.identification.model import Model, validate_model
from discrete.identification.series import SERIES_HORIZON
from discrete.reports import diagnostics
from discrete.reports.layout import build_page

_INTERVAL_LEVEL = 0.95
_MAX_CORRELATION_LAG = 40
# The severity is "good" above the first explained fraction, unless the error exceeds that of the linear model
# by more than the ratio. It is "bad" below the second.
_MIN_GOOD_FRACTION, _MIN_WARNING_FRACTION, _MAX_GOOD_ERROR_RATIO = 0.9, 0.5, 1.05


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Assessment(Report):
    """The report of `assess`. It has `to_dict()`, and `save(path)` for HTML or JSON.

    The experiments are concatenated to T rows. A time series has no free run, so `run` and its scores refer
    to the prediction 8 rows ahead.

    Attributes:
        model: The model.
        source: The name of the data.
        in_sample: Whether the model was fitted to this data.
        u: The inputs (T, inputs).
        y: The measured outputs (T, outputs).
        run: The free run (T, outputs), NaN in the warm-up rows.
        linear_run: That of the linear baseline.
        run_horizon: The horizon of `run` for a time series, otherwise None.
        rmse: The root mean squared error of `run`, of shape (outputs,).
        linear_rmse: That of `linear_run`.
        coverage: The fraction (outputs,) of measurements within `interval`.
        interval: The lower and upper bounds of the 95% prediction interval of `run`.
        horizons: The horizons of `by_horizon`.
        by_horizon: "rmse", "linear_rmse", "naive_rmse" and "coverage", each of shape (horizons, outputs).
        lags: The lags of the correlations.
        autocorrelation: That of the one-step residuals, of shape (lags, outputs).
        cross_correlation: Their correlation with the inputs, of shape (inputs, lags, outputs).
        step_responses: Shape (inputs, step sizes, rows, outputs).
        pole_rows: The rows at which `poles` were computed.
        poles: The best network's local poles, of shape (len(pole_rows), states).
        outside: Whether each input is outside its training range, of shape (T, inputs).
    """

    model: Model
    source: str
    in_sample: bool
    u: np.ndarray
    y: np.ndarray
    run: np.ndarray
    linear_run: np.ndarray
    run_horizon: int | None
    rmse: np.ndarray
    linear_rmse: np.ndarray
    coverage: np.ndarray
    interval: tuple[np.ndarray, np.ndarray]
    horizons: list[int]
    by_horizon: dict[str, np.ndarray]
    lags: np.ndarray
    autocorrelation: np.ndarray
    cross_correlation: np.ndarray
    step_responses: np.ndarray
    pole_rows: np.ndarray
    poles: np.ndarray
    outside: np.ndarray

    @property
    def run_name(self) -> str:
        """The name of `run` in the report's text."""
        return "free run" if self.run_horizon is None else f"prediction {self.run_horizon} rows ahead"

    @property
    def explained(self) -> np.ndarray:
        """The fraction of each output's variance that `run` explains."""
        scored = np.where(np.isnan(self.run), np.nan, self.y)
        with np.errstate(all="ignore"):
            return 1 - (self.rmse / scores.compute_rms(scored - np.nanmean(self.y, axis=0))) ** 2

    def format_verdict(self) -> tuple[str, Severity]:
        """Return the conclusion and its severity. A model with caveats gets at least a warning."""
        text, severity = self._describe_run()
        if not self.model.caveats:
            return text, severity
        return (
            f"{text} However, {'; and '.join(self.model.caveats)}.",
            "bad" if severity == "bad" else "warning",
        )

    def _describe_run(self) -> tuple[str, Severity]:
        if np.isinf(self.rmse).any():
            return f"The {self.run_name} overflows on {self.source}: the model is unstable there.", "bad"
        fraction = float(np.fmin.reduce(self.explained))
        ratio = float(np.fmax.reduce(self.rmse / np.maximum(self.linear_rmse, np.finfo(float).tiny)))
        amount = f"{np.floor(1e4 * fraction) / 100:g}%" if fraction > 0 else "none"
        qualifier = "at least " * (len(self.rmse) > 1 and fraction > 0)
        text = f"The {self.run_name} explains {qualifier}{amount} of the variance in {self.source}"
        if "hidden" not in self.model.network.layers:
            text += "; the model is linear."
        else:
            text += (
                f", with {'at most ' * (len(self.rmse) > 1)}{ratio:.2g} times the error of the linear model."
            )
        if self.outside.any():
            text += (
                f" In {self.outside.any(axis=1).sum():,} rows the input leaves the range seen in training."
            )
        if self.in_sample:
            return (
                f"{text} The model was fitted to these rows, so only the held-out error "
                "estimates its accuracy on new data.",
                "neutral",
            )
        if fraction > _MIN_GOOD_FRACTION and ratio < _MAX_GOOD_ERROR_RATIO:
            return text, "good"
        return text, "warning" if fraction > _MIN_WARNING_FRACTION else "bad"

    def build_score_table(self) -> tuple[list[str], list[list[Any]]]:
        """Return the column names and the rows of the summary table."""
        validation = self.model.validation
        columns = ["output", "RMSE", "linear RMSE", "held-out RMSE", "held-out linear", "95% coverage"]
        numbers = zip(self.rmse, self.linear_rmse, validation.rmse, validation.linear_rmse, strict=True)
        coverages = [f"{fraction:.1%}" if fraction >= 0 else None for fraction in self.coverage]
        return columns, [
            [name, *row, fraction]
            for name, row, fraction in zip(self.model.output_names, numbers, coverages, strict=True)
        ]

    def get_results(self) -> dict[str, Any]:
        """Return the contents of the JSON report."""
        model = self.model
        scored = [
            "in_sample",
            "run_horizon",
            "rmse",
            "linear_rmse",
            "explained",
            "coverage",
            "horizons",
            "by_horizon",
        ]
        return {
            "verdict": self.format_verdict()[0],
            "model": model.description,
            "members": len(model.networks),
            "caveats": model.caveats,
            "notes": model.notes,
            "inputs": model.input_names,
            "outputs": model.output_names,
            "validation": model.validation,
            **{
                name: getattr(self, name)
                for name in [*scored, "lags", "autocorrelation", "cross_correlation"]
            },
            "largest_pole": np.abs(self.poles).max(initial=0),
            "rows_outside_training_range": self.outside.sum(axis=0),
        }

    def summary(self) -> str:
        """Return the text for a terminal."""
        described = f"Model: {self.model.description}; networks: {format_cell(len(self.model.networks))}"
        notes = [f"Note: {note}" for note in self.model.notes]
        return "\n".join(
            [self.format_verdict()[0], described, *notes, format_text_table(*self.build_score_table())]
        )

    def build_page(self) -> Page:
        """Build the HTML page."""
        return build_page(self)


def assess(
    model: Model,
    u: Any,
    y: Any,
    *,
    warm_up: int | None = None,
    source: str = "the test data",
    in_sample: bool = False,
) -> Assessment:
    """Evaluate a model on a record.

    Args:
        model: A fitted model.
        u: The inputs (T, inputs), a list of experiments, or None for a time series.
        y: The measured outputs (T, outputs), or a list of experiments.
        warm_up: The measured rows that start each free run, which are not scored. Default 20.
        source: The name of the data in the report's text. Default "the test data".
        in_sample: Whether the model was fitted to this data. Default False.

    Returns:
        The report, with `.rmse`, `.coverage`, `.save("report.html")` and `.to_dict()`.

    Raises:
        ValueError: If the shapes do not match the model, or too few rows follow the warm-up.
    """
    model = validate_model(model)
    linear = model.linear or model
    experiments, warm_up = _prepare_experiments(model, u, y, warm_up, source)
    inputs, outputs = (list(signals) for signals in zip(*experiments, strict=True))
    u, y, max_length = np.concatenate(inputs), np.concatenate(outputs), max(map(len, outputs))

    max_horizon = (max_length - warm_up) // 2
    horizon = None if len(model.arrays["taps"]) else min(SERIES_HORIZON, max_horizon)
    horizons = [step for step in HORIZONS if step <= max(1, max_horizon)]
    run, linear_run = (
        scores.predict_experiments(each, experiments, warm_up, horizon) for each in (model, linear)
    )
    runs = np.split(_mask_infinite(run), np.cumsum([len(rows) for rows in outputs])[:-1])
    low, high = map(np.concatenate, model.interval(runs, horizon, level=_INTERVAL_LEVEL, u=inputs))

    max_lag = int(np.clip(max_length // 4, 1, _MAX_CORRELATION_LAG))
    lags = np.arange(-max_lag, max_lag + 1)
    autocorrelation, cross_correlation = _correlate_residuals(model, inputs, outputs, warm_up, lags)
    pole_rows, poles = diagnostics.compute_local_poles(model, experiments)
    return Assessment(
        model=model,
        source=source,
        in_sample=in_sample,
        u=u,
        y=y,
        run=run,
        linear_run=linear_run,
        run_horizon=horizon,
        rmse=scores.compute_rms(run - y),
        linear_rmse=scores.compute_rms(linear_run - y),
        coverage=_compute_coverage(np.where(np.isnan(run), np.nan, y), low, high),
        interval=(low, high),
        horizons=horizons,
        by_horizon=_score_horizons(model, experiments, horizons, warm_up),
        lags=lags,
        autocorrelation=autocorrelation,
        cross_correlation=cross_correlation,
        step_responses=diagnostics.simulate_step_responses(model, poles, max_length),
        pole_rows=pole_rows,
        poles=poles,
        outside=(u < model.input_range[0]) | (u > model.input_range[1]),
    )


def _prepare_experiments(
    model: Model, u: Any, y: Any, warm_up: int | None, source: str
) -> tuple[diagnostics.Experiments, int]:
    """Return the segments between long gaps that are long enough to score, and the warm-up rows."""
    lag = max(model.lag, (model.linear or model).lag)
    warm_up = None if warm_up is None else validate_count("warm_up", warm_up, minimum=lag)
    inputs, outputs = validate_experiments(u, y, (model.input_names, model.output_names))
    inputs, _ = fill_gaps(inputs, outputs.arrays, model.input_names)
    segments = [
        (applied[rows], measured[rows])
        for applied, measured in zip(inputs, outputs.arrays, strict=True)
        for rows in list_complete_segments(applied)
    ]
    max_length = max((len(measured) for _, measured in segments), default=0)
    warm_up = max(lag, scores.get_warm_up_rows(model, max_length, warm_up))
    experiments = [segment for segment in segments if len(segment[1]) > warm_up + 1]
    if np.min(sum(np.isfinite(measured[warm_up:]).sum(axis=0) for _, measured in experiments)) < 2:
        raise ValueError(
            f"too few rows: {source} needs two measurements of every output after the first {warm_up} rows"
        )
    return experiments, warm_up


def _score_horizons(
    model: Model, experiments: diagnostics.Experiments, horizons: list[int], warm_up: int
) -> dict[str, np.ndarray]:
    result, linear = (
        diagnostics.predict_horizons(each, experiments, horizons, warm_up)
        for each in (model, model.linear or model)
    )
    predictions = {"rmse": result.predicted, "linear_rmse": linear.predicted, "naive_rmse": result.naive}
    table = {
        name: list(map(scores.compute_rms, result.measured - rows)) for name, rows in predictions.items()
    }
    table["coverage"] = [
        _compute_coverage(measured, *model.interval(_mask_infinite(rows), step, level=_INTERVAL_LEVEL, u=u))
        for measured, rows, u, step in zip(
            result.measured, result.predicted, result.inputs, horizons, strict=True
        )
    ]
    return {name: np.array(rows) for name, rows in table.items()}


def _correlate_residuals(
    model: Model, inputs: list[np.ndarray], outputs: list[np.ndarray], warm_up: int, lags: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the autocorrelation of the one-step residuals, and their correlation with the inputs."""
    try:
        residuals = list(map(np.subtract, outputs, model.predict(inputs, outputs)))
    except ConvergenceError:
        residuals = [np.full(measured.shape, np.nan) for measured in outputs]
    for errors in residuals:
        errors[:warm_up] = np.nan  # the filter has not converged yet
    by_output = [[errors[:, j] for errors in residuals] for j in range(len(model.output_names))]
    by_input = [[u[:, i] for u in inputs] for i in range(len(model.input_names))]
    auto = [diagnostics.compute_correlation(errors, errors, lags) for errors in by_output]
    cross = [diagnostics.compute_correlation(errors, u, lags) for u in by_input for errors in by_output]
    return np.array(auto).T, np.reshape(cross, (-1, len(by_output), len(lags))).swapaxes(1, 2)


def _mask_infinite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, np.nan)


def _compute_coverage(measured: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return the fraction of each output's measurements inside the interval. NaN bounds contain none."""
    with np.errstate(all="ignore"):
        return ((low <= measured) & (measured <= high)).sum(axis=0) / (~np.isnan(measured)).sum(axis=0)
