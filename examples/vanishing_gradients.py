"""Vanishing and exploding gradients: a linear network's rate is its spectral radius; tanh reduces it."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import discrete
from ctrnn.presentation import figures

random = np.random.default_rng(0)
p, feedback = random.standard_normal(100), random.standard_normal((40, 40))
feedback /= np.abs(np.linalg.eigvals(feedback)).max()

figure, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
for ax, activation in zip(axes, ["linear", "tanh"], strict=True):
    figures.apply_style(ax)
    for radius in (0.7, 1.0, 1.3, 3.0):
        net = discrete.elman(40, activation=activation, weights={("hidden", "hidden"): radius * feedback})
        flow = discrete.gradient_flow(net, p, steps=60)
        print(f"{activation:>6}, spectral radius {radius}: rate {flow.rate:.3f}")
        ax.semilogy(flow.norms, label=f"radius {radius}: rate {flow.rate:.2f}")
    ax.set_ylim(1e-13, 1e13)
    figures.add_legend(
        figures.set_labels(ax, "steps back, k", title=f"40 {activation} units"), loc="lower left"
    )
figures.set_labels(axes[0], y="norm of d state(T) / d state(T − k)")

Path("output").mkdir(exist_ok=True)
figures.save_figure(figure, "output/vanishing_gradients.png")
print("Wrote output/vanishing_gradients.png")
