"""A sample of the families that `python -m bench.imports` checks."""

import pytest

import fastconv as fc

pytest.importorskip("torchvision")

from bench import imports  # noqa: E402

SHAPE = (3, 64, 64)
MAX_OUTPUT_ERROR = 1e-3


# An input that rounds to the other side of a ReLU moves PyTorch's own step by up to 2%. EfficientNet is smooth.
@pytest.mark.parametrize(
    ("name", "max_step_error"),
    [("efficientnet_b0", 1e-3), ("shufflenet_v2_x0_5", 0.05), ("mobilenet_v3_small", 0.05), ("squeezenet1_1", 0.05)],
)
def test_module_gives_the_same_outputs_and_step(name, max_step_error):
    module = imports.make_module(name, SHAPE)
    model = fc.from_torch(module, SHAPE)
    assert model.state_dict().keys() == module.state_dict().keys()
    assert imports.compute_output_error(model, module) < MAX_OUTPUT_ERROR
    assert imports.compute_output_error(model.resize((3, 75, 90)), module) < MAX_OUTPUT_ERROR
    errors = imports.compute_step_errors(model, module)
    assert errors.parameters < max_step_error
    assert errors.statistics < 1e-4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["shufflenet_v2_x0_5", "mobilenet_v3_small"])
def test_default_onnx_export_gives_the_same_outputs(name):
    pytest.importorskip("onnxscript")
    module = imports.make_module(name, SHAPE)
    assert imports.compute_output_error(imports.import_through_onnx(module, SHAPE), module) < MAX_OUTPUT_ERROR
