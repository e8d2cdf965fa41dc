import tarfile

import numpy as np
import pytest

from fastconv.data import SampleFormat, dataset, load_data, read_inputs
from fastconv.data.arrays.files import make_npz_loaders
from fastconv.data.arrays.idx import read_idx
from fastconv.data.naming.words import match_split
from fastconv.errors import FastconvError, ShapeError
from tests.data.files import IDX_CODES, make_random_images, write_class_directories, write_idx, write_pixel_csv


def write_npz(directory, **arrays):
    np.savez(directory / "data.npz", **arrays)
    return directory / "data.npz"


def test_bundled_sample_is_a_subset_of_mnist(test_data_directory):
    sample = load_data()
    mnist = load_data(test_data_directory / "mnist")
    assert (len(mnist.train), len(mnist.test)) == (60_000, 10_000)
    assert np.array_equal(sample.train.x, mnist.train.x[::6]) and np.array_equal(sample.train.y, mnist.train.y[::6])
    assert np.array_equal(sample.test.x, mnist.test.x[::5]) and np.array_equal(sample.test.y, mnist.test.y[::5])


def test_every_format_gives_identical_arrays(tmp_path):
    sample = load_data()
    assert (sample.train.x.shape, len(sample.test)) == ((10_000, 1, 28, 28), 2_000)
    order = np.argsort(sample.train.y[:200], kind="stable")
    x = sample.train.x[order, 0]
    y = sample.train.y[order]
    write_idx(tmp_path / "idx/train-images-idx3-ubyte.gz", x)
    write_idx(tmp_path / "idx/train-labels-idx1-ubyte.gz", y.astype(np.uint8))
    sources = (
        tmp_path / "idx",
        write_npz(tmp_path, x_train=x, y_train=y),
        write_pixel_csv(tmp_path / "digits.csv", x, y),
    )
    for source in *sources, write_class_directories(tmp_path / "png", x, y):
        split = load_data(source, hold_out=False).train
        assert split.x.dtype == np.uint8 and np.array_equal(split.x, x[:, None]) and np.array_equal(split.y, y)


@pytest.mark.parametrize("dtype", IDX_CODES)
@pytest.mark.parametrize("name", ["a-idx3", "a.idx3.gz"])
def test_idx_round_trip_for_every_dtype(tmp_path, dtype, name):
    array = (np.random.default_rng(0).random((3, 4, 5)) * 120).astype(dtype)
    actual = read_idx(write_idx(tmp_path / name, array))
    assert actual.dtype == dtype and np.array_equal(actual, array)


@pytest.mark.parametrize("pattern", ["{}-{}-idx{}-ubyte", "{}-{}.idx{}-ubyte", "emnist-digits-{}-{}-idx{}-ubyte.gz"])
def test_standard_idx_file_names_are_paired(tmp_path, pattern):
    x, y = make_random_images()
    for split, rows in ("train", slice(9)), ("t10k", slice(9, None)):
        write_idx(tmp_path / "raw" / pattern.format(split, "images", 3), x[rows])
        write_idx(tmp_path / "raw" / pattern.format(split, "labels", 1), y[rows])
    data = load_data(tmp_path)
    assert np.array_equal(data.test.x[:, 0], x[9:].swapaxes(1, 2) if "emnist" in pattern else x[9:])
    images_path = tmp_path / "raw" / pattern.format("train", "images", 3)
    assert np.array_equal(load_data(images_path, hold_out=False).train.y, y[:9])


@pytest.mark.parametrize("missing_name", ["train-images", "train-labels", "t10k-images", "t10k-labels"])
def test_missing_idx_file_is_an_error(tmp_path, missing_name):
    for name, array in zip(
        ["train-images", "train-labels", "t10k-images", "t10k-labels"], make_random_images() * 2, strict=True
    ):
        if name != missing_name:
            write_idx(tmp_path / f"{name}-idx{array.ndim}-ubyte", array)
    with pytest.raises(FastconvError, match="missing"):
        load_data(tmp_path)


