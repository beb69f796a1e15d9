"""The commands as they are for FILE.onnx."""
