"""Simulated plants of many kinds, on which the defaults of `discrete.fit` were developed.

Each key of `NOISE_LEVELS` takes a random generator and returns one experiment: inputs and noise-free outputs.
`generate_records` adds measurement noise to the training experiment, and draws a noise-free test experiment.
The other generators return logs with their disturbances.
"""

import math

import numpy as np
from scipy import signal


def generate_steps(rng, row_count, low, high, min_length, max_length):
    """Random levels, each held for a random time."""
    lengths = rng.integers(min_length, max_length + 1, row_count)
    return np.repeat(rng.uniform(low, high, row_count), lengths)[:row_count]


def generate_colored_noise(rng, row_count, cutoff):
    """Low-pass Gaussian noise of unit variance."""
    noise = signal.lfilter(*signal.butter(4, cutoff), rng.normal(size=row_count + 200))[200:]
    return noise / noise.std()


def _integrate(compute_derivatives, x, u, dt, substeps, clip_state=lambda x: x):
    """The state at the start of each sample, by the midpoint rule under a held input."""
    states, h = [], dt / substeps
    for value in u.tolist():
        states.append(x)
        for _ in range(substeps):
            middle = clip_state(
                [a + h / 2 * b for a, b in zip(x, compute_derivatives(x, value), strict=True)]
            )
            x = clip_state([a + h * b for a, b in zip(x, compute_derivatives(middle, value), strict=True)])
    return np.array(states)


def simulate_maglev(rng, row_count=2000):
    """A magnet levitated above a coil, with viscous friction."""
    u = generate_steps(rng, row_count, 0.5, 4.0, 5, 80)
    return u, _integrate(lambda x, i: (x[1], -9.8 + 5 * i * i / x[0] - 4 * x[1]), [2.0, 0.0], u, 0.05, 4)[
        :, 0
    ]


def simulate_reservoirs(rng, row_count=1000):
    """Two tanks in series that drain by Torricelli's law and can both overflow."""
    u = np.clip(1 + 0.45 * generate_colored_noise(rng, row_count, 0.025), 0, None)

    def compute_derivatives(x, flow):
        return 0.03 * (flow - x[0] ** 0.5), 0.025 * (x[0] ** 0.5 - x[1] ** 0.5)

    def clip_state(x):
        return [min(max(x[0], 0), 1.7), min(max(x[1], 0), 1.45)]

    return u, _integrate(compute_derivatives, [1.0, 0.8], u, 1.5, 1, clip_state)[:, 1]


def simulate_resonator(rng, row_count=6000):
    """A lightly damped mass on a hardening spring."""
    u = 0.25 * generate_colored_noise(rng, row_count, 0.4)
    return u, _integrate(
        lambda x, f: (x[1], f - 0.06 * x[1] - x[0] - 0.15 * x[0] ** 3), [0.0, 0.0], u, 0.5, 8
    )[:, 0]


def simulate_wiener_hammerstein(rng, row_count=20_000):
    """Sixth order: a one-sided soft limiter between two third-order filters."""
    u = generate_colored_noise(rng, row_count, 0.35)
    inner = signal.lfilter(*signal.cheby1(3, 1.0, 0.15), u)
    limited = inner - 0.7 * np.logaddexp(0, 6 * (inner - 0.4)) / 6
    return u, signal.lfilter(*signal.cheby2(3, 35, 0.25), limited)


def simulate_carriage(rng, row_count=12_000):
    """An integrator with dry friction, sampled fast, whose force comes from a position controller."""
    reference = (
        np.cumsum(signal.lfilter([0.01], [1, -0.99], generate_steps(rng, row_count, -0.15, 0.15, 200, 700)))
        * 0.002
    )
    reference = signal.lfilter([1, -1], [1, -0.9995], reference)
    u, y, position, speed = np.zeros(row_count), np.zeros(row_count), 0.0, 0.0
    for t in range(row_count):
        u[t], y[t] = 2e4 * (reference[t] - position) - 1500 * speed, position
        speed += 0.002 * (u[t] - 150 * speed - 15 * np.tanh(speed / 0.002) + 2) / 60
        position += 0.002 * speed
    return u, y


