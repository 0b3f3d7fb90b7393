import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import ctrnn
from ctrnn.solvers import driver
from tests.solvers.oracle import TIMES, build_batch, build_network


def test_result_has_a_batch_axis_only_if_an_argument_has_one():
    net, (x0, u) = build_network(readout=np.ones((2, 4))), build_batch()
    single = ctrnn.simulate(net, pd.Series(TIMES), x0=list(x0[0]), u=u[0])
    assert (single.x.shape, single.output.shape, single.ok.shape) == ((21, 4), (21, 2), ())
    np.testing.assert_allclose(single.output[:, 0], single.x.sum(axis=1))
    assert ctrnn.simulate(net, TIMES, u=u[:1]).x.shape == (1, 21, 4)
    assert "tsit5" in repr(single)


def test_single_time_returns_x0():
    x0, _ = build_batch()
    result = ctrnn.simulate(build_network(), [3.0], x0=x0)
    assert result.ok.all()
    np.testing.assert_array_equal(result.x, x0[:, None])


@pytest.mark.parametrize("stiff", [False, True])
def test_chunked_batch_matches_separate_runs(stiff, monkeypatch):
    net, (x0, u) = build_network(stiff=stiff), build_batch(size=70)
    with monkeypatch.context() as patch:
        patch.setattr(driver, "CHUNK_BYTES", 10**9 if stiff else 50_000)  # memory for all threads, or for one
        chunked = ctrnn.simulate(net, TIMES, x0=x0, u=u)
    for rows in (slice(0, 3), slice(67, 70)):
        np.testing.assert_allclose(
            ctrnn.simulate(net, TIMES, x0=x0[rows], u=u[rows]).x, chunked.x[rows], atol=1e-12
        )


def test_devices_give_the_same_states():
    net, (x0, u) = build_network(), build_batch(size=3)
    sharded = ctrnn.simulate(net, TIMES, x0=x0, u=u, devices="all")
    np.testing.assert_allclose(sharded.x, ctrnn.simulate(net, TIMES, x0=x0, u=u).x, atol=1e-12)


def test_new_values_and_batch_sizes_do_not_recompile(caplog):
    x0, u = build_batch(size=70)
    ctrnn.simulate(build_network(), TIMES, x0=x0[:4], u=u[:4])
    with jax.log_compiles():
        for size, count in [(1, 2), (3, 127), (70, 50)]:
            options = {"x0": u[:size], "u": x0[0], "rtol": 1e-3, "atol": 0, "max_steps": 999}
            ctrnn.simulate(build_network(seed=5), np.linspace(2, 9, count), **options)
        assert "Compiling" not in caplog.text
        ctrnn.simulate(build_network(), np.arange(2**14))
    assert "Compiling" in caplog.text


@pytest.mark.parametrize("solver", ["auto", "stiff", "scipy:LSODA", "scipy:RK45"])
def test_overflowing_pattern_does_not_affect_the_others(solver):
    net, times = ctrnn.Network([[0.0, 0], [0, 301]], activation="linear"), np.linspace(0, 4, 5)
    options = {"x0": [[1.0, 0], [1, 1]], "solver": solver, "rtol": 1e-4}
    result = ctrnn.simulate(net, times, throw=False, **options)
    assert result.ok.tolist() == [True, False]
    np.testing.assert_allclose(result.x[0, :, 0], np.exp(-times), atol=1e-3)
    assert np.isfinite(result.x[1, :2]).all()
    assert np.isnan(result.x[1, 3:]).all()
    with pytest.raises(ctrnn.ConvergenceError, match=r"t = 2\.\d+, pattern 1 grew without bound"):
        ctrnn.simulate(net, times, **options)


@pytest.mark.parametrize("solver", ["auto", "scipy:RK45", "scipy:LSODA"])
def test_nan_input_fails_within_few_steps(solver):
    result = ctrnn.simulate(
        ctrnn.Network([[0.0]]), TIMES, u=lambda t: jnp.sqrt(1.1 - t), solver=solver, throw=False
    )
    assert not result.ok
    assert result.work.steps + result.work.rejected < 1000
    assert np.isnan(result.x[6:]).all()


