"""Dense samples of a function of t, and those at which it changes abruptly.

Where the samples are smooth, their sixth difference is smaller than their fourth, by the square of the angle
by which a sinusoid advances between two of them. A sample at which it is larger, at that spacing or at a
coarser one, is marked. A step that ends at its time evaluates the same value, and the error control resolves
the feature.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, get_namespace
from ctrnn.core.closures import Closure
from ctrnn.solvers.inputs import evaluate_function

MIN_STEPS = 64  # over a run, so that steps resolve every feature that is too broad to be marked
MIN_SAMPLES = 2**14
_VALUES_PER_BLOCK = 2**16  # bounds the memory of a vectorised evaluation
_ROUNDING_ULPS = 128  # the coefficients of a sixth difference sum to 64 in magnitude


@jax.jit
def sample_function(function: Closure, times: Array) -> tuple[Array, Array]:
    """Return a randomly weighted sum of the results at each time, and their mean magnitudes."""
    weights = np.random.default_rng(0).uniform(1, 2, function.shapes[0])

    def evaluate(time: Array) -> tuple[Array, Array]:
        values = evaluate_function(function, time)
        return jnp.sum(weights * values), abs(values)

    sums, means = map_blocks(evaluate, times, compute_block_size(function), jnp.mean)
    return jnp.where(jnp.isfinite(sums), sums, 0), means


def mark_abrupt_samples(values: Array, time_extent: Array) -> Array:
    """Return which samples are not smooth. `time_extent`, max |t| over the span, scales their rounding."""
    xp, count = get_namespace(values), len(values)
    variation = time_extent * abs(xp.diff(values)).sum()
    rounding = _ROUNDING_ULPS * np.finfo(values.dtype).eps * (abs(values).max() + variation)
    marks, stride = None, 4 ** int(math.log(count / MIN_STEPS + 1, 4))
    while stride:
        fourth_difference = xp.diff(values[::stride], 4)
        is_abrupt = abs(xp.diff(fourth_difference, 2)) > abs(fourth_difference[1:-1]) + rounding
        is_abrupt = xp.concatenate([is_abrupt[:1]] * 3 + [is_abrupt] + [is_abrupt[-1:]] * 3)
        if marks is not None:
            is_abrupt |= (marks[:, None] & (np.arange(4) == 0)).ravel()
        marks, stride = is_abrupt, stride // 4
    return marks


def compute_block_size(function: Closure) -> int:
    """Return the number of evaluations to vectorise, a power of two."""
    size = max(math.prod(function.shapes[0]), function.program.operation_count // 16, 1)
    return 1 << max(_VALUES_PER_BLOCK // size, 1).bit_length() - 1


def map_blocks(evaluate: Any, times: Array, block_size: int, reduce: Any) -> tuple[Array, Array]:
    """Return the first results of `evaluate` at all times, and a reduction of its second results."""

    def evaluate_block(block: Array) -> tuple[Array, Array]:
        results, magnitudes = jax.vmap(evaluate)(block)
        return results, reduce(jnp.where(jnp.isfinite(magnitudes), magnitudes, 0), axis=0)

    results, magnitudes = jax.lax.map(evaluate_block, times.reshape(-1, min(max(block_size, 1), len(times))))
    return results.reshape(-1, *results.shape[2:]), reduce(magnitudes, axis=0)
