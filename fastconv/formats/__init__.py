"""Model files: the native safetensors format, and ONNX."""
