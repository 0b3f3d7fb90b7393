"""The quantities that the report gives for one equilibrium."""

import dataclasses
from typing import Any

import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.status import Status
from ctrnn.linalg.eigenvalues import (
    LEADING_EIGENVALUE_COUNT,
    MAX_FULL_SPECTRUM_SIZE,
    compute_leading_eigenvalues,
)
from ctrnn.spectrum import Stability, classification
from ctrnn.systems.dynamical_system import DynamicalSystem

_SETTLING_DECAYS = np.log(100)  # the slowest mode falls to 1% in the settling time
_MIN_RELATIVE_FREQUENCY = 1e-6  # rounding gives a double real eigenvalue an imaginary part of sqrt(eps)


@dataclasses.dataclass(frozen=True)
class EquilibriumSummary:
    """The fields are JSON keys. One that was not computed, or does not apply, is None."""

    x: Array
    kind: str
    stable: bool
    margin: float
    eigenvalues: Array
    unstable_directions: int | None
    settling_time: float | None = None
    stiffness: float | None = None
    max_euler_step: float | None = None
    transient_gain: float | None = None
    multipliers: Array | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields by name. Only a map has "multipliers"."""
        return {
            name: value for name, value in vars(self).items() if name != "multipliers" or value is not None
        }


def needs_partial_spectrum(flow: DynamicalSystem) -> bool:
    """Return whether only leading eigenvalues are computed. A map's least stable ones are not leftmost."""
    return len(flow.tau) > MAX_FULL_SPECTRUM_SIZE and not flow.is_discrete


def summarize_equilibrium(
    flow: DynamicalSystem, x: Array, stability: Stability, *, include_gain: bool
) -> EquilibriumSummary:
    """Return the summary from the whole spectrum."""
    is_stable, margin, rates = bool(stability.stable), float(stability.margin), stability.eigenvalues
    is_stable_flow = is_stable and not flow.is_discrete
    return EquilibriumSummary(
        x,
        stability.kind,
        is_stable,
        margin,
        rates,
        stability.unstable_directions,
        settling_time=_SETTLING_DECAYS / float(rates.real.min()) if is_stable else None,
        stiffness=float(abs(rates).max() / margin) if is_stable_flow else None,
        max_euler_step=float(stability.max_euler_step) if is_stable_flow else None,
        transient_gain=float(stability.transient_gain) if is_stable and include_gain else None,
        multipliers=stability.jacobian_eigenvalues if flow.is_discrete else None,
    )


def summarize_large_equilibrium(flow: DynamicalSystem, x: Array, is_known_stable: bool) -> EquilibriumSummary:
    """Return the summary from the leading eigenvalues.

    Arnoldi's method can miss one, so it can show that a point is unstable, but not that it is stable.
    """
    rates = compute_leading_eigenvalues(flow.linearize_residual(x), flow.tau)
    margin, band = float(rates[0].real), classification.MARGINAL_RATE / flow.tau.max()
    if is_known_stable and margin > 0:
        kind = "spiral" if abs(rates.imag).max() > _MIN_RELATIVE_FREQUENCY * margin else "node"
        return EquilibriumSummary(x, kind, True, margin, rates, 0, _SETTLING_DECAYS / margin)
    if margin >= -band and (stability := Stability.from_states(flow, x)).status == Status.STABLE:
        summary = summarize_equilibrium(flow, x, stability, include_gain=False)
        return dataclasses.replace(summary, eigenvalues=summary.eigenvalues[:LEADING_EIGENVALUE_COUNT])
    unstable_count = int((rates.real < -band).sum())
    if unstable_count == LEADING_EIGENVALUE_COUNT:
        return EquilibriumSummary(x, "unclassified", False, margin, rates, None)
    return EquilibriumSummary(
        x, "saddle" if unstable_count else "marginal", False, margin, rates, unstable_count
    )
