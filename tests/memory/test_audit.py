import dataclasses
import json

import numpy as np
import pytest
from scipy.stats import binomtest

import ctrnn
from ctrnn.memory.auditing.results import compute_wilson_interval
from tests.memory.patterns import (
    flip_bits,
    generate_grey_images,
    generate_patterns,
    measure_recall_rate,
    repeat_patterns,
)

CUE_COUNT = 32  # at each of seven amounts; the padded batch size is then that of the other tests
SIMILAR_PATTERNS = generate_patterns()
SIMILAR_PATTERNS[9] = SIMILAR_PATTERNS[4] * np.where(np.arange(36) < 2, -1, 1)


@pytest.fixture(scope="module")
def audit():
    return ctrnn.store(SIMILAR_PATTERNS, names=[f"<b>$x^{row}" for row in range(16)]).audit(cues=CUE_COUNT)


def test_wilson_interval_matches_scipy():
    for success_count in (0, 7, 20):
        expected = binomtest(success_count, 20).proportion_ci(method="wilson")
        np.testing.assert_allclose(
            compute_wilson_interval(np.array(success_count / 20), 20), expected, atol=1e-6
        )


def test_recall_curve_matches_independent_cues(audit):
    curve, expected = audit.curves[0], repeat_patterns(SIMILAR_PATTERNS, 256)
    assert {"hebb", "storkey", "pseudoinverse", "perceptron", "hamming"} < set(curve.recall)
    np.testing.assert_array_equal(curve.recall["this memory"], curve.recall["nearest pattern"])
    assert curve.recall["hebb"][2] < 0.3 < curve.recall["perceptron"][2]
    for amount, (low, high) in zip(curve.amounts, curve.intervals["this memory"], strict=True):
        assert (
            low - 0.03
            < measure_recall_rate(audit.memory, flip_bits(expected, round(36 * amount)), expected)
            < high + 0.03
        )


def test_similar_patterns_are_confused_and_have_smallest_basin(audit):
    assert (audit.confusions[0].source, audit.confusions[0].recalled) in [(9, 4), (4, 9)]
    assert sum(confusion.count for confusion in audit.confusions) == audit.outcomes["confused"]
    assert np.argmin(audit.basins.radii) == 9
    np.testing.assert_allclose(audit.basins.margins, 1)
    assert (audit.spurious, audit.unsettled, sum(audit.outcomes.values())) == ([], [], 7 * CUE_COUNT)


def test_page_is_self_contained_and_escapes_names(audit, tmp_path):
    audit.save(tmp_path / "audit.html")
    page = (tmp_path / "audit.html").read_text()
    assert "&lt;b&gt;$x^9" in page
    assert "<b>$" not in page
    assert page.count("<img") == page.count('src="data:image/png') >= 4
    assert json.loads(audit.to_json())["curves"][0]["recall"]["this memory"][0] == 1
    assert "16 of 16 patterns are stored" in repr(audit)
    assert len(audit.plot().lines) > 6


@pytest.mark.slow
def test_hebb_spurious_attractors_include_negated_patterns():
    patterns = repeat_patterns(generate_patterns(3), 16)
    audit = ctrnn.store(patterns, rule="hebb").audit(cues=CUE_COUNT)
    attractors = np.array([item.pattern for item in audit.spurious])
    assert not (attractors[:, None] == patterns).all(axis=2).any()
    assert (attractors[:, None] == -patterns).all(axis=2).any()  # every Hebbian pattern has a stable negative
    assert audit.random_outcomes["spurious"] > CUE_COUNT / 3
    assert "match no stored pattern" in audit.to_html()


@pytest.mark.slow
def test_audit_reports_unconverged_cues(audit):
    # Mutual excitation makes the relu units diverge.
    net = audit.memory.network
    diverging = dataclasses.replace(audit.memory, network=net.replace(weights=-net.weights)).audit(
        cues=CUE_COUNT
    )
    assert diverging.outcomes["unsettled"] == diverging.statuses["DIVERGED"] == 7 * CUE_COUNT
    assert "DIVERGED" in diverging.to_html()


def test_audit_supports_label_cues_with_grey_targets():
    audit = ctrnn.store(list("abcdefghijklmnop"), generate_grey_images()).audit(cues=2)
    assert audit.outcomes["right"] == 14
    assert "16 labels" in audit.to_html()


def test_audit_defaults_to_noise_and_occlusion_for_grey_levels():
    audit = ctrnn.store(generate_grey_images()).audit(cues=CUE_COUNT)
    assert [curve.damage for curve in audit.curves] == ["noise:0.2", "occlude:0.5"]
    assert audit.format_verdict()[1] == "good"
    assert (audit.basins.radii > 0.3).all()
