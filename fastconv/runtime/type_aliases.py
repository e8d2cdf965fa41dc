"""Type aliases for Numba's extension API.

An intrinsic is called at typing time with the Numba types of its arguments. It returns a signature and a `codegen`
function, which is called at lowering time with their LLVM values.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import base, registry, typing

type TypingContext = typing.Context
type NumbaType = types.Type
type PointerType = types.CPointer
type Signature = typing.Signature

type TargetContext = base.BaseContext
type IRBuilder = ir.IRBuilder
type IRType = ir.Type
type IRValue = ir.Value
type IRValues = Sequence[ir.Value]

type Codegen = Callable[[TargetContext, IRBuilder, Signature, IRValues], IRValue | None]
type IntrinsicImpl = tuple[Signature, Codegen]
type Intrinsic = Callable[..., Any]  # the result of numba.extending.intrinsic; only compiled code can call it

type PythonFunction = Callable[..., Any]
type Dispatcher = registry.CPUDispatcher
