import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from ctrnn.files.options import TableOptions
from ctrnn.files.tables import layout, read_matrix, read_table, text

VALUES = [[0.5, 1234.25], [-1.0, 0.125], [2.0, 3.0]]


@pytest.fixture
def write_file(tmp_path):
    def write_file(contents, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return path

    return write_file


VARIANTS = {
    "clean": "u,y\n0.5,1234.25\n-1,0.125\n2,3\n",
    "decimal commas": "u;y\n0,5;1234,25\n-1;0,125\n2;3\n",
    "thousands points": "u;y\n0,5;1.234,25\n-1;0,125\n2;3\n",
    "thousands commas": 'u,y\n0.5,"1,234.25"\n-1,0.125\n2,3\n',
    "quoted decimal commas": 'u,y\n"0,5","1234,25"\n-1,"0,125"\n2,3\n',
    "tabs": "u\ty\n0.5\t1234.25\n-1\t0.125\n2\t3\n",
    "runs of tabs": "u\t\ty\n0.5\t1234.25\n-1\t\t0.125\n2\t\t3\n",
    "spaces": "    u        y\n  0.5  1234.25\n   -1    0.125\n    2        3\n",
    "spaces and decimal commas": "u y\n0,5 1234,25\n-1 0,125\n2 3\n",
    "byte-order mark and CRLF": "\ufeffu,y\r\n0.5,1234.25\r\n-1,0.125\r\n2,3",
    "quoted and padded": '"u" , "y"\n"0.5" ,\t1234.25\n -1 , " 0.125"\n2,3 \n',
    "trailing separators": "u,y,\n0.5,1234.25,\n-1,0.125,\n2,3,\n",
    "trailing separators below the header": "u,y\n0.5,1234.25,\n-1,0.125,\n2,3,\n",
    "empty rows": "\nu,y\n\n0.5,1234.25\n,\n-1,0.125\n  \n2,3\n,\n\n",
    "title": "Run 3 of the pump\nu,y\n0.5,1234.25\n-1,0.125\n2,3\n",
    "title with a comma": "Pump, second run\n\nu,y\n0.5,1234.25\n-1,0.125\n2,3\n",
    "padded title": "Pump;\n;\nu;y\n0.5;1234.25\n-1;0.125\n2;3\n",
    "title over spaces": "Second pump run\n\nu y\n0.5 1234.25\n-1 0.125\n2 3\n",
    "metadata": "Rate,100\nAuthor,Ann\n\nu,y\n0.5,1234.25\n-1,0.125\n2,3\n",
    "units": "u,y\nV,mm\n0.5,1234.25\n-1,0.125\n2,3\n",
    "units, double-spaced": "u,y\n\nm³/h,[mm WC]\n\n0.5,1234.25\n\n-1,0.125\n\n2,3\n",
    "units below a comment": "# u,y\n-,°C\n0.5,1234.25\n-1,0.125\n2,3\n",
    "long preamble": "# gain 3\n" * 500 + "u;y\n0,5;1234,25\n-1;0,125\n2;3\n",
    "comments": "# made by savetxt\n# u y\n5e-1 1.23425D3\n# pause\n−1 .125\n+2 3.\n",
    "pandas index": ",u,y\n7,0.5,1234.25\n8,-1,0.125\n11,2,3\n",
    "pandas index saved twice": "Unnamed: 0,u,y\n0,0.5,1234.25\n1,-1,0.125\n2,2,3\n",
    "two pandas indices": ",Unnamed: 0,u,y\n0,0,0.5,1234.25\n1,1,-1,0.125\n2,2,2,3\n",
    "R index": '"u" "y"\n"1" 0.5 1234.25\n"2" -1 0.125\n"3" 2 3\n',
    "declared separator": "sep=|\nu|y\n0.5|1234.25\n-1|0.125\n2|3\n",
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_reads_like_the_clean_file(write_file, variant):
    path = write_file(VARIANTS[variant])
    table = read_table(path)
    assert table.resolve_names("U, Y") == ["u", "y"]
    assert table.numbers("u,y").tolist() == VALUES
    assert read_matrix(path).tolist() == VALUES


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        ("0.5,1234.25\n-1,0.125\n2,3\n", VALUES),
        ("Weights\n\n0,5;1234,25\n-1;0,125\n2;3\n", VALUES),
        ("0,1\n1,0\n1,1\n", [[0, 1], [1, 0], [1, 1]]),
        ("0,1\n-1.5,0.5\n", [[0, 1], [-1.5, 0.5]]),
        ("0,1,2\n1,0,1\n0,0,1\n", [[1, 0, 1], [0, 0, 1]]),
        (",0,1\n0,4,5\n1,6,7\n", [[4, 5], [6, 7]]),
        ("y\n1,5\n2\n2,25\n", [[1.5], [2], [2.25]]),
        ("gas rate\n1.5\n2\n", [[1.5], [2]]),
        (",y\n0,1.5\n1,2\n", [[1.5], [2]]),
        ("True,False\nfalse,TRUE\n", [[1, 0], [0, 1]]),
        ("1 2 3", [[1, 2, 3]]),
        ("7", [[7]]),
    ],
)
def test_read_matrix_detects_header_and_index(write_file, contents, expected):
    assert read_matrix(write_file(contents)).tolist() == expected


