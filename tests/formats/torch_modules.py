"""Small PyTorch modules that use each supported operator in the ways that people write it."""

import torch
import torch.nn.functional as F
from torch import nn

IMAGE = (4, 9, 8)
SERIES = (4, 12)


class Wrapped(nn.Module):
    """`function(self, x)`, with `members` as attributes."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(context, grad):
        (x,) = context.saved_tensors
        return grad * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, grad):
        return -grad


def after_convolution(function, shape=IMAGE, **members):
    """The function comes after a convolution, so that the gradient passes through it."""
    convolution = (nn.Conv1d, nn.Conv2d)[len(shape) - 2](shape[0], shape[0], 1)
    return nn.Sequential(convolution, Wrapped(function, **members)), shape


def apply_functions(*functions, shape=IMAGE):
    return after_convolution(lambda self, x: torch.cat([function(x).flatten(1) for function in functions], 1), shape)


def make_parameter(*shape):
    return nn.Parameter(torch.rand(shape) + 0.5)


def squeeze_and_excite(self, x):
    batch_size, channels, _, _ = x.size()
    gate = self.linear(F.adaptive_avg_pool2d(x, 1).view(batch_size, channels)).sigmoid()
    return x * gate.view(batch_size, channels, 1, 1).expand_as(x)


def attend_spatially(self, x):
    statistics = torch.cat([x.mean(1, keepdim=True), torch.max(x, 1, keepdim=True)[0]], 1)
    return x * self.convolution(statistics).sigmoid()


def shuffle_and_split(self, x):
    batch_size, channels, height, width = x.shape
    x = (
        x.view(batch_size, 2, channels // 2, height, width)
        .transpose(1, 2)
        .contiguous()
        .view(batch_size, -1, height, width)
    )
    left, right = x.chunk(2, dim=1)
    return torch.cat((left, right.relu()), 1)


def mix_channels_last(self, x):
    y = self.linear(self.norm(x.permute(0, 2, 3, 1)))
    return x + self.gamma * F.gelu(y).permute(0, 3, 1, 2)


def decode_with_skip(self, x):
    y = self.up(F.max_pool2d(x, 2))
    y = F.pad(y, [0, x.size(3) - y.size(3), 0, x.size(2) - y.size(2)])
    return torch.cat([x, y, F.interpolate(F.avg_pool2d(x, 2), size=x.shape[2:], mode="bilinear")], 1)


def make_mnist_example():
    """The structure of PyTorch's MNIST example, narrower and without randomness."""
    layers = nn.Conv2d(1, 4, 3, 1), nn.ReLU(), nn.Conv2d(4, 6, 3, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.0)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(54, 10), nn.LogSoftmax(dim=1)), (1, 10, 10)


MODULES = {
    "mnist": make_mnist_example,
    "activations": lambda: apply_functions(
        *(lambda x, function=function: function(x * 8) for function in (F.relu6, F.silu, F.gelu, F.hardswish)),
        F.hardsigmoid,
        F.hardtanh,
        F.elu,
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: F.leaky_relu(x, 0.2),
        lambda x: x.clamp(min=-0.2),
    ),
    "arithmetic": lambda: apply_functions(
        lambda x: 1 - x / 3,
        lambda x: x - x.mean((2, 3), keepdim=True),
        lambda x: -(x**2),
        lambda x: torch.add(x, x.tanh(), alpha=2),
    ),
    "pooling": lambda: apply_functions(
        lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True),
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        lambda x: F.avg_pool2d(x, x.shape[2:]),
        lambda x: F.adaptive_avg_pool2d(x, (3, 2)),
        lambda x: F.adaptive_max_pool2d(x, 1),
        lambda x: x.mean(3).mean(2),
        lambda x: x.flatten(2).amax(-1),
        lambda x: x.sum((2, 3)) / 10,
    ),
    "resampling": lambda: apply_functions(
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
        lambda x: F.interpolate(x, size=(5, 11), mode="bilinear"),
        lambda x: x.repeat(1, 2, 1, 1),
    ),
    "padding": lambda: apply_functions(
        lambda x: F.pad(x, (1, 2, 3, 0), "reflect"),
        lambda x: F.pad(x, (1, 2, 3, 0), "replicate"),
        lambda x: F.pad(x, (1, -2), value=0.5),
        lambda x: F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 1, 1)),
    ),
    "series": lambda: apply_functions(
        lambda x: x[:, :, -1],
        lambda x: x[:, :, :-2].transpose(1, 2),
        lambda x: x.mean(-1),
        lambda x: F.max_pool1d(x, 3),
        lambda x: F.interpolate(x, scale_factor=2, mode="linear"),
        lambda x: x.softmax(2),
        lambda x: torch.cat(x.split([5, 7], 2)[::-1], 2),
        shape=SERIES,
    ),
    "parts": lambda: apply_functions(
        lambda x: F.glu(x, 1),
        lambda x: x.unbind(1)[2],
        lambda x: torch.zeros_like(x) + x,
        lambda x: torch.cat([x, x.new_zeros(len(x), 2, 9, 8)], 1),
        lambda x: (x.exp(), x)[1],
    ),
    "scalar-gate": lambda: after_convolution(
        lambda self, x: x + self.gate * x.tanh(), gate=nn.Parameter(torch.tensor(0.3))
    ),
    "tied-autoencoder": lambda: (
        Wrapped(
            lambda self, x: F.linear(self.encoder(x).tanh(), self.encoder.weight.t()) @ self.matrix,
            encoder=nn.Linear(5, 3),
            matrix=make_parameter(5, 5),
        ),
        (5,),
    ),
    "custom-swish": lambda: after_convolution(lambda self, x: Swish.apply(x)),
    "squeeze-excite": lambda: after_convolution(squeeze_and_excite, linear=nn.Linear(4, 4)),
    "spatial-attention": lambda: after_convolution(attend_spatially, convolution=nn.Conv2d(2, 1, 3, padding=1)),
    "shuffle": lambda: after_convolution(shuffle_and_split),
    "channels-last": lambda: after_convolution(
        mix_channels_last, norm=nn.LayerNorm(4), linear=nn.Linear(4, 4), gamma=make_parameter(4, 1, 1)
    ),
    "decoder": lambda: after_convolution(decode_with_skip, up=nn.ConvTranspose2d(4, 3, 2, 2)),
    "normalization": lambda: (
        nn.Sequential(
            nn.Conv2d(4, 6, 3, padding="same", padding_mode="circular"),
            nn.GroupNorm(2, 6),
            nn.Conv2d(6, 6, 2, padding="same", groups=2),
            nn.InstanceNorm2d(6, affine=True),
            nn.ReLU(inplace=True),
            nn.BatchNorm2d(6, affine=False),
            nn.Flatten(),
            nn.Linear(432, 5),
            nn.BatchNorm1d(5, momentum=0.3),
            nn.Tanh(),
            nn.LayerNorm(5, bias=False),
        ),
        IMAGE,
    ),
    "generator": lambda: (
        nn.Sequential(nn.Linear(5, 24), nn.Unflatten(1, (4, 6)), nn.ConvTranspose1d(4, 2, 3, 2, 1, 1)),
        (5,),
    ),
    "time-first": lambda: (
        Wrapped(
            lambda self, x: self.head(self.body(x.permute(0, 2, 1)).mean(2)),
            body=nn.Conv1d(3, 4, 3),
            head=nn.Linear(4, 2),
        ),
        (20, 3),
    ),
}
