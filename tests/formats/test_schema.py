"""Stored names are independent of Python names, and a layer's definition is all that the formats need."""

import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import fastconv as fc
from fastconv import graph as g
from fastconv.formats.archive import read_archive, write_archive
from fastconv.formats.model_spec import ModelSpec
from fastconv.formats.native import read_model, write_model
from fastconv.graph.layer import LAYER_SCHEMAS, register_layer
from fastconv.graph.parameter import make_uniform_initializer

PACKAGE = Path(fc.__file__).parent
FIXTURE = Path(__file__).parents[1] / "fixtures" / "layers-1" / "image.safetensors"
RENAMES = {"Dense": "Linear", "units": "out_features", "negative_slope": "leak", "label_smoothing": "smoothing_factor"}

REWRITE_SCRIPT = """
import sys
from fastconv import graph as g
from fastconv.formats.model_spec import ModelSpec
from fastconv.formats.native import read_model, write_model
from fastconv.formats.onnx.exporter import write_onnx

spec = read_model(sys.argv[1])
write_model(spec, "model.safetensors")
write_onnx(spec, "model.onnx")

head = spec.graph.output.layer
Subclass = type("Subclass", (type(head),), {})
graph = g.Graph(Subclass(2)(g.Input((3,))))
graph.seed_parameters(0)
write_model(ModelSpec(graph), "subclass.safetensors")
assert read_model("subclass.safetensors", [Subclass]).graph.output.shape == (2,)
print(type(head).__name__, *head.config())
"""


def rewrite_fixture(directory, renames):
    """Load and write the fixture with a copy of the package. Returns the last layer's Python names, and the files."""
    package = shutil.copytree(PACKAGE, directory / "fastconv", ignore=shutil.ignore_patterns("__pycache__"))
    for path in [*package.glob("graph/*.py"), *package.glob("formats/**/*.py")]:
        source = path.read_text(encoding="utf-8")
        for old, new in renames.items():
            source = re.sub(rf'(?<!")\b{old}\b(?!")', new, source)
            source = source.replace(f'"{old}": "{old}"', f'"{old}": "{new}"')  # {stored key: attribute name}
        path.write_text(source, encoding="utf-8")
    command = [sys.executable, "-c", REWRITE_SCRIPT, FIXTURE]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return set(result.stdout.split()), {path.name: path.read_bytes() for path in directory.glob("*.*")}


def test_renaming_a_class_and_fields_changes_no_file(tmp_path):
    pytest.importorskip("onnx")
    original_names, expected_files = rewrite_fixture(tmp_path / "original", {})
    renamed_names, files = rewrite_fixture(tmp_path / "renamed", RENAMES)
    assert original_names - renamed_names == {"Dense", "units"}
    assert len(files) == 3
    assert files == expected_files


@pytest.fixture
def group_norm_graph():
    """A graph of a layer that is registered for one test, and whose stored names differ from its Python names."""
    with patch.dict(g.LAYERS), patch.dict(LAYER_SCHEMAS):

        @register_layer("StoredGroupNorm", {"groups": "group_count"})
        @dataclass(eq=False)
        class TrialGroupNorm(g.Layer):
            group_count: int

            def declare(self, shape):
                return {role: g.Parameter(shape[:1], make_uniform_initializer("he", 1)) for role in ("weight", "bias")}

            def emit_onnx(self, writer, operands):
                grouped = writer.add_reshape(operands.input, (0, self.group_count, -1))
                ones = writer.add_constant(np.ones(self.group_count))
                zeros = writer.add_constant(np.zeros(self.group_count))
                normalized = writer.add_node("InstanceNormalization", grouped, ones, zeros, epsilon=1e-5)
                x = writer.add_reshape(normalized, (0, *operands.input_shape))
                x = writer.add_node("Mul", x, writer.add_reshape(operands.parameters["weight"], (-1, 1)))
                return writer.add_node("Add", x, writer.add_reshape(operands.parameters["bias"], (-1, 1)))

        graph = g.Graph(TrialGroupNorm(2)(g.Input((6, 5))))
        graph.seed_parameters(0)
        yield graph


