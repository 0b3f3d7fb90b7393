import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ctrnn
from ctrnn import Status
from tests.equilibrium.oracle import HARD_CASES, build_network

NET = ctrnn.Network([[0.4, -0.9], [0.7, 0.2]], bias=[0.1, -0.3])
U = np.array([[0.5, 0.0], [-1.0, 0.3]])
Y = np.array([0.3, -0.2])
POINT, CYCLE = HARD_CASES["bistable_point"], HARD_CASES["bistable_cycle"]


@jax.jit
def compute_pattern_gradients(net, u, x0):
    def loss(net, u, x0):
        result = ctrnn.relax(net, u=u, x0=x0)
        return ((result.output - Y) ** 2).sum() / 2, result

    return jax.vmap(jax.grad(loss, argnums=(0, 1, 2), has_aux=True), (None, 0, 0))(net, u, x0)


def test_jit_of_vmap_of_grad_in_float32_gives_the_adjoint_gradient():
    (net_gradient, input_gradient, start_gradient), result = compute_pattern_gradients(NET, U, 0 * U)
    expected = ctrnn.gradient(NET, U, Y)
    assert result.x.dtype == jnp.float32
    np.testing.assert_allclose(net_gradient.weights.mean(axis=0), expected.weights, atol=3e-5)
    np.testing.assert_allclose(input_gradient, -expected.delta, atol=3e-5)
    assert not start_gradient.any()
    assert not net_gradient.tau.any()


def test_only_the_failed_pattern_and_its_gradient_are_nan():
    net = build_network(POINT)
    (net_gradient, _, _), result = compute_pattern_gradients(net, 0 * U, np.array([POINT["x0"], CYCLE["x0"]]))
    assert list(result.status) == [Status.STABLE, Status.OSCILLATING]
    assert np.isnan(result.x[1]).all()
    assert np.isnan(net_gradient.bias[1]).all()
    np.testing.assert_allclose(
        net_gradient.bias[0], ctrnn.gradient(net, None, Y, x0=POINT["x0"]).bias, rtol=5e-3
    )


def test_traced_relax_reports_failure_for_nan_weights():
    broken = jax.tree.map(lambda leaf: leaf * np.nan, NET)
    assert (compute_pattern_gradients(broken, U, 0 * U)[1].status != Status.STABLE).all()


def test_traced_relax_has_no_callback():
    assert "callback" not in compute_pattern_gradients.lower(NET, U, 0 * U).as_text()


@pytest.mark.slow
def test_traced_gradient_of_a_large_network_equals_the_eager_one():
    net = ctrnn.Network.random(260)
    u = np.random.default_rng(0).standard_normal((2, 260))
    result = jax.grad(lambda net: (ctrnn.relax(net, u=u).output ** 2).sum() / 4)(net)
    np.testing.assert_allclose(result.weights, ctrnn.gradient(net, u, 0, method="direct").weights, atol=1e-4)


@pytest.mark.slow
def test_failed_pattern_has_zero_gradient_without_throw():
    net = build_network(POINT).replace(readout=[[1.0, 2.0]])
    u = np.array([[0, 0], [0, 0], [np.nan, 0], [0, 0]])
    x0 = np.array([POINT["x0"], CYCLE["x0"], POINT["x0"], [np.nan, 0]])

    def compute_loss(net, u, x0):
        return ctrnn.relax(net, u=u, x0=x0, throw=False).output.sum()

    net_gradient = jax.jit(jax.grad(compute_loss))(net, u, x0)
    expected = ctrnn.gradient(net, None, 0, x0=POINT["x0"], loss=lambda output, _: output.sum())
    np.testing.assert_allclose(net_gradient.weights, expected.weights, rtol=5e-3)
    np.testing.assert_allclose(net_gradient.readout, expected.readout, rtol=5e-3)


@pytest.mark.slow
def test_float64_derivatives_pass_the_harness_in_both_modes():
    net = ctrnn.Network.random(
        3, form="activation", tau=[1, 2, 3], input_weights=np.ones((3, 2)), outputs=[2]
    )

    def loss(net):
        return (ctrnn.relax(net, u=U, tol=1e-13).output ** 2).sum()

    with jax.enable_x64(True):
        assert ctrnn.check_gradient(loss, net, jax.jit(jax.grad(loss))(net)).ok
        assert ctrnn.check_gradient(loss, net, jax.jit(jax.jacfwd(loss))(net)).ok


@jax.jit
def compute_traced_status(net):
    return ctrnn.relax(net, throw=False).status


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ([[0.5, -0.2], [0.1, 0.3]], Status.STABLE),
        ([[1.5, 0], [0, 0.3]], Status.UNSTABLE),  # only where the first unit is active
        ([[0.5, -3], [3, -1]], Status.STABLE),  # on all four sides, although it is no contraction
        ([[1.5, -3], [3, -1]], Status.UNSTABLE),  # only where the second unit is inactive
    ],
)
def test_eager_and_traced_relax_agree_on_relu_kinks(weights, expected):
    net = ctrnn.Network(weights, activation="relu")
    assert ctrnn.relax(net, throw=False).status == compute_traced_status(net) == expected
