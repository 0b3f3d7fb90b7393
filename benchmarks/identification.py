"""`discrete.fit` with its defaults beside ARX, SysIdentPy and jax-sysid.

    python -m benchmarks.identification DIRECTORY [--seeds 10] [--jax-sysid PYTHON]
                                        [--only tanks silverbox furnace heaters long plants]

DIRECTORY holds the measured records; docs/identification.md has their sources. The score is the RMSE of a
free run after 50 measured rows. Each of our fits runs in a new process, so its time includes imports and
compilation. Each peer searches a grid, keeps the best on the last quarter of the training record, and refits
it on the whole; its time is that of this search. PYTHON is the interpreter of an environment with jax-sysid.
"""

import argparse
import itertools
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.io
from sysidentpy.basis_function import Polynomial
from sysidentpy.model_structure_selection import FROLS
from sysidentpy.parameter_estimation import LeastSquares

import discrete
from benchmarks import plants, timing
from ctrnn import ConvergenceError

WARM_UP = 50
PEER_ROWS = 70_000  # bounds its matrix of candidate terms; only the long record has more


def load_tanks(directory):
    table = pd.read_csv(directory / "cascaded-tanks.csv")
    u, y, *test = (table[name].to_numpy() for name in ("uEst", "yEst", "uVal", "yVal"))
    return u, y, {"Cascaded tanks (V)": test}


def load_silverbox(directory):
    saved = scipy.io.loadmat(directory / "silverbox.mat")
    signals = 1e3 * np.array([saved["V1"].ravel(), saved["V2"].ravel()])
    parts = {"multisine": (105712, 127400), "arrow": (100, 40575), "no extrapolation": (100, 32100)}
    return *signals[:, 40650:105712], {
        f"Silverbox, {name} (mV)": signals[:, a:b] for name, (a, b) in parts.items()
    }


def load_furnace(directory):
    signals = pd.read_csv(directory / "gas-furnace.csv").to_numpy().T
    return *signals[:, :200], {"Gas furnace, from row 200 (% CO2)": signals[:, 200 - WARM_UP :]}


def load_heaters(directory):
    table = pd.read_csv(directory / "tclab-steps.csv").to_numpy()
    u, y = table[:, 1:3], table[:, 3:5]
    return u[:400], y[:400], {"Two heaters, from row 400 (°C)": (u[400 - WARM_UP :], y[400 - WARM_UP :])}


def build_plant_record(plant, **options):
    # The defaults were developed on other seeds.
    u, y, u_test, y_test = plants.generate_records(plant, seed=100, **options)
    scale = y.std(axis=0)
    return (
        u,
        y / scale,
        {f"{plant.__name__.removeprefix('simulate_')}, {len(y):,} rows": (u_test, y_test / scale)},
    )


def time_fit(u, y, seed):
    """Run `discrete.fit` in a new process, and return its seconds, its peak megabytes and the model."""
    with tempfile.TemporaryDirectory() as directory:
        np.savez(f"{directory}/record.npz", u=u, y=y)
        setup = "import warnings; warnings.simplefilter('ignore')\n"
        setup += f"import os, numpy; os.chdir({directory!r}); record = numpy.load('record.npz')"
        call = f"import discrete; discrete.save(discrete.fit(**record, seed={seed}), 'model.npz')"
        return *timing.time_in_new_process(setup, call), discrete.load(f"{directory}/model.npz")


class Arx:
    """A linear ARX model of all outputs, fitted by least squares, with a direct term."""

    def __init__(self, u, y, order):
        self.order = order
        self.weights = np.linalg.lstsq(self.build_regressors(u, y)[order:], y[order:])[0]

    def build_regressors(self, u, y):
        lags = [np.roll(y, lag, axis=0) for lag in range(1, self.order + 1)]
        lags += [np.roll(u, lag, axis=0) for lag in range(self.order + 1)]
        return np.column_stack([*lags, np.ones(len(y))])

    def predict(self, u, y):
        return self.build_regressors(u, y) @ self.weights

    def simulate(self, u, y0):
        y = np.zeros((len(u), *y0.shape[1:]))
        run, feedback = self.predict(u, y), self.weights[: self.order * y0[0].options]
        run[: len(y0)] = y0
        for t in range(len(y0), len(u)):
            run[t] += run[t - self.order : t][::-1].ravel() @ feedback
        return run