STAGE_SAMPLE_TIME = 0.002


def advance_stage(position, speed, force):
    """One row of a 95 kg stage that sticks. Its friction differs by direction and has a Stribeck peak."""
    dt = STAGE_SAMPLE_TIME / 4
    for _ in range(4):
        free_speed = speed + dt * (force + 3 - (190 if speed > 0 else 215) * speed) / 95
        friction = 20 + 3 * math.exp(-((speed / 0.005) ** 2))
        speed = math.copysign(max(abs(free_speed) - dt * friction / 95, 0), free_speed)
        position += dt * speed
    return position, speed


def simulate_stage(rng, row_count=12_000, pulses=False, load=0.2):
    """The stage of `advance_stage` under cascade control, with a random load and a 50 nm encoder."""
    dt, reference = STAGE_SAMPLE_TIME, [0.0]
    while len(reference) < row_count:  # moves with a trapezoidal speed, and short stops
        distance = rng.uniform(0, 0.25) - reference[-1]
        count = int(abs(distance) / rng.uniform(0.04, 0.125) / dt) + 1
        speeds = np.convolve(np.full(count, distance / count), np.full(60, 1 / 60))
        reference += list(reference[-1] + np.cumsum(np.r_[speeds, np.zeros(rng.integers(0, 40))]))
    pulse_force = 30.0 * pulses * (np.arange(row_count) % 500 < 250)
    loads = signal.lfilter([load], [1, -0.95], rng.normal(size=row_count))
    u, y, position, speed = np.zeros(row_count), np.zeros(row_count), 0.0, 0.0
    for t in range(row_count):
        y[t] = 5e-8 * round(position / 5e-8)
        measured_speed = (y[t] - y[max(t - 1, 0)]) / dt
        u[t] = np.clip(8000 * (80 * (reference[t] - y[t]) - measured_speed) + pulse_force[t], -350, 350)
        position, speed = advance_stage(position, speed, u[t] + loads[t])
    return u, y


def simulate_belt(rng, row_count=400):
    """A short record of a resonant drive whose speed sensor measures the absolute value."""
    u = generate_steps(rng, row_count, -1.0, 1.5, 4, 8)
    poles = [0.8, 0.88 * np.exp(0.55j), 0.88 * np.exp(-0.55j)]
    denominator = np.poly(poles).real
    return u, np.abs(signal.lfilter([0, 0, denominator.sum()], denominator, u))


def simulate_pipeline(rng, row_count=1500):
    """A valve that saturates, a dead time of 27 samples, and a slow second-order lag."""
    u = generate_steps(rng, row_count, 20, 90, 5, 60)
    opening = np.r_[np.zeros(27), np.tanh((u - 50) / 20)][:row_count]
    return u, 350 + 12 * signal.lfilter([0, 0.03], np.poly([0.9, 0.7]), opening)


def simulate_mixer(rng, row_count=1500):
    """Two inflows set the level and the concentration of a stirred tank."""
    u = np.c_[
        generate_steps(rng, row_count, 0.2, 1.0, 5, 40), generate_steps(rng, row_count, 0.2, 1.0, 5, 40)
    ]

    def compute_derivatives(x, flow):
        return sum(flow) - x[0] ** 0.5, (flow[0] * (1 - x[1]) - flow[1] * x[1]) / x[0]

    return u, _integrate(compute_derivatives, [1.4, 0.5], u, 0.25, 2)


def simulate_heater(rng, row_count=120):
    """A very short record of a heater whose power is proportional to the square of its voltage."""
    u = generate_steps(rng, row_count, 0, 10, 3, 10)
    return u, 20 + signal.lfilter([0, 0.04, 0.02], np.poly([0.8, 0.4]), u**2)


def simulate_linear_plant(rng, row_count=800):
    """A linear plant with a right-half-plane zero, on which a network cannot improve."""
    u = generate_colored_noise(rng, row_count, 0.5)
    return u, signal.lfilter([0, -0.2, 0.35], [1, -1.6, 0.73], u)


