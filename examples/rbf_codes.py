"""LeNet-5 with each type of RBF centre: character bitmaps, random codes and error-correcting codes.

python examples/rbf_codes.py [DATA]    writes rbf_codes.png
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import fastconv as fc


def train_model(split, centres, trainable):
    model = fc.models.lenet5()
    model.load_state_dict({"output.centres": centres}, strict=False)
    model.layers[-1].trainable = trainable
    optimizer = fc.SGD(0.003, momentum=0.9)
    model.fit(split.x, split.y, epochs=5, batch_size=32, optimizer=optimizer, schedule="one_cycle")
    return model


def plot_activations(model, digits):
    """With bitmaps as centres, the 84 activations of F6 approximate the bitmap of the input's class."""
    grids = {
        "the 95 printable characters": fc.models.character_codes(map(chr, range(32, 127))).reshape(5, 19, 12, 7),
        "test digits": digits.reshape(1, -1, 28, 28) / 127.5 - 1,
        "F6's activations for them": model.activations(digits, "F6_tanh").reshape(1, -1, 12, 7),
    }
    figure = Figure((6, 4.8), layout="constrained")
    for axes, (title, grid) in zip(figure.subplots(3, height_ratios=[7, 1.3, 2]), grids.items(), strict=True):
        padded = np.pad(grid, ((0, 0), (0, 0), (1, 1), (1, 1)), constant_values=-1)
        axes.imshow(np.vstack([np.hstack(row) for row in padded]), cmap="gray_r", vmin=-1, vmax=1)
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig("rbf_codes.png")


def main(path=None):
    data = fc.load_data(path)
    bitmaps = fc.models.character_codes("0123456789").reshape(10, 84)
    variants = {  # name: (centres, trainable)
        "bitmaps": (bitmaps, False),
        "random": (fc.models.random_codes(10), False),
        "error-correcting": (fc.models.error_correcting_codes(10), False),
        "bitmaps, trainable": (bitmaps, True),
    }
    results = {}
    for name, (centres, trainable) in variants.items():
        model = train_model(data.train, centres, trainable)
        error = 1 - model.evaluate(data.test.x, data.test.y)["accuracy"]
        centre_change = np.abs(model.state_dict()["output.centres"] - centres).mean()
        print(f"{name:20} test error {error:.2%}, centres moved by {centre_change:.3f}")
        results[name] = {"error": error, "centre_change": centre_change}
        if name == "bitmaps":
            plot_activations(model, data.test.x[:12])
    return results


if __name__ == "__main__":
    main(*sys.argv[1:])
