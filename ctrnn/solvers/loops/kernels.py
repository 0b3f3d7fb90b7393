"""The compiled entry points of the loops. They take one packed table, since each argument adds overhead."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.execution.compilation import jit_for_cpu
from ctrnn.execution.devices import is_cpu
from ctrnn.execution.interrupts import guard_kernel
from ctrnn.solvers.loops.batched import run_stage
from ctrnn.solvers.loops.fused import run_fused_stage
from ctrnn.solvers.loops.stepping import SolverStage
from ctrnn.solvers.problem import Problem

TableLayout = tuple[Any, tuple[tuple[tuple[int, ...], np.dtype], ...]]


def pack_table(xp: Any, batch: Any) -> tuple[Array, TableLayout]:
    """Return a pytree as one float64 row for each pattern, which holds integers exactly, and its layout."""
    leaves, structure = jax.tree.flatten(batch)
    table = xp.concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves], axis=1, dtype=np.float64)
    return table, (structure, tuple([(leaf.shape[1:], leaf.dtype) for leaf in leaves]))


def unpack_table(table: Array, layout: TableLayout) -> Any:
    """Invert `pack_table`."""
    structure, leaf_types = layout
    leaves, start = [], 0
    for shape, dtype in leaf_types:
        end = start + math.prod(shape)
        leaves.append(table[:, start:end].reshape(len(table), *shape).astype(dtype))
        start = end
    return jax.tree.unflatten(structure, leaves)


def run_packed_stage(
    problem: Problem, table: Array, *output: Array, stage: SolverStage, log_capacity: int, layout: TableLayout
) -> tuple[Array, Array | None, Array | None]:
    """Run a stage on a table of (progress, patterns), and return the new table, the states and the log."""
    progress, patterns = unpack_table(table, layout)
    if stage.is_fused:
        result = run_fused_stage(problem, patterns, progress, *output, stage=stage)
    else:
        result = run_stage(problem, patterns, progress, stage=stage, log_capacity=log_capacity)
    return pack_table(jnp, (result.progress, patterns))[0], result.states, result.log


@functools.lru_cache(maxsize=256)
def compile_stage(stage: SolverStage, log_capacity: int, layout: TableLayout) -> Callable[..., Any]:
    """Return `run_packed_stage`, compiled. It overwrites the output buffer, if it is given one."""
    loop = functools.partial(run_packed_stage, stage=stage, log_capacity=log_capacity, layout=layout)
    return (
        jit_for_cpu(loop, fused=stage.is_fused, donate_argnums=2) if is_cpu() else guard_kernel(jax.jit(loop))
    )
