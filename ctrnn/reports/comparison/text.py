"""The recommendation, the table rows and the explanatory text of a solver comparison."""

from collections import Counter
from typing import Any

from ctrnn.presentation.page import Badge, Severity
from ctrnn.reports.comparison import attractors, results
from ctrnn.reports.comparison.problem import ATOL_RATIO
from ctrnn.reports.comparison.results import Measurement, MethodResult, SolverBenchmark
from ctrnn.reports.comparison.solvers import BUILTIN_LIBRARY
from ctrnn.reports.comparison.timer import MAX_REPEATS
from ctrnn.reports.comparison.work_precision import REFERENCE_RTOL
from ctrnn.systems.equations import VectorField
from ctrnn.systems.network import Network

_TIE_RATIO = 1.25  # run times within this ratio count as equal, because of timing noise
# The estimate comes from a run at ten times the reference's tolerance, so it overstates the error.
_MAX_REFERENCE_ERROR_RATIO = 10
_SEVERITIES: dict[str | None, Severity] = {
    results.MET_TARGET: "good",
    results.FAILED: "bad",
    attractors.SAME: "good",
    attractors.DIFFERENT: "bad",
    attractors.UNSTABLE_POINT: "bad",
}
_STATUS_PHRASES = {
    "STABLE": "converges to a stable equilibrium",
    "UNSTABLE": "stays at an unstable equilibrium",
    "MARGINAL": "converges to a marginally stable equilibrium",
    "OSCILLATING": "oscillates",
    "DIVERGED": "diverges",
    "UNFINISHED": "does not converge within the time limit of relax",
}
_WARNING_PREFIXES = {
    attractors.UNSTABLE_POINT: "Converged to an unstable equilibrium",
    attractors.DIFFERENT: "Ended in the basin of another attractor",
    attractors.UNDECIDED: "Attractor not determined",
    results.FAILED: "Failed by overflow or step size underflow",
}

TABLE_CAPTION = (
    "Each solver's fastest run within the target error, or else its most accurate run. Steps are summed over "
    "the patterns. A dash marks a count that the solver does not report, or code that needed no compilation."
)
ADJOINT_INTRODUCTION = (
    "The linear system T dv/dt = -v + Wᵀ D v + eps, whose equilibrium gives the gradient. It is formed at "
    "the first stable equilibrium in the batch, and integrated from zero over the same times."
)
NO_EQUILIBRIUM = (
    "No pattern converges to a stable equilibrium, so there is no adjoint system and no gradient."
)


def describe_problem(system: Network | VectorField, pattern_count: int, duration: float) -> str:
    """Return the subtitle of the report."""
    function = system.activation if isinstance(system, Network) else system.function
    name = function if isinstance(function, str) else getattr(function, "__name__", type(function).__name__)
    if isinstance(system, Network):
        subject = f"{system.size:,} {name} units in the {system.form} form"
    else:
        subject = f"Vector field {name} of dimension {system.size:,}"
    return f"{subject}, {pattern_count:,} pattern{'s' * (pattern_count > 1)}, duration {duration:g}"


def build_method_row(heading: str, entry: MethodResult) -> dict[str, Any]:
    """Return the table columns that solvers and gradient methods share."""
    point = entry.representative
    is_automatic = entry.name in ("auto", "stiff") and point.method
    return {
        heading: f"{entry.name} ({point.method})" if is_automatic else entry.name,
        "setting": _format_setting(entry, point),
        "error": None if point.error is None else f"{point.error:.1e}",
        "run": _format_duration(entry.seconds),
        "compile": _format_duration(entry.compile_seconds),
        "result": _create_badge(entry.outcome),
    }


def build_solver_rows(benchmark: SolverBenchmark) -> list[dict[str, Any]]:
    """Return a table row for each solver, keyed by column name."""
    rows = []
    for entry in benchmark.entries:
        row, point = build_method_row("solver", entry), entry.representative
        result, attractor = row.pop("result"), point.attractor and _create_badge(point.attractor)
        rows.append(
            row | {"steps": point.steps, "rejected": point.rejected, "attractor": attractor, "result": result}
        )
    return rows


def select_recommended(benchmark: SolverBenchmark, target: float) -> MethodResult | None:
    """Return the fastest correct solver, if a ranking is possible. Ties go to "auto", then to built-ins."""
    correct = [] if _get_unranked_reason(benchmark, target) else _select_correct(benchmark)
    tied = [entry for entry in correct if entry.seconds <= _TIE_RATIO * correct[0].seconds]
    return min(tied, key=lambda entry: (entry.name != "auto", entry.library != BUILTIN_LIBRARY), default=None)


def format_recommendation(benchmark: SolverBenchmark, target: float) -> str:
    """Return the recommendation as one sentence."""
    if (best := select_recommended(benchmark, target)) is None:
        return _get_unranked_reason(benchmark, target) or (
            f"No solver reached an error of {target:g} and the correct attractor; increase budget or target."
        )
    is_builtin = best.library == BUILTIN_LIBRARY
    name = f"solver={best.name!r}" if is_builtin else f"{best.library}'s {best.name.partition(':')[2]}"
    setting = _format_setting(best, best.representative)
    if best.setting_name == "rtol":
        setting += f" and atol={ATOL_RATIO * benchmark.scale * best.representative.setting:.3g}"
    sentence = (
        f"Use {name} with {setting}: it takes {_format_duration(best.seconds)} at an error below {target:g}"
    )
    for other in _select_correct(benchmark):
        if (other.library == BUILTIN_LIBRARY) != is_builtin:
            group = "solver of another library" if is_builtin else "built-in solver"
            return f"{sentence}; the fastest {group} ({other.name}) takes {_format_duration(other.seconds)}."
    return f"{sentence}."


