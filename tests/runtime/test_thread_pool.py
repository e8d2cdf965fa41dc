"""Coexistence with the calling program's threads, child processes, libraries and floating-point mode."""

import importlib
import threading
import time

import numpy as np
import psutil
import pytest

import fastconv as fc
from fastconv import kernels as K
from tests.interpreter import run_python_code, start_python, wait_for_output
from tests.runtime.concurrency_probe import run_workload


@pytest.mark.parametrize("layer, module", [("omp", "omppool"), ("tbb", "tbbpool"), ("workqueue", "workqueue")])
def test_threads_and_child_processes_are_bitwise_deterministic(layer, module):
    try:
        importlib.import_module(f"numba.np.ufunc.{module}")
    except ImportError:
        pytest.skip(f"the threading layer {layer} is not available")
    output = wait_for_output(
        start_python("-m", "tests.runtime.concurrency_probe", NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS=3)
    )
    assert output.split() == [layer, run_workload()]


@pytest.mark.parametrize("first_module, second_module", [("torch", "fastconv.kernels"), ("fastconv.kernels", "torch")])
def test_pytorch_keeps_its_thread_count_in_either_import_order(first_module, second_module):
    pytest.importorskip("torch")
    code = f"""
        import {first_module}, {second_module}
        from tests.runtime.concurrency_probe import run_workload
        torch.set_num_threads(3)
        for _ in range(2):
            assert (torch.ones(500, 500) @ torch.ones(500, 500)).min() == 500
            digest = run_workload()
        print(torch.get_num_threads(), digest)
    """
    assert run_python_code(code).split() == ["3", run_workload()]


def test_kernel_releases_gil():
    x = np.ones((1, 1, 1500, 1500), np.float32)
    w = np.ones((1, 1, 90, 90), np.float32)
    K.conv2d(w, w)
    worker = threading.Thread(target=K.conv2d, args=(x, w), kwargs={"parallel": False})
    wakeup_count = 0
    worker.start()
    while worker.is_alive():
        wakeup_count += 1
        time.sleep(0.001)
    assert wakeup_count > 10


def test_float_mode_is_restored():
    run_workload()
    denormals = np.full(1_000_000, 1e-40, np.float32)
    assert (denormals * 2 > 0).all() and (K.relu(denormals) > 0).all()  # in this thread, and in the pool's threads


def test_denormal_moments_are_flushed():
    model = fc.Sequential([fc.Dense(1)], (2,), seed=0)
    model.train_on_batch(np.full((1, 2), 1e-40, np.float32), np.ones((1, 1)) * 0.5, optimizer=fc.SGD(1.0), loss="mse")
    model.load_state_dict({"0.weight": np.zeros((1, 2)), "0.bias": np.zeros(1)})
    model.train_on_batch(np.full((1, 2), 1e-40, np.float32), np.ones((1, 1)) * 0.5, optimizer=fc.SGD(1.0), loss="mse")
    assert model.state_dict()["0.bias"] == 1 and not model.state_dict()["0.weight"].any()


def test_rss_is_constant_over_100_000_predictions():
    model = fc.Sequential([fc.Dense(3)], (4,), seed=0)
    batch_sizes = np.random.default_rng(0).integers(1, 1200, 100_000)
    x = np.zeros((1200, 4), np.float32)
    rss_bytes = []
    for call_count in 5_000, 100_000:
        for batch_size in batch_sizes[:call_count]:
            model(x[:batch_size])
        rss_bytes.append(psutil.Process().memory_info().rss)
    assert rss_bytes[1] - rss_bytes[0] < 3e6


def test_thread_that_outlives_the_main_thread_can_predict():
    code = """
        import threading, numpy as np, fastconv as fc
        from fastconv.runtime import memory
        memory.MIN_PREFAULT_BYTES = 0
        model = fc.models.lenet_relu()
        x = np.zeros((4096, 1, 28, 28), np.int16)
        model.predict(x, threads=2)

        def predict_late():
            threading.main_thread().join()
            print(len(model.predict(x, threads=2)), len(model.predict(x[:64], threads=2)))

        threading.Thread(target=predict_late).start()
    """
    assert run_python_code(code).split() == ["4096", "64"]
