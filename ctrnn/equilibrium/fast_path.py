"""The fast path to an equilibrium: a low-accuracy transient, Newton's method, and a stability probe.

A small residual says nothing about the basin, since the flow is slow near every saddle and ghost. So Newton's
root is accepted only if the system is nearly linear over the whole remaining transient. The Euler steps that
solve for the correction bound that transient, and the probe measures the gain that decides how nearly. If the
test fails, the integration resumes. A pattern that never passes is left to the accurate integration.

Newton's method is inexact here, and accumulates those bounds, so it does not use `linalg.newton`. Products
run in the working precision of `refinement`, and only residuals in the full precision.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, get_namespace
from ctrnn.core.records import pytree_dataclass
from ctrnn.equilibrium.nonlinearity import (
    compute_negligible_slope,
    measure_activation_nonlinearity,
    sample_nonlinearity,
)
from ctrnn.equilibrium.refinement import (
    MAX_ROOT_TOLERANCE,
    MAX_ROUNDS,
    cast_to_working_precision,
    compute_residual_target,
    estimate_inverse_norm,
    solve_correction,
)
from ctrnn.equilibrium.richardson import POWER_ITERATION_COUNT, draw_probe, estimate_stable_step, run_probe
from ctrnn.equilibrium.transient import (
    EVALUATIONS_PER_STEP,
    FastPathTolerances,
    TransientState,
    initialize_transient,
    integrate_transient,
)
from ctrnn.spectrum.kinks import compute_kink_radius
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow
from ctrnn.systems.scales import compute_relative_norm, compute_tolerance_scale

# A start on a basin boundary shows a growth several times what each of these allows at its accuracy.
ATTEMPTS = (
    # step_error, max_growth, newton_threshold, max_steps, max_iterations, safety_factor
    FastPathTolerances(3e-3, 1.3, 0.02, 60, 600, 1.0),
    FastPathTolerances(1e-4, 8.0, 5e-3, 250, 1500, 0.85),
    FastPathTolerances(3e-6, 200.0, 2e-3, 1000, 6000, 0.7),
)
# An inactive relu unit zeroes its part of a perturbation, so the growth is underestimated. Every system but a
# network with a smooth activation therefore takes more accurate steps, and more of them.
_NONSMOOTH_ERROR_DIVISOR, _NONSMOOTH_STEP_FACTOR = 30, 3
_MAX_PROBED_TAU_RATIO = 12.0  # beyond this, Euler steps with the true tau are slower than tests on matrices
_MAX_LOOP_GAIN = 0.25  # nonlinearity times feedback gain; a saddle lies at 1
_STIFF_RADIUS_FACTOR = 8  # widens the remaining transient where the iteration ignores tau and gives no bound
_MIN_THRESHOLD = 3e-6  # the smallest relative residual that float32 reaches
_MIN_REDUCTION, _MAX_REDUCTION = 0.05, 0.3  # of the threshold, each time that the integration resumes
_MIN_MAGNITUDE, _MIN_FLOOR = 1e-18, 1e-26  # scales whose rounding errors are still normal float32 numbers
_PROBE_DECAY = 20  # e-folds that the probe loses, at least
_MODE_DECAY = 12  # e-folds that every mode loses, unless it started below 2e-4
# The first estimate of ‖L⁻¹‖ is this times the norm of a row of W, up to a limit that rounding allows.
_TYPICAL_INVERSE_NORM, _MAX_ROW_NORM = 3, 100
_MIN_RTOL, _MAX_RTOL = 1e-5, 0.03  # of one correction: float32's limit, and the least useful reduction
# Newton's target is below the residual that is required, since the probe may still raise ‖L⁻¹‖.
_TARGET_SAFETY, _STOPPING_SAFETY, _SAFETY_EXPONENT = 2, 1.3, -8
_DIAGNOSTIC_COUNT = 7


@pytree_dataclass
class Attempt:
    """A batch after one attempt. A pattern that `converged` and is not `proved` needs a stability test."""

    state: Array
    coefficients: Array
    diagnostics: Array  # in one array, because each array that leaves a kernel costs time

    @property
    def residual(self) -> Array:
        """The relative residual."""
        return self.diagnostics[:, 0]

    @property
    def converged(self) -> Array:
        """Whether `state` is the equilibrium that the flow approaches."""
        return self.diagnostics[:, 1] > 0

    @property
    def proved(self) -> Array:
        """Whether the linearisation at `state` is also known to be stable."""
        return self.diagnostics[:, 2] > 0

    @property
    def counts(self) -> Array:
        """The numbers of steps and of evaluations, of shape (K, 2)."""
        return self.diagnostics[:, 3:5].astype("int32")

    @property
    def step_size(self) -> Array:
        """The step size (K, 1) of Richardson iteration, which suits the adjoint too."""
        return self.diagnostics[:, 5:6]

    @property
    def margin(self) -> Array:
        """A lower bound on the smallest decay rate, in units of 1 / max(tau), where `proved` holds."""
        return self.diagnostics[:, 6]


class AttemptSetup(NamedTuple):
    """The arguments of `run_attempt` that all patterns share."""

    flow: DynamicalSystem
    working_flow: DynamicalSystem
    tol: Array
    tolerances: FastPathTolerances
    probe: Array
    negligible_slope: Array | None
    inverse_norm: Array
    uses_true_tau: Array
    leak: Array  # min(tau) / tau, or 1 where the time constants lie too far apart


def prepare_attempt(shared: tuple[DynamicalSystem, Array, Array]) -> AttemptSetup:
    """Return the setup for a flow, `tol`, and one row of ATTEMPTS as an array."""
    flow, tol, values = shared
    working_flow, tolerances = cast_to_working_precision(flow), FastPathTolerances(*values)
    tau, tightest = working_flow.tau, ATTEMPTS[-1]
    if isinstance(working_flow, NetworkFlow):
        row_norms = working_flow.weights.compute_row_norms(2)
        size, negligible_slope = len(row_norms), compute_negligible_slope(working_flow)
        inverse_norm = _TYPICAL_INVERSE_NORM * row_norms.max().clip(1, _MAX_ROW_NORM)
    else:
        size, negligible_slope, inverse_norm = len(tau), None, _TYPICAL_INVERSE_NORM
        # The nonlinearity is only sampled, so Newton's method starts closer to the equilibrium.
        tolerances = tolerances._replace(newton_threshold=tightest.newton_threshold)
    if not (isinstance(flow, NetworkFlow) and flow.is_smooth):
        step_error: Array = jnp.maximum(tolerances.step_error / _NONSMOOTH_ERROR_DIVISOR, tightest.step_error)
        max_steps = _NONSMOOTH_STEP_FACTOR * tolerances.max_steps
        tolerances = tolerances._replace(step_error=step_error, max_steps=max_steps)
    uses_true_tau = tau.min() * _MAX_PROBED_TAU_RATIO >= tau.max()
    return AttemptSetup(
        flow,
        working_flow,
        jnp.minimum(tol, MAX_ROOT_TOLERANCE),
        tolerances,
        draw_probe(working_flow, size).astype(tau.dtype),
        negligible_slope,
        inverse_norm,
        uses_true_tau,
        jnp.where(uses_true_tau, tau.min() / tau, 1),
    )


class _AttemptState(NamedTuple):
    transient: TransientState
    threshold: Array  # the relative residual to integrate to; infinite for a pattern that is finished
    inverse_norm: Array  # an estimate of ‖L⁻¹‖, which converts a residual to a distance
    attempt: Attempt


def run_attempt(setup: AttemptSetup, batch: tuple[Array, Array, Array]) -> Attempt:
    """Find the stable equilibrium for each current state, original start and constant of a batch."""
    state, start, constant = batch
    dtype, tolerances = setup.working_flow.tau.dtype, setup.tolerances
    working_flow = setup.working_flow.replace_constant(constant.astype(dtype))
    setup = setup._replace(flow=setup.flow.replace_constant(constant), working_flow=working_flow)
    floor = working_flow.compute_scale_floor(start.astype(dtype))
    arrays = constant, start, floor.astype(start.dtype)
    magnitudes = jnp.stack([abs(array).max(axis=1, initial=0) for array in arrays])
    is_representable = ((magnitudes == 0) | (magnitudes > _MIN_MAGNITUDE)).all(axis=0)
    floor = floor.clip(_MIN_FLOOR)
    initial = _AttemptState(
        initialize_transient(
            working_flow, state.astype(dtype), floor, setup.probe, tolerances.step_error, is_representable
        ),
        jnp.full(len(state), tolerances.newton_threshold, dtype),
        jnp.full(len(state), setup.inverse_norm, state.dtype),
        Attempt(state, state, jnp.zeros((len(state), _DIAGNOSTIC_COUNT), state.dtype)),
    )

    def run_round(current: _AttemptState) -> _AttemptState:
        return select_rows(current.threshold < jnp.inf, _run_round(setup, current, state, floor), current)

    return jax.lax.while_loop(lambda current: (current.threshold < jnp.inf).any(), run_round, initial).attempt


def _run_round(setup: AttemptSetup, current: _AttemptState, state: Array, floor: Array) -> _AttemptState:
    """Integrate to the current threshold, run Newton's method and the probe, and decide whether to resume."""
    flow, tolerances, leak, dtype = setup.working_flow, setup.tolerances, setup.leak, floor.dtype
    transient = integrate_transient(flow, current.transient, floor, current.threshold, tolerances)
    active_mask = transient.is_reliable & (current.threshold < jnp.inf)
    guess = jnp.where(transient.step_count[:, None] == 0, state, transient.state)
    if flow.is_discrete:
        step_size, evaluations_per_step = jnp.ones((len(state), 1), dtype), 2
    else:
        operator = flow.build_linearization(transient.coefficients)
        evaluations_per_step = EVALUATIONS_PER_STEP
        step_size = tolerances.safety_factor * estimate_stable_step(operator, setup.probe, transient.scale)
    guess_scale = compute_tolerance_scale(guess, transient.scale.astype(guess.dtype))
    newton = _run_newton(setup, guess, guess_scale, floor, step_size, current.inverse_norm, active_mask)

    state_scale = flow.compute_state_scale(newton.state.astype(dtype), floor)
    decays, probe = run_probe(
        flow.build_linearization(newton.coefficients.astype(dtype)),
        setup.probe,
        step_size * leak,
        state_scale,
        newton.is_valid & ~newton.active_mask,
        tolerances.max_iterations / leak.min(),
    )
    # The probe also excites any slow or amplified mode that the residuals lack.
    iteration_count = probe.iteration_count.astype(dtype)
    duration = step_size[:, 0] * leak.min() * iteration_count
    decay_time = duration / _PROBE_DECAY
    probe_gain = jnp.where(decays, jnp.maximum(probe.feedback_variation.max(axis=1), decay_time), 0)
    loop_gain = newton.nonlinearity * jnp.maximum(newton.feedback_gain, probe_gain)
    is_linear = loop_gain <= _MAX_LOOP_GAIN

    scale = compute_tolerance_scale(newton.state, state_scale.astype(guess.dtype))
    residual = compute_relative_norm(newton.residual, scale)
    inverse_norm = jnp.maximum(abs(probe.solution).max(axis=1), decay_time).astype(guess.dtype)
    inverse_norm = inverse_norm.clip(setup.inverse_norm / _TYPICAL_INVERSE_NORM)
    is_accurate = residual <= compute_residual_target(setup.tol, inverse_norm)

    # The nonlinearity shrinks with the residual, except for relu, where it is constant or zero.
    reduction = jnp.nan_to_num(_MAX_LOOP_GAIN / 2 / loop_gain).clip(_MIN_REDUCTION, _MAX_REDUCTION)
    threshold = reduction * compute_relative_norm(transient.residual, transient.scale)
    should_resume = active_mask & (~is_linear | (decays & ~is_accurate)) & (threshold > _MIN_THRESHOLD)

    converged = decays & is_linear & is_accurate
    proved = converged & setup.uses_true_tau
    margin = jnp.where(proved, -jnp.expm1(-_MODE_DECAY / iteration_count) * iteration_count / duration, 0)
    evaluation_count = evaluations_per_step * (transient.step_count - current.transient.step_count)
    evaluation_count += current.attempt.counts[:, 1] + POWER_ITERATION_COUNT * (not flow.is_discrete)
    evaluation_count += newton.evaluation_count + probe.iteration_count
    columns = residual, converged, proved, transient.step_count, evaluation_count, step_size[:, 0], margin
    rescaled_inverse_norm = jnp.where(decays, inverse_norm * compute_relative_norm(guess_scale, scale), 0)
    return _AttemptState(
        transient,
        jnp.where(should_resume, threshold, jnp.inf),
        jnp.maximum(current.inverse_norm, rescaled_inverse_norm),
        Attempt(newton.state, newton.coefficients, jnp.stack(columns, axis=1, dtype=guess.dtype)),
    )


