import json

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg

import ctrnn
from ctrnn.reports.comparison import attractors, results
from ctrnn.reports.comparison.problem import build_problem
from ctrnn.reports.comparison.results import Measurement
from ctrnn.reports.comparison.solvers import DEFAULT_SOLVERS, build_solver
from tests.cli.running import run_command

pytestmark = pytest.mark.usefixtures("step_clock")

NONSTIFF = ctrnn.Network([[0.2, -0.7], [0.5, 0.1]], bias=[0.3, -0.1], tau=[0.5, 1])
OSCILLATOR = ctrnn.Network([[1.1, -1], [1, 1.1]])
BISTABLE = ctrnn.Network([[2.0, 0], [0, 0]])
TIMES = np.linspace(0, 4, 9)


@pytest.fixture(scope="module")
def nonstiff_report(step_clock):
    return ctrnn.compare_solvers(NONSTIFF, TIMES, u=[0.4, 0.2], solvers=["auto", "scipy:LSODA"], budget=20)


def test_error_matches_independent_scipy_solution(nonstiff_report):
    def compute_velocity(_, x):
        return (np.tanh(NONSTIFF.weights @ x + NONSTIFF.bias + [0.4, 0.2]) - x) / NONSTIFF.tau

    def solve(method, rtol):
        return scipy.integrate.solve_ivp(
            compute_velocity, (0, 4), [0, 0], method, TIMES, rtol=rtol, atol=rtol / 100
        ).y

    reference = solve("DOP853", 1e-13)
    for point in nonstiff_report.forward["scipy:LSODA"].points[:6]:
        assert point.error == pytest.approx(np.abs(solve("LSODA", point.setting) - reference).max(), rel=0.01)


def test_recommended_setting_meets_target(nonstiff_report):
    best = nonstiff_report.forward["auto"].best
    loose, tight = (
        ctrnn.simulate(NONSTIFF, TIMES, u=[0.4, 0.2], rtol=rtol, atol=rtol / 100)
        for rtol in (best.setting, 1e-13)
    )
    assert np.abs(loose.x - tight.x).max() <= 1e-6
    assert (best.steps, best.rejected) == (loose.work.steps, loose.work.rejected)
    assert nonstiff_report.recommendation.startswith(
        f"Use solver='auto' with rtol={best.setting:.3g} and atol="
    )
    assert ". " not in nonstiff_report.recommendation


def test_tighter_run_is_selected_only_with_fewer_steps():
    def select_setting(*runs):
        points = [Measurement(row, results.FINISHED, *run) for row, run in enumerate(runs)]
        return results.select_fastest(points, 1e-6).setting

    assert select_setting((1e-3, 0.1, 10), (1e-7, 0.5, 40), (1e-10, 0.4, 900)) == 1  # error, seconds, steps
    assert select_setting((1e-7, 0.5, 900), (1e-10, 0.4, 700)) == 1


def test_adjoint_rates_match_jacobian_eigenvalues(nonstiff_report):
    equilibrium = ctrnn.relax(NONSTIFF, u=[0.4, 0.2]).x
    rates = np.abs(
        np.linalg.eigvals(
            (np.eye(2) - (1 - equilibrium[:, None] ** 2) * NONSTIFF.weights) / NONSTIFF.tau[:, None]
        )
    )
    assert (nonstiff_report.adjoint.fastest_rate, nonstiff_report.adjoint.slowest_rate) == pytest.approx(
        (max(rates), min(rates))
    )
    assert [entry.outcome for entry in nonstiff_report.adjoint.entries] == ["met the target"] * 2


def test_gradient_methods_converge_to_same_gradient(nonstiff_report):
    by_name = {entry.name: entry for entry in nonstiff_report.gradients}
    assert set(by_name) == {"adjoint", "direct", "neumann", "unrolled", "bptt"}
    assert all(entry.best.error <= 1e-6 for entry in nonstiff_report.gradients)
    assert all(by_name[name].points[0].error > 1e-3 for name in ["neumann", "unrolled", "bptt"])


def test_report_serializes_to_json_and_html(nonstiff_report):
    findings = json.loads(nonstiff_report.to_json())
    assert findings["recommendation"] == nonstiff_report.recommendation
    for solver in findings["forward"]["solvers"]:
        history = solver["step_history"]
        assert np.compress(history["accepted"], history["sizes"]).sum() == pytest.approx(4, rel=0.2)
    assert nonstiff_report.to_html().count("<img") == 5


def test_report_names_solver_that_converges_to_unstable_equilibrium():
    report = ctrnn.compare_solvers(
        OSCILLATOR, np.linspace(0, 200, 9), x0=[1e-7, 0], solvers=["scipy:Radau"], target=1e-2, budget=0.3
    )
    assert report.forward["scipy:Radau"].points[0].attractor == attractors.UNSTABLE_POINT
    assert "Converged to an unstable equilibrium: scipy:Radau (rtol=0.01" in str(report)
    assert (report.forward.attractors, report.adjoint) == (["OSCILLATING"], None)
    assert "no adjoint system" in report.to_html()


def test_final_states_are_classified_by_basin():
    final_states = [[0.1, 0.5], [-0.1, 0.0], [0.0, 0.0]]
    points = [Measurement(1, results.FINISHED, final_states=np.array([state])) for state in final_states]
    statuses = attractors.classify_final_states(
        build_problem(BISTABLE, TIMES, None, None), np.array([[0.9, 0.0]]), points
    )
    assert statuses == ["STABLE"]
    assert [point.attractor for point in points] == [
        attractors.SAME,
        attractors.DIFFERENT,
        attractors.UNSTABLE_POINT,
    ]


