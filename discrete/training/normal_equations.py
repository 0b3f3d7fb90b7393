"""The normal equations of Levenberg-Marquardt, with each sequence's learned state as a separate block.

A learned initial state affects only its own sequence. The states are eliminated by a Schur complement, so the
cost of a solve is linear in the number of sequences.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

LinearSolver = Callable[[np.ndarray], np.ndarray]


class NormalEquations(NamedTuple):
    """JᵀJ in blocks, and Jᵀe. w denotes the n free parameters, and s the q state values of one sequence."""

    ww: np.ndarray  # (n, n)
    sw: np.ndarray  # (K, q, n)
    ss: np.ndarray  # (K, q, q)
    rhs: np.ndarray  # (n + K · q,)

    def get_diagonal(self) -> np.ndarray:
        """Return the diagonal of JᵀJ."""
        return np.append(self.ww.diagonal(), self.ss.diagonal(0, 1, 2))

    def factorize_shifted(self, shift: np.ndarray) -> LinearSolver | None:
        """Return a solver for JᵀJ + diag(shift), or None if that matrix is singular."""
        sequence_count, q, n = self.sw.shape
        try:
            inverse = np.linalg.inv(self.ss + shift[n:].reshape(sequence_count, q, 1) * np.eye(q))
        except np.linalg.LinAlgError:
            return None
        coupling = (inverse @ self.sw).reshape(sequence_count * q, n)
        complement = self.ww - self.sw.reshape(coupling.shape).T @ coupling if q else self.ww.copy()
        complement.flat[:: n + 1] += shift[:n]
        # Call LAPACK directly: for a small network, SciPy's argument checks cost more than the factorisation.
        factor, status = lapack.dpotrf(complement.T, lower=True, clean=False, overwrite_a=True)

        def solve(rhs: np.ndarray) -> np.ndarray:
            w, s = rhs[:n], rhs[n:]
            dw = lapack.dpotrs(factor, w - s @ coupling, lower=True)[0] if n else w
            return np.concatenate([dw, (inverse @ s.reshape(sequence_count, q, 1)).ravel() - coupling @ dw])

        return None if status else solve
