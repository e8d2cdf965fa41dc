"""The state that a model keeps between calls."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest

import fastconv as fc
from fastconv.data.splitting.stratified import split_by_position
from fastconv.formats.native import write_model
from tests.training.helpers import (
    STOCHASTIC_RUN,
    ActionCallback,
    assert_weights_equal,
    make_blobs,
    make_images,
    make_mlp,
    make_stochastic_model,
)


def make_noise(count=300, features=30):
    rng = np.random.default_rng(0)
    return rng.normal(size=(count, features)), rng.integers(0, 2, count)


def make_regressor(*layers):
    return fc.Sequential([fc.Dense(8), *layers, fc.Dense(1)], (5,), seed=0)


def test_validation_samples_stay_untrained_across_calls(tmp_path):
    x = np.eye(60, dtype=np.float32)
    y = np.arange(60) % 2
    model = fc.Sequential([fc.Dense(2)], (60,), seed=0)
    before = model.state_dict()["0.weight"]
    for seed, count in enumerate([50, 50, 60, 60]):
        order = np.random.default_rng(seed).permutation(count)
        trained = set(np.flatnonzero((model.state_dict()["0.weight"] != before).any(0)))
        model.fit(x[order], y[order], validation_split=0.2, epochs=1, seed=seed)
        model.save(tmp_path / "m")
        model = fc.load(tmp_path / "m")
        untrained = set(np.flatnonzero((model.state_dict()["0.weight"][:, :count] == before[:, :count]).all(0)))
        assert len(untrained) == count // 5 and not untrained & trained


@pytest.mark.parametrize("is_stored_without_record", [False, True])
def test_validation_rows_stay_unseen_when_x_is_perturbed(is_stored_without_record, tmp_path):
    x, y = make_noise()
    model = fc.Sequential([fc.Dense(200), fc.ReLU(), fc.Dense(2)], (30,), seed=0)
    if is_stored_without_record:
        train_indices = split_by_position(len(y), y, 0.2, 0)[0]
        model.fit(x[train_indices], y[train_indices], epochs=40, lr=0.01)
        write_model(dataclasses.replace(model.to_spec(), notes={}), tmp_path / "m")
        model = fc.load(tmp_path / "m")
    for seed in range(8):
        noise = np.random.default_rng(seed).normal(0, 0.01, x.shape)
        logs = model.fit(x + noise, y, epochs=5, lr=0.01, validation_split=0.2).epochs[-1]
    assert logs["accuracy"] > 0.95 > 0.7 > logs["val_accuracy"]


def test_validation_split_of_extended_data_takes_new_samples():
    x = np.eye(200, dtype=np.float32)
    y = np.arange(200) % 2
    model = fc.Sequential([fc.Dense(2)], (200,), seed=0)
    before = model.state_dict()["0.weight"]
    model.fit(x[:120], y[:120], epochs=1)
    model.fit(x, y, epochs=1, validation_split=0.2)
    assert (model.state_dict()["0.weight"] == before).all(0).sum() == 40


@pytest.mark.parametrize("method", ["fit", "train_on_batch"])
def test_validation_split_after_batches_of_the_same_data_is_rejected(method):
    x, y = make_noise()
    model = make_mlp(2, features=30)
    model.fit([(x[:4], y[:4]), (x[4:], y[4:])], epochs=1) if method == "fit" else model.train_on_batch(x[:4], y[:4])
    with pytest.raises(fc.FastconvError, match="already trained on"):
        model.fit(x, y, validation_split=0.02)


def test_divergence_in_the_first_epoch_leaves_no_record():
    x, y = make_images()
    model = fc.Sequential([fc.Flatten(), fc.Dense(8), fc.Dense(1)], (1, 10, 10), seed=0)
    with pytest.raises(fc.DivergenceError):
        model.fit(x, y + 0.5, optimizer=fc.SGD(0.01))
    assert model.fit(x / 255, y + 0.5, optimizer=fc.SGD(0.01), validation_split=0.2)["val_r2"][-1] > 0.5


def test_validation_split_of_trained_samples_is_rejected():
    x, y = make_noise()
    model = make_mlp(2, features=30)
    initial = model.state_dict()
    model.fit(x, y, epochs=1)
    for candidate in model, model.with_head(2):
        with pytest.raises(fc.FastconvError, match="already trained on"):
            candidate.fit(x, y, epochs=1, validation_split=0.2)
    cleared = copy.deepcopy(model)
    cleared.sample_record = None
    model.load_state_dict(initial)
    for candidate in model, cleared:
        assert "val_loss" in candidate.fit(x, y, epochs=1, validation_split=0.2)


@pytest.mark.parametrize("source", ["shuffle", "dropout", "augmentation"])
def test_each_fit_uses_new_reproducible_random_streams(source, tmp_path):
    x, y = make_images()
    layers = [fc.Flatten(), fc.BatchNorm(momentum=1.0), fc.Dropout(0.5 * (source == "dropout")), fc.Dense(3)]
    model = fc.Sequential(layers, (1, 10, 10), seed=0)
    settings = dict(epochs=1, lr=0.0, shuffle=source == "shuffle")
    settings["augmentation"] = fc.Augmentation(shift=2 * (source == "augmentation"))
    model.save(tmp_path / "m")
    losses = [model.fit(x, y, **settings)["loss"][0] for _ in range(3)]
    assert len(set(losses)) == 3
    for expected in losses:
        model = fc.load(tmp_path / "m")
        assert model.fit(x, y, **settings)["loss"][0] == expected
        model.save(tmp_path / "m")


def test_second_fit_resumes_exactly(tmp_path):
    x, y = make_images()
    uninterrupted = make_stochastic_model()
    interrupted = make_stochastic_model()
    for model in uninterrupted, interrupted:
        model.fit(x, y, **STOCHASTIC_RUN)
    uninterrupted.fit(x, y, **STOCHASTIC_RUN)
    interrupted.fit(x, y, **STOCHASTIC_RUN, checkpoint=tmp_path / "c", callbacks=[ActionCallback(fc.Run.interrupt, 2)])
    resumed = make_stochastic_model()
    resumed.fit(x, y, checkpoint=tmp_path / "c", resume=True)
    assert_weights_equal(resumed, uninterrupted)


@pytest.mark.parametrize("calls, epochs", [(1, 5), (5, 1)])
def test_steps_per_epoch_cycles_through_a_list(calls, epochs):
    batches = [make_blobs(10, seed=seed) for seed in range(4)]
    model = make_mlp()
    losses = [model.fit(batches, epochs=epochs, steps_per_epoch=1, lr=0.0)["loss"] for _ in range(calls)]
    assert np.ravel(losses) == pytest.approx([model.evaluate(*batch)["loss"] for batch in (batches * 2)[:5]])


def test_steps_per_epoch_resumes_on_a_list(tmp_path):
    batches = [make_blobs(10, seed=seed) for seed in range(5)]
    uninterrupted = make_mlp()
    model = make_mlp()
    uninterrupted.fit(batches, epochs=6, steps_per_epoch=3)
    settings = dict(epochs=6, steps_per_epoch=3, checkpoint=tmp_path / "c")
    model.fit(batches, **settings, callbacks=[ActionCallback(fc.Run.interrupt, 3)])
    model.fit(batches, **settings, resume=True)
    assert_weights_equal(model, uninterrupted)


@pytest.mark.parametrize("duplicate", [lambda model: model, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize(
    "index, name, value",
    [
        (0, "dilation", 2),
        (1, "eps", np.float32(0.5)),
        (2, "negative_slope", 1),
        (3, "padding", (0, 2)),
        (3, "value", 3),
    ],
)
def test_changed_setting_takes_effect(duplicate, index, name, value):
    def build_model(**change):
        settings = [{"padding": "same"}, {}, {}, {"padding": (2, 0)}]
        settings[index] |= change
        layers = [fc.Conv1D(2, 3, **settings[0]), fc.BatchNorm(**settings[1]), fc.LeakyReLU(**settings[2])]
        return fc.Sequential([*layers, fc.Pad(**settings[3]), fc.Flatten(), fc.Dense(2)], (1, 30), seed=0)

    x, y = make_noise()
    model = duplicate(build_model())
    expected = build_model(**{name: value})
    initial = model.state_dict()
    model.fit(x, y, epochs=1)
    model.load_state_dict(initial)
    before = model(x)
    setattr(model.layers[index], name, value)
    np.testing.assert_array_equal(model(x), expected(x))
    assert not np.array_equal(model(x), before)
    for candidate in model, expected:
        candidate.fit(x, y, epochs=1)
    assert_weights_equal(model, expected)


@pytest.mark.parametrize("frozen", [np.False_, 0])
def test_trainable_of_any_scalar_type_takes_effect(frozen):
    x, y = make_blobs()
    model = make_mlp()
    for train in lambda: model.fit(x, y, epochs=1), lambda: model.train_on_batch(x, y):
        model.layers[0].trainable = True
        train()
        before = model.state_dict()["0.weight"]
        model.layers[0].trainable = frozen
        train()
        np.testing.assert_array_equal(model.state_dict()["0.weight"], before)


@pytest.mark.parametrize(
    "statement",
    [
        "model.layers[0].units = 9",
        "model.layers[0].bias = False",
        "model.layers[0].name = 'first'",
        "model.layers[0].init = 'he'",
        "model.layers[0].weight = np.zeros((8, 5))",
        "model.layers[0].parameters['bias'] = model.layers[2].parameters['bias']",
        "model.layers[0].parameters['bias'].requires_grad = False",
        "copy.deepcopy(model).layers[0].parameters['bias'].value[:] = 0",
        "model.layers[3].rate = 1.5",
        "model.layers[4].centres = np.ones((3, 3))",
        "model.layers[1] = fc.ReLU()",
        "model.layers.append(fc.ReLU())",
        "model.trainable = False",
        "model.optimizer = fc.SGD(0.1)",
    ],
)
def test_change_that_cannot_take_effect_raises(statement):
    model = make_mlp(3, fc.Dropout(), fc.RBF(3))
    before = [layer.config() for layer in model.layers]
    with pytest.raises(ValueError, match=r"cannot|must be|not a setting|read-only"):
        exec(statement, {"model": model, "np": np, "fc": fc, "copy": copy})
    assert [layer.config() for layer in model.layers] == before


def test_classes_edited_in_place_take_effect():
    x, y = make_blobs()
    model = make_mlp()
    model.fit(x, y, lr=0.05)
    assert (model.predict(x) == y).all()
    model.classes.reverse()
    assert (model.predict(x) == 2 - y).all()


def test_callback_sets_lr_and_adds_logs(tmp_path):
    class Halve(fc.Callback):
        def on_epoch_end(self, run, logs):
            run.lr /= 2
            if logs["epoch"] % 2:
                logs |= {"score": np.float32(logs["epoch"]), "phase": "odd"}

    x, y = make_blobs()
    settings = dict(epochs=4, lr=0.08, checkpoint=tmp_path / "c")
    make_mlp().fit(x, y, **settings, callbacks=[Halve(), ActionCallback(fc.Run.interrupt, 2)])
    model = make_mlp()
    expected = make_mlp()
    history = model.fit(x, y, **settings, callbacks=[Halve()], resume=True)
    expected.fit(x, y, epochs=4, lr=0.08, schedule=fc.Piecewise((1, 2, 3), (1, 0.5, 0.25, 0.125)))
    assert_weights_equal(model, expected)
    assert history["lr"] == [0.08, 0.04, 0.02, 0.01]
    np.testing.assert_array_equal(history.history["score"], [1, np.nan, 3, np.nan])


@pytest.mark.parametrize(
    "statement",
    [
        "run.epochs = 1",
        "run.lr = -1",
        "run.model.stop_training = True",
        "run.model.layers[0].trainable = False",
        "run.model.loss = 'mse'",
    ],
)
def test_callback_change_that_cannot_take_effect_raises(statement):
    with pytest.raises(fc.FastconvError, match="cannot|must be"):
        make_mlp().fit(
            *make_blobs(), epochs=2, callbacks=[ActionCallback(lambda run: exec(statement, {"run": run}), 1)]
        )


def test_diverging_batch_leaves_state_unchanged():
    x = make_blobs()[0]
    model = make_regressor(fc.BatchNorm())
    expected = make_regressor(fc.BatchNorm())
    for step in range(6):
        if step == 3:
            with pytest.raises(fc.DivergenceError, match="step 4"):
                model.train_on_batch(x * 2, x[:, 0] * 1e30)
        for candidate in model, expected:
            candidate.train_on_batch(x, x[:, 0], optimizer=fc.Adam(0.01))
    assert_weights_equal(model, expected)


@pytest.mark.parametrize("lr", [0.9, 5.0, 1e30])
@pytest.mark.parametrize("method", ["train_on_batch", "fit"])
def test_training_recovers_from_divergence_at_lower_lr(lr, method):
    x = make_blobs(32)[0]
    model = make_regressor()
    initial_loss = model.evaluate(x, x[:, 0])["loss"]
    train = getattr(model, method)
    with pytest.raises(fc.DivergenceError):
        for _ in range(200):
            train(x, x[:, 0], optimizer=fc.SGD(lr, momentum=0.9))
    for _ in range(60):
        train(x, x[:, 0], optimizer=fc.SGD(0.002, momentum=0.9))
    assert model.evaluate(x, x[:, 0])["loss"] < initial_loss


@pytest.mark.parametrize("name", ["m.safetensors", "m.onnx"])
def test_unloadable_model_does_not_overwrite_file(tmp_path, name):
    model = make_mlp()
    write = model.export if name.endswith("onnx") and pytest.importorskip("onnx") else model.save
    write(tmp_path / name)
    saved = (tmp_path / name).read_bytes()
    model.layers[0].parameters["bias"].value = np.full(8, np.nan)
    with pytest.raises(fc.FastconvError, match="'0.bias' holds values that are not finite"):
        write(tmp_path / name)
    assert (tmp_path / name).read_bytes() == saved


def test_checkpoint_does_not_overwrite_another_model(tmp_path):
    x, y = make_blobs()
    trained = make_mlp()
    trained.fit(x, y, epochs=1)
    trained.save(tmp_path / "model")
    make_mlp(4).fit(x, y, epochs=1, checkpoint=tmp_path / "finished")
    make_mlp().fit(x, y + 7, epochs=1, checkpoint=tmp_path / "other classes")
    for path in tmp_path / "model", tmp_path / "finished", tmp_path / "other classes":
        saved = path.read_bytes()
        with pytest.raises(fc.FastconvError, match="holds another model"):
            make_mlp().fit(x, y, epochs=1, checkpoint=path)
        assert path.read_bytes() == saved
    for _ in range(2):
        trained.fit(x, y, epochs=1, checkpoint=tmp_path / "model")
    assert_weights_equal(fc.load(tmp_path / "model"), trained)


def test_finished_checkpoint_loads_the_best_weights_and_resumes_from_the_last(tmp_path):
    x, y = make_blobs()
    settings = dict(lr=0.01, validation_data=(x, (y + 1) % 3))
    model = make_mlp()
    model.fit(x, y, epochs=3, **settings, callbacks=[fc.KeepBest()], checkpoint=tmp_path / "c")
    assert_weights_equal(fc.load(tmp_path / "c"), model)
    history = model.fit(x, y, epochs=5, **settings, checkpoint=tmp_path / "c", resume=True)
    assert history["val_loss"] == make_mlp().fit(x, y, epochs=5, **settings)["val_loss"]
    assert_weights_equal(fc.load(tmp_path / "c"), model)
