import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.signal import lfilter

import ctrnn
from tests.solvers.oracle import TIMES, build_batch, build_network, solve_reference

slow = pytest.mark.slow
SAMPLE_TIMES = np.array([0.5, 1.1, 2.0, 3.3])


def build_held_input(values):
    return lambda t: values[max(np.sum(t >= SAMPLE_TIMES) - 1, 0)]


def build_interpolated_input(values):
    return lambda t: np.array([np.interp(t, SAMPLE_TIMES, column) for column in values.T])


@pytest.mark.parametrize(
    ("solver", "hold"),
    [("explicit", True), ("stiff", True), ("stiff", False), ("radau9", True), ("scipy:LSODA", True)],
)
def test_signal_batch_matches_the_reference(solver, hold):
    net, (x0, _) = build_network(stiff=solver != "explicit", gain=0.8), build_batch()
    values = np.random.default_rng(2).standard_normal((4, len(SAMPLE_TIMES), 4))
    result = ctrnn.simulate(net, TIMES, x0=x0, u=ctrnn.Signal(SAMPLE_TIMES, values, hold), solver=solver)
    for states, start, samples in zip(result.x, x0, values, strict=True):
        expected = solve_reference(
            net, TIMES, start, (build_held_input if hold else build_interpolated_input)(samples), SAMPLE_TIMES
        )
        np.testing.assert_allclose(states, expected, atol=1e-5)


def test_signal_is_projected_by_inputs_or_input_weights():
    values, column = np.array([1.0, -1, 0.5, 2]), np.array([[0], [0], [1.0], [0]])
    expected = solve_reference(
        build_network(), TIMES, np.zeros(4), build_held_input(values[:, None] * column.T), SAMPLE_TIMES
    )
    for options in ({"inputs": [2]}, {"input_weights": column}):
        result = ctrnn.simulate(
            build_network(outputs=[3, 0], **options), TIMES, u=ctrnn.Signal(SAMPLE_TIMES, values)
        )
        np.testing.assert_allclose(result.x, expected, atol=1e-6)
        np.testing.assert_array_equal(result.output, result.x[:, [3, 0]])


def test_euler_takes_the_sample_at_the_start_of_each_step():
    times, values = np.arange(21) * 0.1 + 0.3, np.random.default_rng(0).standard_normal((21, 1))
    net, states = ctrnn.Network([[0.0]]), [np.zeros(1)]
    for value in values[:-1]:
        states.append(states[-1] + 0.1 * (np.tanh(value) - states[-1]))
    result = ctrnn.simulate(net, times, u=ctrnn.Signal(times, values), solver="euler", dt=0.1)
    np.testing.assert_allclose(result.x, states, atol=1e-13)
    assert result.work.steps == 20


def test_steps_below_the_resolution_of_time_accumulate():
    net = build_network(tau=[1e-9, 1e-3, 1, 1e7], gain=0.5)
    (x0, u), values = build_batch(), np.zeros((4, 4, 4))
    values[:, 2:] = u[:, None]
    late = ctrnn.simulate(net, np.linspace(0, 2e9, 21), x0=x0, u=ctrnn.Signal([0, 1, 1e9, 3e9], values))
    equilibrium = late.x[:, -1]
    np.testing.assert_allclose(equilibrium, np.tanh(equilibrium @ net.weights.T + net.bias + u), atol=1e-6)


@pytest.mark.parametrize("solver", ["explicit", "stiff"])
def test_input_function_with_a_jump_uses_current_captured_values(solver):
    net, times = build_network(stiff=solver == "stiff"), TIMES + 10
    for amplitude in (np.array([1.0, 2, 0, -1]), np.array([0.5, 0, 1, 1])):

        def u(t, xp=jnp, amplitude=amplitude):
            return amplitude * xp.sin(3 * t) + xp.where(t >= 11.23, 1.0, 0.0)

        expected = solve_reference(net, times, np.zeros(4), lambda t, u=u: u(t, np), [11.23])
        np.testing.assert_allclose(ctrnn.simulate(net, times, u=u, solver=solver).x, expected, atol=3e-5)


def test_short_pulse_at_an_equilibrium_is_resolved_for_each_pattern():
    net, times = ctrnn.Network([[0.0]], activation="linear"), np.linspace(0, 200, 2001)
    heights = np.array([[1.0], [3.0]])
    result = ctrnn.simulate(net, times, u=lambda t: heights * ((t > 150.02) & (t < 150.12)))
    np.testing.assert_allclose(result.x[:, 1502], heights * (np.exp(-0.08) - np.exp(-0.18)), rtol=1e-3)


def compute_pulse_response(starts, width, end):
    """Return the state of x' = u - x at `end`, after pulses of height 1."""
    return np.sum(np.exp(starts + width - end) - np.exp(starts - end), axis=-1)


