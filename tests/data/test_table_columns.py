"""Headers, label columns, number formats and summary rows."""

import numpy as np
import pytest

from fastconv.data import SampleFormat, load_data, read_inputs
from fastconv.errors import FastconvError
from tests.data.table_files import (
    join_columns,
    load_rows,
    load_text,
    make_features,
    read_new_rows,
    round_trip_format,
    write_rows,
)

RNG = np.random.default_rng(0)
X = make_features()
Y = np.arange(60) % 3
NAMES = np.array(["owl", "wren", "tit"])[Y]


def assert_train_equal(data, x, y):
    assert np.array_equal(data.train.x.reshape(len(x), -1), x) and np.array_equal(data.train.y, y)


@pytest.mark.parametrize("separator", [" ", ",", "\t"])
@pytest.mark.parametrize("header", ["a b c label", "a,b,c,label", "Made by a script\na b c label"])
def test_savetxt_header_is_recognised(tmp_path, separator, header):
    np.savetxt(tmp_path / "table.txt", np.c_[X, Y], delimiter=separator, header=header)
    data = load_data(tmp_path / "table.txt", hold_out=False)
    assert_train_equal(data, X, Y)
    assert data.format.columns == ("a", "b", "c")


@pytest.mark.parametrize(
    "header, separator", [('"","a","b","c","kind"', ","), ('"a" "b" "c" "kind"', " "), ("a\tb\tc\tkind", "\t")]
)
def test_r_header_is_recognised(tmp_path, header, separator):
    rows = join_columns([f'"{row + 1}"' for row in range(60)], X, [f'"{name}"' for name in NAMES])
    assert_train_equal(load_rows(tmp_path, rows, header, separator), X, NAMES)


@pytest.mark.parametrize("header, prefix", [("0,1,2,3", []), (",0,1,2,3", [range(60)])])
def test_pandas_default_header_is_recognised(tmp_path, header, prefix):
    assert_train_equal(load_rows(tmp_path, join_columns(*prefix, X, Y), header), X, Y)


@pytest.mark.parametrize("header", ["bird,400,410,420", "bird,400.5,410.2,433.1"])
def test_numeric_first_row_requires_the_header_option(tmp_path, header):
    rows = join_columns(NAMES, X)
    with pytest.raises(FastconvError, match="--header or --no-header"):
        load_rows(tmp_path, rows, header)
    path = write_rows(tmp_path / "table.csv", rows, header)
    data = load_data(path, header=True, hold_out=False)
    assert_train_equal(data, X, NAMES)
    assert np.array_equal(read_inputs(path, round_trip_format(data)).x, X)
    data = load_data(path, header=False, hold_out=False)
    assert len(data.train) == len(read_inputs(path, round_trip_format(data))) == 61


@pytest.mark.parametrize("first_row", [["owl", "NA", "NA", "NA"], ["owl", "", "", ""], [1, "", "", ""]])
@pytest.mark.parametrize("header", ["label,a,b,c", None])
def test_invalid_first_sample_is_not_dropped(tmp_path, first_row, header):
    with pytest.raises(FastconvError, match=f"row {2 if header else 1}, column 2"):
        load_rows(tmp_path, [first_row, *join_columns(NAMES, X)], header)


@pytest.mark.parametrize("options", [{"header": "yes"}, {"decimal": ";"}, {"ignore_columns": [1.5]}])
def test_option_values_are_validated(tmp_path, options):
    with pytest.raises(FastconvError, match="header|--decimal|--ignore-column"):
        load_text(tmp_path, "label,a\n0,1\n1,2\n", **options)


def test_headerless_label_column_is_first_or_last(tmp_path):
    assert_train_equal(load_rows(tmp_path, join_columns(Y, X)), X, Y)
    assert_train_equal(load_rows(tmp_path, join_columns(X, Y)), X, Y)
    assert_train_equal(load_rows(tmp_path, join_columns(X, Y, NAMES)), np.c_[X, Y], NAMES)
    ages = RNG.integers(18, 80, 60)
    assert_train_equal(load_rows(tmp_path, join_columns(ages, X, Y)), np.c_[ages, X], Y)


@pytest.mark.parametrize("is_label_first", [True, False])
@pytest.mark.parametrize("is_sparse", [True, False])
def test_headerless_pixel_table_is_read(tmp_path, is_label_first, is_sparse):
    pixels = RNG.integers(0, 256, (900, 64)) * (RNG.random((900, 64)) < (0.01 if is_sparse else 1))
    y = np.arange(900) % 10
    assert_train_equal(load_rows(tmp_path, join_columns(*((y, pixels) if is_label_first else (pixels, y)))), pixels, y)


