"""A system near a state: L, its eigenvalues and modes, and the certificates of stability."""

from ctrnn.spectrum.energy_function import energy
from ctrnn.spectrum.linearization import Stability, adjoint, stability

__all__ = ["Stability", "adjoint", "energy", "stability"]
