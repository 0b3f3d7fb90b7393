"""Parsing one cell: numbers with either decimal mark, timestamps, missing values."""

import re
from collections.abc import Iterable, Iterator

_MISSING_VALUES = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "nat", "null", "none", "?"])
_BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
# What spreadsheets and instruments write instead of a number. It is never a name, a title or a comment.
ERROR_VALUE = re.compile(r"#[A-Z/0]{3,}[!?]|#{3,}|[<>~$€£] ?[-+]?[\d.,]+")

_MAX_QUOTED_LENGTH = 40
_DIGIT_GROUP_SEPARATORS = "'’\u00a0\u202f\u2009"


def _compile_number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands}{_DIGIT_GROUP_SEPARATORS} ]\d{{3}})+(?:[{decimal}]\d*)?"
    plain = rf"(?:\d+(?:[{decimal}]\d+|\.)?|[{decimal}]\d+)(?:[eEdD][-+−]?\d+)?"
    return re.compile(rf"[-+−]?(?:{plain}|{grouped}|(?i:inf|infinity))")


_NUMBER_PATTERNS = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}
_FLOAT_TRANSLATIONS = {
    decimal: str.maketrans(f"{decimal}−dD", ".-ee", f"{thousands}{_DIGIT_GROUP_SEPARATORS} ")
    for decimal, thousands in [(".", ","), (",", ".")]
}

CLOCK = r"\d{1,9}:\d\d(?::\d\d(?:[.,]\d+)?|\.\d+)?(?: ?[AaPp][Mm])?"
DATE = r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}"
MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DATE_WITH_MONTH_NAME = (
    rf"(?:\d\d?\.?[- ]{MONTH}[- ]|{MONTH} \d\d?,? )\d{{2,4}}|{MONTH}[- ]\d{{4}}|{MONTH}-\d\d"
)
_ZONE_NAME = r"Z|UTC|MES?Z|MSK|(?!OCT|SEPT|SAT)[A-Z]{2,4}T"
# An offset may be followed by a name, as in `+0100 CET` and JavaScript's `GMT+0100 (Central European Time)`.
ZONE = rf"(?:UTC|GMT)? ?[-+−]\d\d?(?::?\d\d)?(?: (?:{_ZONE_NAME})| \(.*\))?|{_ZONE_NAME}"
TIME = rf"{CLOCK}(?: ?(?:{ZONE}))?"
_TIMESTAMP = re.compile(
    rf"(?:{DATE}|{_DATE_WITH_MONTH_NAME}|\d+ days?)(?:(?:T|,? ){TIME})?|{TIME}|\d{{4}}-\d\d", re.I
)


def is_missing(cell: str) -> bool:
    """Return whether a cell is blank or a marker of a missing value."""
    return cell.lower() in _MISSING_VALUES


def is_number(cell: str) -> bool:
    """Return whether a cell is a number with either decimal mark."""
    return bool(_NUMBER_PATTERNS["."].fullmatch(cell) or _NUMBER_PATTERNS[","].fullmatch(cell))


def is_value(cell: str) -> bool:
    """Return whether a cell is a number, a boolean or a timestamp, and therefore not a column name."""
    return is_number(cell) or cell.lower() in _BOOLEAN_VALUES or bool(_TIMESTAMP.fullmatch(cell))


def parse_number(cell: str, decimal: str) -> float | None:
    """Return the cell's number, NaN for a missing value, or None for other text."""
    if _NUMBER_PATTERNS[decimal].fullmatch(cell):
        return float(cell.translate(_FLOAT_TRANSLATIONS[decimal]))
    return float("nan") if is_missing(cell) else _BOOLEAN_VALUES.get(cell.lower())


def find_decimal_marks(cells: Iterable[str]) -> Iterator[str]:
    """Yield the decimal mark of each cell that is a number with only one of the marks (unlike 1,234)."""
    for cell in cells:
        marks = [mark for mark, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(cell)]
        if len(marks) == 1:
            yield marks[0]


def is_row_numbering(cells: list[str]) -> bool:
    """Return whether the cells are 0, 1, 2, ... or 1, 2, 3, ..."""
    return any(all(cell == str(count) for count, cell in enumerate(cells, first)) for first in (0, 1))


def quote_cell(cell: str) -> str:
    """Quote a cell for a message, truncating it if it is long."""
    return repr(cell if len(cell) <= _MAX_QUOTED_LENGTH else f"{cell[: _MAX_QUOTED_LENGTH - 3]}...")
