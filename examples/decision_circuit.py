"""Two vector fields: Wong and Wang's decision circuit, and Wilson and Cowan's oscillator."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import ctrnn


def compute_decision_field(gating, stimulus, parameters):
    """Wong and Wang (2006), with time in seconds and the stimulus in Hz."""
    current = 0.2609 * gating - 0.0497 * gating[::-1] + 0.3255 + 5.2e-4 * stimulus
    excess = 270 * current - 108
    return -gating / 0.1 + (1 - gating) * 0.641 * excess / -jnp.expm1(-0.154 * excess)


def compute_wilson_cowan_field(rates, u, parameters):
    """Wilson and Cowan (1972), with the refractory factor."""
    slopes, thresholds = np.array([1.3, 2.0]), np.array([4.0, 3.7])
    drive = np.array([[16, -12], [15, -3]]) @ rates + np.array([1.25, 0])
    offset = jax.nn.sigmoid(-slopes * thresholds)
    return -rates + (1 - offset - rates) * (jax.nn.sigmoid(slopes * (drive - thresholds)) - offset)


circuit = ctrnn.VectorField(compute_decision_field, 2, input_size=2, bounds=(0, 1))
report = ctrnn.analyze(circuit)
print(report)
print("With a stimulus of 30 Hz:", *ctrnn.equilibria(circuit, u=[30, 30]).batch.kind)
print("Wilson-Cowan:", ctrnn.attractor(ctrnn.VectorField(compute_wilson_cowan_field, 2, bounds=(0, 0.5))))
Path("output").mkdir(exist_ok=True)
report.save("output/decision_circuit.html")
print("Wrote output/decision_circuit.html")
