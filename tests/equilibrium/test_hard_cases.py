import jax
import numpy as np
import pytest

import ctrnn
from ctrnn import Status
from tests.equilibrium.oracle import HARD_CASES, build_network


def assert_expected_result(result, case):
    assert Status(int(result.status)).name in case["status"]
    if case["x"] is not None:
        np.testing.assert_allclose(result.x, case["x"], atol=case["atol"], rtol=1e-8)


@pytest.mark.parametrize("name", HARD_CASES)
def test_hard_case_has_the_expected_status_state_and_gradient(name):
    case = HARD_CASES[name]
    net, start = build_network(case), {"u": case["u"], "x0": case["x0"]}
    assert_expected_result(ctrnn.relax(net, **start, throw=False), case)
    if expected := case.get("gradient"):
        for method in ("adjoint", "direct"):
            result = ctrnn.gradient(net, y=expected["y"], method=method, **start)
            np.testing.assert_allclose(result.bias, expected["bias"], rtol=expected["rtol"])


@pytest.mark.parametrize("unit", [1e-5, 1e6])
@pytest.mark.parametrize("name", ["tau_picks_basin", "saddle_pass", "bistable_cycle", "tau_destabilises"])
def test_hard_case_is_invariant_to_the_unit_of_time(name, unit):
    case = HARD_CASES[name]
    net = build_network(case)
    assert_expected_result(ctrnn.relax(net.replace(tau=unit * net.tau), x0=case["x0"], throw=False), case)


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["explicit", "stiff"])
@pytest.mark.parametrize("name", HARD_CASES)
def test_hard_case_passes_with_a_named_solver(name, solver):
    case = HARD_CASES[name]
    if (name, solver) == ("tau_spread", "explicit"):
        case = case | {"status": ["UNFINISHED"], "x": None}
    result = ctrnn.relax(build_network(case), u=case["u"], x0=case["x0"], solver=solver, throw=False)
    assert_expected_result(result, case)


@pytest.mark.slow
@pytest.mark.parametrize("name", HARD_CASES)
def test_hard_case_passes_under_jit(name):
    case = HARD_CASES[name]
    with jax.enable_x64(True):
        assert_expected_result(
            relax_compiled(build_network(case), np.array(case["u"]), np.array(case["x0"])), case
        )


@jax.jit
def relax_compiled(net, u, x0):
    return ctrnn.relax(net, u=u, x0=x0, throw=False)
