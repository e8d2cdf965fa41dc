import numpy as np
import pytest

from fastconv.data import load_data, read_inputs
from fastconv.data.context import ReadContext
from fastconv.data.tables.reader import read_table
from fastconv.errors import FastconvError
from tests.data.table_files import join_columns, make_features, round_trip_format, write_rows

X = make_features(30)
Y = np.arange(30) % 3
NAMES = np.array(["barn owl", "wren", "blue tit"])[Y]
ORDER = np.random.default_rng(0).permutation(30)


def load_pair(directory, x_columns, x_header, y_columns, y_header, **options):
    write_rows(directory / "y_train.csv", join_columns(*y_columns), y_header)
    x_path = write_rows(directory / "X_train.csv", join_columns(*x_columns), x_header)
    return load_data(x_path, hold_out=False, **options)


@pytest.mark.parametrize("y", [Y, NAMES, X[:, 0] + 1, X[:, :2] + 1], ids=["indices", "names", "amounts", "matrix"])
@pytest.mark.parametrize("x_header", ["p,q,r", "0,1,2", None])
@pytest.mark.parametrize("y_header", ["diagnosis,other", "0,1", None])
def test_rows_pair_by_order(tmp_path, y, x_header, y_header):
    y_header = y_header and (y_header if y.ndim == 2 else y_header.split(",")[0])
    data = load_pair(tmp_path, [X], x_header, [y], y_header)
    assert np.array_equal(data.train.x, X) and np.array_equal(data.train.y, y)
    assert np.array_equal(read_inputs(tmp_path / "X_train.csv", round_trip_format(data)).x, X)


@pytest.mark.parametrize("name", ["", "id", "patient", None])
@pytest.mark.parametrize(
    "identifiers",
    [
        np.arange(5, 35),
        np.random.default_rng(1).integers(10**8, size=30),
        np.array([f"s{index}" for index in range(30)]),
    ],
)
@pytest.mark.parametrize("y", [Y, NAMES], ids=["indices", "names"])
def test_rows_join_by_identifier(tmp_path, name, identifiers, y):
    headers = (None, None) if name is None else (f"{name},p,q,r", f"{name},diagnosis")
    data = load_pair(tmp_path, [identifiers, X], headers[0], [identifiers[ORDER], y[ORDER]], headers[1])
    assert np.array_equal(data.train.x, X) and np.array_equal(data.train.y, y)
    later = load_data(tmp_path / "X_train.csv", format=round_trip_format(data), hold_out=False)
    assert np.array_equal(later.train.x, X) and np.array_equal(later.train.y, y)


def test_mismatched_files_are_rejected(tmp_path):
    with pytest.raises(FastconvError, match="30 samples.*28 labels"):
        load_pair(tmp_path, [X], "p,q,r", [Y[2:]], "label")
    with pytest.raises(FastconvError, match="30 samples.*29 labels"):
        load_pair(tmp_path, [X], "p,q,r", [NAMES[1:]], "bird")
    with pytest.raises(FastconvError, match="row 2.*no row for '0'"):
        load_pair(tmp_path, [range(30), X], "id,p,q,r", [range(1, 31), Y], "id,label")


def test_copy_of_the_label_is_not_a_feature(tmp_path):
    assert np.array_equal(load_pair(tmp_path, [X, Y], "p,q,r,diagnosis", [Y], "diagnosis").train.x, X)


def test_whitespace_separated_pairs_are_read_for_both_splits(tmp_path):
    context = ReadContext()
    for split, rows in ("train", slice(20)), ("test", slice(20, None)):
        np.savetxt(tmp_path / f"X_{split}.txt", X[rows], "%16.7e")
        np.savetxt(tmp_path / f"y_{split}.txt", Y[rows] + 1, "%d")
        samples = read_table(tmp_path / f"X_{split}.txt", context)
        assert np.array_equal(samples.x, X[rows]) and np.array_equal(samples.y, Y[rows] + 1)


def test_list_of_class_names_is_not_a_label_file(tmp_path):
    write_rows(tmp_path / "labels.txt", [["owl"], ["wren"], ["tit"]])
    path = write_rows(tmp_path / "data.csv", join_columns(Y, X))
    assert np.array_equal(load_data(path, hold_out=False).train.y, Y)


def test_decimal_commas_in_a_single_label_column_are_parsed(tmp_path):
    cells = np.char.replace(np.abs(X).astype(str), ".", ",")
    write_rows(tmp_path / "y.csv", join_columns(cells[:, 0]), "dose")
    data = load_data(write_rows(tmp_path / "X.csv", join_columns(cells[:, 1:]), "q;r", ";"), hold_out=False)
    assert np.array_equal(data.train.y, np.abs(X[:, 0]))


def test_space_separated_label_file_is_joined_by_identifier(tmp_path):
    names = np.array(["owl", "wren", "tit"])[Y]
    write_rows(tmp_path / "y.txt", join_columns(ORDER, names[ORDER]), None, " ")
    data = load_data(write_rows(tmp_path / "X.txt", join_columns(range(30), X), None, " "), hold_out=False)
    assert np.array_equal(data.train.x, X) and np.array_equal(data.train.y, names)


def test_label_file_of_identifiers_alone_is_rejected(tmp_path):
    with pytest.raises(FastconvError, match="--label-column"):
        load_pair(tmp_path, [X], "p,q,r", [range(30)], "id")


def test_table_with_a_label_column_is_read_alone(tmp_path):
    path = write_rows(tmp_path / "train.csv", join_columns(X, Y), "p,q,r,label")
    write_rows(tmp_path / "train_labels.txt", [["owl"], ["wren"], ["tit"]])
    assert np.array_equal(read_table(path, ReadContext()).y, Y)


@pytest.mark.parametrize(
    "x_name, y_name",
    [
        ("train_values.csv", "train_labels.csv"),
        ("train_features.csv", "train_targets_scored.csv"),
        ("csvTrainImages 30x3.csv", "csvTrainLabel 30x1.csv"),
        ("set_train.data", "set_train.labels"),
    ],
)
def test_label_file_is_paired_by_name(tmp_path, x_name, y_name):
    write_rows(tmp_path / y_name, join_columns(Y))
    for source in write_rows(tmp_path / x_name, join_columns(X)), tmp_path:
        data = load_data(source, hold_out=False)
        assert np.array_equal(data.train.x, X) and np.array_equal(data.train.y, Y)


def test_two_qualified_label_files_are_rejected(tmp_path):
    for name in "train_features.csv", "train_targets_scored.csv", "train_targets_nonscored.csv":
        write_rows(tmp_path / name, join_columns(Y))
    with pytest.raises(FastconvError, match="both .*nonscored.csv and train_targets_scored.csv"):
        load_data(tmp_path)


@pytest.mark.parametrize("title", ["sep=,\n", "Survey of 2024\n", "Survey\n\n"])
def test_title_above_a_single_label_column_is_skipped(tmp_path, title):
    names = np.array(["owl", "wren", "tit"])[Y]
    (tmp_path / "y.csv").write_text(title + "\n".join(["bird", *names]))
    path = write_rows(tmp_path / "X.csv", join_columns(X), "p,q,r")
    assert np.array_equal(load_data(path, hold_out=False).train.y, names)
    (tmp_path / "y.csv").write_text(title + "\n".join(["bird", "owl", *names]))
    with pytest.raises(FastconvError, match="30 samples"):
        load_data(path)
