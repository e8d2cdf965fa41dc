"""The program of each rank in test_mpi.py: python -m tests.training.mpi_job CASE DIRECTORY"""

import sys
from pathlib import Path

import numpy as np

import fastconv as fc
from tests.training.helpers import (
    STOCHASTIC_RUN,
    ActionCallback,
    assert_weights_equal,
    make_blobs,
    make_images,
    make_mlp,
    make_stochastic_model,
)

RUNS = {
    "sgd": {**STOCHASTIC_RUN, "epochs": 2, "optimizer": fc.SGD(0.05, 0.9, clip_norm=1.0), "class_weight": [1, 2, 3]},
    "sdlm": {**STOCHASTIC_RUN, "epochs": 1, "optimizer": fc.SDLM(1e-3)},
    "adadelta": {
        **STOCHASTIC_RUN,
        "epochs": 3,
        "optimizer": fc.Adadelta(),
        "loss": "focal",
        "schedule": lambda epoch: 0.7**epoch,
        "callbacks": [fc.ReduceLROnPlateau(patience=1, min_delta=10)],
    },
}


def run_training(comm, directory):
    x, y = make_images()
    for name, settings in RUNS.items():
        model = make_stochastic_model(comm.rank, settings["optimizer"])  # rank 0's weights must be broadcast
        history = model.fit(x, y, **settings, comm=comm, verbose=True)
        model.notes = {"val_loss": history["val_loss"], **model.evaluate(x, y, comm=comm)}
        model.save(directory / f"{name}{comm.rank}")

    callbacks = [ActionCallback(fc.Run.interrupt)] if comm.rank == comm.size - 1 else []
    path = directory / ("interrupted" if comm.rank == 0 else "not rank 0")
    assert make_stochastic_model().fit(x, y, **RUNS["sgd"], comm=comm, checkpoint=path, callbacks=callbacks).interrupted
    model = make_stochastic_model()
    model.fit(x, y, class_weight=[1, 2, 3], comm=comm, checkpoint=directory / "single process", resume=True)
    model.save(directory / f"resumed{comm.rank}")

    x, y = make_blobs(60_000)
    with_nan = x.copy()
    with_nan[-1, 0] = np.nan  # only the last rank reads this far
    invalid_calls = [
        lambda: make_mlp().fit(with_nan, y, comm=comm),
        lambda: make_mlp().fit(x[comm.rank :], y[comm.rank :], comm=comm),
        lambda: make_mlp().fit(x, y, comm=comm, epochs=1 + comm.rank),
        lambda: make_mlp().fit(x, y, comm=comm, checkpoint=directory / "absent" / "c"),
        lambda: make_mlp(1).fit(x, x[:, 0], comm=comm, optimizer=fc.SGD(1e6)),
    ]
    with open(directory / f"errors{comm.rank}", "w") as errors:
        for invalid_call in invalid_calls:
            try:
                invalid_call()
            except fc.FastconvError as error:
                print(error, file=errors)


def run_repeated_fits(comm, directory):
    """A later fit reuses the plan, also with another communicator, or if only some ranks have one."""
    x, y = make_blobs(2000)
    models = [make_mlp() for _ in range(3)]
    for model, discards_plan in zip(models, (False, comm.rank == 0, True), strict=True):
        first_comm = comm.Dup()
        model.fit(x, y, epochs=2, comm=first_comm)
        first_comm.Free()
        trainer = model._cache.step_runner.trainer
        if discards_plan:
            model._cache.take_step_runner()
        model.fit(x, y, epochs=2, comm=comm)
        assert (model._cache.step_runner.trainer is trainer) != discards_plan
        assert_weights_equal(model, models[0])


def run_failing_rank(comm, directory):
    callbacks = [ActionCallback(lambda run: 1 / 0, epoch=2)] if comm.rank == 1 else []
    make_stochastic_model().fit(
        *make_images(), epochs=10**6, comm=comm, checkpoint=directory / "c", callbacks=callbacks
    )


if __name__ == "__main__":
    from mpi4py import MPI

    cases = {"train": run_training, "repeat": run_repeated_fits, "fail": run_failing_rank}
    cases[sys.argv[1]](MPI.COMM_WORLD, Path(sys.argv[2]))
