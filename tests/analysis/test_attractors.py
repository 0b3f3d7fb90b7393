import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.stats import binomtest

import ctrnn
from ctrnn import Network, basins
from tests.analysis.networks import build_chaotic, build_neuron, build_oscillator, build_switches

PERIOD = 28.999908


@pytest.mark.parametrize("tau", [1.0, 1e-7])
def test_attractor_finds_beers_cycle(tau):
    result = ctrnn.attractor(build_oscillator(tau=tau), [0.3, 0.5])
    assert result.kind == "cycle"
    assert result.period == pytest.approx(PERIOD * tau, rel=1e-7)
    np.testing.assert_allclose(result.lyapunov * tau, [0, -0.214650], atol=1e-6)
    np.testing.assert_allclose(result.multipliers, [1, np.exp(-0.214650 * PERIOD)], rtol=1e-4)
    np.testing.assert_allclose([result.orbit.min(), result.orbit.max()], [0.195272, 0.804728], atol=1e-5)


def test_attractor_changes_kind_at_the_hopf_point():
    cycle, point = (ctrnn.attractor(build_oscillator(weight), [0.51, 0.5]) for weight in (4.004, 3.9996))
    assert (cycle.kind, point.kind, point.period) == ("cycle", "equilibrium", None)
    assert cycle.lyapunov[1] == pytest.approx(-2e-3, rel=0.01)  # twice the growth rate at the centre
    np.testing.assert_allclose(point.lyapunov, -1e-4, rtol=1e-4)


def test_attractor_finds_beers_chaos_in_the_activation_form():
    result = ctrnn.attractor(build_chaotic("activation"), np.zeros(3))
    assert result.kind == "chaos"
    np.testing.assert_allclose(result.lyapunov, [0.010, 0, -0.47], atol=2e-3, rtol=0.02)
    assert 0 < result.uncertainty[0] < 2e-3  # about 1e-3, depending on the rounding of a chaotic orbit


@pytest.mark.slow
def test_attractor_finds_a_cycle_in_the_rate_form():
    result = ctrnn.attractor(build_chaotic("rate"), np.zeros(3))
    assert result.kind == "cycle"
    np.testing.assert_allclose(result.lyapunov, [0, -0.007, -0.47], atol=4e-4, rtol=0.01)


@pytest.mark.parametrize(("ratio", "kind"), [(2**0.5, "torus"), (1.5, "cycle")])
@pytest.mark.slow
def test_attractor_finds_a_torus_unless_periods_are_commensurate(ratio, kind):
    pair = build_oscillator()
    weights, bias = np.kron(np.eye(2), pair.weights), np.tile(pair.bias, 2)
    net = Network(weights, bias=bias, tau=[1, 1, ratio, ratio], activation="logistic")
    result = ctrnn.attractor(net, [0.3, 0.5, 0.4, 0.4])
    assert (result.kind, result.is_neutral) == (kind, kind == "cycle")
    np.testing.assert_allclose(result.lyapunov, [0, 0, -0.21465 / ratio, -0.21465], atol=1e-5)


@pytest.mark.slow
def test_stiff_cycle_period_agrees_with_radau():
    weights, tau = np.array([[3, -3], [3, 0]]), np.array([1e-4, 1])

    def measure_section(t, x):
        return x[1]

    measure_section.direction = 1
    run = solve_ivp(
        lambda t, x: (np.tanh(weights @ x) - x) / tau,
        (0, 6),
        [1, 0],
        "Radau",
        events=measure_section,
        rtol=1e-10,
        atol=1e-12,
    )
    period = np.diff(run.t_events[0])[-1]
    assert ctrnn.attractor(Network(weights, tau=tau), [1, 0]).period == pytest.approx(period, rel=1e-7)


def test_attractor_reports_a_start_on_a_source():
    result = ctrnn.attractor(build_oscillator(), [0.5, 0.5])
    assert (result.kind, result.status) == ("equilibrium", ctrnn.Status.UNSTABLE)


def test_attractor_reports_divergence():
    net = Network([[0.5, 0.55], [0.55, 0.5]], activation="linear")
    with pytest.raises(ctrnn.ConvergenceError, match="without bound"):
        ctrnn.attractor(net, [1, 0])
    assert ctrnn.attractor(net, [1, 0], throw=False).kind == "diverged"


def test_basin_interval_is_exact_and_contains_the_true_fraction():
    net = build_neuron(-3.2)
    boundary, result = ctrnn.equilibria(net).x[1, 0], basins(net, samples=1024, confidence=0.99)
    np.testing.assert_array_equal(result.labels, result.starts[:, 0] > boundary)
    exact = binomtest(int((result.labels == 0).sum()), 1024).proportion_ci(0.99)
    np.testing.assert_allclose(result.intervals[0], exact, rtol=1e-8)
    assert exact.low < boundary < exact.high


def test_basins_find_four_equilibria():
    result = basins(build_switches(), samples=1024)
    assert result.kinds == ["equilibrium"] * 4
    assert result.shares.sum() == pytest.approx(1)


@pytest.mark.slow
def test_basins_find_a_coexisting_cycle_and_equilibrium():
    result = basins(Network([[4.2, 3.6], [-0.7, 0.7]], bias=[-0.41, 0.36]), samples=1024)
    assert result.kinds == ["cycle", "equilibrium"]


@pytest.mark.slow
def test_basins_distinguish_two_cycles():
    weights = np.block([[build_oscillator().weights, np.zeros((2, 1))], [0, 0, 6]])
    result = basins(Network(weights, bias=[-2.75, -1.75, -3], activation="logistic"), samples=64)
    assert result.kinds == ["cycle", "cycle"]
    is_high = np.array([attractor.x[2] > 0.5 for attractor in result.attractors])
    np.testing.assert_array_equal(is_high[result.labels], result.starts[:, 2] > 0.5)


@pytest.mark.slow
def test_unstable_spiral_is_not_chaos():
    net = Network([[1.001, -1], [1, 1.001]], activation="linear")
    assert ctrnn.attractor(net, [0.3, 0.5], throw=False).kind == "diverged"
    assert set(basins(net).kinds) <= {"diverged", "undecided"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("activation", "bias", "kind"), [("linear", 1, "diverged"), ("softplus", 0, "undecided")]
)
def test_drifting_integrator_has_no_equilibrium(activation, bias, kind):
    net = ctrnn.Network([[1.0]], bias=bias, activation=activation)
    assert ctrnn.attractor(net, [0.5], throw=False).kind == kind


@pytest.mark.slow
def test_leaky_integrator_reaches_a_distant_equilibrium():
    result = ctrnn.attractor(ctrnn.Network([[1 - 1e-5]], bias=1, activation="linear"), [0.5])
    assert result.x == pytest.approx(1e5)


@pytest.mark.parametrize("scale", [1e-7, 1e-11])
def test_relu_network_with_tiny_biases_has_two_stable_points(scale):
    net = Network([[0, -2], [-2, 0]], bias=[scale, 1.1 * scale], activation="relu")
    result = ctrnn.analyze(net).phase_space
    np.testing.assert_allclose(result.equilibria.x / scale, [[0, 1.1], [0.4, 0.3], [1, 0]], atol=1e-9)
    assert [point.stable for point in result.points] == [True, False, True]
    assert sorted(result.rows) == [0, 2]
    assert ctrnn.stability(net, [scale, 0]).stable
    np.testing.assert_allclose(ctrnn.attractor(net, [scale, 0.5 * scale]).x / scale, [1, 0], atol=1e-7)
