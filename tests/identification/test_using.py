import dataclasses
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import discrete
from discrete.identification.calibration import compute_allowance
from discrete.identification.runtime import combine_members
from tests.identification.records import ROWS, SMALL, lag, rmse, valve

U, Y = valve(1)


@pytest.fixture(params=["model", "narx"])
def parametrized_model(request):
    return request.getfixturevalue(request.param)


def test_simulate_is_aligned_and_begins_with_y0(parametrized_model):
    run = parametrized_model.simulate(U, Y[: parametrized_model.lag])
    assert run.shape == Y.shape
    assert np.array_equal(run[: parametrized_model.lag], Y[: parametrized_model.lag])
    assert rmse(run, Y) < 0.2 * min(rmse(np.roll(run, shift), Y) for shift in (-1, 1))


def test_simulate_combines_member_networks(parametrized_model):
    scaling = parametrized_model.scaling
    scaled = (U - scaling["u_mean"]) / scaling["u_scale"]
    runs = [discrete.simulate(network, scaled).outputs for network in parametrized_model.networks]
    combined = combine_members(parametrized_model.arrays, np.reshape(runs, (len(runs), -1, 1)))[:, 0]
    expected = combined * scaling["y_scale"] + scaling["y_mean"]
    assert_allclose(parametrized_model.simulate(U, Y[:20])[200:], expected[200:], atol=1e-6)


def test_simulate_estimates_initial_state_during_transient(model):
    assert rmse(model.simulate(U[101:140], Y[101:111]), Y[101:140], 10) < 0.025


@given(row=st.integers(10, 90), horizon=st.integers(1, 9))
def test_predict_is_causal(model, row, horizon):
    u, y = U[:100].copy(), Y[:100].copy()
    before = model.predict(u, y, horizon)
    y[row:] += 1
    u[row + horizon + 1 :] += 1
    after = model.predict(u, y, horizon)
    assert_allclose(after[: row + horizon], before[: row + horizon], atol=1e-12)
    assert after[row + horizon] != before[row + horizon]
    assert np.isnan(before).sum() == model.lag + horizon - 1


def test_simulate_forecast_predict_and_step_agree(parametrized_model):
    free_run = parametrized_model.simulate(U, Y[:30])
    assert_allclose(parametrized_model.forecast(Y[:30], ROWS - 30, U), free_run[30:], atol=1e-9)
    assert_allclose(parametrized_model.predict(U, Y, 5)[34], free_run[34], atol=1e-9)
    free_running, corrected = (parametrized_model.start(U[:30], Y[:30]) for _ in range(2))
    assert_allclose([free_running.step(u) for u in U[30:]], free_run[30:], atol=1e-9)
    stepped = [corrected.step(u, y) for u, y in zip(U[30:], Y[30:], strict=True)]
    assert_allclose(stepped, parametrized_model.predict(U, Y)[30:], atol=1e-9)


def test_predict_corrects_process_disturbance():
    def create_record(seed):
        u, y = valve(seed)
        return u, y + lag(0.1 * np.random.default_rng(seed).normal(size=ROWS))

    model, (u, y) = (
        discrete.fit(*create_record(0), input_delays=[0], states=2, hidden=4, epochs=15),
        create_record(1),
    )
    assert rmse(model.predict(u, y), y) < 0.7 * rmse(model.simulate(u, y[:20]), y)


def test_predict_improves_on_free_run_of_overfitted_model():
    def create_record(seed, rows):
        u, y = valve(seed, rows)
        return u, y + lfilter([0.03], [1, -0.98], np.random.default_rng(seed).normal(size=rows))

    model, (u, y) = discrete.fit(*create_record(2, 60), **SMALL), create_record(1, ROWS)
    assert rmse(model.predict(u, y), y) < 0.8 * rmse(model.simulate(u, y[:20]), y)


def test_model_rejects_swapped_arguments_and_misaligned_indexes(model):
    table = pd.DataFrame({"u": U, "y": Y})
    for swapped in ((table.y, table.u[:20]), (table[["y"]], table[["u"]][:20])):
        with pytest.raises(ValueError, match="swapped"):
            model.simulate(*swapped)
    with pytest.raises(ValueError, match="same label on different rows"):
        model.predict(table.u.drop(5), table.y.drop(300))
    assert_allclose(model.predict(table.u[:99], table.y[1:100]), model.predict(U[:99], Y[1:100]))


