"""LLVM types and calls that intrinsics share."""

from llvmlite import ir
from numba.core import cgutils

from fastconv.runtime.type_aliases import IRBuilder, IRType, IRValue

VOID = ir.VoidType()
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)


def call_function(builder: IRBuilder, name: str, return_type: IRType, *args: IRValue) -> IRValue:
    """Declare the external function or LLVM intrinsic `name`, and emit a call to it."""
    function_type = ir.FunctionType(return_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)
