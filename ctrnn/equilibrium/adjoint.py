"""The linear systems that give derivatives at an equilibrium: L z = b, and the adjoint system Lᵀ v = error.

Richardson iteration with iterative refinement solves the patterns for which the fast path found a step size
(Almeida, 1987; Pineda, 1987). The others are factorised.
"""

from collections.abc import Callable

import numpy as np

from ctrnn.core.arrays import Array, get_namespace
from ctrnn.equilibrium.eager import EagerRelaxation
from ctrnn.equilibrium.refinement import LinearProblem
from ctrnn.equilibrium.stages import Driver
from ctrnn.linalg.solve import solve_linear_system
from ctrnn.systems.dynamical_system import AdjointFlow, DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow

# Up to these state sizes, a factorisation costs less than the call of a kernel.
_MAX_DIRECT_SIZE, _MAX_SINGLE_DIRECT_SIZE = 12, 64

IterativeSolver = Callable[[DynamicalSystem, LinearProblem], tuple[Array, Array]]


def solve_linearization(
    driver: Driver,
    flow: DynamicalSystem,
    coefficients: Array,
    right_hand_side: Array,
    step_size: Array,
    solve_iteratively: IterativeSolver | None,
) -> Array:
    """Solve L z = right_hand_side (K, N) with the L of `flow`. Rows that are zero cost nothing."""
    xp = get_namespace(right_hand_side)
    solution, is_pending = xp.zeros_like(right_hand_side), (right_hand_side != 0).any(axis=1)
    is_iterable = step_size[:, 0] > 0
    if solve_iteratively and (xp is not np or is_iterable.any()):
        problem = LinearProblem(coefficients, xp.where(is_iterable[:, None], right_hand_side, 0), step_size)
        if not isinstance(flow, NetworkFlow):
            scale = _compute_solution_scale(flow, coefficients)
            problem = problem._replace(pattern_data=flow.get_pattern_data(), scale=scale)
        solution, converged = solve_iteratively(flow, problem)
        is_pending &= ~(converged & is_iterable)
    return driver.update_blocks(is_pending, _solve_directly, flow, (coefficients, right_hand_side), solution)


def transpose_flow(flow: DynamicalSystem, coefficients: Array) -> DynamicalSystem:
    """Return a flow whose linearisation at `coefficients` is the transpose of that of `flow`."""
    if not isinstance(flow, NetworkFlow):
        return flow.build_adjoint(coefficients, 0 * coefficients)
    transposed = flow.build_linearization(coefficients).transpose()
    return flow.replace_fields(weights=transposed.weights, form=transposed.form)


def _compute_solution_scale(flow: DynamicalSystem, state: Array) -> Array:
    """Return the scale of the state, or its reciprocal for an adjoint, whose units are the reciprocal."""
    if isinstance(flow, AdjointFlow):
        return 1 / _compute_solution_scale(flow.forward, state)
    return flow.compute_state_scale(state, flow.compute_scale_floor(state))


def _solve_directly(flow: DynamicalSystem, coefficients: Array, right_hand_side: Array) -> Array:
    return solve_linear_system(flow.build_linearization(coefficients), right_hand_side)


def solve_adjoint(relaxation: EagerRelaxation, error: Array, *, is_direct: bool) -> Array:
    """Return the equilibrium v of the adjoint system of a concrete batch. Rows without error give zero.

    A named solver integrates that system. Where it fails, `relaxation.result.status` is updated.
    """
    result, settings = relaxation.result, relaxation.settings
    adjoint = relaxation.flow.build_adjoint(result.coefficients, error)
    if is_direct or settings.uses_newton:
        is_small = error.shape[1] <= (_MAX_SINGLE_DIRECT_SIZE if len(error) == 1 else _MAX_DIRECT_SIZE)
        solver = None if is_direct or is_small else relaxation.kernels.refine_solution
        return solve_linearization(relaxation, adjoint, result.coefficients, error, result.step_size, solver)
    rows, v = np.flatnonzero(error.any(axis=1)), np.zeros_like(error)
    if len(rows):
        # The system is linear, so normalising the error gives a small one the same relative accuracy.
        norm = abs(error[rows]).max(axis=1, keepdims=True)
        adjoint = adjoint.select_patterns(rows).replace_constant(error[rows] / norm)
        backward = EagerRelaxation(adjoint, v[rows], settings).result
        v[rows], result.status[rows] = norm * backward.state, backward.status
        result.counts[rows] += backward.counts
    return v
