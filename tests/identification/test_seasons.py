"""Seasonal and short time series."""

import runpy

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import discrete
from benchmarks import plants
from benchmarks.industrial import compute_coverage, compute_rmse
from discrete.identification.seasons import find_season
from tests.identification.records import build_dataset


@pytest.mark.parametrize(("period", "kind"), [(24, "peak"), (48, "walk"), (52, "trend"), (168, "sine")])
def test_seasonal_forecast_beats_repeating_last_period(period, kind):
    rows = 10 * period + 5
    y = plants.generate_seasonal_series(np.random.default_rng(0), period, rows + 6 * period, kind)
    model = discrete.fit(None, y[:rows], hidden=0)
    forecasts = [model.forecast(y[:origin], period) for origin in range(rows, len(y), period)]
    assert (model.period, model.lag) == (period, period)
    assert compute_rmse(np.concatenate(forecasts), y[rows:]) < compute_rmse(
        y[rows - period : -period], y[rows:]
    )
    interval = np.reshape(model.interval(forecasts, np.arange(1, period + 1)), (2, -1))
    assert compute_coverage(interval, y[rows:]) > 0.88


@pytest.mark.parametrize("seed", range(3))
def test_no_season_is_found_in_aperiodic_series(seed):
    noise = np.random.default_rng(seed).normal(size=500)
    for denominator in ([1], [1, -1], [1, -1.7, 0.9]):
        assert find_season(build_dataset(None, lfilter([1], denominator, noise))).period == 0


def test_forecast_keeps_level_of_drifting_seasonal_series():
    y = plants.generate_seasonal_series(np.random.default_rng([0, 10]), 24, 264, "walk")
    model = discrete.fit(None, y[:240], hidden=0)
    assert "integrating" in model.description
    assert any("integrating" in name for name, _ in model.candidates)
    # A level that is higher by 1 over the last periods stays higher in the forecast.
    shift = model.forecast(y[:240] + (np.arange(240) >= 190), 24) - model.forecast(y[:240], 24)
    assert shift.mean() == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(
    ("period", "period_count", "seed"), [(24, 4, 2), (24, 6, 2), (168, 4, 2), (168, 6, 0)]
)
def test_smooth_season_is_not_confused_with_adjacent_period(period, period_count, seed):
    rng = np.random.default_rng([seed, period, period_count])
    y = plants.generate_seasonal_series(rng, period, period_count * period, "sine")
    assert find_season(build_dataset(None, y)).period == period


def test_week_is_preferred_to_day_where_weekends_differ():
    t = np.arange(6 * 168)
    y = np.sin(2 * np.pi * t / 24) * (1 - 0.5 * (t % 168 >= 120)) + 0.1 * np.random.default_rng(0).normal(
        size=len(t)
    )
    assert find_season(build_dataset(None, y)).period == 168


def test_exact_season_is_continued_from_one_period_at_any_phase():
    y = np.tile(np.random.default_rng(0).normal(size=24), 8)
    assert_allclose(discrete.fit(None, y[:96], hidden=0).forecast(y[7:31], 60), y[31:91], atol=1e-6)


def test_seasonal_step_predict_forecast_and_export_agree(tmp_path):
    rng = np.random.default_rng(0)
    y = np.cumsum(0.3 * rng.normal(size=(20, 24)), axis=0).ravel() + np.tile(3 * rng.normal(size=24), 20)
    y[[3, 100, 101, 400]] = np.nan
    discrete.save(discrete.fit(None, y, hidden=0), tmp_path / "model.npz")
    model = discrete.load(tmp_path / "model.npz")
    assert (model.period, model.arrays["season_gain"] > 0) == (24, True)
    discrete.export(model, tmp_path / "series.py")
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        forecast, predicted = model.forecast(y[:420], 60), model.predict(None, y)
    free_run, filtered = model.start(None, y[:420]), model.start(None, y[:30])
    assert_allclose([free_run.step() for _ in range(60)], forecast, atol=1e-9)
    assert_allclose([filtered.step(y=value) for value in y[30:]], predicted[30:], atol=1e-9)
    assert_allclose(model.predict(None, y, 55)[474], forecast[54], atol=1e-9)
    assert_allclose(runpy.run_path(tmp_path / "series.py")["forecast"](y[:420], 60), forecast, atol=1e-9)
    naive = discrete.assess(model, None, y).by_horizon["naive_rmse"][0]
    assert_allclose(naive, np.sqrt(np.nanmean((y[24:] - y[:-24]) ** 2)))


@pytest.mark.parametrize("cycle", [[520.0, 310.0], [1.0, 5.0, 2.0]])
def test_validation_of_exact_short_series_is_zero(cycle):
    y = np.resize(cycle, 44)
    model = discrete.fit(None, y[:36], hidden=0)
    assert_allclose(model.forecast(y[:36], 8), y[36:], atol=1e-3)
    assert model.validation.rmse < 1e-3
