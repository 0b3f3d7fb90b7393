"""The style shared by all figures. Matplotlib is imported only when a figure is drawn."""

from typing import TYPE_CHECKING, Any

from ctrnn.core.atomic import PathLike, write_atomically

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, RED, PURPLE, LIGHT_BLUE = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#cc79a7",
    "#56b4e9",
)
TEXT_COLOUR, GREY, LIGHT_GREY = "#1f2933", "#7b8794", "#e4e7eb"
PALETTE = (BLUE, ORANGE, GREEN, RED, PURPLE, LIGHT_BLUE, TEXT_COLOUR, GREY)
STATUS_COLOURS = {
    "STABLE": GREEN,
    "UNSTABLE": RED,
    "MARGINAL": ORANGE,
    "OSCILLATING": PURPLE,
    "DIVERGED": TEXT_COLOUR,
    "UNFINISHED": GREY,
}
DOTS_PER_INCH = 150


def create_axes(ax: "Axes | None" = None, *, size: tuple[float, float] = (6.4, 4.0)) -> "Axes":
    """Return `ax` unchanged, or new styled axes in a pyplot figure of `size` inches."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return apply_style(pyplot.figure(figsize=size, layout="constrained").add_subplot())


def apply_style(ax: "Axes") -> "Axes":
    """Apply the shared colours and frame to axes, without changing Matplotlib's global settings."""
    ax.set_prop_cycle(color=PALETTE)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(GREY)
    ax.tick_params(which="both", color=GREY, labelcolor=TEXT_COLOUR, labelsize=9)
    ax.set_axisbelow(True)
    return ax


def set_labels(ax: "Axes", x: str = "", y: str = "", title: str = "") -> "Axes":
    """Set the axis labels and the title. Mathtext is not parsed, so they may be a user's column names."""
    if x:
        ax.set_xlabel(x, parse_math=False)
    if y:
        ax.set_ylabel(y, parse_math=False)
    if title:
        ax.set_title(title, parse_math=False, loc="left", fontsize=11)
    return ax


def add_legend(ax: "Axes", *, outside: bool = False, **options: Any) -> None:
    """Add a frameless legend without mathtext, inside the axes or to their right, if there are labels."""
    if not ax.get_legend_handles_labels()[0]:
        return
    placement = {"loc": "upper left", "bbox_to_anchor": (1.01, 1)} if outside else {}
    for text in ax.legend(**{"frameon": False, "fontsize": 9, **placement, **options}).get_texts():
        text.set_parse_math(False)


def save_figure(figure: "Figure", path: PathLike) -> None:
    """Write a figure atomically, in the format of the file's extension."""
    with write_atomically(path) as file:
        figure.savefig(file, format=str(path).rpartition(".")[2].lower(), dpi=DOTS_PER_INCH)
