"""A block's large products in FP8, with each unmerged LoRA as a low-rank product beside them.

A weight is rounded anew at each call, so it is never held in both forms. Each tensor is scaled by its own largest
value, so nothing is calibrated.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor
from torch.nn import Module, functional

from ...engines.cuda import rounding
from ...models.dit.pieces import FP8_LARGEST, rounding_name
from ..reach import Reach, Reaches
from ..stamp import versions
from ..trust import Trust
from .ops import BlockOps, constant
from .translator import BlockTranslator, Linear

_FP8 = torch.float8_e4m3fn
_STORED = (torch.float32, torch.bfloat16, torch.float16, _FP8)
_WEIGHTS_HEADROOM = 4  # A weight is measured once a pass, and a LoRA may be merged into it meanwhile.
_SMALLEST = 1e-15  # scale
# Rounding a weight moves 3 bytes for each value. That takes as long as FP8 saves on about 600 rows, by the
# specifications of an H100 and of an RTX 4090 alike.
_FEWEST_ROWS = 600

Scales = dict[object, Tensor]  # of the weights, each with what tells it from others


class Linears:
    """Reads the host's layers for one call. A layer that we stand in for must run nothing but the host's own code."""

    def __init__(self, translator: BlockTranslator, code: Reaches) -> None:
        """`code` gives `code_of` each class, and lasts from call to call."""
        self._translator, self._is_trusted = translator, cache(lambda kind: code.of(kind).foreign is None)

    def of(self, layers: Mapping[str, Module]) -> dict[str, Linear]:
        """Those of a block that need not be called."""
        read = ((path, layer, self._translator.linear(layer)) for path, layer in layers.items())
        return {
            path: linear
            for path, layer, linear in read
            if linear and linear.weight.dtype in _STORED and not linear.weight.is_meta
            if all(map(self._is_trusted, map(type, (layer, *linear.code))))
        }


def code_of(trust: Trust, kind: type) -> Reach:
    reach, names = Reach(trust), 0
    reach.names.add("calculate_weight")  # It is how Neo's LoRAs merge themselves.
    reach.follow(kind, kind.__name__)
    while names < len(reach.names):
        names = len(reach.names)
        reach.follow_methods([kind])
    return reach


class Fp8Ops(BlockOps):
    def __init__(self, plain: BlockOps, linears: Mapping[str, Linear], scales: Scales, rows: int) -> None:
        """`rows` are those of the block's longest stream, in the whole batch. Its products are always rounded."""
        super().__init__(plain.block, plain.modules, plain.pieces, plain.attention, plain.rules)
        self.rounded = 0  # So many products have run in FP8.
        self._linears, self._scales, self._fewest_rows = linears, scales, min(rows, _FEWEST_ROWS)

    def layer(self, path: str, x: Tensor) -> Tensor:
        """It stays in 16 bits, but is spared the merging of its LoRAs."""
        linear = self._linears.get(path)
        if not (linear and linear.loras):
            return super().layer(path, x)
        weight = _beside(x, linear.weight)
        weight = weight if linear.scale is None else weight * _beside(x, linear.scale)
        return _with_loras(functional.linear(x, weight, _bias(x, linear)), x, linear)

    def products(self, x: Tensor, *paths: str) -> list[Tensor]:
        """Those of a short prompt stay in 16 bits, where their weights are stored so."""
        stored = {self._linears[path].weight.dtype for path in paths if path in self._linears}
        if not stored or (_FP8 not in stored and rows_of(x) < self._fewest_rows):
            return [self.layer(path, x) for path in paths]
        scale = self._scale_of(x)
        rounded = self._rounded(x, scale), scale
        return [self._product(path, x, *rounded) if path in self._linears else self.modules[path](x) for path in paths]

    def _product(self, path: str, x: Tensor, rounded: Tensor, scale: Tensor) -> Tensor:
        linear = self._linears[path]
        weight, weight_scale = self._weight(path, x)
        result = torch._scaled_mm(
            rounded, weight.t(), scale_a=scale, scale_b=weight_scale, bias=_bias(x, linear), out_dtype=x.dtype
        )
        self.rounded += 1
        result = result[0] if isinstance(result, tuple) else result  # Forge's torch 2.3 also gives the largest value.
        return _with_loras(result.view(*x.shape[:-1], -1), x, linear)

    def _weight(self, path: str, x: Tensor) -> tuple[Tensor, Tensor]:
        linear = self._linears[path]
        stored, scale = linear.weight, None if linear.scale is None else _beside(x, linear.scale, torch.float32)
        if stored.dtype == _FP8:
            return _beside(x, stored, _FP8), constant(1, (), x.device) if scale is None else scale.view(())
        weight, key = _beside(x, stored), (id(self.modules[path]), id(stored), *versions([stored]))
        if key not in self._scales:
            self._scales[key] = self._scale_of(weight, _WEIGHTS_HEADROOM)
        own = self._scales[key]
        return self._rounded(weight, own), own if scale is None else own * scale.view(())

    def _scale_of(self, tensor: Tensor, headroom: float = 1) -> Tensor:
        """What gives its values back once it is rounded."""
        scale = torch.full((), _SMALLEST, dtype=torch.float32, device=tensor.device)
        if self.pieces.kernels and rounding.can_read(tensor):
            rounding.raise_scale(self.pieces.kernels, tensor, scale, headroom / FP8_LARGEST)
            return scale
        return scale.add_(_largest_of(tensor), alpha=headroom / FP8_LARGEST)

    def _rounded(self, tensor: Tensor, scale: Tensor) -> Tensor:
        """As a matrix."""
        if self.pieces.kernels and rounding.can_read(tensor):
            return rounding.rounded(self.pieces.kernels, tensor, scale)
        channels = tensor.shape[-1]
        factors = constant(1, (1, 1, channels), tensor.device) / scale
        return self.piece(rounding_name(channels), tensor.reshape(1, -1, channels), factors)[0]


def rows_of(x: Tensor) -> int:
    return x.numel() // x.shape[-1]


def _largest_of(tensor: Tensor) -> Tensor:
    """Rows that have overflowed are left out. A host may zero such a token, and the others must then be sound."""
    return torch.linalg.vector_norm(tensor, torch.inf, dim=-1).nan_to_num_(0, 0).max()


def _beside(x: Tensor, stored: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """It crosses the bus in the type in which it is stored. Only a copy to the CPU must be waited for."""
    dtype = dtype or x.dtype
    placed = stored if stored.device == x.device else stored.to(x.device, non_blocking=x.is_cuda)
    return placed if placed.dtype == dtype else placed.to(dtype)


def _bias(x: Tensor, linear: Linear) -> Tensor | None:
    return None if linear.bias is None else _beside(x, linear.bias)


def _with_loras(result: Tensor, x: Tensor, linear: Linear) -> Tensor:
    for down, up, scale, start in linear.loras:
        low = functional.linear(x, _beside(x, down)).flatten(0, -2)
        result.flatten(0, -2).narrow(1, start, up.shape[0]).addmm_(low, _beside(x, up).t(), alpha=scale)
    return result
