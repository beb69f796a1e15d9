"""Trained VAEs on real pictures, which behave differently from random weights on noise.

TRT_EXT_TEST_VAES names a folder with diffusers VAEs, such as stabilityai/sdxl-vae and stabilityai/sd-vae-ft-mse, in
folders of their own, and with some PNG pictures.
"""

import copy
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from PIL import Image

from trt_ext.cli.pytorch import placement
from trt_ext.swap.call import relative_error

FOLDER = Path(os.environ.get("TRT_EXT_TEST_VAES", "none given"))


def pictures(side):
    for path in sorted(FOLDER.glob("*.png")):
        pixels = np.array(Image.open(path).convert("RGB").resize((side, side)))
        yield torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous() / 127.5 - 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("config", sorted(FOLDER.glob("*/config.json")), ids=lambda path: path.parent.name)
def test_both_halves_run_on_an_engine_and_are_no_worse_than_the_host(config, dtype, runner, common_cache):
    from diffusers import AutoencoderKL

    device, _ = placement(runner, "This test")
    exact = AutoencoderKL.from_pretrained(config.parent).requires_grad_(False).to(device)
    host, ours, count = copy.deepcopy(exact).to(dtype), copy.deepcopy(exact).to(dtype), 0
    with tiny.swapped(SimpleNamespace(unet=tiny.unet(), vae=ours), common_cache, runner, build=True, vae=True) as swap:
        for picture in pictures(1024 if device.type == "cuda" else 128):
            picture, count = picture.to(device), count + 1
            latent = exact.post_quant_conv(exact.encode(picture).latent_dist.mode())
            for half, given in (("encoder", picture), ("decoder", latent)):
                with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                    wanted = getattr(exact, half)(given)
                our_error, host_error = (
                    relative_error(getattr(vae, half)(given.to(dtype)), wanted) for vae in (ours, host)
                )
                assert getattr(swap, f"vae_{half}").reason is None
                assert our_error <= max(0.02, host_error)
    assert swap.vae_encoder.engine_calls == swap.vae_decoder.engine_calls == count > 0
