"""The multilayer perceptron with half squared error: XOR, binary and multiclass classification, and regression.

python examples/perceptron.py [DATA]
"""

import sys

import numpy as np

import fastconv as fc

RESCALING = fc.Preprocessing(1 / 255)


def build_perceptron(input_shape, layers, preprocessing=None):
    return fc.Sequential(layers, input_shape, seed=0, loss="half_squared", preprocessing=preprocessing)


def train_xor():
    """Returns the outputs for the four inputs."""
    x = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]])
    y = np.array([0, 1, 1, 0])
    model = build_perceptron((2,), [fc.Dense(4), fc.Tanh(), fc.Dense(1), fc.Sigmoid()])
    model.fit(x, y, epochs=500, batch_size=4, optimizer=fc.SGD(0.5, momentum=0.9))
    return model(x)[:, 0]


def train_binary_classifier(data):
    """One logistic output classifies digits as odd or even. Returns the test accuracy."""
    layers = [fc.Flatten(), fc.Dense(100), fc.Tanh(), fc.Dense(1), fc.Sigmoid()]
    model = build_perceptron((1, 28, 28), layers, RESCALING)
    model.fit(data.train.x, data.train.y % 2, epochs=15, optimizer=fc.SGD(0.2, momentum=0.9), schedule="cosine")
    return model.evaluate(data.test.x, data.test.y % 2)["accuracy"]


def train_multiclass_classifier(data):
    """One logistic output per digit. Returns the test accuracy."""
    layers = [fc.Flatten(), fc.Dense(100), fc.Sigmoid(), fc.Dense(10), fc.Sigmoid()]
    model = build_perceptron((1, 28, 28), layers, RESCALING)
    model.fit(data.train.x, data.train.y, epochs=30, optimizer=fc.SGD(0.1, momentum=0.9), schedule="cosine")
    return model.evaluate(data.test.x, data.test.y)["accuracy"]


def train_regressor():
    """Linear outputs predict the end position of a two-joint arm from its joint angles. Returns the test R^2."""
    angles = np.random.default_rng(0).uniform(-2, 2, (3000, 2))
    directions = angles.cumsum(1)
    positions = np.stack([np.cos(directions).sum(1), np.sin(directions).sum(1)], axis=1)
    model = build_perceptron((2,), [fc.Dense(32), fc.Tanh(), fc.Dense(2)])
    model.fit(angles[:2000], positions[:2000], epochs=100, optimizer=fc.SGD(0.05, momentum=0.9), schedule="cosine")
    return model.evaluate(angles[2000:], positions[2000:])["r2"]


def main(path=None):
    data = fc.load_data(path)
    results = {
        "xor": train_xor(),
        "binary": train_binary_classifier(data),
        "multiclass": train_multiclass_classifier(data),
        "r2": train_regressor(),
    }
    print("XOR of 00, 01, 10, 11:", results["xor"].round(2))
    print(f"test accuracy: odd or even {results['binary']:.2%}, ten digits {results['multiclass']:.2%}")
    print(f"regression: R^2 {results['r2']:.4f} on new angles")
    return results


if __name__ == "__main__":
    main(*sys.argv[1:])
