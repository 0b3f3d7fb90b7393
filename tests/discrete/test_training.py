"""The trainers against least squares, explicit update rules and known plants."""

import numpy as np
import optax
import pytest
import threadpoolctl
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import ctrnn
import discrete
from ctrnn.core.closures import call_compiled
from discrete import adapt, simulate, train
from discrete.training import levenberg_marquardt
from tests.discrete import oracle

RANDOM = np.random.default_rng(0)
P, OTHER_P, NOISE = RANDOM.standard_normal((3, 120))
FIR, IIR, NARX = discrete.fir(2), discrete.iir(), discrete.narx(hidden=6)
TAPS = np.column_stack([np.r_[np.zeros(delay), P][:120] for delay in range(3)])
NOISY = TAPS @ [1, -0.5, 0.2] + 0.5 * NOISE
FILTERED = lfilter([0.5], [1, -0.9], P)
PLANT = discrete.narx(hidden=2, seed=3)


def simulate_plant(p):
    return oracle.compute_outputs(PLANT, {"p": p[:, None]})[:, 0]


@pytest.mark.parametrize("decay", [0.0, 30.0])
def test_lm_reaches_the_ridge_solution(decay):
    targets = np.where(np.arange(120) % 7, NOISY, np.nan)
    rows = TAPS[~np.isnan(targets)]
    result = train(FIR, P, targets, weight_decay=decay)
    expected = np.linalg.solve(rows.T @ rows + decay * np.eye(3), rows.T @ targets[~np.isnan(targets)])
    assert_allclose(result.network.parameters, expected, atol=1e-7)
    assert result.reason == "stalled"
    assert result.losses[0] == pytest.approx(np.nansum((targets - TAPS @ FIR.parameters) ** 2))
    assert result.losses[-1] == pytest.approx(np.nansum((targets - TAPS @ expected) ** 2))


def test_lm_identifies_nonlinear_plant_in_closed_and_open_loop():
    y = simulate_plant(P)
    closed = train(NARX, P, y, target_loss=1e-4, epochs=500)
    assert closed.reason == "target"
    assert (np.diff(closed.losses) < 0).all()
    opened = train(discrete.open_loop(NARX), {"p": P, "measured_out": y}, y, target_loss=1e-4, epochs=500)
    for net in (closed.network, discrete.close_loop(opened.network)):
        assert np.std(simulate(net, OTHER_P).outputs - simulate_plant(OTHER_P)) < 0.05 * np.std(y)


@pytest.mark.parametrize("cached_value_limit", [0, 10**7])
def test_lm_learns_initial_state_of_each_sequence(monkeypatch, cached_value_limit):
    monkeypatch.setattr(levenberg_marquardt, "_MAX_CACHED_VALUES", cached_value_limit)
    starts, sequences = [2.0, -1.0, 0.5], [P[:20], P[20:70], P[70:]]
    ys = [
        lfilter([0.5], [1, -0.9], p, zi=[0.9 * start])[0] for p, start in zip(sequences, starts, strict=True)
    ]
    result = train(IIR, sequences, ys, learn_state=True)
    assert_allclose(result.network.parameters, [0.9, 0.5], atol=1e-7)
    assert_allclose(result.state["out"].ravel(), starts, atol=1e-7)
    assert len(result.losses) < 40


@pytest.mark.parametrize("optimizer", ["lm", "bayes", optax.adamw(0.01, weight_decay=0.5)])
def test_masked_weights_keep_their_values(optimizer):
    result = train(FIR, P, NOISY, optimizer=optimizer, mask={("p", "out"): [True, False, True]}, epochs=5)
    assert (result.network.parameters == FIR.parameters).tolist() == [False, True, False]


@pytest.mark.parametrize(("a", "b"), [(1, 1e4), (1e8, 1e-8), (1e-8, 1e8)])
def test_lm_is_invariant_to_data_units(a, b):
    y = lfilter([1], [1, -0.9], 0.5 * P + 0.1, zi=[0.9 * 2])[0]
    result = train(discrete.iir(bias=True), a * P, b * y, learn_state=True)
    assert_allclose(result.network.parameters, [0.9, 0.5 * b / a, 0.1 * b], rtol=1e-6)
    assert_allclose(result.state["out"], [[2 * b]], rtol=1e-6)


def test_lm_handles_inputs_of_different_magnitudes():
    result = train(discrete.fir(0, inputs=2), np.c_[1e8 * P, 1e-8 * OTHER_P], P + 2 * OTHER_P)
    assert_allclose(result.network.parameters, [1e-8, 2e8], rtol=1e-6)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_lm_on_a_batch_with_gaps_reaches_the_least_squares_solution(monkeypatch, on_cpu):
    monkeypatch.setattr(levenberg_marquardt, "is_cpu", lambda: on_cpu)
    p, y = P.reshape(12, 10, 1), np.c_[NOISY, NOISE].reshape(12, 10, 2).copy()
    y[:, 4], y[::3, 6, 0] = np.nan, np.nan
    actual = train(discrete.fir(0, outputs=2), p, y).network.parameters
    for weight, column in zip(actual, y.reshape(-1, 2).T, strict=True):
        assert weight == pytest.approx(np.nansum(P * column) / np.sum(P[~np.isnan(column)] ** 2))


