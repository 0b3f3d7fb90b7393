import re
import sys

import pytest

from tests.processes import ROOT, run_process

README, PAGES = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))


def run_page(directory, page):
    return run_process(directory, sys.executable, ROOT / "tests" / "run_page.py", page)


@pytest.mark.parametrize(
    "page", [README, *(pytest.param(page, marks=pytest.mark.slow) for page in PAGES)], ids=lambda p: p.name
)
def test_page_runs(tmp_path, page):
    run_page(tmp_path, page)


def test_link_targets_exist():
    broken = [
        (page.name, target)
        for page in [README, *PAGES]
        for target in re.findall(r"\]\(([\w./-]+\.\w+)[#)]", page.read_text(encoding="utf-8"))
        if not (page.parent / target).exists()
    ]
    assert not broken


def test_blocks_run_in_order_and_share_namespace_and_directory(tmp_path):
    (tmp_path / "page.md").write_text(
        "```python\nword = 'one'\n```\n"
        "```console\n$ echo two \\\n  three > words\nshown, not run\n```\n"
        "```text\n$ false\n```\n"
        "```python\nprint(word, open('words').read())\n```\n"
    )
    assert "one two three" in run_page(tmp_path, "page.md")


@pytest.mark.parametrize("block", ["```python\n1 / 0\n```\n", "```console\n$ false | cat\n```\n"])
def test_failing_block_fails_its_page(tmp_path, block):
    (tmp_path / "page.md").write_text(block)
    with pytest.raises(AssertionError, match=r"ZeroDivisionError|CalledProcessError"):
        run_page(tmp_path, "page.md")
