"""The loss of one pattern: half the squared error, or a user's JAX function."""

from collections.abc import Callable

import jax
import numpy as np

from ctrnn.core.arrays import Array, is_traced
from ctrnn.core.closures import Closure, trace_closure
from ctrnn.core.status import ConvergenceError, format_pattern_indices
from ctrnn.execution.devices import run_batched

Loss = Callable[[Array, Array], Array]

TRACED_CALL_MESSAGE = "this call needs concrete arrays: inside jit, vmap or grad, differentiate ctrnn.relax"


def validate_loss(loss: Loss | None, output_size: int) -> Closure | None:
    """Trace a user's loss. None is the default loss. Call it under `use_float64()`."""
    if loss is None:
        return None
    if not callable(loss):
        raise ValueError(f"loss must be a function of (output, target); got {loss!r}")
    pattern = jax.ShapeDtypeStruct((output_size,), np.float64)
    closure = trace_closure("loss", loss, pattern, pattern)
    if is_traced(closure):
        raise ValueError(TRACED_CALL_MESSAGE)
    if closure.shapes != [()]:
        raise ValueError(f"loss must return one number for a pattern; got shapes {closure.shapes}")
    if not jax.dtypes.issubdtype(closure.dtypes[0], np.floating):
        raise ValueError(f"loss must return a differentiable real number; got dtype {closure.dtypes[0]}")
    return closure


def compute_losses(loss: Closure | None, output: Array, y: Array) -> Array:
    """Return the loss of each row. A user's loss needs traced arrays."""
    if loss is None:
        return ((y - output) ** 2).sum(axis=-1) / 2
    return jax.vmap(lambda output, target: loss(output, target))(output, y)


def differentiate_losses(loss: Closure | None, output: Array, y: Array, mask: Array) -> tuple[Array, Array]:
    """Return each concrete row's loss, and minus its derivative, which is zero outside `mask` (K,)."""
    if loss is None:
        return compute_losses(None, output, y), np.where(mask[:, None], y - output, 0)
    losses, derivatives = run_batched(_differentiate_rows, loss, (output, np.broadcast_to(y, output.shape)))
    if len(rows := np.flatnonzero(mask & ~np.isfinite(losses + derivatives.sum(axis=1)))):
        raise ConvergenceError(f"the loss or its derivative is not finite for {format_pattern_indices(rows)}")
    return losses, np.where(mask[:, None], -derivatives, 0)


def _differentiate_rows(loss: Closure, batch: tuple[Array, Array]) -> tuple[Array, Array]:
    return jax.vmap(jax.value_and_grad(lambda output, target: loss(output, target)))(*batch)
