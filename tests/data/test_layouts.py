"""Directory layouts give the same splits and classes with and without a stored format."""

import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest

from fastconv.data import SampleFormat, load_data, read_inputs
from fastconv.data.context import ReadContext
from fastconv.data.sources import read_splits
from fastconv.errors import FastconvError
from tests.data.files import make_random_images, write_image

GREY = SampleFormat((1, 8, 8))
IMAGE_COUNT = 4


def expand_braces(pattern):
    """As a shell does: a/{b,c} gives a/b and a/c."""
    if "{" not in pattern:
        return [pattern]
    start, rest = pattern.split("{", 1)
    choices, end = rest.split("}", 1)
    return [path for choice in choices.split(",") for path in expand_braces(start + choice + end)]


def list_directories(patterns):
    return [path for pattern in patterns.split() for path in expand_braces(pattern)]


def write_tree(root, patterns, image_count=IMAGE_COUNT):
    """Distinct images 0.png, 1.png, ... in each directory."""
    for directory in list_directories(patterns):
        for index, pixels in enumerate(make_random_images(image_count, seed=zlib.crc32(directory.encode()))[0]):
            write_image(root / directory / f"{index}.png", pixels)
    return root


def write_run(directory, names=("model.safetensors", "checkpoint.safetensors", "summary.json", "metrics.csv", ".lock")):
    write_image(directory / "curves.png", make_random_images(1, (30, 40, 3))[0][0])
    for name in names:
        (directory / name).write_text("epoch,loss\n1,0.5\n")


def write_rows(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in [header.split(","), *rows]))


def read_directories(root, format):
    """For each labelled split, the label of each directory that its images came from."""
    result = {}
    for split, samples in read_splits(root, ReadContext(format)).items():
        if samples.y is not None:
            directories = [Path(name).parent.relative_to(root).as_posix() for name in samples.names]
            result[split] = dict(zip(directories, samples.y.tolist(), strict=True))
            assert len(samples) == IMAGE_COUNT * len(result[split])
    return result


def label_directories(patterns, classes):
    """Each directory with the first of `classes` that is a component of its path."""
    return {
        path: next(name for name in classes.split() if name in path.split("/")) for path in list_directories(patterns)
    }


