"""`gradient`, `verify` and `train` on vector fields and maps."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ctrnn
from tests.equilibrium.test_equation_relaxation import LOGISTIC

NET = ctrnn.Network([[0.4, -0.5], [0.3, 0.2]], bias=[0.1, -0.3], readout=[[1.0, 2.0]])
U = np.array([[0.5, 0.0], [-1.0, 0.3], [0.2, 0.9]])
Y = np.array([[0.1], [-0.4], [0.6]])


def build_network_field(net):
    def evaluate(x, u, parameters):
        return (jnp.tanh(parameters["weights"] @ x + parameters["bias"] + u) - x) / net.tau

    def compute_output(x, u, parameters):
        return parameters["readout"] @ x

    parameters = {"weights": net.weights, "bias": net.bias, "readout": net.readout}
    return ctrnn.VectorField(
        evaluate, net.size, input_size=net.size, parameters=parameters, output=compute_output
    )


def assert_same_gradient(result, expected, atol=1e-7):
    for name, array in expected.parameters.items():
        np.testing.assert_allclose(result.parameters[name], array, atol=atol)
    np.testing.assert_allclose(result.delta, expected.delta, atol=atol)


@pytest.mark.slow
def test_network_as_a_field_has_the_gradient_of_the_network():
    generator = np.random.default_rng(0)
    net = ctrnn.Network.random(40, gain=0.9, tau=1e-3, readout=generator.standard_normal((1, 40)) / 6)
    u, field = generator.standard_normal((3, 40)), build_network_field(net)
    expected = ctrnn.gradient(net, u, Y, method="direct")
    for options in {}, {"method": "direct"}, {"solver": "explicit"}:
        result = ctrnn.gradient(field, u, Y, **options)
        assert_same_gradient(result, expected, 1e-6)
        np.testing.assert_allclose(result.v / 1e-3, expected.v, atol=1e-6)
    assert result.weights is None


@pytest.mark.slow
def test_traced_gradient_of_a_field_is_that_of_the_network():
    def compute_loss(system):
        return ((ctrnn.relax(system, u=U).output - Y) ** 2).mean() / 2

    result = jax.jit(jax.grad(compute_loss))(build_network_field(NET))
    for name, array in ctrnn.gradient(NET, U, Y, method="direct").parameters.items():
        np.testing.assert_allclose(result.parameters[name], array, atol=1e-4)


@pytest.mark.slow
def test_verify_passes_for_an_output_that_depends_on_the_input_and_parameters():
    system = ctrnn.Map(
        lambda x, u, p: jnp.tanh(p[0] * x[::-1] + u),
        2,
        input_size=2,
        parameters=(np.array([0.5, -0.8]), 2.0),
        output=lambda x, u, p: p[1] * x @ u,
    )
    assert ctrnn.verify(system, U, Y).ok


@pytest.mark.parametrize(
    "options", [{"method": name, "steps": 49} for name in ("neumann", "unrolled")], ids=str
)
def test_truncated_gradient_of_a_map_converges(options):
    result = ctrnn.gradient(LOGISTIC, None, 0.5, x0=0.2, **options)
    assert result.parameters == pytest.approx((0.6 - 0.5) / 2.5**2)
    assert result.v == pytest.approx([(0.5 - 0.6) / 1.5])


def test_failed_pattern_is_excluded_from_the_gradient_of_a_map():
    result = ctrnn.gradient(LOGISTIC, None, 0.5, x0=[[5.0], [0.2]], throw=False)
    assert result.parameters == pytest.approx((0.6 - 0.5) / 2.5**2)
    assert np.isnan(result.v[0]).all()


def test_train_returns_a_map_with_the_required_fixed_point():
    result = ctrnn.train(LOGISTIC, None, 0.5, x0=0.2, optimizer=optax.sgd(10.0), target_loss=1e-12)
    assert type(result.network) is ctrnn.Map
    assert result.network.parameters == pytest.approx(2.0, abs=1e-4)


def test_train_keeps_the_margin_of_a_map():
    # The fixed point 0.7 would need a growth rate of 3.33. The multiplier is 2 minus the growth rate.
    result = ctrnn.train(LOGISTIC, None, 0.7, x0=0.2, optimizer=optax.sgd(10.0), min_margin=0.2, epochs=15)
    assert result.undone > 0
    assert 2.75 < result.network.parameters <= 2.8


@pytest.mark.parametrize(
    ("system", "options", "message"),
    [
        (LOGISTIC, {"symmetric": True}, "constrain the weights of a Network; got a Map"),
        (LOGISTIC, {"learn": ["rate"]}, "must be a dict"),
        (ctrnn.Map(lambda x, u, p: x / 2, 1), {}, "has no parameters"),
        (build_network_field(NET), {"learn": ["tau"]}, "each name in learn"),
        (build_network_field(NET), {"method": "unrolled", "steps": 3}, r"pass net.discretize\(dt\)"),
    ],
)
def test_train_rejects_invalid_arguments(system, options, message):
    with pytest.raises(ValueError, match=message):
        ctrnn.train(system, None, 0.5, **options)
