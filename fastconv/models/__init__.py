"""Preset models, each with its preprocessing, loss and recipe; RBF codes; and Gabor filters."""

from fastconv.models.backbones import (
    BACKBONES,
    efficientnet_b0,
    mobilenet_v2,
    mobilenet_v3_large,
    mobilenet_v3_small,
    resnet18,
    resnet34,
    resnet50,
)
from fastconv.models.codes import character_codes, error_correcting_codes, random_codes
from fastconv.models.gabor import gabor_bank, gabor_layer
from fastconv.models.presets import (
    C3_CONNECTIONS,
    PRESETS,
    convnet,
    lenet5,
    lenet_relu,
    mlp,
    resnet8,
    tdnn,
    textbook,
    vgg,
)
from fastconv.models.recipes import DISTORTIONS, RECIPES
from fastconv.models.selection import for_data
