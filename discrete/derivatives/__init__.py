"""Derivatives with respect to the weights: static, forward mode (RTRL) and reverse mode (BPTT)."""

from discrete.derivatives.gradient_norms import GradientFlow, gradient_flow
from discrete.derivatives.gradients import Gradient, gradient, verify
from discrete.derivatives.jacobians import Jacobian, jacobian

__all__ = ["Gradient", "GradientFlow", "Jacobian", "gradient", "gradient_flow", "jacobian", "verify"]
