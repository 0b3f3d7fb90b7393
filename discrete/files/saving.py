"""Networks and fitted models in the versioned, pickle-free format that `ctrnn` uses too."""

from collections.abc import Callable
from typing import Any

from ctrnn.core.atomic import PathLike
from ctrnn.files.archive import read_archive, write_archive
from discrete.files.model_format import (
    deserialize_model,
    migrate_version_1,
    migrate_version_2,
    serialize_model,
)
from discrete.identification.model import Model
from discrete.network import Network, deserialize_network, serialize_network

_NETWORK_KIND, _MODEL_KIND = "discrete.Network", "discrete.Model"
_VERSIONS = {_NETWORK_KIND: 1, _MODEL_KIND: 3}


def save(source: Network | Model, path: PathLike) -> None:
    """Write a network or a fitted model to one .npz file, atomically.

    Args:
        source: A `Network` or a `Model`.
        path: The file to write. If writing fails, an existing file is unchanged.

    Raises:
        ValueError: If `source` has another type.
    """
    if isinstance(source, Network):
        kind, (header, arrays) = _NETWORK_KIND, serialize_network(source)
    elif isinstance(source, Model):
        kind, (header, arrays) = _MODEL_KIND, serialize_model(source)
    else:
        source_type = type(source)
        raise ValueError(
            f"save takes a discrete.Network or Model, then a path; "
            f"got {source_type.__module__}.{source_type.__name__}"
        )
    write_archive(path, kind, {"header": header, "arrays": arrays}, _VERSIONS[kind])


def load(path: PathLike) -> Network | Model:
    """Read a file that `save` wrote, in this or an earlier release. No code in the file is executed.

    Args:
        path: The .npz file.

    Returns:
        The `Network` or `Model`.

    Raises:
        ValueError: If the file is corrupt, holds another kind of object, or has a newer format version.
    """
    readers: dict[str, Callable[[dict[str, Any]], Network | Model]] = {
        _NETWORK_KIND: lambda saved: deserialize_network(saved["header"], saved["arrays"]),
        _MODEL_KIND: lambda saved: deserialize_model(saved["header"], saved["arrays"]),
    }
    return read_archive(
        path, readers, {(_MODEL_KIND, 1): migrate_version_1, (_MODEL_KIND, 2): migrate_version_2}
    )
