"""A model as one Python module that needs only NumPy: the runtime's source, followed by the arrays."""

import inspect
import json
import re
import textwrap

import numpy as np

from discrete.files import standalone
from discrete.identification import gaps, runtime
from discrete.identification.model import Model

_DOCSTRING = '''"""A model exported by Almeida. Its only dependency is NumPy 2.

simulate(u, y0), predict(u, y, horizon), forecast(y, steps, u) and start(u_past, y_past) take one experiment
in physical units, with one row for each time step and the columns of INPUTS and OUTPUTS.
"""
'''
_INTERNAL_IMPORT = re.compile(r"^from discrete\.\S+ import (\([^)]*\)|.*)\n", re.MULTILINE)


def generate_python_source(model: Model) -> str:
    """Return the text of the module."""
    bodies = [inspect.getsource(module).split('"""', 2)[2] for module in (gaps, runtime, standalone)]
    # The conversion !a turns any column name into a plain string literal.
    constants = [
        f"INPUTS = {list(model.input_names)!a}",
        f"OUTPUTS = {list(model.output_names)!a}",
        f"LAG = {model.lag:d}",
        "ARRAYS = {",
        *(f"    {name!a}: {_format_array(array)}," for name, array in model.arrays.items()),
        "}\n",
    ]
    return "\n".join([_DOCSTRING, *(_INTERNAL_IMPORT.sub("", body) for body in bodies), "", *constants])


def _format_array(array: np.ndarray) -> str:
    numbers = json.dumps([number or 0 for number in array.ravel().tolist()])
    dtype = "int" if array.dtype.kind == "i" else "float"
    wrapped = textwrap.fill(numbers, 110, subsequent_indent=" " * 8, break_on_hyphens=False)
    return f"np.array({wrapped}, {dtype}).reshape({array.shape})"
