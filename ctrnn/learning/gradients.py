"""The gradient of the loss at the equilibria, by recurrent backpropagation (Almeida, 1987; Pineda, 1987).

At a stable equilibrium the adjoint state v solves Lᵀ v = error, where the error is minus the derivative of
the loss with respect to the state. `pullbacks` converts v to the gradient.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from ctrnn.core.arrays import Array, is_traced
from ctrnn.core.closures import Closure
from ctrnn.core.labels import align_labels
from ctrnn.core.precision import use_float64
from ctrnn.core.records import pytree_dataclass
from ctrnn.core.status import ConvergenceError, Status, require_stable
from ctrnn.core.validation import (
    get_batch_size,
    validate_array,
    validate_choice,
    validate_count,
    validate_patterns,
)
from ctrnn.equilibrium.adjoint import solve_adjoint
from ctrnn.equilibrium.eager import EagerRelaxation
from ctrnn.equilibrium.relaxation import Relaxation, build_relaxation, relax_batch
from ctrnn.equilibrium.settings import validate_settings
from ctrnn.execution.devices import run_batched
from ctrnn.learning.keywords import reject_keywords
from ctrnn.learning.losses import TRACED_CALL_MESSAGE, Loss, differentiate_losses, validate_loss
from ctrnn.learning.parameters import NETWORK_PARAMETERS
from ctrnn.learning.pullbacks import NetworkPullback, Pullback, build_pullback
from ctrnn.learning.trajectory.task import validate_task
from ctrnn.learning.truncated import sum_neumann_series, unroll_steps
from ctrnn.systems.equations import VectorField
from ctrnn.systems.network import Network
from ctrnn.systems.system import System, validate_system

EXACT_METHODS = ("adjoint", "direct")
TRUNCATED_METHODS = ("unrolled", "neumann")
_MAX_TRUNCATED_STEPS = 1_000_000
_STABLE = int(Status.STABLE)  # NumPy compares with a plain integer several times faster


class GradientMethod(NamedTuple):
    """How a gradient is computed, and of which loss."""

    name: str
    step_count: int
    loss: Closure | None


@pytree_dataclass
class Gradient:
    """The mean loss over the STABLE patterns or over the trials, and its gradient.

    Attributes:
        loss: The mean loss.
        parameters: The gradient with the structure of the system's `parameters`. For a Network it is a dict
            of the next four arrays, where they exist.
        weights: The gradient with respect to a Network's weights. None for another system.
        bias: Likewise for its bias.
        input_weights: Likewise, if it has input weights.
        readout: Likewise, if it has a readout.
        v: The adjoint state (K, N): minus the derivative of each loss with respect to a constant that is
            added to the function, or to a Network's rates. It is NaN for a failed pattern.
        delta: Minus the derivative of each loss with respect to a Network's drives (K, N), which is D v, or
            to the input (K, inputs) of another system. It is NaN for a failed pattern.
        relaxation: The equilibria and their statuses. With `times` it is None, like `v` and `delta`.
        tau: With `times`, the gradient with respect to a Network's time constants (N,). Otherwise None.
        x0: With `times`, the gradient with respect to x0, of its shape. Otherwise None.
    """

    loss: float
    parameters: Any
    weights: Array | None
    bias: Array | None
    input_weights: Array | None
    readout: Array | None
    v: Array
    delta: Array
    relaxation: Relaxation | Any
    tau: Array | None = None
    x0: Array | None = None

    def __repr__(self) -> str:
        name, arrays = ("parameters", self.parameters) if self.weights is None else ("weights", self.weights)
        norm = np.linalg.norm([np.linalg.norm(leaf) for leaf in jax.tree.leaves(arrays)])
        relaxation = "" if self.relaxation is None else f", {self.relaxation}"
        return f"Gradient(loss={self.loss:.4g}, |{name}|={norm:.4g}{relaxation})"


def gradient(
    net: System,
    u: Any,
    y: Any,
    *,
    times: Any = None,
    dt: float | None = None,
    x0: Any = None,
    method: str = "adjoint",
    solver: Any = "auto",
    tol: float = 1e-8,
    loss: Loss | None = None,
    throw: bool = True,
    steps: int | None = None,
    **options: Any,
) -> Gradient:
    """Compute the gradient of the mean loss between the targets and the outputs, at equilibria or over time.

    With `times`, u is (K, T, inputs), with row t held until the next time, and y is (K, T, outputs), with NaN
    where there is no target. K is optional. The loss is the sum over trials and times, divided by K·T.

    Args:
        net: A Network, VectorField or Map.
        u: The inputs, of shape (inputs,) or (K, inputs). None is zero, or no input.
        y: The targets, of shape (outputs,) or (K, outputs), or (K,) for a single output.
        times: The times of a trajectory, (T,) or (K, T). Default: none, for the loss at the equilibria.
        dt: With `times`, the size of Euler steps, for BPTT. Default: the adjoint of the exact equation.
            Without `times`, as in `relax`.
        x0: The starts, of shape (N,) or (K, N). Default 0.
        method: "adjoint" (default) relaxes the adjoint system, and "direct" factorises L. For a Network or a
            Map, "neumann" sums `steps` terms of the series for L⁻ᵀ, and "unrolled" backpropagates through
            `steps` steps from x0, which for a Network are Euler steps of size min(tau).
        solver: As in `relax`, or with `times` "auto", "explicit" or "stiff". Default "auto".
        tol: As in `relax`, or with `times` the relative tolerance of each step. Default 1e-8.
        loss: A JAX function of one output and one target. Default: ½|target - output|².
        throw: Whether a status other than STABLE raises an error. If not, the mean excludes that pattern.
        steps: The number of terms or steps of a truncated method.
        **options: Further keywords of `relax`.

    Returns:
        The loss, its gradient, the adjoint states and the equilibria.

    Raises:
        ValueError: If an argument is invalid or traced, or the system's function is not finite at x0.
        ConvergenceError: If `throw` is set and a pattern is not STABLE, if a trial diverges, or if the
            loss or the gradient is not finite.
    """
    net = validate_system(net)
    if times is not None:
        is_given = dict.fromkeys(options, True) | {"steps": steps is not None, "throw": not throw}
        reject_keywords("times", method=method != "adjoint", **is_given)
        return _compute_trajectory_gradient(net, u, y, times, x0, dt, loss, solver, tol)
    settings = validate_settings(solver, tol, dt=dt, **options)
    u, y, x0, batch_size = validate_examples(net, u, y, x0)
    with use_float64():
        gradient_method = validate_method(net, method, steps, loss)
        relaxation = relax_batch(net, u, x0, batch_size or 1, settings)
        if throw:
            require_stable(relaxation.result.status)
        is_batch = batch_size is not None
        return compute_gradient(net, relaxation, u, y, gradient_method, throw=throw, is_batch=is_batch)


def _compute_trajectory_gradient(net: System, u: Any, y: Any, *task_arguments: Any) -> Gradient:
    with use_float64():
        task = validate_task(net, *task_arguments)
        loss, variables = task.differentiate_loss(task.get_all_variables(), task.validate_trials(u, y))
    parameters = variables["parameters"]
    return Gradient(
        loss=loss,
        parameters=parameters,
        **{name: parameters.get(name) if isinstance(net, Network) else None for name in NETWORK_PARAMETERS},
        v=None,
        delta=None,
        relaxation=None,
        tau=variables["log_tau"] / net.tau if isinstance(net, Network) else None,
        x0=variables["x0"],
    )


def validate_examples(net: System, u: Any, y: Any, x0: Any) -> tuple[Array, Array, Array, int | None]:
    """Validate concrete inputs, targets and starts, and return them with the size of their batch."""
    if y is None:
        raise ValueError("y must hold the target outputs; got None")
    u, x0 = net.validate_input(u), net.validate_state(x0)
    y = validate_array("y", align_labels("y", y, net.output_labels))
    if net.output_size == 1 and y.shape == (get_batch_size(u=u, x0=x0),):  # one label for each pattern
        y = y[:, None]
    y = validate_patterns("y", y, net.output_size, "output")
    if is_traced(net, u, y, x0) or net.has_hidden_tracers():
        raise ValueError(TRACED_CALL_MESSAGE)
    return u, y, x0, get_batch_size(u=u, y=y, x0=x0)


def validate_method(net: System, name: str, steps: int | None, loss: Loss | None) -> GradientMethod:
    """Validate the method and trace the user's loss. Call it under `use_float64()`."""
    if validate_choice("method", name, EXACT_METHODS + TRUNCATED_METHODS) in TRUNCATED_METHODS:
        steps = validate_count(f"steps, which method={name!r} needs,", steps, maximum=_MAX_TRUNCATED_STEPS)
        if isinstance(net, VectorField):
            raise ValueError(f"method={name!r} needs a step size: pass net.discretize(dt) for a VectorField")
    elif steps is not None:
        raise ValueError(f"steps is for the truncated methods {TRUNCATED_METHODS}; method={name!r} is exact")
    return GradientMethod(name, steps or 0, validate_loss(loss, net.output_size))


