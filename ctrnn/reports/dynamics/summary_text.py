"""The sentences of the report."""

import math
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from ctrnn.analysis import Attractor
from ctrnn.core.status import Status
from ctrnn.linalg.eigenvalues import LEADING_EIGENVALUE_COUNT
from ctrnn.presentation.page import Severity, format_cell
from ctrnn.reports.dynamics.phase_space import PatternResult, PhaseSpaceSummary
from ctrnn.systems.network import Network
from ctrnn.systems.network_flow import NetworkFlow
from ctrnn.systems.system import System

if TYPE_CHECKING:
    from ctrnn.reports.dynamics.report import Analysis

PARTIAL_SPECTRUM_NOTE = (
    "This system is large, so only the rightmost part of each Jacobian's spectrum is given: the "
    f"{LEADING_EIGENVALUE_COUNT} eigenvalues of T⁻¹L with the smallest real parts. "
    "Stiffness, Euler steps and transient gain are omitted."
)
_POINT_NAMES = {
    "node": "stable point",
    "spiral": "stable point",
    "continuum": "continuum of equilibria",
    "marginal": "marginal point",
    "saddle": "saddle",
    "source": "source",
    "unclassified": "unstable point",
}
_OUTCOME_PHRASES = {
    "diverged": "grew without bound",
    "marginal": "reached or approached a marginally stable equilibrium",
    "unstable": "stopped on an unstable equilibrium",
    "undecided": "were not classified within the budget",
}
_STATUS_PHRASES = {
    Status.UNSTABLE: "on an unstable equilibrium",
    Status.MARGINAL: "on a marginal equilibrium",
    Status.OSCILLATING: "oscillating",
    Status.DIVERGED: "diverging",
    Status.UNFINISHED: "unfinished",
}
_MAX_DECIMALS = 8  # beyond them an estimate is shown in exponent notation


