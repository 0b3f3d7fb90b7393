"""Work-precision comparison of ODE solvers and gradient methods on the user's own system."""

from ctrnn.reports.comparison.compare import compare_solvers
from ctrnn.reports.comparison.report import Comparison

__all__ = ["Comparison", "compare_solvers"]
