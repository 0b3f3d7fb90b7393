"""Rodas5P (Steinebach, 2023): an L-stable Rosenbrock method of order 5.

The Jacobian of the velocity is -T⁻¹L, with L from `linearize_residual`. Multiplied by T, stage i solves

    (T / (γh) + L) k_i = residual(t + c_i h, x + Σ a_ij k_j) + T Σ C_ij k_j / h + h d_i ∂residual/∂t,

so a step costs one factorisation and no iteration. The last stage estimates the error at the end of the step.
It does not bound the dense output, where a fast variable may have to follow a changing input, so the defect
at the midpoint is a second error estimate.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.solvers.methods.base import Method, StepAttempt, Tolerance, combine_vectors, compute_max_norm
from ctrnn.solvers.methods.equation import Equation, is_network

# fmt: off
_GAMMA = 0.21193756319429014
_NODES = (0.6358126895828704, 0.4095798393397535, 0.9769306725060716, 0.4288403609558664, 1.0, 1.0, 1.0)
_TIME_WEIGHTS = (-0.42387512638858027, -0.3384627126235924, 1.8046452872882734, 2.325825639765069,
                 0.0, 0.0, 0.0)
_EMBEDDED_WEIGHTS = (-7.502846399306121, 2.561846144803919, -11.627539656261098, -0.18268767659942256,
                     0.030198172008377946)
_STAGE_WEIGHTS = (
    (3.0,),
    (2.849394379747939, 0.45842242204463923),
    (-6.954028509809101, 2.489845061869568, -10.358996098473584),
    (2.8029986275628964, 0.5072464736228206, -0.3988312541770524, -0.04721187230404641),
    _EMBEDDED_WEIGHTS,
    (*_EMBEDDED_WEIGHTS, 1.0),
    (*_EMBEDDED_WEIGHTS, 1.0, 1.0),
)
_COUPLING_WEIGHTS = (
    (-14.155112264123755,),
    (-17.97296035885952, -2.859693295451294),
    (147.12150275711716, -1.41221402718213, 71.68940251302358),
    (165.43517024871676, -0.4592823456491126, 42.90938336958603, -5.961986721573306),
    (24.854864614690072, -3.0009227002832186, 47.4931110020768, 5.5814197821558125, -0.6610691825249471),
    (30.91273214028599, -3.1208243349937974, 77.79954646070892, 34.28646028294783, -19.097331116725623,
     -28.087943162872662),
    (37.80277123390563, -3.2571969029072276, 112.26918849496327, 66.9347231244047, -40.06618937091002,
     -54.66780262877968, -9.48861652309627),
)
# The dense output is the chord plus s(1 - s)(p + s q + s² r). These rows give p, q and r.
_DENSE_WEIGHTS = (
    (25.948786856663858, -2.5579724845846235, 10.433815404888879, -2.3679251022685204, 0.524948541321073,
     1.1241088310450404, 0.4272876194431874, -0.17202221070155493),
    (-9.91568850695171, -0.9689944594115154, 3.0438037242978453, -24.495224566215796, 20.176138334709044,
     15.98066361424651, -6.789040303419874, -6.710236069923372),
    (11.419903575922262, 2.8879645146136994, 72.92137995996029, 80.12511834622643, -52.072871366152654,
     -59.78993625266729, -0.15582684282751913, 4.883087185713722),
)
# fmt: on
_MAX_INVERTED_SIZE = 48  # above it, an inverse costs more than nine pairs of triangular solves


@dataclasses.dataclass(frozen=True)
class Rodas(Method):
    """The stiff method for small systems, and for large ones whose fast variables are strongly coupled."""

    name = "rodas5p"
    error_order = 5
    relative_cost = 10
    is_fused: bool = False  # avoids LAPACK, so that the step can be compiled as one function

    def get_group_size(self, state_size: int) -> int:
        """Return fewer patterns for larger systems, since each has its own matrix."""
        return 16 if state_size <= 16 else 4 if state_size <= _MAX_INVERTED_SIZE else 1

    def count_work_vectors(self, state_size: int) -> int:
        """Include four matrices."""
        return super().count_work_vectors(state_size) + 4 * state_size

    def attempt_step(
        self, equation: Equation, time: Array, state: Array, step: Array, carry: Any, tolerance: Tolerance
    ) -> StepAttempt:
        """Take one step, with error estimates for its end and its midpoint."""
        flow, inverse_step = equation.freeze_input(time), equation.flow.tau / step
        linearization, relative_step = (
            flow.linearize_residual(state).build_matrix(),
            1 / jnp.max(inverse_step),
        )
        if not is_network(flow):
            # As for sqrt(x) at 0. The error control shortens a step with an inexact Jacobian.
            linearization = jnp.where(jnp.isfinite(linearization), linearization, 0)
            # The terms of each equation, whose rounding errors accumulate, relative to the largest variable.
            weights = abs(state) / (compute_max_norm(state) + jnp.finfo(state.dtype).tiny)
            relative_step = jax.lax.stop_gradient(
                jnp.sum(abs(linearization) * weights, axis=1) / inverse_step
            )
        solve = _factorize_matrix(inverse_step / _GAMMA, linearization, self.is_fused)
        derivative = 0.0 if equation.forcing is None else equation.compute_time_derivative(time, state, step)

        def compute_stage(node: Array, time_weight: Array, offset: Array, coupling: Array) -> Array:
            residual = equation.compute_residual(time + node * step, state + offset)
            return solve(residual + inverse_step * coupling + time_weight * derivative)

        first_stage = solve(equation.compute_residual(time, state) + _GAMMA * derivative)
        stages = (_unroll_stages if self.is_fused else _scan_stages)(compute_stage, first_stage)
        next_state = state + combine_vectors(_STAGE_WEIGHTS[-1], stages[:-1]) + stages[-1]

        increment = next_state - state
        p, q, r = (combine_vectors(weights, stages) for weights in _DENSE_WEIGHTS)
        midpoint, midpoint_slope = state + increment / 2 + p / 4 + q / 8 + r / 16, increment + (q + r) / 4
        defect = equation.compute_residual(time + step / 2, midpoint) - inverse_step * midpoint_slope
        return StepAttempt(
            next_state,
            jnp.stack([stages[-1], solve(defect)]),
            tolerance.compute_implicit_bound(state, next_state, relative_step),
            [state, increment + p, q - p, r - q, -r],
            None,
            np.int32(9),
        )


def _unroll_stages(compute_stage: Callable[..., Array], first_stage: Array) -> list[Array]:
    stages = [first_stage]
    for node, time_weight, *rows in zip(
        _NODES, _TIME_WEIGHTS, _STAGE_WEIGHTS, _COUPLING_WEIGHTS, strict=True
    ):
        stages.append(compute_stage(node, time_weight, *(combine_vectors(row, stages) for row in rows)))
    return stages


def _scan_stages(compute_stage: Callable[..., Array], first_stage: Array) -> list[Array]:
    """Compute the stages in a loop, which compiles faster where XLA compiles each operation separately."""

    def append_stage(stages: Array, coefficients: Any) -> tuple[Array, None]:
        one_hot, node, time_weight, weights = coefficients
        stage = compute_stage(node, time_weight, *jnp.sum(weights[..., None] * stages, axis=1))
        return jnp.where(one_hot[:, None] > 0, stage, stages), None

    stage_count = len(_NODES) + 1
    weights = [
        np.pad(rows, [(0, 0), (0, stage_count - len(rows[0]))])
        for rows in zip(_STAGE_WEIGHTS, _COUPLING_WEIGHTS, strict=True)
    ]
    tables = np.eye(stage_count)[1:], _NODES, _TIME_WEIGHTS, weights
    coefficients = [np.array(table, first_stage.dtype) for table in tables]
    return list(jax.lax.scan(append_stage, jnp.tile(first_stage, (stage_count, 1)), coefficients)[0])


def _factorize_matrix(diagonal: Array, linearization: Array, is_fused: bool) -> Callable[[Array], Array]:
    """Return a solver for diag(diagonal) + L. Rows are scaled, so a wide range of tau loses no digits."""
    row_scale = 1 / (1 + diagonal)
    matrix = row_scale[:, None] * (jnp.eye(len(diagonal), dtype=diagonal.dtype) * diagonal + linearization)
    if len(diagonal) <= _MAX_INVERTED_SIZE:
        columns = (_invert_matrix if is_fused else jnp.linalg.inv)(matrix.T) * row_scale[:, None]
        return lambda vector: jnp.sum(columns * vector[:, None], axis=0)
    factors, _, permutation = jax.lax.linalg.lu(matrix)

    def solve(vector: Array) -> Array:
        intermediate = jax.scipy.linalg.solve_triangular(
            factors, (row_scale * vector)[permutation], lower=True, unit_diagonal=True
        )
        return jax.scipy.linalg.solve_triangular(factors, intermediate)

    return solve


def _invert_matrix(matrix: Array) -> Array:
    """Invert by Gauss-Jordan elimination with 2 × 2 blocks.

    There is no pivoting. If a small pivot corrupts the stages, the step is rejected, and a shorter step makes
    the matrix diagonally dominant.
    """
    size = len(matrix)
    even_size = size + size % 2
    padded = jnp.pad(matrix, (0, even_size - size)) + np.diag(np.arange(even_size) >= size)

    def eliminate_block(index: Array, work: Array) -> Array:
        one_hot = [(np.arange(even_size) == 2 * index + offset).astype(work.dtype) for offset in (0, 1)]
        mask = 1 - one_hot[0] - one_hot[1]
        rows, columns = (jax.lax.dynamic_slice_in_dim(work, 2 * index, 2, axis) for axis in (0, 1))
        (a, b), (c, d) = jax.lax.dynamic_slice_in_dim(rows, 2 * index, 2, 1)
        first, second = rows[0] * mask + one_hot[0], rows[1] * mask + one_hot[1]
        pivot_rows = jnp.stack([d * first - b * second, a * second - c * first]) * (1 / (a * d - b * c))
        factors = [(columns[:, offset] * mask - one_hot[offset])[:, None] for offset in (0, 1)]
        return work * mask * mask[:, None] - factors[0] * pivot_rows[0] - factors[1] * pivot_rows[1]

    return jax.lax.fori_loop(0, even_size // 2, eliminate_block, padded)[:size, :size]
