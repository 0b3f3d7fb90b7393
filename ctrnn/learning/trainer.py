"""First-order training: an optimizer on an objective, with a rollback of every epoch that it rejects.

The learned variables are a dict. "parameters" holds the selected parameters, and an objective may add others.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.status import ConvergenceError
from ctrnn.learning.loop import Epoch
from ctrnn.learning.optimizer import Optimizer
from ctrnn.learning.parameters import ParameterSelection

# The factor on the optimizer's step shrinks after a rollback, and grows back to 1 after accepted epochs.
_STEP_SHRINKAGE, _STEP_GROWTH, _MIN_STEP_FACTOR = 0.5, 1.25, 1e-4

Learned = dict[str, Any]
Examples = Any  # a tuple of arrays with one row for each example


class Evaluation(NamedTuple):
    """A mean loss, and its gradient with respect to the learned variables, or None if it was not computed."""

    loss: float
    gradient: Any


class Objective(Protocol):
    """The interface between the trainer and a loss. A ConvergenceError rolls the current epoch back."""

    examples: Examples
    """The current examples. `evaluate_start` may remove rows."""

    def evaluate_start(self, learned: Learned) -> Evaluation:
        """Evaluate all examples before the first update."""

    def evaluate_batch(self, learned: Learned, batch: Examples) -> Evaluation:
        """Evaluate some rows of `examples`, with the gradient."""

    def evaluate_epoch(self, learned: Learned) -> Evaluation:
        """Evaluate all examples after an epoch. The variables are accepted if this returns."""

    def evaluate_next_examples(self, learned: Learned, examples: Examples) -> Evaluation:
        """Like `evaluate_epoch`, but replace the examples by fresh ones and evaluate those."""

    def compute_validation_loss(self, learned: Learned, examples: Examples) -> float:
        """Return the loss on other examples. It is infinite where the system fails."""

    def compute_traced_loss(self, learned: Learned, batch: Examples) -> Array:
        """Return the loss as a JAX function, for a line search. It is infinite where the system fails."""

    def compute_final_loss(self, learned: Learned, loss: float) -> float:
        """Return the accurate value of a `loss` on the current examples."""

    def build_system(self, learned: Learned) -> tuple[Any, Array]:
        """Return the system and the initial state."""


def get_optimized_tree(learned: Learned) -> Any:
    """Return the pytree that the optimizer sees: the parameters alone, unless more is learned."""
    return learned if len(learned) > 1 else learned["parameters"]


@dataclasses.dataclass
class Trainer:
    """Makes one pass over the objective's examples in each epoch, or one update on each of `batches`."""

    objective: Objective
    selection: ParameterSelection
    optimizer: Optimizer
    batch_size: int | None
    generator: np.random.Generator | None
    batches: Iterator[Examples] | None  # those after the objective's first examples
    rollback_count: int = 0
    optimizer_state: Any = None
    is_exhausted: bool = False

    def iterate_epochs(self, learned: Learned) -> Iterator[Epoch[Learned]]:
        """Yield the start and every accepted epoch, until no step is short enough or the batches end."""
        evaluation, step_factor = self.objective.evaluate_start(learned), 1.0
        self.optimizer_state = self.optimizer.initial_state
        yield Epoch(learned, evaluation.loss)
        while not self.is_exhausted:
            examples = self.objective.examples
            next_examples = None if self.batches is None else next(self.batches, None)
            while True:
                try:
                    learned, evaluation = self._run_epoch(
                        learned, evaluation, examples, next_examples, step_factor
                    )
                    break
                except ConvergenceError:
                    self.objective.examples = examples
                    self.rollback_count += 1
                    if (step_factor := step_factor * _STEP_SHRINKAGE) < _MIN_STEP_FACTOR:
                        return
            step_factor = min(_STEP_GROWTH * step_factor, 1.0)
            self.is_exhausted = self.batches is not None and next_examples is None
            yield Epoch(learned, evaluation.loss)

    def _run_epoch(
        self,
        learned: Learned,
        evaluation: Evaluation,
        examples: Examples,
        next_examples: Any,
        step_factor: float,
    ) -> tuple[Learned, Evaluation]:
        """Return the variables and their evaluation after one pass over `examples`."""
        batch, count, state = examples, len(examples[0]), self.optimizer_state
        batch_size = self.batch_size or count
        order = np.arange(count) if self.generator is None else self.generator.permutation(count)
        for first in range(0, count, batch_size):
            if batch_size < count:
                rows = order[first : first + batch_size]
                batch = jax.tree.map(lambda array, rows=rows: array[rows], examples)
            if batch_size < count or evaluation.gradient is None:
                evaluation = self.objective.evaluate_batch(learned, batch)
            learned, state = self.optimizer.run(
                self._update_variables,
                learned,
                state,
                Evaluation(np.float64(evaluation.loss), evaluation.gradient),
                batch if self.optimizer.uses_line_search else None,
                np.float64(step_factor),
            )
            if not all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(learned)):
                raise ConvergenceError("the optimizer's step is not finite")
        if next_examples is None:
            evaluation = self.objective.evaluate_epoch(learned)
        else:
            evaluation = self.objective.evaluate_next_examples(learned, next_examples)
        self.optimizer_state = state
        return learned, evaluation

    def _update_variables(
        self, learned: Learned, state: Any, evaluation: Evaluation, batch: Examples, step_factor: Array
    ) -> tuple[Learned, Any]:
        """Take one step, traced."""
        selection, parameters = self.selection, learned["parameters"]

        def convert_to_learned(tree: Any) -> Learned:
            return tree if len(learned) > 1 else {"parameters": tree}

        def compute_loss(tree: Any) -> Array:
            return self.objective.compute_traced_loss(convert_to_learned(tree), batch)

        projected = selection.project_gradient(evaluation.gradient["parameters"], parameters)
        gradient = get_optimized_tree(evaluation.gradient | {"parameters": projected})
        changes, state = self.optimizer.update(
            gradient, state, get_optimized_tree(learned), evaluation.loss, compute_loss
        )
        changes = convert_to_learned(changes)
        # Projected again, or weight decay would move the masked weights.
        changes = changes | {"parameters": selection.project(changes["parameters"])}
        updated = jax.tree.map(lambda old, change: old + step_factor * change, learned, changes)
        return updated | {"parameters": selection.clip_to_signs(updated["parameters"])}, state
