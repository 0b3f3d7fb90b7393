"""`Model`: the result of `fit`, with its calls in physical units."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ctrnn.core.arrays import is_traced
from ctrnn.core.records import format_value, pytree_dataclass
from ctrnn.core.status import ConvergenceError
from ctrnn.core.validation import validate_array, validate_count, validate_number, validate_patterns
from ctrnn.systems.equations import Map
from discrete.identification import rollout
from discrete.identification.experiments import (
    MAX_ROWS,
    fill_gaps,
    list_complete_segments,
    require_inputs,
    validate_experiments,
    validate_signals,
)
from discrete.identification.gaps import hold_inputs
from discrete.identification.intervals import (
    FREE_RUN_HORIZON,
    HORIZONS,
    Widening,
    compute_adaptation,
    interpolate_quantiles,
)
from discrete.identification.runtime import (
    ModelArrays,
    Run,
    compute_output,
    prune_hypotheses,
    select_columns,
    standardize_signal,
)
from discrete.identification.state_map import build_state_map, flatten_state, remove_disturbance
from discrete.identification.traced import simulate_traced
from discrete.network import Network

if TYPE_CHECKING:
    from scipy.signal import StateSpace

    from discrete.identification.steady_state import SteadyState


@pytree_dataclass
class Validation:
    """The free-run errors on held-out rows, in physical units.

    Attributes:
        rmse: The selected candidate's root mean squared error, of shape (outputs,).
        linear_rmse: That of the linear baseline.
    """

    rmse: np.ndarray
    linear_rmse: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """An ensemble of networks with their scaling, and a Kalman filter for their state. `fit` returns it.

    Signals have shape (T,) or (T, channels). A list of them, or an array (K, T, channels), is several
    experiments, and gives results of the same form.

    Attributes:
        networks: The members. They read `(u - u_mean) / u_scale` and return `(y - y_mean) / y_scale`.
        lag: The minimum number of measured rows that start a run.
        description: The structure of the best member.
        input_names: The name of each input.
        output_names: The name of each output.
        input_range: The minimum and maximum of each input in training, of shape (2, inputs).
        validation: The errors on held-out rows.
        candidates: The name and held-out error, in standard deviations of y, of each candidate of the search.
        arrays: The stacked arrays of the members and their filter.
        quantiles: The standardised held-out errors, of shape (horizons + 1, levels, outputs).
        widening: The parameters by which intervals grow beyond `quantiles`.
        caveats: The reasons, if any, why the data cannot identify the plant.
        notes: The gaps that the fit filled, and its assumptions about the experiment.
        linear: The linear baseline, or None in the baseline itself.
        sample_time: The time between rows, if `lddn fit` read it from the log.
        time_name: The name of that log's time column.
    """

    networks: list[Network]
    lag: int
    description: str
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    input_range: np.ndarray
    validation: Validation
    candidates: list[tuple[str, float]]
    arrays: ModelArrays
    quantiles: np.ndarray
    widening: Widening
    caveats: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    linear: "Model | None" = None
    sample_time: float | None = None
    time_name: str | None = None

    @property
    def network(self) -> Network:
        """The member with the smallest held-out error."""
        return self.networks[0]

    @property
    def period(self) -> int | None:
        """The length of a time series' season in rows, or None."""
        return int(self.arrays["period"]) or None

    @property
    def scaling(self) -> dict[str, np.ndarray]:
        """`u_mean`, `u_scale`, `y_mean` and `y_scale`, with one entry for each column."""
        return {name: self.arrays[name].copy() for name in ("u_mean", "u_scale", "y_mean", "y_scale")}

    def simulate(self, u: Any, y0: Any) -> Any:
        """Simulate the free run, in which the model sees no measurement after `y0`.

        It works under `jax.jit`, `vmap` and `grad` with respect to `u` and `y0`, in the caller's precision.
        There a traced signal is not checked for fault codes, NaN in a traced `u` is not held, and an
        overflow gives values that are not finite.

        Args:
            u: The inputs (T, inputs).
            y0: The measured outputs in the first rows: at least `lag` rows. More refine the initial state.

        Returns:
            The outputs (T, outputs). The first rows are `y0`, with predictions in place of NaN.

        Raises:
            ValueError: If the shapes do not match, `y0` is too short, or `u` has a long gap.
            ConvergenceError: If the run overflows.
        """
        if u is None:
            raise ValueError("simulate needs u; to continue a plain time series, call forecast(y, steps)")
        inputs = validate_signals("u", u, self.input_names, self.output_names)
        starts = validate_signals("y0", y0, self.output_names, self.input_names)
        if len(inputs.arrays) != len(starts.arrays):
            raise ValueError(f"u holds {len(inputs.arrays)} experiment(s) but y0 holds {len(starts.arrays)}")
        filled = inputs.arrays
        if not is_traced(filled):
            measured = [rows[:0] for rows in filled] if is_traced(starts.arrays) else starts.arrays
            filled, _ = fill_gaps(filled, measured, self.input_names)
        runs = [self._simulate_experiment(*pair) for pair in zip(filled, starts.arrays, strict=True)]
        return starts._replace(container=inputs.container).restore_shape(runs)

    def forecast(self, y: Any, steps: int, u: Any = None) -> Any:
        """Continue a record beyond its last measurement.

        Args:
            y: The measured outputs (T, outputs), with at least `lag` rows.
            steps: The number of rows to forecast.
            u: The inputs (T + steps, inputs). Default: None, for a time series.

        Returns:
            The outputs (steps, outputs) after the end of `y`.

        Raises:
            ValueError: If `u` is missing or has the wrong shape, or `y` is too short.
            ConvergenceError: If the run overflows.
        """
        steps = validate_count("steps", steps, maximum=MAX_ROWS)
        history = validate_signals("y", y, self.output_names, self.input_names)
        require_inputs(u, self.input_names)
        expected = [len(rows) + steps for rows in history.arrays]
        if u is None:
            inputs = [np.zeros((row_count, 0)) for row_count in expected]
        else:
            inputs = validate_signals("u", u, self.input_names, self.output_names).arrays
        if (actual := [len(rows) for rows in inputs]) != expected:
            raise ValueError(
                f"u must have len(y) + steps = {str(expected)[1:-1]} rows; got {str(actual)[1:-1]}"
            )
        inputs, _ = fill_gaps(inputs, history.arrays, self.input_names)
        pairs = zip(inputs, history.arrays, strict=True)
        return history.restore_shape([self._forecast_experiment(*pair) for pair in pairs])

    def predict(self, u: Any, y: Any, horizon: int = 1) -> Any:
        """Predict each y[t] from the outputs up to row t - horizon and the inputs up to row t.

        Args:
            u: The inputs (T, inputs), or None for a time series.
            y: The measured outputs (T, outputs).
            horizon: The number of rows ahead. Default 1.

        Returns:
            The predictions (T, outputs). They are NaN where fewer than `lag` measured rows are available
            since the start or since a long gap.

        Raises:
            ValueError: If the shapes do not match, or `horizon` is less than 1.
            ConvergenceError: If a prediction overflows.
        """
        horizon = validate_count("horizon", horizon)
        inputs, outputs = validate_experiments(u, y, (self.input_names, self.output_names))
        inputs, _ = fill_gaps(inputs, outputs.arrays, self.input_names)
        results = [np.full(measured.shape, np.nan) for measured in outputs.arrays]
        first_row = self.lag + horizon - 1
        for applied, measured, result in zip(inputs, outputs.arrays, results, strict=True):
            for rows in list_complete_segments(applied):
                record = self.standardize_record(applied[rows], measured[rows])
                members = rollout.predict_rows(self.arrays, *record, horizon, self.lag)
                result[rows] = compute_output(self.arrays, members)
                _require_finite(result[rows][first_row:], rows.start + first_row)
        return outputs.restore_shape(results)

    def start(self, u_past: Any, y_past: Any) -> Run:
        """Start a run that advances one sample at a time.

        Args:
            u_past: The inputs (T, inputs) of one experiment, or None for a time series.
            y_past: Its measured outputs (T, outputs), with at least `lag` rows.

        Returns:
            A run whose first `step` predicts the row after these.

        Raises:
            ValueError: If the shapes do not match, `y_past` is too short, or `u_past` has a long gap.
        """
        inputs, outputs = validate_experiments(u_past, y_past, (self.input_names, self.output_names))
        if len(inputs) != 1:
            raise ValueError(f"start takes one experiment; got {len(inputs)}")
        inputs, _ = fill_gaps(inputs, outputs.arrays, self.input_names)
        self._validate_start("y_past", inputs[0], outputs.arrays[0])
        run = Run(self.arrays, self.input_names, self.output_names)
        for u, y in zip(*self.standardize_record(inputs[0], outputs.arrays[0]), strict=True):
            run.process_row(u, y)
        return run

    def interval(
        self, prediction: Any, horizon: Any = None, *, level: float = 0.95, u: Any = None, y: Any = None
    ) -> tuple[Any, Any]:
        """Compute the prediction interval that should contain the fraction `level` of new measurements.

        It widens where the prediction or `u` leaves the training range, and along a free run if errors drift.

        Args:
            prediction: The result of `simulate`, `predict` or `forecast`.
            horizon: None (default) for a free run from its first row, a number for `predict`, or one number
                per row for `forecast`.
            level: The probability, between 0 and 1. Default 0.95.
            u: The inputs in the rows of `prediction`. Default: the input range is not considered.
            y: The measurements in the rows of a `predict` result. The interval then also widens while the
                errors up to `horizon` rows earlier exceed those in training. Default: it does not adapt.

        Returns:
            The lower and the upper bounds, each in the shape of `prediction`.

        Raises:
            ValueError: If `level` or `horizon` is out of range, or the arguments differ in their rows.
        """
        if not validate_number("level", level, greater_than=0) < 1:
            raise ValueError(f"level must lie between 0 and 1; got {level}")
        centers = validate_signals("prediction", prediction, self.output_names)
        lengths = [len(center) for center in centers.arrays]
        steps = validate_array("horizon", FREE_RUN_HORIZON if horizon is None else horizon)
        if steps.ndim > 1 or (steps < 1).any() or (steps.ndim and set(lengths) != {len(steps)}):
            raise ValueError(
                f"horizon must be at least 1, and one number or one for each row; got {format_value(steps)}"
            )
        inputs = [np.empty((length, 0)) for length in lengths]
        if u is not None:
            inputs = validate_signals("u", u, self.input_names, self.output_names).arrays
        if (input_lengths := [len(rows) for rows in inputs]) != lengths:
            raise ValueError(f"u must have the rows of prediction, {lengths}; got {input_lengths}")
        outputs = [] if y is None else validate_signals("y", y, self.output_names, self.input_names).arrays
        if y is not None and (horizon is None or steps.ndim or [len(rows) for rows in outputs] != lengths):
            raise ValueError(
                f"y needs one number as horizon, and must have the rows of prediction, {lengths}"
            )
        bounds = []
        for index, (center, rows) in enumerate(zip(centers.arrays, inputs, strict=True)):
            horizons = np.broadcast_to(steps, len(center))
            # Up to the last of HORIZONS, the table already includes the growth of the errors.
            weight = np.clip(horizons / HORIZONS[-1] - 1, 0, 1)
            elapsed = np.arange(len(center)) if horizon is None else weight * horizons
            half_width = self.widening.widen_over_time(
                interpolate_quantiles(self.quantiles, level, horizons), elapsed, level
            )
            if self.period:  # each period adds its error, times the gain, to the profile
                period_counts = (horizons[:, None] - 1) // self.period
                half_width *= np.sqrt(1 + period_counts * self.arrays["season_gain"] ** 2)
            half_width *= self.arrays["y_scale"] * self.widening.compute_extrapolation(
                center, hold_inputs(rows, rows[:0]), self.input_range
            )
            if outputs:
                with np.errstate(all="ignore"):
                    relative_errors = (outputs[index] - center) / half_width
                half_width *= compute_adaptation(relative_errors, self.quantiles, level, int(steps))
            bounds.append((center - half_width, center + half_width))
        low, high = (centers.restore_shape(list(bound)) for bound in zip(*bounds, strict=True))
        return low, high

    def to_map(self, *, include_disturbance: bool = False) -> Map:
        """Convert the model to a `ctrnn.Map`, whose inputs and outputs are in physical units.

        Row t of a free run is `output(x, u[t], parameters)`, and `function` gives x for the next row.

        Args:
            include_disturbance: Whether the state includes the disturbance that the Kalman filter estimates,
                which a predictive controller needs to reject it. Default False: the plant alone.

        Returns:
            The map, with `dt` equal to `sample_time` or 1. Its state is standardised, and holds the states
            of all members, the delayed inputs and any seasonal profile.
        """
        return build_state_map(self._select_arrays(include_disturbance), self.sample_time or 1.0)

    def get_state(self, run: Run, *, include_disturbance: bool = False) -> np.ndarray:
        """Return the current state estimate of a run, as a state of `to_map`.

        Args:
            run: A run from this model's `start`.
            include_disturbance: The value that was passed to `to_map`. Default False.

        Returns:
            The state (N,) before the run's next row.

        Raises:
            ValueError: If `run` does not belong to this model.
        """
        if not isinstance(run, Run) or not np.array_equal(run.arrays["bias"], self.arrays["bias"]):
            raise ValueError(f"run must be the result of this model's start; got {run!r:.60}")
        state, arrays = prune_hypotheses(run.filter_state), self._select_arrays(include_disturbance)
        return flatten_state(arrays, state.x[:, 0], run.input_history, state.profile)

    def find_steady_state(self, u: Any = None, *, throw: bool = True) -> "SteadyState":
        """Find the equilibrium under a constant input.

        Newton's method finds it after a free run from the mean state of training. It may be unstable.

        Args:
            u: The input (inputs,) or a batch (K, inputs). With one input, also a number or a batch (K,).
                None for a time series.
            throw: Whether a missing steady state raises an error (default) or gives NaN.

        Returns:
            The outputs `.y`, the state `.x` of `to_map()`, and `.stable`.

        Raises:
            ValueError: If `u` has the wrong shape, is not finite, or is traced.
            ConvergenceError: If the model has an integrator or a season, or no equilibrium is found.
        """
        from discrete.identification.steady_state import find_steady_states

        u = self._validate_constant_input(u)
        result = find_steady_states(remove_disturbance(self.arrays), np.atleast_2d(u), throw=throw)
        if u.ndim == 2:
            return result
        return jax.tree.map(lambda field: field[0] if field.ndim > 1 else field.item(), result)

    def linearize(self, u: Any) -> "StateSpace":
        """Linearise the model at the steady state for a constant input, whether that is stable or not.

        A model with an integrator is linearised where its other states are steady.

        Args:
            u: The input (inputs,), or a number for one input.

        Returns:
            A discrete `scipy.signal.StateSpace` from deviations of u to deviations of y, in physical units,
            with the state and the `dt` of `to_map()`.

        Raises:
            ValueError: If the model has no input that varied in training, or `u` is not one finite input.
            ConvergenceError: If no equilibrium is found.
        """
        from discrete.identification.steady_state import linearize_model

        if not len(self.arrays["taps"]):
            raise ValueError("linearize needs a model that reads an input; for a time series, use to_map()")
        if (u := self._validate_constant_input(u)).ndim == 2:
            raise ValueError(
                f"u must be one input of shape ({len(self.input_names)},); got a batch of {len(u)}"
            )
        return linearize_model(remove_disturbance(self.arrays), u, self.sample_time or 1.0)

    def _select_arrays(self, include_disturbance: bool) -> ModelArrays:
        return self.arrays if include_disturbance else remove_disturbance(self.arrays)

    def _validate_constant_input(self, u: Any) -> np.ndarray:
        input_count = len(self.input_names)
        require_inputs(u, self.input_names)
        if is_traced(u):
            raise ValueError("u must be concrete; inside jit, vmap or grad, pass to_map() to ctrnn.relax")
        u = validate_array("u", [] if u is None else select_columns(u, self.input_names))
        if u.ndim == 0 and input_count != 1:
            raise ValueError(f"u must have one value for each of {input_count} inputs; got one number")
        is_flat_batch = input_count == 1 and u.ndim == 1 and len(u) != 1
        return validate_patterns("u", u[:, None] if is_flat_batch else u, input_count, "input")

    def standardize_record(self, u: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert inputs and outputs to the units of the networks."""
        return standardize_signal(self.arrays, "u", u), standardize_signal(self.arrays, "y", y)

    def _validate_start(self, name: str, u: np.ndarray, y: np.ndarray) -> None:
        if len(y) < self.lag:
            raise ValueError(f"{name} must have at least {self.lag} row(s), this model's lag; got {len(y)}")
        if len(y) > len(u):
            raise ValueError(f"{name} has {len(y)} rows, more than the {len(u)} of u")
        if not is_traced(u) and np.isnan(u).any():
            row = int(np.isnan(u).any(axis=1).argmax())
            raise ValueError(
                f"u is NaN in row {row}, and a run cannot cross a long gap; pass the segments as a list"
            )

    def _simulate_experiment(self, u: np.ndarray, y0: np.ndarray) -> np.ndarray:
        self._validate_start("y0", u, y0)
        if is_traced(u, y0):
            return simulate_traced(self.arrays, u, y0)
        remainder = self._continue_record(u, y0)
        if np.isnan(y0).any():
            run = Run(self.arrays)
            predicted = np.reshape([run.step(*row) for row in zip(u, y0, strict=False)], y0.shape)
            y0 = np.where(np.isnan(y0), predicted, y0)
        return np.concatenate([y0, remainder])

    def _forecast_experiment(self, u: np.ndarray, y: np.ndarray) -> np.ndarray:
        gap_rows = np.flatnonzero(np.isnan(u[: len(y)]).any(axis=1))
        if len(gap_rows) and gap_rows[-1] + self.lag < len(y):  # start after the last long gap
            u, y = u[gap_rows[-1] + 1 :], y[gap_rows[-1] + 1 :]
        self._validate_start("y", u, y)
        return self._continue_record(u, y)

    def _continue_record(self, u: np.ndarray, y: np.ndarray) -> np.ndarray:
        members = rollout.continue_record(self.arrays, *self.standardize_record(u, y))
        return _require_finite(compute_output(self.arrays, members), len(y))

    def __repr__(self) -> str:
        caveats = "".join(f"; CAVEAT: {caveat}" for caveat in self.caveats)
        members = f"ensemble of {len(self.networks)} networks, the best with " * (len(self.networks) > 1)
        return (
            f"Model({', '.join(self.input_names) or 'time series'} -> {', '.join(self.output_names)}: "
            f"{members}{self.description}; lag {self.lag}; "
            f"held-out RMSE {format_value(self.validation.rmse)}, "
            f"linear baseline {format_value(self.validation.linear_rmse)}{caveats})"
        )


def validate_model(model: Any) -> Model:
    """Reject anything but a fitted model."""
    if not isinstance(model, Model):
        raise ValueError(f"a model made by discrete.fit or lddn fit is needed; got a {type(model).__name__}")
    return model


def _require_finite(rows: np.ndarray, first_row: int) -> np.ndarray:
    if not np.isfinite(rows).all():
        row = first_row + int(np.isfinite(rows).all(axis=1).argmin())
        raise ConvergenceError(
            f"the model's run overflowed at row {row}: it is unstable there. Keep the input within "
            "model.input_range, or fit on data that covers these conditions"
        )
    return rows
