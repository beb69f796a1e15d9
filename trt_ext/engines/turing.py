"""Refuses the layers that TensorRT for RTX builds for a Turing GPU but cannot run there.

NVIDIA's support matrix leaves out fp32 matrix products and 3D convolutions. A product of dynamic shape then
gives zeros without failing: https://github.com/pytorch/TensorRT/pull/4643.
"""

from __future__ import annotations

from typing import Any

from ..errors import BuildError

TARGET = "Turing"  # This is the target of a toolchain of TensorRT for RTX on such a GPU.


def check_layers(network: Any) -> None:
    """Looks at the parsed network, since the parser also makes products of recurrent layers and of functions."""
    layers = list(map(network.get_layer, range(network.num_layers)))
    # TensorRT reads a product of operands cast from fp16 as an fp16 product that accumulates in fp32.
    widened = {
        layer.get_output(0).name
        for layer in layers
        if layer.type.name == "CAST" and layer.get_input(0).dtype.name == "HALF"
    }
    for layer in layers:
        kind = layer.type.name
        operands = [tensor for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None]
        is_product = kind in ("MATRIX_MULTIPLY", "EINSUM", "ATTENTION_INPUT") and len(operands) > 1
        if is_product and any(each.dtype.name == "FLOAT" and each.name not in widened for each in operands[:2]):
            raise BuildError(
                f"TensorRT for RTX cannot multiply fp32 matrices on a Turing GPU, as {layer.name} does. "
                "Build the model with fp16, or use classic TensorRT."
            )
        if kind == "CONVOLUTION" and len(operands[0].shape) == 5:
            raise BuildError(
                f"TensorRT for RTX cannot run the 3D convolution {layer.name} on a Turing GPU. Use classic TensorRT."
            )
