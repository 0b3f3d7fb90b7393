"""Reading NumPy files without pickle, with the declared sizes checked before allocation."""

import contextlib
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ctrnn.core.atomic import PathLike

MAX_MEMBERS = 100_000
_MAX_EMPTY_ARRAY_LENGTH = 2**24  # an empty array takes no bytes, but loops over its other axes take time
# A file may decompress to this size or by this ratio, whichever allows more.
ALWAYS_ALLOWED_BYTES, MAX_COMPRESSION_RATIO = 2**29, 50


def read_npy(path: PathLike) -> np.ndarray:
    """Return the array in a .npy file."""
    with open(path, "rb") as file, _wrap_read_errors(path, ".npy"):
        return _read_array(file, file.seek(0, 2))


def read_npz(path: PathLike) -> dict[str, np.ndarray]:
    """Return the arrays in a .npz file by name."""
    with open(path, "rb") as file, _wrap_read_errors(path, ".npz"), zipfile.ZipFile(file) as archive:
        validate_compression_ratio(archive, file.seek(0, 2))
        arrays = {}
        for member in archive.infolist():
            with archive.open(member) as stream:
                arrays[member.filename.removesuffix(".npy")] = _read_array(stream, member.file_size)
        return arrays


def list_npz_members(path: PathLike) -> list[str]:
    """Return the names of the arrays in a .npz file, or an empty list for any other file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    except (zipfile.BadZipFile, NotImplementedError):
        return []


def validate_compression_ratio(archive: zipfile.ZipFile, size: int) -> None:
    """Reject a zip file of `size` bytes whose members are too many or too large when decompressed."""
    members = archive.infolist()
    if len(members) > MAX_MEMBERS:
        raise ValueError(f"it has {len(members):,} members, and the limit is {MAX_MEMBERS:,}")
    uncompressed_size = sum(member.file_size for member in members)
    limit = max(ALWAYS_ALLOWED_BYTES, MAX_COMPRESSION_RATIO * size)
    if uncompressed_size > limit:
        raise ValueError(
            f"its {size:,} bytes would decompress to {uncompressed_size:,}, and the limit is {limit:,}"
        )


def _read_array(stream: IO[bytes], size: int) -> np.ndarray:
    stream.seek(0)
    is_version_1 = npy.read_magic(stream) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(stream)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which could run code and are never loaded")
    # An item size of zero must not hide a huge shape.
    entry_count = math.prod(shape)
    if entry_count * max(dtype.itemsize, 1) > size or (
        not entry_count and max(shape) > _MAX_EMPTY_ARRAY_LENGTH
    ):
        raise ValueError(f"it declares an array of shape {shape}, which its {size:,} bytes cannot hold")
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)


@contextlib.contextmanager
def _wrap_read_errors(path: PathLike, suffix: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, tokenize.TokenError, EOFError, OSError, RuntimeError) as error:
        raise ValueError(f"{path} is truncated, corrupt or not a {suffix} file ({error})") from None
    except (ValueError, SyntaxError) as error:
        raise ValueError(f"{path} cannot be read as a {suffix} file: {error}") from None
