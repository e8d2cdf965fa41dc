"""One call of an ATen operator, with its arguments by their names in its schema, and the registry of converters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastconv.errors import FastconvError
from fastconv.formats.importing.builder import Constant, GraphBuilder, StateTensor
from fastconv.formats.importing.views import View

type Argument = Any  # a View, a Constant, a number, or a list of those
type Converter = Callable[[Call], Argument]

CONVERTERS: dict[str, Converter] = {}  # by operator name, without the underscore of an in-place form


@dataclass
class Call:
    """One call of an operator on at least one tensor that depends on the input. Its first argument is `view`."""

    builder: GraphBuilder
    operator: str
    description: str
    arguments: dict[str, Argument]
    output_shape: tuple[int, ...]  # of the batch, or of its first output
    batch_size: int
    state: dict[str, StateTensor]
    is_module_training: bool
    has_computed_sizes: Callable[[], bool]  # whether an argument is computed from the input's spatial sizes; slow

    def __getitem__(self, name: str) -> Argument:
        return self.arguments[name]

    @property
    def view(self) -> View:
        first = next(iter(self.arguments.values()))
        if not isinstance(first, View):
            raise FastconvError("its first operand must depend on the input")
        return first

    def get_weight(self, name: str) -> Argument:
        """A Constant, or None for an optional one that is absent."""
        if isinstance(self[name], View):
            raise FastconvError(f"its {name} must not depend on the input")
        return self[name]

    def get_number(self, name: str) -> Argument:
        if isinstance(self[name], View | Constant):
            raise FastconvError(f"its {name} must be a number, not a tensor")
        return self[name]

    def get_sizes(self, name: str) -> list[int]:
        """One value for each spatial axis."""
        sizes = self[name] if isinstance(self[name], list) else [self[name]]
        return sizes * (self.view.rank - 1) if len(sizes) == 1 else sizes

    def require_argument(self, name: str, *expected: Argument) -> None:
        if self.arguments.get(name, expected[0]) not in expected:
            raise FastconvError(f"{name}={self[name]!r:.60} is not supported")


def register_converter(*operators: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register
