"""The progress bar for long computations."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Protocol


class ProgressCallback(Protocol):
    """The function that `open_progress_bar` yields."""

    def __call__(self, advance: float = 1, note: str = "") -> None:
        """Advance the bar, and replace its note unless `note` is empty."""


@contextlib.contextmanager
def open_progress_bar(
    description: str, total: float | None, show: bool | None = None
) -> Iterator[ProgressCallback]:
    """Yield `update(advance=1, note="")`. With `show=None` the bar appears only in a terminal or notebook."""
    if show is None:
        show = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not show:
        yield lambda advance=1, note="": None
        return

    from rich import console, progress

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False),
        console=console.Console(stderr=True),
        redirect_stdout=False,
        refresh_per_second=4,
    )
    task = bar.add_task(description, total=total, note="")

    def update(advance: float = 1, note: str = "") -> None:
        bar.update(task, advance=advance)
        if note:
            bar.update(task, note=note)

    with bar:
        yield update
