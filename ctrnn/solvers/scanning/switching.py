"""The derivative of a jump's time in a function of t, with respect to the values that the function reads.

A jump lies at a zero of a switching function g: the difference of a comparison's operands, or the argument
of `floor` less a whole number. By the implicit function theorem it moves by -δg / (dg/dt). If the solver's
breakpoints around it move likewise, derivatives through the steps include the effect of the jump's time.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from ctrnn.core.arrays import Array
from ctrnn.core.closures import Closure
from ctrnn.core.jaxprs import bind_equation, open_jaxpr
from ctrnn.solvers.scanning.enclosures import COMPARISONS, STEP_FUNCTIONS


def compute_jump_shift(function: Closure, before: Array, after: Array) -> tuple[Array, Array]:
    """Return zero with the derivative of the jump's time, and whether a jump lies between the two times."""
    fixed_function, fixed_before, fixed_after = jax.lax.stop_gradient((function, before, after))
    _, rates, branches = jax.jvp(
        lambda time: _evaluate_switches(fixed_function, time),
        (fixed_before,),
        (jnp.ones_like(before),),
        has_aux=True,
    )
    has_switched = (branches != _evaluate_switches(fixed_function, fixed_after)[1]) & (abs(rates) > 0)
    index = has_switched.argmax()  # the first in program order causes the others
    value = _evaluate_switches(function, before)[0][index]
    rate = jnp.where(has_switched[index], rates[index], jnp.inf)
    return jnp.where(has_switched[index], jax.lax.stop_gradient(value) - value, 0) / rate, has_switched[index]


def sum_switches(function: Closure, time: Array) -> Array:
    """Return a number that depends on every value on which the time of a jump depends."""
    return jnp.nansum(_evaluate_switches(function, time)[0])


def _evaluate_switches(function: Closure, time: Array) -> tuple[Array, Array]:
    """Return every switching function and every branch at one time, each as a vector."""
    switches = [(jnp.zeros((), time.dtype), 0)]
    _record_switches(
        function.program.jaxpr, [*function.get_data(), time.astype(function.argument_dtype)], switches
    )
    values, branches = (
        [jnp.ravel(part).astype(time.dtype) for part in parts] for parts in zip(*switches, strict=True)
    )
    return jnp.concatenate(values), jnp.concatenate(branches)


def _record_switches(closed_jaxpr: Any, inputs: list[Array], switches: list[Any]) -> list[Array]:
    """Run a jaxpr. Append the switching function and the branch of each discontinuous operation."""
    jaxpr, constants = open_jaxpr(closed_jaxpr)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read_atom(atom: Any) -> Array:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(read_atom, equation.invars))
        for nested in equation.params["branches"] if name == "cond" else ():
            _record_switches(nested, operands[1:], switches)
        results = bind_equation(equation)(*operands)
        values.update(zip(equation.outvars, results, strict=True))
        if not operands or not jnp.issubdtype(equation.invars[0].aval.dtype, jnp.floating):
            continue
        if name in COMPARISONS:
            switches.append((operands[0] - operands[1], results[0]))
        elif name == "rem":
            quotient = jnp.round((operands[0] - results[0]) / operands[1])
            switches.append((operands[0] / operands[1], quotient))
        elif name in STEP_FUNCTIONS or (name == "convert_element_type" and results[0].dtype.kind in "iu"):
            switches.append((operands[0], results[0]))
    return list(map(read_atom, jaxpr.outvars))
