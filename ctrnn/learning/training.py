"""`train`: the choice of an objective and of a trainer, and the result of the training loop."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.precision import use_float64
from ctrnn.core.records import format_value, pytree_dataclass
from ctrnn.core.validation import validate_count, validate_number
from ctrnn.equilibrium.settings import validate_settings
from ctrnn.learning.gradients import validate_method
from ctrnn.learning.keywords import reject_keywords
from ctrnn.learning.loop import Epoch, run_training_loop
from ctrnn.learning.losses import Loss
from ctrnn.learning.objectives import EquilibriumObjective, validate_patterns
from ctrnn.learning.optimizer import Optimizer
from ctrnn.learning.parameters import get_parameters, validate_selection
from ctrnn.learning.soap import SoapState
from ctrnn.learning.trainer import Examples, Learned, Objective, Trainer, get_optimized_tree
from ctrnn.learning.trajectory import defaults
from ctrnn.learning.trajectory.objective import TrajectoryObjective
from ctrnn.learning.trajectory.task import DEFAULT_TOL, validate_task
from ctrnn.presentation import figures
from ctrnn.systems.network import Network
from ctrnn.systems.system import System, validate_system

_DEFAULT_LEARNING_RATE = 0.02  # of Adam, for equilibria

_ExampleValidator = Callable[..., Examples]  # of u, y and optionally a prefix for error messages


@pytree_dataclass
class Training:
    """The result of `train`.

    Attributes:
        network: The trained system, of the class that was passed.
        losses: The loss before training and after each epoch. With `times`, the last is accurate and has no
            noise, and the others may be those of the approximate steps.
        reason: Why training ended: "target", "epochs", "stalled" or "interrupted".
        undone: The number of epochs that were rolled back and repeated with shorter steps.
        x0: The initial state, learned if `learn` names it.
        validation_losses: The loss on the validation data for each of `losses`, or None.
        loss: The accurate loss of `network`, on the last batch if there were `batches`.
        clipped: The number of exploding gradients that SOAP clipped.
        step_size: The longest integration step of the last update. None for equilibria and adaptive steps.
    """

    network: Any
    losses: Array
    reason: str
    undone: int
    x0: Array
    validation_losses: Array | None
    loss: float
    clipped: int
    step_size: float | None

    def __repr__(self) -> str:
        clipped = f", clipped={self.clipped}" if self.clipped else ""
        return (
            f"Training(epochs={len(self.losses) - 1}, loss {self.losses[0]:.4g} → {self.losses[-1]:.4g}, "
            f"reason={self.reason!r}, undone={self.undone}{clipped})"
        )

    def plot(self, ax: Any = None) -> Any:
        """Plot the loss, and any validation loss, against the epoch.

        Args:
            ax: The Matplotlib axes. Default: a new figure.

        Returns:
            The axes.
        """
        ax = figures.create_axes(ax)
        ax.plot(self.losses, label="training")
        if self.validation_losses is not None:
            ax.plot(self.validation_losses, label="validation")
            figures.add_legend(ax)
        ax.set_yscale("log" if (self.losses > 0).all() else "linear")
        return figures.set_labels(ax, "epoch", "loss")


def train(
    net: System,
    u: Any = None,
    y: Any = None,
    *,
    times: Any = None,
    dt: float | None = None,
    x0: Any = None,
    optimizer: Any = None,
    epochs: int = 500,
    batch_size: int | None = None,
    target_loss: float | None = None,
    symmetric: bool = False,
    mask: Any = None,
    signs: Any = None,
    validation: Sequence[Any] | None = None,
    batches: Iterable[Any] | None = None,
    noise: Any = 0,
    rate_penalty: float = 0,
    weight_penalty: float = 0,
    min_margin: float | None = None,
    seed: int = 0,
    shuffle: bool = True,
    learn: Sequence[Any] | None = None,
    patience: int | None = None,
    progress: bool | None = None,
    method: str = "adjoint",
    loss: Loss | None = None,
    steps: int | None = None,
    throw: bool = True,
    **options: Any,
) -> Training:
    """Train a system so that its outputs for the inputs u equal the targets y, at equilibria or over time.

    An epoch after which a pattern is not STABLE, or has a margin below `min_margin`, is rolled back and
    repeated with shorter steps. If no step is short enough, the reason is "stalled". With `times`, the same
    happens if the state or the loss diverges, and u and y have the shapes that `gradient` describes.

    Args:
        net: A Network, VectorField or Map.
        u: The inputs, of shape (inputs,) or (K, inputs). None is zero, or no input.
        y: The targets, of shape (outputs,) or (K, outputs), or (K,) for a single output.
        times: The times of a trajectory, (T,) or (K, T). Default: none, to train the equilibria.
        dt: With `times`, the size of Euler steps. Default: train the differential equation. Without `times`,
            as in `relax`.
        x0: The starts, of shape (N,) or (K, N). Default 0.
        optimizer: An Optax optimizer. Default: Adam with a learning rate of 0.02. With `times` it may also
            be "soap" or "lm" (Levenberg-Marquardt), and the default is "lm" for up to 64 unknowns where that
            applies, and otherwise "soap".
        epochs: The maximum number of passes over the examples, or of `batches`. Default 500.
        batch_size: The number of patterns in each update. Default: all.
        target_loss: The loss at which to stop. Default: none.
        symmetric: Whether to symmetrise a Network's weights and keep them symmetric. Default False.
        mask: Shape (N, N). A Network's weights keep their values where it is 0. Default: all 1.
        signs: Shape (N,), of +1 and -1: the sign of each unit's outgoing weights (Dale's law). Initial
            weights of the other sign are negated. Default: free.
        validation: A pair (u, y). The system with the lowest loss on them is returned, and `patience`
            refers to that loss. Default: none.
        batches: In place of u and y, an iterable of (u, y), with one update for each. Default: none.
        noise: With `times`, the σ of dx = (dx/dt) dt + σ dW in updates, a number or (N,). Default 0.
        rate_penalty: With `times`, λ in a further loss of λ/2 times the mean squared rate, or state for
            another system than a Network. Default 0.
        weight_penalty: With `times`, λ in a further loss of λ/2 times the sum of the squared weights, or
            parameters for another system than a Network. Default 0.
        min_margin: The smallest margin allowed, as `stability` defines it. Default: a decay rate of 0.01
            divided by the largest time constant.
        seed: The seed of the shuffling and the noise. Default 0.
        shuffle: Whether to permute the patterns in each epoch. Default True.
        learn: The names of the arrays that change: among "weights", "bias", "input_weights" and "readout"
            for a Network, and otherwise keys of `parameters`. Default: all, for which `...` also stands.
            With `times`, "tau" and "x0" are learned if they are named.
        patience: The number of epochs without improvement after which to stop. Default: no limit.
        progress: Whether to show a progress bar. Default: on a terminal.
        method: As in `gradient`. Default "adjoint".
        loss: As in `gradient`. Default: ½|target - output|².
        steps: As in `gradient`.
        throw: Whether a pattern that is not STABLE at the start raises an error. If not, it is excluded.
        **options: Further keywords of `relax`, or with `times` the `solver` and `tol` of `gradient`.

    Returns:
        The losses and the last system, or the best one if there is `validation`, or training stalled or was
        interrupted by Ctrl-C.

    Raises:
        ValueError: If an argument is invalid or traced, or the system has no parameters.
        ConvergenceError: If at the start no pattern is STABLE, or `throw` is set and one is not, or a
            trial diverges.
    """
    net, epochs = validate_system(net), validate_count("epochs", epochs, minimum=0)
    extra_names = () if times is None else ("tau", "x0") if isinstance(net, Network) else ("x0",)
    net, selection = validate_selection(net, learn, mask, symmetric, signs, extra_names)
    batch_size = None if batch_size is None else validate_count("batch_size", batch_size)
    target_loss = None if target_loss is None else validate_number("target_loss", target_loss)
    generator = np.random.default_rng(validate_count("seed", seed, minimum=0))
    learned: Learned = {"parameters": selection.select(get_parameters(net))}
    objective: Objective
    trainer: Any = None
    with use_float64():
        if times is None:
            is_given = {"rate_penalty": rate_penalty != 0, "weight_penalty": weight_penalty != 0}
            reject_keywords("equilibria: pass times", noise=bool(np.any(noise)), **is_given)
            settings = validate_settings(dt=dt, **options)
            min_margin = None if min_margin is None else validate_number("min_margin", min_margin, minimum=0)

            def validate_examples(u: Any, y: Any, source: str = "") -> Examples:
                return validate_patterns(net, u, y, x0, source)

            examples, stream = _validate_data(validate_examples, u, y, batches, batch_size, epochs)
            gradient_method, x0 = validate_method(net, method, steps, loss), net.validate_state(x0)
            objective = EquilibriumObjective(
                net, x0, examples, selection, settings, gradient_method, min_margin, throw
            )
            optimizer = _build_default_optimizer() if optimizer is None else optimizer
        else:
            solver, tol = options.pop("solver", "auto"), options.pop("tol", DEFAULT_TOL)
            is_given = {"min_margin": min_margin is not None, "steps": steps is not None, "throw": not throw}
            reject_keywords("times", method=method != "adjoint", **is_given, **dict.fromkeys(options, True))
            task = validate_task(net, times, x0, dt, loss, solver, tol).add_penalties(
                rate_penalty, weight_penalty
            )
            validate_examples = task.validate_trials
            examples, stream = _validate_data(validate_examples, u, y, batches, batch_size, epochs)
            learned |= task.get_extra_variables(selection.extra_names)
            state_noise = defaults.validate_noise(noise, net, generator)
            objective = TrajectoryObjective(
                task, examples, selection, state_noise, target_loss, batch_size, bool(stream)
            )
            trainer, optimizer = defaults.select_optimizer(optimizer, objective, learned, epochs)
        if trainer is None:
            optimizer = Optimizer(optimizer, get_optimized_tree(learned))
            if times is not None and task.grid is None and optimizer.uses_line_search:
                raise ValueError("optimizer has a line search, which with times needs fixed steps: pass dt")
            trainer = Trainer(
                objective, selection, optimizer, batch_size, generator if shuffle else None, stream
            )
        validation = None if validation is None else _validate_validation(validate_examples, validation)
        limits = {"epochs": epochs, "target_loss": target_loss, "patience": patience, "progress": progress}
        return _run_trainer(trainer, objective, learned, validation, limits)


def _build_default_optimizer() -> Any:
    import optax  # slow to import, and only training needs it

    return optax.adam(_DEFAULT_LEARNING_RATE)


def _validate_data(
    validate_examples: _ExampleValidator, u: Any, y: Any, batches: Any, batch_size: int | None, epochs: int
) -> tuple[Examples, Iterator[Examples] | None]:
    """Return the first examples, and if there are `batches`, an iterator over the validated others."""
    if batches is None:
        return validate_examples(u, y), None
    reject_keywords("batches", u=u is not None, y=y is not None, batch_size=batch_size is not None)
    try:
        iterator = iter(batches)
    except TypeError:
        raise ValueError(f"batches must be an iterable of (u, y); got {type(batches).__name__}") from None

    def iterate_batches() -> Iterator[Examples]:
        for index, batch in enumerate(itertools.islice(iterator, max(epochs, 1))):
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                raise ValueError(f"batches must yield pairs (u, y); item {index} is {format_value(batch)}")
            yield validate_examples(*batch, f"batches, item {index}: ")

    stream = iterate_batches()
    if (first := next(stream, None)) is None:
        raise ValueError(f"batches must yield at least one (u, y); got an empty {type(batches).__name__}")
    return first, stream


def _validate_validation(validate_examples: _ExampleValidator, validation: Any) -> Examples:
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise ValueError(f"validation must be a pair (u, y); got {format_value(validation)}")
    return validate_examples(*validation, "validation: ")


def _run_trainer(
    trainer: Any, objective: Objective, learned: Learned, validation: Examples | None, limits: dict[str, Any]
) -> Training:
    """Run the training loop, and replace the final losses by accurate ones."""
    scores: list[float] = []

    def iterate_scored_epochs() -> Iterator[Epoch[tuple[int, Learned]]]:
        for index, (candidate, loss, score) in enumerate(trainer.iterate_epochs(learned)):
            if validation is not None:
                scores.append(score := objective.compute_validation_loss(candidate, validation))
            yield Epoch((index, candidate), loss, score)

    best, last, losses, reason = run_training_loop(iterate_scored_epochs(), **limits)
    if reason == "stalled" and isinstance(trainer, Trainer) and trainer.is_exhausted:
        reason = "epochs"
    index, chosen = best if validation is not None or reason in ("stalled", "interrupted") else last
    losses[-1] = loss = objective.compute_final_loss(last[1], losses[-1])
    if chosen is not last[1]:
        loss = objective.compute_final_loss(chosen, losses[index])
    network, x0 = objective.build_system(chosen)
    state = trainer.optimizer_state if isinstance(trainer, Trainer) else None
    return Training(
        network=network,
        losses=losses,
        reason=reason,
        undone=trainer.rollback_count,
        x0=x0,
        validation_losses=None if validation is None else np.array(scores[: len(losses)]),
        loss=float(loss),
        clipped=int(state.clipped_count) if isinstance(state, SoapState) else 0,
        step_size=objective.get_step_size() if isinstance(objective, TrajectoryObjective) else None,
    )
