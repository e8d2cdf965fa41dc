"""Trains presets at their default batch sizes on the default threads. Prints each one's thread count and digest."""

import functools
import hashlib

import numpy as np

import fastconv as fc

BACKBONE_OPTIONS = {"input_shape": (3, 64, 64), "classes": 10, "pretrained": False}
CASES = {  # the constructor's options, the batch size, and the fewest threads that it must use of 16 or more
    "lenet5": ({}, 64, 8),
    "convnet": ({}, 128, 12),
    "vgg": ({}, 64, 12),
    "resnet8": ({}, 64, 12),
    "resnet18": (BACKBONE_OPTIONS, 32, 12),
    "mobilenet_v2": (BACKBONE_OPTIONS, 32, 12),
}


class RecordThreads(fc.Callback):
    def on_train_begin(self, run):
        self.thread_count = run.threads


@functools.cache
def train_case(name, threads=None):
    options, batch_size, _ = CASES[name]
    model = getattr(fc.models, name)(**options)
    rng = np.random.default_rng(0)
    x = rng.integers(0, 256, (3 * batch_size - 5, *model.input_shape), np.uint8)
    y = np.arange(len(x)) % 10
    callback = RecordThreads()
    model.fit(x, y, epochs=1, batch_size=batch_size, threads=threads, callbacks=[callback], verbose=False)
    results = *model.state_dict().values(), model(x[:20], threads=threads)
    return callback.thread_count, hashlib.sha256(b"".join(array.tobytes() for array in results)).hexdigest()


if __name__ == "__main__":
    for name in CASES:
        print(*train_case(name))
