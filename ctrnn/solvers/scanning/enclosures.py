"""Interval evaluation of a function of t: bounds on its values over an interval, and whether it may jump.

An operation without a rule of its own is evaluated at its operands' lower and upper bounds. That encloses it
if it is monotonic, as most are, and otherwise amounts to sampling it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from ctrnn.core.arrays import Array
from ctrnn.core.closures import Closure
from ctrnn.core.jaxprs import bind_equation, open_jaxpr

COMPARISONS = ("lt", "le", "gt", "ge")
_MONOTONIC_IN_EACH_OPERAND = ("sub", "mul", "div", "pow", "atan2", *COMPARISONS)
_MINIMAL_AT_ZERO = ("abs", "square", "cosh", "integer_pow")
STEP_FUNCTIONS = ("floor", "ceil", "round", "sign")


class Interval(NamedTuple):
    """Bounds on an array. For a value that does not depend on t they are one object."""

    low: Array
    high: Array


def enclose_function(function: Closure, start: Array, end: Array) -> tuple[Interval, Array]:
    """Return bounds on a function's one result for t from `start` to `end`, and whether it may jump there."""
    times = Interval(start.astype(function.argument_dtype), end.astype(function.argument_dtype))
    jumps = [jnp.bool_(False)]
    (result,) = _enclose_jaxpr(
        function.program.jaxpr, [*map(_build_point_interval, function.get_data()), times], jumps
    )
    return result, jnp.stack(jumps).any()


def _build_point_interval(value: Array) -> Interval:
    return Interval(value, value)


def _compute_hull(*values: Array) -> Interval:
    # A bound outside the domain, as of sqrt, gives NaN, which fmin and fmax ignore.
    low, high = (jnp.fmin, jnp.fmax) if jnp.result_type(values[0]).kind == "f" else (jnp.minimum, jnp.maximum)
    return Interval(functools.reduce(low, values), functools.reduce(high, values))


def _enclose_jaxpr(closed_jaxpr: Any, inputs: list[Interval], jumps: list[Array]) -> list[Interval]:
    """Return the enclosure of each output. Append to `jumps` whether each discrete operation is undecided."""
    jaxpr, constants = open_jaxpr(closed_jaxpr)
    values = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*map(_build_point_interval, constants), *inputs], strict=True)
    )

    def read_atom(atom: Any) -> Interval:
        return _build_point_interval(atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = _enclose_equation(equation, list(map(read_atom, equation.invars)), jumps)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read_atom, jaxpr.outvars))


def _enclose_equation(equation: Any, operands: list[Interval], jumps: list[Array]) -> list[Interval]:
    name, apply = equation.primitive.name, bind_equation(equation)
    if all(operand.low is operand.high for operand in operands):
        return list(map(_build_point_interval, apply(*(operand.low for operand in operands))))
    if (nested := equation.params.get("call_jaxpr")) is not None:
        return _enclose_jaxpr(nested, operands, jumps)
    if name == "cond":
        cases = [_enclose_jaxpr(branch, operands[1:], jumps) for branch in equation.params["branches"]]
        return [_select_cases(operands[0], case) for case in zip(*cases, strict=True)]
    if name == "select_n":
        return [_select_cases(operands[0], operands[1:])]

    at_bounds = list(zip(*(apply(*bounds) for bounds in zip(*operands, strict=True)), strict=True))
    if not all(isinstance(low.dtype, np.dtype) and low.dtype.kind != "c" for low, _ in at_bounds):
        return [Interval(*bounds) for bounds in at_bounds]  # random keys and complex numbers have no order
    extremes = _find_extremes(name, lambda *values: apply(*values)[0], operands, jumps)
    results = [_compute_hull(*bounds, *extremes) for bounds in at_bounds]
    for result in results:
        if name in STEP_FUNCTIONS or (result.low.dtype.kind != "f" and name not in ("eq", "ne")):
            jumps.append((result.low != result.high).any())
    return results


def _select_cases(index: Interval, cases: Any) -> Interval:
    """Return the hull of the cases that the index may select."""
    low, high = (bound.astype("int32") for bound in map(jnp.asarray, index))
    if not isinstance(jnp.result_type(cases[0].low), np.dtype) or jnp.iscomplexobj(cases[0].low):
        return Interval(*(jax.lax.select_n(low, *bounds) for bounds in zip(*cases, strict=True)))
    candidates = [
        jax.lax.select_n(jnp.clip(np.int32(case_index), low, high), *bounds)
        for case_index in range(len(cases))
        for bounds in zip(*cases, strict=True)
    ]
    return _compute_hull(*candidates)


def _find_extremes(
    name: str, apply: Callable[..., Array], operands: list[Interval], jumps: list[Array]
) -> list[Array]:
    """Return the values that an operation may take beyond those at the bounds of its operands."""
    first, last = operands[0], operands[-1]
    extremes = []
    if name in _MONOTONIC_IN_EACH_OPERAND and first is not last:
        extremes += [apply(first.low, last.high), apply(first.high, last.low)]
    if name in _MINIMAL_AT_ZERO or name == "pow" or (name == "mul" and first is last):
        nearest_zero = jnp.clip(jnp.zeros_like(first.low), *first)
        extremes.append(apply(*(nearest_zero if operand is first else operand.low for operand in operands)))
    if name in ("sin", "cos"):
        shift = 0.5 if name == "sin" else 0.0
        first_peak = jnp.ceil(first.low / np.pi - shift) + shift
        extremes += [apply(jnp.minimum((first_peak + offset) * np.pi, first.high)) for offset in (0, 1)]
    if name == "rem":
        quotients = [
            jnp.trunc(jnp.asarray(dividend, float) / jnp.asarray(divisor, float))
            for dividend, divisor in zip(first, last, strict=True)
        ]
        wraps, low_result = quotients[0] != quotients[1], apply(first.low, last.low)
        jumps.append(wraps.any())
        extremes += [jnp.where(wraps, jnp.sign(bound) * abs(last.high), low_result) for bound in first]
        extremes.append(jnp.where(wraps, 0, low_result))
    if name in ("gather", "dynamic_slice"):
        skips_entries = jnp.stack([jnp.any(index.high > index.low + 1) for index in operands[1:]]).any()
        low_result = apply(*(operand.low for operand in operands))
        extremes += [
            jnp.where(skips_entries, bound, low_result) for bound in (jnp.min(first.low), jnp.max(first.high))
        ]
    if name == "dot_general" and all(jnp.result_type(operand.low).kind == "f" for operand in operands):
        center = apply(*((operand.low + operand.high) / 2 for operand in operands))
        sizes = [jnp.maximum(abs(operand.low), abs(operand.high)) for operand in operands]
        radius = (apply(first.high - first.low, sizes[1]) + apply(sizes[0], last.high - last.low)) / 2
        extremes += [center - radius, center + radius]
    return extremes
