"""The ImageNet backbones as presets, from scratch or with timm's pretrained weights."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fastconv.errors import FastconvError
from fastconv.formats.archive import NamedArrays, translate_read_errors
from fastconv.formats.atomic import PathLike
from fastconv.formats.checkpoint_schema import PRETRAINED_NOTE
from fastconv.graph import BatchNorm, Dense, Graph, Input, Preprocessing, Shape
from fastconv.models.architectures import (
    EFFICIENTNET_B0,
    MOBILENET_V2,
    MOBILENET_V3_LARGE,
    MOBILENET_V3_SMALL,
    Architecture,
    ResNet,
)
from fastconv.models.presets import Classes, configure_preset, count_outputs, pad_image_shape
from fastconv.models.recipes import BACKBONE_RECIPE, FINE_TUNING_RECIPE
from fastconv.models.weight_files import fetch_weights, read_weights, resolve_weights_path
from fastconv.training import Model, Recipe

type Pretrained = bool | PathLike  # whether to download the weights, or a local file of them

IMAGENET_SHAPE = (3, 224, 224)
IMAGENET_CLASS_COUNT = 1000
IMAGENET_MEAN = (0.485, 0.456, 0.406)  # of red, green and blue in 0..1
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True, repr=False)
class Backbone:
    """A preset that is called like the others, with the further argument `pretrained`.

    That is True for the weights in the Hugging Face `repository`, False for random ones, or the path of a safetensors
    file with timm's keys. The file's last layer is used if it has as many outputs as `classes`, and is otherwise new.
    """

    name: str
    architecture: Architecture
    repository: str
    fine_tuning_lr: float  # the ResNets' weights underfit at rates that degrade MobileNet V3's

    def __call__(
        self,
        input_shape: Shape = IMAGENET_SHAPE,
        classes: Classes = IMAGENET_CLASS_COUNT,
        seed: int | None = 0,
        pretrained: Pretrained = True,
    ) -> Model:
        if not isinstance(pretrained, bool | np.bool_ | str | os.PathLike):
            raise FastconvError(f"pretrained must be True, False or a safetensors file's path, not {pretrained!r:.100}")
        input_node = Input(pad_image_shape(self.name, input_shape, 1))
        head = Dense(count_outputs(classes), name=self.architecture.head_name)
        model = Model(input_node, head(self.architecture.build_features(input_node)), seed=seed)
        configure_preset(self.name, model, input_shape, classes, make_imagenet_preprocessing(input_shape[0]))
        model.recipe = self.fine_tuning_recipe if pretrained else BACKBONE_RECIPE
        if isinstance(pretrained, str | os.PathLike):
            path = resolve_weights_path(pretrained)
            self._load_weights(model, path)
            model.notes[PRETRAINED_NOTE] = path.name  # a saved model reveals none of the user's directories
        elif pretrained:
            self._load_weights(model, fetch_weights(self.repository))
            model.notes[PRETRAINED_NOTE] = self.repository
        return model

    def __repr__(self) -> str:
        return f"<preset {self.name}>"

    @property
    def fine_tuning_recipe(self) -> Recipe:
        return FINE_TUNING_RECIPE.override(lr=self.fine_tuning_lr)

    def _load_weights(self, model: Model, path: Path) -> None:
        weights = read_weights(path)
        if mismatch := self._find_mismatch(weights):
            names = [backbone.name for backbone in BACKBONES.values() if not backbone._find_mismatch(weights)]
            cause = f"it has those of {names[0]}" if names else mismatch
            raise FastconvError(f"{path} does not have the weights of timm's {self.name}: {cause}")
        stem_key = f"{self.architecture.stem_name}.weight"
        head_key = f"{self.architecture.head_name}.weight"
        if head_key not in weights or weights[head_key].shape != model.graph.parameters[head_key].shape:
            weights = self._remove_head(weights)
        with translate_read_errors(path):
            weights[stem_key] = _adapt_stem(weights[stem_key], model.input_shape[0])
            model.load_state_dict(weights, strict=False)

    def _remove_head(self, weights: NamedArrays) -> NamedArrays:
        return {key: value for key, value in weights.items() if not key.startswith(f"{self.architecture.head_name}.")}

    def _find_mismatch(self, weights: NamedArrays) -> str | None:
        """The first difference from the architecture, other than in the head and the number of input channels."""
        stem = weights.get(f"{self.architecture.stem_name}.weight")
        channel_count = stem.shape[1] if stem is not None and stem.ndim == 4 and stem.size else 3
        parameters = Graph(self.architecture.build_features(Input((channel_count, 1, 1)))).parameters
        for key, parameter in parameters.items():
            if key in weights and weights[key].shape != parameter.shape:
                return f"{key!r} has shape {weights[key].shape}, not {parameter.shape}"
            if key not in weights and not key.endswith(f".{BatchNorm.step_counter_role}"):
                return f"{key!r} is missing"
        return next((f"{key!r} is unexpected" for key in self._remove_head(weights) if key not in parameters), None)


resnet18 = Backbone("resnet18", ResNet((2, 2, 2, 2)), "timm/resnet18.a1_in1k", 0.002)
resnet34 = Backbone("resnet34", ResNet((3, 4, 6, 3)), "timm/resnet34.a1_in1k", 0.002)
resnet50 = Backbone("resnet50", ResNet((3, 4, 6, 3), has_bottleneck=True), "timm/resnet50.a1_in1k", 0.002)
mobilenet_v2 = Backbone("mobilenet-v2", MOBILENET_V2, "timm/mobilenetv2_100.ra_in1k", 0.001)
mobilenet_v3_small = Backbone("mobilenet-v3-small", MOBILENET_V3_SMALL, "timm/mobilenetv3_small_100.lamb_in1k", 0.0005)
mobilenet_v3_large = Backbone("mobilenet-v3-large", MOBILENET_V3_LARGE, "timm/mobilenetv3_large_100.ra_in1k", 0.0005)
efficientnet_b0 = Backbone("efficientnet-b0", EFFICIENTNET_B0, "timm/efficientnet_b0.ra_in1k", 0.001)

# The keys are stored in model files and run directories. PRESETS lacks them, so that none of its entries downloads.
BACKBONES = {
    backbone.name: backbone
    for backbone in (
        resnet18,
        resnet34,
        resnet50,
        mobilenet_v2,
        mobilenet_v3_small,
        mobilenet_v3_large,
        efficientnet_b0,
    )
}


def make_imagenet_preprocessing(channel_count: int) -> Preprocessing:
    """Standardises pixels in 0..255. Grey has the average statistics, and other channels cycle through RGB."""
    statistics = np.array([IMAGENET_MEAN, IMAGENET_STD])
    if channel_count == 1:
        statistics = statistics.mean(1, keepdims=True)
    mean, std = statistics[:, np.arange(channel_count) % 3]
    return Preprocessing(tuple(1 / (255 * std)), tuple(-mean / std), raw_range=(0, 255))


def _adapt_stem(weight: np.ndarray, channel_count: int) -> np.ndarray:
    """(filters, C, k, k) for `channel_count` channels, by timm's rule: sum them for grey, else repeat and rescale."""
    source_count = weight.shape[1]
    if channel_count == 1:
        return weight.sum(1, np.float32, keepdims=True)
    return weight[:, np.arange(channel_count) % source_count] * np.float32(source_count / channel_count)
