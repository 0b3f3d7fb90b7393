"""Initial weights for a mass with dry friction, from a regression on the measured speed.

A linear model misses the instants at which the speed changes sign, and steep units make the free run's loss
too non-convex to recover from that. The regression needs no simulation, and so has no local minima.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from discrete.identification.dataset import Dataset, Fold
from discrete.identification.linear import solve_least_squares
from discrete.identification.structures import Structure

# The gain and the bias of tanh units that read a speed with an RMS of 1. Three approximate the sign function
# at increasing widths, which spans Coulomb and Stribeck friction, and two let the directions differ.
FRICTION_UNITS = ((200, 0), (25, 0), (4, 0), (1, 1), (1, -1))

SMOOTHING_WIDTHS = (1, 7, 31)  # in rows, for outputs of rising noise
_MIN_ROWS_PER_WEIGHT = 5
MIN_STATE_SCALE = 1e-3  # of standardised states, so that the weights of a slow state still train


class FrictionInitialization(NamedTuple):
    """The weights of a network whose states are position and speed, with initial states and scales."""

    weights: np.ndarray
    initial: np.ndarray
    state_scale: np.ndarray


def build_friction_units(speed_weights: np.ndarray, count: int) -> np.ndarray:
    """Build the inner weights of `count` units, from the weights that compute the scaled speed."""
    gains, biases = np.resize(FRICTION_UNITS, (count, 2)).T
    inner = np.outer(gains, speed_weights)
    inner[:, -1] += biases
    return inner


def _smooth(signal: np.ndarray, width: int) -> np.ndarray:
    """Compute a centred moving average along the rows, which is NaN at both ends."""
    padding = [(width // 2, width // 2)] + [(0, 0)] * (signal.ndim - 1)
    return sliding_window_view(np.pad(signal, padding, constant_values=np.nan), width, axis=0).mean(axis=-1)


def regress_friction(
    structure: Structure, data: Dataset, fold: Fold, width: int
) -> FrictionInitialization | None:
    """Regress the acceleration on the speed, the inputs and the friction units.

    Args:
        structure: A network with two states and one output.
        data: The record.
        fold: The rows to leave out.
        width: The odd number of rows over which the speed, and both sides of the regression, are averaged.

    Returns:
        The initialisation, or None if too few successive rows are measured.
    """
    positions = [y[:, 0] for y in data.get_targets(fold)]
    speeds = [_smooth(np.diff(y, prepend=np.nan), width) for y in positions]
    known_speeds = np.concatenate(speeds)[np.isfinite(np.concatenate(speeds))]
    if not known_speeds.any():
        return None
    scale, blocks = np.sqrt(np.mean(known_speeds**2)), []
    inner = build_friction_units(np.eye(structure.columns)[1], structure.hidden)
    for speed, w in zip(speeds, data.get_inputs(structure.taps), strict=True):
        previous = np.r_[np.nan, speed[:-1]] / scale
        units = np.tanh(np.outer(previous, inner[:, 1]) + inner[:, -1])
        regressors = _smooth(np.c_[w, np.ones(len(w)), units], width)
        blocks.append(_smooth(np.c_[previous, regressors, speed / scale - previous], width))
    rows = np.concatenate(blocks)
    rows = rows[np.isfinite(rows).all(axis=1)]
    if len(rows) < _MIN_ROWS_PER_WEIGHT * rows.shape[1]:
        return None

    weights = np.zeros(structure.weight_count)
    structure.split(weights)[0][:], outer = inner, structure.split(weights)[1]
    outer[1, 1:] = solve_least_squares(rows[:, :-1], rows[:, -1], ridge=1e-8)
    outer[1, 1] += 1
    # The position and the output both add the new speed, but no unit feeds the output.
    outer[[0, 2], 0], outer[[0, 2], 1:] = 1, scale * outer[1, 1:]
    outer[2, structure.columns :] = 0
    initial = [
        [_get_first_finite(y), _get_first_finite(speed) / scale]
        for y, speed in zip(positions, speeds, strict=True)
    ]
    acceleration = np.sqrt(np.mean(rows[:, -1] ** 2))
    return FrictionInitialization(
        weights, np.array(initial), np.clip([scale, acceleration, 1], MIN_STATE_SCALE, 1)
    )


def _get_first_finite(signal: np.ndarray) -> float:
    """Return the first value that is not NaN, or 0."""
    return float(np.nan_to_num(signal[np.isfinite(signal).argmax()]))
