"""An FIR and an IIR filter on a square wave: a finite transient against an exponential one."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import discrete
from ctrnn.presentation import figures

p = np.tile(np.repeat([1.0, -1.0], 8), 2)
filters = {
    "FIR: a(t) = (p(t) + p(t−1) + p(t−2)) / 3": discrete.fir(2, weights={("p", "out"): 1 / 3}),
    "IIR: a(t) = 0.5 p(t) + 0.5 a(t−1)": discrete.iir(weights={("p", "out"): 0.5, ("out", "out"): 0.5}),
}

figure, rows = plt.subplots(2, 2, figsize=(10, 5.5), width_ratios=[1, 2], layout="constrained")
for (graph_ax, response_ax), (title, net) in zip(rows, filters.items(), strict=True):
    a = discrete.simulate(net, p).outputs
    print(f"{title}\n  {a[:8].round(3)}")
    net.plot(graph_ax)
    figures.apply_style(response_ax).step(
        np.arange(len(p)), p, where="mid", color=figures.GREY, label="input p"
    )
    response_ax.plot(a, "o-", markersize=4, label="output a")
    figures.add_legend(figures.set_labels(response_ax, "step t", title=title), outside=True)

Path("output").mkdir(exist_ok=True)
figures.save_figure(figure, "output/filters.png")
print("Wrote output/filters.png")
