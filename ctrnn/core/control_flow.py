"""Control flow that is eager for NumPy arrays and traced for JAX arrays, so that a stage is written once."""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from ctrnn.core.arrays import Array, get_namespace

T = TypeVar("T")


def run_while_loop(condition: Callable[[T], Array], body: Callable[[T], T], carry: T) -> T:
    """Run `jax.lax.while_loop` if `carry` holds a JAX array, and otherwise a Python loop."""
    if get_namespace(*jax.tree.leaves(carry)) is not np:
        return jax.lax.while_loop(condition, body, carry)
    while condition(carry):
        carry = body(carry)
    return carry


def run_conditional(predicate: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """Run `jax.lax.cond` if `predicate` is a JAX array, and otherwise a Python conditional."""
    if get_namespace(predicate) is not np:
        return jax.lax.cond(predicate, if_true, if_false)
    return if_true() if predicate else if_false()
