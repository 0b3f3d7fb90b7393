"""Compare the ODE solvers on a nonstiff network, a stiff network and the van der Pol oscillator."""

from pathlib import Path

import numpy as np

import ctrnn


def van_der_pol(x, u, mu):
    return [x[1], mu * (1 - x[0] ** 2) * x[1] - x[0]]


output_directory = Path("output")
output_directory.mkdir(exist_ok=True)

net = ctrnn.Network.random(12, gain=0.9, seed=1)
network_options = {"times": np.linspace(0, 10, 51), "u": np.random.default_rng(0).standard_normal(12)}
cases = {
    "nonstiff": (net, network_options),
    "stiff": (net.replace(tau=np.geomspace(1e-4, 1, 12)), network_options),
    "van-der-pol": (
        ctrnn.VectorField(van_der_pol, 2, parameters=100.0),
        {"times": np.linspace(0, 200, 51), "x0": [2, 0]},
    ),
}

for name, (system, options) in cases.items():
    report = ctrnn.compare_solvers(system, **options)
    report.save(output_directory / f"solvers-{name}.html")
    print(f"\n{name}\n\n{report}")
