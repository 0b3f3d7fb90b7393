"""Separating a traced function into a program and its data, and identifying the program.

Nested `jit` and `checkpoint` calls are inlined, and every captured array and number becomes an argument, so
that new values never recompile. What stays inside (loop bodies, custom derivative rules, callbacks) is
identified by value or by object. Where it cannot be, the program equals no other.
"""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, DebugInfo, Jaxpr, Literal, Var

_INLINED_CALLS = ("jit", "pjit", "closed_call", "remat2", "checkpoint")
_CUSTOM_RULES = {"custom_jvp_call": "jvp_jaxpr_fun", "custom_vjp_call": "bwd"}  # the parameter with the rule
_NON_ELEMENTWISE_PREFIXES = (
    "cum",
    "rev",
    "sort",
    "scan",
    "dot",
    "conv_",
    "fft",
    "gather",
    "reduce",
    "pure_callback",
)
_MAX_EXACT_INTEGER = 2**24  # in float32, to which the numbers may be cast
_DERIVATIVE_ORDERS = 2  # a Rosenbrock step under jax.grad needs second derivatives
_JAX_DIRECTORY = os.path.dirname(jax.__file__) + os.sep


class FlatProgram:
    """A closed jaxpr as one without constants, which takes `arrays`, `numbers` and the arguments."""

    def __init__(self, closed: Any) -> None:
        self.arrays: list[Any] = []
        self.numbers: list[Any] = []
        self._array_vars: list[Var] = []
        self._number_vars: list[Var] = []
        self._equations: list[Any] = []
        arguments = [Var(variable.aval) for variable in closed.jaxpr.invars]
        outputs = self._inline(closed, arguments)
        inputs = [*self._array_vars, *self._number_vars, *arguments]
        self.jaxpr = _build_jaxpr(closed.jaxpr, inputs, outputs, self._equations)

    def _inline(self, callee: Any, arguments: Sequence[Any]) -> list[Any]:
        """Append the equations of a jaxpr, and return its outputs."""
        jaxpr, constants = open_jaxpr(callee)
        substitutions = dict(zip(jaxpr.constvars, map(self._add_array, constants), strict=True))
        for variable, argument in zip(jaxpr.invars, arguments, strict=True):
            substitutions[variable] = self._restore_dtype(argument, variable.aval.dtype)

        def resolve_atom(atom: Any) -> Any:
            return self._add_literal(atom) if isinstance(atom, Literal) else substitutions[atom]

        for equation in jaxpr.eqns:
            operands, name = list(map(resolve_atom, equation.invars)), equation.primitive.name
            if name in _INLINED_CALLS:
                outputs = self._inline(
                    equation.params.get("jaxpr") or equation.params["call_jaxpr"], operands
                )
            elif name == "pure_callback" and not isinstance(
                equation.params["callback"].callback_func, _Uint32Callback
            ):
                outputs = self._inline(_trace_uint32_callback(equation), operands)
            else:
                outputs = [Var(variable.aval) for variable in equation.outvars]
                self._append(equation.replace(invars=operands, outvars=outputs))
            substitutions.update(zip(equation.outvars, outputs, strict=True))
        return list(map(resolve_atom, jaxpr.outvars))

    def _append(self, equation: Any) -> None:
        if equation.primitive.name == "cond":
            equation = self._flatten_branches(equation)
        elif equation.primitive.name != "convert_element_type":
            dtypes = [getattr(atom.aval, "dtype", None) for atom in (*equation.invars, *equation.outvars)]
            has_body = any(isinstance(value, Jaxpr | ClosedJaxpr) for value in equation.params.values())
            if not has_body and any(dtype is np.dtype("float64") for dtype in dtypes):
                equation = equation.replace(
                    invars=[self._restore_dtype(atom, np.float64) for atom in equation.invars]
                )
        self._equations.append(equation)

    def _flatten_branches(self, equation: Any) -> Any:
        """Return the conditional with the captured values of all branches as additional operands."""
        (index, *operands), outer_equations = equation.invars, self._equations
        array_count, number_count = len(self.arrays), len(self.numbers)
        bodies = []
        for branch in equation.params["branches"]:
            self._equations, arguments = [], [Var(variable.aval) for variable in branch.jaxpr.invars]
            bodies.append((branch.jaxpr, arguments, self._inline(branch, arguments), self._equations))
        self._equations = outer_equations
        data = [*self._array_vars[array_count:], *self._number_vars[number_count:]]
        branches = tuple(
            ClosedJaxpr(_build_jaxpr(template, [*data, *arguments], outputs, equations), ())
            for template, arguments, outputs, equations in bodies
        )
        return equation.replace(
            invars=[index, *data, *operands], params=equation.params | {"branches": branches}
        )

    def _add_array(self, array: Any) -> Var:
        self._array_vars.append(Var(jax.typeof(array)))
        self.arrays.append(np.array(array) if isinstance(array, np.ndarray) else array)
        return self._array_vars[-1]

    def _add_literal(self, literal: Any) -> Any:
        dtype = literal.aval.dtype
        is_number = jnp.issubdtype(dtype, jnp.floating) or (
            jnp.issubdtype(dtype, jnp.signedinteger) and np.all(abs(literal.val) < _MAX_EXACT_INTEGER)
        )
        if literal.aval.shape or not is_number:
            return literal
        self._number_vars.append(Var(literal.aval))
        self.numbers.append(float(literal.val))
        return self._number_vars[-1]

    def _restore_dtype(self, atom: Any, dtype: Any) -> Any:
        """Recast an array that JAX traced as 64-bit but passed as 32-bit since an earlier jit read it."""
        actual = getattr(atom.aval, "dtype", None)
        if not isinstance(actual, np.dtype) or actual == dtype or atom not in self._array_vars:
            return atom
        array = self.arrays[self._array_vars.index(atom)]
        if not isinstance(array, np.ndarray) or actual.kind != np.dtype(dtype).kind:
            return atom
        return self._add_array(array.astype(dtype))


