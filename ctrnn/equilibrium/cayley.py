"""A stability test for widely spread time constants, at a fraction of the cost of the eigenvalues.

The Cayley transform C = (T + hL)⁻¹(T - hL) has every eigenvalue inside the unit circle exactly when T⁻¹L has
every eigenvalue in the right half-plane, and that holds if some power of C has a norm below 1. With h the
geometric mean of the extreme time constants, a dozen squarings reach such a power.
"""

import jax
import jax.numpy as jnp

from ctrnn.core.arrays import Array
from ctrnn.core.precision import get_product_precision
from ctrnn.equilibrium.refinement import cast_to_working_precision
from ctrnn.systems.network_flow import NetworkFlow

# Each squaring doubles the effect of rounding in float32, which must stay far from deciding the result.
_MAX_SQUARINGS = 13
_MAX_GROWTH = 1e3
_MAX_STABLE_NORM = 0.5  # Frobenius norm of a power, with a margin for that rounding


def prove_stability_by_squaring(flow: NetworkFlow, slopes: Array) -> Array:
    """Return True for each row of `slopes` that is proved stable. False is inconclusive."""
    working_flow = cast_to_working_precision(flow)
    tau = working_flow.tau / jnp.sqrt(working_flow.tau.min())

    def is_undecided(carry: tuple[Array, Array, Array]) -> Array:
        _, squared_norm, count = carry
        is_bounded = squared_norm < _MAX_GROWTH**2 * len(tau)
        return (squared_norm >= _MAX_STABLE_NORM**2) & is_bounded & (count < _MAX_SQUARINGS)

    def square_matrix(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        power = jnp.matmul(carry[0], carry[0], precision=get_product_precision())
        return power, (power**2).sum(), carry[2] + 1

    def is_stable(slopes: Array) -> Array:
        # C = 2 (T + hL)⁻¹ T - I. With scaled rows the matrix to invert is near the identity.
        scale = 1 / (tau + 1)
        matrix = scale[:, None] * (jnp.diag(tau) + working_flow.build_linearization(slopes).build_matrix())
        cayley = 2 * jnp.linalg.inv(matrix) * (scale * tau) - jnp.eye(len(tau), dtype="float32")
        squared_norm = jax.lax.while_loop(is_undecided, square_matrix, (cayley, (cayley**2).sum(), 0))[1]
        return squared_norm < _MAX_STABLE_NORM**2

    return jax.lax.map(is_stable, slopes.astype("float32"))
