"""Static against total derivatives of a(t) = iw p(t) + lw a(t−1), as each weight goes from 0.5 to 0.6.

The static derivative holds the fed-back output constant, so it omits the effect on later steps.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import discrete
from ctrnn.presentation import figures

WEIGHTS = {"iw": ("p", "out"), "lw": ("out", "out")}
net = discrete.iir(weights=dict.fromkeys(WEIGHTS.values(), 0.5))
p = np.repeat([1.0, -1.0, 1.0], 8)
baseline = discrete.simulate(net, p).outputs
jacobians = {"static": discrete.jacobian(net, p, method="static"), "total": discrete.jacobian(net, p)}

figure, axes = plt.subplots(2, 2, figsize=(10, 6), sharex=True, sharey="row", layout="constrained")
for (top, bottom), (name, key) in zip(axes.T, WEIGHTS.items(), strict=True):
    perturbed = discrete.simulate(net.replace(weights={key: 0.6}), p).outputs
    figures.apply_style(top).plot(baseline, "o-", markersize=3, color=figures.GREY, label="0.5")
    top.plot(perturbed, "o-", markersize=3, color=figures.TEXT_COLOUR, label="0.6")
    figures.apply_style(bottom).plot(
        (perturbed - baseline) / 0.1, "o", color=figures.TEXT_COLOUR, ms=4, label="change / 0.1"
    )
    for method, jacobian in jacobians.items():
        derivative = jacobian.weights[key].ravel()
        bottom.plot(derivative, label=method)
        error = abs(baseline + 0.1 * derivative - perturbed).max()
        print(f"{name}: the {method} derivative predicts the change with an error of {error:.3f}")
    figures.set_labels(top, y="a(t)", title=f"The response as {name} goes from 0.5 to 0.6")
    figures.set_labels(bottom, "step t", f"da(t) / d{name}")
for ax in axes[:, 1]:
    figures.add_legend(ax, outside=True)

Path("output").mkdir(exist_ok=True)
figures.save_figure(figure, "output/static_and_total.png")
print("Wrote output/static_and_total.png")