def test_predict_treats_long_gap_as_separate_experiments(model):
    u = U[:120].copy()
    u[50:61] = np.nan
    segments = model.predict([U[:50], U[61:120]], [Y[:50], Y[61:120]])
    assert_allclose(model.predict(u, Y[:120]), np.r_[segments[0], u[50:61], segments[1]])


@pytest.mark.parametrize("horizon", [None, 1, 10])
@pytest.mark.parametrize("level", [0.5, 0.95])
def test_interval_coverage_matches_level_on_new_data(model, horizon, level):
    u, y = valve(5, 3000)
    low, high = model.interval(
        model.predict(u, y, horizon) if horizon else model.simulate(u, y[:20]), horizon, level=level
    )
    assert np.mean(((low <= y) & (y <= high))[50:]) == pytest.approx(level, abs=0.1 if level < 0.9 else 0.04)


def test_interval_factor_grows_for_few_or_correlated_errors():
    white = np.random.default_rng(0).normal(size=40_000)
    assert compute_allowance(white) < 1.01 < 1.1 < compute_allowance(white[:200]) < 1.15
    # Each value held for 20 rows leaves one independent row in 20.
    assert compute_allowance(np.repeat(white[:2000], 20)) - 1 == pytest.approx(1.5 / 2000**0.5, rel=0.15)
    assert compute_allowance(np.zeros(9)) == compute_allowance(np.full(9, np.nan)) == 1


def test_model_matches_columns_by_name(tmp_path):
    table = pd.DataFrame({"a": U, "b": np.roll(U, 50), "y": Y + lag(np.roll(U, 50))})
    signals = {name: table[name].to_numpy() for name in "ab"}
    model = discrete.fit(signals, table.y, input_delays=[0], states=2, hidden=0)
    discrete.export(model, tmp_path / "plant.py")
    exported = SimpleNamespace(**runpy.run_path(tmp_path / "plant.py"))
    expected, reordered = model.predict(table[["a", "b"]].to_numpy(), table.y), table[["y", "b", "a"]]
    assert_allclose(model.predict({"b": [table.b], "a": [table.a]}, [table.y])[0], expected)
    for implementation in (model, exported):
        assert_allclose(implementation.predict(reordered, table.y), expected, atol=1e-9)
        assert_allclose(
            implementation.predict(reordered.rename(columns=str.upper)[["B", "A"]], table.y),
            expected,
            atol=1e-9,
        )
        for row in (reordered.iloc[30], reordered.iloc[30].to_dict()):
            assert implementation.start(reordered[:30], reordered[:30]).step(row) == pytest.approx(
                expected[30]
            )
        with pytest.raises(ValueError, match="expected the columns"):
            implementation.predict(table[["b", "y"]], table.y)


def test_exported_model_fills_gaps_like_model(parametrized_model, tmp_path):
    discrete.export(parametrized_model, tmp_path / "plant.py")
    exported, u, y = runpy.run_path(tmp_path / "plant.py"), U[:90].copy(), Y[:90].copy()
    y[7] = np.nan
    assert_allclose(exported["simulate"](u, y[:20]), parametrized_model.simulate(u, y[:20]), atol=1e-9)
    u[[5, 30, 31]] = np.nan
    with pytest.warns(UserWarning, match="held"):
        assert_allclose(exported["simulate"](u, y[:20]), parametrized_model.simulate(u, y[:20]), atol=1e-9)
    u[40:55] = np.nan
    with pytest.warns(UserWarning, match="held"):
        assert_allclose(exported["predict"](u, y, 3), parametrized_model.predict(u, y, 3), atol=1e-9)


def test_loaded_model_matches_saved_model(parametrized_model, tmp_path):
    discrete.save(parametrized_model, tmp_path / "model.npz")
    loaded = discrete.load(tmp_path / "model.npz")
    assert repr(loaded) == repr(parametrized_model)
    assert np.array_equal(loaded.simulate(U, Y[:20]), parametrized_model.simulate(U, Y[:20]))
    assert np.array_equal(
        loaded.linear.predict(U, Y, 3), parametrized_model.linear.predict(U, Y, 3), equal_nan=True
    )
    assert np.array_equal(loaded.interval(Y, 3), parametrized_model.interval(Y, 3))


