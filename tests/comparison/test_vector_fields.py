import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import ctrnn
from ctrnn.reports.comparison.attractors import classify_final_states
from ctrnn.reports.comparison.problem import build_problem
from ctrnn.reports.comparison.results import FINISHED, TIMED_OUT, Measurement
from ctrnn.reports.comparison.solvers import build_solver

pytestmark = pytest.mark.usefixtures("step_clock")


def van_der_pol(x, u, mu):
    return [x[1], mu * (1 - x[0] ** 2) * x[1] - x[0]]


def wilson_cowan(x, u, parameters):
    return (-x + (1 - x) * jax.nn.sigmoid(parameters["weights"] @ x + u)) / parameters["tau"]


def concentric_cycles(x, u, _):
    squared_radius = x @ x  # stable cycles at radius 1 and 3
    growth = -(squared_radius - 1) * (squared_radius - 4) * (squared_radius - 9) / 100
    return growth * x + jnp.array([-x[1], x[0]])


CONCENTRIC_CYCLES = ctrnn.VectorField(concentric_cycles, 2)
VAN_DER_POL = ctrnn.VectorField(van_der_pol, 2, parameters=100.0)
WILSON_COWAN = ctrnn.VectorField(
    wilson_cowan,
    2,
    input_size=2,
    parameters={"weights": np.array([[3.0, -4], [3, -1]]), "tau": np.array([1.0, 2])},
    bounds=(0, 1),
)


def test_map_is_rejected():
    with pytest.raises(ValueError, match="Network or a VectorField; got a Map"):
        ctrnn.compare_solvers(VAN_DER_POL.discretize(0.1), [0, 1])


@pytest.mark.parametrize("method", ["BDF", "Radau"])
def test_scipy_does_the_same_work_as_with_a_handwritten_jacobian(method):
    def compute_jacobian(_, x):
        return [[0, 1], [-200 * x[0] * x[1] - 1, 100 * (1 - x[0] ** 2)]]

    options = {"rtol": 1e-6, "atol": 1e-8, "jac": compute_jacobian}
    expected = solve_ivp(lambda _, x: van_der_pol(x, None, 100), (0, 50), [2, 0], method, **options)
    output = build_solver(build_problem(VAN_DER_POL, [0, 50], [2, 0], None), f"scipy:{method}").solve(
        1e-6, 999
    )
    assert (output.steps[0], output.evaluations[0]) == (len(expected.t) - 1, expected.nfev)
    np.testing.assert_allclose(output.x[0, -1], expected.y[:, -1], rtol=1e-9)


def decay_in_place(x, u, rate):
    x *= -rate  # would modify a NumPy array
    return x


@pytest.mark.parametrize(
    ("function", "uses_numpy"),
    [
        (lambda x, u, rate: -rate * x[0], True),
        (lambda x, u, rate: jnp.negative(rate * x), False),
        (lambda x, u, rate: x.at[0].multiply(-rate), False),
        (decay_in_place, False),
    ],
)
def test_scipy_calls_the_function_directly_only_if_it_runs_in_numpy(function, uses_numpy):
    states = []

    def record_call(x, u, rate):
        states.append(x)
        return function(x, u, rate)

    problem = build_problem(ctrnn.VectorField(record_call, 1, parameters=2.0), [0, 1], 1.0, None)
    output = build_solver(problem, "scipy:RK45").solve(1e-9, 999)
    assert output.x[0, -1] == pytest.approx(np.exp(-2), rel=1e-8)
    assert (len(states) > output.evaluations[0]) == uses_numpy


@pytest.mark.slow
def test_van_der_pol_is_stiff_and_oscillates():
    solvers = ["auto", "euler", "scipy:LSODA"]
    report = ctrnn.compare_solvers(
        VAN_DER_POL, np.linspace(0, 200, 9), x0=[2, 0], solvers=solvers, target=1e-4, budget=1
    )
    assert report.forward.fastest_rate == pytest.approx(300, rel=0.02)  # mu (x² - 1) at x = 2
    assert [report.forward[name].outcome == "met the target" for name in solvers] == [True, False, True]
    assert (report.forward.attractors, report.gradients) == (["OSCILLATING"], None)
    assert {run.attractor for run in report.forward["auto"].points if run.outcome != TIMED_OUT} == {"same"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("system", "final_states", "expected"),
    [
        (VAN_DER_POL, [[1.7, -0.009], [1.3, -0.02], [-1.9, 0.007], [1.05, -0.1]], ["same"] * 3),
        (CONCENTRIC_CYCLES, [[1, 0], [0, 1.2], [0, 3]], ["same", "different"]),
    ],
)
def test_limit_cycles_are_compared_independently_of_phase(system, final_states, expected):
    reference, *others = np.array(final_states, float)[:, None]
    runs = [Measurement(1, FINISHED, final_states=state) for state in others]
    problem = build_problem(system, [0, 200], reference, None)
    assert classify_final_states(problem, reference, runs) == ["OSCILLATING"]
    assert [run.attractor for run in runs] == expected


@pytest.mark.slow
def test_wilson_cowan_compares_parameter_gradients_and_omits_the_adjoint_system():
    solvers = ["auto", "diffrax:Tsit5", "scipy:LSODA"]
    report = ctrnn.compare_solvers(
        WILSON_COWAN, np.linspace(0, 10, 9), u=[[0.5, -1], [1, 0]], solvers=solvers
    )
    assert {(entry.outcome, entry.best.attractor) for entry in report.forward.entries} == {
        ("met the target", "same")
    }
    outcomes = {entry.name: entry.outcome for entry in report.gradients}
    assert outcomes == dict.fromkeys(["adjoint", "direct", "bptt"], "met the target")
    assert json.loads(report.to_json())["adjoint"] is None
    page = report.to_html()
    assert "Vector field wilson_cowan" in page
    assert "Adjoint system" not in page


@pytest.mark.slow
def test_field_without_parameters_has_no_gradient_section():
    gompertz = ctrnn.VectorField(lambda x, u, _: -x * jnp.log(x), 1, bounds=(0.1, 2))  # NaN at the origin
    report = ctrnn.compare_solvers(gompertz, [0, 1, 3], x0=0.2, solvers=["auto"])
    assert (report.forward.attractors, report.forward.scale, report.gradients) == (["STABLE"], 1, None)
    assert report.recommendation.startswith("Use solver='auto'")
