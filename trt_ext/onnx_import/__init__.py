"""Other people's ONNX models: reading, rewriting, building and running them."""
