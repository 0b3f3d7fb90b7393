"""`relax`: the equilibrium that the flow reaches, with a status for each pattern."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, is_traced
from ctrnn.core.precision import allow_promotion, use_float64
from ctrnn.core.records import format_value, pytree_dataclass
from ctrnn.core.status import Status, Work, count_statuses, require_stable
from ctrnn.core.validation import get_batch_size
from ctrnn.equilibrium.eager import EagerRelaxation
from ctrnn.equilibrium.settings import DEFAULT_MAX_STEPS, RelaxationSettings, validate_settings
from ctrnn.equilibrium.stages import RelaxationState
from ctrnn.equilibrium.traced import relax_traced
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow
from ctrnn.systems.system import System, validate_system


@pytree_dataclass
class Relaxation:
    """The result of `relax`. The axis K is absent for a single pattern.

    Attributes:
        x: The equilibrium, or for a failed pattern its last state, of shape (K, N).
        output: The output at `x`, of shape (K, outputs).
        status: A `Status`, or for a batch their integer codes, of shape (K,).
        residual: The largest |tau dx/dt|, or |F(x) - x| for a map, in the norm of `tol`, of shape (K,).
        work: The solvers and stability tests that ran, and the largest counts of any pattern.
    """

    x: Array
    output: Array
    status: Array
    residual: Array
    work: Work

    def __repr__(self) -> str:
        is_single = isinstance(self.status, Status) or is_traced(self.status)
        status = format_value(self.status) if is_single else count_statuses(self.status)
        return f"Relaxation(status={status}, x={format_value(self.x)}, output={format_value(self.output)})"


@allow_promotion()
def relax(
    net: System,
    *,
    u: Any = None,
    x0: Any = None,
    solver: Any = "auto",
    tol: float = 1e-8,
    check: str = "auto",
    throw: bool = True,
    dt: float | None = None,
    max_time: float | None = None,
    max_steps: int = DEFAULT_MAX_STEPS,
    devices: Any = None,
) -> Relaxation:
    """Find the equilibrium that the system reaches from x0 under the constant input u.

    Inside jit, vmap or grad no ConvergenceError is raised. With `throw=True` a failed pattern and its
    gradient are NaN, and with `throw=False` its gradient is zero.

    Args:
        net: A Network, VectorField or Map.
        u: The input, of shape (inputs,) or (K, inputs). Default 0.
        x0: The start, of shape (N,) or (K, N). Default 0.
        solver: "auto" (default), or a solver of `simulate`, which integrates all the way. A Map takes none.
        tol: The bound on each variable's distance from the equilibrium, relative to its scale. Default 1e-8.
        check: "auto" (default), or "eigenvalues" to exclude every cheaper test of stability.
        throw: Whether a status other than STABLE raises an error. Default True.
        dt: A fixed step size for `solver`. Default: adaptive steps.
        max_time: The time limit. Default: 65,532 times the largest time constant.
        max_steps: The limit on the solver's steps. Default 1,000,000.
        devices: "all" or a list of JAX devices over which to split the batch. Default: one device.

    Returns:
        The states, outputs and statuses.

    Raises:
        ValueError: If an argument is invalid, or the system's function is not finite at x0.
        ConvergenceError: If `throw` is set and a pattern is not STABLE.
    """
    settings = validate_settings(solver, tol, check, dt, max_time, max_steps, devices)
    net = validate_system(net)
    u, x0 = net.validate_input(u), net.validate_state(x0)
    batch_size = get_batch_size(u=u, x0=x0)
    if is_traced(net, u, x0, settings) or net.has_hidden_tracers():
        result = _relax_traced_batch(net, u, x0, batch_size or 1, settings, throw)
        return (
            result if batch_size else jax.tree.map(lambda leaf: leaf[0] if jnp.ndim(leaf) else leaf, result)
        )
    with use_float64():
        relaxation = relax_batch(net, u, x0, batch_size or 1, settings)
    if throw:
        require_stable(relaxation.result.status)
    return build_relaxation(net, relaxation, is_batch=batch_size is not None)


def relax_flow(flow: DynamicalSystem, starts: Array, **options: Any) -> RelaxationState:
    """Relax a concrete batch under an equation that is already bound to its input. No failure raises.

    Args:
        flow: The result of `bind_concrete_input`, with one constant or one for each start.
        starts: A float64 array of shape (K, N). A start at which the residual is not finite is DIVERGED.
        **options: The keywords of `relax`, except `u`, `x0` and `throw`.

    Returns:
        The batch after the search, with `state` (K, N), `status` (K,) and `residual` (K,).
    """
    constant = np.broadcast_to(flow.constant, (len(starts), flow.constant.shape[-1]))
    with use_float64():
        return EagerRelaxation(flow.replace_constant(constant), starts, validate_settings(**options)).result


def relax_batch(
    net: System,
    u: Array,
    x0: Array,
    batch_size: int,
    settings: RelaxationSettings,
    *,
    validates_start: bool = True,
) -> EagerRelaxation:
    """Relax validated, concrete arguments as a batch. Call it under `use_float64()`."""
    flow = _bind_input(net, u, settings)
    constant, start = (
        array if array.ndim == 2 else np.full((batch_size, len(array)), array)
        for array in (flow.constant, x0)
    )
    flow = flow.replace_constant(constant)
    if validates_start and not isinstance(flow, NetworkFlow):
        _validate_start(flow, start)
    return EagerRelaxation(flow, start, settings)


def build_relaxation(net: System, relaxation: EagerRelaxation, *, is_batch: bool) -> Relaxation:
    """Convert a concrete search to the public result."""
    result = relaxation.result
    work = _build_work(
        result, "+".join(relaxation.solver_names) or "none", "+".join(relaxation.check_names) or None
    )
    with np.errstate(all="ignore"):
        output = net.apply_readout(relaxation.flow.compute_output(result.state))
    output = output.copy() if output is result.state else output
    if is_batch:
        return Relaxation(result.state, output, result.status.astype(int), result.residual, work)
    return Relaxation(result.state[0], output[0], Status(result.status[0]), float(result.residual[0]), work)


def _bind_input(net: System, u: Array, settings: RelaxationSettings) -> DynamicalSystem:
    flow = net.bind_input(u)
    if flow.is_discrete and not settings.uses_newton:
        raise ValueError(
            f"a Map is iterated, so it takes no solver and no dt; got solver={settings.solver!r}, "
            f"dt={settings.dt}"
        )
    return flow.estimate_time_constants()


def _validate_start(flow: DynamicalSystem, start: Array) -> None:
    residual = flow.compute_residual(start)
    if not np.isfinite(residual).all():
        row, column = np.argwhere(~np.isfinite(residual))[0]
        raise ValueError(
            f"function must be finite at x0, but returns {residual[row, column]} for variable {column} of "
            f"pattern {row}, where x0 = {format_value(start[row])} and u = {format_value(flow.constant[row])}"
        )


def _build_work(result: RelaxationState, solver: str, check: str | None) -> Work:
    steps, evaluations, rejected = result.counts.max(axis=0)
    return Work(solver, steps, evaluations, rejected, check)


def _relax_traced_batch(
    net: System, u: Array, x0: Array, batch_size: int, settings: RelaxationSettings, throw: bool
) -> Relaxation:
    if settings.devices:
        raise ValueError("devices cannot be chosen inside jit, vmap or grad: shard the arguments instead")
    flow = _bind_input(net, u, settings)
    constant, start = (
        jnp.broadcast_to(array, (batch_size, array.shape[-1])) for array in (flow.constant, x0)
    )
    result, signal = relax_traced(flow.replace_constant(constant), start, settings, throw=throw)
    is_stable = (result.status == Status.STABLE)[:, None]
    # A failed pattern may hold NaN, so it bypasses the differentiated readout, which all patterns share.
    if throw:
        failed_output = result.state.sum(axis=1, keepdims=True)
    else:
        failed_output = jax.lax.stop_gradient(net.apply_readout(signal))
    output = jnp.where(is_stable, net.apply_readout(jnp.where(is_stable, signal, 0)), failed_output)
    solver = settings.solver if isinstance(settings.solver, str) else type(settings.solver).__name__
    work = _build_work(result, solver, settings.check)
    return Relaxation(result.state, output, result.status, result.residual, work)
