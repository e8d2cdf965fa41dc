"""A Gabor filter bank as a frozen first layer or as its initial weights, compared with random filters.

python examples/gabor.py [DATA]    plots the filters after training in gabor.png
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import fastconv as fc


def train_model(first_layer, split):
    layers = [first_layer, fc.ReLU(), fc.MaxPool2D(2), fc.Flatten(), fc.Dense(10)]
    model = fc.Sequential(layers, (1, 28, 28), seed=0, preprocessing=fc.Preprocessing(1 / 255))
    model.fit(split.x, split.y, epochs=4, batch_size=32, optimizer=fc.Adam(0.01), schedule="one_cycle")
    return model


def plot_filters(axes, title, filters):
    padded = np.pad(filters[:, 0], ((0, 0), (0, 0), (0, 1)), constant_values=np.nan)
    axes.imshow(np.hstack(padded), cmap="gray")
    axes.set_title(title, fontsize=10)
    axes.set_axis_off()


def main(path=None):
    data = fc.load_data(path)
    bank = fc.models.gabor_bank(size=7, orientations=4, wavelengths=[5])  # (8, 1, 7, 7): two phases per orientation
    first_layers = {
        "Gabor, frozen": fc.models.gabor_layer(bank),
        "Gabor, trained": fc.models.gabor_layer(bank, trainable=True),
        "random, frozen": fc.Conv2D(8, 7, bias=False, init="lecun", trainable=False),
        "random, trained": fc.Conv2D(8, 7, bias=False, init="lecun"),
    }
    figure = Figure((5, 3.6), layout="constrained")
    results = {}
    for axes, (name, first_layer) in zip(figure.subplots(4), first_layers.items(), strict=True):
        model = train_model(first_layer, data.train)
        accuracy = model.evaluate(data.test.x, data.test.y)["accuracy"]
        filters = model.state_dict()["0.weight"]
        print(f"{name:15} test accuracy {accuracy:.2%}")
        plot_filters(axes, name, filters)
        results[name] = {"accuracy": accuracy, "equals_bank": np.array_equal(filters, bank)}
    figure.savefig("gabor.png")
    return results


if __name__ == "__main__":
    main(*sys.argv[1:])
