import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fastconv as fc
from fastconv.models.selection import PixelScaleWarning
from fastconv.models.weight_files import fetch_weights
from tests.models.weights import SMALL, write_random_weights

SHAPE = (3, 32, 32)
# As timm publishes them.
PARAMETER_COUNTS = {
    "resnet18": 11_689_512,
    "resnet34": 21_797_672,
    "resnet50": 25_557_032,
    "mobilenet-v2": 3_504_872,
    "mobilenet-v3-small": 2_542_856,
    "mobilenet-v3-large": 5_483_032,
    "efficientnet-b0": 5_288_548,
}


@pytest.fixture(scope="module")
def weights_path(tmp_path_factory):
    return write_random_weights(tmp_path_factory.mktemp("weights") / "model.safetensors")


@pytest.fixture(scope="module")
def comparison():
    pytest.importorskip("timm")
    from bench import pretrained

    return pretrained


def make_pixels(sample_count, shape=SHAPE):
    return np.random.default_rng(0).integers(0, 256, (sample_count, *shape), np.uint8)


def test_names_and_parameter_counts():
    assert list(fc.models.BACKBONES) == list(PARAMETER_COUNTS)
    for name, expected in PARAMETER_COUNTS.items():
        model = getattr(fc.models, name.replace("-", "_"))(pretrained=False)
        assert (model.notes, model.input_shape, model.count_parameters()) == ({"preset": name}, (3, 224, 224), expected)


@pytest.mark.parametrize("name", fc.models.BACKBONES)
def test_keys_and_shapes_are_timms(comparison, name):
    backbone = fc.models.BACKBONES[name]
    with comparison.torch.device("meta"):
        expected = comparison.create_reference(backbone, in_chans=2, num_classes=7).state_dict()
    parameters = backbone((2, 1, 5), 7, pretrained=False).graph.parameters
    assert {key: value.shape for key, value in parameters.items()} == {
        key: tuple(value.shape) for key, value in expected.items()
    }


@pytest.mark.parametrize("name", ["resnet18", "mobilenet-v2", "efficientnet-b0"])
def test_local_file_gives_timms_outputs(comparison, name, tmp_path):
    backbone = fc.models.BACKBONES[name]
    x = make_pixels(8, (3, 45, 70))
    reference = comparison.create_random_reference(backbone, x, num_classes=5)
    comparison.save_file(reference.state_dict(), tmp_path / "model.safetensors")
    model = backbone(x.shape[1:], 5, pretrained=tmp_path)
    assert comparison.compare_outputs(model, reference, x)[0] < 1e-4
    reference.load_state_dict({key: comparison.torch.tensor(value) for key, value in model.state_dict().items()})


def test_downloaded_weights_give_timms_outputs(comparison):
    try:
        fetch_weights(SMALL.repository)
    except fc.FastconvError as error:
        pytest.skip(str(error))
    x = make_pixels(4, (3, 8, 8)).repeat(12, 2).repeat(12, 3)
    model = SMALL(x.shape[1:])
    difference, agreement = comparison.compare_outputs(model, comparison.create_reference(SMALL, pretrained=True), x)
    assert difference < 1e-4 and agreement == 1 and model.notes["pretrained"] == SMALL.repository


@pytest.mark.parametrize("channel_count", [1, 2, 5])
def test_stem_is_adapted_as_in_timm(comparison, weights_path, channel_count):
    original = comparison.torch.tensor(load_file(weights_path)["conv_stem.weight"])
    model = SMALL((channel_count, 32, 32), pretrained=weights_path)
    expected = comparison.timm.models.adapt_input_conv(channel_count, original)
    np.testing.assert_allclose(model.state_dict()["conv_stem.weight"], expected, atol=1e-6)
    assert len(model.preprocessing.scale) == channel_count


def test_head_is_new_only_for_other_classes(weights_path):
    stored = load_file(weights_path)
    assert all(np.array_equal(value, stored[key]) for key, value in SMALL(pretrained=weights_path).state_dict().items())
    model = SMALL(SHAPE, ["a", "b"], 3, weights_path)
    weights = model.state_dict()
    initial = SMALL(SHAPE, 2, 3, pretrained=False).state_dict()
    assert np.array_equal(weights["classifier.weight"], initial["classifier.weight"]) and model.classes == ["a", "b"]
    assert np.array_equal(weights["conv_head.weight"], stored["conv_head.weight"])


