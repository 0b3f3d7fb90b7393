"""Detection of the jumps and peaks of a function of t, by dense samples and by interval evaluation."""

from ctrnn.solvers.scanning.sampling import MIN_STEPS
from ctrnn.solvers.scanning.scan import scan_input

__all__ = ["MIN_STEPS", "scan_input"]
