"""Initial value problems: `simulate`, and `advance_states` for the algorithms that build on it.

Both build a `problem`. `selection` lists the stages that solve it, each with one of the `methods`, and the
`driver` runs each stage in one of the compiled `loops`. Inside a JAX transformation, `derivatives` replaces
the driver.
"""

from ctrnn.solvers.advancing import TrajectorySegment, advance_states
from ctrnn.solvers.inputs import Signal
from ctrnn.solvers.selection import SOLVERS, validate_solver
from ctrnn.solvers.simulation import simulate
from ctrnn.solvers.trajectory import StepHistory, Trajectory

__all__ = [
    "SOLVERS",
    "Signal",
    "StepHistory",
    "Trajectory",
    "TrajectorySegment",
    "advance_states",
    "simulate",
    "validate_solver",
]
