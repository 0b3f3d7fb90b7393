"""Beer's two-unit oscillator: its limit cycle, and the Hopf point at which it appears."""

from pathlib import Path

import matplotlib.pyplot as plt

import ctrnn


def build_oscillator(self_weight):
    """The biases keep the one equilibrium at (0.5, 0.5)."""
    bias = [-(self_weight + 1) / 2, -(self_weight - 1) / 2]
    return ctrnn.Network([[self_weight, 1], [-1, self_weight]], bias=bias, activation="logistic")


net = build_oscillator(4.5)
cycle = ctrnn.attractor(net, [0.3, 0.5])
print(f"A {cycle.kind} of period {cycle.period:.6f}, with Floquet exponent {cycle.lyapunov[1]:.6f}")
for point in ctrnn.continuation(build_oscillator, (3, 5)).points:
    print(f"A {point.kind} point at a self-weight of {point.parameter:.8f}")

figure, (phase_axes, time_axes) = plt.subplots(ncols=2, figsize=(11, 4), layout="constrained")
ctrnn.analyze(net).plot(phase_axes)
time_axes.plot(cycle.times, cycle.orbit, label=["unit 0", "unit 1"])
time_axes.set(xlabel="time", ylabel="x")
time_axes.set_title("One period", loc="left", fontsize=11)
time_axes.legend(frameon=False)
Path("output").mkdir(exist_ok=True)
figure.savefig("output/oscillator.png", dpi=150)
print("Wrote output/oscillator.png")
