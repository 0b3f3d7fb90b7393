"""Equilibrium gradients: `ctrnn.gradient` with its stability test, against peers that have none.

Networks have tanh units in the rate form and weights 1.2·N(0, 1/N). Inputs and targets are N(0, 1). Stiff
networks have tau spread evenly in log from 1e-4 to 1. The error is that of the weights' gradient, relative in
the Frobenius norm to one from a converged iteration and a factorisation. Each peer runs at its fastest
setting with an error of at most 1e-6. Times are warm medians.

- Diffrax is jitted and vmapped, with a steady-state event and ImplicitAdjoint, which factorises L (it refuses
  GMRES). It gets the better of Tsit5 and Dopri8. "Diffrax, capped" is Heun's method with a tolerance of 1e-2
  and a step of at most tau, which makes it a damped iteration with little control of the basin.
- SciPy's solvers and CVODE get analytic Jacobians, run to a fixed time at the loosest tolerance that
  suffices, and factorise L for the adjoint. They take one pattern at a time, so their time on two is
  scaled to the batch.
- "Bare" is the jitted iteration x += α·residual, forward and adjoint, with the best α of three.

Above 32 units Diffrax's time is scaled from at most 64 patterns, and from 16 at 1024 units.
Pass `smooth`, `stiff`, `field` or `first` to run one table.
"""

import functools
import itertools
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

TARGET = 1e-6
RESIDUAL = 1e-8  # at which the peers stop: the default tol of `gradient`


class Case:
    def __init__(self, units, stiff=False):
        self.net = ctrnn.Network.random(units, gain=1.2, tau=np.logspace(-4, 0, units) if stiff else 1.0)
        self.u, self.y = np.random.default_rng(1).standard_normal((2, 256, units))
        self.reference = functools.cache(self._compute_reference)

    def _compute_reference(self, size):
        x = np.zeros((size, self.net.size))
        while abs(residual := np.tanh(x @ self.net.weights.T + self.u[:size]) - x).max() > 1e-13:
            x += 0.7 * residual
        return self.compute_gradient(x)

    def compute_gradient(self, states):
        weights, deltas = self.net.weights, []
        for x, y in zip(states, self.y, strict=False):
            slopes = 1 - x**2
            deltas.append(slopes * np.linalg.solve(np.eye(len(x)) - weights.T * slopes, y - x))
        return -np.array(deltas).T @ states / len(states)

    def compute_error(self, gradient, size):
        reference = self.reference(size)
        return np.linalg.norm(gradient - reference) / np.linalg.norm(reference)

    def time_fastest(self, variants, size):
        """Return the time and error of the fastest of the functions of (case, size) that meets the target."""
        trials = [
            (time_warm_calls(functools.partial(run, self, size), 0, run.compiles), run) for run in variants
        ]
        accurate = [
            (time, run) for (time, result), run in trials if self.compute_error(result, size) <= TARGET
        ]
        if not accurate:
            return math.inf, math.nan
        run = min(accurate, key=lambda pair: pair[0])[1]
        seconds, result = time_warm_calls(functools.partial(run, self, size), 0.3, compiles=False)
        return seconds, self.compute_error(result, size)


def bind_variant(function, *settings, compiles=True):
    run = functools.partial(function, *settings)
    run.compiles = compiles
    return run


@functools.partial(jax.jit, static_argnums=0)
def compute_diffrax_gradient(solver, weights, tau, u, y, tolerance, max_step):
    def velocity(t, x, parameters):
        return (jnp.tanh(parameters[0] @ x + parameters[1]) - x) / parameters[2]

    def is_stationary(t, y, args, **_):
        return abs(args[2] * velocity(t, y, args)).max() < RESIDUAL

    def loss(weights, u, y):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(velocity),
            solver,
            0.0,
            jnp.inf,
            None,
            jnp.zeros_like(u),
            (weights, u, tau),
            stepsize_controller=diffrax.PIDController(tolerance, tolerance, dtmax=max_step),
            event=diffrax.Event(is_stationary),
            adjoint=diffrax.ImplicitAdjoint(),
            max_steps=1000,
            throw=False,
        )
        return ((solution.ys[0] - y) ** 2).sum() / 2

    return jax.grad(lambda weights: jax.vmap(loss, (None, 0, 0))(weights, u, y).mean())(weights)


def run_diffrax(solver, tolerance, max_step, case, size):
    arrays = case.net.weights, case.net.tau, case.u[:size], case.y[:size]
    with jax.enable_x64(True):
        return np.asarray(compute_diffrax_gradient(solver, *arrays, tolerance, max_step))


@jax.jit
def compute_bare_gradient(weights, u, y, damping):
    def iterate(residual):
        def step(carry):
            change = residual(carry[0])
            return carry[0] + damping * change, abs(change).max(), carry[2] + 1

        return jax.lax.while_loop(lambda c: (c[1] > RESIDUAL) & (c[2] < 2000), step, (0 * u, 1.0, 0))[0]

    x = iterate(lambda x: jnp.tanh(x @ weights.T + u) - x)
    v = iterate(lambda v: ((1 - x**2) * v) @ weights + y - x - v)
    return -((1 - x**2) * v).T @ x / len(x)


def run_bare(damping, case, size):
    with jax.enable_x64(True):
        return np.asarray(compute_bare_gradient(case.net.weights, case.u[:size], case.y[:size], damping))


