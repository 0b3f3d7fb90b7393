"""The driver for concrete batches: each stage compiles only when needed, and runs only on its own rows."""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.equilibrium.fast_path import ATTEMPTS, Attempt
from ctrnn.equilibrium.kernels import Kernels
from ctrnn.equilibrium.settings import RelaxationSettings
from ctrnn.equilibrium.stages import (
    Driver,
    RelaxationState,
    accept_attempt,
    initialize_relaxation,
    run_stages,
    try_fast_path,
)
from ctrnn.equilibrium.windows import UNDECIDED, Window
from ctrnn.equilibrium.winner_take_all import is_winner_take_all, solve_winner_take_all
from ctrnn.spectrum.states import classify_states
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow
from ctrnn.systems.scales import compute_relative_norm

T = TypeVar("T")

_MIN_TOL = 1e-14  # the smallest that float64 attains
_MAX_MATRIX_ENTRIES = 2**22  # in memory at once: 32 MB
_MIN_ITERATIVE_SIZE = 32  # below it, dense Newton steps and eigenvalues cost less than another kernel call
_NEWTON_ONLY = ATTEMPTS[-1]._replace(max_steps=-1)


class EagerRelaxation(Driver):
    """The relaxation of starts (K, N) under a flow with one constant for each. Use it under `use_float64()`.

    Attributes:
        result: The batch after the search.
        solver_names: The solvers that ran, in order, as keys.
        check_names: The stability tests that ran, likewise.
    """

    def __init__(self, flow: DynamicalSystem, start: Array, settings: RelaxationSettings) -> None:
        self.flow, self.start, self.settings = flow, start, settings
        self.tol = np.float64(max(settings.tol, _MIN_TOL))
        self.kernels = Kernels(flow, len(start), self.tol, settings.devices)
        self.solver_names: dict[str, None] = {}
        self.check_names: dict[str, None] = {}
        is_finite = isinstance(flow, NetworkFlow) or np.isfinite(flow.compute_residual(start)).all(axis=1)
        result = initialize_relaxation(start.copy(), is_finite)
        with np.errstate(all="ignore"):
            if settings.uses_fast_path and is_winner_take_all(flow):
                self.record_solver("winner_take_all")
                attempt = solve_winner_take_all(flow, start)
                result = accept_attempt(self, flow, start, result, attempt, "triangular")
            self.result = run_stages(self, flow, start, result)

    def compute_margins(self, required: Array) -> Array:
        """Return each smallest decay rate, or a lower bound on it where that is at least `required`."""

        def compute_margin(flow: DynamicalSystem, start: Array, state: Array) -> Array:
            return classify_states(flow, state, flow.compute_scale_floor(start))[1]

        result, unit = self.result, self.flow.tau.max()
        mask, arguments = result.margin / unit < required, (self.start, result.state)
        return self.update_blocks(mask, compute_margin, self.flow, arguments, result.margin) / unit

    def update_batch(
        self, mask: Array, function: Callable[..., T], flow: DynamicalSystem, arguments: tuple, results: T
    ) -> T:
        """Call `function` once, on the rows in `mask`."""
        return _update_rows(mask, function, flow, arguments, results, len(mask))

    def update_blocks(
        self, mask: Array, function: Callable[..., T], flow: DynamicalSystem, arguments: tuple, results: T
    ) -> T:
        """Call `function` on so few rows at a time that their matrices fit in memory."""
        block_size = max(_MAX_MATRIX_ENTRIES // len(flow.tau) ** 2, 1)
        return _update_rows(mask, function, flow, arguments, results, block_size)

    def run_attempt(self, flow: DynamicalSystem, state: Array, start: Array, tolerances: Array) -> Attempt:
        """Call the compiled fast path."""
        return self.kernels.run_attempt(state, start, flow.constant, tolerances)

    def classify_states(self, flow: DynamicalSystem, state: Array, floor: Array) -> tuple[Array, Array]:
        """Classify a block of equilibria by their eigenvalues."""
        self.check_names["eigenvalues"] = None
        return classify_states(flow, state, floor)

    def prove_stability(self, mask: Array, attempt: Attempt) -> Array:
        """Test a large network by squaring its Cayley transform."""
        is_stable = np.zeros_like(mask)
        if isinstance(self.flow, NetworkFlow) and len(self.flow.tau) >= _MIN_ITERATIVE_SIZE and mask.any():
            is_stable[mask] = self.kernels.prove_stability_by_squaring(attempt.coefficients[mask])
            self.check_names["squaring"] = None
        return is_stable

    def retry_fast_path(
        self, flow: DynamicalSystem, start: Array, result: RelaxationState, window: Window
    ) -> RelaxationState:
        """Finish a large system without matrices, where the accurate integration has brought it near."""
        if not (self.settings.uses_fast_path and len(flow.tau) >= _MIN_ITERATIVE_SIZE and window.time.any()):
            return result
        residual = compute_relative_norm(flow.compute_residual(window.state), window.scale)
        mask = (residual < _NEWTON_ONLY.newton_threshold) & (result.status == UNDECIDED)
        return try_fast_path(self, flow, start, result, mask, window.state, np.array(_NEWTON_ONLY, "float32"))

    def record_solver(self, name: str) -> None:
        """Add to `solver_names`."""
        self.solver_names |= dict.fromkeys(filter(None, name.split("+")))

    def record_check(self, name: str, mask: Array) -> None:
        """Add to `check_names`."""
        if mask.any():
            self.check_names[name] = None


def _update_rows(
    mask: Array,
    function: Callable[..., T],
    flow: DynamicalSystem,
    arguments: tuple,
    results: T,
    block_size: int,
) -> T:
    if not (count := np.count_nonzero(mask)):
        return results
    if count == len(mask) <= block_size:
        return function(flow, *arguments)
    results, indices = jax.tree.map(np.array, results), np.flatnonzero(mask)
    for first in range(0, count, block_size):
        rows = indices[first : first + block_size]
        block = jax.tree.map(lambda leaf, rows=rows: leaf[rows], arguments)
        updates = function(flow.select_patterns(rows), *block)
        for output, update in zip(jax.tree.leaves(results), jax.tree.leaves(updates), strict=True):
            output[rows] = update
    return results
