"""`relax` on vector fields and maps. The models in `equation_families` have their references there."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ctrnn
from ctrnn import Status
from ctrnn.equilibrium import relax_flow
from ctrnn.systems.system import bind_concrete_input
from tests.equilibrium.equation_families import EQUATION_FAMILIES, generate_equation_case


def evaluate_logistic_map(x, u, parameters):
    return parameters * x * (1 - x)


def evaluate_hopf_normal_form(x, u, parameters):
    growth_rate, state_unit, time_unit = parameters
    return ((growth_rate - ((x / state_unit) ** 2).sum()) * x + jnp.array([-x[1], x[0]])) / time_unit


LOGISTIC = ctrnn.Map(evaluate_logistic_map, 1, parameters=2.5)


@pytest.mark.parametrize("dt", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize(
    ("growth_rate", "start", "expected"),
    [
        (2.5, 0.2, Status.STABLE),
        (2.999, 0.2, Status.STABLE),  # a slowly decaying alternation
        (3.2, 0.2, Status.OSCILLATING),  # period 2
        (3.9, 0.2, Status.OSCILLATING),  # chaos
        (4.0, 0.75, Status.UNSTABLE),
        (4.5, 0.5, Status.DIVERGED),
    ],
)
def test_logistic_map_has_its_known_status(growth_rate, start, expected, dt):
    result = ctrnn.relax(LOGISTIC.replace(parameters=growth_rate, dt=dt), x0=start, throw=False)
    assert result.status == expected
    if expected == Status.STABLE:
        np.testing.assert_allclose(result.x, [1 - 1 / growth_rate], atol=1e-8)


def test_new_parameter_values_compile_nothing(compilations):
    ctrnn.gradient(LOGISTIC, None, 0.5, x0=0.2)
    compilations.clear()
    result = ctrnn.gradient(LOGISTIC.replace(parameters=2.0), None, 0.4, x0=0.3)
    assert not compilations
    assert result.parameters == pytest.approx((0.5 - 0.4) / 2.0**2)


def test_function_that_is_not_finite_at_the_start_is_named():
    system = ctrnn.VectorField(lambda x, u, parameters: -jnp.log(x), 2, bounds=(0, 2))
    with pytest.raises(ValueError, match=r"finite at x0, but returns nan for variable 1 of pattern 1"):
        ctrnn.relax(system, x0=[[1, 2], [1, -1]], throw=False)


def test_map_rejects_a_solver():
    with pytest.raises(ValueError, match="takes no solver and no dt; got solver='stiff'"):
        ctrnn.relax(LOGISTIC, solver="stiff")


def test_relax_flow_reports_a_start_that_overflows():
    result = relax_flow(bind_concrete_input(LOGISTIC), np.array([[0.2], [1e200]]))
    assert list(result.status) == [Status.STABLE, Status.DIVERGED]


@pytest.mark.slow
def test_period_two_orbit_around_a_stable_fixed_point_is_oscillating():
    system = ctrnn.Map(lambda x, u, parameters: -x * (0.9 + x**2 - x**4), 1)
    assert list(ctrnn.relax(system, x0=[[0.2], [0.9]], throw=False).status) == [0, Status.OSCILLATING]


@pytest.mark.slow
def test_status_does_not_depend_on_the_units_of_state_and_time():
    for state_unit in 1e-6, 1.0, 1e6:
        for time_unit in 1e-6, 1e6:
            for growth_rate, expected in (-0.1, Status.STABLE), (0.5, Status.OSCILLATING):
                parameters = growth_rate, state_unit, time_unit
                system = ctrnn.VectorField(evaluate_hopf_normal_form, 2, parameters=parameters)
                result = ctrnn.relax(system, x0=[0.3 * state_unit, 0], throw=False)
                assert result.status == expected, parameters
                assert (abs(result.x).max() < 1e-8 * state_unit) == (expected == Status.STABLE), parameters


@pytest.mark.slow
@pytest.mark.parametrize(("family", "has_bounds"), [("relu field", False), ("Euler map", True)])
def test_equations_agree_with_their_references(family, has_bounds):
    for seed in range(6):
        case = generate_equation_case(family, seed, has_bounds)
        assert set(case.grade_starts(case.starts)) == {"right"}, seed
        if (starts := case.find_boundary_starts()) is not None:
            assert set(case.grade_starts(starts)) == {"right"}, seed


@pytest.mark.parametrize("family", EQUATION_FAMILIES)
def test_grader_rejects_a_displaced_equilibrium(family):
    cases = (generate_equation_case(family, seed) for seed in range(20))
    references = ((case, case.compute_reference(case.starts[1])) for case in cases)
    case, reference = next(pair for pair in references if pair[1].status == Status.STABLE)
    assert case.grade_answer(case.starts[1], Status.STABLE, reference.x + 1e-4) == "wrong"


@pytest.mark.slow
def test_map_is_differentiated_under_jit_and_vmap():
    def compute_output(growth_rate, u):
        system = ctrnn.Map(
            evaluate_logistic_map, 1, input_size=1, parameters=growth_rate, output=lambda x, u, p: p * x * u
        )
        result = ctrnn.relax(system, u=u, x0=0.2, throw=False)
        return result.output[0], result.status

    differentiate = jax.jit(jax.vmap(jax.grad(compute_output, (0, 1), has_aux=True), (0, None)))
    (by_rate, by_u), status = differentiate(np.array([2.0, 2.5, 3.2]), np.array([3.0]))
    assert list(status) == [Status.STABLE, Status.STABLE, Status.OSCILLATING]
    # The output at the fixed point is (growth_rate - 1) u.
    np.testing.assert_allclose(by_rate, [3, 3, 0], atol=1e-3)
    np.testing.assert_allclose(by_u[:, 0], [1, 1.5, 0], atol=1e-3)


def test_start_near_a_repelling_orbit_of_a_map_is_not_oscillating():
    system = ctrnn.Map(lambda x, u, _: x**2 - 3, 1)  # the orbit 1, -2 has the multiplier -8
    assert ctrnn.relax(system, x0=[1 + 2e-12], throw=False).status == ctrnn.Status.DIVERGED
