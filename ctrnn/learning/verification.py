"""`verify`: every exact gradient method against finite differences of the loss."""

from typing import Any

import numpy as np

from ctrnn.core.precision import use_float64
from ctrnn.core.status import Status
from ctrnn.equilibrium.relaxation import build_relaxation, relax_batch
from ctrnn.equilibrium.settings import validate_settings
from ctrnn.learning.gradients import EXACT_METHODS, gradient, validate_examples
from ctrnn.learning.harness import Verification, verify_gradients
from ctrnn.learning.keywords import reject_keywords
from ctrnn.learning.losses import Loss, differentiate_losses, validate_loss
from ctrnn.learning.parameters import get_parameters, replace_parameters, require_parameters
from ctrnn.learning.trajectory.task import validate_task
from ctrnn.systems.system import System, validate_system

# Both lie far below the harness's tolerance, since a finite difference amplifies the error of the loss.
_GRADIENT_TOL, _LOSS_TOL = 1e-12, 1e-14
_ADJOINT_RTOL, _TRAJECTORY_RTOL = 1e-11, 1e-12


def verify(
    net: System,
    u: Any,
    y: Any,
    *,
    times: Any = None,
    dt: float | None = None,
    x0: Any = None,
    loss: Loss | None = None,
    seed: int = 0,
) -> Verification:
    """Compare the "adjoint" and "direct" gradients with finite differences.

    With `times` it checks the one gradient of a trajectory's loss, "adjoint" or for fixed steps "bptt", with
    respect to the parameters, tau and x0.

    Args:
        net: A Network, VectorField or Map.
        u: The inputs, of shape (inputs,) or (K, inputs). None is zero, or no input.
        y: The targets, of shape (outputs,) or (K, outputs), or (K,) for a single output.
        times: As in `gradient`, which gives the shapes of u and y for a trajectory.
        dt: With `times`, the size of Euler steps. Default: none.
        x0: The starts, of shape (N,) or (K, N). Default 0.
        loss: A JAX function of one output and one target. Default: ½|target - output|².
        seed: The seed of the random directions. Default 0.

    Returns:
        Whether both methods pass, and the relative error of each.

    Raises:
        ValueError: If an argument is invalid or traced, or the system has no parameters.
        ConvergenceError: If a pattern is not STABLE, or a trial diverges.
    """
    net = validate_system(net)
    if times is not None:
        return _verify_trajectory(net, u, y, times, x0, dt, loss, seed)
    reject_keywords("equilibria: pass times", dt=dt is not None)
    require_parameters(net)
    u, y, x0, _ = validate_examples(net, u, y, x0)
    results = {
        name: gradient(net, u, y, x0=x0, method=name, tol=_GRADIENT_TOL, loss=loss) for name in EXACT_METHODS
    }
    equilibria, settings = np.atleast_2d(results["direct"].relaxation.x), validate_settings(tol=_LOSS_TOL)
    with use_float64():
        closure = validate_loss(loss, net.output_size)

    def compute_mean_loss(parameters: Any) -> float:
        # Starting from the equilibria keeps the perturbed system in the same basins.
        perturbed = replace_parameters(net, parameters)
        relaxation = relax_batch(perturbed, u, equilibria, len(equilibria), settings, validates_start=False)
        if not (is_stable := relaxation.result.status == Status.STABLE).all():
            return np.nan
        output = build_relaxation(perturbed, relaxation, is_batch=True).output
        return differentiate_losses(closure, output, y, is_stable)[0].mean()

    gradients = {name: result.parameters for name, result in results.items()}
    return verify_gradients(compute_mean_loss, get_parameters(net), gradients, seed=seed)


@use_float64()
def _verify_trajectory(
    net: System, u: Any, y: Any, times: Any, x0: Any, dt: Any, loss: Loss | None, seed: int
) -> Verification:
    task = validate_task(net, times, x0, dt, loss)
    trials, variables = task.validate_trials(u, y), task.get_all_variables()
    _, result = task.replace_tolerance(_ADJOINT_RTOL).differentiate_loss(variables, trials)
    task, method = task.replace_tolerance(_TRAJECTORY_RTOL), "adjoint" if task.grid is None else "bptt"
    return verify_gradients(
        lambda point: task.compute_loss(point, trials), variables, {method: result}, seed=seed
    )