def test_mismatched_array_shapes_are_rejected(tmp_path):
    x, y = make_random_images()
    with pytest.raises(FastconvError, match="12 samples, but y has shape"):
        load_data(write_npz(tmp_path, x=x, y=y[1:]))
    with pytest.raises(ShapeError, match="x_test"):
        load_data(write_npz(tmp_path, x_train=x, y_train=y, x_test=x[:, 1:], y_test=y))


def test_pickles_are_rejected(tmp_path):
    with pytest.raises(FastconvError, match="pickled"):
        load_data(write_npz(tmp_path, x=make_random_images()[0], y=np.array([{}] * 12)))


def test_nan_is_rejected_with_its_sample_index(tmp_path):
    x = np.ones((12, 5))
    x[7, 2] = np.nan
    with pytest.raises(FastconvError, match="sample 7"):
        load_data(write_npz(tmp_path, x=x, y=make_random_images()[1]))


def test_channels_last_arrays_are_transposed(tmp_path):
    x, y = make_random_images(shape=(8, 9, 3))
    expected = x.transpose(0, 3, 1, 2)
    assert np.array_equal(load_data(write_npz(tmp_path, x=x, y=y), hold_out=False).train.x, expected)
    flat = write_npz(tmp_path, x=x.reshape(12, -1), y=y)
    assert np.array_equal(load_data(flat, shape="8x9x3", hold_out=False).train.x, expected)
    steps = write_npz(tmp_path, x=x[:, 0], y=y)
    assert "grey" in load_data(steps).notes[0]
    assert np.array_equal(load_data(steps, shape=(3, 9), hold_out=False).train.x, x[:, 0].swapaxes(1, 2))


@pytest.mark.parametrize(
    "y, task, expected",
    [
        (np.arange(12)[:, None] % 3, "multiclass", np.arange(12) % 3),
        (np.eye(3)[np.arange(12) % 3], "multiclass", np.arange(12) % 3),
        (np.array([b"a", b"b"] * 6), "multiclass", ["a", "b"] * 6),
        (np.arange(12) / 4, "regression", np.arange(12) / 4),
        (np.tri(12, 3), "multilabel", np.tri(12, 3)),
    ],
)
def test_task_is_inferred_from_labels(tmp_path, y, task, expected):
    data = load_data(write_npz(tmp_path, x=make_random_images()[0], y=y), hold_out=False)
    assert data.task == task and np.array_equal(data.train.y, expected)


def test_many_distinct_integer_labels_require_a_task(tmp_path):
    path = write_npz(tmp_path, x=make_random_images(40)[0], y=np.arange(40) ** 2)
    with pytest.raises(FastconvError, match="--task"):
        load_data(path)
    assert load_data(path, task="regression").train.y.dtype == np.float32


