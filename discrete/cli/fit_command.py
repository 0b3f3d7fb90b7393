"""The `lddn fit` command."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ctrnn.cli import common
from ctrnn.core.atomic import validate_output_path
from ctrnn.files.options import TableOptions
from discrete.cli.options import RepairOptions, add_log_options

if TYPE_CHECKING:
    from discrete.cli.logs import Log

_MODEL_PANEL = "Model options (default: selected automatically)"


def _build_model_option(value_type: Any, help_text: str) -> Any:
    return Annotated[
        value_type | None, Option(help=help_text, rich_help_panel=_MODEL_PANEL, show_default=False)
    ]


_InputDelays = _build_model_option(str, "Delays of the inputs, such as 0,1,2 or 3:6. One number n means 0:n.")
_OutputDelays = _build_model_option(
    str, "Feed back the outputs at these delays (NARX), such as 1:2. One number n means 1:n."
)
_Hidden = _build_model_option(int, "The number of tanh units; 0 for a linear model.")
_States = _build_model_option(int, "The number of hidden states per output.")
_WeightDecay = _build_model_option(
    float, "The penalty on squared weights, in units of the mean squared error."
)
_Members = _build_model_option(int, "The maximum number of networks in the ensemble.")
_Epochs = _build_model_option(int, "The maximum number of training steps in each stage of the model search.")
_MaxTime = _build_model_option(float, "A time limit in seconds. The result then depends on the machine.")


def find_ambiguous_test_file(arguments: Sequence[str]) -> str | None:
    """Return the b of `fit DATA --test a b`, which the parser would treat as training data."""
    if len(arguments) < 2 or arguments[0] != "fit" or arguments[1].startswith("-"):
        return None
    second_values = (
        second_value
        for argument, second_value in zip(arguments, arguments[2:], strict=False)
        if argument == "--test"
    )
    return next((argument for argument in second_values if not argument.startswith("-")), None)


@add_log_options
def run_fit(
    data: Annotated[
        list[Path], Argument(help="One file for each experiment: CSV, Excel, Parquet or MATLAB.")
    ],
    output_columns: Annotated[list[str], Option("--output", help="The output columns, separated by commas.")],
    out: Annotated[Path, Option("-o", "--out", help="Where to save the model (.npz).")],
    input_columns: Annotated[
        list[str] | None, Option("--input", help="The input columns. Omit for a time series.")
    ] = None,
    time: Annotated[str | None, Option(help="The column of time stamps.")] = None,
    test: Annotated[list[Path] | None, Option(help="A test file, which is not used for fitting.")] = None,
    test_input: Annotated[
        str | None, Option(help="The test file's input columns, if named differently.")
    ] = None,
    test_output: Annotated[
        str | None, Option(help="The test file's output columns, if named differently.")
    ] = None,
    report: Annotated[Path | None, Option(help="Write a report: .html or .json.")] = None,
    as_json: common.JsonFlag = False,
    seed: common.Seed = 0,
    validation: Annotated[float, Option(help="The fraction of rows in each validation fold.")] = 0.25,
    input_delays: _InputDelays = None,  # type: ignore[valid-type]
    output_delays: _OutputDelays = None,  # type: ignore[valid-type]
    hidden: _Hidden = None,  # type: ignore[valid-type]
    states: _States = None,  # type: ignore[valid-type]
    weight_decay: _WeightDecay = None,  # type: ignore[valid-type]
    members: _Members = None,  # type: ignore[valid-type]
    epochs: _Epochs = None,  # type: ignore[valid-type]
    max_time: _MaxTime = None,  # type: ignore[valid-type]
    skip: Annotated[
        bool, Option(help="Keep a NARX network's linear path.", rich_help_panel=_MODEL_PANEL)
    ] = True,
    *,
    table_options: TableOptions,
    repair_options: RepairOptions,
) -> None:
    """Fit a dynamic model to measured inputs and outputs."""
    common.validate_paths([*data, *(test or [])], [out], report=report)
    validate_output_path(out)
    inputs, outputs = ",".join(input_columns or []), ",".join(output_columns)
    if (test_input or test_output) and not test:
        raise ValueError(
            "--test-input and --test-output name the columns of a --test file, and none was given"
        )
    model_options = {
        "input_delays": _parse_delays("--input-delays", input_delays),
        "output_delays": _parse_delays("--output-delays", output_delays),
        "hidden": hidden,
        "states": states,
        "weight_decay": weight_decay,
        "members": members,
    }
    from discrete.cli.logs import read_log

    first_log = read_log(data[0], table_options, repair_options, inputs, outputs, time)
    read_matching_log = functools.partial(
        read_log, table_options=table_options, repair_options=repair_options, expected_step=first_log.step
    )
    logs = [
        first_log,
        *(read_matching_log(path, inputs=inputs, outputs=outputs, time=time) for path in data[1:]),
    ]
    test_logs = [
        read_matching_log(
            path, inputs=test_input or inputs, outputs=test_output or outputs, time=None, default_time=time
        )
        for path in test or []
    ]
    for log in logs + test_logs:
        if (len(log.inputs), len(log.outputs)) != (len(first_log.inputs), len(first_log.outputs)):
            raise ValueError(f"{log.table.source} must have as many inputs and outputs as {data[0]}")

    from discrete.identification.experiments import MIN_EXPERIMENT_ROWS

    segment_lengths = [
        len(segment) for log in logs if len(log.grid.segments) > 1 for segment in log.get_experiments()[1]
    ]
    if excluded_count := sum(size for size in segment_lengths if size < MIN_EXPERIMENT_ROWS):
        common.print_message(
            f"{excluded_count} row(s) are excluded, in segments of fewer than {MIN_EXPERIMENT_ROWS} rows."
        )

    import discrete

    explicit_options: dict[str, Any] = {
        name: value for name, value in model_options.items() if value is not None
    }
    model = discrete.fit(
        *_collect_columns(logs, first_log),
        validation=validation,
        epochs=epochs,
        max_time=max_time,
        skip=skip,
        seed=seed,
        **explicit_options,
    )
    model = dataclasses.replace(model, sample_time=first_log.step, time_name=first_log.time)
    discrete.save(model, out)
    common.print_message(f"Wrote {out}")
    if not (test_logs or report or as_json):
        print(model)
        return
    source = ", ".join(path.name for path in test or data)
    common.write_report(
        discrete.assess(
            model, *_collect_columns(test_logs or logs, first_log), source=source, in_sample=not test_logs
        ),
        report,
        as_json,
    )


def _collect_columns(logs: list["Log"], first_log: "Log") -> tuple[Any, Any]:
    """Return u and y as dicts of experiments, keyed by the column names of `first_log`."""
    inputs, outputs = (
        {
            name: [segment[:, column] for log in logs for segment in log.get_experiments()[index]]
            for column, name in enumerate(names)
        }
        for index, names in enumerate([first_log.inputs, first_log.outputs])
    )
    return inputs or None, outputs


def _parse_delays(option: str, text: str | None) -> int | list[int] | None:
    if text is None or text == "auto":
        return None
    if text.strip().isdecimal():
        return int(text)
    delays: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,5})(?:[-:](\d{1,5}))?\s*", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f"{option} takes delays such as 1,2,5 or 1:4; got {text!r}")
        delays += range(int(match[1]), int(match[2] or match[1]) + 1)
    return delays
