"""Computes one block: the products on the host's layers, and what lies between them on the engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter, functional

from ...engines.cuda import head_norm, nvrtc
from ...engines.loaded import LoadedEngine
from ...engines.program import Sizes
from ...engines.torch_kernels import HostAttention, by_head
from ...models.dit.pieces import Operand, Piece
from ...models.dit.rotations import HEAD
from ..reasons import unusable
from ..watch import Rules

_FORM = attrgetter("shape", "dtype", "device")
_FP32_EPSILON = torch.finfo(torch.float32).eps
_PROBE = 16.0  # Beside its square any epsilon vanishes, so an RMS norm of it gives the gain.


class Pieces:
    """Those of one engine, for a host that computes in `dtype`."""

    def __init__(
        self, engine: LoadedEngine, by_name: Mapping[str, Piece], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.engine, self.dtype, self.device = engine, dtype, device
        self._by_name = by_name
        self._results: dict[object, tuple[Sizes, torch.dtype]] = {}  # for the forms of operands that were found to fit

    @cached_property
    def kernels(self) -> nvrtc.Module | None:
        """Without them, the engine's pieces do their work. They load within a block, where PyTorch can step in."""
        return nvrtc.module(self.device)

    def run(self, name: str, *operands: Tensor, out: Tensor | None = None) -> Tensor:
        """Raises `Refused` for operands that PyTorch would broadcast or promote in a way that the piece does not."""
        forms = name, *map(_FORM, operands)
        if (result := self._results.get(forms)) is None:
            result = self._results[forms] = self._result(self._by_name[name], operands)
        if out is None:
            out = torch.empty(result[0], dtype=result[1], device=self.device)
        norm = self._by_name[name].head_norm
        if not (norm and self.kernels and head_norm.run(self.kernels, norm, out, *operands)):
            self.engine.run_piece(name, operands, out)
        return out

    def _result(self, piece: Piece, operands: Sequence[Tensor]) -> tuple[Sizes, torch.dtype]:
        batch, length, _ = operands[0].shape
        for operand, expected in zip(operands, piece.operands, strict=True):
            sizes, shape = ((1 if expected.is_vector else length), expected.channels), tuple(operand.shape)
            if shape[1:] != sizes or shape[0] not in (1, batch):
                raise unusable(f"a tensor of shape {shape} in a block, where {(batch, *sizes)} is usual")
            if (operand.dtype, operand.device) != (self._type_of(expected), self.device):
                raise unusable(f"a block that computes in {operand.dtype} on {operand.device}")
        return (batch, length, piece.result.channels), self._type_of(piece.result)

    def _type_of(self, operand: Operand) -> torch.dtype:
        return getattr(torch, operand.dtype) if operand.dtype else self.dtype


class BlockOps:
    """It is the `Ops` of `models/dit/family.py`. `modules` are the block's layers and norms, by their paths."""

    def __init__(
        self, block: Any, modules: Mapping[str, Module], pieces: Pieces, attention: HostAttention, rules: Rules
    ) -> None:
        self.block, self.modules, self.pieces, self.piece = block, modules, pieces, pieces.run
        self.attention, self.rules = attention, rules

    def layer(self, path: str, x: Tensor) -> Tensor:
        return self.modules[path](x)

    def products(self, x: Tensor, *paths: str) -> list[Tensor]:
        return [self.modules[path](x) for path in paths]

    def norm(self, path: str, channels: int, is_stored: bool = True) -> tuple[Tensor, Tensor]:
        """A gain that is offloaded, quantised or under a LoRA is read off the result of the host's own norm."""
        norm: Any = self.modules[path]
        (gain,) = [each for each in norm._parameters.values() if each is not None]
        dtype, device = self.pieces.dtype, self.pieces.device
        is_at_hand = (type(gain), gain.dtype, gain.device) == (Parameter, dtype, device) and "forward" not in vars(norm)
        if not (is_stored and is_at_hand) or self.rules.derivation(norm, "weight"):
            gain = norm(torch.full((1, 1, channels), _PROBE, dtype=dtype, device=device)).to(dtype)
        # Without an epsilon, torch takes that of the type in which it sums.
        epsilon = _FP32_EPSILON if norm.eps is None else norm.eps
        return gain.view(1, 1, -1), constant(epsilon, (1, 1, 1), device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        heads = q.shape[2] // HEAD
        if mask is not None:
            return by_head(partial(torch.ops.aten.scaled_dot_product_attention, attn_mask=mask), q, k, v, heads)
        return self.pieces.engine.runner.attend(self.attention, heads, q, k, v)

    def silu(self, x: Tensor) -> Tensor:
        return functional.silu(x)

    def gelu(self, x: Tensor, approximate: str) -> Tensor:
        return functional.gelu(x, approximate=approximate)


@lru_cache(maxsize=64)
def constant(value: float, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """In fp32. It is shared, so nobody may write to it."""
    with torch.inference_mode(False):
        return torch.full(shape, value, dtype=torch.float32, device=device)
