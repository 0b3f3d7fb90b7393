"""Explicit methods: iteration of a map, Euler's method, and the Runge-Kutta pair 5(4) of Tsitouras (2011)."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.solvers.methods.base import Method, StepAttempt, Tolerance, combine_vectors, compute_max_norm
from ctrnn.solvers.methods.equation import Equation
from ctrnn.solvers.methods.mixed_precision import build_mixed_equation, compute_reference_product

_NODES = (0.161, 0.327, 0.9, 0.9800255409045097, 1.0)
_STAGE_WEIGHTS = (
    (0.161,),
    (-0.008480655492356989, 0.335480655492357),
    (2.8971530571054935, -6.359448489975075, 4.3622954328695815),
    (5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525),
    (5.86145544294642, -12.92096931784711, 8.159367898576159, -0.071584973281401, -0.028269050394068383),
    (0.09646076681806523, 0.01, 0.4798896504144996, 1.379008574103742, -3.290069515436081, 2.324710524099774),
)
_ERROR_WEIGHTS = (
    0.0017800110522257773, 0.0008164344596567463, -0.007880878010261994, 0.1447110071732629,
    -0.5823571654525552, 0.45808210592918686, -0.015151515151515152,
)  # fmt: skip
# The quartic coefficient of the dense output. Hermite interpolation determines the lower ones.
_QUARTIC_WEIGHTS = (
    -1.0530884977290216, 0.1017, 2.490627285651253, -16.548102889244902, 47.37952196281928,
    -34.87065786149661, 2.5,
)  # fmt: skip

# Stiffness detection compares step · |eigenvalue| with the stability limit, 3.5 on the negative real axis.
_NEAR_STABILITY_LIMIT = 0.7 * 3.5
# Stages that overshoot into saturation underestimate the eigenvalue. So a smaller value counts too, if the
# state is almost constant or almost linear over the step.
_SUSPECTED_STABILITY_LIMIT = 0.5
_CONSTANT_STATE_BOUNDS, _CONSTANT_STATE_RTOL = 30, 1e-3  # the increment, in error bounds and relative to x
_LINEAR_STATE_RTOL = 0.03  # the relative change of the velocity


@dataclasses.dataclass(frozen=True)
class MapIteration(Method):
    """x ← F(x), for a map."""

    name = "map"
    error_order = 1

    def attempt_step(
        self, equation: Equation, time: Array, state: Array, step: Array, carry: Any, tolerance: Tolerance
    ) -> StepAttempt:
        """Apply the map once, under the input at the start of the step."""
        next_state = equation.freeze_input(time).compute_next_state(state)
        error = jnp.zeros_like(state)
        return StepAttempt(next_state, error, tolerance.atol, [state, next_state], None, np.int32(1))

    def interpolate_states(self, dense_output: Any, fractions: Array) -> Array:
        """Return the state at the nearer end of the step."""
        return jnp.where(fractions[:, None] < 0.5, *dense_output)


@dataclasses.dataclass(frozen=True)
class Euler(Method):
    """x ← x + dt · dx/dt."""

    name = "euler"
    error_order = 2

    def attempt_step(
        self, equation: Equation, time: Array, state: Array, step: Array, carry: Any, tolerance: Tolerance
    ) -> StepAttempt:
        """Take one step, without an error estimate."""
        increment, error = step * equation.compute_velocity(time, state), jnp.zeros_like(state)
        return StepAttempt(state + increment, error, tolerance.atol, [state, increment], None, np.int32(1))


@dataclasses.dataclass(frozen=True)
class Tsit5(Method):
    """Seven stages, of which the first is the last of the previous step if the equation is autonomous."""

    name = "tsit5"
    error_order = 5
    uses_mixed_precision: bool = False  # for the inner stages, with the first stage as the reference

    def initialize_carry(self, equation: Equation, time: Array, state: Array, step: Array) -> Any:
        """Evaluate the first stage, if it can be carried from step to step."""
        return self._evaluate_endpoint(equation, time, state) if equation.is_autonomous else None

    def _evaluate_endpoint(self, equation: Equation, time: Array, state: Array) -> tuple[Array, Array | None]:
        product = compute_reference_product(equation.flow, state) if self.uses_mixed_precision else None
        return equation.compute_velocity(time, state), product

    def attempt_step(
        self, equation: Equation, time: Array, state: Array, step: Array, carry: Any, tolerance: Tolerance
    ) -> StepAttempt:
        """Take one step, and test whether stability limits its size."""
        velocity, product = self._evaluate_endpoint(equation, time, state) if carry is None else carry
        stage_equation = equation
        if self.uses_mixed_precision:
            stage_equation = build_mixed_equation(equation, state, product, tolerance)
        stages = [velocity]
        for node, weights in zip(_NODES, _STAGE_WEIGHTS[:-1], strict=True):
            stage_state = state + step * combine_vectors(weights, stages)
            stages.append(stage_equation.compute_velocity(time + node * step, stage_state))
        next_state = state + step * combine_vectors(_STAGE_WEIGHTS[-1], stages)
        next_carry = self._evaluate_endpoint(equation, time + step, next_state)
        stages.append(next_carry[0])
        error_bound = tolerance.compute_bound(state, next_state)
        increment, start_slope, end_slope = next_state - state, step * stages[0], step * stages[-1]

        # The last two stages have the same time, so their difference quotient estimates the eigenvalue.
        stiffness = (
            step * compute_max_norm(stages[-1] - stages[-2]) / compute_max_norm(next_state - stage_state)
        )
        negligible_increment = _CONSTANT_STATE_BOUNDS * error_bound + _CONSTANT_STATE_RTOL * jnp.abs(state)
        is_constant = compute_max_norm(increment / negligible_increment) < 1
        is_linear = compute_max_norm(end_slope - start_slope) < _LINEAR_STATE_RTOL * compute_max_norm(
            start_slope
        )
        is_suspected = (stiffness > _SUSPECTED_STABILITY_LIMIT) & (is_linear | is_constant)
        return StepAttempt(
            next_state,
            step * combine_vectors(_ERROR_WEIGHTS, stages),
            error_bound,
            (state, increment, start_slope, end_slope, step * combine_vectors(_QUARTIC_WEIGHTS, stages)),
            None if carry is None else next_carry,
            np.int32(7 if carry is None else 6),
            (stiffness > _NEAR_STABILITY_LIMIT) | is_suspected,
        )

    def interpolate_states(self, dense_output: Any, fractions: Array) -> Array:
        """Evaluate the cubic Hermite interpolant with its quartic correction."""
        state, increment, start_slope, end_slope, quartic = dense_output
        s, r = fractions[:, None], 1 - fractions[:, None]
        curvature = (r - s) * increment + s * end_slope - r * start_slope - s * r * quartic
        return state + s * (increment - r * curvature)
