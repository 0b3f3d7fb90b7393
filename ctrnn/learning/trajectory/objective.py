"""The objective of training on trajectories, and the control of its step size.

Without `dt`, updates use the cheapest approximation whose loss agrees with that of the adaptive solver. Level
0 takes first-order steps, level 1 second-order steps, and each further level halves them. After the last
level the adjoint supplies the gradient. The losses are compared at the start, at growing intervals,
after each large decrease and before the target counts as reached, so a system cannot exploit the step size.
"""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, convert_to_numpy
from ctrnn.core.status import ConvergenceError
from ctrnn.learning.parameters import ParameterSelection
from ctrnn.learning.trainer import Evaluation, Learned
from ctrnn.learning.trajectory.fixed_steps import (
    StateNoise,
    StepGrid,
    build_subdivided_grid,
    compute_grid_loss,
    count_substeps,
    differentiate_grid_loss,
)
from ctrnn.learning.trajectory.task import TrajectoryTask, require_finite
from ctrnn.learning.trajectory.trials import Trials
from ctrnn.systems.network import Network
from ctrnn.systems.system import System

_LOSS_RTOL = 0.1  # between the approximate and the accurate loss
_BASE_STEP_PER_TAU = 0.5  # of a network's median tau
_MAX_LEVEL = 4  # eight midpoint steps; twice as many would take more evaluations than the adjoint
_MAX_LEVEL_GAIN = 16  # halving a second-order step divides its squared error by this
_MAX_NOISY_LEVEL = 9  # the adjoint has no noise, so it cannot take over
_MAX_GRID_VALUES = 2**26  # steps × trials × state size, of which BPTT stores several arrays
_MIN_CHECK_INTERVAL, _CHECK_INTERVAL_FRACTION = 50, 0.25  # in epochs, and of the epochs so far
_CHECK_LOSS_RATIO = 4  # a loss that has fallen by this factor is four times as sensitive to the step size
# The solver's tolerance on the way is this fraction of the outputs' relative error, and at most the second.
_TOL_PER_RELATIVE_ERROR, _MAX_TOL = 1e-3, 1e-4
_DIVERGENCE_RATIO = 100  # of the loss to its initial value, or to that of a zero output
_FLOAT32_RANGE = 1e-8, 1e8  # for the targets: their squares and gradients then stay far inside float32's
_MIN_FLOAT32_LOSS = 1e-9  # relative to that of a zero output; rounding errors are near 1e-13


