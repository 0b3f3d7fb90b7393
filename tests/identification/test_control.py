"""A fitted model in control design: its map, steady states, linearisation and gradients."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, signal

import ctrnn
import discrete
from discrete.identification.runtime import combine_members
from discrete.identification.traced import compute_traced_output
from discrete.reports.control import compute_frequency_response
from tests.identification.records import valve

U, Y = valve(1)
slow = pytest.mark.slow


def build_scalar_model(template, *, pole, hidden_gain=0.0):
    """Return a model with one member: y(t) = x(t), x(t + 1) = pole x + hidden_gain tanh(x) + u(t)."""
    arrays = {
        "from_state": np.array([[[1.0, pole, 1.0]]]),
        "from_input": np.array([[[0.0, 1.0, 0.0]]]),
        "from_hidden": np.array([[[hidden_gain, 0.0]]]),
        "bias": np.zeros((1, 1, 3)),
        "guesses": np.full((1, 1, 1), 0.5),
        "states": np.array([1]),
        "taps": np.array([[0, 0]]),
    }
    scaling = {
        f"{name}_{key}": np.array([value]) for name in "uy" for key, value in [("mean", 0.0), ("scale", 1.0)]
    }
    return dataclasses.replace(template, arrays=template.arrays | arrays | scaling)


@pytest.fixture(scope="module")
def ensemble():
    """A model of the valve with four members."""
    return discrete.load(Path(__file__).with_name("model-3.npz"))


@pytest.fixture(scope="module")
def multivariable():
    """A linear plant with two inputs, two outputs, dead times and offsets, and its model."""

    def simulate_plant(u):
        first = signal.lfilter([0, 0, 0, 0.4], [1, -0.8], u[:, 0] - 100)
        second = signal.lfilter([0, -30], [1, -0.5], u[:, 1])
        return np.c_[first + second + 7, 1e3 * (first - 2 * second)]

    u = np.random.default_rng(0).normal(size=(300, 2)) * [5, 0.1] + [100, 0]
    model = discrete.fit({"a": u[:, 0], "b": u[:, 1]}, simulate_plant(u), hidden=0, states=2)
    return simulate_plant, dataclasses.replace(model, sample_time=0.25)


@pytest.mark.parametrize("count", [3, 4, 7, 16])
def test_combination_minimizes_pseudo_huber_loss(count):
    rng = np.random.default_rng(count)
    outputs = rng.standard_cauchy((count, 300, 1)) * rng.choice([0.1, 1, 3], (300, 1))

    def compute_influence(location, values):
        return np.sum((values - location) / np.hypot(0.5, values - location))

    expected = [optimize.brentq(compute_influence, -1e6, 1e6, (row,)) for row in outputs[..., 0].T]
    assert_allclose(combine_members({"smoothing_scale": np.array([0.5])}, outputs)[:, 0], expected, atol=1e-7)


@pytest.mark.parametrize("diverged", [1e3, -1e300, np.inf, np.nan])
@pytest.mark.parametrize("values", [[1.0, 1.1], [1.0, 1.1, 0.9], np.linspace(0.9, 1.1, 15)])
def test_combination_tolerates_one_diverged_member(values, diverged):
    result = combine_members({"smoothing_scale": np.array([0.1])}, np.r_[values, diverged][:, None])
    assert abs(result - np.mean(values)) < 0.1


def test_combination_has_continuous_slope_where_members_cross():
    u = np.linspace(-3, 3, 2001)
    outputs = (np.outer([-14, -20, -32], u) + np.c_[[0, 3, -2]])[..., None]
    smooth, median = (
        np.diff(combine_members({"smoothing_scale": np.array([scale])}, outputs)[:, 0]) / np.diff(u)
        for scale in (2.0, 0.0)
    )
    assert -32 < smooth.min() < smooth.max() < -14
    assert np.abs(np.diff(smooth)).max() < 0.5 < 5 < np.abs(np.diff(median)).max()


@pytest.mark.parametrize("scale", [0.0, 0.5])
def test_combination_gradient_matches_finite_differences(scale):
    outputs = np.array([0.1, 0.9, -0.4, 0.3, 2.0, np.inf])[:, None]
    arrays = {"smoothing_scale": np.array([scale]), "y_mean": 0.0, "y_scale": 1.0}
    with jax.enable_x64(True):
        gradient = jax.jit(jax.grad(lambda values: compute_traced_output(arrays, values)[0]))(outputs)
    steps = 1e-6 * np.eye(6)[..., None]
    differences = [
        combine_members(arrays, outputs + step) - combine_members(arrays, outputs - step) for step in steps
    ]
    assert_allclose(gradient, np.divide(differences, 2e-6), atol=1e-7)


@pytest.mark.parametrize("name", ["ensemble", pytest.param("narx", marks=slow)])
def test_map_continues_run(request, name):
    model = request.getfixturevalue(name)
    system = model.to_map(include_disturbance=True)
    state = model.get_state(model.start(U[:30], Y[:30]), include_disturbance=True)

    def step(x, u):
        return system.function(x, u, system.parameters), system.output(x, u, system.parameters)

    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        outputs = jax.lax.scan(step, state, U[30:, None])[1]
    assert_allclose(outputs[:, 0], model.simulate(U, Y[:30])[30:], atol=1e-10)


def test_steady_state_is_limit_of_step_response(ensemble):
    levels = np.array([-1.5, 0.2, 1.0])
    result = ensemble.find_steady_state(levels)
    expected = [ensemble.simulate(np.r_[U[:20], np.full(230, level)], Y[:20])[-1] for level in levels]
    assert_allclose(result.y[:, 0], expected, atol=1e-6)
    assert_allclose(result.y[:, 0], np.tanh(1.5 * levels), atol=0.03)
    assert result.stable.all()


def test_linearization_matches_small_signal_response(ensemble):
    u = np.r_[U[:100], np.full(200, 0.4)]
    perturbation = np.r_[np.zeros(250), 1e-5 * np.random.default_rng(0).normal(size=50)]
    expected = (ensemble.simulate(u + perturbation, Y[:20]) - ensemble.simulate(u - perturbation, Y[:20])) / 2
    assert_allclose(signal.dlsim(ensemble.linearize(0.4), perturbation)[1][:, 0], expected, atol=1e-10)


@slow
def test_steady_state_is_fixed_point_of_map(narx):
    system, result = narx.to_map(), narx.find_steady_state(0.3)
    assert (result.y.shape, result.x.shape, result.stable) == ((1,), (system.size,), True)
    with jax.enable_x64(True):
        assert_allclose(system.function(result.x, np.array([0.3]), system.parameters), result.x, atol=1e-9)
    assert_allclose(ctrnn.stability(system, result.x, u=[0.3]).jacobian, narx.linearize(0.3).A, atol=1e-12)


@slow
def test_multivariable_model_has_gains_and_dead_times_of_plant(multivariable):
    simulate_plant, model = multivariable
    expected = simulate_plant(np.tile([103, 0.05], (200, 1)))[-1]
    assert_allclose(model.find_steady_state({"b": 0.05, "a": 103}).y, expected, rtol=1e-4)
    system, frequencies = model.linearize([103, 0.05]), np.array([0.001, 0.1, 0.4])
    z = np.exp(2j * np.pi * frequencies)
    expected = [np.outer(0.4 / z**2 / (z - 0.8), [1, 1e3]), np.outer(-30 / (z - 0.5), [1, -2e3])]
    assert_allclose([compute_frequency_response(system, j, frequencies) for j in (0, 1)], expected, rtol=1e-3)
    assert system.dt == model.to_map().dt == 0.25
    with pytest.raises(ValueError, match="each of 2 inputs"):
        model.find_steady_state(1.0)


@slow
def test_unstable_steady_state_is_found_and_flagged(ensemble):
    unstable = build_scalar_model(ensemble, pole=1.5)
    result = unstable.find_steady_state(1.0)
    assert (result.y, result.stable) == (pytest.approx([-2]), False)
    assert_allclose(unstable.linearize(1.0).A, [[1.5]])


@slow
def test_bistable_model_gives_attractor_of_its_start(ensemble):
    result = build_scalar_model(ensemble, pole=0.5, hidden_gain=1.0).find_steady_state(0.0)
    assert result.y == pytest.approx([optimize.brentq(lambda x: np.tanh(x) - x / 2, 1, 3)])
    assert result.stable


@slow
def test_integrating_model_has_linearization_but_no_steady_state():
    u = np.random.default_rng(0).normal(size=300)
    y = signal.lfilter([0, 0.1], np.poly([1, 0.7]), u)
    model = discrete.fit(u, y + 1e-4 * np.random.default_rng(1).normal(size=300), hidden=0)
    with pytest.raises(ctrnn.ConvergenceError, match="no steady state: it contains an integrator"):
        model.find_steady_state(0.5)
    assert np.isnan(model.find_steady_state(0.5, throw=False).y).all()
    assert_allclose(signal.dlsim(model.linearize(0.5), u)[1][:, 0], y, atol=0.01)
    assert "no steady state" in discrete.assess(model, u, y).to_html()


@slow
def test_nonlinear_integrator_is_linearized_where_other_states_are_steady(ensemble):
    # y = position, position' = position + tanh(speed), speed' = speed / 2 + u
    model = build_scalar_model(ensemble, pole=0.5)
    arrays = {
        "from_state": np.array([[[0.0, 1.0, 0.0, 1.0], [1.0, 0.0, 0.5, 0.0]]]),
        "from_input": np.array([[[0.0, 0.0, 1.0, 0.0]]]),
        "from_hidden": np.array([[[1.0, 0.0, 0.0]]]),
        "bias": np.zeros((1, 1, 4)),
        "guesses": np.zeros((1, 1, 2)),
        "states": np.array([2]),
    }
    model = dataclasses.replace(model, arrays=model.arrays | arrays)
    with pytest.raises(ctrnn.ConvergenceError, match="it contains an integrator"):
        model.find_steady_state(0.3)
    assert_allclose(model.linearize(0.3).A, [[1, 1 / np.cosh(0.6) ** 2], [0, 0.5]], atol=1e-9)


@slow
def test_time_series_has_steady_state_but_no_linearization():
    y = 10 + signal.lfilter([1], [1, -0.6], np.random.default_rng(0).normal(size=300))
    model = discrete.fit(None, y, output_delays=1, hidden=0)
    assert_allclose(model.find_steady_state().y, model.forecast(y, 200)[-1])
    with pytest.raises(ValueError, match="time series"):
        model.linearize(None)


@slow
def test_map_of_seasonal_model_gives_forecast():
    rng = np.random.default_rng(0)
    y = np.cumsum(0.3 * rng.normal(size=(20, 24)), axis=0).ravel() + np.tile(3 * rng.normal(size=24), 20)
    model = discrete.fit(None, y, hidden=0)
    trajectory = ctrnn.simulate(model.to_map(), np.arange(60), x0=model.get_state(model.start(None, y)))
    assert_allclose(trajectory.output[:, 0], model.forecast(y, 60), atol=1e-9)
    with pytest.raises(ctrnn.ConvergenceError, match="season of 24 rows"):
        model.find_steady_state()


@slow
@pytest.mark.parametrize(("name", "measured_rows"), [("ensemble", 8), ("narx", 60)])
def test_simulate_gradient_matches_finite_differences(request, name, measured_rows):
    model, u, y0 = request.getfixturevalue(name), U[:80], Y[:measured_rows].copy()
    y0[5] = np.nan
    weights, direction = np.random.default_rng(0).normal(size=(2, 80))
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        value, gradient = jax.jit(jax.value_and_grad(lambda u: model.simulate(u, y0) @ weights))(u)
    high, center, low = (model.simulate(u + size * direction, y0) @ weights for size in (1e-6, 0, -1e-6))
    assert_allclose(value, center, rtol=1e-9)
    assert_allclose(np.asarray(gradient) @ direction, (high - low) / 2e-6, rtol=1e-5)


@slow
def test_simulate_gradient_tolerates_overflow_of_one_member(ensemble):
    from_state = ensemble.arrays["from_state"].copy()
    from_state[1, 0, ensemble.arrays["from_hidden"].shape[1]] = 10
    model = dataclasses.replace(ensemble, arrays=ensemble.arrays | {"from_state": from_state})
    u, direction = U[:70], np.random.default_rng(0).normal(size=70)
    with jax.enable_x64(False):  # the member overflows in float32, but not in the float64 reference
        gradient = jax.jit(jax.grad(lambda u: model.simulate(u, Y[:4])[-1]))(u)
    high, low = (model.simulate(u + size * direction, Y[:4])[-1] for size in (1e-6, -1e-6))
    assert_allclose(np.asarray(gradient) @ direction, (high - low) / 2e-6, rtol=1e-2)


@slow
def test_simulate_works_in_float32_under_vmap(multivariable):
    simulate_plant, model = multivariable
    u = np.random.default_rng(1).normal(size=(2, 40, 2)) * [5, 0.1] + [100, 0]
    y = np.array([simulate_plant(rows) for rows in u])
    with jax.enable_x64(False):
        result = jax.vmap(lambda u, y0: model.simulate({"b": u[:, 1], "a": u[:, 0]}, y0))(u, y[:, :20])
    assert result.dtype == jnp.float32
    assert_allclose(result / y.std(axis=(0, 1)), y / y.std(axis=(0, 1)), atol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.find_steady_state(), "u is needed"),
        (lambda model: model.find_steady_state(np.nan), "must be finite"),
        (lambda model: model.find_steady_state([[1, 2]]), "must have shape"),
        (lambda model: model.linearize([1, 2]), "batch of 2"),
        (lambda model: jax.jit(model.find_steady_state)(1.0), "must be concrete"),
        (lambda model: jax.jit(model.simulate)(U, Y[:1]), "at least 2 row"),
        (lambda model: model.get_state(model.linear.start(U[:9], Y[:9])), "this model's start"),
    ],
)
def test_control_calls_reject_invalid_arguments(ensemble, call, message):
    with pytest.raises(ValueError, match=message):
        call(ensemble)
