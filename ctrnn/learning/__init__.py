"""Gradients at equilibria, the finite-difference harness that verifies them, and training."""
