"""Saving and loading networks and memories.

`ctrnn.memory` is imported only when needed, so that loading a plain network starts sooner.
"""

from typing import TYPE_CHECKING, Any

from ctrnn.core.atomic import PathLike
from ctrnn.files.archive import read_archive, write_archive
from ctrnn.files.networks import pack_network, unpack_network
from ctrnn.systems.network import Network
from ctrnn.systems.system import System, format_type

if TYPE_CHECKING:
    from ctrnn.memory import Memory

_NETWORK_KIND, _MEMORY_KIND = "ctrnn.Network", "ctrnn.Memory"
_LABELS_VERSION = 3  # networks without labels stay at version 1, so that earlier releases can load them


def save(source: "Network | Memory", path: PathLike) -> None:
    """Write a network or a memory atomically to one versioned .npz file.

    Args:
        source: A `Network` with a named activation, or a `Memory`. A network's labels are saved too.
        path: The file name, which is used as given.

    Raises:
        ValueError: If `source` is of another type or holds a function, or `path` cannot be a file.
    """
    if isinstance(source, Network):
        contents = pack_network(source)
        write_archive(path, _NETWORK_KIND, contents, _LABELS_VERSION if "labels" in contents else 1)
        return
    if isinstance(source, System):
        raise ValueError(
            f"a {format_type(source)} cannot be saved, because it is defined by a function and a saved file "
            "holds no code; save its .parameters, for example with numpy.savez, and rebuild it after loading"
        )

    from ctrnn.files.memories import pack_memory
    from ctrnn.memory import Memory

    if not isinstance(source, Memory):
        raise ValueError(
            f"ctrnn.save takes a ctrnn.Network or a ctrnn.Memory, then a path; got a {format_type(source)}"
        )
    write_archive(path, _MEMORY_KIND, pack_memory(source))


def load(path: PathLike) -> "Network | Memory":
    """Read a file that `save` wrote, in this or an earlier release. Loading never runs code.

    Args:
        path: The file.

    Returns:
        The network or the memory.

    Raises:
        ValueError: If the file is corrupt, holds another kind of object or has a newer format version.
        OSError: If the file cannot be opened.
    """
    return read_archive(path, {_NETWORK_KIND: unpack_network, _MEMORY_KIND: _unpack_memory})


def load_memory(path: PathLike) -> "Memory":
    """Read a saved memory, and reject any other kind of file."""
    return read_archive(path, {_MEMORY_KIND: _unpack_memory})


def _unpack_memory(contents: dict[str, Any]) -> Any:
    from ctrnn.files.memories import unpack_memory

    return unpack_memory(contents)
