import json

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file
from scipy.io import savemat

import ctrnn
from tests.analysis.networks import build_oscillator, build_switches
from tests.cli.running import run_command

WEIGHTS = np.array([[0.5, -1.25], [0.25, -2.0]])
WRITERS = {
    "w.csv": lambda path: np.savetxt(path, WEIGHTS, delimiter=","),
    "labelled.csv": lambda path: pd.DataFrame(WEIGHTS, ["a", "b"], ["a", "b"]).to_csv(path),
    "w.dat": lambda path: np.savetxt(path, WEIGHTS),
    "w.npy": lambda path: np.save(path, WEIGHTS),
    "w.npz": lambda path: np.savez(path, W=WEIGHTS),
    "w.mat": lambda path: savemat(path, {"W": WEIGHTS}),
    "w.xlsx": lambda path: pd.DataFrame(WEIGHTS).to_excel(path, header=False, index=False),
}


def run_analyze_json(capsys, *arguments):
    status, stdout, stderr = run_command(capsys, "analyze", *arguments, "--json")
    assert not status, stderr
    return json.loads(stdout)


@pytest.mark.parametrize("name", WRITERS)
def test_analyze_reads_a_matrix_in_every_format(name, tmp_path, capsys):
    WRITERS[name](tmp_path / name)
    (point,) = run_analyze_json(capsys, tmp_path / name, "--activation", "linear", "--bias", "1,2")[
        "equilibria"
    ]
    np.testing.assert_allclose(point["x"], np.linalg.solve(np.eye(2) - WEIGHTS, [1, 2]))


def test_analyze_transposes_and_reads_a_bias_file(tmp_path, capsys):
    np.savetxt(tmp_path / "w.txt", build_oscillator().weights.T)
    np.savetxt(tmp_path / "b.txt", build_oscillator().bias)
    options = ["--bias", tmp_path / "b.txt", "--activation", "logistic", "--tau", "2", "--transpose"]
    result = run_analyze_json(capsys, tmp_path / "w.txt", *options, "-o", tmp_path / "report.html")
    assert result["basins"][0]["period"] == pytest.approx(2 * 28.999908)
    assert "does not settle" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_analyze_varies_a_parameter_of_a_saved_network(tmp_path, capsys):
    ctrnn.save(build_oscillator(), tmp_path / "net.npz")
    stdout = run_command(
        capsys, "analyze", tmp_path / "net.npz", "--parameter", "weights[0,0]", "--span=4.4,4.6"
    )[1]
    assert stdout.startswith("The network does not settle")
    assert "Bifurcations in weights[0,0]: none" in stdout


def test_analyze_reads_one_input_pattern_per_row(tmp_path, capsys):
    inputs = np.array([[1, 0], [0, 1], [2, -3]])
    np.save(tmp_path / "w.npy", WEIGHTS)
    np.savetxt(tmp_path / "u.csv", inputs, delimiter=",")
    result = run_analyze_json(capsys, tmp_path / "w.npy", "--activation", "linear", "--u", tmp_path / "u.csv")
    states = [pattern["equilibrium"]["x"] for pattern in result["patterns"]]
    np.testing.assert_allclose(states @ (np.eye(2) - WEIGHTS).T, inputs, atol=1e-7)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--parameter", "bias[7]"], "not an entry of bias"),
        (["--parameter", "tau[0]", "--span=-1,1"], "tau must be positive"),
        (["--span", "0,1"], "span needs a parameter"),
        (["--bias", "1,2,3"], "bias must be"),
        (["--activation", "sigmoid"], "logistic"),
        (["--effort", "0"], "effort"),
        (["-o", "report.pdf"], ".html or .json"),
    ],
)
def test_invalid_option_gives_one_message(options, cause, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ctrnn.save(build_switches(), "net.npz")
    status, stdout, stderr = run_command(capsys, "analyze", "net.npz", *options)
    assert (status, stdout, stderr.count("\n")) == (1, "", 1)
    assert cause in stderr


@pytest.mark.parametrize(("option", "text"), [("--bias", ",bias\nI,-1\nE,2\n"), ("--u", "i,e\n-1,2\n")])
def test_labelled_values_are_matched_to_the_matrix(tmp_path, capsys, option, text):
    (tmp_path / "w.csv").write_text(",E,I\nE,0,0\nI,0,0\n")
    (tmp_path / "values.csv").write_text(text)
    result = run_analyze_json(
        capsys, tmp_path / "w.csv", option, tmp_path / "values.csv", "--activation", "linear"
    )
    assert result["equilibria"][0]["x"] == [2, -1]


def test_labelled_values_are_matched_to_a_saved_network(tmp_path, capsys):
    weights = pd.DataFrame(np.zeros((2, 2)), ["E", "I"], ["E", "I"])
    ctrnn.save(ctrnn.Network(weights, activation="linear", inputs=[1, 0]), tmp_path / "net.npz")
    (tmp_path / "bias.csv").write_text(",bias\nI,-1\nE,2\n")
    (tmp_path / "u.csv").write_text("e,i\n10,20\n")
    options = ["--bias", tmp_path / "bias.csv", "--u", tmp_path / "u.csv"]
    assert run_analyze_json(capsys, tmp_path / "net.npz", *options)["equilibria"][0]["x"] == [12, 19]


@pytest.mark.slow
def test_analyze_finds_the_fixed_points_of_a_torch_module(tmp_path, capsys):
    tensors = {"rnn.weight_ih_l0": np.ones((1, 1)), "rnn.weight_hh_l0": np.full((1, 1), 2.0)}
    save_file(tensors | {"readout.weight": np.ones((3, 1))}, tmp_path / "rnn.safetensors")
    result = run_analyze_json(capsys, tmp_path / "rnn.safetensors", "--nonlinearity", "tanh", "--dt", 0.1)
    root = 0.9575040241  # of x = tanh(2 x)
    assert sorted(point["x"][0] for point in result["equilibria"]) == pytest.approx(
        [-root, 0, root], abs=1e-7
    )
