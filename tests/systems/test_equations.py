import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ctrnn


def compute_decay(x, u, parameters):
    return -parameters["rate"] * x


DECAY = ctrnn.VectorField(compute_decay, 2, parameters={"rate": 3}, bounds=(0, [1, 2]))


def test_field_is_an_immutable_pytree_of_its_parameters():
    doubled = jax.tree.map(lambda leaf: 2 * leaf, DECAY)
    assert jax.tree.leaves(DECAY) == [3.0]
    assert doubled.parameters == {"rate": 6.0}
    np.testing.assert_array_equal(doubled.bounds, [[0, 0], [1, 2]])
    with pytest.raises(AttributeError, match="replace"):
        DECAY.parameters = {}


def test_new_parameter_values_compile_nothing(compilations):
    assert ctrnn.stability(DECAY, [0, 0]).margin == pytest.approx(3)
    compilations.clear()
    assert ctrnn.stability(DECAY.replace(parameters={"rate": 5}), [0, 0]).margin == pytest.approx(5)
    assert not compilations


def test_captured_variable_does_not_go_stale():
    settings = {"rate": 1.0}
    field = ctrnn.VectorField(lambda x, u, _: -settings["rate"] * x, 1)
    assert ctrnn.stability(field, [0]).margin == pytest.approx(1)
    settings["rate"] = 4.0
    assert ctrnn.stability(field, [0]).margin == pytest.approx(4)


def test_map_with_a_lambda_survives_pickling():
    system = pickle.loads(pickle.dumps(ctrnn.Map(lambda x, u, a: [a * x[0]], 1, dt=0.5, parameters=0.25)))
    assert (type(system), system.dt) == (ctrnn.Map, 0.5)
    assert ctrnn.stability(system, [0]).jacobian_eigenvalues == pytest.approx([0.25])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"function": lambda x, u, _: x[:1]}, r"shape \(2,\), as state_size is 2; got shape \(1,\)"),
        ({"function": lambda x, u, _: np.tanh(x)}, "function must be a function that JAX can trace"),
        ({"function": lambda x, u, _: x if x[0] > 0 else -x}, "jnp.where in place of if"),
        ({"function": lambda t, x: x}, "takes 2 positional arguments"),
        ({"function": lambda x, u, _: None}, "returned None"),
        ({"function": lambda x, u, _: 1j * x}, "complex"),
        ({"function": lambda x, u, _: x + u[0]}, "function failed when called"),
        ({"function": lambda x, u, parameters: parameters["gain"] * x, "parameters": {"a": 1}}, "gain"),
        ({"function": np.eye(2)}, "function must be a function"),
        ({"output": lambda x, u, _: jnp.outer(x, x)}, "output must return a number or a vector"),
        ({"parameters": {"rate": np.nan}}, r"parameters\['rate'\] must be finite"),
        ({"parameters": {"name": "tanh"}}, r"parameters\['name'\] must be .* real numbers"),
        ({"bounds": (1, 0)}, "low < high"),
        ({"bounds": ([0, 0, 0], 1)}, r"of shape \(2,\)"),
        ({"state_size": 0}, "state_size"),
        ({"dt": 0}, "dt must be greater than 0"),
    ],
)
def test_invalid_argument_raises_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        ctrnn.Map(**{"function": lambda x, u, _: x, "state_size": 2} | arguments)
