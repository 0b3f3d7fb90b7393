"""The NETWORK argument of a command, and the options that supply values for it."""

import dataclasses
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctrnn.cli import common
from ctrnn.files.options import TableOptions

if TYPE_CHECKING:
    import numpy as np

    from ctrnn.core.labels import Labels
    from ctrnn.memory import Memory
    from ctrnn.systems.equations import Map
    from ctrnn.systems.network import Network

VALUES_HELP = "a number, comma-separated numbers, or a file (FILE:NAME selects a variable)"
_VARIABLE_SUFFIXES = (".mat", ".npz")
_VECTOR_NAMES = ("bias", "tau")
# These table options also apply to the files of --bias, --tau, --u and --x0; the rest only to NETWORK.
_SHARED_TABLE_OPTIONS = ("decimal", "encoding", "index")


@dataclasses.dataclass(frozen=True)
class NetworkOptions:
    """The parameters that a weight matrix lacks. For a saved network, they override the saved values."""

    bias: str | None = None
    tau: str | None = None
    activation: str | None = None
    form: str | None = None
    transpose: bool = False


@dataclasses.dataclass(frozen=True)
class TorchOptions:
    """The properties of a PyTorch module that its state dict leaves open."""

    prefix: str | None = None
    nonlinearity: str | None = None


add_network_options = common.create_option_group(
    "network_options",
    NetworkOptions,
    "For a weight matrix",
    {
        "bias": f"The bias (default 0): {VALUES_HELP}.",
        "tau": f"The time constants (default 1): {VALUES_HELP}.",
        "activation": "tanh (default), logistic, relu, softplus or linear.",
        "form": "rate (default) or activation.",
        "transpose": "Row i holds the weights from unit i, not those into it.",
    },
)
add_torch_options = common.create_option_group(
    "torch_options",
    TorchOptions,
    "For a PyTorch state dict",
    {
        "prefix": "The start of the recurrent module's keys, if the file holds several modules.",
        "nonlinearity": "tanh (default) or relu, for a plain RNN.",
    },
)


def read_system(
    path: Path,
    network_options: NetworkOptions,
    torch_options: TorchOptions,
    table_options: TableOptions,
    dt: float | None,
) -> "Network | Memory | Map":
    """Read a network, a memory or a PyTorch module. With `dt`, return a map with that time step."""
    from ctrnn.core.validation import validate_number
    from ctrnn.files.state_dicts import read_torch_module
    from ctrnn.systems.network import Network

    if dt is not None:
        validate_number("--dt", dt, greater_than=0)
    if _is_torch_module(path, table_options):
        for options in (network_options, table_options):
            _reject_options(options, f"{path}, which is a PyTorch state dict")
        system = read_torch_module(path, torch_options.prefix, torch_options.nonlinearity)
        return system if dt is None else system.replace(dt=dt)
    _reject_options(torch_options, f"{path}, which is not a PyTorch state dict")
    source = read_network(path, network_options, table_options)
    if dt is None:
        return source
    if not isinstance(source, Network):
        raise ValueError(f"--dt does not apply to {path}, which is a memory")
    return source.discretize(dt)


def read_network(path: Path, options: NetworkOptions, table_options: TableOptions) -> "Network | Memory":
    """Read a saved file or a weight matrix. If `options` change a memory, return only its network."""
    from ctrnn.files.archive import is_archive
    from ctrnn.files.saving import load
    from ctrnn.files.tables import read_matrix
    from ctrnn.systems.network import Network

    if _is_torch_module(path, table_options):
        raise ValueError(f"{path} is a PyTorch file, but this command needs a continuous-time network")
    overrides: dict[str, Any] = {
        "activation": options.activation,
        "form": options.form,
        "bias": read_values("--bias", options.bias, table_options, path),
        "tau": read_values("--tau", options.tau, table_options, path),
    }
    overrides = {name: value for name, value in overrides.items() if value is not None}
    if is_archive(path):
        source = load(path)
        if not overrides and not options.transpose:
            return source
        net = source if isinstance(source, Network) else source.network
    else:
        weights = read_matrix(path, table_options)
        row_count, column_count = weights.shape
        if row_count != column_count:
            raise ValueError(
                f"{path} must hold a square weight matrix; it has {row_count} rows and {column_count} columns"
            )
        net, overrides = Network(weights), _read_stored_vectors(path, overrides) | overrides
    return net.replace(weights=net.weights.T if options.transpose else net.weights, **overrides)


