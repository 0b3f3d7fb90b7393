import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import ctrnn
from tests.solvers.oracle import TIMES, build_batch, build_network

slow = pytest.mark.slow
RATE_CONSTANTS = np.array([0.04, 1e4, 3e7])
ROBERTSON_TIMES = np.append(0, np.logspace(-5, 11, 17))


def compute_robertson(x, u, rates, xp=jnp):
    first, second, third = rates[0] * x[0], rates[1] * x[1] * x[2], rates[2] * x[1] ** 2
    return xp.array([second - first, first - second - third, third])


def compute_van_der_pol(x, u, mu, xp=jnp):
    return xp.array([x[1], mu * (1 - x[0] ** 2) * x[1] - x[0]])


def compute_lorenz(x, u, rho, xp=jnp):
    return xp.array([10 * (x[1] - x[0]), x[0] * (rho - x[2]) - x[1], x[0] * x[1] - 8 / 3 * x[2]])


def solve_with_lsoda(function, parameters, times, x0):
    def compute_velocity(t, x):
        return function(x, None, parameters, np)

    return solve_ivp(compute_velocity, times[[0, -1]], x0, "LSODA", t_eval=times, rtol=1e-12, atol=1e-24).y.T


def convert_to_vector_field(net):
    def compute_velocity(x, u, parameters):
        return (jnp.tanh(parameters["weights"] @ x + net.bias + u) - x) / net.tau

    return ctrnn.VectorField(
        compute_velocity, net.size, input_size=net.size, parameters={"weights": net.weights}
    )


ROBERTSON = ctrnn.VectorField(compute_robertson, 3, parameters=RATE_CONSTANTS)
# A low-pass filter of u², so that the input enters nonlinearly. Its output reads the input too.
FILTER = ctrnn.VectorField(
    lambda x, u, rate: rate * (u**2 - x), 1, input_size=1, parameters=2.0, output=lambda x, u, rate: x + u
)


def test_robertson_has_relative_accuracy_in_every_component_and_unit_of_time(compilations):
    expected = solve_with_lsoda(compute_robertson, RATE_CONSTANTS, ROBERTSON_TIMES, [1, 0, 0])
    step_counts = []
    for time_unit in (1, 1e-30, 1e30):
        compilations.clear()
        system = ROBERTSON.replace(parameters=RATE_CONSTANTS / time_unit)
        result = ctrnn.simulate(system, ROBERTSON_TIMES * time_unit, x0=[1, 0, 0])
        np.testing.assert_allclose(result.x[:12], expected[:12], rtol=1e-5)  # to t = 1e5
        np.testing.assert_allclose(result.x, expected, rtol=1e-3)
        assert result.work.solver == "tsit5+rodas5p"
        assert time_unit == 1 or not compilations
        step_counts.append(result.work.steps + result.work.rejected)
    assert max(step_counts) < min(600, 1.1 * min(step_counts))


@slow
def test_van_der_pol_matches_lsoda_through_its_jumps():
    times, system = np.linspace(0, 3000, 31), ctrnn.VectorField(compute_van_der_pol, 2, parameters=1000.0)
    result = ctrnn.simulate(system, times, x0=[2, 0])
    np.testing.assert_allclose(
        result.x, solve_with_lsoda(compute_van_der_pol, 1000, times, [2, 0]), rtol=1e-4
    )
    assert result.work.steps < 2000


def test_lorenz_batch_matches_lsoda_without_a_stiff_method():
    times, starts = np.linspace(0, 2, 21), np.array([[1.0, 1, 1], [0, 1, 0], [-5, 3, 30]])
    result = ctrnn.simulate(
        ctrnn.VectorField(compute_lorenz, 3, parameters=28.0), times, x0=starts, rtol=1e-9
    )
    expected = [solve_with_lsoda(compute_lorenz, 28, times, start) for start in starts]
    np.testing.assert_allclose(result.x, expected, atol=1e-6)
    np.testing.assert_array_equal(result.output, result.x)
    assert result.work.solver == "tsit5"


@slow
@pytest.mark.parametrize(("size", "solver_name"), [(4, "tsit5+rodas5p"), (80, "tsit5+radau9")])
def test_stiff_network_as_vector_field_matches_the_network(size, solver_name):
    net, (x0, u) = build_network(size, stiff=True, gain=1.0), build_batch(size)
    result = ctrnn.simulate(convert_to_vector_field(net), TIMES, x0=x0, u=u)
    np.testing.assert_allclose(result.x, ctrnn.simulate(net, TIMES, x0=x0, u=u).x, atol=1e-5)
    assert result.work.solver == solver_name
    assert result.work.steps.max() < 500


@pytest.mark.parametrize(
    "solver",
    ["auto", "scipy:LSODA", *(pytest.param(solver, marks=slow) for solver in ("stiff", diffrax.Dopri5()))],
)
def test_output_uses_the_signal_at_each_time(solver):
    amplitudes = np.array([[1.0], [1e-6 if solver == "scipy:LSODA" else 1e-9]])  # SciPy's atol is constant
    signal = ctrnn.Signal([0, 1], amplitudes[..., None] * [[0], [1]])
    result = ctrnn.simulate(FILTER, TIMES, u=signal, solver=solver)
    response = -np.expm1(-2 * (TIMES - 1).clip(0))
    np.testing.assert_allclose(result.x[..., 0] / amplitudes**2, [response] * 2, atol=1e-5)
    np.testing.assert_allclose(result.output[..., 0], result.x[..., 0] + amplitudes * (TIMES >= 1))


