"""The shared Newton iteration, on arctan(x) = 0: undamped steps diverge from |x| > 1.3917."""

import jax
import numpy as np
import pytest

from ctrnn.core.arrays import get_namespace
from ctrnn.linalg.newton import run_newton

STARTS = np.array([[0.0], [0.5], [-1.3], [1.5], [10.0], [np.nan]])


def solve_arctan(start, **options):
    return run_newton(
        get_namespace(start).arctan,
        lambda x, residual: -(1 + x**2) * residual,
        start,
        compute_norm=lambda step, _: abs(step).max(axis=-1),
        **{"tolerance": 1e-6, "max_steps": 30} | options,
    )


@pytest.mark.parametrize(("damped", "converged_count"), [(False, 3), (True, 5)])
def test_newton_drivers_agree(damped, converged_count):
    expected = solve_arctan(STARTS, damped=damped)
    assert abs(expected.x[:converged_count]).max() < 1e-12
    assert expected.is_stalled.tolist() == [row >= converged_count for row in range(len(STARTS))]
    shrunk = solve_arctan(STARTS, damped=damped, shrink_batch=True)
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(shrunk), jax.tree.leaves(expected))
    traced = jax.jit(lambda start: solve_arctan(start, damped=damped))(STARTS.astype("float32"))
    assert abs(traced.x[:converged_count]).max() < 1e-6
    np.testing.assert_array_equal(traced.is_stalled, expected.is_stalled)


def test_newton_stops_before_a_step_that_does_not_contract():
    result = solve_arctan(np.array([1.5]), max_contraction=0.9)
    assert result.is_stalled
    assert result.x == pytest.approx(1.5 - 3.25 * np.arctan(1.5))
    assert result.step_norm == pytest.approx(3.25 * np.arctan(1.5))


def test_newton_respects_max_steps():
    result = solve_arctan(STARTS[:3], max_steps=2, shrink_batch=True)
    assert result.step_count.tolist() == [1, 2, 2]
    assert not result.is_stalled.any()
