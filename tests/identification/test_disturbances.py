"""The prediction-error method: its whitening filter, and plants under drift and feedback."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import discrete
from benchmarks import plants
from benchmarks.industrial import compute_coverage, compute_rmse, compute_step_response
from discrete.identification.disturbance import (
    Disturbance,
    Whitener,
    build_tile_whitener,
    estimate_disturbance,
)
from discrete.identification.feedback import detect_feedback, find_unstable_pole
from discrete.identification.friction import regress_friction
from discrete.identification.ranking import cross_validate, rank_candidates
from discrete.identification.structures import Structure
from discrete.identification.trials import Candidate, Trial
from tests.identification.records import build_dataset

DISTURBANCE = Disturbance((0.95, -0.6, 0.2), 3.0)
STEP_RESPONSE = 1 - 0.8 ** np.arange(31)


def compute_covariance(row_count):
    """The covariance of DISTURBANCE's autoregression, from its impulse response."""
    response = lfilter([1], DISTURBANCE.compute_predictors()[0][-1], np.eye(1, 2000)[0])
    return scipy.linalg.toeplitz(np.correlate(response, response, "full")[1999:][:row_count])


def whiten_densely(values, rows):
    covariance = compute_covariance(rows.max() + 1)[np.ix_(rows, rows)] + 3.0 * np.eye(len(rows))
    factor = np.linalg.cholesky(covariance)
    return np.linalg.solve(factor, values), np.log(np.diag(factor))


def test_innovations_with_missing_rows_match_dense_cholesky():
    rng = np.random.default_rng(0)
    measured, values = rng.random(80) > 0.3, rng.normal(size=(80, 2))
    parts = [
        whiten_densely(values[rows][measured[rows]], np.flatnonzero(measured[rows]))
        for rows in (slice(50), slice(50, 80))
    ]
    innovations, logs = map(np.concatenate, zip(*parts, strict=True))
    result = Whitener(DISTURBANCE, measured, [50]).apply(np.where(measured[:, None], values, np.nan))
    assert_allclose(result[measured], innovations * np.exp(logs.mean()), atol=1e-4)
    assert not result[~measured].any()
    assert_allclose(DISTURBANCE.compute_correlations(), compute_covariance(3) / compute_covariance(1))


