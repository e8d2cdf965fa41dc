"""GEMMs that span micro-batches, for layers whose weights outweigh one micro-batch's activations.

Callers describe one micro-batch's matrices. The copies of a buffer are consecutive, so more rows reach the others.
"""

import itertools
import math
from collections.abc import Callable, Iterator

from fastconv.compiler.context import LoweringContext
from fastconv.compiler.gemm import emit_gemm, transpose_matrix
from fastconv.compiler.program import Offsets, Program, Ref, make_offsets
from fastconv.compiler.request import CompileRequest
from fastconv.graph import Parameter
from fastconv.microkernels.gemm import IndirectMatrix
from fastconv.planning.winograd import MIN_TILES_PER_CHUNK
from fastconv.runtime.cpu import L2_BYTES
from fastconv.runtime.integers import get_even_part_size

MIN_ROW_COUNT = MIN_TILES_PER_CHUNK  # a tile is a row, and any GEMM needs as many to amortise reading its weights
MAX_ROW_COUNT = 384  # of one call, so that A and C stay in L2
MAX_CACHED_WEIGHT_BYTES = L2_BYTES // 2
MAX_ADDED_ACTIVATION_BYTES = 512 << 20


def stores_batch(request: CompileRequest) -> bool:
    """Whether every micro-batch's activations are alive at once in any case, because batch norm ends each task."""
    norms = (layer for layer in request.graph.layers.values() if layer.running_statistics)
    return not request.is_inference and any(layer.updates_statistics or layer.trainable for layer in norms)


def estimate_saved_bytes(request: CompileRequest) -> int:
    """One sample's activations that the backward pass may read: those from the first trainable layer on."""
    if request.is_inference:
        return 0
    nodes = itertools.dropwhile(
        lambda node: not (node.layer and node.layer.parameters and node.layer.trainable), request.graph.nodes
    )
    return 4 * sum(math.prod(node.shape) for node in nodes)


def allows_batch_gemms(request: CompileRequest) -> bool:
    """A GEMM over the batch ends each task too, so training must then store all saved activations."""
    return stores_batch(request) or request.batch_size * estimate_saved_bytes(request) <= MAX_ADDED_ACTIVATION_BYTES


def prefers_batch_gemm(max_span: int, row_count: int, weight_bytes: int) -> bool:
    """`row_count` is one micro-batch's, and a GEMM may span `max_span` of them."""
    return max_span > 1 and row_count < MIN_ROW_COUNT and weight_bytes > MAX_CACHED_WEIGHT_BYTES


def _extend_rows(matrix: IndirectMatrix, micro_batches: range) -> IndirectMatrix:
    stride = matrix.data.buffer.size
    rows = make_offsets((len(micro_batches), stride), matrix.rows)
    return matrix._replace(data=matrix.data.advance(micro_batches.start * stride), rows=rows)


def extend_terms(program: Program, a: IndirectMatrix, b: IndirectMatrix) -> tuple[IndirectMatrix, IndirectMatrix]:
    """Operands whose product is the sum of every micro-batch's."""
    micro_batches = range(program.micro_batch_count)
    return transpose_matrix(_extend_rows(transpose_matrix(a), micro_batches)), _extend_rows(b, micro_batches)


def iterate_row_blocks(
    program: Program, a: IndirectMatrix, c: IndirectMatrix, spans_batch: bool
) -> Iterator[tuple[IndirectMatrix, IndirectMatrix, int]]:
    """A, C and the number of micro-batches in them, for each call that the caller is to emit."""
    if not spans_batch:
        yield a, c, 1
        return
    micro_batches = range(program.micro_batch_count)
    block_size = get_even_part_size(len(micro_batches), max(1, MAX_ROW_COUNT // len(c.rows)))
    with program.whole_batch(), program.independent_calls():
        for start in micro_batches[::block_size]:
            block = micro_batches[start : start + block_size]
            yield _extend_rows(a, block), _extend_rows(c, block), len(block)


def emit_weight_grad(
    context: LoweringContext,
    weight: Parameter,
    patches: IndirectMatrix,
    grads: IndirectMatrix,
    make_result: Callable[[Ref], IndirectMatrix],
    spans_batch: bool,
    flops: float,
    lane_counts: Offsets | None = None,
) -> None:
    """Add patches @ grads to the gradient of `weight`: to the shard's, or in one GEMM over the batch."""
    if spans_batch:
        weight_grad = context.allocate_persistent(context.matrices[weight].size)
        context.add_batch_grad(weight, weight_grad)
        operands = *extend_terms(context, patches, grads), make_result(weight_grad)
        with context.whole_batch(context.postponed):
            emit_gemm(context, *operands, lane_counts=lane_counts, flops=flops * context.micro_batch_count)
    else:
        weight_grad, add = context.get_partial_grad(weight, will_overwrite=lane_counts is None)
        result = make_result(weight_grad)
        emit_gemm(
            context, patches, grads, result, initial=result if add else None, lane_counts=lane_counts, flops=flops
        )