def compute_gradient(
    net: System,
    relaxation: EagerRelaxation,
    u: Array,
    y: Array,
    method: GradientMethod,
    *,
    throw: bool = True,
    is_batch: bool = True,
) -> Gradient:
    """Return the gradient for a batch that has been relaxed. Call it under `use_float64()`."""
    result, flow = relaxation.result, relaxation.flow
    is_stable = result.status == _STABLE
    start, state, coefficients = relaxation.start, result.state, result.coefficients
    if not is_stable.all():
        # A failed pattern may hold NaN, so it is replaced by a stable one, and its error is zero.
        rows = np.where(is_stable, np.arange(len(state)), is_stable.argmax())
        flow = flow.select_patterns(rows)
        start, state, coefficients = start[rows], state[rows], coefficients[rows]
    pullback = build_pullback(net, flow, u, state, coefficients)
    losses, output_error = differentiate_losses(method.loss, pullback.compute_output(), y, is_stable)
    if method.name == "unrolled":
        parameters, v, delta = _compute_unrolled_gradient(pullback, start, y, is_stable, method)
    else:
        error = np.where(is_stable[:, None], pullback.pull_back_output(output_error), 0)
        if method.name == "neumann":
            shared = flow.replace_constant(0.0), method.step_count
            batch = flow.constant, coefficients, error
            v = run_batched(sum_neumann_series, shared, batch, devices=relaxation.settings.devices)
        else:
            v = solve_adjoint(relaxation, error, is_direct=method.name == "direct")
            if throw:
                require_stable(result.status, "These are statuses of the adjoint system: try solver='auto'.")
            is_stable = result.status == _STABLE
        stable_v, stable_error = (np.where(is_stable[:, None], array, 0) for array in (v, output_error))
        parameters, delta = pullback.compute_gradient(stable_v, stable_error, _count_patterns(is_stable))
    if throw and not (np.isfinite(v).all() and np.isfinite(delta).all()):
        raise ConvergenceError(f"the gradient is not finite with method={method.name!r}{_get_advice(method)}")
    if isinstance(net, VectorField):
        v = flow.tau * v  # the residual is the function times the estimated time constants
    v, delta = (
        np.where(is_stable[:, None], array, np.nan)[slice(None) if is_batch else 0] for array in (v, delta)
    )
    arrays = [parameters.get(name) if isinstance(net, Network) else None for name in NETWORK_PARAMETERS]
    return Gradient(
        loss=float(losses[is_stable].sum() / _count_patterns(is_stable)),
        parameters=parameters,
        **dict(zip(NETWORK_PARAMETERS, arrays, strict=True)),
        v=v,
        delta=delta,
        relaxation=build_relaxation(net, relaxation, is_batch=is_batch),
    )


