"""Trajectories: `ctrnn.simulate` with its default solver against SciPy, CVODE and Diffrax, at matched error.

Networks have tanh units in the rate form and weights 1.2·N(0, 1/N). Inputs and starts are N(0, 1), and the
state is saved at 101 times from 0 to 10. Stiff networks have tau spread evenly in log from 1e-4 to 1.

The error is the largest difference, over all saved states of the first four patterns, from LSODA at a
tolerance of 1e-13. Every solver, `simulate` too, runs at the largest rtol = atol, in half decades, that
meets the target. SciPy and CVODE get NumPy right-hand sides and analytic Jacobians, and CVODE the better of
its two dense linear solvers. They take one pattern at a time, so their time on those four is scaled to the
batch. Diffrax is jitted and vmapped, with Kvaerno5 or Tsit5. Kvaerno5 factorises a matrix for each pattern,
so it is scaled from four patterns too, except at 16 units. Times are warm medians.

Pass `stiff`, `smooth` or `first` to run one table.
"""

import functools
import math
import sys

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix

import ctrnn
from benchmarks.peers import SERIAL_PEERS
from benchmarks.timing import format_duration, print_header, print_row, time_in_new_process, time_warm_calls

TIMES = np.linspace(0, 10, 101)
REFERENCE_PATTERN_COUNT = 4


class BenchmarkCase:
    """A network, a batch of initial states and inputs, and the reference for the first patterns."""

    def __init__(self, unit_count, stiff):
        self.net = ctrnn.Network.random(
            unit_count, gain=1.2, tau=np.logspace(-4, 0, unit_count) if stiff else 1.0
        )
        self.x0, self.u = np.random.default_rng(1).standard_normal((2, 64, unit_count))
        self.reference = SERIAL_SOLVERS["LSODA"][0](self, REFERENCE_PATTERN_COUNT, 1e-13)

    def compute_error(self, states):
        count = min(len(states), REFERENCE_PATTERN_COUNT)
        return float(np.abs(np.asarray(states)[:count] - self.reference[:count]).max())


def solve_with_ctrnn(case, batch_size, tolerance):
    starts, inputs = case.x0[:batch_size], case.u[:batch_size]
    return ctrnn.simulate(case.net, TIMES, x0=starts, u=inputs, rtol=tolerance, atol=tolerance).x


def solve_with_serial_peer(peer, case, batch_size, tolerance):
    return peer(case.net, case.x0[:batch_size], case.u[:batch_size], TIMES, tolerance)


@functools.partial(jax.jit, static_argnums=0)
def solve_diffrax_batch(solver, weights, tau, starts, inputs, tolerance):
    term = diffrax.ODETerm(lambda t, x, u: (jnp.tanh(weights @ x + u) - x) / tau)

    def solve(start, u):
        controller = diffrax.PIDController(rtol=tolerance, atol=tolerance)
        options = {"saveat": diffrax.SaveAt(ts=TIMES), "stepsize_controller": controller, "max_steps": None}
        adjoint = diffrax.ForwardMode()  # selects a plain while loop
        return diffrax.diffeqsolve(term, solver, 0.0, 10.0, None, start, u, adjoint=adjoint, **options).ys

    return jax.vmap(solve)(starts, inputs)


def solve_with_diffrax(solver, case, batch_size, tolerance):
    with jax.enable_x64(True):
        return solve_diffrax_batch(
            solver, case.net.weights, case.net.tau, case.x0[:batch_size], case.u[:batch_size], tolerance
        )


SERIAL_SOLVERS = {
    name: [functools.partial(solve_with_serial_peer, peer) for peer in peers]
    for name, peers in SERIAL_PEERS.items()
}
# Of Diffrax's root finders, the plain chord method is the fastest for Kvaerno5.
_CHORD = diffrax.with_stepsize_controller_tols(optimistix.Chord)()
KVAERNO = functools.partial(solve_with_diffrax, diffrax.Kvaerno5(root_finder=_CHORD))
TSIT5 = functools.partial(solve_with_diffrax, diffrax.Tsit5())