def test_lm_handles_singular_normal_equations():
    result = train(discrete.fir(0, inputs=3), np.column_stack([P, P, 0 * P]), 2 * P[:, None], epochs=10**6)
    assert result.losses[-1] < 1e-20
    assert result.network.parameters[:2].sum() == pytest.approx(2)
    assert train(FIR, P, NOISY, mask={("p", "out"): False}).reason == "stalled"


def test_lm_rejects_overflowing_trial_steps(monkeypatch):
    losses, evaluate = [], levenberg_marquardt.LevenbergMarquardt.evaluate

    def record_loss(*arguments):
        losses.append((point := evaluate(*arguments)).loss)
        return point

    monkeypatch.setattr(levenberg_marquardt.LevenbergMarquardt, "evaluate", record_loss)
    initial_net = IIR.replace(weights={("p", "out"): 1e-3, ("out", "out"): 0.5})
    result = train(initial_net, P, 1e3 * FILTERED, damping=1e-12, epochs=300)
    assert np.inf in losses
    assert_allclose(result.network.parameters, [0.9, 500], rtol=1e-6)


def test_bayes_meets_the_evidence_condition_and_generalises():
    result = train(FIR, P, NOISY, optimizer="bayes", epochs=300)
    w, curvatures = result.network.parameters, np.linalg.eigvalsh(TAPS.T @ TAPS)
    gamma = (curvatures / (curvatures + result.weight_decay)).sum()
    assert result.effective_parameters == pytest.approx(gamma, rel=1e-3)
    assert result.weight_decay == pytest.approx(result.losses[-1] / (120 - gamma) * gamma / (w @ w), rel=1e-2)
    networks = (
        train(NARX, P, simulate_plant(P) + 0.2 * NOISE, optimizer=name).network for name in ("bayes", "lm")
    )
    bayes, unregularized = (
        np.std(simulate(net, OTHER_P).outputs - simulate_plant(OTHER_P)) for net in networks
    )
    assert bayes < 0.6 * unregularized


@pytest.mark.parametrize("optimizer", ["lm", optax.adam(0.05)])
@pytest.mark.parametrize("same_sequence", [False, True])
def test_early_stopping_returns_the_best_on_validation(optimizer, same_sequence):
    y, is_validation = simulate_plant(P) + 0.5 * NOISE, np.arange(120) >= 80
    p, validation_targets = (
        (P, np.where(is_validation, y, np.nan)) if same_sequence else (OTHER_P, simulate_plant(OTHER_P))
    )
    validation_options = (
        {"validation_targets": validation_targets}
        if same_sequence
        else {"validation": (p, validation_targets)}
    )
    result = train(
        NARX,
        P,
        np.where(is_validation, np.nan, y),
        optimizer=optimizer,
        epochs=500,
        patience=4,
        **validation_options,
    )
    assert result.reason == "stalled"
    assert result.best_epoch == result.validation_losses.argmin() == len(result.losses) - 5
    validation_loss = np.nansum((simulate(result.network, p).outputs - validation_targets) ** 2)
    assert validation_loss == pytest.approx(result.validation_losses.min())


def test_optax_step_applies_decay_and_clipping():
    expected_gradient = 2 * TAPS.T @ (TAPS @ FIR.parameters - NOISY) + 2 * 3 * FIR.parameters
    optimizer = optax.sgd(1e-3)
    for clip, step in [
        (None, expected_gradient),
        (2.0, 2 * expected_gradient / np.linalg.norm(expected_gradient)),
    ]:
        result = train(FIR, P, NOISY, optimizer=optimizer, weight_decay=3, clip=clip, epochs=1)
        assert_allclose(result.network.parameters, FIR.parameters - 1e-3 * step)


def test_recreated_optimizer_reuses_compiled_update():
    train(FIR, P, NOISY, optimizer=optax.sgd(1e-3), epochs=1)
    compiled = call_compiled._cache_size()
    train(FIR, P[:100], NOISY[:100], optimizer=optax.sgd(1e-3), epochs=2)
    assert call_compiled._cache_size() == compiled


def test_truncated_bptt_propagates_state_but_not_derivatives():
    net, past = IIR, None
    for window in np.split(np.arange(120), [50, 100]):
        p = {"p": P[window, None]}
        outputs = oracle.compute_outputs(net, p, past)
        expected_gradient = (
            2 * (outputs[:, 0] - FILTERED[window]) @ oracle.compute_jacobian(net, p, past)[:, 0]
        )
        net, past = net.with_parameters(net.parameters - 1e-3 * expected_gradient), {"out": outputs}
    result = train(IIR, P, FILTERED, optimizer=optax.sgd(1e-3), truncate=50, epochs=1)
    assert_allclose(result.network.parameters, net.parameters)


