"""Evaluation on many threads: its results, its memory, and its cancellation."""

import tracemalloc

import numpy as np
import pytest

import fastconv as fc
from fastconv.executor import Cancelled, Predictor, losses, predictor
from fastconv.runtime import blocks
from fastconv.training.distributed import SINGLE_PROCESS
from fastconv.training.evaluator import Evaluator
from fastconv.training.sample_set import SampleSet
from tests import reference
from tests.training.helpers import make_blobs, make_mlp


@pytest.fixture
def plans(monkeypatch):
    """{module: [(program, max_worker_count)]} for the plans that the predictor and the losses build."""
    built_plans = {predictor: [], losses: []}
    losses._get_idle_plans.cache_clear()
    for module, records in built_plans.items():

        def build_plan(program, max_worker_count, records=records, plan_type=module.ExecutionPlan, **settings):
            records.append((program, max_worker_count))
            return plan_type(program, max_worker_count, **settings)

        monkeypatch.setattr(module, "ExecutionPlan", build_plan)
    return built_plans


def test_regression_metrics_are_independent_of_thread_count(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_VALUES", 1 << 12)
    rng = np.random.default_rng(0)
    model = make_mlp(600, loss="mse")
    x = rng.normal(size=(4500, 5))
    y = rng.normal(size=(len(x), 600)).astype(np.float32)
    weights = rng.random(len(x))
    assert model.inference.chunk_size < len(x)
    metrics, *other_metrics = (model.evaluate(x, y, sample_weight=weights, threads=count) for count in (1, 3, 64))
    assert other_metrics == [metrics, metrics]
    errors = reference.compute_outputs(model.graph, x) - y
    mse = np.average(errors**2, 0, weights).mean()
    variance = np.average((y - np.average(y, 0, weights)) ** 2, 0, weights).mean()
    mae = np.average(abs(errors), 0, weights).mean()
    assert metrics == pytest.approx({"loss": mse, "mae": mae, "rmse": mse**0.5, "r2": 1 - mse / variance}, rel=1e-5)


def test_sample_losses_are_independent_of_batch_and_thread_count():
    graph = make_mlp().graph
    loss = fc.Loss("cross_entropy")
    logits, labels = make_blobs(5000, features=3)
    expected = losses.compute_sample_losses(graph, loss, logits, labels)[0]
    np.testing.assert_allclose(expected, reference.compute_losses(loss, None, logits.astype(float), labels), 1e-4)
    for count, threads in (5000, 16), (600, 3), (7, 2):
        actual = losses.compute_sample_losses(graph, loss, logits[-count:], labels[-count:], threads)[0]
        np.testing.assert_array_equal(actual, expected[-count:])


def test_validation_gets_the_requested_threads_and_enough_micro_batches(plans):
    x, y = make_blobs(4096)
    make_mlp().fit(x[:8], y[:8], epochs=1, validation_data=(x, y), threads=16)  # the step is too small for 16
    for ((program, max_worker_count),) in plans.values():
        assert max_worker_count == 16
        assert program.slot_count >= 1024
    assert plans[losses][0][0].micro_batch_count == 64


def test_chunk_of_large_images_has_several_samples_for_each_of_64_cores():
    layers = [fc.Conv2D(64, 7), fc.Conv2D(64, 3), fc.GlobalAvgPool2D(), fc.Dense(1000)]
    assert fc.Sequential(layers, (3, 224, 224)).inference.chunk_size == 256


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
@pytest.mark.parametrize("order", "CF")
def test_indexed_prediction_equals_prediction_of_a_copy(dtype, order, monkeypatch):
    monkeypatch.setattr(predictor, "MAX_VALUES_PER_CALL", 5 * 128)
    monkeypatch.setattr(blocks, "BLOCK_VALUES", 20)
    rng = np.random.default_rng(0)
    x = rng.integers(-9, 9, (300, 5)).astype(dtype, order)
    indices = rng.integers(0, len(x), len(x))
    predict = Predictor(make_mlp().graph, fc.Preprocessing())
    expected = predict(x.astype(np.float32), 1)
    for count in 64, 300:  # calls with and without indices share a session
        np.testing.assert_array_equal(predict(x[:count], 3), expected[:count])
        np.testing.assert_array_equal(predict(x, 3, indices=indices[:count]), expected[indices[:count]])
        np.testing.assert_array_equal(predict(x[:count], 3), expected[:count])


@pytest.mark.parametrize("index", [-1, 4])
def test_out_of_range_index_is_rejected(index):
    with pytest.raises(fc.FastconvError, match=r"indices must be in 0\.\.3"):
        Predictor(make_mlp().graph, fc.Preprocessing())(np.zeros((4, 5)), indices=np.array([0, index]))


@pytest.mark.parametrize("dtype, max_bytes", [(np.uint8, 2 << 20), (np.int16, 12 << 20)])
def test_memory_map_is_evaluated_in_bounded_memory(dtype, max_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(predictor, "MAX_VALUES_PER_CALL", 1 << 20)
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", dtype, (10_000, 2500))
    samples = SampleSet(x, np.arange(len(x)) % 3, indices=np.arange(len(x))[::-1])
    evaluator = Evaluator(make_mlp(features=2500).inference, 2, SINGLE_PROCESS)
    expected = evaluator.evaluate(samples)
    tracemalloc.start()
    metrics = evaluator.evaluate(samples)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert metrics == expected
    assert peak < max_bytes


def test_cancellation_is_checked_inside_a_chunk(monkeypatch):
    monkeypatch.setattr(predictor, "MAX_SAMPLES_PER_CALL", 1024)
    run_session = predictor._InferenceSession.run
    finished_calls = []
    monkeypatch.setattr(predictor._InferenceSession, "run", lambda *args: finished_calls.append(run_session(*args)))
    model = make_mlp()
    x, y = make_blobs(4096)
    assert model.inference.chunk_size > len(x)
    assert Evaluator(model.inference, 2, SINGLE_PROCESS).evaluate(SampleSet(x, y), lambda: bool(finished_calls)) is None
    assert len(finished_calls) == 1
    with pytest.raises(Cancelled):
        model.inference.compute_scores(x, 2, lambda: True)
