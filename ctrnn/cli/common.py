"""Shared by the commands of both packages: error handling, the compilation cache, options and output."""

import atexit
import contextlib
import dataclasses
import functools
import gc
import inspect
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from ctrnn.cli.cache import remove_corrupt_entry, use_compilation_cache
from ctrnn.core.atomic import validate_output_path
from ctrnn.files.options import TableOptions

if TYPE_CHECKING:
    from ctrnn.presentation.page import Report

Command = Callable[..., None]

ReportPath = Annotated[Path | None, typer.Option("--output", "-o", help="Write the report: .html or .json.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print only JSON.")]
Seed = Annotated[int, typer.Option(min=0, help="The seed of the random generator.")]

_TABLE_HELP = {
    "separator": "The cell separator: one character, 'tab' or 'space'.",
    "decimal": "The decimal mark: '.' or ','.",
    "header": "Whether the first row holds column names.",
    "header_rows": "The number of header rows: the names, followed by units or other text.",
    "index": "Whether the first column holds row numbers or labels, not data.",
    "blank_rows": "Whether a row of blank cells holds missing values, or is skipped.",
    "skip_rows": "The number of lines to skip above the table.",
    "sheet": "The sheet of a workbook.",
    "variable": "The matrix in a MATLAB or .npz file.",
    "dates": "'day-first', 'month-first', or a format such as '%d.%m.%y %H:%M'.",
    "timezone": "The time zone of local timestamps with daylight saving, such as Europe/Berlin.",
    "encoding": "The encoding of text that is not UTF-8, UTF-16 or Windows-1252, such as cp1251.",
}


def run_program(
    name: str, description: str, commands: Mapping[str, Command], arguments: Sequence[str] | None
) -> None:
    """Run a program of subcommands and exit. Invalid input gives one message and exit status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # redirected, it would use the locale's code page
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(help=description)(lambda: None)
    for command_name, command in commands.items():
        app.command(command_name)(_wrap_command(name, command))
    atexit.register(gc.freeze)  # a final garbage collection of JAX's objects would only delay the exit
    app(args=arguments, prog_name=name)


def create_option_group(
    keyword: str, group: Any, title: str, help_texts: Mapping[str, str]
) -> Callable[[Command], Command]:
    """Return a decorator that adds a dataclass's fields as options and passes an instance as `keyword`."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [parameter for parameter in signature.parameters.values() if parameter.name != keyword]
        for field in dataclasses.fields(group):
            option: Any = Annotated[
                field.type, typer.Option(help=help_texts[field.name], rich_help_panel=title)
            ]
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(field.name, kind, default=field.default, annotation=option))

        @functools.wraps(command)
        def run_with_options(**arguments: Any) -> None:
            options = group(**{name: arguments.pop(name) for name in help_texts})
            command(**arguments, **{keyword: options})

        run_with_options.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        run_with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_with_options

    return decorate


add_table_options = create_option_group("table_options", TableOptions, "If a table is ambiguous", _TABLE_HELP)


def validate_paths(
    inputs: Iterable[Path | None],
    outputs: Iterable[Path | None] = (),
    *,
    report: Path | None = None,
    table: Path | None = None,
) -> None:
    """Reject a missing input, and an output that cannot be written or would overwrite another file in use."""
    used_paths = [path for path in inputs if path is not None]
    for path in used_paths:
        if not path.exists():
            raise ValueError(f"{path} does not exist")
    for directory in [path for path in used_paths if path.is_dir()]:
        from ctrnn.files.images import SUFFIXES

        used_paths += [entry for entry in directory.iterdir() if entry.suffix.lower() in SUFFIXES]
    for path in filter(None, [*outputs, report, table]):
        for other in used_paths:
            both_exist = path.exists() and other.exists()
            if path.samefile(other) if both_exist else path.resolve() == other.resolve():
                raise ValueError(f"writing {path} would overwrite {other}, which this command also uses")
        if not path.is_dir():  # some commands write into a directory
            validate_output_path(path)
        used_paths.append(path)
    if report is not None:
        from ctrnn.presentation.page import get_report_format

        validate_output_path(report)
        get_report_format(report)
    if table is not None:
        from ctrnn.files.tables.writing import validate_table_format

        validate_table_format(table)


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that text from a file cannot send commands to the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def print_message(message: str) -> None:
    """Print a message to standard error."""
    print(escape_control_characters(message), file=sys.stderr)


def write_report(report: "Report", path: Path | None, as_json: bool = False) -> None:
    """Save a report if `path` is given, and print its summary or its JSON."""
    if path is not None:
        report.save(path)
    print(report.to_json() if as_json else report.summary())
    if path is not None:
        print_message(f"Wrote {path}")


def _wrap_command(program: str, command: Command) -> Command:
    def exit_with_message(message: str, status: int = 1) -> NoReturn:
        if os.environ.get("ALMEIDA_TRACEBACK"):
            raise
        print_message(f"{program}: {message}")
        raise typer.Exit(status)

    def show_warning(message: Any, *_: Any, **__: Any) -> None:
        if not remove_corrupt_entry(str(message)):
            print_message(f"{program}: warning: {message}")

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        try:
            with _exit_on_sigterm(), use_compilation_cache(), warnings.catch_warnings():
                warnings.showwarning = show_warning
                command(**arguments)
        except (BrokenPipeError, typer.Exit):
            raise  # Typer exits silently on both
        except KeyboardInterrupt:
            exit_with_message("interrupted", 130)
        except MemoryError:
            exit_with_message("error: there is not enough memory for this input")
        except OSError as error:
            exit_with_message(
                f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}"
            )
        except (ValueError, RuntimeError) as error:
            if not isinstance(error, ValueError):
                from ctrnn.core.status import ConvergenceError

                if not isinstance(error, ConvergenceError):
                    raise
            exit_with_message(f"error: {error}")

    return run_command


@contextlib.contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Convert SIGTERM to SystemExit, so that temporary files are removed before the process ends."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
