import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.io
from numpy.testing import assert_allclose

import discrete
from discrete.cli import main
from tests.cli.running import run_command
from tests.identification.records import ROWS, valve

COLUMNS = ["--input", "valve (%)", "--output", "flow", "--time", "when"]
SMALL_MODEL = ["--input-delays", "0", "--states", "2", "--hidden", "4", "--epochs", "15"]


def build_log(seed):
    u, y = valve(seed)
    when = pd.date_range("2024-03-01", periods=ROWS, freq="30s").strftime("%Y-%m-%d %H:%M:%S")
    return pd.DataFrame({"when": when, "valve (%)": u, "note": "ok", "flow": y})


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fit")
    build_log(0).to_csv(directory / "train.csv", index=False)
    with pytest.raises(SystemExit, match="0"):
        main(
            ["fit", str(directory / "train.csv"), *COLUMNS, *SMALL_MODEL, "-o", str(directory / "model.npz")]
        )
    return directory / "model.npz"


@pytest.fixture
def run_lddn(capsys, tmp_path, monkeypatch):
    """Return a function that writes a table to data.csv and runs a command."""
    monkeypatch.chdir(tmp_path)

    def run_lddn(table, *arguments):
        table.to_csv("data.csv", index=False)
        return run_command(capsys, *arguments, main=main)

    return run_lddn


def test_help_does_not_import_jax():
    program = "import sys; sys.modules['jax'] = None; from discrete.cli import main; main(['fit', '--help'])"
    assert "--input" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_results_keep_timestamps_and_column_names(run_lddn, model_path):
    model, (u, y) = discrete.load(model_path), valve(1)
    for arguments, expected in (
        (["simulate"], model.simulate(u, y[:20])),
        (["predict", "--horizon", 3], model.predict(u, y, 3)),
    ):
        table = pd.read_csv(
            io.StringIO(run_lddn(build_log(1), *arguments, model_path, "data.csv", "--interval", 0.9)[1])
        )
        assert list(table) == ["when", "flow", "flow_low", "flow_high"]
        assert table.when.tolist() == build_log(1).when.tolist()
        assert_allclose(table.flow, expected, atol=1e-9)


def test_simulate_needs_no_measured_output(run_lddn, model_path):
    table = pd.read_csv(
        io.StringIO(run_lddn(build_log(1).drop(columns="flow"), "simulate", model_path, "data.csv")[1])
    )
    assert np.abs(table.flow - build_log(1).flow)[40:].max() < 0.1
    assert table.flow.notna().all()


def test_long_gap_splits_experiment(run_lddn, model_path):
    table = pd.read_csv(
        io.StringIO(run_lddn(build_log(1).drop(index=range(100, 250)), "predict", model_path, "data.csv")[1])
    )
    assert np.flatnonzero(table.flow.isna()).tolist() == [0, 1, 100, 101]


def test_forecast_fills_blank_rows(run_lddn, model_path):
    table = build_log(1)
    table.loc[ROWS - 5 :, "flow"] = np.nan
    result = pd.read_csv(io.StringIO(run_lddn(table, "forecast", model_path, "data.csv", "--steps", 5)[1]))
    assert result.when.tolist() == table.when[-5:].tolist()
    assert_allclose(result.flow, build_log(1).flow[-5:], atol=0.06)


