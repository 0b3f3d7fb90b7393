"""The explicit Euler discretisation of a continuous network, as an LDDN.

With h = dt / tau:

    rate form         f(t) = act(W x(t-1) + b + u(t))     x(t) = (1 - h) x(t-1) + h f(t)
    activation form   f(t) = act(x(t-1))                  x(t) = (1 - h) x(t-1) + h (W f(t) + b + u(t))
"""

from typing import Any

import numpy as np

from ctrnn.core.validation import validate_number
from ctrnn.systems import network as continuous
from discrete.network import Layer, Network


def euler(continuous_net: continuous.Network, dt: float) -> Network:
    """Discretise a `ctrnn.Network` by the explicit Euler method.

    Row k of a simulation is the state at time (k + 1) · dt, computed with u(k · dt). Pass x0 as
    `state({"x": x0[None]})`. A stable equilibrium stays stable for dt below
    `ctrnn.stability(...).max_euler_step`.

    Args:
        continuous_net: The network, in either form.
        dt: The step size, positive.

    Returns:
        An LDDN with the input "u", the state in the layer "x" and the output in the layer "y".

    Raises:
        ValueError: If `continuous_net` is not a `ctrnn.Network`, or `dt` is not positive.
    """
    net = continuous.validate_network(continuous_net)
    identity, h = np.eye(net.size), validate_number("dt", dt, greater_than=0) / net.tau
    is_rate_form, input_matrix = net.form == "rate", net.project_input(np.eye(net.input_size)).T
    layers = {
        "f": Layer(net.size, net.activation, is_rate_form),
        "x": Layer(net.size, "linear", not is_rate_form),
    }
    taps: dict[tuple[str, str, int], Any] = {("x", "x", 1): identity * (1 - h)}
    if is_rate_form:
        taps |= {("x", "f", 1): net.weights, ("u", "f", 0): input_matrix, ("f", "x", 0): identity * h}
        biases, readout_layer = {"f": net.bias}, "x"
    else:
        taps |= {
            ("x", "f", 1): identity,
            ("u", "x", 0): h[:, None] * input_matrix,
            ("f", "x", 0): h[:, None] * net.weights,
        }
        biases, readout_layer = {"x": h * net.bias}, "rates"
        layers["rates"] = Layer(net.size, net.activation, bias=False)  # "f" is a step behind the state
        taps["x", "rates", 0] = identity
    layers["y"] = Layer(net.output_size, "linear", bias=False)
    taps[readout_layer, "y", 0] = net.apply_readout(identity).T
    taps = {key: matrix for key, matrix in taps.items() if matrix.size}  # a network may have no input units
    return Network(
        {"u": net.input_size} if net.input_size else {},
        layers,
        {(source, target): [delay] for source, target, delay in taps},
        ["y"],
        weights={(source, target): matrix[None] for (source, target, _), matrix in taps.items()},
        biases=biases,
    )
