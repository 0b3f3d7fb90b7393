import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import expit, logit

import ctrnn
from ctrnn import Network
from ctrnn.bifurcation.families import vary
from tests.analysis.networks import build_low_rank, build_neuron, build_oscillator, build_switches


def list_bifurcations(diagram):
    assert diagram.finished
    return [(point.kind, pytest.approx(point.parameter, abs=1e-9)) for point in diagram.points]


def count_equilibria(diagram, value):
    return sum(np.count_nonzero(np.diff(branch.parameter > value)) for branch in diagram.branches)


@pytest.mark.parametrize("span", [(-5, -1), (100, -100)])
def test_continuation_finds_two_folds_on_one_branch(span):
    diagram = ctrnn.continuation(build_neuron, span)
    assert list_bifurcations(diagram) == [("fold", -3.4150929106), ("fold", -2.5849070894)]
    assert "fold at -3.415093, fold at -2.584907" in repr(diagram)
    (branch,) = diagram.branches
    x = branch.x[:, 0]
    assert sorted(branch.parameter[[0, -1]]) == sorted(span)
    np.testing.assert_allclose(expit(6 * x + branch.parameter), x, atol=1e-12)
    np.testing.assert_array_equal(branch.stable, 6 * x * (1 - x) < 1 - 1e-6)
    assert diagram.points[0].x == pytest.approx(0.5 + 12**-0.5, abs=1e-9)


def test_continuation_resolves_folds_near_a_cusp():
    diagram = ctrnn.continuation(lambda b: Network([[4.02]], bias=b, activation="logistic"), (-9, 9), x0=[0])
    rates = 0.5 + np.array([1, -1]) * (0.25 - 1 / 4.02) ** 0.5
    assert list_bifurcations(diagram) == [("fold", bias) for bias in logit(rates) - 4.02 * rates]


def test_continuation_finds_beers_hopf_point():
    diagram = ctrnn.continuation(build_oscillator, (3, 5))
    assert list_bifurcations(diagram) == [("hopf", 4)]
    assert diagram.points[0].frequency == pytest.approx(0.25)


def test_continuation_finds_a_hopf_point_in_tau():
    family, value = vary(Network([[2, -3], [3, -2]]), "tau[1]")
    assert (value, list_bifurcations(ctrnn.continuation(family, (1e-3, 10)))) == (1, [("hopf", 3)])


@pytest.mark.parametrize(("span", "x0"), [((0, 2), [0.0]), ((2, 0), [1.0])])
def test_continuation_finds_a_pitchfork_from_either_branch(span, x0):
    diagram = ctrnn.continuation(lambda gain: Network([[gain]]), span, x0=x0)
    assert list_bifurcations(diagram) == [("branch", 1)]
    assert (count_equilibria(diagram, 0.5), count_equilibria(diagram, 1.5)) == (1, 3)
    ends = {
        round(b.x[k, 0], 6): b.stable[k] for b in diagram.branches for k in (0, -1) if b.parameter[k] == 2
    }
    assert ends == {0: False, 0.957504: True, -0.957504: True}


@pytest.mark.parametrize("bias", [1e-3, 1e-6])
def test_imperfect_pitchfork_is_a_fold(bias):
    diagram = ctrnn.continuation(lambda gain: Network([[gain]], bias=bias), (0, 2))
    x = brentq(lambda x: np.arctanh(x) - x / (1 - x * x) - bias, -0.9, 0, xtol=1e-15)
    assert list_bifurcations(diagram) == [("fold", 1 / (1 - x * x))]


@pytest.mark.slow
def test_branch_switching_reaches_all_nine_equilibria():
    diagram = ctrnn.continuation(build_switches, (2, 7), x0=[0.5, 0.5])
    assert list_bifurcations(diagram)[:2] == [("branch", 3), ("branch", 5)]
    assert [count_equilibria(diagram, weight) for weight in (2.5, 4, 5.5, 6.5)] == [1, 3, 5, 9]


def test_branch_switching_handles_a_double_branch_point():
    diagram = ctrnn.continuation(lambda gain: Network(gain * np.eye(2)), (0.5, 2), x0=[0, 0])
    assert (list_bifurcations(diagram), count_equilibria(diagram, 1.5)) == ([("branch", 1)], 9)


def test_continuation_finds_a_transcritical_point():
    diagram = ctrnn.continuation(lambda w: Network([[w]], activation=lambda a: a - a * a), (0.5, 2), x0=[0])
    assert (list_bifurcations(diagram), count_equilibria(diagram, 0.7), count_equilibria(diagram, 1.5)) == (
        [("branch", 1)],
        2,
        2,
    )


def test_continuation_finds_a_closed_branch():
    diagram = ctrnn.continuation(lambda p: build_neuron(-2.7 + p * p), (-1, 1))
    radius = (2.7 - 2.5849070894) ** 0.5
    assert (list_bifurcations(diagram), count_equilibria(diagram, 0.1)) == (
        [("fold", -radius), ("fold", radius)],
        3,
    )


def test_continuation_crosses_relu_kinks():
    family = vary(Network([[0, -2], [-2, 0]], activation="relu"), "u[1]", u=[1, 0])[0]
    assert list_bifurcations(ctrnn.continuation(family, (-1, 3))) == [("fold", 0.5), ("fold", 2)]


@pytest.mark.slow
def test_jax_family_runs_in_float64():
    def family(weight):
        return Network(jnp.zeros((1, 1)).at[0, 0].set(weight))

    assert list_bifurcations(ctrnn.continuation(family, (0.3, 1.7), x0=[0])) == [("branch", 1)]


def test_low_rank_network_branches_at_unit_loop_gain():
    net = build_low_rank(60, [1.0])
    diagram = ctrnn.continuation(vary(net, "gain")[0], (0, 2))
    assert list_bifurcations(diagram) == [("branch", 1 / np.trace(net.weights))]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ctrnn.continuation(build_neuron, (1, 1)), "span"),
        (lambda: ctrnn.continuation(lambda p: [[p]], (0, 1)), "must return a ctrnn.Network"),
        (lambda: vary(build_switches(), "weights[0,2]"), "not an entry"),
        (lambda: vary(build_switches(), "colour"), "parameter must be"),
    ],
)
def test_invalid_argument_names_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_continuation_passes_two_close_branch_points():
    diagram = ctrnn.continuation(lambda gain: Network(gain * np.diag([1, 1.004])), (0, 1000), x0=[0, 0])
    assert list_bifurcations(diagram) == [("branch", 1 / 1.004), *3 * [("branch", 1)]]
    assert count_equilibria(diagram, 500) == 9


def test_asymptotic_branch_has_no_bifurcation():
    diagram = ctrnn.continuation(lambda p: Network([[p, 0], [-0.1, 0.5]], activation="softplus"), (0, 2))
    assert diagram.points == []
    family = vary(Network([[6.7, -0.12], [-0.54, 4.6]], activation="softplus"), "gain")[0]
    assert [point.kind for point in ctrnn.continuation(family, (0, 2)).points] == ["fold"]


def test_continuation_finds_a_short_closed_branch():
    diagram = ctrnn.continuation(lambda p: build_neuron(-2.7 + p * p), (-1, 7))
    assert count_equilibria(diagram, 0.1) == 3
