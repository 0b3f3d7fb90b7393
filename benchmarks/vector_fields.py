"""Vector fields: `ctrnn.simulate` against LSODA and Diffrax at matched error, and against a built-in network.

The error is the largest difference from LSODA at a tolerance of 1e-12, over the saved states of the first
pattern, relative to each variable's largest magnitude. Every solver runs at the largest rtol, in half
decades, that meets 1e-5, with atol = rtol times that magnitude. LSODA runs through `odeint`, on NumPy code
with the analytic Jacobian, and its time is scaled to the batch. Diffrax is jitted and vmapped, with Kvaerno5
or Tsit5. Times are warm medians. Those of `simulate` include tracing the function, which has its own column.

Pass `peers` or `network` to run one table.
"""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from scipy.integrate import odeint

import ctrnn
from benchmarks.timing import format_duration, print_header, print_row, time_warm_calls

TARGET_ERROR, BATCH_SIZE, TIMING_SECONDS = 1e-5, 256, 0.3
KVAERNO5 = diffrax.Kvaerno5(root_finder=diffrax.with_stepsize_controller_tols(optimistix.Chord)())


@dataclasses.dataclass(eq=False)
class BenchmarkCase:
    name: str
    compute_velocity: Callable  # of x; returns a list, for NumPy and JAX alike
    compute_jacobian: Callable
    x0: list
    times: np.ndarray
    diffrax_solver: diffrax.AbstractSolver

    def __post_init__(self):
        self.system = ctrnn.VectorField(lambda x, u, parameters: self.compute_velocity(x), len(self.x0))
        self.starts = np.outer(np.linspace(1, 0.9, BATCH_SIZE), self.x0)
        self.scale = np.full(len(self.x0), 1e-6)
        self.reference = solve_with_lsoda(self, 1, 1e-12)[0]
        self.scale = abs(self.reference).max(axis=0)


def compute_robertson(x):
    first, second, third = 0.04 * x[0], 1e4 * x[1] * x[2], 3e7 * x[1] ** 2
    return [second - first, first - second - third, third]


def compute_robertson_jacobian(x):
    return [
        [-0.04, 1e4 * x[2], 1e4 * x[1]],
        [0.04, -1e4 * x[2] - 6e7 * x[1], -1e4 * x[1]],
        [0, 6e7 * x[1], 0],
    ]


def build_cases():
    robertson = compute_robertson, compute_robertson_jacobian
    van_der_pol = (
        lambda x: [x[1], 1000 * (1 - x[0] ** 2) * x[1] - x[0]],
        lambda x: [[0, 1], [-2000 * x[0] * x[1] - 1, 1000 * (1 - x[0] ** 2)]],
    )
    lorenz = (
        lambda x: [10 * (x[1] - x[0]), x[0] * (28 - x[2]) - x[1], x[0] * x[1] - 8 / 3 * x[2]],
        lambda x: [[-10, 10, 0], [28 - x[2], -1, -x[0]], [x[1], x[0], -8 / 3]],
    )
    yield BenchmarkCase("Robertson", *robertson, [1, 0, 0], np.append(0, np.logspace(-5, 5, 100)), KVAERNO5)
    yield BenchmarkCase("van der Pol", *van_der_pol, [2, 0], np.linspace(0, 3000, 101), KVAERNO5)
    yield BenchmarkCase("Lorenz", *lorenz, [1, 1, 1], np.linspace(0, 10, 101), diffrax.Tsit5())


def solve_with_ctrnn(case, batch_size, rtol):
    return ctrnn.simulate(
        case.system, case.times, x0=case.starts[:batch_size], rtol=rtol, atol=rtol * case.scale
    ).x


def solve_with_lsoda(case, batch_size, rtol):
    options = {
        "Dfun": lambda x, t: case.compute_jacobian(x),
        "rtol": rtol,
        "atol": rtol * case.scale,
        "mxstep": 10**6,
    }
    return [
        odeint(lambda x, t: case.compute_velocity(x), start, case.times, **options)
        for start in case.starts[:batch_size]
    ]


def solve_with_diffrax(case, batch_size, rtol):
    with jax.enable_x64(True):
        return solve_diffrax_batch(case, case.starts[:batch_size], rtol)


