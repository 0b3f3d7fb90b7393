"""A diagram of a network's graph. Positions are complex numbers x + iy."""

import itertools
from typing import Any

from ctrnn.presentation import figures
from discrete.network.graph import Delays, Graph


def plot_graph(graph: Graph, ax: Any = None) -> Any:
    """Plot the graph from left to right, with feedback in red and the delays on each arrow."""
    positions = _compute_positions(graph)
    column_count = int(max(position.real for position in positions.values())) + 1
    ax = figures.create_axes(ax, size=(min(max(6.4, 1.9 * column_count), 30), 4.0))
    boxes = {}
    for name, position in positions.items():
        face_color = "white" if name in graph.inputs else figures.LIGHT_GREY
        edge_color = figures.TEXT_COLOUR if name in graph.outputs else figures.GREY
        box = {"boxstyle": "round,pad=0.5", "facecolor": face_color, "edgecolor": edge_color}
        boxes[name] = _draw_text(
            ax, position, _format_label(graph, name), figures.TEXT_COLOUR, box
        ).get_bbox_patch()
    heights = [position.imag for position in positions.values()]
    for (source, target), delays in graph.connections.items():
        start, end = positions[source], positions[target]
        control_points = _compute_control_points(start, end)
        color = figures.BLUE if end.real > start.real else figures.RED
        _draw_arrow(ax, [start, *control_points, end], color, boxes[source], boxes[target])
        middle = (start + 3 * sum(control_points) + end) / 8
        _draw_text(
            ax, middle, _format_delays(delays), color, {"facecolor": "white", "edgecolor": "none", "pad": 1}
        )
        heights.append(middle.imag)
    ax.set(xlim=(-0.4, column_count - 0.6), ylim=(min(*heights, -0.6) - 0.3, max(*heights, 0.6) + 0.3))
    ax.set_axis_off()
    return ax


def _compute_positions(graph: Graph) -> dict[str, complex]:
    columns = [list(graph.inputs)] * bool(graph.inputs) + [[name] for name in graph.order]
    return {
        name: complex(x, 0.7 * ((len(names) - 1) / 2 - row))
        for x, names in enumerate(columns)
        for row, name in enumerate(names)
    }


def _compute_control_points(start: complex, end: complex) -> list[complex]:
    """Return a cubic curve's inner control points: above skipped layers, or below them for feedback."""
    distance = (end - start).real
    if start == end:
        return [start + 0.45 + 0.65j, start - 0.45 + 0.65j]
    offset = 0.0 if distance == 1 else -0.3 + 0.25 * distance if distance < 0 else 0.5 + 0.25 * distance
    offset = -offset if start.imag < 0 else offset
    return [start + (end - start) * fraction + 1j * offset for fraction in (0.1, 0.9)]


def _draw_arrow(ax: Any, points: list[complex], color: str, source_box: Any, target_box: Any) -> None:
    from matplotlib.patches import ConnectionStyle, FancyArrowPatch
    from matplotlib.path import Path

    vertices = [(point.real, point.imag) for point in points]

    class CubicConnection(ConnectionStyle.Arc3):  # clipped at the boxes, unlike a bare path
        def connect(self, *_: Any) -> Path:
            first, second, third, last = ax.transData.transform(vertices)
            quadratic_vertices = [
                first,
                (first + 3 * second) / 4,
                (first + 3 * (second + third) + last) / 8,
                (3 * third + last) / 4,
                last,
            ]
            return Path(quadratic_vertices, [Path.MOVETO, *[Path.CURVE3] * 4])

    style: Any = {
        "arrowstyle": "-|>",
        "mutation_scale": 13,
        "color": color,
        "connectionstyle": CubicConnection(),
    }
    arrow = FancyArrowPatch(
        vertices[0], vertices[-1], patchA=source_box, patchB=target_box, zorder=4, **style
    )
    ax.add_patch(arrow)


def _draw_text(ax: Any, position: complex, text: str, color: str, box: dict[str, Any]) -> Any:
    style = {"ha": "center", "va": "center", "fontsize": 9, "parse_math": False}
    # Drawing order: boxes, then the arrows that are clipped at them, then the delay labels.
    return ax.text(
        position.real,
        position.imag,
        text,
        color=color,
        bbox=box,
        zorder=3 if "boxstyle" in box else 5,
        **style,
    )


def _format_label(graph: Graph, name: str) -> str:
    if name in graph.inputs:
        return f"{name}\ninput, {graph.widths[name]}"
    activation = graph.layers[name].activation
    description = f"{graph.widths[name]} {getattr(activation, '__name__', activation)}"
    return f"{name}\n{description}" + "\n(output)" * (name in graph.outputs)


def _format_delays(delays: Delays) -> str:
    """Abbreviate consecutive delays: '0–3, 7' for 0, 1, 2, 3 and 7."""
    parts: list[str] = []
    for _, group in itertools.groupby(enumerate(delays), lambda pair: pair[1] - pair[0]):
        consecutive = [delay for _, delay in group]
        parts += [f"{consecutive[0]}–{consecutive[-1]}"] if len(consecutive) > 2 else map(str, consecutive)
    return ", ".join(parts if len(parts) <= 5 else [*parts[:3], "…", parts[-1]])
