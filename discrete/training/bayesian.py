"""Bayesian regularisation: the weight decay that maximises the evidence (MacKay, 1992).

With decay λ, the data determine γ = Σ h / (h + λ) of the parameters, where h are the eigenvalues of JᵀJ. The
variance of the weights is then estimated as |w|² / γ, that of the noise as |e|² / (n - γ), and λ as the ratio
of the second to the first. This estimate alternates with Levenberg-Marquardt steps (Foresee and Hagan, 1997).
"""

import numpy as np

from discrete.training.levenberg_marquardt import LevenbergMarquardt

# Per estimate. Early in training all error looks like noise, which would shrink the weights to zero.
_MAX_DECAY_GROWTH = 2.0
_INITIAL_DECAY = 1e-6  # relative to the mean curvature
_MAX_ESTIMATES, _DECAY_RTOL = 50, 1e-3  # end the re-estimation at a point where no step is accepted


def _update_decay(trainer: LevenbergMarquardt) -> float | None:
    """Re-estimate the trainer's decay at its current point. Return γ, or None if J has overflowed."""
    gram_matrix = trainer.get_normal_equations().ww
    if not gram_matrix.size or not np.isfinite(gram_matrix).all():
        return None
    curvatures = np.maximum(np.linalg.eigvalsh(gram_matrix), 0)
    decay = float(trainer.decay.max()) or _INITIAL_DECAY * float(curvatures.mean()) or _INITIAL_DECAY
    effective_parameters = float((curvatures / (curvatures + decay)).sum())
    residual_degrees = trainer.target_count - effective_parameters
    weights = trainer.point.parameters[trainer.free]
    if residual_degrees > 0 and effective_parameters and trainer.point.loss and weights.any():
        decay = min(
            trainer.point.loss / residual_degrees * effective_parameters / float(weights @ weights),
            _MAX_DECAY_GROWTH * decay,
        )
    trainer.decay = decay * trainer.free
    return effective_parameters


def take_bayesian_step(trainer: LevenbergMarquardt) -> tuple[float | None, bool]:
    """Return γ and whether a step was accepted. Without a step, repeat until the decay has converged."""
    for _ in range(_MAX_ESTIMATES):
        previous_decay = trainer.decay.max()
        effective_parameters = _update_decay(trainer)
        if trainer.step():
            return effective_parameters, True
        if effective_parameters is None or np.isclose(
            trainer.decay.max(), previous_decay, rtol=_DECAY_RTOL, atol=0
        ):
            break
    return effective_parameters, False
