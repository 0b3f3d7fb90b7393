import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ctrnn

TIMES = np.linspace(0, 50, 11)
LINEAR_UNIT = ctrnn.Network([[0.5]], activation="linear")
STEP_RESPONSE = 2 * -np.expm1(-TIMES / 2)


@pytest.mark.parametrize("scale", [1e-100, 1e-12, 1e12])
@pytest.mark.parametrize("kind", ["constant", "signal", "function"])
def test_default_atol_follows_the_input(scale, kind):
    inputs = {
        "constant": [scale],
        "signal": ctrnn.Signal([0, 1], [scale, scale]),
        "function": lambda t: scale,
    }
    result = ctrnn.simulate(LINEAR_UNIT, TIMES, u=inputs[kind])
    np.testing.assert_allclose(result.x[:, 0] / scale, STEP_RESPONSE, rtol=1e-5)


@pytest.mark.parametrize("solver", ["explicit", "stiff", "scipy:LSODA"])
def test_each_unit_has_its_own_atol(solver):
    net = ctrnn.Network(0.5 * np.eye(2), tau=[10, 1], activation="linear")
    result = ctrnn.simulate(net, TIMES, u=[1, 1e-12], solver=solver)
    np.testing.assert_allclose(result.x[:, 1] / 1e-12, STEP_RESPONSE, rtol=1e-5)


def test_default_atol_follows_the_start_and_a_saturated_activation():
    decay = ctrnn.simulate(LINEAR_UNIT, TIMES, x0=[1e-12]).x[:, 0]
    np.testing.assert_allclose(decay / 1e-12, np.exp(-TIMES / 2), atol=1e-6)
    silent = ctrnn.simulate(ctrnn.Network([[0.0]], bias=-30, activation="logistic"), TIMES).x[:, 0]
    np.testing.assert_allclose(silent / np.exp(-30), -np.expm1(-TIMES), rtol=1e-5)


def test_default_atol_ignores_large_values_later_in_the_run():
    times, net = np.linspace(0, 30, 31), ctrnn.Network([[0.0]], tau=0.1, activation="linear")
    expected = np.exp(times) / 1.1 + (5 - 1 / 1.1) * np.exp(-10 * times)
    np.testing.assert_allclose(ctrnn.simulate(net, times, x0=[5.0], u=jnp.exp).x[:, 0], expected, rtol=1e-5)
    late_step = ctrnn.Signal([0, 45], [0.0, 1.0])
    decay = ctrnn.simulate(LINEAR_UNIT, TIMES, x0=[1e-9], u=late_step).x[:-1, 0]
    np.testing.assert_allclose(decay / 1e-9, np.exp(-TIMES[:-1] / 2), atol=1e-6)


def test_explicit_atol_overrides_the_default():
    loose, default = (ctrnn.simulate(LINEAR_UNIT, TIMES, u=[1e-12], atol=atol) for atol in (1e-8, None))
    assert loose.work.steps < default.work.steps


def test_traced_simulation_follows_the_scale():
    states = jax.jit(lambda u: ctrnn.simulate(LINEAR_UNIT, TIMES, u=u, solver="explicit").x)(
        jnp.array([1e-12])
    )
    np.testing.assert_allclose(states[:, 0] / 1e-12, STEP_RESPONSE, rtol=1e-4)
