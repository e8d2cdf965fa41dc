"""The task, predictions and probabilities that each loss implies, and the names and options of the losses."""

import pickle

import numpy as np
import pytest
from numba import njit

import fastconv as fc
from tests.training.helpers import ActionCallback, assert_weights_equal, make_blobs, make_mlp

X, LABELS = make_blobs()
FLAGS = (X[:, :3] > 1) | (X[:, [1, 2, 0]] > 1)  # two of three labels for each sample
IS_FIRST = (LABELS == 0).astype(int)
RUN = dict(epochs=25, lr=0.03)


@pytest.mark.parametrize(
    "loss, output_count, tail, y, task",
    [
        ("l1", 2, [], X[:, :2], "regression"),
        (fc.Loss("huber", delta=0.5), 1, [], X[:, 0], "regression"),
        ("nll", 3, [fc.LogSoftmax], np.array(list("abc"))[LABELS], "multiclass"),
        (None, 3, [fc.LogSoftmax], LABELS, "multiclass"),
        ("focal", 3, [fc.LogSoftmax], LABELS, "multiclass"),
        (fc.Loss("focal", gamma=1), 3, [fc.Softmax], LABELS, "multiclass"),
        ("focal", 3, [], FLAGS, "multilabel"),
        (fc.Loss("focal", alpha=0.4), 1, [fc.Sigmoid], IS_FIRST, "binary"),
        (fc.Loss("dice", smooth=0.5), 3, [fc.Sigmoid], FLAGS, "multilabel"),
        ("dice", 1, [], IS_FIRST, "binary"),
        (fc.Loss("contrastive", margin=2), 4, [], IS_FIRST, "binary"),
        ("contrastive", 1, [], IS_FIRST == 1, "binary"),
    ],
)
def test_loss_learns_its_task_and_resumes(loss, output_count, tail, y, task, tmp_path):
    def build_model():
        return make_mlp(output_count, *(layer_type() for layer_type in tail))

    model = build_model()
    model.fit(X, y, loss=loss, **RUN)
    metrics = model.evaluate(X, y)
    assert model.task == task
    assert metrics["r2" if task == "regression" else "accuracy"] > 0.95
    assert model.predict(X).shape == y.shape
    if task != "regression":
        assert (model.predict(X) == y).mean() == pytest.approx(metrics["accuracy"])
    if task in ("binary", "multiclass"):
        probabilities = model.predict_proba(X)
        np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-6)
        np.testing.assert_array_equal(np.array(model.classes)[probabilities.argmax(1)], model.predict(X))
    if tail:
        expected = np.exp(model(X)) if tail == [fc.LogSoftmax] else model(X)
        np.testing.assert_allclose(model.predict_proba(X)[:, -output_count:], expected, atol=1e-6)

    path = tmp_path / "checkpoint"
    build_model().fit(X, y, loss=loss, **RUN, checkpoint=path, callbacks=[ActionCallback(fc.Run.interrupt, 24)])
    resumed = fc.load(path)
    resumed.fit(X, y, checkpoint=path, resume=True)
    assert_weights_equal(resumed, model)
    assert resumed.loss == model.loss == pickle.loads(pickle.dumps(model)).loss
    assert resumed.evaluate(X, y) == metrics

    weights = np.linspace(0, 1, len(X))
    untrained = build_model()
    untrained.classes = model.classes
    expected_metrics = untrained.evaluate(X, y, loss=loss, sample_weight=weights)
    for name, value in untrained.train_on_batch(X, y, loss=loss, sample_weight=weights).items():
        assert value == pytest.approx(expected_metrics[name], rel=1e-5)


@pytest.mark.parametrize(
    "y, task, equivalent",
    [
        (np.eye(3)[LABELS], "multiclass", "cross_entropy"),
        (np.eye(3)[LABELS] * 0.7 + 0.1, "multiclass", "cross_entropy"),
        (FLAGS, "multilabel", "binary_cross_entropy"),
        (FLAGS * 0.9, "regression", "binary_cross_entropy"),
    ],
)
def test_focal_with_gamma_zero_is_the_cross_entropy_of_its_task(y, task, equivalent):
    model = make_mlp()
    expected = make_mlp()
    model.fit(X, y, loss=fc.Loss("focal", gamma=0), epochs=2)
    expected.fit(X, y, loss=equivalent, epochs=2)
    assert model.task == task
    np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("loss", ["dice", "focal"])
def test_binary_masks(loss):
    images = np.random.default_rng(0).normal(size=(32, 1, 6, 7))
    masks = images[:, 0] > 0.5
    model = fc.Sequential([fc.Conv2D(1, 1)], (1, 6, 7), seed=0)
    model.fit(images, masks, loss=loss, epochs=60, lr=0.3)
    assert model.task == "multilabel"
    assert model.predict(images).shape == model.predict_proba(images).shape == images.shape
    assert (model.predict(images)[:, 0] == masks).mean() > 0.97


