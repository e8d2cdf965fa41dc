"""The textbook net: two stages of a three-filter convolution, subsampling and a sigmoid, then a perceptron.

python examples/textbook.py [DATA]    plots the feature maps of each stage in textbook.png
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import fastconv as fc

STAGE_LAYER_INDICES = {"C1": 0, "S2": 2, "C3": 3, "S4": 5}  # an S stage ends with its sigmoid


def plot_feature_maps(model, digit):
    activations = {"input": digit[0]}
    for name, layer_index in STAGE_LAYER_INDICES.items():
        activations[name] = model.activations(digit, layer_index)[0]

    figure = Figure((6.5, 3.2), layout="constrained")
    *stage_axes, output_axes = figure.subplots(1, len(activations) + 1)
    for axes, (name, feature_maps) in zip(stage_axes, activations.items(), strict=True):
        padded = np.pad(feature_maps.astype(float), ((0, 0), (0, 1), (0, 0)), constant_values=np.nan)
        axes.imshow(np.vstack(padded)[:-1], cmap="viridis")
        axes.set_title(f"{name}\n{' x '.join(map(str, feature_maps.shape))}", fontsize=10)
        axes.set_axis_off()
    output_axes.barh(range(10), model.predict_proba(digit)[0])
    output_axes.set_title("output\n10", fontsize=10)
    output_axes.set_yticks(range(10))
    figure.savefig("textbook.png")


def main(path=None):
    data = fc.load_data(path)
    model = fc.models.textbook()
    model.summary()
    model.fit(data.train.x, data.train.y, epochs=10, batch_size=32, optimizer=fc.Adam(0.02), schedule="one_cycle")
    accuracy = model.evaluate(data.test.x, data.test.y)["accuracy"]
    print(f"test accuracy {accuracy:.2%}")
    plot_feature_maps(model, data.test.x[:1])
    return accuracy


if __name__ == "__main__":
    main(*sys.argv[1:])
