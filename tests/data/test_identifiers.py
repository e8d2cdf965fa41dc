import numpy as np
import pytest

from fastconv.data import load_data, read_inputs
from fastconv.data.identifiers import find_identifier_columns
from fastconv.errors import FastconvError
from tests.data.table_files import join_columns, load_rows, make_features, read_new_rows, round_trip_format

X = make_features(200)
Y = np.arange(200) // 100
RNG = np.random.default_rng(0)
IDENTIFIERS = {
    "from 0": np.arange(200),
    "from 892": np.arange(892, 1092),
    "constant step": 1000 + 10 * np.arange(200),
    "descending": np.arange(200)[::-1],
    "shuffled": RNG.permutation(200),
    "shuffled with a step": 7 * RNG.permutation(200),
    "shuffled with gaps": RNG.permutation(600)[:200],
    "sorted with gaps": np.cumsum(RNG.integers(1, 5, 200)),
    "restarting": np.r_[:150, :50],
    "repeated rows": np.sort(np.r_[:195, 3, 50, 70, 90, 120]),
    "written as floats": np.arange(200.0),
    "text": [f"S{index:04}" for index in range(200)],
    "hexadecimal": [RNG.bytes(8).hex() for _ in range(200)],
}


@pytest.mark.parametrize("kind", IDENTIFIERS)
@pytest.mark.parametrize("header", ["n,a,b,c,label", None])
def test_identifier_values_are_excluded_under_any_name(tmp_path, kind, header):
    data = load_rows(tmp_path, join_columns(IDENTIFIERS[kind], X, Y), header)
    assert np.array_equal(data.train.x, X) and np.array_equal(data.train.y, Y)
    assert any(f"left out {'n' if header else 'column 1'} of table.csv: it identifies" in note for note in data.notes)


@pytest.mark.parametrize("name", ["PassengerId", "PASSENGERID", "sample_id", "Unnamed: 0", "", "No.", "#", "id_code"])
def test_identifier_names_are_excluded_in_a_tiny_table(tmp_path, name):
    data = load_rows(tmp_path, join_columns([907, 13, 55, 400], X[:4], [0, 1, 0, 1]), f"{name},a,b,c,label")
    assert np.array_equal(data.train.x, X[:4])


@pytest.mark.parametrize("name", ["acid", "width", "rooms", "heat index"])
def test_features_of_a_tiny_table_are_kept(tmp_path, name):
    data = load_rows(tmp_path, join_columns([1, 2, 3, 4], X[:4], [0, 1, 0, 1]), f"{name},a,b,c,label")
    assert data.train.x[:, 0].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("row_count", [10, 30, 300])
@pytest.mark.parametrize("limit", [24, 1000, 10**6])
def test_random_integers_are_not_identifiers(row_count, limit):
    assert find_identifier_columns(np.random.default_rng(1).integers(0, limit, (row_count, 500))) == {}


def test_cyclic_feature_and_a_shared_trend_are_kept(tmp_path):
    assert load_rows(tmp_path, join_columns(np.arange(200) % 24, X, Y), "hour,a,b,c,label").train.x.shape == (200, 4)
    series = np.arange(40)[:, None] + 1000 * np.arange(30)
    assert np.array_equal(load_rows(tmp_path, join_columns(np.arange(40) % 2, series)).train.x[:, 0], series)


def test_keep_column_makes_an_identifier_a_feature(tmp_path):
    data = load_rows(tmp_path, join_columns(range(200), X, Y), "id,a,b,c,label", keep_columns="id")
    assert data.train.x[:, 0].tolist() == list(range(200))
    assert read_new_rows(tmp_path, data, [[1, 2, 3, 7]], "a,b,c,id").tolist() == [[7, 1, 2, 3]]


def test_regularly_spaced_only_feature_requires_an_option(tmp_path):
    rows = join_columns(range(1900, 2100), X[:, 0])
    with pytest.raises(FastconvError, match="--keep-column year.*--ignore-column"):
        load_rows(tmp_path, rows, "year,target")
    assert load_rows(tmp_path, rows, "year,target", keep_columns=["year"]).train.x[0, 0] == 1900