# The directories of each split, those that give no labelled samples, and the classes.
LAYOUTS = [
    ({"train": "{a,b}"}, "", "a b"),
    ({"train": "download/v2/photos/{a,b}"}, "", "a b"),
    ({"train": "download/flowers/{a,b}"}, "download/docs", "a b"),
    ({"train": "{a,b}/{2019,2020}"}, "", "a b"),
    ({"train": "a/{x,y} b"}, "", "a b"),
    ({"train": "trainset/{a,b}", "test": "testset/{a,b}"}, "", "a b"),
    ({"train": "Training/{a,b}", "test": "Testing/{a,b}"}, "", "a b"),
    ({"train": "TrainImages/{a,b}", "validation": "val2017/{a,b}", "test": "TestImages/a"}, "", "a b"),
    ({"train": "flowers_train/{a,b}", "test": "my_test/{a,b}"}, "misc", "a b"),
    ({"train": "seg_train/seg_train/{a,b}", "test": "seg_test/seg_test/{a,b}"}, "seg_pred/seg_pred", "a b"),
    ({"train": "train/Birds/{a,b}", "test": "test/Birds/{a,b}"}, "", "a b"),
    ({"train": "train_test_split/train/{a,b}", "test": "train_test_split/test/{a,b}"}, "", "a b"),
    ({"train": "test/train/{a,b}", "test": "test/test/{a,b}"}, "", "a b"),
    ({"train": "train/train/{a,b}", "validation": "train/val/{a,b}", "test": "test/{a,b}"}, "", "a b"),
    ({"train": "xray/train/{a,b}", "test": "xray/test/{a,b}"}, "xray/xray/{train,test}/{a,b}", "a b"),
    ({"train": "cells/{a,b}"}, "cells/cells/{a,b}", "a b"),
    ({"train": "{a,b}"}, "cell_images/{a,b}", "a b"),
    ({"train": "train/{a,b}", "test": "test/{a,b}"}, "{a,b}", "a b"),
    ({"train": "{a,b}/train", "validation": "a/val", "test": "{a,b}/test"}, "", "a b"),
    ({"train": "a/a_train b/b_train", "test": "a/a_test"}, "", "a b"),
    ({"train": "{a,b}", "test": "{a,b}/test"}, "", "a b"),
    ({"train": "{car,train}/train", "test": "{car,train}/test"}, "", "car train"),
    ({"train": "train/{a,b}/images"}, "val/images test/images", "a b"),
    ({"train": "train/{a,b}"}, "test", "a b"),
    ({"train": "train/{a,b}"}, "test1/test1", "a b"),
    ({"train": "train/{a,b}"}, "test/unknown", "a b"),
    ({"train": "train/{a,b}", "test": "test/{a,b}"}, "test1", "a b"),
    ({"train": "{ok,defect}"}, "test", "ok defect"),
    ({"train": "{ok,defect}"}, "unlabeled_test", "ok defect"),
    ({"train": "images/{a,b}"}, "test", "a b"),
    ({"train": "{ok,defect}", "test": "test/{ok,defect}"}, "", "ok defect"),
    ({"train": "images/{a,b}", "test": "test/{a,b}"}, "", "a b"),
    ({"train": "{bus,car,plane,train}"}, "", "bus car plane train"),
    ({"train": "{bus,car,train}/images"}, "", "bus car train"),
    ({"train": "{bus,car,train}", "test": "test/{car,train}"}, "", "bus car train"),
    ({"train": "train/{car,train}", "test": "test/train"}, "", "car train"),
    ({"train": "{flask,test_tube,dev_board,bullet_train}"}, "", "flask test_tube dev_board bullet_train"),
    ({"train": "{flask,test_tube,dev_board}/{x,y}"}, "", "flask test_tube dev_board"),
    ({"train": "{test_tube,dev_board}"}, "", "test_tube dev_board"),
    ({"train": "{valid,invalid}"}, "", "valid invalid"),
    ({"train": "train/{control,test}", "validation": "val/{control,test}"}, "", "control test"),
    ({"train": "{yes,no}"}, "pred", "yes no"),
    ({"train": "{pred,prey}"}, "", "pred prey"),
    ({"train": "{mask,no_mask}"}, "test", "mask no_mask"),
    ({"train": "{a_images,b_images}/{x,y}"}, "", "a_images b_images"),
    ({"train": "plants/plants/train/{a,b}", "validation": "plants/plants/valid/{a,b}"}, "test/test", "a b"),
    ({"train": "{09,9,10}"}, "", "09 9 10"),
    ({"train": "train/{ann,dev,val}"}, "", "ann dev val"),
    ({"train": "xray/xray/train/{a,b}", "test": "xray/xray/test/{a,b}"}, "xray/test/{a,b}", "a b"),
]


@pytest.mark.parametrize("format", [None, GREY], ids=["train", "resume"])
@pytest.mark.parametrize("splits, unused, classes", LAYOUTS, ids=[" ".join([*a.values(), b]) for a, b, _ in LAYOUTS])
def test_layout_is_read(tmp_path, splits, unused, classes, format):
    write_tree(tmp_path, " ".join([*splits.values(), unused]))
    (tmp_path / "README.txt").write_text("Photos of two things.\n")
    write_run(tmp_path / "runs/1")
    expected = {split: label_directories(patterns, classes) for split, patterns in splits.items()}
    assert read_directories(tmp_path, format) == expected


