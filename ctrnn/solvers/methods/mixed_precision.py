"""Mixed precision for large networks, whose run time is dominated by products with the weights.

Within a step the rates r stay near a reference r₀ whose product is known in float64, so

    W r = W r₀ + W (r - r₀).

The second product takes a third of the time in float32, and its error is 1e-7 of the small difference.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ctrnn.core.arrays import Array
from ctrnn.core.records import pytree_dataclass
from ctrnn.linalg.operators import LinearOperator, WeightOperator
from ctrnn.solvers.methods.base import Tolerance, compute_max_norm
from ctrnn.solvers.methods.equation import Equation

_MIN_RTOL = 1e-7  # the rounding error of float32
_WEIGHT_RANGE = 1e-10, 1e10  # of the largest weight: far from underflow and overflow in float32


@pytree_dataclass
class Float32Weights:
    """The weights in float32, and whether the tolerance and their magnitude permit their use."""

    weights: WeightOperator
    is_enabled: Array


def cast_weights(network: Any, rtol: Array) -> Float32Weights:
    """Cast the weights of a `NetworkFlow`. Call it once, before the loop."""
    magnitude = compute_max_norm(network.weights.entries)
    is_enabled = (rtol >= _MIN_RTOL) & (magnitude > _WEIGHT_RANGE[0]) & (magnitude < _WEIGHT_RANGE[1])
    return Float32Weights(
        network.weights.map_entries(lambda entries: entries.astype(jnp.float32)), is_enabled
    )


@pytree_dataclass
class _MixedPrecisionOperator(LinearOperator):
    weights: WeightOperator
    float32: Float32Weights
    reference_rates: Array
    reference_product: Array
    scale: Array  # keeps the difference within the range of float32

    def multiply_vectors(self, vectors: Array) -> Array:
        def multiply_difference() -> Array:
            difference = ((vectors - self.reference_rates) * (1 / self.scale)).astype(jnp.float32)
            return self.reference_product + self.scale * self.float32.weights.multiply_vectors(difference)

        return jax.lax.cond(
            self.float32.is_enabled, multiply_difference, lambda: self.weights.multiply_vectors(vectors)
        )

    def transpose(self) -> LinearOperator:
        return self.weights.transpose()

    def build_matrix(self) -> Array:
        return self.weights.build_matrix()


def compute_reference_product(network: Any, state: Array) -> Array:
    """Return W r₀ at `state`. XLA shares it with a residual at the same state."""
    return network.weights.multiply_vectors(network.compute_output(state))


def build_mixed_equation(equation: Equation, state: Array, product: Array, tolerance: Tolerance) -> Equation:
    """Return a network's equation in mixed precision around `state`, whose reference product is given."""
    network: Any = equation.flow
    rates = network.compute_output(state)
    scale = compute_max_norm(rates) + compute_max_norm(tolerance.atol)
    weights = _MixedPrecisionOperator(network.weights, equation.float32_weights, rates, product, scale)
    return dataclasses.replace(equation, flow=network.replace_fields(weights=weights))
