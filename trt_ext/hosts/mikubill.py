"""Mikubill's ControlNet extension for A1111.

It replaces the UNet's forward with one that runs the ControlNets and then walks the UNet's blocks
itself. We hand that function a stand-in whose blocks compute nothing, note what is added to their
results, and make the real call where it asks for the last block.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..models import features
from ..swap.additions import Additions, pack_image_prompt
from ..swap.call import SAMPLE, TIMESTEPS, Call, Inputs, denoiser_inputs
from ..swap.network import Network
from ..swap.reasons import unusable
from ..swap.stamp import Stamp
from ..swap.translator import Run
from .parts import Given

CONTROLNET_MODULES = ("scripts.cldm", "scripts.controlnet_core")  # they define the network, which A1111 itself lacks


def is_its_forward(forward: Any) -> bool:
    return getattr(forward, "__qualname__", "") == "UnetHook.hook.<locals>.forward_webui"


def is_image_attention(forward: Any) -> bool:
    return getattr(forward, "__qualname__", "") == "attn_forward_hacked"


def controlnets(forward: Any) -> list[Module]:
    units = inspect.getclosurevars(forward).nonlocals["outer"].control_params or ()
    return [unit.control_model.control_model for unit in units if unit.control_model_type.is_controlnet]


def call_unet(network: Network, forward: Any, given: Given, run: Run, images: ImagePrompts) -> Tensor:
    images.find(network)
    stand_in = _StandIn(forward, network, given["timesteps"], run, images)
    try:
        return forward.__func__(stand_in, **given)
    except (AttributeError, TypeError) as error:  # how a `_Map` refuses to be more than a sum
        if stand_in.has_run:
            raise
        raise unusable(f"a version of the ControlNet extension that we do not know ({error})") from error


@dataclass(frozen=True)
class _Map:
    """Stands for a block's result, plus `added`."""

    shape: tuple[int, ...]
    like: Tensor
    added: tuple[Tensor, ...] = ()

    def __add__(self, other: Tensor) -> _Map:
        return replace(self, added=(*self.added, other))

    def type(self, dtype: torch.dtype) -> _Map:
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any, kwargs: Any = None) -> Any:
        if function is torch.cat:
            return tuple(args[0])
        return args[0].like.new_zeros(args[0].shape) if function is torch.zeros_like else NotImplemented


class _StandIn:
    """Has the attributes of a UNet that the extension's forward uses."""

    def __init__(self, forward: Any, network: Network, timesteps: Tensor, run: Run, images: ImagePrompts) -> None:
        self._unet, self._its_names = forward.__self__, forward.__globals__
        self._network, self._timesteps, self._run, self._images = network, timesteps, run, images
        self._added: dict[str, tuple[Tensor, ...]] = {}  # by the name of the graph's input
        self._y: Tensor | None = None
        self.has_run, self.model_channels = False, self._unet.model_channels
        skips = range(len(network.architecture.skips))
        self.input_blocks = [partial(self._input_block, index) for index in skips]
        self.middle_block = partial(self._input_block, len(skips))
        self.output_blocks = [partial(self._output_block, index) for index in reversed(skips)]

    def time_embed(self, sinusoids: Tensor) -> int:
        return 0

    def label_emb(self, y: Tensor) -> int:
        self._y = y
        return 0

    def out(self, h: _Map) -> Any:
        additions = Additions(self._network.architecture)
        for name, residuals in self._added.items():
            for residual in residuals:
                additions.add_residual(name, residual)
        additions.add_image_prompts(self._images.packed(self._network, len(self._sample)))
        inputs = denoiser_inputs(self._sample, self._timesteps, self._context, self._y) | additions.tensors
        self.has_run = True
        return self._run(Call(self._network, additions.architecture, inputs, self._pytorch))

    def _input_block(self, index: int, h: Any, embedding: int, context: Tensor) -> _Map:
        if index:
            self._added[features.encoder_residual(index - 1)] = h.added
        else:
            self._sample, self._context = h, context
        return self._map(min(index, len(self.input_blocks) - 1))

    def _output_block(self, index: int, joined: tuple[_Map, _Map], embedding: int, context: Tensor) -> _Map:
        h, skip = joined
        self._added[features.MIDDLE_RESIDUAL] = (*self._added.get(features.MIDDLE_RESIDUAL, ()), *h.added)
        self._added[features.skip_residual(index)] = skip.added[len(self._added[features.encoder_residual(index)]) :]
        return self._map(max(index - 1, 0))

    def _map(self, skip: int) -> _Map:
        channels, level = self._network.architecture.skips[skip]
        batch, _, *sides = self._sample.shape
        return _Map((batch, channels, *(-(-side >> level) for side in sides)), self._sample)

    def _pytorch(self, inputs: Inputs) -> Tensor:
        """The real blocks, with the same additions."""
        unet, names, sample, timesteps = self._unet, self._its_names, inputs[SAMPLE], inputs[TIMESTEPS]
        embedding = unet.time_embed(
            names["cond_cast_unet"](names["timestep_embedding"](timesteps, unet.model_channels))
        )
        embedding = embedding if self._y is None else embedding + unet.label_emb(self._y)
        maps = [sample]
        for index, block in enumerate(unet.input_blocks):
            maps.append(sum(self._added[features.encoder_residual(index)], block(maps[-1], embedding, self._context)))
        h = sum(self._added[features.MIDDLE_RESIDUAL], unet.middle_block(maps[-1], embedding, self._context))
        for block in unet.output_blocks:
            skip = sum(self._added[features.skip_residual(len(maps) - 2)], maps.pop())
            h = block(names["th"].cat([h, skip], dim=1), embedding, self._context)
        return unet.out(h.type(sample.dtype))