@pytest.mark.parametrize("format", [None, GREY], ids=["train", "resume"])
@pytest.mark.parametrize(
    "patterns, message",
    [
        ("train test", "labels of the images in .*train are missing"),
        ("download/{train/train,test1/test1}", "labels of the images in .*train are missing"),
        ("train test/{a,b}", "labels of the images in .*train are missing"),
        ("train/images test/images", "labels of the images in .*images are missing"),
        ("{cats,dogs}_{train,test}", "labels of the images in .* are missing"),
        ("control test", "test may be a class or an unlabelled split"),
        ("train test misc", "test may be a class or an unlabelled split"),
        ("{car,bus,train}/{2019,2020}", "train may be the training split or a class"),
        ("{bottle,cable}/{train,test}/{good,bad}", "bottle may be a class or a data set"),
        ("data/{a,b} misc", "data may be a class or may hold the classes"),
        ("{train,val,valid}/{a,b}", "has both val and valid"),
        ("images_{background,evaluation}/{a,b}", "images_evaluation may be a class or may hold the classes"),
        ("skin_part_{1,2}/{a,b}", "skin_part_1 may be a class or may hold the classes"),
        ("{ill,well}/{images,masks}", "segmentation is not supported"),
        ("images masks", "segmentation is not supported"),
        ("{train,test}/{images,masks}", "segmentation is not supported"),
        ("{images,annotations}/{train,val}", "segmentation is not supported"),
        ("a b test/{c,d}", "test shares no class"),
    ],
)
def test_ambiguous_or_unlabelled_layout_is_rejected(tmp_path, patterns, message, format):
    with pytest.raises(FastconvError, match=message):
        load_data(write_tree(tmp_path, patterns), format=format)


def test_class_names_keep_leading_zeros(tmp_path):
    assert set(load_data(write_tree(tmp_path, "{09,9,10}")).train.y) == {"09", "9", "10"}


def test_copy_beside_the_original_is_skipped(tmp_path):
    write_tree(tmp_path, "Plants/{a,b}")
    shutil.copytree(tmp_path / "Plants", tmp_path / "backup/images")
    assert read_directories(tmp_path, None) == {"train": {"Plants/a": "a", "Plants/b": "b"}}


@pytest.mark.parametrize(
    "directory, label",
    [
        ("cat", "cat"),
        ("cat/images", "cat"),
        ("download/cat", "cat"),
        ("test/cat", "cat"),
        ("train", "train"),
        ("photos", "photos"),
        ("test_tube", "test_tube"),
    ],
)
def test_single_class_is_evaluated(tmp_path, directory, label):
    data = load_data(write_tree(tmp_path, directory), format=GREY, hold_out=False)
    assert data.train.y.tolist() == [label] * IMAGE_COUNT


@pytest.mark.parametrize("names", [["model.safetensors"], ["checkpoint.safetensors", ".lock"], ["metrics.csv"]])
def test_run_directories_are_not_data(tmp_path, names):
    write_tree(tmp_path, "a b")
    write_run(tmp_path / "out", names)
    write_run(tmp_path / "runs/1")
    write_run(tmp_path / "a/run")
    (tmp_path / "locked").mkdir()
    (tmp_path / "locked/.lock").touch()
    assert read_directories(tmp_path, None) == {"train": {"a": "a", "b": "b"}}
    assert len(read_inputs(tmp_path, GREY)) == 2 * IMAGE_COUNT
    with pytest.raises(FastconvError, match="found no data"):
        read_inputs(tmp_path / "out", GREY)


def test_model_file_does_not_hide_images(tmp_path):
    write_tree(tmp_path, "set/{a,b}", image_count=8)
    for directory in "set", "set/a":
        (tmp_path / directory / "model.safetensors").touch()
    assert len(load_data(tmp_path, hold_out=False).train) == 16


def assert_labelled_by_name(samples, directory, labels):
    assert [Path(name) for name in samples.names] == [directory / f"{index}.png" for index in labels]
    assert samples.y.tolist() == list(labels.values())
    assert np.array_equal(samples.x, read_inputs(samples.names, GREY).x)


LABELS = {index: ("cat", "dog")[index % 2] for index in range(8)}
NAMED_ROWS = [(f"{index}.png", label) for index, label in LABELS.items()]


