import diffrax
import jax
import numpy as np
import optimistix
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import expm

import ctrnn
from ctrnn.solvers.for_diffrax import NetworkField, Radau9, Rodas5P
from tests.solvers.oracle import (
    TIMES,
    build_batch,
    build_network,
    compute_velocity,
    solve_reference,
    solve_reference_batch,
)

SCIPY_SOLVERS = [f"scipy:{name}" for name in ("Radau", "BDF", "LSODA", "RK45", "DOP853")]
# With its default root finder it takes 100,000 steps here, in diffeqsolve too.
KENCARP = diffrax.KenCarp4(root_finder=diffrax.with_stepsize_controller_tols(optimistix.Chord)())


@pytest.mark.parametrize("solver", ["auto", "explicit", "stiff", diffrax.Dopri5(), *SCIPY_SOLVERS], ids=str)
def test_solver_matches_the_reference(solver):
    net, (x0, u) = build_network(), build_batch()
    result = ctrnn.simulate(net, TIMES, x0=x0, u=u, solver=solver, rtol=1e-8)
    assert result.ok.all()
    assert result.x.dtype == np.float64
    np.testing.assert_array_equal(result.x[:, 0], x0)
    np.testing.assert_allclose(result.x, solve_reference_batch(net, TIMES, x0, u), atol=1e-6)
    assert (result.work.evaluations > result.work.steps).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "solver", [diffrax.Kvaerno5(), KENCARP, Rodas5P(), Radau9()], ids=lambda s: type(s).__name__
)
def test_implicit_diffrax_solver_integrates_a_stiff_network(solver):
    net, (x0, u) = build_network(stiff=True), build_batch()
    result = ctrnn.simulate(net, TIMES, x0=x0, u=u, solver=solver)
    np.testing.assert_allclose(result.x, solve_reference_batch(net, TIMES, x0, u), atol=2e-5)
    assert result.work.steps.max() < 2000  # an explicit method needs over 10,000


@given(seed=st.integers(0, 999), decades=st.floats(0, 7), gain=st.floats(0.2, 1.5), digits=st.integers(4, 8))
def test_error_is_proportional_to_tolerance_at_any_stiffness(seed, decades, gain, digits):
    net, (x0, u) = (
        build_network(seed=seed, gain=gain, tau=np.logspace(-decades, 0, 4)),
        build_batch(seed=seed),
    )
    result = ctrnn.simulate(net, TIMES, x0=x0, u=u, rtol=10.0**-digits, atol=10.0**-digits)
    np.testing.assert_allclose(result.x[0], solve_reference(net, TIMES, x0[0], u[0]), atol=20 * 10.0**-digits)
    assert result.work.steps.max() < 1500


@pytest.mark.parametrize("form", ["rate", "activation"])
@pytest.mark.parametrize(("units", "method"), [(4, "rodas5p"), (32, "radau9")])
def test_auto_selects_the_stiff_method_by_size(form, units, method):
    net, (x0, u) = build_network(units, stiff=True, form=form, gain=1.0), build_batch(units)
    result = ctrnn.simulate(net, TIMES, x0=x0, u=u)
    assert result.work.solver == method
    assert result.work.steps.max() < 300
    np.testing.assert_allclose(result.x, solve_reference_batch(net, TIMES, x0, u), atol=5e-6)
    np.testing.assert_allclose(result.output, result.x if form == "rate" else np.tanh(result.x), atol=1e-14)


def test_auto_stays_explicit_on_a_nonstiff_network():
    x0, u = build_batch()
    assert ctrnn.simulate(build_network(), TIMES, x0=x0, u=u).work.solver == "tsit5"


def test_auto_detects_stiffness_from_weights_during_the_run():
    # The first unit rises slowly and takes the second out of saturation, into its own strong inhibition.
    weights = np.zeros((4, 4))
    weights[1, :2] = 4e5, -1e5
    net, x0, u = ctrnn.Network(weights), np.tile([0, -1.0, 0, 0], (4, 1)), np.tile([0.6, -2e5, 0, 0], (4, 1))
    result = ctrnn.simulate(net, TIMES, x0=x0, u=u)
    assert result.work.solver == "tsit5+rodas5p"
    assert result.work.steps.max() < 500
    np.testing.assert_allclose(result.x[0], solve_reference(net, TIMES, x0[0], u[0]), atol=1e-5)