def assert_same_layer(graph, expected_graph):
    layer = graph.output.layer
    expected = expected_graph.output.layer
    assert type(layer) is type(expected)
    assert layer.config() == expected.config()
    for role, parameter in expected.parameters.items():
        np.testing.assert_array_equal(layer.parameters[role].value, parameter.value)


def test_new_layer_saves_and_loads_under_its_stored_names(group_norm_graph, model_path):
    write_model(ModelSpec(group_norm_graph), model_path)
    (record,) = read_archive(model_path)[0]["graph"]["layers"]
    assert record == {"type": "StoredGroupNorm", "config": {"name": None, "trainable": True, "groups": 2}}
    assert_same_layer(read_model(model_path).graph, group_norm_graph)


def test_new_layer_exports_its_own_onnx_nodes(group_norm_graph, onnx_path):
    pytest.importorskip("onnx")
    from fastconv.formats.onnx.exporter import write_onnx
    from fastconv.formats.onnx.importer import read_onnx
    from tests.formats.onnx_runtime import make_samples, run_onnx

    write_onnx(ModelSpec(group_norm_graph), onnx_path)
    x = make_samples((6, 5))
    groups = x.reshape(len(x), 2, -1)
    normalized = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    weight, bias = (parameter.value[:, None] for parameter in group_norm_graph.parameters.values())
    np.testing.assert_allclose(run_onnx(onnx_path, x), normalized.reshape(x.shape) * weight + bias, atol=1e-5)
    assert_same_layer(read_onnx(onnx_path).graph, group_norm_graph)


def test_subclass_of_builtin_layer_needs_its_class_to_load(model_path):
    class Subclass(g.Dense):
        pass

    graph = g.Graph(Subclass(2)(g.Input((3,))))
    write_model(ModelSpec(graph), model_path)
    with pytest.raises(fc.FastconvError, match="custom class 'Subclass'"):
        read_model(model_path)
    assert_same_layer(read_model(model_path, [Subclass]).graph, graph)


@pytest.mark.parametrize(
    ("edit_header", "message"),
    [
        (lambda header: header["graph"]["layers"][0].update(type="Conv9D"), "unknown layer type, 'Conv9D'"),
        (lambda header: header["graph"]["layers"][0]["config"].update(extra=1), "damaged.*extra"),
        (lambda header: header["preprocessing"].update(extra=1), "damaged.*extra"),
        (lambda header: header["loss"].update(extra=1), "damaged.*extra"),
    ],
)
def test_unknown_stored_name_is_rejected(edit_header, message, model_path):
    header, arrays = read_archive(FIXTURE)
    edit_header(header)
    write_archive(model_path, header, arrays)
    with pytest.raises(fc.FastconvError, match=message):
        read_model(model_path)


def test_stored_tags_and_keys_of_format_2_are_pinned():
    """Those of format 1 are pinned by its fixtures."""
    filters = "bias init filters kernel_size stride padding dilation groups"
    expected = {
        "ReLU6 SiLU Hardswish Hardsigmoid LogSoftmax Multiply Subtract": "",
        "GELU": "approximate",
        "ELU": "alpha",
        "Clip": "minimum maximum",
        "DropPath SpatialDropout": "rate",
        "ScaleShift": "scale shift learn_scale learn_shift parameter_shape",
        "GroupNorm": "eps affine groups",
        "LayerNorm": "eps affine",
        "ConvTranspose1D ConvTranspose2D": f"{filters} output_padding",
        "Upsample1D Upsample2D": "scale_factor mode align_corners output_size",
        "AdaptiveAvgPool1D AdaptiveAvgPool2D": "output_size",
        "Reshape": "shape",
        "Permute": "axes",
        "Slice": "start stop step axis",
        "ChannelShuffle": "groups",
    }
    keys_by_tag = {schema.type_tag: list(schema.attributes) for schema in LAYER_SCHEMAS.values()}
    for tags, keys in expected.items():
        for tag in tags.split():
            assert keys_by_tag[tag] == ["name", "trainable", *keys.split()], tag
