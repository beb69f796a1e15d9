"""Launches the kernel of `head_norm.cu`. TensorRT's piece reads its input twice, and a value at a time."""

from __future__ import annotations

import ctypes
from functools import cache

import torch
from torch import Tensor

from ...models.dit.pieces import HeadNorm
from ...models.dit.rotations import HEAD, Rotation
from .nvrtc import Module

_CHUNK, _CHUNK_BYTES = 8, 16  # as the source has them
_MOST_ROWS = 2**16 - 1  # of a grid


class _Heads(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "out", "gain", "epsilon", "own", "other", "places")),
        *((name, ctypes.c_longlong) for name in ("x_row", "x_token", "out_row", "out_token")),
        *((name, ctypes.c_longlong) for name in ("table_row", "table_token")),
        *((name, ctypes.c_int) for name in ("heads", "partner", "is_bf16")),
    )


def run(module: Module, norm: HeadNorm, out: Tensor, x: Tensor, gain: Tensor, epsilon: Tensor, *tables: Tensor) -> bool:
    """Fills `out`, unless an operand lies otherwise than the kernel can read it. The caller has checked their forms."""
    (rows, tokens, width), rotation = out.shape, norm.rotation
    is_readable = _is_in_chunks(x) and _is_in_chunks(out) and gain.numel() == HEAD and gain.is_contiguous()
    fits = x.shape[:2] == (rows, tokens) and 0 < rows <= _MOST_ROWS and tokens
    if not (is_readable and fits and epsilon.numel() == 1):
        return False
    addresses, strides = [0, 0, 0], (0, 0)
    if rotation:
        own, other = tables[0], tables[-1]
        if (own.shape, own.stride(), own.stride(2)) != (other.shape, other.stride(), 1):
            return False
        addresses = [own.data_ptr(), other.data_ptr(), _places(rotation, x.device).data_ptr()]
        strides = own.stride(0) if own.shape[0] > 1 else 0, own.stride(1)
    argument = _Heads(
        *(x.data_ptr() + 2 * norm.start, out.data_ptr(), gain.data_ptr(), epsilon.data_ptr(), *addresses),
        *(stride // _CHUNK for each in (x, out) for stride in each.stride()[:2]),
        *(*strides, width // HEAD, rotation.partner if rotation else 0, x.dtype == torch.bfloat16),
    )
    module.launch("normalise_heads", (tokens, rows), HEAD, argument)
    return True


def _is_in_chunks(x: Tensor) -> bool:
    row, token, channel = x.stride()
    return (
        x.element_size() == 2 and channel == 1 and not (row % _CHUNK or token % _CHUNK or x.data_ptr() % _CHUNK_BYTES)
    )


@cache
def _places(rotation: Rotation, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor([rotation.own, rotation.other, rotation.signs], dtype=torch.int32, device=device)
