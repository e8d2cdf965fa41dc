"""Read five-digit strings without segmentation, by applying LeNet-5 convolutionally to each in one pass.

python examples/read_strings.py [DATA]    writes read_strings.png
"""

import sys
import timeit
from itertools import groupby

import numpy as np
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view

import fastconv as fc

BLANK = " "  # the class of a window between two digits
CLASSES = "0123456789" + BLANK
STRING_LENGTH = 5
IMAGE_WIDTH = 148
WINDOW_SIZE = 32  # LeNet-5's receptive field
STRIDE = 4  # of LeNet-5's output: it subsamples twice by 2


def generate_strings(split, repeat_count, rng):
    """Strings that use each digit `repeat_count` times, with gaps of -1 to 4 pixels.

    Returns the images, and the label and the horizontal centre of each digit, as (strings, STRING_LENGTH) arrays.
    """
    indices = np.concatenate([rng.permutation(len(split)) for _ in range(repeat_count)])
    indices = indices[: len(indices) // STRING_LENGTH * STRING_LENGTH].reshape(-1, STRING_LENGTH)
    images = np.zeros((len(indices), 1, WINDOW_SIZE, IMAGE_WIDTH), np.uint8)
    centres = np.zeros(indices.shape, int)
    for string_index, digit_indices in enumerate(indices):
        left = rng.integers(14, 18)
        for position, digit in enumerate(split.x[digit_indices, 0]):
            nonzero_columns = np.flatnonzero(digit.any(0))
            cropped = digit[:, nonzero_columns[0] : nonzero_columns[-1] + 1]
            width = cropped.shape[1]
            region = images[string_index, 0, 2:30, left : left + width]
            np.maximum(region, cropped, out=region)
            centres[string_index, position] = left + width // 2
            left += width + rng.integers(-1, 5)
    return images, split.y[indices], centres


def extract_windows(images):
    """(strings, 1, 32, IMAGE_WIDTH) -> a view of (strings, windows, 1, 32, 32), at stride 1."""
    return sliding_window_view(images, WINDOW_SIZE, axis=3).transpose(0, 3, 1, 2, 4)


def train_model(split, rng):
    """A window within 2 pixels of a digit's centre has that digit's label. Any other is BLANK."""
    images, labels, centres = generate_strings(split, 4, rng)
    window_centres = np.arange(IMAGE_WIDTH - WINDOW_SIZE + 1) + WINDOW_SIZE // 2
    distances = np.abs(window_centres[:, None] - centres[:, None])  # (strings, windows, digits)
    min_distances = distances.min(2)
    nearest_labels = np.take_along_axis(labels, distances.argmin(2), 1)
    targets = np.where(min_distances <= 2, nearest_labels, CLASSES.index(BLANK))

    # Sampling rates for windows on a digit, borderline windows, windows between digits, and background.
    rates = np.select([min_distances <= 2, min_distances == 3, min_distances <= 16], [0.2, 0, 0.15], 0.01)
    is_sampled = rng.random(rates.shape) < rates
    x = extract_windows(images)[is_sampled]
    y = np.array(list(CLASSES))[targets[is_sampled]]

    model = fc.models.lenet5((1, WINDOW_SIZE, WINDOW_SIZE), list(CLASSES))
    augmentation = fc.Augmentation(rotate=8, scale=0.1, shear=0.15)  # no shift: the label depends on the position
    model.fit(x, y, epochs=3, batch_size=64, optimizer=fc.Adam(0.006), schedule="one_cycle", augmentation=augmentation)
    return model


def decode_string(probabilities):
    """(classes, windows) -> text. Merges repeats, drops blanks, and keeps the five highest-scoring characters."""
    scores = []
    characters = []
    for class_index, windows in groupby(probabilities.T, np.argmax):
        if CLASSES[class_index] != BLANK:
            scores.append(sum(window[class_index] for window in windows))
            characters.append(CLASSES[class_index])
    top_indices = np.argsort(np.negative(scores))[:STRING_LENGTH]
    return "".join(characters[index] for index in sorted(top_indices))


def compute_edit_distance(predicted, expected):
    costs = list(range(len(expected) + 1))
    for row, predicted_character in enumerate(predicted, 1):
        previous_costs = costs
        costs = [row]
        for column, expected_character in enumerate(expected):
            substitution_cost = previous_costs[column] + (predicted_character != expected_character)
            costs.append(min(substitution_cost, previous_costs[column + 1] + 1, costs[-1] + 1))
    return costs[-1]


def compare_with_single_windows(model, sliding_model, images):
    """Print the speedup of one pass over separate windows, and return the relative difference of their scores."""
    windows = extract_windows(images)[:, ::STRIDE].reshape(-1, 1, WINDOW_SIZE, WINDOW_SIZE)
    window_scores = model(windows).reshape(len(images), -1, len(CLASSES)).transpose(0, 2, 1)
    difference = np.abs(sliding_model(images)[:, :, 0] - window_scores).max() / window_scores.max()
    window_seconds = min(timeit.repeat(lambda: model(windows), number=1))
    sliding_seconds = min(timeit.repeat(lambda: sliding_model(images), number=1))
    speedup = window_seconds / sliding_seconds
    print(f"one pass is {speedup:.1f}x as fast as window by window; relative difference {difference:.2g}")
    return difference


def plot_predictions(images, window_labels, strings):
    figure = Figure((7, 4), layout="constrained")
    for axes, image, labels, string in zip(figure.subplots(4, 2).flat, images, window_labels, strings, strict=False):
        axes.imshow(image[0], cmap="gray_r")
        axes.set_xticks(WINDOW_SIZE // 2 + STRIDE * np.arange(len(labels)), labels, fontsize=8)
        axes.set(title=f"read as {string}", yticks=[])
    figure.savefig("read_strings.png")


def main(path=None):
    data = fc.load_data(path)
    rng = np.random.default_rng(0)
    model = train_model(data.train, rng)
    sliding_model = model.slide_over((1, WINDOW_SIZE, IMAGE_WIDTH))

    images, labels, _ = generate_strings(data.test, 1, rng)
    predicted = [decode_string(probabilities[:, 0]) for probabilities in sliding_model.predict_proba(images)]
    expected = ["".join(map(str, row)) for row in labels]
    edit_distances = np.array(list(map(compute_edit_distance, predicted, expected, strict=True)))
    character_accuracy = 1 - edit_distances.sum() / labels.size
    string_accuracy = np.mean(edit_distances == 0)
    print(f"{len(images)} strings: character accuracy {character_accuracy:.2%}, string accuracy {string_accuracy:.1%}")

    window_labels = sliding_model.predict(images)[:, 0]  # (strings, windows)
    plot_predictions(images, window_labels, predicted)
    difference = compare_with_single_windows(model, sliding_model, images[:256])
    return {"character_accuracy": character_accuracy, "string_accuracy": string_accuracy, "difference": difference}


if __name__ == "__main__":
    main(*sys.argv[1:])