@pytest.mark.parametrize("format", [None, GREY], ids=["train", "resume"])
@pytest.mark.parametrize("rows", [NAMED_ROWS, LABELS.items()], ids=["names", "identifiers"])
@pytest.mark.parametrize(
    "directory, table, sources",
    [
        ("images", "images/labels.csv", ". images"),
        ("images", "labels.csv", ". images"),
        ("retina", "trainLabels.csv", ". retina"),
        ("set/train/train", "set/train.csv", ". set set/train"),
        ("images", "annotations/labels.csv", "."),
    ],
)
def test_label_table_is_read_from_directory_or_path(tmp_path, directory, table, sources, rows, format):
    write_tree(tmp_path, directory, len(LABELS))
    write_rows(tmp_path / table, "id,label", rows)
    for source in *sources.split(), table:
        data = load_data(tmp_path / source, format=format, hold_out=False)
        assert_labelled_by_name(data.train, tmp_path / directory, LABELS)


@pytest.mark.parametrize("table", ["train.csv", "labels.csv"])
def test_competition_test_images_stay_unlabelled(tmp_path, table):
    write_tree(tmp_path, "train test", len(LABELS))  # the same names in both
    write_rows(tmp_path / table, "id,label", NAMED_ROWS)
    write_rows(tmp_path / "sample_submission.csv", "id,label", [(name, "cat") for name, _ in NAMED_ROWS])
    write_rows(tmp_path / "test.csv", "id", [(name,) for name, _ in NAMED_ROWS])
    for source in tmp_path, tmp_path / table:
        data = load_data(source, hold_out=False)
        assert_labelled_by_name(data.train, tmp_path / "train", LABELS)
        assert data.test is None
    with pytest.raises(FastconvError, match="labels .* are missing"):
        load_data(tmp_path / "test")
    assert read_inputs(tmp_path / "test.csv", data.format).names == read_inputs(tmp_path / "test", GREY).names


def test_labelled_test_images_do_not_replace_unlabelled_training_images(tmp_path):
    write_tree(tmp_path, "train test", len(LABELS))
    write_rows(tmp_path / "test.csv", "id,label", NAMED_ROWS)
    with pytest.raises(FastconvError, match="labels of the images in .*train are missing"):
        load_data(tmp_path)


def test_nested_copy_of_label_table_is_skipped(tmp_path):
    for directory in tmp_path, tmp_path / "pets":
        write_tree(directory, "images", len(LABELS))
        write_rows(directory / "labels.csv", "id,label", NAMED_ROWS)
    for source in tmp_path, tmp_path / "labels.csv":
        assert_labelled_by_name(load_data(source, hold_out=False).train, tmp_path / "images", LABELS)


def test_plots_beside_a_table_are_not_data(tmp_path):
    write_tree(tmp_path, ".")
    write_rows(tmp_path / "pets.csv", "mass,label", [(index % 3 + 0.5, LABELS[index]) for index in LABELS])
    assert load_data(tmp_path).format.shape == (1,)


def test_two_tables_divide_one_directory(tmp_path):
    write_tree(tmp_path, "images", len(LABELS))
    write_rows(tmp_path / "train.csv", "file,label", NAMED_ROWS[:6])
    write_rows(tmp_path / "test.csv", "file,label", NAMED_ROWS[6:])
    data = load_data(tmp_path)
    assert_labelled_by_name(data.train, tmp_path / "images", dict(list(LABELS.items())[:6]))
    assert_labelled_by_name(data.test, tmp_path / "images", dict(list(LABELS.items())[6:]))


def test_one_table_over_two_splits_keeps_them_apart(tmp_path):
    write_tree(tmp_path, "train test", len(LABELS))
    rows = [(f"{split}/{name}", label) for split in ("train", "test") for name, label in NAMED_ROWS]
    write_rows(tmp_path / "labels.csv", "path,label", rows)
    for source in tmp_path, tmp_path / "labels.csv":
        data = load_data(source)
        assert_labelled_by_name(data.train, tmp_path / "train", LABELS)
        assert_labelled_by_name(data.test, tmp_path / "test", LABELS)