@pytest.mark.parametrize(
    ("contents", "option", "resolving_options", "expected"),
    [
        ("a;b\n1,234;2\n5,678;3\n", "--decimal", {"decimal": ","}, [[1.234, 2], [5.678, 3]]),
        ("a;b\n1,234;2\n5,678;3\n", "--decimal", {"decimal": "."}, [[1234, 2], [5678, 3]]),
        ("a;b\n2.500;2\n950;3\n", "--decimal", {"decimal": ","}, [[2500, 2], [950, 3]]),
        ("1,05\n2,5\n", "--decimal", {"decimal": ","}, [[1.05], [2.5]]),
        ("1,05\n2,5\n", "--separator", {"separator": ","}, [[1, 5], [2, 5]]),
        ("0,1,2\n7,8,9\n", "--header", {"header": True}, [[7, 8, 9]]),
        ("0,1,2\n7,8,9\n", "--no-header", {"header": False}, [[0, 1, 2], [7, 8, 9]]),
        ("0,5\n1,7\n2,6\n", "--index", {"index": True}, [[5], [7], [6]]),
        ("0,5\n1,7\n2,6\n", "--no-index", {"index": False}, [[0, 5], [1, 7], [2, 6]]),
        ("to,a,b\na,1,2\nb,3,4\n", "--index", {"index": True}, [[1, 2], [3, 4]]),
        ("Pump\ny-2\n1\n2\n", "--skip-rows 1", {"skip_rows": 1}, [[1], [2]]),
        ("u,y\nfeet,feet\n1,2\n", "--header-rows", {"header_rows": 2}, [[1, 2]]),
        ("id,y\n1,5\n2,7\n3,6\n", "--index", {"index": True}, [[5], [7], [6]]),
        ("t,20\n1,5\n3,6\n", "--header", {"header": True}, [[1, 5], [3, 6]]),
        ("a,温度（℃）\n1,2\n".encode("shift-jis"), "--encoding", {"encoding": "shift-jis"}, [[1, 2]]),
    ],
)
def test_ambiguous_file_error_names_the_option(write_file, contents, option, resolving_options, expected):
    path = write_file(contents)
    with pytest.raises(ValueError, match=option):
        read_matrix(path)
    assert read_matrix(path, TableOptions(**resolving_options)).tolist() == expected


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "is empty"),
        ("u,y\n", "no rows"),
        ("u,y\n1,2\n3,oops\n5,6\n", "line 3, column 'y': 'oops' is not a number"),
        ("u,y\noops,2\n3,4\n5,6\n", "line 2, column 'u': 'oops'"),
        ("u,y\n1,2\nu,y\n5,6\n", "line 3, column 'u'"),
        ("y\n1\noops\n2\n", "line 3"),
        ("u,y\n1,2\n#####,4\n5,6\n", "line 3, column 'u'"),
        ("u,y\n#DIV/0!,2\n3,4\n", "line 2, column 'u'"),
        ("u,y\n#DIV/0!,#DIV/0!\n3,4\n", "line 2, column 'u'"),
        ("u,y\nerr,err\n3,4\n", "line 2, column 'u'"),
        ("u,y\n<0.1,<0.2\n3,4\n", "line 2, column 'u'"),
        ("u,y\n1_0,2\n3,4\n", "'1_0' is not a number"),
        ("u,y\n1,2\n3,\n", "line 3, column 'y': the value is missing"),
        ("u,y\n1,2\n3,1e999\n", "line 3, column 'y': the value is infinite"),
        ("u,y\n1,2\n3\n5,6\n", "line 3 has 1 cell"),
        ("u,y\n1,2\n3,4,5\n5,6\n", "line 3 has 3 cells"),
        ("u,y\n1,5,2,5\n3,5,4,5\n", "line 2 has 4 cells"),
        ("1,2,3\n4,5\n6,7,8\n", "line 2 has 2 cells"),
        ("1,2\n4,5,1\n6,7,8\n", "line 1 has 2 cells"),
        ("u;y\n1,5;2\n2.5;3\n", "line 3, column 'u'.*--decimal"),
        ('u,y,note\n1,2,"a\n3,4,b\n5,6,c\n', "line 2: a quotation mark is not closed"),
        ("n,u\n1,2\n2,3\nTotal,5\n", "line 4 is a summary"),
        ("n;u\n1;2,5\n2;3\n3;1\n;\n;6,5\n", "line 6 is a summary"),
    ],
)
def test_invalid_file_error_names_the_location(write_file, contents, message):
    with pytest.raises(ValueError, match=message):
        read_matrix(write_file(contents))


