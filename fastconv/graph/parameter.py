"""Weights and running statistics."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastconv.errors import FastconvError, ShapeError
from fastconv.graph.mutation import Revision

type Shape = tuple[int, ...]
type Initializer = Callable[[np.random.Generator, Shape], ArrayLike]
type PickleState = dict[str, Any]  # an object's attributes by name

FLOAT32_MAX = float(np.finfo(np.float32).max)

# The bound of each scheme's uniform distribution, as a function of the fan-in.
INIT_BOUNDS: dict[str, Callable[[NDArray[np.float64]], NDArray[Any]]] = {
    "pytorch": lambda fan_in: fan_in**-0.5,
    "lecun": lambda fan_in: (3 / fan_in) ** 0.5,
    "he": lambda fan_in: (6 / fan_in) ** 0.5,
    "paper": lambda fan_in: 2.4 / fan_in,
}


def make_uniform_initializer(init: str, fan_in: ArrayLike) -> Initializer:
    """Samples within the bound of the scheme `init`. `fan_in` is one number, or one for each output channel."""

    def sample_uniform(rng: np.random.Generator, shape: Shape) -> ArrayLike:
        bound = INIT_BOUNDS[init](np.asarray(fan_in, np.float64)).reshape((-1,) + (1,) * (len(shape) - 1))
        return (2 * rng.random(shape, np.float32) - 1) * bound.astype(np.float32)

    return sample_uniform


def make_constant_initializer(value: ArrayLike) -> Initializer:
    return lambda rng, shape: np.broadcast_to(value, shape)


class Parameter:
    """An array of a layer, in PyTorch's layout. It is allocated and initialized when its value is first read.

    `learned` is false for running statistics and fixed centres. `mask` broadcasts against the value and is
    false where a connection is absent; those weights stay zero.
    """

    trainable = True  # False freezes this parameter alone
    keys: tuple[
        str, ...
    ] = ()  # in `state_dict`, in place of LAYER.ROLE; an importer sets them before it builds a graph

    def __init__(
        self,
        shape: Shape,
        initializer: Initializer,
        *,
        learned: bool = True,
        mask: NDArray[np.bool_] | None = None,
        dtype: type = np.float32,
    ) -> None:
        self.shape = shape
        self.initializer = initializer
        self.learned = learned
        self.mask = mask
        self.dtype = dtype
        self.seed: np.random.SeedSequence | None = None
        self.version = 0  # incremented by every assignment, so that stale copies can be detected
        self._value: NDArray[Any] | None = None

    def __setattr__(self, name: str, value: object) -> None:
        if "_value" in vars(self) and name not in ("value", "seed", "trainable", "keys"):
            raise FastconvError(
                f"Parameter.{name} cannot be assigned; assign to its value, or freeze with layer.trainable = False"
            )
        if name == "trainable":
            if not isinstance(value, bool):
                raise FastconvError(f"trainable must be True or False, not {value!r:.100}")
            Revision.increment()
        super().__setattr__(name, value)

    def has_structure_of(self, other: Parameter) -> bool:
        """Whether the shapes and the masks are equal."""
        return self.shape == other.shape and np.array_equal(self.mask, other.mask)  # type: ignore[arg-type]

    @property
    def weight_count(self) -> int:
        """The number of weights, without those of absent connections."""
        size = math.prod(self.shape)
        return size if self.mask is None else size // self.mask.size * int(self.mask.sum())

    @property
    def value(self) -> NDArray[Any]:
        """A read-only array that training may change in place. Copy it to keep it; assign to change it."""
        if self._value is None:
            self.value = self.initializer(np.random.default_rng(self.seed), self.shape)
        assert self._value is not None
        return self._value

    @value.setter
    def value(self, value: ArrayLike) -> None:
        array: NDArray[Any] = np.array(value, self.dtype, order="C")
        if array.shape != self.shape:
            raise ShapeError(f"the parameter has shape {self.shape}, but the value has shape {array.shape}")
        self.bind_value(array if self.mask is None else np.where(self.mask, array, np.float32(0)))

    def bind_value(self, array: NDArray[Any]) -> None:
        """Use `array` as the value without a copy."""
        array.flags.writeable = False
        vars(self).update(_value=array, version=self.version + 1)

    def __getstate__(self) -> PickleState:
        return {**self.__dict__, "_value": self.value, "initializer": None}  # a closure does not pickle

    def __setstate__(self, state: PickleState) -> None:
        vars(self).update(state)
        self.bind_value(self.value)  # a copied array is writeable, and a write in place would not change `version`
