"""Fit jax-sysid to one record. It pins an old JAX, so this runs in an environment of its own.

    PYTHON benchmarks/jax_sysid_peer.py RECORD.npz RESULT.npz

The model is the residual network of jax-sysid's manual, with its training settings. It gets a direct term, as
ours has, and starts from jax-sysid's own linear model. The best of several sizes and seeds on the last
quarter of the training record is trained further on the whole.
"""

import itertools
import sys
import time

import jax.numpy as jnp
import numpy as np
from jax_sysid.models import LinearModel, Model

WARM_UP = 50
STATE_COUNTS, SEEDS, HIDDEN = (2, 3), (0, 1), 10
MAX_SELECTION_ROWS = 8000


def compute_state(x, u, params):
    a, b, _, _, w1, w2, w3, b1, b2, *_ = params
    return a @ x + b @ u + w3 @ jnp.tanh(w1 @ x + w2 @ u + b1) + b2


def compute_output(x, u, params):
    _, _, c, d, *_, w4, w5, b3, b4 = params
    return c @ x + d @ u + w5 @ jnp.tanh(w4 @ x + b3) + b4


def train_model(model, u, y, adam_epochs):
    # Its loss is a mean, so a penalty that suits 1,000 rows must shrink for more.
    model.loss(rho_x0=0.1 / len(y), rho_th=0.1 / len(y))
    model.optimization(adam_epochs=adam_epochs, lbfgs_epochs=1000, iprint=-1)
    model.fit(y, u)
    return model


def fit_network(u, y, state_count, seed):
    n, m, p, rng = state_count, u.shape[1], y.shape[1], np.random.default_rng(seed)
    linear = train_model(LinearModel(n, p, m, feedthrough=True, seed=seed), u, y, 0)
    scales = [(0.3, (HIDDEN, n)), (0.5, (HIDDEN, m)), (1e-3, (n, HIDDEN)), (0.5, HIDDEN), (0, n)]
    scales += [(0.5, (HIDDEN, n)), (1e-3, (p, HIDDEN)), (0.5, HIDDEN), (0, p)]
    model = Model(n, p, m, state_fcn=compute_state, output_fcn=compute_output)
    model.init(params=[*linear.params, *(scale * rng.normal(size=shape) for scale, shape in scales)])
    return train_model(model, u, y, 1000)


def simulate(model, u, y0):
    x0 = model.learn_x0(u[: len(y0)], y0, RTS_epochs=10, verbosity=False, LBFGS_refinement=True)
    return np.asarray(model.predict(x0, u)[0])


def main():
    record, start = np.load(sys.argv[1]), time.perf_counter()
    u, y = (record[name].reshape(len(record[name]), -1) for name in "uy")
    (u_mean, u_scale), (y_mean, y_scale) = ((values.mean(axis=0), values.std(axis=0)) for values in (u, y))
    u, y, stop = (u - u_mean) / u_scale, (y - y_mean) / y_scale, min(len(y), MAX_SELECTION_ROWS)
    split_row = 3 * stop // 4

    def compute_score(model):
        run = simulate(model, u[split_row - WARM_UP : stop], y[split_row - WARM_UP : split_row])
        return np.fmin(np.mean((run[WARM_UP:] - y[split_row:stop]) ** 2), np.inf)

    models = (
        fit_network(u[:split_row], y[:split_row], *choice)
        for choice in itertools.product(STATE_COUNTS, SEEDS)
    )
    model = train_model(min(models, key=compute_score), u, y, 0)
    results = {"seconds": time.perf_counter() - start}
    for index in range(int(record["test_count"])):
        u_test, y0 = (record[f"{name}{index}"] for name in "uy")
        u_test, y0 = (u_test.reshape(len(u_test), -1) - u_mean) / u_scale, y0.reshape(len(y0), -1)
        results[f"run{index}"] = simulate(model, u_test, (y0 - y_mean) / y_scale) * y_scale + y_mean
    np.savez(sys.argv[2], **results)


if __name__ == "__main__":
    main()
