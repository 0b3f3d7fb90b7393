"""The loss: the sum of squared errors, or the mean over the steps of a user's function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.closures import Closure, trace_closure
from ctrnn.core.precision import get_product_precision
from discrete.network import Graph

Loss = Callable[[Array, Array], Array]


def validate_loss(graph: Graph, loss: Any) -> Closure | None:
    """Trace a function of one step's output and target. Call it in the precision of the kernel."""
    if loss is None:
        return None
    if not callable(loss):
        raise ValueError(f"loss must be a function loss(output, target), or None; got {loss!r}")
    row = jax.ShapeDtypeStruct((graph.output_size,), jnp.float64)
    closure = trace_closure("loss", loss, row, row)
    if closure.shapes not in ([()], [row.shape]):
        raise ValueError(
            f"loss(output, target) receives one step, shape {row.shape}, and must return one number "
            f"or one for each output; it gave shapes {closure.shapes}"
        )
    return closure


def compute_loss_scale(loss: Closure | None, targets: list[np.ndarray]) -> float:
    """Return 1 for the sum of squares, and 1 / (steps with a target) for a user's loss."""
    if loss is None:
        return 1.0
    return 1 / max(1, sum(np.count_nonzero(~np.isnan(rows).all(axis=-1)) for rows in targets))


def compute_loss_and_cotangent(loss: Closure | None, outputs: Array, targets: Array) -> tuple[Array, Array]:
    """Return the summed loss and its derivative with respect to the outputs. NaN targets are excluded."""
    has_target = ~jnp.isnan(targets)
    if loss is None:
        errors = jnp.where(has_target, outputs - targets, 0)
        return jnp.vdot(errors, errors, precision=get_product_precision()), 2 * errors

    def compute_step_loss(output: Array, target: Array, has_target: Array) -> Array:
        # An output without a target is its own target, so that no NaN reaches the loss.
        value = loss(output, jnp.where(has_target, target, jax.lax.stop_gradient(output)))
        return jnp.where(has_target if value.ndim else has_target.any(), value, 0).sum().astype(output.dtype)

    values, cotangent = jax.vmap(jax.vmap(jax.value_and_grad(compute_step_loss)))(
        outputs, targets, has_target
    )
    return values.sum(), jnp.where(has_target, cotangent, 0)
