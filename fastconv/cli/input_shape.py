"""--shape for a model whose input shape is set: it resizes the model, or describes a dense model's images."""

from fastconv.cli.input_format import fits_dense_input, get_sample_format, is_channels_last_dense, set_image_shape
from fastconv.cli.notes import FORMAT_NOTE
from fastconv.data.dataset import describe_shape
from fastconv.data.shapes import parse_shape
from fastconv.errors import ShapeError
from fastconv.graph import Shape
from fastconv.training import Model


def parse_shape_option(text: str, model: Model) -> Shape:
    """For an image model, H,W gets the model's channels, and for a dense one of H * W features, one channel."""
    shape = parse_shape(text)
    if len(shape) == 2 and is_channels_last_dense(model):
        return (*shape, model.input_shape[2])
    if len(shape) == 2 and len(model.input_shape) == 3:
        return (model.input_shape[0], *shape)
    return (1, *shape) if len(shape) == 2 and fits_dense_input(shape, model) else shape


def apply_shape_option(model: Model, text: str) -> Model:
    """The model for inference on samples of the shape in `text`."""
    sample_format = set_image_shape(get_sample_format(model), parse_shape_option(text, model))
    if fits_dense_input(sample_format.shape, model):
        model.notes[FORMAT_NOTE] = sample_format.to_dict()
        return model
    return model if sample_format.shape == model.input_shape else resize_model(model, sample_format.shape)


def resize_model(model: Model, shape: Shape) -> Model:
    """As `model.resize`, but the output shape must not change, since the labels do not."""
    prefix = f"--shape cannot resize the model from {describe_shape(model.input_shape)}"
    try:
        resized = model.resize(shape)
    except ShapeError as error:
        raise ShapeError(f"{prefix}: {error}") from None
    if resized.output_shape != model.output_shape:
        raise ShapeError(f"{prefix}: its output would be {resized.output_shape}, not {model.output_shape}")
    return resized
