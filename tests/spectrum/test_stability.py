import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from scipy.linalg import expm, svdvals
from scipy.optimize import fsolve

import ctrnn
from ctrnn import Network, Status
from ctrnn.linalg.eigenvalues import compute_eigenvalues
from ctrnn.spectrum.classification import classify_decay_rates, compute_matrix_scale
from ctrnn.spectrum.growth import compute_pseudospectrum
from ctrnn.systems.activations import BUILTIN_ACTIVATIONS

TAU = np.array([0.5, 1.0, 2.0, 3.0])
U = np.array([0.3, -0.2, 0.5, 0.1])


def build_velocity(net, u):
    if net.form == "rate":
        return lambda t, x: (np.tanh(net.weights @ x + net.bias + u) - x) / net.tau
    return lambda t, a: (net.weights @ np.tanh(a) + net.bias + u - a) / net.tau


def integrate_reference(field, x0, times):
    return solve_ivp(field, times[[0, -1]], x0, "DOP853", times, rtol=1e-12, atol=1e-14).y.T


def build_equilibrium(form="rate", tau=TAU, **options):
    net = Network.random(4, gain=0.9, seed=3, bias=0.1, tau=tau, form=form, **options)
    return net, fsolve(lambda x: build_velocity(net, U)(0, x), np.zeros(4), xtol=1e-13)


def test_forms_share_trajectories_at_equal_tau():
    rate, activation = build_equilibrium("rate", 2.0)[0], build_equilibrium("activation", 2.0)[0]
    times, x0 = np.linspace(0, 5, 6), np.array([0.5, -0.9, 0.2, 0.0])
    x = ctrnn.simulate(rate, times, x0=x0, u=U, rtol=1e-10, atol=1e-12).x
    a = ctrnn.simulate(activation, times, x0=rate.weights @ x0 + 0.1 + U, u=U, rtol=1e-10, atol=1e-12).x
    np.testing.assert_allclose(a, x @ rate.weights.T + 0.1 + U, atol=1e-7)


def test_forms_share_l_and_its_spectrum_but_not_the_jacobian():
    (rate, x), (activation, a) = build_equilibrium("rate"), build_equilibrium("activation")
    first, second = ctrnn.stability(rate, x, u=U), ctrnn.stability(activation, a, u=U)
    np.testing.assert_allclose(first.L, np.eye(4) - (1 - x**2)[:, None] * rate.weights, atol=1e-10)
    np.testing.assert_allclose(second.L, first.L, atol=1e-10)
    np.testing.assert_allclose(second.eigenvalues, first.eigenvalues, atol=1e-10)
    assert abs(first.jacobian - second.jacobian).max() > 1e-2


@pytest.mark.parametrize("form", ["rate", "activation"])
def test_perturbation_of_x_decays_as_the_sum_of_modes(form):
    net, x = build_equilibrium(form)
    result, perturbation, times = (
        ctrnn.stability(net, x, u=U),
        1e-6 * np.array([1, -2, 0.5, 1]),
        np.linspace(0, 6, 7),
    )
    predicted = (
        np.exp(-np.outer(times, result.eigenvalues))
        * (perturbation @ result.left_modes)
        @ result.right_modes.T
    )
    np.testing.assert_allclose(
        integrate_reference(build_velocity(net, U), x + perturbation, times) - x, predicted, atol=1e-10
    )


def test_perturbation_of_v_decays_along_the_left_modes():
    net, x = build_equilibrium(outputs=[3, 1])
    result, system, times = ctrnn.stability(net, x, u=U), ctrnn.adjoint(net, x, u=U), np.linspace(0, 6, 7)
    error = np.array([0.4, -0.3])
    adjoint_equilibrium = np.linalg.solve(result.L.T, [0, -0.3, 0, 0.4])
    trajectory = integrate_reference(
        lambda t, v: (system.weights @ v + system.project_input(error) - v) / system.tau, np.zeros(4), times
    )
    amplitudes = (-adjoint_equilibrium * TAU) @ result.right_modes
    predicted = np.exp(-np.outer(times, result.eigenvalues)) * amplitudes @ result.left_modes.T / TAU
    np.testing.assert_allclose(trajectory - adjoint_equilibrium, predicted, atol=1e-9)
    np.testing.assert_allclose(
        ctrnn.stability(system, adjoint_equilibrium).eigenvalues, result.eigenvalues, atol=1e-12
    )


def test_adjoint_applies_the_transpose_of_the_readout():
    readout = np.arange(8.0).reshape(2, 4)
    net, x = build_equilibrium(readout=readout)
    np.testing.assert_allclose(
        ctrnn.adjoint(net, x, u=U).project_input(np.array([1.0, 2.0])), readout.T @ [1, 2]
    )


