"""The one table of pins, and which row suits a machine."""

from __future__ import annotations

import re
from dataclasses import dataclass

Version = tuple[int, ...]


@dataclass(frozen=True)
class Product:
    name: str  # the value of TRT_EXT_TENSORRT
    title: str  # the value of the WebUI's setting
    package: str
    pin: str  # what we install
    oldest: Version  # what we accept when it is already there
    too_new: Version
    # File names without "lib", version and extension, in the order in which they must be loaded.
    libraries: tuple[str, ...]

    def accepts(self, version: str) -> bool:
        return self.oldest <= numbers(version) < self.too_new

    def wheels(self, cuda: int) -> list[str]:
        """The package on top of these two is left out: it is source-only, and only re-exports the bindings."""
        return [f"{self.package.replace('_', '-')}-cu{cuda}-{part}" for part in ("libs", "bindings")]


RTX = Product(
    name="rtx",
    title="TensorRT for RTX",
    package="tensorrt_rtx",
    pin="1.6.1.120",
    oldest=(1, 6),
    too_new=(1, 8),
    libraries=("tensorrt_rtx", "tensorrt_onnxparser_rtx"),
)
CLASSIC = Product(
    name="classic",
    title="Classic TensorRT",
    package="tensorrt",
    pin="10.16.1.11",
    oldest=(10, 9),  # the first to parse opset 21's GroupNormalization
    too_new=(12,),
    libraries=("nvinfer", "nvinfer_plugin", "nvonnxparser"),
)
PRODUCTS = {product.name: product for product in (RTX, CLASSIC)}

OLDEST_GPU = (7, 5)  # Turing, for both products
OLDEST_CUDA = (12, 0)
OLDEST_ONNX = "1.12"
ONNX_DEPENDENCIES = ("numpy", "protobuf", "ml_dtypes", "typing_extensions")

# NVIDIA lists 7.5, 8.6, 8.9 and 12.x. 8.0 is one of the builder's targets, and the pinned release runs on 9.0.
_RTX_GPUS = {(7, 5), (8, 0), (8, 6), (8, 9), (9, 0)}


def numbers(version: str) -> Version:
    return tuple(int(part) for part in re.findall(r"\d+", version))


def product_for(capability: tuple[int, int] | None) -> Product:
    """RTX wherever it runs, and where nothing runs, since it builds engines without a GPU."""
    if capability is None or capability < OLDEST_GPU or capability in _RTX_GPUS or capability[0] == 12:
        return RTX
    return CLASSIC


def cuda_for(driver: int | None, torch: int | None) -> int:
    """13 unless the driver's CUDA or torch's is older. None is no driver, or a torch without CUDA."""
    return 12 if min(driver or 13, torch or 13) < 13 else 13


def onnx_arguments(held: dict[str, str], python: Version) -> list[str]:
    """What to ask pip for, so that onnx fits the installed versions of its dependencies and moves none."""
    holds = [f"{name}=={version}" for name, version in held.items()]
    protobuf = numbers(held.get("protobuf", "99"))
    # pip would find these releases itself, but only after downloading every newer one.
    if protobuf >= (4, 25, 1) or python >= (3, 13):
        return [f"onnx>={OLDEST_ONNX}", *holds]
    if protobuf >= (3, 20, 2):
        return ["onnx==1.16.1", *holds]
    if python < (3, 11):
        return ["onnx==1.12.0", *holds]
    return ["--no-deps", "onnx==1.16.1"]  # 1.12 has no wheel here; this asks for protobuf 3.20.2 but runs on 3.20.0
