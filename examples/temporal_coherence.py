"""Temporal coherence (Mobahi, Collobert and Weston, 2009): 100 labels, and unlabelled clips of moving digits.

python examples/temporal_coherence.py [DATA]
"""

import sys

import numpy as np
from numba import njit
from numpy.lib.stride_tricks import sliding_window_view

import fastconv as fc

CLASS_COUNT = 10
EMBEDDING_SIZE = 32
LABELS_PER_CLASS = 10
SAMPLE_COUNT = 20_000
SEED_COUNT = 5
MAX_OFFSET = 3  # from the centre, in pixels
MAX_SPEED = 2  # in pixels per frame
COHERENCE_WEIGHT = 0.3
MARGIN = 4.0
RESCALING = fc.Preprocessing(1 / 255)


class CoherenceLoss(fc.CustomLoss):
    """Cross-entropy, plus a contrastive loss on the embeddings of two frames.

    `output` is a labelled digit's logits, then the two embeddings. `target` is the one-hot label, then 1 if the frames
    are consecutive; its other elements are unused.
    """

    @staticmethod
    @njit
    def function(output, target, gradient):
        max_logit = output[0]
        for k in range(CLASS_COUNT):
            max_logit = max(max_logit, output[k])
        exp_sum = 0.0
        for k in range(CLASS_COUNT):
            exp_sum += np.exp(output[k] - max_logit)
        loss = 0.0
        for k in range(CLASS_COUNT):
            log_probability = output[k] - max_logit - np.log(exp_sum)
            loss -= target[k] * log_probability
            gradient[k] = np.exp(log_probability) - target[k]

        squared_distance = 1e-8
        for k in range(CLASS_COUNT, CLASS_COUNT + EMBEDDING_SIZE):
            squared_distance += (output[k] - output[k + EMBEDDING_SIZE]) ** 2
        distance = np.sqrt(squared_distance)
        residual = distance if target[CLASS_COUNT] else min(0.0, distance - MARGIN)
        for k in range(CLASS_COUNT, CLASS_COUNT + EMBEDDING_SIZE):
            gradient[k] = COHERENCE_WEIGHT * residual * (output[k] - output[k + EMBEDDING_SIZE]) / distance
            gradient[k + EMBEDDING_SIZE] = -gradient[k]
        return loss + COHERENCE_WEIGHT * residual**2 / 2


def build_models(seed):
    """A classifier, and a Siamese net that applies its layers to three channels: a labelled digit and two frames."""
    backbone = [
        fc.Conv2D(6, 5),
        fc.MaxPool2D(2),
        fc.ReLU(),
        fc.Conv2D(16, 5),
        fc.MaxPool2D(2),
        fc.ReLU(),
        fc.Flatten(),
        fc.Dense(EMBEDDING_SIZE),
    ]
    head = fc.Dense(CLASS_COUNT)
    classifier = fc.Sequential([*backbone, head], (1, 28, 28), seed=seed, preprocessing=RESCALING)

    inputs = fc.Input((3, 28, 28))
    embeddings = []
    for one_hot in np.eye(3):
        channel_selector = fc.Conv2D(1, 1, bias=False, trainable=False)
        x = channel_selector(inputs)
        channel_selector.parameters["weight"].value = one_hot.reshape(1, 3, 1, 1)
        for layer in backbone:
            x = layer(x)
        embeddings.append(x)
    outputs = fc.Concat()(head(embeddings[0]), embeddings[1], embeddings[2])
    siamese = fc.Model(inputs, outputs, preprocessing=RESCALING, loss=CoherenceLoss(), task="regression")
    return classifier, siamese


def shift_images(images, offsets):
    """Translate each of the (N, 1, 28, 28) `images` by its (dy, dx) in `offsets`."""
    padded = np.pad(images, ((0, 0), (0, 0), (MAX_OFFSET, MAX_OFFSET), (MAX_OFFSET, MAX_OFFSET)))
    crops = sliding_window_view(padded, (28, 28), (2, 3))
    return crops[np.arange(len(images)), :, MAX_OFFSET - offsets[:, 0], MAX_OFFSET - offsets[:, 1]]


def generate_frame_pairs(digits, rng):
    """(SAMPLE_COUNT, 2, 28, 28) frames, and whether each pair is consecutive in one clip or comes from two clips."""
    is_consecutive = rng.random(SAMPLE_COUNT) < 0.5
    first_indices, unrelated_indices = rng.integers(len(digits), size=(2, SAMPLE_COUNT))
    second_indices = np.where(is_consecutive, first_indices, unrelated_indices)
    first_offsets = rng.integers(-MAX_OFFSET, MAX_OFFSET + 1, (SAMPLE_COUNT, 2))
    velocities = rng.integers(-MAX_SPEED, MAX_SPEED + 1, (SAMPLE_COUNT, 2))
    second_offsets = (first_offsets + velocities).clip(-MAX_OFFSET, MAX_OFFSET)
    first_frames = shift_images(digits[first_indices], first_offsets)
    second_frames = shift_images(digits[second_indices], second_offsets)
    return np.concatenate([first_frames, second_frames], axis=1), is_consecutive


def train_classifiers(split, seed):
    """Train without and with the coherence loss, from the same weights, on the same labelled digits in one order."""
    rng = np.random.default_rng(seed)
    labelled_indices = [
        rng.choice(np.flatnonzero(split.y == label), LABELS_PER_CLASS, replace=False) for label in range(CLASS_COUNT)
    ]
    indices = rng.choice(np.ravel(labelled_indices), SAMPLE_COUNT)
    x = split.x[indices]
    y = split.y[indices]
    fit_options = dict(epochs=1, batch_size=32, optimizer=fc.Adam(0.005), schedule="one_cycle", seed=seed)

    baseline, _ = build_models(seed)
    baseline.fit(x, y, **fit_options)

    regularized, siamese = build_models(seed)
    frames, is_consecutive = generate_frame_pairs(split.x, rng)
    targets = np.zeros((SAMPLE_COUNT, CLASS_COUNT + 2 * EMBEDDING_SIZE), np.float32)
    targets[np.arange(SAMPLE_COUNT), y] = 1
    targets[:, CLASS_COUNT] = is_consecutive
    siamese.fit(np.concatenate([x, frames], axis=1), targets, **fit_options)
    return baseline, regularized


def main(path=None):
    data = fc.load_data(path)
    offsets = np.random.default_rng(0).integers(-MAX_OFFSET, MAX_OFFSET + 1, (len(data.test), 2))
    test_sets = {"centred": data.test.x, "shifted": shift_images(data.test.x, offsets)}
    model_pairs = [train_classifiers(data.train, seed) for seed in range(SEED_COUNT)]

    results = {}  # accuracies of shape (2, SEED_COUNT)
    for name, x in test_sets.items():
        accuracies = [[model.evaluate(x, data.test.y)["accuracy"] for model in pair] for pair in model_pairs]
        results[name] = np.transpose(accuracies)
        for variant, percentages in zip(("labels alone", "with coherence"), 100 * results[name], strict=True):
            summary = f"{percentages.mean():.1f}% +- {percentages.std(ddof=1):.1f}"
            print(f"{name:7} test digits, {variant:14} {summary}, by seed {percentages.round(1)}")
    return results


if __name__ == "__main__":
    main(*sys.argv[1:])
