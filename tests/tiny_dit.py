"""Small diffusion transformers of each family, as diffusers builds them. Every head has the real 128 channels."""

from contextlib import contextmanager

import diffusers
import torch

from trt_ext.cli.pytorch import placement
from trt_ext.engines.cache import EngineCache
from trt_ext.hosts.diffusers import Acceleration
from trt_ext.swap.call import relative_error, tensors_in
from trt_ext.swap.hook import hook_on

FAMILIES = ("anima", "flux", "flux2", "krea2", "z-image")
PROMPT = 24  # channels
BLOCKS = {"z-image": "layers"} | dict.fromkeys(["anima", "krea2"], "transformer_blocks")
BLOCKS |= dict.fromkeys(["flux", "flux2"], "single_transformer_blocks")
_CONFIGS = {
    "anima": (
        "CosmosTransformer3DModel",
        {"num_attention_heads": 2, "num_layers": 2, "text_embed_dim": PROMPT, "adaln_lora_dim": 16}
        | {"mlp_ratio": 2, "concat_padding_mask": False, "extra_pos_embed_type": None, "rope_scale": (1, 4, 4)},
    ),
    "flux": (
        "FluxTransformer2DModel",
        {"num_attention_heads": 2, "num_layers": 1, "num_single_layers": 2}
        | {"joint_attention_dim": PROMPT, "pooled_projection_dim": 8},
    ),
    "flux2": (
        "Flux2Transformer2DModel",
        {"num_attention_heads": 2, "num_layers": 1, "num_single_layers": 2}
        | {"joint_attention_dim": PROMPT, "guidance_embeds": False},
    ),
    "krea2": (
        "Krea2Transformer2DModel",
        {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 384, "num_layers": 2}
        | {"text_hidden_dim": PROMPT, "num_text_layers": 2, "text_intermediate_size": 16}
        | {"text_num_attention_heads": 1, "text_num_key_value_heads": 1},
    ),
    "z-image": (
        "ZImageTransformer2DModel",
        {"dim": 384, "n_heads": 3, "n_kv_heads": 3, "n_layers": 2, "n_refiner_layers": 1, "cap_feat_dim": PROMPT},
    ),
}


def transformer(family, runner="onnxruntime", dtype=None, **changes):
    """No gain is 1 and no bias 0, so that each one shows in the result."""
    name, config = _CONFIGS[family]
    torch.manual_seed(0)
    network = getattr(diffusers, name)(**config | changes).eval().requires_grad_(False)
    for key, weight in network.named_parameters():
        if weight.ndim > 1:
            weight.normal_(std=weight[0].numel() ** -0.5)
        else:
            weight.normal_(float(key.endswith("weight")), 0.3)
    device, usual = placement(runner, "This test")
    return network.to(device, dtype or (usual if runner == "onnxruntime" else torch.bfloat16))


def inputs(network, height=4, width=6, tokens=(7, 7), seed=0):
    """A row for each prompt length. Only Z-Image takes rows whose lengths differ."""
    generator, rows = torch.Generator().manual_seed(seed), len(tokens)

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(device, network.dtype)

    device = "cuda" if network.dtype != torch.float32 and any(each.is_cuda for each in network.parameters()) else "cpu"
    times = torch.linspace(0.3, 0.8, rows, device=device)
    if type(network).__name__.startswith("ZImage"):
        images = [noise(16, 1, 2 * height, 2 * width) for _ in tokens]
        return {"x": images, "t": times, "cap_feats": [noise(length, PROMPT) for length in tokens]}
    given = {"timestep": times.to(network.dtype), "encoder_hidden_states": noise(rows, tokens[0], PROMPT)}
    if type(network).__name__.startswith("Cosmos"):
        return given | {"hidden_states": noise(rows, 16, 1, 2 * height, 2 * width)}
    places = torch.cartesian_prod(torch.zeros(1), torch.arange(height).float(), torch.arange(width).float())
    ids = {"txt_ids": torch.zeros(tokens[0], 3, device=device), "img_ids": places.to(device)}
    given["hidden_states"] = noise(rows, height * width, network.config.in_channels)
    if type(network).__name__.startswith("Krea"):
        prompt = noise(rows, tokens[0], 2, PROMPT)
        return given | {"encoder_hidden_states": prompt, "position_ids": torch.cat(list(ids.values()))}
    if type(network).__name__.startswith("Flux2"):
        return given | {name: torch.nn.functional.pad(each, (0, 1)) for name, each in ids.items()}
    return given | ids | {"pooled_projections": noise(rows, 8)}


def through(network, given):
    with torch.no_grad():
        return torch.stack(list(tensors_in(network(**given, return_dict=False))))


@contextmanager
def switched_off(network):
    hook = hook_on(network)
    handler, hook._handler = hook._handler, None
    try:
        yield
    finally:
        hook._handler = handler


def error(network, given):
    """That of an accelerated network, against itself on PyTorch."""
    result = through(network, given)
    with switched_off(network):
        return relative_error(result, through(network, given))


def accelerated(network, cache, runner, **options):
    return Acceleration(network, EngineCache(cache), runner, False, True, **{"insist": True} | options)


def add_lora(network, name="one", **options):
    """On every linear layer of the blocks. Flux.2's have no modulation for it to change, so there it is stronger."""
    from peft import LoraConfig

    names = [key for key, each in network.named_modules() if isinstance(each, torch.nn.Linear) and "lora_" not in key]
    names = [key.removesuffix(".base_layer") for key in names if any(w in key for w in ("blocks", "layers", "refiner"))]
    network.add_adapter(LoraConfig(r=4, lora_alpha=2, target_modules=names, init_lora_weights=False, **options), name)
    network.eval().requires_grad_(False)
    for key, weight in network.named_parameters():
        if f"lora_B.{name}" in key:
            weight.normal_(std=1.5 if type(network).__name__.startswith("Flux2") else 0.6)
