"""A measured log: named columns of a table, repaired and placed on a uniform time grid."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ctrnn.cli import common
from ctrnn.files.options import TableOptions
from ctrnn.files.tables import Table, read_table, write_table
from discrete.cli.grids import Grid, assign_rows_to_grid, resample_rows
from discrete.cli.missing import mask_logged_fault_codes, read_values
from discrete.cli.options import RepairOptions
from discrete.cli.ordering import sort_rows
from discrete.cli.sampling import find_even_sampling

Names = str | Sequence[str]

_STEP_MISMATCH = 0.03  # relative; short runs of months differ by this much
# An irregular log is resampled to a model's step unless its median gap differs by more than this factor,
# which suggests a different time unit.
_MAX_RATE_RATIO = 2


@dataclasses.dataclass(frozen=True)
class Log:
    """Inputs and outputs on a uniform time grid, with the mapping back to the rows of the file.

    `grid.positions` is in chronological order, and `rows` holds the file's row index for each position.
    """

    table: Table
    inputs: list[str]
    outputs: list[str]
    time: str | None
    step: float | None
    grid: Grid
    rows: np.ndarray

    def get_experiments(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return the inputs and the outputs, split at long gaps."""
        u, y, _, segments = self.grid
        return [u[segment] for segment in segments], [y[segment] for segment in segments]

    def write_results(self, path: Path | None, columns: list[np.ndarray], names: list[str]) -> None:
        """Interpolate results from the grid to the rows of the file, and write them with the time stamps."""
        positions = np.empty(len(self.rows))
        positions[self.rows] = self.grid.positions
        lower, upper = np.floor(positions).astype(int), np.ceil(positions).astype(int)
        columns = [
            column[lower] + (positions - lower) * (column[upper] - column[lower]) for column in columns
        ]
        time_columns = [self.time] if self.time else []
        is_headerless = self.table.names is None and all(map(str.isdecimal, time_columns + names))
        # A header of column numbers would be read back as a row of data.
        write_table(
            path,
            [*map(self.table.get_cells, time_columns), *columns],
            None if is_headerless else time_columns + names,
        )


def read_log(
    path: Path,
    table_options: TableOptions,
    repair_options: RepairOptions,
    inputs: Names,
    outputs: Names,
    time: str | None,
    *,
    default_time: str | None = None,
    expected_step: float | None = None,
    input_range: np.ndarray | None = None,
    outputs_optional: bool = False,
    align_to_end: bool = False,
) -> Log:
    """Read a log, and print a line on standard error for each repair.

    Args:
        path: The file.
        table_options: How to read the table.
        repair_options: How to repair the log.
        inputs: The input columns.
        outputs: The output columns.
        time: The column of time stamps. Without one, the rows are assumed to be evenly spaced.
        default_time: The column to use if `time` is None and the file has it.
        expected_step: The sample time that the log must have, or be resampled to.
        input_range: The range of each input in training, if a model exists.
        outputs_optional: Whether the file may lack the output columns.
        align_to_end: Whether a resampled grid must pass through the last measurement.

    Returns:
        The log.

    Raises:
        ValueError: If the file cannot be read, or a repair is ambiguous.
    """
    table = read_table(path, table_options)
    if time is None and default_time is not None and table.has_column(default_time):
        time = default_time
    if outputs_optional and not any(table.has_column(name) for name in outputs):
        outputs = ()
    inputs, outputs = (table.resolve_names(names) if names else [] for names in (inputs, outputs))
    time = table.resolve_names([time])[0] if time else None
    if time is None and repair_options.resample is not None:
        raise ValueError(f"--resample needs the time stamps of {path}; name their column with --time")
    # With time stamps, a blank row is not evidence of a gap. Neither is a blank row below the data.
    if (
        table.first_skipped_row
        and table.row_numbers is not None
        and (time or table.first_skipped_row > table.row_numbers[-1])
    ):
        table = dataclasses.replace(table, first_skipped_row=None)
    if duplicates := [name for name in outputs if name in inputs]:
        raise ValueError(f"the column {duplicates[0]!r} cannot be both an input and an output")

    values, repairs = read_values(table, inputs + outputs, repair_options.missing or [])
    times = np.arange(len(values), dtype=float) if time is None else table.times(time)
    if len(times) != len(values):
        raise ValueError(f"{path}: {time!r} has {len(times)} values, but the data has {len(values)} rows")
    try:
        rows, times, order_repairs = sort_rows(times, values, table.locate_row)
        repairs += order_repairs

        def locate_row(index: int) -> str:
            return table.locate_row(rows[index])

        values = values[rows]
        if repair_options.fault_codes:
            known_range = (
                input_range if input_range is not None and input_range.shape[1] == len(inputs) else None
            )
            repairs += mask_logged_fault_codes(values, len(inputs), inputs + outputs, known_range, locate_row)
        u, y = values[:, : len(inputs)], values[:, len(inputs) :]
        step, grid = None, Grid(u, y, times, [slice(0, len(times))])
        if time is not None:
            measured = np.flatnonzero(~np.isnan(y).all(axis=1))
            origin = int(measured[-1]) if align_to_end and measured.size else None
            step, grid = _build_grid(
                u, y, times, repair_options.resample, expected_step, origin, locate_row, repairs
            )
            if not np.isnan(grid.u).any():  # otherwise the model holds the inputs and reports it
                repairs += _describe_blank_inputs(u, times, inputs)
    except ValueError as error:
        raise ValueError(f"{path}{',' if str(error).startswith(table.row_noun) else ':'} {error}") from None
    for repair in repairs:
        common.print_message(f"{path}: {repair}.")
    return Log(table, inputs, outputs, time, step, grid, rows)


