"""Learn XOR by Almeida's classical algorithm, and plot x(t), v(t) and the eigenvalues of L."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import optax

import ctrnn

u = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]])
y = np.array([[-0.8], [0.8], [0.8], [-0.8]])

# Units 0 and 1 take the input, 2 to 4 are hidden, and 5 is the output.
start = ctrnn.Network.random(6, gain=0.5, seed=1, inputs=[0, 1], outputs=[5])
classical = {"optimizer": optax.sgd(0.1), "batch_size": 1, "shuffle": False, "min_margin": 0}
training = ctrnn.train(start, u, y, epochs=3000, target_loss=1e-4, **classical)
net, equilibria = training.network, ctrnn.relax(training.network, u=u)
print(training)
for pattern, output, status in zip(u, equilibria.output, equilibria.status, strict=True):
    print(f"{pattern[0]:+} xor {pattern[1]:+} -> {output[0]:+.3f}  {ctrnn.Status(status).name}")

# One pattern in detail. The adjoint network is driven by the error at the output.
times, x = np.linspace(0, 12, 200), equilibria.x[1]
forward = ctrnn.simulate(net, times, u=u[1])
backward = ctrnn.simulate(ctrnn.adjoint(net, x, u=u[1]), times, u=y[1] - equilibria.output[1], atol=1e-10)

figure, axes = plt.subplots(2, 2, figsize=(9, 6.5), layout="constrained")
training.plot(axes[0, 0]).set_title("Training")
for ax, run, name in [(axes[0, 1], forward, "x"), (axes[1, 0], backward, "v")]:
    ax.plot(times, run.x, label=["input 0", "input 1", "hidden", "hidden", "hidden", "output"])
    ax.set(xlabel="t", ylabel=f"{name}(t)", title=f"{name}(t) for the input (-1, +1)")
axes[0, 1].legend(frameon=False, fontsize=8, ncols=2)
for pattern, state, marker in zip(u, equilibria.x, "os^D", strict=True):
    values = ctrnn.stability(net, state, u=pattern).eigenvalues
    axes[1, 1].plot(
        values.real, values.imag, marker, fillstyle="none", label=f"u = {tuple(pattern.tolist())}"
    )
axes[1, 1].axvline(0, color="grey")
axes[1, 1].set(xlabel="real part (stable if positive)", ylabel="imaginary part", title="Eigenvalues of L")
figure.legend(*axes[1, 1].get_legend_handles_labels(), loc="outside lower right", ncols=4, fontsize=8)
Path("output").mkdir(exist_ok=True)
figure.savefig("output/xor.png", dpi=130)
print("Wrote output/xor.png")
