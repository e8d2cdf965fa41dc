import os
import signal

import numpy as np
import pytest

import fastconv as fc
from tests.training.helpers import (
    STOCHASTIC_RUN,
    ActionCallback,
    assert_weights_equal,
    get_untimed_logs,
    make_blobs,
    make_images,
    make_mlp,
    make_stochastic_model,
)


def send_sigint(run):
    signal.raise_signal(signal.SIGINT)


def raise_keyboard_interrupt(run):
    raise KeyboardInterrupt


@pytest.mark.parametrize("epoch", [None, 2])
@pytest.mark.parametrize("optimizer", [fc.AdamW(0.01), fc.SGD(0.05, 0.9, nesterov=True, clip_norm=1.0), fc.SDLM(1e-3)])
def test_resumed_run_is_bitwise_identical(tmp_path, epoch, optimizer):
    x, y = make_images()
    uninterrupted = make_stochastic_model(0, optimizer)
    path = tmp_path / "c"
    settings = {**STOCHASTIC_RUN, "optimizer": optimizer}
    expected = uninterrupted.fit(x, y, **settings)
    interrupted = make_stochastic_model(0, optimizer).fit(
        x, y, **settings, threads=2, checkpoint=path, callbacks=[ActionCallback(fc.Run.interrupt, epoch)]
    )
    assert interrupted.interrupted and len(interrupted.epochs) == (epoch or 0) and interrupted.samples_seen
    resumed = fc.load(path)
    history = resumed.fit(x, y, threads=1, checkpoint=path, resume=True)
    assert_weights_equal(resumed, uninterrupted)
    assert get_untimed_logs(history) == get_untimed_logs(expected) and not history.interrupted


@pytest.mark.parametrize("arguments", [{}, {"batch_size": 4}, {"batch_size": 4, "optimizer": "sgd"}])
def test_resume_does_not_scale_lr_twice(tmp_path, arguments):
    x, y = make_blobs()
    uninterrupted = make_mlp()
    interrupted = make_mlp()
    path = tmp_path / "c"
    uninterrupted.recipe = interrupted.recipe = fc.Recipe(3, 16, fc.SGD(0.1))
    uninterrupted.fit(x, y, batch_size=4)
    interrupted.fit(x, y, batch_size=4, checkpoint=path, callbacks=[ActionCallback(fc.Run.interrupt, 1)])
    resumed = fc.load(path)
    assert resumed.fit(x, y, **arguments, checkpoint=path, resume=True)["lr"] == pytest.approx([0.025] * 3)
    assert_weights_equal(resumed, uninterrupted)


def test_repeatedly_interrupted_run_is_bitwise_identical(tmp_path):
    class AlwaysInterrupt(fc.Callback):
        def on_progress(self, run):
            run.interrupt()  # at the end of an epoch, this cancels its validation

    x, y = make_images(40)
    uninterrupted = make_stochastic_model()
    path = tmp_path / "c"
    expected = uninterrupted.fit(x, y, **STOCHASTIC_RUN)
    for attempt in range(20):
        model = make_stochastic_model(seed=attempt)
        history = model.fit(x, y, **STOCHASTIC_RUN, checkpoint=path, resume=attempt > 0, callbacks=[AlwaysInterrupt()])
        if not history.interrupted:
            break
    assert attempt > 4 and get_untimed_logs(history) == get_untimed_logs(expected)
    assert_weights_equal(model, uninterrupted)


@pytest.mark.parametrize("action", [send_sigint, raise_keyboard_interrupt])
def test_keyboard_interrupt_leaves_usable_model_and_exact_checkpoint(tmp_path, action):
    x, y = make_images()
    model = make_stochastic_model()
    uninterrupted = make_stochastic_model()
    path = tmp_path / "c"
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        model.fit(x, y, **STOCHASTIC_RUN, checkpoint=path, callbacks=[ActionCallback(action)])
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert model.history.interrupted and model.predict(x).shape == y.shape
    assert_weights_equal(fc.load(path), model)
    model.fit(x, y, checkpoint=path, resume=True)
    uninterrupted.fit(x, y, **STOCHASTIC_RUN)
    assert_weights_equal(model, uninterrupted)


def test_resume_restores_early_stopping_and_best_weights(tmp_path):
    x, y = make_blobs()
    uninterrupted = make_mlp()
    path = tmp_path / "c"
    validation = x, (y + 1) % 3
    settings = dict(epochs=9, lr=0.01, validation_data=validation)
    uninterrupted.fit(x, y, **settings, callbacks=[fc.EarlyStopping(patience=3), fc.KeepBest()])
    callbacks = [fc.EarlyStopping(patience=3), fc.KeepBest(), ActionCallback(fc.Run.interrupt, 2)]
    make_mlp().fit(x, y, **settings, callbacks=callbacks, checkpoint=path)
    for _ in range(2):  # the second time it has already stopped
        model = fc.load(path)
        assert model.fit(x, y, validation_data=validation, checkpoint=path, resume=True)["epoch"] == [1, 2, 3, 4]
        assert_weights_equal(model, uninterrupted)


