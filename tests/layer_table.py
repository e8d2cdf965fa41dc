"""One row for each built-in layer. The gradient, save and export tests run on every row.

A row has the layer's definition in float64 NumPy, the same in PyTorch, and its test cases. Both definitions take a
`LayerCall`.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import expit, ndtr

from fastconv import graph as g

try:
    import torch
    import torch.nn.functional as F
except ImportError:
    torch = F = None

FLAT, SERIES, IMAGE = (7,), (3, 11), (3, 7, 6)


class LayerCall(NamedTuple):
    """`random_keys` has a key for each sample in training, and is None in inference."""

    layer: g.Layer
    inputs: list
    parameters: dict
    random_keys: np.ndarray | None
    node_index: int

    @property
    def x(self):
        return self.inputs[0]

    @property
    def weight(self):
        return self.parameters["weight"]

    @property
    def bias(self):
        return self.parameters.get("bias")

    def get_channel_vector(self, role, default=0.0):
        """A parameter of one value for each channel, shaped to broadcast against x."""
        return self.parameters[role].reshape(-1, *[1] * (self.x.ndim - 2)) if role in self.parameters else default


class LayerRow(NamedTuple):
    """`cases` maps a suffix of the case's name to an input shape and a function that makes the layer.

    The function may return a list, with layers before or after it that make the test sensitive.
    """

    numpy: Callable
    torch: Callable
    cases: dict


def get_window_margins(call):
    layer = call.layer
    if layer.padding == "causal":
        return [((layer.kernel_size[0] - 1) * layer.dilation[0], 0)]
    if layer.padding != "same":
        return [(0, 0)] * layer.rank if layer.padding == "valid" else layer.padding
    dilations = getattr(layer, "dilation", (1,) * layer.rank)
    margins = []
    for size, kernel, stride, dilation in zip(
        call.x.shape[2:], layer.kernel_size, layer.stride, dilations, strict=True
    ):
        total = max(0, (int(np.ceil(size / stride)) - 1) * stride + dilation * (kernel - 1) + 1 - size)
        margins.append((total // 2, (total + 1) // 2))
    return margins


def pad_numpy(x, margins, value, mode="constant"):
    if mode in ("constant", "zeros"):
        return np.pad(x, [(0, 0), (0, 0), *margins], constant_values=value)
    return np.pad(x, [(0, 0), (0, 0), *margins], {"replicate": "edge", "circular": "wrap"}.get(mode, mode))


def pad_torch(x, margins, value, mode="constant"):
    sides = [side for pair in reversed(margins) for side in pair]
    return F.pad(x, sides, value=value) if mode in ("constant", "zeros") else F.pad(x, sides, mode)


def extract_windows(call):
    """(samples, channels, *output positions, taps)."""
    layer = call.layer
    dilations = getattr(layer, "dilation", (1,) * layer.rank)
    spans = [dilation * (kernel - 1) + 1 for kernel, dilation in zip(layer.kernel_size, dilations, strict=True)]
    padded = pad_numpy(call.x, get_window_margins(call), 0.0, getattr(layer, "padding_mode", "zeros"))
    windows = sliding_window_view(padded, spans, tuple(range(2, call.x.ndim)))
    windows = windows[:, :, *(slice(None, None, step) for step in (*layer.stride, *dilations))]
    return windows.reshape(*windows.shape[: call.x.ndim], -1)


def get_connection_mask(call):
    """Broadcasts against the weight."""
    connections = call.layer.connections or [range(call.weight.shape[1])]
    mask = np.array([[channel in row for channel in range(call.weight.shape[1])] for row in connections], float)
    return mask.reshape(mask.shape + (1,) * call.layer.rank)


def convolve_numpy(call):
    weight = (call.weight * get_connection_mask(call)).reshape(*call.weight.shape[:2], -1)
    groups = zip(
        np.split(extract_windows(call), call.layer.groups, 1), np.split(weight, call.layer.groups), strict=True
    )
    y = np.concatenate([np.tensordot(windows, part, ([1, -1], [1, 2])) for windows, part in groups], -1)
    return np.moveaxis(y, -1, 1) + call.get_channel_vector("bias")


def convolve_torch(call):
    layer = call.layer
    x = pad_torch(call.x, get_window_margins(call), 0.0, layer.padding_mode)
    weight = call.weight * torch.tensor(get_connection_mask(call))
    return (F.conv1d, F.conv2d)[layer.rank - 1](x, weight, call.bias, layer.stride, 0, layer.dilation, layer.groups)


def get_dense_weight(call):
    return call.weight.T if call.layer.transposed else call.weight


def connect_locally_numpy(call):
    weight = call.weight.reshape(*call.weight.shape[:4], -1)
    return np.einsum("nchwt,fhwct->nfhw", extract_windows(call), weight) + call.parameters.get("bias", 0.0)


def connect_locally_torch(call):
    layer = call.layer
    patches = F.unfold(
        pad_torch(call.x, get_window_margins(call), 0.0), layer.kernel_size, layer.dilation, 0, layer.stride
    )
    y = torch.einsum("nkp,fpk->nfp", patches, call.weight.flatten(3).flatten(1, 2))
    return y.unflatten(2, call.weight.shape[1:3]) + call.parameters.get("bias", 0.0)


def get_transposed_crops(call):
    """The (before, after) positions that are cut from the full output. A negative count adds positions."""
    layer = call.layer
    if not isinstance(layer.padding, str):
        return [
            (before, after - extra) for (before, after), extra in zip(layer.padding, layer.output_padding, strict=True)
        ]
    overlaps = np.multiply(layer.dilation, np.subtract(layer.kernel_size, 1)) + 1 - layer.stride
    return [(0, min(0, n)) if layer.padding == "valid" or n < 0 else (n // 2, n - n // 2) for n in overlaps.tolist()]


def convolve_transposed_numpy(call):
    """Each tap scatters a scaled copy of the input."""
    layer = call.layer
    sizes = np.array(call.x.shape[2:])
    reach = (sizes - 1) * layer.stride + 1
    full_sizes = reach + np.subtract(layer.kernel_size, 1) * layer.dilation
    y = np.zeros((len(call.x), layer.filters, *(full_sizes + layer.stride + layer.dilation)))
    x = call.x.reshape(len(call.x), layer.groups, -1, *sizes)
    for tap in np.ndindex(layer.kernel_size):
        weight = call.weight[:, :, *tap].reshape(layer.groups, x.shape[2], -1)
        starts = np.multiply(tap, layer.dilation)
        term = np.einsum("ngc...,gcf->ngf...", x, weight).reshape(len(x), layer.filters, *sizes)
        y[:, :, *map(slice, starts, starts + reach, layer.stride, strict=True)] += term
    crops = [
        slice(before, size - after)
        for size, (before, after) in zip(full_sizes, get_transposed_crops(call), strict=True)
    ]
    return y[:, :, *crops] + call.get_channel_vector("bias")


def convolve_transposed_torch(call):
    layer = call.layer
    convolve = (F.conv_transpose1d, F.conv_transpose2d)[layer.rank - 1]
    settings = {"stride": layer.stride, "groups": layer.groups, "dilation": layer.dilation}
    if not isinstance(layer.padding, str) and all(before == after for before, after in layer.padding):
        padding = [before for before, _ in layer.padding]
        return convolve(
            call.x, call.weight, call.bias, padding=padding, output_padding=layer.output_padding, **settings
        )
    margins = [(-before, -after) for before, after in get_transposed_crops(call)]
    return pad_torch(convolve(call.x, call.weight, **settings), margins, 0.0) + call.get_channel_vector("bias")


def reduce_windows(x, axis, windows, reduce):
    return np.stack([reduce(x.take(window, axis), axis) for window in windows], axis)


def pool_numpy(call):
    """One axis after the other, window by window."""
    layer = call.layer
    x = call.x
    settings = zip(layer.kernel_size, layer.stride, get_window_margins(call), strict=True)
    for axis, (kernel, stride, (before, after)) in enumerate(settings, 2):
        size = x.shape[axis]
        stop = min(size, size + after - kernel + stride) if layer.ceil_mode else size + after - kernel + 1
        padded_windows = [range(start, min(start + kernel, size + after)) for start in range(-before, stop, stride)]
        windows = [[index for index in window if 0 <= index < size] for window in padded_windows]
        x = reduce_windows(x, axis, windows, np.max if layer.is_max else np.sum)
        if not layer.is_max:
            divisors = list(map(len, padded_windows if layer.count_include_pad else windows))
            x = x / np.reshape(divisors, (-1,) + (1,) * (x.ndim - 1 - axis))
    return x


def pool_torch(call):
    layer = call.layer
    pool = getattr(F, f"{'max' if layer.is_max else 'avg'}_pool{layer.rank}d")
    margins = get_window_margins(call)
    if layer.ceil_mode:
        settings = {} if layer.is_max else {"count_include_pad": layer.count_include_pad}
        return pool(
            call.x, layer.kernel_size, layer.stride, [before for before, _ in margins], ceil_mode=True, **settings
        )
    y = pool(pad_torch(call.x, margins, -np.inf if layer.is_max else 0.0), layer.kernel_size, layer.stride)
    if layer.is_max or layer.count_include_pad:
        return y
    return y / pool(pad_torch(torch.ones_like(call.x), margins, 0.0), layer.kernel_size, layer.stride)


def pool_adaptively_numpy(call):
    x = call.x
    for axis, count in enumerate(call.layer.output_size, 2):
        edges = np.arange(count + 1) * x.shape[axis] / count
        x = reduce_windows(
            x, axis, map(range, np.floor(edges[:-1]).astype(int), np.ceil(edges[1:]).astype(int), strict=True), np.mean
        )
    return x


def upsample_numpy(call):
    layer = call.layer
    x = call.x
    for axis, size in enumerate(call.x.shape[2:], 2):
        factor = layer.scale_factor[axis - 2] if layer.scale_factor else layer.output_size[axis - 2] / size
        outputs = np.arange(layer.output_size[axis - 2] if layer.output_size else int(size * factor))
        if layer.mode != "linear":
            x = x.take(((outputs + (layer.mode != "nearest") / 2) / factor + 1e-9).astype(int), axis)
            continue
        positions = np.linspace(0, size - 1, len(outputs)) if layer.align_corners else (outputs + 0.5) / factor - 0.5
        matrix = np.array([np.interp(positions, np.arange(size), column) for column in np.eye(size)])
        x = np.moveaxis(np.tensordot(x, matrix, (axis, 0)), -1, axis)
    return x


def upsample_torch(call):
    layer = call.layer
    if layer.mode != "linear":
        return F.interpolate(call.x, layer.output_size, layer.scale_factor, layer.mode)
    mode = ("linear", "bilinear")[layer.rank - 1]
    return F.interpolate(call.x, layer.output_size, layer.scale_factor, mode, layer.align_corners)


def subsample_numpy(call):
    sums = sliding_window_view(call.x, (2, 2), (2, 3))[:, :, ::2, ::2].sum((-2, -1))
    return sums * call.get_channel_vector("weight") + call.get_channel_vector("bias")


def subsample_torch(call):
    sums = F.avg_pool2d(call.x, 2, divisor_override=1)
    return sums * call.get_channel_vector("weight") + call.get_channel_vector("bias")


def uses_batch_statistics(call):
    is_selected = {"auto": call.layer.trainable, "batch": True, "running": False}[call.layer.statistics]
    return call.random_keys is not None and is_selected and np.prod(call.x.shape) > call.x.shape[1]


def apply_affine(call, x, scale=1.0, shift=0.0):
    """With the layer's weight and bias where it has them."""
    return x * call.get_channel_vector("weight", scale) + call.get_channel_vector("bias", shift)


