"""Reference implementations: the LDDN equation as a NumPy loop, and complex-step derivatives."""

import numpy as np

import discrete

ACTIVATIONS = {
    "tanh": np.tanh,
    "logistic": lambda n: 1 / (1 + np.exp(-n)),
    "relu": lambda n: np.where(n.real > 0, n, 0),
    "softplus": lambda n: np.log(1 + np.exp(n)),
    "linear": lambda n: n,
}


def simulate_layers(net, p, past=None, parameters=None, constant_layers=None):
    """Return each layer's values (T, width). Delayed values come from `constant_layers`, if it is given."""
    weights, biases = net.graph.split_parameters(net.parameters if parameters is None else parameters)
    steps = len(next(iter(p.values())))
    signals = dict(p) | {name: [None] * steps for name in net.layers}

    def read_tap(name, t, delay):
        if t >= delay:
            return (constant_layers if constant_layers and delay and name in constant_layers else signals)[
                name
            ][t - delay]
        rows = (past or {}).get(name, [])
        return rows[t - delay] if delay - t <= len(rows) else np.zeros(net.graph.widths[name])

    for t in range(steps):
        for name in net.order:
            drive = biases.get(name, 0)
            for (source, target), delays in net.connections.items():
                if target == name:
                    for weight, delay in zip(weights[source, target], delays, strict=True):
                        drive = drive + weight @ read_tap(source, t, delay)
            signals[name][t] = ACTIVATIONS.get(net.layers[name].activation, np.sin)(drive)
    return {name: np.array(signals[name]) for name in net.layers}


def compute_outputs(net, *arguments, **options):
    layers = simulate_layers(net, *arguments, **options)
    return np.hstack([layers[name] for name in net.outputs])


def compute_jacobian(net, p, past=None, static=False):
    """Return the Jacobian (T, outputs, parameters), exact to rounding."""
    constant_layers = simulate_layers(net, p, past) if static else None
    perturbations = 1e-30j * np.eye(len(net.parameters))
    return np.stack(
        [
            compute_outputs(net, p, past, net.parameters + perturbation, constant_layers).imag / 1e-30
            for perturbation in perturbations
        ],
        -1,
    )


def build_random_case(seed, steps=12):
    """Return a random network with feedback and sparse delays, input sequences, and past values."""
    random = np.random.default_rng(seed)
    inputs = {f"p{i}": int(random.integers(1, 3)) for i in range(random.integers(1, 3))}
    names = [f"layer{i}" for i in random.permutation(random.integers(1, 5))]
    layers = {
        name: discrete.Layer(
            int(random.integers(1, 4)), str(random.choice(list(ACTIVATIONS))), random.random() < 0.7
        )
        for name in sorted(names)
    }
    connections = {}
    for index, target in enumerate(names):
        upstream = [*inputs, *names[:index]]
        sources = {str(random.choice(upstream))} | {
            name for name in [*inputs, *names] if random.random() < 0.3
        }
        for source in sorted(sources):
            choices = [0, 0, 0, 1, 2, 5] if source in upstream else [1, 1, 2, 4]
            connections[source, target] = sorted(set(random.choice(choices, random.integers(1, 3)).tolist()))
    output_layers = [names[-1], *(name for name in names[:-1] if random.random() < 0.3)]
    net = discrete.Network(inputs, layers, connections, output_layers)
    net = net.with_parameters(0.4 * random.standard_normal(len(net.parameters)))
    p = {name: random.standard_normal((steps, width)) for name, width in inputs.items()}
    past = {name: random.standard_normal((3, width)) for name, width in net.graph.widths.items()}
    return net, p, past


def flatten_gradient(result):
    """Return a gradient as one vector with the layout of `net.parameters`."""
    entries = [*sorted(result.weights.items()), *sorted(result.biases.items())]
    return np.concatenate([np.ravel(value) for _, value in entries])
