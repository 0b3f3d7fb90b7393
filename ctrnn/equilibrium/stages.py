"""The search for equilibria, written once for concrete and for traced batches.

Each stage takes the patterns that the previous one left UNDECIDED: the attempts of the fast path, and then
the windows of accurate integration. A `Driver` supplies what differs between the two kinds of batch.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ctrnn.core.arrays import Array, get_namespace
from ctrnn.core.control_flow import run_while_loop
from ctrnn.core.status import Status
from ctrnn.equilibrium.fast_path import ATTEMPTS, Attempt, select_rows
from ctrnn.equilibrium.settings import RelaxationSettings
from ctrnn.equilibrium.windows import (
    MAX_WINDOWS,
    UNDECIDED,
    Window,
    build_window_tolerances,
    classify_timeout,
    classify_window,
    compute_divergence_scale,
    has_diverged,
    initialize_window,
    integrate_window,
    select_classification_candidates,
)
from ctrnn.spectrum.kinks import find_kinks
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow
from ctrnn.systems.scales import compute_relative_residual

T = TypeVar("T")

_ATTEMPT_TABLE = np.array(ATTEMPTS, "float32")
_TIME_RTOL = 1e-6  # the rounding error of a sum of window lengths in float32
_STABLE, _DIVERGED = int(Status.STABLE), int(Status.DIVERGED)  # NumPy compares plain integers faster


class RelaxationState(NamedTuple):
    """A batch (K, ...) during or after the search."""

    state: Array
    coefficients: Array  # the argument of `build_linearization` at `state`
    status: Array
    residual: Array
    counts: Array  # (K, 3): steps, evaluations, rejected steps
    step_size: Array  # (K, 1): of Richardson iteration, or 0 where the fast path found none
    margin: Array  # a lower bound on the smallest decay rate of a STABLE pattern, in units of 1 / max(tau)


class Driver(abc.ABC):
    """The operations that differ between a concrete and a traced batch."""

    settings: RelaxationSettings
    tol: Array

    @abc.abstractmethod
    def update_batch(
        self, mask: Array, function: Callable[..., T], flow: DynamicalSystem, arguments: tuple, results: T
    ) -> T:
        """Return `results`, with the rows in `mask` taken from `function(flow, *arguments)`."""

    @abc.abstractmethod
    def update_blocks(
        self, mask: Array, function: Callable[..., T], flow: DynamicalSystem, arguments: tuple, results: T
    ) -> T:
        """Like `update_batch`, for a function that builds matrices. It may get rows without a batch axis."""

    @abc.abstractmethod
    def run_attempt(self, flow: DynamicalSystem, state: Array, start: Array, tolerances: Array) -> Attempt:
        """Run the fast path from `state`. `start` determines the scales."""

    @abc.abstractmethod
    def classify_states(self, flow: DynamicalSystem, state: Array, floor: Array) -> tuple[Array, Array]:
        """Return the status and the margin of equilibria, within a call of `update_blocks`."""

    def prove_stability(self, mask: Array, attempt: Attempt) -> Array:
        """Return the rows in `mask` that a test cheaper than the eigenvalues proves stable."""
        return mask & False

    def retry_fast_path(
        self, flow: DynamicalSystem, start: Array, result: RelaxationState, window: Window
    ) -> RelaxationState:
        """Finish patterns that are near an equilibrium after a window, where that saves time."""
        return result

    def record_solver(self, name: str) -> None:  # noqa: B027
        """Record the solvers that ran, joined by "+"."""

    def record_check(self, name: str, mask: Array) -> None:  # noqa: B027
        """Record a stability test, if it applied to any row."""


def initialize_relaxation(start: Array, is_finite: Array) -> RelaxationState:
    """Return the state before the search. A pattern whose residual is not finite is DIVERGED."""
    xp, batch_size = get_namespace(start), len(start)
    zeros = xp.zeros(batch_size, start.dtype)
    status = xp.where(is_finite, xp.full(batch_size, UNDECIDED, "int32"), _DIVERGED)
    residual = xp.where(is_finite, zeros, np.nan)
    counts = xp.zeros((batch_size, 3), "int32")
    return RelaxationState(start, start, status, residual, counts, zeros[:, None], zeros)


def run_stages(
    driver: Driver, flow: DynamicalSystem, start: Array, result: RelaxationState
) -> RelaxationState:
    """Assign a status to every UNDECIDED pattern. `flow` has one constant for each row of `start`."""
    table = get_namespace(start).asarray(_ATTEMPT_TABLE)
    # A map is iterated exactly, so a more accurate attempt would only repeat the first.
    attempt_count = 1 if flow.is_discrete else len(table)

    def run_next_attempt(carry: tuple[Array, RelaxationState]) -> tuple[Array, RelaxationState]:
        index, result = carry
        mask = result.status == UNDECIDED
        return index + 1, try_fast_path(driver, flow, start, result, mask, start, table[index])

    def has_next_attempt(carry: tuple[Array, RelaxationState]) -> Array:
        return (carry[0] < attempt_count) & (carry[1].status == UNDECIDED).any()

    if driver.settings.uses_fast_path:
        result = run_while_loop(has_next_attempt, run_next_attempt, (0, result))[1]
    integrate = functools.partial(_integrate_windows, driver)
    return driver.update_batch(result.status == UNDECIDED, integrate, flow, (start, result), result)


def try_fast_path(
    driver: Driver,
    flow: DynamicalSystem,
    start: Array,
    result: RelaxationState,
    mask: Array,
    state: Array,
    tolerances: Array,
) -> RelaxationState:
    """Run one attempt from `state` for the patterns in `mask`, and accept those that it shows STABLE."""

    def run_rows(
        flow: DynamicalSystem, start: Array, state: Array, result: RelaxationState
    ) -> RelaxationState:
        driver.record_solver("iteration" if flow.is_discrete else "exponential")
        attempt = driver.run_attempt(flow, state, start, tolerances)
        return accept_attempt(driver, flow, start, result, attempt, "probe")

    return driver.update_batch(mask, run_rows, flow, (start, state, result), result)


def accept_attempt(
    driver: Driver, flow: DynamicalSystem, start: Array, result: RelaxationState, attempt: Attempt, check: str
) -> RelaxationState:
    """Accept the equilibria of `attempt` that are stable, by its own test `check` or by a further one."""
    xp, allows_cheap_test = get_namespace(start), driver.settings.check == "auto"
    is_stable = attempt.proved & allows_cheap_test
    if not isinstance(flow, NetworkFlow) and not flow.is_smooth:
        # The probe tests one side of a kink. For a network, the test of nonlinearity has covered the other.
        is_stable &= ~find_kinks(flow, attempt.state, flow.compute_scale_floor(start))
    driver.record_check(check, is_stable)
    is_candidate = attempt.converged & (result.status == UNDECIDED)
    if allows_cheap_test:
        is_stable |= driver.prove_stability(is_candidate & ~is_stable, attempt)

    def classify_rows(flow: DynamicalSystem, start: Array, state: Array) -> tuple[Array, Array]:
        status, margin = driver.classify_states(flow, state, flow.compute_scale_floor(start))
        return status == _STABLE, margin

    is_stable, margin = driver.update_blocks(
        is_candidate & ~is_stable, classify_rows, flow, (start, attempt.state), (is_stable, attempt.margin)
    )
    counts = xp.concatenate([result.counts[:, :2] + attempt.counts, result.counts[:, 2:]], axis=1)
    status = xp.full(len(start), _STABLE, "int32")
    accepted = RelaxationState(
        attempt.state, attempt.coefficients, status, attempt.residual, counts, attempt.step_size, margin
    )
    return select_rows(is_stable, accepted, result._replace(counts=counts))


class _WindowLoopState(NamedTuple):
    window_index: Array
    result: RelaxationState
    window: Window
    step_size: Array
    step_count: Array  # accepted and rejected


def _integrate_windows(
    driver: Driver, flow: DynamicalSystem, start: Array, result: RelaxationState
) -> RelaxationState:
    """Integrate accurately, one window after another, until each pattern has a status."""
    xp, settings = get_namespace(start), driver.settings
    tolerances = build_window_tolerances(driver.tol, uses_newton=settings.uses_newton)
    classify: Any = functools.partial(classify_window, tolerances=tolerances, classify=driver.classify_states)
    max_time, divergence_scale = settings.compute_max_time(flow), compute_divergence_scale(flow, start)

    def run_window(carry: _WindowLoopState) -> _WindowLoopState:
        index, result, window, step_size, step_count = carry
        result = driver.retry_fast_path(flow, start, result, window)
        mask = select_classification_candidates(flow, window, tolerances) & (result.status == UNDECIDED)
        status, state, margin = driver.update_blocks(
            mask, classify, flow, (window,), (result.status, result.state, result.margin)
        )
        is_timeout = (window.time >= max_time * (1 - _TIME_RTOL)) | (step_count >= settings.max_steps)
        is_timeout = (is_timeout | (index == MAX_WINDOWS)) & (status == UNDECIDED)
        status = xp.where(is_timeout, classify_timeout(window, divergence_scale), status)
        result, active_mask = result._replace(state=state, status=status, margin=margin), status == UNDECIDED
        if xp is np and not active_mask.any():
            return carry._replace(result=result)

        window, segment = integrate_window(
            flow,
            window,
            index,
            active_mask,
            tolerances,
            max_time=max_time,
            max_steps=settings.max_steps - (active_mask * step_count).max(),
            first_step=step_size,
            solver=settings.solver,
            dt=settings.dt,
            devices=settings.devices,
        )
        driver.record_solver(segment.solver)
        counts = (active_mask * xp.array([segment.steps, segment.evaluations, segment.rejected], "int32")).T
        diverged = active_mask & (segment.overflowed | has_diverged(window, divergence_scale))
        result = result._replace(
            state=xp.where(active_mask[:, None], segment.x, state),
            status=xp.where(diverged, _DIVERGED, status),
            counts=result.counts + counts,
        )
        step_count += counts[:, 0] + counts[:, 2]
        return _WindowLoopState(index + 1, result, window, segment.next_step, step_count)

    window = initialize_window(flow, start)
    initial = _WindowLoopState(0, result, window, window.time, xp.zeros(len(start), "int32"))
    result = run_while_loop(
        lambda carry: (carry.result.status == UNDECIDED).any(), run_window, initial
    ).result
    return result._replace(
        coefficients=flow.compute_coefficients(result.state),
        residual=compute_relative_residual(flow, result.state, window.floor),
    )
