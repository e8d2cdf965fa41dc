import copy
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import fastconv as fc
from fastconv.graph import SpatialLocality
from tests.training.helpers import assert_weights_equal, make_blobs, make_images, make_mlp, make_stochastic_model


def test_building_and_saving_import_no_numba(tmp_path):
    code = "import sys, fastconv as fc; m = fc.models.lenet5(); m.summary(); m.save('m'); fc.load('m');"
    subprocess.run([sys.executable, "-c", code + "assert 'numba' not in sys.modules"], cwd=tmp_path, check=True)


def test_every_public_name_resolves():
    assert all(getattr(fc, name) is not None for name in fc.__all__)
    assert set(fc.graph.LAYERS) <= set(dir(fc))
    with pytest.raises(AttributeError, match="Conv3D"):
        fc.Conv3D  # noqa: B018


@pytest.mark.parametrize(
    "layers, count",
    [
        (lambda: [fc.Flatten(), fc.Dense(10**6, bias=False)], 10**12),
        (lambda: [fc.LocallyConnected2D(1, 10, padding="same", bias=False)], 10**8),
        (lambda: [fc.Conv2D(100, 10, stride=10, bias=False)], 10**4),
    ],
)
def test_summary_allocates_nothing(layers, count, capsys):
    tracemalloc.start()
    fc.Sequential(layers(), (1, 1000, 1000)).summary()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert f"{count:,}" in capsys.readouterr().out.splitlines()[-1]
    assert peak < 5e6


def test_summary_counts_shared_layer_once_and_escapes_names():
    source = fc.Input((4,))
    dense = fc.Dense(4, name="\x1b[2J")
    model = fc.Model(source, fc.Add()(source, dense(dense(source))))
    assert (model.count_parameters(), model.count_connections()) == (20, 40)
    assert "shared" in str(model) and "\x1b" not in str(model)


def test_shape_mismatch_names_layer_and_shapes():
    with pytest.raises(fc.ShapeError, match=r"layer 1: Conv2D does not fit input of shape \(2, 4, 4\)"):
        fc.Sequential([fc.Conv2D(2, 5), fc.Conv2D(2, 5)], (1, 8, 8))
    with pytest.raises(fc.FastconvError, match="layer 0 must be a layer"):
        fc.Sequential([fc.ReLU], (3,))


def test_outputs_are_independent_of_input_layout_and_dtype():
    x = np.random.default_rng(0).integers(0, 9, (5, 3, 6, 7), dtype=np.uint8)
    model = fc.Sequential([fc.Conv2D(2, 3)], (3, 6, 7), seed=0)
    for variant in x.transpose(0, 2, 3, 1).copy(), x.tolist(), x.astype(">f8"), x.astype(np.float16):
        np.testing.assert_allclose(model(variant), model(x), atol=1e-5)
    grey = fc.Sequential([fc.Conv2D(2, 3)], (1, 6, 7), seed=0)
    np.testing.assert_array_equal(grey(x[:, 0]), grey(x[:, :1]))
    assert model(x[:0]).shape == (0, 2, 4, 5)
    with pytest.raises(fc.ShapeError, match=r"takes \(N, 3, 6, 7\); for one sample"):
        model(x[0])
    with pytest.raises(fc.FastconvError, match="real numbers"):
        model(x * 1j)


def test_activations_accept_layer_index_or_name():
    x = make_blobs()[0]
    model = make_mlp()
    weights = model.state_dict()
    hidden = np.tanh(x @ weights["0.weight"].T + weights["0.bias"])
    for layer in 1, -2, "1", model.layers[1]:
        np.testing.assert_allclose(model.activations(x, layer), hidden, atol=1e-5)
    with pytest.raises(fc.FastconvError, match="no layer 'C9'"):
        model.activations(x, "C9")