def test_load_reads_format_version_1():
    model = discrete.load(Path(__file__).with_name("model-1.npz"))
    assert_allclose(model.simulate(U, Y[:20])[[20, 200]], [-0.8430190578, 1.0783402566], rtol=1e-7)
    assert_allclose(model.predict(U, Y, 3)[200], 1.0768784509, rtol=1e-7)
    assert_allclose(model.forecast(Y[:200], 5, U[:205])[-1], 1.0025794439, rtol=1e-7)
    # Its intervals keep one width, also far outside the training range and late in a run.
    assert_allclose(np.ptp(model.interval(np.array([0, 9]), 3, u=[0, 9]), axis=0), 0.04032557, rtol=1e-6)
    assert_allclose(np.ptp(model.interval(np.zeros(500)), axis=0), 0.040389244, rtol=1e-7)


def test_load_reads_format_version_2():
    model = discrete.load(Path(__file__).with_name("model-2.npz"))
    assert_allclose(model.simulate(U, Y[:20])[200], 1.0809999251, rtol=1e-7)
    assert_allclose(model.predict(U, Y, 3)[200], 1.0811814096, rtol=1e-7)
    widths = np.ptp(model.interval(np.array([0, 9]), 3, u=[0, 9]), axis=0)
    assert_allclose(widths, [0.047362326, 9.780186287], rtol=1e-6)


def test_load_reads_format_version_3():
    model = discrete.load(Path(__file__).with_name("model-3.npz"))
    assert_allclose(model.simulate(U, Y[:20])[200], 1.0781974507, rtol=1e-7)
    assert_allclose(model.predict(U, Y, 3)[200], 1.0784061680, rtol=1e-7)


def test_exported_model_imports_only_numpy(parametrized_model, tmp_path):
    discrete.export(parametrized_model, tmp_path / "plant.py")
    np.save(tmp_path / "record.npy", [U, Y])
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['jax', 'scipy', 'ctrnn', 'discrete']))\n"
        "import numpy as np, plant; u, y = np.load('record.npy')\n"
        "np.save('runs.npy', [plant.simulate(u, y[:20]), plant.predict(u, y, 4)])"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    expected = [parametrized_model.simulate(U, Y[:20]), parametrized_model.predict(U, Y, 4)]
    assert_allclose(np.load(tmp_path / "runs.npy"), expected, atol=1e-9)


def test_exported_series_forecasts_and_escapes_names(cycle, tmp_path):
    (y, model), name = cycle, '"""\nraise SystemExit # é'
    discrete.export(dataclasses.replace(model, output_names=(name,)), tmp_path / "series.py")
    exported = runpy.run_path(tmp_path / "series.py")
    assert exported["OUTPUTS"] == [name]
    assert_allclose(exported["forecast"](y, 5), model.forecast(y, 5))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.simulate(U, Y[:1]), "at least 2 row"),
        (lambda model: model.simulate(np.c_[U, U], Y[:20]), "1 column"),
        (lambda model: model.simulate(np.r_[U, [np.nan] * 11], Y[:20]), f"NaN in row {ROWS}"),
        (lambda model: model.predict(U, Y, 0), "horizon"),
        (lambda model: model.predict(None, Y), "u is needed"),
        (lambda model: model.forecast(Y, 5, U), f"{ROWS + 5} rows"),
        (lambda model: model.start(U[:9], Y[:9]).step([1, 2]), "one sample"),
        (lambda model: model.interval(Y, level=95), "between 0 and 1"),
    ],
)
def test_model_rejects_invalid_arguments(model, call, message):
    with pytest.raises(ValueError, match=message):
        call(model)


def test_default_pandas_labels_are_not_reported_as_swapped(model):
    numbered = dataclasses.replace(model, input_names=("0",), output_names=("1",))
    assert_allclose(numbered.predict(pd.DataFrame(U), pd.DataFrame(Y))[:, 0], model.predict(U, Y))
    table = pd.DataFrame(np.c_[U, Y])
    with pytest.raises(ValueError, match="swapped"):
        numbered.predict(table[1], table[0])
