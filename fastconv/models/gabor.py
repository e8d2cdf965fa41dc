"""A bank of oriented Gabor filters, as a frozen first layer or as initial weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastconv.graph import Conv2D, Input
from fastconv.graph.layer import validate_float, validate_int

type ConvOption = Any  # the value of a keyword argument of Conv2D

SIGMA_PER_WAVELENGTH = 0.56  # gives a bandwidth of one octave


def gabor_bank(
    size: int = 7,
    orientations: int = 4,
    wavelengths: Sequence[float] = (4.0,),
    phases: Sequence[float] = (0.0, np.pi / 2),
    channels: int = 1,
) -> NDArray[np.float32]:
    """Weights of shape (filters, channels, size, size), ordered by wavelength, then orientation, then phase.

    Each filter has zero mean, unit L2 norm and a bandwidth of one octave. Orientation 0 responds to vertical stripes.
    """
    size = validate_int("size", size, 2)
    y, x = np.indices((size, size)) - (size - 1) / 2
    filters = []
    for wavelength in wavelengths:
        sigma = SIGMA_PER_WAVELENGTH * validate_float("each of wavelengths", wavelength, 2.0)
        envelope = np.exp(-(y**2 + x**2) / (2 * sigma**2))
        for angle in np.arange(validate_int("orientations", orientations)) * np.pi / orientations:
            for phase in phases:
                carrier = np.cos(2 * np.pi * (x * np.cos(angle) + y * np.sin(angle)) / wavelength + phase)
                filters.append(envelope * (carrier - np.average(carrier, weights=envelope)))
    bank = np.repeat(np.array(filters)[:, None], validate_int("channels", channels), axis=1)
    norms = np.sqrt((bank**2).sum((1, 2, 3), keepdims=True))
    return (bank / np.maximum(norms, 1e-6)).astype(np.float32)


def gabor_layer(bank: NDArray[Any] | None = None, *, trainable: bool = False, **conv_options: ConvOption) -> Conv2D:
    """A Conv2D without bias whose weight is `bank`, by default gabor_bank(). `conv_options` are passed to Conv2D."""
    bank = gabor_bank() if bank is None else bank
    layer = Conv2D(len(bank), bank.shape[2:], bias=False, trainable=trainable, **conv_options)
    input_size = np.multiply(bank.shape[2:], layer.dilation).tolist()
    layer(Input((bank.shape[1], *input_size)))  # the first call creates the parameters
    layer.parameters["weight"].value = bank
    return layer
