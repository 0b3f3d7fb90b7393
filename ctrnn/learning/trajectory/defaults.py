"""The choice of an optimizer for trajectories and of its scales, and the validation of `noise`."""

from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from ctrnn.core.arrays import Array
from ctrnn.core.labels import align_labels
from ctrnn.core.validation import validate_array, validate_choice
from ctrnn.learning.keywords import reject_keywords
from ctrnn.learning.soap import Soap
from ctrnn.learning.trainer import Learned, get_optimized_tree
from ctrnn.learning.trajectory.fixed_steps import StateNoise
from ctrnn.learning.trajectory.least_squares import LeastSquaresTrainer
from ctrnn.learning.trajectory.objective import TrajectoryObjective
from ctrnn.systems.network import Network
from ctrnn.systems.system import System

_MAX_LEAST_SQUARES_UNKNOWNS = 64  # the Jacobian costs about one simulation for each
_MAX_TANGENT_VALUES = 2**26  # unknowns × trials × times × state size: 512 MB
_INPUT_DRIVE_SCALE = 0.3  # of the drive that the inputs cause, inside the linear range of tanh
_VECTOR_STEP_SCALE = 0.1  # for a bias, x0, log tau, and any array that is zero


def validate_noise(noise: Any, net: System, generator: np.random.Generator) -> StateNoise | None:
    """Return the state noise, or None if it is zero."""
    noise = validate_array("noise", align_labels("noise", noise, net.unit_labels))
    if noise.shape not in [(), (net.size,)]:
        raise ValueError(f"noise must be a number or have shape ({net.size},); got shape {noise.shape}")
    if (noise < 0).any():
        raise ValueError(f"noise must not be negative; got {noise.min():g}")
    return (
        StateNoise(noise, generator.integers(2**32, dtype=np.uint32), np.uint32(0)) if noise.any() else None
    )


def select_optimizer(
    optimizer: Any, objective: TrajectoryObjective, learned: Learned, epochs: int
) -> tuple[LeastSquaresTrainer | None, Any]:
    """Return the trainer for Levenberg-Marquardt, or else the optimizer for the first-order trainer."""
    if optimizer is not None and not isinstance(optimizer, str):
        return None, optimizer
    task, selection, trials = objective.task, objective.selection, objective.examples
    obstacles = {
        "loss": task.problem.loss is not None,
        "noise": objective.noise is not None,
        "batches": objective.has_fresh_batches,
        "batch_size": objective.count_updates_per_epoch() > 1,
        "signs": selection.signs is not None,
        "symmetric": selection.is_symmetric,
    }
    if optimizer is None:
        unknown_count = sum(leaf.size for leaf in jax.tree.leaves(learned))
        value_count = unknown_count * trials.durations.size * task.net.size
        is_small = unknown_count <= _MAX_LEAST_SQUARES_UNKNOWNS and value_count <= _MAX_TANGENT_VALUES
        optimizer = "lm" if is_small and not any(obstacles.values()) else "soap"
    if validate_choice("optimizer, unless it is an Optax optimizer,", optimizer, ("soap", "lm")) == "soap":
        scales = get_optimized_tree(_estimate_step_scales(objective, learned))
        return None, Soap(scales, epochs * objective.count_updates_per_epoch())
    reject_keywords("optimizer='lm'", **obstacles)
    objective.use_accurate_steps()
    ones = jax.tree.map(np.ones_like, learned)
    is_free = ravel_pytree(ones | {"parameters": selection.project(ones["parameters"])})[0]
    return LeastSquaresTrainer(task, trials, np.asarray(is_free) != 0), None


def _estimate_step_scales(objective: TrajectoryObjective, learned: Learned) -> Learned:
    """Return for each array the magnitude that its entries are expected to have after training."""
    net, trials = objective.task.net, objective.examples
    if not isinstance(net, Network):
        return jax.tree.map(lambda leaf: _compute_rms(leaf) or _VECTOR_STEP_SCALE, learned)
    unit_scale = net.size**-0.5
    scales = {
        "weights": unit_scale,
        "bias": _VECTOR_STEP_SCALE,
        "input_weights": _INPUT_DRIVE_SCALE / ((_compute_rms(trials.u) or 1) * max(net.input_size, 1) ** 0.5),
        "readout": unit_scale * (_compute_rms(trials.y) or 1),
    }
    selected = {name: scales[name] for name in learned["parameters"]}
    return dict.fromkeys(learned, _VECTOR_STEP_SCALE) | {"parameters": selected}


def _compute_rms(values: Array) -> float:
    values = values[~np.isnan(values)]
    return float(np.sqrt(np.mean(np.square(values)))) if values.size else 0.0
