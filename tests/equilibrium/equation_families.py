"""Seeded families of vector fields and maps, and their references: LSODA, or plain iteration for a map.

Each model is written once for NumPy and JAX, in units in which states and time constants are about 1. The
reference runs in those units. The product gets the model in units of state and time from 1e-6 to 1e6.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

import ctrnn
from ctrnn import Status
from tests.equilibrium import differential
from tests.equilibrium.differential import Reference
from tests.equilibrium.families import (
    START_COUNT,
    build_inhibition_stabilized,
    build_winner_take_all,
    draw_log_uniform,
    generate_case,
)

UNITS = (1e-6, 3e-3, 1.0, 700.0, 1e6)


def compute_sigmoid(xp, drive):
    return (1 + xp.tanh(drive / 2)) / 2


def evaluate_wilson_cowan(xp, x, p):
    """With the refractory factor, and a gain shifted to pass through zero (Wilson and Cowan, 1972)."""
    gain = compute_sigmoid(xp, p["weights"] @ x + p["bias"] - p["threshold"])
    return ((1 - x) * (gain - 1 / (1 + xp.exp(p["threshold"]))) - x) / p["tau"]


def draw_wilson_cowan(rng):
    parameters = {
        "weights": rng.uniform([[12, -16], [4, -8]], [[30, -4], [30, 0]]),
        "bias": rng.choice([0, 1]) * rng.uniform(0, 2, 2),
        "threshold": rng.uniform([3, 4], [6, 8]),
        "tau": np.array([draw_log_uniform(rng, 0.1, 1), 1]),
    }
    return parameters, 0.5 * rng.random((START_COUNT, 2))


def evaluate_wong_wang(xp, x, p):
    """The reduced decision circuit (Wong and Wang, 2006), with time in units of its 100 ms."""
    drive = 270 * (p["weights"] @ x + p["current"]) - 108
    return 0.0641 * (1 - x) * drive / -xp.expm1(-0.154 * drive) - x


def draw_wong_wang(rng):
    excitation, coherence = rng.uniform(0.24, 0.28), rng.uniform(-0.2, 0.2)
    stimulus = 5.2e-4 * rng.choice([0, rng.uniform(0, 70)]) * (1 + coherence * np.array([1, -1]))
    weights = np.array([[excitation, -0.0497], [-0.0497, excitation]])
    return {"weights": weights, "current": 0.3255 + stimulus}, 0.7 * rng.random((START_COUNT, 2))


def evaluate_mixed_gains(xp, x, p):
    """Two excitatory populations with a Naka-Rushton gain, and a threshold-linear inhibitory one."""
    drive = xp.maximum(p["weights"] @ x + p["bias"], 0)
    return (xp.where(np.arange(3) < 2, drive**2 / (1 + drive**2), drive) - x) / p["tau"]


def draw_mixed_gains(rng):
    weights = rng.uniform([[2, 0, -3], [0, 2, -3], [0.3, 0.3, -1]], [[5, 0.5, -1], [0.5, 5, -1], [2, 2, 0]])
    tau = np.array([1, rng.uniform(0.5, 1), draw_log_uniform(rng, 0.05, 1)])
    return {"weights": weights, "bias": rng.uniform(-0.3, 0.6, 3), "tau": tau}, rng.random((START_COUNT, 3))


def evaluate_normalization(xp, x, p):
    """Three self-exciting units that are divided by the activity of a pool (Carandini and Heeger, 2012)."""
    drive = (p["gain"] * x[:3] + p["bias"]) ** 2
    return (
        xp.concatenate([drive / (p["offset"] + x[3] ** 2), p["pool"] * x[:3].sum(keepdims=True)]) - x
    ) / p["tau"]


def draw_normalization(rng):
    parameters = {
        "gain": rng.uniform(1, 3, 3),
        "bias": draw_log_uniform(rng, 0.01, 0.3, 3),
        "offset": rng.uniform(0.3, 1),
        "pool": rng.uniform(1.5, 3),
        "tau": np.array([1, 1, 1, draw_log_uniform(rng, 0.1, 1)]),
    }
    return parameters, rng.random((START_COUNT, 4))


def evaluate_relu(xp, x, p):
    return (xp.maximum(p["weights"] @ x + p["bias"], 0) - x) / p["tau"]


def draw_relu(rng):
    circuit = rng.choice([build_winner_take_all, build_inhibition_stabilized])(rng, 3)
    tau = draw_log_uniform(rng, 0.3, 1, 3) if circuit.tau is None else circuit.tau / circuit.tau.max()
    parameters = {"weights": circuit.weights, "bias": circuit.bias / circuit.amplitude, "tau": tau}
    return parameters, rng.random((START_COUNT, 3))


def evaluate_gru(xp, x, p):
    reset, update = compute_sigmoid(xp, p["weights"][:2] @ x + p["bias"][:2])
    return update * x + (1 - update) * xp.tanh(reset * (p["weights"][2] @ x) + p["bias"][2])


def draw_gated_weights(rng, gate_count, size):
    weights = draw_log_uniform(rng, 1, 6) * rng.standard_normal((gate_count, size, size)) / size**0.5
    weights[-1] += rng.choice([0, 3]) * np.eye(size)
    return {"weights": weights, "bias": rng.uniform(0, 1.5) * rng.standard_normal((gate_count, size))}


def draw_gru(rng):
    return draw_gated_weights(rng, 3, 4), rng.uniform(-1, 1, (START_COUNT, 4))


def evaluate_lstm(xp, x, p):
    drives = p["weights"] @ x[:3] + p["bias"]
    input_gate, forget_gate, output_gate = compute_sigmoid(xp, drives[:3])
    cell = forget_gate * x[3:] + input_gate * xp.tanh(drives[3])
    return xp.concatenate([output_gate * xp.tanh(cell), cell])


def draw_lstm(rng):
    return draw_gated_weights(rng, 4, 3), rng.uniform(-1, 1, (START_COUNT, 6))


def evaluate_euler_map(xp, x, p):
    return x + p["step"] * (xp.tanh(p["weights"] @ x + p["bias"]) - x)


def draw_euler_map(rng):
    """A tanh network of `families`, with a step from 0.01 of its shortest tau to beyond Euler's limit."""
    net = None
    while net is None or net.activation != "tanh":
        family = rng.choice(["Wilson-Cowan", "Hopfield", "ring", "near fold", "non-normal"])
        net = generate_case(family, 3, rng.integers(10**6))[0]
    step = draw_log_uniform(rng, 0.01, 1.5) * net.tau.min() / net.tau
    return {"weights": net.weights, "bias": net.bias, "step": step}, rng.uniform(-1, 1, (START_COUNT, 3))


