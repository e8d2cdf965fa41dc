"""Cancellation of slow steps."""

import os
import signal
import threading
import time

import llvmlite.binding
import numpy as np
import pytest
from numba import njit, types

import fastconv as fc
from fastconv.runtime.jit import jit_inline
from tests.interpreter import start_python, wait_for_output
from tests.training.helpers import assert_weights_equal, make_blobs

SLOW_SCRIPT = """
import os, signal, sys, threading, time
import numpy as np
import fastconv as fc

convolutions = [fc.Conv1D(128, 201, dilation=2) for _ in range(2)]
model = fc.Sequential([*convolutions, fc.GlobalAvgPool1D(), fc.Dense(2)], (1, 30_000), seed=0)
x = np.random.default_rng(0).normal(size=(64, 1, 30_000))

def interrupt():
    while not any("run_function" in thread.name for thread in threading.enumerate()):  # the step has begun
        time.sleep(0.01)
    time.sleep(0.3)
    print(time.time(), flush=True)
    os.kill(os.getpid(), signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=interrupt).start()
try:
    eval(sys.argv[1])
except KeyboardInterrupt:
    print(time.time())
"""


class BusyLoop(fc.CustomLayer):
    """The identity. Its backward pass loops as many times as its parameter says."""

    def declare(self, shape):
        return {"iterations": fc.Parameter((1,), lambda rng, shape: np.zeros(shape), learned=False)}

    @staticmethod
    @njit
    def forward(x, y, iterations):
        for index in range(x.size):
            y.flat[index] = x.flat[index]

    @staticmethod
    @njit
    def backward(x, y, dy, dx, iterations, gradient):
        total = 1.0
        for _ in range(int(iterations[0])):
            total = np.sqrt(total + 1.0)
        for index in range(x.size):
            dx.flat[index] = dy.flat[index] * (total > 0)


def make_model(iterations):
    model = fc.Sequential([fc.Dense(4), fc.BatchNorm(), BusyLoop(), fc.Dropout(), fc.Dense(3)], (5,), seed=0)
    model.layers[2].parameters["iterations"].value = [iterations]
    return model


def test_run_resumes_exactly_after_cancelled_step(tmp_path):
    class InterruptSecondStep(fc.Callback):
        def on_progress(self, run):
            threading.Timer(0.1, run.interrupt).start()

    x, y = make_blobs(3)
    settings = dict(epochs=1, batch_size=2, threads=1)
    uninterrupted = make_model(2.5e8)
    model = make_model(2.5e8)
    uninterrupted.fit(x, y, **settings)
    history = model.fit(x, y, **settings, checkpoint=tmp_path / "c", callbacks=[InterruptSecondStep()])
    assert history.interrupted and history.samples_seen == 2
    assert_weights_equal(fc.load(tmp_path / "c", custom=[BusyLoop]), model)
    model.fit(x, y, checkpoint=tmp_path / "c", resume=True)
    assert_weights_equal(model, uninterrupted)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_sigint_cancels_a_blocking_op():
    class SendSigint(fc.Callback):
        def on_train_begin(self, run):
            self.deadline = time.monotonic() + 1.2
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()

    model = make_model(5e8)
    callback = SendSigint()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        model.fit(*make_blobs(2), callbacks=[callback], threads=1)
    signal.signal(signal.SIGINT, handler)
    assert time.monotonic() < callback.deadline
    assert_weights_equal(model, make_model(5e8))


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("call", ["model.fit(x, [0, 1] * 32)", "model.train_on_batch(x, [0, 1] * 32)", "model(x)"])
def test_sigint_latency_is_under_one_second(call, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_SCRIPT)
    sent_time, handled_time = map(float, wait_for_output(start_python("slow.py", call, cwd=tmp_path)).split())
    assert handled_time - sent_time < 1


def test_interrupt_inside_an_llvm_callback_is_not_lost(monkeypatch):
    def raise_interrupt(engine, pointer):
        raise KeyboardInterrupt

    monkeypatch.setattr(llvmlite.binding.ExecutionEngine, "_find_module_ptr", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        jit_inline(lambda x: x + 1).compile((types.int64,))
