"""The ImageNet architectures. Layers have the names of timm's modules, so that the state_dict keys are timm's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from fastconv.graph import (
    AdaptiveAvgPool2D,
    Add,
    BatchNorm,
    Conv2D,
    Flatten,
    GlobalAvgPool2D,
    Hardsigmoid,
    Hardswish,
    Layer,
    MaxPool2D,
    Multiply,
    Node,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
)

type Activation = type[Layer]


@dataclass(frozen=True)
class ResNet:
    """He et al. (2016). As in torchvision, a bottleneck block has its stride in the 3 x 3 convolution."""

    block_counts: tuple[int, ...]  # of each stage
    has_bottleneck: bool = False

    stem_name: ClassVar[str] = "conv1"
    head_name: ClassVar[str] = "fc"

    def build_features(self, x: Node) -> Node:
        """(C, H, W) -> (features,)"""
        x = _apply_conv_bn(x, (self.stem_name, "bn1"), 64, 7, 2, ReLU)
        x = MaxPool2D(3, 2, padding=1, name="maxpool")(x)
        for stage, block_count in enumerate(self.block_counts):
            for block in range(block_count):
                stride = 2 if stage and not block else 1
                x = self._apply_block(x, f"layer{stage + 1}.{block}", 64 << stage, stride)
        return GlobalAvgPool2D(name="global_pool")(x)

    def _apply_block(self, x: Node, name: str, width: int, stride: int) -> Node:
        # (filters, kernel_size, stride) of each convolution
        if self.has_bottleneck:
            convolutions = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        else:
            convolutions = [(width, 3, stride), (width, 3, 1)]
        residual = x
        for number, settings in enumerate(convolutions, 1):
            activation = ReLU if number < len(convolutions) else None
            residual = _apply_conv_bn(residual, (f"{name}.conv{number}", f"{name}.bn{number}"), *settings, activation)
        assert residual.layer is not None
        residual.layer.parameters["weight"].value = np.zeros(residual.shape[0])  # the block starts as its shortcut
        if stride > 1 or residual.shape != x.shape:
            x = _apply_conv_bn(x, (f"{name}.downsample.0", f"{name}.downsample.1"), residual.shape[0], 1, stride)
        return ReLU(name=f"{name}.act")(Add(name=f"{name}.add")(residual, x))


class Blocks(NamedTuple):
    """`block_count` inverted residual blocks, of which the first has the stride."""

    stage: int
    block_count: int
    expansion: float  # the depthwise convolution's channels over the block's input channels
    kernel_size: int
    stride: int
    filters: int
    activation: Activation
    has_squeeze_excite: bool = False


@dataclass(frozen=True)
class MobileNet:
    """Inverted residual blocks between a stem and a 1 x 1 convolution: MobileNet V2 and V3, and EfficientNet."""

    stem_filters: int
    activation: Activation  # outside the blocks
    blocks: Sequence[Blocks]
    final_filters: int
    pooled_filters: int | None = None  # MobileNet V3 has another convolution after the global pooling

    stem_name: ClassVar[str] = "conv_stem"
    head_name: ClassVar[str] = "classifier"

    def build_features(self, x: Node) -> Node:
        """(C, H, W) -> (features,)"""
        x = _apply_conv_bn(x, (self.stem_name, "bn1"), self.stem_filters, 3, 2, self.activation)
        stages: dict[int, list[Blocks]] = {}
        for row in self.blocks:
            stages.setdefault(row.stage, []).extend([row] + [row._replace(stride=1)] * (row.block_count - 1))
        for stage, rows in stages.items():
            for index, row in enumerate(rows):
                x = self._apply_block(x, f"blocks.{stage}.{index}", row)
        if self.pooled_filters is None:
            x = _apply_conv_bn(x, ("conv_head", "bn2"), self.final_filters, 1, 1, self.activation)
            return GlobalAvgPool2D(name="global_pool")(x)
        name = f"blocks.{len(stages)}.0"
        x = _apply_conv_bn(x, (f"{name}.conv", f"{name}.bn1"), self.final_filters, 1, 1, self.activation)
        x = AdaptiveAvgPool2D(1, name="global_pool")(x)
        x = Conv2D(self.pooled_filters, 1, init="he", name="conv_head")(x)
        return Flatten(name="flatten")(self.activation(name="act2")(x))

    def _apply_block(self, x: Node, name: str, row: Blocks) -> Node:
        input_channels = x.shape[0]
        width = _round_channels(input_channels * row.expansion)
        bn_names = (f"{name}.bn{number}" for number in (1, 2, 3))
        y = x
        if has_expansion := row.expansion > 1:
            y = _apply_conv_bn(y, (f"{name}.conv_pw", next(bn_names)), width, 1, 1, row.activation)
        names = f"{name}.conv_dw", next(bn_names)
        y = _apply_conv_bn(y, names, width, row.kernel_size, row.stride, row.activation, groups=width)
        if row.has_squeeze_excite and self.pooled_filters:
            y = _apply_squeeze_excite(y, f"{name}.se", _round_channels(width / 4), ReLU, Hardsigmoid)
        elif row.has_squeeze_excite:
            y = _apply_squeeze_excite(y, f"{name}.se", input_channels // 4, row.activation, Sigmoid)
        y = _apply_conv_bn(y, (f"{name}.conv_pwl" if has_expansion else f"{name}.conv_pw", next(bn_names)), row.filters)
        return Add(name=f"{name}.add")(y, x) if row.stride == 1 and row.filters == input_channels else y


type Architecture = ResNet | MobileNet

# Sandler et al. (2018)
MOBILENET_V2 = MobileNet(
    stem_filters=32,
    activation=ReLU6,
    blocks=(
        Blocks(0, 1, 1, 3, 1, 16, ReLU6),
        Blocks(1, 2, 6, 3, 2, 24, ReLU6),
        Blocks(2, 3, 6, 3, 2, 32, ReLU6),
        Blocks(3, 4, 6, 3, 2, 64, ReLU6),
        Blocks(4, 3, 6, 3, 1, 96, ReLU6),
        Blocks(5, 3, 6, 3, 2, 160, ReLU6),
        Blocks(6, 1, 6, 3, 1, 320, ReLU6),
    ),
    final_filters=1280,
)
# Howard et al. (2019)
MOBILENET_V3_SMALL = MobileNet(
    stem_filters=16,
    activation=Hardswish,
    blocks=(
        Blocks(0, 1, 1, 3, 2, 16, ReLU, True),
        Blocks(1, 1, 72 / 16, 3, 2, 24, ReLU),
        Blocks(1, 1, 88 / 24, 3, 1, 24, ReLU),
        Blocks(2, 1, 4, 5, 2, 40, Hardswish, True),
        Blocks(2, 2, 6, 5, 1, 40, Hardswish, True),
        Blocks(3, 2, 3, 5, 1, 48, Hardswish, True),
        Blocks(4, 3, 6, 5, 2, 96, Hardswish, True),
    ),
    final_filters=576,
    pooled_filters=1024,
)
MOBILENET_V3_LARGE = MobileNet(
    stem_filters=16,
    activation=Hardswish,
    blocks=(
        Blocks(0, 1, 1, 3, 1, 16, ReLU),
        Blocks(1, 1, 4, 3, 2, 24, ReLU),
        Blocks(1, 1, 3, 3, 1, 24, ReLU),
        Blocks(2, 3, 3, 5, 2, 40, ReLU, True),
        Blocks(3, 1, 6, 3, 2, 80, Hardswish),
        Blocks(3, 1, 200 / 80, 3, 1, 80, Hardswish),
        Blocks(3, 2, 184 / 80, 3, 1, 80, Hardswish),
        Blocks(4, 2, 6, 3, 1, 112, Hardswish, True),
        Blocks(5, 3, 6, 5, 2, 160, Hardswish, True),
    ),
    final_filters=960,
    pooled_filters=1280,
)
# Tan and Le (2019)
EFFICIENTNET_B0 = MobileNet(
    stem_filters=32,
    activation=SiLU,
    blocks=(
        Blocks(0, 1, 1, 3, 1, 16, SiLU, True),
        Blocks(1, 2, 6, 3, 2, 24, SiLU, True),
        Blocks(2, 2, 6, 5, 2, 40, SiLU, True),
        Blocks(3, 3, 6, 3, 2, 80, SiLU, True),
        Blocks(4, 3, 6, 5, 1, 112, SiLU, True),
        Blocks(5, 4, 6, 5, 2, 192, SiLU, True),
        Blocks(6, 1, 6, 3, 1, 320, SiLU, True),
    ),
    final_filters=1280,
)


def _apply_conv_bn(
    x: Node,
    names: tuple[str, str],
    filters: int,
    kernel_size: int = 1,
    stride: int = 1,
    activation: Activation | None = None,
    groups: int = 1,
) -> Node:
    """`names` are those of the convolution and of the batch norm."""
    conv_name, bn_name = names
    padding = kernel_size // 2
    conv = Conv2D(
        filters, kernel_size, stride=stride, padding=padding, groups=groups, bias=False, init="he", name=conv_name
    )
    x = BatchNorm(name=bn_name)(conv(x))
    return activation(name=f"{bn_name}.act")(x) if activation else x


def _apply_squeeze_excite(x: Node, name: str, width: int, activation: Activation, gate: Activation) -> Node:
    scale = AdaptiveAvgPool2D(1, name=f"{name}.pool")(x)
    scale = activation(name=f"{name}.act")(Conv2D(width, 1, name=f"{name}.conv_reduce")(scale))
    scale = gate(name=f"{name}.gate")(Conv2D(x.shape[0], 1, name=f"{name}.conv_expand")(scale))
    return Multiply(name=name)(x, scale)


def _round_channels(channels: float) -> int:
    """The nearest multiple of 8 that is at least 90% of `channels`."""
    rounded = int(channels + 4) // 8 * 8
    return rounded if rounded >= 0.9 * channels else rounded + 8
