"""`discrete.fit` with its defaults on simulated logs of the kinds that plants produce, over many seeds.

    python -m benchmarks.industrial [--seeds 10] [--only drift loop step levels seasons stage extrapolation]

Each row gives the median and the range of one figure, whose true value is known from the simulated plant.
"""

import argparse
import itertools
import warnings

import numpy as np
from scipy.signal import lfilter

import discrete
from benchmarks import plants, timing


def compute_rmse(prediction, y):
    return np.sqrt(np.mean((prediction - y) ** 2))


def compute_coverage(interval, y):
    return np.mean((interval[0] <= y) & (y <= interval[1]))


def compute_step_response(model, u, y, row_count=101):
    """Compute the response to a step from the mean input, divided by the step size."""
    step, y0 = np.r_[np.zeros(100), np.full(row_count, 0.3)], np.full(20, y.mean())
    return (model.simulate(u.mean() + step, y0) - model.simulate(u.mean() + 0 * step, y0))[100:] / 0.3


def measure_drift(rng):
    u, y = plants.simulate_drifting_lag(rng, 2400)
    model = discrete.fit(u[:1200], y[:1200])
    yield "Random-walk disturbance: static gain (true 1)", compute_step_response(model, u, y)[-1]
    yield "  one-step RMSE over the true plant's", compute_rmse(model.predict(u, y)[1200:], y[1200:]) / 0.03
    u, y = u[1180:], y[1180:]
    yield "  free-run coverage of 95%", compute_coverage(model.interval(model.simulate(u, y[:20]), u=u), y)


def measure_loop(rng):
    cases = {"output drift": {}, "load drift": {"drift": 0, "load": 0.03}, "noisy sensor": {"noise": 0.05}}
    for name, options in cases.items():
        u, y = plants.simulate_control_loop(rng, plants.generate_steps(rng, 1200, -1, 1, 100, 100), **options)
        errors = compute_step_response(discrete.fit(u, y), u, y, 31) - (1 - 0.8 ** np.arange(31))
        yield f"PI control, {name}: largest error of the unit step response", np.abs(errors).max()


def measure_step(rng):
    for baseline_rows, dead_time in ((1, 0), (5, 12), (30, 0)):
        model = discrete.fit(*plants.simulate_single_step(rng, baseline_rows, dead_time))
        low, high = (
            model.simulate(np.r_[np.zeros(20), np.full(1500, u)], np.full(20, 21.0))[-1] for u in (0, 50)
        )
        yield f"One step in row {baseline_rows}, dead time {dead_time}: gain (true 0.7)", (high - low) / 50


def measure_levels(rng):
    levels = [
        [0, *rng.permutation([rng.uniform(40, 60), rng.uniform(80, 100)]), rng.uniform(0, 100)] for _ in "ab"
    ]
    u = np.c_[np.repeat(levels[0], [10, 190, 200, 200]), np.repeat(levels[1], [100, 200, 200, 100])]
    y = plants.simulate_twin_heaters(rng, u)
    model = discrete.fit(u[:400], y[:400])
    run = model.forecast(y[:400], 200, u)
    error = compute_rmse(run, y[400:])
    yield "Two heaters, two steps each: RMSE on new levels (°C)", error
    yield "  over the reported RMSE", error / compute_rmse(model.validation.rmse, 0)
    yield "  coverage of 95%", compute_coverage(model.interval(run, u=u[400:]), y[400:])


def measure_seasons(rng):
    for period in (24, 48, 52, 168):
        is_detected, ratios = [], []
        for kind, period_count in zip(
            ("peak", "sine", "trend", "walk"), rng.permutation([4, 6, 10, 20]), strict=True
        ):
            row_count = period_count * period
            y = plants.generate_seasonal_series(rng, period, row_count + 5 * period, kind)
            model = discrete.fit(None, y[:row_count])
            origins = range(row_count, len(y), period)
            forecasts = np.concatenate([model.forecast(y[:origin], period) for origin in origins])
            ratios.append(
                compute_rmse(forecasts, y[row_count:])
                / compute_rmse(y[row_count - period : -period], y[row_count:])
            )
            is_detected.append(model.period == period)
        yield f"Season of {period} rows: fraction of 4 series in which it is found", np.mean(is_detected)
        yield f"  their worst RMSE over that of repeating the last {period}", max(ratios)


def measure_stage(rng):
    model, (u, y) = discrete.fit(*plants.simulate_stage(rng)), plants.simulate_stage(rng, pulses=True)
    run = model.simulate(u, y[:50])
    states = itertools.accumulate(
        u[:-1], lambda x, force: plants.advance_stage(*x, force), initial=(0.0, 0.0)
    )
    yield "Stage with dry friction: RMSE of a 12,000-row free run (mm)", 1e3 * compute_rmse(run, y)
    yield (
        "  of the true equations, without the load (mm)",
        1e3 * compute_rmse(np.array(list(states))[:, 0], y),
    )
    yield "  coverage of 95% there", compute_coverage(model.interval(run, u=u), y)


def measure_extrapolation(rng):
    def simulate_valve(u):
        return lfilter([0, 0.2, 0.1], [1, -1.3, 0.6], np.tanh(u)) + 0.02 * rng.normal(size=len(u))

    u, u_test = (plants.generate_steps(rng, 600, -amplitude, amplitude, 4, 8) for amplitude in (1, 2))
    model, y = discrete.fit(u, simulate_valve(u)), simulate_valve(u_test)
    run = model.simulate(u_test, y[:20])
    yield (
        "Valve at twice the training range: coverage of 95%",
        compute_coverage(model.interval(run, u=u_test), y),
    )
    yield "  without u", compute_coverage(model.interval(run), y)


def main():
    sweeps = {
        name.removeprefix("measure_"): function
        for name, function in globals().items()
        if name.startswith("measure_")
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument(
        "--first-seed", type=int, default=100, help="the defaults were developed on lower ones"
    )
    parser.add_argument("--only", nargs="+", choices=sweeps, default=list(sweeps))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    timing.print_header(f"Industrial logs, {arguments.seeds} seeds", "figure", "median", "range")
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for name in arguments.only:
        for row in zip(*(list(sweeps[name](np.random.default_rng(seed))) for seed in seeds), strict=True):
            values = [value for _, value in row]
            timing.print_row(
                row[0][0].strip(), f"{np.median(values):.3g}", f"{min(values):.3g} to {max(values):.3g}"
            )


if __name__ == "__main__":
    main()
