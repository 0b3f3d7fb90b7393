"""Figures of a linearised system."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.presentation import figures
from ctrnn.spectrum.growth import compute_gain_curve, compute_pseudospectrum

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_LINEAR_RANGE = 1e3  # eigenvalues further apart than this factor are drawn on logarithmic axes
_MAX_LARGE_MARKERS = 60
_CONTOUR_QUANTILES = [0.05, 0.15, 0.35, 0.6, 0.85]


def _draw_spectrum(ax: "Axes", values: Array, is_stable: Array, adjoint: Array | None) -> None:
    colours = np.where(is_stable, figures.BLUE, figures.RED)
    area = 36 if len(np.unique(values.round(9))) <= _MAX_LARGE_MARKERS else 7
    ax.scatter(values.real, values.imag, s=area, c=colours, linewidths=0, zorder=3)
    if adjoint is not None:
        rings: dict[str, Any] = {"facecolors": "none", "edgecolors": figures.GREY, "linewidths": 0.7}
        ax.scatter(adjoint.real, adjoint.imag, s=4 * area, label="adjoint", **rings)
        figures.add_legend(ax, loc="lower right")
    ax.axhline(0, color=figures.LIGHT_GREY, linewidth=1, zorder=0)


def plot_multipliers(multipliers: Array, ax: "Axes | None" = None, adjoint: Array | None = None) -> "Axes":
    """Plot the eigenvalues of a map's Jacobian in the complex plane, with the unit disc shaded."""
    ax, values = figures.create_axes(ax), np.ravel(multipliers)
    _draw_spectrum(ax, values, abs(values) < 1, adjoint)
    circle = np.exp(2j * np.pi * np.linspace(0, 1, 200))
    ax.fill(circle.real, circle.imag, color=figures.GREEN, alpha=0.08, linewidth=0)
    ax.plot(circle.real, circle.imag, color=figures.GREY, linewidth=1)
    ax.set_aspect("equal")
    return figures.set_labels(
        ax, "real part", "imaginary part", "Multipliers (stable inside the unit circle)"
    )


def plot_eigenvalues(eigenvalues: Array, ax: "Axes | None" = None, adjoint: Array | None = None) -> "Axes":
    """Plot the eigenvalues of T⁻¹L in the complex plane, with the stable half-plane shaded."""
    ax, values = figures.create_axes(ax), np.ravel(eigenvalues)
    _draw_spectrum(ax, values, values.real > 0, adjoint)
    sizes = abs(values)
    linear_range = float(np.quantile(sizes, 0.1, method="lower"))
    if 0 < linear_range < sizes.max() / _MAX_LINEAR_RANGE:
        ax.set_xscale("symlog", linthresh=linear_range)
        ax.set_yscale("symlog", linthresh=linear_range)
        ax.set_xlim(min(2 * values.real.min(), -linear_range), max(2 * values.real.max(), linear_range))
        ax.set_ylim(np.array([-2, 2]) * max(values.imag.max(), linear_range))
    else:
        padding = 0.15 * (sizes.max() or 1)
        ax.set_xlim(min(values.real.min(), 0) - padding, max(values.real.max(), 0) + padding)
        ax.set_ylim(np.array([-1, 1]) * (values.imag.max() + padding))
    ax.axvspan(0, 3 * (sizes.max() or 1), color=figures.GREEN, alpha=0.08, linewidth=0)
    ax.axvline(0, color=figures.GREY, linewidth=1)
    ax.text(0.98, 0.98, "stable side", color=figures.GREEN, ha="right", va="top", transform=ax.transAxes)
    return figures.set_labels(ax, "real part (rate of decay)", "imaginary part", "Eigenvalues of T⁻¹L")


def plot_gain(jacobian: Array, margin: float, ax: "Axes | None" = None, dt: float | None = None) -> "Axes":
    """Plot the 2-norm of the propagator against time, beside the decay of the slowest mode."""
    ax = figures.create_axes(ax)
    horizon = 5 / max(abs(margin), 1e-9 * abs(jacobian).max(), 1e-300)
    times, gains = compute_gain_curve(jacobian, 100 * horizon if margin > 0 else horizon, dt, min_gain=0.3)
    ax.plot(times, gains, color=figures.BLUE, label="worst perturbation")
    ax.plot(times, np.exp(-margin * times), "--", color=figures.GREY, label="slowest mode")
    ax.set(yscale="log", ylim=(0.1, 1.5 * gains.max()), xlim=(0, times[gains >= 0.1][-1]))
    figures.add_legend(ax)
    return figures.set_labels(ax, "time", "gain", "Transient gain")


def plot_pseudospectra(matrix: Array, eigenvalues: Array, ax: "Axes") -> "Axes":
    """Add contours of the size of the change to `matrix` that can put an eigenvalue at each point."""
    padding = 0.5 * (abs(eigenvalues).max() or 1)
    left, right = min(eigenvalues.real.min(), 0) - padding, max(eigenvalues.real.max(), 0) + padding
    top, count = eigenvalues.imag.max() + 2 * padding, 80 if len(matrix) <= 100 else 40
    real, imaginary = np.linspace(left, right, count), np.linspace(0, top, count // 2)
    # A real matrix has the same picture in both half planes.
    upper = np.log10(compute_pseudospectrum(matrix, real + 1j * imaginary[:, None]).clip(1e-16 * padding))
    ordinates = np.concatenate([-imaginary[:0:-1], imaginary])
    log_distances = np.concatenate([upper[:0:-1], upper])
    levels = np.unique(np.round(np.quantile(upper, _CONTOUR_QUANTILES), 1))
    contours = ax.contour(
        real, ordinates, log_distances, levels, colors=figures.GREY, linewidths=0.9, linestyles="-"
    )
    ax.clabel(contours, fmt=lambda level: f"{float(f'{10**level:.1g}'):g}", fontsize=8)
    ax.set(xscale="linear", yscale="linear", xlim=(left, right), ylim=(-top, top))
    return figures.set_labels(ax, title="Pseudospectra")