@pytest.mark.parametrize(
    "columns, header, options",
    [
        ((RNG.integers(0, 12, 60), X, Y), None, {}),
        ((Y, X, RNG.integers(18, 80, 60)), None, {}),
        ((NAMES, X, RNG.integers(1, 20, 60)), None, {}),
        ((X,), None, {"task": "regression"}),
        ((Y, X, Y), "class,a,b,c,target", {}),
        ((X[:, 0], NAMES, X[:, 1:]), "age,region,bmi,charges", {}),
        ((X[:, 0], NAMES, X[:, 1], Y % 2), "age,region,bmi,survived", {}),
        ((X, X[:, 0]), "price,x,y,z", {}),
        ((X, Y), "X,Y,wind,area", {}),
        ((X, Y), "acc_x,y,z,gesture", {}),
        ((Y, X, NAMES), None, {}),
        ((Y % 2, X, NAMES), "sold,a,b,c,port", {}),
        ((Y % 2, X, Y == 1), "sold,a,b,c,alone", {}),
        ((NAMES, X, Y == 1), "port,a,b,c,sold", {}),
        ((X[:, 0], NAMES, X[:, 1:]), "a,smoker,b,c", {}),
        ((NAMES, X[:, 0], Y % 2, X[:, 1]), "sex,a,HeartDisease,b", {}),
        ((X, NAMES), "a,b,house_value,region", {}),
        ((X, [f"car {index % 45}" for index in range(60)]), "mpg,a,b,model", {}),
    ],
)
def test_two_plausible_label_columns_are_rejected(tmp_path, columns, header, options):
    with pytest.raises(FastconvError, match="--label-column"):
        load_rows(tmp_path, join_columns(*columns), header, **options)


def test_ucr_archive_loads_without_options(test_data_directory):
    paths = sorted(test_data_directory.glob("ucr/*/*_TRAIN.tsv"))
    assert paths
    for path in paths:
        expected = np.loadtxt(path, np.float32)
        data = load_data(path, hold_out=False)
        assert data.task == "multiclass"
        assert_train_equal(data, expected[:, 1:], expected[:, 0])


def test_boolean_column_is_a_feature_or_a_label(tmp_path):
    flags = Y == 1
    spellings = np.where(flags, "TRUE", "FALSE")
    assert_train_equal(load_rows(tmp_path, join_columns(flags, spellings, Y), "p,q,label"), np.c_[flags, flags], Y)
    assert_train_equal(load_rows(tmp_path, join_columns(X, flags), "a,b,c,sick"), X, flags.astype(str))
    assert_train_equal(load_rows(tmp_path, join_columns(X, flags, NAMES), "a,b,c,sick,bird"), np.c_[X, flags], NAMES)


@pytest.mark.parametrize(
    "cells, separator, decimal, expected",
    [
        (["950", "1.250", "12.500"], ";", ",", [950, 1250, 12500]),
        (["950", "1.250", "12.500"], ";", ".", [950, 1.25, 12.5]),
        (["950", "1.250", "12.500"], ",", None, [950, 1.25, 12.5]),
        (["0.5", "1.250", "3"], ";", None, [0.5, 1.25, 3]),
        (["1,250", "2,500", "3,125"], ";", None, [1.25, 2.5, 3.125]),
        (["1.250,5", "2.000", "0,5"], ";", None, [1250.5, 2000, 0.5]),
        (["1.250.000", "2.000", "5"], ";", None, [1250000, 2000, 5]),
        (["1\xa0250,5", "−2", "0,5"], ";", None, [1250.5, -2, 0.5]),
        (['"1,250.5"', '"2,000"', "0.5"], ",", None, [1250.5, 2000, 0.5]),
        (['"1,5"', '"2,25"', "3"], ",", None, [1.5, 2.25, 3]),
    ],
)
def test_number_formats_are_parsed(tmp_path, cells, separator, decimal, expected):
    data = load_rows(tmp_path, join_columns(["a", "b", "a"], cells), f"label{separator}m", separator, decimal=decimal)
    assert data.train.x[:, 0].tolist() == expected


@pytest.mark.parametrize(
    "cells, separator",
    [
        (["950", "1.250"], ";"),
        (["2.000", "1.250"], ";"),
        (["950", "1.250"], "\t"),
        (["950", "1,250"], ";"),
        (["950", '"1,250"'], ","),
        (["2,5", "1.250"], ";"),
        (["2,5", "1.5"], ";"),
    ],
)
@pytest.mark.parametrize("name", ["m", "target"])
def test_ambiguous_numbers_are_rejected(tmp_path, cells, separator, name):
    header = separator.join(["label" if name == "m" else "m", name])
    with pytest.raises(FastconvError, match="row [23], column 2.*--decimal"):
        load_rows(tmp_path, join_columns([0, 1], cells), header, separator)


