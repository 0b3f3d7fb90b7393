"""Online learning tracks the plant y(t) = pole · y(t−1) + gain · p(t), whose pole jumps and gain drifts."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import discrete
from ctrnn.presentation import figures

STEPS, BLOCK_LENGTH = 3000, 10
p, noise = np.random.default_rng(0).standard_normal((2, STEPS))
pole, gain = np.repeat([0.7, -0.4, 0.3], STEPS // 3), np.linspace(0.5, 1.2, STEPS)
y = np.zeros(STEPS)
for t in range(STEPS):
    y[t] = pole[t] * y[t - 1] + gain[t] * p[t]
y += 0.05 * noise

# Blocks are used only to record the weights: a single call gives the same result.
net, state, weights, errors = discrete.iir(weights={("p", "out"): 0.1, ("out", "out"): 0}), None, [], []
for block in np.split(np.arange(STEPS), STEPS // BLOCK_LENGTH):
    result = discrete.adapt(net, p[block], y[block], rate=0.01, state=state)
    net, state = result.network, result.state
    weights.append([net.weights["out", "out"].item(), net.weights["p", "out"].item()])
    errors.extend(result.errors)
print(
    f"RMS error over the last 500 steps: {np.sqrt(np.mean(np.square(errors[-500:]))):.3f}; the noise is 0.05"
)

figure, (top, bottom) = plt.subplots(
    2, figsize=(8, 5.5), sharex=True, height_ratios=[2, 1], layout="constrained"
)
figures.apply_style(top).plot(
    np.arange(BLOCK_LENGTH, STEPS + 1, BLOCK_LENGTH), weights, label=["learned pole", "learned gain"]
)
top.plot(np.c_[pole, gain], "--", color=figures.TEXT_COLOUR, linewidth=1, label=["true values", None])
figures.add_legend(
    figures.set_labels(top, y="weight", title="Online learning tracks a changing plant"), outside=True
)
figures.apply_style(bottom).plot(errors, color=figures.GREY, linewidth=0.6)
figures.set_labels(bottom, "step", "target − output")

Path("output").mkdir(exist_ok=True)
figures.save_figure(figure, "output/online_tracking.png")
print("Wrote output/online_tracking.png")
