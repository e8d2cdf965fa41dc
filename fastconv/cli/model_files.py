"""Loading and saving model files."""

import dataclasses
from pathlib import Path

from fastconv.cli.notes import CHECKPOINT_ONLY_NOTES
from fastconv.cli.run_directory import MODEL_FILE
from fastconv.cli.user_code import load_custom_classes
from fastconv.data.shapes import parse_shape
from fastconv.errors import FastconvError
from fastconv.formats.native import write_model
from fastconv.graph import CustomLayer, CustomLoss
from fastconv.training import Model, load


def load_model(source: str | Path, custom_file: str | None = None, shape: str | None = None) -> Model:
    """Load a model file, or the model in a run directory.

    `shape` is used only for an ONNX file whose dynamic sizes cannot take their defaults.
    """
    path = Path(source).expanduser()
    custom_classes = load_custom_classes(custom_file) if custom_file else []
    try:
        return load(path / MODEL_FILE if path.is_dir() else path, custom_classes)
    except FastconvError as error:
        if "custom class" in str(error):
            raise FastconvError(f"{str(error).partition(';')[0]}; give its file as --custom FILE.py") from None
        if shape and path.suffix.lower() == ".onnx":
            return load(path, input_shape=parse_shape(shape))
        raise


def save_model(model: Model, path: Path) -> None:
    """Save `model` without CHECKPOINT_ONLY_NOTES."""
    spec = model.to_spec()
    notes = {key: value for key, value in spec.notes.items() if key not in CHECKPOINT_ONLY_NOTES}
    write_model(dataclasses.replace(spec, notes=notes), path)


def has_custom_classes(model: Model) -> bool:
    return any(isinstance(component, CustomLayer | CustomLoss) for component in (*model.layers, model.loss))
