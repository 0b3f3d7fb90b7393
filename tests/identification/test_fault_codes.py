import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.signal import lfilter

import discrete
from discrete.identification.fault_codes import find_fault_codes, keep_fault_codes
from tests.identification.records import valve

ROW_COUNT = 400
SEEDS = range(8)


def compute_response(u, random):
    pole, delay = random.choice([0.3, 0.8, 0.95]), random.choice([1, 3, 20])
    response = lfilter([0] * delay + [0.5 * (1 - pole)], [1, -pole], u - u[0])
    return 20 + u[0] / 2 + response + 0.05 * random.normal(size=len(u))


def create_record(seed):
    """Return a generator, an input, its output, and a mask of three short runs."""
    random = np.random.default_rng(seed)
    u = np.repeat(random.uniform(10, 90, ROW_COUNT), random.choice([1, 5, 20]))[:ROW_COUNT]
    starts = random.choice(np.arange(10, ROW_COUNT - 30, 10), 3, replace=False)
    mask = np.isin(np.arange(ROW_COUNT), starts[:, None] + np.arange(random.choice([1, 4])))
    return random, u, compute_response(u, random), mask


def list_codes(u, y):
    codes = find_fault_codes(np.empty((len(y), 0)) if u is None else u[:, None], y[:, None])
    return [(code.column, code.value, code.rows.tolist()) for code in codes if code.is_certain]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("code", [-127, -9999, 1234.5, 65_535, 3.4e38, -1e308])
def test_code_is_detected_in_any_column(seed, code):
    _, u, y, mask = create_record(seed)
    rows, coded_u, coded_y = np.flatnonzero(mask).tolist(), np.where(mask, code, u), np.where(mask, code, y)
    assert list_codes(u, y) == []
    assert list_codes(u, coded_y) == [(1, code, rows)]
    assert list_codes(coded_u, y) == [(0, code, rows)]
    assert list_codes(coded_u, coded_y) == [(0, code, rows), (1, code, rows)]


def test_two_codes_are_detected_including_permanent_failure():
    _, u, y, mask = create_record(0)
    y = np.where(mask, 85, y / 10 + 15)
    y[-25:] = -127
    assert [(value, len(rows)) for _, value, rows in list_codes(u, y)] == [(-127, 25), (85, mask.sum())]


def test_code_close_to_slow_signal_is_detected():
    y = 110 + 90 * np.sin(np.arange(ROW_COUNT) / 60)
    y[[50, 51, 220]] = 255
    assert list_codes(None, y) == [(0, 255, [50, 51, 220])]


@pytest.mark.parametrize("seed", SEEDS)
def test_real_events_are_kept(seed):
    random, u, _, mask = create_record(seed)
    noise, hours = random.normal(size=ROW_COUNT), np.arange(ROW_COUNT) % 24
    pulses, pump = np.where(mask, 100, 0.01 * noise), np.where(mask, 0, u)
    records = {
        "pulses on a noisy baseline": (pulses, compute_response(pulses, random)),
        "pulses above a varying input": (
            large_pulses := np.where(mask, 500, u),
            compute_response(large_pulses, random),
        ),
        "no flow while the pump is off": (pump, np.roll(np.where(mask, 0, 50 + noise), 2)),
        "daily peak": (None, 10 + noise + 60 * (hours == 12)),
        "constant daily peak": (None, np.where(hours == 12, 60, 10 + noise)),
        "daily closure": (None, np.where(hours == 3, 0, 100 + noise)),
        "single storm": (None, 10 + noise + 40 * (np.arange(ROW_COUNT) == 99)),
        "on and off": (None, 100.0 * mask),
    }
    assert {name: codes for name, record in records.items() if (codes := list_codes(*record))} == {}


def test_fit_treats_a_code_as_missing():
    (u, y), options = valve(0, 100), {"input_delays": [0], "states": 2, "hidden": 0}
    mask = np.isin(np.arange(100), [40, 70])
    coded = np.where(mask, -9999, y)
    with pytest.warns(UserWarning, match=r"'y' is -9999 in 2 row\(s\), first at row 40: a fault code"):
        model = discrete.fit(u, coded, **options)
    reference = discrete.fit(u, np.where(mask, np.nan, y), **options)
    assert_array_equal(model.simulate(u, y[:20]), reference.simulate(u, y[:20]))
    assert (coded[mask] == -9999).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda model, u, y: model.simulate(u, y[:20]),
        lambda model, u, y: model.predict([u, u], [y, y])[1],
        lambda model, u, y: model.forecast(y[:20], 5, u[:25]),
        lambda model, u, y: model.start(u[:20], y[:20]).step(0.0),
        lambda model, u, y: discrete.assess(model, u, y).rmse,
    ],
    ids=["simulate", "predict", "forecast", "start", "assess"],
)
def test_model_calls_treat_a_code_as_missing(narx, call):
    u, y = valve(1)
    mask = np.isin(np.arange(len(y)), [12, 18])
    expected = call(narx, u, np.where(mask, np.nan, y))
    with pytest.warns(UserWarning, match="fault code"):
        assert_array_equal(call(narx, u, np.where(mask, -127, y)), expected)
    with keep_fault_codes():
        assert not np.allclose(call(narx, u, np.where(mask, -127, y)), expected, equal_nan=True)


def test_designed_input_is_not_altered(narx):
    u, y = 0.01 * np.sin(np.arange(100) / 10), np.zeros(20)
    u[[40, 41, 70]] = 1.5
    with keep_fault_codes():
        expected = narx.simulate(u, y)
    with pytest.warns(UserWarning, match="It is kept"):
        assert_array_equal(narx.simulate(u, y), expected)


@pytest.mark.parametrize("height", [20, 50])
def test_large_real_pulse_into_a_saturating_plant_is_kept(height):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        u = np.repeat(rng.uniform(0, 1, 100), 4)
        u[4 * rng.choice(95, (5, 1), replace=False) + [5, 6]] = height
        y = lfilter([0, 0.2], [1, -0.8], np.tanh(u)) + 0.01 * rng.normal(size=400)
        assert not list_codes(u, y)