def test_backbone_learns_from_scratch():
    y = np.arange(64) % 2
    x = make_pixels(64) // 2
    x[y == 1, 0] += 127
    model = fc.models.for_data("mobilenet_v3_small", x, y, pretrained=False)[1]
    model.fit(x, y, epochs=15)
    assert model.evaluate(x, y)["accuracy"] > 0.95


@pytest.mark.parametrize("freeze", [False, True])
def test_fit_keeps_pretrained_normalisation(weights_path, freeze):
    model = SMALL(SHAPE, pretrained=weights_path).with_head(2, freeze=freeze, seed=0)
    with pytest.raises(fc.FastconvError, match="multiply x by 255"):
        model.fit(make_pixels(8) / 255, np.arange(8) % 2)
    assert model.preprocessing == SMALL(SHAPE, pretrained=False).preprocessing


def test_sdlm_keeps_pretrained_weights(weights_path):
    model = SMALL(SHAPE, 2, pretrained=weights_path)
    with pytest.raises(fc.FastconvError, match="SDLM"):
        model.fit(make_pixels(8), np.arange(8) % 2, optimizer="sdlm")
    assert np.array_equal(model.state_dict()["conv_stem.weight"], load_file(weights_path)["conv_stem.weight"])


def test_for_data_keeps_pretrained_normalisation(weights_path):
    x = make_pixels(8)
    y = np.arange(8) % 2
    expected = (x / 255 - np.reshape([0.485, 0.456, 0.406], (3, 1, 1))) / np.reshape([0.229, 0.224, 0.225], (3, 1, 1))
    for samples, labels in (x, y), (x / 255, y), (x.astype(np.float32), np.linspace(0, 1, 8)):
        model = fc.models.for_data(SMALL.name, samples, labels, pretrained=weights_path)[1]
        np.testing.assert_allclose(model.activations(samples, model.input), expected, atol=1e-5)
        assert model.notes == {"preset": SMALL.name, "pretrained": weights_path.name}
    with pytest.warns(PixelScaleWarning, match="neither 0..255 nor 0..1"):
        model = fc.models.for_data(SMALL.name, x * 257.0, y, pretrained=weights_path)[1]
    assert model.activations(x * 257.0, model.input).std() == pytest.approx(1, abs=1e-3)


def test_invalid_weights_are_rejected(weights_path, tmp_path):
    weights = load_file(weights_path)
    save_file(weights | {"extra.weight": np.zeros(1)}, tmp_path / "extra.safetensors")
    save_file(weights | {"bn1.bias": np.full(16, np.nan)}, tmp_path / "nan.safetensors")
    (tmp_path / "truncated.safetensors").write_bytes(weights_path.read_bytes()[:100_000])
    fc.models.mlp().save(tmp_path / "saved.safetensors")
    messages = {
        "extra.safetensors": "'extra.weight' is unexpected",
        "nan.safetensors": "'bn1.bias' holds values that are not finite",
        "truncated.safetensors": "damaged or not a safetensors file",
        "saved.safetensors": "fc.load",
        "absent.safetensors": "there is no file",
        "weights.pth": "pickle.*safetensors.torch.save_file",
        "pytorch_model.bin": "pickle",
    }
    for name, message in messages.items():
        with pytest.raises(fc.FastconvError, match=message) as error:
            SMALL(pretrained=tmp_path / name)
        assert name in str(error.value)
    with pytest.raises(fc.FastconvError, match="timm's resnet18: it has those of mobilenet-v3-small"):
        fc.models.resnet18(pretrained=weights_path)
    with pytest.raises(fc.FastconvError, match="pretrained must be"):
        SMALL(pretrained=None)
    with pytest.raises(fc.FastconvError, match="needs one of resnet18"):
        fc.models.for_data("vgg", make_pixels(2), [0, 1], pretrained=True)


def test_flat_model_takes_image_arrays():
    x = make_pixels(4, (12, 12))
    model = fc.Sequential([fc.Dense(2)], (144,), seed=0, preprocessing=fc.Preprocessing(1 / 255))
    model.fit(x, [0, 1, 0, 1], epochs=1)
    assert np.array_equal(model(x), model(x.reshape(4, 144)))
