"""Activation functions, their slopes, and the known properties of each.

NumPy drives give NumPy results, so that an analysis with a built-in activation compiles nothing.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, get_namespace, is_traced
from ctrnn.core.closures import Closure, trace_closure
from ctrnn.core.jaxprs import is_elementwise, iterate_equations
from ctrnn.core.records import pytree_dataclass
from ctrnn.core.validation import validate_choice
from ctrnn.execution.rowwise import map_rows

Elementwise = Callable[[Array], Array]

_HOST_TYPES: Any = (np.ndarray, np.generic)
_ROW_LENGTH = 256  # NumPy drives of any shape are cut into such rows, so that few kernels serve them all
_MAX_EXPONENT = 700  # exp overflows float64 just above it
_TEST_DRIVES = np.outer([1e-3, 1, 30, 1e4], [0.7, -1.3, 2.1, 0.2, -0.4, 11.0, 1.1])
_TEST_RTOL, _TEST_ATOL = 1e-5, 1e-6  # above float32 rounding; the second is relative to the largest rate
_elementwise_programs: set[Any] = set()  # whose structure shows that they cannot mix units


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BuiltinActivation:
    """A named activation. All are non-decreasing, with slopes between 0 and `max_slope`."""

    name: str
    function: Elementwise  # for JAX arrays
    numpy_function: Elementwise
    compute_slope: Elementwise
    compute_slope_from_output: Elementwise  # needs no stored drive, but rounds to zero in saturation
    antiderivative: Elementwise
    bounds: tuple[float, float]
    max_slope: float
    max_curvature: float  # of |f''|; infinite where there is a kink

    def __call__(self, drive: Array) -> Array:
        """Return f(drive)."""
        return self.numpy_function(drive) if isinstance(drive, _HOST_TYPES) else self.function(drive)

    @property
    def is_smooth(self) -> bool:
        """Whether f is analytic."""
        return self.max_curvature < math.inf

    @property
    def is_homogeneous(self) -> bool:
        """Whether f(k a) = k f(a) for k > 0, so that the network has no scale of its own."""
        return self.name in ("relu", "linear")

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return resolve_activation, (self.name,)


@pytree_dataclass
class CustomActivation:
    """A user's scalar function, about which nothing is assumed."""

    function: Closure
    name = None
    is_smooth = False
    is_homogeneous = False

    def __call__(self, drive: Array) -> Array:
        """Return f(drive)."""
        return apply_elementwise(_evaluate_closure, self.function, drive)

    def compute_slope(self, drive: Array) -> Array:
        """Return f'(drive)."""
        return apply_elementwise(_differentiate_closure, self.function, drive)


@pytree_dataclass
class GainActivation:
    """A linear activation with a gain for each unit and pattern: the D of a linearised network."""

    gains: Array
    name = None
    is_smooth = False  # the basin test of `relax` treats an adjoint system like a piecewise linear one
    is_homogeneous = False

    def __call__(self, drive: Array) -> Array:
        """Return gains · drive."""
        return self.gains * drive

    def compute_slope(self, drive: Array) -> Array:
        """Return the gains, broadcast against `drive`."""
        return self.gains + 0 * drive


Activation = BuiltinActivation | CustomActivation | GainActivation


