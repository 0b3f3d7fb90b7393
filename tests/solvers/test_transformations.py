import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

import ctrnn
from tests.solvers.oracle import TIMES, build_batch, build_network, solve_reference, solve_reference_batch

slow = pytest.mark.slow


def test_stiff_network_runs_under_jit_and_vmap_in_float32():
    net, (x0, u) = build_network(stiff=True), build_batch()
    run = jax.jit(jax.vmap(lambda net, x0, u: ctrnn.simulate(net, TIMES, x0=x0, u=u), (None, 0, 0)))
    result = run(net, x0, u)
    assert result.x.dtype == np.float32
    assert result.work.steps.max() < 400
    np.testing.assert_allclose(result.x, solve_reference_batch(net, TIMES, x0, u), atol=5e-5)
    assert "callback" not in run.lower(net, x0, u).as_text()


def test_concrete_arguments_under_jit_use_float64():
    x0, u = build_batch()
    results = []
    jax.jit(lambda: results.append(ctrnn.simulate(build_network(), TIMES, x0=x0, u=u).x))()
    np.testing.assert_array_equal(results[0], ctrnn.simulate(build_network(), TIMES, x0=x0, u=u).x)


def test_input_function_may_capture_a_tracer():
    def simulate_states(amplitude):
        return ctrnn.simulate(build_network(), TIMES, u=lambda t: amplitude * jnp.sin(t), solver="explicit").x

    expected = solve_reference(build_network(), TIMES, np.zeros(4), lambda t: 2 * np.sin(t))
    np.testing.assert_allclose(jax.vmap(simulate_states)(jnp.array([1.0, 2.0]))[1], expected, atol=2e-5)


@pytest.mark.parametrize(
    ("solver", "dt", "stiff"),
    [
        pytest.param("auto", None, True, marks=slow),
        ("euler", 0.001, False),
        pytest.param("explicit", None, False, marks=slow),
        pytest.param("radau9", None, True, marks=slow),
        pytest.param(diffrax.Dopri5(), None, False, marks=slow),
    ],
    ids=str,
)
def test_gradients_match_finite_differences_also_at_an_equilibrium(solver, dt, stiff):
    net, (x0, u) = build_network(stiff=stiff, gain=0.8), build_batch(size=2)
    x0[1], u[1] = 0, -net.bias  # an equilibrium, where the state alone would allow any step
    parameters = {"weights": net.weights, "tau": net.tau, "x0": x0, "u": u}
    cotangent = np.random.default_rng(3).standard_normal((2, len(TIMES), 4))

    def compute_loss(p):
        changed = net.replace(weights=p["weights"], tau=p["tau"])
        return jnp.sum(
            cotangent * ctrnn.simulate(changed, TIMES, x0=p["x0"], u=p["u"], solver=solver, dt=dt).x
        )

    def compute_reference_loss(name, change):
        p = {**parameters, name: parameters[name] + change}
        return np.sum(
            cotangent
            * solve_reference_batch(net.replace(weights=p["weights"], tau=p["tau"]), TIMES, p["x0"], p["u"])
        )

    with jax.enable_x64(True):
        gradient = jax.tree.map(np.asarray, jax.jit(jax.grad(compute_loss))(parameters))
    for name, values in parameters.items():
        change = (
            1e-4 * np.random.default_rng(4).standard_normal(values.shape) * (values if name == "tau" else 1)
        )
        expected = (compute_reference_loss(name, change) - compute_reference_loss(name, -change)) / 2
        assert np.sum(gradient[name] * change) == pytest.approx(expected, rel=2e-2 if dt else 1e-4), name


@slow
def test_signal_gradient_of_a_large_stiff_network_is_correct_under_vmap():
    net, values = build_network(32, stiff=True, gain=0.8), build_batch(32, size=3)

    def compute_loss(values):
        return ctrnn.simulate(net, TIMES, u=ctrnn.Signal([0, 1.1, 2.5], values)).x.mean()

    gradient = jax.jit(jax.vmap(jax.grad(compute_loss)))(values)
    change = 1e-3 * values[0]
    expected = (compute_loss(values[1] + change) - compute_loss(values[1] - change)) / 2
    assert np.sum(gradient[1] * change) == pytest.approx(expected, rel=2e-3)


