"""`fit`: validates the arguments, runs the search, and builds a `Model` from the result."""

import dataclasses
import functools
import numbers
import warnings
from typing import Any

import numpy as np

from ctrnn.core.validation import validate_count, validate_number
from discrete.identification import observer, scores
from discrete.identification.calibration import calibrate, estimate_widening
from discrete.identification.candidates import FitOptions, propose_candidates
from discrete.identification.dataset import Dataset
from discrete.identification.executor import create_executor
from discrete.identification.experiments import (
    MAX_CHANNELS,
    MAX_MODEL_DELAY,
    MAX_ROWS,
    MIN_EXPERIMENT_ROWS,
    Names,
    compute_mean_and_std,
    fill_gaps,
    get_column_names,
    split_at_long_gaps,
    validate_experiments,
)
from discrete.identification.identifiability import list_assumptions, list_caveats
from discrete.identification.model import Model, Validation
from discrete.identification.ranking import CrossValidation
from discrete.identification.search import ModelSearch
from discrete.identification.seasons import Season, find_season, subtract_season
from discrete.identification.series import MAX_LAG, SERIES_HORIZON
from discrete.identification.trials import Trial

_MIN_DEVIATION = 1e-6  # in standard deviations of y: the unit for a series that repeats exactly
_MIN_ROWS = 12
_DEFAULT_VALIDATION_FRACTION = 0.25
# Limits on the problem size: the cost of a training step grows with the square of the weight count.
_MAX_FEEDBACK_WIDTH, _MAX_TAPS = 200, 400