def standardize(x, axis, eps):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + eps)


def normalize_groups_numpy(call):
    groups = call.x.reshape(len(call.x), call.layer.groups, -1)
    return apply_affine(call, standardize(groups, 2, call.layer.eps).reshape(call.x.shape))


def normalize_layer_torch(call):
    weight = call.parameters.get("weight")
    return F.layer_norm(call.x.movedim(1, -1), call.x.shape[1:2], weight, call.bias, call.layer.eps).movedim(-1, 1)


def scale_and_shift(call, convert):
    shape = (-1,) + (1,) * (call.x.ndim - 2)
    return apply_affine(
        call, call.x, *(convert(np.reshape(values, shape)) for values in (call.layer.scale, call.layer.shift))
    )


def normalize_batch_numpy(call):
    mean, variance = map(call.get_channel_vector, ("running_mean", "running_var"))
    if uses_batch_statistics(call):
        axes = 0, *range(2, call.x.ndim)
        mean, variance = call.x.mean(axes, keepdims=True), call.x.var(axes, keepdims=True)
    return apply_affine(call, (call.x - mean) / np.sqrt(variance + call.layer.eps))


def normalize_batch_torch(call):
    averages = call.parameters["running_mean"], call.parameters["running_var"]
    is_training = bool(uses_batch_statistics(call))
    return F.batch_norm(
        call.x, *averages, call.parameters.get("weight"), call.bias, is_training, call.layer.momentum, call.layer.eps
    )


