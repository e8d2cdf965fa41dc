import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastconv as fc
from fastconv.data import SampleRecord, Split
from fastconv.data.hashing import hash_samples
from fastconv.data.normalisation import fit_preprocessing
from fastconv.data.splitting.held_out import count_duplicates
from fastconv.data.splitting.stratified import split_test, split_validation
from fastconv.errors import FastconvError


def make_hashes(count):
    return hash_samples(np.arange(count)[:, None])


@given(st.lists(st.integers(2, 40), min_size=1, max_size=8), st.floats(0.05, 0.5))
def test_split_is_stratified(sizes, fraction):
    y = np.repeat(np.arange(len(sizes)), sizes)
    kept, held = split_validation(make_hashes(len(y)), y, fraction, SampleRecord())
    assert sorted([*kept, *held]) == list(range(len(y))) and len(held)
    assert np.abs(np.bincount(y[held], minlength=len(sizes)) - np.array(sizes) * fraction).max() <= 1
    assert set(y[kept]) == set(y)


@given(st.lists(st.tuples(st.integers(0, 25), st.integers(0, 2)), max_size=120), st.integers(0, 9))
def test_split_depends_on_content_alone(samples, seed):
    values, y = np.array([(0, 0), (1, 0), (2, 0), *samples]).T
    hashes = hash_samples(values[:, None])
    kept, held = split_test(hashes, y, seed, SampleRecord())
    assert len(held) and not set(values[kept]) & set(values[held])
    order = np.random.default_rng(seed).permutation(len(y))
    assert sorted(order[split_test(hashes[order], y[order], seed, SampleRecord())[1]]) == held.tolist()
    record = SampleRecord.from_dict(SampleRecord(seed).add_split(hashes[kept]).serialized)
    assert split_test(hashes, y, seed + 1, record)[1].tolist() == held.tolist()


def test_seed_determines_the_test_split():
    test_indices = [split_test(make_hashes(100), None, seed, SampleRecord())[1].tolist() for seed in (0, 0, 1)]
    assert test_indices[0] == test_indices[1] != test_indices[2]


def test_grown_and_relabelled_data_holds_out_only_unseen_samples():
    hashes = make_hashes(500)
    kept, _ = split_test(hashes[:300], np.arange(300) % 2, 0, SampleRecord())
    _, held = split_test(hashes, np.arange(500) % 7, 1, SampleRecord(0).add_split(hashes[kept]))
    assert len(held) == 100 and not set(held) & set(kept)


def test_set_too_large_to_list_keeps_its_split(monkeypatch):
    monkeypatch.setattr("fastconv.data.splitting.record.MAX_HASH_COUNT", 100)
    hashes = make_hashes(1000)
    kept, held = split_test(hashes, None, 3, SampleRecord())
    record = SampleRecord(3).add_split(hashes[kept])
    assert (len(record.trained), len(record.probes)) == (0, 64)
    assert split_test(hashes, None, 4, record)[1].tolist() == held.tolist()


@pytest.mark.parametrize("values", [[1, 2, 3], [1, 1, 2, 2, 3, 3]])
def test_classes_of_one_distinct_sample_cannot_be_split(values):
    with pytest.raises(FastconvError, match="only one sample"):
        split_test(hash_samples(np.array(values)[:, None]), values, 0, SampleRecord())


def test_hash_ignores_dtype_and_layout():
    x = np.random.default_rng(0).integers(0, 256, (6, 3, 4, 5))
    mixed = x + np.array([0, 0.5, 0.1, 0, -300, 1e9]).reshape(-1, 1, 1, 1)
    expected = hash_samples(x.astype(np.uint8)).tolist()
    for variant in x, x.astype(np.float32), x.astype(">f8"), np.asfortranarray(x.astype(np.uint16)):
        assert hash_samples(variant).tolist() == expected
    assert hash_samples(mixed).tolist() == [hash_samples(sample[None])[0] for sample in mixed]
    assert hash_samples(mixed[1:2].astype(np.float32)) == hash_samples(mixed[1:2])
    assert len(set(hash_samples(1.7e9 + np.arange(50.0)[:, None]))) == 50
    assert hash_samples(np.array([[-0.0, 0.5]])) == hash_samples(np.array([[0.0, 0.5]]))


def test_hash_is_xxh3_of_the_narrowest_dtype():
    from xxhash import xxh3_64_intdigest

    assert hash_samples(np.array([[1.0, 2.0]]))[0] == xxh3_64_intdigest(b"\x01\x02") >> 16


def test_duplicates_in_an_explicit_split_are_counted(tmp_path):
    x = np.random.default_rng(0).normal(size=(50, 4))
    np.savez(tmp_path / "a.npz", x_train=x[:40], y_train=np.arange(40) % 2, x_test=x[33:], y_test=np.arange(17) % 2)
    assert any("7 of the 17 test samples are duplicates" in note for note in fc.load_data(tmp_path / "a.npz").notes)


@pytest.mark.parametrize("shape", [(50, 3), (50, 3, 7), (50, 3, 4, 5)])
def test_each_channel_is_standardised(shape):
    channel_shape = (3,) + (1,) * (len(shape) - 2)
    x = np.random.default_rng(0).normal(size=shape) * np.reshape([1, 100, 0], channel_shape) + 1000
    preprocessing = fit_preprocessing(x)
    scale = np.reshape(preprocessing.scale, channel_shape)
    offset = np.reshape(preprocessing.offset, channel_shape)
    normalised = np.moveaxis(x * scale + offset, 1, 0).reshape(3, -1)
    assert np.allclose(normalised.mean(axis=1), 0, atol=1e-9) and np.allclose(normalised.std(axis=1), [1, 1, 0])
    assert preprocessing.raw_range == (x.min(), x.max())


@pytest.mark.parametrize("shape", [(3,), (50,), (2, 40), (3, 6, 5)])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_duplicate_count_equals_a_direct_comparison(shape, dtype):
    rng = np.random.default_rng(0)
    training = (rng.random((300, *shape)) < 0.02).astype(np.uint8)  # sparse, so that many agree in a few values
    test = np.concatenate([training[:7], rng.random((60, *shape)) < 0.02]).astype(dtype)
    expected = sum(any(np.array_equal(sample, other) for other in training) for sample in test)
    assert count_duplicates(Split(test), Split(training)) == expected >= 7
    assert count_duplicates(Split(test + 2), Split(training)) == 0
