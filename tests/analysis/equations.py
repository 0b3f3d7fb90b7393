"""Vector fields and maps whose behaviour is known from the literature or by construction."""

import jax.numpy as jnp
import numpy as np

import ctrnn


def compute_decision_field(x, u, parameters):
    """The reduced decision circuit of Wong and Wang (2006), in seconds. u is the stimulus in Hz."""
    current = 0.2609 * x - 0.0497 * x[::-1] + 0.3255 + 5.2e-4 * u
    excess = 270 * current - 108
    return -x / 0.1 + (1 - x) * 0.641 * excess / -jnp.expm1(-0.154 * excess)


def build_decision_circuit():
    return ctrnn.VectorField(compute_decision_field, 2, input_size=2, bounds=(0, 1))


def compute_wilson_cowan_field(x, u, parameters, xp=jnp):
    """The oscillating populations of Wilson and Cowan (1972), with their refractory factor."""
    slopes, thresholds = np.array([1.3, 2.0]), np.array([4.0, 3.7])
    drive = np.array([[16, -12], [15, -3]]) @ x + np.array([1, 0]) * parameters["drive"]
    offset = 1 / (1 + np.exp(slopes * thresholds))
    return -x + (1 - offset - x) * (1 / (1 + xp.exp(-slopes * (drive - thresholds))) - offset)


def build_wilson_cowan():
    return ctrnn.VectorField(compute_wilson_cowan_field, 2, parameters={"drive": 1.25}, bounds=(0, 0.5))


def compute_lorenz_field(x, u, parameters):
    return [10 * (x[1] - x[0]), x[0] * (parameters["rho"] - x[2]) - x[1], x[0] * x[1] - 8 / 3 * x[2]]


def build_lorenz(bounds=([-20, -25, 0], [20, 25, 50])):
    return ctrnn.VectorField(compute_lorenz_field, 3, parameters={"rho": 28.0}, bounds=bounds)


def compute_henon_step(x, u, parameters):
    return [1 - parameters["a"] * x[0] ** 2 + x[1], 0.3 * x[0]]


def build_henon(a=1.4, dt=1.0):
    return ctrnn.Map(compute_henon_step, 2, dt=dt, parameters={"a": a}, bounds=([-1.5, -0.5], [1.5, 0.5]))


def compute_flip_flop_step(x, u, embedding):
    return embedding @ jnp.tanh(2 * embedding.T @ x + u)


def build_flip_flop(size=64):
    """Three bistable bits along orthonormal directions: 8 stable points, and 19 saddles between them."""
    embedding = np.linalg.qr(np.random.default_rng(0).standard_normal((size, 3)))[0]
    return ctrnn.Map(compute_flip_flop_step, size, input_size=3, parameters=embedding, bounds=(-1, 1))
