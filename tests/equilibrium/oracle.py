"""The network's equation in plain NumPy, integrated by SciPy."""

import json
from pathlib import Path

import numpy as np
from scipy.integrate import solve_ivp
from scipy.special import expit

import ctrnn

FUNCTIONS = {
    "tanh": np.tanh,
    "logistic": expit,
    "relu": lambda a: np.maximum(a, 0),
    "softplus": lambda a: np.logaddexp(a, 0),
    "linear": lambda a: a,
}
HARD_CASES = {
    case["name"]: case for case in json.loads(Path(__file__).with_name("hard_cases.json").read_text())
}


def build_network(case):
    keys = ("bias", "tau", "activation", "form")
    return ctrnn.Network(case["weights"], **{key: case[key] for key in keys})


def compute_residual(net, x, u=0.0):
    """Return tau dx/dt of a network in which every unit takes input."""
    f = FUNCTIONS[net.activation]
    if net.form == "rate":
        return f(x @ net.weights.T + net.bias + u) - x
    return f(x) @ net.weights.T + net.bias + u - x


def integrate_flow(net, x0, u=0.0, time=100, method="Radau"):
    """Return the state that the flow from x0 reaches after `time` times the longest tau."""
    span = (0, time * net.tau.max())
    run = solve_ivp(
        lambda _, x: compute_residual(net, x, u) / net.tau, span, x0, method, rtol=1e-9, atol=1e-11
    )
    return run.y[:, -1]
