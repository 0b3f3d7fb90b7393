"""BPTT through Euler steps, with a target at the last step only, converges to Almeida's gradient."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import ctrnn
import discrete
from ctrnn.presentation import figures

net = ctrnn.Network.random(8, gain=0.8, seed=0)
u, y = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 8))
almeida = ctrnn.gradient(net, u, y, tol=1e-12)
stability = ctrnn.stability(net, almeida.relaxation.x, u=u)
print(f"Margin {stability.margin:.3f}; Euler steps are stable below dt = {stability.max_euler_step:.3f}")

figure, ax = plt.subplots(figsize=(7.5, 4), layout="constrained")
figures.apply_style(ax)
lengths = np.arange(4, 161, 4)
for fraction in (0.2, 0.5, 0.95, 1.05):
    lddn, errors = discrete.euler(net, fraction * stability.max_euler_step), []
    for steps in lengths:
        targets = np.full((steps, 8), np.nan)  # NaN targets are excluded from the loss
        targets[-1] = y
        bptt_gradient = discrete.gradient(lddn, np.tile(u, (steps, 1)), targets).weights["x", "f"][0]
        # Almeida's loss has a factor of one half, and the LDDN's has none.
        errors.append(np.linalg.norm(bptt_gradient / 2 - almeida.weights) / np.linalg.norm(almeida.weights))
    print(f"dt at {fraction:.0%} of the limit: relative error {errors[-1]:.1e} after {lengths[-1]} steps")
    ax.semilogy(lengths, errors, "o-", markersize=3, label=f"dt at {fraction:.0%} of the limit")
figures.set_labels(ax, "Euler steps", "relative error", "BPTT against Almeida's gradient")
figures.add_legend(ax, outside=True)

Path("output").mkdir(exist_ok=True)
figures.save_figure(figure, "output/bptt_to_almeida.png")
print("Wrote output/bptt_to_almeida.png")
