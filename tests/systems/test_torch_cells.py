"""`Map.from_torch` against PyTorch's own forward pass."""

import numpy as np
import pytest

import ctrnn


def build_gru_state_dict(prefix=""):
    shapes = {"weight_ih_l0": (6, 3), "weight_hh_l0": (6, 2), "bias_ih_l0": (6,), "bias_hh_l0": (6,)}
    return {prefix + name: np.zeros(shape) for name, shape in shapes.items()}


def test_state_dict_of_arrays_needs_no_torch():
    system = ctrnn.Map.from_torch(build_gru_state_dict("rnn.") | {"head.weight": np.ones(2)}, prefix="rnn.")
    assert (system.size, system.input_size, system.output_size) == (2, 3, 2)
    # With zero weights the update gate is one half.
    np.testing.assert_allclose(ctrnn.stability(system, [0, 0]).jacobian, np.eye(2) / 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_hh_l0_reverse": np.zeros((6, 2))}, "bidirectional"),
        ({"bias_hh_l0": None}, "incomplete: missing bias_hh_l0"),
        ({"weight_ih_l1": np.zeros((6, 2))}, "missing bias_hh_l1, bias_ih_l1, weight_hh_l1"),
        ({"weight_hh_l0": np.zeros((6, 3))}, r"1 \(RNN\), 3 \(GRU\) or 4 \(LSTM\)"),
        ({"bias_ih_l0": np.zeros(5)}, r"bias_ih_l0 must have shape \(6,\); got \(5,\)"),
        ({"weight_ih_l0": np.full((6, 3), np.nan)}, "weight_ih_l0 must be finite"),
    ],
)
def test_invalid_state_dict_raises_value_error(changes, message):
    state_dict = {
        key: value for key, value in (build_gru_state_dict() | changes).items() if value is not None
    }
    with pytest.raises(ValueError, match=message):
        ctrnn.Map.from_torch(state_dict)


def test_missing_prefix_is_suggested():
    with pytest.raises(ValueError, match=r"pass prefix='encoder\.'"):
        ctrnn.Map.from_torch(build_gru_state_dict("encoder."))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("RNN", {}),
        ("RNN", {"nonlinearity": "relu", "num_layers": 2, "bias": False}),
        ("GRU", {}),
        ("GRU", {"num_layers": 3}),
        ("LSTM", {}),
        ("LSTM", {"num_layers": 2}),
        ("LSTM", {"num_layers": 2, "proj_size": 3}),
    ],
)
def test_module_matches_the_forward_pass(kind, options):
    import torch

    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(2, 5, **options).double()
    inputs = torch.randn(8, 2, dtype=torch.float64)
    with torch.no_grad():
        expected_outputs, final = module(inputs)
    expected_state = np.concatenate([part.numpy().ravel() for part in (final if kind == "LSTM" else [final])])

    times = np.arange(9.0)
    result = ctrnn.simulate(ctrnn.Map.from_torch(module), times, u=ctrnn.Signal(times[:-1], inputs.numpy()))
    np.testing.assert_allclose(result.output[1:], expected_outputs, atol=1e-13)
    np.testing.assert_allclose(result.x[-1], expected_state, atol=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"), [("RNNCell", {"nonlinearity": "relu"}), ("GRUCell", {}), ("LSTMCell", {})]
)
def test_cell_inside_a_model_matches_the_forward_pass(kind, options):
    import torch

    torch.manual_seed(0)
    model = torch.nn.ModuleDict(
        {"cell": getattr(torch.nn, kind)(2, 5, **options), "head": torch.nn.Linear(5, 1)}
    )
    u, state = torch.randn(2), torch.randn(2 if kind == "LSTMCell" else 1, 5)
    with torch.no_grad():
        expected = torch.cat(model.cell(u, tuple(state))) if kind == "LSTMCell" else model.cell(u, state[0])
    for prefix in "cell.", "cell":
        result = ctrnn.simulate(ctrnn.Map.from_torch(model, prefix=prefix), [0, 1], x0=state.ravel(), u=u)
        np.testing.assert_allclose(result.x[1], expected, atol=1e-6)
