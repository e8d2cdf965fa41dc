"""The micro-batch size of an NHWC program, by estimated cycles."""

import math
from collections import Counter
from typing import NamedTuple

from fastconv.compiler.batch_gemm import allows_batch_gemms, estimate_saved_bytes, prefers_batch_gemm, stores_batch
from fastconv.compiler.lowering.conv_winograd import estimate_weight_growth
from fastconv.compiler.request import CompileRequest
from fastconv.graph import Dense, Node
from fastconv.graph.weighted import Conv
from fastconv.runtime.cpu import L2_BYTES, LANES, NOMINAL_CORE_COUNT
from fastconv.runtime.integers import ceil_div, round_up

SPILL_CYCLES = 0.05  # for each byte of a tensor, and each doubling of its micro-batch past the cache
PARTIAL_GRAD_CYCLES = 0.08  # for each byte of each shard's, scaled from three passes to one
SINGLE_MICRO_BATCH_PENALTY = 1.22  # its calls must be split between cores, so their data moves
# For each core count, the fraction of a step that is worth losing in order to keep all of those cores busy.
OCCUPANCY_WEIGHTS = {16: 0.15, 32: 0.12, NOMINAL_CORE_COUNT: 0.06}
MIN_CYCLES_PER_CORE = 200_000  # of the forward pass; a shorter step is not divided for that many cores
MEMORY_WEIGHT = 0.1  # the fraction of a step that is worth losing in order to halve more than FREE_MEMORY_BYTES
FREE_MEMORY_BYTES = 256 << 20
WINOGRAD_TILE_PIXELS = 16


class _Gemm(NamedTuple):
    """A layer's GEMM as far as it is known before an algorithm is selected. All but the weights are one sample's."""

    row_count: int
    weight_bytes: int
    operand_bytes: int
    winograd_grad_bytes: int  # a Winograd layer has partial gradients however large, unless it spans the batch


def _describe_gemm(node: Node) -> _Gemm:
    assert node.layer is not None
    growth = estimate_weight_growth(node.layer)
    pixel_count = math.prod(node.shape[1:])
    weight_bytes = 4 * math.prod(node.layer.parameters["weight"].shape)
    return _Gemm(
        ceil_div(pixel_count, WINOGRAD_TILE_PIXELS) if growth else pixel_count,
        weight_bytes + growth,
        4 * (math.prod(node.inputs[0].shape) + math.prod(node.shape)),
        weight_bytes if growth else 0,
    )


def select_micro_batch_size(request: CompileRequest, tensor_bytes: list[int]) -> int:
    """Small micro-batches stay in the cache and occupy more cores, but each must read the weights of every layer whose
    GEMM does not span the batch.

    `tensor_bytes` has the size of one sample of each node.
    """
    graph = request.graph
    batch_size = request.batch_size
    connection_count = sum(node.layer.connection_count(node.inputs[0].shape) for node in graph.nodes if node.layer)
    cycles_per_sample = connection_count / LANES / 3 + sum(tensor_bytes) / 16
    weight_bytes = 4 * request.parameter_layout.size + sum(map(estimate_weight_growth, graph.layers.values()))
    gemm_counts = Counter(_describe_gemm(node) for node in graph.nodes if isinstance(node.layer, Conv | Dense))
    saved_bytes = estimate_saved_bytes(request)
    tensor_counts = Counter(tensor_bytes)
    max_core_count = batch_size * cycles_per_sample / MIN_CYCLES_PER_CORE
    allows_spans = allows_batch_gemms(request)
    is_batch_stored = stores_batch(request)

    def estimate_cycles(size: int) -> float:
        count = ceil_div(batch_size, size)
        local_bytes = weight_bytes
        partial_bytes = 0
        winograd_grad_bytes = 0
        batch_gemm_cycles = 0.0
        for gemm, gemm_count in gemm_counts.items():
            if prefers_batch_gemm(count if allows_spans else 1, size * gemm.row_count, gemm.weight_bytes):
                local_bytes = max(0, local_bytes - gemm_count * gemm.weight_bytes)
                batch_gemm_cycles += gemm_count * (gemm.weight_bytes / 10 + batch_size * gemm.operand_bytes / 4)
            elif not request.is_inference:
                partial_bytes += gemm_count * min(gemm.weight_bytes, size * gemm.operand_bytes)
                winograd_grad_bytes += gemm_count * gemm.winograd_grad_bytes
        spilled_bytes = sum(
            tensor_count * byte_count * math.log2(max(1.0, 2 * size * byte_count / L2_BYTES))
            for byte_count, tensor_count in tensor_counts.items()
        )
        fixed_cycles = local_bytes / (32 if local_bytes < L2_BYTES // 2 else 10) + 500 * len(graph.nodes)
        cycles = count * (size * (cycles_per_sample + SPILL_CYCLES * spilled_bytes) + fixed_cycles) + batch_gemm_cycles
        shard_count = min(count, NOMINAL_CORE_COUNT)
        cycles += shard_count * partial_bytes * PARTIAL_GRAD_CYCLES
        memory_bytes = shard_count * winograd_grad_bytes + (batch_size if is_batch_stored else size) * saved_bytes
        memory_penalty = MEMORY_WEIGHT * math.log2(max(1.0, memory_bytes / FREE_MEMORY_BYTES))
        return cycles * _estimate_imbalance(count, max_core_count) * (1 + memory_penalty)

    return min(sorted({ceil_div(batch_size, count) for count in range(1, batch_size + 1)}), key=estimate_cycles)


def _estimate_imbalance(count: int, max_core_count: float) -> float:
    """A factor for the cores that the last of `count` micro-batches leave idle: in full for two, in part for more."""
    factor = SINGLE_MICRO_BATCH_PENALTY if count == 1 else (round_up(count, 2) + 0.1) / count
    for core_count, weight in OCCUPANCY_WEIGHTS.items():
        if core_count <= max_core_count:
            factor += weight * (1 - count / round_up(count, core_count))
    return factor
