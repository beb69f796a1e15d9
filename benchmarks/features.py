"""What ControlNet, LoRAs and patches cost on the engine, beside eager diffusers. The ControlNet and LoRAs are random.

usage: python -m benchmarks.features CHECKPOINT [--size PIXELS] [--steps N]
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from diffusers import ControlNetModel
from peft import LoraConfig

from trt_ext.cli.pytorch import Inputs, load_unet, placement
from trt_ext.engines.cache import EngineCache
from trt_ext.engines.profile import Shape
from trt_ext.engines.toolchain import chosen_runner
from trt_ext.hosts.diffusers import Acceleration
from trt_ext.models.unet.checkpoint import open_checkpoint

_LORA_LAYERS = ["to_q", "to_k", "to_v", "to_out.0", "proj_in", "proj_out", "ff.net.0.proj", "ff.net.2"]


def milliseconds(step: Callable[[Inputs], torch.Tensor], inputs: Inputs, count: int) -> list[float]:
    """Of each step of one pass, waiting for its result."""
    times = []
    for index in range(count):
        call, started = inputs._replace(timesteps=inputs.timesteps - index), time.perf_counter()
        step(call).cpu()
        times.append(1000 * (time.perf_counter() - started))
    return times


def compare(pipe: Any, step: Callable[[Inputs], torch.Tensor], inputs: Inputs, steps: int) -> dict[str, float]:
    eager = statistics.median(milliseconds(step, inputs, steps))
    with Acceleration(pipe, EngineCache(), chosen_runner(), baked=False, build=True, insist=True) as swap:
        step(inputs)
        ours = statistics.median(milliseconds(step, inputs, steps))
    if reason := next((each.reason for each in (swap, *swap.controlnets) if each.pytorch_calls), None):
        raise SystemExit(reason)
    return {"eager_ms": eager, "engine_ms": ours, "speedup": eager / ours, "share": swap.share}


def patched(unet: Any, inputs: Inputs, steps: int, ending: str) -> dict[str, float]:
    """With a hook that does nothing on each layer whose name has this ending, so that it runs block by block."""
    with ExitStack() as hooks:
        for name, layer in unet.named_modules():
            if name.endswith(ending):
                hooks.enter_context(layer.register_forward_hook(lambda *_: None))
        return compare(unet, lambda call: call.through(unet), inputs, steps)


def lora_change(unet: Any, inputs: Inputs, steps: int, change: Callable[[], object]) -> float:
    """By how many milliseconds the first step after `change` is slower than a steady one."""
    with Acceleration(unet, EngineCache(), chosen_runner(), baked=False, build=True, insist=True):
        inputs.through(unet)
        change()
        inputs.sample.cpu()  # the change itself is the host's time
        first, *rest = milliseconds(lambda call: call.through(unet), inputs, steps)
    return first - statistics.median(rest)


def controlnet_for(unet: Any) -> Any:
    """A ControlNet's config has one number where that of a UNet from a single file has one for each layer."""
    layers, depths = unet.config.layers_per_block, unet.config.transformer_layers_per_block
    if isinstance(layers, list):
        depths = [depth[0] if isinstance(depth, list) else depth for depth in depths]
        unet.register_to_config(layers_per_block=layers[0], transformer_layers_per_block=depths)
    return ControlNetModel.from_unet(unet).to(unet.dtype).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    unet = load_unet(open_checkpoint(args.checkpoint), *placement(chosen_runner(), "This benchmark"))
    inputs = Inputs.random(unet, Shape(2, args.size // 8, args.size // 8, 77))
    with torch.device(unet.device):
        controlnet = controlnet_for(unet)
        hint = torch.rand(2, 3, args.size, args.size, dtype=unet.dtype)
    for weight in (*controlnet.controlnet_down_blocks.parameters(), *controlnet.controlnet_mid_block.parameters()):
        weight.normal_(std=0.02)  # or the check would compare zeros

    def controlled(call: Inputs) -> torch.Tensor:
        skips, middle = controlnet(*call[:3], hint, added_cond_kwargs=call.added, return_dict=False)
        residuals = {"down_block_additional_residuals": skips, "mid_block_additional_residual": middle}
        return unet(*call[:3], added_cond_kwargs=call.added, **residuals).sample

    def move_weights() -> None:
        """As a Forge does when it merges a LoRA."""
        for weight in unet.parameters():
            weight.data = weight.data.clone()

    result: dict[str, Any] = {"plain": compare(unet, lambda call: call.through(unet), inputs, args.steps)}
    result["patched_between_blocks"] = patched(unet, inputs, args.steps, "conv_in")
    result["patched_cross_attention"] = patched(unet, inputs, args.steps, "attn2.to_q")
    result["merged_lora_change_ms"] = lora_change(unet, inputs, args.steps, move_weights)
    for name in "ab":
        unet.add_adapter(LoraConfig(r=32, target_modules=_LORA_LAYERS, init_lora_weights=False), name)
    unet.eval()
    result["unmerged_lora_change_ms"] = lora_change(
        unet, inputs, args.steps, lambda: unet.set_adapters(["a", "b"], [0.3, 0.2])
    )
    unet.fuse_lora()  # as the WebUIs do; eager is slower without
    unet.unload_lora()
    pipe = SimpleNamespace(unet=unet, controlnet=controlnet)
    result["controlnet_and_loras"] = compare(pipe, controlled, inputs, args.steps)
    result["speedup_kept"] = result["controlnet_and_loras"]["speedup"] / result["plain"]["speedup"]
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
