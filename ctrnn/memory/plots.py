"""Patterns drawn as a grid of image tiles on one pair of axes."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ctrnn.memory.coding import Coding
from ctrnn.presentation import figures

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TileRows = Mapping[str, tuple[np.ndarray, Coding]]

_BACKGROUND_COLOR, _UNKNOWN_COLOR = "#f1f3f5", "#f6d9a0"
_TILE_PADDING = 0.06  # within a cell of side 1
_MAX_LABEL_LENGTH = 12
_MAX_DRAWING_LEVEL = 16  # uint8 patterns with higher values are photographs, drawn from black to white


def plot_tiles(ax: "Axes | None", rows: TileRows, captions: Sequence[str] = ()) -> "Axes":
    """Draw a labelled row of tiles for each batch of signals, with a caption under each column."""
    column_count = max(len(signals) for signals, _ in rows.values())
    ax = figures.create_axes(ax, size=compute_figure_size(len(rows), column_count))
    for row, (signals, coding) in enumerate(rows.values()):
        for column, signal in enumerate(signals):
            if coding.labels is not None:
                text = str(coding.labels[signal.argmax()])[:_MAX_LABEL_LENGTH]
                ax.text(column, row, text, ha="center", va="center", fontsize=9, parse_math=False)
                continue
            image = _render_image(signal, coding)
            dy, dx = (0.5 - _TILE_PADDING) * np.array(image.shape[:2]) / max(image.shape[:2])
            ax.imshow(image, extent=(column - dx, column + dx, row + dy, row - dy))
    ax.set(xlim=(-0.5, column_count - 0.5), ylim=(len(rows) - 0.5, -0.5), aspect="equal")
    ax.set_yticks(range(len(rows)), list(rows), parse_math=False)
    ax.set_xticks(range(len(captions)), captions, parse_math=False, fontsize=8)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return ax


def compute_figure_size(row_count: int, column_count: int) -> tuple[float, float]:
    """Return the width and the height, in inches, of a grid of tiles."""
    return 1.2 + 0.7 * column_count, 0.6 + 0.7 * row_count


def _render_image(signal: np.ndarray, coding: Coding) -> np.ndarray:
    """Return RGB values (height, width, 3). A pattern that is not an image is wrapped into a square."""
    from matplotlib.colors import to_rgb

    levels = np.clip((signal / coding.amplitude + 1) / 2, 0, 1)
    if len(coding.shape) == 3 and coding.shape[2] == 3:
        colors = levels.reshape(coding.shape)
    else:
        is_photograph = coding.dtype == np.uint8 and coding.high > _MAX_DRAWING_LEVEL
        palette = ("black", "white") if is_photograph else (_BACKGROUND_COLOR, figures.TEXT_COLOUR)
        low, high = map(np.array, map(to_rgb, palette))
        colors = low + levels[:, None] * (high - low)
        width = coding.shape[1] if len(coding.shape) == 2 else math.ceil(math.sqrt(len(levels)))
        colors = np.pad(colors, [(0, -len(levels) % width), (0, 0)], constant_values=1).reshape(-1, width, 3)
    return np.where(np.isnan(colors).any(axis=2, keepdims=True), to_rgb(_UNKNOWN_COLOR), colors)
