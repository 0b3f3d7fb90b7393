"""Model predictive control of a heat exchanger, with a model that is identified from its log.

The valve saturates and has a dead time of three samples. The inlet temperature drifts, and is not measured.
"""

import time
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import lsq_linear

import discrete

jax.config.update("jax_enable_x64", True)

HORIZON = 20
MOVE_COUNT = 8  # the control horizon: the last opening is then held
VALVE_RANGE = (10.0, 90.0)
MOVE_PENALTY = 0.15  # in °C for each percent of valve travel
COST_TOLERANCE = 1e-3  # a solve ends when an iteration promises less than this relative decrease
MAX_ITERATIONS = 30


class HeatExchanger:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.openings, self.wall, self.outlet, self.inlet = [50.0] * 3, 0.0, 0.0, 60.0

    def step(self, opening):
        """Apply a valve opening in percent, and return the measured temperature."""
        self.openings.append(opening)
        self.wall += 0.3 * (20 * np.tanh((self.openings.pop(0) - 50) / 25) - self.wall)
        self.outlet += 0.2 * (self.wall - self.outlet)
        self.inlet += 0.02 * self.rng.normal()
        return self.inlet + self.outlet + 0.05 * self.rng.normal()


plant = HeatExchanger(seed=0)
valve = np.repeat(plant.rng.uniform(*VALVE_RANGE, 100), plant.rng.integers(3, 15, 100))
temperature = np.array([plant.step(opening) for opening in valve])
model = discrete.fit({"valve": valve}, {"temperature": temperature}, states=2, hidden=6)
print(model)
system = model.to_map(include_disturbance=True)


@jax.jit
def compute_residuals(plan, state, previous_opening, setpoint):
    """Return the predicted tracking errors and the weighted valve moves."""

    def step(x, u):
        return system.function(x, u, system.parameters), x

    inputs = jnp.pad(plan, (0, HORIZON - MOVE_COUNT), mode="edge")[:, None]
    _, states = jax.lax.scan(step, state, inputs)
    predictions = jax.vmap(system.output, (0, 0, None))(states, inputs, system.parameters)
    moves = jnp.diff(plan, prepend=previous_opening)
    return jnp.concatenate([predictions[:, 0] - setpoint, MOVE_PENALTY * moves])


compute_jacobian = jax.jit(jax.jacfwd(compute_residuals))


def optimize_plan(plan, *arguments):
    """Minimise the squared residuals within the valve's range, by damped Gauss-Newton from `plan`."""
    residuals = np.asarray(compute_residuals(plan, *arguments))
    for _ in range(MAX_ITERATIONS):
        cost, jacobian = residuals @ residuals / 2, np.asarray(compute_jacobian(plan, *arguments))
        linear = lsq_linear(jacobian, -residuals, [limit - plan for limit in VALVE_RANGE], method="bvls")
        if cost - linear.cost <= COST_TOLERANCE * cost:
            return plan + linear.x
        for fraction in 0.5 ** np.arange(10):
            trial = plan + fraction * linear.x
            residuals = np.asarray(compute_residuals(trial, *arguments))
            if cost - residuals @ residuals / 2 >= 0.5 * fraction * (cost - linear.cost):
                break
        plan = trial
    raise RuntimeError(f"Gauss-Newton did not converge in {MAX_ITERATIONS} iterations")


run = model.start(valve[-50:], temperature[-50:])
setpoints = np.repeat([60.0, 72.0, 48.0, 64.0], 50)
opening, plan, history = valve[-1], np.full(MOVE_COUNT, valve[-1]), []
for row, setpoint in enumerate(setpoints):
    plant.inlet -= 3.0 * (row == 175)  # a disturbance that the controller must reject
    start_time = time.process_time()
    plan = optimize_plan(plan, model.get_state(run, include_disturbance=True), opening, setpoint)
    seconds = time.process_time() - start_time
    opening, plan = plan[0], np.append(plan[1:], plan[-1])
    measurement = plant.step(opening)
    run.step(opening, measurement)
    history.append((opening, measurement, 1e3 * seconds))
openings, measurements, milliseconds = np.transpose(history)
print(
    f"CPU time per solve, after {milliseconds[0]:.0f} ms for the first with compilation: "
    f"median {np.median(milliseconds[1:]):.1f} ms, maximum {milliseconds[1:].max():.1f} ms"
)
print(f"Error at the end of each setpoint: {(measurements - setpoints)[49::50].round(2)} °C")

figure, (top, bottom) = plt.subplots(2, figsize=(9, 5), sharex=True, layout="constrained")
top.plot(setpoints, "--", color="grey", drawstyle="steps-post", label="setpoint")
top.plot(measurements, label="measured")
top.set_ylabel("temperature (°C)")
top.legend(frameon=False)
bottom.plot(openings, drawstyle="steps-post")
bottom.set(xlabel="sample", ylabel="valve (%)")
Path("output").mkdir(exist_ok=True)
figure.savefig("output/model_predictive_control.png", dpi=150)
print("Wrote output/model_predictive_control.png")
