import numpy as np
import pytest
from matplotlib.figure import Figure

import ctrnn
from ctrnn import Network
from tests.analysis.networks import build_oscillator, build_switches


def test_page_has_the_verdict_before_every_section():
    report = ctrnn.analyze(build_switches(), parameter="u[0]")
    assert "exactly 9 equilibria: 4 stable points, 4 saddles and 1 source" in report.verdict
    page = report.to_html()
    headings = ["Equilibria", "Spectrum", "Global stability", "Attractors and basins", "Bifurcations"]
    assert all(page.index(report.verdict) < page.index(f">{heading}</h2>") for heading in headings)
    data = report.to_dict()
    assert data["global_stability"] == {"contraction": None, "energy": True}
    assert {point["kind"] for point in data["continuation"]["points"]} == {"fold"}
    for plot in report.plot, report.plot_spectra, report.phase_space.basins.plot, report.diagram.plot:
        assert plot(Figure().add_subplot()).has_data()


def test_oscillator_report_is_reproducible():
    report = ctrnn.analyze(build_oscillator())
    assert "does not settle" in report.verdict
    assert "period 28.99991" in report.verdict
    assert report.to_json() == ctrnn.analyze(build_oscillator()).to_json()


def test_report_shows_transient_growth_of_a_contraction():
    report = ctrnn.analyze(Network([[0, 8], [0, 0]]))
    (point,) = report.to_dict()["equilibria"]
    assert report.verdict.startswith("Globally stable")
    assert (point["margin"], point["max_euler_step"], point["stiffness"]) == pytest.approx((1, 2, 1))
    assert point["settling_time"] == pytest.approx(np.log(100))
    assert "far from normal" in report.to_html()


def test_coexisting_cycle_has_no_certificate():
    report = ctrnn.analyze(Network([[4.2, 3.6], [-0.7, 0.7]], bias=[-0.41, 0.36]))
    assert (report.contraction, report.has_energy) == (None, False)
    assert report.verdict.startswith("The network does not always settle")


def test_report_covers_each_pattern_and_analyzes_the_least_stable():
    report = ctrnn.analyze(build_oscillator(), u=[[4, 4], [0, 0], [-4, 4]])
    data = report.to_dict()
    assert [pattern["status"] for pattern in data["patterns"]] == ["STABLE", "OSCILLATING", "STABLE"]
    assert (data["weakest_pattern"], data["basins"][0]["kind"]) == ("1", "cycle")
    assert report.verdict.startswith("1 of 3 patterns did not reach")


@pytest.mark.slow
def test_report_covers_each_pattern_of_a_memory():
    patterns = np.array([[1, 1, 1, 1, -1, -1, -1, -1], [1, -1, 1, -1, 1, -1, 1, -1]])
    report = ctrnn.analyze(ctrnn.store(patterns, rule="hebb"), effort=0.1)
    assert [(pattern.status.name, pattern.recalled) for pattern in report.patterns] == [("STABLE", True)] * 2
    assert "Each is recalled exactly" in report.to_html()


@pytest.mark.slow
def test_large_network_report_states_its_partial_spectrum():
    net = Network.random(700, gain=0.8, bias=0.1)
    report = ctrnn.analyze(net)
    (point,) = report.phase_space.points
    assert point.margin == pytest.approx(ctrnn.stability(net, point.x).margin)
    assert len(point.eigenvalues) == 12
    assert "rightmost" in report.summary()
    assert "rightmost" in report.to_html()


@pytest.mark.parametrize(
    ("weights", "activation", "u", "expected_text"),
    [
        ([[1, -1], [1, 1]], "linear", 0, "100% went to a family of closed orbits of period 6.283185"),
        ([[0, -1], [-1, 0]], "linear", [1, 0.99], "cannot settle"),
        ([[2, 0], [0, 0]], "linear", 0, "100% grew without bound"),
        ([[4, 1], [-1, 4]], "logistic", [-2.5, -1.5], "settles, but with marginal stability"),
    ],
)
def test_degenerate_network_verdict_claims_no_attractor(weights, activation, u, expected_text):
    assert expected_text in ctrnn.analyze(Network(weights, activation=activation), u=u, effort=0.05).verdict


def test_basin_region_contains_a_distant_saddle():
    report = ctrnn.analyze(Network([[1.05, 0], [0, 0]], bias=-1, activation="relu"))  # escapes beyond x = 20
    assert "does not always settle" in report.verdict
    assert set(report.phase_space.basins.kinds) == {"equilibrium", "diverged"}


def test_two_stable_points_disprove_global_stability():
    assert "is not globally stable" in ctrnn.analyze(build_switches()).summary()
