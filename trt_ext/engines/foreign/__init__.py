"""Somebody's ONNX model: reading it, and preparing its graph for a build. Knows no TensorRT."""
