"""Small models and data that the training tests share."""

import numpy as np

import fastconv as fc


def make_blobs(count=120, classes=3, features=5, seed=0):
    """Linearly separable classes."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(count) % classes
    return (rng.normal(0, 0.3, (count, features)) + 2 * np.eye(classes, features)[y]).astype(np.float32), y


def make_mlp(outputs=3, *tail, features=5, **settings):
    return fc.Sequential([fc.Dense(8), fc.Tanh(), fc.Dense(outputs), *tail], (features,), seed=0, **settings)


def make_images(count=203, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 3, count)
    x = rng.integers(0, 128, (count, 1, 10, 10), dtype=np.uint8)
    x[np.arange(count), 0, 2 + 3 * y] += 127
    return x, y


def make_stochastic_model(seed=0, optimizer=None):
    """It has running statistics (but not for SDLM) and dropout, so its weights depend on all of a run's state."""
    norm = fc.BatchNorm(trainable=not isinstance(optimizer, fc.SDLM))
    layers = [fc.Conv2D(4, 3, bias=False), norm, fc.Tanh(), fc.AvgPool2D(2), fc.Flatten(), fc.Dropout(0.25)]
    return fc.Sequential([*layers, fc.Dense(3)], (1, 10, 10), seed=seed, preprocessing=fc.Preprocessing(1 / 255))


STOCHASTIC_RUN = dict(
    epochs=4,
    batch_size=11,
    optimizer=fc.AdamW(0.01),
    schedule=fc.OneCycle(),
    augmentation=fc.Augmentation(shift=1, flip=True),
    validation_split=0.2,
    seed=5,
)


class ActionCallback(fc.Callback):
    """Calls `action(run)` once: at the end of `epoch`, or without one at the first on_progress."""

    def __init__(self, action, epoch=None):
        self.action = action
        self.epoch = epoch
        self.has_run = False

    def on_progress(self, run):
        if self.epoch is None and not self.has_run:
            self.has_run = True
            self.action(run)

    def on_epoch_end(self, run, logs):
        if logs["epoch"] == self.epoch:
            self.action(run)


def assert_weights_equal(model, expected_model):
    actual = model.state_dict()
    expected = expected_model.state_dict()
    assert list(actual) == list(expected)
    for key in actual:
        np.testing.assert_array_equal(actual[key], expected[key], err_msg=key)


def get_untimed_logs(history):
    return [{k: v for k, v in logs.items() if "second" not in k} for logs in history.epochs]
