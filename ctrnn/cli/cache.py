"""JAX's persistent compilation cache, as the commands use it."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

_DIRECTORY_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
_READ_ERROR = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")


@contextlib.contextmanager
def use_compilation_cache() -> Iterator[None]:
    """Enable the cache by environment variables, which JAX reads on import. The user's take precedence."""
    # Equinox's run-time checks inside Diffrax call back to the host, and JAX does not cache such programs.
    settings = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "EQX_ON_ERROR": "nan"}
    with contextlib.suppress(OSError, RuntimeError):  # without a writable home, commands run uncached
        directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "almeida"
        if _DIRECTORY_VARIABLE not in os.environ:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            settings[_DIRECTORY_VARIABLE] = str(directory)
    added_variables = {name: value for name, value in settings.items() if name not in os.environ}
    os.environ.update(added_variables)
    try:
        yield
    finally:
        for name in added_variables:
            del os.environ[name]


def remove_corrupt_entry(warning: str) -> bool:
    """If `warning` is JAX's about an unreadable entry, remove the entries of that kernel and return True.

    JAX does not write entries atomically and never overwrites one, so a truncated entry would be permanent.
    """
    match, directory = _READ_ERROR.match(warning), os.environ.get(_DIRECTORY_VARIABLE)
    if not (match and directory):
        return False
    try:
        for entry in Path(directory).glob(f"{match[1]}-*-cache"):
            entry.unlink(missing_ok=True)
    except OSError:
        return False
    return True
