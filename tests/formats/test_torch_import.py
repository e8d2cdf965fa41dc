"""from_torch and copy_to, against PyTorch itself."""

import copy
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest

import fastconv as fc
from fastconv.errors import FastconvError, ShapeError

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402

from tests.formats.torch_modules import (  # noqa: E402
    IMAGE,
    MODULES,
    ReverseGradient,
    Wrapped,
    after_convolution,
    attend_spatially,
    make_parameter,
)

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


def compute_outputs(module, x):
    with torch.no_grad():
        return copy.deepcopy(module).eval()(x).numpy()


def check_module(module, shape):
    """The outputs, the keys, and the module after one step of SGD that is copied back."""
    model = fc.from_torch(module, shape)
    x = torch.randn(6, *shape)
    expected = compute_outputs(module, x)
    np.testing.assert_allclose(model(x.numpy()).reshape(expected.shape), expected, atol=2e-5, rtol=1e-5)
    assert model.state_dict().keys() == module.state_dict().keys()

    reference = copy.deepcopy(module)
    targets = torch.randn(expected.shape)
    F.mse_loss(reference(x), targets).backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    model.train_on_batch(x.numpy(), targets.reshape(6, *model.output_shape).numpy(), optimizer=fc.SGD(0.1), loss="mse")
    model.copy_to(module)
    torch.testing.assert_close(module.state_dict(), reference.state_dict(), atol=1e-5, rtol=1e-5)
    return model


def get_layer_names(model):
    return [type(node.layer).__name__ for node in model.graph.nodes[1:]]


@pytest.mark.parametrize("name", MODULES)
def test_outputs_and_training_step_match(name):
    check_module(*MODULES[name]())


def test_single_output_may_be_squeezed():
    assert check_module(Wrapped(lambda self, x: self.head(x).squeeze(), head=nn.Linear(3, 1)), (3,)).output_shape == (
        1,
    )


def test_bare_layer_keeps_its_keys_through_every_format(model_path, onnx_path):
    model = check_module(nn.Linear(3, 2), (3,))
    model.save(model_path)
    model.export(onnx_path)
    for loaded in fc.load(model_path), fc.load(onnx_path):
        np.testing.assert_equal(loaded.state_dict(), model.state_dict())


def test_shared_modules_and_tied_parameters_stay_shared(model_path):
    block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh())
    encoder = nn.Conv2d(4, 3, 2, 2)
    decoder = nn.ConvTranspose2d(3, 4, 2, 2)
    decoder.weight = encoder.weight
    module = nn.Sequential(block, block, encoder, decoder)
    model = check_module(module, IMAGE)
    assert model.count_parameters() == sum(parameter.numel() for parameter in module.parameters())
    model.save(model_path)
    for restored in fc.load(model_path), pickle.loads(pickle.dumps(model)), model.resize((4, 6, 6)):
        parameters = restored.graph.parameters
        assert parameters["2.weight"] is parameters["3.weight"]
        assert parameters["0.0.weight"] is parameters["1.0.weight"]
        assert parameters["2.bias"] is not parameters["3.bias"]


def test_functional_parameters_keep_their_keys():
    def compute(self, x):
        x = F.conv2d(x, self.kernel) * self.gain.view(1, -1, 1, 1) + self.offset[:, None, None]
        return F.conv2d(x, self.blur, groups=2).mean((2, 3)) @ self.matrix.t()

    members = {"kernel": make_parameter(2, 4, 1, 1), "gain": make_parameter(2), "offset": make_parameter(2)}
    check_module(
        Wrapped(compute, **members, blur=nn.Buffer(torch.rand(2, 1, 3, 3)), matrix=make_parameter(3, 2)), IMAGE
    )


def test_constants_are_not_trained():
    def compute(self, x):
        return self.head(F.conv2d((x - self.mean) / 2, torch.ones(2, 4, 1, 1)))

    module = Wrapped(compute, mean=torch.rand(4, 1, 1), head=nn.Conv2d(2, 2, 1))
    model = fc.from_torch(module, IMAGE)
    assert list(model.graph.get_trainable_parameters()) == ["head.weight", "head.bias"]
    x = torch.randn(2, *IMAGE)
    model.train_on_batch(x.numpy(), np.ones((2, *model.output_shape)), loss="mse")
    model.copy_to(module)
    np.testing.assert_allclose(model(x.numpy()), compute_outputs(module, x), atol=1e-5)