@slow
@pytest.mark.parametrize("solver", ["auto", "stiff"])
def test_input_gradient_is_correct_at_zero_input(solver):
    net, sample_times = ctrnn.Network([[0.0]], activation="linear"), np.arange(0, 60, 3.0)

    def compute_final_state(u):
        return ctrnn.simulate(net, [0, 60], u=u, solver=solver).x[-1, 0]

    by_sample = jax.grad(lambda values: compute_final_state(ctrnn.Signal(sample_times, values)))(np.zeros(20))
    np.testing.assert_allclose(
        by_sample, np.exp(sample_times + 3 - 60) - np.exp(sample_times - 60), atol=1e-5
    )
    by_amplitude = jax.grad(lambda amplitude: compute_final_state(lambda t: amplitude * jnp.sin(10 * t)))(0.0)
    assert by_amplitude == pytest.approx((np.sin(600) - 10 * np.cos(600)) / 101, abs=5e-5)


@slow
def test_stiff_gradient_takes_less_than_twice_the_steps():
    net, (x0, u) = build_network(stiff=True), build_batch()

    def compute_loss(weights):
        result = ctrnn.simulate(net.replace(weights=weights), TIMES, x0=x0, u=u)
        return result.x.sum(), result.work.steps

    assert jax.grad(compute_loss, has_aux=True)(net.weights)[1].max() < 2 * compute_loss(net.weights)[1].max()


@slow
@pytest.mark.parametrize(("solver", "stiff"), [("explicit", False), ("auto", True), ("radau9", True)])
def test_forward_and_reverse_jacobians_are_the_matrix_exponential(solver, stiff):
    net, times = (
        build_network(stiff=stiff, gain=0.6, bias=0),
        np.linspace(0, 4, 401),
    )  # many save times in each step
    expected = expm((net.weights - np.eye(4)) / net.tau[:, None] * times[::100, None, None])
    for jacobian in (jax.jacfwd, jax.jacrev):
        run = jax.jit(jacobian(lambda x0: ctrnn.simulate(net, times, x0=x0, solver=solver).x[::100]))
        np.testing.assert_allclose(run(np.zeros(4)), expected, atol=5e-5)


@slow
def test_hessian_matches_the_closed_form():
    def compute_final_state(weight):
        net = ctrnn.Network(weight[None, None], activation="linear")
        return ctrnn.simulate(net, [0, 2], x0=1, solver="explicit").x[-1, 0]

    assert jax.jit(jax.hessian(compute_final_state))(0.5) == pytest.approx(4 * np.exp(-1), rel=1e-4)


def test_jvp_of_euler_steps_is_correct_under_vmap():
    def compute_final_state(x0):
        return ctrnn.simulate(ctrnn.Network([[0.0]]), [0, 1], x0=x0, solver="euler", dt=0.1).x[-1, 0]

    slopes = jax.jit(jax.vmap(lambda x0, change: jax.jvp(compute_final_state, (x0,), (change,))[1]))(
        jnp.ones(2), jnp.arange(2.0)
    )
    np.testing.assert_allclose(slopes, [0, 0.9**10], rtol=1e-5)


@pytest.mark.parametrize("throw", [True, False])
def test_failed_pattern_has_a_nan_gradient_only_with_throw(throw):
    net = ctrnn.Network([[0.0, 0], [0, 301]], activation="linear")

    def sum_first_unit(x0):
        result = ctrnn.simulate(net, [0, 0.1, 2], x0=x0, solver="euler", dt=0.01, throw=throw)
        return result.x[:, 1, 0].sum(), result

    gradient, result = jax.grad(sum_first_unit, has_aux=True)(jnp.array([[1.0, 0], [1, 1]]))
    assert result.ok.tolist() == [True, False]
    assert gradient[0, 0] == pytest.approx(0.99**10, rel=1e-5)
    assert np.isnan(result.x[1, 2]).all()
    assert np.isnan(result.x[1, 1, 0]) == np.isnan(gradient[1, 0]) == throw


def test_scipy_solver_raises_under_jit():
    with pytest.raises(ValueError, match="cannot run inside"):
        jax.jit(lambda x0: ctrnn.simulate(build_network(), TIMES, x0=x0, solver="scipy:BDF").x)(jnp.zeros(4))


def test_traced_infinite_time_fails_without_a_step():
    net = ctrnn.Network([[0.0]])
    result = jax.jit(lambda times: ctrnn.simulate(net, times, solver="explicit"))(jnp.array([0, jnp.inf]))
    assert (result.ok, result.work.steps) == (False, 0)
    assert np.isnan(result.x).all()
