"""Reading a table, a matrix or an array from a file of any supported format."""

import dataclasses
from pathlib import Path

import numpy as np

from ctrnn.core.atomic import PathLike
from ctrnn.core.labels import Labels
from ctrnn.files.options import TableOptions
from ctrnn.files.tables import parquet, variables, workbooks
from ctrnn.files.tables.cells import is_row_numbering
from ctrnn.files.tables.layout import build_table
from ctrnn.files.tables.table import Table
from ctrnn.files.tables.text import read_text_rows

_DEFAULT_OPTIONS = TableOptions()


def read_table(
    path: PathLike, options: TableOptions = _DEFAULT_OPTIONS, *, width: int | None = None
) -> Table:
    """Read a workbook, a Parquet, MATLAB or NumPy file, or text (any other extension, also gzipped).

    Args:
        path: The file, whose extension selects the format.
        options: Settings for what the file leaves ambiguous.
        width: The expected number of columns, up to which blank edge columns are kept.

    Returns:
        The columns, which are converted to numbers or times on request.

    Raises:
        ValueError: If the file is corrupt, ambiguous or above a size limit.
    """
    path, suffix = Path(path), Path(path).suffix.lower()
    if path.is_dir():
        raise ValueError(f"{path} is a directory, but a table is needed here")
    if suffix in variables.SUFFIXES:
        return variables.build_variable_table(path, variables.read_variables(path, options), options)
    if suffix in parquet.SUFFIXES:
        return parquet.read_parquet(path, options)
    if suffix in workbooks.SUFFIXES:
        return build_table(str(path), workbooks.read_sheet_rows(path, options), options, "row", width)
    return build_table(str(path), read_text_rows(path, options), options, "line", width)


def read_array(
    path: PathLike,
    options: TableOptions = _DEFAULT_OPTIONS,
    *,
    allow_missing: bool = False,
    width: int | None = None,
) -> np.ndarray:
    """Read all numbers of a file, without an index column. A MATLAB or NumPy array keeps its shape.

    `width`, the expected number of columns, distinguishes trailing missing values from trailing separators.
    """
    path = Path(path)
    if path.suffix.lower() not in variables.SUFFIXES:
        table = detect_index_column(read_table(path, options, width=width), width)
        return table.numbers(allow_missing=allow_missing)
    values = variables.select_single_array(path, variables.read_variables(path, options))
    is_invalid = np.isinf(values) if allow_missing else ~np.isfinite(values)
    if is_invalid.any():
        index = np.argwhere(is_invalid)[0].tolist()
        raise ValueError(f"{path}: the entry at {index}, counting from 0, is {values[tuple(index)]}")
    return values


def read_matrix(
    path: PathLike,
    options: TableOptions = _DEFAULT_OPTIONS,
    *,
    allow_missing: bool = False,
    width: int | None = None,
) -> np.ndarray:
    """Read a 2-D array. A vector becomes one row, and labelled columns are put in the order of the rows."""
    if Path(path).suffix.lower() not in variables.SUFFIXES:
        table = detect_index_column(read_table(path, options, width=width), width)
        return table.numbers(_find_column_order(table), allow_missing=allow_missing)
    values = read_array(path, options, allow_missing=allow_missing, width=width)
    if values.ndim > 2:
        raise ValueError(f"{path} must hold a matrix; its array has shape {values.shape}")
    return np.atleast_2d(values)


def read_labels(path: PathLike, options: TableOptions = _DEFAULT_OPTIONS) -> tuple[Labels, Labels]:
    """Return a table's case-folded row labels and column labels, with None for an unlabelled axis."""
    if Path(path).suffix.lower() in variables.SUFFIXES:
        return None, None
    table = read_table(path, options)
    rows = table.columns[0].tolist() if table.has_index else ()
    columns = (table.names or ())[table.has_index :]
    row_labels, column_labels = (tuple(str(label).casefold() for label in axis) for axis in (rows, columns))
    return row_labels or None, column_labels or None


def _find_column_order(table: Table) -> list[str] | None:
    """Return the row labels if they also name the columns, which a pivot table may order differently."""
    if not table.has_index or table.names is None or len(table) != len(table.names) - 1:
        return None
    labels = table.columns[0].tolist()
    folded = set(map(str.casefold, labels))
    return (
        labels if len(folded) == len(labels) and folded == set(map(str.casefold, table.names[1:])) else None
    )


def detect_index_column(table: Table, width: int | None) -> Table:
    """Decide whether a first column of 0, 1, 2, ... is an index, given `width` data columns if known."""
    column_count = len(table.columns)
    if table.has_index or table.options.index is not None or len(table) < 3 or column_count in (1, width):
        return table
    if not is_row_numbering(table.columns[0].tolist()) or (column_count == len(table) and width is None):
        return table
    if column_count - 1 == width:
        return dataclasses.replace(table, has_index=True)
    if table.names and width is not None:  # the caller may still select columns by name
        return table
    raise ValueError(
        f"{table.source}: the first column numbers the rows, so it may be data or an index; "
        "use --index or --no-index"
    )
