"""Small simulated plants, and fit options that let all tests share their compiled kernels."""

import numpy as np
from scipy import signal

from discrete.identification.dataset import Dataset

ROWS = 380
SMALL = {"input_delays": [0], "states": 2, "hidden": 4, "weight_decay": 1.0, "epochs": 15}


def excitation(seed, rows=ROWS):
    return np.repeat(np.random.default_rng(seed).uniform(-2, 2, rows), 4)[:rows]


def lag(u):
    return signal.lfilter([0, 0.2, 0.1], [1, -1.3, 0.6], u)


def valve(seed, rows=ROWS, noise=0.01):
    """A saturating valve before a second-order lag."""
    u = excitation(seed, rows)
    return u, lag(np.tanh(1.5 * u)) + noise * np.random.default_rng([seed, 1]).normal(size=rows)


def build_dataset(u, y):
    """Build one standardised experiment with one output, and one input or None."""
    u, y = (np.zeros((len(y), 0)) if v is None else ((v - v.mean()) / v.std())[:, None] for v in (u, y))
    return Dataset([u], [y], [(0, 0, len(y))])


def rmse(run, y, first=20):
    return np.sqrt(np.mean((run - y)[first:] ** 2, axis=0))


def free_run_error(model, u, y):
    return rmse(model.simulate(u, y[:20]), y)
