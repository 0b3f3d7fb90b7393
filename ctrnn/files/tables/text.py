"""Reading text files: detecting the cell separator, and splitting lines into rows."""

import csv
import gzip
import io
import itertools
import math
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from ctrnn.files.options import TableOptions
from ctrnn.files.tables.cells import CLOCK, DATE, find_decimal_marks, is_value
from ctrnn.files.tables.header import MAX_HEAD_ROWS, MAX_SAMPLED_COLUMNS, MAX_SAMPLED_ROWS, MIN_HEAD_ROWS, Row
from ctrnn.files.tables.limits import MAX_BYTES, MAX_CELLS, MAX_ROWS, validate_size

_WHITESPACE_PATTERNS = {
    "space": re.compile(r'"((?:[^"]|"")*)"|([^ \t\r\n]+)'),
    "space outside timestamps": re.compile(rf'"((?:[^"]|"")*)"|({DATE} {CLOCK}[^ \t\r\n]*|[^ \t\r\n]+)'),
    "two spaces": re.compile(r'"((?:[^"]|"")*)"|(\S+(?: \S+)*)'),
}
_CANDIDATE_SEPARATORS = ["\t", ";", "|", ",", *_WHITESPACE_PATTERNS]  # the earlier wins a tie
# A cell such as #DIV/0!, or the label #a12 or ##### in a row with numbers, does not start a comment.
_COMMENT = re.compile(r" *(?:#(?![A-Z/0]{3,}[!?]|N/A|[^\s,;|]+[,;\t|].*\b\d)|%(?=[ %])|```\w*)")
_SEP_LINE = re.compile(r'"?sep=(.)"?\s*')
_MAX_HEAD_CHARACTERS = 500_000
_MAX_SCORED_LINE_LENGTH = 40 * _MAX_HEAD_CHARACTERS
_BLOCK_BYTES = 2**24
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_text_rows(path: Path, options: TableOptions) -> Iterator[Row]:
    """Yield the rows of a text file, which may be gzipped."""
    try:
        data = _read_bytes(path) if options.encoding else _convert_to_utf8(_read_bytes(path))
        lines = io.TextIOWrapper(io.BytesIO(data), encoding=options.encoding or "utf-8")
        skipped_count = sum(1 for _ in itertools.islice(lines, options.skip_rows or 0))
        head = list(_read_head_lines(lines))
        separator = {"tab": "\t", r"\t": "\t", " ": "space"}.get(options.separator or "", options.separator)
        if head and (declared := _SEP_LINE.fullmatch(head[0])):
            separator, head, skipped_count = separator or declared[1], head[1:], skipped_count + 1
        separator = separator or _choose_separator(path, head, options)
        if separator == ";" and options.decimal is None:
            _reject_ambiguous_points(path, head)
        yield from _split_rows(itertools.chain(head, lines), separator, skipped_count)
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} cannot be read as text ({error}); if it is a table, name its encoding, "
            "such as --encoding cp1251 or --encoding shift-jis"
        ) from None
    except csv.Error as error:
        raise ValueError(f"{path}, {error}") from None


def _convert_to_utf8(data: bytes) -> bytes:
    """Convert text in one of the encodings that spreadsheets write to UTF-8 without a byte-order mark."""
    # The library rates samples as prose, which misjudges tables with symbols such as Δ. With a sample of one
    # byte and no threshold, it selects by validity alone.
    match = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None:
        raise UnicodeError("it is not UTF-8, UTF-16 or Windows-1252")
    return match.output()


def _read_bytes(path: Path) -> bytes:
    validate_size(path, path.stat().st_size, MAX_BYTES, "bytes")
    data, line_count, separator_count = bytearray(), 0, 0
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            while block := file.read(_BLOCK_BYTES):  # stops early if the decompressed file exceeds a limit
                data += block
                line_count += block.count(b"\n") or block.count(b"\r")
                separator_count += max(block.count(mark) for mark in b",;\t|")
                validate_size(path, len(data), MAX_BYTES, "bytes")
                validate_size(path, line_count, MAX_ROWS, "rows")
                validate_size(path, separator_count, MAX_CELLS, "cells")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is truncated, corrupt or not a gzip file ({error})") from None
    return bytes(data)


def _read_head_lines(lines: Iterator[str]) -> Iterator[str]:
    line_count = character_count = 0
    for line in lines:
        yield line
        if not line.isspace() and not _COMMENT.match(line):
            line_count, character_count = line_count + 1, character_count + len(line)
        if line_count >= MAX_HEAD_ROWS or (
            line_count > MIN_HEAD_ROWS and character_count > _MAX_HEAD_CHARACTERS
        ):
            return


