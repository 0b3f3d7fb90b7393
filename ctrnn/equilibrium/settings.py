"""The keywords that `relax`, `gradient` and `train` share."""

from typing import Any, NamedTuple

from ctrnn.core.arrays import Array
from ctrnn.core.validation import validate_choice, validate_count, validate_number
from ctrnn.execution.devices import Devices, validate_devices
from ctrnn.solvers import validate_solver
from ctrnn.systems.dynamical_system import DynamicalSystem

DEFAULT_MAX_TIME = 65_532.0  # in units of the time scale: 4 + 8 + 16 + ..., over fourteen windows
DEFAULT_MAX_STEPS = 1_000_000


class RelaxationSettings(NamedTuple):
    """The validated keywords of `relax`."""

    solver: Any
    tol: Array
    check: str
    dt: Array | None
    max_time: Array | None
    max_steps: int
    devices: Devices

    @property
    def uses_newton(self) -> bool:
        """Whether Newton's method may replace the end of the integration."""
        return isinstance(self.solver, str) and self.solver == "auto" and self.dt is None

    @property
    def uses_fast_path(self) -> bool:
        """Whether the fast path may run. It cannot enforce a user's `max_time` or `max_steps`."""
        return self.uses_newton and self.max_time is None and self.max_steps >= DEFAULT_MAX_STEPS

    def compute_max_time(self, flow: DynamicalSystem) -> Array:
        """Return `max_time` in units of `flow.time_scale`."""
        return DEFAULT_MAX_TIME if self.max_time is None else self.max_time / flow.time_scale


def validate_settings(
    solver: Any = "auto",
    tol: Any = 1e-8,
    check: str = "auto",
    dt: Any = None,
    max_time: Any = None,
    max_steps: Any = DEFAULT_MAX_STEPS,
    devices: Any = None,
    **unknown: Any,
) -> RelaxationSettings:
    """Validate the keywords of `relax`, and reject any other."""
    if unknown:
        raise ValueError(
            f"unknown keyword {', '.join(map(repr, unknown))}: the keywords that are passed on to relax are "
            f"{', '.join(RelaxationSettings._fields)}"
        )
    return RelaxationSettings(
        solver,
        validate_number("tol", tol, greater_than=0),
        validate_choice("check", check, ("auto", "eigenvalues")),
        validate_solver(solver, dt),
        None if max_time is None else validate_number("max_time", max_time, greater_than=0),
        validate_count("max_steps", max_steps, maximum=2**30),
        validate_devices(devices),
    )
