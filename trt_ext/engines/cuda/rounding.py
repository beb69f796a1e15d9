"""Launches the kernels of `rounding.cu`. Torch's operators and a piece would take three times the Python."""

from __future__ import annotations

import ctypes
import math

import torch
from torch import Tensor

from .nvrtc import Module

_CHUNK, _CHUNK_BYTES, _WARP = 8, 16, 32  # as the source has them
_THREADS, _BLOCKS_A_PROCESSOR = 256, 8
_COMPILES_FP8 = not str(torch.version.cuda).startswith("11.")


class _Rounding(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "out", "scale")),
        *((name, ctypes.c_int) for name in ("rows", "chunks", "is_bf16")),
        ("factor", ctypes.c_float),
    )


def can_read(x: Tensor) -> bool:
    is_whole = x.is_contiguous() and not (x.data_ptr() % _CHUNK_BYTES or x.shape[-1] % _CHUNK)
    return _COMPILES_FP8 and is_whole and x.dtype in (torch.float16, torch.bfloat16) and x.numel() > 0


def raise_scale(module: Module, x: Tensor, scale: Tensor, factor: float) -> None:
    """To `factor` times the largest magnitude in the finite rows of `x`. `scale` is one positive number in fp32."""
    argument = _argument(x, None, scale, factor)
    blocks = min(math.ceil(argument.rows * _WARP / _THREADS), _BLOCKS_A_PROCESSOR * module.processors)
    module.launch("raise_scale", (blocks, 1), _THREADS, argument)


def rounded(module: Module, x: Tensor, scale: Tensor) -> Tensor:
    """`x / scale`, as a matrix. Values past the range of FP8 become its largest."""
    channels = x.shape[-1]
    out = torch.empty((x.numel() // channels, channels), dtype=torch.float8_e4m3fn, device=x.device)
    blocks = math.ceil(x.numel() / (_CHUNK * _THREADS))
    module.launch("round_to_fp8", (blocks, 1), _THREADS, _argument(x, out.data_ptr(), scale, 0))
    return out


def _argument(x: Tensor, out: int | None, scale: Tensor, factor: float) -> _Rounding:
    channels, is_bf16 = x.shape[-1], x.dtype == torch.bfloat16
    return _Rounding(x.data_ptr(), out, scale.data_ptr(), x.numel() // channels, channels // _CHUNK, is_bf16, factor)
