import json

import numpy as np
import pytest

from ctrnn import Status
from ctrnn.presentation import figures
from ctrnn.presentation.page import Badge, Page, Report, format_cell, format_text_table
from ctrnn.presentation.progress import open_progress_bar

MARKUP = '<script>alert("$\\bad$")</script>{{ 7 * 7 }}'


class ExampleReport(Report):
    def get_results(self):
        return {"values": np.array([1, np.nan, np.inf]), "root": 1 + 2j, "status": Status.STABLE}

    def summary(self):
        return "All is well."

    def build_page(self):
        page = Page(MARKUP, MARKUP, subtitle=MARKUP)
        page.add_section(MARKUP, MARKUP)
        page.add_properties({MARKUP: MARKUP})
        page.add_table([MARKUP], [[MARKUP], [Badge(MARKUP, "bad")]], MARKUP)
        with page.add_figure(MARKUP, size=(5, 2)) as ax:
            ax.plot([1, 2], label=MARKUP)
            figures.add_legend(figures.set_labels(ax, MARKUP, "y", MARKUP))
        return page


def test_page_escapes_all_text(tmp_path):
    ExampleReport().save(tmp_path / "report.HTML")
    page = (tmp_path / "report.HTML").read_text(encoding="utf-8")
    assert "<script" not in page
    assert page.count("&lt;script&gt;") == page.count("{{ 7 * 7 }}") == 15
    assert "<h1>" not in ExampleReport()._repr_html_()


def test_json_is_strict(tmp_path):
    ExampleReport().save(tmp_path / "report.json")
    expected = {"values": [1, None, None], "root": [1, 2], "status": "STABLE"}
    assert json.loads((tmp_path / "report.json").read_text()) == ExampleReport().to_dict() == expected
    with pytest.raises(ValueError, match=r"\.html or \.json"):
        ExampleReport().save(tmp_path / "report.txt")


def test_format_cell_formats_each_type():
    values = [np.int64(12345), 0.123456, 123456.7, None, np.True_, 1 - 2j, np.array([1.0, 0.5])]
    assert list(map(format_cell, values)) == ["12,345", "0.1235", "123,457", "–", "yes", "1-2i", "1, 0.5"]
    assert format_text_table(["name", "n"], [["a", 10]]) == "name  n\na     10"


def test_progress_bar_writes_to_stderr_only_if_shown(capsys):
    for show in [None, True]:
        with open_progress_bar("Working [a]", 2, show) as update:
            update(2, "loss 0.5")
        stdout, stderr = capsys.readouterr()
        assert not stdout
        assert ("Working [a]" in stderr and "loss 0.5" in stderr) if show else not stderr
