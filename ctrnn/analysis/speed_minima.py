"""`slow_points`: local minima of q = ½|dx/dt|² (Sussillo and Barak, 2013).

A large system is first minimised by L-BFGS, which converges only linearly. Near an equilibrium the chord
method therefore takes over, with one Jacobian for all starts nearby. A small system, and any start that is
still unfinished, takes Newton steps on q with Levenberg-Marquardt damping. For a user's function the first
are Gauss-Newton steps, each followed by corrections that reuse its Jacobian to follow a curved valley of q.
"""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ctrnn.analysis.batches import group_points, solve_regularized, split_into_blocks
from ctrnn.analysis.lbfgs import HISTORY_LENGTH, minimize_batch
from ctrnn.analysis.state_space import estimate_state_scale, get_user_bounds, validate_finite_residual
from ctrnn.core.arrays import Array
from ctrnn.core.records import format_value
from ctrnn.core.validation import validate_number
from ctrnn.execution.rowwise import map_rows
from ctrnn.linalg.newton import run_newton
from ctrnn.spectrum import Stability
from ctrnn.systems.activations import Activation
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow
from ctrnn.systems.system import System, bind_concrete_input, validate_concrete_states

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Lengths are relative to the state scale, and times to max(tau).
_MERGE_TOLERANCE = 1e-5  # above the accuracy of a minimum on a kink
_EQUILIBRIUM_SPEED = 1e-12
_MAX_DENSE_SIZE = 32  # up to which L-BFGS is not used
# Up to this size a user's function takes Newton steps below _CHORD_SPEED. In a trained 64-unit GRU, saturated
# gates gave L a condition number of 1e4, and one such step gained as much as 30 iterations of L-BFGS.
_MAX_DENSE_EQUATION_SIZE = 256
_LBFGS_ITERATIONS_PER_VARIABLE = 20
_LBFGS_STEP_TOLERANCE = 1e-10
_MIN_KINK_SPEED = 1e-8  # a point that is slower at that step tolerance is an equilibrium
_CHORD_SPEED = 3e-2  # below it the chord method is tried
_CHORD_RADIUS = 0.2  # for each variable: the starts that share a Jacobian, and how far they may move
_MAX_CHORD_STEPS, _MAX_CHORD_CONTRACTION = 60, 0.9
_MAX_CHORD_FAILURES = 4  # in a row; each costs a matrix inverse
_MAX_NEWTON_STEPS = 2000
_NEWTON_STEP_TOLERANCE = 1e-11
# Where a gate saturates, q decreases without a minimum. Such an iteration keeps moving away from `bounds`.
_MAX_OUTWARD_STEPS, _MIN_OUTWARD_STEP = 20, 1e-3
# The first steps use a convex model, or they could converge to a saddle of q. For a user's function it is the
# Gauss-Newton model: with 15 such steps in place of 40, that GRU needed 2.7 times as many steps in all.
_CONVEX_STEP_COUNT, _GAUSS_NEWTON_STEP_COUNT = 15, 40
_INITIAL_DAMPING, _DAMPING_DECREASE, _DAMPING_INCREASE = 0.3, 0.4, 6
_MIN_DAMPING = 1e-14  # regularises the Hessian on a continuum
# The extra damping confines the corrections to the stiff directions. In that GRU, 30 steps with them gave a
# median speed of 4e-7, and 60 steps without them 2e-5. Without the extra damping they hardly helped.
_CORRECTION_COUNT, _CORRECTION_DAMPING = 3, 0.1
_PERTURBATION, _MAX_RESTARTS = 1e-4, 4  # to leave a maximum, a saddle or a kink of q
_MIN_IMPROVEMENT = 1e-7  # relative: a restart that gains less has returned to the same minimum
_SMOOTHING_WIDTHS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
_DIFFERENCE_STEP = 1e-5  # about eps^(1/3), the optimum for a central difference


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SlowPoints:
    """Distinct local minima of the speed, the slowest first.

    Attributes:
        x: The states, of shape (P, N).
        speed: |dx/dt|, or |F(x) - x| / dt for a map, of shape (P,).
        stability: The `Stability` of each point.
        reached: For each start, the row of the point that it reached.
        converged: Whether each point is a minimum or is `slow_enough`, of shape (P,). It is false where the
            minimisation reached its step limit or kept moving away from `bounds`.
    """

    x: Array
    speed: Array
    stability: list[Stability]
    reached: Array
    converged: Array

    def plot(
        self, ax: "Axes | None" = None, *, basis: Any = None, trajectories: Any = None, dimensions: Any = None
    ) -> "Axes":
        """Plot the points, coloured by speed, with their unstable directions.

        Args:
            ax: The axes to draw on. Default: those of a new figure.
            basis: The directions to project on, as the columns of an array (N, 2) or (N, 3). Default: the
                principal components of `trajectories`, or else of the points.
            trajectories: Trials to overlay: an array (T, N) or (K, T, N), a `Trajectory`, or a list of them.
            dimensions: 2 or 3. Default: that of `basis` or `ax`, or else 2.

        Returns:
            The axes.

        Raises:
            ValueError: If a shape does not match the system or `ax`.
        """
        from ctrnn.analysis.plots import plot_slow_points
        from ctrnn.analysis.projection import View

        return plot_slow_points(self, View(self.x.shape[1], ax, basis, trajectories, dimensions))

    def __repr__(self) -> str:
        unconverged = "" if self.converged.all() else f", unconverged={(~self.converged).sum()}"
        return f"SlowPoints(found={len(self.x)}{unconverged}, speed={format_value(self.speed)})"