@pytest.mark.parametrize("is_norm_training", [True, False])
@pytest.mark.parametrize("frozen_keys", ["0.weight 0.bias 1.weight 1.bias", "0.weight 1.bias 3.bias", "1.weight"])
def test_frozen_parameters_and_modules_in_evaluation_mode_survive(frozen_keys, is_norm_training, model_path):
    module = nn.Sequential(nn.Conv2d(4, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Conv2d(3, 2, 1))
    module[1].train(is_norm_training)
    for key in frozen_keys.split():
        module.get_parameter(key).requires_grad = False
    check_module(module, IMAGE).save(model_path)
    expected = [key for key, parameter in module.named_parameters() if parameter.requires_grad]
    assert list(fc.load(model_path).graph.get_trainable_parameters()) == expected


def drop_by_floor(self, x):
    if not self.training:
        return x
    return x.div(0.7) * (0.7 + torch.rand((x.shape[0], 1, 1, 1), dtype=x.dtype, device=x.device)).floor_()


def drop_by_bernoulli(self, x):
    return x * x.new_empty((len(x), 1, 1, 1)).bernoulli_(0.6).div_(0.6) if self.training else x


@pytest.mark.parametrize("is_training", [True, False])
def test_dropout_and_stochastic_depth_survive_in_either_mode(is_training):
    masks = nn.Dropout(0.1), nn.Dropout2d(0.2), Wrapped(drop_by_floor), Wrapped(drop_by_bernoulli)
    module = nn.Sequential(nn.Conv2d(4, 3, 1), nn.BatchNorm2d(3), *masks).train(is_training)
    state = copy.deepcopy(module.state_dict())
    model = fc.from_torch(module, IMAGE)
    rates = [(type(layer), layer.rate) for layer in model.layers[2:]]
    assert rates == [(fc.Dropout, 0.1), (fc.SpatialDropout, 0.2), (fc.DropPath, 0.3), (fc.DropPath, 0.4)]
    assert model.layers[1].updates_statistics
    assert {child.training for child in module.modules()} == {is_training}
    torch.testing.assert_close(module.state_dict(), state, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda self, x: x * torch.sigmoid(x), "SiLU"),
        (lambda self, x: x * F.relu6(x + 3) / 6, "Hardswish"),
        (lambda self, x: F.relu6(x + 3.0) / 6.0, "Hardsigmoid"),
        (lambda self, x: x * 0.5 * (1 + torch.erf(x / 2**0.5)), "GELU"),
        (lambda self, x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))), "GELU"),
    ],
)
def test_written_out_activation_becomes_one_layer(function, expected):
    assert get_layer_names(check_module(*after_convolution(function))) == ["Conv2D", expected]


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: F.max_pool2d(x, 8),
        lambda self, x: F.avg_pool2d(x, x.size(3)),
        lambda self, x: F.interpolate(x, size=(16, 16)),
        lambda self, x: F.interpolate(F.avg_pool2d(x, 2), size=x.shape[2:]),
        lambda self, x: F.adaptive_avg_pool2d(x, (None, 1)),
        lambda self, x: F.adaptive_avg_pool2d(x, (8, 1)),
        lambda self, x: x[:, :, :7, : x.size(3) - 2],
        attend_spatially,
    ],
)
def test_resized_model_follows_literal_and_computed_sizes(function):
    module, shape = after_convolution(function, (4, 8, 8), convolution=nn.Conv2d(2, 1, 1))
    x = torch.randn(2, 4, 18, 18)
    outputs = fc.from_torch(module, shape).resize((4, 18, 18))(x.numpy())
    np.testing.assert_allclose(outputs, compute_outputs(module, x), atol=1e-5, strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: F.interpolate(x, size=x.size(2) // 2),
        lambda self, x: F.adaptive_avg_pool2d(x, x.size(2) // 2),
        lambda self, x: F.adaptive_max_pool2d(x, 2),
        lambda self, x: x.chunk(2, 2)[1],
        lambda self, x: x.sum((2, 3)),
    ],
)
def test_resize_is_rejected_where_a_size_is_fixed(function):
    with pytest.raises(ShapeError, match="cannot take"):
        fc.from_torch(*after_convolution(function, (4, 8, 8))).resize((4, 16, 16))


def test_new_head_leaves_a_shared_layer_to_its_earlier_use():
    layer = nn.Linear(3, 3)
    model = fc.from_torch(nn.Sequential(layer, nn.Tanh(), layer), (3,)).with_head(2)
    assert [layer.units for layer in model.layers[::2]] == [3, 2]


def write_through_slice(self, x):
    x[:, :2] *= 2
    return x


def run_in_inference_mode(self, x):
    with torch.inference_mode():
        y = self.inner(x)
    return x + y.clone()


def branch_on_values(self, x):
    return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("child", "message"),
    [
        (nn.PReLU(), r"prelu in module '1.child' \(PReLU\): it has no equivalent layer"),
        (nn.MaxPool2d(2, dilation=2), r"max_pool2d in module '1.child'.*dilation=\[2, 2\]"),
        (nn.Upsample(scale_factor=2, mode="bicubic"), "upsample_bicubic2d in module '1.child'"),
        (nn.BatchNorm2d(4, momentum=None), "'1.child'.*momentum=None"),
        (nn.BatchNorm2d(4, track_running_stats=False), "'1.child'.*track_running_stats=False"),
        (nn.LayerNorm([9, 8]), r"'1.child'.*normalized_shape=\[9, 8\]"),
        (nn.PixelShuffle(2), "pixel_shuffle in module '1.child'"),
        (nn.LazyLinear(3), "'1.child.weight' has no values"),
        (nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1)), "'1.child.*computing on the parameter"),
        (nn.Conv2d(5, 4, 1), r"cannot run it on samples of input_shape=\(4, 9, 8\)"),
        (Wrapped(branch_on_values), "torch.export cannot run it"),
        (Wrapped(write_through_slice), "'1.child'.*in place"),
        (Wrapped(lambda self, x: x.detach() + x), "detach in module '1.child'.*requires_grad"),
        (Wrapped(lambda self, x: x + torch.randn_like(x)), "randn_like.*random numbers"),
        (Wrapped(lambda self, x: x - x.mean(0)), "mean in module '1.child'.*axis=0"),
        (Wrapped(lambda self, x: x.view(-1, 8)), "view in module '1.child'.*batch"),
        (Wrapped(lambda self, x: x / x.size(0)), "'1.child.div'.*batch size"),
        (Wrapped(lambda self, x: x.relu() if self.training else x), "'1.child.relu'.*self.training"),
        (Wrapped(lambda self, x: F.dropout(x, 0.5)), "'1.child.dropout'.*training=self.training"),
        (Wrapped(lambda self, x: ReverseGradient.apply(x)), "ReverseGradientBackward.*custom backward"),
        (Wrapped(lambda self, x: x if random.random() < 2 else -x), "Python's or NumPy's random numbers"),
        (Wrapped(run_in_inference_mode, inner=nn.Conv2d(4, 4, 1)), "'1.child.inner.weight' is used without a gradient"),
        (Wrapped(lambda self, x: (x, x.relu())), "returns 2 tensors"),
        (Wrapped(lambda self, x: x.erf()), "erf in module '1.child'.*activation"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_inexact_match_is_rejected_with_module_and_operation(child, message):
    with pytest.raises(FastconvError, match=message):
        fc.from_torch(*after_convolution(lambda self, x: self.child(x), child=child))


def test_copy_to_writes_nothing_unless_everything_fits():
    module = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    model = fc.from_torch(module, (3,)).with_head(5)
    model.fit(np.eye(3), [0, 1, 4], epochs=1)
    state = copy.deepcopy(module.state_dict())
    with pytest.raises(ShapeError, match=r"'1.weight' has shape \(5, 4\)"):
        model.copy_to(module)
    with pytest.raises(FastconvError, match="has no .'1.weight'"):
        model.copy_to(module[:1])
    torch.testing.assert_close(module.state_dict(), state, atol=0, rtol=0)
    module[1] = nn.Linear(4, 5)
    model.copy_to(module)
    np.testing.assert_allclose(compute_outputs(module, torch.eye(3)), model(np.eye(3)), atol=1e-6)


def test_model_does_not_alias_the_module():
    module = nn.Linear(3, 2)
    model = fc.from_torch(module, (3,))
    expected = model.state_dict()
    nn.init.zeros_(module.weight)
    np.testing.assert_equal(model.state_dict(), expected)


def test_state_dict_in_place_of_a_module_gets_a_hint():
    with pytest.raises(FastconvError, match="not OrderedDict; create the module"):
        fc.from_torch(nn.Linear(1, 1).state_dict(), (1,))


def test_missing_torch_raises_install_hint():
    code = "import sys; sys.modules['torch'] = None; import fastconv as fc; fc.from_torch(None, (1,))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'need the torch extra: run pip install ".[torch]"' in result.stderr
