import numpy as np
import pandas as pd
import pytest

import ctrnn

NAMES = ["E", "I"]
WEIGHTS = pd.DataFrame([[0.4, -0.9], [0.7, 0.2]], index=NAMES, columns=NAMES)
REVERSED = pd.Series({"I": 0.5, "E": 2.0})


def test_parameters_are_matched_by_label():
    mapping = pd.DataFrame({"cue": REVERSED})
    net = ctrnn.Network(WEIGHTS, bias=REVERSED, tau=REVERSED, input_weights=mapping, readout=mapping.T)
    for array in (
        net.bias,
        net.tau,
        net.input_weights,
        net.readout,
        ctrnn.Network(WEIGHTS).replace(bias=REVERSED).bias,
    ):
        assert array.ravel().tolist() == [2.0, 0.5]


def test_inputs_starts_and_targets_are_matched_by_label():
    net, ordered, table = ctrnn.Network(WEIGHTS).replace(bias=0.1), [2.0, 0.5], pd.DataFrame([REVERSED] * 3)
    expected = ctrnn.simulate(net, [0, 1], u=ordered, x0=ordered).x
    np.testing.assert_array_equal(ctrnn.simulate(net, [0, 1], u=REVERSED, x0=REVERSED).x, expected)
    signal = ctrnn.Signal([0, 1, 2], table)
    np.testing.assert_allclose(ctrnn.simulate(net, [0, 1], u=signal, x0=ordered).x, expected, atol=1e-6)
    assert ctrnn.gradient(net, table, table).loss == pytest.approx(ctrnn.gradient(net, ordered, ordered).loss)


def test_inputs_follow_the_order_of_the_input_units():
    assert ctrnn.Network(WEIGHTS, inputs=[1, 0]).validate_input(REVERSED[NAMES]).tolist() == [0.5, 2.0]


def test_integer_labels_and_lists_of_rows_are_matched():
    weights = pd.DataFrame(np.zeros((3, 3)), [2, 0, 1], ["2", "0", "1"])
    assert ctrnn.Network(weights, bias=pd.Series([0.0, 10, 20])).bias.tolist() == [20, 0, 10]
    assert ctrnn.Network(WEIGHTS).validate_input([REVERSED, REVERSED[NAMES]]).tolist() == [[2.0, 0.5]] * 2


def test_unrelated_labels_are_read_by_position_and_partial_matches_rejected():
    assert ctrnn.Network(WEIGHTS, bias=pd.Series({"a": 1.0, "b": 2.0})).bias.tolist() == [1, 2]
    with pytest.raises(ValueError, match="labels of bias"):
        ctrnn.Network(WEIGHTS, bias=pd.Series({"I": 1.0, "b": 2.0}))


@pytest.mark.parametrize("units", [NAMES, [1, 0], None])
def test_saved_network_keeps_its_labels(tmp_path, units):
    projection = pd.DataFrame([[1.0, 2.0], [3.0, 4.0]], units, ["cue", "context"])
    weights = pd.DataFrame(WEIGHTS.to_numpy(), units, units)
    net = ctrnn.Network(weights, bias=[1, 2], input_weights=projection, readout=projection.T)
    ctrnn.save(net, tmp_path / "net.npz")
    loaded = ctrnn.load(tmp_path / "net.npz")
    np.testing.assert_equal(vars(loaded), vars(net))
    assert loaded.validate_input(pd.Series({"context": 1.0, "cue": 2.0})).tolist() == [2, 1]


def test_loaded_network_matches_arguments_by_label(tmp_path):
    ctrnn.save(ctrnn.Network(WEIGHTS), tmp_path / "net.npz")
    loaded = ctrnn.load(tmp_path / "net.npz")
    assert loaded.validate_input(REVERSED).tolist() == loaded.replace(bias=REVERSED).bias.tolist() == [2, 0.5]