def test_auto_switches_from_radau_to_rodas_under_strong_inhibition():
    net, (x0, u) = build_network(32, stiff=True), build_batch(32)
    net = net.replace(weights=net.weights - 2)
    result = ctrnn.simulate(net, TIMES, x0=x0, u=u)
    assert result.work.solver == "radau9+rodas5p"
    assert result.work.steps.max() < 600
    np.testing.assert_allclose(result.x, solve_reference_batch(net, TIMES, x0, u), atol=1e-5)


def test_stiff_solver_resolves_drift_along_a_line_attractor():
    # The mean of these fast units decays at a rate of 1, a mode that Jacobi iteration hardly contracts.
    weights, tau = np.full((32, 32), (1 - 1e-5) / 32), 1e-5
    x0 = np.tile(1e-3 + 1e-4 * np.linspace(-1, 1, 32), (4, 1))
    net = ctrnn.Network(weights, tau=tau)
    result = ctrnn.simulate(net, TIMES, x0=x0, solver="stiff")
    np.testing.assert_allclose(result.x[0], solve_reference(net, TIMES, x0[0], 0), atol=1e-7)


@pytest.mark.parametrize("units", [4, 32])
def test_stiff_solver_resolves_an_unstable_mode_below_atol(units):
    weights = np.zeros((units, units))
    weights[:2, :2] = [[1.1, -1], [1, 1.1]]
    x0 = np.zeros((4, units))
    x0[:, 0] = 1e-11
    net, times = ctrnn.Network(weights), np.linspace(0, 400, 21)
    result = ctrnn.simulate(net, times, x0=x0, solver="stiff")
    assert np.linalg.norm(result.x[0, -1]) > 0.2
    assert np.linalg.norm(result.x[0, 5]) == pytest.approx(1e-11 * np.exp(0.1 * times[5]), rel=0.2)


@pytest.mark.parametrize("unit", [1e-7, 1e7])
def test_states_are_invariant_to_the_unit_and_origin_of_time(unit):
    net, (x0, u) = build_network(stiff=True), build_batch()
    plain = ctrnn.simulate(net, TIMES, x0=x0, u=u)
    scaled = ctrnn.simulate(net.replace(tau=net.tau * unit), (TIMES - 100) * unit, x0=x0, u=u)
    np.testing.assert_allclose(scaled.x, plain.x, atol=1e-9)


def estimate_order(compute_states, expected, step):
    coarse, fine = (np.abs(compute_states(size) - expected).max() for size in (step, step / 2))
    return np.log2(coarse / fine)


@pytest.mark.parametrize(
    ("solver", "order", "dt"), [("euler", 1, 0.01), ("explicit", 5, 0.05), ("stiff", 5, 0.05)]
)
def test_fixed_steps_converge_at_the_order_of_the_method(solver, order, dt):
    net, (x0, u) = build_network(), build_batch()

    def simulate_states(size):
        return ctrnn.simulate(net, TIMES, x0=x0, u=u, solver=solver, dt=size).x

    assert (
        order - 0.3
        < estimate_order(simulate_states, solve_reference_batch(net, TIMES, x0, u), dt)
        < order + 0.9
    )


def test_radau_in_diffrax_has_order_nine_and_dense_output_of_order_six():
    net = ctrnn.Network([[0.2, -0.9], [0.9, 0.2]], activation="linear", form="activation")
    x0, times = np.array([1.0, 0.0]), np.array([0.1, 0.2, 4.0])
    expected = np.exp(-0.8 * times)[:, None] * np.stack([np.cos(0.9 * times), np.sin(0.9 * times)], axis=1)
    with jax.enable_x64(True):
        term, solver = diffrax.ODETerm(NetworkField(net)), Radau9(rtol=1e-14, atol=1e-15)
        coarse, fine = (
            np.abs(
                diffrax.diffeqsolve(
                    term, solver, 0.0, 4.0, np.array(dt), x0, saveat=diffrax.SaveAt(ts=times)
                ).ys
                - expected
            )
            for dt in (1.0, 0.5)
        )
    assert np.log2(coarse[2].max() / fine[2].max()) == pytest.approx(9, abs=0.4)
    assert np.log2(coarse[1].max() / fine[0].max()) == pytest.approx(
        6, abs=0.6
    )  # at a fifth of the first step