def test_second_text_row_gives_a_warning(write_file):
    path = write_file("u,y\nlow,high\n1,2\n")
    with pytest.warns(UserWarning, match="line 2 .*--skip-rows 1 or --header-rows 2"):
        assert read_table(path).names == ("low", "high")
    assert read_table(path, TableOptions(header_rows=2)).names == ("u", "y")


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize("width", [1, 3])
def test_blank_rows_are_missing_values_or_give_a_warning(tmp_path, suffix, width):
    values, path = np.tile([[np.nan], [1.5], [np.nan], [2.5]], width), tmp_path / f"gaps{suffix}"
    frame = pd.DataFrame(values).add_prefix("c")
    if suffix == ".csv":
        path.write_text(frame.to_csv(index=False).replace('""', "") + "\n")
    else:
        frame.to_excel(path, index=False)
    with pytest.warns(UserWarning, match="2 is blank.*--blank-rows"):
        np.testing.assert_equal(read_matrix(path, allow_missing=True), values[1::2])
    table = read_table(path, TableOptions(blank_rows=True))
    np.testing.assert_equal(table.numbers(allow_missing=True), values)
    assert table.format_location(2).endswith(" 4")


def test_metadata_above_a_headerless_table_is_rejected(write_file):
    path = write_file("Rate;100\nGain;2\n\n0.1;0.3\n0.2;0.6\n")
    with pytest.raises(ValueError, match=r"line 1: 'Rate'.*--skip-rows"):
        read_table(path)
    assert read_table(path, TableOptions(skip_rows=2)).numbers("2").tolist() == [[0.3], [0.6]]


def test_column_name_may_start_with_a_comment_marker(write_file):
    assert read_table(write_file("% open;y\n1;2\n")).resolve_names(["% open", "open"]) == ["% open"] * 2
    assert read_table(write_file("# of cars,y\n1,2\n")).numbers(["# of cars"]).tolist() == [[1]]


