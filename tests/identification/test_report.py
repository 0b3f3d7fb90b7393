import dataclasses
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import discrete
from discrete.reports.diagnostics import STEP_SIZES, compute_correlation
from tests.identification.records import excitation, free_run_error, lag, rmse, valve


def test_assess_scores_match_model_calls(model):
    u, y = valve(1)
    u[300] = 5
    report = discrete.assess(model, u, y)
    assert_allclose(report.rmse, free_run_error(model, u, y))
    assert_allclose(report.linear_rmse, free_run_error(model.linear, u, y))
    assert_allclose(report.by_horizon["rmse"][1], rmse(model.predict(u, y, 2), y, 21))
    assert_allclose(report.by_horizon["naive_rmse"][0], rmse(np.roll(y, 1), y))
    assert report.outside[300, 0]
    assert json.loads(report.to_json())["rows_outside_training_range"] == [report.outside.sum()]


def test_assess_poles_and_step_responses_match_linear_plant():
    u = excitation(0)
    report = discrete.assess(discrete.fit(u, lag(u), hidden=0, states=2), u, lag(u))
    assert_allclose(np.sort(report.poles[-1]), np.sort(np.roots([1, -1.3, 0.6])), atol=1e-4)
    response = report.step_responses[0, -1, :, 0]
    assert_allclose(response, lag(np.full(len(response), STEP_SIZES[-1] * u.std())), atol=1e-3)


def test_correlation_peaks_at_true_lag():
    noise, lags = np.random.default_rng(0).normal(size=500), np.arange(-5, 6)
    correlation = compute_correlation([noise[:-3]], [noise[3:]], lags)
    assert lags[correlation.argmax()] == 3
    assert correlation.max() == pytest.approx(1, abs=0.03)


def test_page_has_every_section_and_escapes_names(model):
    renamed = dataclasses.replace(model, output_names=("<script>$\\y$",))
    page = discrete.assess(renamed, *valve(1)).to_html()
    for heading in (
        "free run",
        "against horizon",
        "Residuals",
        "Step responses",
        "Static gain",
        "Bode plots",
        "Local poles",
        "training range",
    ):
        assert heading in page
    assert "<script>$" not in page
    assert 'src="http' not in page


def test_assess_scores_time_series_at_fixed_horizon(cycle):
    y, model = cycle
    report = discrete.assess(model, None, y)
    assert "8 rows ahead" in report.summary()
    assert report.rmse < 0.2


def test_verdict_is_bad_for_different_plant(model):
    u, y = valve(1)
    assert discrete.assess(model, u, y).format_verdict()[1] == "good"
    assert discrete.assess(model, u, -y).format_verdict()[1] == "bad"