@pytest.mark.slow
def test_rodas_in_diffrax_handles_input_jumps():
    net, (x0, values) = build_network(stiff=True), build_batch()
    signal = ctrnn.Signal([0, 1.1, 2.3, 3.1], values)
    with jax.enable_x64(True):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(NetworkField(net, signal)),
            Rodas5P(),
            0.0,
            4.0,
            None,
            x0[0],
            saveat=diffrax.SaveAt(ts=TIMES),
            stepsize_controller=diffrax.PIDController(1e-6, 1e-8, jump_ts=signal.times),
        )
    expected = solve_reference(
        net, TIMES, x0[0], lambda t: values[np.sum(signal.times <= t) - 1], signal.times
    )
    np.testing.assert_allclose(solution.ys, expected, atol=1e-5)


def test_euler_matches_a_plain_loop_and_interpolates_linearly():
    net, (x0, u) = build_network(), build_batch()
    states = [x0[0]]
    for _ in range(10):
        states.append(states[-1] + 0.4 * compute_velocity(net, states[-1], u[0]))
    result = ctrnn.simulate(net, TIMES, x0=x0, u=u, solver="euler", dt=0.4)
    np.testing.assert_allclose(result.x[0, ::2], states, atol=1e-13)
    np.testing.assert_allclose(result.x[0, 1], (states[0] + states[1]) / 2, atol=1e-13)
    assert (result.work.steps == 10).all()


def test_auto_switches_to_rodas_when_a_fixed_step_is_unstable():
    net, (x0, u) = build_network(stiff=True, gain=0.5), build_batch()
    result = ctrnn.simulate(net, TIMES, x0=x0, u=u, dt=0.01)
    assert result.work.solver.endswith("rodas5p")
    np.testing.assert_allclose(result.x, solve_reference_batch(net, TIMES, x0, u), atol=1e-2)


def test_euler_becomes_unstable_at_max_euler_step():
    net, (x0, _) = build_network(gain=0.5, bias=0), build_batch()
    limit = ctrnn.stability(net, np.zeros(4)).max_euler_step
    below, above = (
        np.abs(ctrnn.simulate(net, [0, 2000 * dt], x0=1e-6 * x0, solver="euler", dt=dt).x[:, -1]).max()
        for dt in (0.99 * limit, 1.01 * limit)
    )
    assert below < 1e-9
    assert above > 1e-2


def test_auto_stays_explicit_at_an_equilibrium_unless_the_run_is_long():
    net, (x0, u) = build_network(gain=0.5), build_batch()
    assert ctrnn.simulate(net, [0, 5e3], x0=x0, u=u).work.solver == "tsit5"
    assert ctrnn.simulate(net, [0, 1e9], x0=x0, u=u).work.steps.max() < 300


@pytest.mark.parametrize(
    ("stiff", "form"), [(False, "rate"), pytest.param(True, "activation", marks=pytest.mark.slow)]
)
def test_mixed_precision_meets_the_tolerance(stiff, form):
    net, (x0, u) = build_network(130, stiff=stiff, form=form, gain=1.0), build_batch(130, size=1)
    expected = solve_reference_batch(net, TIMES, x0, u)
    for tolerance in (1e-7, 1e-10):  # the tightest with mixed precision, and one without
        result = ctrnn.simulate(net, TIMES, x0=x0, u=u, rtol=tolerance, atol=tolerance)
        np.testing.assert_allclose(result.x, expected, rtol=0, atol=10 * tolerance)
        assert result.work.rejected.max() < 20


@pytest.mark.parametrize("size", [1e-20, 1e60])
def test_mixed_precision_handles_states_of_any_magnitude(size):
    net, (x0, _) = build_network(130, gain=0.5, bias=0), build_batch(130, size=1)
    net = net.replace(activation="linear")
    expected = expm((net.weights - np.eye(130)) / net.tau[:, None] * 4) @ x0[0]
    result = ctrnn.simulate(net, TIMES, x0=size * x0, atol=1e-8 * size)
    np.testing.assert_allclose(result.x[0, -1] / size, expected, atol=1e-6)
