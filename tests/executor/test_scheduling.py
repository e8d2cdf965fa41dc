"""Plans for any number of workers: bitwise determinism, the threads that they use, and their memory."""

import numpy as np
import pytest

import fastconv as fc
from fastconv import graph as g
from fastconv.compiler.accesses import list_call_accesses
from fastconv.compiler.program import Program
from fastconv.executor import OptimizerConfig, Predictor, Trainer
from fastconv.microkernels import reorder
from fastconv.runtime.cpu import NOMINAL_CORE_COUNT
from tests.executor.batches import make_batches, make_samples
from tests.executor.many_threads_probe import CASES, train_case
from tests.interpreter import start_python, wait_for_output
from tests.random_graphs import LAYER_CASES, make_random_graph

HALF_SQUARED = g.Loss("half_squared")


def make_trainer(graph, batch_size, threads, clip_norm=None):
    augmentation = g.Augmentation(shift=1, flip=True, rotate=5) if len(graph.input.shape) > 1 else None
    optimizer = OptimizerConfig("adam", clip_norm=clip_norm)
    return Trainer(graph, g.Preprocessing(), HALF_SQUARED, optimizer, batch_size, augmentation, threads)


def make_plan(graph, batch_size, threads):
    trainer = Trainer(graph, g.Preprocessing(), HALF_SQUARED, OptimizerConfig(), batch_size, threads=threads)
    return trainer.prepare(*make_samples(graph, 1))


@pytest.mark.parametrize("seed", range(6))
def test_weights_are_independent_of_worker_count(seed, strategy, gemm_span, maximal_parallelism):
    def train_weights(threads):
        graph = make_random_graph(seed)
        trainer = make_trainer(graph, 21, threads, clip_norm=0.1 if seed % 2 else None)
        trainer.run_steps(*make_samples(graph, 20), make_batches(20, 21, 3), [0.01] * 3)
        return b"".join(parameter.value.tobytes() for parameter in graph.parameters.values())

    assert len({train_weights(threads) for threads in (1, 2, 3, 4, 16, 64)}) == 1


@pytest.mark.parametrize("threads", [16, 64])
def test_presets_use_many_real_threads_and_match_one(threads):
    output = wait_for_output(start_python("-m", "tests.executor.many_threads_probe", NUMBA_NUM_THREADS=threads))
    for line, (name, (_, _, min_thread_count)) in zip(output.splitlines(), CASES.items(), strict=True):
        thread_count, digest = line.split()
        assert min_thread_count <= int(thread_count) <= threads, name
        assert digest == train_case(name, threads=1)[1], name


@pytest.mark.parametrize("strategy", ["nhwc", "winograd"], indirect=True)
def test_partial_gradients_do_not_grow_with_the_micro_batch_count(strategy):
    def count_partial_bytes(batch_size):
        program = make_plan(fc.models.convnet().graph, batch_size, threads=1).program
        assert program.micro_batch_count > NOMINAL_CORE_COUNT
        return sum(4 * ref.buffer.size * program.count_copies(ref.buffer) for ref in program.partial_grads.values())

    assert count_partial_bytes(900) == count_partial_bytes(300) > 0


def test_large_weights_have_no_partial_gradient():
    model = fc.models.resnet18((3, 64, 64), classes=10, pretrained=False)
    program = make_plan(model.graph, 64, threads=1).program
    assert program.shard_count >= 16
    assert (
        sum(program.matrices[parameter].size for parameter in program.partial_grads) < 0.03 * model.count_parameters()
    )


@pytest.mark.parametrize("image_size, batch_size", [(16, 8192), (112, 256)])
def test_large_batch_without_batch_norm_is_not_stored_whole(image_size, batch_size):
    layers = [layer for filters in (64, 128, 256) for layer in (g.Conv2D(filters, 3, padding=1), g.MaxPool2D(2))]
    graph = fc.Sequential([*layers, g.GlobalAvgPool2D(), g.Dense(10)], (3, image_size, image_size)).graph
    batch_bytes = 4 * batch_size * sum(np.prod(node.shape) for node in graph.nodes)
    assert make_plan(graph, batch_size, threads=2).arena.nbytes < batch_bytes / 3


def test_small_step_uses_one_worker():
    assert make_plan(LAYER_CASES["Dense"](), 4, threads=64).worker_count == 1


@pytest.mark.parametrize("preset", ["lenet5", "convnet", "resnet8"])
def test_prediction_is_independent_of_batch_size(preset):
    graph = fc.models.PRESETS[preset]().graph
    predict = Predictor(graph, g.Preprocessing())
    x, _ = make_samples(graph, 300)
    expected = predict(x)
    for count in 1, 5, 16, 70:
        np.testing.assert_array_equal(predict(x[-count:]), expected[-count:])


def test_out_of_bounds_call_is_rejected():
    program = Program(1, 1)
    ref = program.allocate_temporary(10)
    for size in ref.buffer.size, ref.buffer.size + 1:
        program.emit(reorder.fill, ref, size, 0.0, item_count=1, cycles=1)
    list_call_accesses(program, program.step[0])
    with pytest.raises(AssertionError, match="accesses elements"):
        list_call_accesses(program, program.step[1])
