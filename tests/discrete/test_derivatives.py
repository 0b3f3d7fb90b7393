"""Gradients and Jacobians against complex-step derivatives, closed forms and known values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ctrnn
import discrete
from discrete import gradient, gradient_flow, jacobian
from discrete.derivatives import gradients, rtrl
from discrete.simulation import tiles
from tests.discrete import oracle

IIR = discrete.iir(bias=True, weights={("p", "out"): 0.5, ("out", "out"): 0.5})
NARX = discrete.narx(hidden=3)
P, Y = np.random.default_rng(0).standard_normal((2, 12, 1))
SEEDS = [1, 3, 4, 6, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(7, 27))]


@pytest.mark.parametrize("seed", SEEDS)
def test_derivatives_match_oracle_on_random_graphs(seed):
    net, p, past = oracle.build_random_case(seed)
    outputs = oracle.compute_outputs(net, p, past)
    targets = np.random.default_rng(seed).standard_normal(outputs.shape)
    targets[::3, 0] = np.nan
    errors = np.nan_to_num(outputs - targets)
    for method in ("bptt", "rtrl", "static"):
        expected = oracle.compute_jacobian(net, p, past, static=method == "static")
        actual = jacobian(net, p, state=past, method=method)
        assert_allclose(actual.matrix, expected.reshape(outputs.size, -1), atol=1e-11)
        actual_gradient = gradient(net, p, targets, state=past, method=method)
        assert_allclose(
            oracle.flatten_gradient(actual_gradient), 2 * np.tensordot(errors, expected), atol=1e-10
        )
        assert actual_gradient.loss == pytest.approx((errors**2).sum())


@pytest.mark.parametrize("method", ["bptt", "rtrl"])
def test_total_derivatives_match_known_values(method):
    p = [1, 1, 1, -1]
    rows = jacobian(IIR, p, method=method)
    assert rows.weights["p", "out"].shape == (4, 1, 1, 1, 1)
    assert_allclose(rows.weights["p", "out"].ravel(), [1, 1.5, 1.75, -0.125])
    assert_allclose(rows.weights["out", "out"].ravel(), [0, 0.5, 1, 1.375])
    assert_allclose(rows.biases["out"].ravel(), [1, 1.5, 1.75, 1.875])
    actual_gradient = gradient(IIR, p, [1, 1, 0, 0], method=method)
    assert actual_gradient.loss == 1.08203125
    assert_allclose(oracle.flatten_gradient(actual_gradient), [1.328125, 1.328125, 1.078125])
    adaline = discrete.fir(1, weights={("p", "out"): 0})
    actual_gradient = gradient(adaline, [2, 3, 4], [3, 5, 6], state=adaline.state({"p": [1]}), method=method)
    assert_allclose(actual_gradient.weights["p", "out"].ravel(), [-90, -62])


def test_static_derivatives_match_known_values():
    rows = jacobian(IIR, [1, 1, 1, -1], method="static")
    assert_allclose(rows.weights["p", "out"].ravel(), [1, 1, 1, -1])
    assert_allclose(rows.weights["out", "out"].ravel(), [0, 0.5, 0.75, 0.875])


@pytest.mark.parametrize("method", ["bptt", "rtrl"])
def test_gradient_matches_closed_form_for_linear_network(method):
    net = discrete.elman(3, inputs=2, outputs=2, activation="linear")
    x, y = np.random.default_rng(1).standard_normal((2, 12, 2))
    w_hx, w_hh, w_qh = (net.weights[key][0] for key in [("p", "hidden"), ("hidden",) * 2, ("hidden", "out")])
    powers = [np.linalg.matrix_power(w_hh, k) for k in range(12)]
    h = np.array([sum(powers[t - i] @ w_hx @ x[i] for i in range(t + 1)) for t in range(12)])
    g = 2 * (h @ w_qh.T - y)
    s = np.array([sum(powers[i - t].T @ w_qh.T @ g[i] for i in range(t, 12)) for t in range(12)])
    actual = gradient(net, x, y, method=method).weights
    assert_allclose(actual["hidden", "out"][0], g.T @ h)
    assert_allclose(actual["p", "hidden"][0], s.T @ x)
    assert_allclose(actual["hidden", "hidden"][0], s[1:].T @ h[:-1])


@pytest.mark.parametrize("lengths", [(45,), (40, 3, 37, 20)])
def test_derivatives_propagate_across_tile_boundaries(monkeypatch, lengths):
    """Tiles of a few steps, shorter than the longest delay, with lanes that end at different steps."""
    for module in (gradients, rtrl):
        monkeypatch.setattr(
            module, "build_tiling", lambda data, **_: tiles.Tiling(data, 7, min(3, len(lengths)))
        )
    net = discrete.narx([0, 8], [*range(1, 11)], hidden=2)
    sequences = [np.random.default_rng(length).standard_normal((length, 1)) for length in lengths]
    rows = [oracle.compute_jacobian(net, {"p": p})[:, 0] for p in sequences]
    expected = sum(
        2 * (oracle.compute_outputs(net, {"p": p}) - p)[:, 0] @ sequence_rows
        for p, sequence_rows in zip(sequences, rows, strict=True)
    )
    for method in ("bptt", "rtrl"):
        assert_allclose(
            oracle.flatten_gradient(gradient(net, sequences, sequences, method=method)), expected, atol=1e-10
        )
        assert_allclose(
            np.vstack(jacobian(net, sequences, method=method).matrix), np.vstack(rows), atol=1e-11
        )


def test_jacobian_has_leading_batch_axis():
    actual = jacobian(NARX, np.stack([P, Y]))
    assert actual.weights["p", "hidden"].shape == (2, 12, 1, 3, 3, 1)
    assert_allclose(actual.matrix[1], oracle.compute_jacobian(NARX, {"p": Y})[:, 0], atol=1e-12)


def test_gradient_ignores_overflow_in_padding():
    net = IIR.replace(weights={("out", "out"): 1e50})
    sequences = [np.zeros(14), np.zeros(14), np.ones(1)]
    assert_allclose(
        oracle.flatten_gradient(gradient(net, sequences, [np.full(14, np.nan)] * 2 + [np.zeros(1)])),
        [0, 1, 1],
    )


@pytest.mark.parametrize("method", ["bptt", "rtrl"])
def test_custom_loss_is_mean_over_steps_with_targets(method):
    net, targets = discrete.elman(3, activation=jnp.sin), np.where(np.arange(12)[:, None] % 4, Y, np.nan)
    errors = (oracle.compute_outputs(net, {"p": P}) - targets)[:, 0]
    actual = gradient(net, P, targets, method=method, loss=lambda a, t: jnp.log(jnp.cosh(a - t)).sum())
    assert actual.loss == pytest.approx(np.nanmean(np.log(np.cosh(errors))))
    expected = np.nan_to_num(np.tanh(errors)) @ oracle.compute_jacobian(net, {"p": P})[:, 0] / 9
    assert_allclose(oracle.flatten_gradient(actual), expected, atol=1e-12)


def test_custom_loss_reads_current_closure_values():
    scale = 1.0
    loss = lambda a, t: scale * (a - t) ** 2  # noqa: E731
    first, scale = gradient(IIR, P, Y, loss=loss).loss, 3.0
    assert gradient(IIR, P, Y, loss=loss).loss == pytest.approx(3 * first)


def test_rtrl_memory_does_not_grow_with_length(monkeypatch):
    live_sizes, accumulate = [], gradients._accumulate_rtrl_gradient

    def record_live_size(*arguments):
        live_sizes.append(sum(array.size for array in jax.live_arrays()))
        return accumulate(*arguments)

    monkeypatch.setattr(gradients, "_accumulate_rtrl_gradient", record_live_size)
    gradient(NARX, np.ones(100_000), np.ones(100_000), method="rtrl")
    assert len(live_sizes) > 10
    assert max(live_sizes) == max(live_sizes[:3])


def test_verify_accepts_correct_and_rejects_wrong_gradient(monkeypatch):
    check = discrete.verify(NARX, P, Y)
    assert check.ok
    assert set(check.errors) == {"bptt", "rtrl"}
    monkeypatch.setattr(gradients, "gradient", lambda *arguments, **_: gradient(*arguments, method="static"))
    assert not discrete.verify(NARX, P, Y).ok


@pytest.mark.parametrize("radius", [0.5, 1.3])
def test_gradient_flow_matches_matrix_powers_for_linear_network(radius):
    matrix = np.array([[0.6, 5.0], [-0.1, 0.2]])
    matrix *= radius / np.abs(np.linalg.eigvals(matrix)).max()
    net = discrete.elman(2, activation="linear", weights={("hidden", "hidden"): matrix})
    flow = gradient_flow(net, np.ones(4000))
    assert flow.rate == pytest.approx(radius)
    assert_allclose(
        flow.norms[:80], [np.linalg.norm(np.linalg.matrix_power(matrix, k), 2) for k in range(80)]
    )
    assert flow.log_norms[-1] / 4000 == pytest.approx(np.log(radius), abs=1e-3)


def test_gradient_flow_matches_slope_product_for_nonlinear_network():
    net = discrete.elman(1, weights={("hidden", "hidden"): 0.9})
    slopes = 0.9 * (1 - oracle.simulate_layers(net, {"p": P})["hidden"][::-1, 0] ** 2)
    flow = gradient_flow(net, P)
    assert_allclose(flow.norms, np.cumprod([1, *slopes]))
    assert slopes.min() < flow.rate < slopes.max()
    assert_allclose(gradient_flow(net, [P, Y], steps=3).norms[0], flow.norms[:4])


def test_gradient_flow_is_zero_for_nilpotent_feedback():
    net = discrete.elman(2, activation="linear", weights={("hidden", "hidden"): [[0, 3], [0, 0]]})
    flow = gradient_flow(net, np.ones(300))
    assert_allclose(flow.norms, [1, 3] + [0] * 299)
    assert flow.rate == 0


def test_overflow_raises_convergence_error():
    unstable = IIR.replace(weights={("out", "out"): 1e100})
    for call in (lambda: gradient(unstable, P, Y), lambda: jacobian(unstable, P)):
        with pytest.raises(ctrnn.ConvergenceError, match="step 4"):
            call()
    with pytest.raises(ctrnn.ConvergenceError, match="although the simulation is"):
        gradient(unstable, 0 * P, Y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gradient(NARX, P, Y[1:]), "targets has 11 steps, but p has 12"),
        (lambda: gradient(NARX, [P, P], [Y, Y[1:]]), "in sequence 1"),
        (lambda: gradient(NARX, P, np.ones((12, 2))), "targets must have width 1"),
        (lambda: gradient(NARX, P, Y, method="adjoint"), "method must be one of"),
        (lambda: gradient(NARX, P, Y, loss=lambda a, t: jnp.ones(3)), "must return one number"),
        (lambda: jacobian(discrete.elman(1000), P), "limit"),
        (lambda: gradient_flow(discrete.fir(), P), "no recurrent state"),
    ],
)
def test_invalid_arguments_raise_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_gradient_rejects_traced_targets():
    with pytest.raises(ValueError, match="targets must be concrete"):
        jax.grad(lambda targets: gradient(discrete.iir(), np.ones(3), targets).loss)(jnp.ones(3))
