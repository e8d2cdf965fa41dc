"""Fukushima's Neocognitron, using only fastconv.kernels. It is trained on centred digits and tested on shifted ones.

python examples/neocognitron.py [DATA]
"""

import sys

import numpy as np

from fastconv import kernels, load_data

KERNEL_SIZE = 5  # the receptive field of every S-cell
STAGES = [(12, 0.7, 4), (64, 0.7, 3)]  # (channels, S-cell threshold, C-cell pool size)
CHANNELS_PER_CLASS = 40  # in the output stage
TRAIN_SAMPLE_COUNT = 3000
MAX_SHIFT = 4


def compute_responses(x, weights):
    """Each cell's excitation, and the inhibition from its V-cell: the L2 norm of its receptive field."""
    energy = kernels.conv2d((x * x).sum(1, keepdims=True), np.ones((1, 1, KERNEL_SIZE, KERNEL_SIZE), np.float32))
    return kernels.conv2d(x, weights), np.sqrt(np.maximum(energy, 0))


def apply_s_cells(x, weights, threshold):
    """A cell is active where the cosine similarity of its receptive field and its weights exceeds `threshold`."""
    excitation, inhibition = compute_responses(x, weights)
    return kernels.relu(excitation - threshold * inhibition) / (1 - threshold)


def apply_c_cells(x, pool_size):
    """Average pooling with stride 2, then a square root, for tolerance to small shifts."""
    return np.sqrt(kernels.avg_pool2d(x, pool_size, 2, 1))


def apply_stage(stage, x, batch_size=250):
    weights, threshold, pool_size = stage
    batches = np.split(x, range(batch_size, len(x), batch_size))
    return np.concatenate([apply_c_cells(apply_s_cells(batch, weights, threshold), pool_size) for batch in batches])


def normalize_l2(x):
    return x / np.sqrt((x**2).sum((1, 2, 3), keepdims=True))


def learn_filters(x, filter_count, rng, batch_size=100):
    """Unsupervised winner-take-all learning: each input patch is added to the filter that responds to it most."""
    patches = np.lib.stride_tricks.sliding_window_view(x[:batch_size], (KERNEL_SIZE, KERNEL_SIZE), (2, 3))
    patches = patches.transpose(0, 2, 3, 1, 4, 5).reshape(-1, x.shape[1], KERNEL_SIZE, KERNEL_SIZE)
    energy = (patches**2).sum((1, 2, 3), dtype=float)
    weights = patches[rng.choice(len(patches), filter_count, replace=False, p=energy / energy.sum())]
    for start in range(0, len(x), batch_size):
        batch = x[start : start + batch_size]
        winners = kernels.conv2d(batch, normalize_l2(weights)).argmax(1)
        one_hot = (winners[:, None] == np.arange(filter_count)[:, None, None]).astype(np.float32)
        weights += kernels.conv2d_weight(batch, weights.shape, one_hot)  # Hebb's rule: output times input
    return normalize_l2(weights)


def train_stages(x, y, rng):
    stages = []
    for channels, threshold, pool_size in STAGES:
        stage = learn_filters(x[:1000], channels, rng), threshold, pool_size
        stages.append(stage)
        x = apply_stage(stage, x)
    margin = (x.shape[2] - KERNEL_SIZE) // 2
    centre_crop = x[:, :, margin : margin + KERNEL_SIZE, margin : margin + KERNEL_SIZE]
    # The only use of the labels: each class's output filters are learned from that class's samples.
    class_filters = [learn_filters(centre_crop[y == label], CHANNELS_PER_CLASS, rng) for label in range(10)]
    return stages, np.concatenate(class_filters)


def predict_labels(stages, output_weights, x):
    for stage in stages:
        x = apply_stage(stage, x)
    excitation, inhibition = compute_responses(x, output_weights)
    similarities = excitation / (inhibition + 1e-6)
    scores = kernels.max_pool2d(similarities, similarities.shape[2:]).reshape(len(x), -1)
    return scores.argmax(1) // CHANNELS_PER_CLASS


def predict_nearest_template(templates, labels, x):
    """The baseline: the label of the training image with the highest cosine similarity."""
    similarities = x.reshape(len(x), -1) @ normalize_l2(templates).reshape(len(templates), -1).T
    return labels[similarities.argmax(1)]


def pad_and_shift(digits, max_shift, rng):
    """(N, 1, 28, 28) -> (N, 1, 44, 44) in 0..1, each up to `max_shift` pixels off centre along both axes."""
    images = np.zeros((len(digits), 1, 44, 44), np.float32)
    offsets = 8 + rng.integers(-max_shift, max_shift + 1, (len(digits), 2))
    for image, digit, (top, left) in zip(images, digits, offsets, strict=True):
        image[:, top : top + 28, left : left + 28] = digit / 255
    return images


def main(path=None):
    data = load_data(path)
    rng = np.random.default_rng(0)
    x_train = pad_and_shift(data.train.x[:TRAIN_SAMPLE_COUNT], 0, rng)
    y_train = data.train.y[:TRAIN_SAMPLE_COUNT]
    stages, output_weights = train_stages(x_train, y_train, rng)

    results = {}
    for name, max_shift in ("centred", 0), ("shifted", MAX_SHIFT):
        x_test = pad_and_shift(data.test.x, max_shift, rng)
        accuracy = np.mean(predict_labels(stages, output_weights, x_test) == data.test.y)
        baseline_accuracy = np.mean(predict_nearest_template(x_train, y_train, x_test) == data.test.y)
        print(f"{name} test digits: Neocognitron {accuracy:.1%}, pixel templates {baseline_accuracy:.1%}")
        results[name] = {"neocognitron": accuracy, "templates": baseline_accuracy}
    return results


if __name__ == "__main__":
    main(*sys.argv[1:])
