"""Patterns and oracles for the memory tests. They share few shapes, to limit compilation."""

import numpy as np

PATTERN_COUNT, BIT_COUNT = 16, 36


def generate_patterns(count=PATTERN_COUNT, bits=BIT_COUNT, seed=0):
    return np.random.default_rng(seed).choice([-1, 1], (count, bits))


def generate_grey_images(seed=0):
    return np.random.default_rng(seed).integers(0, 256, (PATTERN_COUNT, 6, 6), dtype=np.uint8)


def flip_bits(patterns, flips, seed=1):
    """Return the ±1 patterns with exactly `flips` bits of each negated."""
    signs = np.where(np.arange(patterns.shape[1]) < flips, -1, 1)
    return patterns * np.random.default_rng(seed).permuted(np.tile(signs, (len(patterns), 1)), axis=1)


def repeat_patterns(patterns, count):
    return patterns[np.arange(count) % len(patterns)]


def measure_recall_rate(memory, cues, expected):
    recall = memory.recall(cues)
    return np.mean(
        (recall.patterns == expected).reshape(len(expected), -1).all(axis=1) & (recall.status == 0)
    )


def recall_asynchronously(weights, cues, rng):
    """Update binary units one at a time in random order until none changes (Hopfield, 1982)."""
    states = cues.astype(float)
    for _ in range(50):
        previous = states.copy()
        for unit in rng.permutation(len(weights)):
            field = states @ weights[unit]
            states[:, unit] = np.where(field == 0, states[:, unit], np.sign(field))
        if (states == previous).all():
            break
    return states