def test_npy_is_memory_mapped_and_split_on_disk_if_large(tmp_path, monkeypatch):
    x, y = make_random_images(50)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", y)
    assert isinstance(load_data(tmp_path / "x.npy", hold_out=False).train.x, np.memmap)
    in_memory = load_data(tmp_path)
    monkeypatch.setenv("FASTCONV_DATA_DIR", str(tmp_path / ".cache"))
    monkeypatch.setattr(dataset, "MAX_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(dataset, "get_memory_limit", lambda: 0)
    on_disk = load_data(tmp_path)
    assert isinstance(on_disk.train.x, np.memmap) and np.array_equal(on_disk.train.x, in_memory.train.x)


def test_cifar_batches_are_read_from_directory_and_archive(tmp_path):
    x, y = make_random_images(shape=(3, 32, 32))
    records = np.column_stack([y, x.reshape(12, -1)])
    directory = tmp_path / "cifar-10-batches-bin"
    directory.mkdir()
    for name, rows in ("data_batch_1", records[:4]), ("data_batch_2", records[4:9]), ("test_batch", records[9:]):
        rows.tofile(directory / f"{name}.bin")
    (directory / "batches.meta.txt").write_text("cat\ndog\nfrog\n\n")
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        archive.add(directory, directory.name)
    for source in directory, tmp_path / "cifar.tar.gz":
        data = load_data(source)
        assert np.array_equal(data.train.x, x[:9]) and list(data.test.y) == ["frog"] * 3
    (directory / "test_batch.bin").write_bytes(b"\0" * 100)
    with pytest.raises(FastconvError, match="test_batch.bin.*truncated"):
        load_data(directory)


def test_read_inputs_gives_identical_samples_for_every_format(tmp_path):
    x, y = make_random_images()
    np.save(tmp_path / "all.npy", x)
    np.save(tmp_path / "one.npy", x[0])
    tables = write_pixel_csv(tmp_path / "a.csv", x, y), write_pixel_csv(tmp_path / "b.csv", x)
    paths = [write_class_directories(tmp_path / "png", x, y), *tables, tmp_path / "all.npy", tmp_path / "one.npy"]
    for source in paths[:2]:
        format = SampleFormat.from_dict(load_data(source).format.to_dict())
        split = read_inputs(paths, format)
        assert np.array_equal(split.x[:, 0], np.concatenate([x, x, x, x, x[:1]]))
        assert split.names[0].endswith("000000.png") and split.names[13].endswith("a.csv:2")


@pytest.mark.parametrize("prefix", ["kmnist", "k49"])
def test_npz_files_of_one_array_pair_by_name(tmp_path, prefix):
    x, y = make_random_images()
    for split, rows in ("train", slice(9)), ("test", slice(9, None)):
        np.savez_compressed(tmp_path / f"{prefix}-{split}-imgs.npz", x[rows])
        np.savez_compressed(tmp_path / f"{prefix}-{split}-labels.npz", y[rows])
    data = load_data(tmp_path)
    assert np.array_equal(data.test.x[:, 0], x[9:]) and np.array_equal(data.test.y, y[9:])
    assert np.array_equal(load_data(tmp_path / f"{prefix}-train-imgs.npz", hold_out=False).train.y, y[:9])


def test_class_is_the_first_column_of_a_qmnist_label_matrix(tmp_path):
    x, y = make_random_images()
    matrix = np.column_stack([y, np.random.default_rng(0).integers(0, 4000, (12, 7))]).astype(np.int32)
    write_idx(tmp_path / "qmnist/qmnist-train-images-idx3-ubyte.gz", x)
    write_idx(tmp_path / "qmnist/qmnist-train-labels-idx2-int.gz", matrix)
    data = load_data(tmp_path / "qmnist", hold_out=False)
    assert data.task == "multiclass" and np.array_equal(data.train.y, y)
    path = write_npz(tmp_path, x=x, y=matrix)
    with pytest.raises(FastconvError, match="--label-column 1, or --task regression"):
        load_data(path)
    data = load_data(path, label_column=1, hold_out=False)
    assert np.array_equal(load_data(path, format=data.format, hold_out=False).train.y, y)


@pytest.mark.parametrize(
    "name, expected",
    [
        *((name, "train") for name in ["trainset", "TrainData", "seg_train", "xtrain", "train2017", "myTrainImages"]),
        *((name, "test") for name in ["testset", "TESTSET", "PublicTest", "t10k-images", "Trainer_TEST.tsv"]),
        *((name, "validation") for name in ["valset", "ValidationData"]),
        *((name, None) for name in ["contest", "latest", "trainer", "Contest", "valley", "devices", "testament"]),
    ],
)
def test_split_is_matched_from_name(name, expected):
    assert match_split(name) == expected


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_members_keep_their_values_and_their_crc_is_checked(tmp_path, save):
    values = np.random.default_rng(0).normal(size=(40, 3, 5))
    members = {"c": values, "f": np.asfortranarray(values), "big": values.astype(">f4"), "text": np.array(["a", "é"])}
    members |= {"scalar": np.array(3), "empty": np.zeros((0, 2))}
    save(tmp_path / "a.npz", **members)
    for name, load_array in make_npz_loaders(tmp_path / "a.npz").items():
        np.testing.assert_array_equal(load_array(), members[name], strict=True)
    content = bytearray((tmp_path / "a.npz").read_bytes())
    content[1000] ^= 1
    (tmp_path / "a.npz").write_bytes(content)
    with pytest.raises(FastconvError, match="cannot read"):
        make_npz_loaders(tmp_path / "a.npz")["c"]()
