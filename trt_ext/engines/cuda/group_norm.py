"""Launches the kernels of `group_norm.cu`. Each raises `RunError` for what it does not take."""

from __future__ import annotations

import ctypes
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import RunError
from .nvrtc import Module

# The source has the same sizes.
_CHUNK = 8  # channels
_GROUP_THREADS, _STRIP_THREADS, _STRIP_BLOCKS_A_PROCESSOR, _MOST_GROUPS = 1024, 512, 2, 32


class _Norm(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "out", "row", "first", "second", "gain", "bias", "partial")),
        *((name, ctypes.c_int) for name in ("pixels", "channels", "groups", "silu")),
        *((name, ctypes.c_float) for name in ("epsilon", "scale")),
    )


class GroupNorm(NamedTuple):
    """Its kernels get the result's memory, the map, perhaps a row to add, up to two biases, the gain and the bias."""

    module: Module
    groups: int
    epsilon: float
    silu: bool
    scale: float

    def by_groups(self, out: Tensor, x: Tensor, *others: Tensor) -> Tensor:
        _require(x.shape[-1] <= 2 * _GROUP_THREADS * self.groups, x)
        self.module.launch("by_groups", (self.groups, len(x)), _GROUP_THREADS, self._argument(out, x, others))
        return out

    def by_strips(self, out: Tensor, x: Tensor, *others: Tensor) -> Tensor:
        norm, chunks = self._argument(out, x, others), x.shape[-1] // _CHUNK
        _require(x.shape[-1] % _CHUNK == 0 and chunks <= _STRIP_THREADS and self.groups <= _MOST_GROUPS, x)
        resident = max(_STRIP_BLOCKS_A_PROCESSOR * self.module.processors // len(x), 1)
        blocks = min(math.ceil(norm.pixels / (_STRIP_THREADS // chunks)), resident)
        partial = torch.empty((len(x), self.groups, blocks, 2), dtype=torch.float32, device=x.device)
        norm.partial = partial.data_ptr()
        for name in ("sum_strips", "normalise_strips"):
            self.module.launch(name, (blocks, len(x)), _STRIP_THREADS, norm)
        return out

    def _argument(self, out: Tensor, x: Tensor, others: tuple[Tensor, ...]) -> _Norm:
        *added, gain, bias = others
        _require(x.shape[-1] % (2 * self.groups) == 0, x)
        row = added.pop(0).data_ptr() if added and added[0].ndim > 1 else None
        first, second, *_ = *map(Tensor.data_ptr, added), None, None
        addresses = x.data_ptr(), out.data_ptr(), row, first, second, gain.data_ptr(), bias.data_ptr(), None
        sizes = math.prod(x.shape[1:-1]), x.shape[-1]
        return _Norm(*addresses, *sizes, self.groups, self.silu, self.epsilon, self.scale)


def _require(fits: bool, x: Tensor) -> None:
    if not (fits and x.dtype == torch.float16):
        raise RunError(f"This group norm of ours does not take {x.shape[-1]} channels of {x.dtype}.")
