"""The typical magnitude of each unknown, which makes the Levenberg-Marquardt damping independent of units.

The scale of a weight is that of its target signal over that of its source. With uniform damping, a weight on
a tiny signal would never change, and a feedback weight would leave its stable range.
"""

import numpy as np

from discrete.network.equation import Signals
from discrete.simulation.sequences import Rows
from discrete.training.levenberg_marquardt import LevenbergMarquardt

_SCALE_BASE = 16.0  # scales are powers of this, so that all are 1 for standardised data


def update_scales(trainer: LevenbergMarquardt) -> bool:
    """Set the trainer's scales from its data and its current simulation. Return whether they changed."""
    graph, scales = trainer.graph, _compute_signal_scales(trainer)
    parameter_scales = [
        scales[key]
        if isinstance(key, str)
        else np.tile(np.outer(scales[key[1]], 1 / scales[key[0]]).flat, shape[0])
        for key, shape in graph.shapes.items()
    ]
    state_scales = [np.tile(scales[name], graph.depths[name]) for name in trainer.learned]
    return trainer.set_scales(np.concatenate(parameter_scales), np.concatenate([[], *state_scales]))


def _compute_signal_scales(trainer: LevenbergMarquardt) -> Signals:
    """Return the scale of each input and layer. That of an output layer is at least that of its targets."""
    graph = trainer.graph
    with np.errstate(all="ignore"):
        scales = {name: _compute_magnitudes(rows) for name, rows in trainer.data.inputs.items()}
        output_offsets = np.cumsum([graph.widths[name] for name in graph.outputs])
        target_scales = dict(
            zip(
                graph.outputs,
                np.split(_compute_magnitudes(trainer.targets), output_offsets[:-1]),
                strict=True,
            )
        )
        for name, layer in graph.layers.items():
            if layer.activation in ("tanh", "logistic"):
                scales[name] = np.ones(layer.size)
            elif name in target_scales:
                scales[name] = np.fmax(
                    _compute_magnitudes(trainer.get_layer_values(name)), target_scales[name]
                )
            else:  # one scale for all units, since a unit that is inactive now may become active
                scales[name] = np.full(layer.size, _compute_magnitudes(trainer.get_layer_values(name)).mean())
        powers = {name: np.round(np.log(scale) / np.log(_SCALE_BASE)) for name, scale in scales.items()}
    return {name: _SCALE_BASE ** np.where(np.isfinite(power), power, 0) for name, power in powers.items()}


def _compute_magnitudes(sequences: Rows) -> np.ndarray:
    """Return the mean absolute value of each column, ignoring NaN."""
    rows = np.abs(np.concatenate(sequences))
    return np.nansum(rows, axis=0) / (~np.isnan(rows)).sum(axis=0)