@pytest.mark.parametrize(
    "solver", ["auto", *(pytest.param(name, marks=slow) for name in ("stiff", "radau9", "scipy:LSODA"))]
)
def test_pulses_between_save_times_are_resolved_on_a_sinusoid(solver):
    net, width = ctrnn.Network([[0.0]], activation="linear"), 0.011
    for seed in range(2):
        starts = np.random.default_rng(seed).uniform([[992], [995]], [[993], [999]], (2, 1)) + np.array(
            [0, 0.1]
        )

        def u(t, starts=starts):
            return 5 * jnp.sin(t / 50) + jnp.sum((t > starts) & (t < starts + width), axis=1, keepdims=True)

        result = ctrnn.simulate(net, [0, 1000], u=u, solver=solver, rtol=1e-8)
        expected = 5 * (np.sin(20) - np.cos(20) / 50) / (1 + 1 / 50**2) + compute_pulse_response(
            starts, width, 1000
        )
        np.testing.assert_allclose(result.x[:, -1, 0], expected, rtol=0, atol=2e-6)


def test_gaussian_pulse_is_resolved_and_sinusoid_adds_no_breakpoints():
    net, ramp = ctrnn.Network([[0.0]], activation="linear"), 9 + np.exp(-10)
    for width in np.geomspace(2e-4, 0.1, 12)[:, None]:
        x = ctrnn.simulate(net, [0, 10], u=lambda t, w=width: t + 0.1 * jnp.exp(-(((t - 9.27) / w) ** 2))).x
        assert x[-1] - ramp == pytest.approx(0.1 * width * np.pi**0.5 * np.exp(width**2 / 4 - 0.73), abs=1e-5)
    assert ctrnn.simulate(net, [1e6, 1e6 + 10], u=jnp.sin).work.steps < 80


@slow
def test_traced_pulse_is_resolved_in_float32():
    net, starts = ctrnn.Network([[0.0]], activation="linear"), np.linspace(8, 9.9, 7)

    def compute_final_state(start):
        return ctrnn.simulate(
            net, [0, 10], u=lambda t: jnp.sin(3 * t) + 100 * ((t > start) & (t < start + 2e-3))
        )

    result = jax.jit(jax.vmap(compute_final_state))(starts)
    expected = (np.sin(30) - 3 * np.cos(30) + 3 * np.exp(-10)) / 10 + 100 * compute_pulse_response(
        starts[:, None], 2e-3, 10
    )
    np.testing.assert_allclose(result.x[:, -1, 0], expected, atol=5e-4)
    assert result.work.steps.max() < 400


def test_signal_length_and_batch_size_do_not_recompile(compilations):
    net = ctrnn.Network([[0.0]], activation="linear")
    for size, length in [(2, 3), (40, 300), (3, 10_000)]:
        compilations.clear()
        times, values = np.arange(length) / 10, np.random.default_rng(0).standard_normal((size, length, 1))
        result = ctrnn.simulate(net, times, u=ctrnn.Signal(times, values))
        expected = lfilter([0, -np.expm1(-0.1)], [1, -np.exp(-0.1)], values, axis=1)
        np.testing.assert_allclose(result.x, expected, atol=1e-6)
        assert length == 3 or not compilations


@pytest.mark.parametrize(("options", "error"), [({}, 0.04), ({"solver": "euler", "dt": 0.02}, 0.06)])
def test_noise_has_the_variance_of_an_ornstein_uhlenbeck_process(options, error):
    tau, noise = np.array([0.5, 1.0, 1.0]), np.array([0.3, 0.2, 0.0])
    net, x0 = ctrnn.Network(np.zeros((3, 3)), tau=tau), np.zeros((500, 3))
    result = ctrnn.simulate(net, np.arange(31.0), x0=x0, noise=noise, **options)
    np.testing.assert_allclose(result.x[:, 5:].var(axis=(0, 1)), noise**2 * tau / 2, rtol=error)
    assert abs(np.corrcoef(result.x[:, 5:, 0].ravel(), result.x[:, 5:, 1].ravel())[0, 1]) < 0.04
    assert len(np.unique(result.x[:, -1, 0])) == 500

    repeated = ctrnn.simulate(net, np.arange(31.0), x0=x0[:40], noise=noise, **options)
    other = ctrnn.simulate(net, np.arange(31.0), x0=x0[:40], noise=noise, seed=1, **options)
    np.testing.assert_array_equal(repeated.x, result.x[:40])
    assert np.abs(other.x - repeated.x).max() > 0.1


@pytest.mark.parametrize("hold", [None, True, False])
def test_noise_has_its_full_variance_at_uneven_times(hold):
    net, times = ctrnn.Network([[0.0]]), np.array([0, 0.001, 0.01, 0.13, 1])
    u = None if hold is None else ctrnn.Signal([0.05, 0.5, 0.7], [1.0, -2.0, 0.5], hold=hold)
    x = ctrnn.simulate(net, times, x0=np.zeros((1000, 1)), u=u, noise=1e-4, max_step=0.02).x[..., 0]
    np.testing.assert_allclose(x.var(axis=0), 1e-8 * -np.expm1(-2 * times) / 2, rtol=0.15)
    if u is not None:
        np.testing.assert_allclose(x.mean(axis=0), ctrnn.simulate(net, times, u=u).x[:, 0], atol=2e-5)
