"""Parquet files, whose columns already have names and types."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from ctrnn.files.options import TableOptions
from ctrnn.files.tables.limits import MAX_BYTES, MAX_CELLS, validate_size
from ctrnn.files.tables.table import Table

SUFFIXES = (".parquet", ".pq")
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


def read_parquet(path: Path, options: TableOptions) -> Table:
    """Read a Parquet file.

    Args:
        path: The file.
        options: Settings for what the file leaves ambiguous.

    Returns:
        Its columns: numbers as float64, durations as seconds, and all else as text.

    Raises:
        ValueError: If the file is corrupt, empty or above a size limit.
    """
    import arro3.io

    batches, cell_count, byte_count = [], 0, 0
    with open(path, "rb") as file:
        try:
            reader = arro3.io.read_parquet(file)
            names = reader.schema.names
            for batch in reader:  # in batches, to stop early in a file that exceeds a limit when decompressed
                cell_count, byte_count = cell_count + batch.num_rows * len(names), byte_count + batch.nbytes
                if cell_count > MAX_CELLS or byte_count > MAX_BYTES:
                    break
                batches.append([_convert_column(column) for column in batch.columns])
        except MemoryError:
            raise
        except Exception as error:  # the library has no exception class of its own
            raise ValueError(f"{path} is truncated, corrupt or not a Parquet file ({error})") from None
    validate_size(path, cell_count, MAX_CELLS, "cells")
    validate_size(path, byte_count, MAX_BYTES, "bytes")
    if not cell_count:
        raise ValueError(f"{path} is empty")
    columns = [np.concatenate(parts) for parts in zip(*batches, strict=True)]
    if not _PANDAS_INDEX.fullmatch(names[-1]):
        return Table(str(path), columns, options, tuple(names), has_index=bool(options.index))
    # pandas stores an unnamed index last. As in its text files, it becomes the first column.
    columns, names = [columns[-1], *columns[:-1]], ["", *names[:-1]]
    has_index = options.index is not False
    return Table(str(path), columns, options, tuple(names), has_index=has_index, aliases=[("index", [0])])


def _convert_column(column: Any) -> np.ndarray:
    from arro3.core import DataType

    if DataType.is_duration(column.type):
        return _convert_to_floats(column.cast(DataType.duration("ns"))) / 1e9
    if DataType.is_numeric(column.type):
        return _convert_to_floats(column)
    is_text = not (DataType.is_nested(column.type) or DataType.is_binary(column.type))
    cells = column.cast(DataType.string()).to_pylist() if is_text else [str(column.type)] * len(column)
    return np.array([cell or "" for cell in cells], np.dtypes.StringDType())


def _convert_to_floats(column: Any) -> np.ndarray:
    from arro3.core import DataType

    floats = column.cast(DataType.float64())
    return np.array(floats.to_pylist() if floats.null_count else floats.to_numpy(), np.float64)
