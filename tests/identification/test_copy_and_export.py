import copy
import runpy

import pytest

import discrete
from tests.identification.records import valve

U, Y = valve(1)


@pytest.mark.parametrize("is_exported", [False, True])
@pytest.mark.parametrize("copy_run", [copy.copy, lambda run: run.copy()], ids=["copy.copy", "method"])
@pytest.mark.parametrize("row_count", [2, 50])
def test_copied_run_is_independent(narx, tmp_path, is_exported, copy_run, row_count):
    discrete.export(narx, tmp_path / "plant.py")
    start = runpy.run_path(tmp_path / "plant.py")["start"] if is_exported else narx.start
    reference, original = (start(U[:row_count], Y[:row_count]) for _ in range(2))
    branch, second_copy = copy_run(original), copy_run(original)
    for _ in range(5):
        branch.step(5.0, 1.0)
    expected = [reference.step(*row) for row in zip(U[50:55], Y[50:55], strict=True)]
    for run in (original, second_copy):
        assert [run.step(*row) for row in zip(U[50:55], Y[50:55], strict=True)] == expected


@pytest.mark.parametrize("name", ["plant.onnx", "plant.mat", "plant", "plant.py.txt"])
def test_export_rejects_other_extensions(narx, tmp_path, name):
    with pytest.raises(ValueError, match="extension must be"):
        discrete.export(narx, tmp_path / name)
    assert not list(tmp_path.iterdir())
