"""The equations in plain NumPy, and SciPy's solution of them."""

import itertools

import numpy as np
from scipy.integrate import solve_ivp

import ctrnn

TIMES = np.linspace(0, 4, 21)


def compute_velocity(net, x, u):
    if net.form == "rate":
        return (np.tanh(net.weights @ x + net.bias + u) - x) / net.tau
    return (net.weights @ np.tanh(x) + net.bias + u - x) / net.tau


def solve_reference(net, times, x0, u, jumps=()):
    """Return a tanh network's states. `u` is a constant, or a function, right-continuous at `jumps`."""
    edges = sorted({times[0], times[-1], *(jump for jump in jumps if times[0] < jump < times[-1])})
    states, state = np.empty((len(times), net.size)), x0
    for start, end in itertools.pairwise(edges):

        def compute_segment_velocity(t, x, last_time=np.nextafter(end, start)):  # noqa: B008
            return compute_velocity(net, x, u(min(t, last_time)) if callable(u) else u)

        run = solve_ivp(
            compute_segment_velocity, (start, end), state, "LSODA", rtol=1e-11, atol=1e-12, dense_output=True
        )
        inside = (times >= start) & (times <= end)
        if inside.any():
            states[inside] = run.sol(times[inside]).T
        state = run.y[:, -1]
    return states


def solve_reference_batch(net, times, x0, u):
    return np.array([solve_reference(net, times, start, drive) for start, drive in zip(x0, u, strict=True)])


def build_network(units=4, *, stiff=False, seed=0, **options):
    options = {"gain": 1.2, "tau": np.logspace(-4 if stiff else -0.3, 0, units), "bias": 0.1, **options}
    return ctrnn.Network.random(units, seed=seed, **options)


def build_batch(units=4, size=4, seed=1):
    """Return initial states and constant inputs."""
    return np.random.default_rng(seed).standard_normal((2, size, units))
