"""What augmentation and dropout do to a sample, observed in the gradient of the next layer."""

import numpy as np
import pytest

from fastconv import graph as g
from fastconv.executor import OptimizerConfig, Trainer
from tests.executor.batches import make_batches


def observe_training_inputs(image, count, augmentation=None, dropout=0.0):
    """With zero weights and a target of -1, the weight gradient is the layer's input."""
    graph = g.Graph(g.Dense(1)(g.Flatten()(g.Dropout(dropout)(g.Input(image.shape)))))
    for parameter in graph.parameters.values():
        parameter.value = np.zeros(parameter.shape, np.float32)
    trainer = Trainer(graph, g.Preprocessing(), g.Loss("half_squared"), OptimizerConfig(), 1, augmentation)
    batches = (make_batches(1, 1)._replace(random_keys=np.array([[key]])) for key in range(count))
    gradients = (trainer.compute_gradients(image[None], -np.ones((1, 1), np.float32), batch) for batch in batches)
    return np.stack([next(iter(gradient.values())).reshape(image.shape) for gradient in gradients])


def test_every_integer_shift_and_flip_occurs():
    image = np.arange(1, 2 * 5 * 19 + 1, dtype=np.float32).reshape(2, 5, 19)
    padded = np.pad(image, ((0, 0), (1, 1), (1, 1)))
    expected = {f[:, y : y + 5, x : x + 19].tobytes() for f in (padded, padded[..., ::-1]) for y, x in np.ndindex(3, 3)}
    assert {
        observed.tobytes() for observed in observe_training_inputs(image, 200, g.Augmentation(shift=1, flip=True))
    } == expected


@pytest.mark.parametrize(
    "settings, max_vertical, max_horizontal",  # how far a blob 10 pixels below the centre can move
    [
        ({"rotate": 30}, 10 - 10 * np.cos(np.pi / 6), 5),
        ({"scale": 0.2}, 2, 0),
        ({"shear": 0.3}, 0, 3),
        ({"squeeze": 0.2}, 2.5, 0),
        ({"shift": 1.5, "scale": 1e-6}, 1.5, 1.5),
    ],
)
def test_affine_transforms_span_their_range(settings, max_vertical, max_horizontal):
    rows, columns = np.mgrid[:41, :41]
    blob = np.exp(-((rows - 30) ** 2 + (columns - 20) ** 2) / 4).astype(np.float32)
    observed = observe_training_inputs(blob[None], 300, g.Augmentation(**settings))[:, 0]
    displacements = [
        np.abs((observed * axis).sum((1, 2)) / observed.sum((1, 2)) - centre).max()
        for axis, centre in ((rows, 30), (columns, 20))
    ]
    np.testing.assert_allclose(displacements, [max_vertical, max_horizontal], rtol=0.06, atol=0.03)


def test_elastic_field_is_smooth_with_the_requested_deviation():
    ramps = np.mgrid[:40, :40].astype(np.float32)
    field = (observe_training_inputs(ramps, 200, g.Augmentation(elastic=1.5)) - ramps)[..., 8:-8, 8:-8]
    assert field.std() == pytest.approx(1.5, rel=0.05) and abs(field.mean()) < 0.1
    assert np.diff(field).std() < 0.25 * field.std()


def test_dropout_mask_is_independent_and_preserves_the_mean(strategy):
    observed = observe_training_inputs(np.ones((5, 6, 7), np.float32), 300, dropout=0.25).reshape(300, -1)
    assert np.unique(observed) == pytest.approx([0, 4 / 3]) and observed.mean() == pytest.approx(1, abs=0.01)
    assert np.abs(np.corrcoef(observed.T) - np.eye(210)).max() < 0.3
