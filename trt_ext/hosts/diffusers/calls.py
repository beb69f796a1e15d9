"""Reads the calls of diffusers' UNet, and answers in their form. A ControlNet's begin in the same way."""

from __future__ import annotations

import math
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...models import features
from ...models.architecture import Architecture
from ...models.table import UNET, Model
from ...swap.additions import Additions, FreeU, pack_image_prompt
from ...swap.call import SAMPLE, TIMESTEPS, Call, Inputs, denoiser_inputs
from ...swap.network import Network
from ...swap.reasons import unusable
from ...swap.stamp import Stamp
from ...swap.translator import Arguments, Change, Forward, Run, Translator, parameters_of
from ..parts import Given, UNetParts
from .rules import IMAGE_ATTENTION, PERTURBED_ATTENTION, rules_for, rules_for_parts

_USUAL = ("sample", "timestep", "encoder_hidden_states", "added_cond_kwargs", "return_dict")
_SKIPS, _MIDDLE = "down_block_additional_residuals", "mid_block_additional_residual"
_ADAPTER, _GUIDANCE = "down_intrablock_additional_residuals", "timestep_cond"


class _Processors(NamedTuple):
    """The attention processors that change the graph, by transformer block."""

    inspection: object
    images: dict[str, Any]
    perturbed: dict[str, int]  # into how many parts each cuts the batch

    @classmethod
    def of(cls, network: Network) -> _Processors:
        own = {key: type(block.attn1.processor).__name__ for key, block in network.inspection.blocks.items()}
        cross = {key: block.attn2.processor for key, block in network.inspection.blocks.items()}
        return cls(
            network.inspection,
            {key: processor for key, processor in cross.items() if type(processor).__name__ in IMAGE_ATTENTION},
            {key: PERTURBED_ATTENTION[name] for key, name in own.items() if name in PERTURBED_ATTENTION},
        )


class _ImagePrompts(NamedTuple):
    """The IP-Adapters' keys and values, with all that they were made from."""

    inspection: object
    stamp: Stamp
    embeddings: list[Tensor]
    packed: list[Tensor]


class _LastCall(threading.local):
    prompt: Callable[[], object] = staticmethod(lambda: None)  # a weak reference
    timestep: Any = -math.inf


class _Parts(UNetParts):
    def is_idle(self, name: str, value: Any, names: Collection[str]) -> bool:
        return name == "return_dict" or super().is_idle(name, value, names)

    def wrap(self, module: Any, given: Given) -> Callable[[Tensor], Any]:
        """Of the parts, only a transformer wraps its result."""
        if "return_dict" not in parameters_of(type(module).forward):
            return super().wrap(module, given)
        if not given.get("return_dict", True):
            return lambda result: (result,)
        return sys.modules[type(module).__module__].Transformer2DModelOutput


class DenoiserTranslator(Translator):
    def __init__(self, module: Any, model: Model) -> None:
        self._lora_scale, self._last = [1.0], _LastCall()
        self._sizes: tuple[object, Tensor, Tensor] | None = None  # the last ones, with their sinusoids
        super().__init__(module, model, rules_for(self._lora_scale))
        self.parts = _Parts(rules_for_parts(), self._given)

    def begin_call(self, arguments: Arguments) -> Change:
        """A pipeline keeps one prompt tensor for a pass, and its timesteps fall."""
        given = self._given(arguments)
        self._lora_scale[0] = (given.get("cross_attention_kwargs") or {}).get("scale", 1.0)
        last, prompt = self._last, given.get("encoder_hidden_states")
        earlier, last.timestep = last.timestep, given.get("timestep", -math.inf)
        if not isinstance(prompt, Tensor) or last.prompt() is prompt:
            return Change.NONE
        last.prompt = weakref.ref(prompt)
        if torch.as_tensor(last.timestep).max().item() < torch.as_tensor(earlier).max().item():
            return Change.NEW_PROMPT
        self.forget()
        return Change.NEW_PASS

    def _given(self, arguments: Arguments) -> Given:
        return arguments.by_name(parameters_of(type(self.module).forward))

    def _usual_inputs(
        self, network: Network, given: Given, arguments: Collection[str], conditions: Collection[str]
    ) -> dict[str, Tensor]:
        """`arguments`, and the `conditions` among added_cond_kwargs, are those that the caller sees to."""
        sample, added = given.get("sample"), given.get("added_cond_kwargs") or {}
        used = [name for name, value in given.items() if name not in (*_USUAL, *arguments) and not _is_idle(value)]
        if used := used + sorted(added.keys() - {"text_embeds", "time_ids", *conditions}):
            raise unusable(used[0])
        if not isinstance(sample, Tensor) or "timestep" not in given:
            raise unusable("no sample or no timestep")
        timesteps = torch.as_tensor(given["timestep"]).to(sample.device, torch.float32, non_blocking=True).flatten()
        timesteps = timesteps.expand(len(sample)) if len(timesteps) == 1 else timesteps
        has_vector = hasattr(self.module, "add_time_proj") and {"text_embeds", "time_ids"} <= added.keys()
        y = vector(self.module, added, self._sinusoids(network, added["time_ids"])) if has_vector else None
        return denoiser_inputs(sample, timesteps, given.get("encoder_hidden_states"), y)

    def _sinusoids(self, network: Network, sizes: Tensor) -> Tensor:
        """The GPU would wait for their dozen small kernels at each step."""
        known, key = self._sizes, (network.inspection, sizes.device, sizes.dtype)
        if not (known and known[0] == key and torch.equal(known[1], sizes)):
            known = self._sizes = key, sizes.clone(), self.module.add_time_proj(sizes.flatten())
        return known[2]