def test_identifier_is_never_the_label(tmp_path):
    with pytest.raises(FastconvError, match="--label-column"):
        load_rows(tmp_path, join_columns(range(200), X))
    with pytest.raises(FastconvError, match="--label-column"):
        load_rows(tmp_path, join_columns(IDENTIFIERS["text"], X), "name,a,b,c")


def test_quantities_with_units_are_not_identifiers(tmp_path):
    with pytest.raises(FastconvError, match=r"row 2, column 1 \(mass\).*--ignore-column mass"):
        load_rows(tmp_path, join_columns([f"{index}.5 kg" for index in range(200)], X, Y), "mass,a,b,c,label")


def test_pixels_beside_row_numbers_stay_an_image(tmp_path):
    pixels = RNG.integers(0, 256, (300, 64))
    data = load_rows(tmp_path, join_columns(range(300), np.arange(300) % 3, pixels))
    assert data.train.x.dtype == np.uint8 and np.array_equal(data.train.x, pixels.reshape(300, 1, 8, 8))


@pytest.mark.parametrize("header", ["n,a,b,c,label", None])
@pytest.mark.parametrize("has_identifier", [False, True])
@pytest.mark.parametrize("has_label", [False, True])
@pytest.mark.parametrize("row_count", [1, 20])
def test_headerless_prediction_table_may_omit_columns(tmp_path, header, has_identifier, has_label, row_count):
    data = load_rows(tmp_path, join_columns(range(200), X, Y), header)
    columns = [range(500, 700)] * has_identifier + [X] + [Y] * has_label
    assert np.array_equal(read_new_rows(tmp_path, data, join_columns(*columns)[:row_count]), X[:row_count])


def test_ambiguous_prediction_table_is_rejected(tmp_path):
    data = load_rows(tmp_path, join_columns(range(200), RNG.integers(0, 9, (200, 3)), Y), label_column="last")
    with pytest.raises(FastconvError, match="lacks the label or another column"):
        read_new_rows(tmp_path, data, [[3, 1, 4, 1]])


@pytest.mark.parametrize("column", [0, 2, 3])
def test_row_numbers_are_excluded_from_a_feature_matrix(tmp_path, column):
    matrix = np.insert(X, column, np.arange(200), axis=1)
    np.savez(tmp_path / "data.npz", x_train=matrix, y_train=Y, x_test=matrix[:5], y_test=Y[:5])
    data = load_data(tmp_path / "data.npz")
    assert np.array_equal(data.train.x, X) and np.array_equal(data.test.x, X[:5])
    assert any(f"left out column {column + 1}" in note for note in data.notes)
    for inputs in matrix[:2], X[:2]:
        np.save(tmp_path / "new.npy", inputs)
        assert np.array_equal(read_inputs(tmp_path / "new.npy", round_trip_format(data)).x, X[:2])
    assert np.array_equal(load_data(tmp_path / "data.npz", keep_columns=column + 1).train.x, matrix)


SPARSE_KEYS = RNG.choice(np.arange(10**5, 10**7), 200, replace=False)
WIDE_GAPS = np.cumsum(RNG.integers(1, 90, 200))
AMBIGUOUS = {
    "fraction of the rows": np.arange(200) / 200,
    "rounded fraction": (np.arange(200) / 300).round(3),
    "Unix time": 1.7e9 + np.arange(200) / 4,
    "restarting time": np.r_[:150, :50] / 8,
    "each thrice": np.arange(200) // 3,
    "each thrice, descending": np.arange(200)[::-1] // 3,
    "group number": np.sort(np.r_[:40, RNG.integers(0, 40, 160)]),
    "wide gaps": WIDE_GAPS,
}