class _NewtonState(NamedTuple):
    state: Array
    coefficients: Array
    residual: Array
    radius: Array  # bounds each drive's distance from its equilibrium over the remaining transient
    nonlinearity: Array
    feedback_gain: Array
    inverse_norm: Array
    active_mask: Array
    is_valid: Array
    evaluation_count: Array


def _run_newton(
    setup: AttemptSetup,
    guess: Array,
    scale: Array,
    floor: Array,
    step_size: Array,
    inverse_norm: Array,
    active_mask: Array,
) -> _NewtonState:
    flow, tol, tolerances = setup.flow, setup.tol, setup.tolerances
    safety = jnp.asarray(tolerances.safety_factor**_SAFETY_EXPONENT, guess.dtype)

    def measure_nonlinearity(state: Array, radius: Array) -> Array:
        if not isinstance(flow, NetworkFlow):
            state_scale = flow.compute_state_scale(state, floor)
            return sample_nonlinearity(flow, state, guess, radius, state_scale)
        drive = flow.compute_drive(state)
        kink_radius = 0 if flow.is_smooth else compute_kink_radius(flow, drive, floor)
        return measure_activation_nonlinearity(flow, drive, radius + kink_radius, setup.negligible_slope)

    def take_step(carry: tuple[_NewtonState, Array]) -> tuple[_NewtonState, Array]:
        current, step_index = carry
        norm = compute_relative_norm(current.residual, scale)
        # On a nonlinear equation, solving beyond the square of the residual gains nothing.
        target = compute_residual_target(tol, _TARGET_SAFETY * safety * current.inverse_norm)
        rtol = jnp.maximum(norm / 2, target / norm / 2).clip(_MIN_RTOL, _MAX_RTOL)
        leak = jnp.where(step_index == 0, setup.leak, 1)  # later corrections are negligible for the radius
        arguments = current.coefficients, current.residual, step_size * leak, scale, current.active_mask, rtol
        correction = solve_correction(setup.working_flow, *arguments, tolerances.max_iterations / leak.min())
        state = current.state + correction.solution
        residual, coefficients = flow.compute_residual(state), flow.compute_coefficients(state)

        radius_factor = jnp.where(setup.uses_true_tau, 1, _STIFF_RADIUS_FACTOR)
        radius = current.radius + radius_factor * correction.drive_variation
        nonlinearity = measure_nonlinearity(state, radius)
        gain = compute_relative_norm(correction.feedback_variation, scale) / norm
        gain = jnp.fmax(current.feedback_gain, gain)
        inverse_norm = estimate_inverse_norm(correction, step_size * leak.min(), scale, norm)
        inverse_norm = jnp.fmax(current.inverse_norm, inverse_norm)

        new_norm = compute_relative_norm(residual, scale)
        converged = new_norm <= compute_residual_target(tol, _STOPPING_SAFETY * safety * inverse_norm)
        is_valid = (correction.residual_norm <= rtol) & (converged | (new_norm < norm / 2))
        is_valid &= nonlinearity * gain <= _MAX_LOOP_GAIN
        count = current.evaluation_count + correction.iteration_count + 1
        estimates = radius, nonlinearity, gain, inverse_norm
        updated = _NewtonState(
            state, coefficients, residual, *estimates, is_valid & ~converged, is_valid, count
        )
        return select_rows(current.active_mask, updated, current), step_index + 1

    ones = jnp.ones(len(guess), guess.dtype)
    initial = _NewtonState(
        guess,
        flow.compute_coefficients(guess),
        flow.compute_residual(guess),
        radius=0 * guess,
        nonlinearity=0 * ones,
        feedback_gain=ones,
        inverse_norm=inverse_norm,
        active_mask=active_mask,
        is_valid=active_mask,
        evaluation_count=ones.astype("int32"),
    )
    return jax.lax.while_loop(
        lambda carry: carry[0].active_mask.any() & (carry[1] < MAX_ROUNDS), take_step, (initial, 0)
    )[0]


def select_rows(mask: Array, new: Any, old: Any) -> Any:
    """Return the rows of the pytree `new` where `mask` (K,) holds, and otherwise those of `old`."""
    if (xp := get_namespace(mask)) is np and mask.all():
        return new
    return jax.tree.map(
        lambda new, old: xp.where(mask.reshape(-1, *[1] * (old.ndim - 1)), new, old).astype(old.dtype),
        new,
        old,
    )
