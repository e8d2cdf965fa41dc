"""Optimizer arguments, schedule functions and ReduceLROnPlateau."""

import copy
import pickle

import numpy as np
import pytest

import fastconv as fc
from tests.training.helpers import ActionCallback, assert_weights_equal, make_blobs, make_mlp

X, Y = make_blobs()


@pytest.mark.parametrize(
    "optimizer_type, keywords, hint",
    [
        (fc.Adam, {"learning_rate": 0.1}, "learning_rate=0.1; use lr="),
        (fc.AdamW, {"beta_1": 0.8}, "use betas="),
        (fc.RMSprop, {"rho": 0.9}, "use alpha="),
        (fc.Adadelta, {"epsilon": 1e-7}, "use eps="),
        (fc.SGD, {"rho": 0.9}, "it takes lr, .*momentum"),
        (fc.RMSprop, {"centered": True, "momentum": 0.9}, "not both"),
        (fc.RMSprop, {"alpha": 2}, "alpha must be"),
        (fc.Adadelta, {"rho": -1}, "rho must be"),
    ],
)
def test_invalid_optimizer_argument_gets_a_hint(optimizer_type, keywords, hint):
    with pytest.raises(fc.FastconvError, match=hint):
        optimizer_type(**keywords)


@pytest.mark.parametrize(
    "optimizer",
    ["rmsprop", fc.RMSprop(momentum=0.5, clip_norm=0.1), fc.RMSprop(centered=True), fc.Adadelta(clip_value=0.01)],
)
def test_resume_is_exact_with_a_schedule_function_and_a_plateau(optimizer, tmp_path):
    def make_settings(*callbacks):
        plateau = fc.ReduceLROnPlateau("loss", 0.5, 2, min_delta=10, cooldown=2)
        return dict(epochs=8, optimizer=optimizer, schedule=lambda epoch: 0.9**epoch, callbacks=[plateau, *callbacks])

    expected = make_mlp()
    expected.fit(X, Y, **make_settings())
    make_mlp().fit(X, Y, **make_settings(ActionCallback(fc.Run.interrupt, 4)), checkpoint=tmp_path / "c")
    model = fc.load(tmp_path / "c")
    rates = np.array(model.fit(X, Y, checkpoint=tmp_path / "c", resume=True)["lr"])
    np.testing.assert_allclose(rates / rates[0], 0.9 ** np.arange(8) * 0.5 ** (np.arange(8) // 3))
    assert_weights_equal(model, expected)


def halve_after_two_epochs(epoch, lr):
    return lr if epoch < 2 else lr / 2


class UnsizedBatches:
    def __iter__(self):
        return iter([(X[:60], Y[:60]), (X[60:], Y[60:])])


@pytest.mark.parametrize("data", [(X, Y), (UnsizedBatches(),)])
@pytest.mark.parametrize(
    "function",
    [halve_after_two_epochs, lambda epoch: [1, 1, 0.5, 0.25][epoch], lambda epoch, base=0.5: base ** max(epoch - 1, 0)],
)
def test_schedule_function_sets_each_epochs_rate(function, data):
    history = make_mlp().fit(*data, epochs=4, lr=0.08, schedule=function)
    assert history["lr"] == pytest.approx([0.08, 0.08, 0.04, 0.02])


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda epoch: 1 - epoch, "result for epoch 2 must be a finite number"),
        (lambda epoch: None, "epoch 0 .* not None"),
        (lambda epoch, lr: float("nan"), "not nan"),
        (lambda: 1.0, r"must take \(epoch\) or \(epoch, lr\)"),
        (fc.Cosine, "schedule must be"),
    ],
)
def test_invalid_schedule_function_is_rejected(function, message):
    with pytest.raises(fc.FastconvError, match=message):
        make_mlp().fit(X, Y, schedule=function)


@pytest.mark.parametrize("function", [halve_after_two_epochs, lambda epoch: 1 / (1 + epoch)])
def test_resume_with_more_epochs_needs_the_same_function(function, tmp_path):
    settings = dict(checkpoint=tmp_path / "c", resume=True, epochs=5)
    model = make_mlp()
    model.fit(X, Y, epochs=3, schedule=function, checkpoint=tmp_path / "c")
    with pytest.raises(fc.FastconvError, match="for 3 epochs.*give it again as schedule="):
        model.fit(X, Y, **settings)
    for other in (lambda epoch: 1.0), (lambda epoch, lr: lr), "cosine":
        with pytest.raises(fc.FastconvError, match="cannot resume with"):
            model.fit(X, Y, schedule=other, **settings)
    model.fit(X, Y, schedule=function, **settings)
    expected = make_mlp()
    expected.fit(X, Y, epochs=5, schedule=function)
    assert_weights_equal(model, expected)


def test_stored_recipe_keeps_the_results_of_its_function(tmp_path):
    model = make_mlp(recipe=fc.Recipe(epochs=3, schedule=lambda epoch, lr: lr / 2))
    rates = model.fit(X, Y)["lr"]
    model.save(tmp_path / "m")
    for stored in fc.load(tmp_path / "m"), pickle.loads(pickle.dumps(model)):
        assert stored.fit(X, Y)["lr"] == rates
        for change in {"epochs": 4}, {"lr": 0.1}:
            with pytest.raises(fc.FastconvError, match="give it again as schedule="):
                stored.fit(X, Y, **change)
    assert copy.deepcopy(model).fit(X, Y, epochs=4, lr=0.16)["lr"] == pytest.approx([0.08, 0.04, 0.02, 0.01])


class MetricScript(fc.Callback):
    def __init__(self, name, values):
        self.name = name
        self.values = values

    def on_epoch_end(self, run, logs):
        logs[self.name] = self.values[run.epoch - 1]


@pytest.mark.parametrize(
    "name, values, settings, expected",
    [
        ("cost", [5, 5, 5, 4, 4, 4, 4, 4, 4], {}, [8, 8, 8, 4, 4, 4, 2, 2, 1]),
        ("cost", [5] * 9, {"cooldown": 3}, [8, 8, 8, 4, 4, 4, 4, 2, 2]),
        ("cost", [5] * 6, {"patience": 0, "min_lr": 0.003}, [8, 8, 4, 3, 3, 3]),
        ("cost", [5, 4.9, 4.8, 4.4, 4.3], {"min_delta": 0.5}, [8, 8, 8, 4, 4]),
        ("my_accuracy", [1, 2, 3, 2, 1, 1], {}, [8, 8, 8, 8, 8, 4]),
        ("cost", [3, 2, 1, 1], {"mode": "max"}, [8, 8, 8, 4]),
    ],
)
def test_plateau_reduces_the_rate(name, values, settings, expected):
    callbacks = [MetricScript(name, values), fc.ReduceLROnPlateau(name, **{"factor": 0.5, "patience": 2, **settings})]
    for _ in range(2):  # a callback keeps nothing from its last run
        history = make_mlp().fit(X, Y, epochs=len(values), lr=0.008, callbacks=callbacks)
        assert history["lr"] == pytest.approx(np.array(expected) / 1000)


def test_invalid_plateau_is_rejected():
    with pytest.raises(fc.FastconvError, match="factor must be"):
        fc.ReduceLROnPlateau(factor=1)
    with pytest.raises(fc.FastconvError, match="ReduceLROnPlateau monitors val_loss"):
        make_mlp().fit(X, Y, callbacks=[fc.ReduceLROnPlateau()])
