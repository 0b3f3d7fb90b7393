"""Running a command in this process."""

import pytest

from ctrnn import cli


def run_command(capsys, *arguments, main=cli.main):
    """Run a command, and return its exit status, standard output and standard error."""
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    return exit_info.value.code, *capsys.readouterr()
