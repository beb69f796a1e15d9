"""The machine around us: its GPUs, its TensorRT, its optional packages. Imports only the standard library."""
