"""Steady states of a fitted model, and its linearisation there.

The members do not interact, so each is solved separately. A free run from the mean state of training selects
the attractor, and Newton's method refines it. Where that fails, Newton's method starts from other states of
training. Both run in NumPy, so that a report does not wait for the compilation of `ctrnn.relax`.
"""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, convert_to_numpy
from ctrnn.core.precision import use_float64
from ctrnn.core.records import format_value, pytree_dataclass
from ctrnn.core.status import ConvergenceError
from ctrnn.linalg.newton import run_newton
from ctrnn.spectrum.linearization import stability
from ctrnn.systems.equations import Map
from discrete.identification.rollout import WEIGHT_KEYS
from discrete.identification.runtime import (
    ModelArrays,
    advance_state,
    compute_jacobian,
    compute_output,
    standardize_signal,
)
from discrete.identification.state_map import build_state_map, flatten_state

if TYPE_CHECKING:
    from scipy.signal import StateSpace

_TOLERANCE = 1e-9  # on a Newton step and on the residual, relative to the standardised state
_MAX_NEWTON_STEPS = 50
_MAX_TRANSIENT_ROWS = 2000  # bounds the cost for a slow or oscillating model
_TRANSIENT_TOLERANCE = 1e-7  # on the change of the standardised state in one row
_INTEGRATOR_TOLERANCE = 1e-12  # an integrator's weights are fixed in training, so only rounding changes them
# A free pole that is fitted to an integrator is not exactly 1. Within this distance its time constant exceeds
# a million rows, and the static gain would be set by the noise.
_UNIT_POLE_TOLERANCE = 1e-6


@pytree_dataclass
class SteadyState:
    """A model's equilibrium under a constant input. For a batch, every field has a leading axis K.

    Attributes:
        y: The outputs (outputs,) in physical units. NaN if no steady state was found.
        x: The state (N,) of `model.to_map()`.
        stable: Whether the equilibrium of every member network attracts.
        stable_fraction: The fraction of members whose equilibrium attracts. Above one half, the others
            have only a bounded effect on a run.
    """

    y: np.ndarray
    x: np.ndarray
    stable: Any
    stable_fraction: Any


def _find_integrators(arrays: ModelArrays) -> np.ndarray:
    """Return for each member whether its first state is a sum that only the outputs read."""
    unit_count, state_count = arrays["from_hidden"].shape[1], arrays["from_state"].shape[1]
    expected = np.arange(unit_count + state_count) == unit_count
    return np.abs(arrays["from_state"][:, 0, : len(expected)] - expected).max(axis=1) <= _INTEGRATOR_TOLERANCE


def _is_linear_with_unit_pole(arrays: ModelArrays) -> bool:
    """Return whether the model is linear and some member has a pole at 1, in any basis of its states."""
    if arrays["from_hidden"].any():
        return False
    unit_count, state_count = arrays["from_hidden"].shape[1], arrays["from_state"].shape[1]
    poles = np.linalg.eigvals(arrays["from_state"][:, :, unit_count : unit_count + state_count])
    return bool((np.abs(poles - 1) < _UNIT_POLE_TOLERANCE).any())


def _advance_member(x: Array, taps: Array, weights: ModelArrays) -> Array:
    return advance_state(weights, x[None, None], taps[None], jnp)[0][0, 0, : len(x)]


def _simulate_transient(arrays: ModelArrays, taps: np.ndarray) -> np.ndarray:
    """Return the states (members, K, states) at the end of a free run under constant taps (K, taps)."""
    x = np.repeat(arrays["guesses"].mean(axis=1, keepdims=True), len(taps), axis=1)
    for _ in range(_MAX_TRANSIENT_ROWS):
        previous, x = x, advance_state(arrays, x, taps)[0][..., : x.shape[-1]]
        if not (np.abs(x - previous) > _TRANSIENT_TOLERANCE).any():
            break
    return x