@pytest.mark.parametrize(
    ("when", "date_format"),
    [
        (0.1 * np.arange(43), None),
        (pd.date_range(end="2024-03-01 00:01", periods=43, freq="30s"), "%Y-%m-%dT%H:%M:%S"),
        (pd.date_range(end="2024-03-01 00:01", periods=43, freq="30s"), "%H:%M:%S"),
        (pd.date_range(end="2024-03-02", periods=43), "%d/%m/%Y"),
        (pd.date_range(end="2024-03-02", periods=43), "%m/%d/%Y"),
        (pd.date_range(end="2024-03-02", periods=43), "%Y%m%d"),
        (pd.date_range(end="2024-03-31", periods=43, freq="ME"), "%d.%m.%Y"),
        (pd.date_range(end="2024-04-01", periods=43, freq="QS"), "%Y-%m"),
        (pd.date_range(end="2024-02-01", periods=43, freq="MS"), "%b-%y"),
        (
            pd.date_range(end="2024-03-31 09:00", periods=43, freq="h", tz="Europe/Berlin"),
            "%Y-%m-%d %H:%M %Z",
        ),
        (pd.date_range(end="2024-03-31", periods=43, freq="h"), "%Y-%m-%d %H:%M UTC+01:00"),
    ],
)
def test_forecast_extrapolates_timestamps(run_lddn, cycle, when, date_format):
    discrete.save(cycle[1], "series.npz")
    stamps = list(when.strftime(date_format)) if date_format else [f"{time:g}" for time in when]
    table = pd.DataFrame({"t": stamps[:41], "y": np.r_[cycle[0][:40], np.nan]})
    stdout = run_lddn(table, "forecast", "series.npz", "data.csv", "--time", "t", "--steps", 3)[1]
    assert pd.read_csv(io.StringIO(stdout), dtype=str).t.tolist() == stamps[40:]
    assert (
        run_lddn(table[::-1], "forecast", "series.npz", "data.csv", "--time", "t", "--steps", 3)[1] == stdout
    )


def test_forecast_omits_ambiguous_dates(run_lddn, cycle):
    discrete.save(cycle[1], "series.npz")
    table = pd.DataFrame({"t": [f"01/02/2024 {hour:02}:00" for hour in range(24)], "y": cycle[0][:24]})
    command = ["forecast", "series.npz", "data.csv", "--time", "t", "--steps", 1]
    _, stdout, stderr = run_lddn(table, *command)
    assert stdout.startswith("rows_ahead,y")
    assert "--dates" in stderr
    assert "01/03/2024 00:00" in run_lddn(table, *command, "--dates", "month-first")[1]


def test_rounded_timestamps_are_uniform_but_rate_change_is_irregular(run_lddn, cycle):
    discrete.save(cycle[1], "series.npz")
    rows, command = np.r_[:50, 55:100], ["predict", "series.npz", "data.csv", "--time", "t"]
    _, stdout, stderr = run_lddn(pd.DataFrame({"t": np.round(rows / 30, 2), "y": cycle[0][rows]}), *command)
    expected = cycle[1].predict(None, np.where(np.isin(range(100), rows), cycle[0][:100], np.nan))
    assert_allclose(pd.read_csv(io.StringIO(stdout)).y, expected[rows])
    assert stderr == "data.csv: 5 dropped row(s), first before line 52, are treated as missing values.\n"
    varying_rate = pd.DataFrame({"t": np.cumsum([1] * 50 + [1.15] * 45), "y": cycle[0][:95]})
    assert "irregular" in run_lddn(varying_rate, *command)[2]


@pytest.mark.slow
def test_excel_and_matlab_files_are_fitted_and_tested(run_lddn):
    build_log(0).to_excel("first.xlsx", index=False)
    scipy.io.savemat("second.mat", dict(zip(("valve", "flow"), valve(2), strict=True)))
    arguments = ["--input", "2", "--output", "flow", *SMALL_MODEL, "-o", "model.npz"]
    status, stdout, _ = run_lddn(
        build_log(1), "fit", "first.xlsx", *arguments, "--test", "data.csv", "--json"
    )
    assert status == 0
    assert json.loads(stdout)["rmse"][0] < 0.02
    stdout = run_lddn(build_log(1), "report", "model.npz", "second.mat", "--input", "valve", "--json")[1]
    assert json.loads(stdout)["rmse"][0] < 0.02
    assert run_lddn(build_log(1), "export", "model.npz", "-o", "plant.py")[0] == 0


def test_fit_accumulates_repeated_options_and_expands_single_delay(run_lddn):
    table = build_log(0).assign(other=valve(3)[0]).drop(index=[*range(60, 170), *range(171, 280)])
    options = ["--input", "other", "--input-delays", 2, "--output-delays", 2, "--hidden", 0]
    stderr = run_lddn(table, "fit", "data.csv", *COLUMNS, *options, "-o", "model.npz")[2]
    model = discrete.load("model.npz")
    assert model.input_names == ("valve (%)", "other")
    assert sorted(set(model.arrays["taps"][:, 1])) == [0, 1, 2]
    assert "1 row(s) are excluded" in stderr


