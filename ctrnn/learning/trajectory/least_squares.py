"""Levenberg-Marquardt for a system with few parameters, with the Jacobian by forward-mode differentiation.

A step solves (JᵀJ + mu D) step = -Jᵀr. D holds the largest diagonal of JᵀJ so far (Moré, 1978), so the steps
do not depend on the parameters' units. mu follows the ratio of the actual to the predicted reduction
(Nielsen, 1999). Without `dt` the residuals come from the adaptive solver, so every loss is accurate.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from ctrnn.core.arrays import Array
from ctrnn.core.status import ConvergenceError
from ctrnn.execution.interrupts import guard_kernel
from ctrnn.learning.loop import Epoch
from ctrnn.learning.trainer import Learned
from ctrnn.learning.trajectory.adaptive_steps import advance_trials, initialize_forward, integrate_trials
from ctrnn.learning.trajectory.fixed_steps import StepGrid, integrate_on_grid
from ctrnn.learning.trajectory.problem import TrajectoryProblem, apply_learned
from ctrnn.learning.trajectory.task import TrajectoryTask, require_finite
from ctrnn.learning.trajectory.trials import Trials
from ctrnn.solvers.methods.base import Method
from ctrnn.systems.network import Network

_INITIAL_DAMPING, _MIN_DAMPING = 0.1, 1e-14  # relative to D
_MIN_DAMPING_FACTOR = 0.1  # the largest reduction of the damping after an accepted step
_MAX_REJECTED_STEPS = 12  # in a row; the damping has then grown by a factor of 2^78
_MIN_REDUCTION, _MAX_STALLED_STEPS = 1e-7, 3  # relative to the loss; one small step may reflect high damping
# A trial step may multiply the solver's steps by this factor, plus enough steps to detect stiffness.
_MAX_STEP_GROWTH, _MIN_STEP_LIMIT = 10, 5000


def _flatten_residuals(problem: TrajectoryProblem, states: Array, trials: Trials) -> Array:
    return ravel_pytree(problem.compute_residuals(states, trials))[0]


def _compute_traced_residuals(
    learned: Learned, problem: TrajectoryProblem, trials: Trials, steps: Any, method: Method | None
) -> Array:
    """Return the residuals. `steps` is a grid, or the tolerance and the step limit of `method`."""
    problem = problem.apply_learned(learned)
    if isinstance(steps, StepGrid):
        states = integrate_on_grid(problem, trials, steps, is_forward_mode=True)
    else:
        start = initialize_forward(problem.get_start(trials), trials)
        states = advance_trials(problem.model, trials, *start, *steps, method=method)[1]
    return _flatten_residuals(problem, states, trials)


def _compute_traced_jacobian(
    learned: Learned, problem: TrajectoryProblem, trials: Trials, steps: Any, method: Method | None
) -> Array:
    vector, unravel = ravel_pytree(learned)
    return jax.jacfwd(
        lambda vector: _compute_traced_residuals(unravel(vector), problem, trials, steps, method)
    )(vector)


_compute_state_residuals = jax.jit(_flatten_residuals)
_compute_grid_residuals = jax.jit(functools.partial(_compute_traced_residuals, method=None))
_compute_jacobian = guard_kernel(jax.jit(_compute_traced_jacobian, static_argnames="method"))


@dataclasses.dataclass
class LeastSquaresTrainer:
    """Takes one accepted step in each epoch."""

    task: TrajectoryTask
    trials: Trials
    is_free: Array  # for each entry of the flattened variables
    rollback_count: int = 0  # trial steps on which the integration failed
    _step_limit: int | None = None
    _attempt_count: int = 0  # of the last integration

    def iterate_epochs(self, learned: Learned) -> Iterator[Epoch[Learned]]:
        """Yield the start and every accepted step, until the loss stops decreasing."""
        residuals = self._compute_residuals(learned)
        require_finite(loss := residuals @ residuals / 2, None, has_fixed_steps=self.task.grid is not None)
        matrix, gradient = self._build_normal_equations(learned, residuals)
        require_finite(loss, matrix, has_fixed_steps=self.task.grid is not None)
        yield Epoch(learned, loss)
        damping, curvatures, stalled_count = _INITIAL_DAMPING, 0.0, 0
        while np.isfinite(matrix).all() and matrix.any():
            curvatures = np.maximum(curvatures, np.diag(matrix))
            # A network's parameters share one unit, and a saturated one must not take huge steps.
            is_uniform = isinstance(self.task.net, Network) | (curvatures == 0)
            scales = np.where(is_uniform, np.mean(curvatures), curvatures) ** -0.5
            eigenvalues, basis = np.linalg.eigh(scales[:, None] * matrix * scales)
            eigenvalues, components = eigenvalues.clip(0), basis.T @ (scales * gradient)
            for attempt in range(_MAX_REJECTED_STEPS):
                coordinates = components / (eigenvalues + damping)
                predicted = coordinates @ (components + damping * coordinates) / 2
                if not predicted > np.finfo(float).eps * loss:
                    return
                candidate = self._add_step(learned, -scales * (basis @ coordinates))
                residuals, reduction = self._measure_reduction(candidate, loss)
                if reduction > 0:
                    break
                damping *= 2 ** (attempt + 1)
            else:
                return
            factor = max(1 - (2 * min(reduction / predicted, 1) - 1) ** 3, _MIN_DAMPING_FACTOR)
            damping = max(factor * damping, _MIN_DAMPING)
            stalled_count = stalled_count + 1 if reduction < _MIN_REDUCTION * loss else 0
            learned, loss = candidate, residuals @ residuals / 2
            yield Epoch(learned, loss)
            if stalled_count >= _MAX_STALLED_STEPS:
                return
            matrix, gradient = self._build_normal_equations(learned, residuals)

    def _add_step(self, learned: Learned, step: Array) -> Learned:
        leaves, structure = jax.tree.flatten(learned)
        change = np.zeros(len(self.is_free))
        change[self.is_free] = step
        parts = np.split(change, np.cumsum([leaf.size for leaf in leaves])[:-1])
        pairs = zip(leaves, parts, strict=True)
        return jax.tree.unflatten(
            structure, [np.asarray(old + part.reshape(old.shape)) for old, part in pairs]
        )

    def _measure_reduction(self, learned: Learned, loss: float) -> tuple[Array, float]:
        """Return the residuals at a trial step, and by how much it reduces `loss`."""
        try:
            residuals = self._compute_residuals(learned)
            with np.errstate(all="ignore"):
                if np.isfinite(new_loss := residuals @ residuals / 2):
                    return residuals, loss - new_loss
        except ConvergenceError:
            pass
        self.rollback_count += 1
        return None, -np.inf

    def _compute_residuals(self, learned: Learned) -> Array:
        task, trials = self.task, self.trials
        if task.grid is not None:
            return np.asarray(_compute_grid_residuals(learned, task.problem, trials, task.grid))
        problem, start = apply_learned(learned, task.problem, trials)
        solver = dataclasses.replace(task.solver, max_steps=self._step_limit)
        states, cursor = solver.run(integrate_trials, problem.model, np.asarray(start), trials)
        self._attempt_count = int(np.max(cursor.control.attempt_count))
        return np.asarray(_compute_state_residuals(problem, states, trials))

    def _build_normal_equations(self, learned: Learned, residuals: Array) -> tuple[Array, Array]:
        """Return JᵀJ and Jᵀr at the variables whose residuals were computed last."""
        task, method = self.task, None
        steps: Any = task.grid
        if steps is None:
            self._step_limit = _MIN_STEP_LIMIT + _MAX_STEP_GROWTH * self._attempt_count
            steps, method = (task.solver.rtol, self._step_limit), task.solver.method
        jacobian = _compute_jacobian(learned, task.problem, self.trials, steps, method=method)
        jacobian = np.asarray(jacobian)[:, self.is_free]
        with np.errstate(all="ignore"):
            return jacobian.T @ jacobian, jacobian.T @ residuals
