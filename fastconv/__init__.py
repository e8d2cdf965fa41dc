"""Fast training of convolutional networks on a CPU.

Each name is imported on its first use, so that `import fastconv` loads neither NumPy nor Numba.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastconv.version import __version__

if TYPE_CHECKING:
    import fastconv.data as data
    import fastconv.kernels as kernels
    import fastconv.models as models
    from fastconv.data import load_data
    from fastconv.errors import FastconvError, LimitError, ShapeError
    from fastconv.executor import profile
    from fastconv.graph import *
    from fastconv.training import (
        SDLM,
        SGD,
        Adadelta,
        Adam,
        AdamW,
        Callback,
        Constant,
        Cosine,
        DivergenceError,
        EarlyStopping,
        History,
        KeepBest,
        Model,
        OneCycle,
        Piecewise,
        Profiler,
        Recipe,
        ReduceLROnPlateau,
        RMSprop,
        Run,
        Schedule,
        Sequential,
        StepDecay,
        TensorBoard,
        from_torch,
        load,
        rejection_curve,
    )

_SUBPACKAGES = ("data", "kernels", "models")
_EXPORTS = {
    "data": "load_data",
    "errors": "FastconvError LimitError ShapeError",
    "executor": "profile",
    "graph": "Augmentation CustomLayer CustomLoss Input Layer Loss Parameter Preprocessing",
    "training": (
        "SDLM SGD Adadelta Adam AdamW Callback Constant Cosine DivergenceError EarlyStopping History KeepBest Model "
        "OneCycle Piecewise Profiler Recipe ReduceLROnPlateau RMSprop Run Schedule Sequential StepDecay TensorBoard "
        "from_torch load rejection_curve"
    ),
}
_MODULE_BY_NAME = {name: module for module, names in _EXPORTS.items() for name in names.split()}
# For the names of Keras and PyTorch that Python's own spelling suggestions do not lead from.
_HINTS = {
    "Linear": "Dense",
    "Activation": 'the activation\'s own layer, such as ReLU, or activation="relu"',
    "Concatenate": "Concat",
    "DepthwiseConv2D": "Conv2D(channels, kernel_size, groups=channels)",
    "SeparableConv2D": "Conv2D(channels, kernel_size, groups=channels), then Conv2D(filters, 1)",
    "Rescaling": "Preprocessing(scale, offset), or ScaleShift",
    "LearningRateScheduler": "fit(schedule=function)",
    "ModelCheckpoint": "fit(checkpoint=path), and KeepBest",
    "LayerNormalization": "LayerNorm",
    "GroupNormalization": "GroupNorm",
    **dict.fromkeys(("BatchNormalization", "BatchNorm1d", "BatchNorm2d"), "BatchNorm"),
    **dict.fromkeys(("Dropout1d", "Dropout2d", "SpatialDropout1D", "SpatialDropout2D"), "SpatialDropout"),
    **dict.fromkeys(("layers", "nn", "optim", "optimizers", "callbacks"), "the class itself, such as fc.Conv2D"),
    **{
        foreign.format(rank): own.format(rank)
        for rank in (1, 2)
        for foreign, own in {
            "MaxPooling{}D": "MaxPool{}D",
            "AveragePooling{}D": "AvgPool{}D",
            "GlobalAveragePooling{}D": "GlobalAvgPool{}D",
            "GlobalMaxPooling{}D": "GlobalMaxPool{}D",
            "Conv{}DTranspose": "ConvTranspose{}D",
            "UpSampling{}D": "Upsample{}D",
            "ZeroPadding{}D": "Pad",
            "Cropping{}D": "Slice",
        }.items()
    },
}

type _Export = Any  # a public class, function or subpackage, or the list __all__


def _get_layer_types() -> dict[str, type]:
    return import_module("fastconv.graph").LAYERS


def __getattr__(name: str) -> _Export:
    if name in _SUBPACKAGES:
        return import_module(f"fastconv.{name}")
    if name == "__all__":
        return [*_MODULE_BY_NAME, *_SUBPACKAGES, *_get_layer_types()]
    if name not in _MODULE_BY_NAME and not (name[:1].isupper() and name in _get_layer_types()):
        hint = f"; use {_HINTS[name]}" if name in _HINTS else ""
        raise AttributeError(f"module 'fastconv' has no attribute {name!r}{hint}")
    module = import_module(f"fastconv.{_MODULE_BY_NAME.get(name, 'graph')}")
    value = getattr(module, name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__getattr__("__all__")})
