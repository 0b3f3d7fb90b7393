"""Complete grey-level images from their upper halves."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import ctrnn

images = load_digits().images[:60]  # 17 grey levels
cues = images.copy()
cues[:, 4:] = np.nan  # unknown

memory = ctrnn.store(images, damage="occlude:0.5")
recall = memory.recall(cues)
print(
    f"{(recall.patterns == images).all(axis=(1, 2)).sum()} of {len(images)} were recalled exactly. {recall}"
)

Path("output").mkdir(exist_ok=True)
recall.plot().figure.savefig("output/grey_completion.png", dpi=150)
print("Wrote output/grey_completion.png")
