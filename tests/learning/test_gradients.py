import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import ctrnn
from ctrnn import Status
from tests.equilibrium.oracle import FUNCTIONS, HARD_CASES, build_network, integrate_flow

NET = ctrnn.Network([[0.4, -0.5], [0.3, 0.2]], bias=[0.1, -0.3])
U = np.array([[0.5, 0.0], [-1.0, 0.3], [0.2, 0.9]])
Y = np.array([[0.1, 0.2], [-0.4, 0.0], [0.6, -0.5]])


def compute_reference_gradient(net, u, y):
    """Return the gradient with respect to W, and v, for one pattern of a tanh rate network."""
    x = integrate_flow(net, np.zeros(net.size), u, time=3000, method="LSODA")
    v = np.linalg.solve((np.eye(net.size) - (1 - x**2)[:, None] * net.weights).T, y - x)
    return -np.outer((1 - x**2) * v, x), v


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "direct"},
        {"method": "neumann", "steps": 60},
        {"method": "unrolled", "steps": 60},
        {"solver": "explicit"},
        {"solver": "stiff"},
        {"solver": "euler", "dt": 0.2},
        {"solver": "scipy:Radau"},
    ],
    ids=str,
)
def test_every_method_gives_almeidas_gradient(options):
    weights, v = zip(*(compute_reference_gradient(NET, u, y) for u, y in zip(U, Y, strict=True)), strict=True)
    result = ctrnn.gradient(NET, U, Y, **options)
    np.testing.assert_allclose(result.weights, np.mean(weights, axis=0), atol=1e-7)
    np.testing.assert_allclose(result.v, v, atol=1e-7)
    np.testing.assert_allclose(result.bias, -result.delta.mean(axis=0), atol=1e-12)
    assert result.loss == pytest.approx(((Y - result.relaxation.x) ** 2).sum() / 6)


@given(st.integers(0, 1000), st.sampled_from([1.0, 1e4]), st.sampled_from([1.0, 1e-9]))
@example(171, 1.0, 1.0)  # converges slowly
def test_gradient_is_accurate_for_stiff_networks_and_tiny_errors(seed, spread, size):
    random = np.random.default_rng(seed)
    net = ctrnn.Network.random(32, gain=1.1, seed=seed, tau=spread ** -random.random(32))
    u, y = random.standard_normal((2, 2, 32))
    expected = np.mean([compute_reference_gradient(net, *pair)[0] for pair in zip(u, y, strict=True)], axis=0)
    result = ctrnn.gradient(net, u, y, loss=lambda output, target: size * ((output - target) ** 2).sum() / 2)
    assert np.linalg.norm(result.weights / size - expected) < 1e-6 * np.linalg.norm(expected)


@pytest.mark.parametrize(("units", "size"), [(32, 1), (32, 150), (330, 3)])
def test_gradient_does_not_depend_on_the_chunking(units, size):
    net = ctrnn.Network.random(units, gain=0.9)
    u, y = np.random.default_rng(0).standard_normal((2, size, units))
    x = np.zeros_like(u)
    for _ in range(300):
        x += (np.tanh(x @ net.weights.T + u) - x) / 2
    v = np.linalg.solve(np.eye(units) - net.weights.T * (1 - x**2)[:, None], (y - x)[..., None])[..., 0]
    result = ctrnn.gradient(net, u, y)
    np.testing.assert_allclose(result.relaxation.x, x, atol=1e-8)
    np.testing.assert_allclose(result.v, v, atol=2e-7)


def test_single_output_accepts_one_label_per_pattern():
    net = NET.replace(outputs=[1])
    np.testing.assert_array_equal(ctrnn.gradient(net, U, Y[:, 0]).v, ctrnn.gradient(net, U, Y[:, :1]).v)


def test_one_neumann_term_is_ordinary_backpropagation():
    result = ctrnn.gradient(NET, U, Y, method="neumann", steps=1)
    np.testing.assert_allclose(result.v, Y - result.relaxation.x)


