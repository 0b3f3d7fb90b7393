"""Train a network under Dale's law to integrate the cued one of two inputs, and find its line attractors."""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import ctrnn

generator, times, size = np.random.default_rng(0), 0.25 * np.arange(60), 40
signs = np.where(np.arange(size) < 0.8 * size, 1, -1)


def draw_trials(count=32):
    """Return two noisy inputs and a cue, and the integral of the cued input, whose sign is the decision."""
    evidence = generator.uniform(-0.5, 0.5, (count, 1, 2)) + generator.normal(0, 0.7, (count, len(times), 2))
    cue = np.eye(2)[np.arange(count) % 2, None].repeat(len(times), axis=1)
    relevant = (evidence * cue).sum(axis=2)
    return np.concatenate([evidence, cue], axis=2), (relevant.cumsum(axis=1) - relevant) / 30


start = ctrnn.Network(
    abs(generator.normal(0, 0.4 * size**-0.5, (size, size))) * np.where(signs > 0, 1, -4),  # balanced
    activation="softplus",
    input_weights=generator.normal(0, 0.5, (size, 4)),
    readout=generator.normal(0, 0.02, (1, size)),
)
batches = (draw_trials() for _ in itertools.count())
training = ctrnn.train(start, times=times, batches=batches, signs=signs, noise=0.01, epochs=700)
net, (u, y) = training.network, draw_trials(128)
run = ctrnn.simulate(net, times, u=ctrnn.Signal(times, u))
print(training)
print(f"Correct decisions on new trials: {np.mean(run.output[:, -1, 0] * y[:, -1] > 0):.0%}")

figure, axes = plt.subplots(1, 3, figsize=(12.5, 4), layout="constrained")
limit = np.quantile(abs(net.weights), 0.99)
figure.colorbar(axes[0].imshow(net.weights, cmap="RdBu_r", vmin=-limit, vmax=limit), shrink=0.8)
axes[0].set(xlabel="from unit", ylabel="to unit", title="Weights under Dale's law")
cue_axis = run.x[::2, -1].mean(axis=0) - run.x[1::2, -1].mean(axis=0)
basis = np.column_stack([net.readout[0], cue_axis / np.linalg.norm(cue_axis)])
for cue, color in enumerate(["C0", "C1"]):
    states = run.x[cue::2]
    points = ctrnn.slow_points(net, states[:, -1], u=np.eye(4)[2 + cue], slow_enough=0.02)
    rates = np.array([stability.jacobian_eigenvalues[:2].real for stability in points.stability])
    print(f"Cue {cue + 1}: median of the two slowest rates {np.median(rates, axis=0).round(3)}")
    for trial in states[:10]:
        axes[1].plot(*(trial[16:] @ basis).T, color=color, alpha=0.25, linewidth=0.7)
    axes[1].plot(*(points.x @ basis).T, "o", color=color, markersize=4, label=f"cue {cue + 1}")
    axes[2].plot(points.x @ net.readout[0], rates, "o", color=color, markersize=3)
axes[1].set(xlabel="output", ylabel="cue axis", title="Slow points and trials")
axes[1].legend(frameon=False)
axes[2].axhline(0, color="grey", linewidth=0.7)
axes[2].set(xlabel="output", ylabel="real part", title="The two slowest eigenvalues")
Path("output").mkdir(exist_ok=True)
figure.savefig("output/context_decision.png", dpi=130)
print("Wrote output/context_decision.png")
