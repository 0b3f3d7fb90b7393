"""The `Table` class: columns of text or numbers, converted on request."""

import contextlib
import dataclasses
import functools
import re
import warnings
from collections.abc import Sequence

import numpy as np

from ctrnn.files.options import TableOptions
from ctrnn.files.tables.cells import (
    find_decimal_marks,
    is_missing,
    is_number,
    is_value,
    parse_number,
    quote_cell,
)

_MAX_LISTED_NAMES = 30
_PACKED_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """The columns of a file, selected by name or by number from 1. Only selected columns are validated.

    Attributes:
        source: The file name, for messages.
        columns: One string or float64 array per column.
        options: The options with which the file was read.
        names: The column names, or None without a header.
        row_numbers: The number of each data row as an editor or a spreadsheet shows it, if known.
        row_noun: "line" or "row", for messages.
        has_index: Whether the first column is an index and not data.
        aliases: Further names with their column indices, such as the name of a MATLAB matrix.
        first_skipped_row: The number of the first skipped blank row, which may stand for missing values.
    """

    source: str
    columns: list[np.ndarray]
    options: TableOptions
    names: tuple[str, ...] | None = None
    row_numbers: np.ndarray | None = None
    row_noun: str = "row"
    has_index: bool = False
    aliases: Sequence[tuple[str, list[int]]] = ()
    first_skipped_row: int | None = None

    def __len__(self) -> int:
        return max(map(len, self.columns))

    def format_location(self, row: int) -> str:
        """Return the file name and the line or row number of a data row, for a message."""
        return f"{self.source}, {self.locate_row(row)}"

    def locate_row(self, row: int) -> str:
        """Return the line or row number of a data row, for a message."""
        return f"{self.row_noun} {row + 1 if self.row_numbers is None else self.row_numbers[row]}"

    def has_column(self, name: str) -> bool:
        """Return whether `name` selects a column."""
        return bool(self._find_indices(name))

    def get_data_names(self) -> list[str]:
        """Return the name of each column but an index, or its number if the name is missing or repeated."""
        return [self._get_label(index) for index in range(self.has_index, len(self.columns))]

    def resolve_names(self, names: str | Sequence[str]) -> list[str]:
        """Return the file's spelling of column names, which are given as a list or comma-separated."""
        return [self._get_label(index) for index in self._resolve_indices(names)]

    def numbers(self, names: str | Sequence[str] | None = None, *, allow_missing: bool = False) -> np.ndarray:
        """Convert columns to numbers.

        Args:
            names: Column names or numbers, as a list or comma-separated. Default: all but an index column.
            allow_missing: Whether missing values become NaN instead of raising. Default False.

        Returns:
            A float64 array of shape (rows, columns).

        Raises:
            ValueError: If a column does not exist, or a cell is text, infinite, ambiguous or missing.
        """
        indices = range(self.has_index, len(self.columns)) if names is None else self._resolve_indices(names)
        if not indices:
            raise ValueError(f"{self.source} has no column of data")
        if len({len(self.columns[index]) for index in indices}) > 1:
            lengths = ", ".join(
                f"{self._get_label(index)} has {len(self.columns[index])}" for index in indices
            )
            raise ValueError(f"{self.source}: the columns differ in length: {lengths}")
        values = np.stack([self._convert_column(index) for index in indices], axis=1)
        is_invalid = np.isinf(values) if allow_missing else ~np.isfinite(values)
        if is_invalid.any():
            row, column = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
            problem = "is infinite" if np.isinf(values[row, column]) else "is missing (blank or NaN)"
            raise ValueError(f"{self._locate_cell(int(row), indices[column])}: the value {problem}")
        if allow_missing and self.first_skipped_row:
            warnings.warn(
                f"{self.source}, {self.row_noun} {self.first_skipped_row} is blank, "
                "and blank rows are skipped. "
                "If they represent missing values, use --blank-rows, and otherwise --no-blank-rows",
                stacklevel=2,
            )
        return values

    def times(self, name: str) -> np.ndarray:
        """Convert a column of timestamps.

        Args:
            name: The column's name or number.

        Returns:
            Shape (rows,): numbers unchanged, and dates or clock times as seconds from the first row.

        Raises:
            ValueError: If the column does not exist, or a timestamp is invalid or ambiguous.
        """
        index = self.get_index(name)
        column = self.columns[index]
        is_packed_date = column.dtype.kind == "T" and all(map(_PACKED_DATE.fullmatch, column))
        if self._is_numeric(index) and not is_packed_date and "%" not in (self.options.dates or ""):
            return self.numbers([name])[:, 0]

        from ctrnn.files.tables.timestamps import parse_elapsed_seconds

        timestamps = [str(cell) for cell in column.tolist()]
        return parse_elapsed_seconds(timestamps, self.options, lambda row: self._locate_cell(row, index))

    def get_cells(self, name: str) -> list[str] | list[float]:
        """Return a column unconverted, for copying to an output table. Decimal commas become points."""
        index = self.get_index(name)
        column = self.columns[index]
        if column.dtype.kind == "T" and self._is_numeric(index):
            # A workbook's 0.125 is read as 0.125e0.
            needs_conversion = _contains(column, ",") | np.strings.endswith(column, "e0")
            column = self._convert_column(index) if needs_conversion.any() else column
        return column.tolist()

    def _is_numeric(self, index: int) -> bool:
        column = self.columns[index]
        return column.dtype.kind == "f" or is_number(next((c for c in column if not is_missing(c)), "0"))

    @functools.cached_property
    def _unnumbered_count(self) -> int:
        """1 if the first column is an index without a column number, else 0. An index of times has one."""
        if not self.has_index or self.options.index:
            return int(self.has_index)
        first = self.columns[0][:2]
        if first.dtype.kind == "f":
            return int(not (first % 1).any())
        return int(not any(is_value(cell) and not cell.lstrip("-").isdecimal() for cell in first))

    @functools.cached_property
    def _indices_by_name(self) -> dict[str, list[int]]:
        lookup: dict[str, list[int]] = {}
        for index, name in enumerate(self.names or ()):
            lookup.setdefault(name, []).append(index)
        return lookup

    def _find_indices(self, name: str) -> list[int]:
        """Return the columns that `name` selects: by exact name, in any case, by alias, or by number."""
        matches = self._indices_by_name.get(name)
        if matches is None:
            matches = [
                index
                for index, column_name in enumerate(self.names or ())
                if _normalize_name(column_name) == _normalize_name(name)
            ]
        if len(matches) > 1:
            numbers = " and ".join(str(index + 1 - self._unnumbered_count) for index in matches)
            raise ValueError(
                f"{self.source}: columns {numbers} are all named {name!r}; select one by its number"
            )
        groups = [
            indices for alias, indices in self.aliases if _normalize_name(alias) == _normalize_name(name)
        ]
        if not matches and len(groups) == 1:
            return groups[0]
        if (
            not matches
            and name.strip().isdecimal()
            and 1 <= int(name) <= len(self.columns) - self._unnumbered_count
        ):
            return [int(name) - 1 + self._unnumbered_count]
        return matches

    def _resolve_indices(self, names: str | Sequence[str]) -> list[int]:
        if isinstance(names, str):
            names = [names] if self._find_indices(names) else names.split(",")
        indices = []
        for name in names:
            if not (matches := self._find_indices(name)):
                raise ValueError(f"{self.source} has no column {name.strip()!r}: {self._describe_columns()}")
            indices += matches
        return indices

    def get_index(self, name: str) -> int:
        """Return the index in `columns` of the single column that `name` selects."""
        if len(indices := self._resolve_indices([name])) > 1:
            raise ValueError(f"{self.source}: {name!r} has {len(indices)} columns, and one is needed")
        return indices[0]

    def _describe_columns(self) -> str:
        if self.names is None:
            count = len(self.columns) - self.has_index
            return f"it has no header, so pass numbers from 1 to {count} (or --header, if row 1 has names)"
        remainder = (
            f" and {len(self.names) - _MAX_LISTED_NAMES} more" if len(self.names) > _MAX_LISTED_NAMES else ""
        )
        return f"its columns are {', '.join(map(quote_cell, self.names[:_MAX_LISTED_NAMES]))}{remainder}"

    def _get_label(self, index: int) -> str:
        if self.names and len(self._indices_by_name[self.names[index]]) == 1 and self.names[index]:
            return self.names[index]
        return (
            "index"
            if index < self.has_index and self._find_indices("index") == [0]
            else str(index + 1 - self._unnumbered_count)
        )

    def _locate_cell(self, row: int, index: int) -> str:
        column = quote_cell(self._get_label(index)) if self.names else index + 1
        return f"{self.format_location(row)}, column {column}"

    def _convert_column(self, index: int) -> np.ndarray:
        column = self.columns[index]
        if column.dtype.kind == "f":
            return column
        decimal = self.options.decimal or self._detect_decimal_mark(index)
        # Python would read 1_0 as ten, and does not accept points as thousands separators.
        if not any(_contains(column, mark).any() for mark in "_." if mark != decimal):
            with contextlib.suppress(ValueError):  # missing values or other formats: parse each cell
                return (column if decimal == "." else np.strings.replace(column, ",", ".")).astype(np.float64)
        values = [parse_number(cell, decimal) for cell in column.tolist()]
        if None in values:
            row = values.index(None)
            problem = f"{quote_cell(column[row])} is not a number"
            if is_number(column[row]):
                problem += f" with the decimal mark {decimal!r}; see --decimal"
            elif row == 0 and self.names is None:
                problem += "; if this row is not data, use --header or --skip-rows"
            elif row == 0 and not any(is_value(str(other[0])) for other in self.columns):
                problem += "; if this row holds units, use --header-rows 2"
            if row == index == 0:
                problem += "; if the column labels the rows, use --index (or, to store, --label)"
            raise ValueError(f"{self._locate_cell(row, index)}: {problem}")
        return np.array(values)

    @property
    def _text_columns(self) -> list[np.ndarray]:
        return [column for column in self.columns if column.dtype.kind == "T"]

    @functools.cached_property
    def _has_commas(self) -> bool:
        return any(is_number(c) for column in self._text_columns for c in column[_contains(column, ",")])

    @functools.cached_property
    def _unambiguous_marks(self) -> set[str]:
        return set(find_decimal_marks(cell for column in self._text_columns for cell in column.tolist()))

    def _detect_decimal_mark(self, index: int) -> str:
        """Return the decimal mark that is unambiguous in the column, or else in the whole table."""
        if not self._has_commas:
            return "."
        cells = self.columns[index].tolist()
        if mark := next(find_decimal_marks(cells), None):
            return mark
        ambiguous_rows = [
            row for row, cell in enumerate(cells) if ("," in cell or "." in cell) and is_number(cell)
        ]
        if ambiguous_rows and len(self._unambiguous_marks) != 1:
            raise ValueError(
                f"{self._locate_cell(ambiguous_rows[0], index)}: {quote_cell(cells[ambiguous_rows[0]])} "
                "is ambiguous, with either a decimal mark or a thousands separator; "
                "use --decimal , or --decimal ."
            )
        return next(iter(self._unambiguous_marks)) if ambiguous_rows else "."


def _contains(column: np.ndarray, character: str) -> np.ndarray:
    return np.strings.find(column, character) >= 0


def _normalize_name(name: str) -> str:
    return " ".join(name.casefold().split())
