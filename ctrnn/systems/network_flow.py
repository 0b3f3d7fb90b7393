"""The equation of a network, written once for every solver, gradient and analysis.

    rate form         T dx/dt = -x + f(W x + c)
    activation form   T da/dt = -a + W f(a) + c

c is the bias plus the input, and D the diagonal matrix of the slopes f'. The adjoint system
T dv/dt = -v + Wᵀ D v + eps has the activation form, so the same class represents it (Almeida, 1987).
"""

import dataclasses
import functools
from typing import Self

from ctrnn.core.arrays import Array, get_namespace
from ctrnn.core.records import pytree_dataclass, static_field
from ctrnn.linalg.operators import LinearOperator, WeightOperator
from ctrnn.systems import network_scales
from ctrnn.systems.activations import Activation, GainActivation
from ctrnn.systems.dynamical_system import DynamicalSystem


@pytree_dataclass
class NetworkLinearization(LinearOperator):
    """L = I - D W in the rate form, and I - W D in the activation form."""

    weights: WeightOperator
    slopes: Array
    form: str = static_field()

    def multiply_vectors(self, vectors: Array) -> Array:
        """Return L v, with one product for the whole batch."""
        if self.form == "rate":
            return vectors - self.slopes * self.weights.multiply_vectors(vectors)
        return vectors - self.weights.multiply_vectors(self.slopes * vectors)

    def transpose(self) -> "NetworkLinearization":
        """Return Lᵀ, which has the other form."""
        form = "activation" if self.form == "rate" else "rate"
        return NetworkLinearization(self.weights.transpose(), self.slopes, form)

    def build_matrix(self) -> Array:
        """Return L for each row of `slopes`."""
        weights = self.weights.build_matrix()
        gains = self.slopes[..., :, None] if self.form == "rate" else self.slopes[..., None, :]
        return get_namespace(gains, weights).eye(len(weights), dtype=gains.dtype) - gains * weights


@pytree_dataclass
class NetworkFlow(DynamicalSystem):
    """A network under a constant input."""

    weights: WeightOperator
    constant: Array
    tau: Array
    activation: Activation
    form: str = static_field()
    squared_weights: WeightOperator | None = None  # elementwise; set where a loop would recompute them

    @property
    def is_smooth(self) -> bool:
        """Whether the activation is known to be analytic."""
        return self.activation.is_smooth

    def compute_drive(self, state: Array) -> Array:
        """Return the argument of the activation function."""
        return self.weights.multiply_vectors(state) + self.constant if self.form == "rate" else state

    def compute_output(self, state: Array) -> Array:
        """Return the rates, which the units send to each other and to the readout."""
        return state if self.form == "rate" else self.activation(state)

    def compute_residual(self, state: Array) -> Array:
        """Return T dx/dt."""
        if self.form == "rate":
            return self.activation(self.compute_drive(state)) - state
        return self.weights.multiply_vectors(self.activation(state)) + self.constant - state

    def compute_coefficients(self, state: Array) -> Array:
        """Return the slopes, the diagonal of D. Compiled beside the residual, it shares that product."""
        return self.activation.compute_slope(self.compute_drive(state))

    def build_linearization(self, coefficients: Array) -> NetworkLinearization:
        """Return L for the slopes `coefficients`."""
        return NetworkLinearization(self.weights, coefficients, self.form)

    def build_adjoint(self, slopes: Array, error: Array) -> "NetworkFlow":
        """Return the linear system whose equilibrium v solves (I - D W)ᵀ v = error."""
        return NetworkFlow(self.weights.transpose(), error, self.tau, GainActivation(slopes), "activation")

    def convert_drive_to_state(self, drive: Array) -> Array:
        """Return the state of the equilibrium that has this drive."""
        return self.activation(drive) if self.form == "rate" else drive

    def compute_scale_floor(self, start: Array, input_amplitude: Array = 0.0) -> Array:
        """Return the magnitude that the bias and the input sustain in each unit, at most 1."""
        return network_scales.compute_scale_floor(self, start, input_amplitude)

    def compute_state_scale(self, state: Array, floor: Array, residual: Array = 0.0) -> Array:
        """Return the magnitude of the terms of each unit's equation, at least `floor`."""
        return network_scales.compute_state_scale(self, state, floor, residual)

    @functools.cached_property
    def drive_scale(self) -> float:
        """The characteristic magnitude of the drives, for one concrete pattern."""
        return network_scales.estimate_characteristic_drive(self)

    @functools.cached_property
    def state_scale(self) -> float:
        """The characteristic magnitude of the states, for one concrete pattern."""
        return network_scales.estimate_characteristic_state(self)

    def compute_motion_scale(self, start: Array) -> float:
        """Return `state_scale`, or the magnitude of `start` if the network has no scale of its own."""
        is_unforced = self.activation.is_homogeneous and not self.constant.any()
        return (float(abs(start).max()) or 1.0) if is_unforced else self.state_scale

    def optimize_layout(self) -> Self:
        """Return the same network with its weights stored as products read them fastest."""
        weights = self.weights.optimize_layout()
        if weights is self.weights:
            return self
        return dataclasses.replace(self, weights=weights, squared_weights=None)

    def get_pattern_data(self) -> tuple[Array, Array | None]:
        """Return the constant and, for an adjoint system, the gains."""
        return self.constant, self.activation.gains if isinstance(self.activation, GainActivation) else None

    def replace_pattern_data(self, data: tuple[Array, Array | None]) -> Self:
        """Return the network with another constant and, for an adjoint system, other gains."""
        constant, gains = data
        activation = GainActivation(gains) if isinstance(self.activation, GainActivation) else self.activation
        return dataclasses.replace(self, constant=constant, activation=activation)
