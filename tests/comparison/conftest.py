import pytest

from ctrnn.reports.comparison import timer
from ctrnn.reports.comparison.problem import SolverOutput

SECONDS_PER_STEP = 1e-4


def time_call_by_steps(call):
    result = call()
    return SECONDS_PER_STEP * (int(result.attempts.sum()) if isinstance(result, SolverOutput) else 1), result


@pytest.fixture(scope="module")
def step_clock():
    """Charge each solver step a fixed time, so that budgets and rankings do not depend on the machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timer, "time_call", time_call_by_steps)
        patch.setattr(timer, "MAX_REPEATS", 1)
        yield
