import jax
import numpy as np
import pytest
from scipy.linalg import expm

import ctrnn
from ctrnn.core.precision import use_float64
from ctrnn.solvers import advance_states
from tests.solvers.oracle import build_batch, build_network, solve_reference

DURATIONS = np.array([0, 1e-3, 1.0, 30.0])
TIGHT_OPTIONS = {"rtol": 1e-9, "atol": 1e-10, "max_steps": 10_000}


@pytest.mark.parametrize("solver", ["auto", "scipy:Radau"])
def test_advance_states_uses_the_duration_of_each_pattern(solver):
    net, (x0, u) = build_network(stiff=True), build_batch()
    with use_float64():
        segment = advance_states(net.bind_input(u), x0, DURATIONS, solver=solver, **TIGHT_OPTIONS)
    np.testing.assert_array_equal(segment.elapsed, DURATIONS)
    np.testing.assert_array_equal(segment.x[0], x0[0])
    assert segment.steps[0] == 0
    for row in (1, 2, 3):
        path = solve_reference(net, np.append(0, np.geomspace(1e-6, DURATIONS[row], 2000)), x0[row], u[row])
        np.testing.assert_allclose(segment.x[row], path[-1], atol=1e-8)
        np.testing.assert_allclose(
            [segment.low[row], segment.high[row]], [path.min(0), path.max(0)], atol=2e-3
        )


def test_advance_states_integrates_an_adjoint_system_under_jit():
    net, (slopes, errors) = build_network(stiff=True, gain=0.5), build_batch()

    @jax.jit
    def advance(slopes):
        return advance_states(
            net.bind_input().build_adjoint(slopes, errors), 0 * errors, DURATIONS, **TIGHT_OPTIONS
        )

    slopes = np.tanh(slopes) ** 2
    for v, gains, error, duration in zip(advance(slopes).x, slopes, errors, DURATIONS, strict=True):
        linearization = np.eye(4) - net.weights.T * gains
        equilibrium = np.linalg.solve(linearization, error)
        np.testing.assert_allclose(
            v, equilibrium - expm(-linearization / net.tau[:, None] * duration) @ equilibrium, atol=2e-5
        )


def test_advance_states_reports_failures_with_a_finite_state():
    net = ctrnn.Network([[0.0, 0], [0, 301]], activation="linear")
    with use_float64():
        options = {"rtol": 1e-3, "atol": 1e-3, "solver": "explicit"}
        segment = advance_states(net.bind_input(), np.eye(2), np.array([1e9, 10]), max_steps=2000, **options)
    assert segment.overflowed.tolist() == [False, True]
    assert segment.steps[0] + segment.rejected[0] == 2000
    assert (segment.elapsed < [1e9, 10]).all()
    assert 1e200 < segment.x[1, 1] < np.inf


def test_advance_states_iterates_a_map_for_whole_steps():
    system = ctrnn.Map(lambda x, u, p: p * x, 2, dt=0.1, parameters=np.array([-0.5, 1e10]))
    starts, durations = np.array([[1.0, 0], [1, 0], [1, 0], [1, 1]]), np.array([0, 0.3, 0.52, 9])

    def advance(starts):
        return advance_states(system.bind_input(), starts, durations, **TIGHT_OPTIONS)

    with use_float64():
        segments = advance(starts), jax.jit(advance)(starts)
    for segment in segments:
        assert segment.steps.tolist() == [0, 3, 5, 27]
        assert segment.overflowed.tolist() == [False, False, False, True]
        np.testing.assert_allclose(segment.elapsed, [0, 0.3, 0.5, 2.7])
        np.testing.assert_array_equal(segment.x[:3, 0], [1, -(0.5**3), -(0.5**5)])
        np.testing.assert_array_equal(segment.low[:3, 0], [1, -0.5, -0.5])


def test_advance_states_integrates_a_stiff_vector_field():
    rates = np.array([1e-3, 1e4])
    system = ctrnn.VectorField(lambda x, u, p: p * (u - x), 2, input_size=1, parameters=rates)
    u = np.arange(4.0)[:, None]
    with use_float64():
        segment = advance_states(system.bind_input(u), np.zeros((4, 2)), DURATIONS, **TIGHT_OPTIONS)
    np.testing.assert_allclose(segment.x, -u * np.expm1(-rates * DURATIONS[:, None]), rtol=1e-7)
    assert segment.solver == "tsit5+rodas5p"
