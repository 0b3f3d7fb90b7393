"""Training on trajectories, and the options that it shares with training on equilibria."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ctrnn
from ctrnn.learning.soap import Soap

TIMES = 0.25 * np.arange(20)
SIGNS = np.where(np.arange(8) < 6, 1, -1)


def build_network(**options):
    generator = np.random.default_rng(0)
    arrays = {"input_weights": generator.normal(size=(8, 1)), "readout": generator.normal(0, 0.1, (1, 8))}
    return ctrnn.Network.random(8, gain=0.8, form="activation", **arrays | options)


def draw_trials(seed):
    """Return noisy inputs and their integrals."""
    u = np.random.default_rng(seed).normal(size=(8, len(TIMES), 1))
    return u, 0.2 * (u.cumsum(axis=1) - u)


def simulate_loss(net, u, y, x0=None, **options):
    output = ctrnn.simulate(net, TIMES, u=ctrnn.Signal(TIMES, u), x0=x0, **options).output
    return np.nansum((output - y) ** 2) / (2 * y.shape[0] * y.shape[1])


U, Y = draw_trials(0)


def test_default_optimizer_reaches_a_target_of_the_differential_equation():
    result = ctrnn.train(build_network(), U, Y, times=TIMES, target_loss=2e-5, epochs=1000)
    assert result.reason == "target"
    assert result.loss == result.losses[-1] <= 2e-5
    assert result.loss == pytest.approx(simulate_loss(result.network, U, Y, rtol=1e-9), rel=1e-4)
    np.testing.assert_array_equal(result.network.tau, 1)


@pytest.mark.slow
def test_network_trained_with_dt_fits_euler_steps_and_not_the_equation():
    result = ctrnn.train(build_network(), U, Y, times=TIMES, dt=0.25, epochs=400)
    assert result.loss == pytest.approx(
        simulate_loss(result.network, U, Y, solver="euler", dt=0.25), rel=1e-8
    )
    assert simulate_loss(result.network, U, Y) > 3 * result.loss
    assert result.step_size == 0.25


@pytest.mark.slow
def test_steps_are_refined_for_an_oscillation_that_coarse_steps_distort():
    field = ctrnn.VectorField(lambda x, u, p: p * jnp.array([x[1], -x[0]]), 2, parameters=4.1)
    y = np.column_stack([np.cos(4 * TIMES), -np.sin(4 * TIMES)])
    result = ctrnn.train(field, None, y, times=TIMES, x0=[1, 0], optimizer=optax.sgd(0.05), target_loss=1e-11)
    assert result.reason == "target"
    assert result.network.parameters == pytest.approx(4, abs=1e-5)
    assert result.step_size is None


@pytest.mark.slow
def test_constraints_hold_with_noise_minibatches_and_learned_tau_and_x0():
    net, mask = build_network(), 1 - np.eye(8)
    net = net.replace(weights=mask * net.weights)
    options = {"signs": SIGNS, "mask": mask, "noise": 0.02, "batch_size": 4, "learn": [..., "tau", "x0"]}
    results = [
        ctrnn.train(net, U, Y + 0.3, times=TIMES, epochs=60, seed=seed, **options) for seed in (0, 0, 1)
    ]
    result, trained = results[0], results[0].network
    assert (trained.weights * SIGNS >= 0).all()
    assert not trained.weights.diagonal().any()
    assert np.ptp(trained.tau) > 0.01
    assert result.x0.any()
    assert result.loss < 0.05 * result.losses[0]
    assert result.loss == pytest.approx(simulate_loss(trained, U, Y + 0.3, result.x0), rel=1e-3)
    assert result.loss == results[1].loss != results[2].loss


@pytest.mark.slow
def test_noise_has_the_variance_of_a_wiener_process():
    field = ctrnn.VectorField(lambda x, u, p: p * x, 1, parameters=0.0)
    batches = [(None, np.tile([[np.nan], [0]], (4000, 1, 1)))] * 2
    result = ctrnn.train(field, times=[0, 4], dt=0.5, noise=0.5, batches=batches)
    assert result.losses[0] == pytest.approx(0.5**2 * 4 / 4, rel=0.1)


@pytest.mark.slow
def test_penalties_enter_the_loss_and_shrink_weights_and_rates():
    penalties = {"rate_penalty": 0.3, "weight_penalty": 0.01}
    net = build_network()
    result = ctrnn.train(net, U, Y, times=TIMES, epochs=100, **penalties)

    def compute_squares(net):
        rates = np.tanh(ctrnn.simulate(net, TIMES, u=ctrnn.Signal(TIMES, U)).x)
        return np.array([np.mean(rates**2), np.sum(net.weights**2)])

    squares = compute_squares(result.network)
    expected = simulate_loss(result.network, U, Y) + squares @ list(penalties.values()) / 2
    assert result.loss == pytest.approx(expected, rel=1e-4)
    unpenalized = ctrnn.train(net, U, Y, times=TIMES, epochs=100).network
    assert (squares < compute_squares(unpenalized)).all()


def test_validation_stops_early_and_returns_the_best_system():
    u, y = draw_trials(1)
    result = ctrnn.train(build_network(), U, Y, times=TIMES, validation=(u, 0.3 * y), patience=8)
    assert result.reason == "stalled"
    assert len(result.validation_losses) == len(result.losses) == result.validation_losses.argmin() + 9
    assert result.validation_losses.min() == pytest.approx(
        simulate_loss(result.network, u, 0.3 * y), rel=1e-3
    )
    assert len(result.plot().lines) == 2


def test_each_batch_gets_one_update_and_its_loss_precedes_it():
    net, seeds = build_network(), itertools.count()
    result = ctrnn.train(net, times=TIMES, batches=map(draw_trials, seeds), epochs=5)
    assert (next(seeds), len(result.losses), result.reason) == (5, 6, "epochs")
    assert result.losses[0] == pytest.approx(simulate_loss(net, U, Y), rel=1e-3)
    result = ctrnn.train(net, times=TIMES, batches=[(U, Y)] * 3)
    assert (len(result.losses), result.reason) == (4, "epochs")


def test_interrupt_returns_the_best_system():
    def iterate_batches():
        yield from [(U, Y)] * 30
        raise KeyboardInterrupt

    result = ctrnn.train(build_network(), times=TIMES, batches=iterate_batches())
    assert result.reason == "interrupted"
    assert result.loss == pytest.approx(simulate_loss(result.network, U, Y), rel=1e-4)
    assert result.loss < 0.5 * result.losses[0]


@pytest.mark.slow
def test_divergent_updates_are_rolled_back():
    system = ctrnn.Map(lambda x, u, p: p * x, 1, parameters=0.5)
    times = np.arange(200)
    result = ctrnn.train(system, None, 0.9**times, times=times, x0=1, optimizer=optax.sgd(300.0), epochs=5)
    assert result.undone > 0
    assert result.losses.max() <= 100 * 0.5 * np.mean(0.81**times)


@pytest.mark.slow
def test_custom_loss_is_minimised():
    system = ctrnn.Map(lambda x, u, p: p + 0 * x, 1, parameters=1.0)
    y = [np.nan, 0, 1.5, 9]
    result = ctrnn.train(
        system, None, y, times=range(4), loss=lambda output, target: abs(output - target).sum()
    )
    assert result.network.parameters == pytest.approx(1.5, abs=0.01)  # the median


@pytest.mark.slow
def test_soap_clips_an_exploding_gradient():
    with jax.enable_x64(True):
        optimizer, gradient = Soap(1.0, 100), jnp.array([[1.0, 2], [3, -1]])
        state, update = optimizer.init(gradient), jax.jit(optimizer.update)
        for factor in [1, 1, 1e30, 1]:
            change, state = update(factor * gradient, state)
        assert state.clipped_count == 1
        assert np.vdot(change, gradient) < -0.01


@pytest.mark.slow
@pytest.mark.parametrize("dt", [None, 0.05])
def test_levenberg_marquardt_recovers_constants_from_irregular_samples(dt):
    def compute_velocity(x, u, p):
        return jnp.array([x[1], -p["stiffness"] * x[0] - 1e4 * p["damping"] * x[1]])

    field = ctrnn.VectorField(
        compute_velocity, 2, parameters={"stiffness": 3.0, "damping": 1e-4}, output=lambda x, u, p: x[0]
    )
    times = np.append(0, np.sort(np.random.default_rng(0).uniform(0, 6, 25)))
    y = np.exp(-0.2 * times) * np.cos(2 * times)
    if dt:  # Euler steps have other constants, but fit as well
        times = np.unique((times / dt).round()) * dt
        y = np.exp(-0.2 * times) * np.cos(2 * times)
    result = ctrnn.train(field, None, y, times=times, dt=dt, x0=[0.8, 0], learn=[..., "x0"])
    assert result.loss < 1e-13
    assert len(result.losses) < 40
    if dt is None:
        assert result.network.parameters == pytest.approx({"stiffness": 4.04, "damping": 4e-5}, rel=1e-5)
        assert result.x0 == pytest.approx([1, -0.2], rel=1e-5)


@pytest.mark.slow
def test_signs_validation_and_batches_serve_equilibrium_training():
    def draw_patterns(seed):
        u = np.random.default_rng(seed).uniform(-1, 1, (16, 1))
        return u, 0.3 * u

    net, (u, y) = build_network(), draw_patterns(1000)
    net = net.replace(weights=0.3 * net.weights)
    batches = map(draw_patterns, itertools.count())
    result = ctrnn.train(net, batches=batches, validation=(u, y), signs=SIGNS, epochs=40)
    errors = ctrnn.relax(result.network, u=u).output - y
    assert (result.network.weights * SIGNS >= 0).all()
    assert np.mean(errors**2) / 2 == pytest.approx(result.validation_losses.min(), rel=1e-4)
    assert result.validation_losses.min() < 0.05 * result.validation_losses[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"signs": SIGNS * 0.5}, r"signs\[0\] is 0.5"),
        ({"signs": [1, -1]}, r"signs must have shape \(8,\).* got shape \(2,\)"),
        ({"signs": SIGNS, "learn": "bias"}, "mask or learn fixes weights"),
        ({"noise": -1}, "noise must not be negative; got -1"),
        ({"rate_penalty": -1}, "rate_penalty must be at least 0"),
        ({"validation": U}, "validation must be a pair"),
        ({"validation": (U, Y[:, 1:])}, r"validation: y must have shape .* got shape \(8, 19, 1\)"),
        ({"batches": [(U, Y)]}, "u, y cannot be used with batches"),
        ({"u": None, "y": None, "batches": []}, "batches must yield at least one"),
        (
            {"u": None, "y": None, "batches": [(U, Y), (U.repeat(2, axis=2), Y)]},
            r"batches, item 1: u must have shape \(K, 20, 1\).* got shape \(8, 20, 2\)",
        ),
        ({"optimizer": "lm", "noise": 0.1}, "noise cannot be used with optimizer='lm'"),
        ({"optimizer": "adam"}, "'soap', 'lm'; got 'adam'"),
        ({"min_margin": 0.1}, "min_margin cannot be used with times"),
        ({"times": None, "noise": 0.1}, "noise cannot be used with equilibria"),
        ({"times": None, "learn": "tau"}, "got 'tau'"),
    ],
)
def test_invalid_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        ctrnn.train(build_network(), **{"u": U, "y": Y, "times": TIMES} | options)
