"""The options that repair a log. Separate from the reader, so that `--help` does not import NumPy."""

import dataclasses
import functools
import math
from typing import Any

from ctrnn.cli import common


@dataclasses.dataclass(frozen=True)
class RepairOptions:
    """Each field is the command-line option of the same name."""

    resample: float | None = None
    missing: list[str] | None = None
    fault_codes: bool = True

    def __post_init__(self) -> None:
        if self.resample is not None and not 0 < self.resample < math.inf:
            raise ValueError(f"--resample must be a positive step; got {self.resample}")


_add_options = common.create_option_group(
    "repair_options",
    RepairOptions,
    "Log repair options",
    {
        "resample": "Resample to this step: in seconds for dates, or else in the unit of the time stamps.",
        "missing": "Cell values to treat as missing, such as -1,Bad, or flow=0 for one column.",
        "fault_codes": "Whether to treat a sensor's fault code, such as -127, as a missing value.",
    },
)


def add_log_options(command: common.Command) -> common.Command:
    """Give a command the keywords `reading` and `repair_options`, and their options.

    Args:
        command: A command that reads its data with `read_log`.

    Returns:
        The command for Typer.
    """

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        from discrete.identification.fault_codes import keep_fault_codes

        with keep_fault_codes():  # `read_log` has already handled them according to the options
            command(**arguments)

    return common.add_table_options(_add_options(run_command))
