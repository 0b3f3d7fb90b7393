"""The loss on trials and its gradient in float64: by BPTT for Euler steps, and otherwise by the adjoint."""

import dataclasses
from typing import Any

import jax
import numpy as np

from ctrnn.core.arrays import Array, convert_to_numpy
from ctrnn.core.status import ConvergenceError
from ctrnn.core.validation import validate_choice, validate_number
from ctrnn.learning.keywords import reject_keywords
from ctrnn.learning.losses import Loss, validate_loss
from ctrnn.learning.parameters import get_parameters
from ctrnn.learning.trajectory.adaptive_steps import SOLVERS, AdaptiveSolver, integrate_trials
from ctrnn.learning.trajectory.adjoint import differentiate_by_adjoint
from ctrnn.learning.trajectory.fixed_steps import (
    StepGrid,
    build_euler_grid,
    compute_grid_loss,
    differentiate_grid_loss,
)
from ctrnn.learning.trajectory.model import build_model
from ctrnn.learning.trajectory.problem import TrajectoryProblem, apply_learned
from ctrnn.learning.trajectory.trials import Trials, require_concrete, validate_trial_times, validate_trials
from ctrnn.systems.equations import Map
from ctrnn.systems.network import Network
from ctrnn.systems.system import System

DEFAULT_TOL = 1e-8

_compute_state_loss = jax.jit(TrajectoryProblem.compute_loss)


@dataclasses.dataclass
class TrajectoryTask:
    """A problem, its times, and the integration that defines its loss. Use it under `use_float64()`."""

    net: System
    problem: TrajectoryProblem
    times: Array  # (1, T) or (K, T)
    grid: StepGrid | None  # for a Map, or if dt was given
    solver: AdaptiveSolver

    def validate_trials(self, u: Any, y: Any, source: str = "") -> Trials:
        """Validate inputs and targets. `source` prefixes their names in error messages."""
        return validate_trials(self.net, u, y, self.times, self.problem.x0, source)

    def get_all_variables(self) -> dict[str, Any]:
        """Return every variable that can be learned, at its current value."""
        names = ("tau", "x0") if isinstance(self.net, Network) else ("x0",)
        return {"parameters": get_parameters(self.net)} | self.get_extra_variables(names)

    def get_extra_variables(self, names: tuple[str, ...]) -> dict[str, Array]:
        """Return the learned variables for those of "tau" and "x0" that are in `names`."""
        variables = {"tau": ("log_tau", np.zeros(self.net.size)), "x0": ("x0", self.problem.x0)}
        return dict(variables[name] for name in names)

    def add_penalties(self, rate_penalty: Any, weight_penalty: Any) -> "TrajectoryTask":
        """Return the task with the validated penalties. A penalty of zero compiles to nothing."""
        problem = dataclasses.replace(
            self.problem,
            rate_penalty=np.float64(validate_number("rate_penalty", rate_penalty, minimum=0)) or None,
            weight_penalty=np.float64(validate_number("weight_penalty", weight_penalty, minimum=0)) or None,
        )
        return dataclasses.replace(self, problem=problem)

    def replace_tolerance(self, rtol: float) -> "TrajectoryTask":
        """Return the task with another tolerance. A switch to the implicit method applies to both."""
        return dataclasses.replace(self, solver=dataclasses.replace(self.solver, rtol=rtol))

    def compute_loss(self, learned: Any, trials: Trials) -> float:
        """Return the loss, which is infinite if the integration fails."""
        if self.grid is not None:
            loss = compute_grid_loss(learned, self.problem, trials, self.grid, None, np.float64)
        else:
            problem, start = apply_learned(learned, self.problem, trials)
            try:
                states, _ = self.solver.run(integrate_trials, problem.model, np.asarray(start), trials)
            except ConvergenceError:
                return np.inf
            loss = _compute_state_loss(problem, states, trials)
        return float(loss) if np.isfinite(loss) else np.inf

    def differentiate_loss(self, learned: Any, trials: Trials) -> tuple[float, Any]:
        """Return the loss and its gradient in NumPy. Raise ConvergenceError unless they are finite."""
        if self.grid is None:
            result = self.solver.run(differentiate_by_adjoint, learned, self.problem, trials)
        else:
            result = differentiate_grid_loss(learned, self.problem, trials, self.grid, None, np.float64)
        loss, gradient = convert_to_numpy(result)
        require_finite(loss, gradient, has_fixed_steps=self.grid is not None)
        return float(loss), gradient


def require_finite(loss: Array, gradient: Any, *, has_fixed_steps: bool) -> None:
    """Raise ConvergenceError if the loss or its gradient is not finite."""
    if not np.isfinite(loss):
        cause = "the state diverged (a smaller dt may prevent that), or " if has_fixed_steps else ""
        raise ConvergenceError(
            f"the loss is {loss}: {cause}the output, the loss or its derivative is undefined"
        )
    if not all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(gradient)):
        raise ConvergenceError(
            "the gradient is not finite: it exploded along the trajectory (use shorter trials or weaker "
            "weights), or the function has no derivative there, such as sqrt at 0"
        )


def validate_task(
    net: System, times: Any, x0: Any, dt: Any, loss: Loss | None, solver: Any = "auto", tol: Any = DEFAULT_TOL
) -> TrajectoryTask:
    """Validate the arguments that define a trajectory's loss. Call it under `use_float64()`."""
    times, x0 = validate_trial_times(times), net.validate_state(x0)
    require_concrete(net, x0, dt, tol)
    require_concrete(model := build_model(net))
    if isinstance(net, Map):
        if dt is not None and dt != net.dt:
            raise ValueError(f"a Map has its own time step, {net.dt:g}: omit dt; got dt = {dt!r}")
        dt = net.dt
    grid = None
    if dt is not None:
        reject_keywords("Euler steps and maps", solver=solver != "auto", tol=tol != DEFAULT_TOL)
        grid = build_euler_grid(times, validate_number("dt", dt, greater_than=0), is_map=isinstance(net, Map))
    solver, tol = validate_choice("solver", solver, SOLVERS), validate_number("tol", tol, greater_than=0)
    problem = TrajectoryProblem(model, x0, validate_loss(loss, net.output_size))
    return TrajectoryTask(net, problem, times, grid, AdaptiveSolver.from_name(solver, tol))
