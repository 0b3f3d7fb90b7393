"""Numerical continuation: one predictor-corrector, and the problems whose solution curves it follows."""
