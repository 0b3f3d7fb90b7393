import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_digits

import ctrnn
from ctrnn.core.precision import use_float64
from ctrnn.memory.corruption import validate_corruptions
from ctrnn.memory.dataset import PatternDataset
from ctrnn.memory.networks.approximate_relaxation import compute_bias_gradient, take_euler_steps
from tests.memory.patterns import (
    flip_bits,
    generate_grey_images,
    generate_patterns,
    measure_recall_rate,
    repeat_patterns,
)

PATTERNS = generate_patterns()


def test_bias_gradient_matches_ctrnn_gradient():
    net, u, y = (
        ctrnn.Network.random(6, gain=0.7),
        generate_patterns(4, 6) / 2,
        generate_patterns(4, 6, seed=1),
    )
    reference = ctrnn.gradient(
        net, u, y, loss=lambda out, y: jax.nn.softplus(-2 * y * jnp.arctanh(out)).sum() / 2
    )
    with use_float64():
        flow = net.bind_input(u)
        x = take_euler_steps(flow, jnp.zeros((4, 6)), 200, 0.5)
        delta = np.asarray(compute_bias_gradient(flow, flow.compute_drive(x), (x - y) / 2, 200, 0.5))
        np.testing.assert_allclose(delta.T @ np.asarray(x) / 4, reference.weights, atol=1e-7)
    np.testing.assert_allclose(delta.mean(axis=0), reference.bias, atol=1e-7)


@pytest.mark.slow
def test_training_improves_recall_with_few_hidden_units():
    expected = repeat_patterns(PATTERNS, 256)
    cues = flip_bits(expected, 7)
    trained = ctrnn.store(PATTERNS, hidden=8, steps=600)
    initial = ctrnn.store(PATTERNS, hidden=8, steps=0)
    assert (trained.hidden, trained.network.size, trained.stored.all()) == (8, 44, True)
    assert measure_recall_rate(trained, cues, expected) > max(
        0.85, measure_recall_rate(initial, cues, expected) + 0.2
    )
    assert trained.training.after > trained.training.before + 0.1
    relaxed = ctrnn.relax(trained.network, u=cues, throw=False)
    np.testing.assert_array_equal(np.sign(relaxed.output), trained.recall(cues).patterns)


def test_training_is_determined_by_seed():
    first, repeated, other = (ctrnn.store(PATTERNS, hidden=8, steps=200, seed=seed) for seed in (3, 3, 4))
    np.testing.assert_array_equal(first.network.weights, repeated.network.weights)
    assert not np.array_equal(first.network.weights, other.network.weights)


def test_store_enforces_min_margin():
    def compute_min_margin(memory):
        x = ctrnn.relax(memory.network, u=PATTERNS).x
        return min(ctrnn.stability(memory.network, x[row], u=PATTERNS[row]).margin for row in range(16))

    baseline, constrained = (
        ctrnn.store(PATTERNS, hidden=0, steps=0, min_margin=margin) for margin in (0, 0.97)
    )
    assert constrained.stored.all()
    assert compute_min_margin(baseline) < 0.97 <= compute_min_margin(constrained)


def test_templates_learn_custom_corruption():
    # Each foreground contains the previous one, so a faded pattern is nearest to a sparser pattern.
    nested = (np.arange(36) < np.array([[3], [12], [36]])) * 255
    patterns = np.vstack([nested, 255 * (np.random.default_rng(0).random((13, 36)) < 0.15)]).reshape(16, 6, 6)

    def fade_patterns(batch, rng):
        return batch * (rng.random(batch.shape) < 0.4)

    expected = repeat_patterns(patterns[1:3], 256)
    cues = fade_patterns(expected, np.random.default_rng(1))
    trained, baseline = ctrnn.store(patterns, damage=fade_patterns), ctrnn.store(patterns, rule="hamming")
    assert trained.stored.all()
    assert measure_recall_rate(trained, cues, expected) > measure_recall_rate(baseline, cues, expected) + 0.3


def test_tanh_model_approximately_completes_grey_images():
    images = generate_grey_images()
    cues = np.where(np.arange(6)[:, None] < 3, images, np.nan)
    memory = ctrnn.store(images, hidden=8, damage="occlude", steps=1000)
    recalled = memory.recall(cues).patterns
    assert memory.stored.all()
    assert np.abs(recalled - 1.0 * images)[:, 3:].mean() < np.abs(images - images.mean(axis=0)).mean() / 3


def test_tanh_model_recalls_targets():
    targets = generate_patterns(seed=7)
    memory = ctrnn.store(PATTERNS, targets, hidden=8, steps=600)
    assert measure_recall_rate(memory, flip_bits(PATTERNS, 2), targets) >= 0.9


def test_corruptions_match_their_definitions():
    images = np.where(np.random.default_rng(0).random((16, 6, 6)) < 0.3, 0, 255)  # dark foreground
    dataset = PatternDataset.from_patterns(images)
    indices = np.arange(400) % 16
    clean = dataset.cues[indices]

    def corrupt_cues(damage):
        return validate_corruptions(damage)[0].corrupt_cues(dataset, indices, np.random.default_rng(0))

    assert ((corrupt_cues("flip:0.25") == -clean).sum(axis=1) == 9).all()
    assert (np.isnan(corrupt_cues("erase:0.25")).sum(axis=1) == 9).all()
    assert (corrupt_cues("noise:0.1") - clean).std() == pytest.approx(0.2, rel=0.05)
    faded = corrupt_cues("fade:0.25")
    assert (faded[clean > 0] > 0).all()
    assert (faded[clean < 0] > 0).mean() == pytest.approx(0.25, abs=0.03)
    top = np.indices((6, 6))[0] < 3
    halves = {half.tobytes() for half in (top, ~top, top.T, ~top.T)}
    assert {row.tobytes() for row in np.isnan(corrupt_cues("occlude"))} == halves


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_store_without_hidden_units_recalls_50_patterns_of_100_bits(seed):
    patterns = generate_patterns(50, 100, seed)
    expected = repeat_patterns(patterns, 2000)
    assert (
        measure_recall_rate(ctrnn.store(patterns, hidden=0, seed=seed), flip_bits(expected, 20, 9), expected)
        >= 0.9
    )


@pytest.mark.slow
def test_store_with_40_hidden_units_recalls_50_digits():
    digits = np.where(load_digits().data[:50] >= 8, 1, -1)
    expected = repeat_patterns(digits, 1000)
    assert (
        measure_recall_rate(
            ctrnn.store(digits, hidden=40, damage="flip:0.1"), flip_bits(expected, 6), expected
        )
        >= 0.95
    )
