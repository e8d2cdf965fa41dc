import numpy as np
import pytest

import fastconv as fc
from tests.training.helpers import make_blobs, make_mlp

pytest.importorskip("sklearn")
from sklearn.model_selection import GridSearchCV  # noqa: E402
from sklearn.utils.estimator_checks import parametrize_with_checks  # noqa: E402

from fastconv.sklearn import FastconvClassifier, FastconvRegressor  # noqa: E402


@parametrize_with_checks([FastconvClassifier(epochs=10), FastconvRegressor(epochs=10)])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_grid_search_selects_converging_lr(digits):
    x = digits[0].reshape(len(digits[0]), -1)
    y = digits[1]
    estimator = FastconvClassifier("lenet-relu", input_shape=(1, 28, 28), epochs=3, batch_size=32)
    search = GridSearchCV(estimator, {"lr": [1e-7, 0.006]}, cv=2).fit(x, y)
    assert search.best_params_ == {"lr": 0.006} and search.best_score_ > 0.85


@pytest.mark.parametrize("model", [make_mlp(1), lambda shape, outputs: fc.Sequential([fc.Dense(outputs)], shape, 0)])
def test_estimators_accept_model_or_factory(model):
    x, y = make_blobs(classes=2)
    labels = np.array(["no", "yes"])[y]
    assert FastconvClassifier(model, lr=0.05).fit(x, labels).score(x, labels) == 1
    assert FastconvRegressor(model, lr=0.05).fit(x, y).score(x, y) > 0.8
    assert getattr(model, "task", None) is None
