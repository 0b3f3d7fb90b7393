"""A user's equation under a constant input: the `DynamicalSystem` of a `VectorField` and of a `Map`.

Such an equation states neither its time constants nor the magnitude of its variables, and tolerances need
both. They are estimated from the Jacobian, so that they follow the units that the user chose:

- The nonlinear scale is the width of `bounds`. Without bounds it is the distance from the origin at which the
  directional derivative first changes, on rays sampled at every power of ten.
- The rate of variable i is the median of sqrt(Σⱼ |Jᵢⱼ Jⱼᵢ|) over states within that scale, which does not
  change when single variables are rescaled. For a large system it is the norm of row i, from a few JVPs.
"""

import functools
import re
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, convert_to_numpy, get_namespace, is_traced
from ctrnn.core.closures import Closure, Program
from ctrnn.core.jaxprs import iterate_equations
from ctrnn.core.precision import select_precision
from ctrnn.core.records import pytree_dataclass, static_field
from ctrnn.execution.rowwise import map_rows
from ctrnn.systems.dynamical_system import DynamicalSystem

# JAX primitives that can make a function piecewise.
_NONSMOOTH_PRIMITIVES = re.compile(
    r"(arg|cum|reduce_(window_)?|scatter.)?(max|min)|[gl][et]|abs|atan2|cbrt|ceil|clamp|cond|floor|pow"
    r"|pure_callback|rem|round|sign|sort|sqrt|top_k|while"
)
_SAMPLE_COUNT = 8  # states at which the Jacobian is sampled
_MAX_JACOBIAN_SIZE = 32  # above it, the sampled Jacobians would cost more than a relaxation
_MAX_SAMPLING_SPREAD = 4  # rates from random JVPs that differ by less are taken as equal
_RAY_MAGNITUDES = 10.0 ** np.arange(-15, 14)
_MIN_DERIVATIVE_CHANGE = 0.02  # relative: the onset of nonlinearity
_SCALE_PER_ONSET = 3  # tanh, whose scale is 1, has its onset at 0.14, which is sampled as 0.1 or 1
_MIN_FLOOR_FRACTION = 1e-3  # of the nonlinear scale: the tightest atol is then just above rounding error
_FORCING_SAFETY = 100  # a variable's forcing may be small by chance, so only a smaller one lowers its floor
_MAX_MAP_TIME_SCALE = 1000  # in steps: the first window of `relax` is four times as long


class EquationScales(NamedTuple):
    """The estimates of `EquationFlow.estimate_time_constants`."""

    min_nonlinear_scale: Array  # (N,), or 0 where the equation has none
    typical_nonlinear_scale: Array  # (N,), or 1 where it has none
    time_scale: Array


