"""The Euler discretisation against the continuous network, in both forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.optimize import fsolve

import ctrnn
import discrete

W = np.array([[0.2, -1.1, 0.3], [0.9, 0.1, -0.4], [0.5, 0.6, -0.3]])
BIAS, TAU, U, X0 = (
    np.array([0.1, -0.2, 0.3]),
    np.array([1, 0.5, 2]),
    np.array([0.4]),
    np.array([0.5, -0.5, 0]),
)
DRIVE = BIAS + np.array([U[0], 0, 0])
STEPS = 1024


@pytest.fixture(params=["rate", "activation"])
def net(request):
    return ctrnn.Network(W, bias=BIAS, tau=TAU, form=request.param, inputs=[0], outputs=[2, 1])


def compute_velocity(x, net):
    return (-x + (np.tanh(W @ x + DRIVE) if net.form == "rate" else W @ np.tanh(x) + DRIVE)) / TAU


def find_equilibrium(net):
    return fsolve(compute_velocity, X0, args=(net,), xtol=1e-13)


def simulate_euler(net, dt, x0, steps=STEPS):
    lddn = discrete.euler(net, dt)
    return discrete.simulate(lddn, np.tile(U, (steps, 1)), state=lddn.state({"x": x0[None]}))


def test_euler_trajectory_converges_at_first_order(net):
    exact = solve_ivp(lambda _, x: compute_velocity(x, net), (0, 2), X0, rtol=1e-11, atol=1e-12).y[:, -1]
    errors = [
        np.abs(simulate_euler(net, 2 / steps, X0).layers["x"][steps - 1] - exact).max()
        for steps in (200, 400, 800)
    ]
    assert_allclose(-np.diff(np.log2(errors)), 1, atol=0.02)


def test_euler_first_row_is_state_after_one_step(net):
    result = simulate_euler(net, 0.1, X0)
    x = result.layers["x"]
    assert_allclose(x[0], X0 + 0.1 * compute_velocity(X0, net))
    assert_allclose(result.outputs, (x if net.form == "rate" else np.tanh(x))[:, [2, 1]])


@pytest.mark.parametrize("dt", [0.01, 0.5, 7.0])
def test_euler_preserves_equilibria_for_any_dt(net, dt):
    assert_allclose(
        simulate_euler(net, dt, find_equilibrium(net), 2).layers["x"], [find_equilibrium(net)] * 2, atol=1e-9
    )


def test_euler_loses_stability_at_max_euler_step(net):
    x = find_equilibrium(net)
    slopes = 1 - np.tanh(W @ x + DRIVE if net.form == "rate" else x) ** 2
    eigenvalues = np.linalg.eigvals((np.eye(3) - slopes[:, None] * W) / TAU[:, None])
    max_step = (2 * eigenvalues.real / np.abs(eigenvalues) ** 2).min()
    assert ctrnn.stability(net, x, u=U).max_euler_step == pytest.approx(max_step)
    below, above = (
        np.abs(simulate_euler(net, fraction * max_step, x + 1e-6).layers["x"][-1] - x).max()
        for fraction in (0.995, 1.005)
    )
    assert below < 1e-7
    assert above > 1e-5


@pytest.mark.parametrize("method", ["bptt", "rtrl"])
def test_euler_gradient_converges_to_equilibrium_gradient(net, method):
    u, y, dt = np.array([[0.4], [-0.7]]), np.array([[0.3, -0.2], [0.1, 0.5]]), 0.2
    almeida, lddn, errors = ctrnn.gradient(net, u, y, tol=1e-12), discrete.euler(net, dt), []
    # In the activation form the LDDN's weights are the continuous ones times dt / tau.
    key, h = (("x", "f"), np.ones(3)) if net.form == "rate" else (("f", "x"), dt / TAU)
    for steps in (10, 60, 400):
        targets = np.full((2, 400, 2), np.nan)
        targets[:, steps - 1] = y
        actual = discrete.gradient(lddn, np.repeat(u[:, None], 400, axis=1), targets, method=method)
        errors.append(np.abs(h[:, None] * actual.weights[key][0] / (2 * len(u)) - almeida.weights).max())
    assert errors[0] > 10 * errors[1] > 100 * errors[2]
    assert errors[2] < 1e-9
    assert_allclose(h * actual.biases[key[1]] / (2 * len(u)), almeida.bias, atol=1e-9)


def test_euler_applies_input_weights_and_readout():
    input_weights, readout = np.arange(6.0).reshape(3, 2) / 5, np.array([[1.0, -2, 3]])
    lddn = discrete.euler(ctrnn.Network(W, input_weights=input_weights, readout=readout), 0.1)
    assert_allclose(
        discrete.simulate(lddn, [[1, -1]]).outputs[0], readout @ (0.1 * np.tanh(input_weights @ [1, -1]))
    )
    with pytest.raises(ValueError, match="dt must be greater than 0"):
        discrete.euler(ctrnn.Network(W), 0)
