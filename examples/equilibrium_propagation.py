"""Equilibrium propagation, written with `relax`, converges to the adjoint gradient as its nudge shrinks.

A symmetric network relaxes freely, and then again with its outputs nudged towards the targets. The change
in the correlations of the rates, divided by the nudge, estimates the gradient.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import ctrnn

rng = np.random.default_rng(0)
draws = rng.standard_normal((10, 10)) / 10**0.5
net = ctrnn.Network(0.4 * (draws + draws.T), inputs=[0, 1, 2], outputs=[8, 9])
u, y = rng.standard_normal((16, 3)), rng.uniform(-0.5, 0.5, (16, 2))
free_state = ctrnn.relax(net, u=u, tol=1e-12).x
is_output = np.isin(np.arange(10), net.outputs)


def compute_correlations(nudge):
    """Return <x xᵀ> at equilibrium when nudge · (y - x) is added to the drive of the output units."""
    nudged = net.replace(weights=net.weights - nudge * np.diag(is_output), inputs=[0, 1, 2, 8, 9])
    x = ctrnn.relax(nudged, u=np.hstack([u, nudge * y]), x0=free_state, tol=1e-12).x
    return x.T @ x / len(x)


# W[i, j] and W[j, i] move together, so their gradients add.
exact = ctrnn.gradient(net, u, y, tol=1e-12).weights
exact = exact + exact.T
nudges = np.logspace(-0.5, -4, 8)
estimates = {
    "one nudge": [(compute_correlations(0) - compute_correlations(nudge)) / nudge for nudge in nudges],
    "two opposite nudges": [
        (compute_correlations(-nudge) - compute_correlations(nudge)) / (2 * nudge) for nudge in nudges
    ],
}

figure, ax = plt.subplots(figsize=(6, 4), layout="constrained")
for name, gradients in estimates.items():
    errors = np.linalg.norm(gradients - exact, axis=(1, 2)) / np.linalg.norm(exact)
    order = np.polyfit(np.log(nudges), np.log(errors), 1)[0]
    print(f"{name}: error {errors[0]:.1e} to {errors[-1]:.1e}, of order {order:.2f} in the nudge")
    ax.loglog(nudges, errors, "o-", label=f"{name}: order {order:.2f}")
ax.set(xlabel="nudge", ylabel="relative error", title="Equilibrium propagation against the adjoint gradient")
ax.legend(frameon=False)
Path("output").mkdir(exist_ok=True)
figure.savefig("output/equilibrium_propagation.png", dpi=130)
print("Wrote output/equilibrium_propagation.png")
