"""Selection of the solver stages for a run: their methods, their loops and their precision."""

import dataclasses
import functools
import sys
from typing import Any

import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.core.validation import validate_number
from ctrnn.execution.compilation import JAXLIB_RELEASE
from ctrnn.solvers.loops.stepping import SolverStage
from ctrnn.solvers.methods.collocation import Radau
from ctrnn.solvers.methods.equation import is_network
from ctrnn.solvers.methods.explicit import Euler, MapIteration, Tsit5
from ctrnn.solvers.methods.rosenbrock import Rodas
from ctrnn.systems.dynamical_system import DynamicalSystem

SCIPY_SOLVERS = tuple(f"scipy:{name}" for name in ("Radau", "BDF", "LSODA", "RK45", "DOP853"))
SOLVERS = ("auto", "explicit", "stiff", "euler", "rodas5p", "radau9", *SCIPY_SOLVERS)

# The state sizes at which the run times of the alternatives cross.
_MAX_FUSED_EXPLICIT_SIZE = 80
_MAX_FUSED_RODAS_SIZE = 48
_MAX_FUSED_RADAU_SIZE = 128 if JAXLIB_RELEASE < (0, 12) else 80  # as far as XLA tiles a product well
_MAX_RODAS_FIRST_SIZE = 24  # above it, Radau is tried before Rodas

# A switch is final and may need a compilation, so it takes repeated evidence and many remaining steps.
_EXPLICIT_STIFFNESS_THRESHOLD, _EXPLICIT_MIN_REMAINING_STEPS = 12, 500
_RADAU_STIFFNESS_THRESHOLD, _RADAU_MIN_REMAINING_STEPS = 3, 10  # plus N / 4, as a factorisation costs more
# A network is stiff from the start if max tau and the duration exceed these multiples of min tau.
_STIFF_TAU_RATIO, _STIFF_DURATION_RATIO = 100, 2000


def validate_solver(solver: Any, dt: Any = None) -> Any:
    """Validate `solver` and its fixed step size, and return `dt` as a number or None.

    Raises:
        ValueError: If the solver is unknown, or if it needs a `dt` that is missing or cannot use one.
    """
    dt = None if dt is None else validate_number("dt", dt, greater_than=0)
    if isinstance(solver, str) and solver in SOLVERS:
        if solver == "euler" and dt is None:
            raise ValueError("solver='euler' takes fixed steps: pass their size as dt")
        if solver in (*SCIPY_SOLVERS, "radau9") and dt is not None:
            raise ValueError(f"solver={solver!r} chooses its own steps: omit dt, or use solver='stiff'")
    # Diffrax is slow to import, and a caller with one of its solvers has imported it already.
    elif "diffrax" in sys.modules and isinstance(solver, sys.modules["diffrax"].AbstractSolver):
        from ctrnn.solvers.methods.diffrax_adapter import validate_diffrax_solver

        validate_diffrax_solver(solver, dt)
    else:
        raise ValueError(
            f"solver must be one of {', '.join(map(repr, SOLVERS))}, or a Diffrax solver object such as "
            f"diffrax.Dopri8(); got {solver!r}"
        )
    return dt


def is_scipy_solver(solver: Any) -> bool:
    """Return whether a validated solver is one of SciPy's."""
    return isinstance(solver, str) and solver in SCIPY_SOLVERS


def select_stages(
    solver: Any,
    flow: DynamicalSystem,
    dt: Array | None,
    *,
    allow_fusion: bool = False,
    allow_float32: bool = False,
) -> tuple[SolverStage, ...]:
    """Return the stages in the order in which they are tried, by increasing cost of a step."""
    state_size = len(flow.tau)
    if flow.is_discrete:
        return (
            SolverStage(MapIteration(), is_fused=allow_fusion and state_size <= _MAX_FUSED_EXPLICIT_SIZE),
        )
    if not isinstance(solver, str):
        from ctrnn.solvers.methods.diffrax_adapter import convert_to_method

        return (SolverStage(convert_to_method(solver)),)
    is_adaptive = dt is None
    allow_float32 = allow_float32 and is_adaptive and is_network(flow)
    return _build_stages(solver, state_size, is_adaptive, allow_fusion, allow_float32)


@functools.lru_cache(maxsize=256)
def _build_stages(
    solver: str, state_size: int, is_adaptive: bool, allow_fusion: bool, allow_float32: bool
) -> tuple[SolverStage, ...]:
    def build_stage(method_class: Any, max_fused_size: int) -> SolverStage:
        is_small = state_size <= max_fused_size
        method = method_class(uses_mixed_precision=allow_float32 and not is_small)
        return SolverStage(method, is_fused=allow_fusion and is_small)

    tsit5, radau = build_stage(Tsit5, _MAX_FUSED_EXPLICIT_SIZE), build_stage(Radau, _MAX_FUSED_RADAU_SIZE)
    fuses_rodas = allow_fusion and state_size <= _MAX_FUSED_RODAS_SIZE
    rodas = SolverStage(Rodas(is_fused=fuses_rodas), is_fused=fuses_rodas)
    euler = SolverStage(Euler(), is_fused=tsit5.is_fused)
    stages: list[tuple[SolverStage, int, float]] = []
    if solver == "auto":
        stages.append((tsit5, _EXPLICIT_STIFFNESS_THRESHOLD, _EXPLICIT_MIN_REMAINING_STEPS))
    if solver in ("auto", "stiff") and state_size > _MAX_RODAS_FIRST_SIZE and is_adaptive:
        stages.append((radau, _RADAU_STIFFNESS_THRESHOLD, _RADAU_MIN_REMAINING_STEPS + state_size / 4))
    last_stage = {"explicit": tsit5, "euler": euler, "radau9": radau}.get(solver, rodas)
    return tuple(
        dataclasses.replace(stage, index=index, stiffness_threshold=threshold, min_remaining_steps=min_steps)
        for index, (stage, threshold, min_steps) in enumerate([*stages, (last_stage, None, 0)])
    )


def select_traced_stages(
    solver: Any, flow: DynamicalSystem, dt: Array | None
) -> tuple[tuple[SolverStage, ...], str]:
    """Return the stages of a traced run, and a name that lists them all: which will run is not known yet."""
    if is_scipy_solver(solver) and not flow.is_discrete:
        raise ValueError(f"solver={solver!r} cannot run inside jax.jit, vmap or grad; use solver='stiff'")
    stages = select_stages(solver, flow, dt)
    return stages, "|".join(stage.method.name for stage in stages)


def select_first_stage(
    solver: Any, flow: DynamicalSystem, dt: Array | None, segment_duration: Array
) -> Array:
    """Return 1 where a network's tau shows that "auto" should skip the explicit stage, and otherwise 0."""
    if not isinstance(solver, str) or solver != "auto" or dt is not None or not is_network(flow):
        return 0
    min_tau = flow.tau.min()
    is_stiff = (flow.tau.max() > _STIFF_TAU_RATIO * min_tau) & (
        segment_duration > _STIFF_DURATION_RATIO * min_tau
    )
    return is_stiff.astype(np.int32)