@functools.partial(jax.jit, static_argnums=0)
def solve_diffrax_batch(case, starts, rtol):
    def solve_pattern(start):
        # The variables are scaled, since Diffrax's root finders take a scalar atol.
        term = diffrax.ODETerm(lambda t, x, _: jnp.array(case.compute_velocity(x * case.scale)) / case.scale)
        solution = diffrax.diffeqsolve(
            term,
            case.diffrax_solver,
            0.0,
            case.times[-1],
            None,
            start / case.scale,
            saveat=diffrax.SaveAt(ts=case.times),
            stepsize_controller=diffrax.PIDController(rtol=rtol, atol=rtol),
            adjoint=diffrax.ForwardMode(),  # selects a plain while loop
            max_steps=100_000,
            throw=False,
        )
        return solution.ys * case.scale

    return jax.vmap(solve_pattern)(starts) if len(starts) > 1 else solve_pattern(starts[0])[None]


def time_at_matched_error(solve, case, batch_sizes):
    """Return the seconds for each batch size at the largest rtol that meets the target, or infinity."""
    for rtol in 10 ** -np.arange(3, 12.5, 0.5):
        if (abs(np.asarray(solve(case, 1, rtol))[0] - case.reference) / case.scale).max() <= TARGET_ERROR:
            return [
                time_warm_calls(functools.partial(solve, case, size, rtol), TIMING_SECONDS)[0]
                for size in batch_sizes
            ]
    return [math.inf] * len(batch_sizes)


def print_peer_table():
    columns = "system", "batch", "simulate", "of which tracing", "LSODA", "Diffrax", "gain"
    print_header(f"Vector fields at error {TARGET_ERROR:g}", *columns)
    batch_sizes = 1, BATCH_SIZE
    for case in build_cases():
        with jax.enable_x64(True):
            tracing_seconds = time_warm_calls(case.system.bind_input, TIMING_SECONDS)[0]
        (lsoda_seconds,) = time_at_matched_error(solve_with_lsoda, case, [1])
        timings = (
            time_at_matched_error(solve, case, batch_sizes)
            for solve in (solve_with_ctrnn, solve_with_diffrax)
        )
        for batch_size, seconds, diffrax_seconds in zip(batch_sizes, *timings, strict=True):
            peer_seconds = lsoda_seconds * batch_size, diffrax_seconds
            cells = map(format_duration, (seconds, tracing_seconds, *peer_seconds))
            print_row(case.name, batch_size, *cells, f"{min(peer_seconds) / seconds:.1f}×")


def compute_network_velocity(x, u, parameters):
    weights, tau = parameters
    return (jnp.tanh(weights @ x + u) - x) / tau


def print_network_table():
    columns = "units", "tau", "batch", "Network", "VectorField", "ratio", "largest difference"
    print_header("A network written as a vector field, at rtol = atol = 1e-6", *columns)
    times = np.linspace(0, 10, 101)
    for unit_count, is_stiff in [(16, False), (16, True), (256, False), (256, True)]:
        net = ctrnn.Network.random(unit_count, gain=1.2, tau=np.logspace(-4 * is_stiff, 0, unit_count))
        field = ctrnn.VectorField(
            compute_network_velocity, unit_count, input_size=unit_count, parameters=(net.weights, net.tau)
        )
        for batch_size in (1, 64):
            x0, u = np.random.default_rng(1).standard_normal((2, batch_size, unit_count))
            (net_seconds, expected), (field_seconds, result) = (
                time_warm_calls(
                    functools.partial(ctrnn.simulate, system, times, x0=x0, u=u, atol=1e-6), TIMING_SECONDS
                )
                for system in (net, field)
            )
            cells = (
                format_duration(net_seconds),
                format_duration(field_seconds),
                f"{field_seconds / net_seconds:.1f}×",
            )
            print_row(
                unit_count,
                "1e-4 to 1" if is_stiff else "1",
                batch_size,
                *cells,
                f"{abs(result.x - expected.x).max():.0e}",
            )


if __name__ == "__main__":
    tables = {"peers": print_peer_table, "network": print_network_table}
    for table in sys.argv[1:] or tables:
        tables[table]()