def fit(
    u: Any,
    y: Any,
    *,
    input_delays: Any = "auto",
    output_delays: Any = "auto",
    hidden: int | str = "auto",
    states: int | str = "auto",
    weight_decay: float | str = "auto",
    members: int | str = "auto",
    skip: bool = True,
    validation: Any = _DEFAULT_VALIDATION_FRACTION,
    epochs: int | None = None,
    max_time: float | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Model:
    """Identify a simulator from measured inputs and outputs, in any units.

    Options that are "auto" are chosen by cross-validation. If the data cannot identify the plant, `fit`
    warns, and the result's `caveats` give the reason.

    Args:
        u: The inputs, (T,) or (T, inputs); a table or a dict of signals; or a list of these, one for each
            experiment. None fits a time series. An input that is NaN for up to 10 rows, or logged only on
            change, holds its last value; a longer gap splits the experiment.
        y: The outputs, (T,) or (T, outputs), in the same forms. NaN is excluded from the loss.
        input_delays: The delays at which each input is read. A number n means 0 to n. Default "auto".
        output_delays: The delays at which the outputs are fed back (NARX) instead of a hidden state.
            A number n means 1 to n. Default "auto".
        hidden: The number of tanh units; 0 gives a linear model. Default "auto".
        states: The number of hidden states for each output. Default "auto".
        weight_decay: The penalty on the tanh units' squared weights, in units of the mean squared error.
            Default "auto".
        members: The maximum number of networks in the ensemble. Default "auto".
        skip: Whether a NARX network has a linear path. Default True.
        validation: The fraction of rows held out in each fold, from 0 to 0.5; or a pair `(u, y)` that makes
            the final choice between the network and the linear model. Default 0.25.
        epochs: The maximum number of steps in each stage of the search. Default None: no further limit.
        max_time: A timeout in seconds. A fit that reaches it is not reproducible. Default None.
        seed: The seed of the initial weights. Default 0.
        progress: Whether to show a progress bar. Default None: only in a terminal or notebook.

    Returns:
        The fitted model.

    Raises:
        ValueError: If an option is invalid or contradicts another, if `u` and `y` do not match, or if an
            output is constant or has too few measured rows.
    """
    options = FitOptions(
        _parse_delays("input_delays", input_delays, 0),
        _parse_delays("output_delays", output_delays, 1),
        None if _is_auto(states) else validate_count("states", states, maximum=40),
        None if _is_auto(hidden) else validate_count("hidden", hidden, minimum=0, maximum=500),
        None if _is_auto(weight_decay) else validate_number("weight_decay", weight_decay, minimum=0),
        None if _is_auto(members) else validate_count("members", members, maximum=50),
        None if epochs is None else validate_count("epochs", epochs),
        bool(skip),
    )
    timeout = None if max_time is None else validate_number("max_time", max_time, greater_than=0)
    seed = validate_count("seed", seed, minimum=0)
    inputs, outputs = validate_experiments(u, y)
    widths = inputs[0].shape[1], outputs.arrays[0].shape[1]
    names = get_column_names(u, widths[0], "u") if widths[0] else (), get_column_names(y, widths[1], "y")
    fraction, validation_data = _parse_validation(validation, names)
    inputs, notes = fill_gaps(inputs, outputs.arrays, names[0])
    for j, name in enumerate(names[0]):
        if all(len(columns) and np.isnan(columns[:, j]).all() for columns in inputs):
            raise ValueError(f"the input {name!r} has no values: every row is blank or NaN")
    data, scaling, input_range = _build_dataset(inputs, outputs.arrays, names[1], options)
    channels = np.flatnonzero(scaling["u_scale"]).tolist()
    scaling["u_scale"] = np.where(scaling["u_scale"], scaling["u_scale"], 1.0)
    _validate_option_combination(options, bool(channels), widths[1])
    tap_count = len(channels) * len(options.input_delays or ())
    validate_count("the number of inputs times input_delays", tap_count, minimum=0, maximum=_MAX_TAPS)

    season = find_season(data) if not channels and options.output_delays is None else Season()
    output_range = np.array(
        [extreme(np.concatenate(outputs.arrays), axis=0) for extreme in (np.nanmin, np.nanmax)]
    )
    if season.period:
        data, scaling["y_scale"] = _standardize_deviations(subtract_season(data, season), scaling["y_scale"])
    constants = scaling | {"period": np.array(season.period), "season_gain": np.array(season.gain)}

    with create_executor(timeout, progress) as executor:
        pool, analysis = propose_candidates(data, channels, options, is_seasonal=season.period > 0)
        result = ModelSearch(data, analysis, options, fraction, seed, executor).run(pool)
        build = functools.partial(
            _build_model, options, names, constants, (input_range, output_range), result.candidates
        )
        jobs = [
            (result.members, result.fold_models, result.validation),
            ([result.linear], result.linear_validation.trials, result.linear_validation),
        ]
        models = executor.map(lambda job: build(*job), jobs[: 1 + (result.members[0] is not result.linear)])
    if executor.timed_out:
        warnings.warn(
            "max_time cut short some stages of the search; a larger value may give a better model",
            stacklevel=2,
        )
    model, linear = models[0], models[-1]
    model = dataclasses.replace(model, validation=Validation(model.validation.rmse, linear.validation.rmse))
    if validation_data is not None:
        model, linear = _select_on_validation_data(
            model, linear, fill_gaps(*validation_data, names[0])[0], validation_data[1]
        )
    caveats = []
    if analysis:
        order = result.linear.structure.states // widths[1] or len(result.linear.structure.feedback)
        caveats = list_caveats(analysis, names[0], order)
        notes += list_assumptions(analysis, names[0])
    for caveat in caveats:
        warnings.warn(caveat, stacklevel=2)
    model, linear = (
        dataclasses.replace(fitted, caveats=tuple(caveats), notes=tuple(notes)) for fitted in (model, linear)
    )
    return dataclasses.replace(model, linear=linear)


def _standardize_deviations(data: Dataset, y_scale: np.ndarray) -> tuple[Dataset, np.ndarray]:
    """Scale the deviations from a seasonal profile to an RMS of 1, and return their unit."""
    scale = np.maximum(scores.compute_rms(np.concatenate(data.y)), _MIN_DEVIATION)
    return dataclasses.replace(data, y=[y / scale for y in data.y]), y_scale * scale


def _build_model(
    options: FitOptions,
    names: tuple[Names, Names],
    constants: dict[str, np.ndarray],
    ranges: tuple[np.ndarray, np.ndarray],
    candidates: list[tuple[str, float]],
    members: list[Trial],
    fold_models: list[Trial],
    validation: CrossValidation,
) -> Model:
    """Build a model from trained networks, with its filter, intervals and scaling."""
    lag, period = max(_compute_lag(trial, options) for trial in members), int(constants["period"])
    calibration = calibrate(fold_models, lag)
    model_arrays = observer.build_model_arrays(members, [calibration.noise]) | constants
    widening = estimate_widening(members[0], fold_models, model_arrays, ranges[1], calibration.is_colored)
    # The error of a run as long as a training experiment, in which it accumulates beyond a held-out block.
    factors = widening.compute_accumulation(np.arange(max(map(len, members[0].data.y))))
    rmse = np.sqrt(validation.run_mse * np.mean(factors**2)) * constants["y_scale"]
    return Model(
        [trial.structure.build_network(trial.weights, len(names[0])) for trial in members],
        max(lag, period),
        str(members[0].candidate) + f", season of {period} rows" * bool(period),
        *names,
        ranges[0],
        Validation(rmse, rmse),
        [(name, error**0.5) for name, error in candidates],
        model_arrays,
        calibration.quantiles,
        widening,
    )


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def _parse_delays(name: str, value: Any, minimum: int) -> tuple[int, ...] | None:
    if _is_auto(value):
        return None
    if isinstance(value, numbers.Integral):
        return tuple(range(minimum, validate_count(name, value, minimum=0, maximum=MAX_MODEL_DELAY) + 1))
    if isinstance(value, str) or not np.iterable(value):
        raise ValueError(f"{name} must be 'auto', a number or a list of delays; got {value!r}")
    delays = {
        validate_count(f"each of {name}", delay, minimum=minimum, maximum=MAX_MODEL_DELAY) for delay in value
    }
    return tuple(sorted(delays))


def _parse_validation(
    value: Any, names: tuple[Names, Names]
) -> tuple[float, tuple[list[np.ndarray], list[np.ndarray]] | None]:
    if isinstance(value, tuple | list) and len(value) == 2:
        inputs, outputs = validate_experiments(value[0], value[1], names)
        return _DEFAULT_VALIDATION_FRACTION, (inputs, outputs.arrays)
    if value is None or (isinstance(value, numbers.Real) and 0 <= float(value) <= 0.5):
        return float(value or 0), None
    raise ValueError(f"validation must be a fraction from 0 to 0.5, or a pair (u, y); got {value!r:.60}")


def _validate_option_combination(options: FitOptions, has_inputs: bool, output_count: int) -> None:
    if options.states is not None and (options.output_delays is not None or not has_inputs):
        raise ValueError(
            "states cannot be given with output_delays or for a time series: there the outputs are fed back"
        )
    if not options.skip and has_inputs and options.output_delays is None:
        raise ValueError("skip=False needs output_delays: a hidden state is carried by the linear path")
    if has_inputs and options.input_delays == ():
        raise ValueError("input_delays is empty; for a model that reads no input, pass u=None")
    if not has_inputs and options.output_delays == ():
        raise ValueError(
            "output_delays is empty and no input varies, so the model would have nothing to read"
        )
    feedback_width = output_count * (options.states or max(options.output_delays or (0,)))
    validate_count(
        "the number of values fed back (outputs times states or longest delay)",
        feedback_width,
        minimum=0,
        maximum=_MAX_FEEDBACK_WIDTH,
    )


def _build_dataset(
    inputs: list[np.ndarray], outputs: list[np.ndarray], names: tuple[str, ...], options: FitOptions
) -> tuple[Dataset, dict[str, np.ndarray], np.ndarray]:
    """Return the usable experiments in standardised units, the scaling, and the range of each input."""
    validate_count("the number of rows", sum(map(len, outputs)), minimum=0, maximum=MAX_ROWS)
    validate_count(
        "the number of columns of u (time runs down the rows)",
        inputs[0].shape[1],
        minimum=0,
        maximum=MAX_CHANNELS,
    )
    validate_count("the number of columns of y (time runs down the rows)", len(names), maximum=MAX_CHANNELS)
    max_delay = max((*(options.input_delays or ()), *(options.output_delays or ()), 0))
    parts = [
        (u[rows], y[rows]) for u, y in zip(inputs, outputs, strict=True) for rows in split_at_long_gaps(u)
    ]
    usable = [
        (u, y)
        for u, y in parts
        if len(y) >= max_delay + MIN_EXPERIMENT_ROWS and np.isfinite(y[max_delay:]).any()
    ]
    measured_counts = sum(
        (np.isfinite(y[max_delay:]).sum(axis=0) for _, y in usable), np.zeros(len(names), int)
    )
    min_rows = max(_MIN_ROWS, 3 * (options.states or 0))
    if measured_counts.min() < min_rows:
        delay_text = f" after the longest delay, {max_delay}," if max_delay else ""
        raise ValueError(
            f"too few rows: a fit needs at least {min_rows} measured rows{delay_text} "
            f"in contiguous segments of {max_delay + MIN_EXPERIMENT_ROWS} or more, "
            f"but the output {names[measured_counts.argmin()]!r} has {measured_counts.min()}"
        )
    inputs, outputs = [u for u, _ in usable], [y for _, y in usable]
    (u_mean, u_scale), (y_mean, y_scale) = compute_mean_and_std(inputs), compute_mean_and_std(outputs)
    if not y_scale.all():
        j = int(y_scale.argmin())
        raise ValueError(
            f"the output {names[j]!r} is constant (always {y_mean[j]:g}), so there is nothing to fit"
        )
    data = Dataset(
        [(u - u_mean) / np.where(u_scale, u_scale, 1) for u in inputs],
        [(y - y_mean) / y_scale for y in outputs],
        [(k, max_delay, len(y)) for k, y in enumerate(outputs)],
    )
    rows = np.concatenate(inputs)
    scaling = {"u_mean": u_mean, "u_scale": u_scale, "y_mean": y_mean, "y_scale": y_scale}
    return data, scaling, np.array([rows.min(axis=0), rows.max(axis=0)])


def _compute_lag(trial: Trial, options: FitOptions) -> int:
    """Compute the number of measured rows that determine the network's state."""
    structure = trial.structure
    max_delay = structure.max_input_delay
    max_delay = min(max_delay, MAX_LAG) if options.input_delays is None else max_delay
    return max(1, max_delay, structure.states // structure.outputs, *structure.feedback)


def _select_on_validation_data(
    model: Model, linear: Model, inputs: list[np.ndarray], outputs: list[np.ndarray]
) -> tuple[Model, Model]:
    """Score both models on the user's validation data, and select the linear one if it is better."""
    warm_up_rows = max(linear.lag, scores.get_warm_up_rows(model, max(map(len, outputs))))
    horizon = None if len(model.arrays["taps"]) else SERIES_HORIZON
    runs = [
        scores.predict_experiments(fitted, list(zip(inputs, outputs, strict=True)), warm_up_rows, horizon)
        for fitted in (model, linear)
    ]
    rmse, linear_rmse = (scores.compute_rms(run - np.concatenate(outputs)) for run in runs)
    if np.isnan(rmse).any():
        raise ValueError(
            f"the validation data needs measurements of every output after its first {warm_up_rows} rows"
        )
    linear = dataclasses.replace(linear, validation=Validation(linear_rmse, linear_rmse))
    is_worse = np.linalg.norm(rmse / model.arrays["y_scale"]) > np.linalg.norm(
        linear_rmse / model.arrays["y_scale"]
    )
    return linear if is_worse else dataclasses.replace(
        model, validation=Validation(rmse, linear_rmse)
    ), linear
