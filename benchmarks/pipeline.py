"""A whole picture in diffusers, from the encoded prompt to pixels: eager, accelerated, with step caching, and FP8.

usage: python -m benchmarks.pipeline CHECKPOINT [--size 1024] [--steps 20] [--runs 5]        (the VAE is random)
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from diffusers import EulerDiscreteScheduler, StableDiffusionPipeline, StableDiffusionXLPipeline

from trt_ext import accelerate
from trt_ext.cli.pytorch import Inputs, load_unet, placement
from trt_ext.engines.profile import Shape
from trt_ext.engines.toolchain import chosen_runner
from trt_ext.models.unet.checkpoint import open_checkpoint

from .pictures import milliseconds, random_vae


def pipeline(unet: Any) -> Any:
    """Its VAE stays in the UNet's precision, which is eager's fastest."""
    vae, scheduler = random_vae().to(unet.device, unet.dtype), EulerDiscreteScheduler(steps_offset=1)
    parts = {"vae": vae, "unet": unet, "scheduler": scheduler, "text_encoder": None, "tokenizer": None}
    if unet.config.addition_embed_type:
        return StableDiffusionXLPipeline(**parts, text_encoder_2=None, tokenizer_2=None, add_watermarker=False)
    return StableDiffusionPipeline(**parts, safety_checker=None, feature_extractor=None, requires_safety_checker=False)


def prompts(inputs: Inputs) -> dict[str, torch.Tensor]:
    encoded = {"prompt_embeds": inputs.context, "pooled_prompt_embeds": inputs.added.get("text_embeds")}
    return {
        side + name: rows[row : row + 1]
        for name, rows in encoded.items()
        if rows is not None
        for row, side in enumerate(("negative_", ""))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    for name, default in (("--size", 1024), ("--steps", 20), ("--runs", 5)):
        parser.add_argument(name, type=int, default=default)
    args = parser.parse_args()
    pipe = pipeline(load_unet(open_checkpoint(args.checkpoint), *placement(chosen_runner(), "This benchmark")))
    pipe.set_progress_bar_config(disable=True)
    job = {"height": args.size, "width": args.size, "num_inference_steps": args.steps, "output_type": "pt"}
    job |= prompts(Inputs.random(pipe.unet, Shape(2, 1, 1, 77)))

    def picture() -> torch.Tensor:
        return pipe(**job, generator=torch.Generator().manual_seed(0)).images.float()

    plain, rows = picture(), dict[str, Any](eager={"ms": milliseconds(picture, args.runs)})
    for name, interval, fp8 in (("engines", 1, False), ("step_caching", 2, False), ("with_fp8_too", 2, True)):
        with accelerate(pipe, step_caching=interval, fp8=fp8) as swap:
            times, difference = milliseconds(picture, args.runs), 255 * (picture() - plain).abs()
        rows[name] = {
            "ms": times,
            "speedup": rows["eager"]["ms"][0] / times[0],
            "mean_pixel_difference": float(difference.mean()),
            "unet": swap.fp8_reason or swap.reason or swap.runner,
            "vae": swap.vae_decoder and (swap.vae_decoder.reason or swap.vae_decoder.runner),
        }
    print(json.dumps({"size": args.size, "steps": args.steps, "runs": args.runs, **rows}, indent=1))


if __name__ == "__main__":
    main()
