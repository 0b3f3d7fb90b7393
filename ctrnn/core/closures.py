"""Users' functions as arguments of compiled kernels.

A function passed as a static argument goes stale when a captured variable changes, and hides any tracer that
it captures. Tracing it again whenever its fingerprint changes avoids both: its arrays and scalars become
data, and the remaining program is compared by structure, so that new values never recompile.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr

from ctrnn.core.arrays import is_traced
from ctrnn.core.fingerprints import compute_fingerprint
from ctrnn.core.jaxprs import FlatProgram, compute_identity, iterate_equations, release_captured_arrays
from ctrnn.core.precision import use_float64
from ctrnn.core.records import pytree_dataclass, static_field

_TRACE_SETTINGS: tuple[Any, ...] = jax.enable_x64, jax.default_matmul_precision
_MAX_CACHED_CLOSURES = 64  # a sweep over a captured value would otherwise keep every trace
_cached_closures: dict[Any, "Closure"] = {}


@dataclasses.dataclass(frozen=True)
class Program:
    """A jaxpr that takes a closure's arrays, numbers and arguments. Equal programs share compiled code."""

    identity: tuple[Any, ...]
    jaxpr: Jaxpr = dataclasses.field(compare=False)

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.identity)

    @functools.cached_property
    def operation_count(self) -> int:
        """The total size of all intermediate results, as an estimate of the cost of one evaluation."""
        equations = iterate_equations(self.jaxpr)
        return sum(getattr(result.aval, "size", 1) for equation in equations for result in equation.outvars)

    def __hash__(self) -> int:
        return self._hash


@pytree_dataclass
class Closure:
    """A function traced for fixed argument shapes and dtypes, as a pytree of its captured values."""

    arrays: list[Any]
    numbers: Any  # packed in one array, because each argument adds dispatch time
    program: Program = static_field()
    result: Any = static_field()

    def __call__(self, *arguments: Any) -> Any:
        """Evaluate the program on arguments of the traced shapes and dtypes."""
        leaves = jax.core.eval_jaxpr(self.program.jaxpr, (), *self.get_data(), *jax.tree.leaves(arguments))
        return jax.tree.unflatten(self.result, leaves)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A jaxpr cannot be pickled, so unpickling retraces the function.
        if (source := vars(self).get("_source")) is None:
            return object.__reduce_ex__(self, protocol)
        name, function, examples = source
        return _retrace_closure, (name, make_picklable(function), examples)

    def get_data(self) -> list[Any]:
        """Return the program's leading inputs: the arrays and then the scalars, in their traced dtypes."""
        # Even a zero tangent of an exponent would make the derivative of (-1) ** 2.0 NaN.
        numbers = jax.lax.stop_gradient(self.numbers) if isinstance(self.numbers, jax.Array) else self.numbers
        variables: Any = self.program.jaxpr.invars
        data = [*self.arrays, *(numbers[index] for index in range(len(numbers)))]
        # A kernel may have cast them all to its own precision.
        return [
            value if value.dtype == variable.aval.dtype else value.astype(variable.aval.dtype)
            for value, variable in zip(data, variables, strict=False)
        ]

    @property
    def has_callback(self) -> bool:
        """Whether the function calls back into Python."""
        return any(
            "callback" in equation.primitive.name for equation in iterate_equations(self.program.jaxpr)
        )

    @property
    def argument_dtype(self) -> Any:
        """The dtype in which the last argument was traced."""
        return getattr(self.program.jaxpr.invars[-1].aval, "dtype", None)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shape of each array that the function returns."""
        return [getattr(variable.aval, "shape", ()) for variable in self.program.jaxpr.outvars]

    @property
    def dtypes(self) -> list[Any]:
        """The dtype of each array that the function returns."""
        return [getattr(variable.aval, "dtype", None) for variable in self.program.jaxpr.outvars]


def trace_closure(
    name: str, function: Callable[..., Any], *examples: Any, differentiable: bool = True
) -> Closure:
    """Trace `function` on arguments like `examples` (arrays or jax.ShapeDtypeStruct).

    `differentiable=False` promises that the closure is never differentiated, which saves time.
    """
    if not differentiable:
        return _trace_uncached(name, function, examples, differentiable)
    fingerprint = compute_fingerprint(function)
    leaves, structure = jax.tree.flatten(examples)
    types = tuple((np.shape(leaf), jax.numpy.result_type(leaf), type(leaf)) for leaf in leaves)
    key = fingerprint, structure, types, *(setting.value for setting in _TRACE_SETTINGS)
    if (closure := _cached_closures.get(key)) is None:
        closure = _trace_uncached(name, function, examples, differentiable)
        # A callback keeps its Python function, which reads the captured variables when it runs.
        if fingerprint is not None and not closure.has_callback and not is_traced(closure):
            if len(_cached_closures) >= _MAX_CACHED_CLOSURES:
                _cached_closures.clear()
            _cached_closures[key] = closure
    closure = dataclasses.replace(closure)
    vars(closure)["_source"] = name, function, examples
    return closure


def _trace_uncached(
    name: str, function: Callable[..., Any], examples: tuple[Any, ...], differentiable: bool
) -> Closure:
    try:
        # The new lambda bypasses JAX's trace cache.
        traced, result = jax.make_jaxpr(lambda *values: function(*values), return_shape=True)(*examples)
    except jax.errors.JAXTypeError as error:
        raise ValueError(
            f"{name} must be a function that JAX can trace: use jax.numpy, and jnp.where in place of if. "
            f"({str(error).splitlines()[0]})"
        ) from None
    except (TypeError, ValueError, IndexError) as error:
        shapes = ", ".join(str(leaf.shape) for leaf in jax.tree.leaves(examples) if hasattr(leaf, "shape"))
        raise ValueError(f"{name} failed when called with arguments of shapes {shapes}: {error}") from error
    flat_program = FlatProgram(traced)
    release_captured_arrays(traced)
    program = Program(compute_identity(flat_program.jaxpr, differentiable=differentiable), flat_program.jaxpr)
    numbers = np.array(flat_program.numbers, np.float64)
    return Closure(flat_program.arrays, numbers, program, jax.tree.structure(result))


def _retrace_closure(name: str, function: Callable[..., Any], examples: tuple[Any, ...]) -> Closure:
    with use_float64():
        return trace_closure(name, function, *examples)


@dataclasses.dataclass(frozen=True)
class _PickledByValue:
    function: Callable[..., Any]

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        return cloudpickle.loads, (cloudpickle.dumps(self.function),)


def make_picklable(value: Any) -> Any:
    """Return an object that unpickles as `value`, also where that is a lambda or a local function."""
    return _PickledByValue(value) if callable(value) else value


@jax.jit
def call_compiled(function: Closure, *arguments: Any) -> Any:
    """Call a closure under jit. Closures with equal programs share one compilation."""
    return function(*arguments)
