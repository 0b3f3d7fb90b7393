"""Work-precision data: each solver's run time and error over a range of tolerances or step sizes."""

import functools
import math

import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.status import ConvergenceError, format_pattern_indices
from ctrnn.presentation.progress import ProgressCallback
from ctrnn.reports.comparison import results
from ctrnn.reports.comparison.attractors import classify_final_states
from ctrnn.reports.comparison.problem import BenchmarkProblem, BenchmarkSolver, SolverOutput
from ctrnn.reports.comparison.results import Measurement, MethodResult, SolverBenchmark
from ctrnn.reports.comparison.solvers import build_solver
from ctrnn.reports.comparison.timer import BenchmarkTimer, measure_min_seconds
from ctrnn.systems.system import bind_concrete_input

REFERENCE_RTOL = 1e-12
_REFERENCE_BUDGET_FACTOR = 20
_TOLERANCES = [10.0**-digits for digits in range(2, 11)]
# Euler's first step is this multiple of 1 / fastest rate, just beyond its stability limit of 2.
_EULER_INITIAL_STEP, _EULER_MIN_STEP_COUNT = 3, 16
_EULER_SETTING_COUNT, _EULER_STEP_RATIO = 12, 3
# One factorisation cannot be interrupted, so its size and the memory of a batch (268 MB) are limited.
_MAX_DENSE_SIZE, _MAX_JACOBIAN_ENTRIES = 2048, 2**25
_MAX_RECORDED_STEPS = 200_000
_RATE_SAMPLE_COUNT, _MAX_SAMPLED_SIZE = 9, 256  # for a larger system, only the first and last states


def benchmark_solvers(
    problem: BenchmarkProblem, names: list[str], target: float, budget: float, update: ProgressCallback
) -> tuple[SolverBenchmark, Array]:
    """Return the results of the named solvers, and the final states (K, N) of the reference solution."""
    update(0, "reference")
    timer = BenchmarkTimer(_REFERENCE_BUDGET_FACTOR * max(budget, 1))
    reference = _solve_reference(problem, timer, REFERENCE_RTOL)
    coarse_reference = _solve_reference(problem, timer, 10 * REFERENCE_RTOL)
    fastest_rate, slowest_rate = _estimate_rates(problem, reference)
    first_step = min(_EULER_INITIAL_STEP / fastest_rate, problem.duration / _EULER_MIN_STEP_COUNT)
    step_sizes = [first_step / _EULER_STEP_RATIO**power for power in range(_EULER_SETTING_COUNT)]
    # Nearest to the target first, and the tighter one on a tie, in case the budget runs out.
    tolerances = sorted(_TOLERANCES, key=lambda rtol: abs(math.log10(rtol / target) + 0.25))
    entries = []
    for name in names:
        update(0, name)
        solver = build_solver(problem, name)
        settings = step_sizes if solver.is_fixed_step else tolerances
        entries.append(_sweep_settings(problem, solver, settings, reference, target, budget))
        if name == "auto":  # the reference solution compiled its kernels
            entries[-1].compile_seconds += timer.compile_seconds
        update()
    update(0, "attractors")
    final_states, measurements = reference[:, -1], [point for entry in entries for point in entry.points]
    return SolverBenchmark(
        results.rank_methods(entries),
        reference_error=float(problem.compute_errors(coarse_reference, reference).max()),
        attractors=classify_final_states(problem, final_states, measurements),
        fastest_rate=fastest_rate,
        slowest_rate=slowest_rate,
        motion=float(problem.compute_errors(reference[:, :1], reference).max()),
        scale=problem.state_scale,
    ), final_states


def _solve_reference(problem: BenchmarkProblem, timer: BenchmarkTimer, rtol: float) -> Array:
    seconds, output = timer.time_solver(build_solver(problem, "auto"), rtol)
    if not output.ok.all():
        patterns = format_pattern_indices(np.flatnonzero(~output.ok))
        reason = (
            "it exceeded its time limit. Increase budget"
            if seconds is None
            else "the state overflowed or the step size underflowed. Change the system or x0"
        )
        raise ConvergenceError(f"The reference solution failed for {patterns}: {reason}, or shorten times.")
    return output.x


def _estimate_rates(problem: BenchmarkProblem, reference: Array) -> tuple[float, float]:
    """Return the extreme |eigenvalues| of the Jacobian at the first pattern's stiffest sampled state."""
    count = min(len(problem.times), _RATE_SAMPLE_COUNT if problem.system.size <= _MAX_SAMPLED_SIZE else 2)
    rows = np.linspace(0, len(problem.times) - 1, count).astype(int)
    inputs = np.array([problem.evaluate_inputs(time)[0] for time in problem.times[rows]])
    jacobians = bind_concrete_input(problem.system, inputs).build_jacobian(reference[0, rows])
    eigenvalues = np.linalg.eigvals(np.nan_to_num(jacobians, posinf=0, neginf=0))
    rates = np.maximum(np.abs(eigenvalues), 1 / problem.duration)  # slower modes add no stiffness
    stiffest = rates[rates.max(axis=1).argmax()]
    return float(stiffest.max()), float(stiffest.min())


def _sweep_settings(
    problem: BenchmarkProblem,
    solver: BenchmarkSolver,
    settings: list[float],
    reference: Array,
    target: float,
    budget: float,
) -> MethodResult:
    labels = solver.name, solver.library, "dt" if solver.is_fixed_step else "rtol"
    size, jacobian_count = problem.system.size, len(problem.x0) if solver.library == "Diffrax" else 1
    is_too_large = size > _MAX_DENSE_SIZE or jacobian_count * size**2 > _MAX_JACOBIAN_ENTRIES
    if solver.uses_dense_jacobian and is_too_large:
        return MethodResult(*labels, [Measurement(settings[0], results.TOO_LARGE)], None, 0.0)
    timer, points, step_limits = BenchmarkTimer(budget), [], {}
    for setting in settings:
        seconds, output = timer.time_solver(solver, setting) if timer.remaining_seconds > 0 else (None, None)
        if seconds is None or output is None:
            points.append(Measurement(setting, results.TIMED_OUT))
            break
        step_limits[setting] = int(output.attempts.max()) + 1
        seconds = measure_min_seconds(functools.partial(solver.solve, setting, step_limits[setting]), seconds)
        points.append(_score_output(problem, setting, seconds, output, reference))
        if solver.is_fixed_step and results.select_fastest(points, target):
            break
    points.sort(key=lambda point: -point.setting)
    entry = MethodResult(*labels, points, results.select_fastest(points, target), timer.compile_seconds)
    if (point := entry.representative).outcome == results.FINISHED:
        max_steps = min(step_limits[point.setting], _MAX_RECORDED_STEPS)
        entry.record_steps = functools.partial(solver.record_steps, point.setting, max_steps)
    return entry


def _score_output(
    problem: BenchmarkProblem, setting: float, seconds: float, output: SolverOutput, reference: Array
) -> Measurement:
    if not output.ok.all() or not np.isfinite(output.x).all():
        return Measurement(setting, results.FAILED)
    steps, rejected, evaluations = (
        None if counts is None else int(counts.sum())
        for counts in (output.steps, output.rejected, output.evaluations)
    )
    error, final_states = float(problem.compute_errors(output.x, reference).max()), output.x[:, -1].copy()
    work = steps, rejected, evaluations, output.method
    return Measurement(setting, results.FINISHED, error, seconds, *work, final_states=final_states)
