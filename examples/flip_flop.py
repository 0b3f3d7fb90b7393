"""Train a 3-bit flip-flop, and find its fixed points: 8 attractors at a cube's corners, and the saddles."""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import ctrnn

generator, times, size = np.random.default_rng(0), 0.25 * np.arange(96), 32


def draw_trials(count=32):
    """Return pulses on three channels, and the sign of each channel's last pulse."""
    onsets = generator.choice([-1, 0, 1], (count, len(times) // 6, 3), p=[0.08, 0.84, 0.08])
    onsets[:, 0] = generator.choice([-1, 1], (count, 3))
    last_onset = np.maximum.accumulate((onsets != 0) * np.arange(onsets.shape[1])[:, None], axis=1)
    u, y = onsets.repeat(6, axis=1), np.take_along_axis(onsets, last_onset, axis=1).repeat(6, axis=1)
    return u, np.where(u != 0, np.nan, y)  # no target during a pulse


start = ctrnn.Network.random(
    size, input_weights=generator.normal(size=(size, 3)), readout=generator.normal(0, 0.02, (3, size))
)
batches = (draw_trials() for _ in itertools.count())
training = ctrnn.train(start, times=times, batches=batches, epochs=500, weight_penalty=1e-5)
net, (u, y) = training.network, draw_trials()
run = ctrnn.simulate(net, times, u=ctrnn.Signal(times, u))
points = ctrnn.equilibria(net, starts=run.x[:, ::8].reshape(-1, size), effort=0.1)
directions = np.array([ctrnn.stability(net, x).unstable_directions for x in points.x])
print(training)
print(f"{len(points.x)} fixed points. By number of unstable directions: {np.bincount(directions).tolist()}")

figure = plt.figure(figsize=(11, 5), layout="constrained")
axes = figure.subplot_mosaic("AC;BC", per_subplot_kw={"C": {"projection": "3d"}})
training.plot(axes["A"]).set_title("Training")
for channel in range(3):
    axes["B"].fill_between(times, 3 * channel, 3 * channel + u[0, :, channel], step="post", color="0.8")
    axes["B"].plot(times, 3 * channel + run.output[0, :, channel])
axes["B"].set(
    xlabel="t", yticks=[0, 3, 6], yticklabels=["bit 1", "bit 2", "bit 3"], title="Pulses and outputs"
)
for output in run.output:
    axes["C"].plot(*output[6:].T, color="0.8", linewidth=0.5)
for count in np.unique(directions):
    outputs = points.x[directions == count] @ net.readout.T
    axes["C"].scatter(
        *outputs.T, s=45, depthshade=False, label=f"{len(outputs)} with {count} unstable directions"
    )
axes["C"].set(xlabel="bit 1", ylabel="bit 2", zlabel="bit 3", title=f"{len(points.x)} fixed points")
axes["C"].set(xticks=[-1, 0, 1], yticks=[-1, 0, 1], zticks=[-1, 0, 1])
figure.legend(*axes["C"].get_legend_handles_labels(), loc="outside lower right", ncols=2, frameon=False)
Path("output").mkdir(exist_ok=True)
figure.savefig("output/flip_flop.png", dpi=130)
print("Wrote output/flip_flop.png")
