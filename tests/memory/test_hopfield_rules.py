import numpy as np
import pytest
from scipy.optimize import minimize

import ctrnn
from ctrnn.memory import StorageWarning
from ctrnn.memory.networks import hopfield_rules
from tests.memory.patterns import (
    flip_bits,
    generate_patterns,
    measure_recall_rate,
    recall_asynchronously,
    repeat_patterns,
)

# Exact-recall rates (±0.1) by pattern count, for asynchronous updates with 0, 10, 20 and 30 of 100 bits
# flipped.
REFERENCE_RATES = {
    "hebb": {10: [0.96, 0.94, 0.88, 0.6], 20: [0.54, 0.3, 0.16, 0.02], 30: [0.1, 0, 0, 0], 50: [0, 0, 0, 0]},
    "storkey": {
        10: [1, 1, 1, 0.9],
        20: [1, 1, 0.94, 0.38],
        30: [0.94, 0.8, 0.4, 0.08],
        50: [0.28, 0.02, 0.02, 0],
    },
    "pseudoinverse": {
        10: [1, 1, 1, 0.94],
        20: [1, 1, 0.94, 0.36],
        30: [1, 1, 0.62, 0.1],
        50: [1, 0.48, 0, 0],
    },
}


@pytest.mark.parametrize(
    ("rule", "count"), [(rule, count) for rule in REFERENCE_RATES for count in REFERENCE_RATES[rule]]
)
def test_asynchronous_recall_matches_reference_rates(rule, count):
    """Storkey's rule degrades older patterns, and the reference rates match those of the oldest ten."""
    rates = []
    for seed in range(12):
        patterns = generate_patterns(count, 100, seed)
        weights = hopfield_rules.HOPFIELD_RULES[rule](1.0 * patterns, 1.0 * patterns) * (1 - np.eye(100))
        expected = repeat_patterns(patterns[:10], 20)
        cues = np.concatenate([flip_bits(expected, flips, seed + 10) for flips in (0, 10, 20, 30)])
        states = recall_asynchronously(weights, cues, np.random.default_rng(seed))
        rates.append((states.reshape(4, 20, 100) == expected).all(axis=2).mean(axis=1))
    np.testing.assert_allclose(np.mean(rates, axis=0), REFERENCE_RATES[rule][count], rtol=0, atol=0.18)


def test_storkey_weights_match_definition():
    patterns, size = generate_patterns(5, 7).astype(float), 7
    weights = np.zeros((size, size))
    for x in patterns:
        field = [
            [sum(weights[i, k] * x[k] for k in range(size) if k not in (i, j)) for j in range(size)]
            for i in range(size)
        ]
        for i, j in np.argwhere(~np.eye(size, dtype=bool)):
            weights[i, j] += (x[i] * x[j] - x[i] * field[j][i] - field[i][j] * x[j]) / size
    np.testing.assert_allclose(
        hopfield_rules.compute_storkey_weights(patterns, patterns), weights, atol=1e-12
    )


def test_perceptron_margin_matches_quadratic_program():
    patterns = generate_patterns().astype(float)
    weights = hopfield_rules.compute_perceptron_weights(patterns, patterns)
    assert not weights.diagonal().any()
    for unit in range(3):
        signed = np.delete(patterns, unit, axis=1) * patterns[:, [unit]]
        constraint = {"type": "ineq", "fun": lambda w, signed=signed: signed @ w - 1}
        optimum = minimize(lambda w: w @ w, np.zeros(35), constraints=constraint, method="SLSQP").x
        margin = (patterns @ weights[unit] * patterns[:, unit]).min()
        assert margin == pytest.approx(1 / np.linalg.norm(optimum), rel=1e-2)


def test_symmetric_perceptron_stores_every_pattern():
    patterns = generate_patterns(24).astype(float)
    weights = hopfield_rules.compute_perceptron_weights(patterns, patterns, symmetric=True)
    np.testing.assert_array_equal(weights, weights.T)
    assert (patterns @ weights.T * patterns).min() > 0


@pytest.mark.parametrize("rule", ["hebb", "storkey", "pseudoinverse", "perceptron"])
def test_rule_recalls_at_low_load(rule):
    patterns = repeat_patterns(generate_patterns(3), 16)
    memory = ctrnn.store(patterns, rule=rule)
    assert memory.stored.all()
    assert measure_recall_rate(memory, flip_bits(patterns, 3), patterns) == 1


@pytest.mark.parametrize("rule", REFERENCE_RATES)
def test_network_weights_are_proportional_to_rule_weights(rule):
    patterns = generate_patterns(3).astype(float)
    weights = ctrnn.store(patterns, rule=rule).network.weights
    expected = hopfield_rules.HOPFIELD_RULES[rule](patterns, patterns) * (1 - np.eye(36))
    np.testing.assert_allclose(weights / weights.max(), expected / expected.max(), atol=1e-12)


def test_store_warns_with_names_of_unstored_patterns():
    patterns = generate_patterns()
    with pytest.warns(StorageWarning, match="could not be stored") as caught:
        memory = ctrnn.store(patterns, rule="hebb", names=[f"<{row}>" for row in range(16)])
    np.testing.assert_array_equal(memory.stored, (memory.recall(patterns).patterns == patterns).all(axis=1))
    assert f"<{np.argmin(memory.stored)}>" in str(caught[0].message)


@pytest.mark.parametrize("rule", ["pseudoinverse", "perceptron"])
def test_rule_maps_cues_to_targets(rule):
    cues, targets = generate_patterns(), generate_patterns(seed=5)
    assert measure_recall_rate(ctrnn.store(cues, targets, rule=rule), cues, targets) == 1
