from collections import Counter

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize, root
from scipy.spatial.distance import cdist, pdist
from scipy.special import expit

import ctrnn
from ctrnn import Network
from ctrnn.analysis.root_problems import NetworkRootProblem
from ctrnn.analysis.subdivision import Subdivision, enclose_tanh
from ctrnn.systems.system import bind_concrete_input
from tests.analysis.networks import build_low_rank, build_neuron, build_oscillator, build_switches


def build_tanh_residual(net):
    return lambda x: np.tanh(x @ net.weights.T + net.bias) - x


@pytest.mark.parametrize("form", ["rate", "activation"])
def test_equilibria_match_the_nine_known_points(form):
    result = ctrnn.equilibria(build_switches(form=form))
    rates = result.x if form == "rate" else expit(result.x)
    assert (len(result), result.complete, result.index_sum) == (9, True, 1)
    expected = {
        "node": [(0.028246, 0.028246), (0.971754, 0.971754), (0.099508, 0.900492), (0.900492, 0.099508)],
        "saddle": [(0.067822, 0.688524), (0.688524, 0.067822), (0.311476, 0.932178), (0.932178, 0.311476)],
        "source": [(0.5, 0.5)],
    }
    spectra = {"saddle": [-0.407587, 0.602658], "source": [-0.875, -0.375]}
    for x, stability in zip(rates, result.stability, strict=True):
        assert cdist([x], expected[stability.kind]).min() < 1e-6
        if stability.kind in spectra:
            np.testing.assert_allclose(stability.eigenvalues, spectra[stability.kind], atol=1e-6)


def test_equilibria_match_other_known_answers():
    kinds = Counter(stability.kind for stability in ctrnn.equilibria(build_switches(5.5)).stability)
    assert kinds == {"node": 2, "saddle": 2, "source": 1}
    result = ctrnn.equilibria(build_oscillator())
    np.testing.assert_allclose(result.x, [[0.5, 0.5]], atol=1e-14)
    np.testing.assert_allclose(result.stability[0].eigenvalues, [-0.125 - 0.25j, -0.125 + 0.25j])


def test_equilibria_find_all_729_of_six_switches():
    net = Network(3 * np.eye(6) + Network.random(6, gain=0.2).weights, bias=0.05)
    result = ctrnn.equilibria(net)
    assert (len(result), result.complete, result.batch.stable.sum()) == (729, True, 64)
    assert abs(build_tanh_residual(net)(result.x)).max() < 1e-14
    assert pdist(result.x).min() > 0.1


@given(st.integers(0, 10_000), st.integers(1, 5), st.sampled_from([1.5, 4, 30]))
def test_proved_list_contains_every_scipy_root(seed, size, gain):
    rng = np.random.default_rng(seed)
    net = Network(gain * (np.eye(size) + rng.normal(0, 0.5, (size, size))), bias=rng.normal(size=size))
    result, residual = ctrnn.equilibria(net), build_tanh_residual(net)
    assert result.complete
    assert abs(residual(result.x)).max() < 1e-12
    for start in rng.uniform(-1, 1, (150, size)):
        if abs(residual(x := root(residual, start, tol=1e-12).x)).max() < 1e-11:
            assert cdist([x], result.x).min() < 1e-7


@given(st.integers(0, 10_000))
def test_relu_equilibria_agree_with_scipy(seed):
    rng = np.random.default_rng(seed)
    weights, bias = rng.normal(-1, 1, (4, 4)) + 1.5 * np.eye(4), rng.normal(1, 0.5, 4)
    result = ctrnn.equilibria(Network(weights, bias=bias, activation="relu"))

    def residual(x):
        return np.maximum(x @ weights.T + bias, 0) - x

    assert result.complete
    np.testing.assert_allclose(residual(result.x), 0, atol=1e-11)
    for start in rng.uniform(0, 3, (100, 4)):
        if abs(residual(x := root(residual, start, tol=1e-12).x)).max() < 1e-11:
            assert cdist([x], result.x).min() < 1e-7


def test_search_finds_the_origin_of_a_chaotic_network():
    assert abs(ctrnn.equilibria(Network.random(100, gain=3), effort=0.01).x).max(axis=1).min() == 0


def test_enclosure_contains_tanh_and_its_slope():
    rng = np.random.default_rng(0)
    low = rng.normal(0, 6, 3000)
    high = low + 10 ** rng.uniform(-9, 2, 3000)
    slope, offset, half_width, slope_error = enclose_tanh(low, high)
    drives = np.linspace(low, high, 101)
    assert (abs(np.tanh(drives) - slope * drives - offset) <= half_width + 2e-15).all()
    assert (abs(np.cosh(drives) ** -2 - slope) <= slope_error + 2e-15).all()