def read_values(
    option: str, text: str | None, table_options: TableOptions, network_path: Path | None = None
) -> "np.ndarray | None":
    """Parse an option's number, list or file. A file of one row or one column gives a vector.

    Labelled values are reordered to match the labels of the network in `network_path`.
    """
    import numpy as np

    from ctrnn.core.labels import find_order
    from ctrnn.files.tables import read_array, read_labels

    if text is None:
        return None
    if (numbers := _parse_numbers(text)) is not None:
        return np.squeeze(numbers)
    path, variable = _parse_file_reference(text)
    if not path.exists():
        raise ValueError(f"{option} must be {VALUES_HELP}; got {text!r}, and there is no such file")
    options = TableOptions(
        decimal=table_options.decimal,
        encoding=table_options.encoding,
        index=False if table_options.index is False else None,  # --index is meant for the matrix's labels
        variable=variable,
    )
    values = read_array(path, options)
    if network_path is not None and values.ndim == 2:
        row_labels, column_labels = read_labels(path, options)
        axis, labels = (0, row_labels) if values.shape[1] == 1 else (1, column_labels)
        if labels:
            expected = _read_network_labels(network_path, table_options, for_inputs=option == "--u")
            order = find_order(f"{option} {path}", labels, expected)
            values = values if order is None else values.take(order, axis)
    return np.squeeze(values)


def list_value_files(*texts: str | None) -> list[Path]:
    """Return the existing files among the arguments of `read_values`, which outputs must not overwrite."""
    paths = [_parse_file_reference(text)[0] for text in texts if text and _parse_numbers(text) is None]
    return [path for path in paths if path.exists()]


def _is_torch_module(path: Path, table_options: TableOptions) -> bool:
    """Return whether to read `path` as a state dict. With --variable, a .npz file is a weight matrix."""
    from ctrnn.files.state_dicts import is_state_dict

    return is_state_dict(path) and not (table_options.variable and path.suffix.lower() == ".npz")


def _reject_options(options: NetworkOptions | TorchOptions | TableOptions, description: str) -> None:
    for field in dataclasses.fields(options):
        if getattr(options, field.name) is not field.default and field.name not in _SHARED_TABLE_OPTIONS:
            raise ValueError(f"--{field.name.replace('_', '-')} does not apply to {description}")


def _read_network_labels(path: Path, table_options: TableOptions, *, for_inputs: bool) -> "Labels":
    """Return the case-folded labels of the units, or of the inputs, of the network in a file."""
    from ctrnn.files.archive import is_archive
    from ctrnn.files.saving import load
    from ctrnn.files.tables import read_labels
    from ctrnn.systems.network import Network

    if _is_torch_module(path, table_options):
        return None
    if is_archive(path):
        net = source if isinstance(source := load(path), Network) else source.network
        labels = net.input_labels if for_inputs else net.unit_labels
        return labels and tuple(label.casefold() for label in labels)
    rows, columns = read_labels(path, table_options)
    return rows if rows and set(columns or rows) == set(rows) else columns


def _read_stored_vectors(path: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the variables `bias` and `tau` of a MATLAB or NumPy file, and warn about other vectors."""
    from ctrnn.files.tables.variables import read_variables

    missing = [name for name in _VECTOR_NAMES if name not in overrides]
    if not missing or path.suffix.lower() not in _VARIABLE_SUFFIXES:
        return {}
    variables = {name: value.squeeze() for name, value in read_variables(path, TableOptions()).items()}
    vectors = {name: value for name, value in variables.items() if value.ndim < 2 and len(variables) > 1}
    selected = {name.lower(): value for name, value in vectors.items() if name.lower() in missing}
    ignored = [name for name in vectors if name.lower() not in _VECTOR_NAMES]
    if ignored and len(missing) == len(_VECTOR_NAMES) > len(selected):
        example = f"--{'tau' if 'bias' in selected else 'bias'} {path}:{ignored[0]}"
        warnings.warn(
            f"ignored variables in {path}: {', '.join(ignored)}. To use one, pass {example}", stacklevel=2
        )
    return selected


def _parse_file_reference(text: str) -> tuple[Path, str | None]:
    """Split FILE:NAME into the path and the variable's name."""
    name, _, variable = text.rpartition(":")
    return (Path(name), variable) if name.lower().endswith(_VARIABLE_SUFFIXES) else (Path(text), None)


def _parse_numbers(text: str) -> list[float] | None:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        return None
