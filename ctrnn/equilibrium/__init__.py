"""Relaxation to the equilibrium that the flow reaches, with a status for each pattern.

`stages` defines the search. A batch first takes the `fast_path`: a low-accuracy `transient`, then Newton's
method and a stability probe by `richardson` iteration and `refinement`, then a test of `nonlinearity`. The
patterns that it rejects are integrated accurately in `windows` and classified by their eigenvalues. `eager`
runs the stages on a concrete batch, and `traced` inside the user's jit. `adjoint` solves the linear systems
that give derivatives.
"""

from ctrnn.equilibrium.relaxation import Relaxation, relax, relax_flow

__all__ = ["Relaxation", "relax", "relax_flow"]
