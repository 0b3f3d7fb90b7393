"""Right and left eigenvectors of T⁻¹L."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg
from scipy.optimize import linear_sum_assignment

from ctrnn.core.arrays import Array
from ctrnn.execution.interrupts import guard_linear_algebra
from ctrnn.linalg.eigenvalues import build_shifted_inverse, is_graded, merge_spectra

_MAX_CONDITION_NUMBER = 1e10  # of the right modes: above it they are numerically dependent


@guard_linear_algebra
def compute_eigenvectors(matrix: Array, tau: Array, eigenvalues: Array) -> Array:
    """Return the right and the left modes as columns, (2, N, N), in the order of the given eigenvalues."""
    # NumPy's routine can be interrupted, and within a repeated eigenvalue only the inverse is biorthogonal.
    (right,) = _compute_modes(matrix, tau, eigenvalues, np.linalg.eig)
    if np.linalg.cond(right) < _MAX_CONDITION_NUMBER:
        return np.array([right, np.linalg.inv(right).T])
    left, right = _compute_modes(matrix, tau, eigenvalues, functools.partial(scipy.linalg.eig, left=True))
    return np.array([right, left.conj()])


def _compute_modes(matrix: Array, tau: Array, eigenvalues: Array, decompose: Callable[..., Any]) -> Array:
    """Return the eigenvectors that `decompose` computes, in the order of `eigenvalues`."""
    values, *vectors = decompose(matrix / tau[:, None])
    modes = np.array(vectors, complex)
    if is_graded(tau):
        inverted, *vectors = decompose(build_shifted_inverse(matrix, tau))
        values, indices = merge_spectra(values, inverted, tau)
        modes = np.concatenate([modes, vectors], axis=-1)[..., indices]
    distance = abs(eigenvalues[:, None] - values) / (abs(eigenvalues[:, None]) + abs(values) + 1 / tau.max())
    return modes[..., linear_sum_assignment(distance)[1]]
