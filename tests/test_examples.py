import sys

import numpy as np
import pytest
from PIL import Image

from tests.processes import ROOT, run_process


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_example_succeeds_and_writes_a_figure_or_page(tmp_path, example):
    run_process(tmp_path, sys.executable, example)
    assert [path.name for path in tmp_path.iterdir()] == ["output"]
    figures, pages = (list(tmp_path.glob(f"output/*.{suffix}")) for suffix in ["png", "html"])
    assert figures or pages
    for figure in figures:
        with Image.open(figure) as image:
            assert np.ptp(image.convert("L")) > 100, f"{figure.name} is blank"
    for page in pages:
        assert page.read_text(encoding="utf-8").rstrip().endswith("</html>")
