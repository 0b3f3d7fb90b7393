"""Reading a PyTorch RNN, GRU or LSTM from a state dict in a .safetensors or .npz file, without pickle."""

import re
import shlex
import warnings
from pathlib import Path
from typing import NoReturn

import numpy as np
import safetensors

from ctrnn.files.arrays import list_npz_members, read_npz
from ctrnn.systems.equations import Map

_PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt")
_RECURRENT_KEY = re.compile(r"(?P<prefix>.*?)(?:weight_(?:ih|hh|hr)|bias_(?:ih|hh))(?:_l\d+)?(?:_reverse)?")
# The copies are for tied weights, which safetensors does not save.
_CONVERSION_PROGRAM = (
    "import sys, torch, safetensors.torch as st; "
    "weights = torch.load(sys.argv[1], 'cpu', weights_only=True); "
    "st.save_file({k: v.contiguous().clone() for k, v in weights.items()}, sys.argv[2])"
)


def is_state_dict(path: Path) -> bool:
    """Return whether the extension, or the keys of a .npz file, identify a PyTorch state dict."""
    if path.suffix.lower() == ".npz":
        return any(map(_RECURRENT_KEY.fullmatch, list_npz_members(path)))
    return path.suffix.lower() in (".safetensors", *_PICKLE_SUFFIXES)


def read_torch_module(path: Path, prefix: str | None = None, nonlinearity: str | None = None) -> Map:
    """Read one recurrent module from a state dict.

    Args:
        path: A .safetensors or .npz file.
        prefix: The start of the module's keys. Default: that of the only recurrent module.
        nonlinearity: "tanh" or "relu", for a plain RNN only. Default: "tanh", with a warning.

    Returns:
        The map of one time step, as from `Map.from_torch`.

    Raises:
        ValueError: If the file is a pickle or is corrupt, if `prefix` does not select one complete module, or
            if `nonlinearity` is given for a GRU or an LSTM.
    """
    if path.suffix.lower() in _PICKLE_SUFFIXES:
        _reject_pickle(path)
    arrays = read_npz(path) if path.suffix.lower() == ".npz" else _read_safetensors(path)
    prefix = _select_prefix(path, list(arrays), prefix)
    try:
        system = Map.from_torch(
            arrays, prefix=prefix, nonlinearity="tanh" if nonlinearity is None else nonlinearity
        )
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    weights = next(array for key, array in arrays.items() if key.startswith(f"{prefix}weight_hh"))
    has_gates = weights.shape[0] != weights.shape[1]
    if has_gates and nonlinearity is not None:
        raise ValueError(f"--nonlinearity applies only to a plain RNN, but {path} holds a GRU or an LSTM")
    if not has_gates and nonlinearity is None:
        warnings.warn(
            f"{path} does not record the RNN's nonlinearity, so tanh is assumed; "
            "pass --nonlinearity tanh or --nonlinearity relu",
            stacklevel=2,
        )
    return system


def _reject_pickle(path: Path) -> NoReturn:
    arguments = shlex.join([str(path), str(path.with_suffix(".safetensors"))])
    raise ValueError(
        f"{path} is a pickle, which can run code when loaded. If it holds a state dict, convert it with:\n"
        f'python -c "{_CONVERSION_PROGRAM}" {arguments}'
    )


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """Return the tensors of the recurrent modules. The rest of a model may be far larger, and is not read."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            arrays = {key: file.get_tensor(key) for key in filter(_RECURRENT_KEY.fullmatch, file.keys())}
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:  # the last two: unknown dtypes
        raise ValueError(f"{path} cannot be read as a .safetensors file: {error}") from None
    # NumPy knows bfloat16 only as JAX's extension type, which `validate_array` does not accept.
    return {
        key: array.astype(np.float64) if array.dtype.kind == "V" else array for key, array in arrays.items()
    }


def _select_prefix(path: Path, keys: list[str], requested: str | None) -> str:
    """Return the prefix of the requested recurrent module, or of the only one."""
    prefixes = sorted({match["prefix"] for key in keys if (match := _RECURRENT_KEY.fullmatch(key))})
    if not prefixes:
        raise ValueError(
            f"{path} holds no PyTorch RNN, GRU or LSTM: no key ends in weight_hh_l0 or weight_hh"
        )
    selected = [prefix for prefix in prefixes if requested is None or prefix in (requested, f"{requested}.")]
    if len(selected) != 1:
        problem = (
            "several recurrent modules" if selected else f"no recurrent module with prefix {requested!r}"
        )
        raise ValueError(f"{path} holds {problem}; pass --prefix {' or '.join(map(repr, prefixes))}")
    return selected[0]
