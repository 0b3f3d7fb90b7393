import numpy as np
import pytest

import discrete
from tests.identification.records import ROWS, SMALL, valve


@pytest.fixture(scope="session")
def model():
    return discrete.fit(*valve(0), **SMALL)


@pytest.fixture(scope="session")
def narx():
    return discrete.fit(*valve(0), input_delays=[1, 2], output_delays=2, hidden=4, skip=False, epochs=30)


@pytest.fixture(scope="session")
def cycle():
    """A noisy sinusoid around 100, and the model fitted to its first ROWS rows."""
    y = 100 + 5 * np.sin(0.4 * np.arange(ROWS + 30)) + 0.05 * np.random.default_rng(0).normal(size=ROWS + 30)
    return y, discrete.fit(None, y[:ROWS], output_delays=6, hidden=0)


@pytest.fixture(params=["model", "narx"])
def parametrized_model(request):
    return request.getfixturevalue(request.param)
