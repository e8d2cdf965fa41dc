"""Samples and targets whose scale, polarity, order or kind could be misread."""

import numpy as np
import pytest

import fastconv as fc
from tests.training.helpers import make_blobs, make_mlp

SCALES = {
    "bytes": lambda x: x,
    "unit": lambda x: x / 255,
    "standardised": lambda x: (x / 255 - 0.13) / 0.31,
    "symmetric": lambda x: x / 127.5 - 1,
    "16-bit": lambda x: x.astype(np.uint16) * 257,
}


def make_digit_model(shape=(1, 28, 28)):
    return fc.Sequential([fc.Flatten(), fc.BatchNorm(), fc.Dense(10)], shape, seed=0)


@pytest.mark.parametrize("trained", SCALES)
def test_every_other_pixel_scale_is_rejected(digits, trained):
    x, y = digits
    model = make_digit_model()
    model.fit(SCALES[trained](x), y, epochs=1)
    for name, convert in SCALES.items():
        is_close = (trained, name) == ("symmetric", "standardised")  # one sample does not tell these apart
        for samples in convert(x[: 8 if is_close else 1]), convert(x[:100]):
            if name == trained:
                assert len(model.predict(samples)) == len(model(samples)) == len(samples)
                continue
            for call in model, model.predict, lambda samples: model.fit(samples, y[: len(samples)]):
                with pytest.raises(fc.FastconvError, match="but the model expects"):
                    call(samples)


def test_flat_pixels_on_another_scale_are_rejected(digits):
    x = digits[0].reshape(-1, 784)
    model = make_digit_model((784,))
    model.fit(x / 255, digits[1], epochs=1)
    with pytest.raises(fc.FastconvError, match="divide x by 255"):
        model.predict(x)
    with pytest.raises(fc.FastconvError, match="twice"):
        model.predict(x / 255 / 255)
    with pytest.raises(fc.FastconvError, match="pass 1 - x"):
        model.predict(1 - x / 255)


def test_12_bit_pixels_are_rejected_and_outliers_pass(digits):
    x = digits[0].astype(np.uint16)
    model = fc.models.for_data("mlp", x * 257, digits[1])[1]
    with pytest.raises(fc.FastconvError, match="fewer bits"):
        model.predict(x * 16)
    model = fc.models.for_data("mlp", x * 16, digits[1])[1]
    with pytest.raises(fc.FastconvError, match="more bits"):
        model.predict(x * 257)
    x *= 16
    x[0, 0, 5, 5] = 65535
    assert len(model.predict(x)) == len(x)


def test_noisy_pixels_keep_their_scale(digits):
    x, y = digits
    model = make_digit_model()
    model.fit(x / 255, y, epochs=1)
    assert len(model.predict(x / 255 + np.random.default_rng(0).normal(0, 0.3, x.shape))) == len(x)


@pytest.mark.parametrize("background", ["dark", "light"])
def test_opposite_polarity_is_rejected_until_trained_on(digits, background):
    x, y = digits
    x = x if background == "dark" else 255 - x
    model = make_digit_model()
    model.fit(x, y, epochs=1)
    assert model.preprocessing.background == background
    for samples in 255 - x, 255 - x[:1]:
        with pytest.raises(fc.FastconvError, match="pass 255 - x"):
            model.predict(samples)
    model.fit(np.concatenate([x, 255 - x[:1]]), np.append(y, y[0]), epochs=1)
    assert len(model.predict(255 - x)) == len(x)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
@pytest.mark.parametrize("shape", [(2,), (2, 9)])
def test_large_offset_gives_the_outputs_of_centred_data(dtype, shape):
    x = np.random.default_rng(0).integers(0, 60, (200, *shape))
    y = x.reshape(200, -1)[:, 0] > 30
    shifted = (x + np.reshape([1_700_000_000, 0], (2,) + (1,) * (len(shape) - 1))).astype(dtype)
    outputs = []
    for samples in x, shifted:
        model = fc.models.for_data("mlp", samples, y)[1]
        model.fit(samples, y, epochs=2)
        outputs.append(model(samples))
    np.testing.assert_allclose(*outputs, atol=1e-3)


def test_large_target_offset_is_kept(tmp_path):
    x = make_blobs(500)[0]
    y = 1.7e9 + 10 * x[:, 0].astype(np.float64)
    model = fc.models.for_data(None, x, y)[1]
    model.fit(x, y)
    model.save(tmp_path / "m")
    model = fc.load(tmp_path / "m")
    rmse = np.sqrt(np.mean((model.predict(x) - y) ** 2))
    assert rmse < 1 and model.evaluate(x, y)["rmse"] == pytest.approx(rmse, rel=1e-3)


def test_dataframe_columns_match_by_name(tmp_path):
    pandas = pytest.importorskip("pandas")
    x = pandas.DataFrame(make_blobs()[0], columns=list("abcde"))
    y = x[["a", "b"]] * 2
    model = make_mlp(2)
    history = model.fit(x, y, epochs=1, validation_data=(x[list("edcba")], y[["b", "a"]]))
    model.save(tmp_path / "m")
    model = fc.load(tmp_path / "m")
    reordered = x[list("badce")].rename(columns=str.upper).assign(name="text")
    np.testing.assert_array_equal(model.predict(reordered), model.predict(x.to_numpy()))
    assert model.evaluate(reordered, y[["b", "a"]])["loss"] == history["val_loss"][0]
    with pytest.raises(fc.FastconvError, match="no columns named 'c'"):
        model.predict(x.rename(columns={"c": "z"}))


