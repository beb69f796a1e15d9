"""From a checkpoint to its architecture, and from there to ONNX. Knows no TensorRT."""
