"""`slow_points` against the usual ways to minimise the squared speed, at equal accuracy.

Adam is FixedPointFinder's method. It gets the best of several schedules, and stops as soon as 90% of its
starts reach the target speed; `slow_points` gets that speed as `slow_enough`. SciPy's L-BFGS-B gets an
analytic gradient, and is given the same starts.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.optimize import minimize

import ctrnn
from benchmarks import timing

TARGET_SPEEDS, TARGET_FRACTION = (1e-3, 1e-4), 0.9
ADAM_CHUNK, MAX_ADAM_STEPS = 100, 20_000
ADAM_SCHEDULES = [(0.01, 1500), (0.03, 1500), (0.1, 700)]  # the first rate, and the steps in which it halves
ADAM_DECAY = 0.99  # of both moments: with the default values, Adam did not reach 1e-3 in 12,000 steps


def step_gru(h, u, weights):
    from_input = u @ weights["weight_ih"].T + weights["bias_ih"]
    from_state = h @ weights["weight_hh"].T + weights["bias_hh"]
    size = h.shape[-1]
    reset, update = jnp.split(jax.nn.sigmoid((from_input + from_state)[..., : 2 * size]), 2, axis=-1)
    candidate = jnp.tanh(from_input[..., 2 * size :] + reset * from_state[..., 2 * size :])
    return (1 - update) * candidate + update * h


def draw_flip_flop_trials(rng, trial_count, length=40):
    """Return pulses (T, K, 3), and as targets the sign of each channel's last pulse."""
    pulses = rng.choice([-1.0, 0, 1], (length, trial_count, 3), p=[0.05, 0.9, 0.05])
    pulses[0] = rng.choice([-1.0, 1], (trial_count, 3))
    last_pulse = np.maximum.accumulate(np.arange(length)[:, None, None] * (pulses != 0))
    return pulses, np.take_along_axis(pulses, last_pulse, axis=0)


def train_gru(size=64, update_count=400):
    """Return the weights of a GRU trained on the 3-bit flip-flop, states from its trials, and its loss."""
    rng, optimizer = np.random.default_rng(0), optax.adam(1e-2)
    shapes = {
        "weight_ih": (3 * size, 3),
        "weight_hh": (3 * size, size),
        "bias_ih": 3 * size,
        "bias_hh": 3 * size,
    }
    weights = {name: rng.uniform(-1, 1, shape) / size**0.5 for name, shape in shapes.items()}
    parameters = weights, np.zeros((size, 3))

    def compute_loss(parameters, pulses, targets):
        start = jnp.zeros((pulses.shape[1], size))
        states = jax.lax.scan(lambda h, u: (step_gru(h, u, parameters[0]),) * 2, start, pulses)[1]
        return ((states @ parameters[1] - targets) ** 2).mean(), states

    @jax.jit
    def update_parameters(parameters, state, trials):
        (loss, states), gradient = jax.value_and_grad(compute_loss, has_aux=True)(parameters, *trials)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(parameters, updates), state, loss, states

    state = optimizer.init(parameters)
    for _ in range(update_count):
        parameters, state, loss, states = update_parameters(parameters, state, draw_flip_flop_trials(rng, 16))
    return jax.tree.map(np.float64, parameters[0]), np.float64(states).reshape(-1, size), float(loss)


@jax.jit
def run_adam_chunk(weights, schedule, h, state):
    optimizer = optax.adam(lambda count: schedule[0] * 0.5 ** (count / schedule[1]), ADAM_DECAY, ADAM_DECAY)

    def compute_speeds_squared(h):
        return ((step_gru(h, jnp.zeros(3), weights) - h) ** 2).sum(axis=1)

    def take_step(_, carry):
        gradient = jax.grad(lambda h: compute_speeds_squared(h).sum() / 2)(carry[0])
        updates, state = optimizer.update(gradient, carry[1])
        return carry[0] + updates, state

    h, state = jax.lax.fori_loop(0, ADAM_CHUNK, take_step, (h, state))
    return h, state, compute_speeds_squared(h) ** 0.5


