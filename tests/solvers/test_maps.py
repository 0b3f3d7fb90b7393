import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ctrnn
from tests.solvers.oracle import TIMES, build_batch, build_network

HENON = ctrnn.Map(lambda x, u, a: jnp.array([1 - a * x[0] ** 2 + x[1], 0.3 * x[0]]), 2, parameters=1.4)
ACCUMULATOR = ctrnn.Map(
    lambda x, u, gain: gain * x + u, 1, dt=0.1, input_size=1, parameters=1.0, output=lambda x, u, gain: u
)


def test_henon_matches_a_plain_loop_at_the_requested_steps():
    states = [np.array([[0.0, 0], [0.1, -0.2]])]
    for _ in range(20):
        x, y = states[-1].T
        states.append(np.stack([1 - 1.4 * x**2 + y, 0.3 * x], axis=1))
    steps = np.array([0, 1, 2, 7, 20])
    result = ctrnn.simulate(HENON, steps - 5, x0=states[0])
    np.testing.assert_allclose(result.x, np.stack(states, axis=1)[:, steps], atol=1e-10)
    assert result.work.steps.tolist() == [20, 20]
    with pytest.raises(ctrnn.ConvergenceError, match="pattern 0 grew without bound"):
        ctrnn.simulate(HENON, [0, 100], x0=[5, 5])


def test_discretized_network_matches_euler_steps():
    net, (x0, u) = build_network(form="activation", readout=np.ones((2, 4))), build_batch()
    expected = ctrnn.simulate(net, TIMES, x0=x0, u=u, solver="euler", dt=0.1)
    result = ctrnn.simulate(net.discretize(0.1), TIMES, x0=x0, u=u)
    np.testing.assert_allclose(result.x, expected.x, atol=1e-12)
    np.testing.assert_allclose(result.output, expected.output, atol=1e-12)


def test_each_step_takes_the_sample_at_its_start_despite_rounding():
    times, values = np.arange(3, 200) / 10, np.random.default_rng(0).standard_normal((2, 197, 1))
    result = ctrnn.simulate(ACCUMULATOR, times, u=ctrnn.Signal(np.arange(3, 200) * 0.1, values))
    np.testing.assert_allclose(result.x, values.cumsum(axis=1) - values, atol=1e-12)
    np.testing.assert_array_equal(result.output, values)


@pytest.mark.parametrize(
    ("u", "inputs"),
    [
        (ctrnn.Signal([0, 0.11, 0.12, 0.25], [1.0, 100, 2, 3]), [1, 1, 2, 3]),
        (ctrnn.Signal([0.05, 0.25], [0.0, 4], hold=False), [0, 1, 3, 4]),
        (lambda t: 10 * t, [0, 1, 2, 3]),
    ],
    ids=["held", "interpolated", "function"],
)
def test_input_is_sampled_at_multiples_of_dt(u, inputs):
    result = ctrnn.simulate(ACCUMULATOR, [0, 0.2, 0.3], u=u)
    np.testing.assert_allclose(result.x[:, 0], [0, sum(inputs[:2]), sum(inputs[:3])])
    np.testing.assert_allclose(result.output[:, 0], np.array(inputs)[[0, 2, 3]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"times": [0, 1.5]}, r"multiples of the map's dt = 1, but times\[1\] is 1.5"),
        ({"solver": "stiff"}, "solver cannot be set for a Map"),
        ({"rtol": 1e-3, "atol": 1e-3}, "atol and rtol cannot be set"),
        ({"dt": 0.5}, "dt cannot be set"),
        ({"max_step": 0.5}, "max_step cannot be set"),
        ({"noise": 0.1}, "noise cannot be set"),
        ({"x0": [1e200, 0]}, "finite at the start"),
    ],
)
def test_invalid_argument_raises_with_its_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        ctrnn.simulate(HENON, **{"times": [0, 2], **arguments})


@pytest.mark.slow
def test_gradients_under_vmap_match_a_plain_loop():
    times = np.arange(30) / 10

    def simulate_loss(gain, x0, values):
        return ctrnn.simulate(
            ACCUMULATOR.replace(parameters=gain), times, x0=x0, u=ctrnn.Signal(times, values)
        ).x.sum()

    def iterate_loss(gain, x0, values):
        return jax.lax.scan(lambda x, u: (gain * x + u, x), x0, values)[1].sum()

    arguments = jnp.array([0.5, -0.9]), jnp.array([1.0, 2.0]), jnp.sin(jnp.arange(60.0)).reshape(2, 30)
    gradients, expected = (
        jax.jit(jax.vmap(jax.grad(loss, (0, 1, 2))))(*arguments) for loss in (simulate_loss, iterate_loss)
    )
    for gradient, expected_gradient in zip(gradients, expected, strict=True):
        np.testing.assert_allclose(gradient, expected_gradient, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_traced_times_off_the_grid_fail():
    result = jax.vmap(lambda times: ctrnn.simulate(HENON, times))(jnp.array([[0, 2], [0, 2.5]]))
    assert result.ok.tolist() == [True, False]
