"""Simulation against the NumPy oracle, SciPy's filters and known values."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import ctrnn
import discrete
from ctrnn.execution import compilation
from discrete import Layer, Network, simulate
from discrete.network.loops import Kernel
from discrete.simulation import tiles
from discrete.simulation.sequences import validate_sequences
from tests.discrete import oracle

NARX = discrete.narx(hidden=3)
P = np.random.default_rng(0).standard_normal(12)
UNSTABLE = discrete.iir(weights={("p", "out"): 1, ("out", "out"): 1e100})


@given(st.integers(0, 10_000))
def test_simulate_matches_oracle_on_random_graphs(seed):
    net, p, past = oracle.build_random_case(seed)
    result = simulate(net, p, state=net.state(past))
    for name, expected in oracle.simulate_layers(net, p, past).items():
        assert_allclose(result.layers[name], expected, atol=1e-12)
    assert_allclose(result.outputs, oracle.compute_outputs(net, p, past), atol=1e-12)


def test_simulate_matches_known_filter_responses():
    fir = discrete.fir(2, weights={("p", "out"): 1 / 3})
    assert_allclose(3 * simulate(fir, [1, 1, 1, 1, -1, -1, -1]).outputs, [1, 2, 3, 3, 1, -1, -3])
    iir = discrete.iir(weights={("p", "out"): 0.5, ("out", "out"): 0.5})
    assert_allclose(simulate(iir, [1, 1, 1, -1]).outputs, [0.5, 0.75, 0.875, -0.0625])


@pytest.mark.parametrize(("taps", "feedback"), [([0, 3, 9000], [1, 7000]), (range(30), range(1, 40, 2))])
def test_simulate_matches_lfilter_for_long_and_many_delays(taps, feedback):
    net, p = discrete.iir(taps, feedback), np.random.default_rng(1).standard_normal(40_000)
    numerator, denominator = np.zeros(max(taps) + 1), np.eye(1, max(feedback) + 1)[0]
    numerator[taps] = net.weights["p", "out"].ravel()
    denominator[feedback] = -net.weights["out", "out"].ravel()
    assert_allclose(simulate(net, p).outputs, lfilter(numerator, denominator, p), atol=1e-12)


@given(st.integers(1, 11))
def test_continued_simulation_matches_single_call(split_index):
    net, p, past = oracle.build_random_case(1)
    first = simulate(net, {name: rows[:split_index] for name, rows in p.items()}, state=past)
    second = simulate(net, {name: rows[split_index:] for name, rows in p.items()}, state=first.state)
    assert_allclose(
        np.vstack([first.outputs, second.outputs]), oracle.compute_outputs(net, p, past), atol=1e-12
    )


def test_results_have_form_of_input():
    expected = oracle.compute_outputs(NARX, {"p": P[:, None]})
    for p in (P, P.tolist(), pd.Series(P), {"p": P}):
        assert_allclose(simulate(NARX, p).outputs, expected[:, 0], strict=True)
    for p in (P[:, None], P[:, None].tolist(), pd.DataFrame({"u": P})):
        assert_allclose(simulate(NARX, p).outputs, expected, strict=True)
    assert_allclose(simulate(NARX, P[None, :, None]).outputs, expected[None], strict=True)
    assert simulate(NARX, jnp.asarray(P)).outputs.dtype == np.float64
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("lengths", [(12, 12, 12), (1, 9, 12, 2, 5), (70, 3, 66)])
def test_sequence_list_matches_oracle_and_continues(lengths):
    random = np.random.default_rng(2)
    sequences = [random.standard_normal((length, 1)) for length in lengths]
    histories = [{"out": random.standard_normal((2, 1))} for _ in lengths]
    first = simulate(NARX, sequences, state=[NARX.state(past) for past in histories])
    second = simulate(NARX, sequences, state=first.state)
    for k, (p, past) in enumerate(zip(sequences, histories, strict=True)):
        expected = oracle.compute_outputs(NARX, {"p": np.vstack([p, p])}, past)
        assert_allclose(np.vstack([first.outputs[k], second.outputs[k]]), expected, atol=1e-12)


def test_simulate_handles_multi_tile_batches_and_batched_states():
    p = np.random.default_rng(3).standard_normal((300, 5, 1))
    outputs = simulate(NARX, p).outputs
    for k in (0, 255, 256, 299):
        assert_allclose(outputs[k], oracle.compute_outputs(NARX, {"p": p[k]}), atol=1e-12)
    starts = simulate(NARX, p[0], state=NARX.state({"out": p})).outputs
    assert_allclose(starts[299], oracle.compute_outputs(NARX, {"p": p[0]}, {"out": p[299]}), atol=1e-12)


def test_simulate_handles_wide_layers_and_custom_activation():
    for net in (discrete.elman(70), discrete.elman(400), discrete.elman(3, activation=jnp.sin)):
        assert_allclose(
            simulate(net, P[:, None]).outputs, oracle.compute_outputs(net, {"p": P[:, None]}), atol=1e-12
        )


def test_network_without_inputs_accepts_step_count():
    net = Network({}, {"x": Layer(1, "linear")}, {("x", "x"): [1, 2]}, ["x"], weights={("x", "x"): 1})
    assert_allclose(simulate(net, 5, state={"x": [0, 1]}).outputs[:, 0], [1, 2, 3, 5, 8])


def test_new_lengths_and_weights_reuse_the_kernel(caplog):
    with jax.log_compiles():
        simulate(discrete.narx(1, 1, 7), np.ones(1000))
        for p in (np.ones(1), np.ones(300), np.ones(8000), np.ones((3, 700, 1))):
            simulate(discrete.narx(1, 1, 7, seed=4), p, state={"out": [1.0]})
    assert caplog.text.count("Compiling ") == 1


def test_all_lengths_and_batch_sizes_share_a_few_shapes():
    sizes = [(count, steps) for count in (1, 2, 5, 17, 40, 130, 600) for steps in np.geomspace(1, 9000, 20)]
    batches = (validate_sequences(NARX.graph, np.zeros((count, int(steps), 1))) for count, steps in sizes)
    assert len({(tiling.steps, tiling.lanes) for tiling in map(tiles.build_tiling, batches)}) <= 10


def test_tile_length_grows_with_longest_delay():
    data = validate_sequences(discrete.iir(0, [500_000]).graph, np.zeros(1_000_000))
    assert len(tiles.build_tiling(data).tiles) <= 16


def test_simulate_falls_back_when_xla_rejects_options(monkeypatch):
    monkeypatch.setitem(compilation._COMPILER_OPTIONS, "loops", {"an_option_that_xla_lacks": 1})
    monkeypatch.setattr(tiles, "_simulation_kernel", Kernel(tiles._simulate_tile, static_argnames=("steps",)))
    assert_allclose(
        simulate(NARX, P[:, None]).outputs, oracle.compute_outputs(NARX, {"p": P[:, None]}), atol=1e-12
    )


def test_simulate_works_under_jit_vmap_and_grad():
    net, p, past = oracle.build_random_case(1)
    total = jax.jit(jax.grad(lambda net: simulate(net, p, state=past).outputs.sum()))(net)
    assert_allclose(total.parameters, oracle.compute_jacobian(net, p, past).sum(axis=(0, 1)), atol=1e-4)
    mapped = jax.jit(jax.vmap(lambda p: simulate(NARX, p).outputs))(jnp.stack([P, -P]))
    assert mapped.dtype == jnp.float32
    assert_allclose(mapped[1], simulate(NARX, -P).outputs, atol=1e-5)


def test_overflow_reports_step_and_leaves_other_sequences_valid():
    with pytest.raises(ctrnn.ConvergenceError, match="step 4, in layer 'out'"):
        simulate(UNSTABLE, np.ones(9))
    with pytest.raises(ctrnn.ConvergenceError, match="step 4 of sequence 1"):
        simulate(UNSTABLE, [np.zeros(9), np.ones(9)])
    result = simulate(UNSTABLE, [np.zeros(9), np.ones(9), np.ones(2)], throw=False)
    assert result.ok.tolist() == [True, False, True]
    assert_allclose(result.outputs[2], [1, 1e100])
    growing = UNSTABLE.replace(weights={("out", "out"): 1e10})
    traced = jax.jit(lambda p: simulate(growing, p).outputs)(np.stack([np.zeros((9, 1)), np.ones((9, 1))]))
    assert np.isnan(traced).all(axis=(1, 2)).tolist() == [False, True]


OPEN = discrete.open_loop(NARX)


@pytest.mark.parametrize(
    ("net", "p", "state", "message"),
    [
        (NARX, [1, 2, np.nan], None, r"p\[2\] is nan"),
        (NARX, [P, np.array([0, np.inf])], None, r"p\[1\]\[1\] is inf"),
        (NARX, np.ones((5, 2)), None, r"p must have width 1.*\(5, 2\)"),
        (NARX, [], None, "empty"),
        (NARX, ["a"], None, "real numbers"),
        (NARX, P, np.ones(2), "state must come from"),
        (NARX, [P, P], {"out": np.ones((3, 2, 1))}, "state is for 3 sequences, but p has 2"),
        (OPEN, P, None, "dict by name"),
        (OPEN, {"p": P}, None, "lacks the input 'measured_out'"),
        (OPEN, {"p": P, "y": P}, None, "'y' is unknown"),
        (OPEN, {"p": P, "measured_out": P[1:]}, None, r"p\['measured_out'\] has 11 steps.* has 12"),
        (ctrnn.Network([[1.0]]), P, None, "must be a discrete.Network"),
    ],
)
def test_invalid_arguments_raise_value_error(net, p, state, message):
    with pytest.raises(ValueError, match=message):
        simulate(net, p, state=state)


def test_state_list_can_be_traced():
    net = discrete.iir(weights={("p", "out"): 1, ("out", "out"): 0.5})
    result = jax.jit(lambda state: discrete.simulate(net, np.zeros(2), state=[state, net.state()]).outputs)
    assert_allclose(result(net.state({"out": 4})), [[2, 1], [0, 0]])


def test_state_of_other_network_is_rejected_until_resized():
    short, long = (discrete.narx(hidden=3, output_delays=delays) for delays in ([1], [1, 2, 3]))
    p = np.linspace(0, 1, 6)
    for source, net in [(short, long), (long, short)]:
        state = simulate(source, p).state
        with pytest.raises(ValueError, match="another network"):
            simulate(net, p, state=state)
        assert simulate(net, p, state=net.state(state.past)).ok