def slow_points(net: System, starts: Any, *, u: Any = None, slow_enough: float = 0.0) -> SlowPoints:
    """Minimise the speed from each start, to find equilibria, ghosts and approximate line attractors.

    Args:
        net: A `Network`, `VectorField` or `Map`. If its `bounds` differ in width, the minimisation weights
            each variable by the inverse of its scale.
        starts: Shape (N,) or (K, N), such as states from simulated trials.
        u: The constant input, of shape (inputs,). Default: zero.
        slow_enough: The speed at which a minimisation stops. A positive value keeps the points spread along
            an approximate line attractor, which has only a few true minima. Default 0.

    Returns:
        The distinct minima.

    Raises:
        ValueError: If an argument is invalid or traced, or the function is not finite at a start.
    """
    flow = bind_concrete_input(net, u, allow_batch=False)
    x = np.atleast_2d(validate_concrete_states(net, starts, "starts")).copy()
    minimizer = _SpeedMinimizer(flow, validate_number("slow_enough", slow_enough, minimum=0))
    validate_finite_residual(flow, x, "starts")
    with np.errstate(all="ignore"):  # a step that overflows is rejected
        is_converged = minimizer.minimize_speed(x)
    speed = np.linalg.norm(flow.compute_velocity(x), axis=1)
    order = np.argsort(speed, kind="stable")
    representatives, labels = group_points(x[order], _MERGE_TOLERANCE, minimizer.scale)
    rows = order[representatives]
    batch = Stability.from_states(flow, x[rows])
    stability = [batch[index] for index in range(len(rows))]
    return SlowPoints(x[rows], speed[rows], stability, labels[np.argsort(order)], is_converged[rows])