@pytest.mark.parametrize(
    ("weights", "tau", "kind", "unstable_count"),
    [
        ([[0.5, 0], [0, -1]], 1, "node", 0),
        ([[0, 20], [-20, 0]], 1, "spiral", 0),
        ([[0, -2], [-2, 0]], 1, "saddle", 1),
        ([[0, -1], [-1, 0]], 1, "marginal", 0),
        ([[1, 1], [-1, 1]], 1, "marginal", 0),
        ([[0.999, 1], [-1, 0.999]], 1, "spiral", 0),
        ([[2, -3], [3, -2]], [1, 5], "source", 2),
        ([[3, -3], [3, 0]], [1, 0.2], "spiral", 0),
    ],
)
@pytest.mark.parametrize("unit", [1e-7, 1, 1e7])
def test_kinds_in_any_unit_of_time(weights, tau, kind, unstable_count, unit):
    result = ctrnn.stability(Network(weights, tau=unit * np.array(tau)), [0, 0])
    assert (result.kind, result.unstable_directions) == (kind, unstable_count)
    assert result.stable == (kind in ("node", "spiral"))


@given(st.integers(0, 1000))
def test_slow_eigenvalues_are_accurate_over_fourteen_decades_of_tau(seed):
    net = Network.random(4, gain=1.2, seed=seed, tau=[1e-7, 1e7, 1e-7, 1e7])
    result, fast, slow = ctrnn.stability(net, np.zeros(4)), [0, 2], [1, 3]
    rows = result.L[slow], result.L[fast]
    reduced = rows[0][:, slow] - rows[0][:, fast] @ np.linalg.solve(rows[1][:, fast], rows[1][:, slow])
    expected = np.sort(
        np.r_[np.linalg.eigvals(reduced) / 1e7, np.linalg.eigvals(rows[1][:, fast]) * 1e7] + 0j
    )
    np.testing.assert_allclose(result.eigenvalues, expected, rtol=1e-8)
    assert result.stable == (expected.real.min() > 0)
    with jax.enable_x64(True):
        rates = jax.jit(compute_eigenvalues)(result.L, net.tau)
        assert jax.jit(classify_decay_rates)(rates, net.tau, compute_matrix_scale(result.L)) == result.status


def test_line_attractor_among_fast_units_is_marginal():
    weights = [[0.3, -0.7 * 1.7, 0], [-0.9 / 1.7, 0.1, 0], [0.4, 0.2, 0]]
    assert ctrnn.stability(Network(weights, tau=[1e-7, 1e-7, 1e7]), np.zeros(3)).kind == "marginal"


def test_euler_steps_decay_just_below_the_limit_and_grow_just_above():
    net, x = build_equilibrium()
    result = ctrnn.stability(net, x, u=U)
    below, above = (
        np.eye(4) + fraction * result.max_euler_step * result.jacobian for fraction in (0.999, 1.001)
    )
    assert abs(np.linalg.eigvals(below)).max() < 1 < abs(np.linalg.eigvals(above)).max()


@pytest.mark.parametrize("weights", [10 * np.eye(6, k=-1), [[0.5, 40], [-10, 0.5]], [[0, 0.5], [0.5, 0]]])
def test_transient_gain_is_the_peak_of_the_propagator(weights):
    result = ctrnn.stability(Network(weights), 0)
    peak = np.linalg.norm(
        expm(result.jacobian * np.linspace(0, 3, 3001)[:, None, None] ** 2), 2, (1, 2)
    ).max()
    assert result.transient_gain == pytest.approx(peak, rel=1e-4)


@pytest.mark.parametrize(
    ("weights", "gain"), [([[2, 0], [0, 0]], np.inf), ([[1, 1], [0, 1]], np.inf), ([[1, 1], [0, 0]], 2**0.5)]
)
def test_transient_gain_without_stability(weights, gain):
    assert ctrnn.stability(Network(weights), 0).transient_gain == pytest.approx(gain)


def test_pseudospectra_are_smallest_singular_values():
    matrix = Network.random(7, gain=2).weights + 3 * np.eye(7, k=1)
    points = np.array([0.3 + 1j, -2 + 0.1j, 1.5])
    expected = [svdvals(point * np.eye(7) - matrix)[-1] for point in points]
    np.testing.assert_allclose(compute_pseudospectrum(matrix, points), expected, rtol=0.05)


@pytest.mark.parametrize(
    ("weights", "status"),
    [
        ([[0.3, -0.4], [0.2, 0.1]], Status.STABLE),
        ([[2.0]], Status.UNSTABLE),
        ([[1.5, -3], [3, -2]], Status.UNSTABLE),  # stable with both units on, and with both off
        (-np.ones((30, 30)), Status.STABLE),
        (np.diag([2.0] + [0.0] * 29), Status.UNSTABLE),
    ],
)
def test_every_side_of_a_kink_must_attract(weights, status):
    assert ctrnn.stability(Network(weights, activation="relu"), 0).status == status


def test_kinks_are_found_in_a_custom_activation_and_limit_the_euler_step():
    assert not ctrnn.stability(Network([[2.0]], activation=lambda a: jnp.clip(a, -1, 0)), [0.0]).stable
    assert ctrnn.stability(Network([[-3.0]], activation="relu"), [0.0]).max_euler_step == pytest.approx(0.5)


