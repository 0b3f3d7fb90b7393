"""The names of the compared solvers, and the adapter for the built-in ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ctrnn.core.validation import validate_choice
from ctrnn.reports.comparison.problem import BenchmarkProblem, BenchmarkSolver, SolverOutput
from ctrnn.solvers import StepHistory, Trajectory, simulate
from ctrnn.solvers.problem_setup import MAX_STEPS

BUILTIN_LIBRARY = "Almeida"
DEFAULT_SOLVERS = (
    *("auto", "explicit", "stiff", "euler"),
    *("diffrax:Tsit5", "diffrax:Kvaerno5"),
    *("scipy:RK45", "scipy:DOP853", "scipy:LSODA", "scipy:BDF", "scipy:Radau"),
)
_OPTIONAL_SOLVERS = ("rodas5p", "radau9", "diffrax:Dopri5", "diffrax:Dopri8", "diffrax:Kvaerno3")


def validate_solver_names(solvers: Sequence[str] | None) -> list[str]:
    """Return the names to compare, without duplicates."""
    if solvers is None:
        return list(DEFAULT_SOLVERS)
    if isinstance(solvers, str) or not solvers:
        raise ValueError(f"solvers must be a list of names, such as ['auto', 'scipy:BDF']; got {solvers!r}")
    choices = DEFAULT_SOLVERS + _OPTIONAL_SOLVERS
    return list(dict.fromkeys(validate_choice("each solver", name, choices) for name in solvers))


def build_solver(problem: BenchmarkProblem, name: str) -> BenchmarkSolver:
    """Bind the named solver to `problem`. Another library is imported only if it is compared."""
    library, _, method = name.partition(":")
    if library == "scipy":
        from ctrnn.reports.comparison.scipy_solvers import build_scipy_solver

        return build_scipy_solver(problem, method)
    if library == "diffrax":
        from ctrnn.reports.comparison.diffrax_solvers import build_diffrax_solver

        return build_diffrax_solver(problem, method)
    is_fixed_step = name == "euler"

    def call_simulate(setting: float, max_steps: int, **options: Any) -> Trajectory:
        options |= (
            {"dt": setting} if is_fixed_step else {"rtol": setting, "atol": problem.atol_ratio * setting}
        )
        options |= {"solver": name, "max_steps": min(max_steps, MAX_STEPS), "throw": False}
        return simulate(problem.system, problem.times, x0=problem.x0, u=problem.u, **options)

    def solve(setting: float, max_steps: int) -> SolverOutput:
        result = call_simulate(setting, max_steps)
        work = result.work
        return SolverOutput(result.x, result.ok, work.steps, work.rejected, work.evaluations, work.solver)

    def record_steps(setting: float, max_steps: int) -> StepHistory:
        if is_fixed_step:
            return StepHistory(problem.times[[0, -1]], np.full(2, setting), np.ones(2, bool))
        return call_simulate(setting, max_steps, record_steps=True).history[0]

    return BenchmarkSolver(name, BUILTIN_LIBRARY, solve, record_steps, name == "rodas5p", is_fixed_step)
