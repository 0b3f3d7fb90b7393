"""Identify a magnetic levitation rig from a noisy log, and test the model on a second log.

A magnet floats above a coil: h'' = -g + 5 i² / h - 4 h', with the height h in cm and the current i in A.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.integrate import odeint

import discrete

SAMPLE_TIME = 0.05


def simulate_experiment(seed, rows=1500):
    random = np.random.default_rng(seed)
    current = np.repeat(random.uniform(0.5, 4, rows), random.integers(5, 60, rows))[:rows]
    states = [(2.0, 0.0)]
    for amperes in current[:-1]:
        states.append(odeint(compute_derivative, states[-1], [0, SAMPLE_TIME], (amperes,))[-1])
    height = np.array(states)[:, 0] + 0.02 * random.normal(size=rows)
    return pd.DataFrame({"time": SAMPLE_TIME * np.arange(rows), "current": current, "height": height})


def compute_derivative(state, _, amperes):
    height, velocity = state
    return velocity, -9.8 + 5 * amperes**2 / height - 4 * velocity


train, test = simulate_experiment(0), simulate_experiment(1)
model = discrete.fit(train.current, train.height)
report = discrete.assess(model, test.current, test.height)
print(report)

output_directory = Path("output")
output_directory.mkdir(exist_ok=True)
report.save(output_directory / "maglev.html")
discrete.save(model, output_directory / "maglev.npz")
discrete.export(model, output_directory / "maglev_model.py")
train.to_csv(output_directory / "maglev_train.csv", index=False)
test.to_csv(output_directory / "maglev_test.csv", index=False)
print(f"Wrote the report, the model and both logs to {output_directory}/")
