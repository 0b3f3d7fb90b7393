"""`compare_solvers`: the forward equation, a network's adjoint system, and the gradient methods."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ctrnn.core.labels import align_labels
from ctrnn.core.status import Status
from ctrnn.core.validation import get_batch_size, validate_count, validate_number, validate_patterns
from ctrnn.equilibrium import relax
from ctrnn.presentation.progress import open_progress_bar
from ctrnn.reports.comparison.gradients import benchmark_gradients, get_gradient_methods
from ctrnn.reports.comparison.problem import build_problem
from ctrnn.reports.comparison.report import Comparison
from ctrnn.reports.comparison.solvers import validate_solver_names
from ctrnn.reports.comparison.work_precision import REFERENCE_RTOL, benchmark_solvers
from ctrnn.spectrum import adjoint, stability
from ctrnn.systems.equations import VectorField
from ctrnn.systems.network import Network

_MIN_TARGET = 100 * REFERENCE_RTOL  # the reference must be much more accurate than the runs that it scores


def compare_solvers(
    net: Network | VectorField,
    times: Any,
    *,
    x0: Any = None,
    u: Any = None,
    y: Any = None,
    target: float = 1e-6,
    budget: float = 1.5,
    solvers: Sequence[str] | None = None,
    learning: bool = True,
    seed: int = 0,
    progress: bool | None = None,
) -> Comparison:
    """Time the built-in solvers and those of Diffrax and SciPy on one simulation, and recommend one.

    Args:
        net: A `Network` or a `VectorField`.
        times: The increasing output times (T,), at least two.
        x0: The initial state, (N,) or (K, N). Default 0.
        u: The input, as in `simulate`: constant, a `Signal` or a function of time. Default 0.
        y: The target output of the gradient's loss, (outputs,) or (K, outputs). Default: the equilibrium
            output ± 1, with random signs.
        target: The error at which the solvers are ranked, at least 1e-10. Default 1e-6.
        budget: The run time in seconds for each solver on each system, excluding compilation. Default 1.5.
        solvers: The names of the solvers, such as ["auto", "scipy:LSODA"]. Default: eleven of them.
        learning: Whether to also compare the gradient methods, and the solvers on a network's adjoint
            system, at the first pattern that converges to a stable equilibrium. Default True.
        seed: The seed of the default `y`. Default 0.
        progress: Whether to show a progress bar. Default: only on a terminal.

    Returns:
        The report, which prints as a summary and saves as HTML or JSON.

    Raises:
        ValueError: If `net` is a `Map`, or an argument is invalid or traced.
        ConvergenceError: If the reference solution fails or exceeds its time budget.
    """
    problem, names = build_problem(net, times, x0, u), validate_solver_names(solvers)
    target = validate_number("target", target, minimum=_MIN_TARGET)
    budget = validate_number("budget", budget, greater_than=0)
    rng = np.random.default_rng(validate_count("seed", seed, minimum=0))
    if y is not None:
        y = validate_patterns("y", align_labels("y", y, net.output_labels), net.output_size, "output")
        get_batch_size(y=y, x0=problem.x0)
    learning = learning and bool(jax.tree.leaves(net))  # a vector field may have no parameters
    task_count = len(names) + learning * (
        len(get_gradient_methods(net)) + len(names) * isinstance(net, Network)
    )
    with open_progress_bar("Comparing", task_count, progress) as update:
        forward, final_states = benchmark_solvers(problem, names, target, budget, update)
        fields = (net, len(problem.x0), problem.duration, target, budget, forward)
        if not learning or Status.STABLE.name not in forward.attractors:
            return Comparison(*fields)

        pattern = forward.attractors.index(Status.STABLE.name)
        final_input = problem.evaluate_inputs(problem.times[-1])[pattern]
        equilibrium = relax(net, u=final_input, x0=final_states[pattern])
        if y is None:
            y = equilibrium.output + rng.choice([-1.0, 1.0], net.output_size)
        y = y[pattern] if y.ndim == 2 else y
        backward = None
        if isinstance(net, Network):
            adjoint_network = adjoint(net, equilibrium.x, u=final_input)
            adjoint_problem = build_problem(adjoint_network, problem.times, None, y - equilibrium.output)
            backward, _ = benchmark_solvers(adjoint_problem, names, target, budget, update)

        # Under a time-varying input, only the final state is known to converge to this equilibrium.
        start = problem.x0[pattern] if isinstance(problem.u, np.ndarray) else final_states[pattern]
        spectrum = stability(net, equilibrium.x, u=final_input)
        dt = min(float(spectrum.max_euler_step) / 2, 1 / forward.fastest_rate)
        decay_steps = 1 / float(spectrum.margin) / dt
        gradients = benchmark_gradients(net, final_input, y, start, dt, decay_steps, target, budget, update)
        return Comparison(*fields, backward, gradients)
