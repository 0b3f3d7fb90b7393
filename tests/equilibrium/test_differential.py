"""A seeded sample of `benchmarks.verdicts`, and circuits in which a small residual hides another basin."""

import jax
import numpy as np
import pytest

import ctrnn
from ctrnn import Status
from tests.equilibrium.differential import find_boundary_starts, grade_answer, integrate_reference
from tests.equilibrium.families import FAMILIES, generate_case

# Weights, bias, tau, activation and start.
CIRCUITS = {
    "up state": ([[20, -10], [19, -3]], [-3.2, -3.4], [0.01, 0.05], "logistic", [0, 0]),
    "slow inhibition": ([[12, -6], [10, -2]], [-0.9, -0.5], [1, 15], "logistic", [0, 0.5]),
    "excitable pair": ([[15, -12], [4, 0]], [-2.4, -2.5], [1, 3.2], "logistic", [0.04, 0.07]),
    "weak competition": ([[0, -2], [-2, 0]], [0.03, 0.02], 1, "relu", [0.05, 0.1]),
    "competition after a long decay": (
        [[0.2, -1.6], [-1.5, 0.2]],
        [6e-13, 8e-13],
        [1, 1.1],
        "relu",
        [1, 0.9],
    ),
}


def build_circuit(name):
    weights, bias, tau, activation, start = CIRCUITS[name]
    return ctrnn.Network(weights, bias=bias, tau=tau, activation=activation), np.array(start, float)


def grade_batch(net, starts):
    result = ctrnn.relax(net, x0=starts, throw=False)
    return {grade_answer(net, *case) for case in zip(starts, result.status, result.x, strict=True)}


@pytest.mark.parametrize("name", CIRCUITS)
def test_textbook_circuit_agrees_with_lsoda(name):
    net, start = build_circuit(name)
    assert grade_batch(net, start[None]) == {"right"}


def test_gradient_uses_the_equilibrium_that_the_flow_reaches():
    net, start = build_circuit("up state")
    assert ctrnn.gradient(net, None, integrate_reference(net, start).x).loss < 1e-15


@pytest.mark.slow
@pytest.mark.parametrize("name", ["up state", "weak competition", "competition after a long decay"])
@pytest.mark.parametrize("uses_float64", [False, True])
def test_traced_relax_agrees_with_lsoda(name, uses_float64):
    net, start = build_circuit(name)
    with jax.enable_x64(uses_float64):
        result = jax.jit(lambda net, start: ctrnn.relax(net, x0=start))(net, start)
    expected = integrate_reference(net, start).x
    np.testing.assert_allclose(result.x, expected, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize("family", FAMILIES)
def test_pairs_agree_with_lsoda(family):
    for seed in range(1 if family == "near Hopf" else 12):
        assert grade_batch(*generate_case(family, 2, seed)) == {"right"}, seed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "size"), [("Wilson-Cowan", 12), ("non-normal", 12), ("embedded pair", 40), ("Hopfield", 200)]
)
def test_populations_agree_with_lsoda(family, size):
    for seed in range(2):
        assert grade_batch(*generate_case(family, size, seed)) == {"right"}, seed


@pytest.mark.parametrize("family", ["Wilson-Cowan", "winner-take-all", "Hopfield"])
def test_answer_changes_on_the_true_basin_boundary(family):
    cases = (generate_case(family, 2, seed) for seed in range(12))
    boundaries = [(net, find_boundary_starts(net, starts)) for net, starts in cases]
    assert set().union(*(grade_batch(*case) for case in boundaries if case[1] is not None)) == {"right"}


def test_grader_detects_a_wrong_basin():
    net, start = build_circuit("up state")
    down_state = integrate_reference(net, [0.058, 0.075]).x
    assert grade_answer(net, start, Status.STABLE, down_state) == "wrong"


def test_finite_time_blow_up_is_diverged():
    net, starts = generate_case("supralinear", 2, 146)
    assert ctrnn.relax(net, x0=starts[3], throw=False).status == Status.DIVERGED


def test_relu_cycle_that_grazes_the_threshold_is_oscillating():
    net, starts = generate_case("inhibition-stabilised", 2, 813)
    assert ctrnn.relax(net, x0=starts[2], throw=False).status == Status.OSCILLATING


@pytest.mark.parametrize("seed", [197, 218, 526])
def test_tol_holds_in_a_strongly_non_normal_network(seed):
    net, starts = generate_case("non-normal", 2, seed)
    expected = np.linalg.solve(np.eye(2) - net.weights, net.bias)
    np.testing.assert_allclose(
        ctrnn.relax(net, x0=starts).x,
        [expected] * 4,
        atol=1e-8 * np.linalg.norm(net.weights * expected, axis=1).max(),
        rtol=0,
    )


def test_no_difference_mode_escapes_the_probe():
    # At the origin the slopes are 1 and the start is the equilibrium, so only the probe can detect it.
    unit_count = 32
    for first, second in zip(*np.triu_indices(unit_count, 1), strict=True):
        mode = np.eye(unit_count)[first] - np.eye(unit_count)[second]
        result = ctrnn.relax(ctrnn.Network(0.505 * np.outer(mode, mode)), throw=False)
        assert result.status == Status.UNSTABLE


def test_mode_orthogonal_to_another_networks_probe_is_found():
    from ctrnn.equilibrium.refinement import cast_to_working_precision
    from ctrnn.equilibrium.richardson import draw_probe

    probe = np.asarray(
        draw_probe(cast_to_working_precision(ctrnn.Network(np.zeros((32, 32))).bind_input()), 32), float
    )
    mode = np.r_[probe[1], -probe[0], np.zeros(30)] / np.hypot(*probe[:2])
    assert ctrnn.relax(ctrnn.Network(1.01 * np.outer(mode, mode)), throw=False).status == Status.UNSTABLE
