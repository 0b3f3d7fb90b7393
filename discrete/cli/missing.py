"""Missing values in a log: those listed by `--missing`, and sensor fault codes."""

import dataclasses
from collections.abc import Callable

import numpy as np

from ctrnn.files.tables import Table
from ctrnn.files.tables.cells import is_number, parse_number
from discrete.identification.fault_codes import find_fault_codes

_FLOAT32_ROUNDING = 1e-7  # a logger's -999.9 may have been stored in single precision


def read_values(table: Table, names: list[str], missing: list[str]) -> tuple[np.ndarray, list[str]]:
    """Convert columns to numbers, with NaN for the cells that `--missing` names.

    Args:
        table: The log.
        names: The columns, in the table's own spelling.
        missing: The option's values: comma-separated numbers or texts, optionally after `column=`.

    Returns:
        The values, of shape (rows, columns), and a message for each value that was found.

    Raises:
        ValueError: If a cell is not a number, or `missing` names a column that the table lacks.
    """
    if not names:
        return np.empty((len(table), 0)), []
    codes = []
    for entry in missing:
        column, _, texts = entry.rpartition("=")
        selected = table.resolve_names(column) if column else names
        codes += [(name, text.strip()) for name in names if name in selected for text in texts.split(",")]

    counts = {}
    for name, text in codes:
        if not is_number(text) or "inf" in text.lower():
            table, counts[name, text] = _blank_text(table, name, text)
    values = table.numbers(names, allow_missing=True)
    for name, text in codes:
        if (name, text) not in counts:
            numbers = values[:, names.index(name)]
            is_code = np.isclose(numbers, parse_number(text, ".") or 0, _FLOAT32_ROUNDING, 0)
            numbers[is_code], counts[name, text] = np.nan, int(is_code.sum())
    return values, [
        f"{name!r} is {text} in {count} row(s), treated as missing (--missing)"
        for (name, text), count in counts.items()
        if count
    ]


def _blank_text(table: Table, name: str, text: str) -> tuple[Table, int]:
    index = table.get_index(name)
    cells = table.columns[index].astype(np.dtypes.StringDType())
    is_code = (np.strings.lower(cells) == text.lower()) & (cells != "")
    columns = [*table.columns[:index], np.where(is_code, "", cells), *table.columns[index + 1 :]]
    return dataclasses.replace(table, columns=columns), int(is_code.sum())


def mask_logged_fault_codes(
    values: np.ndarray,
    input_count: int,
    names: list[str],
    input_range: np.ndarray | None,
    locate_row: Callable[[int], str],
) -> list[str]:
    """Replace the fault codes in `values` by NaN, in place.

    Args:
        values: The inputs and then the outputs, in order of time.
        input_count: How many columns are inputs.
        names: The name of each column.
        input_range: The range of each input in training, if a model exists.
        locate_row: Formats a row's location for a message.

    Returns:
        A message for each certain or suspected fault code.
    """
    repairs = []
    for code in find_fault_codes(values[:, :input_count], values[:, input_count:], input_range):
        message = code.describe(
            names[code.column], locate_row(code.rows[0]), f"use --missing {code.value:.10g}"
        )
        repairs.append(message + " (--no-fault-codes keeps it)" * code.is_certain)
        if code.is_certain:
            values[code.rows, code.column] = np.nan
    return repairs
