import subprocess
import sys

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import ctrnn
from ctrnn import Status
from tests.equilibrium.oracle import HARD_CASES, build_network, integrate_flow

NET = ctrnn.Network([[0.4, -0.9], [0.7, 0.2]], bias=[0.1, -0.3])
U = np.array([[0.5, 0.0], [-1.0, 0.3], [0.2, 0.9]])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"check": "eigenvalues"},
        {"solver": "explicit"},
        {"solver": "stiff"},
        {"solver": "euler", "dt": 0.1},
        {"solver": "scipy:LSODA"},
        {"solver": diffrax.Dopri5()},
    ],
    ids=str,
)
def test_every_solver_converges_within_tol(options):
    result = ctrnn.relax(NET, u=U, **options)
    np.testing.assert_allclose(result.x, [integrate_flow(NET, [0, 0], u) for u in U], atol=1e-8)
    assert result.work.steps > 0
    assert result.work.check == ("eigenvalues" if options else "probe")


def test_result_has_a_batch_axis_only_if_an_argument_does():
    single = ctrnn.relax(NET, u=U[0])
    assert single.x.shape == (2,)
    assert single.status is Status.STABLE
    assert ctrnn.relax(NET, u=U[:1]).x.shape == (1, 2)
    assert ctrnn.relax(NET, u=U[0], x0=U).x.shape == (3, 2)
    np.testing.assert_allclose(ctrnn.relax(NET, u=pd.DataFrame(U)).x[0], single.x, atol=1e-8)


def test_start_at_the_equilibrium_takes_no_step():
    result = ctrnn.relax(NET, u=U, tol=1e-13).x
    assert ctrnn.relax(NET, u=U, x0=result).work.steps == 0


def test_failed_pattern_does_not_affect_the_others():
    point, cycle = HARD_CASES["bistable_point"], HARD_CASES["bistable_cycle"]
    net, starts = build_network(point), [point["x0"]] * 5 + [cycle["x0"]]
    result = ctrnn.relax(net, x0=starts, throw=False)
    assert list(result.status) == [Status.STABLE] * 5 + [Status.OSCILLATING]
    np.testing.assert_allclose(result.x[:5], [point["x"]] * 5, atol=2e-6)
    with pytest.raises(ctrnn.ConvergenceError, match="OSCILLATING: pattern 5 kept moving"):
        ctrnn.relax(net, x0=starts)


@pytest.mark.parametrize("budget", [{"max_time": 0.5}, {"max_steps": 3}])
def test_exhausted_limit_gives_unfinished(budget):
    assert ctrnn.relax(NET, u=U[0], throw=False, **budget).status == Status.UNFINISHED


@pytest.mark.parametrize("solver", ["auto", "explicit"])
@pytest.mark.parametrize("tol", [0.1, 0.01])
def test_loose_tolerance_does_not_stop_in_a_bottleneck(tol, solver):
    ghost = HARD_CASES["ghost"]
    result = ctrnn.relax(build_network(ghost), x0=[[0.0], [0.19], [0.21]], tol=tol, solver=solver)
    np.testing.assert_allclose(result.x, [ghost["x"]] * 3, atol=tol)


def test_focus_is_classified_by_the_probe():
    spiral = ctrnn.Network([[0, 2], [-2, 0]])
    result = ctrnn.relax(spiral, u=U / 10)
    np.testing.assert_allclose(result.x, [integrate_flow(spiral, [0, 0], u) for u in U / 10], atol=1e-8)
    assert result.work.check == "probe"


@pytest.mark.parametrize("scale", [1e-7, 1e-11])
def test_relu_network_has_the_same_winner_under_a_tiny_input(scale):
    net = ctrnn.Network([[0, -2], [-3, 0]], activation="relu")
    result = ctrnn.relax(net, u=[[scale, 0.9 * scale], [1, 0.9]])
    np.testing.assert_allclose(
        result.x / [[scale], [1]], [integrate_flow(net, [0, 0], [1, 0.9])] * 2, atol=1e-7
    )


