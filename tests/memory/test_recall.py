import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

import ctrnn
from ctrnn.memory.networks.margins import compute_margins
from tests.memory.patterns import (
    flip_bits,
    generate_grey_images,
    generate_patterns,
    measure_recall_rate,
    repeat_patterns,
)

PATTERNS = generate_patterns()


@pytest.fixture(scope="module")
def memory():
    return ctrnn.store(PATTERNS)


@given(seed=st.integers(0, 10_000), unknown_fraction=st.floats(0, 1))
def test_recall_converges_to_nearest_pattern_from_any_cue(memory, seed, unknown_fraction):
    rng = np.random.default_rng(seed)
    cues = np.where(rng.random(PATTERNS.shape) < unknown_fraction, np.nan, generate_patterns(seed=seed + 1))
    recall = memory.recall(cues)
    assert (recall.status == ctrnn.Status.STABLE).all()
    assert (recall.patterns[:, None] == PATTERNS).all(axis=2).any(axis=1).all()
    known = np.nan_to_num(cues)
    np.testing.assert_array_equal((known * recall.patterns).sum(axis=1), (known @ PATTERNS.T).max(axis=1))


@pytest.mark.parametrize("patterns", [PATTERNS, 255 * (PATTERNS > 0), 2 * np.eye(16, 36) - 1])
def test_recall_breaks_tie_between_two_patterns(patterns):
    others = np.roll(patterns, 1, axis=0)
    recall = ctrnn.store(patterns).recall((patterns + others) / 2)
    assert (recall.status == ctrnn.Status.STABLE).all()
    assert ((recall.patterns == patterns).all(axis=1) | (recall.patterns == others).all(axis=1)).all()


def test_recall_matches_relax_and_scipy(memory):
    cues, net = flip_bits(PATTERNS, 12), memory.network
    recalled = memory.recall(cues).patterns
    np.testing.assert_array_equal(np.sign(ctrnn.relax(net, u=cues).output), recalled)
    for cue, pattern in zip(cues[:4], recalled, strict=False):
        drive = net.bias + net.input_weights @ cue
        solution = solve_ivp(
            lambda _, x, c=drive: np.maximum(net.weights @ x + c, 0) - x, (0, 60), np.zeros(16)
        )
        np.testing.assert_array_equal(np.sign(net.readout @ solution.y[:, -1]), pattern)


def test_recall_reports_status_of_unconverged_cue(memory):
    assert (memory.recall(PATTERNS, max_time=1e-3).status == ctrnn.Status.UNFINISHED).all()


@pytest.mark.parametrize(
    "values", [[0, 1], [False, True], np.uint8([0, 255]), [-0.3, 2.7], np.float32([3, 7.1])]
)
def test_recall_preserves_coding_dtype_and_shape(values):
    def encode_signs(signs):
        return np.asarray(values)[(signs > 0) * 1].reshape(16, 4, 3, 3)

    recalled = ctrnn.store(encode_signs(PATTERNS)).recall(encode_signs(flip_bits(PATTERNS, 3))).patterns
    np.testing.assert_array_equal(recalled, encode_signs(PATTERNS), strict=True)


def test_recall_of_single_cue_has_no_batch_axis(memory):
    recall = memory.recall(flip_bits(PATTERNS, 3)[5].tolist())
    np.testing.assert_array_equal(recall.patterns, PATTERNS[5], strict=True)
    assert recall.status == ctrnn.Status.STABLE


def test_store_accepts_dataframe_with_duplicate_rows_and_constant_column():
    table = pd.DataFrame(repeat_patterns(PATTERNS, 20)).assign(constant=1)
    memory = ctrnn.store(table)
    assert (memory.hidden, memory.stored.tolist()) == (16, [True] * 20)
    np.testing.assert_array_equal(memory.recall(table[4:]).patterns, table[4:])
    np.testing.assert_array_equal(memory.recall(table.iloc[4:, ::-1]).patterns, table[4:])
    with pytest.raises(ValueError, match=r"row 0 has shape \(38,\)"):
        memory.recall(table.reindex(columns=[*table, 36], fill_value=1))


@pytest.mark.parametrize("pattern", [PATTERNS[0], np.ones(36), np.zeros(36)])
def test_store_accepts_single_pattern(pattern):
    cue = np.where(np.arange(36) < 30, np.nan, pattern)
    np.testing.assert_array_equal(ctrnn.store(pattern).recall(cue).patterns, pattern)


def test_recall_completes_occluded_and_noisy_grey_images():
    images = generate_grey_images()
    cues = np.where(np.arange(6)[:, None] < 3, images, np.nan)
    np.testing.assert_array_equal(ctrnn.store(images).recall(cues).patterns, images, strict=True)
    floats = images / 17.3
    noisy = floats + np.random.default_rng(0).normal(0, 3, floats.shape)
    np.testing.assert_allclose(ctrnn.store(floats).recall(noisy).patterns, floats, atol=1e-5)


def test_recall_converges_from_two_or_zero_known_grey_values():
    images = generate_grey_images()
    cues = np.where(np.arange(36).reshape(6, 6) < 2, images, np.nan)
    cues[0], cues[1] = np.nan, images[[4, 5]].mean(axis=0)
    recall = ctrnn.store(images).recall(cues)
    assert (recall.status == ctrnn.Status.STABLE).all()
    np.testing.assert_array_equal(recall.patterns, images[[0, 4, *range(2, 16)]])