@dataclasses.dataclass
class TrajectoryObjective:
    """The loss on trials. It implements `trainer.Objective`."""

    task: TrajectoryTask
    examples: Trials
    selection: ParameterSelection
    noise: StateNoise | None
    target_loss: float | None
    batch_size: int | None
    has_fresh_batches: bool

    def __post_init__(self) -> None:
        self.grid, self._level = self.task.grid, 0
        self._epoch_count, self._next_check = 0, 0.0
        self._relative_error = 1.0  # of the outputs, estimated from the last loss
        self._checked_loss = 0.0
        self._draw_indices = itertools.count()
        self._reference_loss = _compute_zero_output_loss(self.examples)
        self._accurate_loss: tuple[Any, Any, float] = None, None, np.nan  # the last one, with its arguments
        scale = self._reference_loss**0.5
        is_in_range = _FLOAT32_RANGE[0] < scale < _FLOAT32_RANGE[1]
        self._dtype: Any = np.float32 if isinstance(self.task.net, Network) and is_in_range else np.float64
        if self.grid is None:
            self.grid = self._build_grid(0)
            if self.grid is None and self.noise is not None:
                raise ValueError("noise needs fixed steps, but tau is too short for these times: pass dt")

    def evaluate_start(self, learned: Learned) -> Evaluation:
        """Choose the step size, and evaluate all trials."""
        evaluation = self._evaluate_and_check(learned)
        if not np.isfinite(evaluation.loss):
            self.task.differentiate_loss(learned, self.examples)  # raises an error that names the cause
        self._require_finite(evaluation)
        self._reference_loss = max(self._reference_loss, abs(evaluation.loss))
        return evaluation

    def evaluate_batch(self, learned: Learned, batch: Trials) -> Evaluation:
        """Evaluate a batch with a new realisation of the noise."""
        return self._require_finite(self._evaluate(learned, batch, is_noisy=True))

    def evaluate_epoch(self, learned: Learned) -> Evaluation:
        """Evaluate all trials, and reject a loss that has diverged."""
        evaluation = self._require_finite(self._evaluate_and_check(learned))
        if evaluation.loss > _DIVERGENCE_RATIO * self._reference_loss:
            raise ConvergenceError(f"the loss rose to {evaluation.loss:g}")
        self._epoch_count += 1
        return evaluation

    def evaluate_next_examples(self, learned: Learned, examples: Trials) -> Evaluation:
        """Evaluate a fresh batch."""
        self.examples = examples
        self._reference_loss = max(self._reference_loss, _compute_zero_output_loss(examples))
        return self.evaluate_epoch(learned)

    def compute_validation_loss(self, learned: Learned, examples: Trials) -> float:
        """Return the loss of the adaptive solver, or of the user's steps, without noise or penalties."""
        return self._loosen_tolerance().add_penalties(0, 0).compute_loss(learned, examples)

    def compute_traced_loss(self, learned: Learned, batch: Trials) -> Array:
        """Return the loss of Euler steps, or infinity if it is not finite."""
        assert self.task.grid is not None
        loss = compute_grid_loss(learned, self.task.problem, batch, self.task.grid, None, np.float64)
        return jnp.where(jnp.isfinite(loss), loss, jnp.inf)

    def compute_final_loss(self, learned: Learned, loss: float) -> float:
        """Return the float64 loss of the adaptive solver, or of the user's steps, without noise."""
        if self._accurate_loss[0] is not learned or self._accurate_loss[1] is not self.examples:
            self._accurate_loss = learned, self.examples, self.task.compute_loss(learned, self.examples)
        return self._accurate_loss[2]

    def build_system(self, learned: Learned) -> tuple[System, Array]:
        """Return the system and the initial state."""
        learned, net = convert_to_numpy(learned), self.task.net
        if "log_tau" in learned:
            assert isinstance(net, Network)
            net = net.replace(tau=net.tau * np.exp(learned["log_tau"]))
        x0 = np.array(learned.get("x0", self.task.problem.x0))
        return self.selection.update_system(net, learned["parameters"]), x0

    def count_updates_per_epoch(self) -> int:
        """Return the number of minibatches in the examples."""
        return -(-len(self.examples.u) // self.batch_size) if self.batch_size else 1

    def get_step_size(self) -> float | None:
        """Return the longest step at the current level, or None for adaptive steps."""
        return None if self.grid is None else float(np.max(np.asarray(self.grid.sizes)))

    def use_accurate_steps(self) -> None:
        """Evaluate in float64 with the adaptive solver, or with the user's steps."""
        self.grid, self._dtype = self.task.grid, np.float64

    def _require_finite(self, evaluation: Evaluation) -> Evaluation:
        require_finite(*evaluation, has_fixed_steps=self.grid is not None)
        return evaluation

    def _evaluate(
        self, learned: Learned, trials: Trials, *, is_noisy: bool = False, needs_gradient: bool = True
    ) -> Evaluation:
        """Evaluate trials at the current level."""
        if self.grid is None:
            if needs_gradient:
                return Evaluation(*self._loosen_tolerance().differentiate_loss(learned, trials))
            return Evaluation(self._loosen_tolerance().compute_loss(learned, trials), None)
        noise = None
        if is_noisy and self.noise is not None:
            noise = dataclasses.replace(self.noise, draw_index=np.uint32(next(self._draw_indices)))
        arguments = learned, self.task.problem, trials, self.grid, noise, self._dtype
        loss, gradient = (
            differentiate_grid_loss(*arguments) if needs_gradient else (compute_grid_loss(*arguments), None)
        )
        return Evaluation(float(loss), gradient)

    def _evaluate_examples(self, learned: Learned) -> Evaluation:
        """Evaluate all trials, with the gradient if the next update can use it."""
        needs_gradient = self.has_fresh_batches or (self.count_updates_per_epoch() == 1 and not self.noise)
        return self._evaluate(learned, self.examples, is_noisy=needs_gradient, needs_gradient=needs_gradient)

    def _evaluate_and_check(self, learned: Learned) -> Evaluation:
        """Evaluate all trials. If a comparison with the accurate loss is due, report that loss."""
        evaluation = self._evaluate_examples(learned)
        if abs(evaluation.loss) < _MIN_FLOAT32_LOSS * self._reference_loss:
            self._dtype = np.float64
        is_at_target = self.target_loss is not None and evaluation.loss <= self.target_loss
        is_due = self._epoch_count >= self._next_check or not np.isfinite(evaluation.loss)
        is_due |= 0 < _CHECK_LOSS_RATIO * evaluation.loss < self._checked_loss
        if self.task.grid is None and self.grid is not None and (is_due or is_at_target):
            self._relative_error = _compute_relative_error(evaluation.loss, self._reference_loss)
            if is_at_target:
                accurate_loss = self.compute_final_loss(learned, evaluation.loss)
            else:
                accurate_loss = self._loosen_tolerance().compute_loss(learned, self.examples)
            if not np.isfinite(accurate_loss):
                return Evaluation(accurate_loss, None)
            evaluation = self._refine_steps(learned, evaluation, accurate_loss)
            self._checked_loss = evaluation.loss
            self._next_check = max(
                self._epoch_count + _MIN_CHECK_INTERVAL, (1 + _CHECK_INTERVAL_FRACTION) * self._epoch_count
            )
            if not (self.has_fresh_batches and self.noise) or is_at_target:
                evaluation = evaluation._replace(loss=accurate_loss)
        elif is_at_target:
            evaluation = evaluation._replace(loss=self.compute_final_loss(learned, evaluation.loss))
        self._relative_error = _compute_relative_error(evaluation.loss, self._reference_loss)
        return evaluation

    def _refine_steps(self, learned: Learned, evaluation: Evaluation, accurate_loss: float) -> Evaluation:
        """Raise the level until the loss without noise agrees with `accurate_loss`."""
        first_level, allowed_error = self._level, _LOSS_RTOL * abs(accurate_loss)
        loss = None if self.has_fresh_batches and self.noise else evaluation.loss
        while self.grid is not None:
            if loss is None:
                loss = self._evaluate(learned, self.examples, needs_gradient=False).loss
            if (error := abs(loss - accurate_loss)) <= allowed_error:
                break
            # Each level is a compilation, so skip one that cannot suffice even if the loss is all step error.
            is_distant = self._level > 0 and self.noise is None and error > _MAX_LEVEL_GAIN * allowed_error
            level = self._level + 1 + is_distant
            if (grid := self._build_grid(level)) is None and self.noise is not None:
                break
            self.grid, self._level, loss = grid, level, None
        return evaluation if self._level == first_level else self._evaluate_examples(learned)

    def _build_grid(self, level: int) -> StepGrid | None:
        """Return the steps of a level, or None beyond the last."""
        net, times = self.task.net, self.task.times
        base_step = (
            _BASE_STEP_PER_TAU * np.median(net.tau) if isinstance(net, Network) else np.median(np.diff(times))
        )
        counts = count_substeps(times, float(base_step)) * 2 ** max(level - 1, 0)
        value_count = counts.sum() * len(self.examples.u) * net.size
        if level > (_MAX_LEVEL if self.noise is None else _MAX_NOISY_LEVEL):
            return None
        if value_count > _MAX_GRID_VALUES and counts.max() > 1:
            return None
        return jax.device_put(build_subdivided_grid(times, counts, min(level + 1, 2)))

    def _loosen_tolerance(self) -> TrajectoryTask:
        """Return the task with a tolerance that suffices for the current error of the outputs."""
        return self.task.replace_tolerance(
            max(min(_TOL_PER_RELATIVE_ERROR * self._relative_error, _MAX_TOL), self.task.solver.rtol)
        )


def _compute_zero_output_loss(trials: Trials) -> float:
    return float(np.nansum(np.square(trials.y))) / (2 * trials.y.shape[0] * trials.y.shape[1])


def _compute_relative_error(loss: float, reference_loss: float) -> float:
    return (abs(loss) / reference_loss) ** 0.5 if 0 <= abs(loss) < reference_loss else 1.0
