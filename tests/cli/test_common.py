import os
import subprocess
import sys

import numpy as np
import pytest

import ctrnn
from ctrnn.cli import common
from ctrnn.cli.systems import NetworkOptions, read_network
from ctrnn.files.options import TableOptions
from tests.cli.running import run_command

IMPORT_CHECK_PROGRAM = """
import sys
import ctrnn.cli, discrete.cli
programs = {ctrnn.cli.main: "store recall train analyze compare", discrete.cli.main: "fit simulate predict"}
for main, commands in programs.items():
    for command in [[], *([name] for name in commands.split())]:
        for option, expected in [("--help", 0), ("--mistyped", 2)]:
            try:
                main([*command, option])
            except SystemExit as exit_request:
                assert exit_request.code == expected, (command, option)
print("loaded:", sorted({"jax", "numpy", "scipy", "pandas", "matplotlib"} & set(sys.modules)))
"""


def run_python(program, *arguments, **environment):
    base_environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(
        command, env=base_environment | environment, capture_output=True, text=True, check=True
    ).stdout


def test_help_and_unknown_options_import_no_numerical_library():
    assert run_python(IMPORT_CHECK_PROGRAM).splitlines()[-1] == "loaded: []"


def test_compilation_cache_is_enabled_only_by_commands(tmp_path):
    program = """
import sys
from ctrnn.cli import common
def work():
    import ctrnn.systems.network, jax
    jax.jit(abs)(-1.0)
common.run_program("test", "", {"work": work}, ["work"]) if sys.argv[1] == "command" else work()
"""
    run_python(program, "library", XDG_CACHE_HOME=str(tmp_path))
    assert not list(tmp_path.iterdir())
    run_python(program, "command", XDG_CACHE_HOME=str(tmp_path))
    assert list((tmp_path / "almeida").iterdir())


def build_failing_program(error):
    def fail():
        raise error

    return lambda arguments: common.run_program("test", "", {"fail": fail}, arguments)


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (ValueError("bad [red]name\x1b[2J"), 1, "test: error: bad [red]name\\x1b[2J\n"),
        (ctrnn.ConvergenceError("not converged"), 1, "test: error: not converged\n"),
        (PermissionError(13, "Permission denied", "a.csv"), 1, "test: error: a.csv: Permission denied\n"),
        (KeyboardInterrupt(), 130, "test: interrupted\n"),
    ],
)
def test_user_error_gives_one_message(capsys, error, status, message):
    assert run_command(capsys, "fail", main=build_failing_program(error)) == (status, "", message)


def test_internal_error_is_not_reported_as_user_error():
    with pytest.raises(RuntimeError, match="bug"):
        build_failing_program(RuntimeError("bug"))(["fail"])


def test_check_paths_rejects_invalid_outputs(tmp_path):
    data = tmp_path / "data.csv"
    data.write_text("1")
    os.link(data, tmp_path / "linked.csv")
    for outputs in [[data], [tmp_path / "linked.csv"], [tmp_path / "new.csv", tmp_path / "." / "new.csv"]]:
        with pytest.raises(ValueError, match="would overwrite"):
            common.validate_paths([data], outputs)
    with pytest.raises(ValueError, match="no directory"):
        common.validate_paths([data], [tmp_path / "absent" / "new.csv"])
    with pytest.raises(ValueError, match=r"\.html or \.json"):
        common.validate_paths([data], report=tmp_path / "report.pdf")
    with pytest.raises(ValueError, match=r"written as \.xlsx"):
        common.validate_paths([data], table=tmp_path / "result.XLS")


def test_read_network_applies_options(tmp_path):
    (tmp_path / "w.txt").write_text("1 2\n3 4\n")
    (tmp_path / "bias.csv").write_text("bias\n0,5\n-1\n")
    options = NetworkOptions(str(tmp_path / "bias.csv"), "0.1,2", "relu", "activation", transpose=True)
    net = read_network(tmp_path / "w.txt", options, TableOptions())
    np.testing.assert_equal([*net.weights, net.bias, net.tau], [[1, 3], [2, 4], [0.5, -1], [0.1, 2]])
    assert (net.activation, net.form) == ("relu", "activation")

    ctrnn.save(net, tmp_path / "saved")
    changed = read_network(tmp_path / "saved", NetworkOptions(tau="3"), TableOptions())
    np.testing.assert_equal([*changed.weights, changed.tau], [*net.weights, [3, 3]])


def test_read_network_orders_labelled_columns_like_rows(tmp_path):
    (tmp_path / "pivot.csv").write_text(",I,E\nE,1,4.5\nI,3,-1\n")
    net = read_network(tmp_path / "pivot.csv", NetworkOptions(), TableOptions())
    assert net.weights.tolist() == [[4.5, 1], [-1, 3]]


def test_read_network_uses_or_reports_stored_vectors(tmp_path):
    np.savez(path := tmp_path / "net.npz", W=np.eye(2), b=[1, 2], tau=3)
    with pytest.warns(UserWarning, match="ignored variables in .*: b. .*--bias"):
        assert read_network(path, NetworkOptions(), TableOptions()).tau.tolist() == [3, 3]
    net = read_network(path, NetworkOptions(bias=f"{path}:b"), TableOptions())
    assert (net.bias.tolist(), net.tau.tolist()) == ([1, 2], [3, 3])