@pytree_dataclass
class EquationFlow(DynamicalSystem):
    """dx/dt = function(x, u, parameters), or x ← function(x, u, parameters). `constant` is u."""

    function: Closure
    output: Closure | None
    parameters: Any
    constant: Array
    tau: Array
    bounds: tuple[Array, Array] | None
    is_map: bool = static_field()
    scales: EquationScales | None = None

    @property
    def is_discrete(self) -> bool:
        """Whether this is a map."""
        return self.is_map

    @property
    def is_smooth(self) -> bool:
        """Whether the traced function has no operation that can make it piecewise."""
        return _is_smooth_program(self.function.program)

    @property
    def time_scale(self) -> Array:
        """The time in which the slowest variable relaxes: max(tau), or for a map a whole number of steps."""
        return self.scales.time_scale if self.scales and self.is_map else self.tau.max()

    def compute_residual(self, state: Array) -> Array:
        """Return T dx/dt, or F(x) - x for a map."""
        value = self._evaluate_closure(self.function, state)
        return value - state if self.is_map else self.tau * value

    def compute_next_state(self, state: Array) -> Array:
        """Return F(x), without the rounding error of x + (F(x) - x)."""
        return self._evaluate_closure(self.function, state)

    def compute_output(self, state: Array) -> Array:
        """Return the user's output, or the state."""
        return state if self.output is None else self._evaluate_closure(self.output, state)

    def compute_scale_floor(self, start: Array, input_amplitude: Array = 0.0) -> Array:
        """Return the magnitude that the equation sustains from the origin, within its nonlinear scale and 1.

        Before `estimate_time_constants` only the width of `bounds` is known.
        """
        xp = get_namespace(start, self.tau, self.constant)
        if self.scales is None:
            ones = xp.ones_like(start)
            return ones if self.bounds is None else (ones * (self.bounds[1] - self.bounds[0])).clip(None, 1)
        is_constant = isinstance(input_amplitude, float) and not input_amplitude
        offsets = [0.0] if is_constant else [-input_amplitude, input_amplitude]
        shared = self.replace_constant(None)
        floors = [map_rows(_compute_floor, shared, start, self.constant + offset) for offset in offsets]
        return functools.reduce(xp.maximum, floors)

    def estimate_time_constants(self) -> Self:
        """Return the same dynamics with `scales`, and for a vector field with `tau` = 1 / rate."""
        traced = is_traced(self)
        xp: Any = jnp if traced else np
        inputs = xp.atleast_2d(self.constant)
        # The scale of a relu system follows its input, so the sample spans the weakest to the strongest.
        norms = abs(inputs).max(axis=1, initial=0)
        order = xp.argsort(xp.where(norms > 0, norms, np.inf))
        last = (xp.isfinite(norms) & (norms > 0)).sum().clip(1) - 1
        flow = self.replace_fields(
            constant=inputs[order[np.arange(_SAMPLE_COUNT) * last // (_SAMPLE_COUNT - 1)]], scales=None
        )
        with select_precision(traced):
            estimates = _estimate_scales(jax.lax.stop_gradient(flow) if traced else flow)
        tau, scales = estimates if traced else convert_to_numpy(estimates)
        return self.replace_fields(tau=self.tau if self.is_map else tau, scales=scales)

    def _evaluate_closure(self, function: Closure, state: Array) -> Array:
        return map_rows(_call_function, (function, self.parameters), state, self.constant)


def _call_function(shared: tuple[Closure, Any], state: Array, u: Array) -> Array:
    function, parameters = shared
    # A kernel may have cast its arguments to another precision than the one in which they were traced.
    arguments = jax.tree.map(lambda leaf: leaf.astype(function.argument_dtype), (state, u, parameters))
    return function(*arguments).astype(state.dtype)


@functools.lru_cache(maxsize=64)
def _is_smooth_program(program: Program) -> bool:
    equations = iterate_equations(program.jaxpr)
    return not any(_NONSMOOTH_PRIMITIVES.fullmatch(equation.primitive.name) for equation in equations)


def _compute_floor(flow: EquationFlow, start: Array, u: Array) -> Array:
    """Return the floor of one pattern: its forcing, directly or through one other variable, or its start."""
    assert flow.scales is not None
    min_scale, typical_scale, _ = flow.scales
    flow = flow.replace_constant(u)
    direct = flow.compute_residual(jnp.zeros_like(start))
    forcing = jnp.fmax(abs(direct), abs(direct + flow.compute_residual(direct)))
    forcing = jnp.where(jnp.isfinite(forcing), forcing, 0) * (flow.time_scale / flow.tau.max())
    magnitude = jnp.where(forcing > 0, forcing, abs(start))
    magnitude = jnp.where(magnitude > 0, magnitude, jnp.where(magnitude > 0, magnitude, np.inf).min())
    floor = jnp.minimum(jnp.minimum(_FORCING_SAFETY * magnitude, magnitude.max()), typical_scale)
    min_floor = jnp.maximum(_MIN_FLOOR_FRACTION * min_scale, float(np.finfo(start.dtype).tiny) ** 0.5)
    return jnp.maximum(floor, min_floor).clip(None, 1).astype(start.dtype)


@jax.jit
def _estimate_scales(flow: EquationFlow) -> tuple[Array, EquationScales]:
    """Return 1 / rate and the scales of a flow that has one input for each sampled state."""
    size, dtype = len(flow.tau), flow.tau.dtype
    generator = np.random.default_rng(0)
    fractions = generator.random((_SAMPLE_COUNT, size)).astype(dtype)
    if flow.bounds is None:
        onsets = _SCALE_PER_ONSET * _find_nonlinearity_onsets(flow)
        min_scale = jnp.where(onsets > 0, onsets, np.inf).min()
        min_scale = jnp.full(size, jnp.where(min_scale < np.inf, min_scale, 0), dtype)
        typical_scale = jnp.full(size, _replace_zero(_compute_positive_median(onsets.ravel()), 1), dtype)
        # Half of the states are positive, since concentrations and rates may be undefined below zero.
        fractions[::2] = 2 * fractions[::2] - 1
        states = typical_scale * fractions
    else:
        min_scale = typical_scale = (flow.bounds[1] - flow.bounds[0]).astype(dtype)
        states = flow.bounds[0].astype(dtype) + typical_scale * fractions
    operator = flow.linearize_residual(states)
    if size <= _MAX_JACOBIAN_SIZE:
        matrices = operator.build_matrix() / flow.tau[:, None]
        rates = _compute_positive_median(jnp.sqrt(abs(matrices * matrices.mT).sum(axis=-1)))
    else:
        vectors = typical_scale * generator.choice(np.array([-1, 1], dtype), (2, _SAMPLE_COUNT, size))
        images = operator.multiply_vectors(vectors) / (typical_scale * flow.tau)
        rates = jnp.sqrt(jnp.nan_to_num(jnp.nanmean(images**2, axis=(0, 1)), posinf=0))
        rates = jnp.where(rates.max() < _MAX_SAMPLING_SPREAD * rates.min(), rates.mean(), rates)
    tau = 1 / _replace_zero(rates, _replace_zero(_compute_positive_median(rates), 1 / flow.tau))
    time_scale = jnp.round(tau.max() / flow.tau[0]).clip(1, _MAX_MAP_TIME_SCALE) * flow.tau[0]
    return tau, EquationScales(min_scale, typical_scale, time_scale)


def _find_nonlinearity_onsets(flow: EquationFlow) -> Array:
    """Return the magnitude at which each equation becomes nonlinear on each of two rays, or 0 for none.

    Derivatives are compared, and not values, since those may be rounding errors near the origin.
    """
    size, dtype = len(flow.tau), flow.tau.dtype
    generator = np.random.default_rng(1)
    directions = generator.uniform(0.5, 1.5, (2, size))
    directions[1] *= generator.choice([-1, 1], size)
    states = jnp.asarray(_RAY_MAGNITUDES[:, None, None] * directions, dtype)
    flow = flow.replace_constant(flow.constant[np.array([0, -1])])
    values, changes = jax.jvp(flow.compute_residual, (states,), (states,))
    linear_changes = changes[0] * (_RAY_MAGNITUDES / _RAY_MAGNITUDES[0]).astype(dtype)[:, None, None]
    tolerance = _MIN_DERIVATIVE_CHANGE * (abs(values[0]) + abs(linear_changes))
    # An equation that is nonlinear at once, such as a pure power, has no scale.
    index = (abs(changes - linear_changes) > tolerance).argmax(axis=0)
    return jnp.where(index > 1, jnp.asarray(_RAY_MAGNITUDES, dtype)[index], 0)


def _replace_zero(values: Array, default: Array) -> Array:
    return jnp.where(values > 0, values, default)


def _compute_positive_median(values: Array) -> Array:
    """Return the lower median of the finite positive entries along the first axis, or 0 if there is none."""
    is_valid = jnp.isfinite(values) & (values > 0)
    ordered = jnp.sort(jnp.where(is_valid, values, 0), axis=0)
    index = len(values) - 1 - is_valid.sum(axis=0, keepdims=True) // 2
    return jnp.take_along_axis(ordered, index, axis=0)[0]
