"""The one rule that classifies a linearisation as stable, marginal or unstable, for NumPy and JAX alike.

A perturbation is a sum of modes exp(-λt). The decay rates λ are the eigenvalues of T⁻¹L for a flow, and
-log(μ) / dt for a map with the multipliers μ. A real part within rounding error of zero is left undecided.
"""

import numpy as np

from ctrnn.core.arrays import Array, get_namespace
from ctrnn.core.status import Status
from ctrnn.linalg.eigenvalues import compute_eigenvalues
from ctrnn.systems.dynamical_system import DynamicalSystem

MARGINAL_RATE = 1e-6  # in units of 1 / max(tau): a mode this slow outlasts the default time budget of `relax`
ROUNDING_ERROR_FACTOR = 16  # the rounding errors that forming and decomposing L accumulate, in units of eps


def convert_to_decay_rates(flow: DynamicalSystem, eigenvalues: Array) -> Array:
    """Return the decay rate that corresponds to each eigenvalue of T⁻¹L."""
    if not flow.is_discrete:
        return eigenvalues
    xp, dt = get_namespace(eigenvalues), flow.tau[0]
    multipliers = 1 - dt * eigenvalues
    return -xp.log(xp.where(multipliers == 0, np.finfo(multipliers.dtype).tiny, multipliers)) / dt


def compute_matrix_scale(matrix: Array) -> Array:
    """Return the magnitude of the terms that were rounded in forming L = `matrix`."""
    return 1 + abs(matrix).max(axis=(-2, -1))


def compute_decay_signs(decay_rates: Array, tau: Array, matrix_scale: Array) -> Array:
    """Return for each mode 1 if it decays, -1 if it grows, and 0 if it is marginal."""
    xp = get_namespace(decay_rates, tau)
    rates = decay_rates * tau.max()
    leak_rates = xp.sort(tau.max() / tau)
    rounding = ROUNDING_ERROR_FACTOR * np.finfo(rates.dtype).eps * xp.asarray(matrix_scale)[..., None]
    # The k-th fastest mode belongs to the k-th fastest unit. A mode below that unit's rounding error shows
    # a singular L, whose zero eigenvalue may have been computed as anything up to that size.
    is_unresolved = xp.sort(abs(rates), axis=-1) <= rounding * leak_rates
    singular_band = xp.where(is_unresolved, rounding * leak_rates, 0).max(axis=-1, keepdims=True)
    band = MARGINAL_RATE + singular_band + rounding * xp.minimum(leak_rates[-1], (1 + abs(rates)) ** 2)
    return xp.where(abs(rates.real) > band, xp.sign(rates.real), 0)


def classify_decay_rates(decay_rates: Array, tau: Array, matrix_scale: Array) -> Array:
    """Return Status.STABLE, UNSTABLE or MARGINAL, as integers (...), from all decay rates (..., N).

    The result does not depend on the unit of time. NaN gives MARGINAL.
    """
    xp = get_namespace(decay_rates, tau)
    min_sign = compute_decay_signs(decay_rates, tau, matrix_scale).min(axis=-1)
    failure = xp.where(min_sign < 0, int(Status.UNSTABLE), int(Status.MARGINAL))
    return xp.where(min_sign > 0, int(Status.STABLE), failure).astype("int32")


def classify_matrix(flow: DynamicalSystem, matrix: Array) -> tuple[Array, Array]:
    """Return the status and the decay rates of L = `matrix`. One that is not finite is MARGINAL."""
    xp = get_namespace(matrix)
    matrix = xp.where(xp.isfinite(matrix).all(axis=(-2, -1), keepdims=True), matrix, 0)
    decay_rates = convert_to_decay_rates(flow, compute_eigenvalues(matrix, flow.tau))
    return classify_decay_rates(decay_rates, flow.tau, compute_matrix_scale(matrix)), decay_rates


def compute_max_euler_step(decay_rates: Array) -> Array:
    """Return the step below which Euler's method damps every mode: the minimum of 2·Re λ / |λ|²."""
    return (2 / get_namespace(decay_rates).where(decay_rates == 0, np.inf, decay_rates)).real.min(axis=-1)
