"""`ctrnn recall`: the recalled pattern and the status for each cue, as a table, an array or images."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ctrnn.cli import common
from ctrnn.files.options import TableOptions

if TYPE_CHECKING:
    from ctrnn.memory import Memory

_CUES_HELP = (
    "A table, a NumPy file, an image or a directory of images. Blank or transparent entries are unknown."
)
_OUTPUT_HELP = "A table, a .npy or .npz file, an image, or a directory for images."
_GRADED_HELP = "Accept cues with values other than the two stored levels."


@common.add_table_options
def run_recall(
    memory_path: Annotated[Path, typer.Argument(metavar="MEMORY", help="A memory saved by `ctrnn store`.")],
    cues_path: Annotated[Path, typer.Argument(metavar="CUES", help=_CUES_HELP)],
    output: Annotated[Path | None, typer.Option("--output", "-o", help=_OUTPUT_HELP)] = None,
    graded: Annotated[bool, typer.Option("--graded", help=_GRADED_HELP)] = False,
    *,
    table_options: TableOptions,
) -> None:
    """Recall a pattern from each cue. Each output row ends with its status."""
    common.validate_paths([memory_path, cues_path], table=output)

    import numpy as np

    from ctrnn.core.atomic import write_atomically
    from ctrnn.core.status import Status, count_statuses
    from ctrnn.files.images import is_image_path
    from ctrnn.files.patterns import read_cues
    from ctrnn.files.saving import load_memory
    from ctrnn.files.tables import write_table

    memory = load_memory(memory_path)
    cues, names, *_ = read_cues(cues_path, table_options, memory.dataset)
    cue_files = [Path(name) for name in names] if is_image_path(cues_path) else []
    image_paths = []
    if output is not None and (is_image_path(output) or (cues_path.is_dir() and not output.suffix)):
        image_paths = _choose_image_paths(output, cue_files, len(cues), memory)
    if output is not None and output.is_dir():  # an input file may be in that directory
        for path in [*image_paths, output / "status.csv"]:
            common.validate_paths([memory_path] if cues_path.is_dir() else [memory_path, cues_path], [path])

    recall = memory.recall(cues, graded=graded or bool(cue_files), names=names)
    statuses = [Status(code).name for code in recall.status]
    if output is not None and image_paths:
        _write_images(image_paths, recall.patterns, memory)
        columns = [[path.name for path in image_paths], statuses]
        write_table(None, columns)
        if output.is_dir():
            write_table(output / "status.csv", columns, ["file", "status"])
    elif output is not None and output.suffix.lower() in (".npy", ".npz"):
        with write_atomically(output) as file:
            if output.suffix.lower() == ".npz":
                np.savez(file, patterns=recall.patterns, status=statuses)
            else:
                np.save(file, recall.patterns)
        write_table(None, [statuses])
    else:
        write_table(output, [*recall.patterns.reshape(len(statuses), -1).T, statuses])
    counts = ", ".join(f"{count} {name}" for name, count in count_statuses(recall.status).items())
    common.print_message(f"Recalled: {counts}" + (f". Wrote {output}" if output else ""))


def _recalls_unscaled_images(memory: "Memory") -> bool:
    """Return whether the outputs are signed, 32-bit or floating-point images, which only TIFF can hold."""
    from ctrnn.files.images import SUFFIXES, UNSCALED_DTYPES

    # Arrays from Python may have these types too. Patterns from images are named by their files.
    has_file_names = any(str(name).lower().endswith(SUFFIXES) for name in memory.dataset.names or ())
    has_unscaled_dtype = memory.dataset.target_coding.dtype in UNSCALED_DTYPES
    return has_unscaled_dtype and (has_file_names or memory.targets is not None)


def _choose_image_paths(output: Path, cue_files: list[Path], cue_count: int, memory: "Memory") -> list[Path]:
    """Return a path for each recalled image. In a directory, it has the cue's name and a lossless format."""
    coding = memory.dataset.target_coding
    if len(coding.shape) != 2 and coding.shape[2:] != (3,):
        raise ValueError(f"the memory recalls {coding.describe()}, not images; write them to a .csv file")
    if output.suffix and not output.is_dir():
        if cue_count > 1:
            raise ValueError(f"{output} can hold one image, but there are {cue_count} cues; pass a directory")
        return [output]
    stems = [file.stem for file in cue_files] or [str(row) for row in range(1, cue_count + 1)]
    if len({stem.casefold() for stem in stems}) < cue_count:
        stems = [file.name for file in cue_files]
    suffix = ".tif" if _recalls_unscaled_images(memory) else ".png"
    return [output / f"{stem}{suffix}" for stem in stems]


def _write_images(paths: list[Path], patterns: Any, memory: "Memory") -> None:
    """Write each pattern at the depth of the stored images, or with 8 bits if the format cannot hold that."""
    import numpy as np

    from ctrnn.files import images
    from ctrnn.files.patterns import get_intensity_range

    coding, suffix = memory.dataset.target_coding, paths[0].suffix.lower()
    is_unscaled = _recalls_unscaled_images(memory)
    if is_unscaled and suffix in images.TIFF_SUFFIXES:
        levels = patterns.astype(coding.dtype)
    else:
        black, white = get_intensity_range(coding)
        has_16_bits = white == images.MAX_16_BIT_LEVEL and suffix in (".png", *images.TIFF_SUFFIXES)
        dtype = np.uint16 if has_16_bits else np.uint8
        max_level = np.iinfo(dtype).max
        levels = np.rint((patterns.astype(float) - black) * max_level / (white - black)).astype(dtype)
        if is_unscaled and (black, white) != (0, max_level):
            warnings.warn(
                f"{paths[0]} cannot hold {coding.dtype} levels, so {black:g} to {white:g} is scaled to "
                f"0 to {max_level}; write a .tif file to keep them",
                stacklevel=2,
            )
    paths[0].parent.mkdir(exist_ok=True)
    for path, image in zip(paths, levels, strict=True):
        images.write_image(path, image)