@pytest.mark.parametrize(
    "values, name",
    [
        *(
            pytest.param(values, name, id=f"{kind} {name}")
            for kind, values in AMBIGUOUS.items()
            for name in ("t", None)
        ),
        (SPARSE_KEYS, None),
        (np.r_[SPARSE_KEYS[:190], SPARSE_KEYS[:10]], None),
        (10 * np.arange(200), "dose"),
    ],
)
def test_possible_identifier_requires_an_option(tmp_path, values, name):
    rows = join_columns(values, X, np.array(["B", "M"])[Y])
    header = name and f"{name},a,b,c,label"
    options = {"label_column": "last"}
    key = name or 1
    with pytest.raises(FastconvError, match=f"--keep-column {key} or --ignore-column {key}"):
        load_rows(tmp_path, rows, header, **options)
    assert np.array_equal(load_rows(tmp_path, rows, header, ignore_columns=key, **options).train.x, X)
    data = load_rows(tmp_path, rows, header, keep_columns=key, **options)
    assert np.allclose(data.train.x, np.c_[values, X], 1e-7)
    assert np.array_equal(read_new_rows(tmp_path, data, rows, header), data.train.x)


def test_text_label_follows_sparse_keys(tmp_path):
    names = np.array(["B", "M"])[Y]
    data = load_rows(tmp_path, join_columns(SPARSE_KEYS, names, X), keep_columns=1)
    assert np.array_equal(data.train.x, np.c_[SPARSE_KEYS, X]) and np.array_equal(data.train.y, names)


@pytest.mark.parametrize("kind", AMBIGUOUS)
def test_possible_identifier_in_an_array_requires_an_option(tmp_path, kind):
    matrix = np.c_[X, AMBIGUOUS[kind]]
    assert list(find_identifier_columns(matrix)) == [3]
    np.savez(tmp_path / "data.npz", x=matrix, y=Y)
    with pytest.raises(FastconvError, match="--keep-column 4 or --ignore-column 4"):
        load_data(tmp_path / "data.npz")
    assert np.array_equal(load_data(tmp_path / "data.npz", ignore_columns=4, hold_out=False).train.x, X)


@pytest.mark.parametrize(
    "values, name",
    [
        (WIDE_GAPS, "area"),
        (SPARSE_KEYS, "income"),
        (np.sort(make_features(200, 1, seed=1)[:, 0]), "t"),
        (np.sort(RNG.integers(18, 60, 200)), "t"),
        (np.sort(RNG.integers(0, 30, 200)), "age"),
        (np.arange(200) // 20, "t"),
    ],
)
def test_sorted_or_distinct_feature_is_kept(tmp_path, values, name):
    data = load_rows(tmp_path, join_columns(values, X, Y), f"{name},a,b,c,label")
    assert np.array_equal(data.train.x, np.c_[values, X])


@pytest.mark.parametrize("values, name", [(np.linspace(-1, 1, 129), "x"), (10 * np.arange(129), "dose")])
def test_evenly_spaced_only_feature_is_kept(tmp_path, values, name):
    data = load_rows(tmp_path, join_columns(range(129), values, X[:129, 0]), f"n,{name},target")
    assert np.array_equal(data.train.x[:, 0], values) and data.format.columns == (name,)


@pytest.mark.parametrize("kind", ["from 0", "shuffled"])
def test_row_number_is_excluded_under_a_quantity_name(tmp_path, kind):
    assert np.array_equal(load_rows(tmp_path, join_columns(IDENTIFIERS[kind], X, Y), "area,a,b,c,label").train.x, X)


def test_one_series_per_class_is_recognised(tmp_path):
    series = make_features(40, 30)
    data = load_rows(tmp_path, join_columns(range(1, 19), series[:18]))
    assert np.array_equal(data.train.x[:, 0], series[:18]) and data.train.y.tolist() == list(range(1, 19))
    data = load_rows(tmp_path, join_columns(range(1, 19), series[:18], np.arange(18) % 2))
    assert np.array_equal(data.train.x[:, 0], series[:18]) and data.train.y.tolist() == [0, 1] * 9
    with pytest.raises(FastconvError, match="--label-column 1 or"):
        load_rows(tmp_path, join_columns(range(1, 41), series))
