"""Stochastic depth, which modules write out as a random factor for each sample."""

import math
from typing import NamedTuple

from fastconv import graph as g
from fastconv.errors import FastconvError
from fastconv.formats.importing import pointwise
from fastconv.formats.importing.builder import GraphBuilder
from fastconv.formats.importing.views import View

RANDOM_NUMBERS_MESSAGE = "random numbers are supported only in dropout, and as the mask of stochastic depth"


class Uniform(NamedTuple):
    """Random numbers in offset..offset + 1."""

    shape: tuple[int, ...]
    offset: float = 0.0


class BernoulliMask(NamedTuple):
    """`value` with `probability`, and otherwise zero."""

    shape: tuple[int, ...]
    probability: float
    value: float = 1.0


def transform_random(operation: str, source: Uniform | BernoulliMask, number: object) -> Uniform | BernoulliMask:
    """The result of an operation on random numbers, with `number` as its second operand."""
    match operation, source, number:
        case ("to" | "type_as" | "_to_copy" | "detach", _, _):
            return source
        case "add", Uniform(), int() | float() as offset:
            return source._replace(offset=source.offset + offset)
        case "floor", Uniform(offset=offset), _ if 0 <= offset <= 1:
            return BernoulliMask(source.shape, offset)
        case "lt" | "le" | "gt" | "ge", Uniform(offset=0), int() | float() as threshold:
            return BernoulliMask(source.shape, threshold if operation in ("lt", "le") else 1 - threshold)
        case "mul" | "div", BernoulliMask(value=value), int() | float() as factor:
            return source._replace(value=value * factor if operation == "mul" else value / factor)
    raise FastconvError(RANDOM_NUMBERS_MESSAGE)


def apply_mask(builder: GraphBuilder, view: View, mask: BernoulliMask, batch_size: int) -> View:
    if mask.shape != (batch_size,) + (1,) * view.rank:
        raise FastconvError(
            f"a random mask of shape {mask.shape} is not supported: it must have one value for each sample"
        )
    mean = mask.value * mask.probability
    if mask.probability and not math.isclose(mean, 1):  # the module may have divided the tensor instead of the mask
        view = pointwise.apply_affine(builder, view, mean, 0.0)
    return pointwise.apply_dropout(builder, g.DropPath(round(1 - mask.probability, 12)), view)
