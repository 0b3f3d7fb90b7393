"""Argument validation, precision, tracing of users' functions, and result types."""
