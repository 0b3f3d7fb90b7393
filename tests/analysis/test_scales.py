"""Analyses give the same result in any unit of the state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import fsolve

import ctrnn

SCALES = [1, 1e-5, 1e-13, 1e-40, 1e9]
WEIGHTS, BIAS = np.array([[0.2, -1.6], [-1.5, 0.2]]), np.array([0.6, 0.8])
EQUILIBRIA = [[0, 1], np.linalg.solve(np.eye(2) - WEIGHTS, BIAS), [0.75, 0]]
CYCLIC_WEIGHTS = np.array([[0, -1.5, -0.75], [-0.75, 0, -1.5], [-1.5, -0.75, 0]])


def build_competition(scale, activation="relu"):
    return ctrnn.Network(WEIGHTS, bias=scale * BIAS, activation=activation)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("activation", ["relu", lambda a: jnp.maximum(a, 0)])
def test_equilibria_and_their_stability(scale, activation):
    result = ctrnn.equilibria(build_competition(scale, activation))
    np.testing.assert_allclose(result.x / scale, EQUILIBRIA, atol=1e-12)
    assert list(result.batch.stable) == [True, False, True]
    assert result.complete == (activation == "relu")


def test_merged_equilibria_are_not_called_complete():
    weights = np.pad(WEIGHTS, (0, 1))
    result = ctrnn.equilibria(ctrnn.Network(weights, bias=[*(1e-13 * BIAS), 1], activation="relu"))
    assert len(result) == 3 or not result.complete


@pytest.mark.parametrize("scale", SCALES)
def test_continuation_finds_the_fold(scale):
    def build_member(weight):
        return ctrnn.Network([[0.2, -weight], [-1.5, 0.2]], bias=scale * BIAS, activation="relu")

    diagram = ctrnn.continuation(build_member, (0.1, 2))
    assert diagram.finished
    assert [(point.kind, round(point.parameter, 5)) for point in diagram.points] == [("fold", 0.6)]


@pytest.mark.parametrize("scale", [1e-13, 1e9])
def test_basins_cycles_and_slow_points(scale):
    expected, result = (ctrnn.basins(build_competition(each), samples=100) for each in (1, scale))
    assert result.kinds == ["equilibrium"] * 2
    np.testing.assert_allclose(result.shares, expected.shares, atol=0.05)
    expected, result = (
        ctrnn.attractor(ctrnn.Network(CYCLIC_WEIGHTS, bias=each, activation="relu"), [0.2 * each, 0, 0])
        for each in (1, scale)
    )
    assert result.period == pytest.approx(expected.period, rel=1e-7)
    points = ctrnn.slow_points(build_competition(scale), scale * (np.array(EQUILIBRIA) + 0.02))
    np.testing.assert_allclose(
        sorted(map(tuple, points.x.round(25) / scale + 1)), np.add(EQUILIBRIA, 1), atol=1e-6
    )


def test_report_shows_small_states():
    assert "7.5e-14" in str(ctrnn.analyze(build_competition(1e-13)))


@pytest.mark.slow
def test_activation_with_a_small_scale_of_its_own():
    net = ctrnn.Network([[2.0]], activation=lambda a: 1e-12 * jnp.tanh(1e12 * a))
    (root,) = fsolve(lambda x: np.tanh(2 * x) - x, 1, xtol=1e-13)
    np.testing.assert_allclose(ctrnn.equilibria(net).x[:, 0] / 1e-12, [-root, 0, root], atol=1e-9)
    assert ctrnn.relax(net, x0=[-1e-13]).x[0] / 1e-12 == pytest.approx(-root)


@pytest.mark.slow
def test_rounding_inside_an_activation_limits_the_scale():
    net = ctrnn.Network([[1.0]], activation=lambda a: jax.nn.sigmoid(a) - 0.5)
    assert abs(ctrnn.relax(net, u=[3e-16]).x[0]) < 1e-14


@pytest.mark.slow
def test_sigmoid_whose_tail_is_lost_in_rounding():
    net = ctrnn.Network(
        [[2.87, 0.235, 0.00335], [1.83, -0.568, 1.1], [-3.27, 0.493, 0.17]],
        bias=[0.00632, 0.0379, 0.0272],
        tau=[0.65, 0.653, 0.526],
        activation=lambda a: 0.0277 * (1 + jnp.tanh(2260 * (a - 0.0183))) / 2,
    )
    np.testing.assert_allclose(ctrnn.relax(net).x, [0, 0.0277, 0.0277], atol=1e-8)


def test_supralinear_network_has_its_persistent_state():
    weights = np.array([[1.1, -1], [0.5, -0.1]])
    net = ctrnn.Network(weights, tau=[20, 10], activation=lambda a: 0.04 * jnp.maximum(a, 0) ** 2)
    expected = fsolve(lambda x: 0.04 * np.maximum(weights @ x + [2, 0], 0) ** 2 - x, [58, 28], xtol=1e-13)
    for seed in range(5):
        result = ctrnn.equilibria(net, u=[2, 0], seed=seed)
        assert list(result.batch.stable) == [True, False, True]
        np.testing.assert_allclose(result.x[-1], expected)
    diagram = ctrnn.continuation(ctrnn.vary(net, "u[0]", u=[2, 0])[0], (1.5, 3))
    assert "hopf" in [point.kind for point in diagram.points]


def test_contraction_statement_excludes_self_inhibition():
    assert "without self-inhibition" in ctrnn.analyze(ctrnn.Network(np.diag([-1.5, 0.5]))).contraction
