import numpy as np
import pytest

from fastconv.data import load_data, read_inputs
from fastconv.errors import FastconvError
from tests.data.table_files import load_text, round_trip_format

HEADER = "# A comment: with a colon\n@problemName Demo\n@equalLength false\n@classLabel true Up Down\n@data\n"
SERIES = "1,2,3:4,5,6:Up\n7,8:9,10:Down\n"


def test_unequal_series_are_padded_with_their_last_values(tmp_path):
    data = load_text(tmp_path, HEADER + SERIES, "a.ts")
    assert data.train.x.tolist() == [[[1, 2, 3], [4, 5, 6]], [[7, 8, 8], [9, 10, 10]]]
    assert data.train.y.tolist() == ["Up", "Down"] and data.train.x.dtype == np.float32
    assert any("padded 1 series of a.ts to 3 steps" in note for note in data.notes)
    assert load_text(tmp_path, HEADER + SERIES, "a.ts", shape=(2, 5)).train.x.shape == (2, 2, 5)


def test_longer_series_is_rejected(tmp_path):
    format = round_trip_format(load_text(tmp_path, HEADER + SERIES, "a.ts"))
    (tmp_path / "new.ts").write_text("@classLabel false\n@data\n1,2,3,4:5,6,7,8\n")
    with pytest.raises(FastconvError, match="row 3: the series has 4 steps.*--shape 2,4"):
        read_inputs(tmp_path / "new.ts", format)


def test_target_labels_mean_regression(tmp_path):
    data = load_text(tmp_path, "@targetlabel true\n@data\n1,2:3\n4,5:6\n", "a.ts")
    assert data.task == "regression" and data.train.y.tolist() == [3, 6]


@pytest.mark.parametrize(
    "content, message",
    [
        (HEADER + SERIES.replace("8", "?"), r"row 7: '\?' marks a missing value"),
        (HEADER + SERIES.replace("8", "NaN"), "row 7: 'NaN'"),
        (HEADER + SERIES.replace(":9,10", ""), "row 7: the series has 1 channels, not 2"),
        (HEADER + SERIES.replace("Down", "Left"), "row 7.*'Left'"),
        ("@timeStamps true\n" + HEADER + SERIES, "time stamps"),
        (SERIES, "no @data line"),
        (HEADER, "no rows"),
    ],
)
def test_error_gives_the_location_or_the_cause(tmp_path, content, message):
    with pytest.raises(FastconvError, match=message):
        load_text(tmp_path, content, "a.ts")


@pytest.mark.parametrize(
    "name, shape, class_count", [("BasicMotions", (40, 6, 100), 4), ("JapaneseVowels", (270, 12, 29), 9)]
)
def test_uea_data_sets_are_read(test_data_directory, name, shape, class_count):
    data = load_data(test_data_directory / "ucr" / name)
    assert data.train.x.shape == shape and len(np.unique(data.test.y)) == class_count
    last_line = (test_data_directory / "ucr" / name / f"{name}_TEST.ts").read_text().splitlines()[-1]
    expected = np.array([channel.split(",") for channel in last_line.split(":")[:-1]], np.float32)
    assert np.array_equal(data.test.x[-1, :, : expected.shape[1]], expected)
