"""The commands that use a saved model."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ctrnn.cli import common
from ctrnn.files.options import TableOptions
from discrete.cli.options import RepairOptions, add_log_options

if TYPE_CHECKING:
    from discrete.cli.logs import Log
    from discrete.identification.model import Model

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A model that lddn fit has saved.")]
DataPath = Annotated[Path, Argument(help="A CSV, Excel, Parquet or MATLAB file.")]
OutputPath = Annotated[
    Path | None, Option("-o", "--out", help="Write the table here instead of to standard output.")
]
IntervalLevel = Annotated[
    float | None, Option("--interval", help="Add a prediction interval of this level, such as 0.95.")
]
WarmUp = Annotated[
    int | None, Option(min=0, help="The number of measured rows that initialise the state. Default: 20.")
]


@dataclasses.dataclass(frozen=True)
class ColumnOptions:
    """Column names that override those in the model."""

    input: str | None = None
    output: str | None = None
    time: str | None = None


_add_column_options = common.create_option_group(
    "columns",
    ColumnOptions,
    "Column names (default: as in training)",
    {"input": "The input columns.", "output": "The output columns.", "time": "The column of time stamps."},
)


def _load_model(path: Path) -> "Model":
    from discrete.files.saving import load
    from discrete.identification.model import validate_model

    return validate_model(load(path))


def _load_model_and_log(
    model_path: Path,
    data: Path,
    columns: ColumnOptions,
    table_options: TableOptions,
    repair_options: RepairOptions,
    *,
    outputs_optional: bool = False,
    align_to_end: bool = False,
) -> tuple["Model", "Log"]:
    from discrete.cli.logs import read_log

    model = _load_model(model_path)
    inputs, outputs = columns.input or model.input_names, columns.output or model.output_names
    log = read_log(
        data,
        table_options,
        repair_options,
        inputs,
        outputs,
        columns.time,
        default_time=model.time_name,
        expected_step=model.sample_time,
        input_range=model.input_range,
        align_to_end=align_to_end,
        outputs_optional=outputs_optional and not columns.output,
    )
    if len(log.inputs) != len(model.input_names) or len(log.outputs) not in (0, len(model.output_names)):
        raise ValueError(
            f"the model has the inputs {list(model.input_names)} and the outputs {list(model.output_names)}, "
            f"which do not match the columns {log.inputs} and {log.outputs}"
        )
    return model, log


def _build_result_columns(
    model: "Model", log: "Log", values: Any, u: Any, horizon: Any, level: float | None, y: Any = None
) -> tuple[list[Any], list[str]]:
    names = log.outputs or list(model.output_names)
    if level is None:
        return list(values.T), names
    low, high = model.interval(values, horizon, level=level, u=u if model.input_names else None, y=y)
    return [*values.T, *low.T, *high.T], names + [
        f"{name}_{suffix}" for suffix in ("low", "high") for name in names
    ]


@add_log_options
@_add_column_options
def run_simulate(
    model_path: ModelPath,
    data: DataPath,
    out: OutputPath = None,
    warm_up: WarmUp = None,
    level: IntervalLevel = None,
    *,
    columns: ColumnOptions,
    table_options: TableOptions,
    repair_options: RepairOptions,
) -> None:
    """Simulate the model on the inputs. The first rows of measured output initialise its state."""
    common.validate_paths([model_path, data], table=out)
    import numpy as np

    from discrete.identification import scores
    from discrete.identification.experiments import split_at_long_gaps

    model, log = _load_model_and_log(
        model_path, data, columns, table_options, repair_options, outputs_optional=not warm_up
    )
    if not model.input_names:
        raise ValueError(
            "this model of a time series has no input to simulate with; use lddn forecast or predict"
        )
    if warm_up and warm_up < model.lag:
        raise ValueError(f"--warm-up must be 0 or at least {model.lag}, this model's lag; got {warm_up}")
    u, y, _, segments = log.grid
    result = np.full((len(u), len(model.output_names)), np.nan)
    runs = [
        np.arange(segment.start, segment.stop)[rows]
        for segment in segments
        for rows in split_at_long_gaps(u[segment])
    ]
    if max(map(len, runs), default=0) < (min_rows := warm_up or model.lag):
        raise ValueError(f"too few rows: {data} needs at least {min_rows} consecutive rows with every input")
    for rows in runs:
        warm_up_rows = min(scores.get_warm_up_rows(model, len(rows), warm_up), len(rows))
        if len(rows) >= model.lag:
            initial_outputs = (
                y[rows[:warm_up_rows]] if warm_up_rows and log.outputs else result[rows[: model.lag]]
            )
            result[rows] = model.simulate(u[rows], initial_outputs)
    if np.isnan(y).all():
        common.print_message(
            f"{data} has no values of {model.output_names[0]!r}, so the default initial state is used."
        )
    if len(runs) > 1:
        common.print_message(f"The data has gaps, so the simulation restarts {len(runs) - 1} time(s).")
    log.write_results(out, *_build_result_columns(model, log, result, u, None, level))


@add_log_options
@_add_column_options
def run_predict(
    model_path: ModelPath,
    data: DataPath,
    horizon: Annotated[int, Option(min=1, help="The prediction horizon, in rows.")] = 1,
    out: OutputPath = None,
    level: IntervalLevel = None,
    *,
    columns: ColumnOptions,
    table_options: TableOptions,
    repair_options: RepairOptions,
) -> None:
    """Predict each row from the measurements up to --horizon rows earlier. The first rows are NaN."""
    common.validate_paths([model_path, data], table=out)
    import numpy as np

    model, log = _load_model_and_log(model_path, data, columns, table_options, repair_options)
    result = np.concatenate(model.predict(*log.get_experiments(), horizon))
    if np.isnan(result).all():
        raise ValueError(
            f"too few rows: at this horizon {data} needs at least {model.lag + horizon} consecutive rows"
        )
    log.write_results(out, *_build_result_columns(model, log, result, log.grid.u, horizon, level, log.grid.y))


@add_log_options
@_add_column_options
def run_forecast(
    model_path: ModelPath,
    data: DataPath,
    steps: Annotated[int, Option(min=1, max=10_000_000, help="The number of rows to forecast.")],
    out: OutputPath = None,
    level: IntervalLevel = None,
    *,
    columns: ColumnOptions,
    table_options: TableOptions,
    repair_options: RepairOptions,
) -> None:
    """Forecast after the last measurement. Give future inputs in further rows with blank outputs."""
    common.validate_paths([model_path, data], table=out)
    import numpy as np

    from ctrnn.files.tables import write_table
    from discrete.cli.timestamps import build_timestamps

    model, log = _load_model_and_log(
        model_path, data, columns, table_options, repair_options, align_to_end=True
    )
    u, y = (experiments[-1] for experiments in log.get_experiments())
    end = int(np.flatnonzero(np.isfinite(y).any(axis=1)).max(initial=-1)) + 1
    if end < model.lag:
        after_gap = " after its last long gap" * (len(log.grid.segments) > 1)
        raise ValueError(
            f"{data} has {end} row(s) with a measured output{after_gap}, and this model needs {model.lag}"
        )
    if model.input_names and len(u) < end + steps:
        raise ValueError(
            f"{data} has inputs for {len(u) - end} row(s) after the last measurement, not {steps}"
        )
    horizons = np.arange(1, steps + 1)
    result = model.forecast(y[:end], steps, u[: end + steps] if model.input_names else None)
    values, names = _build_result_columns(model, log, result, u[end : end + steps], horizons, level)
    if log.time:
        stamps = build_timestamps(log, log.grid.segments[-1].start + end, steps)
        if stamps is None:
            common.print_message(
                f"To continue {log.time!r}, give its format, such as --dates '%d.%m.%Y %H:%M'."
            )
        else:
            values, names = [stamps, *values], [log.time, *names]
    write_table(out, [horizons, *values], ["rows_ahead", *names])


@add_log_options
@_add_column_options
def run_report(
    model_path: ModelPath,
    data: DataPath,
    out: Annotated[Path | None, Option("-o", "--out", help="Write the report: .html or .json.")] = None,
    warm_up: WarmUp = None,
    as_json: common.JsonFlag = False,
    *,
    columns: ColumnOptions,
    table_options: TableOptions,
    repair_options: RepairOptions,
) -> None:
    """Evaluate a saved model on test data."""
    common.validate_paths([model_path, data], report=out)
    from discrete.reports import assess

    model, log = _load_model_and_log(model_path, data, columns, table_options, repair_options)
    common.write_report(
        assess(model, *log.get_experiments(), warm_up=warm_up, source=data.name), out, as_json
    )


def run_export(
    model_path: ModelPath, out: Annotated[Path, Option("-o", "--out", help="The file to write: .py or .c.")]
) -> None:
    """Write the model as one Python file that needs only NumPy, or as one C99 file."""
    common.validate_paths([model_path], [out])
    from discrete.files import exporting

    exporting.export(_load_model(model_path), out)
    common.print_message(f"Wrote {out}")