class UNetTranslator(DenoiserTranslator):
    def __init__(self, module: Any) -> None:
        super().__init__(module, UNET)
        self._images: _ImagePrompts | None = None
        self._special: _Processors | None = None

    def call(self, network: Network, forward: Forward, arguments: Arguments, run: Run) -> Any:
        from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput

        given = self._given(arguments)

        def on_pytorch(inputs: Inputs) -> Tensor:
            return self.repeatable(forward, Arguments((), given | arguments_for(inputs)))()[0]

        inputs = self._usual_inputs(network, given, (_SKIPS, _MIDDLE, _ADAPTER, _GUIDANCE), ("image_embeds",))
        inputs |= _guidance(network.architecture, given)
        additions = Additions(network.architecture)
        self._add_residuals(additions, given)
        additions.add_freeu(dict(self._freeu()))
        if self._special is None or self._special.inspection is not network.inspection:
            self._special = _Processors.of(network)
        _add_perturbation(additions, self._special.perturbed, len(inputs[SAMPLE]))
        added = given.get("added_cond_kwargs") or {}
        additions.add_image_prompts(self._image_prompts(network, self._special.images, added))
        result = run(Call(network, additions.architecture, inputs | additions.tensors, on_pytorch))
        return UNet2DConditionOutput(sample=result) if given.get("return_dict", True) else (result,)

    def repeatable(self, forward: Forward, arguments: Arguments) -> Callable[[], Any]:
        """The UNet uses the list of a T2I-Adapter's residuals up."""
        if not isinstance(adapter := arguments.kwargs.get(_ADAPTER), list):
            return super().repeatable(forward, arguments)
        return lambda: forward(*arguments.args, **arguments.kwargs | {_ADAPTER: list(adapter)})

    def forget(self) -> None:
        self._images = None

    def _add_residuals(self, additions: Additions, given: Given) -> None:
        skips, middle, adapter = given.get(_SKIPS), given.get(_MIDDLE), list(given.get(_ADAPTER) or ())
        if (skips is None) != (middle is None) or (
            skips is not None and len(skips) != len(additions.architecture.skips)
        ):
            raise unusable("an incomplete set of ControlNet residuals")
        for index, residual in enumerate(skips or ()):
            additions.add_residual(features.skip_residual(index), residual)
        additions.add_residual(features.MIDDLE_RESIDUAL, middle)
        end = 0  # the input block that ends the stage
        for stage in self.module.down_blocks[: len(adapter)] if adapter else ():
            last_layer, end = end + len(stage.resnets), end + len(stage.resnets) + bool(stage.downsamplers)
            place = last_layer if getattr(stage, "has_cross_attention", False) else end
            additions.add_residual(features.encoder_residual(place), adapter.pop(0))
        if adapter and self.module.mid_block is not None:
            if len(adapter[0]) != len(given["sample"]):  # diffusers would leave it out, where the graph would broadcast
                raise unusable("a T2I-Adapter residual for another batch")
            additions.add_residual(features.MIDDLE_RESIDUAL, adapter[0])

    def _freeu(self) -> Iterator[tuple[int, FreeU]]:
        first = 0  # the stage's first output block
        for number, stage in zip((1, 2), self.module.up_blocks, strict=False):
            if all(map(vars(stage).get, ("s1", "s2", "b1", "b2"))):
                strengths = FreeU(getattr(stage, f"b{number}") - 1, 0, getattr(stage, f"s{number}") - 1)
                yield from ((first + index, strengths) for index in range(len(stage.resnets)))
            first += len(stage.resnets)

    def _image_prompts(self, network: Network, processors: dict[str, Any], added: Mapping[str, Any]) -> list[Tensor]:
        embeddings, projects = added.get("image_embeds"), getattr(self.module, "encoder_hid_proj", None) is not None
        if not (processors or projects):
            return []
        if not (projects and isinstance(embeddings, list) and len(processors) == len(network.inspection.blocks)):
            raise unusable("an IP-Adapter without a list of image embeddings, or on some layers only")
        known = self._images
        is_current = known and known.inspection is network.inspection and _equal(known.embeddings, embeddings)
        if not (known and is_current and known.stamp.holds()):
            projection = self.module.encoder_hid_proj
            stamp = Stamp((projection, *((processor, processor.scale) for processor in processors.values())))
            with torch.no_grad():
                packed = list(_pack(network.architecture, processors, projection(embeddings)))
            copies = [embedding.clone() for embedding in embeddings]
            known = self._images = _ImagePrompts(network.inspection, stamp, copies, packed)
        return known.packed


