"""The report's sections for control design: static gain curves and Bode plots."""

from typing import Any

import numpy as np

from ctrnn.core.status import ConvergenceError
from ctrnn.presentation.figures import BLUE, GREEN, ORANGE, RED, add_legend, set_labels
from ctrnn.presentation.page import Page
from discrete.identification.model import Model
from discrete.identification.state_map import remove_disturbance

_CURVE_POINTS = 48
_FREQUENCY_COUNT = 200
_OPERATING_FRACTIONS = (0.15, 0.5, 0.85)  # of an input's training range
_PERIOD_ROW_BOUNDS = (100, 10_000)  # of the lowest frequency, which is otherwise one cycle in the record
_MAX_FREQUENCY = 0.49  # in cycles per row: at the Nyquist frequency, 0.5, the response can be zero
_MAX_BODE_STATES = 2000  # `linearize` returns a dense matrix, with a state for each row of dead time
_MIN_PLOTTED_PHASE = -720  # in degrees: below it a dead time would compress the rest of the plot


def add_control_sections(page: Page, model: Model, max_panels: int, row_count: int) -> None:
    """Add both sections for the first `max_panels` outputs and as many of the model's inputs."""
    from discrete.identification.steady_state import explain_missing_steady_state

    channels = np.unique(model.arrays["taps"][:, 0]).tolist()[:max_panels]
    outputs = model.output_names[:max_panels]
    others = " The other inputs are at their training mean." * (len(model.input_names) > 1)
    if reason := explain_missing_steady_state(remove_disturbance(model.arrays)):
        page.add_section("Static gain", f"The model has no steady state: {reason}.")
    else:
        page.add_section("Static gain", f"The steady state over the training range, and its slope.{others}")
        for channel in channels:
            _add_static_figure(page, model, channel, outputs)
    if model.to_map().size > _MAX_BODE_STATES:
        page.add_section("Bode plots", f"They are omitted for more than {_MAX_BODE_STATES:,} states.")
        return
    page.add_section("Bode plots", f"The frequency response of the linearised model.{others}")
    frequencies = np.geomspace(1 / np.clip(row_count, *_PERIOD_ROW_BOUNDS), _MAX_FREQUENCY, _FREQUENCY_COUNT)
    for channel in channels:
        _add_bode_figure(page, model, channel, outputs, frequencies)


def _sweep_input(model: Model, channel: int, fractions: Any) -> np.ndarray:
    """Return inputs (K, inputs) at the training mean, with `channel` at these fractions of its range."""
    u = np.tile(model.arrays["u_mean"], (len(fractions), 1))
    u[:, channel] = np.interp(fractions, (0, 1), model.input_range[:, channel])
    return u


def _add_static_figure(page: Page, model: Model, channel: int, outputs: tuple[str, ...]) -> None:
    u, name = _sweep_input(model, channel, np.linspace(0, 1, _CURVE_POINTS)), model.input_names[channel]
    result, levels = model.find_steady_state(u, throw=False), u[:, channel]
    caption = f"Steady states against {name}."
    if not result.stable.all():
        caption += " Circles mark unstable ones, filled if they are unstable in most networks."
    with page.add_figure(
        caption, size=(10, 4.8), nrows=2, ncols=len(outputs), sharex=True, squeeze=False
    ) as axes:
        for (top, bottom), output, y in zip(axes.T, outputs, result.y.T, strict=False):
            top.plot(levels, y, color=BLUE)
            for mask, fill in (~result.stable, "none"), (result.stable_fraction <= 0.5, RED):
                top.plot(levels[mask], y[mask], "o", color=RED, markerfacecolor=fill, ms=4)
            bottom.plot(levels, np.gradient(y, levels), color=BLUE)
            bottom.axhline(0, linewidth=0)  # with zero in view, rounding errors of a constant gain stay flat
            set_labels(top, y=output)
            set_labels(bottom, name, "gain")


def compute_frequency_response(system: Any, channel: int, frequencies: np.ndarray) -> np.ndarray:
    """Return the response (frequencies, outputs) to one input, at frequencies in cycles per row.

    SciPy's `dfreqresp` converts to polynomials, which are inaccurate for an ensemble's clustered poles.
    """
    from scipy import sparse
    from scipy.sparse.linalg import spsolve

    transition, identity = sparse.csc_array(system.A), sparse.eye_array(len(system.A), format="csc")
    points = np.exp(2j * np.pi * frequencies)
    states = np.array([spsolve(z * identity - transition, system.B[:, channel]) for z in points])
    return states @ system.C.T + system.D[:, channel]


def _add_bode_figure(
    page: Page, model: Model, channel: int, outputs: tuple[str, ...], frequencies: np.ndarray
) -> None:
    name, (channels, delays) = model.input_names[channel], model.arrays["taps"].T
    is_linear = not model.arrays["from_hidden"].any()
    # The phase of the dead time changes too fast to unwrap, so it is added afterwards.
    delay_phase = -2 * np.pi * frequencies * delays[channels == channel].min()
    abscissa, unit = frequencies / (model.sample_time or 1), "unit of time" if model.sample_time else "row"
    shape: dict[str, Any] = {"nrows": 2, "ncols": len(outputs), "sharex": True, "squeeze": False}
    with page.add_figure(f"Frequency response to {name}.", size=(10, 4.8), **shape) as axes:
        operating_points = _sweep_input(model, channel, [0.5] if is_linear else _OPERATING_FRACTIONS)
        for u, color in zip(operating_points, (BLUE, ORANGE, GREEN), strict=False):
            try:
                system = model.linearize(u)
            except ConvergenceError:
                continue
            responses = compute_frequency_response(system, channel, frequencies)
            style = {"color": color, "label": None if is_linear else f"{u[channel]:.4g}"}
            for (top, bottom), response in zip(axes.T, responses.T, strict=False):
                top.semilogx(abscissa, 20 * np.log10(np.where(response, np.abs(response), np.nan)), **style)
                phase = np.unwrap(np.angle(response * np.exp(-1j * delay_phase))) + delay_phase
                bottom.semilogx(abscissa, np.degrees(phase), **style)
        for (top, bottom), output in zip(axes.T, outputs, strict=True):
            set_labels(top, y="magnitude (dB)", title=output)
            set_labels(bottom, f"frequency (cycles per {unit})", "phase (°)")
            if bottom.get_ylim()[0] < _MIN_PLOTTED_PHASE:
                bottom.set_ylim(_MIN_PLOTTED_PHASE, 200)
            bottom.minorticks_off()
            bottom.xaxis.set_major_formatter("{x:g}")
        add_legend(axes[0, -1], outside=True, title="operating point")
