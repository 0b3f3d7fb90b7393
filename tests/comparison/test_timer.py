import jax
import numpy as np
import pytest

from ctrnn.reports.comparison import timer


def set_call_durations(monkeypatch, durations):
    readings = iter([reading for duration in durations for reading in (0, duration)])
    monkeypatch.setattr(timer, "perf_counter", lambda: next(readings))


def test_timer_separates_compilation_from_run_time(monkeypatch):
    set_call_durations(monkeypatch, [5, 1, 2])
    kernel, benchmark_timer = jax.jit(lambda x: x + 1), timer.BenchmarkTimer(10)
    seconds = [benchmark_timer.time_warm_call(lambda: kernel(np.float32(1)))[0] for _ in range(2)]
    assert (seconds, benchmark_timer.compile_seconds, benchmark_timer.remaining_seconds) == ([1, 2], 4, 7)


@pytest.mark.parametrize(("first_seconds", "expected"), [(0.004, 0.001), (0.5, 0.5)])
def test_only_short_calls_are_repeated(monkeypatch, first_seconds, expected):
    set_call_durations(monkeypatch, [0.002, 0.001, 0.003, 0.002, 0.002, 0.002])
    assert timer.measure_min_seconds(lambda: None, first_seconds) == expected
