import numpy as np
import pytest

from fastconv.data.context import ReadContext, TableOptions
from fastconv.data.images.label_table import read_image_table
from fastconv.data.labels import canonicalise_labels
from fastconv.errors import FastconvError
from tests.data.files import write_image
from tests.data.table_files import join_columns, write_rows

ORDER = np.random.default_rng(0).permutation(12)
Y = np.arange(12) % 3
NAMES = [f"{index}.png" for index in ORDER]


def write_images(directory, pattern="{}.png", offset=0):
    """Images whose pixel values are their numbers."""
    pixels = [np.full((8, 8), index + offset, np.uint8) for index in range(12)]
    return [str(write_image(directory / pattern.format(index), pixels[index])) for index in range(12)]


def read_columns(directory, columns, header, paths=None, context=None, name="train.csv", separator=","):
    context = context or ReadContext()
    table = write_rows(directory / name, join_columns(*columns), header, separator)
    split = read_image_table(table, paths or write_images(directory / "images"), context)
    if split is not None and split.y is not None:
        context.task = canonicalise_labels([split], context)
    return split, context


@pytest.mark.parametrize(
    "file_pattern, cell_pattern",
    [
        ("{}.png", "{}.png"),
        ("{}.png", "{}"),
        ("{:04}.png", "{}"),
        ("abc{}.png", "abc{}"),
        ("Abc{}.PNG", "aBC{}.png"),
        ("{}.png", "images/{}.png"),
        ("{}.png", ".\\images\\{}.png"),
        ("{}.png", "/kaggle/input/set/images/{}.png"),
        ("my photo {}.png", "my photo {}.png"),
    ],
)
@pytest.mark.parametrize("header", ["id,breed", None])
@pytest.mark.parametrize("y", [Y, np.array(["pug", "great dane", "great pyrenees"])[Y]], ids=["indices", "names"])
def test_every_file_name_form_is_matched(tmp_path, file_pattern, cell_pattern, header, y):
    paths = write_images(tmp_path / "images", file_pattern)
    split, _ = read_columns(tmp_path, [[cell_pattern.format(index) for index in ORDER], y], header, paths)
    assert np.array_equal(split.x[:, 0, 0, 0], ORDER) and np.array_equal(split.y, y)
    assert split.names == [paths[index] for index in ORDER]


def test_directory_of_the_split_takes_precedence(tmp_path):
    paths = write_images(tmp_path / "test", offset=100) + write_images(tmp_path / "train_images")
    assert np.array_equal(read_columns(tmp_path, [NAMES, Y], "file,label", paths)[0].x[:, 0, 0, 0], ORDER)
    split, _ = read_columns(tmp_path / "test", [NAMES, Y], "file,label", paths, name="labels.csv")
    assert np.array_equal(split.x[:, 0, 0, 0], ORDER + 100)
    with pytest.raises(FastconvError, match="row 2.*matches both"):
        read_columns(tmp_path, [NAMES, Y], "file,label", paths, name="labels.csv")


@pytest.mark.parametrize(
    "name, message", [("99.png", "no image matches"), ("other/1.png", "no image matches"), (NAMES[0], "another label")]
)
def test_invalid_row_is_named(tmp_path, name, message):
    with pytest.raises(FastconvError, match=f"row 13.*{message}"):
        read_columns(tmp_path, [[*NAMES[:-1], name], Y], "file,label")


def test_other_files_are_not_image_tables(tmp_path):
    paths = write_images(tmp_path / "images")
    (tmp_path / "README.txt").write_text("About this set\n\nThe first image is 1.png and it shows 2 dogs.\nEnjoy it\n")
    (tmp_path / "blob.dat").write_bytes(bytes(range(256)))
    for name in "README.txt", "blob.dat":
        assert read_image_table(tmp_path / name, paths, ReadContext()) is None
    assert read_columns(tmp_path, [Y, ORDER / 7], "label,mass", paths)[0] is None
    assert read_columns(tmp_path, [ORDER, Y], "rooms,label", [str(tmp_path / "plot.png")])[0] is None


@pytest.mark.parametrize("header", ["file", None])
def test_names_alone_are_unlabelled(tmp_path, header):
    split, _ = read_columns(tmp_path, [NAMES], header)
    assert split.y is None and np.array_equal(split.x[:, 0, 0, 0], ORDER)


def test_space_separated_table_is_read(tmp_path):
    split, _ = read_columns(tmp_path, [NAMES, Y], None, name="train.txt", separator=" ")
    assert np.array_equal(split.y, Y)


def test_label_column_is_selected_among_several(tmp_path):
    split, context = read_columns(tmp_path, [range(12), NAMES, 20 + ORDER**2 // 2 + ORDER % 2], ",file,age")
    assert context.task == "regression" and np.array_equal(split.y, 20 + ORDER**2 // 2 + ORDER % 2)
    assert np.array_equal(read_columns(tmp_path, [[8] * 12, Y, NAMES], "Width,ClassId,Path")[0].y, Y)
    with pytest.raises(FastconvError, match="--label-column mass or --label-column sort"):
        read_columns(tmp_path, [NAMES, ORDER / 7, Y], "file,mass,sort")
    context = ReadContext(table_options=TableOptions(label_columns=("sort",)))
    assert np.array_equal(read_columns(tmp_path, [NAMES, ORDER / 7, Y], "file,mass,sort", context=context)[0].y, Y)


def test_binary_columns_are_multilabel_or_one_hot(tmp_path):
    flags = np.c_[Y > 0, Y < 2].astype(int)
    split, context = read_columns(tmp_path, [NAMES, flags], "file,rust,scab")
    assert context.task == "multilabel" and np.array_equal(split.y, flags)
    split, context = read_columns(tmp_path, [NAMES, np.eye(3, dtype=int)[Y]], "file,healthy,rust,scab")
    assert context.task == "multiclass" and np.array_equal(split.y, np.array(["healthy", "rust", "scab"])[Y])


@pytest.mark.parametrize("separator", [" ", "|"])
def test_tag_column_is_multilabel(tmp_path, separator):
    tags = ["haze", f"haze{separator}road", "road"] * 4
    split, context = read_columns(tmp_path, [NAMES, tags], "file,labels")
    assert context.task == "multilabel" and split.y.tolist() == [[1, 0], [1, 1], [0, 1]] * 4
    later, _ = read_columns(tmp_path, [NAMES[:1], ["road"]], "file,labels", context=ReadContext(context.format))
    assert later.y.tolist() == [[0, 1]]


def test_ambiguous_tags_require_a_task(tmp_path):
    columns = [NAMES, ["red car", "red bus", "blue car", "blue bus", "grey car", "grey bus"] * 2]
    with pytest.raises(FastconvError, match="--task classification or --task multilabel"):
        read_columns(tmp_path, columns, "file,label")
    assert read_columns(tmp_path, columns, "file,label", context=ReadContext(task="multilabel"))[0].y.shape == (12, 5)
    assert read_columns(tmp_path, columns, "file,label", context=ReadContext(task="classification"))[0].y.shape == (12,)


@pytest.mark.parametrize("names", [NAMES, ORDER])
def test_nul_byte_is_reported_by_its_cause(tmp_path, names):
    with pytest.raises(FastconvError, match="NUL characters"):
        read_columns(tmp_path, [names, [*Y[:-1], "2\0"]], "image,label")