def test_finished_run_resumes_with_more_epochs(tmp_path):
    x, y = make_blobs()
    uninterrupted = make_mlp()
    model = make_mlp()
    uninterrupted.fit(x, y, epochs=4)
    make_mlp().fit(x, y, epochs=2, checkpoint=tmp_path / "c")
    model.fit(x, y, epochs=4, checkpoint=tmp_path / "c", resume=True)
    assert_weights_equal(model, uninterrupted)


def test_run_on_iterable_resumes(tmp_path):
    batches = [make_blobs(seed=seed) for seed in range(5)]
    uninterrupted = make_mlp()
    model = make_mlp()
    uninterrupted.fit(batches, epochs=3, schedule="cosine")
    make_mlp().fit(
        batches, epochs=3, schedule="cosine", checkpoint=tmp_path / "c", callbacks=[ActionCallback(fc.Run.interrupt, 1)]
    )
    model.fit(batches, checkpoint=tmp_path / "c", resume=True)
    assert_weights_equal(model, uninterrupted)


def test_resume_rejects_changed_data_settings_or_model(tmp_path):
    x, y = make_blobs()
    path = tmp_path / "c"
    make_mlp().fit(x, y, checkpoint=path, callbacks=[ActionCallback(fc.Run.interrupt, 1)])
    saved = path.read_bytes()
    perturbed = x.copy()
    perturbed[77, 3] += 1e-3
    for model, data, settings, message in [
        (make_mlp(), (perturbed, y), {}, "data has changed"),
        (make_mlp(), (x, y[::-1]), {}, "data has changed"),
        (make_mlp(), (x, y), {"class_weight": [1, 2, 3]}, "data has changed"),
        (make_mlp(), (x, y), {"validation_data": (x, y)}, "data has changed"),
        (make_mlp(), (x, y), {"batch_size": 7}, "batch_size 7: the run began with 32"),
        (make_mlp(), (x, y), {"seed": 7}, "seed 7"),
        (make_mlp(), (x, y), {"loss": "mse"}, "cannot resume with loss"),
        (make_mlp(4), (x, y), {}, "other layers"),
        (make_mlp(), (x, y), {"resume": False}, "holds an unfinished run"),
        (make_mlp(), (x, y), {"checkpoint": tmp_path / "none"}, "No such file"),
    ]:
        with pytest.raises(fc.FastconvError, match=message):
            model.fit(*data, **{"checkpoint": path, "resume": True, **settings})
        assert path.read_bytes() == saved and model.task is None


def test_unwritable_checkpoint_path_fails_before_training(tmp_path):
    model = make_mlp()
    with pytest.raises(fc.FastconvError, match="cannot write"):
        model.fit(*make_blobs(), checkpoint=tmp_path / "absent" / "c")
    assert_weights_equal(model, make_mlp())


def test_full_disk_preserves_last_checkpoint(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    fill_disk = ActionCallback(lambda run: monkeypatch.setattr(os, "fsync", raise_disk_full), epoch=3)
    with pytest.raises(fc.FastconvError, match="No space left"):
        make_mlp().fit(*make_blobs(), checkpoint=tmp_path / "c", callbacks=[fill_disk])
    expected = make_mlp()
    expected.fit(*make_blobs(), epochs=2)
    assert_weights_equal(fc.load(tmp_path / "c"), expected)
    assert os.listdir(tmp_path) == ["c"]


def test_divergence_reports_step_and_restores_last_stable_weights(tmp_path):
    x = make_blobs()[0]
    model, stable = (fc.Sequential([fc.Dense(1)], (5,), seed=0) for _ in range(2))
    settings = dict(batch_size=4, optimizer=fc.SGD(0.01), schedule=fc.Piecewise((2,), (1, 1e6)))
    with pytest.raises(
        fc.DivergenceError, match=r"diverged at step 6\d: the loss is (inf|nan). Lower the learning rate"
    ):
        model.fit(x, x[:, 0], epochs=5, **settings, checkpoint=tmp_path / "c")
    stable.fit(x, x[:, 0], epochs=2, **settings)
    assert_weights_equal(model, stable)
    assert_weights_equal(fc.load(tmp_path / "c"), stable)


def test_divergence_is_detected_when_saturation_keeps_loss_finite(digits):
    model = fc.models.lenet5()
    with pytest.raises(fc.DivergenceError, match="diverged at step"):
        model.fit(*digits, lr=1e6)
    assert np.isfinite(model(digits[0])).all()
