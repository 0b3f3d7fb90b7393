"""The equation of one pattern between two breakpoints of its input."""

from typing import Any

import jax
import jax.numpy as jnp

from ctrnn.core.arrays import Array
from ctrnn.core.records import pytree_dataclass
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow


def is_network(flow: DynamicalSystem) -> bool:
    """Return whether `flow` has a network's equation. For other systems, `tau` only scales the residual."""
    return type(flow) is NetworkFlow  # a subclass may override the equation


@pytree_dataclass
class Equation:
    """T dx/dt = residual(t, x), with an input that is continuous over the step."""

    flow: DynamicalSystem
    forcing: Any = None  # a pytree that maps t to an addition to `flow.constant`
    extra_velocity: Array | None = None  # constant over the step, such as the averaged noise
    float32_weights: Any = None  # for methods with mixed precision

    @property
    def is_autonomous(self) -> bool:
        """Whether the right-hand side is the same in every step."""
        return self.forcing is None and self.extra_velocity is None

    def freeze_input(self, time: Array) -> DynamicalSystem:
        """Return the system under the constant input u(time)."""
        if self.forcing is None:
            return self.flow
        return self.flow.replace_constant(self.flow.constant + self.forcing(time))

    def compute_residual(self, time: Array, state: Array) -> Array:
        """Return T dx/dt."""
        residual = self.freeze_input(time).compute_residual(state)
        return residual if self.extra_velocity is None else residual + self.flow.tau * self.extra_velocity

    def compute_velocity(self, time: Array, state: Array) -> Array:
        """Return dx/dt."""
        return self.compute_residual(time, state) * (1 / self.flow.tau)

    def compute_time_derivative(self, time: Array, state: Array, step: Array) -> Array:
        """Return step · ∂residual/∂t.

        Where the derivative is not finite, as for sqrt(t) at 0, it is replaced by zero, and the error control
        shortens the step.
        """

        def differentiate_input(forcing: Any, time: Array) -> Array:
            return jax.jvp(forcing, (time,), (jnp.ones_like(time),))[1]

        is_finite = jnp.isfinite(differentiate_input(*jax.lax.stop_gradient((self.forcing, time))))
        # Without stop_gradient, a gradient through the masked value would be NaN.
        arguments = jax.tree.map(
            lambda leaf: jnp.where(is_finite.all(), leaf, jax.lax.stop_gradient(leaf)), (self.forcing, time)
        )
        flow, change = (
            self.freeze_input(time),
            step * jnp.where(is_finite, differentiate_input(*arguments), 0),
        )
        _, derivative = jax.jvp(
            lambda constant: flow.replace_constant(constant).compute_residual(state),
            (flow.constant,),
            (change,),
        )
        return jnp.where(jnp.isfinite(derivative), derivative, 0)
