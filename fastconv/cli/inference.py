"""Loading a model for the evaluate and predict commands."""

from fastconv.cli.input_scaling import is_input_scale_unknown, require_byte_scale, set_normalisation
from fastconv.cli.input_shape import apply_shape_option
from fastconv.cli.model_files import load_model
from fastconv.cli.terminal import print_message
from fastconv.training import Model


def load_inference_model(
    model_path: str, custom_file: str | None, normalisation: str | None, shape: str | None
) -> Model:
    """Load a model, apply --normalise or validate the model's own input scaling, and apply --shape."""
    model = load_model(model_path, custom_file, shape)
    if normalisation:
        set_normalisation(model, normalisation, model_path)
    elif is_input_scale_unknown(model):
        print_message("the model has no preprocessing, so its input is not scaled (pixels in 0..255); see --normalise")
    else:
        require_byte_scale(model, model_path)
    return apply_shape_option(model, shape) if shape else model
