"""What a call brings beside the UNet's usual tensors, in the form that the graph takes it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..models import features
from ..models.architecture import Architecture, with_features
from .reasons import unusable


class FreeU(NamedTuple):
    """Before one output block. Each is a factor less one, so that 0 changes nothing."""

    evenly: float
    by_brightness: float
    of_skip: float


class Additions:
    """A host's translator fills one in for each call. Its methods raise `Refused` for what the graph cannot take."""

    def __init__(self, architecture: Architecture) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._architecture, self._features = architecture, architecture.features
        self._residuals = set(architecture.features.residuals)

    @property
    def architecture(self) -> Architecture:
        """The network's, with the features that have been added."""
        if self._residuals:
            return with_features(self._architecture, replace(self._features, residuals=tuple(sorted(self._residuals))))
        if self._features is self._architecture.features:
            return self._architecture
        return with_features(self._architecture, self._features)

    def add_residual(self, name: str, residual: Tensor | None) -> None:
        if residual is None:
            return
        if not isinstance(residual, Tensor):
            raise unusable("a residual that is no tensor")
        self.tensors[name] = self.tensors[name] + residual if name in self.tensors else residual
        self._residuals.add(name)

    def add_image_prompts(self, packed: Sequence[Tensor]) -> None:
        """From `pack_image_prompt`, one for each adapter that is active."""
        if packed:
            self.tensors |= {features.image_prompt(index): prompt for index, prompt in enumerate(packed)}
            self._features = replace(self._features, image_tokens=tuple(prompt.shape[1] for prompt in packed))

    def add_freeu(self, by_block: Mapping[int, FreeU]) -> None:
        if not by_block:
            return
        if not self._architecture.middle:  # the map is then its own skip, and the hosts scale it in place
            raise unusable("FreeU without a middle block")
        self.tensors[features.FREEU] = torch.tensor([list(by_block.values())], dtype=torch.float32, device="cpu")
        self._features = replace(self._features, freeu=tuple(by_block))

    def add_perturbation(self, blocks: Collection[str], rows: Sequence[bool]) -> None:
        """In these transformer blocks, self-attention gives the chosen rows their own values back."""
        self.tensors[features.PERTURBED] = torch.tensor(rows, dtype=torch.float32, device="cpu").view(-1, 1, 1)
        self._features = replace(self._features, perturbed=tuple(sorted(blocks)))


def pack_image_prompt(architecture: Architecture, by_block: Mapping[str, tuple[Tensor, Tensor]]) -> Tensor:
    """One IP-Adapter's keys and weighted values, each [batch, tokens, channels], by transformer block.

    A block that is left out gets values of zero, and so attends to nothing.
    """
    like, _ = next(iter(by_block.values()))
    parts: list[Tensor] = []
    for key, channels in architecture.transformer_blocks.items():
        shape = (*like.shape[:2], channels)
        parts += by_block.get(key) or [like.new_zeros(shape)] * 2
        if any(part.shape != shape for part in parts[-2:]):
            raise unusable("an IP-Adapter whose tokens differ between layers")
    return torch.cat(parts, dim=2)
