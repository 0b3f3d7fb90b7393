"""Levenberg-Marquardt on the closed-loop simulation error, with the Jacobian from RTRL.

It minimises |e|² + Σ decay · w² by steps that solve (JᵀJ + decay + mu / scale²) dw = Jᵀe - decay · w. JᵀJ is
accumulated tile by tile. mu is updated from the gain ratio, the actual over the predicted reduction (Nielsen,
1999). A trial step that overflows is rejected like any other.

Feedback makes the valleys of the loss narrow and curved. Solving the same equations for the errors at the end
of a step corrects for that curvature, at the cost of one simulation: geodesic acceleration (Transtrum and
Sethna, 2012), with the whole step as the finite difference, repeated while it converges quickly. It helps
when training starts from a linear model. From random weights it saves no more than it costs.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ctrnn.core.arrays import Array, get_namespace
from ctrnn.core.precision import use_float64
from ctrnn.core.validation import validate_count
from ctrnn.execution.devices import is_cpu
from discrete.derivatives.rtrl import build_rtrl_tiling, propagate_sensitivities
from discrete.network.equation import Signals, get_outputs
from discrete.simulation.sequences import Rows, Sequences
from discrete.simulation.tiles import Tile
from discrete.training.normal_equations import LinearSolver, NormalEquations

MAX_PARAMETERS = 10_000  # JᵀJ then takes 800 MB
# Bounds the memory for cached tapes, and for J. Above it, tapes are recomputed and steps are not accelerated.
_MAX_CACHED_VALUES = 28_000_000
_MAX_TRIALS = 30  # rejected trial steps before a stall; the damping has then grown by a factor of 2^465
_MAX_STALLED_STEPS = 3  # consecutive relative reductions below `tol`; one may only reflect a high damping
_INITIAL_DAMPING, _MIN_DAMPING = 1e-3, 1e-30  # relative to the mean curvature; zero could never grow again
_MIN_DAMPING_FACTOR = 0.1  # the largest reduction of the damping after an accepted step
# Acceleration stops at this gain ratio, or once a correction leaves more than this fraction of the shortfall.
_TARGET_GAIN_RATIO, _MAX_SHORTFALL_RATIO = 0.75, 0.7

# Takes the indices of a tile's steps with targets, and the mask (steps, lanes, outputs) of missing targets.
# Returns a linear map for errors of that shape and for their derivatives, which gives zero where masked.
Weighting = Callable[[np.ndarray, np.ndarray], Callable[[Array], Array]]


class Point(NamedTuple):
    """Parameters and learned states (K, values), with their simulation and its sum of squared errors."""

    parameters: np.ndarray
    states: np.ndarray
    loss: float
    outputs: list[np.ndarray]  # for each tile
    errors: list[np.ndarray]  # for each tile, at the steps with targets
    simulated_tiles: list[Any] | None


class _TileTargets(NamedTuple):
    """The steps of a tile that have a target, those targets, and the map from errors to residuals."""

    steps: slice | np.ndarray
    values: np.ndarray
    apply_weighting: Callable[[Array], Array]

    @classmethod
    def from_targets(cls, targets: np.ndarray, weighting: Weighting | None) -> "_TileTargets":
        indices = np.flatnonzero(~np.isnan(targets).all(axis=(1, 2)))
        steps = slice(len(indices)) if not indices.size or indices[-1] < len(indices) else indices
        missing = np.isnan(targets[steps])
        if weighting is not None and indices.size:
            return cls(steps, targets[steps], weighting(indices, missing))
        if not missing.any():
            return cls(steps, targets[steps], lambda values: values)

        def mask_missing(values: Array) -> Array:
            return get_namespace(values).where(missing if values.ndim == 3 else missing[..., None], 0, values)

        return cls(steps, targets[steps], mask_missing)


class LevenbergMarquardt:
    """A Levenberg-Marquardt optimiser on validated data. `step()` updates `.point`.

    The unknowns are the free parameters, followed by the learned states.

    Args:
        parameters: The initial parameter vector.
        data: The input sequences.
        targets: Their targets, NaN where excluded from the loss.
        decay: The weight decay of each parameter. The attribute may be changed between steps.
        free: Whether each parameter is trained.
        learned: The layers whose initial delay lines are fitted too.
        state_decay: The penalty on changes of the learned states. The attribute may be changed too.
        damping: The initial mu.
        tol: The relative reduction below which a step counts as stalled.
        max_corrections: The maximum number of geodesic corrections per step.
        exact_length: Whether to minimise the padding of a single sequence.
        weighting: A linear map applied to the errors before they are squared.
    """

    def __init__(
        self,
        parameters: np.ndarray,
        data: Sequences,
        targets: Rows,
        *,
        decay: Any = 0.0,
        free: Any = True,
        learned: tuple[str, ...] = (),
        state_decay: float = 0.0,
        damping: float | None = None,
        tol: float = 1e-9,
        max_corrections: int = 0,
        exact_length: bool = False,
        weighting: Weighting | None = None,
    ) -> None:
        self.data, self.graph, self.targets = data, data.graph, targets
        self.learned = tuple(name for name in self.graph.state_layers if name in learned)
        self.decay, self.free = (np.broadcast_to(values, parameters.shape) for values in (decay, free))
        self.state_decay, self.damping, self.tol, self.max_corrections = (
            state_decay,
            damping,
            tol,
            max_corrections,
        )
        lines = [data.history[name].reshape(len(data.lengths), -1) for name in self.learned]
        self.initial_states = np.hstack([np.zeros((len(data.lengths), 0)), *lines])
        validate_count(
            "the number of unknowns for Levenberg-Marquardt (use Optax above the limit)",
            len(parameters) + self.initial_states.shape[1],
            maximum=MAX_PARAMETERS,
        )
        self._damping_weights = np.ones(np.count_nonzero(self.free) + self.initial_states.size)
        with use_float64():
            self.tiling = build_rtrl_tiling(data, self.initial_states.shape[1], exact_length=exact_length)
        self._tile_targets = [
            _TileTargets.from_targets(rows, weighting) for rows in self.tiling.split_targets(targets)
        ]
        self.target_count = sum(np.count_nonzero(~np.isnan(part.values)) for part in self._tile_targets)
        self.point = self.evaluate(parameters, self.initial_states)
        self._normal_equations: NormalEquations | None = None
        self._jacobian: list[Array] = []
        self._stalled_steps = 0

    def build_history(self, states: np.ndarray) -> Signals:
        """Return every initial delay line (K, depth, width), with the learned ones taken from `states`."""
        history, stop = dict(self.data.history), 0
        for name in self.learned:
            start, stop = stop, stop + history[name][0].size
            history[name] = states[:, start:stop].reshape(history[name].shape)
        return history

    def evaluate(self, parameters: np.ndarray, states: np.ndarray) -> Point:
        """Simulate the network. The loss is infinite if the simulation overflows."""
        tiling, graph, loss, outputs, errors, simulated_tiles = self.tiling, self.graph, 0.0, [], [], []
        tape_size = len(tiling.tiles) * tiling.steps * tiling.lanes * sum(graph.widths.values())
        with use_float64(), np.errstate(all="ignore"):
            tiles = tiling.simulate_tiles(parameters, self.build_history(states))
            for (tile, tapes), targets in zip(tiles, self._tile_targets, strict=True):
                values = get_outputs(graph, {name: np.asarray(tapes[name]) for name in graph.outputs}, np)
                values = values[: tile.lengths[0]]
                error = targets.apply_weighting(targets.values - values[targets.steps])
                # The second term propagates an overflow at steps that have no target.
                loss += float(np.vdot(error, error) + 0 * values.sum())
                outputs.append(values)
                errors.append(error)
                if tape_size <= _MAX_CACHED_VALUES:
                    simulated_tiles.append((tile, tapes))
        loss = loss if loss < np.inf else np.inf
        return Point(parameters, states, loss, outputs, errors, simulated_tiles or None)

    def get_outputs(self) -> Rows:
        """Return the outputs at the current point, (T, outputs) for each sequence."""
        rows = self.data.allocate_rows(self.graph.output_size)
        for tile, values in zip(self.tiling.tiles, self.point.outputs, strict=True):
            self.tiling.write_rows(rows, tile, values)
        return rows

    def get_layer_values(self, name: str) -> Rows:
        """Return a layer's values at the current point, (T, width) for each sequence."""
        rows = self.data.allocate_rows(self.graph.widths[name])
        with use_float64():
            for tile, tapes in self._get_simulated_tiles():
                self.tiling.write_rows(rows, tile, np.asarray(tapes[name])[self.graph.depths[name] :])
        return rows

    def _get_simulated_tiles(self) -> Iterable[tuple[Tile, Signals]]:
        return self.point.simulated_tiles or self.tiling.simulate_tiles(
            self.point.parameters, self.build_history(self.point.states)
        )

    def set_scales(self, parameter_scales: np.ndarray, state_scales: Any = 1.0) -> bool:
        """Set the typical magnitude of each unknown for the damping. Return whether any has changed."""
        scales = self._pack_unknowns(parameter_scales, np.broadcast_to(state_scales, self.point.states.shape))
        previous, self._damping_weights = self._damping_weights, scales**-2.0
        return not np.array_equal(previous, self._damping_weights)

    def compute_objective(self, point: Point) -> float:
        """Return the loss plus the penalties."""
        state_change = point.states - self.initial_states
        return point.loss + float(
            self.decay @ point.parameters**2 + self.state_decay * np.vdot(state_change, state_change)
        )

    def _pack_unknowns(self, parameter_values: np.ndarray, state_values: np.ndarray) -> np.ndarray:
        return np.concatenate([parameter_values[self.free], state_values.ravel()])

    def get_normal_equations(self) -> NormalEquations:
        """Return the normal equations at the current point, without decay or damping. They are cached."""
        if self._normal_equations is None:
            with use_float64(), np.errstate(all="ignore"):
                self._normal_equations = self._build_normal_equations()
        return self._normal_equations

    def _build_normal_equations(self) -> NormalEquations:
        (sequence_count, q), n = self.initial_states.shape, len(self.free)
        ww, state_rows = np.zeros((n, n)), np.zeros((sequence_count, q, n + q))
        we, se = np.zeros(n), np.zeros((sequence_count, q))
        jacobian_size = n * sum(errors.size for errors in self.point.errors)
        for index, rows in enumerate(self._iterate_jacobian_tiles()):
            matrix, indices = rows.reshape(-1, rows.shape[-1]), self.tiling.tiles[index].sequence_indices
            ww += np.asarray(matrix.T @ matrix)[:n, :n]
            if q:
                lanes = rows.swapaxes(0, 1).reshape(rows.shape[1], -1, rows.shape[-1])[: len(indices)]
                state_rows[indices] += np.asarray(lanes[..., n : n + q].mT @ lanes)[..., : n + q]
            self._accumulate_rhs(we, se, index, rows, self.point)
            if self.max_corrections and jacobian_size <= _MAX_CACHED_VALUES:
                self._jacobian.append(rows)
        free = slice(n) if self.free.all() else np.flatnonzero(self.free)
        rhs = self._pack_unknowns(we, se)
        return NormalEquations(ww[free][:, free], state_rows[..., free], state_rows[..., n:], rhs)

    def _iterate_jacobian_tiles(self) -> Iterator[Array]:
        """Yield J by tile: (steps with targets, lanes, outputs, columns), zero where a target is missing."""
        tiles = propagate_sensitivities(
            self.tiling, self.point.parameters, self._get_simulated_tiles(), learned=self.learned
        )
        for (*_, rows), (steps, _, apply_weighting) in zip(tiles, self._tile_targets, strict=True):
            # NumPy exploits the symmetry of JᵀJ, and so does half the work of XLA.
            yield apply_weighting((np.asarray(rows) if is_cpu() else rows)[steps])

    def _accumulate_rhs(self, we: np.ndarray, se: np.ndarray, index: int, rows: Array, point: Point) -> None:
        """Add one tile's contribution to Jᵀe, for the errors at `point`."""
        indices, errors = self.tiling.tiles[index].sequence_indices, point.errors[index]
        products = errors.transpose(1, 2, 0)[:, :, None] @ rows.transpose(1, 2, 0, 3)
        products = np.asarray(products).sum(axis=(1, 2))
        we += products[:, : len(we)].sum(axis=0)
        se[indices] += products[: len(indices), len(we) : len(we) + se.shape[1]]

    def step(self) -> bool:
        """Take one step that reduces the objective. Return False if the optimisation has stalled."""
        if self._stalled_steps >= _MAX_STALLED_STEPS:
            self._stalled_steps = 0
            return False
        with use_float64(), np.errstate(all="ignore"):
            is_accepted = self._search_damping(self.get_normal_equations())
        self._jacobian = []
        return is_accepted

    def _search_damping(self, normal: NormalEquations) -> bool:
        """Increase the damping until a trial step reduces the objective. Return whether one did."""
        objective = self.compute_objective(self.point)
        rhs = normal.rhs - self._compute_penalty_gradient(self.point)
        decay = self._pack_unknowns(self.decay, np.full(self.initial_states.shape, self.state_decay))
        curvatures = normal.get_diagonal()
        mean_curvature = float((curvatures / self._damping_weights).sum()) / max(1, len(curvatures)) or 1.0
        if not math.isfinite(mean_curvature):  # no entry of JᵀJ exceeds its largest diagonal entry
            return False
        damping = max(self.damping or _INITIAL_DAMPING * mean_curvature, _MIN_DAMPING * mean_curvature)
        growth = 2.0
        for _ in range(_MAX_TRIALS):
            damping_diagonal = damping * self._damping_weights
            solve = normal.factorize_shifted(decay + damping_diagonal)
            if solve is not None:
                step = solve(rhs)
                predicted = float(step @ (rhs + damping_diagonal * step))
            if solve is not None and 0 <= predicted < np.inf:
                if predicted <= math.ulp(1.0) * objective:
                    break
                point, new_objective = self._accelerate_step(
                    step, solve, damping_diagonal, objective - _TARGET_GAIN_RATIO * predicted
                )
                if (reduction := objective - new_objective) > 0:
                    self.point, self._normal_equations = point, None
                    gain_ratio = min(reduction / predicted, 1)
                    self.damping = damping * max(_MIN_DAMPING_FACTOR, 1 - (2 * gain_ratio - 1) ** 3)
                    self._stalled_steps = self._stalled_steps + 1 if reduction <= self.tol * objective else 0
                    return True
            damping, growth = damping * growth, 2 * growth
        return False

    def _accelerate_step(
        self, step: np.ndarray, solve: LinearSolver, damping_diagonal: np.ndarray, target: float
    ) -> tuple[Point, float]:
        """Return the end of `step` and its objective, corrected while that approaches `target` quickly."""
        end = self._evaluate_step(step)
        value, max_shortfall = self.compute_objective(end), np.inf
        for _ in range(self.max_corrections if self._jacobian else 0):
            if not 0 < value - target < max_shortfall:
                break
            we, se = np.zeros_like(end.parameters), np.zeros_like(end.states)
            for index, rows in enumerate(self._jacobian):
                self._accumulate_rhs(we, se, index, rows, end)
            step = step + solve(
                self._pack_unknowns(we, se) - self._compute_penalty_gradient(end) - damping_diagonal * step
            )
            corrected = self._evaluate_step(step)
            corrected_value = self.compute_objective(corrected)
            if not corrected_value < value:
                break
            end, value, max_shortfall = corrected, corrected_value, _MAX_SHORTFALL_RATIO * (value - target)
        return end, value

    def _compute_penalty_gradient(self, point: Point) -> np.ndarray:
        """Return half the gradient of the penalties."""
        return self._pack_unknowns(
            self.decay * point.parameters, self.state_decay * (point.states - self.initial_states)
        )

    def _evaluate_step(self, step: np.ndarray) -> Point:
        parameters, states = self.point.parameters.copy(), self.point.states
        free_count = len(step) - states.size
        parameters[self.free] += step[:free_count]
        return self.evaluate(parameters, states + step[free_count:].reshape(states.shape))
