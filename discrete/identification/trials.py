"""Training of one candidate on one fold, by Levenberg-Marquardt on the closed-loop simulation."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from discrete.identification.dataset import Dataset, Fold, mask_rows
from discrete.identification.disturbance import build_tile_whitener
from discrete.identification.friction import (
    MIN_STATE_SCALE,
    SMOOTHING_WIDTHS,
    build_friction_units,
    regress_friction,
)
from discrete.identification.linear import (
    OutputRecord,
    build_records,
    fit_autoregression,
    realize_model,
    solve_least_squares,
)
from discrete.identification.orders import find_integrator_poles, find_stable_poles
from discrete.identification.series import fit_unit_root
from discrete.identification.structures import Structure, build_training_network
from discrete.simulation.sequences import validate_sequences
from discrete.training.levenberg_marquardt import LevenbergMarquardt

_STEPS_AT_ONE_DECAY = 5
_OPEN_LOOP_STEPS = 30
_FRICTION_TRIAL_STEPS = 4
_MAX_STALLED_STEPS = 12
_PREAMBLE_FRACTION = 0.25  # of a span that starts at equilibrium
# Training has stalled if _MAX_STALLED_STEPS leave these fractions of the loss and of the held-out error.
_STALLED_LOSS_RATIO, _STALLED_ERROR_RATIO = 0.8, 0.99
_STATE_FIT_ROWS, _STATE_FIT_STEPS = 600, 12  # for the initial state of a new span
# Relative penalties. Large weights cost most, since smooth functions extrapolate best.
_WEIGHT_PENALTY, _BIAS_PENALTY, _STATE_PENALTY = 3.0, 0.1, 0.3
# A network is divergent if this multiple of the input gives this multiple of its peak output.
_TEST_INPUT_GAIN, _MAX_PEAK_RATIO = 1.5, 30.0


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A structure, and how it is regularised.

    Attributes:
        structure: The sizes and delays.
        decay: The penalty is this times the mean squared error times the squared weights, so it means the
            same at any noise level.
        integrating: The first state is an integrator that feeds only the output, or a series has a unit root.
        friction: The hidden units are fixed functions of the output's rate of change. Training does not
            find so steep a unit, and trained units would fit the drift of the integrator.
        affine: The hidden units read no input, as where a flow or a force drives a nonlinear plant.
        common_poles: The linear part has the same poles for all outputs, as a coupled plant does.
    """

    structure: Structure
    decay: float = 0.0
    integrating: bool = False
    friction: bool = False
    affine: bool = False
    common_poles: bool = False

    @property
    def parameter_count(self) -> int:
        """The number of trained weights."""
        fixed = self.structure.columns if self.friction else self.affine * len(self.structure.taps)
        return self.structure.weight_count - self.structure.hidden * fixed

    def resize(self, hidden: int, **changes: Any) -> "Candidate":
        """Return the candidate with `hidden` units and other `changes` of its structure."""
        structure = dataclasses.replace(self.structure, hidden=hidden, **changes)
        flags = {} if hidden else {"friction": False, "affine": False}
        return dataclasses.replace(self, structure=structure, **flags)

    def __str__(self) -> str:
        flags = {"integrating": self.integrating, "dry friction": self.friction, "input-affine": self.affine}
        flags["common poles"] = self.common_poles
        flags[f"decay {self.decay:g}"] = self.structure.hidden > 0
        return ", ".join([str(self.structure), *(name for name, applies in flags.items() if applies)])


