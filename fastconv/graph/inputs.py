"""Preprocessing and augmentation: the transforms applied to a sample before the graph's input."""

from dataclasses import dataclass, fields

import numpy as np

from fastconv.errors import FastconvError
from fastconv.graph.layer import validate_float, validate_int
from fastconv.graph.parameter import FLOAT32_MAX, Shape


@dataclass(frozen=True)
class Preprocessing:
    """The graph's input is sample * scale + offset. Each is one number, or one for each channel or feature.

    Samples of `raw_shape`, smaller than the graph's input, are first centred by padding with raw zeros
    (an odd pixel goes after). `raw_range` is the (min, max) of the raw values that the model expects.
    `background` is "dark" or "light" for a model whose greyscale training images all had such a background.
    """

    scale: float | tuple[float, ...] = 1.0
    offset: float | tuple[float, ...] = 0.0
    raw_shape: Shape | None = None
    raw_range: tuple[float, float] | None = None
    background: str | None = None

    def __post_init__(self) -> None:
        if self.background not in ("dark", "light", None):
            raise FastconvError(f'background must be "dark", "light" or None, not {self.background!r:.60}')
        for name in "scale", "offset", "raw_range":
            if (value := getattr(self, name)) is not None:
                values = tuple(validate_float(name, item) for item in np.ravel(value).tolist())
                if name != "raw_range" and any(abs(item) > FLOAT32_MAX for item in values):
                    raise FastconvError(f"the preprocessing's {name} is too large for float32: {value}")
                object.__setattr__(self, name, values if np.ndim(value) else values[0])
        if self.raw_shape is not None:
            object.__setattr__(self, "raw_shape", tuple(validate_int("raw_shape", size) for size in self.raw_shape))


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Random transforms of each training sample, drawn uniformly within +- each amount. The fill value is raw zero.

    shift     pixels or time steps; rounded to integers unless an option below `flip` is also set
    flip      mirror half of the samples left to right
    rotate    degrees
    scale     relative size: 0.1 is 90% to 110%
    squeeze   relative width, with the opposite change in height
    shear     horizontal displacement for each pixel of height
    elastic   the standard deviation, in pixels, of a displacement field that is smooth over `smoothness` pixels
    """

    shift: float = 0.0
    flip: bool = False
    rotate: float = 0.0
    scale: float = 0.0
    squeeze: float = 0.0
    shear: float = 0.0
    elastic: float = 0.0
    smoothness: float = 4.0

    def __post_init__(self) -> None:
        bounds = {"scale": (0.0, 0.9), "squeeze": (0.0, 0.9), "smoothness": (1.0, 1e4)}
        for field in fields(self):
            validate_float(field.name, getattr(self, field.name), *bounds.get(field.name, (0.0, 1e4)))

    @property
    def needs_interpolation(self) -> bool:
        """Whether samples must be interpolated."""
        return any((self.rotate, self.scale, self.squeeze, self.shear, self.elastic))
