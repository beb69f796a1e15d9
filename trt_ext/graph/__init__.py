"""Nodes, layers, cutting into pieces, and ONNX. Knows no model."""
