import numpy as np
import pytest

import fastconv as fc
from tests.training.helpers import assert_weights_equal, make_blobs, make_mlp

SHORT_RUN = dict(epochs=15, lr=0.03)


@pytest.mark.parametrize(
    "names",
    [[0, 1, 2], [1, 2, 3], [-5, 70, 7], ["pear", "fig", "梨"], [0.0, 1.0, 2.0], np.array(["b", "a", "c"], object)],
)
def test_predictions_preserve_label_values_and_types(names, tmp_path):
    x, y = make_blobs()
    model = make_mlp()
    labels = np.asarray(names)[y]
    model.fit(x, labels, **SHORT_RUN)
    model.save(tmp_path / "m")
    model = fc.load(tmp_path / "m")
    assert model.classes == sorted(names)
    assert model.predict(x).tolist() == labels.tolist()
    assert type(model.predict(x).tolist()[0]) is type(labels.tolist()[0])
    assert np.array(model.classes)[model.predict_proba(x).argmax(1)].tolist() == labels.tolist()
    assert model.evaluate(x[y == 1], labels[y == 1])["accuracy"] == 1


def test_later_calls_do_not_remap_classes():
    x, y = make_blobs()
    model = make_mlp()
    model.fit(x, y + 1, **SHORT_RUN)
    model.fit(x[y < 2], y[y < 2] + 1, epochs=1)  # 1 and 2 alone would pass for indices
    assert model.classes == [1, 2, 3] and (model.predict(x) == y + 1).all()
    for call in model.fit, model.evaluate:
        with pytest.raises(fc.FastconvError, match=f"sample {y.argmin()} has the label 0, which is not one"):
            call(x, y)


def test_new_labels_take_unused_outputs():
    x, y = make_blobs()
    model = make_mlp()
    labels = np.array(["a", "b", "c"])[y]
    model.fit(x[y > 0], labels[y > 0], epochs=1)
    assert set(model.predict(x)) <= {"b", "c"} and model.predict_proba(x).shape == (len(x), 2)
    model.fit(x, labels, **SHORT_RUN)
    assert model.classes == ["b", "c", "a"] and (model.predict(x) == labels).all()


@pytest.mark.parametrize("names", [[0, 1], [False, True], ["no", "yes"], [-1, 1]])
@pytest.mark.parametrize("tail", [[], [fc.Sigmoid]])
def test_binary_classification(names, tail):
    x, y = make_blobs(classes=2)
    model = make_mlp(1, *(layer() for layer in tail))
    labels = np.array(names)[y]
    history = model.fit(x, labels, **SHORT_RUN)
    assert (model.task, model.loss.name) == ("binary", "binary_cross_entropy")
    assert model.predict(x).tolist() == labels.tolist() and history["accuracy"][-1] == 1
    probabilities = model.predict_proba(x)
    np.testing.assert_allclose(probabilities[:, 1:], model(x) if tail else 1 / (1 + np.exp(-model(x))), atol=1e-6)
    assert model.evaluate(x, labels)["loss"] == pytest.approx(
        -np.log(probabilities[np.arange(len(y)), y]).mean(), rel=1e-3
    )


def test_xor_with_logistic_units_and_half_squared_error():
    x = [[0, 0], [0, 1], [1, 0], [1, 1]]
    y = [0, 1, 1, 0]
    model = make_mlp(1, fc.Sigmoid(), features=2)
    model.fit(x, y, loss="half_squared", epochs=200, lr=0.05)
    assert model.predict(x).tolist() == y


def test_multilabel_classification():
    x = make_blobs()[0]
    model = make_mlp()
    y = (x[:, :3] < 1).astype(int)
    model.fit(x, y, **SHORT_RUN)
    assert model.task == "multilabel"
    result = model.evaluate(x, y)
    is_correct = model.predict(x) == y
    assert (
        result["accuracy"] == pytest.approx(is_correct.mean())
        and result["exact_match"] == is_correct.all(1).mean() > 0.95
    )


