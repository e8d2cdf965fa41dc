import gzip
import warnings

import numpy as np
import pytest

import fastconv as fc
from fastconv import graph as g
from fastconv.errors import FastconvError
from tests.formats.onnx_runtime import make_samples, run_onnx

onnx = pytest.importorskip("onnx")

from fastconv.formats.onnx.importer import read_onnx  # noqa: E402


def save_text_model(onnx_path, shape, body, opset=13, **constants):
    """Write a model in ONNX's text syntax, from x to y. A tuple among the constants is the shape of random weights."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]> m (float[{shape}] x) => (y) {{{body}}}'
    )
    rng = np.random.default_rng(0)
    for name, value in constants.items():
        array = rng.uniform(-0.5, 0.5, value).astype(np.float32) if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, onnx_path)
    return model


def check_matches_onnx_runtime(onnx_path, shape, sample_count=3, transform_input=lambda x: x):
    model = fc.load(onnx_path)
    x = make_samples(shape, sample_count)
    np.testing.assert_allclose(model(transform_input(x)), run_onnx(onnx_path, x), atol=1e-5, rtol=1e-5, strict=True)
    return model


def get_layer_names(model):
    return [type(node.layer).__name__ for node in model.graph.nodes[1:]]


def test_third_party_lenet_matches_onnx_runtime_and_fine_tunes(test_data_directory):
    path = test_data_directory / "onnx" / "lenet.onnx"
    model = check_matches_onnx_runtime(path, (1, 28, 28), sample_count=10)
    images = gzip.decompress(next(test_data_directory.glob("mnist/t10k-images*")).read_bytes())
    labels = gzip.decompress(next(test_data_directory.glob("mnist/t10k-labels*")).read_bytes())
    x = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 1, 28, 28)[:3000] / np.float32(255)
    y = (np.frombuffer(labels, np.uint8, offset=8)[:3000] + 1) % 10  # shifted labels make a new task
    assert model.evaluate(x[2000:], y[2000:])["accuracy"] < 0.2
    model.fit(x[:2000], y[:2000], epochs=4, batch_size=32, optimizer=fc.Adam(lr=2e-3))
    assert model.evaluate(x[2000:], y[2000:])["accuracy"] > 0.9


@pytest.mark.parametrize("opset", [9, 11, 13, 17, 20])
def test_pytorch_export_matches_onnx_runtime(opset, onnx_path):
    torch = pytest.importorskip("torch")
    nn = torch.nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 6, 3, 2, 1), nn.LeakyReLU(0.1))
            self.shared = nn.Conv2d(6, 6, 3, padding=2, dilation=2, groups=3)
            self.pools = nn.ModuleList([nn.MaxPool2d(2, ceil_mode=True), nn.AvgPool2d(3, 2, 1)])
            self.head = nn.Linear(12 * 3 * 3, 4)
            self.pooled_head = nn.Linear(12, 4, bias=False)

        def forward(self, x):
            x = self.stem(nn.functional.pad((x - 0.3) / 2, (1, 0, 0, 1), value=0.5))
            x = x + self.shared(self.shared(x).relu()).tanh() * 2
            x = torch.cat([pool(x) for pool in self.pools], 1)
            return (self.head(x.view(x.size(0), -1)) + self.pooled_head(x.mean((2, 3)))).softmax(1)

    torch.manual_seed(0)
    net = Net()
    net(torch.randn(8, 3, 9, 9))  # updates the running statistics
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        settings = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}, "opset_version": opset, "dynamo": False}
        torch.onnx.export(net.eval(), torch.zeros(1, 3, 9, 9), onnx_path, **settings)
    model = check_matches_onnx_runtime(onnx_path, (3, 9, 9))
    assert sum(isinstance(layer, g.Conv2D) for layer in model.graph.layers.values()) == 2  # the shared one is tied
    assert (model.preprocessing.scale, model.preprocessing.offset) == pytest.approx((0.5, -0.15))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("size", [(4, 10), (1, 1)])
def test_default_pytorch_export_of_adaptive_pooling_becomes_one_layer(size, onnx_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    net = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 1), torch.nn.AdaptiveAvgPool2d((7, 6)), torch.nn.Conv2d(3, 2, 2))
    torch.onnx.export(net.eval(), (torch.zeros(3, 2, *size),), onnx_path, verbose=False)
    model = check_matches_onnx_runtime(onnx_path, (2, *size))
    assert get_layer_names(model) == ["Conv2D", "AdaptiveAvgPool2D", "Conv2D"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamic_shapes", [None, ({0: "batch"},)])
def test_default_pytorch_export_of_a_channels_last_module_matches(dynamic_shapes, onnx_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    net = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Conv2d(3, 2, 1))
    net = net.to(memory_format=torch.channels_last).eval()
    torch.onnx.export(net, (torch.zeros(3, 2, 5, 4),), onnx_path, dynamic_shapes=dynamic_shapes, verbose=False)
    assert "Gather" in {node.op_type for node in onnx.load(onnx_path).graph.node}
    check_matches_onnx_runtime(onnx_path, (2, 5, 4))


def test_keras_channels_last_model_becomes_channels_first(onnx_path):
    body = """
        a = Mul(x, scale)  b = Transpose<perm=[0,3,1,2]>(a)  c = Conv<auto_pad="SAME_LOWER">(b, w)
        d = Transpose<perm=[0,2,3,1]>(c)  e = Add(d, bias)  f = Pad(e, pads)  h = Reshape(f, flat)
        i = MatMul(h, matrix)  y = Add(i, last)"""
    constants = {"scale": (3,), "w": (4, 3, 2, 2), "bias": (4,), "matrix": (6 * 7 * 4, 2), "last": (2,)}
    save_text_model(onnx_path, "N,5,6,3", body, pads=[0, 1, 0, 0, 0, 0, 1, 0], flat=[-1, 168], **constants)
    model = check_matches_onnx_runtime(onnx_path, (5, 6, 3))
    assert model.input_shape == (3, 5, 6)
    assert get_layer_names(model) == ["Conv2D", "Pad", "Flatten", "Dense"]


def test_keras_single_row_operators_become_1d_layers(onnx_path):
    body = """
        a = Unsqueeze(x, one)  b = Transpose<perm=[0,3,1,2]>(a)  c = Conv<pads=[0,1,0,2], strides=[1,2]>(b, w)
        d = MaxPool<kernel_shape=[1,2]>(c)  e = Transpose<perm=[0,2,3,1]>(d)  f = Squeeze(e, one)
        y = ReduceMax<axes=[1], keepdims=0>(f)"""
    save_text_model(onnx_path, "N,12,3", body, one=[1], w=(4, 3, 1, 3))
    model = check_matches_onnx_runtime(onnx_path, (12, 3), transform_input=lambda x: x.transpose(0, 2, 1))
    assert get_layer_names(model) == ["Conv1D", "MaxPool1D", "GlobalMaxPool1D"]


def test_keras_reshape_of_one_dynamic_channel_becomes_channels_first(onnx_path):
    body = "a = Unsqueeze(x, zero)  b = Reshape(a, image)  c = Conv(b, w)  y = Transpose<perm=[0,2,3,1]>(c)"
    save_text_model(onnx_path, "N,H,W,1", body, zero=[0], image=[-1, 1, 0, 0], w=(3, 1, 2, 2))
    x = make_samples((5, 6, 1))
    outputs = fc.load(onnx_path).resize((1, 5, 6))(x)
    np.testing.assert_allclose(np.moveaxis(outputs, 1, -1), run_onnx(onnx_path, x), atol=1e-5)


def test_input_with_equal_sizes_keeps_the_order_of_the_file(onnx_path):
    save_text_model(onnx_path, "N,6,6", "a = Transpose<perm=[0,2,1]>(x)  y = Conv(a, w)", w=(2, 6, 3))
    check_matches_onnx_runtime(onnx_path, (6, 6))


def test_leading_reshape_sets_the_input_shape(onnx_path):
    save_text_model(
        onnx_path,
        "N,12",
        "a = Reshape(x, image_shape)  b = GlobalMaxPool(a)  y = Conv(b, w)",
        image_shape=[0, 2, 2, 3],
        w=(3, 2, 1, 1),
    )
    check_matches_onnx_runtime(onnx_path, (12,), transform_input=lambda x: x.reshape(-1, 2, 2, 3))


def test_reused_matmul_and_bias_become_one_layer(onnx_path):
    save_text_model(
        onnx_path, "N,3", "a = MatMul(x, w)  c = Add(b, a)  d = MatMul(c, w)  y = Add(b, d)", w=(3, 3), b=(3,)
    )
    assert list(check_matches_onnx_runtime(onnx_path, (3,)).graph.parameters) == ["0.weight", "0.bias"]


def test_gemm_alpha_and_beta_apply_after_conv1d(onnx_path):
    body = "a = Conv<strides=[2], pads=[0,1]>(x, w)  b = Flatten(a)  y = Gemm<alpha=0.5, beta=2.0>(b, matrix, row)"
    save_text_model(onnx_path, "N,2,9", body, w=(3, 2, 3), matrix=(12, 5), row=(1, 5))
    check_matches_onnx_runtime(onnx_path, (2, 9))


@pytest.mark.parametrize(
    ("body", "opset", "layer_names"),
    [
        ("y = Clip(a, zero, six)", 13, "ReLU6"),
        ("y = Clip<min=-0.5>(a)", 9, "Clip"),
        ("b = Relu(a)  y = Min(b, six)", 13, "ReLU6"),
        ("y = HardSwish(a)", 14, "Hardswish"),
        ("b = HardSigmoid<alpha=0.16666667>(a)  y = Mul(a, b)", 13, "Hardswish"),
        ("b = Add(a, three)  c = Clip(b, zero, six)  d = Mul(a, c)  y = Div(d, six)", 13, "Hardswish"),
        ("y = HardSigmoid(a)", 13, "ScaleShift Clip"),
        ("b = Sigmoid(a)  y = Mul(b, a)", 13, "SiLU"),
        ('y = Gelu<approximate="tanh">(a)', 20, "GELU"),
        ("y = Elu(a)", 13, "ELU"),
        ("b = Relu(a)  c = Mul(b, column)  y = Sub(column, c)", 13, "ReLU ScaleShift"),
        ("b = GlobalAveragePool(a)  y = Mul(a, b)", 13, "GlobalAvgPool2D Multiply"),
        ("b, c = Split<axis=1>(a)  y = Sub(c, b)", 13, "Slice Slice Subtract"),
        ("b = Reshape(a, grouped)  c = Transpose<perm=[0,2,1,3,4]>(b)  y = Reshape(c, image)", 13, "ChannelShuffle"),
        ("y = Resize(a, , scales)", 13, "Upsample2D"),
        ('y = Resize<mode="linear">(a, , scales)', 13, "Upsample2D"),
        ("y = Upsample(a, scales)", 9, "Upsample2D"),
        ("b = Unsqueeze(a, last)  c = Tile(b, repeats)  y = Reshape(c, wide)", 13, "Upsample2D"),
        ('y = ConvTranspose<strides=[2,3], auto_pad="SAME_LOWER">(a, kernel)', 13, "ConvTranspose2D"),
        ("y = ConvTranspose<strides=[2,2], pads=[1,0,1,2], output_padding=[1,1]>(a, kernel)", 13, "ConvTranspose2D"),
        ("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)", 13, "AvgPool2D"),
        ('y = Pad<mode="reflect", pads=[0,0,1,1,0,0,1,1]>(a)', 9, "Pad"),
        ("y = LogSoftmax<axis=1>(a)", 13, "LogSoftmax"),
        ("y = Softmax<axis=1>(a)", 11, "Flatten Softmax Reshape"),
        ("y = Concat<axis=2>(a, a)", 13, "Permute Permute Concat Permute"),
        ("y = Tanh(b)  b = Relu(a)", 13, "ReLU Tanh"),
        ("b = Reshape(a, rows)  y = ReduceMean<axes=[-1], keepdims=0>(b)", 13, "GlobalAvgPool2D"),
        (
            "b = GlobalMaxPool(a)  c = Flatten(b)  d = Unsqueeze(c, two)  "
            "e = BatchNormalization(d, vector, vector, vector, variance)  y = Squeeze(e, two)",
            13,
            "GlobalMaxPool2D BatchNorm",
        ),
    ],
)
def test_supported_form_matches_onnx_runtime(body, opset, layer_names, onnx_path):
    numbers = {"zero": 0, "three": 3, "six": 6, "scales": [1, 1, 2, 2], "variance": [1, 2, 3, 4]}
    shapes = {"grouped": [0, 2, 2, 5, 3], "image": [0, 4, 5, 3], "rows": [0, 4, 15], "wide": [0, 4, 5, 6]}
    axes = {"two": [2], "last": [4], "repeats": [1, 1, 1, 1, 2]}
    weights = {"w": (4, 2, 1, 1), "kernel": (4, 2, 3, 3), "column": (4, 1, 1), "vector": (4,)}
    constants = {name: np.float32(value) for name, value in numbers.items()} | shapes | axes | weights
    save_text_model(onnx_path, "N,2,5,3", f"{body}  a = Conv(x, w)", opset, **constants)
    model = check_matches_onnx_runtime(onnx_path, (2, 5, 3))
    assert get_layer_names(model) == ["Conv2D", *layer_names.split()]


def test_constant_scale_stays_constant_when_every_layer_is_unfrozen(onnx_path):
    body = "a = Gemm(x, w)  b = Relu(a)  c = Mul(b, scale)  y = Gemm(c, head)"
    save_text_model(onnx_path, "N,3", body, w=(3, 8), scale=(8,), head=(8, 2))
    model = fc.load(onnx_path)
    for layer in model.layers:
        layer.trainable = True
    x = make_samples((3,), 64)
    losses = model.fit(x, x[:, 0] > 0, epochs=5, lr=0.02)["loss"]
    assert losses[-1] < losses[0]
    assert list(model.state_dict()) == ["0.weight", "3.weight"]


@pytest.mark.parametrize("is_channels_last", [False, True])
def test_dynamic_height_and_width_take_any_size(is_channels_last, onnx_path):
    padding = "a = Pad(x, pads)  b = Transpose<perm=[0,3,1,2]>(a)" if is_channels_last else "b = Relu(x)"
    body = f"""
        {padding}  c = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(b, w)  sizes = Shape(c)
        d = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)  e = Resize<mode="linear">(d, , , sizes)  f = Add(c, e)
        y = ReduceMean<axes=[2,3], keepdims=0>(f)"""
    shape = "N,H,W,3" if is_channels_last else "N,3,H,W"
    save_text_model(onnx_path, shape, body, w=(4, 3, 3, 3), pads=[0, 2, 2, 0, 0, 2, 2, 0])
    model = fc.load(onnx_path)
    assert model.input_shape == (3, 224, 224)
    for resized in model.resize((3, 12, 16)), fc.load(onnx_path, input_shape=(3, 13, 9)):
        x = make_samples(resized.input_shape)
        expected = run_onnx(onnx_path, np.moveaxis(x, 1, -1) if is_channels_last else x)
        np.testing.assert_allclose(resized(x), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("a = Selu(x)  y = Softplus(a)", 13, "'Selu', 'Softplus'"),
        ("a = Relu(x)  y = Erf(a)", 13, "Erf.*part of an activation"),
        ("a = Relu(x)  y = Div(a, x)", 13, "Div.*two tensors"),
        ('y = Resize<mode="cubic">(x, , scales)', 13, "Resize.*cubic"),
        ('y = Resize<mode="linear", coordinate_transformation_mode="asymmetric">(x, , scales)', 13, "asymmetric"),
        ("a = Relu(b)  b = Relu(a)  y = Relu(a)", 13, "cycle"),
        ("y = com.example.Relu(x)", 13, "com.example.Relu"),
        ("y = Relu<surprise=1>(x)", 13, "Relu.*surprise"),
        ("y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(x)", 13, "MaxPool.*dilations"),
        ("a, y = MaxPool<kernel_shape=[2,2]>(x)", 13, "MaxPool.*additional output"),
        ("a = Relu(x)  y = Mul(a, w)", 13, "Mul.*varies within a channel"),
        ("a = Relu(x)  y = Reshape(a, split_shape)", 13, "Reshape.*batch"),
        ("a = Shape<end=1>(x)  b = Cast<to=1>(a)  c = Relu(x)  y = Div(c, b)", 15, "Div.*shape"),
        ("y = Relu(x)", 999, "opset 999"),
        ("y = Relu(undefined)", 13, "damaged.*undefined"),
    ],
)
def test_unsupported_form_is_rejected_by_name(body, opset, message, onnx_path):
    save_text_model(onnx_path, "N,2,4,4", body, opset, w=(4, 4), split_shape=[-1, 16], scales=np.float32([1, 1, 2, 2]))
    with pytest.raises(FastconvError, match=message):
        read_onnx(onnx_path)


@pytest.mark.parametrize(("shape", "message"), [("N,C,H,W", "fixed channels"), ("N,3,99999,99999", "more than")])
def test_dynamic_or_oversized_input_is_rejected(shape, message, onnx_path):
    save_text_model(onnx_path, shape, "y = Relu(x)")
    with pytest.raises(FastconvError, match=message):
        read_onnx(onnx_path)


def test_corrupted_file_raises_fastconv_error(onnx_path):
    save_text_model(
        onnx_path,
        "N,1,4,4",
        "a = Conv<pads=[1,1,1,1]>(x, w)  b = Reshape(a, flat)  y = Relu(b)",
        w=(1, 1, 2, 2),
        flat=[0, -1],
    )
    content = onnx_path.read_bytes()
    for invalid_content in b"", b"some text\n", content[: len(content) // 2]:
        onnx_path.write_bytes(invalid_content)
        with pytest.raises(FastconvError, match=r"model\.onnx: it is damaged or not an ONNX model$"):
            read_onnx(onnx_path)
    rejected_count = 0
    for offset in range(len(content)):  # each corrupted byte gives a valid model or a FastconvError
        onnx_path.write_bytes(content[:offset] + bytes([content[offset] ^ 0x15]) + content[offset + 1 :])
        try:
            read_onnx(onnx_path)
        except FastconvError:
            rejected_count += 1
    assert rejected_count > len(content) // 2
    with pytest.raises(FastconvError, match="No such file"):
        read_onnx(onnx_path.with_name("absent.onnx"))


def test_external_weights_are_read_only_from_the_model_directory(tmp_path):
    (directory := tmp_path / "model").mkdir()
    path = directory / "model.onnx"
    model = save_text_model(path, "N,3", "y = MatMul(x, w)", w=(3, 2))
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    check_matches_onnx_runtime(path, (3,))
    outside = (directory / "weights.bin").rename(tmp_path / "weights.bin")
    with pytest.raises(FastconvError, match="missing or damaged"):
        read_onnx(path)
    (directory / "link.bin").symlink_to(outside)
    for location in "../weights.bin", str(outside), "link.bin":
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(FastconvError, match="outside the model's directory"):
            read_onnx(path)
