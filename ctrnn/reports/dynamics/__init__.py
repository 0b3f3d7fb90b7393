"""The stability report."""

from ctrnn.reports.dynamics.report import Analysis, analyze

__all__ = ["Analysis", "analyze"]
