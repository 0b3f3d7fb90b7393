"""The saved format of both packages: a .npz file with one JSON header, and no pickle.

The member `almeida` is the header: {"version": 1, "kind": ..., "contents": ...}. The contents are nested
dicts and lists, in which {"$array": name} refers to another member of the file.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from ctrnn.core.atomic import PathLike, write_atomically
from ctrnn.files.arrays import list_npz_members, read_npz

T = TypeVar("T")

MAX_VERSION = 3  # the newest format version of any kind
HEADER_MEMBER = "almeida"
_ARRAY_KEY = "$array"


def is_archive(path: PathLike) -> bool:
    """Return whether a file has the header of this format."""
    return HEADER_MEMBER in list_npz_members(path)


def write_archive(path: PathLike, kind: str, contents: Mapping[str, Any], version: int = 1) -> None:
    """Write nested dicts (with string keys), lists, numbers, strings, None and arrays to exactly `path`.

    `version` is the one in which this kind's layout last changed, so that older releases can read it.
    """
    arrays: dict[str, Any] = {}

    def extract_arrays(value: Any, location: str) -> Any:
        if isinstance(value, Mapping):
            if _ARRAY_KEY in value or not all(isinstance(key, str) for key in value):
                raise ValueError(
                    f"cannot save the keys {list(value)}: they must be strings, and not {_ARRAY_KEY!r}"
                )
            return {key: extract_arrays(entry, f"{location}.{key}") for key, entry in value.items()}
        if isinstance(value, list | tuple):
            return [extract_arrays(entry, f"{location}.{index}") for index, entry in enumerate(value)]
        if isinstance(value, np.generic):
            return value.item()
        if not hasattr(value, "__array__"):
            return value
        name = "".join(char if char.isalnum() or char == "." else "_" for char in location[1:200])
        # "file" and "allow_pickle" are keywords of savez.
        if name in arrays or name in (HEADER_MEMBER, "file", "allow_pickle"):
            name = f"{name}-{len(arrays)}"
        arrays[name] = np.asarray(value)
        if arrays[name].dtype.hasobject:
            raise ValueError(f"cannot save {name}: it holds Python objects, not numbers")
        return {_ARRAY_KEY: name}

    header = json.dumps({"version": version, "kind": kind, "contents": extract_arrays(contents, "")})
    with write_atomically(path) as file:
        np.savez(file, **{HEADER_MEMBER: np.bytes_(header), **arrays})


def read_archive(
    path: PathLike,
    builders: Mapping[str, Callable[[dict[str, Any]], T]],
    migrations: Mapping[tuple[str, int], Callable[[dict[str, Any]], dict[str, Any]]] | None = None,
) -> T:
    """Load a file, and pass its contents to the builder for its kind. Tuples are returned as lists.

    `migrations[kind, version]` converts contents of that version to the next one.
    """
    arrays = read_npz(path)
    if HEADER_MEMBER not in arrays:
        raise ValueError(
            f"{path} is not a saved network: it is a .npz file without the {HEADER_MEMBER!r} header"
        )

    def restore_array(entry: dict[str, Any]) -> Any:
        return arrays[entry[_ARRAY_KEY]] if _ARRAY_KEY in entry else entry

    try:
        text = arrays[HEADER_MEMBER].item()
        header = json.loads(text)
        if header["version"] > MAX_VERSION:
            problem = (
                f"has format version {header['version']}, which is newer than this release reads "
                f"({MAX_VERSION}); upgrade Almeida to open it"
            )
        elif (kind := header["kind"]) not in builders:
            problem = f"holds a {kind}, but a {' or a '.join(builders)} is needed here"
        else:
            contents = json.loads(text, object_hook=restore_array)["contents"]
            for version in range(max(header["version"], 1), MAX_VERSION):
                if migrations and (kind, version) in migrations:
                    contents = migrations[kind, version](contents)
            return builders[kind](contents)
    except KeyError as error:
        problem = f"is corrupt: it lacks {error}"
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError, RecursionError) as error:
        problem = f"is corrupt: {error}"
    raise ValueError(f"{path} {problem}")
