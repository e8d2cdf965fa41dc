"""The importer core, which turns tensor operations into layers. formats/onnx and formats/torch are its front ends."""