@dataclasses.dataclass(frozen=True)
class Family:
    evaluate: Callable
    draw: Callable
    is_map: bool = False

    def __call__(self, x, u, p):
        """The model in the units that the parameters give."""
        value = p["state_unit"] * self.evaluate(jnp, x / p["state_unit"], p)
        return value if self.is_map else value / p["time_unit"]


EQUATION_FAMILIES = {
    "refractory Wilson-Cowan": Family(evaluate_wilson_cowan, draw_wilson_cowan),
    "Wong-Wang": Family(evaluate_wong_wang, draw_wong_wang),
    "mixed gains": Family(evaluate_mixed_gains, draw_mixed_gains),
    "divisive normalisation": Family(evaluate_normalization, draw_normalization),
    "relu field": Family(evaluate_relu, draw_relu),
    "GRU": Family(evaluate_gru, draw_gru, is_map=True),
    "LSTM": Family(evaluate_lstm, draw_lstm, is_map=True),
    "Euler map": Family(evaluate_euler_map, draw_euler_map, is_map=True),
}


@dataclasses.dataclass
class EquationCase:
    family: Family
    parameters: dict
    starts: np.ndarray
    state_unit: float
    time_unit: float
    has_bounds: bool

    @functools.cached_property
    def system(self):
        options = {
            "parameters": self.parameters | {"state_unit": self.state_unit, "time_unit": self.time_unit},
            "bounds": (self.state_unit * np.floor(self.starts.min()), self.state_unit)
            if self.has_bounds
            else None,
        }
        if self.family.is_map:
            return ctrnn.Map(self.family, self.starts.shape[1], dt=self.time_unit, **options)
        return ctrnn.VectorField(self.family, self.starts.shape[1], **options)

    def relax(self, starts):
        """Return the product's statuses and states, in the units of the reference."""
        result = ctrnn.relax(self.system, x0=self.state_unit * starts, throw=False)
        return result.status, result.x / self.state_unit

    def compute_reference(self, start, horizon=differential.SHORT_HORIZON, rtol=differential.RTOL):
        def evaluate(x, _=0):
            return self.family.evaluate(np, x, self.parameters)

        def differentiate(x, _=0):
            return (
                np.transpose([evaluate(x + step) - evaluate(x - step) for step in 1e-7 * np.eye(len(x))])
                / 2e-7
            )

        if self.family.is_map:
            return iterate_reference(evaluate, differentiate, start, 10 * horizon)
        return differential.integrate_velocity(
            evaluate, differentiate, np.ones(len(start)), start, horizon, rtol
        )

    def grade_answer(self, start, status, x):
        def is_same(status, x, reference):
            is_close = np.allclose(x, reference.x, rtol=1e-6, atol=1e-6)
            return status == reference.status and (status != Status.STABLE or is_close)

        def compute_variants(horizon):
            noise = 1 + 1e-9 * np.random.default_rng(0).standard_normal((3, len(start)))
            return (
                self.compute_reference(start * factor, horizon, differential.RTOL / 100) for factor in noise
            )

        reference = functools.partial(self.compute_reference, start)
        return differential.grade_against_reference(status, x, reference, compute_variants, is_same)

    def grade_starts(self, starts):
        return [self.grade_answer(*case) for case in zip(starts, *self.relax(starts), strict=True)]

    def find_boundary_starts(self):
        return differential.bisect_starts(self.relax, self.starts, 1.0)


def iterate_reference(evaluate, differentiate, x, step_count):
    """Iterate until the state is stationary, or for `step_count` steps, which counts as OSCILLATING."""
    scale = np.ones(len(x))
    for _ in range(step_count // 20):
        for _ in range(20):
            previous, x = x, evaluate(x)
        if not abs(x).max() < 1e15:
            return Reference(Status.DIVERGED, x, scale)
        if (change := abs(x - previous).max()) < 1e-8:
            jacobian = differentiate(x)
            correction = np.linalg.lstsq(np.eye(len(x)) - jacobian, evaluate(x) - x)[0]
            margin = 1 - abs(np.linalg.eigvals(jacobian)).max()
            if margin > 1e-6 and abs(correction).max() < 1e-6:
                return Reference(Status.STABLE, x + correction, scale)
            if change == 0:
                return Reference(Status.UNSTABLE if margin < -1e-6 else Status.MARGINAL, x, scale)
    return Reference(Status.OSCILLATING, x, scale)


def generate_equation_case(name, seed, has_bounds=False):
    """Return a model of a family with START_COUNT starts, of which the first is the origin."""
    rng = np.random.default_rng([list(EQUATION_FAMILIES).index(name), seed])
    parameters, starts = EQUATION_FAMILIES[name].draw(rng)
    starts[0] = 0
    return EquationCase(EQUATION_FAMILIES[name], parameters, starts, *rng.choice(UNITS, 2), has_bounds)