def simulate_twin_heaters(rng, u, loss=3e-5):
    """Two coupled heaters with a quadratic heat loss, lagging and noisy sensors, and a drifting ambient."""
    heaters, state = np.zeros(u.shape), np.zeros(2)
    for t, power in enumerate(u):
        state = (
            state
            + [0.0036, 0.0021] * power
            - 0.005 * state
            - loss * state**2
            + 0.0015 * (state[::-1] - state)
        )
        heaters[t] = state
    drift = signal.lfilter([0.02], [1, -0.98], rng.normal(size=u.shape), axis=0)
    return 20 + signal.lfilter([0.06], [1, -0.94], heaters, axis=0) + drift + 0.05 * rng.normal(size=u.shape)


def simulate_drifting_lag(rng, row_count=1200, drift=0.03):
    """A first-order plant of gain 1 and pole 0.8, with a random walk on its output."""
    u = generate_steps(rng, row_count, -1, 1, 20, 20)
    return u, signal.lfilter([0, 0.2], [1, -0.8], u) + np.cumsum(drift * rng.normal(size=row_count))


def simulate_single_step(rng, baseline_rows, dead_time=0):
    """One step of 50 on a second-order heater of gain 0.7 at an equilibrium of 21."""
    u = np.r_[np.zeros(baseline_rows), np.full(800, 50.0)]
    response = signal.lfilter([0] * (1 + dead_time) + [0.7 * 0.007 * 0.05], np.poly([0.993, 0.95]), u)
    return u, 21 + response + 0.1 * rng.normal(size=len(u))


def generate_seasonal_series(rng, period, row_count, kind):
    """A noisy series with a "peak" or a "sine" in each period, or a "trend" or a "walk" added to both."""
    t = np.arange(row_count)
    peak, sine = 10.0 * (t % period // 2 == period // 3), 3 * np.sin(2 * np.pi * t / period)
    level = {"trend": 0.5 * t / period, "walk": np.cumsum(0.1 * rng.normal(size=row_count))}.get(kind, 0)
    return 5 + level + peak * (kind != "sine") + sine * (kind != "peak") + 0.3 * rng.normal(size=row_count)


def simulate_control_loop(
    rng, setpoint, *, pole=0.8, kp=0.6, ki=0.15, drift=0.03, load=0.0, noise=0.005, delay=1, valve=None
):
    """A first-order plant of gain 1 under PI control, with random walks on its output and on its input."""
    row_count, integral, state = len(setpoint), 0.0, 0.0
    drifts, loads = (np.cumsum(scale * rng.normal(size=row_count)) for scale in (drift, load))
    u, y = np.zeros((2, row_count))
    for t in range(delay, row_count):
        flow = valve(u[t - delay]) if valve else u[t - delay]
        state = pole * state + abs(1 - pole) * (flow + loads[t])
        y[t] = state + drifts[t] + noise * rng.normal()
        integral += ki * (setpoint[t] - y[t])
        u[t] = kp * (setpoint[t] - y[t]) + integral
    return u, y


# Each plant with its measurement noise, as a fraction of the output's standard deviation.
NOISE_LEVELS = {
    simulate_maglev: 0.005,
    simulate_reservoirs: 0.03,
    simulate_resonator: 0.005,
    simulate_wiener_hammerstein: 0.002,
    simulate_carriage: 0.0001,
    simulate_belt: 0.04,
    simulate_pipeline: 0.03,
    simulate_mixer: 0.02,
    simulate_heater: 0.03,
    simulate_linear_plant: 0.2,
}


def generate_records(plant, seed=0, **options):
    """Training input and noisy output, then test input and output. The test's first rows are noisy too."""
    rng = np.random.default_rng(seed)
    (u, y), (u_test, y_test) = plant(rng, **options), plant(rng)
    noise = NOISE_LEVELS[plant] * y.std(axis=0)
    y_test[:50] += noise * rng.normal(size=y_test[:50].shape)
    return u, y + noise * rng.normal(size=y.shape), u_test, y_test
