import numpy as np
import pytest

import ctrnn
from tests.cli.running import run_command

# Exclusive or, with columns far from unit scale and one constant column.
U, Y = np.array([[0, 1000, 7], [0, 3000, 7], [0.01, 1000, 7], [0.01, 3000, 7]]), np.array([50, 90, 90, 50])
CLEAN_TABLE = "a,b,k,c\n0,1000,7,50\n0,3000,7,90\n0.01,1000,7,90\n0.01,3000,7,50\n"


@pytest.fixture
def run_train(capsys, tmp_path):
    def run_train(text, *options, inputs="a,b,k", outputs="c", destination="net.npz"):
        (tmp_path / "pairs.csv").write_text(text, encoding="utf-8")
        columns = ["--input", inputs, "--output", outputs]
        return run_command(
            capsys, "train", tmp_path / "pairs.csv", *columns, "-o", tmp_path / destination, *options
        )

    return run_train


def test_saved_network_uses_the_units_of_the_table(run_train, tmp_path):
    status, stdout, _ = run_train(CLEAN_TABLE)
    errors = ctrnn.relax(ctrnn.load(tmp_path / "net.npz"), u=U).output[:, 0] - Y
    assert status == 0
    assert np.abs(errors).max() < 0.1
    assert float(stdout.splitlines()[-1].split()[1]) == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)


def test_spreadsheet_export_gives_the_same_network(run_train, tmp_path):
    exported = (
        "\ufeffRig 4\n\n;C;K;B;A;\n0;50;7;1000;0;\n1;90;7;3000;0;\n\n2;90;7;1000;0,01;\n3;50;7;3000;0,01;\n"
    )
    run_train(CLEAN_TABLE, "--epochs", 5, "--symmetric")
    run_train(exported, "--epochs", 5, "--symmetric", destination="other.npz")
    clean, other = ctrnn.load(tmp_path / "net.npz"), ctrnn.load(tmp_path / "other.npz")
    np.testing.assert_equal(vars(other), vars(clean))
    np.testing.assert_array_equal(clean.weights, clean.weights.T)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN_TABLE, {"inputs": "a,z"}, "no column 'z': its columns are 'a', 'b', 'k', 'c'"),
        (CLEAN_TABLE, {"inputs": "a,C"}, "'c' is given as both"),
        (CLEAN_TABLE, {"destination": "pairs.csv"}, "would overwrite"),
        (CLEAN_TABLE.replace("7,90", "7,", 1), {}, "line 3, column 'c': the value is missing"),
    ],
)
def test_invalid_input_is_reported_and_nothing_is_written(run_train, tmp_path, text, options, message):
    status, stdout, stderr = run_train(text, **options)
    assert (status, stdout, stderr.count("\n")) == (1, "", 1)
    assert message in stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


@pytest.mark.slow
def test_long_table_is_trained_in_minibatches(run_train, tmp_path):
    u = np.random.default_rng(0).uniform(-1, 1, (3200, 2))
    y = 5 + u.prod(axis=1)
    rows = "".join(f"{a},{b},{c}\n" for (a, b), c in zip(u[:3000], y, strict=False))
    assert run_train(rows, "--activation", "logistic", inputs="1,2", outputs="3")[0] == 0
    test_outputs = ctrnn.relax(ctrnn.load(tmp_path / "net.npz"), u=u[3000:]).output[:, 0]
    assert np.std(test_outputs - y[3000:]) < 0.1 * y.std()


def write_trial(path, seed, row_count):
    """Write the response of a first-order lag to steps, sampled at irregular times. Return t, u and y."""
    generator = np.random.default_rng(seed)
    times = 1000 + np.cumsum(generator.uniform(20, 40, row_count))
    u, y = generator.uniform(300, 500, row_count).repeat(4)[:row_count], [4.0]
    for duration, value in zip(np.diff(times), u, strict=False):
        y.append(value / 100 + (y[-1] - value / 100) * np.exp(-duration / 120))
    cells = [f"{value}" if index != 5 else "" for index, value in enumerate(y)]
    path.write_text("t,u,y\n" + "".join(f"{t},{a},{b}\n" for t, a, b in zip(times, u, cells, strict=True)))
    return times, u, np.array(y)


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--rate", 0.05]])
def test_trials_of_unequal_length_train_a_network_in_the_units_of_the_tables(capsys, tmp_path, options):
    paths = [tmp_path / f"trial-{index}.csv" for index in range(4)]
    trials = [write_trial(path, index, 30 + 5 * index) for index, path in enumerate(paths)]
    options = ["--time", "t", "--input", "u", "--output", "y", "--epochs", 300, *options]
    assert run_command(capsys, "train", *paths[:3], *options, "-o", tmp_path / "net.npz")[0] == 0
    times, u, y = trials[3]
    output = ctrnn.simulate(ctrnn.load(tmp_path / "net.npz"), times, u=ctrnn.Signal(times, u)).output[:, 0]
    assert np.sqrt(np.mean((output - y)[1:] ** 2)) < 0.15 * y.std()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t,a,c\n0,1,1\n2,1,1\n2,1,1\n", "line 4: --time must increase, but 2 follows 2"),
        ("t,a,c\n0,1,1\n", "a trial needs at least 2 rows"),
        ("t,a,c\n0,1,1\n1,1,\n", "column 'c' has no value after the first row"),
    ],
)
def test_invalid_trial_is_reported(run_train, text, message):
    status, _, stderr = run_train(text, "--time", "t", inputs="a")
    assert status == 1
    assert message in stderr
