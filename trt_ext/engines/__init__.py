"""Building engines, keeping them, and running them on TensorRT or on the reference runner."""
