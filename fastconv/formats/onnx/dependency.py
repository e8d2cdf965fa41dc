"""Imports the optional onnx package, or raises an error that says how to install it."""

from fastconv.errors import FastconvError

try:
    import onnx
except ImportError as error:
    raise FastconvError('ONNX files need the onnx extra: run pip install ".[onnx]" in the fastconv clone') from error

__all__ = ["onnx"]
