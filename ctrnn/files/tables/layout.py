"""Building a table from the rows of a text file or a sheet: its names, its index column and its cells."""

import array
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from ctrnn.files.options import TableOptions
from ctrnn.files.tables.cells import is_row_numbering, parse_number, quote_cell
from ctrnn.files.tables.header import MAX_HEAD_ROWS, MIN_HEAD_ROWS, Row, split_header
from ctrnn.files.tables.limits import MAX_CELLS, MAX_COLUMNS, validate_size
from ctrnn.files.tables.table import Table

_CHUNK_CELLS = 200_000  # bounds the cells that are held as Python strings
_TOTAL_RTOL = 1e-6  # a total may be written with fewer digits than its terms
_INDEX_NAME = re.compile(r"(unnamed: \d+(\.\d+)?)?", re.I)
_TOTAL_LABEL = re.compile(r"((grand )?totals?|sum|mean|average):?", re.I)
_FORMULA_ESCAPE = re.compile(r"^'(?=[-=+@])")  # what the writer puts before a name that looks like a formula


def build_table(
    source: str, rows: Iterable[Row], options: TableOptions, row_noun: str, width: int | None
) -> Table:
    """Build a table. `row_noun` is "line" or "row". Blank edge columns are kept up to `width`."""
    location_prefix, blank_rows = f"{source}, {row_noun}", array.array("q")
    rows = _filter_blank_rows(rows, blank_rows)
    head = _read_head(source, rows)
    headers, body = split_header(head, options, location_prefix)
    if not body:
        raise ValueError(
            f"{source} has no rows of numbers; if its cells are split incorrectly, see --separator"
        )
    names = _extract_names(headers[0], body) if headers else None
    data = itertools.chain(body, (row for row in rows if not row.is_comment))
    grid, row_numbers = _build_cell_array(source, location_prefix, data, body, names)
    _reject_totals_row(location_prefix, grid, row_numbers)

    # In a table of one column, an empty line is a row of blanks too, except at the end of the file.
    lines, lengths = np.reshape(blank_rows, (-1, 2)).T
    blank_numbers = lines[(lengths > 1) | ((grid.shape[1] == 1) & (lines < row_numbers[-1]))]
    if head[0] is not body[0]:  # blank rows above the header or below a title are only spacing
        blank_numbers = blank_numbers[blank_numbers > (headers[-1] if headers else body[0]).number]
    if options.blank_rows:
        validate_size(source, (len(grid) + len(blank_numbers)) * grid.shape[1], MAX_CELLS, "cells")
        insertion_indices = np.searchsorted(row_numbers, blank_numbers)
        grid = np.insert(grid, insertion_indices, "", axis=0)
        row_numbers = np.insert(row_numbers, insertion_indices, blank_numbers)
    first_skipped_row = int(blank_numbers[0]) if options.blank_rows is None and blank_numbers.size else None

    is_filled = (grid != "").any(axis=0)
    if names is None:
        filled_indices = np.flatnonzero(is_filled)
        # In a sheet, a table may start in any column.
        first = filled_indices[0] if row_noun == "row" and filled_indices[-1] >= (width or 0) else 0
        columns = list(grid.T[first : max(filled_indices[-1] + 1, first + (width or 0))])
        return Table(
            source,
            columns,
            options,
            None,
            row_numbers,
            row_noun,
            bool(options.index),
            first_skipped_row=first_skipped_row,
        )

    names += [""] * (len(is_filled) - len(names))
    kept_indices = [index for index, name in enumerate(names) if name or is_filled[index]]
    has_index = options.index
    if has_index is None:
        name = names[kept_indices[0]]
        has_index = bool(_INDEX_NAME.fullmatch(name)) or (
            name.lower() == "index" and is_row_numbering(grid[:, kept_indices[0]].tolist())
        )
        # pandas adds an index each time that a file is read and saved again.
        while has_index and len(kept_indices) > 2 and names[kept_indices[1]].startswith("Unnamed: 0"):
            del kept_indices[0]
    labels = tuple(_FORMULA_ESCAPE.sub("", names[index]) for index in kept_indices)
    # "# u" may be the comment u, and "% open" a name, so both spellings select the column.
    spellings = {headers[0].cells[0], labels[0].lstrip("% ")} if headers[0].is_comment else set()
    aliases = [(name, [0]) for name in spellings | ({"index"} if has_index else set())]
    columns = [grid[:, index] for index in kept_indices]
    return Table(
        source, columns, options, labels, row_numbers, row_noun, has_index, aliases, first_skipped_row
    )