def test_report_lists_failed_and_timed_out_solvers():
    stiff = NONSTIFF.replace(tau=[1e-9, 1])
    report = ctrnn.compare_solvers(stiff, TIMES, solvers=["euler", "scipy:RK45"], budget=0.3, learning=False)
    assert report.forward.stiffness > 1e8
    assert [entry.outcome for entry in report.forward.entries] == [results.TIMED_OUT] * 2
    assert report.forward["euler"].points[0].outcome == results.FAILED
    assert report.recommendation.startswith("No solver reached")
    assert report.to_html().count(results.TIMED_OUT) == 2


def test_constant_trajectory_is_not_ranked():
    report = ctrnn.compare_solvers(BISTABLE, TIMES, solvers=["auto", "scipy:LSODA"], budget=0.2)
    assert "cannot rank" in report.recommendation
    assert "stays at an unstable equilibrium" in str(report)


@pytest.mark.slow
def test_chaotic_trajectory_is_not_ranked():
    chaotic = ctrnn.Network.random(64, gain=5)
    report = ctrnn.compare_solvers(chaotic, [0, 300], x0=0.1, solvers=["auto"], budget=0.1, learning=False)
    assert report.recommendation.startswith("No solver can be ranked")


LINEAR = ctrnn.Network(NONSTIFF.weights, tau=NONSTIFF.tau, activation="linear", inputs=[1])
LINEAR_FIELD = ctrnn.VectorField(
    lambda x, u, _: (LINEAR.weights @ x - x + jnp.array([0, u[0]])) / LINEAR.tau, 2, input_size=1
)
INITIAL_STATES = np.array([[1.0, 0], [0, -1]])
INPUTS = {
    "held": (ctrnn.Signal([1, 2.25], [[1.0], [-1]]), lambda t: 1 if t < 2.25 else -1),
    "ramp": (ctrnn.Signal([1, 5], [[1.0], [3]], hold=False), lambda t: (1 + t) / 2),
    "function": (lambda t: jnp.sin(t)[None], np.sin),
}


@pytest.mark.parametrize("system", [LINEAR, LINEAR_FIELD], ids=["network", "vector field"])
@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("name", ["scipy:Radau", pytest.param("diffrax:Tsit5", marks=pytest.mark.slow)])
def test_peer_solver_matches_analytic_solution(name, kind, system):
    u, input_function = INPUTS[kind]
    matrix = (LINEAR.weights - np.eye(2)) / LINEAR.tau[:, None]
    forced_response, _ = scipy.integrate.quad_vec(
        lambda t: scipy.linalg.expm((5 - t) * matrix)[:, 1] * input_function(t), 1, 5, points=[2.25]
    )
    result = build_solver(build_problem(system, 1 + TIMES, INITIAL_STATES, u), name).solve(1e-9, 10_000)
    np.testing.assert_allclose(
        result.x[:, -1], INITIAL_STATES @ scipy.linalg.expm(4 * matrix).T + forced_response, atol=1e-7
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"times": [0]}, "start and an end"),
        ({"solvers": "auto"}, "list of names"),
        ({"solvers": ["rk4"]}, "rk4"),
        ({"target": 0}, "target"),
        ({"budget": -1}, "budget"),
        ({"y": [1, 2, 3]}, "y"),
    ],
)
def test_compare_solvers_rejects_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        ctrnn.compare_solvers(NONSTIFF, **{"times": TIMES} | options)


def test_command_prints_only_json(capsys, tmp_path):
    np.savetxt(tmp_path / "w.txt", NONSTIFF.weights)
    options = ["--tau", "0.01,1", "--solvers", "auto, scipy:BDF", "--no-learning", "--budget", 0.2]
    status, out, _ = run_command(
        capsys, "compare", tmp_path / "w.txt", *options, "--json", "-o", tmp_path / "r.html"
    )
    findings = json.loads(out)
    assert (status, findings["duration"], findings["gradients"]) == (0, 20, None)
    assert 50 < findings["forward"]["stiffness"] < 200
    assert "scipy:BDF" in (tmp_path / "r.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_all_solvers_meet_target_on_batch_in_activation_form():
    net = ctrnn.Network.random(5, form="activation", activation="logistic", inputs=[0, 1], outputs=[4])
    report = ctrnn.compare_solvers(net, TIMES, u=[[1, 0], [0, 1], [2, 2]], target=1e-3, budget=2)
    assert {entry.name for entry in report.forward.entries} == set(DEFAULT_SOLVERS)
    for entry in [*report.forward.entries, *report.adjoint.entries]:
        assert (entry.name, entry.outcome, entry.best.attractor) == (entry.name, "met the target", "same")
    assert all(entry.best for entry in report.gradients)


def test_errors_are_relative_to_small_state_scale():
    net, options = ctrnn.Network([[0.5]], activation="linear"), {"solvers": ["auto"], "learning": False}
    small, large = (ctrnn.compare_solvers(net, [0, 5, 10], u=size, **options) for size in (3e-13, 0.3))
    errors = [[point.error for point in report.forward["auto"].points[:3]] for report in (small, large)]
    np.testing.assert_allclose(*errors, rtol=0.5)