@dataclasses.dataclass
class Trial:
    """The best weights so far on the held-out rows, with each span's initial state and the free runs."""

    candidate: Candidate
    data: Dataset
    fold: Fold
    weights: np.ndarray
    initial: np.ndarray
    state_scale: np.ndarray  # the RMS change of [x; y] in one row, which scales their weights
    open_loop: bool = False
    uses_early_stopping: bool = True  # otherwise the held-out rows only score the last weights
    error: float = np.inf  # the mean squared innovation on the held-out rows
    outputs: list[np.ndarray] = dataclasses.field(default_factory=list)
    poles: list[np.ndarray] | None = None  # of the linear model that it started from
    _history: list[tuple[float, float]] = dataclasses.field(default_factory=list)  # loss and error, by step
    _trainer: LevenbergMarquardt | None = None

    @property
    def structure(self) -> Structure:
        """The candidate's structure."""
        return self.candidate.structure

    def restart(self, **changes: Any) -> "Trial":
        """Start a new trial from these weights."""
        return dataclasses.replace(self, **{"error": np.inf, "_history": [], "_trainer": None, **changes})

    def rescore(self, data: Dataset) -> "Trial":
        """Start a new trial on the same spans under other disturbance models."""
        return self.restart(
            data=data, error=float(data.compute_mse(self.fold, self.outputs, whiten=True).mean())
        )

    def widen(self, candidate: Candidate, rng: np.random.Generator) -> "Trial":
        """Start a trial of the same function with more hidden units, whose output weights are zero."""
        structure, old_count = candidate.structure, self.structure.hidden
        weights = np.zeros(structure.weight_count)
        inner, outer = structure.split(weights)
        inner[:] = rng.normal(size=inner.shape) / np.sqrt(structure.columns - 1)
        inner *= np.exp(rng.uniform(-0.9, 0.6, (len(inner), 1)))  # a range of slopes
        inner[:, -1] = rng.uniform(-1.5, 1.5, len(inner))
        inner[:, : int(candidate.integrating)] = 0
        if candidate.affine:
            inner[:, structure.feedback_width : -1] = 0
        if candidate.friction:
            inner[:] = build_friction_units(self._regress_speed(), len(inner))
        inner[:old_count], outer[:, : structure.columns + old_count] = self.structure.split(self.weights)
        if not structure.skip:
            outer[:, : structure.columns - 1] = 0
        return self.restart(candidate=candidate, weights=weights)

    def _regress_speed(self) -> np.ndarray:
        """Regress the output's next change, scaled to an RMS of 1, on the states."""
        states = np.concatenate([x[:-1, 1:] for x in self.compute_states()])
        speeds = np.concatenate([np.diff(y[:, 0]) for y in self.outputs])
        weights = np.zeros(self.structure.columns)
        weights[np.r_[1 : self.structure.states, -1]] = solve_least_squares(
            np.c_[states, np.ones(len(states))], speeds / (np.sqrt(np.mean(speeds**2)) + 1e-12)
        )
        return weights

    def transfer(self, data: Dataset, fold: Fold) -> "Trial":
        """Start a trial of the same weights on other spans, whose initial states are fitted first."""
        known_states = dict(zip((span[:2] for span in self.data.spans), self.initial, strict=True))
        guesses = _get_measured_history(self.structure, data)
        initial = np.array(
            [known_states.get(span[:2], x) for span, x in zip(data.spans, guesses, strict=True)]
        )
        trial = self.restart(data=data, fold=fold, initial=initial)
        if not self.open_loop and initial.size and any(span[:2] not in known_states for span in data.spans):
            prefixes = dataclasses.replace(
                data,
                spans=[(k, start, min(stop, start + _STATE_FIT_ROWS)) for k, start, stop in data.spans],
                at_equilibrium=False,
            )
            trainer = trial.restart(data=prefixes, fold=None).build_trainer(frozen=True)
            for _ in range(_STATE_FIT_STEPS):
                trainer.step()
            trial.initial = trainer.point.states
        return trial

    @property
    def _preamble_rows(self) -> int:
        """The rows of constant input that are prepended so that a network reaches its own equilibrium."""
        if not (self.structure.states and all(self.data.equilibrium_starts)) or self.candidate.integrating:
            return 0
        return int(_PREAMBLE_FRACTION * self.data.row_count / len(self.data.spans))

    def build_trainer(self, gain: float = 1.0, *, frozen: bool = False) -> LevenbergMarquardt:
        """Build a trainer at these weights. `gain` scales the inputs; `frozen` trains only the states."""
        structure, data = self.structure, self.data
        w, targets = [gain * taps for taps in data.get_inputs(structure.taps)], data.get_targets(self.fold)
        if self.open_loop:
            history = data.get_past_outputs(structure.feedback_taps)
            targets = mask_rows(targets, [np.isnan(rows).any(axis=1) for rows in history])
            w = [np.c_[np.nan_to_num(rows), taps] for rows, taps in zip(history, w, strict=True)]
        if preamble := self._preamble_rows:
            w = [np.pad(taps, ((preamble, 0), (0, 0)), mode="edge") for taps in w]
            targets = [np.pad(y, ((preamble, 0), (0, 0)), constant_values=np.nan) for y in targets]
        network, indices = build_training_network(self._trained_structure)
        graph = network.graph
        state = {name: self.initial.reshape(len(w), graph.depths[name], -1) for name in graph.state_layers}
        self._penalty, scale, free = (values[indices] for values in self._build_priors())
        is_whitened = data.is_colored and not self.open_loop
        trainer = LevenbergMarquardt(
            self.weights[indices],
            validate_sequences(graph, w, state),
            targets,
            free=free & (not frozen),
            learned=() if preamble else graph.state_layers,
            tol=1e-5,
            max_corrections=4,
            exact_length=True,
            weighting=functools.partial(build_tile_whitener, data.disturbances) if is_whitened else None,
        )
        trainer.set_scales(scale)
        return trainer

    def _build_priors(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Build each weight's penalty and scale, and the mask of trained weights."""
        structure = self.structure
        penalty, scale, free = (
            np.zeros(structure.weight_count),
            np.ones(structure.weight_count),
            np.ones(structure.weight_count, bool),
        )
        structure.split(scale)[1][:] = self.state_scale[:, None]
        inner, outer = structure.split(penalty)
        inner[:, :-1], inner[:, -1] = _WEIGHT_PENALTY, _BIAS_PENALTY
        outer[:, structure.columns :] = _WEIGHT_PENALTY
        if self.candidate.integrating:
            for block in structure.split(free):
                block[:, 0] = False
            structure.split(free)[1][-1, structure.columns :] = False
        if self.candidate.affine:
            structure.split(free)[0][:, structure.feedback_width : -1] = False
        if self.candidate.friction:
            inner[:], structure.split(free)[0][:] = 0, False
        return self.candidate.decay * penalty / scale**2, scale, free

    def train(self, step_count: int, should_continue: Callable[[], bool]) -> "Trial":
        """Continue the training. `should_continue` is called before each step."""
        if self._trainer is None:
            self._trainer = self.build_trainer()
            self._update_best(self._trainer)
        trainer = self._trainer
        for step in range(step_count):
            if step % _STEPS_AT_ONE_DECAY == 0:
                noise = min(trainer.point.loss / max(trainer.target_count, 1), 1.0)
                trainer.decay, trainer.state_decay = noise * self._penalty, _STATE_PENALTY * noise
            if self._is_stalled() or not (should_continue() and trainer.step()):
                break
            self._update_best(trainer)
            self._history.append((trainer.point.loss, self.error))
        return self

    def _is_stalled(self) -> bool:
        """Whether the last steps have hardly reduced the training loss and the held-out error."""
        if len(self._history) <= _MAX_STALLED_STEPS:
            return False
        (loss, error), (loss_before, error_before) = self._history[-1], self._history[-1 - _MAX_STALLED_STEPS]
        return loss > _STALLED_LOSS_RATIO * loss_before and error > _STALLED_ERROR_RATIO * error_before

    def _update_best(self, trainer: LevenbergMarquardt) -> None:
        preamble = self._preamble_rows
        outputs = [rows[preamble:] for rows in trainer.get_outputs()]
        error = float(self.data.compute_mse(self.fold, outputs, whiten=not self.open_loop).mean())
        if error < self.error or self.fold is None or not (self.outputs and self.uses_early_stopping):
            self.error, self.outputs, self.weights = error, outputs, self.weights.copy()
            self.weights[build_training_network(self._trained_structure)[1]] = trainer.point.parameters
            self.initial = trainer.point.states if trainer.learned else self.initial

    @property
    def _trained_structure(self) -> Structure:
        return self.structure.open_feedback_loop() if self.open_loop else self.structure

    def compute_states(self) -> list[np.ndarray]:
        """Simulate the hidden state along each span."""
        return [rows[self._preamble_rows :] for rows in self.build_trainer().get_layer_values("x")]

    def is_divergent(self) -> bool:
        """Whether a moderately larger input makes the free run far exceed the training run."""
        if self.open_loop:
            return False
        peak = max(
            np.abs(rows).max() for rows in self.restart().build_trainer(_TEST_INPUT_GAIN).get_outputs()
        )
        return not peak < _MAX_PEAK_RATIO * max(np.abs(rows).max() for rows in self.outputs) + 1


def _get_measured_history(structure: Structure, data: Dataset) -> np.ndarray:
    """Return the outputs before each span, oldest first, or a hidden state of zero."""
    if not structure.feedback:
        return np.zeros((len(data.spans), structure.states))
    offsets = np.arange(-structure.feedback[-1], 0)
    return np.nan_to_num([data.y[k][np.maximum(start + offsets, 0)].ravel() for k, start, _ in data.spans])


def _find_initial_poles(candidate: Candidate, records: list[OutputRecord]) -> list[np.ndarray]:
    order = candidate.structure.states // len(records)
    if candidate.integrating:
        return [find_integrator_poles(record, order) for record in records]
    if candidate.common_poles:
        return [find_stable_poles(records, order)] * len(records)
    return [find_stable_poles([record], order) for record in records]


def fit_linear_trial(
    candidate: Candidate, data: Dataset, fold: Fold, poles: list[np.ndarray] | None = None
) -> Trial:
    """Fit the candidate's linear part by least squares to the rows that are not held out."""
    candidate = candidate.resize(0, skip=True)
    structure, scale = candidate.structure, np.ones(candidate.structure.outputs)
    if not structure.states:
        history = np.concatenate(data.get_past_outputs(structure.feedback_taps))
        w, targets = np.concatenate(data.get_inputs(structure.taps)), np.concatenate(data.get_targets(fold))
        weights = (
            fit_unit_root(history, targets)
            if candidate.integrating
            else fit_autoregression(history, w, targets)
        )
        history = _get_measured_history(structure, data)
        return Trial(candidate, data, fold, weights.ravel(), history, scale, open_loop=True)
    records = build_records(data, structure.taps, fold)
    poles = poles or _find_initial_poles(candidate, records)
    linear = realize_model(poles, records, candidate.integrating)
    changes = np.concatenate([np.diff(states, axis=0) for states in linear.states])
    scale = np.r_[np.clip(np.sqrt(np.mean(changes**2, axis=0)), MIN_STATE_SCALE, 1), scale]
    trial = Trial(candidate, data, fold, linear.matrix.ravel(), linear.initial, scale, poles=poles)
    trial.outputs = linear.outputs
    return trial.rescore(data)


def start_network_trial(
    candidate: Candidate, linear: Trial, rng: np.random.Generator, should_continue: Callable[[], bool]
) -> Trial:
    """Add hidden units to the linear model. Friction and NARX networks also try regressed weights."""
    trial = linear.widen(candidate, rng)
    if candidate.friction and candidate.structure.states == 2:
        regressions = (
            regress_friction(candidate.structure, trial.data, trial.fold, width) for width in SMOOTHING_WIDTHS
        )
        starts = [trial, *(trial.restart(**start._asdict()) for start in regressions if start)]
        return min(
            (start.train(_FRICTION_TRIAL_STEPS, should_continue) for start in starts),
            key=lambda start: start.error,
        )
    if candidate.structure.feedback and candidate.structure.taps:
        one_step = trial.restart(open_loop=True).train(_OPEN_LOOP_STEPS, should_continue)
        starts = [start.restart(open_loop=False).train(0, should_continue) for start in (one_step, trial)]
        return min(starts[: 1 + candidate.structure.skip], key=lambda start: start.error)
    return trial
