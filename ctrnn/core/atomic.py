"""Atomic file writes: a failure or an interrupt leaves an existing file unchanged."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]


def validate_output_path(path: PathLike) -> None:
    """Reject a path that is a directory or whose directory does not exist."""
    path = Path(path)
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a directory")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no directory {path.parent}")


@contextlib.contextmanager
def write_atomically(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` only if the block ends without an exception."""
    validate_output_path(path)
    if Path(path).exists() and not Path(path).is_file():  # a pipe or device must be written to, not replaced
        with open(path, "wb") as stream:
            yield stream
        return
    target = Path(path).resolve()  # a symbolic link keeps pointing at the new contents
    # Not tempfile, whose files ignore the umask.
    temporary_path = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with open(temporary_path, "xb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, target)
    except OSError as error:
        if error.errno and error.filename in (str(temporary_path), None):
            error.filename = os.fspath(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)