def test_load_state_dict_is_atomic():
    model = make_mlp()
    before = model.state_dict()
    changed = {key: value + 1 for key, value in before.items()}
    for state, message in [
        ({**changed, "2.bias": np.zeros(4)}, r"'2.bias' has shape \(4,\)"),
        ({**changed, "2.bias": np.full(3, np.nan)}, "not finite"),
        ({**changed, "9.bias": 0}, "unexpected"),
    ]:
        with pytest.raises(fc.FastconvError, match=message):
            model.load_state_dict(state)
        np.testing.assert_array_equal(model.state_dict()["0.bias"], before["0.bias"])
    model.load_state_dict({"0.bias": changed["0.bias"]}, strict=False)
    np.testing.assert_array_equal(model.state_dict()["0.bias"], changed["0.bias"])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_is_equal_and_independent(duplicate):
    x, y = make_images()
    model = make_stochastic_model()
    model.fit(x, y, epochs=1)
    outputs = model(x)
    clone = duplicate(model)
    clone.fit(x, y, epochs=1)
    np.testing.assert_array_equal(model(x), outputs)
    model.fit(x, y, epochs=1)
    assert_weights_equal(model, clone)


def test_deep_model_pickles_without_recursion_error():
    model = fc.Sequential([fc.Tanh() for _ in range(1500)], (2,))
    assert len(pickle.loads(pickle.dumps(model)).layers) == len(copy.deepcopy(model).layers) == 1500


def test_fine_tuning_with_a_new_head(tmp_path):
    x, y = make_images()
    model = make_stochastic_model()
    model.fit(x, y, epochs=3)
    model.save(tmp_path / "m")
    tuned = fc.load(tmp_path / "m").with_head(2, freeze=True, seed=0)
    names = np.where(y == 0, "top", "other")
    tuned.fit(x, names, lr=0.02)
    assert tuned.evaluate(x, names)["accuracy"] > 0.95
    for key, value in model.state_dict().items():
        assert np.array_equal(tuned.state_dict()[key], value) != key.startswith("6."), key
    tuned.layers[0].trainable = True
    tuned.fit(x, names, epochs=1, lr=0.02)
    assert not np.array_equal(tuned.state_dict()["0.weight"], model.state_dict()["0.weight"])


def test_pixel_scale_mismatch_is_rejected():
    x, y = make_images()
    model = make_stochastic_model()
    model.fit(x, y, epochs=1)
    for call in model, model.predict, model.predict_proba, lambda x: model.evaluate(x, y), lambda x: model.fit(x, y):
        with pytest.raises(fc.FastconvError, match="multiply x by 255"):
            call(x / 255)
    with pytest.raises(fc.FastconvError, match="before standardising"):
        model.predict((x - x.mean()) / x.std())
    np.testing.assert_array_equal(model.predict(x.astype(np.float32)), model.predict(x))
    assert model(np.zeros((1, 1, 10, 10))).shape == (1, 3)


def test_untrained_preset_adopts_data_scale(digits):
    x = digits[0][:200]
    y = digits[1][:200]
    on_bytes = fc.models.lenet5()
    on_floats = fc.models.lenet5()
    on_bytes.fit(x, y, epochs=1)
    on_floats.fit(x / 255, y, epochs=1)
    np.testing.assert_allclose(on_floats(x / 255), on_bytes(x), rtol=1e-3)
    with pytest.raises(fc.FastconvError, match="divide x by 255"):
        on_floats.predict(x)


def test_preprocessing_change_takes_effect():
    x = make_blobs()[0]
    model = make_mlp()
    doubled = model(2 * x)
    model.preprocessing = fc.Preprocessing(scale=2.0)
    np.testing.assert_allclose(model(x), doubled, atol=1e-6)
    with pytest.raises(fc.ShapeError, match="one value or 5"):
        model.preprocessing = fc.Preprocessing(scale=(1.0, 2.0))


def test_lenet5_slides_over_a_wide_image(digits):
    model = fc.models.lenet5()
    strip = np.concatenate(digits[0][:3], axis=-1)[None]
    padded = np.pad(strip, [(0, 0), (0, 0), (2, 2), (2, 2)])
    windows = np.concatenate([padded[..., left : left + 32] for left in range(0, 57, 4)])
    for image in strip, padded:
        wide = model.slide_over(image.shape[1:])
        np.testing.assert_allclose(wide(image)[0, :, 0].T, model(windows), rtol=1e-5)
        np.testing.assert_array_equal(wide.predict(image)[0, 0], model.predict(windows))


