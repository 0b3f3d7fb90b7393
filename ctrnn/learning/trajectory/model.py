"""A system as a kernel argument: its parameters are leaves, and a user's functions are traced once."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ctrnn.core.arrays import Array
from ctrnn.core.records import pytree_dataclass
from ctrnn.learning.parameters import get_parameters
from ctrnn.systems.activations import Activation, resolve_activation
from ctrnn.systems.equation_flow import EquationFlow
from ctrnn.systems.network import Network
from ctrnn.systems.network_flow import NetworkFlow
from ctrnn.systems.system import System


@pytree_dataclass
class NetworkModel:
    """A Network. Its `parameters` include "tau"."""

    parameters: dict[str, Array]
    activation: Activation
    structure: Network  # without arrays, and with a placeholder for its activation

    def bind_input(self, u: Array) -> NetworkFlow:
        """Return the equation under the input u (..., inputs)."""
        return self._build_network().bind_input(u).replace_fields(activation=self.activation)

    def compute_rates(self, state: Array, u: Array) -> Array:
        """Return the rates (..., N)."""
        return self.bind_input(u).compute_output(state)

    def compute_output(self, state: Array, u: Array) -> Array:
        """Return the output (..., outputs)."""
        return self._build_network().apply_readout(self.compute_rates(state, u))

    def get_penalized_parameters(self) -> Any:
        """Return the arrays that `weight_penalty` applies to."""
        return self.parameters["weights"]

    def compute_state_scale(self, peak: Array) -> Array:
        """Return each unit's scale from its peak magnitude so far. All units share one unit of measure."""
        return jnp.full_like(peak, peak.max())

    def compute_adjoint_weights(self, peak: Array) -> Array:
        """Return the factors that make the components of an adjoint state comparable."""
        return 1 / self.parameters["tau"]

    def _build_network(self) -> Network:
        net = object.__new__(Network)
        vars(net).update(vars(self.structure), **self.parameters)
        return net


@pytree_dataclass
class EquationModel:
    """A VectorField or a Map."""

    parameters: Any
    flow: EquationFlow  # without parameters

    def bind_input(self, u: Array) -> EquationFlow:
        """Return the equation under the input u (..., inputs)."""
        return dataclasses.replace(self.flow, parameters=self.parameters, constant=u)

    def compute_rates(self, state: Array, u: Array) -> Array:
        """Return the state, which `rate_penalty` applies to."""
        return state

    def compute_output(self, state: Array, u: Array) -> Array:
        """Return the output (..., outputs)."""
        return self.bind_input(u).compute_output(state)

    def get_penalized_parameters(self) -> Any:
        """Return the arrays that `weight_penalty` applies to."""
        return self.parameters

    def compute_state_scale(self, peak: Array) -> Array:
        """Return each variable's scale, which is its own peak magnitude so far."""
        return peak

    def compute_adjoint_weights(self, peak: Array) -> Array:
        """Return the factors that make the components of an adjoint state comparable."""
        return jnp.where(peak > 0, peak, jnp.where(peak.any(), peak.max(), 1))


Model = NetworkModel | EquationModel


def build_model(net: System) -> Model:
    """Trace the system's functions. Call it under `use_float64()`."""
    if not isinstance(net, Network):
        return EquationModel(get_parameters(net), net.bind_input().replace_fields(parameters=None))
    structure = jax.tree.map(lambda _: None, net.replace(activation="linear"))
    return NetworkModel(get_parameters(net) | {"tau": net.tau}, resolve_activation(net.activation), structure)