def _refine_fixed_points(weights: ModelArrays, taps: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Run Newton's method for one member from `starts` (K, states). Rows that do not converge are NaN."""
    state_count = starts.shape[1]

    def compute_residual(x: np.ndarray) -> np.ndarray:
        return advance_state(weights, x[None], taps)[0][0, :, :state_count] - x

    def compute_step(x: np.ndarray, residual: np.ndarray) -> np.ndarray:
        jacobian = compute_jacobian(weights, "from_state", advance_state(weights, x[None], taps)[1])
        matrix = np.eye(state_count) - np.nan_to_num(jacobian[0, :, :, :state_count].mT)
        return (np.linalg.pinv(matrix) @ residual[..., None])[..., 0]

    def compute_norm(step: np.ndarray, x: np.ndarray) -> np.ndarray:
        return np.abs(step).max(axis=-1) / np.abs(x).max(axis=-1, initial=1)

    options: dict[str, Any] = {"tolerance": _TOLERANCE, "max_steps": _MAX_NEWTON_STEPS, "damped": True}
    result = run_newton(compute_residual, compute_step, starts, compute_norm=compute_norm, **options)
    # With a singular matrix, the least-squares step is small although the residual is not.
    error = np.maximum(result.step_norm, compute_norm(compute_residual(result.x), result.x))
    return np.where(error[:, None] <= _TOLERANCE, result.x, np.nan)


def _solve_member(
    arrays: ModelArrays, member: int, taps: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return one member's fixed points (K, states), NaN where none was found, and whether each is stable."""
    weights = {name: arrays[name][member : member + 1] for name in WEIGHT_KEYS}
    x = _refine_fixed_points(weights, taps, starts)
    for sample in arrays["guesses"][member]:
        if (rows := np.flatnonzero(np.isnan(x[:, 0]))).size:
            x[rows] = _refine_fixed_points(weights, taps[rows], np.tile(sample, (len(rows), 1)))
    system = Map(_advance_member, x.shape[1], input_size=taps.shape[1], parameters=weights)
    return x, ~np.isnan(x[:, 0]) & stability(system, np.nan_to_num(x), u=taps).stable


def _solve_members(arrays: ModelArrays, u: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return x (members, K, states), the standardised outputs and the stability, for inputs u (K, inputs)."""
    taps = standardize_signal(arrays, "u", u)[:, arrays["taps"][:, 0]]
    with np.errstate(all="ignore"):  # the run of an unstable member overflows
        starts = _simulate_transient(arrays, taps)
        solutions = [_solve_member(arrays, member, taps, x) for member, x in enumerate(starts)]
    x, is_stable = map(np.array, zip(*solutions, strict=True))
    return x, advance_state(arrays, x, taps)[0][..., x.shape[-1] :], is_stable


def _flatten_steady_state(arrays: ModelArrays, x: np.ndarray, u: np.ndarray) -> np.ndarray:
    history = np.tile(standardize_signal(arrays, "u", u), (arrays["taps"][:, 1].max(initial=0), 1))
    return flatten_state(arrays, x, history, np.empty(0))


def _require_solutions(x: np.ndarray, u: np.ndarray) -> None:
    if (is_missing := np.isnan(x[..., 0])).any():
        row = is_missing.any(axis=0).argmax()
        raise ConvergenceError(
            f"no steady state was found at u = {format_value(u[row])} for {is_missing[:, row].sum()} of "
            f"{len(x)} networks; keep u within model.input_range"
        )


def explain_missing_steady_state(arrays: ModelArrays) -> str | None:
    """Return why no input has a steady state, or None. `arrays` is from `remove_disturbance`."""
    if arrays["period"]:
        return f"it has a season of {arrays['period']} rows"
    if _find_integrators(arrays).any() or _is_linear_with_unit_pole(arrays):
        return "it contains an integrator, so its output depends on the whole history of the input"
    return None


def find_steady_states(arrays: ModelArrays, u: np.ndarray, *, throw: bool) -> SteadyState:
    """Find the steady states for a batch u (K, inputs). `arrays` is from `remove_disturbance`."""
    if (reason := explain_missing_steady_state(arrays)) is None:
        x, outputs, is_stable = _solve_members(arrays, u)
        if throw:
            _require_solutions(x, u)
        y = np.where(np.isnan(x).any(axis=(0, 2))[:, None], np.nan, compute_output(arrays, outputs))
        states = [_flatten_steady_state(arrays, x[:, row], u[row]) for row in range(len(u))]
        return SteadyState(y, np.array(states), is_stable.all(axis=0), is_stable.mean(axis=0))
    if throw:
        raise ConvergenceError(f"this model has no steady state: {reason}")
    system = build_state_map(arrays, 1.0)
    y, x = (np.full((len(u), size), np.nan) for size in (system.output_size, system.size))
    return SteadyState(y, x, np.zeros(len(u), bool), np.zeros(len(u)))


def _find_operating_point(arrays: ModelArrays, u: np.ndarray) -> np.ndarray:
    """Return the map's state at equilibrium, except that integrators are set to give the mean output."""
    if _is_linear_with_unit_pole(arrays):  # there is no equilibrium, and the Jacobians do not depend on x
        return _flatten_steady_state(arrays, arrays["guesses"].mean(axis=1), u)
    members, from_state = np.flatnonzero(_find_integrators(arrays)), arrays["from_state"].copy()
    from_state[members, 0] = 0
    x, outputs, _ = _solve_members(arrays | {"from_state": from_state}, u[None])
    _require_solutions(x, u[None])
    # Only models with one output have integrators.
    output_weights = arrays["from_state"][members, 0, -1]
    x[members, 0, 0] = -outputs[members, 0, -1] / np.where(output_weights, output_weights, np.inf)
    return _flatten_steady_state(arrays, x[:, 0], u)


@jax.jit
def _differentiate_map(system: Any, x: Array, u: Array) -> list[Array]:
    differentiate = functools.partial(jax.jacfwd, argnums=(0, 1))
    functions = system.function, system.output
    return [block for function in functions for block in differentiate(function)(x, u, system.parameters)]


def linearize_model(arrays: ModelArrays, u: np.ndarray, dt: float) -> "StateSpace":
    """Linearise the map at the operating point for u (inputs,). `arrays` is from `remove_disturbance`."""
    from scipy.signal import StateSpace

    x, system = _find_operating_point(arrays, u), build_state_map(arrays, dt)
    with use_float64():
        return StateSpace(*convert_to_numpy(_differentiate_map(system, x, u)), dt=dt)
