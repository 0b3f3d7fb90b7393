"""Associative memories: recall rates by rule, the effect of training, speed against Diffrax, and scaling.

python -m benchmarks.memories [DATA_DIRECTORY] [--only rules training speed growth]

DATA_DIRECTORY contains mnist-5k.csv.gz: one digit per row, with 784 grey levels and then the label. Without
it the MNIST cases are skipped. The cues come from random streams that are not used in training or tuning.
"""

import argparse
import functools
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import ctrnn
from benchmarks.timing import (
    format_duration,
    print_header,
    print_row,
    time_call,
    time_in_new_process,
    time_warm_calls,
)
from ctrnn.core.precision import use_float64
from ctrnn.memory import StorageWarning
from ctrnn.memory.auditing.baselines import build_baselines
from ctrnn.memory.corruption import validate_corruptions

SEEDS, CUE_COUNT = range(3), 1000
BASELINE_RULES = ["hamming", "hebb", "storkey", "pseudoinverse", "perceptron"]
MAX_ERROR = 1e-6  # the maximum state error of a Diffrax run that counts as equally accurate


class Case(NamedTuple):
    source: str
    count: int
    damage: str

    def __str__(self):
        kind, amount = self.damage.split(":")
        description = "flipped" if kind == "flip" else "of the foreground faded"
        return f"{self.count} {self.source}, {float(amount):.0%} {description}"

    def generate_data(self, seed, directory):
        """Return ±1 patterns, corrupted cues, and the source pattern of each cue."""
        rng = np.random.default_rng([seed, 1234])
        if self.source == "random":
            patterns = rng.choice([-1, 1], (self.count, 100))
        else:
            patterns = rng.permutation(load_images(self.source, directory))[: self.count]
        expected = patterns[np.arange(CUE_COUNT) % self.count]
        kind, amount = self.damage.split(":")
        if kind == "fade":
            return patterns, np.where(rng.random(expected.shape) < float(amount), -1, expected), expected
        flip_mask = rng.random(expected.shape).argsort(axis=1) < round(float(amount) * expected.shape[1])
        return patterns, np.where(flip_mask, -expected, expected), expected


RANDOM, HIGH_LOAD = Case("random", 100, "flip:0.3"), Case("random", 50, "flip:0.2")
DIGITS, HARD_DIGITS = Case("digits", 100, "flip:0.1"), Case("digits", 100, "flip:0.2")
FADED, FLIPPED = Case("MNIST", 100, "fade:0.5"), Case("MNIST", 100, "flip:0.2")
DEMO = Case("digits", 50, "flip:0.1")


@functools.cache
def load_images(source, directory):
    if source == "digits":
        return np.where(load_digits().data >= 8, 1, -1)
    return np.where(np.loadtxt(directory / "mnist-5k.csv.gz", np.uint8, delimiter=",")[:, :784] >= 128, 1, -1)


@functools.cache
def store_case(case, seed, directory, **options):
    """Return the seconds that `store` takes, and the memory."""
    patterns = case.generate_data(seed, directory)[0]
    return time_call(lambda: ctrnn.store(patterns, seed=seed, progress=False, **options))


def measure_recall_rate(memory, cues, expected):
    """Return the fraction of the cues that converge to their source pattern with status STABLE."""
    recall = memory.recall(cues)
    return np.mean((recall.patterns == expected).all(axis=1) & (recall.status == ctrnn.Status.STABLE))


def format_percent(rates):
    return f"{100 * np.mean(rates):.1f}"


def format_rates_by_seed(rates):
    return f"**{format_percent(rates)}** ({', '.join(map(format_percent, rates))})"


def select_available_cases(entries, directory):
    return [entry for entry in entries if directory or entry[0].source != "MNIST"]


