import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ctrnn
from ctrnn.learning import objectives
from tests.equilibrium.oracle import integrate_flow

NET = ctrnn.Network.random(6, gain=0.5, seed=1, inputs=[0, 1], outputs=[5])
U = np.array([[-1.0, -1], [-1, 1], [1, -1], [1, 1]])
Y = np.array([[-0.6], [0.6], [0.6], [-0.6]])


def test_xor_is_learned():
    result = ctrnn.train(NET, U, Y, target_loss=1e-4, epochs=2000)
    assert result.reason == "target"
    assert result.losses[0] == pytest.approx(ctrnn.gradient(NET, U, Y).loss)
    np.testing.assert_allclose(ctrnn.relax(result.network, u=U).output, Y, atol=0.03)


def test_classical_algorithm_equals_a_numpy_loop():
    weights, bias = NET.weights.copy(), NET.bias.copy()
    for _ in range(5):
        for u, y in zip(U, Y, strict=True):
            x = integrate_flow(
                ctrnn.Network(weights, bias=bias), np.zeros(6), np.r_[u, 0, 0, 0, 0], method="LSODA"
            )
            slopes, error = 1 - x**2, np.r_[np.zeros(5), y - x[5]]
            delta = slopes * np.linalg.solve((np.eye(6) - slopes[:, None] * weights).T, error)
            weights += 0.1 * np.outer(delta, x)
            bias += 0.1 * delta
    classical = {"optimizer": optax.sgd(0.1), "batch_size": 1, "shuffle": False, "min_margin": 0}
    result = ctrnn.train(NET, U, Y, epochs=5, **classical)
    assert (result.reason, len(result.losses)) == ("epochs", 6)
    np.testing.assert_allclose(result.network.weights, weights, atol=1e-7)
    np.testing.assert_allclose(result.network.bias, bias, atol=1e-7)


def test_weight_decay_preserves_mask_tau_and_symmetry():
    net, mask = NET.replace(weights=(NET.weights + NET.weights.T) / 2, tau=2.0), 1 - np.eye(6)
    optimizer = optax.adamw(0.02, weight_decay=0.5)
    trained = ctrnn.train(net, U, Y, epochs=10, mask=mask, symmetric=True, optimizer=optimizer).network
    np.testing.assert_array_equal(trained.weights.diagonal(), net.weights.diagonal())
    np.testing.assert_array_equal(trained.weights, trained.weights.T)
    np.testing.assert_array_equal(trained.tau, net.tau)
    assert (trained.weights != net.weights)[mask == 1].all()


def test_minibatch_order_depends_only_on_the_seed():
    losses = [ctrnn.train(NET, U, Y, epochs=4, batch_size=2, seed=seed).losses for seed in (0, 0, 1)]
    np.testing.assert_array_equal(losses[0], losses[1])
    assert (losses[0] != losses[2]).any()


def test_training_keeps_min_margin():
    # Only a gain near 1 can turn so small an input into so large an output.
    net, u, y = ctrnn.Network([[0.2]], activation="linear"), [[0.01]], [[1.0]]
    result = ctrnn.train(net, u, y, learn=["weights"], min_margin=0.1, epochs=300)
    assert result.undone > 0
    assert result.reason == "stalled"
    assert 0.1 <= 1 - result.network.weights[0, 0] < 0.11


def test_large_steps_return_a_stable_network():
    result = ctrnn.train(NET, U, Y, optimizer=optax.sgd(300.0), epochs=3)
    assert not ctrnn.relax(result.network, u=U, throw=False).status.any()


def test_step_outside_the_domain_of_the_loss_is_rolled_back():
    def loss(output, target):
        return (jnp.log(output / target) ** 2).sum()

    result = ctrnn.train(NET.replace(bias=1.0), U, 0.05, loss=loss, optimizer=optax.sgd(5.0), epochs=5)
    assert result.undone > 0
    assert result.reason == "epochs"
    assert np.isfinite(result.losses).all()


def test_multisteps_optimizer_accumulates_gradients():
    losses = ctrnn.train(NET, U, Y, optimizer=optax.MultiSteps(optax.sgd(0.1), 2), epochs=2).losses
    assert losses[1] == pytest.approx(losses[0])
    assert losses[2] == pytest.approx(ctrnn.train(NET, U, Y, optimizer=optax.sgd(0.1), epochs=1).losses[1])


def test_multistable_network_relaxes_from_x0_in_every_epoch():
    # A warm start would keep the unit on its upper branch after the bias has turned negative.
    net = ctrnn.Network([[2.0]], bias=0.05)
    result = ctrnn.train(net, [[0.0]], [[-0.9]], learn=["bias"], epochs=8)
    assert result.losses[-1] < 0.01
    assert result.losses[-1] == pytest.approx(ctrnn.gradient(result.network, [[0.0]], [[-0.9]]).loss)


def test_ctrl_c_returns_the_best_network_so_far(monkeypatch):
    compute, calls = objectives.compute_gradient, iter(range(6))

    def compute_or_interrupt(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return compute(*arguments)

    monkeypatch.setattr(objectives, "compute_gradient", compute_or_interrupt)
    result = ctrnn.train(NET, U, Y)
    assert (result.reason, len(result.losses)) == ("interrupted", 6)
    assert ctrnn.gradient(result.network, U, Y).loss == pytest.approx(result.losses.min())


@pytest.mark.slow
def test_line_search_optimizer_reaches_the_target():
    assert ctrnn.train(NET, U, Y, optimizer=optax.lbfgs(), target_loss=1e-4, epochs=200).reason == "target"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimizer": "adam"}, "Optax optimizer"),
        ({"mask": np.ones((2, 2))}, r"mask must be \(6, 6\)"),
        ({"mask": np.zeros((6, 6)), "symmetric": True}, "at different values"),
        ({"mask": np.full((6, 6), 0.5)}, "got 0.5"),
        ({"lr": 0.1}, "unknown keyword 'lr'"),
        ({"batch_size": 0}, "batch_size"),
        ({"epochs": -1}, "epochs"),
        ({"optimizer": optax.lookahead(optax.sgd(0.1), 5, 0.5)}, "two sets of parameters"),
        ({"learn": 3}, "each name in learn"),
        ({"learn": []}, "at least one array"),
        ({"learn": ["tau"]}, "each name in learn"),
    ],
)
def test_invalid_argument_raises_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        ctrnn.train(NET, U, Y, **arguments)
