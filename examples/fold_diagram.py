"""One self-exciting neuron is bistable between two folds. Just past one, its ghost slows the state down."""

from pathlib import Path

import ctrnn


def build_neuron(bias):
    return ctrnn.Network([[6.0]], bias=bias, activation="logistic")


diagram = ctrnn.continuation(build_neuron, (-4.5, -1.5))
for point in diagram.points:
    print(f"A {point.kind} at a bias of {point.parameter:.10f}, where x = {point.x[0]:.6f}")
ghost = ctrnn.slow_points(build_neuron(-2.58), [0.1])
print(f"At a bias of -2.58 the speed falls to {ghost.speed[0]:.2g} at x = {ghost.x[0, 0]:.4f}")

Path("output").mkdir(exist_ok=True)
diagram.plot(name="bias").figure.savefig("output/fold_diagram.png", dpi=150)
print("Wrote output/fold_diagram.png")
