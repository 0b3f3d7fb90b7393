"""`ctrnn store`: build an associative memory from a file of patterns, and save it."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ctrnn.cli import common
from ctrnn.files.options import TableOptions

_DAMAGE_HELP = (
    "The expected corruption of cues: flip, erase, occlude, fade or noise, as in flip:0.2. Repeatable."
)
_LABEL_HELP = "The column that each row recalls. For images, 'file': each recalls its name."


@common.add_table_options
def run_store(
    patterns: Annotated[
        Path, typer.Argument(help="A table with one pattern per row, a NumPy file, or a directory of images.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file for the memory (.npz).")],
    targets: Annotated[
        Path | None, typer.Option(help="The target of each pattern, in the same order.")
    ] = None,
    label: Annotated[str | None, typer.Option(help=_LABEL_HELP)] = None,
    reverse: Annotated[
        bool, typer.Option("--reverse", help="Recall each pattern from its target or label.")
    ] = False,
    shape: Annotated[str | None, typer.Option(help="The shape of a row as an image, such as 8x8.")] = None,
    rule: Annotated[
        str, typer.Option(help="rbp, hebb, storkey, pseudoinverse, perceptron or hamming.")
    ] = "rbp",
    hidden: Annotated[int | None, typer.Option(min=0, help="The maximum number of hidden units.")] = None,
    damage: Annotated[list[str] | None, typer.Option(help=_DAMAGE_HELP)] = None,
    min_margin: Annotated[float, typer.Option(help="The minimum stability margin, below 1.")] = 0.0,
    add_to: Annotated[
        Path | None, typer.Option(help="A saved memory to extend, with its saved settings.")
    ] = None,
    report: Annotated[Path | None, typer.Option(help="Audit the memory, and write .html or .json.")] = None,
    seed: common.Seed = 0,
    *,
    table_options: TableOptions,
) -> None:
    """Store patterns in an associative memory."""
    common.validate_paths([patterns, targets, add_to], [output], report=report)
    if output.is_dir():
        raise ValueError(f"cannot write {output}: it is a directory")
    if label is not None and targets is not None:
        raise ValueError("pass either --label or --targets, not both")
    if reverse and label is None and targets is None:
        raise ValueError("--reverse needs --label or --targets")
    if add_to is not None and (rule, hidden, min_margin, seed) != ("rbp", None, 0, 0):
        raise ValueError("--add-to uses the memory's saved --rule, --hidden, --min-margin and --seed")

    import ctrnn
    from ctrnn.files.patterns import read_patterns
    from ctrnn.files.saving import load_memory
    from ctrnn.memory.dataset import find_cue_columns

    values, names, columns, target_values = read_patterns(patterns, table_options, label)
    if targets is not None:
        target_values = read_patterns(targets, table_options).values
    base_memory = None if add_to is None else load_memory(add_to)
    if base_memory is not None and columns is not None and not reverse:
        values = values[:, find_cue_columns(base_memory.dataset.columns, columns, str(patterns))]
    if shape is not None:
        values = _reshape_patterns(values, shape)
    if reverse:
        values, target_values, columns = target_values, values, None
    if base_memory is not None:
        memory = base_memory.add(values, target_values, names=names, damage=damage)
    else:
        settings: dict[str, Any] = {"rule": rule, "damage": damage, "min_margin": min_margin, "seed": seed}
        max_hidden = "auto" if hidden is None else hidden
        memory = ctrnn.store(
            values, target_values, hidden=max_hidden, names=names, columns=columns, **settings
        )
    ctrnn.save(memory, output)
    stored, coding = memory.stored, memory.dataset.cue_coding
    common.print_message(f"Stored {stored.sum()} of {len(stored)} patterns ({coding.describe()}) in {output}")
    if report is not None:
        common.write_report(memory.audit(seed=seed), report)


def _reshape_patterns(values: Any, shape: str) -> Any:
    values = values[None] if values.ndim == 1 else values
    try:
        return values.reshape(len(values), *map(int, shape.lower().replace("×", "x").split("x")))
    except ValueError:
        raise ValueError(
            f"--shape must be sizes joined by x whose product is {values[0].size}, the length of a pattern; "
            f"got {shape!r}"
        ) from None
