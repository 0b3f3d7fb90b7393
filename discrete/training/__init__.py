"""Training: Levenberg-Marquardt, Bayesian regularisation, Optax optimizers, and online learning."""

from discrete.training.batch import Training, train
from discrete.training.online import Adaptation, adapt

__all__ = ["Adaptation", "Training", "adapt", "train"]