def test_line_search_optimizer_converges():
    result = train(IIR, P, FILTERED, optimizer=optax.lbfgs(), target_loss=1e-12)
    assert_allclose(result.network.parameters, [0.9, 0.5], atol=1e-6)


def test_excessive_learning_rate_returns_finite_network():
    result = train(IIR, P, FILTERED, optimizer=optax.sgd(10.0), epochs=50)
    assert np.isfinite(result.losses).all()
    assert ((simulate(result.network, P).outputs - FILTERED) ** 2).sum() <= result.losses[0] * (1 + 1e-12)


def test_interrupt_returns_best_network_and_restores_threads(monkeypatch):
    threads, step, steps = (
        threadpoolctl.threadpool_info(),
        levenberg_marquardt.LevenbergMarquardt.step,
        iter([True, True]),
    )

    def interrupt_step(trainer):
        if not next(steps, False):
            raise KeyboardInterrupt
        return step(trainer)

    monkeypatch.setattr(levenberg_marquardt.LevenbergMarquardt, "step", interrupt_step)
    result = train(NARX, P, simulate_plant(P))
    assert (result.reason, result.best_epoch) == ("interrupted", 2)
    assert threadpoolctl.threadpool_info() == threads


def test_adapt_matches_explicit_update_rule():
    (lw, iw), a, da_dlw, da_diw, outputs = IIR.parameters, 0.0, 0.0, 0.0, []
    targets = np.where(np.arange(120) % 5, FILTERED, np.nan)
    for p, target in zip(P, targets, strict=True):
        a, da_dlw, da_diw = lw * a + iw * p, a + lw * da_dlw, p + lw * da_diw
        step = 2 * 0.005 * np.nan_to_num(target - a)
        lw, iw = lw + step * da_dlw, iw + step * da_diw
        outputs.append(a)
    result = adapt(IIR, P, targets, rate=0.005)
    assert_allclose(result.outputs, outputs)
    assert_allclose(result.network.parameters, [lw, iw])


def test_adapt_sensitivities_match_oracle():
    net, p, past = oracle.build_random_case(1)
    result = adapt(net, p, oracle.compute_outputs(net, p) + 1, rate=0, state=past)
    name = net.graph.state_layers[-1]
    layer_net = discrete.Network(net.inputs, net.layers, net.connections, [name]).with_parameters(
        net.parameters
    )
    assert_allclose(
        result.state.sensitivities[name][-1], oracle.compute_jacobian(layer_net, p, past)[-1], atol=1e-12
    )


@given(st.sampled_from([1, 2, 7, 257]))
def test_adapt_does_not_depend_on_how_the_samples_are_split(size):
    p, y = np.tile(P, 3)[: 40 * size], np.tile(FILTERED, 3)[: 40 * size]
    unsplit, net, state, outputs = adapt(NARX, p, y, rate=0.01), NARX, None, []
    for start in range(0, len(p), size):
        chunk = adapt(net, p[start : start + size], y[start : start + size], rate=0.01, state=state)
        net, state = chunk.network, chunk.state
        outputs.extend(chunk.outputs)
    assert np.array_equal(outputs, unsplit.outputs)
    assert np.array_equal(net.parameters, unsplit.network.parameters)


def test_overflow_raises_convergence_error():
    with pytest.raises(ctrnn.ConvergenceError, match=r"step \d+; lower the rate"):
        adapt(IIR, P, FILTERED, rate=100)
    for optimizer in ("lm", optax.sgd(0.1)):
        with pytest.raises(ctrnn.ConvergenceError, match="overflowed at step 4"):
            train(IIR.replace(weights={("out", "out"): 1e100}), P, FILTERED, optimizer=optimizer)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adam"}, "'lm', 'bayes'"),
        ({"optimizer": optax.adam}, r"such as optax.adam\(0.01\)"),
        ({"truncate": 5}, "truncate needs an Optax optimizer"),
        ({"optimizer": "bayes", "weight_decay": 1}, "estimates the weight decay"),
        ({"optimizer": optax.sgd(1), "learn_state": True}, "learn_state needs"),
        ({"weight_decay": {("p", "out"): -1}}, "at least 0"),
        ({"mask": {"hidden": False}}, "'hidden' is unknown"),
        ({"learn_state": ["p"]}, "'p' is unknown"),
        ({"validation": (P, P[1:])}, "in validation: the lengths differ"),
        ({"validation_targets": np.nan * P}, "all NaN"),
        ({"epochs": -1}, "epochs"),
    ],
)
def test_invalid_arguments_raise_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        train(IIR, P, FILTERED, **options)