def time_at_matched_error(solver, case, batch_size, target, budget=0.15):
    """Return the seconds and the error at the largest tolerance that meets `target`, or infinity."""
    compute_error = functools.cache(
        lambda half_decades: case.compute_error(solver(case, batch_size, 10 ** (half_decades / 2)))
    )
    half_decades = round(2 * math.log10(target))
    half_decades += int(np.clip(np.nan_to_num(2 * math.log10(target / compute_error(half_decades))), -4, 4))
    while (
        compute_error(half_decades) <= target
        and half_decades < -2
        and compute_error(half_decades + 1) <= target
    ):
        half_decades += 1
    while not compute_error(half_decades) <= target:
        half_decades -= 1
        if half_decades < -26:
            return math.inf, math.nan
    return time_warm_calls(
        lambda: solver(case, batch_size, 10 ** (half_decades / 2)), budget, compiles=False
    )[0], compute_error(half_decades)


def print_stiff_table():
    names = [*SERIAL_SOLVERS, "Diffrax"]
    print_header("Stiff trajectories", "units", "error", "batch", "simulate", "its error", *names, "gain")
    for unit_count in (4, 16, 64, 256):
        case = BenchmarkCase(unit_count, stiff=True)
        for target in (1e-6, 1e-3, 1e-9):
            # At 256 units the slowest peers take a minute in total, so they run only at an error of 1e-6.
            skipped = {"BDF", "Radau", "Diffrax"} if unit_count == 256 and target != 1e-6 else set()
            skipped |= {"Diffrax"} if unit_count in (4, 256) else set()
            seconds_per_pattern = {
                name: min(
                    time_at_matched_error(variant, case, REFERENCE_PATTERN_COUNT, target)[0]
                    for variant in variants
                )
                / REFERENCE_PATTERN_COUNT
                for name, variants in {**SERIAL_SOLVERS, "Diffrax": [KVAERNO]}.items()
                if name not in skipped
            }
            for batch_size in (1, 4, 64):
                peers = {name: seconds * batch_size for name, seconds in seconds_per_pattern.items()}
                if unit_count == 16 and batch_size == 64:
                    peers["Diffrax"] = time_at_matched_error(KVAERNO, case, batch_size, target)[0]
                seconds, error = time_at_matched_error(solve_with_ctrnn, case, batch_size, target)
                cells = [format_duration(peers[name]) if name in peers else "not run" for name in names]
                gain = f"{min(peers.values()) / seconds:.1f}×"
                print_row(
                    unit_count,
                    f"{target:g}",
                    batch_size,
                    format_duration(seconds),
                    f"{error:.1e}",
                    *cells,
                    gain,
                )


def print_nonstiff_table():
    columns = "units", "batch", "simulate", "its error", "Diffrax Tsit5", "its error", "gain"
    print_header("Non-stiff trajectories at error 1e-6", *columns)
    for unit_count in (16, 64, 256):
        case = BenchmarkCase(unit_count, stiff=False)
        for batch_size in (4, 64):
            (seconds, error), (peer, peer_error) = (
                time_at_matched_error(run, case, batch_size, 1e-6, 0.3) for run in (solve_with_ctrnn, TSIT5)
            )
            cells = format_duration(seconds), f"{error:.1e}", format_duration(peer), f"{peer_error:.1e}"
            print_row(unit_count, batch_size, *cells, f"{peer / seconds:.1f}×")


def print_first_call_table():
    print_header("First call of simulate, 16 patterns", "units", "tau", "time", "peak memory")
    for unit_count, tau in [(64, "1.0"), (16, "np.logspace(-4, 0, 16)"), (64, "np.logspace(-4, 0, 64)")]:
        setup = (
            f"import ctrnn, jax, numpy as np; net = ctrnn.Network.random({unit_count}, gain=1.2, tau={tau})"
        )
        seconds, megabytes = time_in_new_process(
            setup, f"ctrnn.simulate(net, np.arange(11), x0=np.ones((16, {unit_count})))"
        )
        print_row(
            unit_count, "1" if tau == "1.0" else "1e-4 to 1", format_duration(seconds), f"{megabytes:.0f} MB"
        )


if __name__ == "__main__":
    tables = {"stiff": print_stiff_table, "smooth": print_nonstiff_table, "first": print_first_call_table}
    for table in sys.argv[1:] or tables:
        tables[table]()