def test_decimal_commas_between_spaces_are_parsed(tmp_path):
    assert_train_equal(load_rows(tmp_path, join_columns(Y, np.char.replace(X.astype(str), ".", ",")), None, " "), X, Y)


def test_later_tables_use_the_stored_decimal_mark(tmp_path):
    data = load_text(tmp_path, "label;m\na;950\nb;1.250\n", decimal=",")
    assert read_new_rows(tmp_path, data, [["a", "2.500"]], "label;m", ";").tolist() == [[2500]]
    assert read_new_rows(tmp_path, data, [["2.500"]], "m").tolist() == [[2500]]
    assert read_new_rows(tmp_path, data, [["a", "2.5"]], "label,m").tolist() == [[2.5]]


@pytest.mark.parametrize("identifier", ["Total", "Grand total", "Sum:", "Mean", "", 61])
@pytest.mark.parametrize("is_last", [True, False])
def test_summary_rows_are_rejected(tmp_path, identifier, is_last):
    values = np.abs(X)
    rows = join_columns(range(1, 61), values)
    summary = [identifier, *(values.mean(axis=0) if identifier == "Mean" else values.sum(axis=0).round(1))]
    with pytest.raises(FastconvError, match=f"row {62 if is_last else 2}\\b.*delete"):
        load_rows(tmp_path, [*rows, summary] if is_last else [summary, *rows], "id,a,b,target")


def test_last_row_with_no_identifier_is_rejected(tmp_path):
    with pytest.raises(FastconvError, match="row 62.*summary"):
        load_rows(tmp_path, [*join_columns(range(60), X), ["", *X.mean(axis=0)]], "id,a,b,target")


def test_subtotal_rows_are_rejected(tmp_path):
    rows = join_columns(range(60), X)
    rows[20][0] = rows[40][0] = "Subtotal"
    with pytest.raises(FastconvError, match="row 22.*'Subtotal'"):
        load_rows(tmp_path, rows, "id,a,b,target")


def test_text_feature_error_names_the_option(tmp_path):
    rows = join_columns(Y, [f'"{name}, grey"' for name in NAMES], X)
    with pytest.raises(FastconvError, match=r"row 2, column 2 \(name\).*--ignore-column name"):
        load_rows(tmp_path, rows, "label,name,a,b,c")
    data = load_rows(tmp_path, rows, "label,name,a,b,c", ignore_columns="name")
    assert_train_equal(data, X, Y)
    assert data.notes == [
        "the labels are in label of table.csv",
        "used 3 feature columns of table.csv: a, b, c",
        "left out name of table.csv: it was given as --ignore-column",
    ]


def test_quoted_newlines_keep_line_numbers(tmp_path):
    content = 'label,"a\nb",remark\n"big\nowl",1,"x,\n""y""\n"\nwren,2,5" wide\n'
    assert_train_equal(load_text(tmp_path, content, ignore_columns="remark"), [[1], [2]], ["big\nowl", "wren"])
    with pytest.raises(FastconvError, match="row 8, column 2"):
        load_text(tmp_path, content + "wren,?,z\n", ignore_columns="remark")
    with pytest.raises(FastconvError, match="row 3: a quotation mark is not closed"):
        load_text(tmp_path, 'a,label\n1,owl\n2,"wren\n3,owl\n4,owl\n')


@pytest.mark.parametrize("label", ["café", "88 ℃, № 4", "Рибе", "競紋", "€§¤¦", "Ã©", "✅✅"])
def test_utf8_is_never_read_as_windows_1252(tmp_path, label):
    assert load_text(tmp_path, f'"{label}",1.5\nowl,2.5\n').train.y.tolist() == [label, "owl"]


def test_column_of_pixel_strings_is_read_as_images(tmp_path):
    pixels = RNG.integers(0, 256, (60, 144))
    strings = [" ".join(map(str, row)) for row in pixels]
    usage = ["Training"] * 40 + ["PublicTest", "PrivateTest"] * 10
    data = load_rows(tmp_path, join_columns(Y, strings, usage), "mood,pixels,Usage")
    assert data.train.x.shape == (60, 1, 12, 12) and data.train.x.dtype == np.uint8
    assert_train_equal(data, pixels, Y)
    assert any("left out Usage" in note for note in data.notes)
    assert np.array_equal(read_new_rows(tmp_path, data, join_columns(strings), "pixels"), data.train.x)
    assert_train_equal(load_rows(tmp_path, join_columns(Y, strings)), pixels, Y)
    strings[7] += " 5"
    with pytest.raises(FastconvError, match="pixels.*row 9.*145 cells, not 144"):
        load_rows(tmp_path, join_columns(Y, strings), "mood,pixels")


