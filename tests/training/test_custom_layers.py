"""The methods that a user's layer may override."""

import numpy as np
from numba import njit

import fastconv as fc


class Shift(fc.CustomLayer):
    """Not a dataclass, so it states its own settings."""

    def __init__(self, fan_in=1, parameter=None):
        self.fan_in = fan_in
        self.parameter = parameter
        super().__init__()

    def config(self):
        return {"fan_in": self.fan_in}

    def connection_count(self, shape):
        return self.fan_in * shape[0]

    def declare(self, shape):
        return {"shift": self.parameter or fc.Parameter(shape, lambda rng, shape: np.zeros(shape))}

    @staticmethod
    @njit
    def forward(x, y, shift):
        for n, i in np.ndindex(x.shape):
            y[n, i] = x[n, i] + shift[i]

    @staticmethod
    @njit
    def backward(x, y, dy, dx, shift, shift_grad):
        for n, i in np.ndindex(x.shape):
            dx[n, i] = dy[n, i]
            shift_grad[i] += dy[n, i]


def test_overridden_config_and_connection_count_are_used(tmp_path):
    fc.Sequential([Shift(7)], (4,)).save(tmp_path / "model.safetensors")
    assert fc.load(tmp_path / "model.safetensors", custom=[Shift]).count_connections() == 28


def test_parameter_of_two_layers_is_updated_once():
    parameter = fc.Parameter((4,), lambda rng, shape: np.zeros(shape))
    model = fc.Sequential([Shift(parameter=parameter), Shift(parameter=parameter)], (4,))
    model.fit(np.zeros((1, 4)), np.ones((1, 4)), loss="half_squared", optimizer=fc.SGD(0.1), epochs=1)
    np.testing.assert_allclose(parameter.value, 0.2, rtol=1e-6)  # each use has the gradient -1
