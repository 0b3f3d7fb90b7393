import shutil

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import ctrnn
import discrete

pytestmark = pytest.mark.browser

# Markup for a browser, and a broken formula for Matplotlib.
MARKUP = '"><script>alert(1)</script><b>&amp; $x^$'


def activation(drive):
    return jnp.tanh(drive)


activation.__name__ = MARKUP
NET = ctrnn.Network([[1.5, -0.3], [0.2, 0.4]], activation=activation)


def build_audit():
    patterns = np.random.default_rng(0).integers(2, size=(3, 4, 4))
    return ctrnn.store(patterns, rule="hamming", names=[MARKUP, "second", "third"]).audit(cues=20)


def build_analysis():
    return ctrnn.analyze(NET)


def build_comparison():
    return ctrnn.compare_solvers(NET, [0, 1, 2], x0=0.5, solvers=["auto", "scipy:LSODA"], budget=0.2)


def build_assessment():
    u = np.random.default_rng(0).standard_normal(300)
    u, y = pd.DataFrame({f"u {MARKUP}": u}), pd.DataFrame({MARKUP: np.convolve(u, [1, 0.5, 0.2])[:300]})
    return discrete.assess(discrete.fit(u[:200], y[:200], hidden=0), u[200:], y[200:], source=MARKUP)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert program, "these tests need Chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.mark.parametrize("build_report", [build_audit, build_analysis, build_comparison, build_assessment])
def test_page_is_self_contained_and_escapes_text(browser, tmp_path, build_report):
    path = tmp_path / "report.html"
    build_report().save(path)
    page, requests, errors = browser.new_page(offline=True), [], []
    page.on("request", lambda request: requests.append(request.url))
    for event in ["console", "pageerror", "requestfailed"]:
        page.on(event, lambda details: errors.append(details))
    page.goto(path.as_uri())

    assert (requests, errors) == ([path.as_uri()], [])
    assert MARKUP in page.inner_text("body")
    assert page.locator("script, b").count() == 0
    assert page.locator(".verdict").is_visible()
    widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
    assert min(widths, default=0) > 100
    assert page.eval_on_selector_all(
        "nav a", "links => links.every(link => document.querySelector(link.hash))"
    )
    for width in [1280, 390]:
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