def apply_elementwise(function: Callable[[Any, Array], Array], shared: Any, drive: Array) -> Array:
    """Call the elementwise JAX function `function(shared, drive)`. A NumPy drive gives a NumPy result."""
    if not isinstance(drive, _HOST_TYPES) or is_traced(shared):
        return function(shared, drive)
    values = np.ravel(drive)
    rows = np.zeros((-(-values.size // _ROW_LENGTH), _ROW_LENGTH))
    rows.reshape(-1)[: values.size] = values
    return map_rows(function, shared, rows).reshape(-1)[: values.size].reshape(drive.shape)


def _evaluate_closure(function: Closure, drive: Array) -> Array:
    rates = jax.vmap(function)(jnp.ravel(drive).astype(function.argument_dtype))
    return rates.reshape(drive.shape).astype(drive.dtype)


def _differentiate_closure(function: Closure, drive: Array) -> Array:
    return jax.jvp(lambda drive: _evaluate_closure(function, drive), (drive,), (jnp.ones_like(drive),))[1]


def _compute_logistic(drive: Array) -> Array:
    if isinstance(drive, _HOST_TYPES):
        return 1 / (1 + np.exp(np.minimum(-drive, _MAX_EXPONENT)))
    return jax.nn.sigmoid(drive)


def _compute_logistic_slope(drive: Array) -> Array:
    # f(1 - f) rounds to zero in saturation, where the true slope still determines the gradient.
    decay = (
        np.exp(-abs(drive))
        if isinstance(drive, _HOST_TYPES)
        else jnp.exp(jnp.where(drive > 0, -drive, drive))
    )
    return decay / (1 + decay) ** 2


def _compute_unit_step(values: Array) -> Array:
    return (values > 0).astype(values.dtype)


def _compute_unit_slope(values: Array) -> Array:
    return get_namespace(values).ones_like(values)


def _integrate_softplus(drive: Array) -> Array:
    # -Li2(-exp(a)), through its reflection formula so that the exponential never overflows.
    lower_tail = -jax.scipy.special.spence(1 + jnp.exp(-jnp.abs(drive)))
    return jnp.where(drive > 0, drive**2 / 2 + math.pi**2 / 6 - lower_tail, lower_tail)


def _attach_slope(activation: BuiltinActivation) -> BuiltinActivation:
    """Make automatic differentiation use the accurate slope."""
    function = jax.custom_jvp(lambda drive: activation.function(drive))
    function.defjvps(lambda tangent, _, drive: activation.compute_slope(drive) * tangent)
    return dataclasses.replace(activation, function=function)


BUILTIN_ACTIVATIONS = {
    activation.name: _attach_slope(activation)
    for activation in [
        BuiltinActivation(
            "tanh",
            jnp.tanh,
            np.tanh,
            compute_slope=lambda drive: 4 * _compute_logistic_slope(2 * drive),
            compute_slope_from_output=lambda rate: (1 - rate) * (1 + rate),
            antiderivative=lambda drive: jnp.logaddexp(drive, -drive) - math.log(2),
            bounds=(-1, 1),
            max_slope=1,
            max_curvature=0.77,
        ),
        BuiltinActivation(
            "logistic",
            _compute_logistic,
            _compute_logistic,
            compute_slope=_compute_logistic_slope,
            compute_slope_from_output=lambda rate: rate * (1 - rate),
            antiderivative=jax.nn.softplus,
            bounds=(0, 1),
            max_slope=0.25,
            max_curvature=0.0963,
        ),
        BuiltinActivation(
            "relu",
            lambda drive: jnp.maximum(drive, 0),
            lambda drive: np.maximum(drive, 0),
            compute_slope=_compute_unit_step,
            compute_slope_from_output=_compute_unit_step,
            antiderivative=lambda drive: jnp.maximum(drive, 0) ** 2 / 2,
            bounds=(0, math.inf),
            max_slope=1,
            max_curvature=math.inf,
        ),
        BuiltinActivation(
            "softplus",
            jax.nn.softplus,
            lambda drive: np.maximum(drive, 0) + np.log1p(np.exp(-abs(drive))),
            compute_slope=_compute_logistic,
            compute_slope_from_output=lambda rate: -get_namespace(rate).expm1(-rate),
            antiderivative=_integrate_softplus,
            bounds=(0, math.inf),
            max_slope=1,
            max_curvature=0.25,
        ),
        BuiltinActivation(
            "linear",
            lambda drive: drive,
            np.array,
            compute_slope=_compute_unit_slope,
            compute_slope_from_output=_compute_unit_slope,
            antiderivative=lambda drive: drive**2 / 2,
            bounds=(-math.inf, math.inf),
            max_slope=1,
            max_curvature=0,
        ),
    ]
}


def validate_activation(activation: str | Elementwise) -> str | Elementwise:
    """Return `activation` if it is a function or the name of a built-in one."""
    if callable(activation):
        return activation
    return validate_choice("activation", activation, BUILTIN_ACTIVATIONS)


def resolve_activation(activation: str | Elementwise) -> Activation:
    """Return the activation as kernels take it. A user's function is traced in the current precision."""
    if isinstance(activation, str):
        return BUILTIN_ACTIVATIONS[activation]
    closure = trace_closure("activation", activation, jax.ShapeDtypeStruct((), jnp.result_type(float)))
    if closure.shapes != [()]:
        raise ValueError(f"activation must map one number to one number; it gave shapes {closure.shapes}")
    _require_elementwise(activation, closure)
    return CustomActivation(closure)


def _require_elementwise(activation: Elementwise, scalar: Closure) -> None:
    """Reject a function whose results for a vector of drives differ from those for each drive alone."""
    key = getattr(activation, "__code__", type(activation)), scalar.program
    if key in _elementwise_programs:
        return
    drives = _TEST_DRIVES.astype(scalar.argument_dtype)
    try:
        vector = trace_closure("activation", activation, drives[0], differentiable=False)
    except Exception:  # whatever it raises, the function is written for a scalar
        vector = None
    if (
        vector is None
        or vector.shapes != [drives[0].shape]
        or all(map(is_elementwise, iterate_equations(vector.program.jaxpr)))
    ):
        _elementwise_programs.add(key)
        return
    closures = jax.tree.map(
        lambda leaf: np.ones(leaf.shape, leaf.dtype) if is_traced(leaf) else leaf, (scalar, vector)
    )
    with jax.core.eval_context():
        expected, actual = map(np.asarray, _evaluate_scalar_and_vector(*closures, drives))
    atol = _TEST_ATOL * abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(axis=1, keepdims=True)
    if not np.isclose(expected, actual, rtol=_TEST_RTOL, atol=atol, equal_nan=True).all():
        raise ValueError(
            "activation must act on each unit alone, but its result for one unit depends on the other units, "
            "as in softmax or divisive normalisation. Write such an equation as a ctrnn.VectorField"
        )


@jax.jit
def _evaluate_scalar_and_vector(scalar: Closure, vector: Closure, drives: Array) -> tuple[Array, Array]:
    return jax.lax.map(scalar, drives.ravel()).reshape(drives.shape), jax.lax.map(vector, drives)
