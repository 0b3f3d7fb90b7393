"""Training by any Optax optimizer, on whole sequences or with truncated BPTT."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.precision import use_float64
from ctrnn.learning.optimizer import Optimizer
from discrete.derivatives.gradients import Objective
from discrete.derivatives.losses import compute_loss_and_cotangent
from discrete.network import Graph, Network
from discrete.network.lddn import build_from_parameters
from discrete.simulation.driver import simulate_layers_traced
from discrete.simulation.sequences import Rows, Sequences

_MAX_STEP_HALVINGS = 20  # after an overflow; the step is then a millionth of its original size
_MIN_GRADIENT_SCALE = 1e-300  # avoids dividing a zero gradient by zero


class OptaxTrainer:
    """An Optax optimizer with its state. It sees the parameters as a `Network`, so masks and labels apply."""

    def __init__(
        self,
        net: Network,
        objective: Objective,
        targets: Rows,
        optimizer: Any,
        *,
        decay: np.ndarray,
        free: np.ndarray,
        clip: float | None,
    ) -> None:
        with use_float64():
            self.optimizer = Optimizer(optimizer, net)
        self.objective, self.state = objective, self.optimizer.initial_state
        self.settings = (decay, free, np.inf if clip is None else clip)
        data = objective.tiling.data
        problem = (data.inputs, data.history, targets, objective.loss, objective.scale)
        self.problem = problem if self.optimizer.uses_line_search else None

    def apply_update(
        self, parameters: Array, value: Array, gradient: Array, data_fraction: float = 1.0
    ) -> Array:
        """Apply one update, for a gradient that covers `data_fraction` of the data."""
        arguments = (parameters, np.float64(value), gradient, np.float64(data_fraction))
        step = functools.partial(_compute_update, self.optimizer, self.objective.tiling.graph)
        parameters, self.state = self.optimizer.run(step, self.state, *arguments, self.settings, self.problem)
        return parameters

    def iterate_epochs(self, parameters: np.ndarray, truncated: bool) -> Iterator[tuple[np.ndarray, float]]:
        """Yield the parameters and their loss, the initial ones first. A step that overflows is halved."""
        last_finite = parameters
        while True:
            with use_float64():
                for _ in range(_MAX_STEP_HALVINGS):
                    value, gradient = (
                        (self.objective.compute_loss(parameters), 0.0)
                        if truncated
                        else self.objective.compute_gradient(parameters)
                    )
                    if is_finite := np.isfinite(value) and np.isfinite(gradient).all():
                        break
                    if parameters is last_finite:
                        return
                    parameters = (last_finite + parameters) / 2
            if not is_finite:
                return
            yield parameters, value
            with use_float64():
                updated = (
                    self._run_truncated_epoch(parameters)
                    if truncated
                    else self.apply_update(parameters, value, gradient)
                )
            last_finite, parameters = parameters, np.asarray(updated)
            if np.array_equal(last_finite, parameters) and not truncated and not np.any(gradient):
                return

    def _run_truncated_epoch(self, parameters: Array) -> Array:
        """Update after each tile. The delay lines carry over between tiles, but derivatives do not."""
        objective, tiling = self.objective, self.objective.tiling
        zeros, total_steps = np.zeros(1 + len(parameters)), tiling.data.lengths.sum()
        for tile, targets in zip(tiling.tiles, objective.targets, strict=True):
            if tile.start == 0:
                lines = tiling.get_initial_lines(tile)
            tapes, lines = tiling.simulate_tile(parameters, tile, lines)
            if not np.isnan(targets).all():
                data_fraction = tile.lengths.sum() / total_steps
                total = np.asarray(objective.backpropagate(parameters, [(tile, tapes, targets)], zeros))
                # A user's loss is a mean over the window, so it takes the full penalty.
                if objective.loss is not None:
                    total, data_fraction = total * objective.scale / data_fraction, 1.0
                parameters = self.apply_update(parameters, total[0], total[1:], data_fraction)
        return parameters


def _compute_update(
    optimizer: Optimizer,
    graph: Graph,
    state: Any,
    parameters: Array,
    value: Array,
    gradient: Array,
    data_fraction: Array,
    settings: tuple[Array, Array, Array],
    problem: Any,
) -> tuple[Array, Any]:
    decay, free, clip = settings

    def compute_penalty(parameters: Array) -> Array:
        return data_fraction * jnp.sum(decay * parameters**2)

    def compute_objective(net: Network) -> Array:
        inputs, history, targets, loss, scale = problem
        has_list = any(isinstance(rows, list) for rows in (targets, *inputs.values()))
        lengths = np.array([len(rows) for rows in targets] if has_list else [targets.shape[1]] * len(targets))
        data = Sequences(graph, inputs, history, lengths, "list" if has_list else "batch", is_flat=False)
        updated = jnp.where(free, net.parameters, parameters)
        layers, _ = simulate_layers_traced(updated, data, throw=False)
        total = 0
        for k, sequence_targets in enumerate(targets) if has_list else [(slice(None), targets)]:
            outputs = jnp.concatenate([layers[name][k] for name in graph.outputs], axis=-1)
            total += compute_loss_and_cotangent(
                loss, *(rows.reshape(1, -1, graph.output_size) for rows in (outputs, sequence_targets))
            )[0]
        return scale * total + compute_penalty(updated)

    gradient = jnp.where(free, gradient + jax.grad(compute_penalty)(parameters), 0)
    # Divide by the largest entry, since the squared norm of an exploding gradient overflows.
    max_entry = jnp.maximum(jnp.abs(gradient).max(), _MIN_GRADIENT_SCALE)
    gradient *= jnp.minimum(1, clip / max_entry / jnp.maximum(jnp.linalg.norm(gradient / max_entry), 1))
    net, gradient_net = (build_from_parameters(graph, vector) for vector in (parameters, gradient))
    updates, updated_state = optimizer.update(
        gradient_net, state, net, value + compute_penalty(parameters), compute_objective
    )
    updated = jnp.where(free, parameters + updates.parameters, parameters)
    is_finite = jnp.isfinite(updated).all()
    return jax.tree.map(
        lambda new, old: jnp.where(is_finite, new, old), (updated, updated_state), (parameters, state)
    )