def test_max_steps_raises_convergence_error():
    x0, u = build_batch()
    with pytest.raises(ctrnn.ConvergenceError, match="patterns 0, 1, 2, 3 reached max_steps = 500"):
        ctrnn.simulate(build_network(stiff=True), TIMES, x0=x0, u=u, solver="explicit", max_steps=500)


def test_history_records_steps_beyond_the_initial_capacity():
    x0, u = build_batch()
    result = ctrnn.simulate(
        build_network(stiff=True), TIMES, x0=x0, u=u, solver="explicit", record_steps=True
    )
    for history, steps, rejected in zip(result.history, result.work.steps, result.work.rejected, strict=True):
        assert (history.accepted.sum(), (~history.accepted).sum()) == (steps, rejected)
        ends = np.cumsum(history.sizes[history.accepted])
        np.testing.assert_allclose(ends, [*history.times[history.accepted][1:], 4])
    assert result.work.steps.min() > 4096
    assert len(result.history[0].plot().lines) == 2


def test_plot_draws_each_unit_of_each_pattern():
    x0, u = build_batch()
    result = ctrnn.simulate(build_network(), TIMES, x0=x0, u=u)
    assert len(result.plot().lines) == 16
    np.testing.assert_array_equal(result.plot(pattern=2).lines[1].get_ydata(), result.x[2, :, 1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"times": [0, 2, 1]}, "strictly increasing, but entry 2"),
        ({"times": []}, "at least one time"),
        ({"times": 5}, r"such as \[0, 10\]"),
        ({"times": [0, np.nan]}, "must be finite"),
        ({"times": [-1e308, 1e308]}, "must span"),
        ({"times": [0, 1e-320]}, "must span"),
        ({"x0": np.zeros(3)}, "x0 must have shape"),
        ({"x0": np.zeros((0, 4))}, "empty batch"),
        ({"x0": np.zeros((2, 4)), "u": np.zeros((3, 4))}, "x0 has 2, u has 3"),
        ({"u": np.zeros((21, 4))}, "ambiguous"),
        ({"u": np.sin(TIMES)}, "Signal"),
        ({"u": np.zeros((2, 21, 4))}, "Signal"),
        ({"u": ctrnn.Signal([0, 1], np.zeros((2, 3)))}, "4 inputs"),
        ({"u": lambda t: jnp.zeros(3)}, r"u\(t\) must return shape"),
        ({"u": lambda t: 1.0 if t > 1 else 0.0}, "jnp.where"),
        ({"solver": "rk4"}, "solver must be one of"),
        ({"solver": diffrax.Tsit5}, "solver object"),
        ({"solver": "euler"}, "dt"),
        ({"solver": diffrax.Euler()}, "dt"),
        ({"solver": diffrax.SemiImplicitEuler(), "dt": 0.1}, "several parts"),
        ({"solver": "scipy:BDF", "dt": 0.1}, "its own steps"),
        ({"solver": "scipy:BDF", "noise": 0.1}, "noise needs fixed steps"),
        ({"dt": 0.5, "max_step": 0.1}, "must not exceed max_step"),
        ({"dt": 0}, "greater than 0"),
        ({"dt": 1e-12}, "beyond the limit"),
        ({"rtol": -1}, "rtol"),
        ({"noise": -1}, "negative"),
        ({"devices": 2}, "devices"),
    ],
)
def test_invalid_argument_raises_with_its_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        ctrnn.simulate(build_network(), **{"times": TIMES, **arguments})


def test_invalid_signal_raises_with_its_cause():
    with pytest.raises(ValueError, match="a row for each of its T = 3 times"):
        ctrnn.Signal([0, 1, 2], np.zeros((2, 4)))
    with pytest.raises(ValueError, match="strictly increasing"):
        ctrnn.Signal([0, 0], np.zeros((2, 4)))
