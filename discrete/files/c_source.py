"""A model as one C99 file: `model.c.jinja`, filled with the model's arrays and the runtime's constants."""

import re
import textwrap
from importlib import resources

import numpy as np

from discrete.identification import runtime
from discrete.identification.gaps import MAX_HELD_ROWS
from discrete.identification.model import Model


def generate_c_source(model: Model, file_stem: str) -> str:
    """Return the text of the file. Its public names start with `file_stem`, made a valid identifier."""
    import jinja2

    prefix = re.sub(r"[^A-Za-z0-9]", "_", file_stem)
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters.update(numbers=_format_numbers, string_literal=_format_string)
    template = resources.files("discrete.files").joinpath("model.c.jinja").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        prefix=prefix if prefix[:1].isalpha() else f"model_{prefix}",
        model=model,
        arrays=model.arrays,
        max_delay=model.arrays["taps"][:, 1].max(initial=0),
        runtime=runtime,
        max_held_rows=MAX_HELD_ROWS,
    )


def _format_numbers(array: np.ndarray) -> str:
    """Return the entries of an initialiser, which `repr` reproduces exactly. C has no empty arrays."""
    numbers = ", ".join(repr(number or 0) for number in array.ravel().tolist() or [0])
    return textwrap.fill(
        numbers, 110, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False
    )


def _format_string(text: str) -> str:
    """Return a UTF-8 literal. Octal escapes exclude quotes, trigraphs and line breaks from the source."""
    escaped = re.sub(rb"[^\w .,()-]", lambda match: b"\\%03o" % match[0][0], text.encode(errors="replace"))
    return f'"{escaped.decode()}"'