class ImagePrompts:
    """The keys and values of the extension's IP-Adapters, for one pass."""

    def __init__(self, unet: Any) -> None:
        self._unet = unet
        self._inspection: object = None
        self._layers: dict[Any, dict[str, tuple[int, int]]] = {}  # by adapter and block: its two numbers for the block
        self._packed: dict[tuple[Any, int], Tensor | None] = {}
        self._stamp: Stamp | None = None

    def find(self, network: Network) -> bool:
        """Whether there are any. Raises `Refused` for those that the graph cannot take."""
        if self._inspection is not network.inspection:
            self._inspection, self._layers, self._packed = network.inspection, {}, {}
            for key, adapter, numbers in _hacks(network):
                self._layers.setdefault(adapter, {})[key] = numbers
        for adapter in self._layers:
            if not hasattr(adapter, "pulid_attn_setting"):
                raise unusable("an IP-Adapter that we cannot read")
            if adapter.effective_region_mask is not None or adapter.ipadapter.is_pulid:
                raise unusable("PuLID" if adapter.ipadapter.is_pulid else "an IP-Adapter with a mask")
        return bool(self._layers)

    def packed(self, network: Network, batch: int) -> list[Tensor]:
        progress = getattr(self._unet, "current_sampling_percent", 0.5)
        active = [adapter for adapter in self._layers if adapter.p_start <= progress <= adapter.p_end]
        if active and not (self._stamp and self._stamp.holds()):
            self._packed = {}
        if missing := [adapter for adapter in active if (adapter, batch) not in self._packed]:
            self._packed |= {(adapter, batch): self._pack(network, adapter, batch) for adapter in missing}
            self._stamp = Stamp([vars(adapter) for adapter in self._layers])
        return [packed for adapter in active if (packed := self._packed[adapter, batch]) is not None]

    def _pack(self, network: Network, adapter: Any, batch: int) -> Tensor | None:
        """Through the extension's own cache, which keeps a pass's first rows for all its calls."""
        embedding, device = adapter.image_emb.eval(self._unet.cond_mark), next(iter(network.values())).device
        by_block = {}
        for key, (number, transformer) in self._layers[adapter].items():
            if weight := adapter.weight_on_transformer(transformer):
                k, v = (adapter.call_ip(f"{2 * number + 1}_to_{name}_ip", embedding, device) for name in "kv")
                by_block[key] = k.reshape(batch, -1, k.shape[-1]), weight * v.reshape(batch, -1, v.shape[-1])
        return pack_image_prompt(network.architecture, by_block) if by_block else None


def _hacks(network: Network) -> Iterator[tuple[str, Any, tuple[int, int]]]:
    for key, block in network.inspection.blocks.items():
        attention = block.attn2
        for hack in attention.ipadapter_hacks if is_image_attention(vars(attention).get("forward")) else ():
            known = inspect.getclosurevars(inspect.unwrap(hack)).nonlocals
            yield key, known.get("self"), (known.get("number", 0), known.get("transformer_index", 0))
