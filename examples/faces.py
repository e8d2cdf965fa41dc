"""Face recognition from a directory of images: train/NAME/*.png and test/NAME/*.png.

python examples/faces.py [DIRECTORY]    without DIRECTORY, it generates synthetic faces
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import fastconv as fc


def draw_face(identity, rng):
    """A 64 x 64 face. `identity` is six values in 0..1; pose, brightness and smile are random."""
    dimensions = [17, 8, 6, 1.5, 3, 4] + identity * [10, 12, 7, 2.5, 9, 9]
    face_radius, hairline, eye_offset, eye_radius, nose_length, mouth_radius = dimensions
    image = Image.new("L", (64, 64), 90)
    draw = ImageDraw.Draw(image)
    draw.ellipse((32 - face_radius, 4, 32 + face_radius, 60), 200)
    draw.rectangle((32 - face_radius, 4, 32 + face_radius, hairline), 30)
    for side in -1, 1:
        draw.circle((32 + side * eye_offset, 27), eye_radius, 20)
    draw.line((32, 30, 32, 30 + nose_length), 110, 3)
    draw.arc((32 - mouth_radius, 44, 32 + mouth_radius, 44 + rng.uniform(3, 9)), 0, 180, 40, 2)
    image = image.rotate(rng.uniform(-8, 8), Image.BILINEAR, translate=tuple(rng.uniform(-3, 3, 2)), fillcolor=90)
    pixels = np.array(image) * rng.uniform(0.8, 1.2) + rng.normal(0, 8, (64, 64))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def generate_dataset(person_count=10):
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as root:
        for person, identity in enumerate(rng.random((person_count, 6))):
            for split in "train", "test":
                directory = Path(root, split, f"person{person}")
                directory.mkdir(parents=True)
                for index in range(10):
                    draw_face(identity, rng).save(directory / f"{index}.png")
        return fc.load_data(root)


def build_model(input_shape, class_count):
    layers = []
    for filters in 8, 16, 32:
        layers += [fc.Conv2D(filters, 3, padding="same", bias=False), fc.BatchNorm(), fc.ReLU(), fc.MaxPool2D(2)]
    layers += [fc.Flatten(), fc.Dropout(0.3), fc.Dense(class_count)]
    return fc.Sequential(layers, input_shape, seed=0, preprocessing=fc.Preprocessing(2 / 255, -1))


def main(path=None):
    data = fc.load_data(path) if path else generate_dataset()
    person_count = len(np.unique(data.train.y))
    model = build_model(data.train.x.shape[1:], person_count)
    model.fit(
        data.train.x,
        data.train.y,
        epochs=40,
        batch_size=16,
        optimizer=fc.AdamW(0.003),
        schedule="one_cycle",
        augmentation=fc.Augmentation(shift=3),
    )
    accuracy = model.evaluate(data.test.x, data.test.y)["accuracy"]
    print(f"{person_count} people, {len(data.train)} training images: test accuracy {accuracy:.1%} on {len(data.test)}")
    return accuracy


if __name__ == "__main__":
    main(*sys.argv[1:])
