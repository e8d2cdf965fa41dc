"""Runs a module under `torch.export`, and checks for behaviour that the capture does not record."""

import logging
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import numpy as np

from fastconv.errors import FastconvError
from fastconv.formats.torch.dependency import torch
from fastconv.graph import Shape

# Two sizes, so that a constant that depends on the batch size shows as a difference between the captures.
TRAINING_BATCH_SIZE = 11
EVALUATION_BATCH_SIZE = 13
GRADIENT_TOLERANCE = 1e-3  # relative to the largest gradient


@contextmanager
def _set_mode(module: torch.nn.Module, is_training: bool) -> Iterator[None]:
    """A module that is training already keeps the submodules that were put in evaluation mode."""
    modes = {child: child.training for child in module.modules()}
    try:
        if not (is_training and module.training):
            module.train(is_training)
        with torch.enable_grad():
            yield
    finally:
        for child, mode in modes.items():
            child.training = mode


def _make_samples(module: torch.nn.Module, shape: Shape) -> torch.Tensor:
    template = next((tensor for tensor in module.parameters() if tensor.is_floating_point()), torch.empty(0))
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(template)


def capture_module(module: torch.nn.Module, input_shape: Shape, is_training: bool) -> torch.export.ExportedProgram:
    samples = _make_samples(module, (TRAINING_BATCH_SIZE if is_training else EVALUATION_BATCH_SIZE, *input_shape))
    logger = logging.getLogger("torch._subclasses.fake_tensor")  # it logs a traceback of the error that is raised
    try:
        with _set_mode(module, is_training), mock.patch.object(logger, "disabled", True):
            program = torch.export.export(module, (samples,), strict=False)
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition('\n')[0]:.400}"
        raise FastconvError(f"torch.export cannot run it on samples of input_shape={input_shape} ({cause})") from error
    program.graph.eliminate_dead_code()
    return program


def _run_module(module: torch.nn.Module, samples: torch.Tensor) -> torch.Tensor:
    """With fixed random numbers, and without a change to the buffers or to the caller's generator."""
    originals = {child: child._buffers for child in module.modules()}
    try:
        for child, buffers in originals.items():
            child._buffers = {name: buffer if buffer is None else buffer.clone() for name, buffer in buffers.items()}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            outputs = module(samples)
    finally:
        for child, buffers in originals.items():
            child._buffers = buffers
    return next(leaf for leaf in torch.utils._pytree.tree_leaves(outputs) if isinstance(leaf, torch.Tensor))


def _list_backward_nodes(output: torch.Tensor) -> set[torch.autograd.graph.Node]:
    nodes = set()
    pending = [output.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [source for source, _ in node.next_functions]
    return nodes


def _get_generator_states() -> tuple[object, ...]:
    return random.getstate(), pickle.dumps(np.random.get_state())


def check_training_behaviour(
    module: torch.nn.Module, program: torch.export.ExportedProgram, input_shape: Shape, trainable_keys: list[str]
) -> None:
    """Raise unless training `program` is training `module`. `trainable_keys` are those that the capture would train."""
    parameters = {key: module.get_parameter(key) for key in trainable_keys}
    with _set_mode(module, is_training=True):
        generator_states = _get_generator_states()
        nodes = _list_backward_nodes(_run_module(module, _make_samples(module, (2, *input_shape))))
        if generator_states != _get_generator_states():
            raise FastconvError("it draws from Python's or NumPy's random numbers, which a capture would make constant")
        reached = {node.variable for node in nodes if hasattr(node, "variable")}
        for key, parameter in parameters.items():
            if parameter._backward_hooks or parameter not in reached:
                cause = "has a gradient hook" if parameter._backward_hooks else "is used without a gradient"
                raise FastconvError(f"{key!r} {cause}; to freeze it, set requires_grad=False")
        names = sorted({node.name() for node in nodes if isinstance(node, torch.autograd.function.BackwardCFunction)})
        if names and parameters:
            samples = _make_samples(module, (TRAINING_BATCH_SIZE, *input_shape))
            actual, expected = (_compute_gradient(net, samples, parameters) for net in (program.module(), module))
            if not (actual - expected).abs().max() <= GRADIENT_TOLERANCE * expected.abs().max():
                raise FastconvError(f"{', '.join(names)}: a custom backward pass must be the forward pass's gradient")


def _compute_gradient(
    module: torch.nn.Module, samples: torch.Tensor, parameters: dict[str, torch.nn.Parameter]
) -> torch.Tensor:
    output = _run_module(module, samples)
    gradients = torch.autograd.grad(output, list(parameters.values()), _make_samples(module, tuple(output.shape)))
    return torch.cat([gradient.flatten() for gradient in gradients])