@pytest.mark.parametrize(("shift", "count"), [(-1e-9, 3), (1e-9, 1)])
def test_count_is_proved_near_a_fold(shift, count):
    result = ctrnn.equilibria(build_neuron(-2.58490708935594 + shift))
    assert (len(result), result.complete) == (count, True)


def test_search_agrees_with_the_proof_without_claiming_completeness():
    net = Network(3 * np.eye(4) + Network.random(4, gain=1.2).weights, bias=0.1)
    proved, searched = ctrnn.equilibria(net), ctrnn.equilibria(net.replace(activation=jnp.tanh))
    assert (searched.complete, searched.index_sum, searched.index_ok) == (False, 1, True)
    np.testing.assert_allclose(searched.x, proved.x, atol=1e-12)


def test_truncated_search_reports_missing_points():
    net = Network(3 * np.eye(14) + Network.random(14, gain=0.1).weights)
    searches = [ctrnn.equilibria(net, effort=1e-3, seed=seed) for seed in range(4)]
    assert not any(result.complete for result in searches)
    assert [result.index_ok for result in searches] == [result.index_sum == 1 for result in searches]
    assert not all(result.index_ok for result in searches)


def test_low_rank_reduction_gives_a_proof_and_tolerates_rounding():
    net = build_low_rank(300, [2.5, 2.4])
    result = ctrnn.equilibria(net)
    assert (result.complete, result.rank) == (True, 2)
    assert len(result) >= 5
    assert abs(build_tanh_residual(net)(result.x)).max() < 1e-13
    assert result.stability[0].margin == pytest.approx(ctrnn.stability(net, result.x[0]).margin)
    rounded = ctrnn.equilibria(Network(net.weights.astype(np.float32)))
    assert not rounded.complete
    assert cdist(result.x, rounded.x).min(axis=1).max() < 1e-3


@pytest.mark.parametrize("activation", ["linear", "relu"])
def test_line_of_equilibria_is_one_continuum(activation):
    result = ctrnn.equilibria(Network([[0, -1], [-1, 0]], activation=activation), u=[1, 1])
    assert (len(result), result.complete, result.stability[0].kind) == (1, False, "marginal")
    np.testing.assert_allclose(result.continua[0].sum(axis=1), 1)
    assert np.ptp(result.continua[0]) > 0.8


def test_ring_is_one_continuum():
    angles = np.linspace(0, 2 * np.pi, 120, endpoint=False)
    result = ctrnn.equilibria(Network(4 * np.cos(angles[:, None] - angles) / 120), effort=0.2)
    assert (len(result), len(result.continua)) == (2, 1)


def test_equilibria_handle_degenerate_and_empty_cases():
    pitchfork = ctrnn.equilibria(Network([[1.0]]))
    assert (len(pitchfork), pitchfork.continua, pitchfork.index_sum) == (1, {}, None)
    drift = ctrnn.equilibria(Network([[0, -1], [-1, 0]], activation="linear"), u=[1, 0.99])
    assert (drift.x.shape, drift.stability, drift.complete) == ((0, 2), [], True)


def test_slow_points_find_a_ghost():
    result = ctrnn.slow_points(build_neuron(-2.58), np.linspace(0, 1, 11)[:, None])
    grid = np.linspace(0.1, 0.4, 300_001)
    speeds = expit(6 * grid - 2.58) - grid
    assert result.speed[0] < 1e-14
    assert (result.x[1, 0], result.speed[1]) == pytest.approx((grid[speeds.argmin()], speeds.min()), rel=1e-5)
    assert (result.reached[0], result.reached[-1]) == (1, 0)


@pytest.mark.parametrize("form", ["rate", "activation"])
def test_slow_points_are_local_minima_of_the_speed(form):
    weights = 1.7 * np.eye(6) + Network.random(6, gain=0.3).weights
    net, rng = Network(weights, bias=0.5, tau=np.arange(1, 7), form=form), np.random.default_rng(0)
    result = ctrnn.slow_points(net, rng.uniform(-1, 1, (40, 6)))
    neighbors = result.x + 1e-3 * rng.standard_normal((200, *result.x.shape))
    residuals = (
        build_tanh_residual(net)(neighbors)
        if form == "rate"
        else np.tanh(neighbors) @ net.weights.T + 0.5 - neighbors
    )
    assert result.speed.max() > 1e-3
    assert (np.linalg.norm(residuals / net.tau, axis=-1) > result.speed).all()


def test_slow_points_spread_along_a_line_attractor():
    starts = np.random.default_rng(0).uniform(size=(20, 2))
    result = ctrnn.slow_points(Network([[0, -1], [-1, 0]], activation="linear"), starts, u=[1, 1])
    np.testing.assert_allclose(result.x.sum(axis=1), 1)
    np.testing.assert_allclose(np.diff(result.x[result.reached]), np.diff(starts), atol=1e-2)