def select_arx(u, y, predict):
    """Choose the order by `predict(model, u, y)` on the last quarter of the record."""
    split_row = 3 * len(y) // 4
    validation = [values[split_row - WARM_UP :][:2000] for values in (u, y)]

    def compute_score(order):
        return np.sum(
            compute_rmse(predict(Arx(u[:split_row], y[:split_row], order), *validation), validation[1]) ** 2
        )

    return Arx(
        u,
        y,
        min((order for order in (1, 2, 3, 4, 6, 8, 12, 20, 35) if 8 * order < split_row), key=compute_score),
    )


def run_jax_sysid(python, u, y, tests):
    """Return jax-sysid's seconds, and its free run on each test."""
    arrays = {"u": u, "y": y, "test_count": len(tests)}
    for index, (u_test, y_test) in enumerate(tests):
        arrays |= {f"u{index}": u_test, f"y{index}": y_test[:WARM_UP]}
    with tempfile.TemporaryDirectory() as directory:
        paths = [f"{directory}/{name}.npz" for name in ("record", "result")]
        np.savez(paths[0], **arrays)
        script = Path(__file__).with_name("jax_sysid_peer.py")
        subprocess.run([python, script, *paths], stdout=subprocess.DEVNULL, check=True)
        result = dict(np.load(paths[1]))
    return result["seconds"], [result[f"run{k}"].reshape(test[1].shape) for k, test in enumerate(tests)]


def fit_polynomial_narx(u, y, lags, degree, terms):
    """Fit SysIdentPy to standardised data, and return its free run as a function of (u, y0)."""
    u = u.reshape(len(u), -1)
    (u_mean, u_scale), (y_mean, y_scale) = ((values.mean(axis=0), values.std(axis=0)) for values in (u, y))
    delays = list(range(1, lags + 1))
    model = FROLS(
        ylag=lags,
        xlag=delays if u.shape[1] == 1 else [delays] * u.shape[1],
        order_selection=False,
        n_terms=terms,
        basis_function=Polynomial(degree),
        estimator=LeastSquares(),
    )

    def scale_inputs(u):
        """Its delays begin at 1, so the input is shifted by one row to give it a direct term."""
        return (np.r_[u[1:], u[-1:]].reshape(len(u), -1) - u_mean) / u_scale

    model.fit(X=scale_inputs(u), y=(y[:, None] - y_mean) / y_scale)

    def simulate(u, y0):
        first = len(y0) - model.max_lag
        run = model.predict(X=scale_inputs(u)[first:], y=(y0[first:, None] - y_mean) / y_scale)
        return np.r_[y0[:first], run[:, 0] * y_scale + y_mean]

    return simulate


def select_polynomial_narx(u, y):
    u, y = u[:PEER_ROWS], y[:PEER_ROWS]
    split_row = 3 * len(y) // 4
    grid = [(lags, 1, 2 * lags + 1) for lags in (2, 4, 8, 35) if 8 * lags < split_row]
    grid += [(*shape, terms) for shape, terms in itertools.product([(3, 2), (3, 3), (6, 2)], (8, 16, 28))]
    validation = [values[split_row - WARM_UP :][:2000] for values in (u, y)]
    best = min(
        grid,
        key=lambda choice: compute_free_run_rmse(
            fit_polynomial_narx(u[:split_row], y[:split_row], *choice), *validation
        ),
    )
    return fit_polynomial_narx(u, y, *best)


def compute_rmse(prediction, y):
    """Compute the error of each output after the warm-up."""
    return np.fmin(np.sqrt(np.mean((prediction - y)[WARM_UP:] ** 2, axis=0)), np.inf)


def compute_free_run_rmse(simulate, u, y):
    try:
        return compute_rmse(simulate(u, y[:WARM_UP]), y)
    except ConvergenceError:
        return np.full(y.shape[1:], np.inf)


def format_values(values, format_spec=".3g"):
    return " / ".join(format(value, format_spec) for value in np.atleast_1d(values))


