"""Step tests, data that cannot identify the plant, and intervals outside the training range."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import dlsim, lfilter

import discrete
from benchmarks import plants
from benchmarks.industrial import compute_coverage, compute_rmse
from discrete.identification.dataset import Dataset
from discrete.identification.identifiability import count_sinusoids
from discrete.identification.linear import build_records, find_poles
from tests.identification.records import build_dataset, excitation, lag, valve

TWO_INPUT_STEPS = np.c_[
    np.repeat([0, 100, 5, 70], [10, 190, 200, 200]), np.repeat([0, 50, 80, 10], [100, 200, 200, 100])
]


def compute_steady_states(model, levels, y0):
    return [model.simulate(np.r_[np.zeros(20), np.full(1500, u)], np.full(20, y0))[-1] for u in levels]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("baseline_rows", "dead_time"), [(1, 0), (5, 12), (30, 0)])
def test_single_step_from_equilibrium_gives_static_gain(baseline_rows, dead_time):
    model = discrete.fit(
        *plants.simulate_single_step(np.random.default_rng(baseline_rows), baseline_rows, dead_time)
    )
    assert_allclose(compute_steady_states(model, (0, 25, 50), 21.0), [21, 38.5, 56], atol=0.3)
    assert "step test with 2 input levels, and starts at equilibrium" in model.notes[0]


def test_step_tests_from_different_equilibria_share_one_model():
    rng, steps = np.random.default_rng(0), [(10, 30), (60, 40)]
    u = [np.r_[np.full(2, before), np.full(150, after)] for before, after in steps]
    y = [
        5 + 2 * inputs[0] + lfilter([0, 0.1], [1, -0.95], inputs - inputs[0]) + 0.05 * rng.normal(size=152)
        for inputs in u
    ]
    assert_allclose(compute_steady_states(discrete.fit(u, y, hidden=0), (0, 50), 5.0), [5, 105], atol=0.5)


def test_step_test_that_starts_in_motion_gets_free_initial_state():
    u = np.repeat([0.0, 3, 1, 2, 0], [10, 40, 100, 100, 100])
    y = lfilter([0, 0.05], [1, -0.95], u) + 0.01 * np.random.default_rng(0).normal(size=len(u))
    model = discrete.fit(u[20:], y[20:], hidden=0)
    assert "does not start at equilibrium" in model.notes[0]
    assert_allclose(compute_steady_states(model, (0, 3), 0.0), [0, 3], atol=0.03)


def check_twin_heaters(**options):
    u = TWO_INPUT_STEPS
    y = plants.simulate_twin_heaters(np.random.default_rng(0), u)
    model = discrete.fit(u[:400], y[:400], **options)
    run, predicted = model.forecast(y[:400], 200, u), model.predict(u, y)[400:]
    errors = np.sqrt(np.mean((run - y[400:]) ** 2, axis=0))
    assert (errors < 1.6).all()
    assert (np.abs(np.log(errors / model.validation.rmse)) < np.log(2.5)).all()
    assert compute_coverage(model.interval(run), y[400:]) > 0.85
    assert compute_coverage(model.interval(predicted, 1), y[400:]) > 0.9
    assert compute_rmse(predicted, y[400:]) < compute_rmse(y[399:-1], y[400:])


def test_validation_of_step_test_predicts_error_on_new_levels():
    check_twin_heaters(hidden=0)


def simulate_linear_heaters(loss_rates, coupling):
    """Two heaters with a sensor lag of 17 rows and white noise, under TWO_INPUT_STEPS."""
    a = np.eye(2) - np.diag(loss_rates) + coupling * np.array([[-1, 1], [1, -1]])
    states = dlsim((a, np.diag(loss_rates) * [0.7, 0.4], np.eye(2), np.zeros((2, 2)), 1), TWO_INPUT_STEPS)[1]
    noise = [0.05, 0.15] * np.random.default_rng(0).normal(size=states.shape)
    return 20 + lfilter([0.06], [1, -0.94], states, axis=0) + noise


def test_common_poles_match_eigenvalues_of_coupled_plant():
    u, y = TWO_INPUT_STEPS[:400] / 100, simulate_linear_heaters([0.005, 0.005], 0.002)[:400]
    data = Dataset([u], [y], [(0, 0, 400)], at_equilibrium=True)
    poles, _ = find_poles(build_records(data, ((0, 0), (1, 0))), 3)
    assert_allclose(np.sort(1 - poles), [0.005, 0.009, 0.06], rtol=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(("loss_rates", "coupling"), [([0.005, 0.005], 0.002), ([0.03, 0.005], 0.0)])
def test_step_test_gets_common_poles_only_for_coupled_outputs(loss_rates, coupling):
    u, y = TWO_INPUT_STEPS, simulate_linear_heaters(loss_rates, coupling)
    model = discrete.fit(u[:400], y[:400], hidden=0)
    assert ("common poles" in model.description) == (coupling > 0)
    assert compute_rmse(model.forecast(y[:400], 200, u), y[400:]) < 0.3


@pytest.mark.slow
def test_few_levels_select_network_only_for_clear_nonlinearity():
    check_twin_heaters()
    rng = np.random.default_rng(0)
    u = np.repeat([0, *rng.permutation(np.linspace(15, 100, 8)), 33, 82], [10] + [100] * 10)
    y = lfilter([0, 0.004], np.poly([0.96, 0.8]), u**2 / 100) + 0.1 * rng.normal(size=len(u))
    model = discrete.fit(u[:810], y[:810])
    errors = [compute_rmse(fitted.forecast(y[:810], 200, u), y[810:]) for fitted in (model, model.linear)]
    assert errors[0] < 0.2 * errors[1]


def build_unidentifiable_record(kind):
    rng = np.random.default_rng(0)
    if kind == "unstable":
        return plants.simulate_control_loop(
            rng, plants.generate_steps(rng, 600, -1, 1, 50, 50), pole=1.1, kp=3
        )
    if kind == "constant setpoint":
        return plants.simulate_control_loop(rng, np.zeros(600))
    if kind == "does not settle":
        u = 1.0 * (np.arange(200) > 9)
        return u, lfilter([0, 0.001], [1, -0.999], u) + 1e-3 * rng.normal(size=200)
    u = np.sin(0.3 * np.arange(600)) if kind == "one sinusoid" else excitation(0, 600)
    y = lag(u) + 0.02 * rng.normal(size=600)
    return (np.c_[u, 3 - 2 * u] if kind == "collinear" else u)[100:], y[100:]


@pytest.mark.parametrize(
    "kind", ["one sinusoid", "unstable", "constant setpoint", "collinear", "does not settle"]
)
def test_unidentifiable_record_is_reported_everywhere(kind, tmp_path):
    u, y = build_unidentifiable_record(kind)
    with pytest.warns(UserWarning, match=kind):
        model = discrete.fit(u, y, hidden=0, states=2)
    discrete.save(pickle.loads(pickle.dumps(model)), tmp_path / "model.npz")
    report = discrete.assess(discrete.load(tmp_path / "model.npz"), u, y)
    for text in (repr(model), report.summary(), report.to_dict()["caveats"][0]):
        assert kind in text
    assert report.format_verdict()[1] in ("warning", "bad")


@pytest.mark.parametrize("seed", range(5))
def test_sinusoids_are_counted_and_other_inputs_are_not(seed):
    rng, t = np.random.default_rng(seed), np.arange(600)
    tones = np.sin(np.outer(t, np.array([0.1, 0.4, 0.9]) * rng.uniform(0.8, 1.2, 3)))
    for count in (1, 2, 3):
        u = 7 + tones[:, :count].sum(axis=1) + 0.01 * rng.normal(size=600)
        assert count_sinusoids(build_dataset(u, t), 0) == count
    for u in (
        np.sign(tones[:, 0]),
        plants.generate_colored_noise(rng, 600, 0.05),
        1.0 * (t > 300),
        1.0 * t,
        np.sin(t**2 / 2000),
    ):
        assert count_sinusoids(build_dataset(u, t), 0) == 0


def test_interval_widens_where_input_extrapolates_and_narrows_afterwards(model):
    u, y = valve(1)
    u[200:230] = 4
    run = model.simulate(u, y[:20])
    widths = np.ptp(model.interval(run, u=u), axis=0)
    assert widths[200:230].min() > 4 * np.median(widths)
    assert widths[231] > 2 * np.median(widths) > 1.9 * widths[300]
    assert np.ptp(model.interval(3 * np.abs(y).max(keepdims=True))) > 4 * np.median(widths)
    with pytest.raises(ValueError, match="u must have the rows of prediction"):
        model.interval(run, u=u[1:])
