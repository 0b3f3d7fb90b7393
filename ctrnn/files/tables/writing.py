"""Writing tables atomically, in the format of the file's extension. Text never becomes a formula."""

import csv
import gzip
import io
import math
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import numpy as np

from ctrnn.core.atomic import PathLike, write_atomically
from ctrnn.files.tables import parquet

_PLAIN_NUMBER = re.compile(r"[-+]?(?!0\d)(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")  # 007 is a name
_MAX_SHEET_ROWS, _MAX_SHEET_COLUMNS = 2**20, 2**14
_CHUNK_CELLS = 200_000  # converted at a time, because Python floats take four times the memory


def write_table(path: PathLike | None, columns: Sequence[Any], names: Sequence[str] | None = None) -> None:
    """Write columns of numbers or text, under a header if there are names. Without a path, print them.

    The formats are .xlsx, .mat, .npz, .npy, .tsv, and comma-separated text for any other; text may be .gz.
    """
    if path is None:
        _write_text(sys.stdout, columns, names, ",")
        return
    validate_table_format(path)
    suffixes = ["", "", *Path(path).name.lower().split(".")[1:]]
    with write_atomically(path) as file:
        if suffixes[-1] == "xlsx":
            _write_workbook(file, columns, names)
        elif suffixes[-1] in ("mat", "npz", "npy"):
            _write_arrays(file, suffixes[-1], columns, names)
        else:
            stream = gzip.GzipFile("", "wb", 6, file, mtime=0) if suffixes[-1] == "gz" else file
            text = io.TextIOWrapper(stream, encoding="utf-8", errors="replace", newline="")
            _write_text(text, columns, names, "\t" if "tsv" in suffixes[-2:] else ",")
            text.detach()
            if stream is not file:
                stream.close()


def validate_table_format(path: PathLike) -> None:
    """Reject the extension of a format that can be read but not written."""
    if (suffix := Path(path).suffix.lower()) in (".xls", ".xlsb", ".xlsm", ".ods"):
        raise ValueError(f"cannot write {path}: workbooks are written as .xlsx")
    if suffix in parquet.SUFFIXES:
        raise ValueError(f"cannot write {path}: Parquet is only read; write .csv, .xlsx, .mat or .npz")


def _convert_to_python_values(column: Any) -> list[Any]:
    """Return a column as Python values, with integral floats as integers."""
    values = column.tolist() if hasattr(column, "tolist") else column
    return [
        int(value)
        if isinstance(value, bool) or (isinstance(value, float) and value.is_integer() and abs(value) < 2**53)
        else value
        for value in values
    ]


def _iterate_rows(columns: Sequence[Any]) -> Iterable[Sequence[Any]]:
    chunk_rows = 1 + _CHUNK_CELLS // len(columns)
    for start in range(0, max(map(len, columns)), chunk_rows):
        yield from zip(
            *(_convert_to_python_values(column[start : start + chunk_rows]) for column in columns),
            strict=True,
        )


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _PLAIN_NUMBER.fullmatch(text)
    # A spreadsheet that splits at semicolons or tabs would begin a new cell there.
    return "'" * is_formula + re.sub(r"(?<=[;\t\r\n])(?=[ \"]*[-=+@])", "'", text)


def _write_text(stream: TextIO, columns: Sequence[Any], names: Sequence[str] | None, separator: str) -> None:
    writer = csv.writer(stream, delimiter=separator, lineterminator="\n")
    if names is not None:
        writer.writerow(map(_escape_formula, names))
    # NaN is written explicitly, because readers skip a row of blank cells.
    writer.writerows(
        [
            _escape_formula(value) if isinstance(value, str) else value if value == value else "NaN"
            for value in row
        ]
        for row in _iterate_rows(columns)
    )
    stream.flush()


def _write_workbook(file: BinaryIO, columns: Sequence[Any], names: Sequence[str] | None) -> None:
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    if len(columns) > _MAX_SHEET_COLUMNS or len(columns[0]) >= _MAX_SHEET_ROWS:
        raise ValueError(
            f"a sheet holds {_MAX_SHEET_ROWS:,} rows and {_MAX_SHEET_COLUMNS:,} columns; write a .csv"
        )
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("Results")

    def create_text_cell(text: str) -> Any:
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", text))
        cell.data_type = "s"
        return cell

    def create_cell(value: Any) -> Any:
        if isinstance(value, str) and not _PLAIN_NUMBER.fullmatch(value):
            return create_text_cell(value)
        value = float(value) if isinstance(value, str) else value
        if not isinstance(value, float):
            return value
        if not math.isfinite(value):
            return "#N/A"
        cell = WriteOnlyCell(sheet, repr(float(value)))  # openpyxl would round to 16 digits; 17 are needed
        cell.data_type = "n"
        return cell

    if names is not None:
        sheet.append([create_text_cell(name) for name in names])
    for row in _iterate_rows(columns):
        sheet.append([create_cell(value) for value in row])
    workbook.save(file)


def _write_arrays(file: BinaryIO, suffix: str, columns: Sequence[Any], names: Sequence[str] | None) -> None:
    """Write a variable per column. A .npy file holds one matrix, or a record array if there is text."""
    arrays = [np.asarray(column) for column in columns]
    for index, values in enumerate(arrays):
        if values.dtype.kind == "U" and all(map(_PLAIN_NUMBER.fullmatch, values.tolist())):
            arrays[index] = values.astype(np.float64)
    variables: dict[str, Any] = {}
    for index, values in enumerate(arrays):
        name = re.sub(r"\W", "_", names[index] if names else "", flags=re.ASCII)[:50]
        is_valid_name = name[:1].isalpha() and name not in variables and name not in ("file", "allow_pickle")
        variables[name if is_valid_name else f"column{index + 1}{name}"] = values
    if suffix == "mat":
        import scipy.io

        scipy.io.savemat(file, variables, oned_as="column")
    elif suffix == "npz":
        np.savez(file, **variables)
    elif any(values.dtype.kind == "U" for values in arrays):
        np.save(file, np.rec.fromarrays(arrays, names=list(variables)), allow_pickle=False)  # type: ignore[call-overload]
    else:
        np.save(file, np.stack(arrays, axis=1), allow_pickle=False)