def vector(unet: Any, added: Mapping[str, Tensor], sinusoids: Tensor | None = None) -> Tensor:
    """SDXL's `y`, which diffusers assembles inside the UNet: the pooled prompt, then the sizes as sinusoids."""
    sinusoids = unet.add_time_proj(added["time_ids"].flatten()) if sinusoids is None else sinusoids
    return torch.cat([added["text_embeds"], sinusoids.reshape(len(added["text_embeds"]), -1)], dim=-1)


def _guidance(architecture: Architecture, given: Given) -> dict[str, Tensor]:
    """An LCM's embedding of the guidance scale. Its projection has no bias, so zeros stand for none."""
    embedding, sample = given.get(_GUIDANCE), given["sample"]
    if embedding is None and architecture.guidance_channels:
        embedding = sample.new_zeros(len(sample), architecture.guidance_channels)
    return {} if embedding is None else {_GUIDANCE: embedding}


def arguments_for(inputs: Inputs) -> Given:
    """The arguments with which the host's forward makes a `Call`."""
    return {"sample": inputs[SAMPLE], "timestep": inputs[TIMESTEPS], "return_dict": False}


def _is_idle(argument: Any) -> bool:
    """Pipelines pass these whether or not their feature is in use. The scale of LoRAs goes into their weights."""
    return argument is None or (isinstance(argument, dict) and argument.keys() <= {"scale"})


def _add_perturbation(additions: Additions, parts: Mapping[str, int], batch: int) -> None:
    if parts:
        count = min(parts.values())
        if count != max(parts.values()) or batch % count:
            raise unusable("perturbed attention on an uneven batch")
        additions.add_perturbation(parts, [row >= batch - batch // count for row in range(batch)])


def _equal(ones: list[Tensor], others: list[Tensor]) -> bool:
    return len(ones) == len(others) and all(map(torch.equal, ones, others))


def _pack(architecture: Architecture, processors: Mapping[str, Any], prompts: list[Tensor]) -> Iterator[Tensor]:
    for index, prompt in enumerate(prompts):
        tokens, by_block = prompt.reshape(len(prompt), -1, prompt.shape[-1]), {}
        for key, processor in processors.items():
            scale = processor.scale[index]
            if isinstance(scale, list) and any(scale):
                raise unusable("an IP-Adapter with a scale for each image")
            if scale and not isinstance(scale, list):
                by_block[key] = processor.to_k_ip[index](tokens), scale * processor.to_v_ip[index](tokens)
        if by_block:
            yield pack_image_prompt(architecture, by_block)
