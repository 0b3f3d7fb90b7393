"""The outer loop of every trainer in both packages: the stopping criteria, and the best candidate."""

import math
from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ctrnn.core.validation import validate_count, validate_number
from ctrnn.presentation.progress import open_progress_bar

T = TypeVar("T")


class Epoch(NamedTuple, Generic[T]):
    """The result of one epoch. `score`, such as a validation loss, ranks candidates in place of the loss."""

    candidate: T
    loss: float
    score: float | None = None


class TrainingLoopResult(NamedTuple, Generic[T]):
    """The best and the last candidate, the loss of each epoch, and why training ended."""

    best: T
    last: T
    losses: np.ndarray
    reason: str


def run_training_loop(
    trainer: Iterator[Epoch[T]],
    *,
    epochs: int,
    target_loss: float | None = None,
    patience: int | None = None,
    progress: bool | None = None,
) -> TrainingLoopResult[T]:
    """Consume epochs from a generator, whose first item is the state before any update.

    The reason is "target", "epochs", "interrupted" (Ctrl-C), or "stalled": the generator ended, or `patience`
    epochs in a row gave no better candidate.
    """
    epochs = validate_count("epochs", epochs, minimum=0)
    target = -math.inf if target_loss is None else validate_number("target_loss", target_loss)
    max_stalled_epochs = math.inf if patience is None else validate_count("patience", patience)
    best = last = next(trainer)
    losses, stalled_epochs, reason = [float(best.loss)], 0, "epochs"
    try:
        with open_progress_bar("Training", epochs, progress) as update:
            while losses[-1] > target and len(losses) <= epochs:
                if stalled_epochs >= max_stalled_epochs or (epoch := next(trainer, None)) is None:
                    reason = "stalled"
                    break
                last = epoch
                losses.append(float(epoch.loss))
                best, stalled_epochs = (
                    (epoch, 0) if _get_score(epoch) < _get_score(best) else (best, stalled_epochs + 1)
                )
                update(note=f"loss {losses[-1]:.4g}")
    except KeyboardInterrupt:
        reason = "interrupted"
    reason = "target" if losses[-1] <= target else reason
    return TrainingLoopResult(best.candidate, last.candidate, np.array(losses), reason)


def _get_score(epoch: Epoch) -> float:
    return epoch.loss if epoch.score is None else epoch.score
