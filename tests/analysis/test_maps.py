"""The analyses of maps, against known answers and the flows that they discretise."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.spatial.distance import pdist

import ctrnn
from tests.analysis import equations
from tests.analysis.networks import build_oscillator


@pytest.mark.slow
def test_henon_exponents_are_in_the_time_unit_of_dt():
    result = ctrnn.attractor(equations.build_henon(dt=0.5), [0, 0])
    assert (result.kind, result.period) == ("chaos", None)
    assert result.lyapunov[0] * 0.5 == pytest.approx(0.419, abs=0.005)
    assert result.lyapunov.sum() * 0.5 == pytest.approx(np.log(0.3))


@pytest.mark.parametrize(("a", "step_count"), [(0.2, None), (0.5, 2), (1.0, 4), (1.24, 7)])
def test_henon_periodic_orbits(a, step_count):
    result = ctrnn.attractor(equations.build_henon(a, dt=0.5), [0, 0])
    assert result.name == ("periodic orbit" if step_count else "fixed point")
    assert result.period == (step_count and 0.5 * step_count)
    x, monodromy = result.x, np.eye(2)
    for _ in range(step_count or 1):
        monodromy = np.array([[-2 * a * x[0], 1], [0.3, 0]]) @ monodromy
        x = np.array(equations.compute_henon_step(x, None, {"a": a}))
    np.testing.assert_allclose(x, result.x, atol=1e-7)
    np.testing.assert_allclose(np.sort(result.multipliers), np.sort(np.linalg.eigvals(monodromy)), rtol=1e-6)


@pytest.mark.slow
def test_map_continuation_finds_period_doubling():
    (point,) = ctrnn.continuation(equations.build_henon, (0.3, 0.4), x0=[1, 0.3]).points
    assert (point.kind, point.parameter) == ("period_doubling", pytest.approx(0.3675))


@pytest.mark.slow
def test_delayed_logistic_map_has_a_branch_point_and_a_torus_point():
    system = ctrnn.Map(lambda x, u, rate: [rate * x[0] * (1 - x[1]), x[0]], 2, dt=0.5, parameters=1.5)
    branch, torus = ctrnn.continuation(ctrnn.vary(system, "parameters")[0], (0.7, 2.2), x0=[0, 0]).points
    assert (branch.kind, torus.kind) == ("branch", "torus")
    assert (branch.parameter, torus.parameter, torus.frequency) == pytest.approx((1, 2, np.pi / 3 / 0.5))


@pytest.mark.slow
def test_euler_map_converges_to_its_flow_at_first_order():
    errors = []
    for dt in 0.2, 0.05, 0.0125:
        cycle = ctrnn.attractor(build_oscillator().discretize(dt), [0.3, 0.5])
        assert (cycle.kind, cycle.name) == ("cycle", "invariant circle")
        (fixed_point,) = ctrnn.equilibria(build_oscillator().discretize(dt)).stability
        rate = np.log(fixed_point.jacobian_eigenvalues[0]) / dt
        measured = cycle.period, cycle.lyapunov[1], cycle.orbit.max(), rate.real, abs(rate.imag)
        errors.append(abs(np.divide(measured, [28.999908, -0.214650, 0.804728, 0.125, 0.25]) - 1))
    assert errors[-1].max() < 5e-3
    np.testing.assert_allclose(np.divide(errors[:-1], errors[1:]), 4, rtol=0.25)


@pytest.mark.slow
def test_euler_map_oscillates_where_its_flow_is_stable():
    net = ctrnn.Network([[0.8, -2], [2, 0.8]])
    assert ctrnn.attractor(net, [0.3, 0]).status == ctrnn.Status.STABLE
    cycle = ctrnn.attractor(net.discretize(0.2), [0.3, 0])
    states = ctrnn.simulate(net.discretize(0.2), 0.2 * np.arange(20_000), x0=cycle.x).x
    crossings = np.flatnonzero((states[:-1, 0] < 0) & (states[1:, 0] >= 0))
    assert (cycle.kind, cycle.period) == ("cycle", pytest.approx(0.2 * np.diff(crossings).mean(), rel=1e-4))
    report = ctrnn.analyze(net.discretize(0.2))
    assert report.verdict.startswith(
        "The map does not settle. Of 1,024 random starts, 100% went to an invariant"
    )
    assert np.allclose(np.abs(report.to_dict()["equilibria"][0]["multipliers"]), [0.96, 0.4])
    assert "largest modulus of a multiplier" in report.to_html()


@pytest.mark.slow
def test_flip_flop_plot_shows_a_cube_with_unstable_edges():
    system = equations.build_flip_flop()
    result = ctrnn.equilibria(system, effort=0.5)
    assert np.bincount(result.batch.unstable_directions).tolist() == [8, 12, 6, 1]
    trials = np.random.default_rng(0).uniform(-1, 1, (4, 20, 3)) @ system.parameters.T
    for options in {"basis": system.parameters}, {}:
        ax = result.plot(Figure().add_subplot(projection="3d"), trajectories=trials, **options)
        (stable,) = (markers for markers in ax.collections if markers.get_label() == "stable")
        squared_distances = pdist(np.transpose(stable._offsets3d) / (2 * 0.9575040241), "sqeuclidean")
        np.testing.assert_allclose(np.sort(squared_distances), [1] * 12 + [2] * 12 + [3] * 4)
        assert {"trials", "unstable direction"} <= {line.get_label() for line in ax.lines}
    with pytest.raises(ValueError, match="dimensions differ"):
        result.plot(Figure().add_subplot(), basis=system.parameters)
    with pytest.raises(ValueError, match="trajectories must have shape"):
        result.plot(Figure().add_subplot(), trajectories=np.zeros((5, 3)))


@pytest.mark.slow
def test_slow_points_of_a_large_map_are_its_fixed_points():
    system = equations.build_flip_flop()
    points = ctrnn.slow_points(system, np.random.default_rng(0).normal(0, 0.6, (60, 64)))
    assert points.speed.max() < 1e-9
    bits = abs(points.x @ system.parameters)
    assert (np.minimum(bits, abs(bits - 0.9575040241)) < 1e-8).all()
    assert len(np.unique((points.x @ system.parameters).round(3) + 0, axis=0)) == len(points.x) > 8


@pytest.mark.slow
def test_slow_points_report_a_start_that_has_no_minimum():
    # The gate saturates for large x, where the speed decreases for ever.
    system = ctrnn.Map(lambda x, u, _: x - x / (1 + x**2), 1, bounds=(-2, 2))
    points = ctrnn.slow_points(system, [[0.5], [1.5]])
    assert points.converged[points.reached].tolist() == [True, False]
    assert abs(points.x[points.reached[0], 0]) < 1e-12
    assert "unconverged=1" in repr(points)


@pytest.mark.slow
def test_start_on_an_unstable_periodic_orbit_is_not_chaos():
    # 1, -2, 1, ... is exact in floating point, and almost every neighbouring orbit is unbounded.
    system = ctrnn.Map(lambda x, u, _: x**2 - 3, 1)
    assert ctrnn.attractor(system, [1.0], throw=False, effort=0.01).kind == "diverged"