def test_contrastive_probabilities_rejection_and_class_weights():
    model = make_mlp(4, loss=fc.Loss("contrastive", margin=2))
    distances = np.linalg.norm(model(X), axis=1)
    np.testing.assert_allclose(model.predict_proba(X)[:, 1], np.clip(1 - distances / 2, 0, 1), atol=1e-6)
    np.testing.assert_array_equal(model.predict(X), distances < 1)
    np.testing.assert_array_equal(model.predict(X, reject_gap=0.1).mask, abs(distances - 1) < 0.2)
    expected = model.evaluate(X, IS_FIRST, sample_weight=1 + 2 * IS_FIRST)["loss"]
    history = model.fit(X, IS_FIRST, epochs=1, batch_size=len(X), class_weight={1: 3})
    assert history["loss"] == pytest.approx([expected], rel=1e-5)


def test_nll_has_the_curvature_of_cross_entropy():
    model = make_mlp(3, fc.LogSoftmax())
    expected = make_mlp()
    model.fit(X, LABELS, loss="nll", optimizer="sdlm", epochs=1)
    expected.fit(X, LABELS, optimizer="sdlm", epochs=1)
    assert_weights_equal(model, expected)


class LogOfSquare(fc.CustomLayer):
    @staticmethod
    @njit
    def forward(x, y):
        for index in np.ndindex(x.shape):
            y[index] = np.log(x[index] * x[index])


def test_nll_takes_the_outputs_of_a_custom_layer_as_they_are():
    model = make_mlp(3, LogOfSquare())
    expected = -model(X)[np.arange(len(X)), LABELS].mean()
    assert model.evaluate(X, LABELS, loss="nll")["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "tail, y, settings, message",
    [
        ([], LABELS, {"loss": "nll"}, "ends in Dense; end it with fc.LogSoftmax"),
        ([fc.Softmax], LABELS, {"loss": "nll"}, "ends in Softmax"),
        ([fc.Softmax], FLAGS, {"loss": "dice"}, "dice applies a sigmoid"),
        ([fc.LogSoftmax], FLAGS, {"loss": "binary_cross_entropy"}, "ends in LogSoftmax"),
        ([fc.LogSoftmax], FLAGS, {}, "not probabilities"),
        ([], FLAGS * 255, {"loss": "dice"}, "not probabilities"),
        ([], X[:, :3], {"loss": "focal"}, "not probabilities"),
        ([], LABELS, {"loss": fc.Loss("focal", alpha=0.25)}, "alpha=0.25.*class_weight"),
        ([], LABELS, {"loss": "contrastive"}, "is 2, but contrastive needs 1 for a similar pair"),
        ([], np.array(["a", "b"])[IS_FIRST], {"loss": "contrastive"}, "1 for a similar pair"),
        ([], FLAGS, {"loss": "contrastive"}, "one label for each pair"),
        ([], LABELS, {"loss": "focal", "optimizer": "sdlm"}, "SDLM has no curvature for the focal loss"),
    ],
)
def test_unsuitable_loss_is_rejected_before_the_model_changes(tail, y, settings, message):
    model = make_mlp(3, *(layer_type() for layer_type in tail))
    with pytest.raises(fc.FastconvError, match=message):
        model.fit(X, y, **settings)
    assert model.loss is None and model.task is None


@pytest.mark.parametrize(
    "name, aliases",
    [
        ("cross_entropy", "sparse_categorical_crossentropy categorical_crossentropy CrossEntropyLoss cross-entropy"),
        ("binary_cross_entropy", "binary_crossentropy BCEWithLogitsLoss binary_cross_entropy_with_logits"),
        ("mse", "mean_squared_error MSE mse_loss"),
        ("l1", "mae mean_absolute_error L1Loss"),
        ("huber", "huber_loss SmoothL1Loss"),
        ("nll", "nll_loss NLLLoss"),
    ],
)
def test_aliases_are_canonicalised(name, aliases):
    assert {fc.Loss(alias).name for alias in aliases.split()} == {name}


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("hubber", {}, "nearest is 'huber'"),
        ("categorical_crosentropy", {}, "nearest is 'cross_entropy'"),
        ("sigmoid_focal_loss", {}, "nearest is 'focal'"),
        (None, {}, "must be one of"),
        ("huber", {"delta": 0}, "delta must be"),
        ("focal", {"gamma": -1}, "gamma must be"),
        ("focal", {"alpha": [0.2, 0.8]}, "alpha must be"),
        ("mse", {"margin": 2}, "margin=2.0 is an option of the contrastive loss"),
        ("nll", {"label_smoothing": 0.1}, "needs a cross-entropy"),
    ],
)
def test_invalid_loss_is_rejected(name, options, message):
    with pytest.raises(fc.FastconvError, match=message):
        fc.Loss(name, **options)


@pytest.mark.parametrize("loss", ["focal", "contrastive"])
def test_classifier_takes_a_loss(loss):
    pytest.importorskip("sklearn")
    from fastconv.sklearn import FastconvClassifier

    y = np.array(["different", "same"])[IS_FIRST]
    estimator = FastconvClassifier("mlp", loss=loss, optimizer="adadelta", schedule=lambda epoch: 0.9**epoch, epochs=20)
    assert estimator.fit(X, y).score(X, y) > 0.95
    assert estimator.model_.loss == fc.Loss(loss)
