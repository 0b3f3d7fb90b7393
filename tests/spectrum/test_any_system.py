"""`stability` of vector fields and maps, against closed forms."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

import ctrnn
from ctrnn import Status


def compute_linear(x, u, matrix):
    return matrix @ x


def build_field(matrix):
    return ctrnn.VectorField(compute_linear, 2, parameters=np.array(matrix))


def build_map(matrix, dt=1.0):
    return ctrnn.Map(compute_linear, 2, parameters=np.array(matrix), dt=dt)


@pytest.mark.parametrize(
    ("matrix", "kind"),
    [
        ([[-1, 0], [0, -3]], "node"),
        ([[-0.01, 5], [-5, -0.01]], "spiral"),
        ([[0, 1], [1, 0]], "saddle"),
        ([[0, 1], [-1, 0]], "marginal"),
        ([[-1, 1], [1, -1]], "marginal"),
        ([[1, 0], [0, 2]], "source"),
        ([[-1e4, 0], [1, -1e-3]], "node"),
    ],
)
@pytest.mark.parametrize("time_unit", [1e-8, 1, 1e8])
def test_field_kind_is_independent_of_the_time_unit(matrix, kind, time_unit):
    matrix = np.array(matrix) / time_unit
    result = ctrnn.stability(build_field(matrix), [0, 0])
    expected = -np.sort(-np.linalg.eigvals(matrix) + 0j)
    assert result.kind == kind
    np.testing.assert_allclose(result.jacobian, matrix, rtol=1e-14)
    np.testing.assert_allclose(result.jacobian_eigenvalues, expected, rtol=1e-9, atol=1e-14 / time_unit)
    np.testing.assert_array_equal(result.eigenvalues, -result.jacobian_eigenvalues)


@pytest.mark.parametrize(
    ("matrix", "kind", "multipliers"),
    [
        ([[0.5, 1], [0, -0.9]], "node", [-0.9, 0.5]),
        ([[0.5, 0], [0, -1.1]], "saddle", [-1.1, 0.5]),
        ([[0, 0], [1, 0]], "node", [0, 0]),
        ([[0.5, 0], [0, -1]], "marginal", [-1, 0.5]),
        ([[0.3, 0.4], [-0.4, 0.3]], "spiral", [0.3 + 0.4j, 0.3 - 0.4j]),
    ],
)
def test_map_is_classified_by_the_modulus_of_its_multipliers(matrix, kind, multipliers):
    result = ctrnn.stability(build_map(matrix, dt=0.25), [0, 0])
    assert result.kind == kind
    np.testing.assert_allclose(result.jacobian, matrix, atol=1e-15)
    np.testing.assert_allclose(result.jacobian_eigenvalues, multipliers, atol=1e-12)
    np.testing.assert_allclose(np.exp(-0.25 * result.eigenvalues), multipliers, atol=1e-12)
    assert result.margin == pytest.approx(1 - abs(multipliers[0]))


@pytest.mark.parametrize("matrix", [[[0.9, 5], [0, 0.8]], [[0.999, 1], [0, 0.999]], [[0, 0], [3, 0]]])
def test_map_transient_gain_is_the_largest_norm_of_a_power(matrix):
    expected = max(np.linalg.norm(np.linalg.matrix_power(matrix, count), 2) for count in range(1500))
    assert ctrnn.stability(build_map(matrix), [0, 0]).transient_gain == pytest.approx(expected, rel=1e-5)


def test_map_modes_and_plots():
    result = ctrnn.stability(build_map([[0.5, 1], [0, -0.9]]), [0, 0])
    modes = result.right_modes
    np.testing.assert_allclose(result.jacobian @ modes, modes * result.jacobian_eigenvalues, atol=1e-12)
    for plot in result.plot, result.plot_adjoint, result.plot_gain, result.plot_pseudospectra:
        assert plot(Figure().add_subplot()).has_data()


def test_euler_map_loses_stability_at_the_max_euler_step():
    net = ctrnn.Network([[0.5, -4], [4, 0.5]], tau=[1, 2])
    flow = ctrnn.stability(net, [0, 0])
    for fraction in 0.99, 1.01:
        dt = fraction * flow.max_euler_step
        result = ctrnn.stability(net.discretize(dt), [0, 0])
        assert result.stable == (fraction < 1)
        np.testing.assert_allclose(result.jacobian, np.eye(2) + dt * flow.jacobian, atol=1e-14)


def test_batch_of_inputs_matches_closed_form_and_survives_pickling():
    field = ctrnn.VectorField(lambda x, u, _: u * x - x**3, 1, input_size=1)
    batch = pickle.loads(pickle.dumps(ctrnn.stability(field, [0.0], u=[[-2.0], [3.0]])))
    assert batch[1].margin == pytest.approx(-3)
    np.testing.assert_allclose(batch.margin, [2, -3])
    assert batch.status.tolist() == [Status.STABLE, Status.UNSTABLE]


@pytest.mark.parametrize(
    ("weights", "status"),
    [
        ([[0.3, -0.4], [0.2, 0.1]], Status.STABLE),
        ([[2.0, 0], [0, 0]], Status.UNSTABLE),
        ([[1.5, -3], [3, -2]], Status.UNSTABLE),  # stable with both units on, and with both off
        ([[0.5, -3], [3, 0.5]], Status.MARGINAL),  # every side is stable, but no certificate covers them all
    ],
)
def test_field_on_a_kink_is_stable_only_with_a_certificate(weights, status):
    field = ctrnn.VectorField(
        lambda x, u, weights: jnp.where(weights @ x > 0, weights @ x, 0) - x, 2, parameters=np.array(weights)
    )
    assert ctrnn.stability(field, [0, 0]).status == status


@pytest.mark.parametrize("sign", [-1.0, 1.0])
def test_kink_of_a_map_with_a_short_time_step_is_detected(sign):
    field = ctrnn.VectorField(lambda x, u, sign: sign * abs(x), 1, parameters=sign)
    assert ctrnn.stability(field.discretize(1e-5), [0.0]).status == Status.UNSTABLE


@pytest.mark.parametrize("index", range(3))
def test_kink_of_an_odd_function_is_detected(index):
    # Opposite sides have the same Jacobian, which is unstable where x[index] is the median.
    field = ctrnn.VectorField(
        lambda x, u, gains: gains * jnp.sort(x)[1] - x, 3, parameters=2 * np.eye(3)[index]
    )
    assert not ctrnn.stability(field, np.zeros(3)).stable


def test_gain_plot_of_a_strongly_unstable_map_does_not_overflow():
    ax = ctrnn.stability(build_map([[1e3, 0], [0, 0.5]]), [0, 0]).plot_gain(Figure().add_subplot())
    steps, gains = ax.lines[0].get_data()
    np.testing.assert_allclose(gains, 1e3**steps)


def test_field_on_a_jump_is_not_stable():
    field = ctrnn.VectorField(lambda x, u, _: jnp.sign(x) - x, 1)
    assert ctrnn.stability(field, [[0.0], [1.0]]).stable.tolist() == [False, True]


@pytest.mark.parametrize("function", [ctrnn.energy, ctrnn.adjoint])
def test_network_only_functions_reject_a_field(function):
    with pytest.raises(ValueError, match=r"must be a ctrnn\.Network.*got ctrnn\.VectorField"):
        function(build_field(np.eye(2)), [0, 0])


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x, u, _: -x + 2 * jnp.sqrt(x @ x) * jnp.array([1, 0]), [-1e-13, 0]),
        (lambda x, u, _: -x + jnp.array([0, 3]) * jax.lax.cummax(x), [1e-13, 0]),
    ],
    ids=["norm", "cummax"],
)
def test_kink_without_a_comparison_is_detected(function, x):
    assert not ctrnn.stability(ctrnn.VectorField(function, 2), x).stable
