"""fastconv through its public API: complete `fit` calls, shuffling included."""

import contextlib
import math

import fastconv as fc
from bench import nets
from bench.cases import AUGMENTATIONS
from bench.engines import make_random_samples, make_step_loop
from fastconv.runtime.integers import ceil_div

DATASET_BYTES = 2**26  # larger than the CPU caches; a longer run uses more epochs
MIN_BATCHES_PER_EPOCH = 4  # DATASET_BYTES holds only 111 images of 224 pixels


class ThreadCountRecorder(fc.Callback):
    thread_count = None

    def on_train_begin(self, run):
        self.thread_count = run.threads


def make_runner(case, mode, thread_count):
    graph, loss = nets.build_graph_and_loss(case.net)
    model = fc.Model(graph.input, graph.output, loss=loss)
    if case.task == "predict":
        x, _ = make_random_samples(graph, case.batch_size)
        return make_step_loop(lambda: model(x, threads=thread_count), case.batch_size)

    sample_bytes = 4 * math.prod(graph.input.shape)
    default_sample_count = max(DATASET_BYTES // sample_bytes, MIN_BATCHES_PER_EPOCH * case.batch_size)
    x, y = make_random_samples(graph, case.sample_count or default_sample_count)
    optimizer = fc.Adam(lr=1e-3) if case.optimizer == "adam" else fc.SGD(lr=1e-3, momentum=0.9)
    fit_options = {"batch_size": case.batch_size, "threads": thread_count, "shuffle": True, "optimizer": optimizer}
    if case.augmentation:
        fit_options["augmentation"] = fc.Augmentation(**AUGMENTATIONS[case.augmentation])
    if case.rank_count > 1:
        from mpi4py import MPI

        fit_options["comm"] = MPI.COMM_WORLD

    def run_steps(step_count, callbacks=()):
        epoch_count = ceil_div(step_count, len(x) // case.batch_size)
        epoch_size = ceil_div(step_count, epoch_count) * case.batch_size
        with fc.profile() if case.profile else contextlib.nullcontext():
            model.fit(x[:epoch_size], y[:epoch_size], epochs=epoch_count, callbacks=callbacks, **fit_options)
        return epoch_count * epoch_size

    return run_steps


def profile_steps(run_steps, step_count):
    """Train under the profiler. Return the plan's thread count, and the fraction of their time that they wait."""
    recorder = ThreadCountRecorder()
    with fc.profile() as profile:
        run_steps(step_count, [recorder])
    rows = profile.rows()
    wait_seconds = sum(row["wait_seconds"] for row in rows)
    work_seconds = sum(row["seconds"] for row in rows)
    return {"threads_used": recorder.thread_count, "wait_fraction": wait_seconds / (work_seconds + wait_seconds)}
