"""Reading MATLAB files of every version as arrays by name."""

import math
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ctrnn.files.tables.limits import MAX_CELLS, validate_size

_HDF5_VERSION = 2  # SciPy's major version number for -v7.3
_NUMERIC_CLASSES = {"double", "single", "logical"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
# Objects of these classes hold measurements, in a layout that MathWorks does not document.
_DATA_CLASSES = {"table", "timetable", "timeseries", "iddata", "datetime", "duration"}


def read_mat(path: Path) -> dict[str, Any]:
    """Read the arrays of a .mat file. Class objects are skipped, with a warning if they hold data.

    Args:
        path: A file of any version up to -v7.3.

    Returns:
        Dense and sparse arrays by name. The field of a structure is named `structure.field`.

    Raises:
        ValueError: If the file is corrupt or has more than `MAX_CELLS` cells.
    """
    from scipy.io import matlab

    with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            is_hdf5 = matlab.matfile_version(file)[0] == _HDF5_VERSION
            cell_count, variables = _read_hdf5(file) if is_hdf5 else _read_classic(file)
        except (
            matlab.MatReadError,
            ValueError,
            TypeError,
            AttributeError,
            LookupError,
            OSError,
            RuntimeError,
            zlib.error,
        ) as error:
            raise ValueError(f"{path} is truncated, corrupt or not a MATLAB file ({error})") from None
    validate_size(path, cell_count, MAX_CELLS, "cells")
    # In place of an object, both readers give the name of its class.
    skipped = [
        f"{name} ({kind})" for name, kind in variables.items() if type(kind) is str and kind in _DATA_CLASSES
    ]
    if skipped:
        warnings.warn(
            f"{path}: skipped {', '.join(skipped)}, which only MATLAB can read. To use such data, save it "
            "as numeric arrays, or export it with writetable",
            stacklevel=2,
        )
    return variables


def _read_classic(file: BinaryIO) -> tuple[int, dict[str, Any]]:
    """Return the cell count of a file up to -v7 and, if that is within the limit, its variables."""
    from scipy.io import matlab

    # SciPy cannot list a file with an object in it, so each variable is listed separately.
    has_objects = matlab.matfile_version(file)[0] > 0
    parts = [part for _, part in matlab.varmats_from_mat(file)] if has_objects else [file]
    cell_count = sum(map(_count_cells, parts))
    variables: dict[str, Any] = {}
    for part in parts if cell_count <= MAX_CELLS else ():
        for name, value in matlab.loadmat(part).items():
            variables.update(() if name.startswith("__") else _flatten_structure(name, value))
    return cell_count, variables


def _count_cells(file: BinaryIO) -> int:
    from scipy.io import matlab

    try:
        return sum(math.prod(shape) for _, shape, _ in matlab.whosmat(file))
    except TypeError:  # an object has no shape
        return 0


def _flatten_structure(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    from scipy.io import matlab

    if isinstance(value, matlab.MatlabOpaque):
        *stored_name, _, class_name, _ = (  # SciPy before 1.18 keeps the name here, and texts as bytes
            field.decode() if isinstance(field, bytes) else field for field in value.item()
        )
        yield "".join(stored_name) or name, str(class_name)
    elif isinstance(value, np.ndarray) and value.dtype.names:
        is_structure = value.size == 1 and not isinstance(value, matlab.MatlabFunction)
        for field in value.dtype.names if is_structure else ():
            yield from _flatten_structure(f"{name}.{field}", value[field].item())
    else:
        yield name, value


def _read_hdf5(file: BinaryIO) -> tuple[int, dict[str, Any]]:
    """Return the cell count of a -v7.3 file and, if that is within the limit, its variables."""
    import h5py

    variables: dict[str, Any] = {}
    arrays: dict[str, Any] = {}
    structures = {"/"}

    def collect_node(location: str, node: Any) -> None:
        class_name = np.bytes_(node.attrs.get("MATLAB_class", b"")).decode()
        if node.parent.name not in structures or location.startswith("#") or "MATLAB_empty" in node.attrs:
            return
        if class_name == "struct":
            structures.add(node.name)
        elif class_name in _NUMERIC_CLASSES and _is_real(node):
            arrays[location.replace("/", ".")] = node
        else:
            variables[location.replace("/", ".")] = class_name

    with h5py.File(file, "r") as root:
        root.visititems(collect_node)
        cell_count = sum(math.prod(_get_shape(node)) for node in arrays.values())
        if cell_count <= MAX_CELLS:
            variables |= {name: _read_node(node) for name, node in arrays.items()}
    return cell_count, variables


def _is_real(node: Any) -> bool:
    """Return whether a node is real: a complex array has a compound type of two fields."""
    values = node.get("data") if "MATLAB_sparse" in node.attrs else node
    return values is None or values.dtype.names is None


def _get_shape(node: Any) -> tuple[int, ...]:
    if "MATLAB_sparse" in node.attrs:
        return int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1
    return tuple(node.shape)


def _read_node(node: Any) -> Any:
    if "MATLAB_sparse" not in node.attrs:
        return np.asarray(node).T  # MATLAB stores columns first
    from scipy.sparse import csc_array

    parts = tuple(np.asarray(node.get(name, ())) for name in ("data", "ir", "jc"))
    return csc_array(parts, shape=_get_shape(node))
