"""`ctrnn train`: a network that maps input columns to output columns, at its equilibria or over time."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ctrnn.cli import common
from ctrnn.core.atomic import validate_output_path
from ctrnn.files.options import TableOptions

if TYPE_CHECKING:
    import numpy as np

    from ctrnn.files.tables.table import Table
    from ctrnn.systems.network import Network

_COLUMNS_HELP = "columns: comma-separated names or numbers."
_DEFAULT_UNITS, _DEFAULT_BATCH_SIZE = 16, 128
_TABLES_HELP = "A table with one example in each row, or with --time one table for each trial."
_TIME_HELP = "The column of times. Train on trajectories, in which empty output cells have no target."
_DEFAULT_RATE = 0.02
_RATE_HELP = (
    f"Adam's initial learning rate, which decays to zero (default: {_DEFAULT_RATE}, or SOAP with --time)."
)
_MIN_TAU_INTERVALS, _MAX_TAU_FRACTION = 2, 0.2  # initial tau: from sampling intervals to part of a trial
_CONSTANT_UNIT_TAU = (
    0.05  # in first sampling intervals: the unit is then within 2e-9 of its value at the second time
)
_MAX_DEFAULT_EPOCHS, _DEFAULT_UPDATES = 1000, 1500
_EPOCHS_HELP = (
    f"The maximum number of epochs (default: enough for {_DEFAULT_UPDATES} updates, "
    f"up to {_MAX_DEFAULT_EPOCHS})."
)


@common.add_table_options
def run_train(
    paths: Annotated[list[Path], typer.Argument(metavar="TABLE...", help=_TABLES_HELP)],
    inputs: Annotated[list[str], typer.Option("--input", help=f"The input {_COLUMNS_HELP}")],
    outputs: Annotated[list[str], typer.Option("--output", help=f"The output {_COLUMNS_HELP}")],
    output_path: Annotated[Path, typer.Option("-o", "--save", help="The file for the network.")],
    time: Annotated[str | None, typer.Option(metavar="COLUMN", help=_TIME_HELP)] = None,
    units: Annotated[
        int, typer.Option("--units", "--hidden", min=1, help="The number of trained units.")
    ] = _DEFAULT_UNITS,
    activation: Annotated[str, typer.Option(help="tanh, logistic, relu, softplus or linear.")] = "tanh",
    symmetric: Annotated[bool, typer.Option("--symmetric", help="Keep the weights symmetric.")] = False,
    epochs: Annotated[int | None, typer.Option(min=0, help=_EPOCHS_HELP)] = None,
    rate: Annotated[float | None, typer.Option(help=_RATE_HELP)] = None,
    batch_size: Annotated[
        int, typer.Option(min=1, help="The maximum rows, or with --time trials, per update.")
    ] = _DEFAULT_BATCH_SIZE,
    target_loss: Annotated[float, typer.Option(help="Stop at this loss of the standardised outputs.")] = 1e-6,
    seed: common.Seed = 0,
    *,
    table_options: TableOptions,
) -> None:
    """Train a network by recurrent backpropagation, or with --time on trajectories.

    The saved network takes inputs and returns outputs in the units of the table.
    """
    common.validate_paths(paths, [output_path])
    validate_output_path(output_path)
    if time is None and len(paths) > 1:
        raise ValueError(
            f"{len(paths)} tables are trials of a trajectory: name their times with --time COLUMN"
        )

    from ctrnn.files.tables import read_table

    tables = [read_table(path, table_options) for path in paths]
    input_names, output_names = (
        tables[0].resolve_names(",".join(inputs)),
        tables[0].resolve_names(",".join(outputs)),
    )
    if duplicates := [name for name in output_names if name in input_names]:
        raise ValueError(f"column {duplicates[0]!r} is given as both --input and --output")
    if time is None:
        values = tables[0].numbers(input_names + output_names)
        times, u, y = None, values[:, : len(input_names)], values[:, len(input_names) :]
    else:
        times, u, y = _read_trials(tables, time, input_names, output_names)

    import numpy as np

    import ctrnn
    from ctrnn.presentation.page import format_text_table

    # Equalise the batch sizes: a final batch of a few rows would give a noisy update.
    batch_count = math.ceil(len(u) / batch_size)
    batch_size = math.ceil(len(u) / batch_count)
    epochs = min(_MAX_DEFAULT_EPOCHS, math.ceil(_DEFAULT_UPDATES / batch_count)) if epochs is None else epochs
    optimizer = None
    if time is None or rate is not None:
        optimizer = _build_adam(_DEFAULT_RATE if rate is None else rate, max(epochs, 1) * batch_count, units)
    net = _initialize_network(units, activation, u.shape[-1], y.shape[-1], seed)
    scaled_u, scaled_y = _standardize_columns(u), _standardize_columns(y)
    training = ctrnn.train(
        net if times is None else net.replace(tau=_initialize_time_constants(times, units)),
        scaled_u,
        scaled_y,
        times=times,
        learn=None if times is None else [..., "tau"],
        optimizer=optimizer,
        epochs=epochs,
        batch_size=batch_size,
        target_loss=target_loss,
        symmetric=symmetric,
        seed=seed,
    )
    # Evaluate before the constant unit is added, because a new network size would recompile every kernel.
    if times is None:
        predictions = ctrnn.relax(training.network, u=scaled_u).output
        constant_tau, note = 1.0, "Every row converges."
    else:
        runs = zip(times, np.nan_to_num(scaled_u), strict=True)
        predictions = [
            ctrnn.simulate(training.network, t, u=ctrnn.Signal(t, rows)).output for t, rows in runs
        ]
        constant_tau = _CONSTANT_UNIT_TAU * np.min(times[:, 1] - times[:, 0])
        note = "Each trial starts from x = 0, so its first row has no target."
    errors = _flatten_rows(predictions - scaled_y)
    rms_errors = _compute_column_scales(y) * np.sqrt(np.nanmean(errors**2, axis=0))
    ctrnn.save(_absorb_scaling(training.network, u, y, constant_tau), output_path)
    print(f"Trained for {len(training.losses) - 1} epochs (reason: {training.reason}). {note}")
    names, deviations = (
        map(common.escape_control_characters, output_names),
        np.nanstd(_flatten_rows(y), axis=0),
    )
    rows = zip(names, rms_errors, deviations, strict=True)
    print(format_text_table(["output", "RMS training error", "standard deviation"], rows))
    common.print_message(f"Wrote {output_path}")


def _read_trials(
    tables: list["Table"], time_name: str, input_names: list[str], output_names: list[str]
) -> tuple["np.ndarray", "np.ndarray", "np.ndarray"]:
    """Return the times (K, T), u and y. A shorter trial is padded with further times and with NaN."""
    import numpy as np

    shape = len(tables), max(map(len, tables))
    times = np.empty(shape)
    u, y = (np.full((*shape, len(names)), np.nan) for names in (input_names, output_names))
    for index, table in enumerate(tables):
        own_times, count = table.times(time_name), len(table)
        if count < 2:
            raise ValueError(f"{table.format_location(0)}: a trial needs at least 2 rows; got {count}")
        if (rows := np.flatnonzero(np.diff(own_times) <= 0) + 1).size:
            raise ValueError(
                f"{table.format_location(rows[0])}: --time must increase, but {own_times[rows[0]]:g} follows "
                f"{own_times[rows[0] - 1]:g}"
            )
        padding = own_times[-1] + np.median(np.diff(own_times)) * np.arange(1, shape[1] - count + 1)
        times[index] = np.append(own_times, padding) - own_times[0]
        u[index, :count] = table.numbers(input_names)
        y[index, 1:count] = table.numbers(output_names, allow_missing=True)[1:]
    if (columns := np.flatnonzero(np.isnan(y).all(axis=(0, 1)))).size:
        raise ValueError(f"--output column {output_names[columns[0]]!r} has no value after the first row")
    return times, u, y


def _build_adam(rate: float, update_count: int, unit_count: int) -> Any:
    import optax

    from ctrnn.core.validation import validate_number

    def mark_weights(tree: Any) -> Any:
        return {
            name: mark_weights(value) if isinstance(value, dict) else name == "weights"
            for name, value in tree.items()
        }

    schedule = optax.cosine_decay_schedule(validate_number("--rate", rate, greater_than=0), update_count)
    # Adam updates all N² weights at once, so at the full rate the network soon reaches its stability limit.
    return optax.chain(optax.adam(schedule), optax.masked(optax.scale(1 / unit_count), mark_weights))


def _initialize_time_constants(times: "np.ndarray", unit_count: int) -> "np.ndarray":
    import numpy as np

    shortest = _MIN_TAU_INTERVALS * np.median(np.diff(times))
    return np.geomspace(shortest, max(shortest, _MAX_TAU_FRACTION * times.max()), unit_count)


def _flatten_rows(values: "np.ndarray") -> "np.ndarray":
    return values.reshape(-1, values.shape[-1])


def _compute_column_means(values: "np.ndarray") -> "np.ndarray":
    import numpy as np

    return np.nanmean(_flatten_rows(values), axis=0)


def _compute_column_scales(values: "np.ndarray") -> "np.ndarray":
    """Return each column's standard deviation, or 1 for a constant column."""
    import numpy as np

    rows = _flatten_rows(values)
    return np.where(np.nanmax(rows, axis=0) > np.nanmin(rows, axis=0), np.nanstd(rows, axis=0), 1)


