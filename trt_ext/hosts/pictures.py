"""The VAE and the upscalers, which are much alike in every host."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..models import upscaler, vae
from ..models.architecture import Upscaler, Vae
from ..models.live_pictures import recognise_upscaler, recognise_vae
from ..swap.picture_call import PictureCall
from ..swap.reasons import Reason, Refused, Why, unusable
from ..swap.watch import Rules, is_original

_UPSCALER_LAYERS = (nn.Conv2d, nn.PReLU, nn.PixelShuffle, nn.Sequential, nn.ModuleList)


def rules_of(network: str, host: Rules) -> Rules:
    """`host` are the rules for its UNet."""
    if network == "upscaler":
        return Rules(_upscaler_objection, host.foreign_code, recognise=recognise_upscaler)
    return host._replace(
        objection=lambda module: None if type(module) is nn.Module else host.objection(module),  # LDM's containers
        watched=(*host.watched, "eps"),
        aside=vae.ASIDE[network].match,
        recognise=partial(recognise_vae, network),
        pads_downsampling=False,
    )


def calls_of(
    module: Any, design: Vae | Upscaler, forward: Callable[..., Tensor], args: Any, kwargs: Any
) -> list[PictureCall]:
    """One for each row, so that one engine serves every batch. Raises `Refused`."""
    if not is_original(module, "forward", forward):
        raise Refused(Reason(Why.MODIFIED, "Its forward is replaced."))
    if not args or args[0].ndim != 4 or any(value is not None for value in (*args[1:], *kwargs.values())):
        raise unusable("unusual arguments")
    if torch.is_grad_enabled() and (module.training or args[0].requires_grad):
        raise unusable("gradients to compute")
    if isinstance(design, Upscaler):
        ends = {"before": partial(torch.pixel_unshuffle, downscale_factor=2**design.unshuffles)}
    elif design.network == "vae-decoder":
        ends = {"before": partial(_decoder_start, module)}
    else:
        ends = {"after": partial(_encoder_end, module)}
    return [PictureCall(design, row, forward, **ends) for row in args[0].split(1)]


def _decoder_start(decoder: Any, latent: Tensor) -> Tensor:
    return _middle(decoder, decoder.conv_in(latent)) * vae.SCALE


def _encoder_end(encoder: Any, scaled: Tensor) -> Tensor:
    norm = encoder.norm_out if hasattr(encoder, "norm_out") else encoder.conv_norm_out
    return encoder.conv_out(nn.functional.silu(norm(_middle(encoder, scaled / vae.SCALE))))


def _middle(half: Any, h: Tensor) -> Tensor:
    if hasattr(half, "mid_block"):
        return half.mid_block(h)
    return half.mid.block_2(half.mid.attn_1(half.mid.block_1(h, None)), None)


def _upscaler_objection(module: nn.Module) -> str | None:
    kind = type(module)
    if kind is nn.LeakyReLU:
        is_usual = module.negative_slope == upscaler.SLOPE
    elif kind is nn.Upsample:
        is_usual = module.mode == "nearest" and module.scale_factor == 2
    else:
        is_usual = kind in _UPSCALER_LAYERS or kind.__module__.startswith("spandrel.")
    return None if is_usual else f"a layer {kind.__name__}({module.extra_repr()})"