def test_tile_whitener_separates_lanes_and_counts_skipped_steps():
    steps = np.r_[:10, 14:30]
    values = np.random.default_rng(0).normal(size=(len(steps), 2, 1))
    result = build_tile_whitener([DISTURBANCE], steps, np.zeros(values.shape, bool))(values)
    innovations, logs = whiten_densely(values[..., 0], steps)
    assert_allclose(result[..., 0], innovations * np.exp(logs.mean()), atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_estimated_disturbance_has_true_parameters(seed):
    drive, noise = np.random.default_rng(seed).normal(size=(2, 2000))
    assert estimate_disturbance([noise]).order == 0
    estimate = estimate_disturbance([lfilter([1], [1, -1.5, 0.6], drive) + noise])
    assert_allclose(estimate.compute_predictors()[0][-1], [1, -1.5, 0.6], atol=0.08)
    assert 0.6 < estimate.noise_ratio < 1.6


def check_drifting_plant(seed, **options):
    u, y = plants.simulate_drifting_lag(np.random.default_rng(seed), 2400)
    model = discrete.fit(u[:1200], y[:1200], **options)
    assert compute_step_response(model, u, y)[-1] == pytest.approx(1, abs=0.1)
    # The random walk's steps of 0.03 are the error of the best possible predictor.
    assert compute_rmse(model.predict(u, y)[1200:], y[1200:]) < 1.07 * 0.03
    return model, u[1180:], y[1180:]


def check_closed_loop(seed, loop_options, **options):
    rng = np.random.default_rng(seed)
    u, y = plants.simulate_control_loop(
        rng, plants.generate_steps(rng, 1200, -1, 1, 100, 100), **loop_options
    )
    model = discrete.fit(u, y, **options)
    response = compute_step_response(model, u, y, 31)
    assert response[0] == 0
    assert_allclose(response, STEP_RESPONSE, atol=0.15)
    assert "closed loop" in model.notes[0]
    assert not model.caveats


@pytest.mark.parametrize("seed", range(2))
def test_random_walk_leaves_gain_unbiased_and_widens_interval(seed):
    model, u, y = check_drifting_plant(seed, hidden=0)
    low, high = model.interval(model.simulate(u, y[:20]))
    assert compute_coverage((low, high), y) > 0.9
    assert (high - low)[-1] > max(1.3 * (high - low)[20], 2 * 1.96 * 0.03 * 1200**0.5)


@pytest.mark.parametrize("loop_options", [{}, {"drift": 0, "load": 0.03}])
def test_closed_loop_gives_step_response_of_plant(loop_options):
    check_closed_loop(0, loop_options, hidden=0)


@pytest.mark.slow
def test_defaults_identify_plants_under_drift_and_feedback():
    check_drifting_plant(2)
    check_closed_loop(1, {})
    check_closed_loop(4, {"noise": 0.05})


@pytest.mark.slow
def test_network_learns_nonlinear_gain_under_drift():
    rng = np.random.default_rng(0)
    u = plants.generate_steps(rng, 1200, -2, 2, 15, 25)
    y = lfilter([0, 0.2], [1, -0.8], np.tanh(u)) + np.cumsum(0.03 * rng.normal(size=1200))
    model = discrete.fit(u, y, states=1)
    levels = np.array([0, -1.5, 0.5, 1.5])
    finals = np.array([model.simulate(np.r_[np.zeros(20), np.full(60, v)], np.zeros(20))[-1] for v in levels])
    assert_allclose(finals - finals[0], np.tanh(levels), atol=0.12)


@pytest.mark.parametrize("seed", range(5))
def test_feedback_is_distinguished_from_direct_term(seed):
    rng = np.random.default_rng(seed)
    stepped, white, smooth = (
        plants.generate_steps(rng, 1200, -1, 1, 100, 100),
        rng.normal(size=1200),
        plants.generate_colored_noise(rng, 1200, 0.1),
    )
    for setpoint in (stepped, 0.1 * white, smooth):
        data = build_dataset(*plants.simulate_control_loop(rng, setpoint))
        assert detect_feedback(data, [0]) == ([0], [], [])
    for u in (stepped, stepped + 0.01 * white, white, smooth):
        for numerator in ([-0.5, 1], [1, -1], [1, -0.5]):
            data = build_dataset(u, lfilter(numerator, [1, -0.8], u) + 0.003 * rng.normal(size=1200))
            feedback = detect_feedback(data, [0])
            assert (feedback, find_unstable_pole(data, [0], feedback)) == (([], [], []), None)


def simulate_high_pass(seed, pole, noise):
    rng = np.random.default_rng(seed)
    u = np.cumsum(rng.normal(size=600))
    return u, lfilter([1, -1], [1, -pole], u) + noise * rng.normal(size=600)


@pytest.mark.parametrize("seed", range(5))
def test_high_pass_plant_is_distinguished_from_pi_controller(seed):
    for pole, noise in ((0.5, 0.1), (0.8, 0.003), (0.95, 0.03)):
        assert detect_feedback(build_dataset(*simulate_high_pass(seed, pole, noise)), [0]) == ([], [], [0])
    rng = np.random.default_rng(seed)
    u, y = plants.simulate_control_loop(rng, np.zeros(1200))
    for log in ((u, y), (u.round(3), y.round(3)), (u.astype(np.float32), y.astype(np.float32))):
        assert detect_feedback(build_dataset(*np.array(log, float)), [0]) == ([0], [0], [])
    # A logger with its own sensor makes the loop ambiguous, which still gets a caveat.
    assert detect_feedback(build_dataset(u, y + 0.002 * rng.normal(size=1200)), [0]).ambiguous == [0]


def test_high_pass_plant_under_random_walk_gives_step_response():
    u, y = simulate_high_pass(0, 0.8, 0.02)
    with pytest.warns(UserWarning, match="fitted as a high-pass plant"):
        model = discrete.fit(u, y, hidden=0, states=1)
    assert_allclose(compute_step_response(model, u, y, 31), 1 - STEP_RESPONSE, atol=0.02)
    declared = discrete.fit(*simulate_high_pass(0, 0.8, 0.0), hidden=0, states=1, input_delays=0)
    assert declared.caveats == declared.notes == ()


def test_interval_adapts_to_increased_noise_from_earlier_rows_only():
    rng = np.random.default_rng(0)
    u = plants.generate_steps(rng, 1500, -1, 1, 5, 20)
    noise = np.repeat([0.02, 0.06], [900, 600]) * rng.normal(size=1500)
    y = lfilter([0, 0.2], [1, -0.8], u) + lfilter([1], [1, -0.7], noise)
    y[950] = np.nan
    model = discrete.fit(u[:400], y[:400], hidden=0, states=1)
    predicted = model.predict(u, y, 2)
    fixed, adaptive = (np.array(model.interval(predicted, 2, y=measured)) for measured in (None, y))
    assert (
        compute_coverage(fixed[:, 900:], y[900:]) < 0.65 < 0.9 < compute_coverage(adaptive[:, 900:], y[900:])
    )
    ratios = np.ptp(adaptive, axis=0) / np.ptp(fixed, axis=0)
    assert 1 <= ratios[400:900].mean() < 1.05
    changed = np.array(model.interval(predicted, 2, y=y + (np.arange(1500) == 1200)))
    assert np.flatnonzero(changed[1] > adaptive[1])[0] == 1202
    for horizon, measured in ((None, y), (np.ones(1500), y), (2, y[1:])):
        with pytest.raises(ValueError, match="y needs one number as horizon"):
            model.interval(predicted, horizon, y=measured)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("pole", "kp"), [(0.8, 0.6), (1.05, 4), (1.2, 3)])
