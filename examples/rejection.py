"""Reject low-confidence digits and non-characters, with RBF outputs and with a softmax on the same backbone.

python examples/rejection.py [DATA [CLOTHING]]    CLOTHING is Fashion-MNIST; writes rejection.png
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import fastconv as fc

TARGET_ERROR = 0.005
VALIDATION_REJECTION_RATE = 0.05  # each rule's fixed threshold rejects this fraction of the validation digits


def train_models(x, y):
    rbf_model = fc.models.lenet5()
    backbone = fc.models.lenet5()
    logits = fc.Dense(10)(backbone.node("F6_tanh"))
    softmax_model = fc.Model(backbone.input, logits, seed=0, preprocessing=backbone.preprocessing)
    for model, lr in (rbf_model, 0.003), (softmax_model, 0.03):  # distances have much larger gradients than logits
        model.fit(x, y, epochs=8, batch_size=32, optimizer=fc.SGD(lr, momentum=0.9), schedule="one_cycle")
    return rbf_model, softmax_model


def make_non_characters(digits, clothing_path):
    rng = np.random.default_rng(0)
    images = {
        "noise": rng.integers(0, 256, digits.shape, np.uint8),
        "scrambled": rng.permuted(digits.reshape(len(digits), -1), axis=1).reshape(digits.shape),
        "blank": np.zeros_like(digits[:1]),
    }
    if clothing_path:
        images["clothing"] = fc.load_data(clothing_path).test.x
    return images


def compute_rejection_rate(model, images, criterion, threshold):
    predictions = model.predict(images, **{f"reject_{criterion}": threshold})  # rejected samples are masked
    return np.ma.getmaskarray(predictions).mean()


def main(path=None, clothing_path=None):
    data = fc.load_data(path)
    is_validation = np.arange(len(data.train)) % 10 == 0
    x_validation = data.train.x[is_validation]
    y_validation = data.train.y[is_validation]
    rbf_model, softmax_model = train_models(data.train.x[~is_validation], data.train.y[~is_validation])
    rules = {
        "RBF, gap": (rbf_model, "gap"),
        "RBF, distance": (rbf_model, "distance"),
        "softmax, gap": (softmax_model, "gap"),
    }
    test_sets = {"digits": data.test.x, **make_non_characters(data.test.x, clothing_path)}

    figure = Figure((5, 3.2), layout="constrained")
    axes = figure.subplots()
    results = {}
    for name, (model, criterion) in rules.items():
        curve = fc.rejection_curve(model, data.test.x, data.test.y, criterion)
        axes.plot(100 * curve.rejected, 100 * curve.error, label=name)
        _, rate_at_target = curve.at_error(TARGET_ERROR)
        print(f"{name}: test error {curve.error[0]:.2%}, or {TARGET_ERROR:.1%} with {rate_at_target:.2%} rejected")

        validation_curve = fc.rejection_curve(model, x_validation, y_validation, criterion)
        threshold = validation_curve.thresholds[np.searchsorted(validation_curve.rejected, VALIDATION_REJECTION_RATE)]
        rates = {key: compute_rejection_rate(model, x, criterion, threshold) for key, x in test_sets.items()}
        print("    at a fixed threshold it rejects", ", ".join(f"{key} {rate:.1%}" for key, rate in rates.items()))
        results[name] = {"error": curve.error[0], "rate_at_target": rate_at_target, **rates}

    axes.axhline(100 * TARGET_ERROR, color="grey", linestyle=":")
    axes.set(xlim=(0, 10), ylim=(0, None), xlabel="test digits rejected, %", ylabel="error among the rest, %")
    axes.legend()
    figure.savefig("rejection.png")
    return results


if __name__ == "__main__":
    main(*sys.argv[1:])
