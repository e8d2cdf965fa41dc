"""The compiler's passes, in order. Choices depend on the graph, batch size and CPU, never on threads or timings."""

import math
from dataclasses import replace
from typing import NamedTuple

from fastconv.compiler import autodiff, curvature, fusion, layouts, update
from fastconv.compiler.batch_gemm import allows_batch_gemms
from fastconv.compiler.context import LoweringContext
from fastconv.compiler.ir import Function, Strategy
from fastconv.compiler.lowering.conv_winograd import WinogradConvolution
from fastconv.compiler.micro_batches import SINGLE_MICRO_BATCH_PENALTY, select_micro_batch_size
from fastconv.compiler.program import Label, Program
from fastconv.compiler.request import CompileRequest, ExecutionMode
from fastconv.compiler.tensor import Layout
from fastconv.compiler.translation import translate_graph
from fastconv.errors import FastconvError
from fastconv.runtime.cpu import L2_BYTES, LANES, NOMINAL_CORE_COUNT
from fastconv.runtime.resources import require_memory


class Candidate(NamedTuple):
    function: Function
    program: Program


def compile_graph(request: CompileRequest) -> Program:
    """Run the passes for NHWC and, where it could be faster, for HWCN. Returns the cheaper program."""
    graph = request.graph
    if not request.is_inference and not graph.get_trainable_parameters():
        raise FastconvError(f"the model has no trainable weights: none of its {len(graph.layers)} layers can learn")
    tensor_bytes = [4 * math.prod(node.shape) for node in graph.nodes]
    require_memory(8 * max(tensor_bytes), "one sample")  # with its indirection buffers
    micro_batch_size = select_micro_batch_size(request, tensor_bytes)
    require_memory(4 * micro_batch_size * max(tensor_bytes), "a micro-batch of samples")
    nhwc_request = request
    if request.is_inference:  # more steps do as well as more micro-batches, and need less memory
        nhwc_request = replace(request, batch_size=min(request.batch_size, NOMINAL_CORE_COUNT * micro_batch_size))
    function, program = run_passes(nhwc_request, Layout.NHWC, micro_batch_size)
    programs = [program]
    # Winograd's algorithm rounds differently, and a prediction must not depend on the batch size.
    uses_winograd = any(isinstance(operation, WinogradConvolution) for operation in function.operations)
    needs_nhwc = request.is_inference and uses_winograd
    if not needs_nhwc and 2 * request.batch_size >= LANES and LANES * max(tensor_bytes) <= 8 * L2_BYTES:
        programs.append(run_passes(request, Layout.HWCN, LANES).program)

    def estimate_cycles(program: Program) -> float:
        penalty = SINGLE_MICRO_BATCH_PENALTY if program.micro_batch_count == 1 else 1
        step_count = max(1.0, request.batch_size / program.slot_count)
        return program.estimate_cycles(with_prepack=not request.is_inference) * step_count * penalty

    return min(programs, key=estimate_cycles)


def run_passes(request: CompileRequest, layout: Layout, micro_batch_size: int) -> Candidate:
    context = LoweringContext(request, micro_batch_size)
    is_curvature = request.mode is ExecutionMode.CURVATURE  # it squares each Jacobian, so it needs them apart
    max_gemm_span = context.micro_batch_count if allows_batch_gemms(request) else 1
    strategy = Strategy(layout, micro_batch_size, max_gemm_span, request.is_inference, allows_winograd=not is_curvature)

    function = translate_graph(request, strategy)
    autodiff.mark_required_grads(function, context.trainable)
    fusion.fold_batch_norm(function)
    fusion.fuse_relu(function)
    fusion.eliminate_identities(function)
    layouts.assign_layouts(function)
    if is_curvature:
        curvature.substitute_loss_curvature(function)
    else:
        fusion.fuse_activation_grads(function)
    layouts.mark_overwritable_values(function)

    emit_forward_pass(context, function)
    match request.mode:
        case ExecutionMode.TRAIN:
            autodiff.emit_backward_pass(context, function)
            update.emit_optimizer_step(context)
        case ExecutionMode.GRADIENT:
            autodiff.emit_backward_pass(context, function)
            update.emit_full_gradient(context)
        case ExecutionMode.CURVATURE:
            curvature.emit_curvature_pass(context, function)
    return Candidate(function, context)


def emit_forward_pass(context: LoweringContext, function: Function) -> None:
    for operation in function.operations:
        context.label = Label(operation.title, "forward")
        operation.dst.ref = operation.emit_forward(context)
