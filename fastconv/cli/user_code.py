"""The user's Python files: a model's builder function (--model FILE.py:FUNCTION) and custom classes (--custom)."""

import contextlib
import importlib.util
import inspect
import math
import sys
from annotationlib import Format
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from fastconv.data.dataset import describe_shape
from fastconv.errors import FastconvError
from fastconv.graph import CustomLayer, CustomLoss, Shape
from fastconv.training import Model, from_torch

type ModelBuilder = Callable[..., object]  # `call_builder` validates the result
type TorchModule = Any  # a torch.nn.Module


def parse_builder_file(model_source: str | None) -> str | None:
    """FILE.py if `model_source` is FILE.py:FUNCTION, and otherwise None."""
    if model_source is None:
        return None
    if model_source.lower().endswith(".py"):
        raise FastconvError(f"name the function that builds the model too: --model {model_source}:FUNCTION")
    file = model_source.rpartition(":")[0]
    return file if file.lower().endswith(".py") else None


def load_builder(model_source: str) -> ModelBuilder:
    file, _, function_name = model_source.rpartition(":")
    builder = getattr(_import_file(file), function_name, None)
    if not callable(builder):
        raise FastconvError(f"{file} has no function {function_name}")
    return builder


def is_data_dependent(builder: ModelBuilder) -> bool:
    return any(name in _get_parameters(builder) for name in ("input_shape", "classes", "num_classes"))


def call_builder(
    builder: ModelBuilder, seed: int, input_shape: Shape | None = None, output_count: int | None = None
) -> Model | TorchModule:
    """Call `builder` with those of input_shape, classes, num_classes and seed that it takes."""
    parameters = _get_parameters(builder)
    available = {"input_shape": input_shape, "classes": output_count, "num_classes": output_count, "seed": seed}
    arguments = {name: value for name, value in available.items() if name in parameters}
    for name, parameter in parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name not in arguments and parameter.default is parameter.empty and not is_variadic:
            raise FastconvError(
                f"the model's function may take input_shape, classes (or num_classes) and seed, but it needs {name}"
            )
    if torch := sys.modules.get("torch"):  # only the user's code imports it
        torch.manual_seed(seed)
    model = builder(**arguments)
    if isinstance(model, Model):
        _seed_unseeded_parameters(model, seed)
    elif torch is None and sys.modules.get("torch"):  # `builder` imported it, so this call was not seeded
        return call_builder(builder, seed, input_shape, output_count)
    elif torch is None or not isinstance(model, torch.nn.Module):
        raise FastconvError(
            f"the model's function must return fc.Sequential, fc.Model or a torch.nn.Module, not {type(model).__name__}"
        )
    return model


def convert_module(module: TorchModule, input_shape: Shape) -> Model:
    """The module as a model of `input_shape`, or of flat samples if it takes only those."""
    try:
        return from_torch(module, input_shape)
    except FastconvError as error:
        with contextlib.suppress(FastconvError):
            return from_torch(module, (math.prod(input_shape),))
        raise type(error)(f"{error} (the samples are {describe_shape(input_shape)}; --shape sets that)") from None


def load_custom_classes(file: str) -> list[type]:
    """The custom layers and losses in `file`."""
    members = vars(_import_file(file)).values()
    return [member for member in members if isinstance(member, type) and issubclass(member, CustomLayer | CustomLoss)]


def _get_parameters(builder: ModelBuilder) -> Mapping[str, inspect.Parameter]:
    """Annotations are not evaluated: they may name types that are imported only for type checkers."""
    return inspect.signature(builder, annotation_format=Format.STRING).parameters


def _seed_unseeded_parameters(model: Model, seed: int) -> None:
    """A parameter that the builder gave no seed is recognised by its 128 bits of system entropy."""
    for parameter in model.graph.parameters.values():
        if parameter.seed and isinstance(parameter.seed.entropy, int) and parameter.seed.entropy >= 2**64:
            parameter.seed = None
    model.graph.seed_parameters(seed)


def _import_file(file: str) -> ModuleType:
    """An exception in the user's code propagates, so that its traceback is printed."""
    path = Path(file).expanduser().resolve()
    spec = importlib.util.spec_from_file_location(f"fastconv_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise FastconvError(f"there is no Python file {file}")
    if spec.name not in sys.modules or sys.modules[spec.name].__file__ != str(path):
        sys.path.append(str(path.parent))
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[spec.name]