def benchmark_rules(directory):
    columns = "case", "keywords", "target", "rbp (by seed)", "nearest", *BASELINE_RULES, "slowest store"
    print_header(f"Exact recall in percent, {CUE_COUNT:,} new cues for each of three seeds", *columns)
    entries = [
        (RANDOM, {}, "nearest - 2"),
        (DIGITS, {}, "nearest - 2"),
        (HARD_DIGITS, {}, "nearest - 2"),
        (HIGH_LOAD, {"hidden": 0}, "90"),
        (FADED, {"damage": FADED.damage}, "99"),
        (FLIPPED, {}, "99"),
    ]
    for case, options, target in select_available_cases(entries, directory):
        rates, times = [], []
        for seed in SEEDS:
            patterns, cues, expected = case.generate_data(seed, directory)
            seconds, memory = store_case(case, seed, directory, **options)
            baselines = build_baselines(
                memory, validate_corruptions(case.damage), np.random.default_rng(seed)
            )
            classes = [baselines[rule](cues.astype(float)) for rule in BASELINE_RULES]
            outputs = [patterns[(cues @ patterns.T).argmax(axis=1)]]
            outputs += [memory.dataset.target_signals[index] * (index >= 0)[:, None] for index in classes]
            baseline_rates = [(output == expected).all(axis=1).mean() for output in outputs]
            rates.append([measure_recall_rate(memory, cues, expected), *baseline_rates])
            times.append(seconds)
        rbp_rates, *baseline_rates = np.transpose(rates)
        print_row(
            case,
            format_keywords(options),
            target,
            format_rates_by_seed(rbp_rates),
            *map(format_percent, baseline_rates),
            format_duration(max(times)),
        )
    print("\nThe other rules have their gains tuned for the corruption, and get no stability check.")


def benchmark_training(directory):
    columns = "case", "keywords", "start (steps=0)", "trained (by seed)", "slowest store"
    print_header("Recall rate in percent, before and after training", *columns)
    entries = [
        (HIGH_LOAD, {"hidden": 0}),
        (DEMO, {"hidden": 40, "damage": DEMO.damage}),
        (DEMO, {"hidden": 20, "damage": DEMO.damage}),
        (FADED, {"damage": FADED.damage}),
    ]
    for case, options in select_available_cases(entries, directory):
        before, after, times = [], [], []
        for seed in SEEDS:
            _, cues, expected = case.generate_data(seed, directory)
            seconds, memory = store_case(case, seed, directory, **options)
            before.append(
                measure_recall_rate(store_case(case, seed, directory, **options, steps=0)[1], cues, expected)
            )
            after.append(measure_recall_rate(memory, cues, expected))
            times.append(seconds)
        print_row(
            case,
            format_keywords(options),
            format_percent(before),
            format_rates_by_seed(after),
            format_duration(max(times)),
        )


def format_keywords(options):
    return ", ".join(f"`{name}={value!r}`" for name, value in options.items()) or "none"


@functools.partial(jax.jit, static_argnames="solver")
def relax_with_diffrax(net, u, x0, solver, rtol, dtmax, steady_tol):
    """Return the states and outputs once max |dx/dt| < `steady_tol`, with no stability check."""
    flow = net.bind_input(u)

    def compute_velocity(time, state, constant):
        return flow.replace_constant(constant).compute_velocity(state)

    def solve_pattern(start, constant):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(compute_velocity),
            solver(),
            0.0,
            jnp.inf,
            None,
            start,
            constant,
            stepsize_controller=diffrax.PIDController(rtol, rtol, dtmax=dtmax),
            event=diffrax.Event(diffrax.steady_state_event(0.0, steady_tol, norm=lambda x: abs(x).max())),
            adjoint=diffrax.ForwardMode(),  # a plain while loop, which compiles fastest
            max_steps=1000,
            throw=False,
        ).ys[-1]

    states = jax.vmap(solve_pattern)(x0, flow.constant)
    return states, net.apply_readout(states)


