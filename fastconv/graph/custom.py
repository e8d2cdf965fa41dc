"""The base class of user-defined layers."""

from collections.abc import Callable
from typing import ClassVar

from fastconv.graph.layer import Layer, WeightLayout


class CustomLayer(Layer):
    """Subclass this, as a dataclass if the layer has settings, and give it two `@njit` static methods.

        forward(x, y, *parameters)                            write y
        backward(x, y, dy, dx, *parameters, *gradients)       write dx; accumulate into the gradients

    All are C-contiguous float32 arrays. x and y are a micro-batch, (n, ...), whose samples must be processed
    independently; dx and the gradients start at zero. The parameters are in the order that `declare` returns them.
    Override `output_shape` if the layer changes the shape.
    """

    forward: ClassVar[Callable[..., None]]
    backward: ClassVar[Callable[..., None]]

    weight_layout = WeightLayout.FLAT
