import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ctrnn
from ctrnn import Status
from tests.equilibrium.oracle import compute_residual, integrate_flow


def build_multistable_network(seed, activation="tanh", spread=1.0):
    random = np.random.default_rng(seed)
    draws = random.standard_normal((6, 6)) / 6**0.5
    weights, bias = draws + 0.7 * draws.T + 1.8 * np.eye(6), 0.3 * random.standard_normal(6)
    if activation == "relu":
        weights, bias = -0.8 - 2 * abs(draws + draws.T), 1 + bias / 2
        np.fill_diagonal(weights, 0.3)
    net = ctrnn.Network(weights, bias=bias, tau=spread ** random.random(6), activation=activation)
    return net, 0.5 * random.standard_normal((8, 6))


@pytest.mark.parametrize(("seed", "activation", "spread"), [(0, "tanh", 1), (1, "tanh", 30), (2, "relu", 1)])
@pytest.mark.slow
def test_random_starts_reach_the_same_attractor_as_radau(seed, activation, spread):
    net, starts = build_multistable_network(seed, activation, spread)
    expected = np.array([integrate_flow(net, start) for start in starts])
    assert len(np.unique(expected.round(3) + 0.0, axis=0)) > 1
    np.testing.assert_allclose(ctrnn.relax(net, x0=starts).x, expected, atol=1e-6)


@pytest.mark.parametrize(("seed", "activation", "spread"), [(3, "tanh", 1), (4, "tanh", 6), (5, "relu", 1)])
def test_starts_near_a_basin_boundary_reach_the_same_attractor_as_lsoda(seed, activation, spread):
    net, starts = build_multistable_network(seed, activation, spread)

    def find_attractor(start):
        return integrate_flow(net, start, method="LSODA")

    near, first_attractor = starts[0], find_attractor(starts[0])
    far = next(start for start in starts if abs(find_attractor(start) - first_attractor).max() > 0.1)
    direction = far - near
    for _ in range(24):
        middle = (near + far) / 2
        near, far = (
            (middle, far) if abs(find_attractor(middle) - first_attractor).max() < 1e-3 else (near, middle)
        )
    offsets = np.outer([-1, 1], 10.0 ** -np.arange(1, 7)).ravel()
    points = near + offsets[:, None] * direction
    np.testing.assert_allclose(
        ctrnn.relax(net, x0=points).x, [find_attractor(start) for start in points], atol=1e-6
    )


@given(st.integers(0, 1000), st.sampled_from([0.0, 0.5]))
def test_winner_take_all_agrees_with_lsoda(seed, scatter):
    random = np.random.default_rng(seed)
    net = ctrnn.Network(3 * np.eye(6) - 3, activation="relu")
    u = 1 + 10.0 ** random.integers(-5, 0) * random.standard_normal(6)
    x0 = scatter * random.random(6)
    np.testing.assert_allclose(
        ctrnn.relax(net, u=u, x0=x0).x, integrate_flow(net, x0, u, method="LSODA"), atol=1e-6
    )


def test_exact_tie_is_unstable():
    net = ctrnn.Network(3 * np.eye(6) - 3, activation="relu")
    assert ctrnn.relax(net, u=[1, 1, 0, 0, 0, 0], throw=False).status == Status.UNSTABLE


@given(st.integers(0, 1000), st.floats(0.3, 1.6), st.sampled_from([1.0, 5.0, 1e3]))
def test_probe_and_squaring_agree_with_the_eigenvalues(seed, gain, spread):
    random = np.random.default_rng(seed)
    net = ctrnn.Network.random(32, gain=gain, seed=seed, tau=spread ** random.random(32))
    u = random.standard_normal((8, 32))
    result = ctrnn.relax(net, u=u, throw=False)
    stable = result.status == Status.STABLE
    assert stable.any()
    for x, drive in zip(result.x[stable], u[stable], strict=True):
        linearization = np.eye(32) - (1 - x**2)[:, None] * net.weights
        assert np.linalg.eigvals(linearization / net.tau[:, None]).real.min() > 0
        assert abs(np.linalg.solve(linearization, compute_residual(net, x, drive))).max() <= 1e-8


@pytest.mark.parametrize("slow", [1.0, 10.0, 1e3])
@pytest.mark.parametrize("excess", [-0.05, 0.05])
def test_single_unstable_mode_is_detected(slow, excess):
    # The start is the equilibrium itself, so only the test of stability can distinguish the two cases.
    weights = 0.3 * np.random.default_rng(0).standard_normal((32, 32)) / 32**0.5
    weights[0] = 0
    weights[0, 0] = 1 + excess
    net = ctrnn.Network(weights, tau=np.r_[slow, np.ones(31)])
    result = ctrnn.relax(net, x0=np.zeros((2, 32)), throw=False)
    assert (result.status == (Status.UNSTABLE if excess > 0 else Status.STABLE)).all()
