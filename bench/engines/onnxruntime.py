"""ONNX Runtime with all of its graph optimisations, on fastconv's export of the net."""

import tempfile
from pathlib import Path

import onnxruntime

from bench import nets
from bench.engines import make_random_samples, make_step_loop
from fastconv.formats.model_spec import ModelSpec
from fastconv.formats.onnx.exporter import write_onnx


def make_runner(case, mode, thread_count):
    graph = nets.build_graph(case.net)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1 if mode == "serial" else thread_count
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "net.onnx")
        write_onnx(ModelSpec(graph), path)
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    x, _ = make_random_samples(graph, case.batch_size)
    inputs = {"input": x}
    return make_step_loop(lambda: session.run(None, inputs), case.batch_size)