def test_numbered_dataframe_columns_match_by_number():
    pandas = pytest.importorskip("pandas")
    x, y = make_blobs()
    model = make_mlp()
    model.fit(pandas.DataFrame(x), y, epochs=1)
    np.testing.assert_array_equal(model(pandas.DataFrame(x)[[4, 3, 2, 1, 0]]), model(x))


def test_evaluation_labels_never_order_the_classes():
    x, y = make_blobs()
    model = make_mlp()
    for labels in y + 1, np.array(["a", "b", "c"])[y]:
        for call in model.evaluate, lambda x, y: fc.rejection_curve(model, x, y):
            with pytest.raises(fc.FastconvError, match="set model.classes"):
                call(x, labels)
    model.fit(x[y != 1], labels[y != 1], epochs=1, validation_data=(x, labels))
    assert model.classes == ["a", "c", "b"]


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("tail", [[], [fc.Sigmoid]])
def test_soft_binary_targets_are_predicted_as_values(outputs, tail):
    x = make_blobs()[0]
    y = np.squeeze(1 / (1 + np.exp(1 - x[:, :outputs])))
    model = make_mlp(outputs, *(layer() for layer in tail))
    model.fit(x, y, loss="binary_cross_entropy", epochs=40, lr=0.03)
    error = np.abs(model.predict(x) - y).mean()
    assert error < 0.02 and model.evaluate(x, y)["mae"] == pytest.approx(error, rel=1e-4)


def test_later_targets_cannot_contradict_an_inferred_task(tmp_path):
    x = make_blobs()[0]
    model = make_mlp(1)
    model.train_on_batch(x[:1], [0.0])
    model.save(tmp_path / "m")
    model = fc.load(tmp_path / "m")
    with pytest.raises(fc.FastconvError, match='set model.task to "regression"'):
        model.train_on_batch(x[:1], [0.4])
    model.task = "binary"
    assert model.train_on_batch(x[:1], [0.4])["loss"] > 0


@pytest.mark.parametrize("shape", [(32, 32, 3), (28, 28, 1), (128, 3)])
def test_channels_last_input_shape_is_rejected(shape, tmp_path):
    def build_model(**settings):
        return fc.Sequential([(fc.Conv2D if len(shape) == 3 else fc.Conv1D)(4, 3, padding="same")], shape, **settings)

    preset = fc.models.vgg if len(shape) == 3 else fc.models.tdnn
    for call in build_model, lambda: preset(shape):
        with pytest.raises(fc.ShapeError, match=rf"give \({shape[-1]}, {shape[0]}"):
            call()
    build_model(channels_first=True).save(tmp_path / "m")
    assert fc.load(tmp_path / "m").input_shape == shape


def test_for_data_reads_channels_last_images():
    x = np.random.default_rng(0).integers(0, 256, (20, 16, 16, 3), np.uint8)
    assert fc.models.for_data(None, x, np.arange(20) % 2)[1].input_shape == (3, 16, 16)


def test_for_data_rejects_ambiguous_integer_targets():
    x = make_blobs(1000)[0]
    with pytest.raises(fc.FastconvError, match="classes or amounts"):
        fc.models.for_data(None, x, (1e5 * x[:, 0]).round())


def test_new_head_replaces_the_trained_regression_layer():
    x = make_blobs()[0]
    model = fc.models.for_data(None, x, x[:, 0])[1].with_head(3, freeze=True)
    assert (model.output.inputs[0].shape, model.output_shape) == ((100,), (3,))


@pytest.mark.parametrize("class_weight", [[1.0, 5.0, 0.2], [0.0, 1.0, 3.0]])
def test_class_weights_with_label_smoothing_match_pytorch(class_weight):
    torch = pytest.importorskip("torch")
    x, y = make_blobs()
    model = fc.Sequential([fc.Dense(3)], (5,), seed=0)
    weight, bias = (torch.tensor(value, requires_grad=True) for value in model.state_dict().values())
    logits = torch.tensor(x) @ weight.T + bias
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(y), torch.tensor(class_weight), label_smoothing=0.2)
    loss.backward()
    settings = dict(epochs=1, batch_size=len(x), optimizer=fc.SGD(1.0), class_weight=class_weight)
    history = model.fit(x, y, loss=fc.Loss("cross_entropy", label_smoothing=0.2), **settings)
    assert history["loss"][0] == pytest.approx(loss.item(), rel=1e-5)
    np.testing.assert_allclose(model.state_dict()["0.weight"], (weight - weight.grad).detach(), atol=1e-5)


def test_balanced_preset_still_predicts_the_majority_class():
    y = (np.arange(600) % 40 == 0).astype(int)
    x = np.random.default_rng(0).normal(size=(600, 1, 16)) + 3 * y[:, None, None]
    model = fc.models.tdnn((1, 16), 2)
    model.fit(x, y, class_weight="balanced", epochs=10)
    assert model.evaluate(x, y)["accuracy"] > 0.97
