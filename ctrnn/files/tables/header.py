"""Separating the first rows of a file (its head) into titles, the header and data."""

import itertools
import re
import warnings
from typing import NamedTuple

from ctrnn.files.options import TableOptions
from ctrnn.files.tables.cells import ERROR_VALUE, is_missing, is_row_numbering, is_value, quote_cell

MAX_HEAD_ROWS = 200  # the header must be within these rows
MIN_HEAD_ROWS = 8  # read even if the rows are very long
MAX_SAMPLED_ROWS = 20
MAX_SAMPLED_COLUMNS = 64
_UNIT_SYMBOL = (
    r"(?:[nuµμmcdhkMG]?(?:[smgVANWKJTlL]|Pa|Hz|bar|rad|mol|Nm|Wh|Ω|[Oo]hms?)|°\w?|deg ?[CFK]?|[CFh%]|sec|min"
    r"|rpm|psi|pp[mb]|dB|ft|in|lb|(?i:volt|amp|watt|second|minute|hour|day|metre|meter|degree|count)s?)"
    r"(?:\^?-?\d|[²³])?"
)
_UNIT = re.compile(rf"\[.*\]|\(.*\)|{_UNIT_SYMBOL}(?:[ /*·]{_UNIT_SYMBOL})*")


class Row(NamedTuple):
    """The cells of a row, and its number in the file from 1."""

    number: int
    cells: list[str]
    is_comment: bool = False

    @property
    def trimmed_length(self) -> int:
        """The number of cells without trailing blanks."""
        return len(self.cells) - sum(1 for _ in itertools.takewhile("".__eq__, reversed(self.cells)))


