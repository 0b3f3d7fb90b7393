"""Files of other programs. In samples/, LibreOffice wrote the workbooks, pandas with PyArrow the Parquet
file, and the package mat-io the MATLAB files."""

import struct
from pathlib import Path

import h5py
import numpy as np
import openpyxl
import pytest
import scipy.io

from ctrnn.files.options import TableOptions
from ctrnn.files.tables import matlab, parquet, read_matrix, read_table, write_table

SAMPLES = Path(__file__).with_name("samples")
MATRIX = np.arange(6.0).reshape(3, 2)


@pytest.mark.parametrize("name", ["log.xlsx", "log.xls", "log.ods", "log.parquet"])
def test_every_format_gives_the_same_log(name):
    table = read_table(SAMPLES / name)
    expected = [[0.5, 1], [1.234, 2.468], [-3, np.nan], [7, 14]]
    np.testing.assert_array_equal(table.numbers("u,T °C", allow_missing=True), expected)
    assert table.times("1").tolist() == [0, 1800, 3600, 5400]


@pytest.mark.parametrize("name", ["log.xlsx", "log.ods"])
def test_error_cell_is_not_a_missing_value(name):
    with pytest.raises(ValueError, match="row 4, column 'broken': '#DIV/0!' is not a number"):
        read_table(SAMPLES / name).numbers("broken", allow_missing=True)


@pytest.mark.parametrize("name", sorted(path.name for path in SAMPLES.iterdir()))
@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.9])
def test_error_names_a_truncated_file(tmp_path, name, fraction):
    data = (SAMPLES / name).read_bytes()
    (tmp_path / name).write_bytes(data[: int(fraction * len(data))])
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        read_table(tmp_path / name)


def test_parquet_column_types_are_converted():
    table = read_table(SAMPLES / "log.parquet")
    expected = [[1, 1, 1.5], [np.nan, 0, 2], [3, 1, 3], [4, 0, 4]]
    np.testing.assert_array_equal(table.numbers("count,on,text", allow_missing=True), expected)
    assert table.times("elapsed").tolist() == [0, 1800, 3600, 5400]
    assert table.get_cells("label") == list("abab")
    assert table.get_cells("index")[2] == "2024-03-31T03:00:00+02:00"


def test_parquet_is_not_written_as_text(tmp_path):
    with pytest.raises(ValueError, match="Parquet is only read"):
        write_table(tmp_path / "out.parquet", [[1]])


@pytest.mark.parametrize(
    ("module", "name"),
    [(parquet, "log.parquet"), (matlab, "workspace-v7.mat"), (matlab, "workspace-v73.mat")],
)
def test_cell_limit_applies(monkeypatch, module, name):
    monkeypatch.setattr(module, "MAX_CELLS", 10)
    with pytest.raises(ValueError, match="the limit is 10 cells"):
        read_table(SAMPLES / name)


def test_small_file_with_a_huge_extent_is_rejected(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active["XFD1048576"] = 1
    workbook.save(tmp_path / "huge.xlsx")
    (tmp_path / "huge.mat").write_bytes((SAMPLES / "workspace-v73.mat").read_bytes())
    with h5py.File(tmp_path / "huge.mat", "r+") as file:
        file["run"].create_dataset("big", (10**6, 10**6), "f8", chunks=True).attrs["MATLAB_class"] = "double"
    for name in ("huge.xlsx", "huge.mat"):
        with pytest.raises(ValueError, match="too large"):
            read_table(tmp_path / name)


def test_workbook_clock_passes_midnight(tmp_path):
    workbook = openpyxl.Workbook()
    for row, hour in enumerate(range(22, 26), start=1):
        workbook.active.cell(row, 1, hour / 24).number_format = "h:mm"
    workbook.save(tmp_path / "clock.xlsx")
    assert read_table(tmp_path / "clock.xlsx").times("1").tolist() == [0, 3600, 7200, 10_800]


@pytest.mark.parametrize("name", ["workspace-v7.mat", "workspace-v73.mat"])
def test_matlab_arrays_are_read_beside_objects(name):
    with pytest.warns(UserWarning, match=r"skipped T \(table\), which"):
        table = read_table(SAMPLES / name)
    assert sorted(table.names) == ["M1", "M2", "S1", "S2", "on", "run.y", "u"]
    assert table.numbers("u,on,y").tolist() == [[0.5, 1, 4], [1.5, 0, 5], [2.5, 1, 6]]
    np.testing.assert_array_equal(table.numbers("M,S"), np.hstack([MATRIX, MATRIX]))


@pytest.mark.filterwarnings("error")
def test_matlab_string_is_skipped_silently(tmp_path):
    def encode_element(kind, data):
        return struct.pack("<II", kind, len(data)) + data + bytes(-len(data) % 8)

    scipy.io.savemat(tmp_path / "net.mat", {"W": MATRIX})
    data = (tmp_path / "net.mat").read_bytes()
    texts = b"".join(encode_element(1, text) for text in (b"title", b"MCOS", b"string"))
    opaque = encode_element(14, encode_element(6, struct.pack("<II", 17, 0)) + texts + data[128:])
    (tmp_path / "net.mat").write_bytes(data + opaque)
    assert read_table(tmp_path / "net.mat").names == ("W1", "W2")


def test_matlab_version_4_is_read(tmp_path):
    scipy.io.savemat(tmp_path / "old.mat", {"W": MATRIX, "V": -MATRIX}, format="4")
    np.testing.assert_array_equal(read_matrix(tmp_path / "old.mat", TableOptions(variable="V")), -MATRIX)
