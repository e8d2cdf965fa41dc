"""A custom layer and a custom loss, compiled by Numba and run inside the training step."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numba import njit

import fastconv as fc


@dataclass(eq=False)
class PReLU(fc.CustomLayer):
    """A leaky ReLU on (C, H, W) that learns one slope per channel."""

    first_slope: float = 0.25  # the initial value

    def declare(self, shape):
        return {"weight": fc.Parameter(shape[:1], lambda rng, shape: np.full(shape, self.first_slope))}

    @staticmethod
    @njit
    def forward(x, y, slope):
        for n, c, h, w in np.ndindex(x.shape):
            value = x[n, c, h, w]
            y[n, c, h, w] = value if value > 0 else slope[c] * value

    @staticmethod
    @njit
    def backward(x, y, dy, dx, slope, slope_grad):
        for n, c, h, w in np.ndindex(x.shape):
            value = x[n, c, h, w]
            grad = dy[n, c, h, w]
            dx[n, c, h, w] = grad if value > 0 else slope[c] * grad
            slope_grad[c] += min(value, 0) * grad


class SquaredHinge(fc.CustomLoss):
    """Penalises a score below +1 for the target class, and above -1 for any other."""

    @staticmethod
    @njit
    def function(output, target, gradient):
        loss = 0.0
        for k in range(len(output)):
            sign = 2 * target[k] - 1
            hinge = max(0.0, 1 - sign * output[k])
            loss += hinge**2
            gradient[k] = -2 * sign * hinge
        return loss


def build_model():
    layers = [
        fc.Conv2D(8, 5),
        fc.MaxPool2D(2),
        PReLU(),
        fc.Conv2D(16, 5),
        fc.MaxPool2D(2),
        PReLU(),
        fc.Flatten(),
        fc.Dense(10),
    ]
    return fc.Sequential(layers, (1, 28, 28), seed=0, preprocessing=fc.Preprocessing(1 / 255), loss=SquaredHinge())


if __name__ == "__main__":
    data = fc.load_data()
    model = build_model()
    model.fit(data.train.x, data.train.y, epochs=3, optimizer=fc.Adam(0.01), schedule="one_cycle", verbose=True)
    print("learned slopes:", model.state_dict()["2.weight"].round(2))

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.safetensors")
        model.save(path)
        loaded_model = fc.load(path, custom=[PReLU, SquaredHinge])
    accuracy = loaded_model.evaluate(data.test.x, data.test.y)["accuracy"]
    print(f"test accuracy {accuracy:.2%}")
