"""Inputs that are missing in some rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import discrete
from benchmarks import plants
from discrete.identification.gaps import hold_inputs
from tests.identification.records import rmse, valve

LINEAR = {"hidden": 0, "states": 1}


@pytest.fixture(scope="module")
def log():
    rng = np.random.default_rng(0)
    u = plants.generate_steps(rng, 900, 0, 100, 15, 40)
    y = lfilter([0, 0.02], [1, -0.98], u) + 0.1 * rng.normal(size=900)
    return u, y, discrete.fit(u, y, **LINEAR)


def test_input_logged_on_change_gives_model_of_clean_log(log):
    u, y, clean = log
    logged = np.where(np.diff(u, prepend=np.nan) == 0, np.nan, u)
    with pytest.warns(UserWarning, match=f"'u' is logged only on change.* {np.isnan(logged).sum()} row"):
        model = discrete.fit(logged, y, **LINEAR)
    assert_array_equal(model.network.parameters, clean.network.parameters)
    assert "logged only on change" in model.notes[0]
    with pytest.warns(UserWarning, match="held"):
        assert_array_equal(model.simulate(logged, y[:20]), clean.simulate(u, y[:20]))


def test_dropped_rows_keep_state_of_slow_plant(log):
    u, y, clean = log
    dropped = (np.random.default_rng(1).random(900) < 0.1) & (np.diff(u, prepend=np.nan) == 0)
    u_dropped, y_dropped = np.where(dropped, np.nan, [u, y])
    with pytest.warns(UserWarning, match=f"'u' is missing.* {dropped.sum()} row"):
        model = discrete.fit(u_dropped, y_dropped, **LINEAR)
    assert rmse(model.simulate(u, y[:20]), clean.simulate(u, y[:20])) < 0.02
    with pytest.warns(UserWarning, match="held"):
        assert_array_equal(model.predict(u_dropped, y_dropped), model.predict(u, y_dropped))


def test_only_gaps_of_at_most_ten_rows_are_held():
    u = np.arange(100.0)[:, None]
    gapped, expected = u.copy(), u.copy()
    gapped[np.r_[:2, 20:30, 50:61]] = np.nan
    expected[np.r_[:2, 50:61]], expected[20:30] = np.nan, 19
    assert_array_equal(hold_inputs(gapped, u), expected)


def test_outage_splits_input_logged_on_change():
    u, y = np.repeat([1.0, 2, 3], 50)[:, None], np.zeros((150, 1))
    logged, expected = np.where(np.arange(150)[:, None] % 50, np.nan, u), u.copy()
    y[60:80], expected[60:100] = np.nan, np.nan  # the input may have changed while nothing was logged
    assert_array_equal(hold_inputs(logged, y), expected)
    y[:], y[::30] = np.nan, 0  # laboratory samples are no outage
    assert_array_equal(hold_inputs(logged, y), u)


def test_predict_does_not_hold_filled_input_across_outages(narx):
    u, y = (signal[:185] for signal in valve(1))
    phase = np.arange(185) % 20
    # An outage follows each value of u, so no segment is as long as the model's lag.
    u, y = np.where(phase == 4, u, np.nan), np.where(phase <= 4, y, np.nan)
    assert np.isnan(narx.predict(u, y)).all()


def test_step_holds_missing_input_for_ten_rows(model):
    u, y = valve(1)
    run, reference = (model.start(u[:20], y[:20]) for _ in range(2))
    assert_allclose([run.step(np.nan) for _ in range(10)], [reference.step(u[19]) for _ in range(10)])
    with pytest.raises(ValueError, match="at most 10 rows"):
        run.step(np.nan)
