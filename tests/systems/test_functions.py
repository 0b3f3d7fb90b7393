"""Users' functions: equal programs share compiled code, and no others do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ctrnn

LEAKY_INTEGRATOR = ctrnn.Network([[0.0]], activation="linear")  # its state ends at its input


def simulate_to_equilibrium(function):
    return ctrnn.simulate(LEAKY_INTEGRATOR, [0, 40], u=function, rtol=1e-11, atol=1e-13).x[-1, 0]


def build_checkpointed(value):
    table = jnp.array([value, value])
    return jax.checkpoint(jax.jit(lambda t: jnp.sum(table + 0 * t) / 2))


def build_callback(value):
    def fill_array(t):
        return np.full(np.shape(t), value)

    return lambda t: jax.pure_callback(
        fill_array, jax.ShapeDtypeStruct((), t.dtype), t, vmap_method="expand_dims"
    )


def build_loop(value):
    table = jnp.array([value, value])
    return lambda t: jax.lax.fori_loop(0, 2, lambda index, total: total + table[index] / 4 + value / 4, 0 * t)


@pytest.mark.parametrize("build", [build_checkpointed, build_callback, build_loop])
def test_captured_values_are_not_shared(build):
    for value in (0.5, 3.0):
        assert simulate_to_equilibrium(build(value)) == pytest.approx(value, rel=1e-9)


@pytest.mark.parametrize("primal", [jnp.tanh, lambda a: jnp.tanh(a)])
def test_custom_derivative_rules_are_not_shared(primal):
    for slope in (0.5, 1.0):
        function = jax.custom_jvp(primal)
        function.defjvps(lambda tangent, _, a, slope=slope: slope * tangent)
        assert ctrnn.stability(ctrnn.Network([[1.0]], activation=function), [0.0]).L[0, 0] == 1 - slope


@pytest.mark.parametrize(
    "build",
    [
        lambda value: lambda t: value * jnp.tanh(value * t),
        lambda value: lambda t: jax.lax.cond(t > value, lambda: value, lambda: jnp.sin(value * t)),
    ],
)
def test_sweeping_a_number_in_an_input_compiles_once(build, compilations):
    simulate_to_equilibrium(build(1.5))
    compilations.clear()
    for value in (1.1, 2.5):
        assert simulate_to_equilibrium(build(value)) == pytest.approx(value, rel=1e-9)
    assert not compilations


def test_sweeping_a_number_in_an_activation_compiles_once(compilations):
    for index, gain in enumerate((1.5, 0.3, 2)):
        net = ctrnn.Network([[0.0]], activation=lambda a, gain=float(gain): gain * jax.nn.relu(a - gain / 10))
        assert ctrnn.relax(net, u=[1.0]).x[0] == pytest.approx(gain * (1 - gain / 10))
        assert not (index and compilations)
        compilations.clear()


@pytest.mark.parametrize("is_called_first", [False, True])
def test_jitted_function_reads_a_numpy_table(is_called_first):
    knots, table = np.array([0.0, 99]), np.array([1 / 3, 1 / 3])
    function = jax.jit(lambda t: jnp.interp(t, knots, table))
    if is_called_first:
        function(1.0)
    assert simulate_to_equilibrium(function) == pytest.approx(1 / 3, rel=1e-7 if is_called_first else 1e-10)
    assert function(1.0) == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    "activation",
    [
        lambda a: a**2 / (1 + jnp.sum(a**2)),
        lambda a: jnp.exp(a) / jnp.exp(a).sum(),
        lambda a: a - a.mean(),
        lambda a: jax.nn.relu(a - 20) / (1 + jax.nn.relu(a - 20).sum()),
        jax.nn.softmax,
    ],
)
def test_activation_that_mixes_units_is_rejected(activation):
    with pytest.raises(ValueError, match="activation"):
        ctrnn.relax(ctrnn.Network(np.eye(2), activation=activation))


def test_activation_from_a_table_is_accepted():
    net = ctrnn.Network([[0.0]], activation=lambda a: jnp.interp(a, np.array([0.0, 2]), np.array([0.0, 1])))
    assert ctrnn.stability(net, [0.5], u=[1.0]).slopes[0] == 0.5
