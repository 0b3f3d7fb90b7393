"""Reading PyTorch weights, and the options of `ctrnn analyze` that select a discrete-time system."""

import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import ctrnn
from ctrnn.cli.systems import NetworkOptions, TorchOptions, read_system
from ctrnn.files.options import TableOptions
from ctrnn.files.state_dicts import read_torch_module
from tests.cli.running import run_command
from tests.processes import run_process


def draw_state_dict(gate_count, prefix="", dtype=np.float32):
    """Return one layer of 2 units with 1 input."""
    rng, row_count = np.random.default_rng(0), 2 * gate_count
    shapes = {
        "weight_ih": (row_count, 1),
        "weight_hh": (row_count, 2),
        "bias_ih": row_count,
        "bias_hh": row_count,
    }
    return {f"{prefix}{name}_l0": rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()}


def read_file(name, dt=None, variable=None, **torch_options):
    options = NetworkOptions(), TorchOptions(**torch_options), TableOptions(variable=variable)
    return read_system(Path(name), *options, dt)


def compute_next_state(system, x, u):
    return np.asarray(system.function(jnp.array(x), jnp.array(u), system.parameters))


@pytest.fixture(autouse=True)
def _write_sample_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file(draw_state_dict(3, "rnn."), "gru.safetensors")
    save_file({"fc.weight": np.eye(2)}, "linear.safetensors")
    save_file(draw_state_dict(1) | {"weight_hh_l0_reverse": np.eye(2)}, "bidirectional.safetensors")
    Path("truncated.safetensors").write_bytes(Path("gru.safetensors").read_bytes()[:-9])
    np.savez("two.npz", **draw_state_dict(1, "encoder."), **draw_state_dict(4, "decoder.lstm."))
    np.savez("incomplete.npz", weight_hh_l0=np.eye(2))
    np.savez("pickled.npz", weight_hh_l0=np.array([{}]))
    Path("w.csv").write_text("0.5,-1\n2,0.25\n")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("a.npz", np.float32),
        ("a.npz", np.float16),
        ("a.safetensors", np.float16),
        ("a.SAFETENSORS", jnp.bfloat16),
    ],
)
def test_only_recurrent_module_is_read_exactly(name, dtype):
    arrays = draw_state_dict(3, "model.rnn.", dtype) | {"model.fc.weight": np.ones((5, 2), dtype)}
    np.savez(name, **arrays) if name.endswith("npz") else save_file(arrays, name)
    system = read_file(name, dt=0.25)
    expected = {key: array.astype(np.float64) for key, array in draw_state_dict(3, dtype=dtype).items()}
    np.testing.assert_equal(dict(system.parameters), expected)
    assert (system.size, system.input_size, system.dt) == (2, 1, 0.25)


def test_prefix_and_nonlinearity_select_the_module():
    assert read_file("two.npz", prefix="decoder.lstm").size == 4
    weight_ih, weight_hh, bias_ih, bias_hh = draw_state_dict(1).values()
    drive = weight_ih @ [1.0] + weight_hh @ [0.5, -2.0] + bias_ih + bias_hh
    relu = read_file("two.npz", prefix="encoder.", nonlinearity="relu")
    np.testing.assert_allclose(compute_next_state(relu, [0.5, -2.0], [1.0]), drive.clip(0), atol=1e-6)
    with pytest.warns(UserWarning, match="tanh is assumed"):
        tanh = read_file("two.npz", prefix="encoder.")
    np.testing.assert_allclose(compute_next_state(tanh, [0.5, -2.0], [1.0]), np.tanh(drive), atol=1e-6)


def test_variable_option_reads_one_tensor_as_a_weight_matrix():
    assert isinstance(read_file("incomplete.npz", variable="weight_hh_l0"), ctrnn.Network)


def test_dt_converts_a_network_to_euler_steps():
    x = np.array([0.5, -2.0])
    expected = x + 0.2 * (np.tanh([[0.5, -1], [2, 0.25]] @ x) - x)
    np.testing.assert_allclose(compute_next_state(read_file("w.csv", dt=0.2), x, [0.0, 0.0]), expected, 1e-6)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("analyze two.npz", "several recurrent modules; pass --prefix 'decoder.lstm.' or 'encoder.'"),
        ("analyze gru.safetensors --prefix gru", "no recurrent module with prefix 'gru'"),
        ("analyze linear.safetensors", "holds no PyTorch RNN"),
        ("analyze bidirectional.safetensors", "bidirectional ("),
        ("analyze truncated.safetensors", "cannot be read as a .safetensors file"),
        ("analyze incomplete.npz", "missing weight_ih_l0"),
        ("analyze pickled.npz", "pickled objects"),
        ("analyze gru.safetensors --nonlinearity tanh", "applies only to a plain RNN"),
        ("analyze two.npz --prefix encoder --nonlinearity gelu", "must be one of 'tanh', 'relu'"),
        ("analyze gru.safetensors --tau 2", "--tau does not apply"),
        ("analyze gru.safetensors --transpose", "--transpose does not apply"),
        ("analyze gru.safetensors --skip-rows 0", "--skip-rows does not apply"),
        ("analyze gru.safetensors --dt 0", "--dt must be greater than 0"),
        ("analyze w.csv --dt nan", "--dt must be finite"),
        ("analyze w.csv --prefix rnn", "--prefix does not apply"),
        ("analyze w.csv --nonlinearity relu", "--nonlinearity does not apply"),
        ("compare gru.safetensors", "needs a continuous-time network"),
    ],
)
def test_invalid_file_or_option_gives_one_message(capsys, command, message):
    status, stdout, stderr = run_command(capsys, *command.split())
    assert (status, stdout, stderr.count("\n")) == (1, "", 1)
    assert message in stderr


def test_dt_is_rejected_for_a_memory():
    with pytest.raises(ValueError, match=r"--dt does not apply.*memory"):
        read_file(Path(__file__).parents[1] / "memory" / "memory-1.npz", dt=0.1)


@pytest.mark.parametrize("name", ["model.pt", "model.PTH"])
def test_pickle_is_rejected_without_being_loaded(capsys, name):
    Path(name).write_bytes(b"cos\nmkdir\n(Vexecuted\ntR.")  # unpickling calls os.mkdir("executed")
    status, _, stderr = run_command(capsys, "analyze", name)
    assert status == 1
    assert stderr.endswith(f"{name} model.safetensors\n")
    assert not Path("executed").exists()


@pytest.mark.slow
def test_suggested_conversion_reproduces_pytorch(capsys, tmp_path):
    import torch

    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"rnn": torch.nn.GRU(1, 2), "readout": torch.nn.Linear(2, 1)}).bfloat16()
    torch.save(model.state_dict(), "my model.pt")
    conversion = run_command(capsys, "analyze", "my model.pt")[2].splitlines()[-1]
    run_process(tmp_path, "bash", "-c", conversion.replace("python", sys.executable, 1))
    expected = model.float()["rnn"](torch.tensor([[1.0]]), torch.tensor([[0.5, -0.25]]))[1][0].detach()
    system = read_torch_module(Path("my model.safetensors"))
    np.testing.assert_allclose(compute_next_state(system, [0.5, -0.25], [1.0]), expected, atol=1e-6)
