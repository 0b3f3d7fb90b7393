import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ctrnn
from ctrnn.learning.harness import verify_gradients

RANDOM = np.random.default_rng(0)
U, Y = RANDOM.standard_normal((2, 24))
PARAMETERS = {"weights": RANDOM.standard_normal((24, 24)) / 5, "bias": RANDOM.standard_normal(24)}


def compute_loss(parameters):
    return np.sum((np.tanh(parameters["weights"] @ U + parameters["bias"]) - Y) ** 2) / 2


def compute_gradient(scale=1.0):
    rates = np.tanh(PARAMETERS["weights"] @ U + PARAMETERS["bias"])
    delta = scale * (rates - Y) * (1 - rates**2)
    return {"weights": np.outer(delta, U), "bias": delta}


def replace_entry(value):
    weights = compute_gradient()["weights"]
    weights[3, 5] = value(weights[3, 5])
    return compute_gradient() | {"weights": weights}


WRONG_GRADIENTS = {
    "wrong sign": compute_gradient(-1),
    "one percent": compute_gradient(1.01),
    "transposed": compute_gradient() | {"weights": compute_gradient()["weights"].T},
    "one wrong entry": replace_entry(lambda entry: 1.1 * entry),
    "NaN": replace_entry(lambda _: np.nan),
    "infinity": replace_entry(lambda _: np.inf),
    "zero": compute_gradient(0),
}


@given(st.integers(0, 1000), st.sampled_from([1e-200, 1e-9, 1.0, 1e12]))
def test_only_the_true_gradient_passes_at_any_scale(seed, scale):
    def check(gradient):
        scaled = {name: scale * part for name, part in gradient.items()}
        return ctrnn.check_gradient(lambda p: scale * compute_loss(p), PARAMETERS, scaled, seed=seed)

    result = check(compute_gradient())
    assert result.ok
    assert result.error < 1e-8
    assert [name for name, gradient in WRONG_GRADIENTS.items() if check(gradient).ok] == []


def test_reported_error_matches_the_gradient_error():
    assert 0.002 < ctrnn.check_gradient(compute_loss, PARAMETERS, compute_gradient(1.01)).error < 0.011


def test_large_model_takes_few_evaluations():
    calls = []

    def function(p):
        calls.append(1)
        return np.sum(np.sin(p))

    point = RANDOM.standard_normal(20_000)
    result = ctrnn.check_gradient(function, point, np.cos(point))
    assert result.ok
    assert result.evaluations == len(calls) < 60


@pytest.mark.parametrize(
    ("function", "slope", "point"),
    [
        (lambda p: np.sin(1e6 * p), lambda p: 1e6 * np.cos(1e6 * p), [1.0, 2.0]),
        (np.log, lambda p: 1 / p, [1e-9, 3e-9]),
        (np.log, lambda p: 1 / p, [1e-5, 10.0]),
        (np.sqrt, lambda p: 0.5 / np.sqrt(p), [1e9, 3e9]),
        (np.exp, np.exp, [1e-14, -1e-15]),
        (np.exp, np.exp, [0.0, 0.0]),
        (np.abs, np.sign, [1e-4, -1.0, 2.0]),
        (lambda p: 1 + 1e-6 * p**2, lambda p: 2e-6 * p, [1.0, 2.0]),
        (lambda p: np.tanh(np.float32(p)), lambda p: np.cosh(p) ** -2, [0.7, -0.4]),
    ],
)
def test_step_size_adapts_to_the_function(function, slope, point):
    point = np.array(point)
    assert ctrnn.check_gradient(lambda p: function(p).sum(), point, slope(point)).ok
    assert not ctrnn.check_gradient(lambda p: function(p).sum(), point, 1.01 * slope(point)).ok


@pytest.mark.parametrize("function", [lambda p: 5 + np.sum((p - 1) ** 2 * p), lambda p: 0.3])
def test_only_a_zero_gradient_passes_at_a_stationary_point(function):
    assert ctrnn.check_gradient(function, np.ones(3), np.zeros(3)).ok
    assert not ctrnn.check_gradient(function, np.ones(3), np.full(3, 1e-6)).ok


def test_error_in_a_small_array_is_detected():
    def function(p):
        return np.sum(p[0] ** 2) + 1e-7 * np.sum(p[1] ** 2)

    ones = np.ones(3)
    assert ctrnn.check_gradient(function, (ones, ones), (2 * ones, 2e-7 * ones)).ok
    assert not ctrnn.check_gradient(function, (ones, ones), (2 * ones, -2e-7 * ones)).ok


def test_wrong_gradient_fails_for_a_noisy_function():
    for noise, passes in [(1e-10, True), (1e-1, False)]:

        def compute_noisy_loss(p, noise=noise):
            return compute_loss(p) + noise * RANDOM.standard_normal()

        assert ctrnn.check_gradient(compute_noisy_loss, PARAMETERS, compute_gradient()).ok == passes
        assert not ctrnn.check_gradient(compute_noisy_loss, PARAMETERS, compute_gradient(1.01)).ok


def test_default_gradient_is_jax_grad_in_float64():
    assert ctrnn.check_gradient(lambda p: jnp.sum(jnp.sin(p)), [[1, 2], [3, 4]]).error < 1e-9
    assert not ctrnn.check_gradient(lambda p: jnp.where(p > 0, p, jnp.sqrt(-p)), 1.0).ok


def test_methods_share_one_set_of_differences():
    result = verify_gradients(
        compute_loss, PARAMETERS, {"good": compute_gradient(), "bad": WRONG_GRADIENTS["transposed"]}
    )
    assert not result.ok
    assert result.errors["good"] < 1e-8 < 0.01 < result.errors["bad"]


def test_nan_function_fails_the_check():
    assert not ctrnn.check_gradient(lambda p: np.nan, np.ones(2), np.zeros(2)).ok


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.sin, np.ones(2), np.ones(2)), "one real number"),
        ((np.sum, np.ones(2), np.ones(3)), "shapes"),
        ((compute_loss, PARAMETERS, {"bias": U}), "pytree like"),
        ((np.sum, [np.nan], [1.0]), "finite"),
        ((np.sum, {}, {}), "at least one"),
        ((lambda p: float(np.sin(p)), 1.0), "pass a gradient"),
    ],
)
def test_invalid_argument_raises_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        ctrnn.check_gradient(*arguments)