@dataclasses.dataclass(frozen=True)
class _Uint32Callback:
    """A host callback whose 64-bit arrays are passed as pairs of 32-bit words.

    XLA calls back on a thread of its own, where JAX would round them unless float64 is enabled globally.
    """

    callback: Any
    input_dtypes: tuple[Any, ...]
    output_dtypes: tuple[Any, ...]

    def __call__(self, *arrays: Any) -> list[np.ndarray]:
        inputs = [
            np.array(array).view(dtype)[..., 0] if dtype.itemsize == 8 else array
            for array, dtype in zip(arrays, self.input_dtypes, strict=True)
        ]
        with jax.enable_x64(True):
            outputs = map(np.asarray, self.callback(*inputs), self.output_dtypes)
            return [
                array[..., None].copy().view(np.uint32) if array.itemsize == 8 else array for array in outputs
            ]


def _trace_uint32_callback(equation: Any) -> Any:
    inputs, outputs = (
        [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in atoms]
        for atoms in (equation.invars, equation.outvars)
    )
    dtypes = [tuple(array.dtype for array in arrays) for arrays in (inputs, outputs)]
    callback = _Uint32Callback(equation.params["callback"], *dtypes)

    def split_words(arrays: Any) -> list[Any]:
        return [
            jax.lax.bitcast_convert_type(array, "uint32") if array.dtype.itemsize == 8 else array
            for array in arrays
        ]

    def invoke_callback(*arrays: Any) -> list[Any]:
        shapes, method = jax.eval_shape(split_words, outputs), equation.params["vmap_method"] or "sequential"
        results = jax.pure_callback(callback, shapes, *split_words(arrays), vmap_method=method)
        return [
            jax.lax.bitcast_convert_type(result, dtype) if dtype.itemsize == 8 else result
            for result, dtype in zip(results, dtypes[1], strict=True)
        ]

    return jax.make_jaxpr(invoke_callback)(*inputs)


def release_captured_arrays(closed: Any) -> None:
    """Make the cached 64-bit traces of nested jits hold copies of the NumPy arrays that they capture.

    JAX caches an array's dtype for as long as any trace refers to it, so the user's own 32-bit calls on that
    array would fail afterwards.
    """
    for equation in closed.jaxpr.eqns:
        if equation.primitive.name in _INLINED_CALLS and hasattr(
            callee := equation.params.get("jaxpr"), "consts"
        ):
            if isinstance(callee.consts, list):
                callee.consts[:] = [
                    array.copy() if isinstance(array, np.ndarray) else array for array in callee.consts
                ]
            release_captured_arrays(callee)


def compute_identity(jaxpr: Any, *, differentiable: bool) -> tuple[Any, ...]:
    """Return a hashable value that is equal for two jaxprs only if they compute the same function.

    A user's derivative rule is a Python function that the jaxpr does not show. If the program is to be
    `differentiable`, the traces of its derivatives represent those rules.
    """
    identity = [_describe_jaxpr(jaxpr)]
    for _ in range(_DERIVATIVE_ORDERS if differentiable else 0):
        if not any(map(_has_user_rule, iterate_equations(jaxpr))):
            break
        try:
            jaxpr = _trace_gradient(jaxpr)
        except Exception:  # any failure of the user's rule; it surfaces if the derivative is needed
            return (object(),)
        identity.append(_describe_jaxpr(jaxpr))
    return tuple(identity)


