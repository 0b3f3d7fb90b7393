"""Store 50 handwritten digits by recurrent backpropagation, and recall them from corrupted cues."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import ListedColormap
from sklearn.datasets import load_digits

import ctrnn

digits = (load_digits().images[:50] >= 8).astype(int)

# With fewer hidden units than digits, no unit can represent a single digit, so training is needed.
memory = ctrnn.store(digits, hidden=40, damage="flip:0.1")
print(memory)
print(f"Training changed the recall rate from {memory.training.before:.1%} to {memory.training.after:.1%}.")

rng = np.random.default_rng(0)
expected = digits[np.arange(1000) % 50]
flip_mask = rng.permuted(np.tile(np.arange(64) < 6, (1000, 1)), axis=1).reshape(expected.shape)
cues = expected ^ flip_mask

recall = memory.recall(cues)
is_exact = (recall.patterns == expected).all(axis=(1, 2))
print(f"Recalled exactly: {is_exact.mean():.1%} of {len(cues):,} new cues with 6 of 64 pixels flipped.")
for status in ctrnn.Status:
    print(f"  {status.name:<12}{np.count_nonzero(recall.status == status):>5}")

# Draw the first cues, the output during the transient, and the recalled patterns.
column_count = 14
u, x0 = memory.inputs(cues[:column_count])
transient = ctrnn.simulate(memory.network, [0, 5], u=u, x0=x0).output[:, -1].reshape(column_count, 8, 8)
rows = {
    "corrupted cue": (
        cues + 2 * flip_mask,
        ListedColormap(["#eef1f4", "#1f2933", "#fbd5b5", "#d55e00"]),
        0,
        3,
    ),
    "relaxing": (transient, "Blues", -1, 1),
    "recalled": (recall.patterns, ListedColormap(["#eef1f4", "#08457e"]), 0, 1),
}
figure, axes = plt.subplots(3, column_count, figsize=(10, 2.45), layout="constrained")
for row, (name, (images, colormap, low, high)) in zip(axes, rows.items(), strict=True):
    for ax, image in zip(row, images[:column_count], strict=True):
        ax.imshow(image, cmap=colormap, vmin=low, vmax=high)
        ax.set(xticks=[], yticks=[], frame_on=False)
    row[0].set_ylabel(name, rotation=0, ha="right", va="center", fontsize=11)
for ax, status, is_correct in zip(
    axes[-1], recall.status[:column_count], is_exact[:column_count], strict=True
):
    label = ctrnn.Status(status).name.lower() if is_correct else "incorrect"
    ax.set_xlabel(label, fontsize=8, color="#00785a" if is_correct else "#d55e00", labelpad=2)
figure.suptitle(
    f"Six pixels flipped (orange): {is_exact.mean():.1%} of 1,000 cues recalled exactly", fontsize=11
)
Path("output").mkdir(exist_ok=True)
figure.savefig("output/demo.png", dpi=160)
print("Wrote output/demo.png")
