"""Networks whose behaviour is known from independent computations."""

import numpy as np

from ctrnn import Network


def build_oscillator(self_weight=4.5, **options):
    """Beer's two-unit oscillator, with its one equilibrium at (0.5, 0.5)."""
    bias = [-(self_weight + 1) / 2, -(self_weight - 1) / 2]
    return Network([[self_weight, 1], [-1, self_weight]], bias=bias, activation="logistic", **options)


def build_switches(self_weight=6.5, **options):
    """Two bistable units: nine equilibria at 6.5, and five at 5.5."""
    weights = [[self_weight, 1], [1, self_weight]]
    return Network(weights, bias=-(self_weight + 1) / 2, activation="logistic", **options)


def build_neuron(bias):
    return Network([[6.0]], bias=bias, activation="logistic")


def build_chaotic(form):
    weights = [[5.422, -0.018, 2.75], [-0.24, 4.59, 1.21], [0.535, -2.25, 3.885]]
    return Network(weights, bias=[-4.108, -2.787, -1.114], tau=[1, 2.5, 1], activation="logistic", form=form)


def build_low_rank(size, gains):
    directions = np.random.default_rng(0).standard_normal((size, len(gains)))
    return Network(directions * gains @ directions.T / size)