def _reject_totals_row(location_prefix: str, grid: np.ndarray, row_numbers: np.ndarray) -> None:
    """Reject a last row that has a label such as Total, or that follows a blank row and sums the others."""
    last_row = {index: cell for index, cell in enumerate(grid[-1].tolist()) if cell}
    for index, cell in last_row.items():
        if _TOTAL_LABEL.fullmatch(cell) and cell not in grid[:-1, index]:
            raise ValueError(
                f"{location_prefix} {row_numbers[-1]} is a summary ({quote_cell(cell)}), not data; remove it"
            )
    if len(grid) < 4 or not row_numbers[-1] - row_numbers[-2] > row_numbers[-2] - row_numbers[-3]:
        return
    for mark in ".,":
        columns = (
            np.array([parse_number(cell, mark) for cell in grid[:, index].tolist()], float)
            for index in last_row
        )
        if all(
            np.isclose(np.nansum(column[:-1]), column[-1], _TOTAL_RTOL, 0) and np.count_nonzero(column) > 2
            for column in columns
        ):
            raise ValueError(
                f"{location_prefix} {row_numbers[-1]} is a summary (the sum of the rest), not data; remove it"
            )


def _filter_blank_rows(rows: Iterable[Row], blank_rows: array.array) -> Iterator[Row]:
    """Yield the rows that are not blank, and append the number and length of each other to `blank_rows`."""
    for row in rows:
        if any(map(str.strip, row.cells)):
            yield row
        elif not row.is_comment:
            blank_rows.extend((row.number, len(row.cells)))


def _read_head(source: str, rows: Iterator[Row]) -> list[Row]:
    head: list[Row] = []
    row_count = 0  # excluding comments, whose number is unlimited
    for row in rows:
        validate_size(source, len(row.cells), MAX_COLUMNS, "columns")
        if row.is_comment and head and head[-1].is_comment:
            head.pop()
        head.append(row._replace(cells=[cell.strip() for cell in row.cells]))
        row_count += not row.is_comment
        if row_count >= MAX_HEAD_ROWS or (
            row_count > MIN_HEAD_ROWS and row_count * len(row.cells) > _CHUNK_CELLS
        ):
            break
    if not row_count:
        raise ValueError(f"{source} is empty")
    return head


def _extract_names(header: Row, body: list[Row]) -> list[str]:
    names = header.cells[: header.trimmed_length]
    if header.is_comment:
        names[0] = names[0].lstrip("# ")
    has_extra_column = len(body) > 1 and all(row.trimmed_length == len(names) + 1 for row in body)
    # R omits the header cell above the row numbers.
    return ["", *names] if has_extra_column and is_row_numbering([row.cells[0] for row in body]) else names


def _build_cell_array(
    source: str, location_prefix: str, rows: Iterator[Row], sample: list[Row], names: list[str] | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return all cells as a string array, and the row numbers. A row of the wrong length is an error."""
    modal_length = Counter(len(row.cells) for row in sample).most_common(1)[0][0]
    if names is None:
        width, min_length = modal_length, min(modal_length, max(row.trimmed_length for row in sample))
    else:
        width, min_length = len(names), min(modal_length, len(names))
        if modal_length < width and len(sample[0].cells) < width:
            min_length = width  # a column may end early, such as a constant, but must start in the first row
    chunks, row_numbers = [], array.array("q")
    while chunk := list(itertools.islice(rows, 1 + _CHUNK_CELLS // width)):
        for row in chunk:
            row_numbers.append(row.number)
            if len(cells := row.cells) == width:
                continue
            if len(cells) < min_length or any(map(str.strip, cells[width:])):
                raise ValueError(
                    f"{location_prefix} {row.number} has {row.trimmed_length} "
                    f"cell{'s' * (row.trimmed_length > 1)}, "
                    f"but {'the header has' if names else 'other rows have'} "
                    f"{width}; correct it, or see --separator and --skip-rows"
                )
            cells[:] = cells[:width] + [""] * (width - len(cells))
        validate_size(source, len(row_numbers) * width, MAX_CELLS, "cells")
        chunks.append(np.strings.strip(np.array([row.cells for row in chunk], np.dtypes.StringDType())))
    return np.concatenate(chunks), np.asarray(row_numbers)
