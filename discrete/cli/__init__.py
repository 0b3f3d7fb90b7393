"""The `lddn` command. JAX is imported only once a subcommand runs."""

import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> None:
    """Run `lddn` with `arguments` (default: `sys.argv[1:]`), and exit."""
    from ctrnn.cli import common
    from discrete.cli import fit_command, model_commands

    if ambiguous_file := fit_command.find_ambiguous_test_file(
        sys.argv[1:] if arguments is None else arguments
    ):
        common.print_message(
            f"lddn: {ambiguous_file} would be used as training data. Repeat --test before each test file."
        )
        sys.exit(2)
    commands = {
        "fit": fit_command.run_fit,
        "simulate": model_commands.run_simulate,
        "predict": model_commands.run_predict,
        "forecast": model_commands.run_forecast,
        "report": model_commands.run_report,
        "export": model_commands.run_export,
    }
    common.run_program(
        "lddn", "Identify a dynamic model from measured data, and simulate it.", commands, arguments
    )
