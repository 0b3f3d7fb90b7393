"""The settings of a memory and the summary of its training. Saved files use the field names as keys."""

import dataclasses

import numpy as np

from ctrnn.core.records import pytree_dataclass, static_field
from ctrnn.core.validation import validate_choice, validate_count, validate_number
from ctrnn.memory.corruption import Corruption
from ctrnn.memory.dataset import PatternDataset

RULES = ("rbp", "hebb", "storkey", "pseudoinverse", "perceptron", "hamming")
_MAX_TRAINING_STEPS = 10_000_000


@dataclasses.dataclass(frozen=True)
class StoreSettings:
    """The validated keywords of `store`. None means automatic."""

    rule: str = "rbp"
    hidden: int | None = None
    damages: tuple[Corruption, ...] = ()
    min_margin: float = 0.0
    steps: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        validate_choice("rule", self.rule, RULES)
        validate_count("seed", self.seed, minimum=0)
        if self.hidden is not None:
            validate_count("hidden", self.hidden, minimum=0)
        if self.steps is not None:
            validate_count("steps", self.steps, minimum=0, maximum=_MAX_TRAINING_STEPS)
        if not validate_number("min_margin", self.min_margin, minimum=0) < 1:
            raise ValueError(
                f"min_margin must be below 1, the margin of a unit with no feedback; got {self.min_margin}"
            )

    def build_inputs(
        self, dataset: PatternDataset, signals: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return u and x0 for cue signals. x0 is None, meaning zero, except for a Hopfield network."""
        u = dataset.cue_coding.build_inputs(signals)
        return u, None if self.rule in ("rbp", "hamming") or dataset.targets is not None else u


@pytree_dataclass
class MemoryTraining:
    """The effect of training on recall, measured on cues that were not used in training.

    Attributes:
        damage: The corruptions of those cues, as text.
        steps: The number of optimiser steps.
        before: The fraction of the cues that the initial network recalls.
        after: The fraction that the trained network recalls.
    """

    damage: str = static_field()
    steps: int
    before: float
    after: float
