"""Mutation of a built model: a revision counter for the allowed changes, and containers that reject the others."""

import itertools
from typing import NoReturn

from fastconv.errors import FastconvError


class Revision:
    """`current` changes with any setting of any layer, so a cached plan is checked with one comparison."""

    current = 0
    _counter = itertools.count(1)

    @classmethod
    def increment(cls) -> int:
        revision = next(cls._counter)
        cls.current = revision
        return revision


def _reject_mutation(container: object, *arguments: object, **keywords: object) -> NoReturn:
    raise FastconvError(
        "a model's layers and parameters cannot be added, removed or replaced in place; "
        "build a new model, or assign to layer.parameters[ROLE].value"
    )


class ReadOnlyDict[K, V](dict[K, V]):
    """A dict that raises on mutation. Unlike a mappingproxy, it can be pickled."""

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _reject_mutation

    def __reduce__(self) -> tuple[type, tuple[dict[K, V]]]:
        return type(self), (dict(self),)


class ReadOnlyList[T](list[T]):
    """A list that raises on mutation. Its slices and sums are ordinary lists."""

    __setitem__ = __delitem__ = append = clear = extend = insert = pop = remove = reverse = sort = _reject_mutation

    def __reduce__(self) -> tuple[type, tuple[list[T]]]:
        return type(self), (list(self),)