def test_spaces_in_timestamps_and_labels_are_not_separators(write_file):
    assert read_table(write_file("name,a\ndigit 1,1\ndigit 2,0\n")).numbers("2").tolist() == [[1], [0]]
    assert read_table(write_file("t,y\nMon Jan 1 10:00:00 2024,1\nMon Jan 1 10:00:01 2024,2\n")).names == (
        "t",
        "y",
    )


def test_missing_values_keep_their_rows(write_file):
    table = read_table(write_file("note,u,y\nstart,,\na,1,NA\nb,#N/A,2\n"))
    np.testing.assert_equal(
        table.numbers("u,y", allow_missing=True), [[np.nan] * 2, [1, np.nan], [np.nan, 2]]
    )
    assert table.format_location(2).endswith("data.csv, line 4")
    series = write_file(pd.Series([1.5, np.nan, 2], name="y").to_csv(index=False))
    np.testing.assert_equal(read_matrix(series, allow_missing=True), [[1.5], [np.nan], [2]])


def test_width_keeps_trailing_blank_cells(write_file):
    cue = read_matrix(write_file(",1,,0,,\n"), allow_missing=True, width=5)
    np.testing.assert_equal(cue, [[np.nan, 1, np.nan, 0, np.nan]])


def test_column_may_end_after_the_first_row(write_file):
    for contents in ['"u","Ts",\n1,4,\n2,,\n3,,\n\n', "u y Ts\n1 0 4\n2 0\n3 0\n"]:
        assert read_table(write_file(contents)).numbers("u").tolist() == [[1], [2], [3]]


def test_file_may_hold_only_labels(write_file):
    path = write_file("seven\ntwo\n")
    assert read_table(path, TableOptions(header=False)).get_cells("1") == ["seven", "two"]
    assert read_table(path, TableOptions(header=True)).get_cells("seven") == ["two"]


def test_columns_are_selected_by_name_or_number(write_file):
    table = read_table(write_file('x,X,"flow, in",d,d\n1,2,3,4,5\n'))
    assert table.numbers(["X", "FLOW,  in", "5"]).tolist() == [[2, 3, 5]]
    assert table.resolve_names("flow, in") == ["flow, in"]
    with pytest.raises(ValueError, match="columns 4 and 5"):
        table.numbers("d")
    with pytest.raises(ValueError, match="no column 'z': its columns are 'x', 'X'"):
        table.numbers("x,z")


def test_gzip_and_unknown_extensions_are_read(write_file):
    compressed = gzip.compress(VARIANTS["clean"].encode())
    assert read_matrix(write_file(compressed, "data.CSV.GZ")).tolist() == VALUES
    assert read_matrix(write_file(VARIANTS["tabs"], "data.log")).tolist() == VALUES
    with pytest.raises(ValueError, match="truncated"):
        read_matrix(write_file(compressed[:-9], "cut.gz"))


def test_limits_apply_to_decompressed_data(write_file, monkeypatch):
    path = write_file(gzip.compress(b"1 1\n" * 5000), "big.gz")
    for module, limit in [(text, "MAX_BYTES"), (text, "MAX_ROWS"), (layout, "MAX_CELLS")]:
        with monkeypatch.context() as patch:
            patch.setattr(module, limit, 1000)
            with pytest.raises(ValueError, match="too large: the limit is 1,000"):
                read_table(path)


def test_invalid_row_beyond_the_head_is_detected(write_file):
    with pytest.raises(ValueError, match="line 1002 has 3 cells"):
        read_table(write_file("u,y\n" + "1,2\n" * 1000 + "1,2,3\n"))


@given(
    arrays.arrays(float, arrays.array_shapes(min_dims=2, max_dims=2), elements=st.floats(-1e30, 1e30)),
    st.sampled_from([(",", "."), (";", ","), ("\t", ","), (" ", "."), (";", ".")]),
    st.booleans(),
)
def test_pandas_round_trip_is_exact(tmp_path_factory, values, marks, index):
    # With spaces the blank name of the index is lost, and one row or column is then ambiguous.
    assume(marks[0] != " " or not index or min(values.shape) > 1)
    path = tmp_path_factory.mktemp("tables") / "frame.csv"
    frame = pd.DataFrame(values).add_prefix("c")
    frame.to_csv(path, sep=marks[0], decimal=marks[1], index=index, float_format="%.17e")
    np.testing.assert_array_equal(read_table(path).numbers(list(frame.columns)), values)