def compare_free_runs(u, y, tests, fits, jax_sysid):
    """Print a row for each test: every method's RMSE, with the time of its fit."""
    times, peak_megabytes, models = zip(*fits, strict=True)
    arx_seconds, arx = timing.time_call(lambda: select_arx(u, y, lambda m, u, y: m.simulate(u, y[:WARM_UP])))
    peers = [
        (arx_seconds, [compute_free_run_rmse(arx.simulate, *test) for test in tests.values()]),
        None,
        None,
    ]
    if y.ndim == 1:  # SysIdentPy fits one output
        seconds, simulate = timing.time_call(lambda: select_polynomial_narx(u, y))
        peers[1] = seconds, [compute_free_run_rmse(simulate, *test) for test in tests.values()]
    if jax_sysid:
        seconds, runs = run_jax_sysid(jax_sysid, u, y, list(tests.values()))
        peers[2] = (
            seconds,
            [compute_rmse(run, test[1]) for run, test in zip(runs, tests.values(), strict=True)],
        )
    for index, (name, test) in enumerate(tests.items()):
        errors = [compute_free_run_rmse(model.simulate, *test) for model in models]
        worst = f" (worst {format_values(np.max(errors, axis=0))})" * (len(models) > 1)
        timing.print_row(
            name,
            f"{format_values(np.median(errors, axis=0))}{worst} "
            f"in {timing.format_duration(np.median(times))}",
            f"{max(peak_megabytes):.0f}",
            format_values(compute_free_run_rmse(models[0].linear.simulate, *test)),
            *(
                f"{format_values(peer[1][index])} in {timing.format_duration(peer[0])}" if peer else "–"
                for peer in peers
            ),
        )


def list_predictions(u, y, tests, fits):
    """Yield a row for each test: the one-step errors, the reported error, and the coverage of intervals."""
    arx = select_arx(u, y, Arx.predict)
    for name, (u_test, y_test) in tests.items():
        figures = []
        for *_, model in fits:
            run, predicted = model.simulate(u_test, y_test[:WARM_UP]), model.predict(u_test, y_test)
            intervals = model.interval(run, u=u_test), model.interval(predicted, 1, u=u_test, y=y_test)
            coverages = [
                ((low <= y_test) & (y_test <= high))[WARM_UP:].mean(axis=0) for low, high in intervals
            ]
            figures.append(
                [compute_rmse(predicted, y_test), model.validation.rmse.reshape(y.shape[1:]), *coverages]
            )
        baselines = [
            compute_rmse(baseline, y_test)
            for baseline in (arx.predict(u_test, y_test), np.roll(y_test, 1, 0))
        ]
        one_step, reported = np.median(figures, axis=0)[:2]
        coverages = [format_values(values, ".0%") for values in np.min(figures, axis=0)[2:]]
        yield name, *map(format_values, (one_step, *baselines, reported)), *coverages


def main():
    loaders = {
        "tanks": load_tanks,
        "silverbox": load_silverbox,
        "furnace": load_furnace,
        "heaters": load_heaters,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--jax-sysid", metavar="PYTHON")
    names = [*loaders, "long", "plants"]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # some of the peers' free runs overflow
    columns = ["record", "`fit`", "MB", "our linear", "ARX", "SysIdentPy", "jax-sysid"]
    if selected := [load for name, load in loaders.items() if name in arguments.only]:
        timing.print_header(f"Measured records: free runs, the median of {arguments.seeds} seeds", *columns)
        rows = []
        for u, y, tests in (load(arguments.directory) for load in selected):
            fits = [time_fit(u, y, seed) for seed in range(arguments.seeds)]
            compare_free_runs(u, y, tests, fits, arguments.jax_sysid)
            rows += list_predictions(u, y, tests, fits)
        titles = ["one step", "ARX", "persistence", "`validation.rmse`", "coverage: free run", "one step"]
        timing.print_header(
            "Measured records: predictions, and the lowest coverage of 95% intervals", "record", *titles
        )
        for row in rows:
            timing.print_row(*row)
    records = [(plants.simulate_wiener_hammerstein, {"row_count": 100_000})] * ("long" in arguments.only)
    records += [
        (plant, {})
        for plant in plants.NOISE_LEVELS
        if plant is not plants.simulate_wiener_hammerstein and "plants" in arguments.only
    ]
    if records:
        timing.print_header(
            "Simulated plants, one seed, errors in standard deviations of the output", *columns
        )
    for u, y, tests in (build_plant_record(plant, **options) for plant, options in records):
        compare_free_runs(u, y, tests, [time_fit(u, y, 0)], arguments.jax_sysid)


if __name__ == "__main__":
    main()
