"""Reading patterns and cues from tables, NumPy files and images, each with a name for error messages."""

import dataclasses
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ctrnn.files import images
from ctrnn.files.options import TableOptions
from ctrnn.files.tables import Table, detect_index_column, read_array, read_table, variables
from ctrnn.files.tables.cells import is_row_numbering
from ctrnn.memory.coding import Coding
from ctrnn.memory.dataset import PatternDataset, find_cue_columns

FILE_LABEL = "file"


class PatternFile(NamedTuple):
    """The patterns of a file or directory. `values`, `names` and `labels` have one entry per pattern."""

    values: Any
    names: list[str]
    columns: list[str] | None = None  # from a table's header
    labels: Any = None


def read_patterns(path: Path, options: TableOptions, label: str | None = None) -> PatternFile:
    """Read patterns to store. `label` is a column of a table, or "file" for the names of images."""
    if images.is_image_path(path):
        if label not in (None, FILE_LABEL):
            raise ValueError(f"images have no column {label!r}; --label {FILE_LABEL} takes their names")
        files = images.list_images(path)
        labels = label and [_normalize_label(file.stem) for file in files]
        return PatternFile(images.read_patterns(files), [file.name for file in files], None, labels)
    if label is None and _is_array_file(path):
        values = read_array(path, options)
        return PatternFile(values, _name_array_rows(path, len(values) if values.ndim > 1 else 1))
    table = read_table(path, options)
    if label is None or table.resolve_names([label]) != table.get_data_names()[:1]:
        table = detect_index_column(table, None)
    label_columns = [] if label is None else table.resolve_names([label])
    columns = [column for column in table.get_data_names() if column not in label_columns]
    labels = None if label is None else _read_label_column(table, label)
    return PatternFile(
        table.numbers(columns), _name_table_rows(table), columns if table.names else None, labels
    )


def read_cues(path: Path, options: TableOptions, dataset: PatternDataset) -> PatternFile:
    """Read a batch of cues for a memory of `dataset`. Blank cells and transparent pixels become NaN."""
    coding = dataset.cue_coding
    if images.is_image_path(path):
        files = images.list_images(path)
        if coding.labels is not None:
            raise ValueError(f"{path} holds images, but this memory's cues are {coding.describe()}")
        levels = images.read_cues(files, len(coding.shape) == 3, *get_intensity_range(coding))
        return PatternFile(levels, [str(file) for file in files])
    if coding.labels is not None:
        # A single column has no separator to detect, and detection would split a label at its spaces.
        separator = options.separator or ("," if path.suffix.lower() == ".csv" else "tab")
        options = dataclasses.replace(options, header=bool(options.header), separator=separator)
        table = read_table(path, options, width=1)
        if (count := len(table.get_data_names())) > 1:
            raise ValueError(f"{path} must have one label per row; it has {count} columns")
        labels = (
            _read_label_column(table, "1") if coding.labels.dtype.kind == "U" else table.numbers(["1"])[:, 0]
        )
        return PatternFile(labels, _name_table_rows(table))
    if _is_array_file(path):
        values = read_array(path, options, allow_missing=True)
        values = values[None] if values.ndim == 1 or values.shape == coding.shape else values
        return PatternFile(values, _name_array_rows(path, len(values)))
    table = _read_cue_table(path, options, coding.width)
    names = table.get_data_names()
    columns = [names[k] for k in find_cue_columns(dataset.columns, names, str(path))] if table.names else None
    if (count := len(columns or names)) != coding.width:
        raise ValueError(f"{path} has {count} values per row, but a cue has {coding.width}")
    return PatternFile(table.numbers(columns, allow_missing=True), _name_table_rows(table))


def get_intensity_range(coding: Coding) -> tuple[float, float]:
    """Return the pattern values that correspond to black and white in an unsigned image."""
    if coding.dtype == np.uint16 and coding.high > 1:
        return 0, images.MAX_16_BIT_LEVEL
    if coding.is_integer_valued and coding.low >= 0:
        # Smaller integers of other types are taken for counts or classes, and get the full contrast.
        if (1 if coding.dtype == np.uint8 else 127) < coding.high <= 255:
            return 0, 255
        if coding.dtype in (np.int16, np.int32, np.uint32) and 255 < coding.high <= images.MAX_16_BIT_LEVEL:
            return 0, images.MAX_16_BIT_LEVEL
    return coding.low, coding.high


def _read_cue_table(path: Path, options: TableOptions, width: int) -> Table:
    """Read a table of cues, whose last columns may be entirely blank."""
    table = read_table(path, options, width=width)
    if table.names is None and len(table.columns) == width:
        has_row_numbers = (
            options.index is None and len(table) > 2 and is_row_numbering(table.columns[0].tolist())
        )
        # With an index column, one more blank column is part of the cues.
        if has_row_numbers or options.index:
            table = read_table(path, options, width=width + 1)
    return detect_index_column(table, width)


def _is_array_file(path: Path) -> bool:
    return path.suffix.lower() in variables.SUFFIXES


def _read_label_column(table: Table, column: str) -> Any:
    labels = table.get_cells(column)
    if "" in labels:
        raise ValueError(f"{table.format_location(labels.index(''))}: the label is blank")  # type: ignore[arg-type]
    return [_normalize_label(label) for label in labels]


def _normalize_label(label: Any) -> Any:
    """Convert text to Unicode NFC, because some file systems store accents in decomposed form."""
    return unicodedata.normalize("NFC", label) if isinstance(label, str) else label


def _name_table_rows(table: Table) -> list[str]:
    file_name = Path(table.source).name
    return [f"{file_name}, {table.locate_row(row)}" for row in range(len(table))]


def _name_array_rows(path: Path, count: int) -> list[str]:
    return [f"{path.name}[{row}]" for row in range(count)]