def compute_softmax(x):
    exponentials = np.exp(x - x.max(1, keepdims=True))
    return exponentials / exponentials.sum(1, keepdims=True)


def compute_distances(call, move_axis):
    features = move_axis(call.x, 1, -1)[..., None, :]
    return move_axis(((features - call.parameters["centres"]) ** 2).sum(-1), -1, 1)


def hash_split_mix(keys, streams):
    bits = keys + (np.array(streams, np.uint64, ndmin=1) + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> 31


def get_dropout_factors(call):
    """The mask is a hash of the sample's key, the node's index, the channel and the pixel."""
    if call.random_keys is None:
        return np.ones(())
    _, channels, *pixels = call.x.shape
    sample_keys = hash_split_mix(call.random_keys.astype(np.uint64), call.node_index)
    channel_indices = np.arange(channels) * (type(call.layer) is not g.DropPath)
    pixel_indices = np.arange(np.prod(pixels), dtype=np.uint32) * (type(call.layer) is g.Dropout)
    channel_keys = hash_split_mix(sample_keys[:, None], channel_indices).astype(np.uint32)
    bits = channel_keys[..., None] + pixel_indices * np.uint32(0x61C88647)
    bits = (bits ^ bits >> 16) * np.uint32(0x21F0AAAD)
    bits = (bits ^ bits >> 15) * np.uint32(0x735A2D97)
    is_kept = (bits >> 8) / 2**24 >= np.float32(call.layer.rate)
    return is_kept.reshape(call.x.shape) / (1 - call.layer.rate)


def get_pad_arguments(call):
    return call.x, call.layer.get_margins(tuple(call.x.shape[1:])), call.layer.value, call.layer.mode


def align_channels(call):
    """The inputs, with unit spatial axes for the flat ones."""
    rank = max(x.ndim for x in call.inputs)
    return [x.reshape(*x.shape, *[1] * (rank - x.ndim)) for x in call.inputs]


def make_arithmetic_row(layer_type, operation):
    def compute(call):
        return functools.reduce(operation, align_channels(call))

    return LayerRow(compute, compute, {"": (IMAGE, layer_type), "-flat": (FLAT, layer_type)})


def make_mask_row(cases):
    return LayerRow(
        lambda call: call.x * get_dropout_factors(call),
        lambda call: call.x * torch.tensor(get_dropout_factors(call)),
        cases,
    )


def select_slice(call):
    layer = call.layer
    axis = layer.axis % (call.x.ndim - 1) + 1
    indices = list(range(call.x.shape[axis]))[layer.start : layer.stop : layer.step]
    return call.x[(slice(None),) * axis + (indices,)]


def shuffle_channels(call):
    channels = call.x.shape[1]
    groups = call.layer.groups
    return call.x[:, [channel % groups * (channels // groups) + channel // groups for channel in range(channels)]]


def compute_gelu(call):
    x = call.x
    if call.layer.approximate == "tanh":
        return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2
    return x * ndtr(x)


def make_wide_case(make_layer):
    """Inputs within about +-10, which reach every piece of an activation."""
    return IMAGE, lambda: [g.ScaleShift(8.0), make_layer()]


def flatten_pixels(call):
    return call.x.reshape(*call.x.shape[:2], -1)


LAYER_TABLE = {
    g.Conv2D: LayerRow(
        convolve_numpy,
        convolve_torch,
        {
            "": (IMAGE, lambda: g.Conv2D(5, (3, 2))),
            "-3x3": ((17, 9, 6), lambda: g.Conv2D(16, 3, padding=1)),
            "-5x5": ((16, 7, 8), lambda: g.Conv2D(17, 5, padding=2, bias=False)),
            "-strided": (IMAGE, lambda: g.Conv2D(4, 3, stride=(2, 3), padding=((0, 2), (1, 0)))),
            "-dilated": (IMAGE, lambda: g.Conv2D(2, 2, dilation=(3, 2), padding="same")),
            "-groups": ((6, 5, 4), lambda: g.Conv2D(9, 2, groups=3)),
            "-depthwise": ((17, 5, 4), lambda: g.Conv2D(17, 3, padding=1, groups=17)),
            "-table": (IMAGE, lambda: g.Conv2D(4, 3, connections=[[0], [0, 2], [1, 2], [0, 1, 2]])),
            "-reflect": ((17, 9, 6), lambda: g.Conv2D(16, 3, padding=1, padding_mode="reflect")),
            "-circular": (IMAGE, lambda: g.Conv2D(3, 4, stride=2, padding="same", groups=3, padding_mode="circular")),
        },
    ),
    g.Conv1D: LayerRow(
        convolve_numpy,
        convolve_torch,
        {
            "": (SERIES, lambda: g.Conv1D(5, 4, stride=2, dilation=2, padding=(3, 1))),
            "-table": (SERIES, lambda: g.Conv1D(2, 3, connections=[[2], [0, 2]])),
            "-causal": (SERIES, lambda: g.Conv1D(4, 3, dilation=2, padding="causal")),
            "-replicate": (SERIES, lambda: g.Conv1D(4, 3, padding="causal", padding_mode="replicate")),
        },
    ),
    g.ConvTranspose2D: LayerRow(
        convolve_transposed_numpy,
        convolve_transposed_torch,
        {
            "": (IMAGE, lambda: g.ConvTranspose2D(5, 2, stride=2)),
            "-overlapping": ((17, 4, 3), lambda: g.ConvTranspose2D(18, 3, stride=2, padding=1, output_padding=1)),
            "-extended": (IMAGE, lambda: g.ConvTranspose2D(2, (1, 2), stride=3, output_padding=(2, 1), bias=False)),
            "-groups": (
                (6, 3, 4),
                lambda: g.ConvTranspose2D(9, 3, stride=(1, 2), dilation=2, groups=3, padding="same"),
            ),
            "-depthwise": ((17, 3, 4), lambda: g.ConvTranspose2D(17, 4, stride=2, padding=1, groups=17)),
            "-large": ((40, 1, 1), lambda: [g.Sigmoid(), g.ConvTranspose2D(20, 4)]),
        },
    ),
    g.ConvTranspose1D: LayerRow(
        convolve_transposed_numpy,
        convolve_transposed_torch,
        {
            "": (SERIES, lambda: g.ConvTranspose1D(4, 5, stride=2, padding=(3, 0))),
            "-valid": (SERIES, lambda: g.ConvTranspose1D(2, 2, stride=3, padding="valid")),
        },
    ),
    g.LocallyConnected2D: LayerRow(
        connect_locally_numpy,
        connect_locally_torch,
        {
            "": (IMAGE, lambda: g.LocallyConnected2D(4, (3, 2), stride=(2, 1), padding=((1, 0), (0, 1)))),
            "-dilated": (IMAGE, lambda: g.LocallyConnected2D(2, 2, dilation=2, bias=False)),
        },
    ),
    g.Dense: LayerRow(
        lambda call: np.einsum("nc...,uc->nu...", call.x, get_dense_weight(call)) + call.get_channel_vector("bias"),
        lambda call: F.linear(call.x.movedim(1, -1), get_dense_weight(call), call.bias).movedim(-1, 1),
        {
            "": (FLAT, lambda: g.Dense(17)),
            "-unbiased": (FLAT, lambda: g.Dense(3, bias=False)),
            "-transposed": (FLAT, lambda: g.Dense(19, transposed=True)),
            "-per-pixel": (IMAGE, lambda: g.Dense(5, per_pixel=True)),
        },
    ),
    g.RBF: LayerRow(
        lambda call: compute_distances(call, np.moveaxis),
        lambda call: compute_distances(call, torch.movedim),
        {
            "": (FLAT, lambda: g.RBF(5)),
            "-trainable": (FLAT, lambda: g.RBF(5, trainable=True)),
            "-image": (IMAGE, lambda: g.RBF(4, trainable=True)),
            "-series": (SERIES, lambda: g.RBF(2)),
        },
    ),
    g.AvgPool2D: LayerRow(
        pool_numpy,
        pool_torch,
        {
            "": (IMAGE, lambda: g.AvgPool2D(2)),
            "-padded": (IMAGE, lambda: g.AvgPool2D(3, (2, 1), padding=((1, 2), (0, 1)))),
            "-unpadded-mean": (IMAGE, lambda: g.AvgPool2D(3, 2, padding="same", count_include_pad=False)),
            "-ceil": (IMAGE, lambda: g.AvgPool2D(3, 2, padding=1, ceil_mode=True)),
        },
    ),
    g.MaxPool2D: LayerRow(
        pool_numpy,
        pool_torch,
        {
            "": (IMAGE, lambda: g.MaxPool2D(2)),
            "-padded": (IMAGE, lambda: g.MaxPool2D(3, 2, padding="same")),
            "-ceil": ((3, 2, 6), lambda: g.MaxPool2D(3, 2, ceil_mode=True)),
        },
    ),
    g.AvgPool1D: LayerRow(
        pool_numpy,
        pool_torch,
        {"": (SERIES, lambda: g.AvgPool1D(3, 2, padding=(1, 0)))},
    ),
    g.MaxPool1D: LayerRow(
        pool_numpy,
        pool_torch,
        {"": (SERIES, lambda: g.MaxPool1D(3, 2, padding=(0, 2)))},
    ),
    g.GlobalAvgPool2D: LayerRow(
        lambda call: flatten_pixels(call).mean(2), lambda call: call.x.mean((2, 3)), {"": (IMAGE, g.GlobalAvgPool2D)}
    ),
    g.GlobalAvgPool1D: LayerRow(
        lambda call: call.x.mean(2), lambda call: call.x.mean(2), {"": (SERIES, g.GlobalAvgPool1D)}
    ),
    g.GlobalMaxPool2D: LayerRow(
        lambda call: flatten_pixels(call).max(2),
        lambda call: F.adaptive_max_pool2d(call.x, 1).flatten(1),
        {"": (IMAGE, g.GlobalMaxPool2D)},
    ),
    g.GlobalMaxPool1D: LayerRow(
        lambda call: call.x.max(2),
        lambda call: F.adaptive_max_pool1d(call.x, 1).flatten(1),
        {"": (SERIES, g.GlobalMaxPool1D)},
    ),
    g.Subsample2D: LayerRow(subsample_numpy, subsample_torch, {"": (IMAGE, lambda: g.Subsample2D(init="paper"))}),
    g.BatchNorm: LayerRow(
        normalize_batch_numpy,
        normalize_batch_torch,
        {
            "": (IMAGE, g.BatchNorm),
            "-flat": (FLAT, lambda: g.BatchNorm(eps=1e-2, momentum=0.3)),
            "-frozen": (SERIES, lambda: g.BatchNorm(trainable=False)),
            "-plain": (IMAGE, lambda: [g.BatchNorm(affine=False), g.Tanh()]),
            "-running": (IMAGE, lambda: g.BatchNorm(statistics="running")),
            "-frozen-batch": (IMAGE, lambda: [g.BatchNorm(trainable=False, statistics="batch"), g.Tanh()]),
        },
    ),
    g.GroupNorm: LayerRow(
        normalize_groups_numpy,
        lambda call: F.group_norm(call.x, call.layer.groups, call.parameters.get("weight"), call.bias, call.layer.eps),
        {
            "": (IMAGE, lambda: g.GroupNorm(1, eps=1e-2)),
            "-wide": ((18, 9, 8), lambda: g.GroupNorm(3)),
            "-instance": (SERIES, lambda: g.GroupNorm(3, affine=False)),
            "-flat": ((12,), lambda: g.GroupNorm(2)),
        },
    ),
    g.LayerNorm: LayerRow(
        lambda call: apply_affine(call, standardize(call.x, 1, call.layer.eps)),
        normalize_layer_torch,
        {
            "": (FLAT, lambda: g.LayerNorm(eps=1e-2)),
            "-image": ((19, 5, 4), g.LayerNorm),
            "-plain": ((16, 5), lambda: g.LayerNorm(affine=False)),
        },
    ),
    g.ScaleShift: LayerRow(
        lambda call: scale_and_shift(call, np.asarray),
        lambda call: scale_and_shift(call, torch.tensor),
        {
            "": (IMAGE, lambda: g.ScaleShift(learn_scale=True, learn_shift=True)),
            "-constant": (IMAGE, lambda: g.ScaleShift((0.5, -2.0, 1.0), 0.25)),
            "-scale": (IMAGE, lambda: g.ScaleShift(0.5, 1.0, learn_scale=True, parameter_shape=(3, 1, 1))),
            "-shift": (FLAT, lambda: g.ScaleShift(2.0, learn_shift=True)),
        },
    ),
    g.ReLU6: LayerRow(lambda call: call.x.clip(0, 6), lambda call: F.relu6(call.x), {"": make_wide_case(g.ReLU6)}),
    g.Clip: LayerRow(
        lambda call: call.x.clip(call.layer.minimum, call.layer.maximum),
        lambda call: F.hardtanh(call.x, *call.layer.bounds),
        {"": (IMAGE, lambda: g.Clip(-0.3, 0.7)), "-upper": (FLAT, lambda: g.Clip(maximum=0.1))},
    ),
    g.Hardsigmoid: LayerRow(
        lambda call: (call.x + 3).clip(0, 6) / 6,
        lambda call: F.hardsigmoid(call.x),
        {"": make_wide_case(g.Hardsigmoid)},
    ),
    g.Hardswish: LayerRow(
        lambda call: call.x * (call.x + 3).clip(0, 6) / 6,
        lambda call: F.hardswish(call.x),
        {"": make_wide_case(g.Hardswish)},
    ),
    g.SiLU: LayerRow(lambda call: call.x * expit(call.x), lambda call: F.silu(call.x), {"": make_wide_case(g.SiLU)}),
    g.GELU: LayerRow(
        compute_gelu,
        lambda call: F.gelu(call.x, approximate=call.layer.approximate),
        {"": make_wide_case(g.GELU), "-tanh": make_wide_case(lambda: g.GELU("tanh"))},
    ),
    g.ELU: LayerRow(
        lambda call: np.maximum(call.x, 0) + call.layer.alpha * np.expm1(np.minimum(call.x, 0)),
        lambda call: F.elu(call.x, call.layer.alpha),
        {"": (IMAGE, lambda: g.ELU(0.7))},
    ),
    g.LogSoftmax: LayerRow(
        lambda call: call.x - np.logaddexp.reduce(call.x, 1, keepdims=True),
        lambda call: call.x.log_softmax(1),
        {"": (FLAT, g.LogSoftmax), "-image": ((18, 3, 2), g.LogSoftmax)},
    ),
    g.Sigmoid: LayerRow(
        lambda call: (1 + np.tanh(call.x / 2)) / 2, lambda call: call.x.sigmoid(), {"": (IMAGE, g.Sigmoid)}
    ),
    g.Tanh: LayerRow(lambda call: np.tanh(call.x), lambda call: call.x.tanh(), {"": (SERIES, g.Tanh)}),
    g.ScaledTanh: LayerRow(
        lambda call: call.layer.amplitude * np.tanh(call.layer.slope * call.x),
        lambda call: call.layer.amplitude * (call.layer.slope * call.x).tanh(),
        {"": (IMAGE, g.ScaledTanh)},
    ),
    g.ReLU: LayerRow(lambda call: np.maximum(call.x, 0), lambda call: call.x.relu(), {"": (IMAGE, g.ReLU)}),
    g.LeakyReLU: LayerRow(
        lambda call: np.where(call.x > 0, call.x, call.layer.negative_slope * call.x),
        lambda call: F.leaky_relu(call.x, call.layer.negative_slope),
        {"": (FLAT, lambda: g.LeakyReLU(0.2))},
    ),
    g.Softmax: LayerRow(
        lambda call: compute_softmax(call.x),
        lambda call: call.x.softmax(1),
        {"": (FLAT, g.Softmax), "-image": (IMAGE, g.Softmax)},
    ),
    g.SpatialDropout: make_mask_row({"": (IMAGE, lambda: g.SpatialDropout(0.3))}),
    g.DropPath: make_mask_row({"": (IMAGE, lambda: g.DropPath(0.3))}),
    g.Dropout: make_mask_row(
        {
            "": (IMAGE, lambda: g.Dropout(0.3)),
            "-flat": (FLAT, lambda: g.Dropout(0.5)),
            "-disabled": (SERIES, lambda: g.Dropout(0.0)),
        },
    ),
    g.Flatten: LayerRow(
        lambda call: call.x.reshape(len(call.x), -1), lambda call: call.x.flatten(1), {"": (IMAGE, g.Flatten)}
    ),
    g.Pad: LayerRow(
        lambda call: pad_numpy(*get_pad_arguments(call)),
        lambda call: pad_torch(*get_pad_arguments(call)),
        {
            "": (IMAGE, lambda: g.Pad(((1, 0), (2, 3)), value=-0.5)),
            "-series": (SERIES, lambda: g.Pad(2)),
            "-reflect": (IMAGE, lambda: g.Pad(((6, 0), (2, 3)), mode="reflect")),
            "-circular": (SERIES, lambda: g.Pad((11, 2), mode="circular")),
        },
    ),
    g.Add: make_arithmetic_row(g.Add, operator.add),
    g.Subtract: make_arithmetic_row(g.Subtract, operator.sub),
    g.Multiply: make_arithmetic_row(g.Multiply, operator.mul),
    g.Reshape: LayerRow(
        lambda call: call.x.reshape(len(call.x), *call.layer.shape),
        lambda call: call.x.reshape(len(call.x), *call.layer.shape),
        {
            "": (IMAGE, lambda: g.Reshape((-1, 1, 1))),
            "-image": ((24,), lambda: g.Reshape((2, 3, 4))),
            "-regrouped": (IMAGE, lambda: g.Reshape((18, -1))),
            "-same-channels": (IMAGE, lambda: g.Reshape((3, 2, -1))),
        },
    ),
    g.Permute: LayerRow(
        lambda call: call.x.transpose(0, *np.add(call.layer.axes, 1)),
        lambda call: call.x.permute(0, *(axis + 1 for axis in call.layer.axes)),
        {"": (SERIES, lambda: g.Permute((1, 0))), "-image": (IMAGE, lambda: g.Permute((1, 2, 0)))},
    ),
    g.Slice: LayerRow(
        select_slice,
        select_slice,
        {
            "": (IMAGE, lambda: g.Slice(1)),
            "-first": ((35, 3, 2), lambda: g.Slice(0, 17)),
            "-middle": ((40,), lambda: g.Slice(3, -4)),
            "-stepped": ((19, 5), lambda: g.Slice(None, None, -3)),
            "-rows": (IMAGE, lambda: g.Slice(1, None, 2, axis=1)),
            "-time": (SERIES, lambda: g.Slice(stop=-2, axis=-1)),
        },
    ),
    g.ChannelShuffle: LayerRow(
        shuffle_channels,
        shuffle_channels,
        {
            "": ((6, 3, 2), lambda: g.ChannelShuffle(2)),
            "-wide": ((58, 2, 3), lambda: g.ChannelShuffle(2)),
            "-three": ((21, 4), lambda: g.ChannelShuffle(3)),
        },
    ),
    g.Upsample2D: LayerRow(
        upsample_numpy,
        upsample_torch,
        {
            "": (IMAGE, g.Upsample2D),
            "-bilinear": ((70, 3, 4), lambda: g.Upsample2D((2, 3), "bilinear")),
            "-aligned": (IMAGE, lambda: g.Upsample2D(2, "bilinear", align_corners=True)),
            "-fraction": (IMAGE, lambda: g.Upsample2D((1.7, 0.6), "bilinear")),
            "-sized": (IMAGE, lambda: g.Upsample2D(output_size=(10, 5))),
        },
    ),
    g.Upsample1D: LayerRow(
        upsample_numpy,
        upsample_torch,
        {
            "": (SERIES, lambda: g.Upsample1D(3, "linear")),
            "-exact": (SERIES, lambda: g.Upsample1D(1.6, "nearest-exact")),
        },
    ),
    g.AdaptiveAvgPool2D: LayerRow(
        pool_adaptively_numpy,
        lambda call: F.adaptive_avg_pool2d(call.x, call.layer.output_size),
        {
            "": (IMAGE, lambda: g.AdaptiveAvgPool2D((3, 4))),
            "-global": (IMAGE, g.AdaptiveAvgPool2D),
            "-even": (IMAGE, lambda: g.AdaptiveAvgPool2D((7, 3))),
        },
    ),
    g.AdaptiveAvgPool1D: LayerRow(
        pool_adaptively_numpy,
        lambda call: F.adaptive_avg_pool1d(call.x, call.layer.output_size),
        {"": (SERIES, lambda: g.AdaptiveAvgPool1D(4)), "-growing": (SERIES, lambda: g.AdaptiveAvgPool1D(15))},
    ),
    g.Concat: LayerRow(
        lambda call: np.concatenate(call.inputs, 1),
        lambda call: torch.cat(call.inputs, 1),
        {"": (IMAGE, g.Concat), "-flat": (FLAT, g.Concat)},
    ),
}