@pytest.mark.parametrize("rate", [2.0, pytest.param(1e6, marks=slow)])
def test_function_of_time_enters_nonlinearly(rate):
    result = ctrnn.simulate(FILTER.replace(parameters=rate), TIMES, u=jnp.sin)
    gain = rate / (rate + 2j)
    expected = (1 - (gain * np.exp(2j * TIMES)).real - (1 - gain.real) * np.exp(-rate * TIMES)) / 2
    np.testing.assert_allclose(result.x[:, 0], expected, atol=3e-6)
    np.testing.assert_allclose(result.output[:, 0], expected + np.sin(TIMES), atol=3e-6)
    assert result.work.steps < 1000


@slow
@pytest.mark.parametrize("frequency", [1.0, 1e5])
def test_rounding_error_at_an_equilibrium_does_not_limit_the_step(frequency):
    def compute_pendulum(x, u, omega):
        return jnp.array([x[1], omega**2 * (0.3 - jnp.sin(x[0])) - 0.3 * omega * x[1]])

    system, angle = ctrnn.VectorField(compute_pendulum, 2, parameters=frequency), np.arcsin(0.3)
    result = ctrnn.simulate(system, [0, 1e6 / frequency], x0=[[angle + 1e-16, 0], [angle, 1e-14], [1, 0]])
    np.testing.assert_allclose(result.x[:, -1, 0], angle, rtol=1e-9)
    assert result.work.steps.max() < 3000


@pytest.mark.parametrize("rate", [1e-6, 1e6])
def test_noise_has_the_stationary_variance_in_any_unit_of_time(rate):
    system = FILTER.replace(parameters=rate)
    result = ctrnn.simulate(system, np.arange(11) * 3 / rate, x0=np.zeros((400, 1)), noise=(2 * rate) ** 0.5)
    assert result.x[:, 1:].var() == pytest.approx(1, rel=0.08)
    assert result.work.steps.max() < 400


@slow
def test_noise_step_follows_rates_that_rise_during_the_run():
    system = ctrnn.VectorField(lambda x, u, _: -u * x, 1, input_size=1)
    u = ctrnn.Signal([0, 1], [1.0, 100.0])
    result = ctrnn.simulate(system, np.linspace(0, 3, 7), x0=np.zeros((1000, 1)), u=u, noise=1.0)
    assert result.x[:, 3:].var() == pytest.approx(1 / 200, rel=0.08)


def test_functions_are_traced_at_most_once_and_captured_values_stay_current(compilations):
    calls, captured = [], {"rate": 1.0}

    def compute_decay(x, u, parameters):
        calls.append("function")
        return -captured["rate"] * x

    system = ctrnn.VectorField(compute_decay, 1)
    for rate in (1.0, 2.0):
        captured["rate"] = rate
        calls.clear()
        compilations.clear()
        assert ctrnn.simulate(system, [0, 1], x0=1).x[-1, 0] == pytest.approx(np.exp(-rate), rel=1e-5)
        assert len(calls) <= 1
    assert not compilations


def test_failures_name_their_cause():
    system = ctrnn.VectorField(lambda x, u, _: x**1.5, 1)
    with pytest.raises(ctrnn.ConvergenceError, match="t = 2, pattern 0 grew without bound"):
        ctrnn.simulate(system, [0, 3], x0=1)
    with pytest.raises(ValueError, match=r"finite at the start.* is nan at t = 0 for pattern 1"):
        ctrnn.simulate(system, [0, 1], x0=[[1], [-1]], throw=False)
    with pytest.raises(ValueError, match="has no inputs"):
        ctrnn.simulate(system, [0, 1], u=1.0)


@slow
def test_robertson_under_jit_and_vmap_in_float32():
    def simulate_states(rates):
        return ctrnn.simulate(ROBERTSON.replace(parameters=rates), ROBERTSON_TIMES[:12], x0=[1, 0, 0]).x

    states = jax.jit(jax.vmap(simulate_states))(np.outer([2, 1], RATE_CONSTANTS))
    expected = solve_with_lsoda(compute_robertson, RATE_CONSTANTS, ROBERTSON_TIMES[:12], [1, 0, 0])
    np.testing.assert_allclose(states[1], expected, rtol=1e-3)


@slow
@pytest.mark.parametrize("solver", ["explicit", "stiff"])
def test_gradients_match_the_closed_form_also_at_an_equilibrium(solver):
    @jax.jit
    @jax.grad
    def compute_gradients(arguments, time_unit):
        rate, x0, u = arguments
        system, signal = FILTER.replace(parameters=rate / time_unit), ctrnn.Signal([0], u[None])
        return ctrnn.simulate(system, jnp.array([0, 60]) * time_unit, x0=x0, u=signal, solver=solver).output[
            -1, 0
        ]

    decay = np.exp(-6)
    for x0, time_unit in (1.0, 1.0), (4.0, 1e-9), (4.0, 1e9):
        with jax.enable_x64(True):
            gradients = compute_gradients((0.1, x0, 2.0), time_unit)
        np.testing.assert_allclose(gradients, [60 * (4 - x0) * decay, decay, 4 * (1 - decay) + 1], atol=2e-5)
