"""Each preset's training hyperparameters, and their adaptation to a data set."""

from dataclasses import replace

from fastconv.graph import Augmentation, Loss, Shape
from fastconv.runtime.integers import ceil_div
from fastconv.training import Adam, AdamW, OneCycle, Recipe

# For a data set the size of MNIST or CIFAR.
RECIPES = {
    "lenet5": Recipe(15, 64, AdamW(0.006, weight_decay=0.07), OneCycle(), Augmentation(shift=1)),
    "lenet-relu": Recipe(3, 128, Adam(0.006, betas=(0.8, 0.95)), OneCycle()),
    "textbook": Recipe(10, 32, Adam(0.02), OneCycle()),
    "mlp": Recipe(15, 128, AdamW(0.003), OneCycle()),
    "convnet": Recipe(10, 128, AdamW(0.008, weight_decay=0.05), OneCycle()),
    "vgg": Recipe(32, 64, AdamW(0.004, weight_decay=0.1), OneCycle()),
    "resnet8": Recipe(20, 64, AdamW(0.01, weight_decay=0.05), OneCycle()),
    "tdnn": Recipe(20, 64, AdamW(0.005), OneCycle()),
}
# The backbones: from random weights, from pretrained ones, and with all but the head frozen.
BACKBONE_RECIPE = Recipe(30, 64, AdamW(0.003, weight_decay=0.05), OneCycle())
FINE_TUNING_RECIPE = Recipe(5, 32, AdamW(), OneCycle())  # each backbone has its own learning rate
LINEAR_PROBE_RECIPE = Recipe(5, 32, AdamW(0.005), OneCycle())

# Classification losses other than plain cross-entropy. Both limit the gain from a confidently correct sample.
SMOOTHED_CROSS_ENTROPY = Loss("cross_entropy", label_smoothing=0.1)
PRESET_LOSSES = {
    "lenet5": Loss("rbf_map", j=12.0),
    "lenet-relu": SMOOTHED_CROSS_ENTROPY,
    "vgg": SMOOTHED_CROSS_ENTROPY,
    "tdnn": SMOOTHED_CROSS_ENTROPY,
}

# A small data set gets more epochs, so that the run has about this many steps.
MIN_STEP_COUNTS = {
    "lenet5": 3000,
    "lenet-relu": 1200,
    "textbook": 3000,
    "mlp": 1500,
    "convnet": 800,
    "vgg": 400,
    "resnet8": 800,
    "tdnn": 800,
}
MIN_BACKBONE_STEP_COUNT = 800
MIN_PRETRAINED_STEP_COUNT = 100
MAX_EPOCHS = 300
MIN_STEPS_PER_EPOCH = 10  # the batch size is halved to reach this, down to MIN_BATCH_SIZE
MIN_BATCH_SIZE = 16

# The LeNet-5 paper's transformations. It gives no magnitudes, so those are this project's.
DISTORTIONS = Augmentation(shift=1.0, scale=0.08, squeeze=0.08, shear=0.12)


def make_image_augmentation(input_shape: Shape) -> Augmentation:
    """Shifts, and flips for colour images only: greyscale images are often characters, which are not symmetric."""
    is_colour = input_shape[0] == 3
    return Augmentation(shift=min(input_shape[1:]) // (10 if is_colour else 20), flip=is_colour)


def make_recipe(preset_name: str, input_shape: Shape, sample_count: int, task: str) -> Recipe:
    """The preset's recipe, adapted to `sample_count` samples of `input_shape`."""
    augmentation = make_image_augmentation(input_shape) if preset_name in ("vgg", "resnet8") else None
    return _adapt_recipe(RECIPES[preset_name], MIN_STEP_COUNTS[preset_name], augmentation, sample_count, task)


def make_backbone_recipe(recipe: Recipe, input_shape: Shape, sample_count: int, task: str) -> Recipe:
    """One of the backbones' recipes, adapted to `sample_count` samples of `input_shape`."""
    min_step_count = MIN_BACKBONE_STEP_COUNT if recipe == BACKBONE_RECIPE else MIN_PRETRAINED_STEP_COUNT
    return _adapt_recipe(recipe, min_step_count, make_image_augmentation(input_shape), sample_count, task)


def _adapt_recipe(
    recipe: Recipe, min_step_count: int, augmentation: Augmentation | None, sample_count: int, task: str
) -> Recipe:
    batch_size = recipe.batch_size
    while batch_size > MIN_BATCH_SIZE and sample_count < MIN_STEPS_PER_EPOCH * batch_size:
        batch_size //= 2
    min_epochs = round(min_step_count / ceil_div(sample_count, batch_size))
    epochs = max(recipe.epochs, min(MAX_EPOCHS, min_epochs))
    if task == "regression":  # the target may be a position, which a shift would invalidate
        recipe = replace(recipe, augmentation=None)
    elif augmentation is not None:
        recipe = replace(recipe, augmentation=augmentation)
    return replace(recipe, epochs=epochs, batch_size=batch_size)
