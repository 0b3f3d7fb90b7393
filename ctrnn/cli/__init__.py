"""The `ctrnn` command. Each subcommand is one module, which imports JAX only once it runs."""

from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> None:
    """Run `ctrnn` with `arguments` (default: `sys.argv[1:]`) and exit."""
    from ctrnn.cli import analyze, common, compare, recall, store, train

    commands = {
        "store": store.run_store,
        "recall": recall.run_recall,
        "train": train.run_train,
        "analyze": analyze.run_analyze,
        "compare": compare.run_compare,
    }
    common.run_program(
        "ctrnn", "Store, train and analyse continuous-time recurrent networks.", commands, arguments
    )
