"""The loss on a batch of trials, as a function of the learned variables and the states at the times."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from ctrnn.core.arrays import Array
from ctrnn.core.closures import Closure
from ctrnn.core.records import pytree_dataclass
from ctrnn.learning.losses import compute_losses
from ctrnn.learning.parameters import merge_parameters
from ctrnn.learning.trajectory.model import Model
from ctrnn.learning.trajectory.trials import Trials


@pytree_dataclass
class TrajectoryProblem:
    """A model, its initial state and its loss. States have shape (T, K, N).

    The learned variables are a dict. "parameters" holds the selected parameters, "x0" the initial state, and
    "log_tau" the logarithm of tau over its initial value, so that tau stays positive and weight decay cannot
    drive it to zero.
    """

    model: Model
    x0: Array  # (N,), or (K, N) with a row for each trial
    loss: Closure | None = None
    rate_penalty: Array | None = None
    weight_penalty: Array | None = None

    def apply_learned(self, learned: dict[str, Any]) -> Self:
        """Return the problem with the values of the learned variables."""
        parameters = merge_parameters(self.model.parameters, learned["parameters"])
        if "log_tau" in learned:
            parameters = parameters | {"tau": parameters["tau"] * jnp.exp(learned["log_tau"])}
        model = dataclasses.replace(self.model, parameters=parameters)
        return dataclasses.replace(self, model=model, x0=learned.get("x0", self.x0))

    def get_start(self, trials: Trials) -> Array:
        """Return the initial states (K, N)."""
        if self.x0.size > self.x0.shape[-1]:
            return self.x0[trials.index]
        return jnp.broadcast_to(self.x0, (len(trials.index), self.x0.shape[-1]))

    def compute_residuals(self, states: Array, trials: Trials) -> list[Array]:
        """Return arrays whose squares sum to twice the default loss with its penalties."""
        output, target, _ = self._compute_masked_output(states, trials)
        errors = (output - target) * (states.shape[0] * states.shape[1]) ** -0.5
        return [errors, *self._compute_penalty_residuals(states, trials)]

    def compute_loss(self, states: Array, trials: Trials) -> Array:
        """Return the mean over trials and times of the loss, plus the penalties."""
        if self.loss is None:
            return _sum_half_squares(self.compute_residuals(states, trials))
        output, target, has_target = self._compute_masked_output(states, trials)
        rows = (array.reshape(-1, array.shape[-1]).astype(jnp.float64) for array in (output, target))
        losses = jnp.where(has_target.any(axis=-1).ravel(), compute_losses(self.loss, *rows), 0)
        return losses.mean() + _sum_half_squares(self._compute_penalty_residuals(states, trials))

    def _compute_masked_output(self, states: Array, trials: Trials) -> tuple[Array, Array, Array]:
        """Return the output and the target, both zero where the target is NaN, and the mask of the rest."""
        output, target = self.model.compute_output(states, trials.u.swapaxes(0, 1)), trials.y.swapaxes(0, 1)
        has_target = ~jnp.isnan(target)
        return jnp.where(has_target, output, 0), jnp.where(has_target, target, 0), has_target

    def _compute_penalty_residuals(self, states: Array, trials: Trials) -> list[Array]:
        residuals = []
        if self.rate_penalty is not None:
            is_inside = jnp.arange(len(states))[:, None, None] <= trials.last_index[:, None]
            rates = jnp.where(is_inside, self.model.compute_rates(states, trials.u.swapaxes(0, 1)), 0)
            residuals.append(jnp.sqrt(self.rate_penalty / rates.size) * rates)
        if self.weight_penalty is not None:
            leaves = jax.tree.leaves(self.model.get_penalized_parameters())
            residuals += [jnp.sqrt(self.weight_penalty) * leaf for leaf in leaves]
        return residuals


def _sum_half_squares(arrays: list[Array]) -> Array:
    return sum(jnp.sum(array**2) for array in arrays) / 2


@jax.jit
def apply_learned(
    learned: Any, problem: TrajectoryProblem, trials: Trials
) -> tuple[TrajectoryProblem, Array]:
    """Return the problem with the values of the learned variables, and its initial states (K, N)."""
    problem = problem.apply_learned(learned)
    return problem, problem.get_start(trials)
