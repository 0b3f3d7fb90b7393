"""Excel and OpenDocument workbooks, as rows of text that are then parsed like those of a text file."""

import datetime
import itertools
import re
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

from ctrnn.files.arrays import validate_compression_ratio
from ctrnn.files.options import TableOptions
from ctrnn.files.tables.header import Row
from ctrnn.files.tables.limits import MAX_BYTES, MAX_CELLS, validate_size

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_CORRUPT_FILE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    LookupError,
    RuntimeError,
    SyntaxError,
    UnicodeError,
)
_SAMPLED_ROW_COUNT = 10  # the last rows of a sheet, in which to look for numbers
_FORMULA_WITHOUT_VALUE = re.compile(rb"</f>(?:<v ?/>|<v></v>)?</c>")


def read_sheet_rows(path: Path, options: TableOptions) -> list[Row]:
    """Read the sheet `options.sheet`, or else the only visible sheet that holds numbers.

    Args:
        path: A workbook with one of the extensions in `SUFFIXES`.
        options: Settings for what the file leaves ambiguous.

    Returns:
        The rows from the first that is not blank to the last. A formula gives its stored value.

    Raises:
        ValueError: If the file is corrupt or too large, if the sheet is ambiguous or does not exist, or if
            a formula has no stored value.
    """
    from python_calamine import CalamineError

    validate_size(path, path.stat().st_size, MAX_BYTES, "bytes")
    try:
        if is_zipped := zipfile.is_zipfile(path):
            _validate_archive_size(path)
        has_empty_formulas = is_zipped and _has_empty_formulas(path)
        sheets = _read_sheets(path, options)
        if len(sheets) > 1:
            sheets = {title: rows for title, rows in sheets.items() if _has_numbers(rows)} or sheets
        if has_empty_formulas and len(sheets) == 1:
            _reject_uncomputed_formulas(path, next(iter(sheets)), options.skip_rows or 0)
    except (CalamineError, *_CORRUPT_FILE_ERRORS) as error:
        if str(error).startswith("Cell limit"):  # the library's own, which equals MAX_CELLS
            raise ValueError(f"{path} is too large: {error}") from None
        raise ValueError(
            f"{path} is truncated, corrupt or not a workbook ({error}); if it is text, rename it to .csv"
        ) from None
    if len(sheets) > 1:
        raise ValueError(f"{path} has data in the sheets {', '.join(map(repr, sheets))}; choose with --sheet")
    return next(iter(sheets.values()), [])


def _validate_archive_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        try:
            validate_compression_ratio(archive, path.stat().st_size)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def _has_empty_formulas(path: Path) -> bool:
    """Return whether some formula may lack its stored value."""
    with zipfile.ZipFile(path) as archive:
        sheets = [name for name in archive.namelist() if re.fullmatch(r"xl/worksheets/[^/]+\.xml", name)]
        return any(_FORMULA_WITHOUT_VALUE.search(archive.read(name)) for name in sheets)


def _read_sheets(path: Path, options: TableOptions) -> dict[str, list[Row]]:
    """Return the rows of each candidate sheet that is not blank, by title."""
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    with open(path, "rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
        worksheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        if options.sheet is None:
            titles = [sheet.name for sheet in worksheets if sheet.visible == SheetVisibleEnum.Visible]
        elif not (titles := [s.name for s in worksheets if s.name.casefold() == options.sheet.casefold()]):
            available = ", ".join(map(repr, workbook.sheet_names))
            raise ValueError(f"{path} has no sheet {options.sheet!r}: it has {available}")
        sheets = {
            title: _convert_rows(path, workbook.get_sheet_by_name(title, load_merged_cells=False), options)
            for title in titles
        }
    return {title: rows for title, rows in sheets.items() if rows}


def _convert_rows(path: Path, sheet: Any, options: TableOptions) -> list[Row]:
    if sheet.end is None:
        return []
    validate_size(path, (sheet.end[0] + 1) * (sheet.end[1] + 1), MAX_CELLS, "cells")
    numbered = enumerate(sheet.to_python(skip_empty_area=False, preserve_errors=True), start=1)
    rows = [
        Row(number, [_format_cell(value, options.decimal or ".") for value in values])
        for number, values in itertools.islice(numbered, options.skip_rows or 0, None)
    ]
    filled_indices = [index for index, row in enumerate(rows) if any(row.cells)]
    return rows[filled_indices[0] : filled_indices[-1] + 1] if filled_indices else []


def _format_cell(value: Any, decimal: str) -> str:
    if isinstance(value, float):
        text = repr(value).removesuffix(".0")
        # The exponent prevents a numeric cell such as 1.234 from being read as 1234.
        return (f"{text}e0" if text[-4:-3] == "." and "e" not in text else text).replace(".", decimal)
    if type(value) is datetime.date:  # midnight, which must be formatted like the other timestamps
        value = datetime.datetime.combine(value, datetime.time())
    if isinstance(value, datetime.timedelta):
        return str(value).replace(",", "")
    return str(getattr(value, "value", value)).strip()  # an error cell has its text in `value`


def _has_numbers(rows: list[Row]) -> bool:
    return (
        sum(any(cell.lstrip("-")[:1].isdigit() for cell in row.cells) for row in rows[-_SAMPLED_ROW_COUNT:])
        > 1
    )


def _reject_uncomputed_formulas(path: Path, title: str, skip_rows: int) -> None:
    """Reject a formula without a stored value, which would otherwise be read as a blank cell."""
    import openpyxl

    # The warnings are about styles and extensions, which do not matter here.
    with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
        sheets = [openpyxl.load_workbook(file, True, data_only=values)[title] for values in (False, True)]
        for sheet in sheets:
            sheet.reset_dimensions()  # some programs record a wrong extent
        cells = (itertools.chain.from_iterable(sheet.iter_rows(skip_rows + 1)) for sheet in sheets)
        for formula, stored in zip(*cells, strict=True):
            if formula.data_type == "f" and stored.value is None and stored.data_type == "n":
                raise ValueError(
                    f"{path}, cell {formula.coordinate}: the formula has no value yet; "
                    "open the workbook in a spreadsheet program and save it"
                )
