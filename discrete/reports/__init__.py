"""The report on a fitted model."""

from discrete.reports.assessment import Assessment, assess

__all__ = ["Assessment", "assess"]
