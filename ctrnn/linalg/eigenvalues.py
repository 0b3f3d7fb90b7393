"""Eigenvalues of A = T⁻¹L, where T is the diagonal matrix of time constants.

Rounding moves the eigenvalues of A by about eps·‖A‖, which exceeds the small ones when the time constants lie
far apart. Those are then computed by the shift-and-invert transformation (A + σ)⁻¹ = (L + σT)⁻¹T, of which
they are the large ones (Saad, Numerical Methods for Large Eigenvalue Problems, 2011).
"""

import jax
import jax.numpy as jnp
import numpy as np

from ctrnn.core.arrays import Array, get_namespace
from ctrnn.execution.interrupts import guard_linear_algebra
from ctrnn.linalg.operators import LinearOperator

MAX_FULL_SPECTRUM_SIZE = 600  # above this size Arnoldi's method is faster than the QR algorithm
LEADING_EIGENVALUE_COUNT = 12
_MAX_ROUNDING_ERROR = 1e-11  # in units of 1 / max(tau): five digits below the band that counts as marginal
_SHIFT = 0.0718281828  # σ·max(tau): keeps a singular L invertible, and is unlikely to be an eigenvalue
_MAX_ARNOLDI_TAU_RATIO = 100  # above it the fast modes stall Arnoldi's method
_ARNOLDI_OPTIONS = {"ncv": 80, "maxiter": 60, "tol": 1e-9}  # these limit it to about the QR algorithm's cost


def is_graded(tau: Array) -> Array:
    """Return whether the time constants lie so far apart that T⁻¹L cannot resolve its small eigenvalues."""
    return tau.max() * np.finfo(tau.dtype).eps > _MAX_ROUNDING_ERROR * tau.min()


def build_shifted_inverse(matrix: Array, tau: Array) -> Array:
    """Return (A + σ)⁻¹ / max(tau) for L = `matrix`. It has the eigenvectors of A."""
    xp = get_namespace(matrix, tau)
    relative_tau = xp.diag(tau / tau.max())
    return xp.linalg.solve(matrix + _SHIFT * relative_tau, xp.broadcast_to(relative_tau, matrix.shape))


def merge_spectra(direct: Array, inverted: Array, tau: Array) -> tuple[Array, Array]:
    """Take each eigenvalue from the computation that resolves it.

    Args:
        direct: The eigenvalues of A, of shape (..., N).
        inverted: Those of `build_shifted_inverse`.
        tau: The time constants.

    Returns:
        The eigenvalues of A, and the index of each in the concatenation of `direct` and `inverted`.
    """
    xp = get_namespace(direct, inverted, tau)
    # Both lists are ordered and split by |λ + σ|, or an eigenvalue near the split could be lost.
    shift = _SHIFT / tau.max()
    fast_order, slow_order = xp.argsort(abs(direct + shift), axis=-1), xp.argsort(-abs(inverted), axis=-1)
    tiny = np.finfo(tau.dtype).eps ** 2
    slow = (1 / xp.where(abs(inverted) > tiny, inverted, tiny) - _SHIFT) / tau.max()
    is_slow = abs(xp.take_along_axis(slow, slow_order, -1) + shift) < tau.max() ** -0.5 * tau.min() ** -0.5
    indices = xp.where(is_slow, slow_order + len(tau), fast_order)
    return xp.take_along_axis(xp.concatenate([direct, slow], -1), indices, -1), indices


@guard_linear_algebra
def compute_eigenvalues(matrix: Array, tau: Array) -> Array:
    """Return all eigenvalues of T⁻¹L by increasing real part, for L = `matrix` of shape (..., N, N)."""
    xp = get_namespace(matrix, tau)
    tau = tau.astype(matrix.dtype)
    direct = xp.linalg.eigvals(matrix / tau[:, None]) + 0j

    def refine_eigenvalues() -> Array:
        return merge_spectra(direct, xp.linalg.eigvals(build_shifted_inverse(matrix, tau)) + 0j, tau)[0]

    if xp is np:
        return np.sort(refine_eigenvalues() if is_graded(tau) else direct, axis=-1)
    return jnp.sort(jax.lax.cond(is_graded(tau), refine_eigenvalues, lambda: direct), axis=-1)


@guard_linear_algebra
def compute_leading_eigenvalues(operator: LinearOperator, tau: Array) -> Array:
    """Return the LEADING_EIGENVALUE_COUNT eigenvalues of T⁻¹L with the smallest real parts, for one L.

    Arnoldi's method (ARPACK) can miss an eigenvalue. Where it does not converge, the dense method runs.
    """
    from scipy.sparse.linalg import ArpackError, eigs

    matrix = operator.build_matrix()
    if tau.max() < _MAX_ARNOLDI_TAU_RATIO * tau.min():
        start = np.random.default_rng(0).standard_normal(len(tau))
        options = _ARNOLDI_OPTIONS | {"v0": start, "which": "SR", "return_eigenvectors": False}
        try:
            return np.sort(eigs(matrix / tau[:, None], LEADING_EIGENVALUE_COUNT, **options))
        except ArpackError:
            pass
    return compute_eigenvalues(matrix, tau)[:LEADING_EIGENVALUE_COUNT]