def _standardize_columns(values: "np.ndarray") -> "np.ndarray":
    return (values - _compute_column_means(values)) / _compute_column_scales(values)


def _initialize_network(
    unit_count: int, activation: str, input_count: int, output_count: int, seed: int
) -> "Network":
    import numpy as np

    from ctrnn.systems.network import Network

    net = Network.random(unit_count, gain=0.2, seed=seed, activation=activation)
    rng = np.random.default_rng([seed, 1])
    return net.replace(
        bias=rng.normal(0, 0.5, unit_count),
        input_weights=rng.normal(0, input_count**-0.5, (unit_count, input_count)),
        readout=rng.normal(0, 0.1 * unit_count**-0.5, (output_count, unit_count)),
    )


def _absorb_scaling(net: "Network", u: "np.ndarray", y: "np.ndarray", constant_tau: float) -> "Network":
    """Absorb the standardisation into the weights. An extra constant unit supplies the output means."""
    import numpy as np

    from ctrnn.systems.system import bind_concrete_input

    input_weights = net.input_weights / _compute_column_scales(u)
    constant_rate = bind_concrete_input(net).activation(np.ones(1))
    return net.replace(
        weights=np.pad(net.weights, (0, 1)),
        bias=np.append(net.bias - input_weights @ _compute_column_means(u), 1.0),
        tau=np.append(net.tau, constant_tau),
        input_weights=np.pad(input_weights, [(0, 1), (0, 0)]),
        readout=np.column_stack(
            [_compute_column_scales(y)[:, None] * net.readout, _compute_column_means(y) / constant_rate]
        ),
    )