@pytest.mark.parametrize("collapse", [lambda: [fc.Flatten(), fc.Dropout()], lambda: [fc.GlobalMaxPool1D()]])
def test_softmax_model_slides_over_long_series(collapse):
    layers = [fc.Conv1D(3, 3), fc.MaxPool1D(2), *collapse(), fc.Dense(5), fc.BatchNorm(), fc.Dense(4), fc.Softmax()]
    model = fc.Sequential(layers, (2, 10), seed=0)
    x = np.random.default_rng(0).normal(size=(1, 2, 20))
    windows = np.concatenate([x[..., left : left + 10] for left in range(0, 11, 2)])
    np.testing.assert_allclose(model.slide_over((2, 20))(x)[0].T, model(windows), atol=1e-5)


def test_slide_over_rejects_locally_connected_layer_and_smaller_input():
    with pytest.raises(fc.FastconvError, match="cannot convert LocallyConnected2D"):
        fc.Sequential([fc.LocallyConnected2D(2, 3)], (1, 5, 5)).slide_over((1, 9, 9))
    with pytest.raises(fc.ShapeError, match="at least as large"):
        make_stochastic_model().slide_over((1, 9, 20))


def test_slide_over_accepts_a_new_layer_only_if_it_declares_locality():
    class GroupNorm(fc.Layer):
        """Has the default locality."""

    class ChannelNorm(fc.Layer):
        spatial_locality = SpatialLocality.LOCAL

    class Gelu(fc.Layer):
        spatial_locality = SpatialLocality.ELEMENTWISE

    def slide_model(*layers):
        return fc.Sequential([fc.Conv2D(2, 3), *layers, fc.Dense(3)], (1, 5, 5)).slide_over((1, 5, 9))

    for layers in (ChannelNorm(), fc.Flatten()), (Gelu(), fc.Flatten()), (fc.Flatten(), Gelu()):
        assert slide_model(*layers).output_shape == (3, 1, 5)
    with pytest.raises(fc.FastconvError, match="cannot convert GroupNorm: .* the whole input"):
        slide_model(GroupNorm(), fc.Flatten())
    with pytest.raises(fc.FastconvError, match=r"cannot convert ChannelNorm: .* flattened from \(2, 3, 3\)"):
        slide_model(fc.Flatten(), ChannelNorm())


def test_with_head_reinitialises_a_new_layer_after_the_head():
    class Gain(fc.Layer):
        def declare(self, shape):
            return {"weight": fc.Parameter(shape[:1], lambda rng, shape: np.ones(shape))}

    model = make_mlp(3, Gain()).with_head(2)
    assert model.output_shape == model.state_dict()["3.weight"].shape == (2,)
    assert str(model).splitlines()[-2].split() == ["3", "Gain", "2", "2"]


def test_with_head_rejects_a_last_layer_that_it_cannot_resize():
    model = fc.Sequential([fc.Conv2D(4, 3), fc.LocallyConnected2D(10, 3), fc.Flatten()], (1, 5, 5))
    with pytest.raises(fc.FastconvError, match="outputs=2: .* by LocallyConnected2D"):
        model.with_head(2)


@pytest.mark.parametrize("by", ["gap", "distance"])
def test_rejection_matches_rejection_curve(digits, by):
    x, y = digits
    model = fc.models.lenet5()
    model.fit(x[::2], y[::2], epochs=3)
    x = x[1::2]
    y = y[1::2]
    curve = fc.rejection_curve(model, x, y, by)
    assert curve.rejected[0] == 0 and curve.error[0] == pytest.approx(1 - model.evaluate(x, y)["accuracy"])
    threshold, share = curve.at_error(curve.error[0] / 2)
    nearest = np.sort(model(x), axis=1)
    expected = nearest[:, 1] - nearest[:, 0] < threshold if by == "gap" else nearest[:, 0] > threshold
    labels = model.predict(x, **{f"reject_{by}": threshold})
    result = model.evaluate(x, y, **{f"reject_{by}": threshold})
    np.testing.assert_array_equal(labels.mask, expected)
    assert 0 < share < 0.6 and result["rejected"] == pytest.approx(share)
    assert result["accepted_accuracy"] == pytest.approx((labels == y).mean())
    assert 1 - result["accepted_accuracy"] <= curve.error[0] / 2 + 1e-9


def test_reject_distance_requires_rbf_output():
    with pytest.raises(fc.FastconvError, match="ends in an RBF"):
        make_mlp().predict(make_blobs()[0], reject_distance=1.0)


def test_scale_overflowing_float32_is_rejected():
    with pytest.raises(fc.FastconvError, match="scale is too large"):
        fc.Preprocessing(scale=(1.0, 1e300))
