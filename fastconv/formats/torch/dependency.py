"""The optional `torch` package. This subpackage imports it from here, so its absence raises one clear error."""

from fastconv.errors import FastconvError

try:
    import torch
except ImportError as error:
    raise FastconvError(
        'PyTorch modules need the torch extra: run pip install ".[torch]" in the fastconv clone'
    ) from error

__all__ = ["torch"]
