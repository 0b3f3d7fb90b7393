import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import ctrnn

WEIGHTS = np.arange(9.0).reshape(3, 3) / 30


def test_network_is_immutable_and_copies_its_weights():
    weights = WEIGHTS.copy()
    net = ctrnn.Network(weights)
    weights[0, 0] = 7
    assert net.weights[0, 0] == 0
    with pytest.raises(ValueError, match="read-only"):
        net.weights[0, 0] = 7
    with pytest.raises(AttributeError):
        net.tau = 2
    assert net.replace(tau=2).tau.tolist() == [2, 2, 2]


def test_network_is_a_pytree():
    net = ctrnn.Network(WEIGHTS, inputs=[2], readout=np.ones((1, 3)), activation="relu")
    doubled = jax.tree.map(lambda leaf: 2 * leaf, net)
    np.testing.assert_array_equal(doubled.readout, 2 * net.readout)
    assert (doubled.inputs, doubled.activation) == ((2,), "relu")


def test_random_weights_have_the_stated_scale_and_are_seeded():
    net = ctrnn.Network.random(200, gain=1.5, seed=3)
    assert net.weights.std() == pytest.approx(1.5 / 200**0.5, rel=0.02)
    np.testing.assert_array_equal(net.weights, ctrnn.Network.random(200, gain=1.5, seed=3).weights)


def test_unit_indices_equal_selection_matrices():
    indexed = ctrnn.Network(WEIGHTS, inputs=[2, 0], outputs=[1])
    projected = ctrnn.Network(WEIGHTS, input_weights=np.eye(3)[:, [2, 0]], readout=np.eye(3)[[1]])
    result = ctrnn.relax(indexed, u=[0.3, -0.8])
    np.testing.assert_allclose(result.x, np.tanh(WEIGHTS @ result.x + [-0.8, 0, 0.3]), atol=1e-8)
    np.testing.assert_allclose(ctrnn.relax(projected, u=[0.3, -0.8]).output, result.x[[1]], atol=1e-8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": np.ones((2, 3))}, r"square matrix .* got shape \(2, 3\)"),
        ({"weights": [[np.nan]]}, r"weights\[0, 0\] is nan"),
        ({"weights": [[1, 2], [3]]}, "rectangular"),
        ({"weights": [[1j]]}, "real numbers"),
        ({"weights": pd.DataFrame(WEIGHTS, list("abc"), list("cba"))}, "in different orders"),
        ({"weights": sparse.eye_array(10**6)}, "at most 32,768"),
        ({"bias": [1, 2]}, r"bias must be a number or have shape \(3,\)"),
        ({"tau": [1, 0, 1]}, "unit 1 has tau = 0"),
        ({"inputs": [0, 0]}, "repeated index: unit 0"),
        ({"outputs": [3]}, "unit 3, out of range"),
        ({"outputs": []}, "at least one unit"),
        ({"inputs": [0.5]}, "integer unit indices"),
        ({"inputs": [0], "input_weights": np.ones((3, 1))}, "not both"),
        ({"readout": np.ones((3, 1))}, r"readout must have shape \(outputs, 3\)"),
        ({"activation": "sigmoid"}, "activation must be one of 'tanh', 'logistic'"),
        ({"form": "voltage"}, "form must be one of"),
    ],
)
def test_invalid_argument_raises_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        ctrnn.Network(**{"weights": WEIGHTS} | arguments)


def test_sparse_weights_are_accepted():
    np.testing.assert_array_equal(ctrnn.Network(sparse.csr_array(WEIGHTS)).weights, WEIGHTS)


def test_untraceable_activation_raises_value_error():
    with pytest.raises(ValueError, match="activation must be a function that JAX can trace"):
        ctrnn.relax(ctrnn.Network(WEIGHTS, activation=np.tanh))
