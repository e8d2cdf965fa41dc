"""Every microkernel's access ranges, against what it reads and writes in the calls that the compiler emits."""

import ast
import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from numba import njit, types

import fastconv as fc
from fastconv import graph as g
from fastconv.compiler.parameter_layout import ParameterLayout
from fastconv.compiler.pipeline import run_passes
from fastconv.compiler.program import Program, Ref, iterate_calls
from fastconv.compiler.request import CompileRequest, ExecutionMode, InputConfig, InputSpec, LossConfig, OptimizerConfig
from fastconv.compiler.tensor import Layout
from fastconv.graph.losses import LOSSES, SigmoidFocalLoss
from fastconv.microkernels import gemm, peak, rowwise
from fastconv.planning import winograd
from fastconv.runtime.cpu import LANES
from tests.interpreter import ROOT
from tests.microkernels.harness import DATA_SET_SPACES, allocate_memory, flatten_arguments, get_range_mask, run_call
from tests.random_graphs import LAYER_CASES, build_graph

OPTIMIZERS = [
    OptimizerConfig("sgd", momentum=0.9),
    OptimizerConfig("sgd", momentum=0.9, nesterov=True),
    OptimizerConfig("adam", clip_norm=0.1),
    OptimizerConfig("rmsprop"),
    OptimizerConfig("rmsprop", momentum=0.9),
    OptimizerConfig("rmsprop", centered=True),
    OptimizerConfig("adadelta"),
    OptimizerConfig("sdlm"),
]


class GradOverwritingScale(fc.CustomLayer):
    def declare(self, shape):
        return {"scale": fc.Parameter(shape, lambda rng, shape: np.ones(shape))}

    @staticmethod
    @njit
    def forward(x, y, scale):
        for n, i in np.ndindex(x.shape):
            y[n, i] = x[n, i] * scale[i]

    @staticmethod
    @njit
    def backward(x, y, dy, dx, scale, scale_grad):
        for n, i in np.ndindex(x.shape):
            scale_grad[i] += dy[n, i] * x[n, i]
            dy[n, i] *= scale[i]
            dx[n, i] = dy[n, i]


class TargetOverwritingLoss(fc.CustomLoss):
    @staticmethod
    @njit
    def function(output, target, gradient):
        for i in range(len(target)):
            target[i] -= output[i]
            gradient[i] = -target[i]
        return target[0]


def list_microkernel_names():
    """The functions under the `microkernel` decorator, inside factories too, and the wrappers of users' functions."""
    sources = (file.read_text(encoding="utf-8") for file in sorted((ROOT / "fastconv" / "microkernels").glob("*.py")))
    names = [
        node.name
        for source in sources
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.FunctionDef)
        and any(ast.unparse(decorator).startswith("microkernel(") for decorator in node.decorator_list)
    ]
    return [*names, "run_custom_pass", "run_custom_loss"]


def make_request(graph, loss=None, augmentation=None, has_labels=False, **settings):
    shape = graph.input.shape
    spec = InputSpec("float32", shape, tuple(math.prod(shape[axis:]) for axis in range(len(shape) + 1)))
    losses = (LossConfig(loss or g.Loss("mse"), graph.output.layer, has_labels),)
    inputs = (InputConfig(spec, augmentation=augmentation),)
    request = CompileRequest(graph, ParameterLayout(graph), inputs, 5, ExecutionMode.TRAIN, losses)
    return replace(request, **settings)


def list_requests():
    requests = [make_request(make_graph()) for make_graph in LAYER_CASES.values()]
    dense = LAYER_CASES["Dense"]()
    losses = [*map(g.Loss, LOSSES), SigmoidFocalLoss("focal"), TargetOverwritingLoss()]
    augmentation = g.Augmentation(shift=1, flip=True, rotate=5, elastic=2)
    return [
        *requests,
        *(make_request(dense, loss, has_labels=True) for loss in losses),
        *(make_request(dense, optimizer=optimizer) for optimizer in OPTIMIZERS),
        *(
            make_request(LAYER_CASES["BatchNorm"](), mode=mode)
            for mode in (ExecutionMode.PREDICT, ExecutionMode.GRADIENT)
        ),
        make_request(LAYER_CASES["MaxPool2D"](), mode=ExecutionMode.PREDICT),
        make_request(LAYER_CASES["RBF"](), g.Loss("rbf_mse"), mode=ExecutionMode.CURVATURE),
        make_request(LAYER_CASES["Conv2D"](), augmentation=augmentation),
        make_request(build_graph(GradOverwritingScale()(g.Dense(5)(g.Input((3,)))))),
    ]


