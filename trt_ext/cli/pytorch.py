"""diffusers' UNet, which the commands compare engines with, and seeded weights and inputs for it."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engines.profile import Shape
from ..engines.toolchain import REFERENCE
from ..errors import ModelError, UnavailableError
from ..hosts.diffusers import vector
from ..models.unet import naming
from ..models.unet.checkpoint import Checkpoint
from ..models.unet.diffusers_config import config_for
from ..runtime.extras import require


def placement(runner: str, purpose: str) -> tuple[torch.device, torch.dtype]:
    """Where a host would keep its UNet for this runner."""
    if runner == REFERENCE:
        return torch.device("cpu"), torch.float32
    if not torch.cuda.is_available():
        raise UnavailableError(
            f"{purpose} needs an NVIDIA GPU and a CUDA build of torch; run `trt-ext doctor`. "
            "To run the same graph on the CPU instead, set TRT_EXT_RUNNER=onnxruntime."
        )
    return torch.device("cuda", torch.cuda.current_device()), torch.float16


def empty_unet(config: Mapping[str, Any]) -> Any:
    with torch.device("meta"):
        return require("diffusers", "Comparing with PyTorch").UNet2DConditionModel.from_config(dict(config)).eval()


def load_unet(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Any:
    try:
        unet = empty_unet(checkpoint.config or config_for(checkpoint.architecture))
        keys = naming.ldm_keys(unet.state_dict().keys())
        fits = {keys[name]: tuple(weight.shape) for name, weight in unet.state_dict().items()} == checkpoint.shapes
    except (IndexError, TypeError, ValueError):
        fits = False
    if not fits:
        raise ModelError(f"diffusers cannot describe the UNet of {checkpoint.path}. Give it as a diffusers folder.")
    unet.load_state_dict({name: checkpoint.read(key).to(device, dtype) for name, key in keys.items()}, assign=True)
    return unet.requires_grad_(False)


def random_unet(config: Mapping[str, Any], seed: int, device: torch.device | str, dtype: torch.dtype) -> Any:
    """Weights that keep activations near 1, with biases and gains large enough for a lost one to show."""
    unet = empty_unet(config)
    state = {}
    for name, empty in unet.state_dict().items():
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode(), seed))
        noise = torch.randn(empty.shape, generator=generator, device=device)
        if empty.ndim > 1:
            state[name] = (noise * empty[0].numel() ** -0.5).to(dtype)
        else:
            state[name] = (0.05 * noise if name.endswith("bias") else 1 + 0.1 * noise).to(dtype)
    unet.load_state_dict(state, assign=True)
    return unet.requires_grad_(False)


def weights_of(unet: Any) -> dict[str, Tensor]:
    """By LDM key, as a shared engine takes them."""
    state = unet.state_dict()
    return {key: state[name] for name, key in naming.ldm_keys(state.keys()).items()}


class Inputs(NamedTuple):
    sample: Tensor
    timesteps: Tensor
    context: Tensor
    added: dict[str, Tensor]
    guidance: Tensor | None = None  # an LCM's `timestep_cond`

    @classmethod
    def random(cls, unet: Any, shape: Shape, seed: int = 0) -> Inputs:
        generator, config, batch = torch.Generator().manual_seed(seed), unet.config, shape.batch

        def noise(*sizes: int) -> Tensor:
            return torch.randn(sizes, generator=generator).half().to(unet.device, unet.dtype)

        added = {}
        if config.addition_embed_type:
            width, each = config.projection_class_embeddings_input_dim, config.addition_time_embed_dim
            sizes = [8 * shape.height, 8 * shape.width, 0, 0, 1024, 1024][: (width - 1) // each]
            added["text_embeds"] = noise(batch, width - each * len(sizes))
            added["time_ids"] = torch.tensor([sizes] * batch, device=unet.device, dtype=unet.dtype)
        return cls(
            noise(batch, config.in_channels, shape.height, shape.width),
            torch.linspace(481.5, 681.5, batch).to(unet.device),
            noise(batch, shape.tokens, unet.get_parameter(_prompt_keys_weight(unet)).shape[1]),
            added,
            noise(batch, config.time_cond_proj_dim) if config.get("time_cond_proj_dim") else None,
        )

    def through(self, unet: Any) -> Tensor:
        conditions = {"added_cond_kwargs": self.added, "timestep_cond": self.guidance}
        with torch.no_grad():
            return unet(self.sample, self.timesteps, self.context, **conditions, return_dict=False)[0]

    def feed(self, unet: Any) -> dict[str, Tensor]:
        """As an engine takes them."""
        feed = {"sample": self.sample, "timesteps": self.timesteps, "encoder_hidden_states": self.context}
        if self.guidance is not None:
            feed["timestep_cond"] = self.guidance
        return {**feed, "y": vector(unet, self.added).to(unet.dtype)} if self.added else feed


def _prompt_keys_weight(unet: Any) -> str:
    return next(name for name, _ in unet.named_parameters() if name.endswith("attn2.to_k.weight"))


def fp32_result(unet: Any, inputs: Inputs) -> Tensor:
    """The same weights in full precision, widened one layer at a time so that it fits wherever fp16 does."""
    dtype = unet.dtype

    def widen(layer: torch.nn.Module, arguments: object) -> None:
        layer.float()

    def narrow(layer: torch.nn.Module, arguments: object, result: object) -> None:
        layer.to(dtype)

    added = {name: value.float() for name, value in inputs.added.items()}
    with ExitStack() as stack:
        for layer in unet.modules():
            if list(layer.parameters(recurse=False)):
                stack.enter_context(layer.register_forward_pre_hook(widen))
                stack.enter_context(layer.register_forward_hook(narrow))
        stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        guidance = None if inputs.guidance is None else inputs.guidance.float()
        return Inputs(inputs.sample.float(), inputs.timesteps, inputs.context.float(), added, guidance).through(unet)
