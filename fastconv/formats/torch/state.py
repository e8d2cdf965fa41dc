"""A module's parameters and buffers: reading them, and writing a graph's weights back."""

from collections import defaultdict

import numpy as np

from fastconv.errors import FastconvError, ShapeError
from fastconv.formats.importing.builder import StateTensor
from fastconv.formats.importing.views import Array
from fastconv.formats.torch.dependency import torch
from fastconv.graph import Graph


def check_module(module: object) -> None:
    if not isinstance(module, torch.nn.Module):
        hint = "; create the module, and load the weights into it" if isinstance(module, dict) else ""
        raise FastconvError(f"module must be a torch.nn.Module, not {type(module).__name__}{hint}")


def convert_to_array(tensor: torch.Tensor) -> Array:
    """In row-major order, and as float32 if it is a floating-point tensor."""
    return np.asarray((tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True), order="C")


def _get_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {key: value for key, value in module.state_dict(keep_vars=True).items() if isinstance(value, torch.Tensor)}


def read_state(module: torch.nn.Module) -> dict[str, StateTensor]:
    """By state_dict key. The keys of a shared tensor map to one entry."""
    keys_by_tensor = defaultdict(list)
    for key, tensor in _get_tensors(module).items():
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise FastconvError(f"{key!r} has no values yet; load the weights, or call a lazy module once")
        keys_by_tensor[tensor].append(key)
    entries = (
        StateTensor(convert_to_array(tensor), tuple(keys), isinstance(tensor, torch.nn.Parameter), tensor.requires_grad)
        for tensor, keys in keys_by_tensor.items()
    )
    return {key: entry for entry in entries for key in entry.keys}


def write_state(graph: Graph, module: torch.nn.Module) -> None:
    """Writes nothing unless every array fits. Tensors that the graph does not have keep their values."""
    check_module(module)
    tensors = _get_tensors(module)
    # A kernel that the module computes from constants is a frozen parameter under a key of the graph's own.
    missing = [key for key, parameter in graph.parameters.items() if key not in tensors and parameter.trainable]
    if missing:
        raise FastconvError(f"the module has no {missing[:5]}; its state_dict has {list(tensors)[:5]} and so on")
    pairs = {key: parameter for key, parameter in graph.parameters.items() if key in tensors}
    for key, parameter in pairs.items():
        if tuple(tensors[key].shape) != parameter.shape:
            raise ShapeError(f"{key!r} has shape {parameter.shape}, but the module needs {tuple(tensors[key].shape)}")
    with torch.no_grad():
        for key, parameter in pairs.items():
            tensors[key].copy_(torch.tensor(parameter.value))
