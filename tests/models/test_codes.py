import numpy as np
import pytest

import fastconv as fc


def compute_min_hamming_distance(codes):
    codes = codes.reshape(len(codes), -1)
    assert set(np.unique(codes)) == {-1, 1}
    distances = (codes.shape[1] - codes @ codes.T) / 2
    return distances[np.triu_indices(len(codes), 1)].min()


def get_lenet5_centres(classes):
    return fc.models.lenet5(classes=classes).state_dict()["output.centres"]


def test_printable_characters_have_distinct_bitmaps():
    codes = fc.models.character_codes(map(chr, range(32, 127)))
    assert codes.shape == (95, 12, 7)
    assert (codes[0] == -1).all()
    assert compute_min_hamming_distance(codes) >= 2
    assert compute_min_hamming_distance(fc.models.character_codes()) >= 16
    with pytest.raises(fc.FastconvError, match="'é'"):
        fc.models.character_codes("café")


def test_lenet5_uses_bitmaps_for_characters_and_error_correcting_codes_otherwise():
    np.testing.assert_array_equal(get_lenet5_centres(["A", 7, " "]), fc.models.character_codes("A7 ").reshape(3, 84))
    assert compute_min_hamming_distance(get_lenet5_centres(["cat", "dog", "eel"])) == 56


@pytest.mark.parametrize("count, min_distance", [(2, 84), (10, 44), (40, 40), (100, 38), (1000, 32)])
def test_error_correcting_codes_have_larger_distance_than_random_codes(count, min_distance):
    codes = fc.models.error_correcting_codes(count)
    assert codes.shape == (count, 84)
    assert compute_min_hamming_distance(codes) >= min_distance
    assert compute_min_hamming_distance(fc.models.random_codes(count)) < min_distance


def test_random_codes_are_distinct():
    assert compute_min_hamming_distance(fc.models.random_codes(16, 4)) == 1


@pytest.mark.parametrize("make_codes", [fc.models.random_codes, fc.models.error_correcting_codes])
def test_count_too_large_for_length_is_rejected(make_codes):
    with pytest.raises(fc.FastconvError, match="count must be at most 16 .* length 4, not 17"):
        make_codes(17, 4)
