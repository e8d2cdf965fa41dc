"""The info command."""

import importlib.metadata
import os
import platform
from collections.abc import Mapping

from fastconv.cli.model_files import load_model
from fastconv.cli.recipe_options import describe_recipe
from fastconv.cli.run_directory import MODEL_FILE
from fastconv.cli.settings import is_preset_name
from fastconv.cli.terminal import escape_unprintable
from fastconv.data.dataset import describe_shape
from fastconv.formats.checkpoint_schema import PRETRAINED_NOTE
from fastconv.models import BACKBONES, PRESETS
from fastconv.models.selection import normalise_preset_name
from fastconv.version import __version__


def print_system_info() -> None:
    from fastconv.runtime.cpu import describe_cpu

    versions = {name: importlib.metadata.version(name) for name in ("numba", "llvmlite", "numpy")}
    _print_properties({**describe_cpu(), "fastconv": __version__, "python": platform.python_version(), **versions})


def print_model_info(model_source: str, custom_file: str | None) -> None:
    name = normalise_preset_name(model_source)
    if not is_preset_name(name) or os.path.isfile(os.path.join(model_source, MODEL_FILE)):
        model = load_model(model_source, custom_file)
    elif name in BACKBONES:  # described as pretrained, without the download
        model = BACKBONES[name](pretrained=False)
        model.recipe = BACKBONES[name].fine_tuning_recipe
        model.notes[PRETRAINED_NOTE] = BACKBONES[name].repository
    else:
        model = PRESETS[name]()
    print(model, end="\n\n")
    properties = {
        "input": describe_shape(model.input_shape),
        "pretrained": model.notes.get(PRETRAINED_NOTE),
        "task": model.task,
        "classes": model.classes and ", ".join(map(str, model.classes)),
        "loss": getattr(model.loss, "name", model.loss and type(model.loss).__name__),
        "recipe": model.recipe and describe_recipe(model.recipe),
    }
    _print_properties(properties)


def _print_properties(properties: Mapping[str, object]) -> None:
    """Empty values are omitted."""
    width = max(len(name) for name, value in properties.items() if value)
    print("\n".join(escape_unprintable(f"{name:{width}}  {value}") for name, value in properties.items() if value))
