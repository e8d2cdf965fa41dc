import re

import numpy as np
import pytest

from fastconv.data import load_data, read_inputs
from fastconv.errors import FastconvError
from tests.data.files import make_random_images, write_pixel_csv
from tests.data.table_files import load_text

CLEAN = "label,width,mass\ncafé,1.5,20\nowl,-2.25,300\ncafé,0.5,7\nowl,4.0,1\n"
X = [[1.5, 20], [-2.25, 300], [0.5, 7], [4, 1]]
Y = ["café", "owl", "café", "owl"]


DIALECTS = {
    "clean": CLEAN,
    "windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "negative in brackets": CLEAN.replace("-2.25", "(2.25)"),
    "trailing minus and decimal commas": CLEAN.replace("-2.25", "2.25-").replace(",", ";").replace(".", ","),
    "spaces": CLEAN.replace(",", "   "),
    "spaces and a title": "Some birds\n" + CLEAN.replace(",", "   "),
    "padded cells": CLEAN.replace(",", " , "),
    "title": "Birds of 2024\n\n" + CLEAN,
    "padded title": "Birds of 2024,,\n,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "upper case": CLEAN.replace("label,width", "LABEL,Width"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decomposed accent": CLEAN.replace("é", "e\u0301", 1),
    "trailing separators on data rows": re.sub(r"(\d)\n", r"\1,\n", CLEAN),
    "trailing separator on one row": CLEAN.replace("300", "300,"),
    "trailing separator on the header": CLEAN.replace("mass", "mass,"),
    "quoted after spaces": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN).replace(",", ", "),
    "comments": "# Exported: 2024-01-05\n# Source, survey, 2\n" + CLEAN,
    "separator line": "sep=,\n" + CLEAN,
    "group names": "Bird,Size,\n" + CLEAN,
    "constant remark": CLEAN.replace("\n", ",checked\n").replace("checked", "remark", 1),
    "spaces and decimal commas": CLEAN.replace(",", " ").replace(".", ","),
    "no header": CLEAN.partition("\n")[2],
    "numbers as names": CLEAN.replace("width,mass", "0,1"),
    "row numbers": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "labels last": re.sub(r"(?m)^(\w+),(.*)$", r"\2,\1", CLEAN.replace("label", "bird")),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_gives_identical_arrays(tmp_path, dialect):
    split = load_text(tmp_path, DIALECTS[dialect]).train
    assert split.x.tolist() == X and split.y.tolist() == Y


@pytest.mark.parametrize(
    "content, message",
    [
        (CLEAN.replace("300", ""), r"row 3, column 3 \(mass\): the cell is empty"),
        ("Title\n\n" + CLEAN.replace("0.5", "n/a"), r"row 6, column 2 \(width\): 'n/a'"),
        (CLEAN.replace("0.5", "nan"), "row 4, column 2"),
        (CLEAN.replace("0.5", "1e99"), "row 4, column 2"),
        (CLEAN.replace(",300", ""), "row 3, column 3"),
        (CLEAN + "owl,1,2,3\n", "row 6, column 4"),
        (CLEAN + "owl,1,2\n" * 30 + "owl,1\n", "row 36, column 3"),
        ("1,2\n" + "1,5,3\n" * 4, "row 1, column 3"),
        ("1,x,3.5\n" + "2,5,3.5\n" * 4, "row 1, column 2"),
        ("label,a\n1,2\n2,3\nTotal,5\n", "row 4, column 1"),
        ("label\ta\n1\t1,234\n2\t2,500\n", "row 2, column 2"),
        ("label;a\n1;1.234\n2;2,5\n", "row 2, column 2"),
        ("a,b,c\n1,2,3\n", "--label-column"),
        ("0.5,2,1\n1.5,2,0\n", "--label-column"),
        ("0,1,2,3\n1,0.5,0.2,0.1\n", "column numbers"),
        ("label,a\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_error_gives_the_location_or_the_cause(tmp_path, content, message):
    with pytest.raises(FastconvError, match=message):
        load_text(tmp_path, content)


def test_file_name_is_not_a_glob_pattern(tmp_path):
    load_text(tmp_path, "label,a\n1,2\n", "t1.csv")
    assert load_text(tmp_path, CLEAN, "t[1].csv").train.y.tolist() == Y


def test_label_that_starts_like_a_comment_is_kept(tmp_path):
    assert load_text(tmp_path, CLEAN.replace("owl", "#1")).train.y.tolist() == ["café", "#1"] * 2


@pytest.mark.parametrize("column", ["Mass", 3, "3", "last"])
def test_label_column_is_selected_by_name_or_number(tmp_path, column):
    data = load_text(tmp_path, CLEAN, label_column=column, ignore_columns=["label"], task="regression")
    assert data.train.y.tolist() == [20, 300, 7, 1] and data.train.x.tolist() == [row[:1] for row in X]


def test_later_tables_match_by_column_name(tmp_path):
    format = load_text(tmp_path, CLEAN).format
    (tmp_path / "new.csv").write_text("MASS,remark,width\n20,fine,1.5\n")
    assert read_inputs(tmp_path / "new.csv", format).x.tolist() == X[:1]
    (tmp_path / "new.csv").write_text("mass,height\n20,1.5\n")
    with pytest.raises(FastconvError, match="such as width"):
        read_inputs(tmp_path / "new.csv", format)


def test_float_or_reordered_pixel_columns_give_uint8_images(tmp_path):
    x, y = make_random_images()
    lines = write_pixel_csv(tmp_path / "clean.csv", x, y).read_text().splitlines()
    floats = "\n".join([lines[0], *(line.replace(",", ".0,") for line in lines[1:])])
    for content in floats, "\n".join(",".join(line.split(",")[::-1]) for line in lines):
        split = load_text(tmp_path, content).train
        assert split.x.dtype == np.uint8 and np.array_equal(split.x[:, 0], x) and np.array_equal(split.y, y)


def test_unlabelled_test_table_is_replaced_by_a_held_out_split(tmp_path):
    x, y = make_random_images(30)
    write_pixel_csv(tmp_path / "train.csv", x, y)
    write_pixel_csv(tmp_path / "test.csv", x)
    data = load_data(tmp_path)
    assert (len(data.train), len(data.test)) == (24, 6) and any("no labels" in note for note in data.notes)


def test_ucr_series_are_read(test_data_directory):
    train, test = (test_data_directory / f"gunpoint/GunPoint_{split}.txt" for split in ("TRAIN", "TEST"))
    expected = np.loadtxt(test, np.float32)
    for data in load_data(train, test=test), load_data(train.parent):
        assert data.train.x.shape == (50, 1, 150)
        assert np.array_equal(data.test.x[:, 0], expected[:, 1:]) and np.array_equal(data.test.y, expected[:, 0])


@pytest.mark.parametrize(
    "last, message",
    [("CAT", "spelt 'cat'"), ("cat.", "spelt 'cat'"), ("Total", "a summary")],
)
def test_misspelt_label_or_a_total_row_is_rejected(tmp_path, last, message):
    path = tmp_path / "pets.csv"
    path.write_text("label,mass\n" + "cat,1\némeu,2\n" * 5 + f"{last},15\n", encoding="utf-8")
    with pytest.raises(FastconvError, match=f"row 12.*{message}"):
        load_data(path)


def test_letters_in_both_cases_are_classes(tmp_path):
    (path := tmp_path / "letters.csv").write_text("label,mass\n" + "a,1\nb,2\n" * 5 + "A,3\n")
    assert set(load_data(path, hold_out=False).train.y) == {"a", "b", "A"}
