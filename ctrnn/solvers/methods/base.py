"""The interface of a one-step method, its tolerance, and the arithmetic that the methods share."""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ctrnn.core.arrays import Array
from ctrnn.core.records import pytree_dataclass
from ctrnn.solvers.methods.equation import Equation, is_network
from ctrnn.systems.dynamical_system import DynamicalSystem

_MIN_TOLERANCE_ULPS = 10  # a smaller error cannot be distinguished from rounding
# An implicit step must resolve its own increment to this fraction, down to this fraction of the tolerance.
_INCREMENT_RTOL = 1e-2
_MIN_RESOLVED_FRACTION = 1e-6
# The rounding error of an implicit step: a constant part, and a part for each time constant that it spans.
_STEP_ROUNDING_ULPS, _DRIFT_ROUNDING_ULPS = 1000, 100


@pytree_dataclass
class Tolerance:
    """The bound atol + rtol·|x| on the local error of each variable."""

    rtol: Array
    atol: Array
    rounding_error: Array  # of the residual

    @classmethod
    def clip_to_precision(
        cls, rtol: Array, atol: Array, flow: DynamicalSystem, state: Array, max_scale: Array = 1
    ) -> "Tolerance":
        """Return the tolerance, raised to the rounding error of `state`, capped at `max_scale`."""
        eps, atol = jnp.finfo(state.dtype).eps, jnp.maximum(atol, jnp.finfo(state.dtype).tiny)
        terms = jnp.maximum(jnp.abs(state), jnp.abs(flow.constant)) if is_network(flow) else state
        magnitude = compute_max_norm(terms)
        # One huge variable must neither loosen the tolerance of the others nor override a smaller atol.
        scale = jnp.minimum(jnp.minimum(magnitude, max_scale), atol * compute_max_norm(state / atol))
        min_rtol = _MIN_TOLERANCE_ULPS * eps
        return cls(jnp.maximum(rtol, min_rtol), jnp.maximum(atol, min_rtol * scale), eps * magnitude)

    def compute_bound(self, state: Array, next_state: Array) -> Array:
        """Return the bound on the error of a step, of shape (N,)."""
        return self.atol + self.rtol * jnp.maximum(jnp.abs(state), jnp.abs(next_state))

    def compute_implicit_bound(self, state: Array, next_state: Array, relative_step: Array) -> Array:
        """Return `compute_bound`, tightened where the increment is not much larger than the tolerance.

        A long L-stable step damps growing modes too. It would remove a perturbation below the tolerance, and
        the state would stay on an unstable equilibrium. `relative_step`, a number or (N,), is the factor by
        which the step amplifies the rounding error: for a network, the step size over the largest tau.
        """
        bound = self.compute_bound(state, next_state)
        increment = compute_max_norm((next_state - state) / bound)
        rounding_error = (_STEP_ROUNDING_ULPS + _DRIFT_ROUNDING_ULPS * relative_step) * self.rounding_error
        return jnp.minimum(
            bound, bound * (_INCREMENT_RTOL * increment + _MIN_RESOLVED_FRACTION) + rounding_error
        )


@pytree_dataclass
class StepAttempt:
    """The result of one step, before it is accepted or rejected."""

    state: Array
    error: Array  # (..., N): estimates of the error of `state` and of the dense output
    error_bound: Array  # (N,)
    dense_output: Any  # the argument of `Method.interpolate_states`
    carry: Any  # passed to the next step if this one is accepted
    evaluation_count: Array
    is_stability_limited: Array = False  # stability or convergence, and not accuracy, limits the step size


@dataclasses.dataclass(frozen=True)
class Method(abc.ABC):
    """A one-step method for one pattern. The loops map it over a batch."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """The name in `Work.solver`."""

    @property
    @abc.abstractmethod
    def error_order(self) -> float:
        """The power of the step size to which the error estimate is proportional."""

    @property
    def relative_cost(self) -> int:
        """The run time on a typical problem, relative to an explicit method."""
        return 1

    @property
    def uses_mixed_precision(self) -> bool:
        """Whether the method needs `Equation.float32_weights`."""
        return False

    def initialize_carry(self, equation: Equation, time: Array, state: Array, step: Array) -> Any:
        """Return the carry of the first step."""
        return None

    @abc.abstractmethod
    def attempt_step(
        self, equation: Equation, time: Array, state: Array, step: Array, carry: Any, tolerance: Tolerance
    ) -> StepAttempt:
        """Take one step of size `step` from `state` at `time`."""

    def interpolate_states(self, dense_output: Any, fractions: Array) -> Array:
        """Return the states (M, N) at `fractions` (M,) of the step. By default, evaluate a polynomial."""
        return evaluate_polynomial(dense_output, fractions)

    def get_group_size(self, state_size: int) -> int:
        """Return the number of patterns to step together on a CPU. All wait for the slowest."""
        return 32

    def count_work_vectors(self, state_size: int) -> int:
        """Return the approximate working memory of one pattern, in vectors of N numbers."""
        return 64


def evaluate_polynomial(coefficients: list[Array], fractions: Array) -> Array:
    """Evaluate vector coefficients of increasing degree at `fractions` (M,), by Horner's rule."""
    states = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        states = coefficient + fractions[:, None] * states
    return states


def compute_max_norm(values: Array) -> Array:
    """Return the largest magnitude to six digits, or NaN if there is one. It has no derivative."""
    # The leading bits of magnitudes sort as their values do, and an integer maximum compiles to faster code.
    width = 8 * values.dtype.itemsize
    bits = jax.lax.bitcast_convert_type(jnp.abs(jax.lax.stop_gradient(values)), f"int{width}")
    leading_bits = jnp.max((bits >> (width - 32)).astype(jnp.int32))
    return jax.lax.bitcast_convert_type(leading_bits.astype(bits.dtype) << (width - 32), values.dtype)


def combine_vectors(coefficients: Any, vectors: Any) -> Array:
    """Return a linear combination with constant coefficients, unrolled so that XLA fuses it."""
    terms = [float(weight) * vector for weight, vector in zip(coefficients, vectors, strict=True) if weight]
    return sum(terms[1:], terms[0])


def build_probe(template: Array) -> Array:
    """Return fixed pseudorandom numbers in [-1, 1] with the shape and dtype of `template`."""
    indices = jnp.arange(template.size).reshape(template.shape) % 1009  # a prime; its square fits int32
    return jnp.cos(1 + indices**2 % 1009).astype(template.dtype)
