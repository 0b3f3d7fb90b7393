"""The interface through which every solver, gradient and analysis sees an equation.

    T dx/dt = residual(x)

T is the diagonal matrix of the time constants `tau`. The residual is zero at an equilibrium and does not
depend on the unit of time. L is minus its Jacobian. A map x ← F(x) has the residual F(x) - x, and its time
step as `tau`.

Variables of this type are called `flow`. `System.bind_input` builds one from the object that the user holds.
"""

import abc
import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, get_namespace
from ctrnn.core.records import pytree_dataclass, static_field
from ctrnn.execution.rowwise import map_rows
from ctrnn.linalg.operators import LinearOperator


class DynamicalSystem(abc.ABC):
    """An equation under a constant input, as a frozen dataclass and a pytree.

    States have shape (..., N), and `constant` broadcasts against their leading axes. NumPy states give NumPy
    results, and JAX states JAX results. A subclass must define `compute_residual`. The other methods have
    defaults, by automatic differentiation, which a system with known structure overrides.
    """

    constant: Array
    """The input, in the form in which it enters the equation. A time-varying input is added to it."""

    tau: Array
    """The time constants, of shape (N,)."""

    @property
    def is_discrete(self) -> bool:
        """Whether this is a map."""
        return False

    @property
    def is_smooth(self) -> bool:
        """Whether the residual is known to have continuous derivatives."""
        return False

    @property
    def time_scale(self) -> Array:
        """The time in which the slowest variable relaxes: max(tau), or for a map a whole number of steps."""
        return self.tau.max()

    @abc.abstractmethod
    def compute_residual(self, state: Array) -> Array:
        """Return T dx/dt."""

    def compute_velocity(self, state: Array) -> Array:
        """Return dx/dt."""
        return self.compute_residual(state) / self.tau

    def compute_next_state(self, state: Array) -> Array:
        """Return F(x), for a map."""
        return state + self.compute_residual(state)

    def compute_output(self, state: Array) -> Array:
        """Return the signal that `System.apply_readout` takes."""
        return state

    def compute_coefficients(self, state: Array) -> Array:
        """Return the array (..., N) that determines L at `state`: the state itself, or a network's slopes."""
        return state

    def build_linearization(self, coefficients: Array) -> LinearOperator:
        """Return L from the result of `compute_coefficients`."""
        return AutodiffLinearization(self, coefficients)

    def linearize_residual(self, state: Array) -> LinearOperator:
        """Return L, minus the Jacobian of the residual."""
        return self.build_linearization(self.compute_coefficients(state))

    def build_jacobian(self, state: Array) -> Array:
        """Return the Jacobian of dx/dt, of shape (..., N, N)."""
        return -self.linearize_residual(state).build_matrix() / self.tau[:, None]

    def build_adjoint(self, coefficients: Array, error: Array) -> "DynamicalSystem":
        """Return the linear system whose equilibrium v solves Lᵀ v = error, for L at `coefficients`."""
        return AdjointFlow(self, coefficients, error, self.tau)

    def compute_scale_floor(self, start: Array, input_amplitude: Array = 0.0) -> Array:
        """Return the magnitude, at most 1, below which each variable counts as zero in a run from `start`.

        `input_amplitude` bounds what a time-varying input adds to `constant`.
        """
        return get_namespace(start).ones_like(start)

    def compute_state_scale(self, state: Array, floor: Array, residual: Array = 0.0) -> Array:
        """Return the magnitude, at least `floor`, against which each variable's error is measured.

        If `residual` is given, the magnitude at `state + residual` counts too.
        """
        return get_namespace(state, floor).fmax(abs(state), floor)

    def estimate_time_constants(self) -> Self:
        """Return the same dynamics with a `tau` that reflects their time scales.

        Call it before anything that measures time in units of `tau`: a budget, or a stability classification.
        """
        return self

    def optimize_layout(self) -> Self:
        """Return the same system in the memory layout that evaluates fastest. Call it before a loop."""
        return self

    def replace_fields(self, **changes: Any) -> Self:
        """Return a copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def replace_constant(self, constant: Array) -> Self:
        """Return the same system under another input."""
        return self.replace_fields(constant=constant)

    def get_pattern_data(self) -> Any:
        """Return the pytree of the arrays (..., width) that may differ between the patterns of a batch."""
        return self.constant

    def replace_pattern_data(self, data: Any) -> Self:
        """Return the system with `data` in place of the result of `get_pattern_data`."""
        return self.replace_constant(data)

    def select_patterns(self, indices: Array) -> Self:
        """Return the system of some patterns. Every array of `get_pattern_data` must have a batch axis."""
        return self.replace_pattern_data(jax.tree.map(lambda leaf: leaf[indices], self.get_pattern_data()))


@pytree_dataclass
class AdjointFlow(DynamicalSystem):
    """T dv/dt = constant - Lᵀ v, which has the stability of `forward` at `coefficients`."""

    forward: DynamicalSystem
    coefficients: Array
    constant: Array
    tau: Array

    @property
    def is_discrete(self) -> bool:
        """Whether this is the adjoint of a map."""
        return self.forward.is_discrete

    @property
    def is_smooth(self) -> bool:
        """True, since the system is linear."""
        return True

    def compute_residual(self, state: Array) -> Array:
        """Return T dv/dt."""
        return self.constant - self.build_linearization(state).multiply_vectors(state)

    def build_linearization(self, coefficients: Array) -> LinearOperator:
        """Return Lᵀ, which is the same at every v."""
        return self.forward.build_linearization(self.coefficients).transpose()

    def get_pattern_data(self) -> Any:
        """Return the constant, the coefficients and the data of `forward`."""
        return self.constant, self.coefficients, self.forward.get_pattern_data()

    def replace_pattern_data(self, data: Any) -> Self:
        """Return the system with `data` in place of the result of `get_pattern_data`."""
        forward = self.forward.replace_pattern_data(data[2])
        return self.replace_fields(constant=data[0], coefficients=data[1], forward=forward)


@pytree_dataclass
class AutodiffLinearization(LinearOperator):
    """L at `state`, by forward-mode differentiation of the residual. Its transpose uses reverse mode."""

    flow: DynamicalSystem
    state: Array
    is_transposed: bool = static_field(default=False)

    def multiply_vectors(self, vectors: Array) -> Array:
        """Return L v, at the cost of about two evaluations of the residual."""
        return self._map_patterns(_multiply_transposed if self.is_transposed else _multiply_vector, vectors)

    def transpose(self) -> "AutodiffLinearization":
        """Return Lᵀ."""
        return dataclasses.replace(self, is_transposed=not self.is_transposed)

    def build_matrix(self) -> Array:
        """Return L, at the cost of N products."""
        matrix = self._map_patterns(_build_pattern_matrix, values_per_row=np.shape(self.state)[-1] ** 2)
        return matrix.mT if self.is_transposed else matrix

    def _map_patterns(self, function: Any, *vectors: Array, values_per_row: int = 1) -> Array:
        data = self.flow.get_pattern_data()
        shared = self.flow.replace_pattern_data(jax.tree.map(lambda _: None, data))
        return map_rows(function, shared, data, self.state, *vectors, values_per_row=values_per_row)


def _multiply_vector(flow: DynamicalSystem, data: Any, state: Array, vector: Array) -> Array:
    return -jax.jvp(
        flow.replace_pattern_data(data).compute_residual, (state,), (vector.astype(state.dtype),)
    )[1]


def _multiply_transposed(flow: DynamicalSystem, data: Any, state: Array, vector: Array) -> Array:
    residual, pull_back = jax.vjp(flow.replace_pattern_data(data).compute_residual, state)
    return -pull_back(jnp.asarray(vector, residual.dtype))[0]


def _build_pattern_matrix(flow: DynamicalSystem, data: Any, state: Array) -> Array:
    return -jax.jacfwd(flow.replace_pattern_data(data).compute_residual)(state)
