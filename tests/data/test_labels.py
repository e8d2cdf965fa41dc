import numpy as np
import pytest

from fastconv.data import SampleFormat, load_data
from fastconv.data.context import ReadContext
from fastconv.data.dataset import Split
from fastconv.data.labels import canonicalise_labels, infer_task
from fastconv.data.precision import is_lossy_in_float32
from fastconv.errors import FastconvError
from tests.data.table_files import join_columns, load_rows, make_features, round_trip_format, write_rows

RNG = np.random.default_rng(0)
X = make_features(60)
AGES = RNG.integers(18, 81, 1000)


def load_labels(directory, labels, name="label", **options):
    return load_rows(directory, join_columns(make_features(len(labels), 2), labels), f"a,b,{name}", **options)


@pytest.mark.parametrize(
    "y",
    [
        np.arange(5000) % 100,
        1 + np.arange(390) % 37,
        np.arange(320) // 8,
        np.repeat(np.arange(62), RNG.integers(20, 400, 62)),
        np.repeat(np.arange(100), np.geomspace(500, 5, 100).astype(int)),
        np.array([-1, 1] * 5),
        np.array([3, 5, 8] * 5),
        np.array([10.0, 20.0, 30.0] * 5),
        np.array([True, False]),
    ],
)
def test_class_indices_and_codes_are_classes(y):
    assert infer_task(y) == "multiclass"


@pytest.mark.parametrize(
    "y",
    [
        AGES,
        RNG.integers(18, 31, 500),
        RNG.uniform(1e5, 5e5, 1000).round(),
        RNG.uniform(1e5, 5e5, 12).round(),
        RNG.choice(np.arange(100, 900, 50), 300),
        RNG.poisson(11, 40_000).clip(1),
    ],
)
def test_integer_amounts_require_a_task(y):
    with pytest.raises(FastconvError, match="--task"):
        infer_task(y)


def test_column_name_determines_the_task(tmp_path):
    data = load_labels(tmp_path, AGES, "Age", label_column="age")
    assert data.task == "regression" and np.array_equal(data.train.y, AGES)
    assert load_labels(tmp_path, AGES, "class").task == "multiclass"
    for name in "target", "label":
        with pytest.raises(FastconvError, match="--task"):
            load_labels(tmp_path, AGES, name)
    assert load_labels(tmp_path, AGES, "target", task="classification").task == "multiclass"


@pytest.mark.parametrize("names", [["1.1", "1.10", "1.2"], ["01", "001", "1"], ["09", "10", "11"]])
def test_class_codes_keep_their_spelling(tmp_path, names):
    data = load_labels(tmp_path, names * 10, task="classification")
    assert data.train.y.tolist() == names * 10
    test = write_rows(tmp_path / "test.csv", join_columns(X[:2, :2], names[1:]), "a,b,label")
    assert load_data(test, format=round_trip_format(data), hold_out=False).train.y.tolist() == names[1:]
    assert load_data(tmp_path / "table.csv", test=test, task="classification").test.y.tolist() == names[1:]


def test_class_codes_are_inferred_without_a_task(tmp_path):
    assert load_labels(tmp_path, ["01", "001"] * 5).train.y.tolist() == ["01", "001"] * 5
    assert load_labels(tmp_path, ["1", "1.0", "2"] * 5).train.y.tolist() == [1, 1, 2] * 5
    with pytest.raises(FastconvError, match="row 3.*'1.10' and '1.1'.*--task"):
        load_labels(tmp_path, ["1.1", "1.10"] * 5)


def test_text_labels_are_consistent_across_splits():
    context = ReadContext(SampleFormat((3,)))
    splits = [Split(X[:3], np.array(["09", "10", "11"])), Split(X[:2], np.array(["10", "11"]))]
    assert canonicalise_labels(splits, context) == "multiclass" and splits[1].y.tolist() == ["10", "11"]
    later = Split(X[:2], np.array(["10", "11"]))
    canonicalise_labels([later], ReadContext(context.format))
    assert later.y.tolist() == ["10", "11"]
    assert canonicalise_labels([Split(AGES, AGES.astype(str))], ReadContext()) == "multiclass"


@pytest.mark.parametrize("marker", ["NA", "?", "NaN", "n/a", "null", "#N/A"])
def test_missing_text_labels_are_rejected_unless_kept(tmp_path, marker):
    labels = ["cat", "dog", marker] * 10
    with pytest.raises(FastconvError, match="row 4.*missing value.*--keep-column label"):
        load_labels(tmp_path, labels)
    data = load_labels(tmp_path, labels, keep_columns="label")
    assert data.train.y.tolist() == labels
    assert load_data(tmp_path / "table.csv", format=round_trip_format(data), hold_out=False).train.y.tolist() == labels


@pytest.mark.parametrize(
    "names",
    [["None", "mild"], ["EU", "NA", "AS"], ["K", "Ca", "Na", "Mg"], ["poor", "average"], ["True", "False"], ["0", "A"]],
)
def test_real_classes_are_not_missing_values(tmp_path, names):
    assert load_labels(tmp_path, names * 5).train.y.tolist() == names * 5


def test_missing_text_labels_in_an_array_are_rejected(tmp_path):
    np.savez(tmp_path / "data.npz", x=X, y=np.array(["cat", "dog", "nan"] * 20))
    with pytest.raises(FastconvError, match="'nan' of sample 2"):
        load_data(tmp_path / "data.npz")


def test_several_label_columns_keep_their_order(tmp_path):
    flags = RNG.integers(0, 2, (60, 2))
    data = load_rows(tmp_path, join_columns(flags.astype(bool), X), "p,q,a,b,c", label_column=["q", "p"])
    assert data.task == "multilabel" and np.array_equal(data.train.y, flags[:, ::-1])
    assert data.format.label_names == ("q", "p")
    later = write_rows(tmp_path / "later.csv", join_columns(X, flags), "a,b,c,p,q")
    assert np.array_equal(load_data(later, format=round_trip_format(data), hold_out=False).train.y, flags[:, ::-1])
    data = load_rows(tmp_path, X.tolist(), label_column=[3, 1])
    assert data.task == "regression" and np.array_equal(data.train.y, X[:, [2, 0]])
    later = load_data(tmp_path / "table.csv", format=round_trip_format(data), hold_out=False)
    assert np.array_equal(later.train.y, X[:, [2, 0]]) and np.array_equal(later.train.x, X[:, [1]])


def test_large_offsets_stay_float64(tmp_path):
    times = 1.7e9 + RNG.uniform(0, 60, 60)
    assert is_lossy_in_float32(times) and not is_lossy_in_float32(RNG.normal(5, 1, (60, 3)))
    assert not is_lossy_in_float32(np.full(60, 0.1))
    data = load_rows(tmp_path, join_columns(times, times[::-1]), "time,target")
    assert np.array_equal(data.train.x[:, 0], times) and np.array_equal(data.train.y, times[::-1])
    one_row = write_rows(tmp_path / "one.csv", [[times[0], 0.5]], "time,target")
    assert load_data(one_row, format=round_trip_format(data), hold_out=False).train.x.tolist() == [[times[0]]]
    data = load_rows(tmp_path, X.tolist(), "a,b,target")
    assert data.train.x.dtype == data.train.y.dtype == np.float32
