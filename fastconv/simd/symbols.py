"""External symbols, through which a user's `@njit` function calls fastconv's compiled functions.

Static linking would make Numba optimise those functions again for every caller, which takes many seconds.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastconv.runtime import cache
from fastconv.runtime.llvm import INT64, VOID
from fastconv.runtime.resources import get_default_thread_count
from fastconv.runtime.type_aliases import (
    Intrinsic,
    IntrinsicImpl,
    IRBuilder,
    IRValue,
    IRValues,
    Signature,
    TargetContext,
    TypingContext,
)


@dataclass(frozen=True)
class _Symbol:
    """A symbol for the address that `module.function(*arguments)` returns. Calling the instance defines it."""

    module: str
    function: str
    arguments: tuple[str, ...]

    @property
    def name(self) -> str:
        return ".".join((self.module, self.function, *self.arguments))

    def __call__(self) -> None:
        get_address = getattr(importlib.import_module(self.module), self.function)
        binding.add_symbol(self.name, get_address(*self.arguments))

    def __reduce__(self) -> tuple[Callable[..., _Symbol], tuple[object, ...]]:
        return revive, (_get_build_id(), self.module, self.function, self.arguments)


def _get_build_id() -> str:
    return f"{cache.get_cache_directory().name}-{get_default_thread_count()}"


def revive(build_id: str, module: str, function: str, arguments: tuple[str, ...]) -> _Symbol:
    """Unpickle a symbol. Users' Numba caches refer to this function, so its name, module and parameters are fixed.

    Numba treats an OSError as a cache miss, and recompiles.
    """
    if build_id != _get_build_id():
        raise FileNotFoundError(f"compiled for another build of fastconv: {build_id!r}, not {_get_build_id()!r}")
    return _Symbol(module, function, arguments)


def make_address_resolver(get_address: Callable[..., int], *arguments: str) -> Intrinsic:
    """Return the intrinsic that gives `get_address(*arguments)`, evaluated in the process that runs its caller."""
    symbol = _Symbol(get_address.__module__, get_address.__name__, arguments)

    def resolve_address(typingctx: TypingContext) -> IntrinsicImpl:
        def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
            context.active_code_library._reload_init.add(symbol)  # called when a caller loads from Numba's cache
            function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(VOID, []), symbol.name)
            return builder.ptrtoint(function, INT64)

        return types.int64(), codegen

    symbol()
    return intrinsic(resolve_address)
