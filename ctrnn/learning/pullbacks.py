"""Vector-Jacobian products of a system's output and residual, for a concrete batch of states.

The gradient of the loss is one VJP of the residual with the adjoint state v, plus one of the output where
that depends on the parameters directly. For a network these are outer products, which NumPy computes without
a kernel call or a compilation. An error is minus a derivative of one pattern's loss.
"""

import abc
import dataclasses
from typing import Any

import jax
import numpy as np

from ctrnn.core.arrays import Array, compute_padded_size, convert_to_numpy, pad_rows
from ctrnn.execution.rowwise import map_rows
from ctrnn.execution.threads import limit_blas_threads
from ctrnn.systems.equation_flow import EquationFlow
from ctrnn.systems.network import Network
from ctrnn.systems.system import System


@dataclasses.dataclass(frozen=True)
class Pullback(abc.ABC):
    """The derivatives of a system at finite states (K, N), under the inputs that `flow` holds."""

    net: Any
    flow: Any
    u: Array
    state: Array
    coefficients: Array

    def compute_output(self) -> Array:
        """Return the outputs (K, outputs)."""
        return self.net.apply_readout(self.flow.compute_output(self.state))

    @abc.abstractmethod
    def pull_back_output(self, output_error: Array) -> Array:
        """Return the error (K, N) that drives the adjoint system."""

    @abc.abstractmethod
    def compute_gradient(self, v: Array, output_error: Array, count: float) -> tuple[Any, Array]:
        """Return the gradient of the mean loss over `count` patterns, and each pattern's `delta`."""


class NetworkPullback(Pullback):
    """Almeida's formulas, in which the adjoint state is an error of the rates in either form."""

    def pull_back_output(self, output_error: Array) -> Array:
        """Return the error of the rates."""
        return self.net.apply_readout_transpose(output_error)

    def compute_gradient(self, v: Array, output_error: Array, count: float) -> tuple[Any, Array]:
        """Return the gradient, and the error D v of the drives."""
        delta = self.coefficients * v
        return self.correlate_errors(delta, output_error, count), delta

    def correlate_errors(self, delta: Array, output_error: Array, count: float) -> dict[str, Array]:
        """Return the gradient from the errors of the drives and of the outputs."""
        rates, derivative = self.flow.compute_output(self.state), delta / -count
        gradient = {"weights": _sum_outer_products(derivative, rates), "bias": derivative.sum(axis=0)}
        if self.net.input_weights is not None:
            u = np.broadcast_to(self.u, (len(delta), self.u.shape[-1]))
            gradient["input_weights"] = _sum_outer_products(derivative, u)
        if self.net.readout is not None:
            gradient["readout"] = _sum_outer_products(output_error / -count, rates)
        return gradient


class EquationPullback(Pullback):
    """Reverse-mode differentiation of a user's functions."""

    def pull_back_output(self, output_error: Array) -> Array:
        """Return the error of the state."""
        if self.flow.output is None:
            return output_error
        shared = self.flow.replace_constant(None)
        return map_rows(_pull_back_output, shared, self.state, self.flow.constant, output_error)

    def compute_gradient(self, v: Array, output_error: Array, count: float) -> tuple[Any, Array]:
        """Return the gradient, and the error of the inputs."""
        size, padded_size = len(v), compute_padded_size(len(v))
        state, u = (pad_rows(array, padded_size) for array in (self.state, self.flow.constant))
        errors = tuple(np.pad(error, ((0, padded_size - size), (0, 0))) for error in (v, output_error))
        total, delta = convert_to_numpy(_pull_back_parameters(self.flow.replace_constant(u), state, errors))
        return jax.tree.map(lambda leaf: leaf / -count, total), delta[:size]


def build_pullback(net: System, flow: Any, u: Array, state: Array, coefficients: Array) -> Pullback:
    """Return the pullback that suits `net`."""
    kind = NetworkPullback if isinstance(net, Network) else EquationPullback
    return kind(net, flow, u, state, coefficients)


def _sum_outer_products(left: Array, right: Array) -> Array:
    with limit_blas_threads(left.size * right.shape[1]):
        return left.T @ right


def _pull_back_output(flow: EquationFlow, state: Array, u: Array, output_error: Array) -> Array:
    return jax.vjp(flow.replace_constant(u).compute_output, state)[1](output_error)[0]


@jax.jit
def _pull_back_parameters(flow: EquationFlow, state: Array, errors: tuple[Array, Array]) -> tuple[Any, Array]:
    def evaluate(parameters: Any, u: Array) -> tuple[Array, Array]:
        changed = flow.replace_fields(parameters=parameters, constant=u)
        return changed.compute_residual(state), changed.compute_output(state)

    return jax.vjp(evaluate, flow.parameters, flow.constant)[1](errors)