def time_diffrax(memory, cues, reference):
    """Return (seconds, settings, error) of the fastest run within MAX_ERROR, and of Tsit5 at 1e-8."""
    with use_float64():
        problem = jax.device_put((memory.network, *memory.inputs(cues)))

        def time_setting(solver, rtol, dtmax, steady_tol, max_error=MAX_ERROR):
            run = functools.partial(relax_with_diffrax, *problem, solver, rtol, dtmax, steady_tol)
            if (error := compute_state_error(run()[0], reference)) > max_error:
                return None
            return time_warm_calls(run, compiles=False)[0], f"{solver.__name__}, {rtol:g}, {dtmax:g}", error

        # Loosest first. Without dtmax, a loose solver oscillates about the equilibrium.
        settings_grid = [(rtol, 1.0, MAX_ERROR / 4) for rtol in (1e-2, 1e-3)]
        settings_grid += [(rtol, 0.5, MAX_ERROR / 20) for rtol in (1e-2, 1e-3, 1e-4, 1e-5)]
        tuned = [
            next(filter(None, (time_setting(solver, *setting) for setting in settings_grid)), None)
            for solver in (diffrax.Heun, diffrax.Bosh3, diffrax.Tsit5)
        ]
        return min(filter(None, tuned)), time_setting(diffrax.Tsit5, 1e-8, np.inf, MAX_ERROR / 4, np.inf)


def compute_state_error(states, reference):
    """Return the 99th percentile, over the cues, of the distance from the equilibrium."""
    return np.quantile(
        (np.abs(np.asarray(states) - reference) / np.maximum(np.abs(reference), 1)).max(axis=1), 0.99
    )


def benchmark_speed(directory):
    peers = "Diffrax, tuned", "solver, rtol, dtmax", "error", "ratio", "Tsit5 at 1e-8", "error", "ratio"
    title = f"Recall of {CUE_COUNT:,} cues against vmapped Diffrax, warm"
    print_header(title, "case", "keywords", "recall", "error", *peers)
    entries = [(RANDOM, {}), (DIGITS, {}), (FLIPPED, {}), (DEMO, {"hidden": 40, "damage": DEMO.damage})]
    for case, options in select_available_cases(entries, directory):
        memory, cues = store_case(case, 0, directory, **options)[1], case.generate_data(0, directory)[1]
        reference = memory.recall(cues, tol=1e-12).relaxation.x
        seconds, recall = time_warm_calls(functools.partial(memory.recall, cues))
        cells = format_duration(seconds), f"{compute_state_error(recall.relaxation.x, reference):.0e}"
        tuned, default = (
            [format_duration(peer), settings, f"{error:.0e}", f"{peer / seconds:.1f}×"]
            for peer, settings, error in time_diffrax(memory, cues, reference)
        )
        print_row(case, format_keywords(options), *cells, *tuned, default[0], *default[2:])
    print("\nAn error is the 99th percentile of the distance from recall at tol=1e-12.")


def benchmark_growth(directory):
    columns = (
        "images",
        "store",
        "peak",
        "store for fading",
        "peak",
        f"first recall of {CUE_COUNT:,}",
        "recalled",
    )
    print_header("MNIST, each in a new process, compilation included; cues have 20% flipped", *columns)
    with tempfile.TemporaryDirectory() as temporary_directory:
        file = str(Path(temporary_directory) / "case.npz")
        setup = f"import ctrnn, numpy; patterns, cues = numpy.load({file!r}).values()"
        for count in (100, 300, 1000):
            patterns, cues, expected = FLIPPED._replace(count=count).generate_data(0, directory)
            np.savez(file, patterns, cues)
            cells = []
            for damage in (None, FADED.damage):
                seconds, peak = time_in_new_process(
                    setup, f"ctrnn.store(patterns, damage={damage!r}, progress=False)"
                )
                cells += [format_duration(seconds), f"{peak:.0f} MB"]
            seconds = time_in_new_process(f"{setup}; memory = ctrnn.store(patterns)", "memory.recall(cues)")[
                0
            ]
            print_row(
                count,
                *cells,
                format_duration(seconds),
                format_percent(measure_recall_rate(ctrnn.store(patterns), cues, expected)),
            )


def main():
    functions = benchmark_rules, benchmark_training, benchmark_speed, benchmark_growth
    parts = {function.__name__.removeprefix("benchmark_"): function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", nargs="?", type=Path, help="the directory of mnist-5k.csv.gz")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    if arguments.directory and not (arguments.directory / "mnist-5k.csv.gz").is_file():
        parser.error(f"{arguments.directory} contains no mnist-5k.csv.gz")
    warnings.simplefilter("ignore", StorageWarning)  # an untrained network does not store every pattern
    for name in arguments.only:
        if arguments.directory or name != "growth":
            parts[name](arguments.directory)


if __name__ == "__main__":
    main()