@given(st.lists(st.text(alphabet='01.,;\t "#a-', max_size=8), max_size=6))
def test_arbitrary_text_gives_a_matrix_or_value_error(tmp_path_factory, lines):
    path = tmp_path_factory.mktemp("tables") / "noise.csv"
    path.write_text("\n".join(lines))
    try:
        is_expected = read_matrix(path).ndim == 2
    except ValueError as error:
        is_expected = "noise.csv" in str(error)
    assert is_expected


@pytest.mark.parametrize(("separator", "blanks", "index"), [(",", 100, False), ("\t", 1, True)])
def test_wide_table_may_start_with_blank_columns(tmp_path, separator, blanks, index):
    values = np.random.default_rng(0).integers(0, 17, (6, 200)) * 1.0
    values[:, :blanks] = np.nan
    pd.DataFrame(values).add_prefix("p").to_csv(tmp_path / "wide.txt", sep=separator, index=index)
    np.testing.assert_array_equal(read_table(tmp_path / "wide.txt").numbers(allow_missing=True), values)


def test_label_with_a_hash_is_not_a_comment(write_file):
    table = read_table(write_file("#####\nrun,y\na,1\n#2,3\n# 4,5\n#ff00,6\n"))
    assert table.numbers("y").ravel().tolist() == [1, 3, 6]


def test_months_are_timestamps(write_file):
    table = read_table(write_file("t,y\nJan 2020,1\nFeb 2020,2\nMar 2020,3\n"))
    assert (table.times("t") / 86400).tolist() == [0, 31, 60]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "head", ["Source,Sensor A\n\nDay,Count\n", "Day,Count\nh,kg\n", "Site,North\n,\nDay,Count\nh,kg\n"]
)
def test_names_may_look_like_units(write_file, head):
    assert read_table(write_file(f"{head}1,5\n2,7\n")).numbers("count").tolist() == [[5], [7]]


def test_title_above_a_single_column_is_reported(write_file):
    with pytest.warns(UserWarning, match="read as the header"):
        assert read_table(write_file("Second run\nCO2\n1.5\n2.5\n")).numbers("co2").tolist() == [[1.5], [2.5]]
    with pytest.raises(ValueError, match="line 2"):
        read_table(write_file("y\nabout 1.5\n2.5\n3\n"))


def test_separated_last_row_is_data_unless_it_is_the_sum(write_file):
    path = write_file("u,y\n1,2\n3,4\n5,6\n\n9,7\n")
    assert read_matrix(path).tolist() == [[1, 2], [3, 4], [5, 6], [9, 7]]


@pytest.mark.parametrize("row_count", [1, 2, 300])
@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *((name, "cp1252") for name in ("T °C", "µm³", "Größe ±", "débit €")),
        *((name, "utf-8") for name in ("°", "Δp→", "température €", "温度")),
        ("T °C", "utf-8-sig"),
        ("T", "utf-16"),
        ("поток", "utf-16"),
    ],
)
def test_spreadsheet_encodings_need_no_option(write_file, name, encoding, row_count):
    table = read_table(write_file((f"t;{name}\r\n" + "1;2,5\r\n" * row_count).encode(encoding)))
    assert table.names == ("t", name)
    assert table.numbers([name]).tolist() == [[2.5]] * row_count


@pytest.mark.parametrize(("name", "encoding"), [("€", "cp1252"), ("°", "cp1252"), ("Δp", "utf-8")])
def test_file_may_start_with_a_symbol(write_file, name, encoding):
    assert read_table(write_file(f"{name};y\n1;2\n3;4\n".encode(encoding))).names == (name, "y")
