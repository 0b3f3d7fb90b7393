"""Plot the recall rate against the load for each rule, on random patterns of 64 bits with 6 flipped."""

import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import ctrnn
from ctrnn.memory import StorageWarning

warnings.simplefilter("ignore", StorageWarning)  # the higher loads exceed the capacity of some rules

BIT_COUNT, PATTERN_COUNTS = 64, [4, 8, 16, 24, 32, 48, 64]
rules = {rule: {"rule": rule} for rule in ["hebb", "storkey", "pseudoinverse", "perceptron", "hamming"]}
rules |= {"rbp, no hidden units": {"hidden": 0, "steps": 600}, "rbp": {}}

rng = np.random.default_rng(0)
patterns = rng.choice([-1, 1], (max(PATTERN_COUNTS), BIT_COUNT))
flip_signs = rng.permuted(np.tile(np.where(np.arange(BIT_COUNT) < 6, -1, 1), (64, 1)), axis=1)

figure, ax = plt.subplots(figsize=(7.5, 4), layout="constrained")
print(f"{'patterns':<22}", *(f"{count:>5}" for count in PATTERN_COUNTS))
for name, options in rules.items():
    rates = []
    for count in PATTERN_COUNTS:
        memory = ctrnn.store(patterns[:count], damage="flip:0.1", **options)
        expected = patterns[np.arange(len(flip_signs)) % count]
        rates.append((memory.recall(expected * flip_signs).patterns == expected).all(axis=1).mean())
    print(f"{name:<22}", *(f"{rate:>5.0%}" for rate in rates))
    ax.plot(
        np.divide(PATTERN_COUNTS, BIT_COUNT),
        np.multiply(rates, 100),
        "x--" if name == "rbp" else "o-",
        label=name,
    )

ax.set(xlabel="load (patterns per bit)", ylabel="exact recall rate (%)")
figure.legend(loc="outside right upper", frameon=False)
Path("output").mkdir(exist_ok=True)
figure.savefig("output/capacity.png", dpi=150)
print("Wrote output/capacity.png")