def test_large_start_or_input_is_not_divergence():
    np.testing.assert_allclose(ctrnn.relax(NET, x0=[1e40, 0]).x, integrate_flow(NET, [0, 0]), atol=1e-8)
    linear = NET.replace(activation="linear", bias=0)
    expected = np.linalg.solve(np.eye(2) - NET.weights, [1e35, 1e35])
    np.testing.assert_allclose(ctrnn.relax(linear, u=1e35).x, expected, rtol=1e-8)
    assert ctrnn.relax(linear.replace(weights=2 * np.eye(2)), u=1e35, throw=False).status == Status.DIVERGED


def test_relax_terminates_for_tau_ratio_beyond_float32():
    result = ctrnn.relax(NET.replace(tau=[1e-25, 1e25]), u=U[0])
    np.testing.assert_allclose(result.x, integrate_flow(NET, [0, 0], U[0]), atol=1e-8)


@pytest.mark.parametrize(("factor", "message"), [(np.nan, "must be finite"), (-1, "tau must be positive")])
def test_invalid_network_from_an_optimizer_is_rejected(factor, message):
    with pytest.raises(ValueError, match=message):
        ctrnn.relax(jax.tree.map(lambda leaf: factor * leaf, NET), u=U)


def test_custom_activation_is_retraced_on_each_call():
    gain = 1.0
    net = NET.replace(activation=lambda a: jnp.tanh(gain * a))
    np.testing.assert_allclose(ctrnn.relax(net, u=U).x, ctrnn.relax(NET, u=U).x, atol=2e-8)
    gain = 0.5
    halved = NET.replace(weights=NET.weights / 2, bias=NET.bias / 2)
    np.testing.assert_allclose(ctrnn.relax(net, u=U).x, ctrnn.relax(halved, u=U / 2).x, atol=2e-8)


def test_new_weights_inputs_tolerances_and_batch_sizes_compile_nothing(compilations):
    ctrnn.gradient(NET, U, U)
    compilations.clear()
    ctrnn.gradient(NET.replace(weights=NET.weights.T), np.tile(U, (9, 1)), U[0], tol=1e-5)
    assert not compilations


def test_no_global_setting_changes_and_no_heavy_library_loads():
    program = """
import sys, jax, ctrnn
assert ctrnn.relax(ctrnn.Network([[0.5]]), u=[1.0]).x.dtype == "float64"
assert not jax.config.jax_enable_x64
assert not {"matplotlib", "pandas"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_concrete_call_inside_jit_uses_float64():
    def scale_equilibria(scale):
        result = ctrnn.relax(NET, u=U)
        assert result.x.dtype == np.float64
        return scale * result.x

    np.testing.assert_allclose(jax.jit(scale_equilibria)(1.0), ctrnn.relax(NET, u=U).x, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"u": [1, 2, 3]}, r"u must have shape \(2,\) or \(K, 2\)"),
        ({"u": [np.nan, 0]}, r"u\[0\] is nan"),
        ({"u": np.ma.masked_greater(U, 0.6)}, r"u\[2, 1\] is nan"),
        ({"x0": [[0, np.inf]]}, r"x0\[0, 1\] is inf"),
        ({"u": np.zeros((0, 2))}, "empty batch"),
        ({"u": U, "x0": U[:2]}, "u has 3, x0 has 2"),
        ({"u": ["a", "b"]}, "real numbers"),
        ({"u": np.sin}, "real numbers: got ufunc"),
        ({"tol": 0}, "tol must be greater than 0"),
        ({"check": "none"}, "check must be one of"),
        ({"solver": "euler"}, "dt"),
        ({"solver": "rk4"}, "solver"),
        ({"devices": 2}, "devices must be"),
    ],
)
def test_invalid_argument_raises_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        ctrnn.relax(NET, **arguments)


def test_missing_pandas_value_is_rejected_as_nan():
    with pytest.raises(ValueError, match=r"u\[1, 0\] is nan"):
        ctrnn.relax(NET, u=pd.DataFrame([[1, 2], [None, 3]], dtype="Int64"))