def test_unstable_pole_is_found_under_feedback(seed, pole, kp):
    rng = np.random.default_rng(seed)
    data = build_dataset(
        *plants.simulate_control_loop(
            rng, plants.generate_steps(rng, 1200, -1, 1, 100, 100), pole=pole, kp=kp
        )
    )
    expected = pytest.approx(pole, abs=0.03) if pole > 1 else None
    assert find_unstable_pole(data, [0], detect_feedback(data, [0])) == expected


@pytest.mark.parametrize("seed", range(3))
def test_friction_regression_recovers_mass_and_coulomb_force(seed):
    u, y = plants.simulate_stage(np.random.default_rng(seed), 6000)
    structure = Structure(1, ((0, 1),), states=2, hidden=5)
    inner, outer = structure.split(regress_friction(structure, build_dataset(u, y), None, 7).weights)
    # In the user's units, the speed state times this is the position's change in one row.
    step = outer[0, 2] / outer[1, 2] * y.std()
    mass = plants.STAGE_SAMPLE_TIME**2 * u.std() / (step * outer[1, 2])
    assert mass == pytest.approx(95, rel=0.1)
    speeds = np.array([-0.05, 0.05]) * plants.STAGE_SAMPLE_TIME / step
    changes = (outer[1, 1] - 1) * speeds + np.tanh(np.outer(speeds, inner[:, 1]) + inner[:, -1]) @ outer[
        1, 4:
    ]
    force = (changes[0] - changes[1]) / 2 / outer[1, 2] * u.std()
    assert force == pytest.approx(20 + 0.05 * 202.5, rel=0.1)


def test_friction_is_ranked_by_speed_error_and_not_by_drift():
    rng = np.random.default_rng(0)
    data = build_dataset(*rng.normal(size=(2, 4000)))
    fold, structure = data.build_folds(0.25, 3, 1)[0], Structure(1, ((0, 1),), states=2, hidden=5)
    drift, ripple = np.linspace(0, 0.04, 4000), 0.005 * np.sin(np.arange(4000) / 10)

    def validate(error, friction):
        candidate, empty = Candidate(structure, integrating=friction, friction=friction), np.empty(0)
        return cross_validate(
            [Trial(candidate, data, fold, empty, empty, empty, outputs=[data.y[0] + error[:, None]])]
        )

    def is_friction_selected(friction_error, network_error, linear_error):
        results = [validate(friction_error, True), validate(network_error, False)]
        return rank_candidates(results, linear_error)[0].candidate.friction

    assert is_friction_selected(drift, ripple, linear_error=0.1)
    assert not is_friction_selected(drift, ripple, linear_error=0.001)
    assert not is_friction_selected(drift + 2 * ripple, ripple, linear_error=0.1)


@pytest.mark.slow
def test_sticking_stage_tracks_long_free_run():
    rng = np.random.default_rng(1)
    model, (u, y) = discrete.fit(*plants.simulate_stage(rng, 8000)), plants.simulate_stage(rng, pulses=True)
    run = model.simulate(u, y[:50])
    assert "dry friction" in model.description
    assert compute_rmse(run, y) < 0.1 * y.std()
    assert compute_coverage(model.interval(run, u=u), y) > 0.85