def _count_patterns(is_stable: Array) -> float:
    """Return the number of stable patterns, or NaN for none, so that their mean is NaN."""
    return float(np.count_nonzero(is_stable)) or np.nan


def _get_advice(method: GradientMethod) -> str:
    return ", which can overflow; use method='adjoint'" if method.name in TRUNCATED_METHODS else ""


def _compute_unrolled_gradient(
    equilibrium: Pullback, start: Array, y: Array, is_stable: Array, method: GradientMethod
) -> tuple[Any, Array, Array]:
    """Return the gradient, v and delta of the loss after `method.step_count` steps."""
    flow, count = equilibrium.flow, _count_patterns(is_stable)
    state, pull_back_steps = unroll_steps(flow, start, method.step_count)
    final = dataclasses.replace(equilibrium, state=state)
    output_error = differentiate_losses(method.loss, final.compute_output(), y, is_stable)[1]
    error = final.pull_back_output(output_error)
    if isinstance(final, NetworkPullback):
        slopes = 1 if flow.form == "rate" else flow.compute_coefficients(state)
        weights, delta, _ = pull_back_steps(slopes * error)
        parameters = final.correlate_errors(delta, output_error, count)
        v = error + flow.weights.transpose().multiply_vectors(delta)
        return parameters | {"weights": weights.entries / -count}, v, delta
    total, delta, v = pull_back_steps(error)
    direct, direct_delta = final.compute_gradient(0 * v, output_error, count)
    return jax.tree.map(lambda left, right: left - right / count, direct, total), v, delta + direct_delta