def emit_direct_calls():
    """Calls that the compiler does not emit for the small graphs."""
    program = Program(1, 1)
    a, b, c = (program.allocate_temporary(peak.ACCUMULATOR_COUNT * LANES) for _ in range(3))
    origin = np.zeros(1, np.int64)
    program.emit(peak.run_fma_loop, a, c, item_count=2, cycles=1)
    src_layout = rowwise.RowLayout(3, LANES)
    program.emit(rowwise.broadcast_row_sums, a, src_layout, c, rowwise.RowLayout(2, LANES), item_count=3, cycles=1)
    column = gemm.IndirectMatrix(a, origin, np.arange(3), origin)
    program.emit(gemm.outer_product, column, b, c, 2 * LANES, True, item_count=3, cycles=1)
    vector, result = (gemm.IndirectMatrix(data, origin, origin, origin) for data in (b, c))
    epilogue = gemm.Epilogue(gemm.INIT_ZERO, result, np.array([LANES]), False)
    shape = gemm.GemmShape(1, 1, 1, 1)  # the interior lanes of C's only vector need a range too
    program.emit(gemm.make_gemm(1, 1), column, vector, result, shape, epilogue, item_count=1, cycles=1)
    return program


@pytest.fixture(scope="module")
def calls_by_name():
    """{microkernel name: [(call, micro-batch count)]}, with one call for each variant and set of flags."""
    programs = [emit_direct_calls()]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(winograd, "is_winograd_faster", lambda *cycles: True)
        for request in list_requests():
            programs += [run_passes(request, *choice).program for choice in ((Layout.NHWC, 3), (Layout.HWCN, LANES))]
    calls = defaultdict(dict)
    for program in programs:
        for call in iterate_calls(program.prepack + program.step):
            flags = [min(value, 2) for numba_type, value in flatten_arguments(call) if numba_type is types.int64]
            calls[call.kernel.__name__].setdefault((call.kernel, *flags), (call, program.micro_batch_count))
    return {name: list(variants.values()) for name, variants in calls.items()}


def check_call(call, micro_batch_count):
    ranges = call.kernel.access_ranges(*call.arguments, call.item_count)
    written_ranges = [access_range for access_range in ranges if access_range.is_write]
    assert all(isinstance(access_range.pointer, Ref) for access_range in written_ranges)
    before = allocate_memory(call, micro_batch_count)
    after = run_call(call, before)
    perturbed = dict(before)
    written_masks = {}
    for buffer, bits in before.items():
        is_written = written_masks[buffer] = get_range_mask(written_ranges, buffer, len(bits))
        is_changed = after[buffer] != bits
        assert not (is_changed & ~is_written).any(), f"{call.label} writes outside its written ranges"
        assert is_changed.any() or not is_written.any(), f"{call.label} marks a buffer that it does not write"
        if buffer.space not in DATA_SET_SPACES:
            # All ones are NaN as a float, and EMPTY_SLOT as an index.
            perturbed[buffer] = np.where(get_range_mask(ranges, buffer, len(bits)), bits, np.iinfo(bits.dtype).max)
    for buffer, bits in run_call(call, perturbed).items():
        is_written = written_masks[buffer]
        assert (bits == after[buffer])[is_written].all(), f"{call.label} reads outside its ranges"


@pytest.mark.parametrize("name", list_microkernel_names())
def test_access_ranges_match_reads_and_writes(name, calls_by_name):
    assert name in calls_by_name, f"no case calls {name}; add one to list_requests or emit_direct_calls"
    for call, micro_batch_count in calls_by_name[name]:
        check_call(call, micro_batch_count)


def test_every_called_microkernel_is_listed(calls_by_name):
    assert sorted(calls_by_name) == sorted(list_microkernel_names())
