"""Finding every equilibrium, against multi-start SciPy; and the time of a whole report.

SciPy is told how many equilibria there are and stops at the last one, which no user could do. It gets the
best of its two methods and both forms of the equation, by the median of three seeds. Our time includes the
proof that the list is complete.
"""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.optimize import root

import ctrnn
from benchmarks import timing

TIMEOUT = 10.0  # seconds for one multi-start search
ITERATION_LIMITS = {"hybr": {"maxfev": 200}, "lm": {"maxiter": 50}}  # a start that stalls is abandoned


def build_switches(size, coupling, seed=0):
    """Bistable units that are randomly coupled."""
    rng = np.random.default_rng(seed)
    weights = 3 * np.eye(size) + coupling * rng.standard_normal((size, size)) / size**0.5
    return ctrnn.Network(weights, bias=0.1 * rng.standard_normal(size))


def build_low_rank(size, gains):
    rng = np.random.default_rng(0)
    directions = rng.standard_normal((size, len(gains)))
    return ctrnn.Network(directions * gains @ directions.T / size, bias=0.02 * rng.standard_normal(size))


def build_equation(net, form):
    """The residual with its analytic Jacobian, and the maps from rates to the unknowns and back."""
    weights, bias, identity = net.weights, net.bias, np.eye(net.size)

    def evaluate_rate_form(x):
        rates = np.tanh(weights @ x + bias)
        return rates - x, (1 - rates**2)[:, None] * weights - identity

    def evaluate_activation_form(drive):
        rates = np.tanh(drive)
        return weights @ rates + bias - drive, weights * (1 - rates**2) - identity

    return (
        (evaluate_rate_form, np.array, np.array)
        if form == "rate"
        else (evaluate_activation_form, lambda x: weights @ x + bias, np.tanh)
    )


def draw_start(net, rng):
    if net.size <= 16:
        return rng.uniform(-1, 1, net.size)
    # Uniform rates would cancel in the drive, and every start would lead to the same root.
    drive = net.weights @ rng.standard_normal(net.size)
    return np.tanh(rng.uniform(0, 2) * drive / drive.std())


def run_multistart(net, expected, method, form, seed, timeout):
    """Seconds in `root` until all are found or the timeout expires; how many were found; their residual."""
    function, from_rates, to_rates = build_equation(net, form)
    rng, found, seconds = np.random.default_rng(seed), {}, 0.0
    while len(found) < len(expected) and seconds < timeout:
        start = from_rates(draw_start(net, rng))
        start_time = time.perf_counter()
        solution = root(function, start, jac=True, method=method, options=ITERATION_LIMITS[method])
        seconds += time.perf_counter() - start_time
        distances = abs(expected - to_rates(solution.x)).max(axis=1)
        if distances.min() < 1e-6:
            found[distances.argmin()] = to_rates(solution.x)
    return seconds, len(found), compute_residual(net, np.array([*found.values()]).reshape(-1, net.size))


def compute_residual(net, x):
    return abs(np.tanh(x @ net.weights.T + net.bias) - x).max(initial=0)


def find_fastest_baseline(net, expected):
    """The fastest variant. Each of the others may take only as long as the best so far."""
    best = (TIMEOUT, 0, 0.0, "")
    for method, form in itertools.product(["hybr", "lm"], ["rate", "activation"]):
        runs = [run_multistart(net, expected, method, form, 0, best[0])]
        if runs[0][0] < TIMEOUT:
            runs += [run_multistart(net, expected, method, form, seed, best[0]) for seed in (1, 2)]
        seconds, count, error = statistics.median_low(runs)
        if (-count, seconds) < (-best[1], best[0]):
            best = (seconds, count, error, f"{method}, {form}")
    return best


def compare_searches():
    networks = {
        "5 switches, coupling 0.3": build_switches(5, 0.3),
        "5 switches, coupling 1": build_switches(5, 1.0),
        "5 switches, coupling 2": build_switches(5, 2.0),
        "5 random units, gain 3": ctrnn.Network.random(5, gain=3, bias=0.1),
        "6 switches, coupling 0.3": build_switches(6, 0.3),
        "500 units of rank 2": build_low_rank(500, [2.5, 2.2]),
    }
    columns = "network", "equilibria", "proved", "ours", "residual", "SciPy", "residual", "its best", "ratio"
    timing.print_header("Every equilibrium", *columns)
    for name, net in networks.items():
        ours, found = timing.time_warm_calls(lambda net=net: ctrnn.equilibria(net))
        theirs, count, error, variant = find_fastest_baseline(net, found.x)
        missed = f" (found {count})" * (count < len(found))
        timing.print_row(
            name,
            len(found),
            "yes" if found.complete else "no",
            timing.format_duration(ours),
            f"{compute_residual(net, found.x):.0e}",
            timing.format_duration(theirs) + missed,
            f"{error:.0e}",
            variant,
            f"{'> ' * bool(missed)}{theirs / ours:.3g}×",
        )


def time_reports():
    weights = [[5.422, -0.018, 2.75], [-0.24, 4.59, 1.21], [0.535, -2.25, 3.885]]
    beer = {"bias": [-4.108, -2.787, -1.114], "tau": [1, 2.5, 1], "activation": "logistic"}
    networks = {
        "2 units, nine equilibria": ctrnn.Network([[6.5, 1], [1, 6.5]], bias=-3.75, activation="logistic"),
        "3 units, chaos": ctrnn.Network(weights, **beer, form="activation"),
        "500 units, settling": ctrnn.Network.random(500, gain=0.9, bias=0.05),
        "500 units, rank 2": build_low_rank(500, [2.5, 2.2]),
        "500 units, chaos": ctrnn.Network.random(500, gain=2, form="activation"),
    }
    timing.print_header(
        "`ctrnn analyze -o report.html`, from launch to exit", "network", "first run", "second run"
    )
    for name, net in networks.items():
        with tempfile.TemporaryDirectory() as directory:
            ctrnn.save(net, Path(directory, "network.npz"))
            timing.print_row(name, *(timing.format_duration(run_command(directory)) for _ in range(2)))


def run_command(directory):
    """The compilation cache is in the directory, and so is empty at first."""
    program = (
        "import os; os.environ['JAX_COMPILATION_CACHE_DIR'] = 'cache'; from ctrnn.cli import main; main()"
    )
    command = [sys.executable, "-c", program, "analyze", "network.npz", "-o", "report.html"]
    return timing.time_call(
        lambda: subprocess.run(command, cwd=directory, check=True, capture_output=True).stdout
    )[0]


if __name__ == "__main__":
    compare_searches()
    time_reports()