def test_duplicate_output_column_is_reported(run_lddn, model_path):
    status, _, stderr = run_lddn(
        build_log(1).rename(columns={"note": "flow"}), "simulate", model_path, "data.csv"
    )
    assert status == 1
    assert "all named 'flow'" in stderr


def test_headerless_log_gives_headerless_results(run_lddn, model_path):
    build_log(1).to_csv("bare.csv", index=False, header=False)
    stdout = run_lddn(
        build_log(1), "simulate", model_path, "bare.csv", "--time", 1, "--input", 2, "--output", 4
    )[1]
    assert [line.split(",")[0] for line in stdout.splitlines()] == build_log(1).when.tolist()


def build_log_with_cell(column, row, value):
    table = build_log(0).astype(object)
    table.loc[row, column] = value
    return table


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            build_log(0).rename(columns={"flow": "rate"}),
            "no column 'flow': its columns are 'when', 'valve (%)'",
        ),
        (build_log_with_cell("flow", 10, "broken"), "12, column 'flow': 'broken' is not a number"),
        (pd.concat([build_log(0), build_log(1)]), "data.csv, line 382: the time stamp goes backwards"),
        (build_log(0).assign(when=build_log(0).when.str[:-3]), "data.csv, line 3: the time stamp repeats"),
        (build_log(0).assign(when=5), "data.csv: all time stamps are equal"),
        (build_log_with_cell("flow", slice(None), 3), "'flow' is constant"),
        (build_log(0)[:6], "too few rows"),
    ],
)
def test_invalid_log_gives_one_message_and_no_file(run_lddn, tmp_path, table, message):
    status, stdout, stderr = run_lddn(table, "fit", "data.csv", *COLUMNS, "-o", "model.npz")
    assert (status, stdout, stderr.count("\n")) == (1, "", 1)
    assert message in stderr
    assert not (tmp_path / "model.npz").exists()


def test_forecast_without_measurements_reports_cause(run_lddn, model_path):
    message = run_lddn(build_log(1).assign(flow=np.nan), "forecast", model_path, "data.csv", "--steps", 3)[2]
    assert "data.csv has 0 row(s) with a measured output" in message


def test_different_sample_time_is_rejected(run_lddn, model_path):
    message = run_lddn(build_log(1)[::2], "simulate", model_path, "data.csv")[2]
    assert "sampled every 60" in message
    assert "--resample 30" in message
    assert run_lddn(build_log(1)[::2], "simulate", model_path, "data.csv", "--resample", 30)[0] == 0


def test_second_file_after_test_option_is_rejected(capsys):
    status, _, message = run_command(
        capsys, "fit", "a.csv", "--output", "y", "--test", "b.csv", "c.csv", main=main
    )
    assert status == 2
    assert "c.csv would be used as training data" in message


@pytest.mark.filterwarnings("error::UserWarning")
def test_blank_row_between_timestamps_or_below_data_is_ignored(model_path, run_lddn):
    clean = run_lddn(build_log(1), "simulate", model_path, "data.csv")
    assert (
        run_lddn(build_log(1).reindex([0, 1, -1, *range(2, ROWS)]), "simulate", model_path, "data.csv")
        == clean
    )
    untimed = build_log(1).drop(columns="when")
    clean = run_lddn(untimed, "simulate", model_path, "data.csv")
    assert run_lddn(untimed.reindex(range(ROWS + 2)), "simulate", model_path, "data.csv") == clean


def test_xls_output_is_rejected_before_data_is_read(model_path, run_lddn):
    status, _, message = run_lddn(
        pd.DataFrame({"other": [1]}), "simulate", model_path, "data.csv", "-o", "out.xls"
    )
    assert status == 1
    assert "written as .xlsx" in message
