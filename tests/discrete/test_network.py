"""Construction, modification, plotting and serialisation of networks."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from matplotlib import pyplot

import ctrnn
import discrete
from ctrnn.files.archive import write_archive
from discrete import Layer, Network
from tests.discrete import oracle

LAYERS = {"out": Layer(1, "linear", bias=False), "hidden": Layer(4)}
CONNECTIONS = {("p", "hidden"): [5, 0, 2], ("out", "hidden"): [1, 2], ("hidden", "out"): [0]}


def build_network(extra=None, **changes):
    arguments = {"inputs": {"p": 2}, "layers": LAYERS, "connections": CONNECTIONS | (extra or {})}
    return Network(**(arguments | {"outputs": ["out"]} | changes))


def test_network_has_expected_shapes_and_orders():
    net = build_network()
    assert net.weights["p", "hidden"].shape == (3, 4, 2)
    assert net.connections["p", "hidden"] == [0, 2, 5]
    assert list(net.biases) == ["hidden"]
    assert (net.order, net.backpropagation_order) == (["hidden", "out"], ["out", "hidden"])
    assert len(repr(net)) < 200


@given(st.integers(0, 10_000))
def test_order_respects_zero_delay_connections(seed):
    net = oracle.build_random_case(seed)[0]
    assert sorted(net.order) == sorted(net.layers)
    for (source, target), delays in net.connections.items():
        if 0 in delays and source in net.layers:
            assert net.order.index(source) < net.order.index(target)


def test_seed_determines_initial_weights():
    assert np.array_equal(build_network(seed=1).parameters, build_network(seed=1).parameters)
    assert not np.array_equal(build_network(seed=1).parameters, build_network(seed=2).parameters)


@given(st.integers(0, 10_000), st.integers(1, 8), st.integers(1, 4))
def test_initial_linear_feedback_is_stable(seed, width, order):
    weights = discrete.iir(0, order, outputs=width, seed=seed).weights["out", "out"]
    companion = np.vstack([np.hstack(weights), np.eye(width * (order - 1), width * order)])
    assert np.abs(np.linalg.eigvals(companion)).max() < 1


def test_replace_copies_and_changes_only_given_entries():
    net, bias = build_network(), np.arange(4.0)
    changed = net.replace(weights={("hidden", "out"): 0.5}, biases={"hidden": bias})
    bias[0] = 9
    assert np.array_equal(changed.weights["hidden", "out"], np.full((1, 1, 4), 0.5))
    assert np.array_equal(changed.biases["hidden"], [0, 1, 2, 3])
    assert np.array_equal(changed.weights["p", "hidden"], net.weights["p", "hidden"])
    assert not net.biases["hidden"].any()
    with pytest.raises(ValueError, match="read-only"):
        changed.biases["hidden"][0] = 1


def test_pytree_leaves_match_parameter_layout():
    net = build_network()
    assert np.allclose(ravel_pytree(net)[0], net.parameters)
    assert np.array_equal(jax.tree.map(lambda leaf: 2 * leaf, net).parameters, 2 * net.parameters)
    assert jax.tree.structure(pickle.loads(pickle.dumps(net))) == jax.tree.structure(build_network(seed=5))


def test_state_truncates_and_zero_pads_past_values():
    state = build_network().state({"out": [1, 2, 3], "p": [[4, 5]]})
    assert np.array_equal(state["out"], [[2], [3]])
    assert np.array_equal(state["p"], [[0, 0]] * 4 + [[4, 5]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: build_network({("q", "out"): [0]}), "source 'q' is unknown"),
        (lambda: build_network({("p", "uot"): [0]}), "layer 'uot' is unknown"),
        (lambda: build_network({("out", "p"): [1]}), "into the input 'p'"),
        (lambda: build_network({("p", "out"): [-1]}), r"\('p', 'out'\) has the negative delay -1"),
        (lambda: build_network({("p", "out"): [1, 2, 1]}), r"\('p', 'out'\) has the repeated delay 1"),
        (lambda: build_network({("p", "out"): [0.5]}), "an integer"),
        (lambda: build_network({("p", "out"): []}), "no delays"),
        (lambda: build_network({("p", "out"): [10**9]}), "at most 1,000,000"),
        (lambda: build_network({("out", "hidden"): [0]}), "'out' -> 'hidden'.* cycle"),
        (lambda: build_network({("out", "out"): [0, 1]}), "'out' -> 'out'"),
        (
            lambda: build_network(layers=LAYERS | {"idle": Layer(1)}),
            "layer 'idle' has no incoming connection",
        ),
        (lambda: build_network(layers=LAYERS | {"p": Layer(1)}), "both an input and a layer"),
        (lambda: build_network(layers=LAYERS | {"out": 3}), "must be a discrete.Layer"),
        (lambda: build_network(outputs=["p"]), "output layer 'p' is unknown"),
        (lambda: build_network(inputs={"p": 0}), "width of input 'p'"),
        (lambda: Layer(2, "tansig"), "activation must be one of"),
        (lambda: discrete.elman(100_000), "number of weights"),
        (lambda: build_network().replace(weights={("hidden", "p"): 0}), "is unknown"),
        (
            lambda: build_network().replace(weights={("p", "hidden"): np.ones((3, 2, 4))}),
            r"shape \(3, 4, 2\)",
        ),
        (lambda: build_network().replace(biases={"hidden": np.nan}), "finite"),
        (lambda: build_network().state({"q": [1]}), "'q' is unknown"),
        (lambda: build_network().state({"p": np.ones((2, 3))}), "state of 'p'"),
    ],
)
def test_invalid_arguments_raise_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_plot_shows_every_layer_and_delay():
    ax = build_network({("hidden", "hidden"): [1, 2, 3, 9]}).plot()
    ax.figure.canvas.draw()
    texts = {text.get_text().split("\n")[0] for text in ax.texts}
    assert texts == {"p", "hidden", "out", "0, 2, 5", "1, 2", "0", "1–3, 9"}
    assert len(ax.patches) == 4
    pyplot.close(ax.figure)


@given(seed=st.integers(0, 10_000))
def test_save_and_load_round_trip(seed, tmp_path_factory):
    net, path = oracle.build_random_case(seed)[0], tmp_path_factory.mktemp("saved") / "net.npz"
    discrete.save(net, path)
    loaded = discrete.load(path)
    assert loaded.graph == net.graph
    assert np.array_equal(loaded.parameters, net.parameters)


def test_load_reads_format_version_1(request):
    net = discrete.load(request.path.with_name("network-1.npz"))
    assert net.connections == {("out", "out"): [1], ("p", "out"): [0, 2]}
    assert np.array_equal(net.weights["p", "out"].ravel(), [0.5, -0.25])
    assert (net.weights["out", "out"].item(), net.biases["out"].item()) == (0.75, 0.125)


def test_save_and_load_reject_unsupported_contents(tmp_path):
    path = tmp_path / "net.npz"
    with pytest.raises(ValueError, match="holds no code"):
        discrete.save(discrete.elman(activation=jnp.sin), path)
    ctrnn.save(ctrnn.Network([[0.5]]), path)
    with pytest.raises(ValueError, match=r"ctrnn\.Network"):
        discrete.load(path)
    header = {"inputs": [], "layers": [["a", 9000, "tanh", True]], "connections": [["a", "a", [1]]]}
    contents = {"header": header | {"outputs": ["a"]}, "arrays": {"parameters": np.ones(3)}}
    write_archive(path, "discrete.Network", contents)
    with pytest.raises(ValueError, match="3 were saved"):
        discrete.load(path)
