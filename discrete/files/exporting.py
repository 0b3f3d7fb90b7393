"""`export`: a fitted model as a source file that does not depend on Almeida."""

from pathlib import Path

from ctrnn.core.atomic import PathLike, write_atomically
from discrete.files.c_source import generate_c_source
from discrete.files.python_source import generate_python_source
from discrete.identification.model import Model, validate_model


def export(model: Model, path: PathLike) -> None:
    """Write a model, with its Kalman filter, as a Python module or a C file.

    Args:
        model: A fitted model.
        path: The file to write. `.py` gives `simulate`, `predict`, `forecast` and `start` for NumPy.
            `.c` gives NAME_init, NAME_step and NAME_simulate in C99, where NAME is the file's stem.

    Raises:
        ValueError: If `model` is not a `Model`, or `path` has another extension.
    """
    model = validate_model(model)
    suffix = Path(path).suffix.lower()
    if suffix not in (".py", ".c"):
        raise ValueError(f"cannot export to {path}: the extension must be .py for Python or .c for C99")
    source = generate_python_source(model) if suffix == ".py" else generate_c_source(model, Path(path).stem)
    with write_atomically(path) as file:
        file.write(source.encode())
