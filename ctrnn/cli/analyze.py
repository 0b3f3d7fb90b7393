"""`ctrnn analyze`: the stability report of a network, a memory or a PyTorch module."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ctrnn.cli import common, systems
from ctrnn.cli.systems import VALUES_HELP, NetworkOptions, TorchOptions
from ctrnn.files.options import TableOptions

_PATH_HELP = (
    "A saved network or memory, a weight matrix in any table format, "
    "or a PyTorch RNN, GRU or LSTM in a .safetensors or .npz file."
)
_PARAMETER_HELP = "Add a bifurcation diagram in gain, bias, tau, u, or an entry such as weights[0,1]."
_DT_HELP = (
    "Analyse the network's Euler steps of this size. For a PyTorch module: the time of one step (default 1)."
)


@common.add_table_options
@systems.add_torch_options
@systems.add_network_options
def run_analyze(
    path: Annotated[Path, typer.Argument(metavar="NETWORK", help=_PATH_HELP)],
    report_path: common.ReportPath = None,
    as_json: common.JsonFlag = False,
    u: Annotated[
        str | None, typer.Option("--u", help=f"The input: {VALUES_HELP}, one pattern per row.")
    ] = None,
    x0: Annotated[str | None, typer.Option(help=f"The initial states: {VALUES_HELP}.")] = None,
    dt: Annotated[float | None, typer.Option(help=_DT_HELP)] = None,
    parameter: Annotated[str | None, typer.Option(help=_PARAMETER_HELP)] = None,
    span: Annotated[str | None, typer.Option(help="The range of --parameter, as FIRST,LAST.")] = None,
    effort: Annotated[float, typer.Option(help="The factor by which every search limit is scaled.")] = 1.0,
    seed: common.Seed = 0,
    *,
    network_options: NetworkOptions,
    torch_options: TorchOptions,
    table_options: TableOptions,
) -> None:
    """Report a network's equilibria, their stability, and its other attractors."""
    value_files = systems.list_value_files(network_options.bias, network_options.tau, u, x0, span)
    common.validate_paths([path, *value_files], report=report_path)

    from ctrnn import analyze

    source: Any = systems.read_system(path, network_options, torch_options, table_options, dt)
    inputs = systems.read_values("--u", u, table_options, path)
    # For a system with one input, a vector is a batch.
    if inputs is not None and inputs.ndim == 1 and getattr(source, "network", source).input_size == 1:
        inputs = inputs[:, None]
    report = analyze(
        source,
        u=inputs,
        x0=systems.read_values("--x0", x0, table_options, path),
        parameter=parameter,
        span=systems.read_values("--span", span, table_options),
        seed=seed,
        effort=effort,
    )
    common.write_report(report, report_path, as_json)
