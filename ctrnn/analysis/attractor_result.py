"""The description of one attractor."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.records import format_value
from ctrnn.core.status import Status
from ctrnn.linalg.eigenvalues import MAX_FULL_SPECTRUM_SIZE, compute_leading_eigenvalues
from ctrnn.spectrum import Stability
from ctrnn.systems.dynamical_system import DynamicalSystem

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Attractor:
    """The long-term motion from one start. For a map, times and exponents are in the time unit of dt.

    Attributes:
        kind: "equilibrium", "cycle", "torus" or "chaos"; with `throw=False` also "diverged" or "undecided".
            A cycle of a map is a periodic orbit or an invariant circle.
        lyapunov: The largest Lyapunov exponents, in decreasing order.
        uncertainty: Their standard errors.
        times: The times of `orbit`, of shape (T,).
        orbit: Samples of the motion, of shape (T, N). For a periodic orbit they cover one period.
        period: The period of a cycle, and otherwise None. On an invariant circle it is the mean time of one
            revolution.
        multipliers: The Floquet multipliers of a cycle, or those of a map's fixed point, and otherwise None.
            On an invariant circle they are exp(lyapunov · period).
        status: The stability of an equilibrium, and otherwise None. A start exactly on a saddle stays there.
        is_neutral: Whether this is a marginal equilibrium, or a cycle that does not attract its neighbours.
        is_discrete: Whether the system is a map.
        is_invariant_circle: Whether this is a cycle of a map on which the motion does not repeat exactly.
    """

    kind: str
    lyapunov: Array
    uncertainty: Array
    times: Array
    orbit: Array
    period: float | None = None
    multipliers: Array | None = None
    status: Status | None = None
    is_neutral: bool = False
    is_discrete: bool = False
    is_invariant_circle: bool = False

    @property
    def x(self) -> Array:
        """A state on the attractor."""
        return self.orbit[-1]

    @property
    def name(self) -> str:
        """`kind`, or the more specific term that applies to a map."""
        cycle = "invariant circle" if self.is_invariant_circle else "periodic orbit"
        names = {"equilibrium": "fixed point", "cycle": cycle} if self.is_discrete else {}
        return names.get(self.kind, self.kind)

    def scale_states(self, units: Array) -> Self:
        """Return the attractor with its states multiplied by `units`."""
        return dataclasses.replace(self, orbit=self.orbit * units)

    def plot(
        self, ax: "Axes | None" = None, *, basis: Any = None, trajectories: Any = None, dimensions: Any = None
    ) -> "Axes":
        """Plot the orbit, in a projection if the system has more variables than the plot.

        Args:
            ax: The axes to draw on. Default: those of a new figure.
            basis: The directions to project on, as the columns of an array (N, 2) or (N, 3). Default: the
                principal components of `trajectories`, or else of the orbit.
            trajectories: Trials to overlay: an array (T, N) or (K, T, N), a `Trajectory`, or a list of them.
            dimensions: 2 or 3. Default: that of `basis` or `ax`, or else 2.

        Returns:
            The axes.

        Raises:
            ValueError: If a shape does not match the system or `ax`.
        """
        from ctrnn.analysis.plots import plot_attractor
        from ctrnn.analysis.projection import View

        return plot_attractor(self, View(len(self.x), ax, basis, trajectories, dimensions))

    def __repr__(self) -> str:
        name = "" if self.name == self.kind else f" ({self.name})"
        period = f", period={self.period:.7g}" if self.period else ""
        status = "" if self.status is None else f", status={self.status.name}"
        return (
            f"Attractor(kind={self.kind!r}{name}{status}{period}, lyapunov={format_value(self.lyapunov[:6])})"
        )


def describe_equilibrium(flow: DynamicalSystem, x: Array, status: int) -> Attractor:
    """Return the result for an equilibrium. For a large flow it has only the leading exponents."""
    multipliers = None
    if len(x) > MAX_FULL_SPECTRUM_SIZE and not flow.is_discrete:
        exponents = -compute_leading_eigenvalues(flow.linearize_residual(x), flow.tau).real
    else:
        stability = Stability.from_states(flow, x)
        exponents = -stability.eigenvalues.real
        multipliers = stability.jacobian_eigenvalues if flow.is_discrete else None
    return Attractor(
        "equilibrium",
        exponents,
        np.zeros(len(exponents)),
        np.zeros(1),
        x[None],
        multipliers=multipliers,
        status=Status(status),
        is_neutral=bool(status == Status.MARGINAL),
        is_discrete=flow.is_discrete,
    )


def describe_failure(kind: str, x: Array) -> Attractor:
    """Return the result of a run that ended at x as "diverged" or "undecided"."""
    return Attractor(kind, np.zeros(0), np.zeros(0), np.zeros(1), x[None])
