"""The parameters saved by local receptive fields and weight sharing: the same hidden units, connected in three ways.

python examples/weight_sharing.py [DATA]
"""

import sys

import fastconv as fc


def make_hidden_layers(image_size, filters, kernel_size, stride):
    """Three alternatives with the same number of outputs, for square images of `image_size`. None has biases."""
    output_size = (image_size - kernel_size) // stride + 1
    return {
        "dense": [fc.Flatten(), fc.Dense(filters * output_size**2, bias=False)],
        "local": [fc.LocallyConnected2D(filters, kernel_size, stride=stride, bias=False), fc.Flatten()],
        "shared": [fc.Conv2D(filters, kernel_size, stride=stride, bias=False), fc.Flatten()],
    }


def count_megapixel_weights():
    """A million units on 1000 x 1000 pixels. Weights are allocated lazily, so counting them needs no memory."""
    weight_counts = {}
    for name, layers in make_hidden_layers(1000, filters=100, kernel_size=10, stride=10).items():
        model = fc.Sequential(layers, (1, 1000, 1000))
        print(f"{name}, on 1000 x 1000 pixels:")
        model.summary()
        print()
        weight_counts[name] = model.count_parameters()
    return weight_counts


def compare_on_digits(data):
    results = {}
    for name, layers in make_hidden_layers(28, filters=8, kernel_size=7, stride=3).items():
        head = [fc.ReLU(), fc.Dense(10)]
        model = fc.Sequential(layers + head, (1, 28, 28), seed=0, preprocessing=fc.Preprocessing(1 / 255))
        model.fit(data.train.x, data.train.y, epochs=8, batch_size=64, optimizer=fc.Adam(0.01), schedule="one_cycle")
        weight_count = fc.Sequential(layers, (1, 28, 28)).count_parameters()
        accuracy = model.evaluate(data.test.x, data.test.y)["accuracy"]
        print(f"{name:6} {weight_count:7,} weights into 512 hidden units, test accuracy {accuracy:.2%}")
        results[name] = {"weight_count": weight_count, "accuracy": accuracy}
    return results


def main(path=None):
    return count_megapixel_weights(), compare_on_digits(fc.load_data(path))


if __name__ == "__main__":
    main(*sys.argv[1:])
