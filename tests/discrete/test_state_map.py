"""`Network.to_map` against `discrete.simulate`, the NumPy oracle and the poles of a filter."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ctrnn
import discrete
from discrete import Layer, Network
from tests.discrete import oracle

STEP_COUNT = 12
NETWORKS = {
    "iir with feedthrough": discrete.iir(2, 2, bias=True),
    "no delays": discrete.time_delay(0, 3, inputs=2),
    "several inputs": oracle.build_random_case(4)[0],
    "no inputs": Network({}, {"x": Layer(2)}, {("x", "x"): [1, 3]}, ["x"]),
}
SLOW_NETWORKS = {
    "fir": discrete.fir([1, 4], inputs=2),
    "time_delay": discrete.time_delay(2, 3),
    "distributed_delay": discrete.distributed_delay([2, 1], 3),
    "elman": discrete.elman([3, 2], outputs=2),
    "narx": discrete.narx(hidden=3),
    "open_loop": discrete.open_loop(discrete.narx(hidden=3)),
    "hamming": discrete.hamming([[1, -1, 1], [1, 1, -1]]),
    "euler": discrete.euler(ctrnn.Network([[0.2, -1.0], [0.9, 0.1]]), 0.1),
    "many taps": discrete.iir(10, 12),
    "custom activation": discrete.elman(3, activation=jnp.sin),
}


@pytest.mark.parametrize(
    "name", [*NETWORKS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_NETWORKS)]
)
def test_map_iteration_matches_simulate(name):
    net, random = (NETWORKS | SLOW_NETWORKS)[name], np.random.default_rng(0)
    p = {key: random.standard_normal((STEP_COUNT, width)) for key, width in net.inputs.items()}
    state = net.state({key: random.standard_normal(shape) for key, shape in net.graph.line_shapes.items()})
    expected = discrete.simulate(net, p or STEP_COUNT, state=state)

    system, x, outputs = net.to_map(), state.to_vector(), []
    with jax.enable_x64(True):
        step = jax.jit(lambda *arguments: (system.function(*arguments), system.output(*arguments)))
        for u in np.hstack([np.empty((STEP_COUNT, 0)), *p.values()]):
            x, output = step(x, u, system.parameters)
            outputs.append(output)
    assert_allclose(outputs, expected.outputs, atol=1e-12)
    assert_allclose(x, expected.state.to_vector(), atol=1e-12)


def test_state_vector_has_sorted_names_and_oldest_rows_first():
    net = discrete.iir(2, 2, inputs=2)
    state = net.state({"p": [[1, 2], [3, 4]], "out": [[[5], [6]], [[7], [8]]]})
    assert_array_equal(state.to_vector(), [[5, 6, 1, 2, 3, 4], [7, 8, 1, 2, 3, 4]])
    restored = net.state_from_vector(state.to_vector()[1])
    assert (restored["p"].tolist(), restored["out"].tolist()) == ([[1, 2], [3, 4]], [[7], [8]])
    with pytest.raises(ValueError, match=r"x must have shape \(6,\)"):
        net.state_from_vector(np.zeros(5))


@pytest.mark.parametrize("radius", [0.9, 1.1])
def test_stability_of_iir_map_gives_filter_poles(radius):
    poles = np.array([radius * np.exp(0.5j), radius * np.exp(-0.5j), -0.3])
    net = discrete.iir(1, 3, weights={("out", "out"): -np.poly(poles)[1:]})
    stability = ctrnn.stability(net.to_map(), np.zeros(4))
    expected = np.sort_complex([*poles, 0])  # the input's delay line adds a pole at zero
    assert_allclose(np.sort_complex(stability.jacobian_eigenvalues), expected, atol=1e-12)
    assert stability.margin == pytest.approx(1 - radius)


def test_map_has_the_parameters_of_the_network_and_survives_pickling():
    first, second = (discrete.iir(2, 2, seed=seed) for seed in (0, 1))
    system = pickle.loads(pickle.dumps(first.to_map(dt=0.5)))
    assert_array_equal(system.parameters, first.parameters)
    assert jax.tree.structure(system) == jax.tree.structure(second.to_map(dt=0.5))
    assert (system.size, system.input_size, system.output_size, system.dt) == (4, 1, 1, 0.5)


def test_ctrnn_simulate_of_map_matches_discrete_simulate():
    net, p = NETWORKS["iir with feedthrough"], np.random.default_rng(0).standard_normal((STEP_COUNT, 1))
    state, times = net.state({"out": [1, -2], "p": [3]}), np.arange(STEP_COUNT)
    trajectory = ctrnn.simulate(net.to_map(), times, x0=state.to_vector(), u=ctrnn.Signal(times, p))
    assert_allclose(trajectory.output, discrete.simulate(net, p, state=state).outputs, atol=1e-12)
