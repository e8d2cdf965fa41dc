"""A time-delay network, which shares its weights along time, compared with a multilayer perceptron.

python examples/time_delay.py [SERIES]    SERIES is a data set with a test split, such as a UCR archive directory
"""

import sys

import numpy as np

import fastconv as fc


def generate_series(sample_count, rng, length=128):
    """(sample_count, 1, length) noisy series and their labels. Each has one event of random start and duration."""
    x = rng.normal(0, 0.2, (sample_count, 1, length))
    y = rng.choice(["plateau", "rise", "fall"], sample_count)
    for series, label in zip(x, y, strict=True):
        duration = rng.integers(20, 50)
        start = rng.integers(length - duration)
        ramp = np.linspace(0, 1, duration)
        event = {"plateau": 1, "rise": ramp, "fall": 1 - ramp}[label]
        series[0, start : start + duration] += rng.uniform(1, 2) * event
    return x, y


def load_splits(path):
    if path:
        data = fc.load_data(path)
        return (data.train.x, data.train.y), (data.test.x, data.test.y)
    rng = np.random.default_rng(0)
    return generate_series(100, rng), generate_series(1000, rng)


def main(path=None):
    (x_train, y_train), (x_test, y_test) = load_splits(path)
    accuracies = {}
    for name, build_model in ("tdnn", fc.models.tdnn), ("mlp", fc.models.mlp):
        model = build_model(x_train.shape[1:], np.unique(y_train))
        model.fit(x_train, y_train, epochs=100, batch_size=16, optimizer=fc.AdamW(0.005), schedule="one_cycle")
        accuracies[name] = model.evaluate(x_test, y_test)["accuracy"]
        print(f"{name:4} {model.count_parameters():,} parameters, test accuracy {accuracies[name]:.1%}")
    return accuracies


if __name__ == "__main__":
    main(*sys.argv[1:])