def format_count(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 saddle" or "4 equilibria"."""
    plural = noun.replace("ium", "ia").replace("uum", "ua")
    return f"{count:,} {noun if count == 1 else plural + 's' * (plural == noun)}"


def format_list(items: list[str]) -> str:
    """Return "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def format_percentage(fraction: float) -> str:
    """Return a percentage that is never rounded to 0% or 100%."""
    return f"{fraction:.0%}" if fraction in (0, 1) or 0.05 < fraction < 0.95 else f"{100 * fraction:.3g}%"


def format_estimate(value: float, error: float) -> str:
    """Return text such as "0.0102 ± 0.0008", with as many decimals as the error justifies."""
    decimals = max(-math.floor(math.log10(max(error, 1e-6 * abs(value), 1e-300) / 3)), 0)
    if decimals > _MAX_DECIMALS:
        return f"{value:.3g} ± {error:.1g}"
    return f"{round(value, decimals) + 0:.{decimals}f} ± {error:.{decimals}f}"


def get_function_name(function: object) -> str:
    """Return a name for an activation or an equation that is the same on every run."""
    return function if isinstance(function, str) else getattr(function, "__name__", "custom")


def get_equilibrium_noun(summary: PhaseSpaceSummary) -> str:
    """Return "fixed point" for a map, and otherwise "equilibrium"."""
    return "fixed point" if summary.equilibria.flow.is_discrete else "equilibrium"


def describe_system(net: System) -> str:
    """Return one line that shows the settings, including any unintended defaults."""
    if not isinstance(net, Network):
        dt, bounds = getattr(net, "dt", None), getattr(net, "bounds", None)
        kind = "vector field" if dt is None else f"map with dt = {dt:g}"
        box = "no bounds" if bounds is None else f"bounds within {np.min(bounds):g} to {np.max(bounds):g}"
        return f"{kind}, {format_count(net.size, 'variable')}, {format_count(net.input_size, 'input')}, {box}"
    bias, tau = (
        " to ".join(map(format_cell, np.unique([each.min(), each.max()]))) for each in (net.bias, net.tau)
    )
    units, activation = format_count(net.size, "unit"), get_function_name(net.activation)
    return f"{units}, {activation}, {net.form} form, bias = {bias}, tau = {tau}"


def describe_attractor(attractor: Attractor) -> str:
    """Return a noun phrase for an attractor that is no equilibrium."""
    if attractor.kind == "torus":
        return "a torus (quasiperiodic motion)"
    if attractor.kind == "chaos":
        exponent = format_estimate(attractor.lyapunov[0], attractor.uncertainty[0])
        return f"a chaotic attractor (largest Lyapunov exponent {exponent})"
    period = f"period {attractor.period:.7g}"
    if attractor.is_neutral:
        return f"a family of closed orbits of {period}, none of which attracts"
    if attractor.is_invariant_circle:
        return f"an invariant circle (an oscillation of mean {period})"
    return f"a {'periodic orbit' if attractor.is_discrete else 'limit cycle'} of {period}"


def describe_verdict(analysis: "Analysis") -> tuple[str, Severity]:
    """Return the opening sentences of the report, and their severity."""
    if analysis.patterns:
        return _describe_patterns(analysis.patterns, get_equilibrium_noun(analysis.phase_space))
    if analysis.contraction:
        return "Globally stable: every start settles on the one equilibrium, whatever the input.", "good"
    text, severity = describe_basins(analysis.phase_space)
    return f"{text} {describe_equilibria(analysis.phase_space)}", severity


def _describe_patterns(patterns: list[PatternResult], noun: str) -> tuple[str, Severity]:
    failures = Counter(pattern.status for pattern in patterns if pattern.status != Status.STABLE)
    wrong_count = sum(pattern.recalled is False for pattern in patterns)
    recall = "" if patterns[0].recalled is None else " Each is recalled exactly."
    if wrong_count:
        recall = f" {wrong_count:,} {'is' if wrong_count == 1 else 'are'} not recalled exactly."
    if failures:
        causes = format_list(
            [f"{count:,} {_STATUS_PHRASES[status]}" for status, count in sorted(failures.items())]
        )
        total = format_count(len(patterns), "pattern")
        return f"{failures.total():,} of {total} did not reach a stable {noun}: {causes}.{recall}", "bad"
    margin = min(pattern.point.margin for pattern in patterns if pattern.point)
    subject = "The pattern settles" if len(patterns) == 1 else f"All {len(patterns):,} patterns settle"
    text = f"{subject} on a stable {noun}, with a margin of at least {format_cell(margin)}.{recall}"
    return text, "warning" if wrong_count else "good"


def _get_system_noun(summary: PhaseSpaceSummary) -> str:
    flow = summary.equilibria.flow
    return "network" if isinstance(flow, NetworkFlow) else "map" if flow.is_discrete else "system"


def describe_basins(summary: PhaseSpaceSummary) -> tuple[str, Severity]:
    """Return the outcomes of the random starts, and their severity."""
    basins, system = summary.basins, _get_system_noun(summary)
    noun = f"stable {get_equilibrium_noun(summary)}"
    total, stable_count = f"{len(basins.starts):,} random starts", basins.kinds.count("equilibrium")
    target = f"the same {noun}" if stable_count == 1 else f"one of {format_count(stable_count, noun)}"
    if stable_count == len(basins.kinds):
        return f"The {system} settles: each of {total} reached {target}.", "good"
    parts = []
    if stable_count:
        percentage = format_percentage(basins.shares[np.equal(basins.kinds, "equilibrium")].sum())
        parts.append(f"{percentage} reached {target.replace('the same', 'a')}")
    fractions: dict[str, list[float]] = {}
    for kind, attractor, fraction in zip(basins.kinds, basins.attractors, basins.shares, strict=True):
        if kind != "equilibrium":
            phrase = f"went to {describe_attractor(attractor)}" if attractor else _OUTCOME_PHRASES[kind]
            fractions.setdefault(phrase, []).append(fraction)
    for phrase, values in fractions.items():
        multiplicity = f" (there are {len(values)} such)" * (len(values) > 1)
        parts.append(f"{format_percentage(sum(values))} {phrase}{multiplicity}")
    details = f"Of {total}, {format_list(parts)}."
    if summary.equilibria.complete and not len(summary.equilibria):
        return f"The {system} cannot settle. {details}", "bad"
    if set(basins.kinds) <= {"equilibrium", "marginal"}:
        return f"The {system} settles, but with marginal stability. {details}", "warning"
    if set(basins.kinds) <= {"equilibrium", "marginal", "undecided"}:
        return f"It is not clear that the {system} settles. {details}", "warning"
    if stable_count:
        return f"The {system} does not always settle. {details}", "warning"
    return f"The {system} does not settle. {details}", "bad"


def describe_equilibria(summary: PhaseSpaceSummary) -> str:
    """Return how many equilibria there are of each kind, and whether the list is complete."""
    result, noun = summary.equilibria, get_equilibrium_noun(summary)
    if not len(result) and result.index_ok is False:
        return "The search found no equilibrium, though at least one exists."
    if not len(result):
        return "It has no equilibrium." if result.complete else f"No {noun} was found."
    kinds = [
        "continuum" if row in result.continua else point.kind for row, point in enumerate(summary.points)
    ]
    counts = Counter(_POINT_NAMES[kind] for kind in kinds)
    names = [name for name in dict.fromkeys(_POINT_NAMES.values()) if counts[name]]
    if result.complete and len(result) == 1:
        return f"It has exactly one equilibrium, {'an' if names[0][0] == 'u' else 'a'} {names[0]}."
    parts = format_list([format_count(counts[name], name) for name in names])
    if result.complete:
        return f"It has exactly {format_count(len(result), noun)}: {parts}."
    caveat = "at least one more exists" if result.index_ok is False else "there may be more"
    return f"The search found {parts}; {caveat}."


def describe_completeness(summary: PhaseSpaceSummary) -> str:
    """Return the evidence that the list of equilibria is complete."""
    result = summary.equilibria
    rank = f" The weights have rank {result.rank}." if result.rank < result.x.shape[1] else ""
    if result.complete:
        return f"This list is proved complete, by {result.proof}.{rank}"
    text = "This list comes from a search, and is not proved complete."
    if result.index_ok is not None:
        meaning = (
            "as they must; a pair could still be missing" if result.index_ok else "not to 1: one is missing"
        )
        text += f" The signs of det L add up to {result.index_sum}, {meaning}."
    return text + rank


def describe_global_stability(analysis: "Analysis") -> str:
    """Return what can be proved about every trajectory."""
    summary, system = analysis.phase_space, _get_system_noun(analysis.phase_space)
    has_unstable_point = any(not point.stable and point.kind != "marginal" for point in summary.points)
    has_other_outcome = {"cycle", "torus", "chaos", "diverged"} & set(summary.basins.kinds)
    if analysis.contraction:
        text = (
            f"Global stability is proved by contraction: {analysis.contraction}. Under any constant input "
            "there is one equilibrium, and every start reaches it."
        )
    elif has_unstable_point or len(summary.points) > 1 or has_other_outcome:
        noun = get_equilibrium_noun(summary)
        text = f"The {system} is not globally stable: no single {noun} attracts every start."
    elif system == "network":
        text = "Global stability could not be proved: no contraction was found."
    else:
        text = "Global stability is not proved: the contraction tests apply only to a Network."
    if analysis.has_energy:
        text += (
            " The weights are symmetric, up to a scale for each unit, so the network has an energy that "
            "never increases. It cannot oscillate: every bounded trajectory converges."
        )
    return text
