"""The networks that we know: from their tensors to a description, and from there to a graph. Knows no TensorRT."""