def test_batch_matches_single_states():
    net = Network.random(4, gain=2.0, seed=1, tau=TAU, activation="relu")
    states = np.vstack([np.zeros(4), np.random.default_rng(0).standard_normal((4, 4))])
    batch = ctrnn.stability(net, states)
    for name in ["L", "eigenvalues", "margin", "stable", "kind", "max_euler_step", "transient_gain"]:
        expected = [getattr(ctrnn.stability(net, state), name) for state in states]
        np.testing.assert_array_equal(getattr(batch, name), expected)
    assert batch.left_modes.shape == (5, 4, 4)
    assert "of 5 states" in repr(batch)


def test_plots_use_the_given_axes():
    from matplotlib.figure import Figure

    result = ctrnn.stability(Network(3 * np.eye(3, k=1)), 0)
    for plot in result.plot, result.plot_gain, result.plot_pseudospectra:
        ax = Figure().add_subplot()
        assert plot(ax) is ax
        assert ax.has_data()


@pytest.mark.parametrize("form", ["rate", "activation"])
@pytest.mark.parametrize("tau", [1.0, TAU])
@pytest.mark.parametrize("row_scales", [1.0, TAU[::-1, None]])
def test_symmetric_network_has_real_eigenvalues_and_a_decreasing_energy(form, tau, row_scales):
    half = Network.random(4, gain=1.5, seed=2).weights
    net = Network(row_scales * (half + half.T), bias=0.1, tau=tau, form=form)
    trajectory = integrate_reference(build_velocity(net, U), [0.9, -0.8, 0.1, 0.6], np.linspace(0, 10, 100))
    energies = ctrnn.energy(net, trajectory, u=U)
    assert np.diff(energies).max() < 1e-12
    assert energies[-1] < energies[0] - 0.1
    result = ctrnn.stability(net, trajectory[3], u=U)
    np.testing.assert_allclose(
        result.eigenvalues, np.sort(np.linalg.eigvals(-result.jacobian).real), atol=1e-9
    )


def test_energy_matches_hopfields_formula_for_builtin_and_custom_activations():
    weights, x = np.array([[0.5, -1], [-1, 0.2]]), np.array([0.3, -0.8])
    hopfield = -x @ weights @ x / 2 - 0.1 * x.sum() + (x * np.arctanh(x) + np.log(1 - x**2) / 2).sum()
    for activation in "tanh", jnp.tanh:
        net = Network(weights, bias=0.1, tau=[1, 2], activation=activation)
        assert ctrnn.energy(net, x) == pytest.approx(hopfield)
        assert ctrnn.energy(net.replace(form="activation"), np.arctanh(x)) == pytest.approx(hopfield)


def test_invalid_arguments_name_the_cause():
    net = Network([[0, 1], [-1, 0]])
    with pytest.raises(ValueError, match="symmetric"):
        ctrnn.energy(net, [0, 0])
    with pytest.raises(ValueError, match="range"):
        ctrnn.energy(Network(np.eye(2), tau=[1, 2]), [0, 3])
    with pytest.raises(ValueError, match="x must have shape"):
        ctrnn.stability(net, [0, 0, 0])
    with pytest.raises(ValueError, match="same number of patterns"):
        ctrnn.stability(net, np.zeros((3, 2)), u=np.zeros((4, 2)))
    with pytest.raises(ValueError, match="one state"):
        ctrnn.adjoint(net, np.zeros((3, 2)))


def test_no_eigenvalue_is_lost_between_fast_and_slow_modes():
    net = Network(np.diag([0, 2.00003, 3e-5, 0]), tau=[1e6, 1e3, 1e3, 1])
    assert ctrnn.stability(net, np.zeros(4)).unstable_directions == 1


def test_state_on_a_jump_of_the_activation_is_unstable():
    net = Network([[2.0]], activation=jnp.sign)
    assert ctrnn.relax(net, x0=[[0.0], [0.1]], throw=False).status.tolist() == [
        Status.UNSTABLE,
        Status.STABLE,
    ]


def test_state_off_equilibrium_is_flagged_in_repr():
    net, x = Network([[0.5]]), np.array([0.6])
    u = np.arctanh(x) - 0.5 * x
    assert "not" not in repr(ctrnn.stability(net, x, u=u))
    without_input = ctrnn.stability(net, [x, [0]])
    assert without_input.residual == pytest.approx([0.6 - np.tanh(0.3), 0])
    assert "1 not at an equilibrium" in repr(without_input)
    assert "not an equilibrium" in repr(without_input[0])


@pytest.mark.parametrize("name", BUILTIN_ACTIVATIONS)
def test_numpy_activations_match_jax_activations(name):
    activation = BUILTIN_ACTIVATIONS[name]
    drive = np.outer([-1, 1], [0, 1e-9, 0.3, 2, 19, 40, 300, 1e4, 1e300])
    for function in activation, activation.compute_slope:
        with jax.enable_x64(True):
            expected = jax.jit(function)(drive)
        np.testing.assert_allclose(function(drive), expected, rtol=1e-13, atol=1e-300)
