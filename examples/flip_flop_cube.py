"""A 3-bit flip-flop in 64 units: its 8 stable fixed points form a cube, with saddles on the edges."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np

import ctrnn


def step_flip_flop(x, u, embedding):
    """Each column of `embedding` is the direction of one bistable bit, which a pulse in u sets."""
    return x + 0.25 * (embedding @ jnp.tanh(2 * embedding.T @ x + u) - x)


rng = np.random.default_rng(0)
embedding = np.linalg.qr(rng.standard_normal((64, 3)))[0]
system = ctrnn.Map(step_flip_flop, 64, input_size=3, parameters=embedding, bounds=(-1, 1))

pulses = np.zeros((300, 25, 3))  # one pulse of 8 steps in every 25
pulses[np.arange(300), :8, rng.integers(0, 3, 300)] = rng.choice([-5, 5], (300, 1))
times = np.arange(7500)
trial = ctrnn.simulate(system, times, u=ctrnn.Signal(times, pulses.reshape(-1, 3)), x0=embedding.sum(axis=1))

fixed_points = ctrnn.equilibria(system, starts=trial.x[::50])
print(f"{len(fixed_points)} fixed points, of which {fixed_points.batch.stable.sum()} are stable")
Path("output").mkdir(exist_ok=True)
fixed_points.plot(trajectories=trial, dimensions=3).figure.savefig("output/flip_flop_cube.png", dpi=150)
print("Wrote output/flip_flop_cube.png")
