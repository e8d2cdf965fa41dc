"""Reuse of a packed cache block by a worker's consecutive items, so that dividing a block costs one core nothing.

A worker's private tag holds its latest item, and starts uninitialised. So it is valid only if the shared table, which
an earlier stage zeroes, holds the tag's address at that item.
"""

from numba import types
from numba.extending import intrinsic

from fastconv.runtime.jit import jit_inline
from fastconv.runtime.llvm import INT64
from fastconv.runtime.pointers import WordPointer
from fastconv.runtime.type_aliases import (
    IntrinsicImpl,
    IRBuilder,
    IRValue,
    IRValues,
    PointerType,
    Signature,
    TargetContext,
    TypingContext,
)


@intrinsic
def _get_address(typingctx: TypingContext, pointer: PointerType) -> IntrinsicImpl:
    def codegen(context: TargetContext, builder: IRBuilder, signature: Signature, args: IRValues) -> IRValue:
        return builder.ptrtoint(args[0], INT64)

    return types.int64(pointer), codegen


@jit_inline
def clear_table(table: WordPointer, item_count: int) -> None:
    for item in range(item_count):
        table[item] = 0


@jit_inline
def record_item(table: WordPointer, tag: WordPointer, item: int, item_count: int, items_per_block: int) -> bool:
    """Record that this worker runs `item`. Returns whether its previous item had the same block."""
    previous_item = tag[0]
    is_valid = 0 <= previous_item < item_count and table[previous_item] == _get_address(tag)
    table[item] = _get_address(tag)
    tag[0] = item
    return is_valid and previous_item // items_per_block == item // items_per_block