class _RowClassifier:
    """Classifies rows by comparison with the last rows of the head, which are assumed to be data."""

    def __init__(self, rows: list[Row]) -> None:
        sample = [row.cells for row in rows[len(rows) // 2 :][-MAX_SAMPLED_ROWS:]]
        columns = list(itertools.zip_longest(*sample, fillvalue=""))
        value_indices = (index for index, column in enumerate(columns) if any(map(is_value, column)))
        self.numeric_indices = list(itertools.islice(value_indices, MAX_SAMPLED_COLUMNS))
        self.width, self.min_length = sum(map(any, columns)), min(map(len, sample))

    def get_numeric_cells(self, row: Row) -> list[str]:
        """Return the row's cells in the numeric columns, without missing values."""
        cells = [row.cells[index] for index in self.numeric_indices if index < len(row.cells)]
        return [cell for cell in cells if not is_missing(cell)]

    def is_data(self, row: Row) -> bool:
        cells = self.get_numeric_cells(row)
        return len(row.cells) >= self.min_length and bool(cells) and all(map(is_value, cells))

    def is_text(self, row: Row) -> bool:
        cells = self.get_numeric_cells(row)
        return bool(cells) and not any(is_value(cell) or ERROR_VALUE.fullmatch(cell) for cell in cells)

    def is_title(self, row: Row) -> bool:
        texts = [cell for cell in row.cells if cell]
        # A row such as ",y" is not a title but a header with an index column.
        has_single_text = len(texts) == 1 < self.width - (not row.cells[0])
        if not has_single_text or (not row.cells[0] and _is_unit_row(row)):
            return False
        return not (is_value(texts[0]) or is_missing(texts[0]) or ERROR_VALUE.fullmatch(texts[0]))

    def is_full_width(self, row: Row) -> bool:
        return row.trimmed_length > self.numeric_indices[-1] and sum(map(bool, row.cells)) >= self.width - 1


def split_header(head: list[Row], options: TableOptions, location_prefix: str) -> tuple[list[Row], list[Row]]:
    """Return the header rows, of which the first holds the column names, and the data rows."""
    rows, header_row_count = [row for row in head if not row.is_comment], options.header_rows
    if (options.header or header_row_count) and options.skip_rows is not None:
        return rows[: header_row_count or 1], rows[header_row_count or 1 :]
    classifier = _RowClassifier(rows)
    # Without numbers, a header cannot be detected.
    if not classifier.numeric_indices and options.header is not None:
        return rows[: options.header], rows[options.header :]
    if not classifier.numeric_indices:
        return [], rows if all(map(is_missing, rows[-1].cells)) else []

    leading_rows = list(itertools.takewhile(lambda row: not classifier.is_data(row), rows))
    text_rows = [row for row in leading_rows if classifier.is_text(row) and not classifier.is_title(row)]
    if options.header is False or not text_rows:
        body = rows if options.skip_rows is not None else list(itertools.dropwhile(classifier.is_title, rows))
        if options.header or (options.header is None and _is_numbered_header(body, location_prefix)):
            return body[:1], body[1:]
        if options.header is False:
            return [], body
        invalid_cells = [
            cell
            for cell in classifier.get_numeric_cells(body[0])
            if not is_value(cell) and not ERROR_VALUE.fullmatch(cell)
        ]
        if invalid_cells and options.skip_rows is None:  # such as "Gain;2", where 2 is not a sample
            raise ValueError(
                f"{location_prefix} {body[0].number}: {quote_cell(invalid_cells[0])} is not a number, "
                "so this row may not be data; use --header, --skip-rows or --no-header"
            )
        return _find_commented_header(head, body[0], classifier), body

    text_rows = text_rows if header_row_count else _drop_metadata_rows(text_rows, rows)
    commented = _find_commented_header(head, text_rows[0], classifier, rows[-1].trimmed_length)
    if header_row_count:
        headers = [*commented, *filter(classifier.get_numeric_cells, leading_rows)][-header_row_count:]
    else:
        candidates = commented + text_rows if _is_unit_row(text_rows[0]) else text_rows
        headers = _choose_header_rows(candidates, leading_rows, classifier, location_prefix)
    return headers, [row for row in rows if row.number > headers[-1].number]


def _drop_metadata_rows(text_rows: list[Row], rows: list[Row]) -> list[Row]:
    """Drop the rows above a blank line, if names below it (Day, Count) could be mistaken for their units."""
    for index in range(len(text_rows) - 1, 0, -1):
        row = text_rows[index]
        next_row_number = next((other.number for other in rows if other.number > row.number), row.number)
        follows_gap = row.number - text_rows[index - 1].number > max(next_row_number - row.number, 1)
        if follows_gap and _is_unit_row(row) and all(cell[:1].isalpha() for cell in row.cells if cell):
            return text_rows[index:]
    return text_rows


def _choose_header_rows(
    text_rows: list[Row], leading_rows: list[Row], classifier: _RowClassifier, location_prefix: str
) -> list[Row]:
    """Return the row of names and the unit rows below it. Any later text row is treated as data."""
    text_rows = [row for row in text_rows[:-1] if classifier.is_full_width(row)] + text_rows[-1:]
    name_indices = [index for index, row in enumerate(text_rows) if not _is_unit_row(row)] or [0]
    header_index = max(name_indices, key=lambda index: (_has_distinct_cells(text_rows[index]), index))
    names = text_rows[header_index]
    for title in leading_rows:
        if title.number == names.number - 1 and classifier.is_full_width(title):
            first_name = classifier.get_numeric_cells(names)[0]
            message = (
                f"{location_prefix} {names.number} ({quote_cell(first_name)}) "
                "may be the header below a title, or units or invalid data below the header; "
                f"use --skip-rows {title.number} or --header-rows 2"
            )
            # In a single column, one mistyped number would produce such a row.
            if len(classifier.numeric_indices) == 1 and re.search(r"\b\d", first_name):
                raise ValueError(message)
            warnings.warn(f"{message}. It is read as the header", stacklevel=2)
    return [names, *itertools.takewhile(_is_unit_row, text_rows[header_index + 1 :])]


def _find_commented_header(
    head: list[Row], next_row: Row, classifier: _RowClassifier, width: int | None = None
) -> list[Row]:
    """Return the last comment above a row if it names every column, as NumPy and MATLAB users write it."""
    last_comment = [row for row in head if row.is_comment and row.number < next_row.number][-1:]
    return [
        row
        for row in last_comment
        if row.trimmed_length == (width or next_row.trimmed_length) and classifier.is_text(row)
    ]


def _is_unit_row(row: Row) -> bool:
    """Return whether most cells are common units or are in brackets. A dash means no unit."""
    cells = [cell for cell in row.cells if cell not in ("", "-")]
    return 2 * sum(bool(_UNIT.fullmatch(cell)) for cell in cells) > len(cells) or not cells


def _has_distinct_cells(row: Row) -> bool:
    """Return whether a row is not one repeated word, which loggers write before they have values."""
    words = list(filter(None, row.cells))
    return len(words) == 1 or len(set(words)) > 1


def _is_numbered_header(rows: list[Row], location_prefix: str) -> bool:
    """Return whether the first row is the 0, 1, 2, ... that pandas writes for unnamed columns."""
    first_row, other_rows = rows[0].cells[: rows[0].trimmed_length], [row.cells for row in rows[1:]]
    if not other_rows or not first_row:
        return False
    if not first_row[0]:
        labels = [cells[0] for cells in other_rows]
        return (
            is_row_numbering(first_row[1:])
            and all(labels)
            and (len(first_row) > 3 or is_row_numbering(labels))
        )
    numbered_count = next(
        (index for index, cell in enumerate(first_row) if cell != str(index)), len(first_row)
    )
    if numbered_count < 2 or any(is_value(cell) or is_missing(cell) for cell in first_row[numbered_count:]):
        return False
    values = {cell for cells in other_rows for cell in cells[:numbered_count] if not is_missing(cell)}
    has_only_fractions = not any(cell.lstrip("-").isdecimal() for cell in values)
    if numbered_count < len(first_row) or (numbered_count > 2 and (has_only_fractions or len(values) <= 2)):
        return True
    if len(rows) == numbered_count or (numbered_count == 2 and not has_only_fractions):
        return False
    raise ValueError(
        f"{location_prefix} {rows[0].number} is 0, 1, ..., so it may be data or the names of the columns; "
        "use --header or --no-header"
    )