def describe_attractors(benchmark: SolverBenchmark) -> tuple[str, Severity]:
    """Return the long-term behaviour of the reference and the runs that differ from it, with a severity."""
    counts = Counter(benchmark.attractors)
    phrases = [
        _STATUS_PHRASES[status] + (f" for {count} of {counts.total()} patterns" if len(counts) > 1 else "")
        for status, count in counts.items()
    ]
    sentences = [f"The reference solution {' and '.join(phrases)}."]
    for label, prefix in _WARNING_PREFIXES.items():
        runs = [
            f"{entry.name} ({', '.join(_format_setting(entry, point) for point in points)})"
            for entry in benchmark.entries
            if (points := [point for point in entry.points if label in (point.attractor, point.outcome)])
        ]
        if runs:
            sentences.append(f"{prefix}: {'; '.join(runs)}.")
    if len(sentences) > 1:
        return " ".join(sentences), "warning"
    return f"{sentences[0]} Every finished run has the same long-term behaviour.", "good"


def describe_gradients(entries: list[MethodResult], target: float) -> str:
    """Name the fastest method with a tolerance, any faster one, and those that missed the target."""
    accurate = [entry for entry in entries if entry.best is not None]
    adaptive = next((entry for entry in accurate if entry.setting_name == "tol"), None)
    clauses = [
        f"{entry.name} with {_format_setting(entry, entry.representative)} takes "
        + _format_duration(entry.seconds)
        + ("" if entry is adaptive else ", if that count is known in advance")
        for entry in sorted(accurate, key=lambda entry: entry is not adaptive)
        if entry is adaptive or entry is accurate[0]
    ]
    if inaccurate := [entry.name for entry in entries if entry.best is None]:
        clauses.append(f"{', '.join(inaccurate)} did not reach that error")
    return f"For an error of {target:g}, {'; '.join(clauses)}."


def describe_gradient_methods(is_network: bool) -> str:
    """Return the introduction of the section on gradients."""
    return (
        "The gradient of the squared output error at the first stable equilibrium in the batch, with respect "
        f"to the {'weights and the bias' if is_network else 'parameters'}. bptt is jax.grad through Euler "
        "steps of at most half the stability limit, with no checks. The other methods are those of "
        "ctrnn.gradient, and their times include the relaxation and its stability check."
    ) + " unrolled takes Euler steps of min(tau)." * is_network


def describe_methodology(target: float, budget: float, is_network: bool) -> list[str]:
    """Return the paragraphs that define the measurements."""
    scipy_equations = (
        "a NumPy right-hand side and the analytic Jacobian."
        if is_network
        else "a jit-compiled Jacobian. The right-hand side is jit-compiled too, unless the function runs "
        "faster directly on NumPy arrays. A compiled call includes JAX's dispatch time, so a very small "
        "system that uses jax.numpy can be faster in SciPy if it is rewritten in NumPy."
    )
    return [
        "The error of a run is the maximum over all state variables and output times of |x - reference| / "
        "max(s, |reference|). The scale s is 1, unless all states are much smaller. The reference is "
        f"solver='auto' at rtol={REFERENCE_RTOL:g}, and its error is estimated from a run at ten times that "
        f"tolerance. Each solver runs at rtol from 0.01 to 1e-10 with atol = {ATOL_RATIO:g}·s·rtol, starting "
        f"near {target:g}, until it has used {budget:g} s. Euler's method runs with decreasing step sizes.",
        "The built-in solvers are timed through ctrnn.simulate, including its validation of the arguments. "
        "Diffrax's solvers run in diffeqsolve under jit and vmap, the implicit ones with the chord method as "
        f"root finder. SciPy's solvers integrate one pattern at a time, with {scipy_equations}",
        f"A run time is the minimum of up to {MAX_REPEATS} runs on this machine. A compile time is the "
        "excess time of first calls, and is small for code that is cached in the process or on disk.",
        "A run's attractor is found by relaxing its final state under the final input. Two limit cycles or "
        "chaotic attractors count as the same if each variable covers the same range. The rates are the "
        "moduli of the Jacobian's eigenvalues, at the stiffest of several states of the first pattern.",
    ]


def _get_unranked_reason(benchmark: SolverBenchmark, target: float) -> str | None:
    if benchmark.reference_error > _MAX_REFERENCE_ERROR_RATIO * target:
        return (
            f"No solver can be ranked at an error of {target:g}: the trajectory is so sensitive that the "
            f"reference has an estimated error of {benchmark.reference_error:.0e}; shorten times."
        )
    if benchmark.motion <= target:
        return (
            f"Keep solver='auto': the state stays within {target:g} of x0, so this simulation cannot rank "
            "the solvers; use another x0 or u."
        )
    return None


def _select_correct(benchmark: SolverBenchmark) -> list[MethodResult]:
    incorrect = (attractors.DIFFERENT, attractors.UNSTABLE_POINT)
    return [entry for entry in benchmark.entries if entry.best and entry.best.attractor not in incorrect]


def _create_badge(label: str) -> Badge:
    return Badge(label, _SEVERITIES.get(label, "warning"))


def _format_duration(seconds: float) -> str:
    if not seconds:
        return "–"
    return f"{seconds * 1e3:.3g} ms" if round(seconds, 3) < 1 else f"{seconds:.3g} s"


def _format_setting(entry: MethodResult, point: Measurement) -> str:
    return f"{entry.setting_name}={point.setting:{'d' if entry.setting_name == 'steps' else '.3g'}}"