def run_serial(solve, tolerance, end, case, size):
    return case.compute_gradient(
        solve(case.net, 0 * case.u[:size], case.u[:size], [0, end], tolerance)[:, -1]
    )


def time_serial_peer(case, solves, size):
    """Return the time and error at the loosest tolerance and shortest run that meet the target."""
    best = (math.inf, math.nan)
    for solve in solves:
        for tolerance, end in itertools.product((1e-2, 1e-4, 1e-6, 1e-8), (60, 1000)):
            seconds, error = case.time_fastest(
                [bind_variant(run_serial, solve, tolerance, end, compiles=False)], 2
            )
            if seconds < math.inf:
                best = min(best, (seconds * size / 2, error))
                break
    return best


def time_product(case, size):
    seconds, result = time_warm_calls(lambda: ctrnn.gradient(case.net, case.u[:size], case.y[:size]))
    return seconds, case.compute_error(result.weights, size)


def format_cell(seconds, error):
    return f"{format_duration(seconds)} ({error:.0e})" if seconds < math.inf else "fails"


def scale_timing(timing, factor):
    return timing[0] * factor, timing[1]


def print_smooth_table():
    columns = "gradient", "Diffrax", "LSODA", "gain", "Diffrax, capped", "gain", "bare", "gain"
    print_header("Equilibrium gradients, time (error)", "units", "patterns", *columns)
    for units, sizes in [(32, (1, 16, 256)), (256, (1, 16, 256)), (1024, (1, 16, 256))]:
        case = Case(units)
        lsoda = time_serial_peer(case, SERIAL_PEERS["LSODA"], 1)

        @functools.cache
        def time_diffrax(size, case=case):
            adaptive = itertools.product([diffrax.Tsit5(), diffrax.Dopri8()], [1e-8, 1e-9], [math.inf])
            capped = itertools.product([diffrax.Heun()], [1e-2], [0.7, 1.0])
            return [
                case.time_fastest([bind_variant(run_diffrax, *s) for s in each], size)
                for each in (adaptive, capped)
            ]

        for size in sizes:
            sample = min(size, {32: 256, 256: 64, 1024: 16}[units])
            adaptive, capped = (scale_timing(timing, size / sample) for timing in time_diffrax(sample))
            damped = case.time_fastest(
                [bind_variant(run_bare, damping) for damping in (0.5, 0.75, 1.0)], size
            )
            product, loop = time_product(case, size), scale_timing(lsoda, size)
            gains = [f"{peer[0] / product[0]:.1f}×" for peer in (min(adaptive, loop), capped, damped)]
            cells = [
                format_cell(*product),
                format_cell(*adaptive),
                format_cell(*loop),
                gains[0],
                format_cell(*capped),
                gains[1],
                format_cell(*damped),
            ]
            print_row(units, size, *cells, gains[2])


def print_stiff_table():
    peers = SERIAL_PEERS
    print_header(
        "Stiff equilibrium gradients, time (error)",
        "units",
        "patterns",
        "gradient",
        *peers,
        "Diffrax",
        "gain",
    )
    kvaerno = diffrax.Kvaerno5(root_finder=diffrax.with_stepsize_controller_tols(optimistix.Chord)())
    for units, size in [(64, 32), (128, 16), (256, 16)]:
        case = Case(units, stiff=True)
        timings = [time_serial_peer(case, solves, size) for solves in peers.values()]
        variants = [bind_variant(run_diffrax, kvaerno, tolerance, math.inf) for tolerance in (1e-2, 1e-4)]
        timings.append(scale_timing(case.time_fastest(variants, 4), size / 4))
        product = time_product(case, size)
        print_row(
            units,
            size,
            format_cell(*product),
            *(format_cell(*each) for each in timings),
            f"{min(timings)[0] / product[0]:.1f}×",
        )


def evaluate_network_field(x, u, weights):
    return jnp.tanh(weights @ x + u) - x


def print_field_table():
    print_header(
        "A Network written as a VectorField", "units", "patterns", "call", "Network", "VectorField", "ratio"
    )
    for units, size in [(32, 16), (256, 64), (1024, 64)]:
        case = Case(units)
        field = ctrnn.VectorField(
            evaluate_network_field, units, input_size=units, parameters=case.net.weights
        )
        u, y = case.u[:size], case.y[:size]
        for function, arguments in (ctrnn.relax, {"u": u}), (ctrnn.gradient, {"u": u, "y": y}):
            times = [
                time_warm_calls(functools.partial(function, system, **arguments))[0]
                for system in (case.net, field)
            ]
            print_row(
                units, size, function.__name__, *map(format_duration, times), f"{times[1] / times[0]:.1f}×"
            )


def print_first_call_table():
    print_header(
        "First call of gradient, and the process's peak memory", "units", "patterns", "time", "memory"
    )
    for units, size in [(32, 16), (256, 64), (4096, 256)]:
        setup = f"""
import ctrnn, numpy as np
net = ctrnn.Network.random({units}, gain=1.2)
u, y = np.random.default_rng(1).standard_normal((2, {size}, {units}))
"""
        seconds, megabytes = time_in_new_process(setup, "ctrnn.gradient(net, u, y)")
        print_row(units, size, format_duration(seconds), f"{megabytes:.0f} MB")


if __name__ == "__main__":
    tables = {
        "smooth": print_smooth_table,
        "stiff": print_stiff_table,
        "field": print_field_table,
        "first": print_first_call_table,
    }
    for table in sys.argv[1:] or tables:
        tables[table]()