@pytest.mark.parametrize(
    "content, stored, x, y",
    [
        ("n,a,label\n" + "".join(f"{n},0.5,0{n % 2}\n" for n in range(20)), {"columns": ["n", "a"]}, None, None),
        ("# a,b,label\n1,2,x\n3,4,y\n", {"columns": ["# a", "b"]}, [[1, 2], [3, 4]], ["x", "y"]),
        ("label;a\nEU;1.250\nNA;3\n", {"columns": ["a"]}, [[1.25], [3]], ["EU", "NA"]),
        ("label,t\n0,1700000001\n1,1700000002\n", {"columns": ["t"]}, [[1.7e9], [1.7e9]], [0, 1]),
        ("3,q,5,0\n4,r,6,1\n", {"label_column": 1, "ignore_columns": ["2"]}, [[5, 0], [6, 1]], [3, 4]),
    ],
)
def test_legacy_table_format_is_supported(tmp_path, content, stored, x, y):
    x = x or [[n, 0.5] for n in range(20)]
    format = SampleFormat.from_dict({"shape": [len(x[0])], "task": "multiclass", "label_column": "label", **stored})
    data = load_text(tmp_path, content, format=format)
    assert data.train.x.dtype == np.float32
    assert_train_equal(data, x, y or [0, 1] * 10)


@pytest.mark.parametrize(
    "before, after, header",
    [
        (X[:, :0], X, "bird,wing,mass,tail"),
        (X, X[:, :0], "x,y,z,activity"),
        (X, X[:, :0], "a,b,c,y"),
        (X, X[:, :0], "response_time,b,value,bird"),
        (np.c_[Y % 2, X[:, 0]], X[:, 1:], "sex,a,diagnosis,b,c"),
        (np.c_[RNG.integers(18, 80, 60), X], X[:, :0], "age,a,b,c,bird"),
        (X[:, :0], RNG.integers(1, 6, (60, 4)), None),
        (RNG.integers(0, 2, (60, 8)), X[:, :0], None),
    ],
)
def test_only_text_column_is_the_label_if_unambiguous(tmp_path, before, after, header):
    assert_train_equal(load_rows(tmp_path, join_columns(before, NAMES, after), header), np.c_[before, after], NAMES)


@pytest.mark.parametrize("decimal_count", [1, 3, 12])
@pytest.mark.parametrize("is_last", [True, False])
def test_unmarked_row_of_means_is_rejected(tmp_path, decimal_count, is_last):
    means = X.mean(axis=0).round(decimal_count)
    rows = np.vstack([X, means] if is_last else [means, X]).tolist()
    with pytest.raises(FastconvError, match=f"row {62 if is_last else 2}: .*means"):
        load_rows(tmp_path, rows, "a,b,target")
    legacy = SampleFormat((2,), "regression", columns=("a", "b"), label_column="target")
    assert len(load_rows(tmp_path, rows, "a,b,target", format=legacy).train) == 61


def test_centre_point_is_a_sample(tmp_path):
    rows = [[a, b, 5 + a / 2 + b] for a, b in [(-1, -1), (-1, 1), (1, -1), (1, 1), (0, 0)]]
    assert len(load_rows(tmp_path, rows, "a,b,target").train) == 5


@pytest.mark.parametrize(
    "header, labels, options",
    [
        ("id,c,b,a,label", [Y], {}),
        ("n,c,b,a,grade", [Y], {}),
        ("n,c,b,a,other,class", [X[:, 0], Y], {}),
        ("n,c,b,a,other,grade", [X[:, 0], Y], {"label_column": "grade"}),
        ("n,c,b,a,other,grade", [X[:, 0], Y], {"label_column": "last"}),
        ("n,c,b,a,other,grade", [X[:, 0], Y], {"ignore_columns": "other"}),
    ],
)
def test_format_without_a_label_column_infers_it(tmp_path, header, labels, options):
    format = SampleFormat((3,), columns=("A", "B", "C"))
    assert_train_equal(
        load_rows(tmp_path, join_columns(range(60), X[:, ::-1], *labels), header, format=format, **options), X, Y
    )


@pytest.mark.parametrize("options", [{}, {"label_column": "a"}])
def test_format_without_a_label_column_may_require_the_option(tmp_path, options):
    format = SampleFormat((3,), columns=("a", "b", "c"))
    with pytest.raises(FastconvError, match="--label-column"):
        load_rows(tmp_path, join_columns(X, Y, Y), "a,b,c,p,q", format=format, **options)
    assert np.array_equal(read_inputs(tmp_path / "table.csv", format).x, X)


def test_negative_zero_is_a_regression_target(tmp_path):
    data = load_rows(tmp_path, join_columns(X, ["0.0", "-0.0", "0.5"] * 20), "a,b,c,target")
    assert data.task == "regression" and data.train.y.tolist() == [0, 0, 0.5] * 20