def iterate_equations(callee: Any) -> Iterator[Any]:
    """Yield every equation of a jaxpr and of the jaxprs nested in it."""
    for equation in open_jaxpr(callee)[0].eqns:
        yield equation
        for value in equation.params.values():
            for nested in value if isinstance(value, tuple) else [value]:
                if isinstance(nested, Jaxpr | ClosedJaxpr):
                    yield from iterate_equations(nested)


def is_elementwise(equation: Any) -> bool:
    """Return whether each entry of an equation's result depends only on the same entry of its operands."""
    shapes = {atom.aval.shape for atom in equation.invars} - {()}
    keeps_shape = all(shapes <= {variable.aval.shape} for variable in equation.outvars)
    return keeps_shape and not equation.primitive.name.startswith(_NON_ELEMENTWISE_PREFIXES)


def bind_equation(equation: Any) -> Callable[..., list[Any]]:
    """Return the equation as a function of its operands."""
    variables = [Var(atom.aval) for atom in equation.invars]
    debug_info = DebugInfo("equation", "equation", None, None)
    jaxpr = Jaxpr(
        (), variables, equation.outvars, [equation.replace(invars=variables)], equation.effects, debug_info
    )
    return lambda *operands: jax.core.eval_jaxpr(jaxpr, (), *operands)


def open_jaxpr(callee: Any) -> tuple[Any, Sequence[Any]]:
    """Return the jaxpr and the constants of a jaxpr that may be closed."""
    return getattr(callee, "jaxpr", callee), getattr(callee, "consts", ())


def _build_jaxpr(template: Any, inputs: list[Var], outputs: list[Any], equations: list[Any]) -> Jaxpr:
    debug_info = template.debug_info._replace(
        arg_names=("",) * len(inputs), result_paths=("",) * len(outputs)
    )
    return Jaxpr((), inputs, outputs, equations, template.effects, debug_info)


def _has_user_rule(equation: Any) -> bool:
    if equation.primitive.name not in _CUSTOM_RULES:
        return False
    rule = equation.params.get(_CUSTOM_RULES[equation.primitive.name])
    source_file = getattr(getattr(rule, "debug_info", None), "func_filename", None) or ""
    # `defjvps` wraps a user's rule in a function of JAX's own.
    return not source_file.startswith(_JAX_DIRECTORY) or source_file.endswith("custom_derivatives.py")


def _trace_gradient(callee: Any) -> Any:
    jaxpr, constants = open_jaxpr(callee)

    def sum_outputs(arguments: list[Any]) -> Any:
        outputs = jax.core.eval_jaxpr(jaxpr, constants, *arguments)
        return sum(
            jnp.sum(output).astype(float) for output in outputs if jnp.issubdtype(output.dtype, jnp.floating)
        )

    def compute_gradient(arguments: list[Any]) -> list[Any]:
        gradients = jax.grad(sum_outputs, allow_int=True)(arguments)
        return [gradient for gradient in gradients if gradient.dtype != jax.dtypes.float0]

    avals = [variable.aval for variable in jaxpr.invars]
    return jax.make_jaxpr(compute_gradient)([jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals])


def _describe_jaxpr(callee: Any) -> tuple[Any, ...]:
    jaxpr, constants = open_jaxpr(callee)
    indices = {variable: index for index, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def describe_atom(atom: Any) -> Any:
        return (atom.aval, np.asarray(atom.val).tobytes()) if isinstance(atom, Literal) else indices[atom]

    description: list[Any] = [_describe_value(constants), *(variable.aval for variable in jaxpr.invars)]
    for equation in jaxpr.eqns:
        parameters = equation.params
        if (rule_name := _CUSTOM_RULES.get(equation.primitive.name)) is not None:
            rule_source = getattr(
                getattr(parameters.get(rule_name), "debug_info", None), "func_src_info", None
            )
            parameters = {"call_jaxpr": parameters["call_jaxpr"], "rule": rule_source}
        operands = tuple(map(describe_atom, equation.invars))
        description.append((equation.primitive, operands, _describe_value(tuple(parameters.items()))))
        indices.update((variable, len(indices)) for variable in equation.outvars)
    return (*description, *map(describe_atom, jaxpr.outvars))


def _describe_value(value: Any) -> Any:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return _describe_jaxpr(value)
    if isinstance(value, tuple | list):
        return tuple(map(_describe_value, value))
    try:
        if isinstance(value, np.ndarray | jax.Array):
            return value.dtype, value.shape, np.asarray(value).tobytes()
        hash(value)
    except TypeError:
        return object()
    return value
