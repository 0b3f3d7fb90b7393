"""The analyses of vector fields, against known answers and SciPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.optimize import root
from scipy.spatial.distance import cdist

import ctrnn
from tests.analysis import equations


def test_decision_circuit_has_three_stable_states_without_stimulus_and_two_with_it():
    spontaneous, stimulated = ctrnn.equilibria(equations.build_decision_circuit(), u=[[0, 0], [30, 30]])
    assert list(spontaneous.batch.kind) == ["node", "saddle", "node", "saddle", "node"]
    assert list(stimulated.batch.kind) == ["node", "saddle", "node"]
    np.testing.assert_allclose(spontaneous.x, spontaneous.x[::-1, ::-1], atol=1e-12)
    assert (spontaneous.complete, spontaneous.proof, spontaneous.index_ok) == (False, None, None)


@pytest.mark.slow
def test_decision_circuit_report_has_symmetric_basins_and_claims_no_proof():
    report = ctrnn.analyze(equations.build_decision_circuit())
    assert "3 stable points and 2 saddles; there may be more" in report.verdict
    assert sorted(report.phase_space.rows) == [0, 2, 4]
    assert report.phase_space.basins.shares[0] == pytest.approx(report.phase_space.basins.shares[1], abs=0.08)
    assert "not proved complete" in report.to_html()


@pytest.mark.slow
def test_wilson_cowan_period_agrees_with_scipy():
    def measure_section(t, x):
        return x[0] - 0.2

    def compute_velocity(t, x):
        return equations.compute_wilson_cowan_field(x, None, {"drive": 1.25}, np)

    measure_section.direction = 1
    run = solve_ivp(
        compute_velocity, (0, 150), [0.1, 0.1], "DOP853", events=measure_section, rtol=1e-11, atol=1e-13
    )
    cycle = ctrnn.attractor(equations.build_wilson_cowan(), [0.1, 0.1])
    assert (cycle.kind, cycle.period) == ("cycle", pytest.approx(np.diff(run.t_events[0])[-1], rel=1e-7))
    (source,) = ctrnn.equilibria(equations.build_wilson_cowan()).x
    np.testing.assert_allclose(source, root(lambda x: compute_velocity(0, x), [0.2, 0.1], tol=1e-13).x)


@pytest.mark.slow
def test_lorenz_exponents():
    result = ctrnn.attractor(equations.build_lorenz(), [1, 1, 1])
    assert result.kind == "chaos"
    np.testing.assert_allclose(result.lyapunov, [0.906, 0, -14.572], atol=0.015)
    assert 40 < result.orbit[:, 2].max() < 50


@pytest.mark.parametrize("bounds", [None, ([-20, -25, 0], [20, 25, 50])])
@pytest.mark.slow
def test_lorenz_equilibria(bounds):
    expected = [[-(72**0.5), -(72**0.5), 27], [0, 0, 0], [72**0.5, 72**0.5, 27]]
    np.testing.assert_allclose(ctrnn.equilibria(equations.build_lorenz(bounds)).x, expected, atol=1e-11)


@pytest.mark.slow
def test_lorenz_has_a_pitchfork_and_two_hopf_points():
    family, value = ctrnn.vary(equations.build_lorenz(), "rho")
    diagram = ctrnn.continuation(family, (0.5, 30), x0=[0, 0, 0])
    assert (value, diagram.finished) == (28, True)
    assert [point.kind for point in diagram.points] == ["branch", "hopf", "hopf"]
    assert [point.parameter for point in diagram.points] == pytest.approx([1, 470 / 19, 470 / 19], abs=1e-8)
    assert diagram.points[1].frequency == pytest.approx((8 / 3 * (10 + 470 / 19)) ** 0.5)


def compute_rescaled_field(x, u, parameters):
    """A double well in x[0], which x[1] follows, in arbitrary units of time and of each variable."""
    first, second = x / parameters["units"]
    return parameters["rate"] * parameters["units"] * jnp.array([first - first**3 + u[0], first - second])


def build_rescaled_field(units, rate):
    parameters, bounds = {"units": np.array(units), "rate": rate}, np.outer([-2, 2], units)
    return ctrnn.VectorField(compute_rescaled_field, 2, input_size=1, parameters=parameters, bounds=bounds)


@pytest.mark.parametrize(("units", "rate"), [([1, 1], 1), ([1e-9, 1e4], 1e6), ([1e5, 1e-7], 1e-6)])
@pytest.mark.slow
def test_equilibria_and_slow_points_do_not_depend_on_units(units, rate):
    field, expected = build_rescaled_field(units, rate), np.outer([-1, 0, 1], [1, 1])
    result = ctrnn.equilibria(field)
    np.testing.assert_allclose(result.x / units, expected, atol=1e-12)
    assert list(result.batch.stable) == [True, False, True]
    points = ctrnn.slow_points(field, (expected + 0.1) * units)
    np.testing.assert_allclose(points.x[points.reached] / units, expected, atol=1e-6)


@pytest.mark.slow
def test_basins_and_folds_do_not_depend_on_units():
    field = build_rescaled_field(units := [1e-9, 1e4], 1e6)
    result = ctrnn.basins(field, samples=64)
    reached = np.array([attractor.x / units for attractor in result.attractors])[result.labels]
    np.testing.assert_allclose(reached, np.sign(result.starts[:, [0, 0]]), atol=1e-6)
    diagram = ctrnn.continuation(ctrnn.vary(field, "u[0]")[0], (-1, 1), x0=-np.array(units))
    fold = pytest.approx(2 / 27**0.5, abs=1e-9)
    assert [(point.kind, abs(point.parameter)) for point in diagram.points] == [("fold", fold)] * 2


def test_slow_points_find_the_ghost_of_a_vector_field():
    points = ctrnn.slow_points(build_rescaled_field([1, 1], 1), [-0.7, -0.7], u=[0.4])
    np.testing.assert_allclose(points.x, -(3**-0.5), atol=1e-7)
    assert points.speed == pytest.approx([0.4 - 2 / 27**0.5])


@pytest.mark.parametrize(
    ("function", "expected"),
    [(lambda x: x * jnp.exp(-(x**2)), [0]), (lambda x: jnp.exp(-x), []), (lambda x: (0.3 - x) ** 3, [0.3])],
)
@pytest.mark.slow
def test_equilibria_exclude_asymptotes_and_merge_a_multiple_root(function, expected):
    result = ctrnn.equilibria(ctrnn.VectorField(lambda x, u, _: function(x), 1), effort=0.05)
    np.testing.assert_allclose(result.x[:, 0], expected, atol=1e-6)


@pytest.mark.slow
def test_equilibria_report_a_ring_as_one_continuum():
    result = ctrnn.equilibria(ctrnn.VectorField(lambda x, u, _: x * (1 - x @ x), 2, bounds=(-2, 2)))
    (ring,) = result.continua.values()
    assert (len(result), cdist([[0, 0]], result.x).min()) == (2, 0)
    np.testing.assert_allclose(np.linalg.norm(ring, axis=1), 1)


def test_analyses_reject_a_function_that_is_not_finite_at_the_start():
    field = ctrnn.VectorField(lambda x, u, _: jnp.log(x), 1, bounds=(-2, -1))
    for analysis in ctrnn.equilibria, ctrnn.basins, ctrnn.attractor, lambda net: ctrnn.slow_points(net, [-1]):
        with pytest.raises(ValueError, match="NaN or infinity"):
            analysis(field)


def test_vary_names_the_leaves_of_parameters():
    parameters = {"layer": {"weights": np.eye(2)}, "rates": (1.0, 2.0)}
    field = ctrnn.VectorField(lambda x, u, _: -x, 2, parameters=parameters)
    family, value = ctrnn.vary(field, "layer.weights[0, 1]")
    assert (value, family(5).parameters["layer"]["weights"].tolist()) == (0, [[1, 5], [0, 1]])
    assert ctrnn.vary(field, "rates[1]")[0](7).parameters["rates"] == (1, 7)
    with pytest.raises(ValueError, match=r"layer.weights, rates\[0\]"):
        ctrnn.vary(field, "gain")