class _SpeedMinimizer:
    """The minimisation for one system, with time in units of max(tau). The methods update x in place."""

    def __init__(self, flow: DynamicalSystem, target_speed: float) -> None:
        self.flow, self.scale = flow, estimate_state_scale(flow)
        self._max_scale = float(np.max(self.scale))
        # Unweighted, a variable of small scale would have no effect on q.
        self._residual_divisor = flow.tau / flow.tau.max() * (self.scale / self._max_scale)
        self._metric = np.eye(len(flow.tau)) * (self._max_scale / self.scale) ** 2
        self._target_speed = target_speed * flow.tau.max()
        self._negligible_speed = max(self._target_speed, _EQUILIBRIUM_SPEED * self._max_scale)

    def minimize_speed(self, x: Array) -> Array:
        """Move each row of x to a local minimum, and return which rows have converged."""
        size, is_converged = x.shape[1], np.ones(len(x), bool)
        pending = self._approach_minima(x) if size > _MAX_DENSE_SIZE else np.arange(len(x))
        for block in split_into_blocks(len(pending), size**2):
            states = x[rows := pending[block]]
            is_converged[rows], x[rows] = self._run_newton_with_restarts(states), states
        return is_converged

    def _approach_minima(self, x: Array) -> Array:
        """Apply the methods that need no Jacobian for each start, and return the unfinished rows."""
        size, pending = x.shape[1], np.flatnonzero(self._compute_speed(x) > self._negligible_speed)
        # A perturbed start does not converge to a saddle of q, as a symmetric one can.
        x[pending] += _PERTURBATION * self.scale * np.random.default_rng(0).standard_normal(size)
        chord_speed = max(_CHORD_SPEED * self._max_scale, self._target_speed)
        is_converged = self._run_lbfgs(x, pending, chord_speed)
        is_slow = self._compute_speed(x[pending]) <= chord_speed
        # The chord method would not leave points spread along a line attractor.
        slow_rows = pending[is_slow] if self._target_speed else self._run_chord(x, pending[is_slow])
        pending = np.union1d(pending[~is_converged & ~is_slow], slow_rows)
        if isinstance(self.flow, NetworkFlow) or size > _MAX_DENSE_EQUATION_SIZE:
            return pending[~self._run_lbfgs(x, pending, self._negligible_speed)]
        return pending

    def _compute_velocity(self, flow: DynamicalSystem, x: Array) -> Array:
        return flow.compute_residual(x) / self._residual_divisor

    def _compute_speed(self, x: Array) -> Array:
        return np.linalg.norm(self._compute_velocity(self.flow, x), axis=1)

    def _evaluate_objective(self, z: Array) -> tuple[Array, Array]:
        """Return q and its gradient in the variables z = x / scale."""
        flow, states = self.flow, z * self.scale
        if isinstance(flow, NetworkFlow) and flow.form == "rate":  # one product serves both
            drives = flow.compute_drive(states)
            residual, coefficients = flow.activation(drives) - states, flow.activation.compute_slope(drives)
        else:
            residual, coefficients = flow.compute_residual(states), flow.compute_coefficients(states)
        velocity = residual / (self._residual_divisor * self._max_scale)
        gradient = (
            flow.build_linearization(coefficients)
            .transpose()
            .multiply_vectors(velocity / self._residual_divisor)
        )
        return np.vecdot(velocity, velocity) / 2, gradient * (-self.scale / self._max_scale)

    def _run_lbfgs(self, x: Array, rows: Array, target_speed: float) -> Array:
        """Return which of `rows` have reached a minimum or `target_speed`."""
        is_converged = np.zeros(len(rows), bool)
        for block in split_into_blocks(len(rows), 2 * HISTORY_LENGTH * x.shape[1]) if rows.size else ():
            z, is_converged[block] = minimize_batch(
                self._evaluate_objective,
                x[rows[block]] / self.scale,
                target_value=(target_speed / self._max_scale) ** 2 / 2,
                step_tolerance=_LBFGS_STEP_TOLERANCE,
                max_iterations=_LBFGS_ITERATIONS_PER_VARIABLE * x.shape[1],
            )
            x[rows[block]] = z * self.scale
        if self.flow.is_smooth:
            return is_converged
        # The step also vanishes on a kink that is no minimum.
        return is_converged & (
            self._compute_speed(x[rows]) <= max(target_speed, _MIN_KINK_SPEED * self._max_scale)
        )

    def _run_chord(self, x: Array, rows: Array) -> Array:
        """Move `rows` to equilibria close to them, and return the rows for which that fails."""
        failed_rows: list[int] = []
        failure_count = 0
        while rows.size and failure_count < _MAX_CHORD_FAILURES:
            matrix = self.flow.linearize_residual(x[rows[0]]).build_matrix()
            inverse = solve_regularized(matrix, np.eye(len(matrix)))
            group = rows[(abs(x[rows] - x[rows[0]]) < _CHORD_RADIUS * self.scale).all(axis=1)]
            result = run_newton(
                self.flow.compute_residual,
                lambda _, residual, inverse=inverse: residual @ inverse.T,  # type: ignore[misc]
                x[group],
                compute_norm=lambda step, _: np.linalg.norm(step / self.scale, axis=1),
                tolerance=_NEWTON_STEP_TOLERANCE,
                max_steps=_MAX_CHORD_STEPS,
                max_contraction=_MAX_CHORD_CONTRACTION,
                shrink_batch=True,
            )
            is_close = (abs(result.x - x[group]) < _CHORD_RADIUS * self.scale).all(axis=1)
            is_solved = is_close & (result.step_norm <= _NEWTON_STEP_TOLERANCE)
            x[group[is_solved]] = result.x[is_solved]
            failure_count = 0 if is_solved[0] else failure_count + 1
            failed_rows += [] if is_solved[0] else [rows[0]]
            rows = np.setdiff1d(rows[1:], group[is_solved])
        return np.append(rows, failed_rows).astype(int)

    def _run_newton_with_restarts(self, x: Array) -> Array:
        """Minimise, and restart from a perturbed state while that lowers q. Return which rows converged."""
        flow, rng = self.flow, np.random.default_rng(0)
        is_converged = self._run_newton(flow, x)
        rows = np.flatnonzero(is_converged | (self._measure_excursion(x) == 0))
        for _ in range(_MAX_RESTARTS):
            speed = self._compute_speed(x[rows])
            rows, speed = rows[speed > self._negligible_speed], speed[speed > self._negligible_speed]
            if not rows.size:
                break
            trial = x[rows] + _PERTURBATION * self.scale * rng.standard_normal(x.shape[1])
            if isinstance(flow, NetworkFlow) and not flow.is_smooth:
                for width in _SMOOTHING_WIDTHS:
                    activation = _SmoothedActivation(flow.activation, width * flow.drive_scale)
                    self._run_newton(flow.replace_fields(activation=activation), trial)
            is_trial_converged = self._run_newton(flow, trial)
            is_slower = self._compute_speed(trial) < (1 - _MIN_IMPROVEMENT) * speed
            rows = rows[is_slower]
            x[rows], is_converged[rows] = trial[is_slower], is_trial_converged[is_slower]
        return is_converged

    def _measure_excursion(self, x: Array) -> Array:
        """Return the scaled distance of each state from `bounds`, which is 0 if there are none."""
        low, high = get_user_bounds(self.flow) or (-np.inf, np.inf)
        return np.linalg.norm((x - x.clip(low, high)) / self.scale, axis=1)

    def _run_newton(self, flow: DynamicalSystem, x: Array) -> Array:
        """Take Levenberg-Marquardt steps on `self.flow` or a smoothed copy. Return which rows converged."""
        velocity, rows = self._compute_velocity(flow, x), np.arange(len(x))
        damping, outward_counts = np.full(len(x), _INITIAL_DAMPING), np.zeros(len(x), int)
        is_converged = np.linalg.norm(velocity, axis=1) <= self._target_speed
        for step_count in range(_MAX_NEWTON_STEPS):
            if not (rows := rows[~is_converged[rows] & (outward_counts[rows] < _MAX_OUTWARD_STEPS)]).size:
                break
            states, speed = x[rows], np.linalg.norm(velocity[rows], axis=1)
            jacobian = -flow.linearize_residual(states).build_matrix() / self._residual_divisor[:, None]
            regularization = (damping[rows] * speed / self._max_scale + _MIN_DAMPING)[:, None, None]
            normal_matrix = jacobian.mT @ jacobian + regularization * self._metric
            is_gauss_newton = not isinstance(flow, NetworkFlow) and step_count < _GAUSS_NEWTON_STEP_COUNT
            hessian = normal_matrix
            if not is_gauss_newton:
                cotangent = velocity[rows] / self._residual_divisor
                hessian = hessian + self._compute_curvature(
                    flow, states, cotangent, step_count < _CONVEX_STEP_COUNT
                )
            step = -solve_regularized(hessian, jacobian.mT @ velocity[rows, :, None])[..., 0]
            trial_velocity = self._compute_velocity(flow, trial := states + step)
            if is_gauss_newton:
                self._correct_trial(trial, trial_velocity, jacobian, normal_matrix)
            accepted = (trial_speed := np.linalg.norm(trial_velocity, axis=1)) < speed
            x[rows[accepted]], velocity[rows[accepted]] = trial[accepted], trial_velocity[accepted]
            damping[rows] *= np.where(accepted, _DAMPING_DECREASE, _DAMPING_INCREASE)
            outward_step = self._measure_excursion(x[rows]) - self._measure_excursion(states)
            outward_counts[rows] += outward_step > _MIN_OUTWARD_STEP
            has_small_step = (abs(step) <= _NEWTON_STEP_TOLERANCE * (self.scale + abs(x[rows]))).all(axis=1)
            is_converged[rows] = has_small_step | (trial_speed <= self._target_speed)
            rows = rows[np.isfinite(step).all(axis=1)]
        return is_converged

    def _correct_trial(self, x: Array, velocity: Array, jacobian: Array, normal_matrix: Array) -> None:
        """Take Gauss-Newton steps with an earlier Jacobian, and update x and `velocity` where q falls."""
        damping = _CORRECTION_DAMPING * np.linalg.norm(velocity, axis=1) / self._max_scale
        inverse = solve_regularized(normal_matrix + damping[:, None, None] * self._metric, jacobian.mT)
        for _ in range(_CORRECTION_COUNT):
            trial = x - (inverse @ velocity[..., None])[..., 0]
            trial_velocity = self._compute_velocity(self.flow, trial)
            accepted = np.linalg.norm(trial_velocity, axis=1) < np.linalg.norm(velocity, axis=1)
            x[accepted], velocity[accepted] = trial[accepted], trial_velocity[accepted]

    def _compute_curvature(self, flow: DynamicalSystem, x: Array, cotangent: Array, is_convex: bool) -> Array:
        """Return the Hessian of cotangent·residual, or for a network with `is_convex` its convex part."""
        if not isinstance(flow, NetworkFlow):
            return map_rows(_compute_residual_hessian, flow, x, cotangent, values_per_row=x.shape[1] ** 2)
        assert isinstance(self.flow, NetworkFlow)
        drive, compute_slope = flow.compute_drive(x), self.flow.activation.compute_slope
        width = getattr(flow.activation, "width", _DIFFERENCE_STEP * self.flow.drive_scale)
        terms = (compute_slope(drive + width) - compute_slope(drive - width)) / (2 * width)
        terms *= cotangent if flow.form == "rate" else flow.weights.transpose().multiply_vectors(cotangent)
        terms = (terms.clip(0) if is_convex else terms)[:, None, :]
        weights = flow.weights.build_matrix()
        return (weights.T * terms) @ weights if flow.form == "rate" else terms * np.eye(x.shape[1])


def _compute_residual_hessian(flow: DynamicalSystem, x: Array, cotangent: Array) -> Array:
    return jax.hessian(lambda state: cotangent @ flow.compute_residual(state))(x)


@dataclasses.dataclass(frozen=True)
class _SmoothedActivation:
    """An activation averaged over ± `width`, so that a minimisation can move along a kink."""

    activation: Activation
    width: float

    def __call__(self, drive: Array) -> Array:
        # The mean of the chord, minus that of the triangle between it and the tangents at its ends.
        ends = np.array([drive - self.width, drive + self.width])
        (first, last), (left_slope, right_slope) = self.activation(ends), self.activation.compute_slope(ends)
        jump, secant = right_slope - left_slope, (last - first) / (2 * self.width)
        fraction = ((secant - left_slope) / np.where(jump == 0, 1, jump)).clip(0, 1)
        return (first + last) / 2 - self.width * jump * fraction * (1 - fraction)

    def compute_slope(self, drive: Array) -> Array:
        return (self.activation(drive + self.width) - self.activation(drive - self.width)) / (2 * self.width)
