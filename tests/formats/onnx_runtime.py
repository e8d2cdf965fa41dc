"""Runs ONNX files in ONNX Runtime. Importing this module skips the test if onnxruntime is not installed."""

import numpy as np
import pytest

onnxruntime = pytest.importorskip("onnxruntime")


def open_session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def run_onnx(path, x):
    session = open_session(path)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def make_samples(shape, sample_count=3):
    return np.random.default_rng(0).standard_normal((sample_count, *shape), np.float32)
