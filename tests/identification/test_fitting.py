"""`fit`: its options, its input validation, and its accuracy on simulated plants."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import discrete
from benchmarks import plants
from discrete.identification.dataset import Dataset
from discrete.identification.structures import Structure
from discrete.identification.trials import Candidate, fit_linear_trial
from tests.identification.records import ROWS, SMALL, excitation, free_run_error, lag, rmse, valve


def test_network_reaches_noise_floor_and_linear_model_does_not(model):
    assert free_run_error(model, *valve(1)) < 0.015
    assert free_run_error(model.linear, *valve(1)) > 0.1
    assert model.validation.rmse < model.validation.linear_rmse
    assert all(isinstance(network, discrete.Network) for network in model.networks)


@pytest.mark.slow
def test_fit_is_reproducible_for_one_seed(model):
    assert np.array_equal(discrete.fit(*valve(0), **SMALL).network.parameters, model.network.parameters)
    other = discrete.fit(*valve(0), **SMALL, seed=1)
    assert not np.array_equal(other.network.parameters, model.network.parameters)


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 1e-3), (-1e12, 0)])
@pytest.mark.slow
def test_fit_is_invariant_to_scale_and_offset(scale, offset):
    (u, y), (u_test, y_test) = (scale * np.array(valve(seed)) + offset for seed in (0, 1))
    assert free_run_error(discrete.fit(u, y, **SMALL), u_test, y_test) < 0.015 * abs(scale)


def test_narx_network_has_requested_delays_and_size(narx):
    assert narx.network.connections == {
        ("u", "hidden"): [1, 2],
        ("y", "hidden"): [1, 2],
        ("hidden", "y"): [0],
    }
    assert (len(narx.networks), narx.network.layers["hidden"].size, narx.lag) == (1, 4, 2)
    assert free_run_error(narx, *valve(1)) < 0.05


def test_linear_fit_recovers_dead_time():
    u, u_test = (np.random.default_rng(seed).normal(size=ROWS) for seed in (0, 1))
    y, y_test = (lag(np.r_[np.zeros(30), inputs[:-30]]) for inputs in (u, u_test))
    model = discrete.fit(u, y, hidden=0)
    assert model.lag <= 20
    assert rmse(model.simulate(u_test, y_test[:40]), y_test, 60) < 1e-2


def test_linear_fit_recovers_dead_time_of_each_output():
    u, u_test = (np.random.default_rng(seed).normal(size=ROWS) for seed in (0, 1))
    y, y_test = (np.c_[lag(np.r_[np.zeros(15), inputs[:-15]]), lag(inputs)] for inputs in (u, u_test))
    model = discrete.fit(u, y, hidden=0, states=3)
    assert (rmse(model.simulate(u_test, y_test[:40]), y_test, 60) < 1e-2).all()


@pytest.mark.slow
def test_fit_accepts_gaps_and_unequal_experiments():
    (u, y), (u_short, y_short) = valve(0, 500), valve(2, 230)
    y[::7], y[100:140], u[240:251] = np.nan, np.nan, np.nan
    y[251:] = lag(np.tanh(1.5 * u[251:]))  # the plant restarts from equilibrium
    assert free_run_error(discrete.fit([u, u_short], [y, y_short], **SMALL), *valve(1)) < 0.02


def test_model_keeps_column_names():
    def generate_record(seed):
        u = pd.DataFrame({"a": excitation(seed), "b": excitation(seed + 10)})
        return u, pd.DataFrame({"sum": lag(u.a + u.b), "first": 1e3 * lag(u.a)})

    model, (u, y) = discrete.fit(*generate_record(0), hidden=0, states=2), generate_record(1)
    assert (model.input_names, model.output_names) == (("a", "b"), ("sum", "first"))
    assert (free_run_error(model, u, y.to_numpy()) < [1e-3, 1]).all()
    assert np.array_equal(model.simulate(u[["b", "a"]], y[:20]), model.simulate(u, y[:20]))


def test_fit_tolerates_constant_and_collinear_inputs():
    (u, y), (u_test, y_test) = valve(0), valve(1)
    with pytest.warns(UserWarning, match="'u1' and 'u3' are collinear"):
        model = discrete.fit(np.c_[u, np.full(ROWS, 7.0), u], y, **SMALL)
    assert free_run_error(model, np.c_[u_test, np.full(ROWS, 7.0), u_test], y_test) < 0.02


def test_validation_pair_selects_linear_model_where_better(model):
    u = excitation(1)
    y = model.linear.simulate(u, np.zeros(20))  # here the plant is the linear model
    selected = discrete.fit(*valve(0), **SMALL, validation=(u, y))
    assert selected.validation.rmse <= selected.validation.linear_rmse
    assert free_run_error(selected, u, y) < 0.02 < free_run_error(model, u, y)


def test_fit_returns_model_after_timeout(capsys):
    with pytest.warns(UserWarning, match="max_time cut short"):
        model = discrete.fit(*valve(0), **SMALL, max_time=1e-6, progress=True)
    assert 0.1 < free_run_error(model, *valve(1)) < 0.4
    assert "Fitting" in capsys.readouterr().err


def test_time_series_forecast_continues_sinusoid(cycle):
    y, model = cycle
    assert np.abs(model.forecast(y[:ROWS], 30) - y[ROWS:]).max() < 0.4


def test_geodesic_acceleration_lowers_loss():
    u, y = valve(0, noise=0)
    data = Dataset([u[:, None]], [y[:, None]], [(0, 0, ROWS)])
    candidate = Candidate(Structure(1, ((0, 0),), states=2, hidden=4))
    start = fit_linear_trial(candidate, data, None).widen(candidate, np.random.default_rng(0))
    accelerated, plain = start.build_trainer(), start.build_trainer()
    plain.max_corrections = 0
    for _ in range(20):
        accelerated.step(), plain.step()
    assert accelerated.point.loss < 0.5 * plain.point.loss


def test_tiny_validation_fraction_builds_few_folds():
    assert free_run_error(discrete.fit(*valve(0), hidden=0, states=2, validation=1e-9), *valve(1)) < 0.3


@pytest.mark.parametrize("rows", [12, 25])
def test_shortest_records_give_bounded_model(rows):
    u, y = valve(0)
    assert np.abs(discrete.fit(u[:rows], y[:rows], hidden=0).simulate(u, y[:20])).max() < 50


U, Y = valve(0)


@pytest.mark.parametrize(
    ("u", "y", "options", "message"),
    [
        (U, np.ones(ROWS), {}, "constant"),
        (U[:5], Y[:5], {}, "too few rows"),
        (U[:30], Y[:30], {"output_delays": [25]}, "too few rows.*25"),
        (np.c_[U, np.nan * U], Y, {}, "'u2' has no values"),
        (U[1:], Y, {}, "same rows"),
        ([U, U], [Y], {}, "2 experiment"),
        (U, np.r_[Y[1:], np.inf], {}, "finite"),
        (U, ["a"] * ROWS, {}, "real numbers"),
        (U[None], Y[None], {}, "time runs down the rows"),
        (U, Y, {"output_delays": [0]}, "at least 1"),
        (U, Y, {"hidden": -1}, "hidden"),
        (U, Y, {"validation": 0.9}, "validation"),
        (U, Y, {"states": 2, "output_delays": 2}, "states cannot"),
        (U, Y, {"input_delays": 5000}, "too few rows"),
        (np.c_[U, U, U], Y, {"input_delays": 200}, "at most 400"),
    ],
)
def test_fit_rejects_invalid_arguments(u, y, options, message):
    with pytest.raises(ValueError, match=message):
        discrete.fit(u, y, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "bound"),
    [(plants.simulate_heater, 0.1), (plants.simulate_pipeline, 0.03), (plants.simulate_linear_plant, 0.08)],
)
def test_defaults_fit_simulated_plants(plant, bound):
    u, y, u_test, y_test = plants.generate_records(plant, seed=7)
    model = discrete.fit(u, y)
    assert model.lag <= 20
    assert rmse(model.simulate(u_test, y_test[:50]), y_test, 50) < bound * y.std()


@pytest.mark.slow
def test_long_record_is_searched_on_sample_and_refitted_on_all_rows():
    model = discrete.fit(*valve(0, 20_000, noise=0.1), **SMALL)
    assert free_run_error(model, *valve(1, noise=0)) < 0.01


@pytest.mark.slow
def test_integrator_with_friction_does_not_drift():
    (u, y), (u_test, y_test) = (
        plants.simulate_carriage(np.random.default_rng(seed), 4000) for seed in (3, 4)
    )
    model = discrete.fit(u, y, states=2, hidden=6)
    assert "integrating" in model.description
    assert free_run_error(model, u_test, y_test) < 0.1 * y_test.std()


@pytest.mark.slow
def test_defaults_learn_henon_map():
    y = [0.1, 0.1]
    for _ in range(700):
        y.append(1 - 1.4 * y[-1] ** 2 + 0.3 * y[-2])
    y = np.array(y[100:])
    assert rmse(discrete.fit(None, y[:400]).predict(None, y[400:], 2), y[400:]) < 0.01


def test_slow_disturbance_is_not_fitted_as_integrator():
    def generate_record(seed, rows):
        rng = np.random.default_rng(seed)
        u = lfilter([0.4], [1, -1.5, 0.62], rng.normal(size=rows))
        noise = lfilter([0.08 * 0.19**0.5], [1, -0.9], rng.normal(size=rows + 200))[200:]
        return u, lfilter([0, 0, 0.2, 0.1], [1, -1.1, 0.4], np.tanh(0.4 * u)) + noise

    model = discrete.fit(*generate_record(380, 200), input_delays=[1], states=2, hidden=4, epochs=15)
    u, y = generate_record(154, 1500)
    assert np.std(model.simulate(u, y[:20]) - y) < 0.16


@pytest.mark.filterwarnings("error::UserWarning")
def test_long_step_response_is_not_flagged_as_fault_code():
    u = 1.0 * (np.arange(400) > 4)
    y = lfilter([0, 0.5], [1, -0.5], u) + np.random.default_rng(0).normal(0, 0.002, 400)
    assert discrete.fit(u, y, input_delays=[0], states=2, hidden=0).validation.rmse < 0.01
