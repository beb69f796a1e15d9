"""Reads the calls of diffusers' plain and Union ControlNets, and answers in their form."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...models.controlnet import GUIDE
from ...models.table import CONTROLNET
from ...models.unet.blocks import TASK
from ...swap.call import SAMPLE, Call, Inputs, Result
from ...swap.network import Network
from ...swap.reasons import unusable
from ...swap.translator import Arguments, Forward, Run
from ..hints import Hints
from ..parts import Given
from .calls import DenoiserTranslator, arguments_for

_PLAIN = ("controlnet_cond", "conditioning_scale", "guess_mode")
_UNION = (*_PLAIN, "control_type", "control_type_idx", "from_multi")


class ControlNetTranslator(DenoiserTranslator):
    def __init__(self, module: Any) -> None:
        super().__init__(module, CONTROLNET)
        self._hints = Hints(module)

    def forget(self) -> None:
        self._hints.clear()

    def call(self, network: Network, forward: Forward, arguments: Arguments, run: Run) -> Any:
        given, is_union = self._given(arguments), network.architecture.is_union
        inputs = self._usual_inputs(network, given, _UNION if is_union else _PLAIN, ())
        scale = given.get("conditioning_scale", 1.0)
        if is_union:
            scale, inner = _union_scales(given)
            with torch.no_grad():
                inputs |= self._union_inputs(network, given, inputs[SAMPLE], inner)
        else:
            inputs[GUIDE], inner = self._guide(network, given["controlnet_cond"]), None

        def on_pytorch(inputs: Inputs) -> list[Tensor]:
            unscaled = {"conditioning_scale": inner or 1.0, "guess_mode": False}
            skips, middle = forward(**given | unscaled | arguments_for(inputs))
            return [*skips, middle]

        return self._answer(run(Call(network, network.architecture, inputs, on_pytorch)), scale, given)

    def _guide(self, network: Network, hint: Tensor) -> Tensor:
        if self.module.config.controlnet_conditioning_channel_order == "bgr":
            hint = hint.flip(1)
        return self._hints.guide(network, hint, partial(self.module.controlnet_cond_embedding, hint))

    def _union_inputs(self, network: Network, given: Given, sample: Tensor, scales: list[float]) -> dict[str, Tensor]:
        """Here the hints attend to the sample too, so their offsets are another at each step."""
        module = self.module
        guides = [self._guide(network, hint) for hint in given["controlnet_cond"]]
        hints = list(zip(guides, given["control_type_idx"], scales, strict=True))
        means = [scale * (guide.mean((2, 3)) + module.task_embedding[kind]) for guide, kind, scale in hints]
        tokens = torch.stack([*means, module.conv_in(sample).mean((2, 3))], dim=1)
        for layer in module.transformer_layes:
            tokens = layer(tokens)
        offsets = module.spatial_ch_projs(tokens[:, :-1])[..., None, None]
        guide = torch.stack([scale * (each + offsets[:, index]) for index, (each, _, scale) in enumerate(hints)]).sum(0)
        kinds = module.control_type_proj(given["control_type"].flatten()).reshape(len(sample), -1)
        return {GUIDE: guide, TASK: module.control_add_embedding(kinds.to(sample.dtype))}

    def _answer(self, result: Result, scale: Any, given: Given) -> Any:
        scales = [scale] * len(result)
        if given.get("guess_mode"):
            scales = torch.logspace(-1, 0, len(result), device=result[0].device) * scale
        *skips, middle = (residual * each for residual, each in zip(result, scales, strict=True))
        if not given.get("return_dict", True):
            return skips, middle
        output = sys.modules[type(self.module).__module__].ControlNetOutput  # its module has moved between releases
        return output(down_block_res_samples=skips, mid_block_res_sample=middle)


def _union_scales(given: Given) -> tuple[float, list[float]]:
    """The factor on the results, and that on each hint. With one hint, or among several models, only the first acts."""
    hints, kinds, scales = given["controlnet_cond"], given["control_type_idx"], given.get("conditioning_scale", 1.0)
    scales = [scales] * len(hints) if isinstance(scales, float) else scales
    if not (all(isinstance(each, list) for each in (hints, kinds, scales)) and len(hints) == len(kinds) == len(scales)):
        raise unusable("hints, kinds and scales that do not pair up")
    return (scales[0], [1.0] * len(hints)) if given.get("from_multi") or len(hints) == 1 else (1.0, scales)