@pytest.mark.parametrize("outputs", [1, 2])
def test_regression(outputs):
    x = make_blobs()[0]
    model = make_mlp(outputs)
    y = np.squeeze(x[:, :outputs] - x[:, 3:4])
    model.fit(x, y, epochs=40, lr=0.03, validation_split=0.2)
    errors = model.predict(x) - y
    assert errors.shape == y.shape
    mse = (errors**2).mean()
    expected = {"loss": mse, "mae": abs(errors).mean(), "rmse": mse**0.5, "r2": 1 - mse / y.var(0).mean()}
    assert model.evaluate(x, y) == pytest.approx(expected, rel=1e-4) and expected["r2"] > 0.95
    with pytest.raises(fc.FastconvError, match="no probabilities"):
        model.predict_proba(x)


def test_one_hot_labels_column_labels_and_final_softmax_train_identically():
    x, y = make_blobs()
    plain = make_mlp()
    plain.fit(x, y, epochs=2)
    for model, labels in (make_mlp(), np.eye(3)[y]), (make_mlp(), y[:, None]), (make_mlp(3, fc.Softmax()), y):
        model.fit(x, labels, epochs=2)
        assert_weights_equal(model, plain)
        assert model.evaluate(x, labels) == plain.evaluate(x, y)
    np.testing.assert_allclose(model(x), plain.predict_proba(x), atol=1e-6)


def test_soft_targets_match_label_smoothing():
    x, y = make_blobs()
    soft = make_mlp()
    smoothed = make_mlp()
    soft.fit(x, np.eye(3)[y] * 0.7 + 0.1, loss="cross_entropy", epochs=2)
    smoothed.fit(x, y, loss=fc.Loss("cross_entropy", label_smoothing=0.3), epochs=2)
    np.testing.assert_allclose(soft(x), smoothed(x), atol=1e-5)


@pytest.mark.parametrize("loss", ["rbf_map", "rbf_mse", "cross_entropy"])
def test_rbf_predicts_class_with_minimum_distance(loss):
    x, y = make_blobs()
    model = make_mlp(6, fc.RBF(3, fc.models.error_correcting_codes(3, 6)))
    model.fit(x, y, loss=loss, **SHORT_RUN)
    assert (model(x).argmin(1) == y).all() and (model.predict(x) == y).all()
    assert (model.predict_proba(x).argmax(1) == y).all()


@pytest.mark.parametrize(
    "outputs, change, settings, message",
    [
        (3, lambda y: y[:-1], {}, r"120 samples, but y has shape \(119,\)"),
        (3, lambda y: None, {}, "y is missing"),
        (2, lambda y: y, {}, "3 classes, but the model's 2 outputs"),
        (3, lambda y: y + 0.5, {}, "fractions"),
        (3, lambda y: np.where(np.arange(120) == 7, np.nan, y), {}, "sample 7 of y holds nan"),
        (3, lambda y: np.array(["a"] * 9 + [None] * 111), {}, "sample 9 of y holds None"),
        (3, lambda y: np.ones((120, 2)), {}, "2 values for each sample"),
        (3, lambda y: np.ones((120, 3)), {"loss": "cross_entropy"}, "not probabilities"),
        (1, lambda y: y % 2, {"loss": "cross_entropy"}, "use binary_cross_entropy"),
        (3, lambda y: y, {"loss": "rbf_map"}, "needs distances"),
        (3, lambda y: y, {"loss": "hinge"}, "must be one of"),
        (3, lambda y: y, {"class_weight": {5: 1}}, "names 5"),
        (3, lambda y: y, {"sample_weight": -np.ones(120)}, "not be negative"),
        (3, lambda y: y, {"batch_size": 0}, "batch_size must be"),
        (3, lambda y: y, {"optimizer": "lion"}, "optimizer must be one of"),
        (3, lambda y: y, {"validation_split": 1.5}, "between 0 and 1"),
    ],
)
def test_invalid_argument_raises_and_leaves_model_unchanged(outputs, change, settings, message):
    x, y = make_blobs()
    model = make_mlp(outputs)
    with pytest.raises(fc.FastconvError, match=message):
        model.fit(x, change(y), **settings)
    assert (model.task, model.classes, model.loss) == (None, None, None)
    assert_weights_equal(model, make_mlp(outputs))
