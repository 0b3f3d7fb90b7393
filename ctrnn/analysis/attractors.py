"""`attractor`: whether a trajectory ends on an equilibrium, a cycle, a torus or a chaotic attractor."""

from typing import Any

from ctrnn.analysis.attractor_result import Attractor
from ctrnn.analysis.motion import MAX_SMALL_SIZE, classify_motion, describe_status
from ctrnn.analysis.state_space import estimate_motion_scale, normalize_system, validate_finite_residual
from ctrnn.analysis.transients import integrate_transient
from ctrnn.core.status import ConvergenceError
from ctrnn.core.validation import validate_count, validate_number
from ctrnn.systems.system import System, bind_concrete_input, validate_concrete_states

_MAX_OPERATIONS = 2e10
_DEFAULT_EXPONENT_COUNT, _MAX_EXPONENT_COUNT = 6, 256  # the cost of a step grows with its square
_TRANSIENT_RTOL = 1e-9  # the tolerance at which `relax` integrates
_FAILURE_MESSAGES = {
    "diverged": "The state grew without bound; check x0 and the parameters, or use a bounded activation.",
    "undecided": "The motion was not classified within the operation budget; increase effort.",
}


def attractor(
    net: System,
    x0: Any = None,
    *,
    u: Any = None,
    exponents: int | None = None,
    seed: int = 0,
    effort: float = 1.0,
    throw: bool = True,
) -> Attractor:
    """Follow one trajectory until its long-term motion can be classified.

    Args:
        net: A `Network`, `VectorField` or `Map`.
        x0: The start, of shape (N,). Default: zero.
        u: The constant input, of shape (inputs,). Default: zero.
        exponents: How many Lyapunov exponents to measure on a moving orbit. Default: all for N ≤ 16, and
            otherwise 6.
        seed: The seed of the initial tangent vectors. Default 0.
        effort: A factor on the operation budget. Default 1.
        throw: Whether to raise an error if the result is "diverged" or "undecided". Default True.

    Returns:
        The attractor, with its period and Lyapunov exponents.

    Raises:
        ValueError: If an argument is invalid or traced, or the function is not finite at x0.
        ConvergenceError: If `throw` is set and the state diverges or the budget runs out.
    """
    flow, start = bind_concrete_input(net, u, allow_batch=False), validate_concrete_states(net, x0, "x0")
    if start.ndim != 1:
        raise ValueError(f"x0 must be one state of shape ({net.size},); got {start.shape}")
    validate_finite_residual(flow, start, "x0")
    if exponents is None:
        exponents = net.size if net.size <= MAX_SMALL_SIZE else _DEFAULT_EXPONENT_COUNT
    exponent_count = validate_count(
        "exponents", exponents, minimum=min(net.size, 2), maximum=min(net.size, _MAX_EXPONENT_COUNT)
    )
    seed = validate_count("seed", seed, minimum=0)
    max_operations = _MAX_OPERATIONS * validate_number("effort", effort, greater_than=0)
    net, units = normalize_system(net, flow)
    (x,), (status,) = integrate_transient(net, start[None] / units, _TRANSIENT_RTOL)
    result = describe_status(bind_concrete_input(net), x, status) or classify_motion(
        net, x, exponent_count, seed, max_operations, estimate_motion_scale(flow, start)
    )
    if throw and result.kind in _FAILURE_MESSAGES:
        raise ConvergenceError(f"No attractor was found. {_FAILURE_MESSAGES[result.kind]}")
    return result.scale_states(units)