@pytest.mark.parametrize(
    "header, labels, task",
    [
        ("file,age", [(index + 0.5,) for index in range(8)], "regression"),
        ("file,cloud,rain", [(index % 2, index // 2 % 2) for index in range(8)], "multilabel"),
    ],
)
def test_label_table_gives_other_tasks(tmp_path, header, labels, task):
    write_tree(tmp_path, "images", 8)
    write_rows(tmp_path / "labels.csv", header, [(f"{index}.png", *row) for index, row in enumerate(labels)])
    data = load_data(tmp_path, hold_out=False)
    assert data.task == task
    assert np.array_equal(data.train.y.reshape(8, -1), labels)


def write_table_over_directories(root, directories, get_label):
    write_tree(root, " ".join(directories))
    rows = [(f"{name}/{index}.png", get_label(name, index)) for name in directories for index in range(IMAGE_COUNT)]
    write_rows(root / "labels.csv", "path,label", rows)


@pytest.mark.parametrize("directory, table", [("train", "train.csv"), ("images", "pets.csv")])
def test_table_overrides_container_beside_other_images(tmp_path, directory, table):
    write_tree(tmp_path, directory, len(LABELS))
    write_image(tmp_path / "thumbnails/a.png", make_random_images()[0][0])
    write_rows(tmp_path / table, "file,label", NAMED_ROWS)
    assert_labelled_by_name(load_data(tmp_path, hold_out=False).train, tmp_path / directory, LABELS)


def test_identifiers_do_not_match_unrelated_images(tmp_path):
    write_tree(tmp_path, "digits/a scans", 8)
    write_rows(tmp_path / "pets.csv", "id,mass,label", [(index, index % 3 + 0.5, LABELS[index]) for index in LABELS])
    assert load_data(tmp_path / "pets.csv").format.shape == (1,)


def test_subdirectories_named_as_classes_are_not_a_copy(tmp_path):
    data = load_data(write_tree(tmp_path, "red/{green,blue} green/{red,blue} blue/{red,green}"))
    assert set(data.train.y) == {"red", "green", "blue"}


def test_shards_are_not_classes(tmp_path):
    write_table_over_directories(tmp_path, ["images_part_1", "images_part_2"], lambda _, index: LABELS[index])
    assert set(load_data(tmp_path).train.y) == {"cat", "dog"}


def test_table_that_agrees_with_class_directories_is_ignored(tmp_path):
    write_table_over_directories(tmp_path, ["a", "b"], lambda name, _: name.upper())
    assert set(load_data(tmp_path).train.y) == {"a", "b"}


def test_table_that_contradicts_class_directories_is_rejected(tmp_path):
    write_table_over_directories(tmp_path, ["north", "south"], lambda _, index: LABELS[index])
    with pytest.raises(FastconvError, match="labels.csv and the directories .* different labels"):
        load_data(tmp_path)
    assert set(load_data(tmp_path / "labels.csv").train.y) == {"cat", "dog"}
    assert set(load_data(tmp_path, label_column="label").train.y) == {"cat", "dog"}


def write_csv_pair(directory, split, x, y):
    write_rows(directory / f"X_{split}.csv", "p,q,r", x)
    write_rows(directory / f"y_{split}.csv", "diagnosis", y[:, None])


def write_text_pair(directory, split, x, y):
    (directory / split / "signals").mkdir(parents=True)
    for name, values in ("X", x), ("y", y), ("subject", y + 5), ("signals/acc_x", x):
        np.savetxt(directory / split / f"{name}_{split}.txt", values, "%g")
    (directory / "features.txt").write_text("1 p\n2 q\n3 r\n")
    (directory / "activity_labels.txt").write_text("0 SITTING\n1 WALKING\n")


def write_series(directory, split, x, y):
    header = "@problemName Toy\n@univariate true\n@equalLength true\n@classLabel true 0 1\n@data\n"
    rows = [",".join(map(str, values)) + f":{label}\n" for values, label in zip(x, y, strict=True)]
    (directory / f"Toy_{split.upper()}.ts").write_text(header + "".join(rows))


def write_npz_pair(directory, split, x, y):
    np.savez(directory / f"toy-{split}-imgs.npz", x)
    np.savez(directory / f"toy-{split}-labels.npz", y)


def write_npy_directory(directory, split, x, y):
    (directory / f"{split}set").mkdir()
    np.save(directory / f"{split}set/x.npy", x)
    np.save(directory / f"{split}set/y.npy", y)


def write_labelled_csv(directory, split, x, y):
    write_rows(directory / f"{split}.csv", "p,q,r,label", [(*row, label) for row, label in zip(x, y, strict=True)])
    write_rows(directory / "sample_submission.csv", "id,label", [(1, 0)])
    write_image(directory / "preview.png", make_random_images()[0][0])


@pytest.mark.parametrize("wrapper", [".", "download/toy"])
@pytest.mark.parametrize(
    "write_split",
    [write_csv_pair, write_text_pair, write_series, write_npz_pair, write_npy_directory, write_labelled_csv],
)
def test_directory_of_tables_or_arrays_is_read(tmp_path, write_split, wrapper):
    x = np.random.default_rng(0).normal(size=(30, 3)).round(3)
    y = np.arange(30) % 2
    (tmp_path / wrapper).mkdir(parents=True, exist_ok=True)
    write_split(tmp_path / wrapper, "train", x[:20], y[:20])
    write_split(tmp_path / wrapper, "test", x[20:], y[20:])
    (tmp_path / "LICENSE.txt").write_text("CC BY 4.0\n")
    (tmp_path / "about.txt").write_text("Measured in 2020, on two days.\n")
    write_run(tmp_path / "runs/1")
    data = load_data(tmp_path)
    for result in data, load_data(tmp_path, format=data.format):
        assert np.allclose(result.train.x.reshape(-1, 3), x[:20]) and np.allclose(result.test.x.reshape(-1, 3), x[20:])
        assert result.train.y.tolist() + result.test.y.tolist() == y.tolist()


def test_feature_table_finds_its_label_file(tmp_path):
    x = np.random.default_rng(0).normal(size=(20, 3)).round(3)
    write_csv_pair(tmp_path, "train", x, np.arange(20) % 2)
    data = load_data(tmp_path / "X_train.csv", hold_out=False)
    assert np.allclose(data.train.x, x) and data.train.y.tolist() == [0, 1] * 10


def test_two_unrelated_tables_are_rejected(tmp_path):
    for name in "a.csv", "b.csv":
        write_rows(tmp_path / name, "p,label", [(0.5, "x"), (1.5, "y")])
    with pytest.raises(FastconvError, match="both a.csv and b.csv; name one"):
        load_data(tmp_path)


def test_table_labels_numbered_image_directories(tmp_path):
    rows = [(f"scan{index}", "abc"[index % 3]) for index in range(12)]
    for index, pixels in enumerate(make_random_images()[0]):
        write_image(tmp_path / f"SKIN100_images_part_{1 + index % 2}/scan{index}.png", pixels)
    write_rows(tmp_path / "SKIN100_metadata.csv", "image_id,dx", rows)
    samples = load_data(tmp_path, hold_out=False).train
    assert list(zip((Path(name).stem for name in samples.names), samples.y, strict=True)) == rows


@pytest.mark.parametrize("train_suffix, test_suffix", [("train", "test"), ("tra", "tes")])
def test_suffix_names_the_split(tmp_path, train_suffix, test_suffix):
    write_rows(tmp_path / f"digits.{train_suffix}", "label,a", [(0, 0.5), (1, 1.5)])
    write_rows(tmp_path / f"digits.{test_suffix}", "label,a", [(1, 2.5)])
    data = load_data(tmp_path)
    assert data.train.x.tolist() == [[0.5], [1.5]] and data.test.x.tolist() == [[2.5]]
    write_rows(tmp_path / "digits.data", "label,a", [(0, 3.5), (1, 4.5)])
    data = load_data(tmp_path, hold_out=False)
    assert data.train.x.tolist() == [[3.5], [4.5]] and data.test is None
