"""Reading MATLAB and NumPy files as numeric arrays by name."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ctrnn.files.archive import HEADER_MEMBER
from ctrnn.files.arrays import read_npy, read_npz
from ctrnn.files.options import TableOptions
from ctrnn.files.tables.limits import MAX_CELLS, MAX_COLUMNS, validate_size
from ctrnn.files.tables.matlab import read_mat
from ctrnn.files.tables.table import Table

SUFFIXES = (".mat", ".npy", ".npz")
_MAX_LISTED_VARIABLES = 30


def read_variables(path: Path, options: TableOptions) -> dict[str, np.ndarray]:
    """Return the real arrays in a file, or only `options.variable`. Fields are named `structure.field`."""
    suffix = path.suffix.lower()
    stored = (
        read_mat(path) if suffix == ".mat" else read_npz(path) if suffix == ".npz" else {"": read_npy(path)}
    )
    if HEADER_MEMBER in stored:
        raise ValueError(f"{path} is a saved network, but a table is needed here")
    arrays = dict(pair for name, value in stored.items() for pair in _iterate_real_arrays(path, name, value))
    if not arrays:
        raise ValueError(f"{path} holds no array of real numbers")
    if options.variable is not None and suffix != ".npy":
        if options.variable not in arrays:
            raise ValueError(
                f"{path} has no variable {options.variable!r}: it has {_format_variables(arrays)}"
            )
        arrays = {options.variable: arrays[options.variable]}
    validate_size(path, sum(value.size for value in arrays.values()), MAX_CELLS, "cells")
    return {name: value.astype(np.float64, copy=False) for name, value in arrays.items()}


def select_single_array(path: Path, variables: dict[str, np.ndarray]) -> np.ndarray:
    """Return the file's only array, or its only matrix among vectors."""
    variables = _drop_scalars(variables)
    matrices = [value for value in variables.values() if np.squeeze(value).ndim > 1]
    if len(candidates := matrices or list(variables.values())) > 1:
        raise ValueError(
            f"{path} has several variables, {_format_variables(variables)}; choose with --variable"
        )
    return candidates[0]


def build_variable_table(path: Path, variables: dict[str, np.ndarray], options: TableOptions) -> Table:
    """Build a table with a column per vector. A matrix M gives M1, M2, ..., and M selects them all."""
    columns: list[np.ndarray] = []
    names, aliases = [], []
    for name, value in _drop_scalars(variables).items():
        if value.ndim > 2:
            continue
        matrix = value.reshape(-1, 1) if value.ndim < 2 or 1 in value.shape else value
        validate_size(path, len(columns) + matrix.shape[1], MAX_COLUMNS, "columns")
        indices = list(range(len(columns), len(columns) + matrix.shape[1]))
        names += [name] if len(indices) == 1 else [f"{name}{index + 1}" for index in range(len(indices))]
        aliases += [(name, indices), (name.rpartition(".")[2], indices)][: 1 + ("." in name)]
        columns += list(matrix.T)
    if not columns:
        raise ValueError(f"{path} holds no vector or matrix: it has {_format_variables(variables)}")
    return Table(str(path), columns, options, None if "" in variables else tuple(names), aliases=aliases)


def _drop_scalars(variables: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Drop scalars, such as a sample time, unless the file holds nothing else."""
    return {name: value for name, value in variables.items() if value.size > 1} or variables


def _format_variables(variables: dict[str, np.ndarray]) -> str:
    return ", ".join(
        f"{name or 'an array'} {value.shape}"
        for name, value in list(variables.items())[:_MAX_LISTED_VARIABLES]
    )


def _iterate_real_arrays(path: Path, name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    if hasattr(value, "toarray"):  # sparse
        validate_size(path, math.prod(value.shape), MAX_CELLS, "cells")
        value = value.tocsc()
        value.check_format()
        value = value.toarray()
    if not isinstance(value, np.ndarray) or not value.size:
        return
    for field in value.dtype.names or ():
        yield from _iterate_real_arrays(path, f"{name}.{field}".lstrip("."), value[field])
    if value.dtype.kind in "biuf":
        yield name, value
