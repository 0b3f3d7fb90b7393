"""The floating-point precision and the JAX settings under which kernels run."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def allow_promotion() -> Iterator[None]:
    """Use JAX's standard rank and dtype promotion, regardless of the user's settings."""
    if jax.numpy_rank_promotion.value == "allow" and jax.numpy_dtype_promotion.value == "standard":
        yield
        return
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@contextlib.contextmanager
def use_float64() -> Iterator[None]:
    """Compute eagerly and in float64, even inside a user's jit. The block must not use tracers."""
    # Kernels mask NaN and infinity, and report them through a status.
    with (
        jax.core.eval_context(),
        jax.enable_x64(True),
        jax.debug_nans(False),
        jax.debug_infs(False),
        allow_promotion(),
    ):
        yield


def select_precision(traced: bool) -> contextlib.AbstractContextManager[None]:
    """Return a context with the user's precision for a traced call, and float64 for a concrete one."""
    return contextlib.nullcontext() if traced else use_float64()


def get_product_precision() -> str:
    """Return the `precision` at which a matrix product uses the full precision of its operands.

    A CPU always does, and on a CPU JAX 0.12 runs a matrix-vector product 20 times slower under "highest".
    """
    return "default" if jax.default_backend() == "cpu" else "highest"
