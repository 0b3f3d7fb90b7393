"""Beer's three units are chaotic in the activation form. In the rate form the same numbers give a cycle."""

from pathlib import Path

import matplotlib.pyplot as plt

import ctrnn

net = ctrnn.Network(
    [[5.422, -0.018, 2.75], [-0.24, 4.59, 1.21], [0.535, -2.25, 3.885]],
    bias=[-4.108, -2.787, -1.114],
    tau=[1, 2.5, 1],
    activation="logistic",
)

figure, axes = plt.subplots(ncols=2, figsize=(10, 4.2), layout="constrained")
for form, ax in zip(["activation", "rate"], axes, strict=True):
    attractor = ctrnn.attractor(net.replace(form=form), [0, 0, 0])
    pairs = zip(attractor.lyapunov, attractor.uncertainty, strict=True)
    exponents = ", ".join(f"{value:.4f} ± {error:.4f}" for value, error in pairs)
    print(f"{form} form: {attractor.kind}, with Lyapunov exponents {exponents}")
    attractor.plot(ax).set_title(f"{attractor.kind} in the {form} form", loc="left")

Path("output").mkdir(exist_ok=True)
figure.savefig("output/chaos.png", dpi=150)
print("Wrote output/chaos.png")
