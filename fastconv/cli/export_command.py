"""The export command."""

import os

from fastconv.cli.model_files import load_model
from fastconv.cli.terminal import print_message
from fastconv.errors import FastconvError


def export_model(model_path: str, output_path: str, force: bool) -> None:
    if not output_path.lower().endswith(".onnx"):
        raise FastconvError(f"the output file's name must end in .onnx, not {output_path}")
    if os.path.exists(output_path) and not force:
        raise FastconvError(f"{output_path} exists; give --force to replace it")
    load_model(model_path).export(output_path)
    print_message(f"wrote {output_path}")