@pytest.mark.parametrize("labels", [np.arange(16) % 3, np.array(list("abcd") * 4)])
def test_recall_returns_label_targets(labels):
    np.testing.assert_array_equal(
        ctrnn.store(PATTERNS, labels).recall(flip_bits(PATTERNS, 3)).patterns, labels
    )


@pytest.mark.parametrize("names", [[f"name {row}" for row in range(16)], list(range(16)), PATTERNS])
def test_recall_returns_grey_targets(names):
    recall = ctrnn.store(names, generate_grey_images()).recall(names[::-1])
    np.testing.assert_array_equal(recall.patterns, generate_grey_images()[::-1])
    assert recall.plot().images


@pytest.mark.parametrize("damage", [None, "noise:0.4"])
def test_recall_accepts_noisy_binary_cues(damage):
    noisy = PATTERNS + np.random.default_rng(0).normal(0, 0.8, PATTERNS.shape)
    assert measure_recall_rate(ctrnn.store(PATTERNS, damage=damage), noisy, PATTERNS) == 1


def test_add_returns_new_memory_and_preserves_original():
    original = ctrnn.store(PATTERNS[0], names=["first"])
    extended = original.add(PATTERNS[1:])
    assert measure_recall_rate(extended, flip_bits(PATTERNS, 3), PATTERNS) == 1
    assert (len(original.patterns), extended.dataset.names[:2]) == (1, ("first", "row 1"))


def test_store_separates_patterns_one_grey_level_apart():
    images = generate_grey_images()
    images[1] = images[0]
    images[1, 0, 0] += 1
    memory = ctrnn.store(images)
    assert memory.stored.all()
    np.testing.assert_array_equal(memory.recall(images).patterns, images)


def test_margins_match_full_spectrum():
    for memory in [
        ctrnn.store(PATTERNS),
        ctrnn.store(generate_grey_images()),
        ctrnn.store(PATTERNS, rule="perceptron"),
    ]:
        u, x0 = memory.inputs()
        x = ctrnn.relax(memory.network, u=u, x0=x0).x
        expected = [ctrnn.stability(memory.network, x[row], u=u[row]).margin for row in range(3)]
        np.testing.assert_allclose(compute_margins(memory.network, x, u)[:3], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((repeat_patterns(PATTERNS, 17), np.arange(17)), {}, "row 0 and row 16 are the same cue"),
        (([np.ones((3, 3)), np.ones((3, 3)), np.ones((3, 4))],), {}, r"row 2 has shape \(3, 4\)"),
        (([[0, 1], [1, np.nan]],), {}, r"patterns\[1, 1\] is nan"),
        ((np.zeros((0, 4)),), {}, "empty"),
        ((3,), {}, "single value"),
        ((["a", "b"],), {}, "text can only be a label"),
        ((PATTERNS, np.arange(3)), {}, "a row for each of 16"),
        ((PATTERNS,), {"rule": "oja"}, "rule must be one of"),
        ((PATTERNS,), {"hidden": -1}, "hidden must be"),
        ((PATTERNS,), {"rule": "hamming", "hidden": 3}, "needs 16 hidden"),
        ((PATTERNS,), {"damage": "flip:20"}, "from 0 to 1"),
        ((PATTERNS,), {"damage": "melt"}, "kind of damage"),
        ((PATTERNS,), {"damage": lambda patterns, rng: patterns[0]}, "must keep the shape"),
        ((PATTERNS,), {"min_margin": 1}, "below 1"),
        ((PATTERNS,), {"names": ["a"]}, "names must have"),
        ((generate_grey_images(),), {"rule": "hebb"}, "two values"),
        ((np.eye(2, 5000),), {"hidden": 0}, "more than 4,096"),
        ((np.arange(17_000)[:, None],), {}, "at most 16,384"),
    ],
)
def test_store_rejects_invalid_arguments(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        ctrnn.store(*arguments, **options)


@pytest.mark.parametrize(
    ("cues", "message"),
    [
        (PATTERNS[:, :35], r"shape \(36,\).*row 0 has shape \(35,\)"),
        ([PATTERNS[0], PATTERNS[1, :5]], r"row 1 has shape \(5,\)"),
        (np.vstack([PATTERNS[:2], PATTERNS[2:] > 0]), "row 2 is in another coding: it contains 0"),
        ((PATTERNS > 0) * np.linspace(0, 1, 36), "row 0 is in another coding"),
        (np.where(np.eye(16, 36, -3), 2, PATTERNS), "row 3 is in another coding: it contains 2"),
        (PATTERNS * 127.5, "row 0 is in another coding"),
        (np.zeros((0, 36)), "empty"),
        (np.full(36, np.inf), "finite"),
    ],
)
def test_recall_rejects_invalid_cues(memory, cues, message):
    with pytest.raises(ValueError, match=message):
        memory.recall(cues)


def test_recall_and_add_reject_mismatched_codings(memory):
    with pytest.raises(ValueError, match="another coding"):
        ctrnn.store(generate_grey_images()).recall(generate_grey_images() / 255)
    with pytest.raises(ValueError, match="another coding"):
        ctrnn.store(generate_grey_images() / 255).recall(generate_grey_images())
    with pytest.raises(ValueError, match="row 0 of the new patterns is in another coding"):
        memory.add(PATTERNS > 0)
    with pytest.raises(ValueError, match="without targets"):
        memory.add(PATTERNS, np.arange(16))


def test_recall_error_uses_row_number_for_unnamed_cue():
    patterns = generate_patterns()
    with pytest.raises(ValueError, match="row 1 is in another coding"):
        ctrnn.store(patterns).recall([patterns[0], 99 * patterns[1]], names=["first"])
