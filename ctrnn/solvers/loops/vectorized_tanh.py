"""tanh in elementary arithmetic, accurate to a few ulps. XLA does not vectorise its own on short vectors.

With 2|x| = n ln 2 + r and s = 2ⁿ, the Padé approximant exp(r) = (Q + P) / (Q - P) gives

    tanh |x| = ((s - 1) Q + (s + 1) P) / ((s + 1) Q + (s - 1) P).
"""

import dataclasses
import math

import jax
import jax.numpy as jnp

from ctrnn.core.arrays import Array
from ctrnn.systems.activations import BUILTIN_ACTIVATIONS
from ctrnn.systems.dynamical_system import DynamicalSystem

_SATURATION = 20.0  # tanh rounds to 1 above it
_BUILTIN_TANH = BUILTIN_ACTIVATIONS["tanh"]


@jax.custom_jvp
def compute_tanh(drive: Array) -> Array:
    """Return tanh of float64 numbers."""
    magnitude = jnp.where(jnp.abs(drive) > _SATURATION, _SATURATION, jnp.abs(drive))
    n = jnp.round(magnitude * (2 / math.log(2)))
    r = 2 * magnitude - n * math.log(2)
    # Adding 2⁵² puts an integer in the lowest bits of the mantissa, and the shift moves it to the exponent.
    s = jax.lax.bitcast_convert_type(
        jax.lax.bitcast_convert_type(n + (2.0**52 + 1023), "int64") << 52, "float64"
    )
    square = r * r
    q = 1 + square * (5 / 44 + square * (1 / 792 + square * (1 / 665280)))
    p = r * (1 / 2 + square * (1 / 66 + square * (1 / 15840)))
    sign = jnp.where(drive < 0, -1.0, 1.0)
    return sign * ((s - 1) * q + (s + 1) * p) / ((s + 1) * q + (s - 1) * p)


compute_tanh.defjvps(lambda tangent, _, drive: _BUILTIN_TANH.compute_slope(drive) * tangent)
_VECTORIZED_TANH = dataclasses.replace(_BUILTIN_TANH, function=compute_tanh)


def substitute_tanh(flow: DynamicalSystem) -> DynamicalSystem:
    """Return the system with `compute_tanh` as the activation of every tanh network that it contains."""
    return jax.tree.map(
        lambda node: _VECTORIZED_TANH if node is _BUILTIN_TANH else node,
        flow,
        is_leaf=lambda node: node is _BUILTIN_TANH,
    )
