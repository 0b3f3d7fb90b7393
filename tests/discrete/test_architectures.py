"""The standard architectures."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import discrete


def test_architectures_have_expected_connections():
    assert discrete.fir([0, 4]).connections == {("p", "out"): [0, 4]}
    assert discrete.iir(1, 2).connections == {("p", "out"): [0, 1], ("out", "out"): [1, 2]}
    chain = {("p", "hidden"): [0, 1], ("hidden", "hidden2"): [0], ("hidden2", "out"): [0]}
    assert discrete.time_delay(1, [3, 2]).connections == chain
    assert discrete.narx(1, [3], [3, 2]).connections == chain | {("out", "hidden"): [3]}
    assert discrete.distributed_delay([1, [2]]).connections == {
        ("p", "hidden"): [0, 1],
        ("hidden", "out"): [2],
    }
    assert discrete.elman().connections["hidden", "hidden"] == [1]


def test_open_loop_reproduces_closed_loop_outputs():
    closed_net, p = discrete.narx(hidden=3), np.random.default_rng(0).standard_normal(12)
    open_net, outputs = discrete.open_loop(closed_net), discrete.simulate(closed_net, p).outputs
    assert not open_net.graph.state_layers
    assert_allclose(discrete.simulate(open_net, {"p": p, "measured_out": outputs}).outputs, outputs)
    reclosed = discrete.close_loop(open_net)
    assert reclosed.graph == closed_net.graph
    assert np.array_equal(reclosed.parameters, closed_net.parameters)


@given(st.integers(0, 10_000), st.sampled_from(["signs", "bits", "reals"]))
def test_hamming_selects_nearest_prototype(seed, coding):
    samples = np.random.default_rng(seed).standard_normal((7, 16))
    *prototypes, cue = {"signs": np.sign(samples), "bits": 1.0 * (samples > 0), "reals": 50 + 9 * samples}[
        coding
    ]
    distances = np.linalg.norm(np.array(prototypes) - cue, axis=1)
    final = discrete.simulate(discrete.hamming(prototypes), np.tile(cue, (100, 1))).outputs[-1]
    nearest = np.isclose(distances, distances.min())
    assert not final[~nearest].any()
    assert final[nearest].max() > 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: discrete.open_loop(discrete.elman()), "no loop to open"),
        (lambda: discrete.close_loop(discrete.narx()), "no loop to close"),
        (lambda: discrete.narx(2, [0, 1]), "cycle"),
        (lambda: discrete.narx(2, 0), "at least 1"),
        (lambda: discrete.distributed_delay([1, 1, 1]), "one entry for each"),
        (lambda: discrete.hamming([1, -1]), "one in each row"),
    ],
)
def test_invalid_arguments_raise_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
