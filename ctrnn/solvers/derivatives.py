"""Differentiation through the steps of a run: in forward mode, or in reverse mode from checkpoints."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ctrnn.core.arrays import Array
from ctrnn.core.precision import allow_promotion
from ctrnn.solvers.loops.batched import run_stages
from ctrnn.solvers.loops.stepping import SolverStage
from ctrnn.solvers.methods.tangent_control import TangentErrorControl, mark_perturbed_forcing
from ctrnn.solvers.problem import LoopArguments


@eqx.filter_custom_jvp
def solve_differentiably(arguments: LoopArguments, *, stages: tuple[SolverStage, ...]) -> tuple[Array, Array]:
    """Return the states and counts of `run_stages`, at no extra cost unless they are differentiated."""
    result = run_stages(stages, *arguments)
    return result.states, result.progress.counts


@solve_differentiably.def_jvp
@allow_promotion()
def _compute_solution_jvp(primals: Any, tangents: Any, *, stages: tuple[Any, ...]) -> Any:
    (arguments,), (argument_tangents,) = primals, tangents
    is_perturbed = jax.tree.map(lambda _, tangent: tangent is not None, arguments, argument_tangents)

    @allow_promotion()
    def solve(constant: Any, reversible: bool, perturbed: Any) -> tuple[Array, Array]:
        problem, patterns, progress = eqx.combine(perturbed, constant)
        controlled_stages = stages
        if problem.dt is None:
            forcing = mark_perturbed_forcing(problem.forcing, is_perturbed[0].forcing)
            problem = dataclasses.replace(problem, forcing=forcing)
            controlled_stages = tuple(
                dataclasses.replace(stage, method=TangentErrorControl(stage.method)) for stage in stages
            )
        result = run_stages(controlled_stages, problem, patterns, progress, reversible=reversible)
        return result.states, result.progress.counts

    def push_forward(residuals: Any, tangents: Any) -> Array:
        perturbed, constant, _ = residuals
        return jax.jvp(functools.partial(solve, constant, False), (perturbed,), (tangents,), has_aux=True)[1]

    def pull_back(residuals: Any, cotangent: Array) -> Any:
        return residuals[2](cotangent)[0]

    perturbed, constant = eqx.partition(arguments, is_perturbed)
    states, vjp, counts = jax.vjp(functools.partial(solve, constant, True), perturbed, has_aux=True)
    tangent = _call_linear(push_forward, pull_back, (perturbed, constant, vjp), argument_tangents, states)
    return (states, counts), (tangent, None)


def _call_linear(
    forward: Callable[..., Array],
    backward: Callable[..., Any],
    residuals: Any,
    tangents: Any,
    template: Array,
) -> Array:
    """Apply `forward(residuals, tangents)`, whose transpose is `backward(residuals, cotangent)`.

    JAX cannot transpose a loop of unknown length, and its own `linear_call` does not support vmap.
    """
    residual_leaves, residual_tree = jax.tree.flatten(residuals)
    tangent_leaves, tangent_tree = jax.tree.flatten(tangents)
    return _LINEAR_CALL.bind(
        *residual_leaves,
        *tangent_leaves,
        forward=lambda leaves, tangents: forward(
            jax.tree.unflatten(residual_tree, leaves), jax.tree.unflatten(tangent_tree, tangents)
        ),
        backward=lambda leaves, cotangent: jax.tree.leaves(
            backward(jax.tree.unflatten(residual_tree, leaves), cotangent)
        ),
        residual_count=len(residual_leaves),
        result_type=jax.core.ShapedArray(template.shape, template.dtype),
    )


def _evaluate_call(*arrays: Array, forward: Any, residual_count: int, **_: Any) -> Array:
    return forward(list(arrays[:residual_count]), list(arrays[residual_count:]))


def _differentiate_call(arrays: Any, tangents: Any, **parameters: Any) -> Any:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_evaluate_call, **parameters), arrays, tangents)


def _transpose_call(
    cotangent: Array, *arrays: Array, backward: Any, residual_count: int, **_: Any
) -> list[Any]:
    cotangents = backward(list(arrays[:residual_count]), ad.instantiate_zeros(cotangent))
    pairs = zip(cotangents, arrays[residual_count:], strict=True)
    return [None] * residual_count + [
        value if ad.is_undefined_primal(array) else None for value, array in pairs
    ]


def _batch_call(
    arrays: Any, axes: Any, *, forward: Any, backward: Any, residual_count: int, result_type: Any
) -> tuple[Array, int]:
    pairs = list(zip(arrays, axes, strict=True))
    batch_size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    in_axes = list(axes[:residual_count]), 0
    result = _LINEAR_CALL.bind(
        *arrays[:residual_count],
        *(batching.bdim_at_front(*pair, batch_size) for pair in pairs[residual_count:]),
        forward=jax.vmap(forward, in_axes),
        backward=jax.vmap(backward, in_axes),
        residual_count=residual_count,
        result_type=result_type.update(shape=(batch_size, *result_type.shape)),
    )
    return result, 0


_LINEAR_CALL = Primitive("simulate_tangent")
_LINEAR_CALL.def_impl(_evaluate_call)
_LINEAR_CALL.def_abstract_eval(lambda *_, result_type, **__: result_type)
mlir.register_lowering(_LINEAR_CALL, mlir.lower_fun(_evaluate_call, multiple_results=False))
ad.primitive_jvps[_LINEAR_CALL] = _differentiate_call
ad.primitive_transposes[_LINEAR_CALL] = _transpose_call
batching.primitive_batchers[_LINEAR_CALL] = _batch_call
