"""Rescaling the state, rescaling time and permuting the units change no equilibrium and no status."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import ctrnn
from ctrnn import Status
from tests.equilibrium.families import FAMILIES, generate_case

seeds = st.integers(0, 10_000)
families = st.sampled_from([family for family in FAMILIES if family != "near Hopf"])


def assert_same_results(result, expected, to_original=lambda x: x):
    np.testing.assert_array_equal(result.status, expected.status)
    for x, expected_x, status in zip(to_original(result.x), expected.x, expected.status, strict=True):
        if status == Status.STABLE:
            np.testing.assert_allclose(x, expected_x, rtol=1e-6, atol=1e-6 * abs(expected.x[0]).max() + 1e-10)


@pytest.mark.parametrize("factor", [1e-60, 1e-12, 3e-5, 1e4, 1e15])
@given(st.sampled_from(["winner-take-all", "inhibition-stabilised", "non-normal"]), seeds)
def test_relax_is_invariant_to_the_state_scale(factor, family, seed):
    net, starts = generate_case(family, 2, seed)
    assume(net.activation in ("relu", "linear"))
    result = ctrnn.relax(net.replace(bias=factor * net.bias), x0=factor * starts, throw=False)
    assert_same_results(result, ctrnn.relax(net, x0=starts, throw=False), lambda x: x / factor)


@given(families, seeds, st.sampled_from([1e-9, 0.37, 1e7]))
def test_relax_is_invariant_to_the_time_scale(family, seed, factor):
    net, starts = generate_case(family, 2, seed)
    result = ctrnn.relax(net.replace(tau=factor * net.tau), x0=starts, throw=False)
    assert_same_results(result, ctrnn.relax(net, x0=starts, throw=False))


@given(families, seeds)
def test_relax_is_invariant_to_the_unit_order(family, seed):
    net, starts = generate_case(family, 2, seed)
    permuted = net.replace(weights=net.weights[::-1, ::-1], bias=net.bias[::-1], tau=net.tau[::-1])
    result = ctrnn.relax(permuted, x0=starts[:, ::-1], throw=False)
    assert_same_results(result, ctrnn.relax(net, x0=starts, throw=False), lambda x: x[:, ::-1])


@pytest.mark.parametrize("factor", [1e-4, 1e-11])
def test_small_subcircuit_reaches_the_right_basin(factor):
    pair = np.array([[0.0, -2], [-2, 0]])
    units = np.array([1, 1, factor, factor])
    net = ctrnn.Network(np.kron(np.eye(2), pair), bias=units * [3, 2, 3, 2], activation="relu")
    result = ctrnn.relax(net, x0=units * [5, 10, 5, 10])
    np.testing.assert_allclose(result.x / units, [3, 0, 3, 0], atol=1e-7)
