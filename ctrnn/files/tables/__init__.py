"""Reading and writing tables, for every command."""

from ctrnn.files.tables.reading import detect_index_column, read_array, read_labels, read_matrix, read_table
from ctrnn.files.tables.table import Table
from ctrnn.files.tables.writing import write_table

__all__ = [
    "Table",
    "detect_index_column",
    "read_array",
    "read_labels",
    "read_matrix",
    "read_table",
    "write_table",
]
