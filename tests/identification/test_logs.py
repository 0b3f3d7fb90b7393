"""Repair of faulty logs. The oracle is the clean log from which each was derived."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import discrete
from ctrnn.files.options import TableOptions
from discrete.cli import main
from discrete.cli.logs import read_log
from discrete.cli.options import RepairOptions
from tests.cli.running import run_command
from tests.identification.records import ROWS, valve

U, Y = valve(1)
CLEAN = pd.DataFrame({"t": np.arange(float(ROWS)), "u": U, "y": Y})
ROW = np.arange(ROWS)


def read_frame(directory, frame, **options):
    frame.to_csv(directory / "log.csv", index=False)
    return read_log(directory / "log.csv", TableOptions(), RepairOptions(**options), "u", "y", "t")


def replace_stamps(rows, stamps):
    frame = CLEAN.copy()
    frame.loc[rows, "t"] = stamps
    return frame


# The index of each frame is the row of the clean log.
FAULTY_LOGS = {
    "late stamp": (replace_stamps([50, 90], [50.4, 90.9]), "late or repeated"),
    "delay that persists": (CLEAN.assign(t=ROW + 0.5 * (ROW >= 150)), "late or repeated"),
    "repeated stamp": (replace_stamps([50, 90], [49, 91]), "late or repeated"),
    "stalled clock": (CLEAN.assign(t=ROW - (ROW >= 150)), "late or repeated"),
    "buffered rows": (replace_stamps(range(50, 60), 60 - 1e-3 * np.arange(10, 0, -1)), "late or repeated"),
    "wrong stamps": (replace_stamps([50, 90], [4e9, -1e9]), "2 wrong time stamp(s), first at line 52"),
    "duplicate rows": (CLEAN.iloc[np.sort(np.r_[ROW, 7, 200, 200])], "3 row(s) with a repeated time stamp"),
    "newest first": (CLEAN[::-1], "newest row comes first"),
    "swapped rows": (CLEAN.iloc[np.r_[:50, 52, 51, 50, 53:ROWS]], "2 row(s) out of order"),
    "shuffled rows": (CLEAN.sample(frac=1, random_state=0), "out of order"),
}


@pytest.fixture
def run_lddn(capsys, tmp_path, narx):
    discrete.save(narx, tmp_path / "model.npz")

    def run_lddn(command, frame, *options):
        frame.to_csv(tmp_path / "log.csv", index=False)
        paths = tmp_path / "model.npz", tmp_path / "log.csv"
        status, stdout, stderr = run_command(capsys, command, *paths, "--time", "t", *options, main=main)
        assert status == 0, stderr
        return stdout if command == "report" else pd.read_csv(io.StringIO(stdout)), stderr

    return run_lddn


@pytest.mark.parametrize("case", FAULTY_LOGS)
def test_repair_restores_the_clean_log(tmp_path, capsys, case):
    frame, message = FAULTY_LOGS[case]
    log = read_frame(tmp_path, frame)
    assert_array_equal(log.get_experiments(), [[U[:, None]], [Y[:, None]]])
    assert log.step == pytest.approx(1, rel=3e-3)
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("case", FAULTY_LOGS)
def test_results_match_the_rows_of_the_file(run_lddn, narx, case):
    frame = FAULTY_LOGS[case][0]
    for command, expected in (("simulate", narx.simulate(U, Y[:20])), ("predict", narx.predict(U, Y))):
        result = run_lddn(command, frame)[0]
        assert_allclose(result.t, frame.t)
        assert_allclose(result.y, expected[frame.index], atol=1e-12)


def test_fit_report_and_forecast_use_the_repaired_log(run_lddn, tmp_path, capsys):
    faulty = FAULTY_LOGS["late stamp"][0].assign(y=CLEAN.y.mask(ROW % 100 == 70, -127))[::-1]
    clean = CLEAN.assign(y=CLEAN.y.mask(ROW % 100 == 70))
    assert run_lddn("report", faulty, "--json")[0] == run_lddn("report", clean, "--json")[0]
    future = (frame.assign(y=frame.y.mask(frame.t > ROWS - 4)) for frame in (faulty, clean))
    pd.testing.assert_frame_equal(*(run_lddn("forecast", frame, "--steps", 3)[0] for frame in future))

    faulty.to_csv(tmp_path / "log.csv", index=False)
    options = ["--input", "u", "--output", "y", "--time", "t", "--hidden", 0, "--states", 2]
    stderr = run_command(
        capsys, "fit", tmp_path / "log.csv", *options, "-o", tmp_path / "fit.npz", main=main
    )[2]
    expected = discrete.fit(U, clean.y, hidden=0, states=2).simulate(U, Y[:20])
    assert_allclose(discrete.load(tmp_path / "fit.npz").simulate(U, Y[:20]), expected, atol=1e-9)
    assert len(stderr.splitlines()) == 4
    assert "'y' is -127 in 4 row(s), first at line 311: a fault code" in stderr


@given(st.integers(0, 10**6), st.sampled_from([0.02, 0.2, 0.6]), st.sampled_from([0, 0.04]), st.booleans())
def test_dropped_rows_become_nan_rows(tmp_path_factory, seed, fraction, jitter, is_reversed):
    random = np.random.default_rng(seed)
    is_kept = (random.random(ROWS) > fraction) | (ROW % (ROWS - 1) == 0)
    delays = random.uniform(-jitter, jitter, ROWS) + 0.4 * np.isin(ROW, random.choice(ROW[1:], 2))
    frame = CLEAN.assign(t=1.7e9 + 0.1 * (ROW + delays))[is_kept]
    log = read_frame(tmp_path_factory.mktemp("logs"), frame[::-1] if is_reversed else frame)
    assert_array_equal(np.hstack(log.grid[:2]), np.where(is_kept[:, None], np.c_[U, Y], np.nan))
    assert log.step == pytest.approx(0.1, rel=0.01)


def test_rows_with_one_column_each_are_merged(tmp_path):
    frame = pd.concat([CLEAN.drop(columns="y"), CLEAN.drop(columns="u")])
    assert_array_equal(np.hstack(read_frame(tmp_path, frame).grid[:2]), np.c_[U, Y])


@pytest.mark.parametrize("options", [{}, {"resample": 1.0}])
def test_distant_stamp_splits_the_log_without_filling_the_gap(tmp_path, capsys, options):
    log = read_frame(tmp_path, CLEAN.assign(t=ROW + 4e12 * (ROW >= 200)), **options)
    assert [len(y) for y in log.get_experiments()[1]] == [200, ROWS - 200]
    assert "split at 1 long gap(s), first before line 202" in capsys.readouterr().err


def test_resampling_holds_inputs_and_interpolates_outputs(tmp_path):
    frame = pd.DataFrame({"t": [0, 0.5, 2.25, 2.5, 4], "u": [1, 3, 7, np.nan, 0.1], "y": [0, 1, 8, 9, 3]})
    log = read_frame(tmp_path, frame, resample=1.0)
    assert log.grid.u.ravel().tolist() == [2, 3, 6, 7, 0.1]
    assert_array_equal(log.grid.y.ravel(), [0, np.nan, 7, np.nan, 3])


def test_irregular_log_gives_the_continuous_plant(tmp_path, capsys):
    random, time_constant = np.random.default_rng(0), 8
    times, u, y = random.uniform(0.3, 1.7, 500).cumsum(), np.repeat(random.uniform(-1, 1, 50), 10), [0.0]
    for gap, level in zip(np.diff(times), u, strict=False):
        y.append(2 * level + (y[-1] - 2 * level) * np.exp(-gap / time_constant))
    pd.DataFrame({"t": times, "u": u, "y": y}).to_csv(tmp_path / "log.csv", index=False)
    paths = tmp_path / "model.npz", tmp_path / "log.csv"
    options = ["--input", "u", "--output", "y", "--time", "t", "--hidden", 0, "--states", 1]
    assert "irregular" in run_command(capsys, "fit", paths[1], *options, "-o", paths[0], main=main)[2]

    model = discrete.load(paths[0])
    pole, step = np.exp(-model.sample_time / time_constant), 1.0 * (np.arange(80) >= 20)
    assert_allclose(
        model.simulate(step, np.zeros(20)), lfilter([0, 2 - 2 * pole], [1, -pole], step), atol=0.03
    )
    result = pd.read_csv(io.StringIO(run_command(capsys, "simulate", *paths, main=main)[1]))
    assert_allclose(result.t, times)
    assert np.sqrt(np.mean((result.y - y).to_numpy() ** 2)) < 0.015


def test_forecast_of_an_irregular_log_starts_at_its_last_row(tmp_path, capsys, cycle):
    discrete.save(cycle[1], tmp_path / "model.npz")
    times = np.random.default_rng(0).uniform(0.2, 0.8, 300).cumsum()
    pd.DataFrame({"t": times, "y": 100 + 5 * np.sin(0.4 * times)}).to_csv(tmp_path / "log.csv", index=False)
    arguments = [tmp_path / "model.npz", tmp_path / "log.csv", "--time", "t", "--resample", 1, "--steps", 3]
    result = pd.read_csv(io.StringIO(run_command(capsys, "forecast", *arguments, main=main)[1]))
    assert_allclose(result.t, times[-1] + np.arange(1, 4))
    assert_allclose(result.y, 100 + 5 * np.sin(0.4 * result.t), atol=0.15)


@pytest.mark.parametrize(
    ("step", "message"), [(1e-9, "limit is 20,000,000"), (0.0, "must be a positive step")]
)
def test_bad_resampling_step_is_rejected(tmp_path, step, message):
    with pytest.raises(ValueError, match=message):
        read_frame(tmp_path, CLEAN, resample=step)


def test_missing_option_names_numbers_and_texts(tmp_path, capsys):
    frame = CLEAN.astype(object)
    frame.loc[[5, 6, 7], "y"], frame.loc[[8, 9], "u"] = [0, "Bad", "-0.50"], [0, -0.5]
    log = read_frame(tmp_path, frame, missing=["-0.5,bad", "y=0"])
    assert [np.flatnonzero(np.isnan(values)).tolist() for values in log.grid[:2]] == [[9], [5, 6, 7]]
    assert len(capsys.readouterr().err.splitlines()) == 4


def test_input_logged_on_change_is_passed_on_or_resampled(tmp_path, capsys):
    u = np.repeat(U[::40], 38)
    frame = CLEAN.assign(u=np.where(ROW % 38, np.nan, u))
    assert_array_equal(read_frame(tmp_path, frame).grid.u.ravel(), frame.u)
    assert not capsys.readouterr().err  # the model holds the input and reports it
    assert_array_equal(read_frame(tmp_path, frame, resample=2.0).grid.u.ravel()[:190], u[::2])
    assert "'u' is missing in 370 row(s); its last value is held" in capsys.readouterr().err


def test_fault_codes_can_be_kept(run_lddn):
    result, stderr = run_lddn(
        "simulate", CLEAN.assign(y=CLEAN.y.mask(ROW % 9 == 5, -127)), "--no-fault-codes"
    )
    assert (result.y[5], stderr) == (-127, "")
