import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import ctrnn

INTEGRATOR = ctrnn.Network([[1.0]], activation="linear")  # its state is the area under its input
ONSET, WIDTH = 3.14159, 1e-7
# Each function, and its area from 0 to 10 in units of WIDTH.
PULSES = {
    "comparisons": (lambda t: 1.0 * ((t > ONSET) & (t < ONSET + WIDTH)), 1),
    "distance": (lambda t: jnp.where(abs(t - ONSET) < WIDTH, 1.0, 0.0), 2),
    "train": (lambda t: jnp.where((t - 0.0513) % 0.1 < WIDTH, 1.0, 0.0), 100),
    "floor": (lambda t: jnp.floor(t - 0.3) - jnp.floor(t - 0.3 - WIDTH), 10),
    "doublet": (lambda t: (abs(t - jnp.array([ONSET, ONSET + 5 * WIDTH])) < WIDTH).sum(), 4),
    "cond": (lambda t: jax.lax.cond((t - ONSET) ** 2 < WIDTH**2, lambda: 1.0, lambda: 0.0), 2),
    "triangle": (lambda t: jax.nn.relu(1 - abs(t - ONSET) / WIDTH), 1),
    "Gaussian": (lambda t: jnp.exp(-(((t - ONSET) / WIDTH) ** 2)), np.pi**0.5),
    "sigmoids": (lambda t: jax.nn.sigmoid((t - ONSET) / WIDTH) - jax.nn.sigmoid((t - ONSET) / WIDTH - 3), 3),
    "select": (lambda t: jnp.select([t < ONSET, t < ONSET + WIDTH], [0.0, 1.0], 0.0), 1),
    "search": (lambda t: jnp.array([0.0, 1, 0])[jnp.searchsorted(ONSET + WIDTH * np.arange(2), t)], 1),
    "equality": (lambda t: jnp.where(jnp.floor(t - ONSET) == jnp.floor(t - ONSET - WIDTH), 0.0, 1.0), 10),
    "table": (lambda t: jnp.interp(t, ONSET + WIDTH * np.arange(3), np.array([0.0, 1, 0])), 1),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (index > 2)) for index, name in enumerate(PULSES)]
)
def test_pulse_between_the_samples_has_its_area(name):
    function, area = PULSES[name]
    assert ctrnn.simulate(INTEGRATOR, [0, 10], u=function).x[-1, 0] / WIDTH == pytest.approx(area, rel=1e-3)


def test_tied_comparison_is_integrated():
    result = ctrnn.simulate(
        INTEGRATOR, [0, 10], u=lambda t: jnp.where(abs(jnp.sin(t)) > jnp.sin(t), 1.0, 0.0)
    )
    assert result.x[-1, 0] == pytest.approx(10 - 2 * np.pi, rel=1e-5)


@pytest.mark.slow
def test_indexed_table_and_captured_key_are_integrated():
    table, key = jnp.zeros(100_000).at[1234::5000].set(1e4), jax.random.key(0)
    result = ctrnn.simulate(INTEGRATOR, [0, 10], u=lambda t: table[(t * 1e4).astype(int)])
    assert result.x[-1, 0] == pytest.approx(20, rel=1e-5)

    def draw_level(t):
        return jax.random.normal(jax.random.fold_in(key, jnp.asarray(t).astype("int32")), dtype="float32")

    expected = sum(float(draw_level(second)) for second in range(10))
    assert ctrnn.simulate(INTEGRATOR, [0, 10], u=draw_level).x[-1, 0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_traced_square_wave_beyond_capacity_has_nan_period_gradient():
    def compute_area(amplitude, period):
        def compute_input(t):
            return amplitude * jnp.where(t % period < period / 2, 1.0, 0.0)

        return ctrnn.simulate(INTEGRATOR, [0, 10], u=compute_input, solver="explicit", rtol=1e-9).x[-1, 0]

    with jax.enable_x64(True):
        area, gradient = jax.value_and_grad(compute_area, (0, 1))(1.0, 0.004)
    np.testing.assert_allclose([area, gradient[0]], 5, rtol=1e-3)
    assert np.isnan(gradient[1])


def test_small_pulse_is_resolved_on_a_steep_background():
    def compute_input(t, height):
        return jnp.sin(30 * t) + jnp.where(abs(t - ONSET) < 1e-5, height, 0.0)

    options = {"rtol": 1e-12, "atol": 1e-13}
    without, with_pulse = (
        ctrnn.simulate(INTEGRATOR, [0, 10], u=lambda t, height=height: compute_input(t, height), **options).x[
            -1, 0
        ]
        for height in (0.0, 1e-3)
    )
    assert with_pulse - without == pytest.approx(2e-8, rel=0.01)


@pytest.mark.slow
def test_traced_pulse_train_has_its_area_or_fails():
    @jax.jit
    def simulate_train(period):
        return ctrnn.simulate(
            INTEGRATOR,
            [0, 10],
            u=lambda t: 1.0 * ((t - 0.0513) % period < WIDTH),
            solver="explicit",
            throw=False,
        )

    with jax.enable_x64(True):
        assert simulate_train(0.1).x[-1, 0] / WIDTH == pytest.approx(100, rel=1e-3)
        assert not simulate_train(1e-3).ok


@pytest.mark.slow
@pytest.mark.parametrize("onset", [1.0, 1.234])  # on one of the times, and between two
def test_gradient_includes_the_time_of_a_jump(onset):
    def compute_final_state(onset, period):
        def compute_input(t):
            return jnp.where(t > onset, 2.0, 0.0) + jnp.floor(t / period)

        net = ctrnn.Network([[0.0]], activation="linear")
        return ctrnn.simulate(net, np.arange(5.0), u=compute_input, solver="explicit").x[-1, 0]

    with jax.enable_x64(True):
        gradient = jax.grad(compute_final_state, (0, 1))(onset, 1.5)
    np.testing.assert_allclose(gradient, [-2 * np.exp(onset - 4), -np.exp(-2.5) - 2 * np.exp(-1)], rtol=1e-4)


@pytest.mark.slow
def test_too_many_jumps_raise():
    with pytest.raises(ValueError, match="jumps or narrow peaks"):
        ctrnn.simulate(INTEGRATOR, [0, 10], u=lambda t: 1.0 * (t % 1e-7 < 5e-8))


@pytest.mark.parametrize(("exponent", "onset"), [(0.5, 0.0), (0.3, 1.0)])
def test_stiff_solver_integrates_a_fractional_power_of_t(exponent, onset):
    net = ctrnn.Network([[0, 0.5], [-0.5, 0]], tau=[1e-4, 1.0])

    def compute_velocity(t, x):
        return (np.tanh(net.weights @ x + max(t - onset, 0) ** exponent) - x) / net.tau

    expected = solve_ivp(compute_velocity, (0, 4), [0, 0], "LSODA", rtol=1e-10, atol=1e-12).y[:, -1]
    result = ctrnn.simulate(net, [0, 4], u=lambda t: jnp.maximum(t - onset, 0) ** exponent)
    np.testing.assert_allclose(result.x[-1], expected, atol=1e-5)


@pytest.mark.slow
def test_stiff_solver_differentiates_through_sqrt_of_t():
    def compute_area(amplitude):
        return ctrnn.simulate(INTEGRATOR, [0, 4], u=lambda t: amplitude * jnp.sqrt(t), solver="stiff").x[
            -1, 0
        ]

    with jax.enable_x64(True):
        assert jax.grad(compute_area)(0.7) == pytest.approx(16 / 3, rel=1e-4)
