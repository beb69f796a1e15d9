"""`demo`: builds an engine for a small random UNet, and samples with it beside PyTorch."""

from __future__ import annotations

import argparse
import tempfile
import time
from typing import Any

import torch
from torch import Tensor

from ..engines.cache import EngineCache, Entry
from ..engines.profile import Profile, Shape
from ..engines.progress_bar import ProgressBar
from ..engines.toolchain import REFERENCE, Toolchain, chosen_runner
from ..hosts.diffusers import Acceleration
from ..models.table import UNET
from ..models.unet.live import recognise_module
from ..runtime.extras import require
from ..swap.call import relative_error
from .listing import describe
from .pytorch import Inputs, placement, random_unet
from .report import Report

_CONFIG = {
    "block_out_channels": (64, 128),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "attention_head_dim": 2,
    "cross_attention_dim": 128,
}
_SHAPE = Shape(batch=2, height=32, width=32, tokens=77)
_STEPS = 10
_GUIDANCE = 2.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(args: argparse.Namespace) -> Report:
    wanted = chosen_runner()
    runner = wanted if torch.cuda.is_available() else REFERENCE
    if runner == REFERENCE:
        require("onnxruntime", "Checking the graph without a GPU")
    unet = random_unet(_CONFIG, 0, *placement(runner, "The demo"))
    cache = EngineCache(args.cache)
    entry = _build(cache, unet, wanted)
    with tempfile.TemporaryDirectory() as scratch:
        if runner != wanted:
            cache = EngineCache(scratch)
            _build(cache, unet, runner)
        expected, pytorch_ms = _sample(unet)
        with Acceleration(unet, cache, runner, baked=False, build=False, insist=True) as acceleration:
            result, engine_ms = _sample(unet)
    error = relative_error(result, expected)
    ok = acceleration.share == 1 and error < (1e-4 if runner == REFERENCE else UNET.tolerance)
    label = Toolchain(runner).label
    lines = [f"Engine {entry.id} ({entry.toolchain.label}, {entry.profile}) is in {entry.path.parent}."]
    if acceleration.reason:
        lines.append(f"The engine did not run. {acceleration.reason}")
    else:
        lines.append(f"{_STEPS} sampling steps of a small UNet with random weights, on {label} and on PyTorch:")
        lines.append(f"  relative error {error:.2g} ({'they agree' if ok else 'THEY DIFFER'})")
    if runner == REFERENCE:
        cause = "TRT_EXT_RUNNER chose the reference runner" if wanted == REFERENCE else "torch sees no GPU"
        lines.append(f"Nothing ran on TensorRT, because {cause}.")
    elif ok:
        lines.append(f"  {engine_ms:.2f} ms a step against {pytorch_ms:.2f} ms")
    data = {
        "ok": ok,
        "runner": acceleration.runner,
        "ran_on_tensorrt": acceleration.runner == "tensorrt",
        "error": error,
        "engine_ms": engine_ms,
        "pytorch_ms": pytorch_ms,
        "engine": describe(entry),
        "summary": " ".join(line.strip() for line in lines),
    }
    return Report(data, "\n".join(lines), ok)


def _build(cache: EngineCache, unet: Any, runner: str) -> Entry:
    with ProgressBar() as bar:
        architecture = recognise_module(unet).architecture
        return cache.build(architecture, Profile.fixed(_SHAPE), Toolchain.current(runner), control=bar)


def _sample(unet: Any) -> tuple[Tensor, float]:
    """The final latent of Euler sampling with guidance, and the milliseconds of a step."""
    scheduler = require("diffusers", "The demo").EulerDiscreteScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear"
    )
    scheduler.set_timesteps(_STEPS, unet.device)
    inputs = Inputs.random(unet, _SHAPE)
    inputs.through(unet).cpu()  # loading and the first check are no part of a step
    latent = inputs.sample[:1] * scheduler.init_noise_sigma
    started = time.perf_counter()
    for timestep in scheduler.timesteps:
        rows = scheduler.scale_model_input(latent.expand_as(inputs.sample), timestep)
        plain, prompted = inputs._replace(sample=rows, timesteps=timestep).through(unet).chunk(2)
        latent = scheduler.step(plain + _GUIDANCE * (prompted - plain), timestep, latent).prev_sample
    return latent.cpu(), 1000 * (time.perf_counter() - started) / _STEPS
