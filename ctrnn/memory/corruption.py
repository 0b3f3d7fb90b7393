"""Random corruption of cues, for training and for the audit. The public keyword is `damage`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ctrnn.core.validation import validate_array, validate_choice
from ctrnn.memory.dataset import PatternDataset

CorruptionFunction = Callable[[np.ndarray, np.random.Generator], Any]
CorruptionLike = str | CorruptionFunction | Sequence[str | CorruptionFunction] | None

CUSTOM_CORRUPTION = "own"  # the kind of a user's function, as saved files spell it
_DEFAULT_AMOUNTS = {"flip": 0.15, "erase": 0.5, "occlude": 0.5, "fade": 0.5, "noise": 0.2}
AMOUNT_LABELS = {
    "flip": "fraction of values flipped",
    "erase": "fraction of values erased",
    "occlude": "fraction of values occluded from one edge",
    "fade": "fraction of the foreground set to background",
    "noise": "standard deviation of the noise / range",
    CUSTOM_CORRUPTION: "fraction of values taken from the damage function",
}


@dataclasses.dataclass(frozen=True)
class Corruption:
    """A kind of corruption and its amount: a number, or a column (K, 1) with one for each cue."""

    kind: str
    amount: Any
    function: CorruptionFunction | None = None

    def __str__(self) -> str:
        return "custom function" if self.kind == CUSTOM_CORRUPTION else f"{self.kind}:{self.amount:g}"

    def replace_amount(self, amount: Any) -> "Corruption":
        """Return the same kind of corruption with another amount."""
        return dataclasses.replace(self, amount=amount)

    def corrupt_cues(
        self, dataset: PatternDataset, indices: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return corrupted `dataset.cues[indices]`. For one seed, larger amounts extend smaller ones."""
        clean, coding = dataset.cues[indices], dataset.cue_coding
        if coding.labels is not None:
            return clean
        if self.kind == "noise":
            return clean + 2 * coding.amplitude * self.amount * rng.standard_normal(clean.shape)
        if self.kind == "occlude":
            distances = _sample_edge_distances(coding.shape, len(clean), rng)
            return np.where(distances < self.amount, np.nan, clean)
        if self.kind == "fade":
            background = np.copysign(coding.amplitude, dataset.cues.mean())
            return np.where(rng.random(clean.shape, np.float32) < self.amount, background, clean)
        ranks = rng.permuted(np.broadcast_to(np.arange(coding.width), clean.shape), axis=1)
        mask = ranks < np.rint(self.amount * coding.width)
        if self.kind == CUSTOM_CORRUPTION:
            return np.where(mask, self._call_function(dataset, indices, rng), clean)
        return np.where(mask, np.nan if self.kind == "erase" else -clean, clean)

    def _call_function(
        self, dataset: PatternDataset, indices: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        if self.function is None:
            raise ValueError("saved files contain no code: pass your own function again as damage=")
        clean = dataset.patterns[dataset.first_rows[indices]].astype(float)
        corrupted = validate_array("the result of damage", self.function(clean, rng), allow_nan=True)
        if corrupted.shape != clean.shape:
            raise ValueError(
                f"damage(patterns, rng) must keep the shape of patterns, {clean.shape}; got {corrupted.shape}"
            )
        return dataset.cue_coding.encode(corrupted)


def validate_corruptions(damage: CorruptionLike) -> tuple[Corruption, ...]:
    """Convert a name such as "flip" or "flip:0.2", a function, or a list of those."""
    if damage is None:
        return ()
    return tuple(map(_validate_corruption, damage if isinstance(damage, list | tuple) else [damage]))


def get_default_corruptions(dataset: PatternDataset) -> tuple[Corruption, ...]:
    """Return the corruptions for tuning and auditing when the user gives no `damage`."""
    return validate_corruptions(["noise", "occlude"] if dataset.cue_coding.kind == "grey" else "flip")


def sample_corrupted_inputs(
    dataset: PatternDataset,
    corruptions: Sequence[Corruption],
    count: int,
    rng: np.random.Generator,
    severity: float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Return random pattern indices and their corrupted inputs u. The rows cycle through `corruptions`."""
    indices = rng.integers(len(dataset), size=count)
    signals = np.empty((count, dataset.cue_coding.width), np.float32)
    for offset, corruption in enumerate(corruptions):
        rows = slice(offset, None, len(corruptions))
        scaled = corruption.replace_amount(severity * corruption.amount)
        signals[rows] = scaled.corrupt_cues(dataset, indices[rows], rng)
    return indices, dataset.cue_coding.build_inputs(signals)


def _validate_corruption(damage: Any) -> Corruption:
    if callable(damage):
        return Corruption(CUSTOM_CORRUPTION, 1.0, damage)
    if not isinstance(damage, str):
        raise ValueError(f"damage must be a name such as 'flip:0.2', a function or a list; got {damage!r}")
    name, _, amount_text = damage.partition(":")
    kind = validate_choice("the kind of damage", name.strip(), _DEFAULT_AMOUNTS)
    try:
        amount = float(amount_text) if amount_text else _DEFAULT_AMOUNTS[kind]
    except ValueError:
        amount = np.nan
    if not 0 <= amount <= 1:
        raise ValueError(
            f"the amount of damage must be a fraction from 0 to 1, as in '{kind}:0.2'; got {damage!r}"
        )
    return Corruption(kind, amount)


def _sample_edge_distances(shape: tuple[int, ...], count: int, rng: np.random.Generator) -> np.ndarray:
    """Return each value's distance, in (0, 1), from a random edge for each cue. Colour channels share one."""
    axes = [(np.indices(shape)[axis].ravel() + 0.5) / size for axis, size in enumerate(shape[:2]) if size > 1]
    edges = np.array([*axes, *(1 - distances for distances in axes)] or [np.full(np.prod(shape), 0.5)])
    return edges[rng.integers(len(edges), size=count)]
