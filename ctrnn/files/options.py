"""Options for reading tables. They are separate from the reader, so that `--help` does not import NumPy."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class TableOptions:
    """Settings for ambiguous files. Each field is the command-line option of the same name."""

    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    header_rows: int | None = None
    index: bool | None = None
    blank_rows: bool | None = None
    skip_rows: int | None = None
    sheet: str | None = None
    variable: str | None = None
    dates: str | None = None
    encoding: str | None = None
    timezone: str | None = None

    def __post_init__(self) -> None:
        if self.separator not in (None, "tab", r"\t", "space") and not (
            len(self.separator or "") == 1 and self.separator not in ('"', "\n", "\r")
        ):
            raise ValueError(f"--separator must be one character, 'tab' or 'space'; got {self.separator!r}")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"--decimal must be '.' or ','; got {self.decimal!r}")
        if (self.skip_rows or 0) < 0:
            raise ValueError(f"--skip-rows must not be negative; got {self.skip_rows}")
        if self.header_rows is not None and (self.header_rows < 1 or self.header is False):
            raise ValueError("--header-rows must be at least 1, and cannot be combined with --no-header")
        if self.dates not in (None, "day-first", "month-first") and "%" not in (self.dates or ""):
            raise ValueError(f"--dates must be day-first, month-first or a format with %; got {self.dates!r}")
