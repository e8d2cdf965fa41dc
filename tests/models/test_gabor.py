import numpy as np
import pytest

import fastconv as fc


def test_gabor_filters_are_normalised_and_orientation_selective():
    bank = fc.models.gabor_bank(9, orientations=4, wavelengths=[5])
    np.testing.assert_allclose(bank.sum((1, 2, 3)), [0] * 8, atol=1e-5)
    np.testing.assert_allclose((bank**2).sum((1, 2, 3)), [1] * 8, atol=1e-5)

    y, x = np.indices((20, 20))
    angles = np.arange(4)[:, None, None] * np.pi / 4
    gratings = np.sin(2 * np.pi * (x * np.cos(angles) + y * np.sin(angles)) / 5)
    model = fc.Sequential([fc.models.gabor_layer(bank)], (1, 20, 20))
    energy = (model(gratings) ** 2).reshape(4, 4, -1).sum(2)  # (grating, filter orientation)
    assert energy.argmax(1).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("trainable", [False, True])
def test_gabor_layer_is_updated_only_if_trainable(trainable):
    layers = [fc.models.gabor_layer(trainable=trainable), fc.Flatten(), fc.Dense(2)]
    model = fc.Sequential(layers, (1, 8, 8), seed=0)
    model.fit(np.random.default_rng(0).normal(size=(10, 8, 8)), np.arange(10) % 2, epochs=1)
    assert np.array_equal(model.state_dict()["0.weight"], fc.models.gabor_bank()) != trainable
