"""`train`: fit a network's weights to whole sequences."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ctrnn.core.precision import use_float64
from ctrnn.core.records import pytree_dataclass, static_field
from ctrnn.core.validation import validate_choice, validate_count, validate_number
from ctrnn.execution.threads import limit_blas_threads
from ctrnn.learning.loop import Epoch, run_training_loop
from ctrnn.presentation import figures
from discrete.derivatives.gradients import METHODS, Objective, diagnose_overflow, validate_concrete_inputs
from discrete.derivatives.losses import Loss
from discrete.network import Network, State
from discrete.network.equation import Signals
from discrete.simulation.sequences import Rows
from discrete.training.arguments import (
    validate_learn_state,
    validate_mask,
    validate_nonempty_targets,
    validate_validation_data,
    validate_weight_decay,
)
from discrete.training.bayesian import take_bayesian_step
from discrete.training.levenberg_marquardt import LevenbergMarquardt
from discrete.training.scaling import update_scales

_MAX_SINGLE_THREAD_PARAMETERS = 1500  # smaller systems gain too little from BLAS threads to pay for them


@pytree_dataclass
class Training:
    """The result of `train`.

    Attributes:
        network: The network at `best_epoch`.
        losses: The loss before the first update and after each epoch, without the weight decay.
        reason: Why training stopped: "target", "epochs", "stalled" or "interrupted".
        best_epoch: The index in `losses` of the returned network.
        validation_losses: The validation loss for each entry of `losses`, or None.
        state: The initial state of the training sequences, learned or as given.
        damping: The damping of "lm" or "bayes", from which another call can resume.
        weight_decay: The weight decay that "bayes" estimated.
        effective_parameters: For "bayes", the number of parameters that the data determine.
    """

    network: Network
    losses: np.ndarray
    reason: str = static_field()
    best_epoch: int = 0
    validation_losses: np.ndarray | None = dataclasses.field(default=None, repr=False)
    state: State | None = dataclasses.field(default=None, repr=False)
    damping: float | None = dataclasses.field(default=None, repr=False)
    weight_decay: float | None = dataclasses.field(default=None, repr=False)
    effective_parameters: float | None = dataclasses.field(default=None, repr=False)

    def plot(self, ax: Any = None) -> Any:
        """Plot the losses against the epoch.

        Args:
            ax: The Matplotlib axes. Default: those of a new figure.

        Returns:
            The axes.
        """
        ax = figures.create_axes(ax)
        ax.plot(self.losses, label="training")
        if self.validation_losses is not None:
            ax.plot(self.validation_losses, label="validation")
            ax.axvline(self.best_epoch, color=figures.GREY, linestyle=":", label="best epoch")
        ax.set_yscale("log" if (self.losses > 0).any() else "linear")
        figures.add_legend(ax)
        return figures.set_labels(ax, "epoch", "loss")


class _Checkpoint(NamedTuple):
    parameters: np.ndarray
    history: Signals
    loss: float
    score: float  # without validation data, the candidate with the lowest score is returned
    validation_loss: float | None
    fields: dict[str, Any]  # the optimizer's own fields of `Training`


def train(
    net: Network,
    p: Any,
    targets: Any,
    *,
    state: Any = None,
    optimizer: Any = "lm",
    epochs: int = 100,
    target_loss: float | None = None,
    weight_decay: Any = 0.0,
    mask: Any = None,
    validation: Any = None,
    validation_targets: Any = None,
    patience: int | None = 10,
    learn_state: Any = False,
    state_decay: float = 0.0,
    damping: float | None = None,
    tol: float = 1e-9,
    loss: Loss | None = None,
    method: str = "bptt",
    truncate: int | None = None,
    clip: float | None = None,
    progress: bool | None = None,
) -> Training:
    """Minimise the loss plus Σ weight_decay · w² over the weights and biases.

    Args:
        net: The initial network.
        p: The input, as for `simulate`.
        targets: The targets, as for `gradient`. NaN is excluded from the loss.
        state: The initial delay lines, as for `simulate`. Default: zeros.
        optimizer: "lm" (Levenberg-Marquardt, the default), "bayes" (the same with Bayesian regularisation),
            or an Optax optimizer.
        epochs: The maximum number of epochs. Default 100.
        target_loss: Stop when the loss reaches this value.
        weight_decay: A number, or a dict by (from, to) for weights and by layer for biases. Default 0. Not
            for "bayes".
        mask: A dict with the same keys, whose False entries are not trained.
        validation: (p, targets) or (p, targets, state), for early stopping.
        validation_targets: Targets for early stopping on other steps of the training sequences.
        patience: With validation, stop after this many epochs without improvement, and return the best
            network. Default 10.
        learn_state: For "lm" and "bayes": True or layer names, to fit each sequence's initial state too.
        state_decay: The penalty on the squared distance of the learned state from the given one. Default 0.
        damping: The initial damping of "lm" and "bayes". Default: 1e-3 times the mean scaled curvature.
        tol: "lm" and "bayes" stall after three consecutive relative reductions below this. Default 1e-9.
        loss: For Optax: the loss, as for `gradient`.
        method: For Optax: the gradient method, as for `gradient`. Default "bptt".
        truncate: For Optax: the window length of truncated BPTT, with one update per window.
        clip: For Optax: the maximum norm of the gradient.
        progress: Whether to show a progress bar. Default: on a terminal.

    Returns:
        The trained network, the losses and the reason for stopping.

    Raises:
        ValueError: If an argument is invalid, traced, or not supported by the optimizer.
        ConvergenceError: If the initial loss or its gradient overflows.
    """
    parameters, data = validate_concrete_inputs("train", net, p, state)
    graph, rows = data.graph, validate_nonempty_targets(data, targets)
    decay, free = validate_weight_decay(graph, weight_decay), validate_mask(graph, mask)
    learned = validate_learn_state(graph, learn_state)
    validate_choice("method", method, METHODS)
    if validation is not None and validation_targets is not None:
        raise ValueError("give either validation or validation_targets, not both")
    validation_rows = None
    if validation_targets is not None:
        validation_rows = validate_nonempty_targets(data, validation_targets, "validation_targets")
    validation_data = None if validation is None else validate_validation_data(graph, validation)

    if isinstance(optimizer, str):
        validate_choice("optimizer, unless it is one of Optax's,", optimizer, ("lm", "bayes"))
        _reject_options(
            "an Optax optimizer", loss=loss, truncate=truncate, clip=clip, method=method == "static" or None
        )
        _reject_options(
            "optimizer='lm': 'bayes' estimates the weight decay",
            weight_decay=(optimizer == "bayes" and decay.any()) or None,
        )
        trainer = LevenbergMarquardt(
            parameters,
            data,
            rows,
            decay=decay,
            free=free,
            learned=learned,
            state_decay=validate_number("state_decay", state_decay, minimum=0),
            damping=None if damping is None else validate_number("damping", damping, greater_than=0),
            tol=validate_number("tol", tol, minimum=0),
        )
        checkpoints = _iterate_levenberg_marquardt(trainer, optimizer == "bayes", validation_rows)
    else:
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise ValueError(
                f"optimizer must be 'lm', 'bayes' or one such as optax.adam(0.01); got {optimizer!r}"
            )
        _reject_options("optimizer='lm' or 'bayes'", learn_state=learned or None, damping=damping)
        _reject_options("method='bptt'", truncate=truncate if method == "rtrl" else None)
        window = (
            None if truncate is None else min(validate_count("truncate", truncate), int(data.lengths.max()))
        )
        clip = None if clip is None else validate_number("clip", clip, greater_than=0)
        with use_float64():
            objective = Objective.from_data(data, rows, loss, method, window)
        checkpoints = _iterate_optax(net, objective, rows, optimizer, decay, free, clip, window is not None)
        validation_data = validation_data if validation_rows is None else (data, validation_rows)

    with use_float64():
        compute_validation_loss = (
            None if validation_data is None else Objective.from_data(*validation_data, loss).compute_loss
        )
    has_validation, scores = compute_validation_loss is not None or validation_rows is not None, list[float]()
    build_error = functools.partial(diagnose_overflow, "the initial loss or its gradient", parameters, data)
    is_small = len(parameters) <= _MAX_SINGLE_THREAD_PARAMETERS
    with limit_blas_threads() if is_small else contextlib.nullcontext():
        result = run_training_loop(
            _score_checkpoints(checkpoints, compute_validation_loss, scores, build_error),
            epochs=epochs,
            target_loss=target_loss,
            patience=patience if has_validation else None,
            progress=progress,
        )
    epoch, best = result.last if result.reason == "target" and not has_validation else result.best
    validation_losses = np.array(scores[: len(result.losses)]) if has_validation else None
    network, initial_state = net.with_parameters(best.parameters), data.build_state(best.history)
    return Training(
        network, result.losses, result.reason, epoch, validation_losses, initial_state, **best.fields
    )


def _reject_options(requirement: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{name} needs {requirement}")


def _score_checkpoints(
    checkpoints: Iterator[_Checkpoint],
    compute_validation_loss: Callable[[np.ndarray], float] | None,
    scores: list[float],
    build_error: Callable[[], Exception],
) -> Iterator[Epoch[tuple[int, _Checkpoint]]]:
    """Yield each checkpoint as an `Epoch`, and append its score to `scores`."""
    for epoch, checkpoint in enumerate(checkpoints):
        score = checkpoint.score if checkpoint.validation_loss is None else checkpoint.validation_loss
        if compute_validation_loss is not None:
            with use_float64():
                score = compute_validation_loss(checkpoint.parameters)
        scores.append(score if np.isfinite(score) else np.inf)
        yield Epoch((epoch, checkpoint), checkpoint.loss, scores[-1])
    if not scores:
        raise build_error()


def _iterate_levenberg_marquardt(
    trainer: LevenbergMarquardt, bayesian: bool, validation_rows: Rows | None
) -> Iterator[_Checkpoint]:
    step_count, effective_parameters = 0, None
    update_scales(trainer)
    while np.isfinite((point := trainer.point).loss):
        validation_loss = (
            None
            if validation_rows is None
            else _compute_squared_error(trainer.get_outputs(), validation_rows)
        )
        fields = {"damping": trainer.damping}
        if bayesian:
            fields |= {
                "weight_decay": float(trainer.decay.max()),
                "effective_parameters": effective_parameters,
            }
        history = trainer.build_history(point.states)
        yield _Checkpoint(point.parameters, history, point.loss, -step_count, validation_loss, fields)
        while True:
            effective_parameters, is_accepted = (
                take_bayesian_step(trainer) if bayesian else (None, trainer.step())
            )
            if is_accepted:
                break
            if not update_scales(trainer):  # outdated scales can cause a false stall
                return
            trainer.damping = None
        step_count += 1


def _compute_squared_error(outputs: Rows, targets: Rows) -> float:
    with np.errstate(over="ignore"):
        return float(np.nansum((np.concatenate(outputs) - np.concatenate(targets)) ** 2))


def _iterate_optax(
    net: Network,
    objective: Objective,
    targets: Rows,
    optimizer: Any,
    decay: np.ndarray,
    free: np.ndarray,
    clip: float | None,
    truncated: bool,
) -> Iterator[_Checkpoint]:
    from discrete.training.optax_trainer import OptaxTrainer  # Optax is slow to import

    trainer = OptaxTrainer(net, objective, targets, optimizer, decay=decay, free=free, clip=clip)
    for parameters, value in trainer.iterate_epochs(net.parameters, truncated):
        score = value + float(decay @ parameters**2)
        yield _Checkpoint(parameters, objective.tiling.data.history, value, score, None, {})
