"""Fit the physical constants of two cascaded water tanks: python cascaded_tanks.py [FILE.csv]

The file is the benchmark of Schoukens, Mattsson, Wigren and Noël (2016), with the columns uEst, uVal, yEst
and yVal, sampled every 4 s. Without a file, the example simulates a record.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import ctrnn

INITIAL_COUNT = 50  # test samples that set the initial state, and are not scored


def compute_velocity(levels, u, p):
    """Torricelli's law with a linear correction. Part of the upper tank's overflow reaches the lower one."""
    roots = jnp.sqrt(jax.nn.softplus(10 * levels) / 10 + 1e-6)
    overflow = 0.03 * jax.nn.softplus(10 * (levels - jnp.array([10, p["rim"]])))
    drain = p["drain"] * roots + p["linear"] * levels
    inflow = jnp.array([p["pump"] * u[0], p["area ratio"] * (drain[0] + p["spill"] * overflow[0])])
    return inflow - drain - overflow


guess = {"pump": 0.04, "drain": np.full(2, 0.05), "linear": np.zeros(2), "area ratio": 1.0}
guess |= {"spill": 0.5, "rim": 10.0, "offset": 0.0}
tanks = ctrnn.VectorField(
    compute_velocity, 2, input_size=1, parameters=guess, output=lambda x, u, p: x[1] + p["offset"]
)
if len(sys.argv) > 1:
    u, u_test, y, y_test = np.loadtxt(sys.argv[1], delimiter=",", skiprows=1, usecols=range(4), unpack=True)
    times = 4.0 * np.arange(len(u))
else:
    generator, times = np.random.default_rng(0), 4.0 * np.arange(512)
    u, u_test = inputs = generator.uniform(1, 5.5, (2, 16)).repeat(32, axis=1)
    plant = tanks.replace(parameters=guess | {"pump": 0.05, "drain": np.array([0.06, 0.07]), "spill": 0.7})
    levels = ctrnn.simulate(plant, times, x0=[6, 4], u=ctrnn.Signal(times, inputs[..., None])).output[..., 0]
    y, y_test = levels + generator.normal(0, 0.05, levels.shape)

options = {"times": times, "tol": 1e-6, "epochs": 40}
training = ctrnn.train(tanks, u, y, x0=y[0], learn=[..., "x0"], **options)
initial_targets = np.where(np.arange(len(times)) < INITIAL_COUNT, y_test, np.nan)
x0 = ctrnn.train(training.network, u_test, initial_targets, x0=training.x0, learn="x0", **options).x0
run = ctrnn.simulate(training.network, times, x0=x0, u=ctrnn.Signal(times, u_test))
error = np.sqrt(np.mean((run.output[:, 0] - y_test)[INITIAL_COUNT:] ** 2))
print(training)
for name, value in training.network.parameters.items():
    print(f"{name:>10}: {np.round(value, 4)}")
print(f"RMS error: {np.sqrt(2 * training.loss):.3f} V in training, {error:.3f} V on the test record")

figure, axes = plt.subplots(2, figsize=(9, 6), sharex=True, layout="constrained")
axes[0].plot(times, y_test, color="0.7", linewidth=3, label="measured")
axes[0].plot(times, run.output, label="model")
axes[0].set(ylabel="lower level (V)", title=f"Free run on the test record: RMS error {error:.3f} V")
axes[1].plot(times, u_test, color="0.5", label="pump voltage")
axes[1].plot(times, run.x[:, 0], color="C1", label="upper level, not measured")
axes[1].set(xlabel="time (s)", ylabel="V")
figure.legend(loc="outside lower center", ncols=4, frameon=False)
Path("output").mkdir(exist_ok=True)
figure.savefig("output/cascaded_tanks.png", dpi=130)
print("Wrote output/cascaded_tanks.png")
