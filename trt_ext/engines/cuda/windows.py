"""Launches the kernels of `windows.cu`, which let a convolution read the host's 3x3 weights as they lie."""

from __future__ import annotations

import ctypes
import math

import torch
from torch import Tensor

from ..choices import largest_of_class
from ..program import Sizes
from .nvrtc import Module

_CHUNK, _THREADS, _TAPS = 8, 128, 9  # as the source has them
_LARGEST_BYTES = 32 * 2**20  # of an unfolded map, which stays in the graphs' pool between passes


class _Windows(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("from", "to")),
        *((name, ctypes.c_int) for name in ("count", "chunks", "height", "width", "out_height", "out_width")),
        *((name, ctypes.c_int) for name in ("stride", "padding")),
    )


def channels_last(module: Module | None, weight: Tensor) -> Tensor:
    """The weight as cuDNN wants it. Where it stays as it is, torch makes the copy, at a third of the speed."""
    if module is None or weight.shape[1] % _CHUNK:
        return weight
    result = torch.empty_like(weight, memory_format=torch.channels_last)
    _launch(module, "channels_last", weight, result, weight.shape[1])
    return result


def can_unfold(shape: Sizes) -> bool:
    """The answer is the same for a whole class of sizes, so that all of them run the same kernels."""
    *rows, channels = shape
    return channels % _CHUNK == 0 and largest_of_class(math.prod(rows)) * channels * _TAPS * 2 <= _LARGEST_BYTES


def unfolded(module: Module, x: Tensor, sides: tuple[int, int], stride: int, padding: int) -> Tensor:
    """Each window of an fp16 map as one row, in the weight's own order."""
    result = x.new_empty(len(x), *sides, x.shape[-1] * _TAPS)
    _launch(module, "unfold", x, result, x.shape[-1], *x.shape[1:3], *sides, stride, padding)
    return result


def _launch(module: Module, name: str, source: Tensor, result: Tensor, channels: int, *geometry: int) -> None:
    count = result.numel() // (_CHUNK * _TAPS)
    argument = _Windows(source.data_ptr(), result.data_ptr(), count, channels // _CHUNK, *geometry)
    module.launch(name, (math.ceil(count / _THREADS), 1), _THREADS, argument)
