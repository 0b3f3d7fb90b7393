"""The stiff solvers of SciPy and SUNDIALS on a tanh network in the rate form, with analytic Jacobians.

Each is `solve(net, starts, inputs, times, tolerance)`, solves one pattern at a time and returns (K, T, N).
"""

import functools

import numpy as np
from scipy.integrate import odeint, solve_ivp
from sksundae.cvode import CVODE


def solve_sequentially(solve, net, starts, inputs, times, tolerance):
    """Call `solve(compute_velocity, compute_jacobian, start, times, tolerance)` for each pattern."""
    weights, rate = np.array(net.weights), 1 / net.tau

    def solve_pattern(start, constant):
        def compute_velocity(t, x):
            return (np.tanh(weights @ x + constant) - x) * rate

        def compute_jacobian(t, x):
            matrix = (rate * (1 - np.tanh(weights @ x + constant) ** 2))[:, None] * weights
            matrix.flat[:: len(x) + 1] -= rate
            return matrix

        return solve(compute_velocity, compute_jacobian, start, np.asarray(times, float), tolerance)

    return np.array([solve_pattern(start, u + net.bias) for start, u in zip(starts, inputs, strict=True)])


def solve_with_lsoda(compute_velocity, compute_jacobian, start, times, tolerance):
    # Unlike solve_ivp, odeint runs its loop over steps in compiled code.
    options = {"rtol": tolerance, "atol": tolerance, "mxstep": 10**6, "tfirst": True}
    return odeint(compute_velocity, start, times, Dfun=compute_jacobian, **options)


def solve_with_solve_ivp(method, compute_velocity, compute_jacobian, start, times, tolerance):
    options = {"t_eval": times, "jac": compute_jacobian, "rtol": tolerance, "atol": tolerance}
    return solve_ivp(compute_velocity, times[[0, -1]], start, method, **options).y.T


def solve_with_cvode(linear_solver, compute_velocity, compute_jacobian, start, times, tolerance):
    def fill_velocity(t, x, out):
        out[:] = compute_velocity(t, x)

    def fill_jacobian(t, x, velocity, out):
        out[:] = compute_jacobian(t, x)

    options = {"rtol": tolerance, "atol": tolerance, "max_num_steps": 10**6, "linsolver": linear_solver}
    states = CVODE(fill_velocity, jacfn=fill_jacobian, **options).solve(times, start).y
    return states[[0, -1]] if len(times) == 2 else states  # given two times, it returns every step


def _build_peer(solve, *options):
    return functools.partial(solve_sequentially, functools.partial(solve, *options))


# The variants of each peer. The fastest is reported.
SERIAL_PEERS = {
    "LSODA": [_build_peer(solve_with_lsoda)],
    "BDF": [_build_peer(solve_with_solve_ivp, "BDF")],
    "Radau": [_build_peer(solve_with_solve_ivp, "Radau")],
    "CVODE": [_build_peer(solve_with_cvode, "dense"), _build_peer(solve_with_cvode, "lapackdense")],
}
