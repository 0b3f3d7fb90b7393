"""Running the compiled kernels on concrete batches."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ctrnn.core.arrays import Array, compute_padded_size
from ctrnn.equilibrium.cayley import prove_stability_by_squaring
from ctrnn.equilibrium.fast_path import ATTEMPTS, Attempt, prepare_attempt, run_attempt
from ctrnn.equilibrium.refinement import LinearProblem, prepare_refinement, refine_solution
from ctrnn.execution.compilation import can_tune_xla
from ctrnn.execution.devices import Devices, is_cpu, run_batched, run_sequential
from ctrnn.execution.threads import THREAD_COUNT, limit_blas_threads
from ctrnn.systems.activations import BuiltinActivation
from ctrnn.systems.dynamical_system import DynamicalSystem
from ctrnn.systems.network_flow import NetworkFlow

_MAX_FUSED_SIZE = 256  # above it, the float32 weights exceed the cache of one core
_MAX_THREADED_SIZE = 1024  # above it, XLA parallelises each product, and copies of the weights cost memory
_MIN_WORK_PER_THREAD = 2**16  # weights times patterns: less takes no longer than dispatching to a thread
_PATTERN_OVERHEAD = 4096  # the fixed cost of a pattern, in weights
_CPU_CHUNK_ROWS = 16  # a larger chunk would only wait longer for its slowest pattern
_MAX_PADDED_SINGLE_SIZE = 16  # up to this state size, a single pattern shares the kernel of a chunk
_MAX_SQUARING_ROWS = 4
_BYTES_PER_VARIABLE = 256  # of working memory, in each pattern
_NO_CONSTANT = np.zeros(())


def _run_prepared(
    shared: Any, batch: Any, *, prepare: Callable[..., Any], function: Callable[..., Any]
) -> Any:
    return function(prepare(shared), batch)


class Kernels:
    """The kernels for one flow and batch. Any subset of the batch runs in the same shape."""

    def __init__(self, flow: DynamicalSystem, batch_size: int, tol: Array, devices: Devices) -> None:
        size, is_network = len(flow.tau), isinstance(flow, NetworkFlow)
        # One shared time constant needs one exponential in each step, and not one for every unit.
        tau = flow.tau[:1] if is_network and (flow.tau == flow.tau[0]).all() else flow.tau
        self.flow, self.tol = flow.replace_fields(constant=_NO_CONSTANT, tau=tau), tol
        rows_per_device = -(-batch_size // (len(devices) if devices else 1))
        is_chunked = is_cpu(devices) and (rows_per_device > 1 or size <= _MAX_PADDED_SINGLE_SIZE)
        self.layout: dict[str, Any] = {
            "devices": devices,
            "rows": _CPU_CHUNK_ROWS if is_chunked else compute_padded_size(rows_per_device),
            "threaded": is_cpu(devices) and size <= _MAX_THREADED_SIZE,
            "bytes_per_pattern": _BYTES_PER_VARIABLE * size,
        }
        has_builtin_activation = isinstance(getattr(flow, "activation", None), BuiltinActivation)
        self.is_fused = (
            has_builtin_activation and size <= _MAX_FUSED_SIZE and not devices and is_cpu() and can_tune_xla()
        )

    def run_attempt(self, state: Array, start: Array, constant: Array, tolerances: Array) -> Attempt:
        """Run the fast path with one row of ATTEMPTS."""
        shared = self.flow, self.tol, tolerances
        return self._run_kernel(prepare_attempt, run_attempt, shared, (state, start, constant))

    def refine_solution(self, flow: DynamicalSystem, problem: LinearProblem) -> tuple[Array, Array]:
        """Solve a linear system with the L of `flow`, and return whether each row converged too."""
        flow = flow.replace_pattern_data(jax.tree.map(lambda _: _NO_CONSTANT, flow.get_pattern_data()))
        shared = flow, self.tol, ATTEMPTS[-1].max_iterations
        return self._run_kernel(prepare_refinement, refine_solution, shared, problem)

    def prove_stability_by_squaring(self, slopes: Array) -> Array:
        """Return True for each row of a network's slopes that the Cayley transform proves stable."""
        layout: dict[str, Any] = self.layout | {"rows": min(self.layout["rows"], _MAX_SQUARING_ROWS)}
        with limit_blas_threads():  # the kernel's inverses are LAPACK's, whose idle threads spin
            return run_batched(prove_stability_by_squaring, self.flow, slopes, **layout)

    def _run_kernel(
        self, prepare: Callable[..., Any], kernel: Callable[..., Any], shared: Any, batch: tuple[Array, ...]
    ) -> Any:
        if not self.is_fused:
            return run_batched(_run_prepared, shared, batch, prepare=prepare, function=kernel, **self.layout)
        batch_size, size = batch[0].shape
        work = batch_size * (size**2 + _PATTERN_OVERHEAD)
        thread_count = min(max(work // _MIN_WORK_PER_THREAD, 1), THREAD_COUNT)
        return run_sequential(prepare, kernel, shared, batch, rows=-(-batch_size // thread_count))
