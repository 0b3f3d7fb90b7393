"""`ctrnn compare`: the solver comparison for a network."""

from pathlib import Path
from typing import Annotated

import typer

from ctrnn.cli import common, systems
from ctrnn.cli.systems import VALUES_HELP, NetworkOptions
from ctrnn.files.options import TableOptions

_PATH_HELP = "A saved network or memory, or a weight matrix in any table format."
_DEFAULT_DURATION = 20  # in units of the largest time constant
_TIME_POINT_COUNT = 101


@common.add_table_options
@systems.add_network_options
def run_compare(
    path: Annotated[Path, typer.Argument(metavar="NETWORK", help=_PATH_HELP)],
    report_path: common.ReportPath = None,
    as_json: common.JsonFlag = False,
    duration: Annotated[
        float | None, typer.Option(help="The simulated time (default: 20 times the largest tau).")
    ] = None,
    x0: Annotated[
        str | None, typer.Option(help=f"The initial state (default: random): {VALUES_HELP}.")
    ] = None,
    u: Annotated[
        str | None, typer.Option("--u", help=f"The constant input (default 0): {VALUES_HELP}.")
    ] = None,
    target: Annotated[float, typer.Option(help="The error at which solvers are ranked.")] = 1e-6,
    budget: Annotated[float, typer.Option(help="The time limit in seconds, per solver and system.")] = 1.5,
    solvers: Annotated[
        str | None, typer.Option(help="The solvers to compare, such as auto,scipy:BDF.")
    ] = None,
    learning: Annotated[bool, typer.Option(help="Also compare the adjoint system and gradients.")] = True,
    seed: common.Seed = 0,
    *,
    network_options: NetworkOptions,
    table_options: TableOptions,
) -> None:
    """Time every solver on a network, and recommend one."""
    common.validate_paths(
        [path, *systems.list_value_files(network_options.bias, network_options.tau, x0, u)],
        report=report_path,
    )

    import numpy as np

    from ctrnn.core.validation import validate_number
    from ctrnn.reports.comparison import compare_solvers
    from ctrnn.systems.network import Network

    source = systems.read_network(path, network_options, table_options)
    net = source if isinstance(source, Network) else source.network
    initial_state = systems.read_values("--x0", x0, table_options, path)
    inputs = systems.read_values("--u", u, table_options, path)
    if initial_state is None:  # zero is often an equilibrium, where every solver is exact
        initial_state = np.random.default_rng(seed).uniform(-0.5, 0.5, net.size)
    if inputs is not None and inputs.ndim == 2 and initial_state.ndim < 2:
        initial_state = np.broadcast_to(net.validate_state(initial_state), (len(inputs), net.size))
    end_time = (
        _DEFAULT_DURATION * net.tau.max()
        if duration is None
        else validate_number("--duration", duration, greater_than=0)
    )
    report = compare_solvers(
        net,
        np.linspace(0, end_time, _TIME_POINT_COUNT),
        x0=initial_state,
        u=inputs,
        target=target,
        budget=budget,
        solvers=None if solvers is None else [name.strip() for name in solvers.split(",")],
        learning=learning,
        seed=seed,
    )
    common.write_report(report, report_path, as_json)
