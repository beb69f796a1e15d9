"""CUDA kernels of our own, for the few steps where they are much faster than what TensorRT or torch has."""
