"""Running a program as a user would: in its own process and directory, with the commands on the PATH."""

import os
import subprocess
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_process(directory, *command, **variables):
    """Run a command in `directory`, assert that it succeeds, and return its standard output."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "MPLBACKEND": "Agg"} | variables
    completed = subprocess.run(
        [str(part) for part in command],
        cwd=directory,
        env={name: value for name, value in environment.items() if value is not None},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert completed.returncode == 0, f"{completed.stdout[-3000:]}\n{completed.stderr[-6000:]}"
    return completed.stdout
