"""Reports, and the self-contained HTML page of text, tables and figures that they render to."""

import abc
import base64
import contextlib
import dataclasses
import enum
import html
import io
import json
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ctrnn.core.atomic import PathLike, write_atomically
from ctrnn.presentation import figures

Severity = Literal["good", "warning", "bad", "neutral"]

_CSS_PIXELS_PER_INCH = 96


@dataclasses.dataclass(frozen=True)
class Badge:
    """A value that is shown as a coloured label."""

    text: str
    severity: Severity = "neutral"

    def __str__(self) -> str:
        return self.text


class Page:
    """A builder of an HTML page that starts with its conclusion, `verdict`. All text is escaped."""

    def __init__(
        self, title: str, verdict: str, *, severity: Severity = "neutral", subtitle: str = ""
    ) -> None:
        self._header_fields = {"title": title, "verdict": verdict, "severity": severity, "subtitle": subtitle}
        self._blocks: list[dict[str, Any]] = []

    def add_section(self, heading: str, introduction: str = "") -> None:
        """Start a section, which the table of contents links to."""
        self._blocks.append({"kind": "section", "text": heading, "anchor": f"part-{len(self._blocks)}"})
        if introduction:
            self.add_paragraph(introduction)

    def add_paragraph(self, text: str, *, severity: Severity | None = None) -> None:
        """Add plain text. With a `severity`, it is shown in a coloured box."""
        self._blocks.append({"kind": "paragraph", "text": text, "severity": severity})

    def add_properties(self, facts: Mapping[str, Any]) -> None:
        """Add a row of named key values."""
        self._blocks.append(
            {"kind": "facts", "facts": {name: _build_cell(fact) for name, fact in facts.items()}}
        )

    def add_table(self, columns: Sequence[str], rows: Iterable[Sequence[Any]], caption: str = "") -> None:
        """Add a table. Cells are text, numbers, None or badges; a long table scrolls."""
        cells = [[_build_cell(value) for value in row] for row in rows]
        numeric = [any(row[index]["number"] for row in cells) for index in range(len(columns))]
        self._blocks.append(
            {"kind": "table", "columns": columns, "rows": cells, "numeric": numeric, "caption": caption}
        )

    @contextlib.contextmanager
    def add_figure(
        self, caption: str, *, size: tuple[float, float] = (8.0, 4.0), **subplots: Any
    ) -> Iterator[Any]:
        """Yield axes to draw on: one, or an array with `nrows` or `ncols`. The page is 10 inches wide."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=size, layout="constrained")
        axes = figure.subplots(**subplots)
        for ax in figure.axes:
            figures.apply_style(ax)
        yield axes
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=figures.DOTS_PER_INCH, metadata={"Software": None})
        data = base64.b64encode(buffer.getvalue()).decode()
        self._blocks.append(
            {"kind": "figure", "data": data, "width": round(_CSS_PIXELS_PER_INCH * size[0]), "text": caption}
        )

    def render_html(self) -> str:
        """Render the page as HTML."""
        import jinja2

        source = resources.files("ctrnn.presentation").joinpath("page.html.jinja").read_text(encoding="utf-8")
        environment = jinja2.Environment(
            autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        return environment.from_string(source).render(blocks=self._blocks, **self._header_fields)


class Report(abc.ABC):
    """Results that print as a short summary, display as a page in a notebook, and save as HTML or JSON."""

    @abc.abstractmethod
    def get_results(self) -> Mapping[str, Any]:
        """Return the results by name. They may contain arrays and dataclasses."""

    @abc.abstractmethod
    def summary(self) -> str:
        """Return a few lines for a terminal, with the conclusion first."""

    @abc.abstractmethod
    def build_page(self) -> Page:
        """Build the page, including its figures."""

    def to_dict(self) -> dict[str, Any]:
        """Convert the results to JSON types.

        Returns:
            Nested dicts, lists, numbers and strings. Values that are not finite become None.
        """
        return convert_to_json_data(self.get_results())

    def to_json(self) -> str:
        """Serialise the results.

        Returns:
            The result of `to_dict` as strict JSON.
        """
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def to_html(self) -> str:
        """Render the report.

        Returns:
            An HTML page that loads no other file.
        """
        return self.build_page().render_html()

    def save(self, path: PathLike) -> None:
        """Write the report atomically.

        Args:
            path: A .html file for the page, or a .json file for the results.

        Raises:
            ValueError: If `path` has another extension, or its directory does not exist.
        """
        text = self.to_json() if get_report_format(path) == "json" else self.to_html()
        with write_atomically(path) as file:
            file.write(f"{text}\n".encode(errors="replace"))

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        # An iframe isolates the page's styles from the notebook's.
        style = "width: 100%; height: 44rem; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self.to_html())}"></iframe>'


def get_report_format(path: PathLike) -> str:
    """Return "html" or "json", according to the file's extension."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".html", ".htm", ".json"):
        raise ValueError(f"a report is saved as .html or .json; got {path}")
    return "json" if suffix == ".json" else "html"


def convert_to_json_data(value: Any) -> Any:
    """Convert arrays, dataclasses and enums to JSON types. A complex number becomes [real, imaginary]."""
    if isinstance(value, enum.Enum):
        return value.name
    if hasattr(value, "tolist"):
        return convert_to_json_data(np.asarray(value).tolist())
    if dataclasses.is_dataclass(value):
        return {
            field.name: convert_to_json_data(getattr(value, field.name))
            for field in dataclasses.fields(value)
        }
    if isinstance(value, Mapping):
        return {str(key): convert_to_json_data(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_json_data(entry) for entry in value]
    if isinstance(value, complex):
        return convert_to_json_data([value.real, value.imag])
    return None if isinstance(value, float) and not math.isfinite(value) else value


def format_cell(value: Any) -> str:
    """Format a value for display: four significant digits, yes or no, and a dash for None or NaN."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "–"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e7 else f"{value:.4g}".replace("inf", "∞")
    if isinstance(value, complex):
        return f"{value.real:.4g}{value.imag:+.4g}i" if value.imag else format_cell(value.real)
    return ", ".join(map(format_cell, value)) if isinstance(value, list | tuple) else str(value)


def format_text_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Format rows as aligned columns for a terminal."""
    lines = [list(columns), *([format_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _build_cell(value: Any) -> dict[str, Any]:
    is_number = isinstance(value, numbers.Number) and not isinstance(value, bool | enum.Enum)
    return {
        "text": format_cell(value),
        "number": is_number,
        "severity": value.severity if isinstance(value, Badge) else None,
    }