def test_equilibria_take_a_batch_of_inputs():
    results = ctrnn.equilibria(build_neuron(0.0), u=[[-4], [-3], [-2]])
    assert [(len(result), result.complete) for result in results] == [(1, True), (3, True), (1, True)]


def test_equilibria_include_saddles_of_steep_units():
    net = Network(1e4 * np.array([[1, 0.1], [-0.07, 1]]), bias=[3e3, -2e3])
    result = ctrnn.equilibria(net)
    assert Counter(each.kind for each in result.stability) == {"node": 4, "saddle": 4, "source": 1}
    assert result.complete
    assert abs(build_tanh_residual(net)(result.x)).max() < 1e-8


def test_subdivision_rejects_an_incomplete_list():
    problem = NetworkRootProblem(bind_concrete_input(build_switches()))
    subdivision = Subdivision(problem)
    subdivision.process_boxes(1e9)
    roots = problem.find_roots(subdivision.root_estimates)[0]
    assert subdivision.is_proof_of(roots)
    assert not subdivision.is_proof_of(roots[2:])
    assert not subdivision.is_proof_of(np.tile(roots[0], (len(roots), 1)))


@pytest.mark.parametrize("weights", [[[1]], [[1, 0], [0, 1]], [[0.5, 0.5], [0.5, 0.5]], [[1, -1], [-1, 0]]])
def test_softplus_asymptote_is_no_equilibrium(weights):
    # Each network needs softplus(a) = a somewhere, but softplus always lies above.
    assert len(ctrnn.equilibria(Network(weights, activation="softplus"), effort=0.1)) == 0


def test_softplus_line_of_equilibria_is_kept():
    result = ctrnn.equilibria(Network([[1, -1], [-1, 1]], activation="softplus"), effort=0.1)
    (line,) = result.continua.values()
    np.testing.assert_allclose(np.exp(-line).sum(axis=1), 1)


def test_multiple_root_is_no_continuum():
    result = ctrnn.equilibria(Network([[1, -1], [0, 1]]), effort=0.1)
    assert (result.x.tolist(), result.continua) == ([[0, 0]], {})


def test_search_handles_a_defective_linear_region():
    weights = np.array([[0, 0, -1, 1], [-1, -1, 1, 1], [1, -1, 2, 1], [1, 0, -1, 0]])
    result = ctrnn.equilibria(Network(weights, activation="relu"), effort=0.1)
    assert len(result)
    np.testing.assert_allclose(np.maximum(result.x @ weights.T, 0), result.x, atol=1e-9)


def test_slow_point_is_no_maximum_of_the_speed():
    # The speed of the first unit, |2 tanh(x) - x|, peaks where the slope of tanh is 1/2.
    peak = np.arctanh(0.5**0.5)
    net = Network(np.diag([2.0, 0]), form="activation")
    assert ctrnn.slow_points(net, [peak, 0]).speed[0] < 1e-12


@pytest.mark.parametrize("form", ["rate", "activation"])
def test_slow_points_are_minima_on_relu_kinks(form):
    rng = np.random.default_rng(3)
    weights, bias = np.eye(5) + rng.normal(0, 0.7, (5, 5)), rng.normal(1, 1, 5)
    result = ctrnn.slow_points(
        Network(weights, bias=bias, activation="relu", form=form), rng.normal(size=(8, 5))
    )

    def compute_speed(x):
        target = np.maximum(weights @ x + bias, 0) if form == "rate" else weights @ np.maximum(x, 0) + bias
        return np.linalg.norm(target - x)

    assert result.speed.max() > 0.01
    for x, min_speed in zip(result.x, result.speed, strict=True):
        reference = minimize(compute_speed, x, method="SLSQP", bounds=np.c_[x - 0.01, x + 0.01], tol=1e-12)
        assert reference.fun > min_speed - 1e-6


@pytest.mark.parametrize("form", ["rate", "activation"])
def test_slow_points_of_a_large_network_are_local_minima(form):
    net = Network.random(48, gain=2, bias=0.1, form=form)
    result = ctrnn.slow_points(net, np.random.default_rng(0).uniform(-1, 1, (8, 48)))

    def compute_speed(x):
        target = (
            np.tanh(net.weights @ x + net.bias) if form == "rate" else net.weights @ np.tanh(x) + net.bias
        )
        return np.linalg.norm(target - x)

    assert result.speed.max() > 1e-3
    for x, speed in zip(result.x, result.speed, strict=True):
        assert minimize(compute_speed, x + 1e-3, tol=1e-10).fun > speed - 1e-9