def _describe_blank_inputs(u: np.ndarray, times: np.ndarray, names: list[str]) -> list[str]:
    messages = []
    for name, column in zip(names, u.T, strict=True):
        measured_times = times[~np.isnan(column)]
        if measured_times.size and (
            count := len(np.setdiff1d(times[np.isnan(column) & (times > measured_times[0])], measured_times))
        ):
            messages.append(
                f"the input {name!r} is missing in {count} row(s); its last value is held, "
                "except over a long outage"
            )
    return messages


def _build_grid(
    u: np.ndarray,
    y: np.ndarray,
    times: np.ndarray,
    requested_step: float | None,
    expected_step: float | None,
    origin: int | None,
    locate_row: Callable[[int], str],
    repairs: list[str],
) -> tuple[float | None, Grid]:
    """Return the sample time and the grid, and append to `repairs`."""
    gaps = np.diff(times)
    if not gaps.size:
        return expected_step, assign_rows_to_grid(u, y, gaps.astype(int))
    if not gaps.any():
        raise ValueError("all time stamps are equal; name another column with --time, or fit without it")
    sampling = None if requested_step else find_even_sampling(times, u, y, locate_row)
    step = requested_step or (sampling.step if sampling else float(np.median(gaps[gaps > 0])))
    if expected_step is not None:
        ratio = max(step / expected_step, expected_step / step)
        if ratio > (1 + _STEP_MISMATCH if sampling or requested_step else _MAX_RATE_RATIO):
            raise ValueError(
                f"the log is {'re' * bool(requested_step)}sampled every {step:.6g}, "
                f"but the model's data every {expected_step:.6g}; if the unit of time is the same, "
                f"use --resample {expected_step:.6g}"
            )
    if sampling:
        grid = assign_rows_to_grid(u, y, sampling.sample_counts)
        repairs += sampling.repairs
    else:
        step = requested_step or expected_step or step
        grid = resample_rows(u, y, times, step, origin)
        is_step_given = requested_step or expected_step
        repairs.append(
            "the sampling is irregular, so " * (not requested_step)
            + f"{len(times)} rows are resampled to {len(grid.u)} at a step of {step:.6g}"
            + " (--resample chooses another)" * (not is_step_given)
        )
    if len(grid.segments) > 1:
        location = locate_row(int(np.searchsorted(grid.positions, grid.segments[1].start)))
        repairs.append(f"the data is split at {len(grid.segments) - 1} long gap(s), first before {location}")
    return step, grid
