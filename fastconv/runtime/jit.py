"""JIT decorators. They set every flag that Numba would otherwise inherit from a caller."""

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from numba import types
from numba.core.registry import CPUDispatcher
from numba.extending import register_jitable

from fastconv.runtime import integers
from fastconv.runtime.cache import FunctionCache
from fastconv.runtime.type_aliases import Dispatcher, NumbaType, PythonFunction

_COMMON_FLAGS = {"fastmath": False, "error_model": "numpy", "boundscheck": False, "no_cfunc_wrapper": True}


@contextmanager
def _reraise_lost_interrupt() -> Iterator[None]:
    """LLVM calls back into Python through ctypes, which discards a KeyboardInterrupt that is raised there."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    interrupts = []
    previous_hook = sys.unraisablehook

    def handle_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            interrupts.append(unraisable.exc_value)
        else:
            previous_hook(unraisable)

    sys.unraisablehook = handle_unraisable
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook
        if interrupts:
            raise KeyboardInterrupt


class _NonLiteralDispatcher(CPUDispatcher):
    """Drops literal types from calls, for each of which Numba would compile the callee again."""

    def get_call_template(self, args: tuple[NumbaType, ...], kws: dict[str, NumbaType]) -> tuple[object, ...]:
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)

    def compile(self, signature: object) -> object:
        with _reraise_lost_interrupt():
            return super().compile(signature)


def _make_dispatcher(
    function: PythonFunction, variant: tuple[object, ...], *, cache: bool, **flags: object
) -> Dispatcher:
    # Numba names symbols by qualified name, so cached variants of one closure would collide.
    function.__qualname__ = "_".join(map(str, (function.__name__, *variant)))
    dispatcher = _NonLiteralDispatcher(function, targetoptions={"nopython": True, **_COMMON_FLAGS, **flags})
    if cache:
        dispatcher._cache = FunctionCache(f"{function.__module__}.{function.__qualname__}")
    return dispatcher


def jit_inline(function: PythonFunction, *variant: object) -> Dispatcher:
    """A function that LLVM inlines into its compiled callers."""
    return _make_dispatcher(function, variant, cache=False, forceinline=True, no_cpython_wrapper=True)


def always_inline(function: PythonFunction) -> Dispatcher:
    """A function that Numba inlines into its one caller. Separate compilation would optimise its callees once more."""
    return _make_dispatcher(function, (), cache=False, inline="always", no_cpython_wrapper=True)


def jit_internal(function: PythonFunction, *variant: object) -> Dispatcher:
    """A cached function that only compiled code calls. `variant` lists the constants that it closes over."""
    return _make_dispatcher(function, variant, cache=True, no_cpython_wrapper=True)


def jit_entry(function: PythonFunction, *variant: object, parallel: bool = False) -> Dispatcher:
    """A cached function that Python can call too. It releases the GIL."""
    return _make_dispatcher(function, variant, cache=True, nogil=True, parallel=parallel)


def get_function_address(dispatcher: Dispatcher, arg_types: tuple[NumbaType, ...]) -> int:
    """Compile or load the overload for `arg_types`, and return the address of its code."""
    dispatcher.compile(arg_types)
    result = dispatcher.overloads[arg_types]
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


def register_jittable_functions(module: ModuleType) -> None:
    """Make the plain Python functions that `module` defines callable from compiled code, which inlines them."""
    for function in vars(module).values():
        if inspect.isfunction(function) and function.__module__ == module.__name__:
            register_jitable(forceinline=True, no_cpython_wrapper=True, **_COMMON_FLAGS)(function)


register_jittable_functions(integers)
