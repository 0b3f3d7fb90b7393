"""The largest Lyapunov exponents of the Lorenz flow (0.906) and the Hénon map (0.419)."""

from pathlib import Path

import matplotlib.pyplot as plt

import ctrnn


def compute_lorenz_field(x, u, parameters):
    return [10 * (x[1] - x[0]), x[0] * (28 - x[2]) - x[1], x[0] * x[1] - 8 / 3 * x[2]]


def step_henon(x, u, parameters):
    return [1 - 1.4 * x[0] ** 2 + x[1], 0.3 * x[0]]


lorenz = ctrnn.attractor(ctrnn.VectorField(compute_lorenz_field, 3), [1, 1, 1])
henon = ctrnn.attractor(ctrnn.Map(step_henon, 2), [0, 0])
for name, result in ("Lorenz", lorenz), ("Hénon", henon):
    print(f"{name}: {result.kind}, largest exponent {result.lyapunov[0]:.3f} ± {result.uncertainty[0]:.3f}")

figure = plt.figure(figsize=(11, 4.6), layout="constrained")
lorenz.plot(figure.add_subplot(1, 2, 1, projection="3d"))
henon.plot(figure.add_subplot(1, 2, 2))
Path("output").mkdir(exist_ok=True)
figure.savefig("output/lorenz_henon.png", dpi=150)
print("Wrote output/lorenz_henon.png")