def run_adam(weights, starts, schedule, target_speed, clock):
    """Return the seconds without compilation, the steps, and the fraction of starts at the target speed."""
    with jax.enable_x64(True):
        h, schedule = jnp.asarray(starts), np.array(schedule)
        state = optax.adam(lambda count: 1.0).init(h)
        jax.block_until_ready(run_adam_chunk(weights, schedule, h, state))
        start_time, step_count, fraction = clock(), 0, 0.0
        while fraction < TARGET_FRACTION and step_count < MAX_ADAM_STEPS:
            h, state, speeds = run_adam_chunk(weights, schedule, h, state)
            step_count, fraction = step_count + ADAM_CHUNK, np.mean(np.asarray(speeds) <= target_speed)
        return clock() - start_time, step_count, fraction


def time_slow_points(system, starts, clock, warmup_count=None, **options):
    ctrnn.slow_points(system, starts[:warmup_count], **options)
    start_time, points = clock(), ctrnn.slow_points(system, starts, **options)
    return clock() - start_time, points


def compare_with_adam(clock=time.perf_counter, start_count=1000):
    weights, states, loss = train_gru()
    system, rng = ctrnn.Map.from_torch(weights), np.random.default_rng(1)
    starts = states[rng.integers(0, len(states), start_count)] + rng.normal(0, 0.3, (start_count, 64))
    title = f"Slow points of a trained 64-unit GRU (loss {loss:.1g}) from {start_count:,} starts"
    timing.print_header(title, "method", "target speed", "time", "starts at the target", "ratio")
    # The schedule is chosen on a subset, and that time is not counted.
    schedule = min(
        ADAM_SCHEDULES, key=lambda each: run_adam(weights, starts[:50], each, TARGET_SPEEDS[0], clock)[1]
    )
    for target in TARGET_SPEEDS:
        ours, points = time_slow_points(system, starts, clock, slow_enough=target)
        fraction = np.mean(points.speed[points.reached] <= target)
        timing.print_row("slow_points", target, timing.format_duration(ours), f"{fraction:.1%}", "")
        theirs, step_count, fraction = run_adam(weights, starts, schedule, target, clock)
        ratio = f"{'> ' * bool(fraction < TARGET_FRACTION)}{theirs / ours:.3g}×"
        name = f"Adam {schedule}, {step_count} steps"
        timing.print_row(name, target, timing.format_duration(theirs), f"{fraction:.1%}", ratio)
    duration, points = time_slow_points(system, starts, clock)
    converged = f"{points.converged[points.reached].mean():.1%} converged"
    timing.print_row("slow_points", "none", timing.format_duration(duration), converged, "")


def compare_with_lbfgs(clock=time.perf_counter, start_count=32, gains=(0.9, 1.5)):
    title = f"Slow points of 512 units from {start_count} starts"
    timing.print_header(title, "gain", "ours", "median speed", "SciPy", "median speed", "ratio")
    for gain in gains:
        net = ctrnn.Network.random(512, gain=gain, bias=0.05)
        starts = np.random.default_rng(0).uniform(-1, 1, (start_count, 512))

        def evaluate_objective(x, net=net):
            rates = np.tanh(net.weights @ x + net.bias)
            velocity = rates - x
            return velocity @ velocity / 2, ((1 - rates**2) * velocity) @ net.weights - velocity

        ours, points = time_slow_points(net, starts, clock, warmup_count=1)
        options, start_time = {"ftol": 0, "gtol": 1e-10}, clock()
        results = [
            minimize(evaluate_objective, x, jac=True, method="L-BFGS-B", options=options) for x in starts
        ]
        theirs = clock() - start_time
        speeds = (
            np.median(points.speed[points.reached]),
            np.median([(2 * each.fun) ** 0.5 for each in results]),
        )
        cells = (
            timing.format_duration(ours),
            f"{speeds[0]:.3g}",
            timing.format_duration(theirs),
            f"{speeds[1]:.3g}",
        )
        timing.print_row(gain, *cells, f"{theirs / ours:.3g}×")


if __name__ == "__main__":
    compare_with_adam()
    compare_with_lbfgs()
