"""Keras' and PyTorch's keywords on layer constructors: those that mean the same work, and the others get a hint."""

import difflib
import inspect
from collections.abc import Callable, Mapping

from fastconv.errors import FastconvError

EQUIVALENT_KEYWORDS = {
    "pool_size": "kernel_size",
    "strides": "stride",
    "dilation_rate": "dilation",
    "use_bias": "bias",
    "epsilon": "eps",
    "interpolation": "mode",
    "target_shape": "shape",
    "alpha": "negative_slope",
    "p": "rate",
    "out_channels": "filters",
    "out_features": "units",
    "num_groups": "groups",
}
INFERRED_SIZE_HINT = "a layer infers its input's size, so give only that of its output"
KEYWORD_HINTS = {
    **dict.fromkeys(("input_shape", "input_dim"), "give input_shape, channels first, to fc.Sequential"),
    **dict.fromkeys(("in_channels", "in_features", "num_features", "num_channels"), INFERRED_SIZE_HINT),
    **dict.fromkeys(("kernel_regularizer", "bias_regularizer"), "give weight_decay to the optimizer"),
    **dict.fromkeys(("kernel_initializer", "bias_initializer"), 'use init="pytorch", "he" or "lecun"'),
    **dict.fromkeys(("axis", "dim"), "it works on the channels, which are the first axis of a sample"),
    "data_format": "layers are channels first, and x may have its channels first or last",
    "size": "use scale_factor for a factor, or output_size for a size",
    "inplace": "the compiler decides what runs in place",
    "max_value": "use fc.ReLU6() or fc.Clip(0, max_value)",
    "seed": "give seed to the model and to fit",
}
# {Keras' name: the layer's class name, and its arguments}
ACTIVATIONS: dict[str, tuple[str, tuple[float, ...]]] = {
    "relu": ("ReLU", ()),
    "relu6": ("ReLU6", ()),
    "leaky_relu": ("LeakyReLU", (0.2,)),
    "elu": ("ELU", ()),
    "gelu": ("GELU", ()),
    "silu": ("SiLU", ()),
    "swish": ("SiLU", ()),
    "hard_silu": ("Hardswish", ()),
    "hard_swish": ("Hardswish", ()),
    "hard_sigmoid": ("Hardsigmoid", ()),
    "sigmoid": ("Sigmoid", ()),
    "tanh": ("Tanh", ()),
    "softmax": ("Softmax", ()),
    "log_softmax": ("LogSoftmax", ()),
}


def translate_keywords(
    class_name: str, constructor: Callable[..., None], positional_count: int, keywords: Mapping[str, object]
) -> dict[str, object]:
    """`keywords` under the names of `constructor`'s parameters. Raises if the call would not fit its signature."""
    signature = inspect.signature(constructor)
    names = list(signature.parameters)[1:]
    translated = {}
    for keyword, value in keywords.items():
        name = keyword if keyword in names else EQUIVALENT_KEYWORDS.get(keyword)
        if name not in names:
            nearest = difflib.get_close_matches(keyword, names, 1)
            hint = f"did you mean {nearest[0]}?" if nearest else f"its arguments are {', '.join(names)}"
            raise FastconvError(f"{class_name} has no argument {keyword!r}; {KEYWORD_HINTS.get(keyword, hint)}")
        if name in translated:
            raise FastconvError(f"{class_name} got {name} twice, once as {keyword}={value!r:.60}")
        translated[name] = value
    try:
        signature.bind(None, *[None] * positional_count, **translated)
    except TypeError as error:
        positional = [name for name in names if signature.parameters[name].kind is not inspect.Parameter.KEYWORD_ONLY]
        hint = f"; {INFERRED_SIZE_HINT}, and the other settings by keyword" * (positional_count > len(positional))
        raise FastconvError(f"{class_name}({', '.join(positional)}): {error}{hint}") from None
    return translated
