import pytest


@pytest.fixture
def model_path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def onnx_path(tmp_path):
    return tmp_path / "model.onnx"
