"""The rotation frequency of a map on an invariant circle, by frequency analysis (Laskar, 1990)."""

import numpy as np

from ctrnn.core.arrays import Array

_MAX_HARMONIC = 6  # the strongest line of the spectrum may be this multiple of the fundamental
_PADDING_FACTOR = 4
_POLYGON_SIZE = 512
# Four times as many vertices hardly lengthen a polygon on a curve, but multiply the length of any other.
_MAX_LENGTH_RATIO = 1.5


def compute_bump_window(length: int) -> Array:
    """Return weights under which quasiperiodic averages converge faster than any power (Das et al., 2017)."""
    fractions = (np.arange(length) + 0.5) / length
    return np.exp(-1 / (fractions * (1 - fractions)))


def estimate_rotation_frequency(orbit: Array) -> float | None:
    """Return the revolutions per sample, at most 1/2, or None if `orbit` (T, N) is on no closed curve."""
    from scipy.optimize import minimize_scalar

    indices, window = np.arange(len(orbit)), compute_bump_window(len(orbit))
    values = orbit[:, orbit.std(axis=0).argmax()]
    signal, length = window * (values - np.average(values, weights=window)), _PADDING_FACTOR * len(orbit)
    peak = abs(np.fft.rfft(signal, length)).argmax()
    offset = minimize_scalar(
        lambda offset: -abs(signal @ np.exp(-2j * np.pi * (peak + offset) / length * indices)),
        bounds=(-1, 1),
        options={"xatol": 1e-9},
    ).x
    vertices = np.random.default_rng(0).permutation(len(orbit))[:_POLYGON_SIZE]

    def compute_length(rows: Array, frequency: float) -> float:
        polygon = orbit[rows[np.argsort(rows * frequency % 1)]]
        return np.linalg.norm(polygon - np.roll(polygon, 1, axis=0), axis=1).sum()

    for harmonic in range(1, _MAX_HARMONIC + 1):
        for frequency in ((peak + offset) / length + np.arange(harmonic)) / harmonic:
            coarse_length = compute_length(vertices[: _POLYGON_SIZE // 4], frequency)
            if compute_length(vertices, frequency) < _MAX_LENGTH_RATIO * coarse_length:
                return float(min(frequency, 1 - frequency))
    return None
