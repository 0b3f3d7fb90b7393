"""A trace is reused only while nothing that the function reads has changed."""

import math
import types

import jax.numpy as jnp
import numpy as np
import pytest

import ctrnn
from ctrnn.core.fingerprints import compute_fingerprint

RATES = np.array([1.0])


def get_global_rate():
    return RATES[0]


def get_decay_rate(field):
    return -field.bind_input().compute_velocity(np.ones(1))[0]


def test_plain_function_has_a_repeatable_fingerprint():
    def build_function(gain):
        return lambda x, u, _: gain * jnp.tanh(x) * math.pi - get_global_rate() * x

    assert compute_fingerprint(build_function(2.0)) is not None
    assert compute_fingerprint(build_function(2.0)) == compute_fingerprint(build_function(2.0))
    assert compute_fingerprint(build_function(2.0)) != compute_fingerprint(build_function(3.0))


def test_second_trace_reuses_the_program():
    field = ctrnn.VectorField(lambda x, u, _: -jnp.sin(x), 1)
    assert field.bind_input().function.program is field.bind_input().function.program


def test_global_array_changed_in_place_is_seen_through_a_helper(monkeypatch):
    monkeypatch.setitem(globals(), "RATES", np.array([1.0]))
    field = ctrnn.VectorField(lambda x, u, _: [-get_global_rate() * value for value in x], 1)
    assert get_decay_rate(field) == 1
    RATES[0] = 5
    assert get_decay_rate(field) == 5


@pytest.mark.parametrize(
    "settings",
    [types.SimpleNamespace(), types.ModuleType("settings"), type("Settings", (), {}), lambda: None],
)
def test_changed_attribute_is_seen(settings):
    settings.rate = 1.0
    field = ctrnn.VectorField(lambda x, u, _: -settings.rate * x, 1)
    assert get_decay_rate(field) == 1
    settings.rate = 2.0
    assert get_decay_rate(field) == 2


def test_rebound_closure_cell_is_seen():
    rate = 1.0
    field = ctrnn.VectorField(lambda x, u, _: -rate * x, 1)
    assert get_decay_rate(field) == 1
    rate = 3.0
    assert get_decay_rate(field) == 3
