import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

from ctrnn.files.options import TableOptions
from ctrnn.files.tables import read_array, read_matrix, read_table, write_table

MATRIX = np.array([[0.5, 1.234], [-3, 1 / 3], [7, 1e-20]])


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def test_table_may_start_anywhere_in_a_sheet(tmp_path):
    days = [datetime.datetime(2024, 2, day) for day in (1, 2, 3)]
    rows = [
        ["Pump"],
        [],
        [None, "t", "u", "y"],
        *([None, t, *row] for t, row in zip(days, MATRIX, strict=True)),
    ]
    table = read_table(write_workbook(tmp_path / "log.XLSX", notes=[["Measured in March"]], data=rows))
    np.testing.assert_allclose(table.numbers("u,y"), MATRIX, rtol=1e-15)
    assert table.times("t").tolist() == [0, 86_400, 172_800]
    assert table.format_location(0).endswith("row 4")


def test_text_cells_do_not_affect_numeric_cells(tmp_path):
    path = write_workbook(tmp_path / "mixed.xlsx", data=[["a", "b"], [1.234, "1,5"], [2.345, "2,5"]])
    assert read_matrix(path).tolist() == [[1.234, 1.5], [2.345, 2.5]]


def test_several_sheets_require_the_sheet_option(tmp_path):
    path = write_workbook(tmp_path / "two.xlsx", train=[[1, 5], [3, 4]], test=[[5, 6], [7, 8]])
    with pytest.raises(ValueError, match="'train', 'test'; choose with --sheet"):
        read_table(path)
    assert read_matrix(path, TableOptions(sheet="Test")).tolist() == [[5, 6], [7, 8]]
    with pytest.raises(ValueError, match="no sheet 'other'"):
        read_table(path, TableOptions(sheet="other"))


def test_formula_without_a_value_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="cell B3: the formula has no value"):
        read_table(write_workbook(tmp_path / "new.xlsx", data=[["u", "y"], [1, 2], [3, "=A3*2"]]))


def test_matlab_variables_are_columns(tmp_path):
    path = tmp_path / "log.mat"
    scipy.io.savemat(path, {"u": MATRIX[:, 0], "Ts": 4, "M": MATRIX, "run": {"y": [1, 2]}, "note": "text"})
    table = read_table(path)
    assert table.resolve_names("U,m,y") == ["u", "M1", "M2", "run.y"]
    np.testing.assert_equal(table.numbers("u,M2"), MATRIX)
    with pytest.raises(ValueError, match=r"u has 3, run\.y has 2"):
        table.numbers("u,y")


def test_only_matrix_needs_no_variable_option(tmp_path):
    path = tmp_path / "net.mat"
    scipy.io.savemat(path, {"W": scipy.sparse.csc_array(MATRIX), "b": [1, 2, 3]})
    np.testing.assert_equal(read_matrix(path), MATRIX)
    scipy.io.savemat(path, {"W": MATRIX, "V": -MATRIX})
    with pytest.raises(ValueError, match="--variable"):
        read_matrix(path)
    np.testing.assert_equal(read_matrix(path, TableOptions(variable="V")), -MATRIX)


def test_numpy_arrays_keep_their_shape(tmp_path):
    np.save(tmp_path / "images.npy", np.ones((2, 3, 4), bool))
    assert read_array(tmp_path / "images.npy").shape == (2, 3, 4)
    with pytest.raises(ValueError, match="must hold a matrix"):
        read_matrix(tmp_path / "images.npy")
    np.save(tmp_path / "complex.npy", MATRIX * 1j)
    with pytest.raises(ValueError, match="no array of real numbers"):
        read_matrix(tmp_path / "complex.npy")


@pytest.mark.parametrize("name", ["a.xlsx", "a.mat", "a.npy", "a.npz", "a.xls", "a.ods", "a.parquet", "a.gz"])
@pytest.mark.parametrize("contents", [b"", b"u,y\n1,2\n" * 50])
def test_error_names_a_file_of_the_wrong_format(tmp_path, name, contents):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(ValueError, match=name):
        read_table(tmp_path / name)


@pytest.mark.parametrize(
    "name", ["out.csv", "out.tsv", "out.csv.gz", "out.xlsx", "out.mat", "out.npz", "out"]
)
def test_table_round_trip_is_exact(tmp_path, name):
    values = np.vstack([[np.nan, np.nan], MATRIX, [0.1 + 0.2, np.sqrt(2)]])
    write_table(tmp_path / name, list(values.T), ["u", "y"])
    np.testing.assert_array_equal(read_table(tmp_path / name).numbers("u,y", allow_missing=True), values)


def test_integral_values_are_printed_as_integers(capsys):
    write_table(None, [np.array([1.0, -1.0]), [0.5, 2.0], ["STABLE", "a,b"]])
    assert capsys.readouterr().out == '1,0.5,STABLE\n-1,2,"a,b"\n'


def test_text_never_becomes_a_formula(tmp_path):
    names = ["=1+1", "@x", "-y"]
    columns = [["+A1", "-2.5"], [1, 2], [3, 4]]
    write_table(tmp_path / "out.csv", columns, names)
    frame = pd.read_csv(tmp_path / "out.csv")
    assert list(frame.columns) == ["'=1+1", "'@x", "'-y"]
    assert list(frame.iloc[:, 0]) == ["'+A1", "-2.5"]
    write_table(tmp_path / "out.xlsx", columns, names)
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert [(cell.value, cell.data_type) for cell in sheet[1]] == [(name, "s") for name in names]
    assert read_table(tmp_path / "out.xlsx").names == tuple(names)
    write_table(tmp_path / "out.csv", [[1], [2], [3]], names)
    assert read_table(tmp_path / "out.csv").names == tuple(names)


def test_leading_zeros_are_kept_in_a_workbook(tmp_path):
    write_table(tmp_path / "out.xlsx", [["007", "0.5"]])
    assert [row[0].value for row in openpyxl.load_workbook(tmp_path / "out.xlsx").active] == ["007", 0.5]


def test_workbook_timestamps_are_written_as_plain_numbers(tmp_path):
    table = read_table(
        write_workbook(tmp_path / "log.xlsx", data=[["t", "y"], [0, 1], [0.125, 2], [0.25, 3]])
    )
    write_table(tmp_path / "out.csv", [table.get_cells("t")])
    assert (tmp_path / "out.csv").read_text().split() == ["0", "0.125", "0.25"]