def _split_rows(lines: Iterable[str], separator: str, skipped_count: int = 0) -> Iterator[Row]:
    number, is_comment = skipped_count, False

    def iterate_lines() -> Iterator[str]:
        nonlocal number, is_comment
        for line in lines:
            marker = _COMMENT.match(line)
            number, is_comment = number + 1, bool(marker)
            if marker:  # between spaces the marker would be a cell of its own
                line = line[marker.end() if separator in _WHITESPACE_PATTERNS else 0 :].replace('"', "")
            yield line

    split_lines: Iterator[list[str]]
    if pattern := _WHITESPACE_PATTERNS.get(separator):
        split_lines = (
            ["".join(groups).replace('""', '"') for groups in pattern.findall(line)]
            if '"' in line or separator != "space" or not line.isascii()
            else line.split()
            for line in iterate_lines()
        )
    else:
        split_lines = csv.reader(iterate_lines(), delimiter=separator, skipinitialspace=True)
    previous_number, is_single_column = number, False
    try:
        for cells in split_lines:
            # A quote that is never closed would include the following rows in its cell.
            if number > previous_number + 1 and any(_contains_data_rows(cell, separator) for cell in cells):
                raise csv.Error("a quotation mark is not closed")
            if is_single_column and cells == [""] and separator in _WHITESPACE_PATTERNS:
                cells = ["NaN"]  # in a file of one column, pandas writes a missing value as ""
            is_single_column = len(cells) == 1 if cells else is_single_column
            yield Row(number, cells, is_comment)
            previous_number = number
    except csv.Error as error:
        raise csv.Error(f"line {previous_number + 1}: {error}") from None


def _contains_data_rows(cell: str, separator: str) -> bool:
    return any(is_value(part.strip()) for line in cell.split("\n")[1:] for part in line.split(separator))


def _choose_separator(path: Path, head: list[str], options: TableOptions) -> str:
    """Return the separator that puts most digits in valid cells, and then gives most rows equal length."""
    # Each line is split separately, so that an unbalanced quote affects only its own row.
    lines = [
        line[:_MAX_SCORED_LINE_LENGTH] for line in head if not line.isspace() and not _COMMENT.match(line)
    ]
    candidates = [
        mark
        for mark in _CANDIDATE_SEPARATORS
        if mark in _WHITESPACE_PATTERNS or any(mark in line for line in lines)
    ]
    scores = {mark: _score_separator(lines, mark) for mark in candidates}
    best = max(scores, key=lambda mark: scores[mark][:2])
    # If timestamps or labels contain spaces, only the true separator splits the header like the data.
    for mark, score in scores.items():
        if (
            best in _WHITESPACE_PATTERNS
            and mark not in _WHITESPACE_PATTERNS
            and score.digit_count
            and score.width > 1
        ):
            best = mark if score.modal_row_count > scores[best].modal_row_count else best
    if "," not in scores or (best != "," and scores[best].width > 1):
        return best
    # Either one column with decimal commas, or commas between the cells.
    if (
        options.decimal == ","
        and scores[","].width <= 2
        and scores["space"].width == 1
        and '"' not in lines[-1]
    ):
        return ";"
    leading_lines = list(itertools.takewhile(lambda line: not is_value(line.strip()), lines))
    if best != "," and leading_lines and "," not in leading_lines[-1]:
        return ";"
    pairs = [re.fullmatch(r"\s*(-?\d+),(\d+)\s*", line) for line in lines]
    if options.decimal is None and all(pairs):
        for pair in filter(None, pairs):
            if pair[1] == "-0" or (pair[2][0] == "0" and len(pair[2]) > 1):
                raise ValueError(
                    f"{path}: {pair[0].strip()!r} may be one number or two; use --decimal , or --separator ,"
                )
    return ","


def _reject_ambiguous_points(path: Path, head: list[str]) -> None:
    """Reject a semicolon-separated column with both 2.500 and 950, where the point may group thousands."""
    rows = [[cell.strip(' "\n') for cell in line.split(";")] for line in head if ";" in line]
    if any(find_decimal_marks(itertools.chain.from_iterable(rows))):
        return
    for column in itertools.zip_longest(*rows, fillvalue=""):
        cells_with_point = [cell for cell in column if re.fullmatch(r"-?\d+\.\d{3}", cell)]
        if cells_with_point and any(re.fullmatch(r"-?\d{1,3}", cell) for cell in column):
            raise ValueError(
                f"{path}: {cells_with_point[0]!r} is ambiguous, with either a decimal mark "
                "or a thousands separator; use --decimal . or --decimal ,"
            )


class _SeparatorScore(NamedTuple):
    digit_count: int  # in valid cells
    modal_row_count: int  # rows with the most common length
    width: int  # that length


def _score_separator(lines: list[str], separator: str) -> _SeparatorScore:
    try:
        rows = [row.cells for line in lines for row in _split_rows([line], separator) if any(row.cells)]
    except csv.Error:
        return _SeparatorScore(-1, 0, 0)
    sample = rows[len(rows) // 2 :][-MAX_SAMPLED_ROWS:]
    if not sample:
        return _SeparatorScore(0, 0, 0)
    width = Counter(map(len, sample)).most_common(1)[0][0]
    cells = [
        cell.strip() for row in sample for cell in itertools.islice(filter(None, row), MAX_SAMPLED_COLUMNS)
    ]
    digit_count = sum(sum(map(str.isdigit, cell)) for cell in cells if is_value(cell))
    return _SeparatorScore(digit_count, sum(len(row) == width for row in rows), width)
