"""Euler's method becomes unstable at exactly the step size that `stability` predicts.

A linear network has one equilibrium, and it is stable. Euler's method converges to it with a step
just below `max_euler_step`, and diverges with a step just above.
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import ctrnn
from ctrnn.presentation import figures

net = ctrnn.Network.random(6, gain=0.7, tau=np.geomspace(0.05, 1, 6), activation="linear")
u = np.ones(6)
equilibrium = ctrnn.relax(net, u=u).x
limit = ctrnn.stability(net, equilibrium, u=u).max_euler_step
print(f"stability predicts that Euler's method fails above a step of {limit:.4f}")

figure = Figure(figsize=(7, 4), layout="constrained")
ax = figures.apply_style(figure.add_subplot())
for fraction in (0.5, 0.99, 1.0, 1.01, 1.05):
    times = np.arange(0, 25, fraction * limit)
    trajectory = ctrnn.simulate(net, times, u=u, solver="euler", dt=fraction * limit)
    distance = np.linalg.norm(trajectory.x - equilibrium, axis=1)
    ax.semilogy(times, distance, label=f"{fraction:.2f} × the limit")
    print(f"{fraction:.2f} × the limit: the distance changes from {distance[0]:.2g} to {distance[-1]:.2g}")

figures.set_labels(
    ax, "time", "distance from the equilibrium", f"Euler's method around its limit of {limit:.4f}"
)
figures.add_legend(ax, outside=True)
Path("output").mkdir(exist_ok=True)
figures.save_figure(figure, "output/euler-blow-up.png")
