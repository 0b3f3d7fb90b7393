"""Exported C files, compiled with the system's compiler and called through ctypes."""

import ctypes
import dataclasses
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import discrete
from tests.identification.records import valve

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

U, Y = valve(1)
OK, INVALID_ARGUMENT, OVERFLOW = range(3)
CLIENT = """
#define PLANT_1_DECLARATIONS_ONLY
#include "plant-1.c"
plant_1_state state;
"""


@pytest.fixture(scope="module")
def ensemble():
    """A model of the valve with four members."""
    return discrete.load(Path(__file__).with_name("model-3.npz"))


def convert_argument(value):
    if isinstance(value, np.ndarray):
        return np.ascontiguousarray(value, float).ctypes.data_as(ctypes.c_void_p)
    return None if value is None else ctypes.c_size_t(value)


class CompiledModel:
    def __init__(self, model, directory):
        discrete.export(model, directory / "plant-1.c")
        (directory / "client.c").write_text(CLIENT)
        command = (
            "cc -std=c99 -pedantic -Wall -Wextra -Werror -shared -fPIC plant-1.c client.c -o plant.so -lm"
        )
        subprocess.run(command.split(), cwd=directory, check=True)
        self.library = ctypes.CDLL(str(directory / "plant.so"))
        self.output_count = len(model.output_names)

    def call(self, name, *arguments):
        function = getattr(self.library, f"plant_1_{name}")
        return function(self.library.state, *map(convert_argument, arguments))

    def simulate(self, u, y0, row_count):
        outputs = np.empty((row_count, self.output_count))
        assert self.call("simulate", u, row_count, y0, len(y0), outputs) == OK
        return outputs.squeeze()

    def predict(self, u, y):
        outputs = np.empty((len(y), self.output_count))
        self.call("init")
        for row, output in enumerate(outputs):
            assert self.call("step", None if u is None else u[row : row + 1], y[row : row + 1], output) == OK
        return outputs.squeeze()


def assert_matches_model(model, directory, u, y, atol=1e-9):
    compiled, y = CompiledModel(model, directory), y.copy()
    y[[7, 60, 61]] = np.nan
    for count in (max(model.lag, 10), 70):
        expected = model.forecast(y[:count], len(y) - count, u)
        assert_allclose(compiled.simulate(u, y[:count], len(y))[count:], expected, atol=atol)
    assert_allclose(compiled.predict(u, y)[model.lag :], model.predict(u, y)[model.lag :], atol=atol)


@pytest.mark.parametrize("name", ["ensemble", "narx"])
def test_c_model_matches_python_model(request, tmp_path, name):
    u = U[:200].copy()
    u[[30, 100, 101]] = np.nan
    with pytest.warns(UserWarning, match="held"):
        assert_matches_model(request.getfixturevalue(name), tmp_path, u, Y[:200])


@pytest.mark.slow
def test_c_model_matches_multivariable_model_with_drift(tmp_path):
    rng = np.random.default_rng(0)
    u = rng.normal(size=(300, 2))
    y = lfilter([0, 0, 0, 1], [1, -0.7], u, axis=0) @ [[1, 2], [-1, 0.5]]
    y += np.cumsum(0.05 * rng.normal(size=y.shape), axis=0)
    assert_matches_model(discrete.fit(u, y, hidden=0, states=1), tmp_path, u, y)


@pytest.mark.slow
def test_c_model_matches_seasonal_time_series(tmp_path):
    rng = np.random.default_rng(0)
    y = np.cumsum(0.3 * rng.normal(size=(20, 24)), axis=0).ravel() + np.tile(3 * rng.normal(size=24), 20)
    model = discrete.fit(None, y, hidden=0)
    assert model.period == 24
    assert_matches_model(model, tmp_path, None, y)


def test_c_model_keeps_names_as_text(narx, tmp_path):
    name = '*/ "\\\n#error ??/ %s {{ é1'
    compiled = CompiledModel(dataclasses.replace(narx, input_names=(name,)), tmp_path)
    assert (ctypes.c_char_p * 2).in_dll(compiled.library, "plant_1_input_names")[:] == [name.encode(), None]


def test_c_model_reports_invalid_arguments_and_overflow(narx, tmp_path):
    unstable = dataclasses.replace(
        narx, arrays=narx.arrays | {"from_state": 1e9 * np.ones_like(narx.arrays["from_state"])}
    )
    compiled, outputs, missing = CompiledModel(unstable, tmp_path), np.empty(len(U)), np.array([np.nan])
    assert compiled.call("simulate", U, len(U), Y, 2, outputs) == OVERFLOW
    assert compiled.call("simulate", U, len(U), Y, 1, outputs) == INVALID_ARGUMENT
    compiled.call("init")
    statuses = [compiled.call("step", u, None, outputs) for u in [None, missing, U[:1], *[missing] * 11]]
    assert statuses == [INVALID_ARGUMENT] * 2 + [OK] * 11 + [INVALID_ARGUMENT]