@pytest.mark.parametrize("method", ["neumann", "unrolled"])
def test_truncated_methods_converge(method):
    exact = ctrnn.gradient(NET, U, Y).weights
    errors = [
        abs(ctrnn.gradient(NET, U, Y, method=method, steps=n).weights - exact).max() for n in (5, 10, 16)
    ]
    assert errors[0] > 5 * errors[1] > 25 * errors[2]


@pytest.mark.parametrize(("activation", "form"), [("softplus", "rate"), ("logistic", "activation")])
def test_verify_passes_with_input_weights_readout_and_custom_loss(activation, form):
    random = np.random.default_rng(1)
    maps = {"input_weights": random.standard_normal((3, 2)), "readout": random.standard_normal((2, 3))}
    net = ctrnn.Network.random(3, activation=activation, form=form, **maps)
    result = ctrnn.verify(net, U, Y, loss=lambda output, target: jnp.cosh(output - target).sum())
    assert result.ok
    assert set(result.errors) == {"adjoint", "direct"}


def test_activation_form_outputs_rates():
    net = NET.replace(form="activation", activation="logistic")
    rates = FUNCTIONS["logistic"](integrate_flow(net, [0, 0], U[0]))
    assert ctrnn.gradient(net, U[0], Y[0]).loss == pytest.approx(((Y[0] - rates) ** 2).sum() / 2)


def test_start_at_the_equilibrium_gives_the_same_gradient():
    first = ctrnn.gradient(NET, U, Y, tol=1e-13)
    np.testing.assert_allclose(
        ctrnn.gradient(NET, U, Y, x0=first.relaxation.x).weights, first.weights, atol=1e-8
    )


def test_network_of_jax_arrays_gives_numpy_arrays():
    result = ctrnn.gradient(jax.tree.map(jnp.asarray, NET.replace(readout=np.eye(2))), U, Y)
    assert not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(result))


@pytest.mark.parametrize(
    "call",
    [
        lambda gain: ctrnn.gradient(NET, U, Y, loss=lambda output, _: gain * output.sum()),
        lambda gain: ctrnn.gradient(NET.replace(activation=lambda a: gain * a), U, Y),
    ],
    ids=["loss", "activation"],
)
def test_tracer_in_a_closure_is_rejected(call):
    with pytest.raises(ValueError, match="needs concrete arrays"):
        jax.grad(lambda gain: call(gain).loss)(1.0)


def test_saddle_gives_no_gradient():
    case = HARD_CASES["on_saddle"]
    net, starts = build_network(case), [case["x0"], [0.9, -0.9]]
    with pytest.raises(ctrnn.ConvergenceError, match="UNSTABLE: pattern 0"):
        ctrnn.gradient(net, None, Y[0], x0=starts)
    result = ctrnn.gradient(net, None, Y[0], x0=starts, throw=False)
    assert list(result.relaxation.status) == [Status.UNSTABLE, Status.STABLE]
    assert np.isnan(result.v[0]).all()
    np.testing.assert_allclose(
        result.weights, ctrnn.gradient(net, None, Y[0], x0=starts[1]).weights, atol=1e-8
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": None}, "y must hold the target"),
        ({"y": Y[:2]}, "u has 3, y has 2"),
        ({"method": "bptt"}, "method must be one of"),
        ({"method": "neumann"}, "steps"),
        ({"steps": 5}, "is exact"),
        ({"loss": lambda output, target: output - target}, "one number"),
        ({"loss": lambda output: output.sum()}, r"loss failed .* shapes \(2,\), \(2,\)"),
        (
            {"loss": lambda output, target: (output > target).sum()},
            "differentiable real number; got dtype int",
        ),
        ({"tolerance": 1e-3}, "unknown keyword 'tolerance'"),
    ],
)
def test_invalid_argument_raises_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        ctrnn.gradient(NET, **{"u": U, "y": Y} | arguments)
