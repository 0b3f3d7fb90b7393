"""Transient growth and pseudospectra, which eigenvalues miss when L is far from normal.

exp(J t) comes from scaling and squaring, which gives a geometric grid of times for one product each.
Reference: Trefethen and Embree, Spectra and Pseudospectra, 2005.
"""

import itertools

import numpy as np

from ctrnn.core.arrays import Array
from ctrnn.execution.interrupts import guard_linear_algebra

_SHORT_STEP = 1 / 16  # of 1 / |J|: eight Taylor terms then reach full precision
_TAYLOR_ORDER = 8
_MAX_OCTAVES = 120  # covers time constants 1e30 apart
_MAX_GAIN = 1e70  # the fourth power must not overflow
_POINTS_PER_OCTAVE = 1024  # divided by N, within 3 to 64: a large matrix gets a coarser grid
_DISSIPATION_RTOL = 1e-14  # the rounding error of the symmetric part's largest eigenvalue
_UNBOUNDED_GROWTH = 1.5  # over the last doubling of time; linear growth gives 2
_PEAK_TIME_RTOL = 1e-4  # the gain is quadratic near its peak, so it is accurate to 1e-8
_MAX_PEAK_SAMPLES = 32  # steps of a map that are compared at once near the peak
_INVERSE_ITERATION_COUNT = 5  # accurate to a few percent, which a contour plot does not resolve


@guard_linear_algebra
def compute_gain_curve(
    jacobian: Array, horizon: float, dt: float | None = None, min_gain: float = 1.0
) -> tuple[Array, Array]:
    """Return times and the 2-norm of the propagator at each, until it is below `min_gain` or past `horizon`.

    The propagator is exp(J t), or for a map with the time step `dt` a power of J. Once its norm is at most 1,
    later values are products of earlier ones with it, so the peak has been passed.
    """
    point_count = int(np.clip(_POINTS_PER_OCTAVE // len(jacobian), 3, 64))
    all_times: list[Array] = [np.zeros(1)]
    gains = [np.ones(1)]
    if dt is None:
        first = _SHORT_STEP / (np.linalg.norm(jacobian, np.inf) or 1)
        times = first * 2 ** (np.arange(-point_count, 0) / point_count)
        change = _compute_expm1(jacobian * times[:, None, None])
    else:
        all_powers = itertools.accumulate([jacobian] * (2 * point_count - 1), np.matmul)
        powers = [
            next(all_powers),
            *itertools.takewhile(lambda power: abs(power).max() < _MAX_GAIN, all_powers),
        ]
        times, change = dt * np.arange(1, len(powers) + 1), np.array(powers) - np.eye(len(jacobian))
        if len(powers) < 2 * point_count - 1:  # a further power could overflow
            return np.r_[0, times], np.r_[1, _compute_gain(change)]
        all_times.append(times[: point_count - 1])
        gains.append(_compute_gain(change[: point_count - 1]))
        times, change = times[point_count - 1 :], change[point_count - 1 :]
    for _ in range(_MAX_OCTAVES):
        all_times.append(times)
        gains.append(_compute_gain(change))
        if gains[-1].min() < min_gain or times[0] > horizon or gains[-1].max() > _MAX_GAIN:
            break
        change, times = 2 * change + change @ change, 2 * times
    return np.concatenate(all_times), np.concatenate(gains)


@guard_linear_algebra
def compute_peak_gain(jacobian: Array, horizon: float, dt: float | None = None) -> float:
    """Return the maximum of `compute_gain_curve`, refined. It is infinite if still rising at `horizon`."""
    if (
        dt is None
        and np.linalg.eigvalsh(jacobian + jacobian.T)[-1] <= _DISSIPATION_RTOL * abs(jacobian).max()
    ):
        return 1.0
    times, gains = compute_gain_curve(jacobian, horizon, dt)
    if gains[-1] > _UNBOUNDED_GROWTH * gains[times <= times[-1] / 2].max() and gains[-1] > gains[-2]:
        return np.inf
    best = int(gains.argmax())
    bounds = times[max(best - 1, 0)], times[min(best + 1, len(times) - 1)]
    if dt is not None:
        steps = np.unique(np.linspace(*bounds, _MAX_PEAK_SAMPLES) / dt // 1 + 1)
        peaks = [np.linalg.norm(np.linalg.matrix_power(jacobian, int(step)), 2) for step in steps]
        return float(max(gains[best], *peaks))
    from scipy.optimize import minimize_scalar

    options = {"xatol": _PEAK_TIME_RTOL * bounds[1]}
    peak = minimize_scalar(
        lambda time: -_compute_gain_at_time(jacobian, time), bounds=bounds, options=options
    )
    return float(max(gains[best], -peak.fun))


def _compute_gain_at_time(jacobian: Array, time: float) -> Array:
    doublings = max(int(np.ceil(np.log2(time * np.linalg.norm(jacobian, np.inf) / _SHORT_STEP))), 0)
    change = _compute_expm1(jacobian * (time / 2.0**doublings))
    for _ in range(doublings):
        change = 2 * change + change @ change
    return _compute_gain(change)


def _compute_expm1(matrix: Array) -> Array:
    """Return exp(M) - I for a small M. In exp(M) the slow modes of a stiff J would round to 1."""
    change = matrix / _TAYLOR_ORDER
    for order in range(_TAYLOR_ORDER - 1, 0, -1):
        change = (matrix + matrix @ change) / order
    return change


def _compute_gain(change: Array) -> Array:
    propagator = np.eye(change.shape[-1]) + change
    return np.sqrt(np.linalg.eigvalsh(propagator.mT @ propagator)[..., -1].clip(0))


@guard_linear_algebra
def compute_pseudospectrum(matrix: Array, points: Array) -> Array:
    """Return for each complex point z the 2-norm of the smallest change that makes z an eigenvalue.

    That is the smallest singular value of z - A, computed for all points by inverse iteration on the Schur
    form.
    """
    from scipy.linalg import rsf2csf, schur

    triangle = rsf2csf(*schur(matrix))[0]
    flipped = np.ascontiguousarray(triangle.conj().T[::-1, ::-1])
    shifts = points.ravel()
    vectors = np.random.default_rng(0).standard_normal((len(matrix), len(shifts))) + 0j
    with np.errstate(all="ignore"):  # overflow means that the point is an eigenvalue to working precision
        for _ in range(_INVERSE_ITERATION_COUNT):
            for factor, shift in (triangle, shifts), (flipped, shifts.conj()):
                vectors /= np.linalg.norm(vectors, axis=0)
                _solve_shifted(factor, shift, vectors)
                vectors = np.ascontiguousarray(vectors[::-1])
        return np.nan_to_num(1 / np.linalg.norm(vectors, axis=0)).reshape(points.shape)


def _solve_shifted(triangle: Array, shifts: Array, columns: Array) -> None:
    """Solve (z - T) y = column in place, with another z for each column."""
    if (half := len(triangle) // 2) == 0:
        columns /= shifts - triangle[0, 0]
        return
    _solve_shifted(triangle[half:, half:], shifts, columns[half:])
    columns[:half] += triangle[:half, half:] @ columns[half:]
    _solve_shifted(triangle[:half, :half], shifts, columns[:half])
